"""Compiles and launches the attention kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbench import Case, Unsupported
from opbench_ops_attention import Fused
from opbench_ops_attention.fused import Operands
from opbench_tilelang.attention import backward, forward
from opbench_tilelang.attention.schedule import share_out
from opbench_tilelang.attention.steps import MASKS, tile_width
from opbench_tilelang.compiling import compile_kernel

_ALIGNMENT = 8
"""The copy engine needs rows that are multiples of 16 bytes."""
_HOPPER = (9, 0)
_LONGEST_SEQUENCE = 2**29
_PASSES = {
    "tl.enable_fast_math": True,
    # With ten times this, its default, Z3 takes seconds more for the same code. 1,000 is enough, and 300 is not.
    "arith.z3_rlimit": 10_000,
    # The kernels give each warp its role and place every barrier themselves.
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
}


def build(case: Case) -> Callable[..., Tensor]:
    """The attention backend for a case that its kernels support."""
    if case["dtype"] not in ("bf16", "fp16"):
        raise Unsupported("runs bf16 and fp16 only")
    if case["head_dim"] > (largest := 256 if case.mode == "fwd" else 128):
        raise Unsupported(f"head_dim must be at most {largest} for {case.mode}")
    if max(case["q_len"], case["kv_len"]) > _LONGEST_SEQUENCE:
        raise Unsupported(f"sequences must be at most {_LONGEST_SEQUENCE:,} long")
    if torch.cuda.get_device_capability(case.device) != _HOPPER:
        raise Unsupported("needs a Hopper GPU (compute capability 9.0)")
    multiprocessors = torch.cuda.get_device_properties(case.device).multi_processor_count
    return Fused(functools.partial(attend, multiprocessors), differentiate, _ALIGNMENT)


@functools.cache
def compiled(kernel: Callable[..., Any], width: int, dtype: torch.dtype, *more: object) -> Any:
    """A compiled attention kernel, cached.

    `width` is that of the tiles in the forward pass, and of a head in the backward pass. Every other size is an
    argument, so a sweep over lengths, heads and masks compiles at most twice.
    """
    constants = width, str(dtype).removeprefix("torch."), *more
    return compile_kernel(kernel, *constants, target={"kind": "cuda", "arch": "sm_90a"}, pass_configs=_PASSES)


def attend(multiprocessors: int, operands: Operands) -> tuple[Tensor, Tensor]:
    """Launches the forward kernel. Gives the output, and each row's statistics for the backward pass."""
    q, k, v = operands[:3]
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = q.shape, k.shape
    output = torch.empty_like(q)
    statistics = q.new_empty((batch * heads, q_len, 2), dtype=torch.float32)
    width = tile_width(head_dim)
    tiles = forward.tiles_for(width, kv_len)
    blocks = multiprocessors if tiles.jobs > 1 else None
    shares = share_out(batch * kv_heads, heads // kv_heads, q_len, operands.band, operands.mask.has_diagonal, blocks)
    compiled(forward.attend, width, q.dtype, tiles)(
        *_by_head(q, k, v, output), statistics, *_mask_arguments(operands), *shares
    )
    return output, statistics


def differentiate(
    operands: Operands, output: Tensor, statistics: Tensor, incoming: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Launches the backward kernels. Gives the gradients of Q, K and V."""
    q, k, v = operands[:3]
    cells = len(statistics) * -(-q.shape[2] // backward.ROWS)
    dq, dk, dv = torch.empty_like(q, dtype=torch.float32), torch.empty_like(k), torch.empty_like(v)
    compiled(backward.differentiate, q.shape[3], q.dtype)(
        *_by_head(q, k, v, output, incoming),
        statistics,
        statistics.new_empty(cells, backward.TERMS),
        statistics.new_zeros(1, dtype=torch.int32),
        *_by_head(dq, dk, dv),
        *_mask_arguments(operands),
        operands.band,
    )
    return dq.to(q.dtype), dk, dv


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().flatten(0, 1) for tensor in tensors]


def _mask_arguments(operands: Operands) -> tuple[Tensor, int, int, float]:
    mask = operands.mask
    unread = functools.partial(operands.q.new_empty, 1, dtype=torch.int32)
    return (
        unread() if mask.lengths is None else mask.lengths.contiguous(),
        MASKS.index(mask.mask),
        mask.shift,
        operands.scale,
    )
