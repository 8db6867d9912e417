"""The calls of FlashAttention-4. It takes [batch, sequence, heads, head_dim], and copies what it cannot load."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbench import Case, Unsupported
from opbench_flash_attention.importing import import_cute
from opbench_ops_attention.operands import require_fused, require_last_diagonal

_cute = import_cute()
_HEAD_DIMS = {9: range(8, 257, 8), 10: (*range(8, 129, 8), 256)}
"""By the major compute capability."""


def build_dense(case: Case) -> Callable[..., Tensor]:
    """The backend of `flash_attention` for a case."""
    require_last_diagonal(case)
    return _if_supported(case, _dense)


def build_varlen(case: Case) -> Callable[..., Tensor]:
    """The backend of `varlen_attention` for a case."""
    return _if_supported(case, _varlen)


def build_paged(case: Case) -> Callable[..., Tensor]:
    """The backend of `paged_attention` for a case."""
    return _if_supported(case, _paged)


def _if_supported(case: Case, call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    if (major := torch.cuda.get_device_capability(case.device)[0]) not in _HEAD_DIMS:
        raise Unsupported("needs compute capability 9 or 10")
    require_fused(case, _HEAD_DIMS[major])
    return call


def _options(causal: object, scale: float | None = None, window: int | None = None) -> dict[str, Any]:
    """Its window counts the keys before the query's own."""
    return {"softmax_scale": scale, "causal": bool(causal), "window_size": (window - 1, 0) if window else (None, None)}


def _dense(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    output: Tensor = _cute.flash_attn_func(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **_options(**options)
    )[0]
    return output.transpose(1, 2)


def _varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_len: int, **options: Any) -> Tensor:
    starts = cu_seqlens.contiguous()
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": max_len, "max_seqlen_k": max_len}
    output: Tensor = _cute.flash_attn_varlen_func(q, k, v, **lengths, **_options(**options))[0]
    return output


def _paged(q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, lengths: Tensor, **options: Any) -> Tensor:
    output: Tensor = _cute.flash_attn_varlen_func(
        q[:, None],
        k_cache,
        v_cache,
        page_table=block_table,
        seqused_k=lengths.contiguous(),
        max_seqlen_k=block_table.shape[1] * k_cache.shape[1],
        num_splits=0,  # The library then chooses how to share out the keys.
        **_options(causal=False, **options),
    )[0]
    return output[:, 0]
