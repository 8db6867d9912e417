"""Stands in for flashinfer-python 0.6.18: its leading parameters, its demands on operands, and what it computes."""

import contextlib
import itertools
import os
from types import SimpleNamespace

import torch
from torch.nn import functional

from support.stand_ins import attention


def autotune(*, tuning_buckets):
    return contextlib.nullcontext()


def _loaded(*tensors):
    assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors)
    return [each.float() for each in tensors]


def _spans(indptr):
    assert indptr.dtype == torch.int32
    return list(itertools.starmap(slice, itertools.pairwise(indptr.tolist())))


class BatchPrefillWithRaggedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD"):
        assert kv_layout == "NHD"

    def plan(
        self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, *,
        causal=False, window_left=-1, sm_scale=None, q_data_type=torch.float16,
    ):  # fmt: skip
        self.spans = list(zip(_spans(qo_indptr), _spans(kv_indptr), strict=True))
        self.planned = (num_qo_heads, num_kv_heads, head_dim_qk, q_data_type)
        self.options = (sm_scale, window_left if window_left >= 0 else None, 0 if causal else None)

    def run(self, q, k, v):
        assert (q.shape[1], *k.shape[1:], q.dtype) == self.planned
        _loaded(q, k, v)
        return torch.cat([attention(q[rows], k[keys], v[keys], *self.options) for rows, keys in self.spans])


class BatchDecodeWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False, use_tensor_cores=False):
        assert kv_layout == "NHD"

    def plan(
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, *,
        window_left=-1, q_data_type=torch.float16, sm_scale=None,
    ):  # fmt: skip
        assert indices.dtype == last_page_len.dtype == torch.int32
        assert ((last_page_len >= 1) & (last_page_len <= page_size)).all()
        self.pages = [indices[span] for span in _spans(indptr)]
        self.lengths = (indptr.diff() - 1) * page_size + last_page_len
        self.planned = (num_qo_heads, page_size, num_kv_heads, head_dim, q_data_type)
        self.options = (sm_scale, window_left if window_left >= 0 else None)

    def run(self, q, paged_kv_cache):
        assert (q.shape[1], *paged_kv_cache[0].shape[1:], q.dtype) == self.planned
        _loaded(q, *paged_kv_cache)
        return torch.cat([
            attention(query[None], *(cache[pages].flatten(0, 1)[:length] for cache in paged_kv_cache), *self.options)
            for query, pages, length in zip(q, self.pages, self.lengths, strict=True)
        ])  # fmt: skip


def fp8_blockscale_gemm_sm90(input, weight, input_scale=None, weight_scale=None):
    """The kernel ignores the strides of `input_scale`."""
    (rows, depth), (x, weight, weight_scale) = input.shape, _loaded(input, weight, weight_scale)
    x = x * input_scale.as_strided((rows, depth // 128), (1, rows + -rows % 4)).repeat_interleave(128, 1)
    return (x @ (weight * weight_scale.kron(torch.ones(128, 128))[: len(weight)]).T).bfloat16()


gemm = SimpleNamespace(fp8_blockscale_gemm_sm90=fp8_blockscale_gemm_sm90)


class MissingJITCacheError(RuntimeError):
    spec = SimpleNamespace(is_compiled=True)


def _get_cutlass_fused_moe_module(backend):
    assert (backend, os.environ.get("FLASHINFER_DISABLE_JIT")) == ("90", "1")
    raise MissingJITCacheError


jit = SimpleNamespace(MissingJITCacheError=MissingJITCacheError)
fused_moe = SimpleNamespace(
    core=SimpleNamespace(get_cutlass_fused_moe_module=_get_cutlass_fused_moe_module),
    utils=SimpleNamespace(map_to_hybrid_bucket=min),
)


def cutlass_fused_moe(
    input, token_selected_experts, token_final_scales, fc1_expert_weights, fc2_expert_weights, output_dtype,
    quant_scales, *, output=None, tune_max_num_tokens=8192,
):  # fmt: skip
    assert (token_selected_experts.dtype, token_final_scales.dtype) == (torch.int32, torch.float32)
    assert output.dtype == output_dtype
    x, first, second = _loaded(input, fc1_expert_weights, fc2_expert_weights)
    linear, gate = torch.einsum("th,tkih->tki", x, first[token_selected_experts]).chunk(2, -1)
    hidden = functional.silu(gate) * linear
    return [output.copy_(torch.einsum("tki,tkhi,tk->th", hidden, second[token_selected_experts], token_final_scales))]


def rmsnorm(input, weight, eps=1e-6):
    x, weight = _loaded(input, weight)
    return functional.rms_norm(x, weight.shape, weight, eps).to(input.dtype)


def fused_add_rmsnorm(input, residual, weight, eps=1e-6):
    x, earlier, weight = _loaded(input, residual, weight)
    residual.copy_(x + earlier)
    input.copy_(functional.rms_norm(x + earlier, weight.shape, weight, eps))


def layernorm(input, gemma, beta, eps=1e-6):
    assert (input.dtype, gemma.dtype, beta.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    return functional.layer_norm(*_loaded(input), gemma.shape, gemma, beta, eps).bfloat16()


def _gated(input, activation, **options):
    gate, value = _loaded(input)[0].chunk(2, -1)
    return (activation(gate, **options) * value).to(input.dtype)


def silu_and_mul(input):
    return _gated(input, functional.silu)


def gelu_and_mul(input):
    return _gated(input, functional.gelu)


def gelu_tanh_and_mul(input):
    return _gated(input, functional.gelu, approximate="tanh")


def apply_rope_with_cos_sin_cache(positions, query, key, head_size, cos_sin_cache, is_neox=True):
    assert cos_sin_cache.dtype == torch.float32
    turns, width = torch.complex(*cos_sin_cache[positions, None].chunk(2, -1)), cos_sin_cache.shape[1]
    first, second = (
        (slice(width // 2), slice(width // 2, width)) if is_neox else (slice(0, width, 2), slice(1, width, 2))
    )

    def rotated(rows):
        heads = _loaded(rows)[0].view(len(rows), -1, head_size)
        turned = torch.complex(heads[..., first], heads[..., second]) * turns
        heads[..., first], heads[..., second] = turned.real, turned.imag
        return heads.view(rows.shape).to(rows.dtype)

    return rotated(query), rotated(key)
