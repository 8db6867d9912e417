"""Candidates that were written for KernelGenBench's own tests."""

import ctypes

import pytest
import torch

import opbench_evaluation
from opbench import Case
from opbench.sdk import registry
from opbench_evaluation.signatures import caller


def test_a_batched_routine_gets_and_returns_addresses():
    op = registry().op("cublas::cublasSgemvBatched")
    inputs = op.inputs(Case({**op.params, "batchCount": 3, "m": 2, "n": 2, "dtype": "fp32"}))

    def candidate(trans, m, n, alpha, matrices, lda, xs, incx, beta, ys, incy, count):
        for index, address in enumerate(ys.tolist()):
            ctypes.c_float.from_address(address).value = index
        return ys

    assert caller(candidate, op.signatures["default"])(**inputs) is inputs["yarray"]
    assert inputs["yarray"][:, 0].tolist() == [0, 1, 2]


def test_a_weight_type_is_its_name_and_has_vllms_fields():
    given = caller(lambda kind: [kind], "f(b_q_type: ScalarType)")(b_q_type="uint4b8")[0]
    assert (given, given.size_bits, given.bias) == ("uint4b8", 4, 8)


def test_an_optional_argument_may_be_left_out_only_while_it_has_its_default():
    call = caller(lambda x: x, "f(x, starts=None, causal=True)")
    assert call(x=1, starts=None, causal=True) == 1
    with pytest.raises(TypeError):
        call(x=1, starts=torch.ones(2), causal=True)


def test_a_dtype_of_torch_is_not_taken_for_a_weight_type():
    call = caller(lambda self, dtype: self.to(dtype), "to_dtype(self: Tensor, dtype: ScalarType)")
    assert call(self=torch.ones(1), dtype=torch.int8).dtype == torch.int8


def test_a_keyword_may_be_left_out_only_while_it_asks_for_nothing():
    call = caller(lambda self: self, registry().op("aten::zeros_like").signatures["default"])
    assert call(self=1, pin_memory=False, memory_format=torch.preserve_format) == 1
    with pytest.raises(TypeError):
        call(self=1, memory_format=torch.contiguous_format)


def test_a_last_memory_format_may_be_left_out_only_while_it_asks_for_nothing():
    call = caller(lambda self, dtype: self, registry().op("aten::to").signatures["dtype"])
    given = {"self": 1, "dtype": torch.int8, "non_blocking": False, "copy": False}
    assert call(**given, memory_format=torch.preserve_format) == 1
    with pytest.raises(TypeError):
        call(**given, memory_format=torch.contiguous_format)


RANK_ONE_UPDATE = """
def cublasCgeru_v2(m, n, alpha, x, incx, y, incy, A, lda):
    x, y = (v[::inc] if inc > 0 else v[::-inc].flip(0) for v, inc in ((x, incx), (y, incy)))
    A.as_strided((m, n), (1, lda)).add_({alpha} * torch.outer(x, y))
    return A
"""


def test_a_complex_alpha_may_be_refused_but_not_ignored():
    name, keys = "cublas::cublasCgeru_v2", {"check_only": True}
    with opbench_evaluation.Judge(device="cpu", ops=name, allow_torch=True, held_out=False, keys=keys) as judge:
        refusing, ignoring = (
            judge.grade(name, RANK_ONE_UPDATE.format(alpha=a)) for a in ("float(alpha)", "alpha.real")
        )
    assert refusing.status == "passed"
    assert ignoring.status == "mismatch"
    assert "complex_alpha" in ignoring.reason
