"""Expands MX operands to bf16, which holds them exactly, for GPUs that cannot multiply them."""

import torch
import triton
import triton.language as tl

from opbench.sdk import MX_BLOCK
from opbench_triton.tiling import ceil_div, power_of_two

_BLOCK = tl.constexpr(MX_BLOCK)
_ROWS = 2 * MX_BLOCK


def expand(values: torch.Tensor, scales: torch.Tensor, length: int, head_dim: int, *, along_rows: bool) -> torch.Tensor:
    """The values that an MX operand stands for.

    [batch, heads, length, head_dim] from blocks that lie along the sequence, or else along the head.
    """
    result = torch.empty((*values.shape[:2], length, head_dim), dtype=torch.bfloat16, device=values.device)
    if result.numel():
        _expand[(result.shape[0] * result.shape[1] * ceil_div(length, _ROWS),)](
            values.contiguous().view(torch.uint8),
            scales.contiguous(),
            result,
            length,
            HEAD_DIM=head_dim,
            WIDTH=power_of_two(head_dim),
            ROWS=_ROWS,
            ALONG_ROWS=along_rows,
            PACKED=2 if values.dtype == torch.uint8 else 1,
            enable_fp_fusion=True,
        )
    return result


@triton.jit(do_not_specialize=["length"])
def _expand(
    values: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    length: int,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ALONG_ROWS: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length, ROWS)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    rows, cols = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (rows < length) & (cols < HEAD_DIM)
    codes = tl.load(values + _offsets(head, rows, cols, length, HEAD_DIM, PACKED, ALONG_ROWS), inside).to(tl.int32)
    exponents = tl.load(scales + _offsets(head, rows, cols, length, HEAD_DIM, _BLOCK, ALONG_ROWS), inside).to(tl.int32)
    # Each format's bits, moved to their places in an fp16, are the value over a fixed power of two.
    if PACKED == 2:
        codes >>= (rows if ALONG_ROWS else cols) % 2 * 4
        bits, unit = (codes & 8) << 12 | (codes & 7) << 9, 2.0**14
    else:
        bits, unit = (codes & 128) << 8 | (codes & 127) << 7, 2.0**8
    elements = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * unit
    factors = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    tl.store(result + _offsets(head, rows, cols, length, HEAD_DIM, 1, False), elements * factors, inside)


@triton.jit
def _offsets(
    head: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    length: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SHARED: tl.constexpr,
    ALONG_ROWS: tl.constexpr,
) -> tl.tensor:
    """Where each value's byte lies, in a tensor in which `SHARED` neighbours have the same one."""
    if ALONG_ROWS:
        offsets = (head * tl.cdiv(length, SHARED) + rows // SHARED) * HEAD_DIM + cols
    else:
        offsets = (head * length + rows) * ((HEAD_DIM + SHARED - 1) // SHARED) + cols // SHARED
    return offsets
