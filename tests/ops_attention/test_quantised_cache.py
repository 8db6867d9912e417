import functools

import pytest
import torch

from opbench import Case, dequantize
from opbench_ops_attention.quantised_cache import OP
from support.running import run_here

SHAPE = {"batch_size": 2, "num_heads": 4, "num_kv_heads": 2, "q_len": 5, "cache_len": 295, "head_dim": 64}
FORMATS = [("int8", "bf16"), ("fp8", "bf16"), ("mxfp8", "bf16"), ("int8", "int8")]


def by_hand(q, k, v, k_scale, v_scale, causal, q_scale=None, steps=None, shift=0):
    def wide(values, scales):
        return values.float() * scales if scales.is_floating_point() else dequantize(values, scales, "mxfp8").float()

    k, v = (wide(*pair).repeat_interleave(2, 1) for pair in ((k, k_scale), (v, v_scale)))
    scores = (q.float() if q_scale is None else wide(q, q_scale)) @ k.mT / 8
    scores += torch.full(scores.shape[2:], -torch.inf).triu(k.shape[2] - q.shape[2] + 1 + shift)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    rounded = weights.bfloat16().float() if steps is None else (weights * steps).round() / steps
    return (rounded @ v / weights.sum(-1, keepdim=True)).bfloat16()


@pytest.mark.parametrize(("cache", "compute"), FORMATS)
def test_weights_may_be_rounded_as_the_compute_dtype_allows_and_no_more(cache, compute):
    kernels = {
        "right": by_hand,
        "in_int8": functools.partial(by_hand, steps=127),
        "in_int4": functools.partial(by_hand, steps=7),
        "sees_ahead": functools.partial(by_hand, shift=1),
        "other_scale": lambda v_scale, **rest: by_hand(v_scale=rest["k_scale"].flip(1), **rest),
    }
    case = {**SHAPE, "cache_dtype": cache, "compute_dtype": compute}
    rows = run_here(OP.name, kernels | {"torch": None}, case=case, check_only=True)
    assert {name for name, row in rows.items() if row.correct} == {"torch", "right", *["in_int8"] * (compute == "int8")}


@pytest.mark.parametrize(
    ("formats", "query_bytes", "scale_bytes"),
    [*zip(FORMATS, (2, 2, 2, 1), (2 * 128 * 4, 2 * 128 * 4, 2 * 1200 * 2, (4 + 2 + 2) * 4), strict=True)],
)
def test_the_cache_counts_a_byte_a_value(formats, query_bytes, scale_bytes):
    case = Case(
        OP.resolve({**OP.params, **SHAPE, "dtype": "bf16", "cache_dtype": formats[0], "compute_dtype": formats[1]})
    )
    work = OP.work(case, OP.inputs(case))
    assert (work.flops, work.dtype) == (4 * 64 * 8 * sum(range(296, 301)), formats[1])
    assert (work.read_bytes, work.write_bytes) == (40 * 64 * query_bytes + 2 * 1200 * 64 + scale_bytes, 40 * 64 * 2)
