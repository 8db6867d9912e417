"""The dearest allowance, which rests on probes of the reference."""

import pytest
import torch

from opbench import Op
from support.running import run_here

USES = 20_000


def lookups(case):
    """One row of a large table is used again and again, so its gradient is a long sum among zeros."""
    return {"table": case.randn(USES, 64), "ids": torch.zeros(USES, dtype=torch.int64, device=case.device)}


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


def check(reference, device="cpu", **backends):
    op = Op(name="lookup", params={}, dtypes="fp32", inputs=lookups, reference=reference, differentiable="table")
    return run_here(op, backends, mode="bwd", device=device, check_only=True)


def test_a_long_sum_of_incoming_gradients_may_take_any_order_and_must_be_whole():
    rows = check(lookup, reversed=summing(USES), one_short=summing(USES - 1))
    assert {name: row.status for name, row in rows.items()} == {"reversed": "ok", "one_short": "mismatch"}
    assert "memory" not in rows["one_short"].reason


def short_of_memory(reference):
    """Has room for the truth, but none for a probe."""
    wide_calls = []

    def greedy(table, ids):
        if table.dtype == torch.float64:
            wide_calls.append(None)
            if len(wide_calls) > 1:
                torch.empty(2**55, device=table.device)
        return reference(table, ids)

    return greedy


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_no_result_is_called_wrong_when_memory_runs_out_for_the_probes(device):
    rows = check(short_of_memory(lookup), device=device, reversed=summing(USES), one_short=summing(USES - 1))
    assert rows["reversed"].status in ("ok", "oom")  # On a GPU, the order of the sum is a matter of luck.
    row = rows["one_short"]
    assert (row.status, row.check, row.flags) == ("oom", None, ())
    assert "values are wrong" in row.reason
    assert "memory ran out" in row.reason


def forward(reference, **backends):
    return run_here(Op(name="lookup", params={}, dtypes="fp32", inputs=lookups, reference=reference), backends)


@pytest.mark.parametrize(
    ("backend", "status", "reason"),
    [
        (lambda table, ids: (table + 1, ids), "oom", "may be right"),
        (lambda table, ids: (table * torch.nan, ids), "mismatch", "nan for"),
        (lambda table, ids: (table * -torch.inf, ids), "mismatch", "inf for"),
        (lambda table, ids: (table + 1, ids + 1), "mismatch", "output[1]: "),
        (lambda table, ids: (table + 1, ids[1:]), "mismatch", "has shape"),
        (lambda table, ids: (table + 1, ids, ids), "mismatch", "the reference does not"),
    ],
)
def test_what_no_allowance_could_pass_is_a_mismatch_however_short_memory_is(backend, status, reason):
    (row,) = forward(short_of_memory(lambda table, ids: (table.clone(), ids.clone())), wrong=backend).values()
    assert row.status == status
    assert reason in row.reason


def test_an_outputs_dtype_is_not_guessed_when_memory_runs_out():
    def halved(table, ids):
        if table.dtype == torch.float64:
            return table / 2
        return torch.empty(2**55)

    rows = forward(halved, narrow=lambda table, ids: (table / 2).half(), same=lambda table, ids: table / 2)
    assert {(row.status, row.flags) for row in rows.values()} == {("oom", ("reference_failed",))}


def test_no_result_is_called_wrong_when_torch_has_no_memory_to_be_the_yardstick():
    rows = forward(
        lambda table, ids: table * 2, torch=lambda table, ids: torch.empty(2**55), off=lambda table, ids: table
    )
    assert (rows["off"].status, "may be right" in rows["off"].reason) == ("oom", True)


def test_a_prescribed_tolerance_decides_however_short_memory_is():
    def greedy(table, ids):
        return torch.empty(2**55)

    op = Op(name="lookup", params={}, dtypes="fp32", inputs=lookups, reference=greedy, truth=lambda _, inputs: 1.0)
    (row,) = run_here(op, {"off": lambda table, ids: 2.0}, atol=0.1).values()
    assert row.status == "mismatch"
