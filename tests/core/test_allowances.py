"""The dearest allowance, which rests on probes of the reference."""

import torch

from opbench import Op
from support.running import run_here

USES = 20_000


def lookups(case):
    """One row of a large table is used again and again, so its gradient is a long sum among zeros."""
    return {"table": case.randn(USES, 64), "ids": torch.zeros(USES, dtype=torch.int64)}


def lookup(table, ids):
    return table.index_select(0, ids)


def summing(keep):
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(context, table, ids):
            context.save_for_backward(ids)
            return lookup(table, ids)

        @staticmethod
        def backward(context, gradient):
            (ids,) = context.saved_tensors
            return torch.zeros_like(gradient).index_add_(0, ids[:keep], gradient[:keep].flip(0)), None

    return lambda table, ids: Lookup.apply(table, ids)


def check(reference, **backends):
    op = Op(name="lookup", params={}, dtypes="fp32", inputs=lookups, reference=reference, differentiable="table")
    return run_here(op, backends, mode="bwd", check_only=True)


def test_a_long_sum_of_incoming_gradients_may_take_any_order_and_must_be_whole():
    rows = check(lookup, reversed=summing(USES), one_short=summing(USES - 1))
    assert {name: row.status for name, row in rows.items()} == {"reversed": "ok", "one_short": "mismatch"}
    assert "memory" not in rows["one_short"].reason


def test_a_mismatch_says_so_if_memory_ran_out_for_the_probes():
    wide_calls = []

    def greedy(table, ids):
        if table.dtype == torch.float64:
            wide_calls.append(None)
            if len(wide_calls) > 1:
                raise torch.OutOfMemoryError
        return lookup(table, ids)

    (row,) = check(greedy, reversed=summing(USES)).values()
    assert (row.status, "memory ran out" in row.reason) == ("mismatch", True)
