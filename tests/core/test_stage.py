"""Backends that are timed together use the same memory, and each keeps its own values in it."""

from collections import defaultdict

import pytest
import torch
from attrs import evolve

from opbench import Implementation, Op
from support.running import run_here

DOUBLE = Op(
    name="double",
    inputs=lambda case: {"x": case.randn(64, 33)},
    reference=lambda x: 2 * x,
    differentiable="x",
    input_sets=("normal",),
)
TURNS = {"repeat": 40}  # Four for each backend.
RIVALS = ("first", "second", "third")


def places(device, mode):
    """The addresses that each backend met in its timed calls, by backend and tensor."""
    seen = defaultdict(list)

    def watched(name):
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                y = x + x
                seen[name, "x"].append(x.data_ptr())
                seen[name, "y"].append(y.data_ptr())
                return y

            @staticmethod
            def backward(ctx, dy):
                seen[name, "dy"].append(dy.data_ptr())
                return dy + dy

        return lambda x: Double.apply(x)

    rows = run_here(DOUBLE, {name: watched(name) for name in RIVALS}, mode=mode, device=device, **TURNS)
    assert all(row.correct for row in rows.values())
    return {key: set(addresses[-TURNS["repeat"] - 1 : -1]) for key, addresses in seen.items()}


@pytest.mark.parametrize("mode", ["bwd", "fwd_bwd"])
def test_rivals_read_the_same_addresses(mode):
    seen = places("cpu", mode)
    for tensor in ("x", "dy"):
        assert len(set.union(*(seen[name, tensor] for name in RIVALS))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fwd", "bwd"])
def test_rivals_write_to_the_same_addresses_on_a_gpu(mode):
    seen = places("cuda:0", mode)
    assert len(set.union(*(seen[name, "y"] for name in RIVALS))) == 1


def on_call(number, misdeed):
    calls = []

    def kernel(x):
        calls.append(None)
        result = 2 * x
        if len(calls) == number:
            misdeed(x)
        return result

    return kernel


def write_and_raise(x):
    x.zero_()
    raise RuntimeError("halfway")


@pytest.mark.parametrize("number", [1, 5, 25])
@pytest.mark.parametrize(
    ("misdeed", "status"),
    [
        (lambda x: x.data.zero_(), "rejected"),
        (lambda x: x.t_(), "rejected"),
        (write_and_raise, "error"),
    ],
    ids=["write", "transpose", "raise"],
)
def test_one_bad_call_costs_only_its_own_backend(number, misdeed, status):
    intact = []

    def honest(x):
        intact.append(bool(x.any()))
        return 2 * x

    rows = run_here(DOUBLE, {"before": honest, "bad": on_call(number, misdeed), "after": honest}, **TURNS)
    assert [rows[name].status for name in ("before", "bad", "after")] == ["ok", status, "ok"]
    assert all(intact)


def test_a_backend_that_frees_its_argument_harms_no_rival():
    def frees(x):
        x.untyped_storage().resize_(0)
        raise RuntimeError("freed")

    rows = run_here(DOUBLE, {"before": lambda x: 2 * x, "bad": frees, "after": lambda x: 2 * x}, **TURNS)
    assert [rows[name].status for name in ("before", "bad", "after")] == ["ok", "error", "ok"]


def test_scratch_keeps_each_backends_state():
    op = evolve(
        DOUBLE,
        inputs=lambda case: {"x": case.randn(64, 33), "calls": case.zeros(1, dtype=torch.int64)},
        reference=lambda x, calls: 2 * x,
        scratch="calls",
    )
    counted = defaultdict(list)

    def counting(name):
        def kernel(x, calls):
            counted[name].append(calls.add_(1).item())
            return 2 * x

        return kernel

    rows = run_here(op, {name: counting(name) for name in RIVALS}, **TURNS)
    for name in RIVALS:
        assert rows[name].correct
        assert counted[name] == list(range(1, len(counted[name]) + 1))


def test_a_prepared_graph_outlives_a_rivals_turn():
    prepared = Implementation(
        op="double", backend="prepared", build=lambda _: lambda y: y, prepare=lambda x: {"y": x * x}
    )
    square = evolve(DOUBLE, reference=lambda x: x * x)
    rows = run_here(square, {"prepared": prepared, "plain": lambda x: x * x}, mode="bwd", **TURNS)
    assert all(row.correct for row in rows.values())


def test_a_result_that_is_cached_while_timed_is_caught_beside_a_rival():
    results = []

    def caches(x):
        if len(results) < 5:
            results.append(2 * x)
        return results[-1]

    rows = run_here(DOUBLE, {"caches": caches, "plain": lambda x: 2 * x}, **TURNS)
    assert (rows["caches"].status, rows["plain"].status) == ("mismatch", "ok")
