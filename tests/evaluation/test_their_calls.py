"""Calls under KernelGenBench's own names for the datasets."""

from copy import deepcopy

import pytest
import torch

import opbench_evaluation
from opbench import Case
from opbench.sdk import registry
from opbench_evaluation.generation.verify import make_request
from opbench_evaluation.loaders import definitions
from opbench_evaluation.their_calls import their_arguments, their_caller

GEMM = {"m": 2, "n": 3, "k": 5}
DECODING = {"sequences": 1, "longest": 3, "heads": 1, "kv_heads": 1, "head_size": 64, "block_size": 16}
REPACKING = {"experts": 2, "size_k": 128, "size_n": 64}
PRODUCT = {"m": 2, "n": 128, "k": 256, "group_size": 128}
SEQUENCES = {"sequences": 1, "longest": 1, "block_size": 8}


def drawn(name, **params):
    op = registry().op(name)
    return op.inputs(Case({**op.params, **({"dtype": op.dtypes[0]} if op.dtypes else {}), **params}))


def called(name, function, inputs):
    return their_caller(name, function, registry().op(name).signatures["default"])(**inputs)


@pytest.mark.parametrize(
    ("name", "params", "key", "shape"),
    [
        ("cublas::cublasSgemm_v2", GEMM, "A", (2, 5)),
        ("cublas::cublasCgemm_v2", GEMM, "A", (5, 2)),
        ("cublas::cublasSgemmStridedBatched", GEMM | {"batchCount": 4}, "C", (4, 2, 3)),
        ("cublas::cublasSgemmStridedBatched", GEMM | {"batchCount": 4, "pad": 3}, "C", (4, 1, 18)),
        ("cublas::cublasSgemvStridedBatched", {"m": 2, "n": 3, "batchCount": 4}, "x", (4, 3)),
        ("cublas::cublasSger_v2", {"m": 2, "n": 3, "pad": 3}, "A", (2, 3)),
        ("vllm::cp_gather_cache", SEQUENCES, "dst", (1, 9, 64)),
        ("vllm::gather_and_maybe_dequant_cache", SEQUENCES, "dst", (1, 1, 576)),
        ("vllm::paged_attention_v1", DECODING | {"heads": 2, "kv_heads": 2}, "key_cache", (4, 2, 16, 64)),
        ("vllm::paged_attention_v1", DECODING | {"kv_cache_dtype": "fp8"}, "key_cache", (4, 1, 16, 64)),
        ("vllm::paged_attention_v1", DECODING, "value_cache", (4, 1, 16, 64)),
        ("vllm::rotary_embedding", {"tokens": 1, "head_size": 64}, "cos_sin_cache", (4096, 64, 1)),
        ("vllm::paged_attention_v2", DECODING, "k_scale", ()),
        ("vllm::cutlass_scaled_mm_azp", {"m": 2, "n": 16, "k": 16}, "azp_adj", (16,)),
    ],
)
def test_an_argument_is_the_same_memory_in_their_shape(name, params, key, shape):
    inputs = drawn(name, **params)
    view = their_arguments(name, inputs)[key]
    assert (view.shape, view.data_ptr()) == (shape, inputs[key].data_ptr())


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(
    ("name", "params", "key", "shape"),
    [
        ("vllm::gptq_gemm", PRODUCT, "b_g_idx", (256,)),
        ("vllm::gptq_shuffle", {"k": 64, "n": 64, "bit": 3}, "q_perm", (64,)),
        ("vllm::gptq_marlin_moe_repack", REPACKING, "perm", (2, 128)),
        ("vllm::awq_marlin_moe_repack", REPACKING, "perm", (2, 128)),
        ("vllm::gptq_marlin_gemm", PRODUCT, "perm", (256,)),
    ],
)
def test_an_order_of_rows_is_always_given_and_changes_no_result(name, params, key, shape, act_order):
    op = registry().op(name)
    inputs = drawn(name, **params, **({"act_order": act_order} if "act_order" in op.params else {}))
    order = their_arguments(name, inputs)[key]
    assert (order.shape, order.dtype) == (shape, torch.int32)
    assert their_arguments(name, inputs)[key] is order
    ours, theirs = deepcopy(inputs), deepcopy(inputs) | {key: order}
    results = [[op.reference(**given), *(given[written] for written in op.mutates)] for given in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("group_size", "groups"), [(128, [0] * 128 + [1] * 128), (-1, [0] * 256)])
def test_marlin_is_always_given_the_group_of_each_row(group_size, groups):
    name = "vllm::gptq_marlin_gemm"
    inputs = drawn(name, **PRODUCT | {"group_size": group_size, "act_order": False})
    assert their_arguments(name, inputs)["g_idx"].tolist() == groups


def test_arguments_are_keywords_where_their_tests_name_them():
    def candidate(out, query, key_cache, value_cache, /, **named):
        assert (named["block_size"], named["alibi_slopes"]) == (16, None)
        return out

    name = "vllm::paged_attention_v1"
    assert called(name, candidate, drawn(name, **DECODING)) is None


def test_a_keyword_that_the_dispatcher_always_passes_may_be_required():
    made = called("aten::zeros", lambda size, *, pin_memory: torch.zeros(size, pin_memory=pin_memory), {"size": [2]})
    assert made.shape == (2,)


def test_a_routine_may_return_nothing_or_one_of_its_buffers():
    inputs = drawn("cublas::cublasZswap_v2", n=3)
    before = inputs["x"].clone()
    for candidate in (lambda *_: None, lambda n, x, *_: x, lambda n, x, incx, y, *_: y):
        x, y = called("cublas::cublasZswap_v2", candidate, inputs)
        assert x is inputs["x"]
        assert y is inputs["y"]
        assert x.equal(before)


def test_a_prompt_gives_the_shapes_that_a_candidate_gets():
    cases = {"cublas::cublasSgemm_v2": GEMM | {"dtype": "fp32"}}
    (plain,), (theirs,) = (definitions([], cases, their_calls).values() for their_calls in (False, True))
    assert "shape [2, 5]" in theirs
    assert "shape [2, 5]" not in plain


RANK_ONE_UPDATE = """
def cublasSger_v2(m, n, alpha, x, incx, y, incy, A, lda):
    x, y = (v[::inc] if inc > 0 else v[::-inc].flip(0) for v, inc in ((x, incx), (y, incy)))
    return A {sign} alpha * torch.outer(x, y)
"""


def test_only_their_dataset_names_ask_for_their_calls(tmp_path):
    name = "cublas::cublasSger_v2"
    rules = {"device": "cpu", "allow_torch": True, "held_out": False, "keys": {"check_only": True}}
    with opbench_evaluation.Judge(dataset="KernelGenBench-cublas", **rules) as judge:
        assert judge.grade(name, RANK_ONE_UPDATE.format(sign="+")).status == "passed"
        assert judge.grade(name, RANK_ONE_UPDATE.format(sign="-")).status == "mismatch"
        assert make_request(judge, name, lock=tmp_path).judge["dataset"] == ["KernelGenBench-cublas"]
    with opbench_evaluation.Judge(dataset="cublas", **rules) as judge:
        assert not judge.config.protocol.their_calls
