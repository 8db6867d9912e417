"""Kernels that turn operands into what the tensor cores multiply."""

import torch
import triton
import triton.language as tl

from opbench.sdk import MX_BLOCK
from opbench_triton.launching import launch
from opbench_triton.tiling import ceil_div, clamp, power_of_two

BLOCK = tl.constexpr(MX_BLOCK)
_TILE_VALUES = 4096
_LEAST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)
_ROUNDER = tl.constexpr(1.5 * 2**23)
"""Adding this leaves an fp32 number no bits for a fraction, so it rounds to the nearest, ties to even."""


@triton.jit
def decode_mx(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """A tile of fp8 values, or of bytes of two fp4 values, times its E8M0 scales. The result is exact in bf16."""
    exponents = scales.to(tl.int32)
    # The top fraction bit turns exponent 0 into 2^-127 and exponent 255 into NaN, as E8M0 defines them.
    factors = ((exponents << 23) | tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0)).to(
        tl.float32, bitcast=True
    )
    if values.dtype == tl.uint8:
        codes = tl.interleave(values & 0xF, values >> 4).to(tl.uint16)
        # Placed so, E2M1's bits are an fp16 number 2^14 times too small, its subnormal included.
        halves = (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.float16, bitcast=True) * 16384
    else:
        halves = values.to(tl.float16)
    blocks = halves.to(tl.float32).reshape(scales.shape[0], scales.shape[1], BLOCK) * factors[:, :, None]
    return blocks.reshape(halves.shape).to(tl.bfloat16)


@triton.jit
def _expand_mx(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_count: int,
    stored: int,
    blocks: int,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    across = tl.cdiv(blocks, BLOCKS)
    rows = ((tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    first, present = tl.program_id(0) % across * BLOCKS, rows < row_count
    block_bytes: tl.constexpr = BLOCK // 2 if values.dtype.element_ty == tl.uint8 else BLOCK
    at = first * block_bytes + tl.arange(0, BLOCKS * block_bytes)[None, :]
    tile = tl.load(values + rows * stored + at, mask=present & (at < stored), other=0.0)
    at = first + tl.arange(0, BLOCKS)[None, :]
    decoded = decode_mx(tile, tl.load(scales + rows * blocks + at, mask=present & (at < blocks), other=0))
    at = first * BLOCK + tl.arange(0, BLOCKS * BLOCK)[None, :]
    tl.store(out + rows * (blocks * BLOCK) + at, decoded, mask=present & (at < blocks * BLOCK))


def expand_mx(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """An MX operand in bf16, with its last block filled up with zeros."""
    blocks = scales.shape[-1]
    out = values.new_empty((*values.shape[:-1], blocks * MX_BLOCK), dtype=torch.bfloat16)
    row_count, rows, across = scales.numel() // blocks, 16, _TILE_VALUES // 16 // MX_BLOCK
    programs, tensors = ceil_div(row_count, rows) * ceil_div(blocks, across), (values.contiguous(), scales.contiguous())
    launch(_expand_mx, programs, (*tensors, out), (row_count, values.shape[-1], blocks), (rows, across))
    return out


@triton.jit
def _quantize_rows(x: tl.tensor, values: tl.tensor, scales: tl.tensor, depth: int, WIDTH: tl.constexpr) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    largest = tl.zeros((WIDTH,), tl.float32)
    for start in range(0, depth, WIDTH):
        part = tl.load(x + row * depth + start + lanes, mask=start + lanes < depth, other=0.0)
        largest = tl.maximum(largest, part.to(tl.float32).abs(), propagate_nan=tl.PropagateNan.ALL)
    # Exact division: a bf16 row has many values that fall on a tie, and a reciprocal would round them otherwise.
    scale = tl.maximum(tl.div_rn(tl.max(largest), 127.0), _LEAST_SCALE)
    scale += tl.sum(largest * 0)  # `tl.max` skips a NaN, which must reach the result.
    tl.store(scales + row, scale)
    for start in range(0, depth, WIDTH):
        part = tl.load(x + row * depth + start + lanes, mask=start + lanes < depth, other=0.0)
        whole = tl.div_rn(part.to(tl.float32), scale) + _ROUNDER - _ROUNDER
        tl.store(values + row * depth + start + lanes, whole.to(tl.int8), mask=start + lanes < depth)


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 values and a scale a row, as `opbench.quantize` gives them."""
    rows, depth = x.shape
    values, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty((rows, 1), dtype=torch.float32)
    width = clamp(power_of_two(depth), 256, 1024)
    launch(_quantize_rows, rows, (x.contiguous(), values, scales), (depth,), (width,), warps=2)
    return values, scales
