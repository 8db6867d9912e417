"""The ATen ops that xpu-perf's workloads have, and the `aten` dataset does not."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from opbench import BadCase, Case, Check, Op, Trial
from opbench.sdk import any_values, failed, identical, merge_checks
from opbench_ops_aten.op_builder import NUMBERS, aten, shapes
from opbench_ops_aten.pointwise import ELEMENTWISE
from opbench_ops_aten.reductions import KEPT_DIMS, ROWS, TIED_SETS, tied
from opbench_ops_aten.values import between, given, near_zero, tensor

_aten = functools.partial(aten, datasets=("xpu_perf",))
_MATRICES = shapes([37, 129], [[1024, 4096], [131072, 256]], [[1, 8], [19, 301], [3, 5003], [1025, 9]], ranks=[2])
_POINTWISE = {
    "exp": ("e to the power of self.", between(-6, 6)),
    "log": ("The natural logarithm.", between(0.01, 20)),
    "sqrt": ("The square root.", between(0, 20)),
}


def _largest(case: Case) -> dict[str, object]:
    if not 0 < case["k"] <= case["shape"][-1]:
        raise BadCase(f"k must be from 1 to {case['shape'][-1]}, not {case['k']}")
    return {"self": tied(case), "k": case["k"], "sorted": False}


def _largest_in_any_order(trial: Trial) -> Check:
    """Any of several equal values may be chosen, but no position twice."""
    true, source = trial.expected()["output[0]"].values, trial.inputs["self"]
    forms = {"output[0]": any_values(true.shape, source.dtype), "output[1]": any_values(true.shape, torch.int64)}
    if not (form := identical(trial.produced, forms)):
        return form
    values, indices = trial.result
    if not ((indices >= 0) & (indices < source.shape[-1])).all() or not indices.sort().values.diff().all():
        return failed("output[1]", "has a position twice, or one outside its row")
    largest = identical(values.sort().values, true.sort().values, "output[0] in order")
    return merge_checks([largest, identical(source.gather(-1, indices), values, "self at output[1]")])


def _index_add(case: Case) -> dict[str, Any]:
    return {"self": tensor(case), "dim": 0, "index": case.randperm(case["shape"][0]), "source": tensor(case)}


def ops() -> Iterator[Op]:
    """The ops of this family."""
    for name, (formula, draw) in _POINTWISE.items():
        arguments = functools.partial(lambda draw, case: {"self": tensor(case, draw)}, draw)
        yield _aten(name, formula, ELEMENTWISE, arguments, hazards={} if name == "exp" else near_zero("self"))
    exact: dict[str, Any] = {"dtypes": NUMBERS, "input_sets": TIED_SETS, "exact": True}
    for name, word in (("max", "largest"), ("min", "least")):
        yield _aten(
            name,
            f"The {word} values along dim, and the int64 position of the first of each.",
            ROWS,
            lambda case: {"self": tied(case), **given(case, "dim", "keepdim")},
            overloads="dim",
            params={"dim": -1, "keepdim": False},
            variants=KEPT_DIMS,
            **exact,
        )
    yield _aten(
        "topk",
        "The k largest values of each row in any order, and their int64 positions.",
        _MATRICES,
        _largest,
        params={"k": 8},
        variants=[{"k": k} for k in (8, 1, 5, 2)],
        check=_largest_in_any_order,
        **exact,
    )
    yield _aten("index_add_", "Adds row i of source to row index[i] of self; returns self.", _MATRICES, _index_add)
