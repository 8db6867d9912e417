"""Copies several rows in each program, so that narrow tables keep the memory busy too."""

import triton
import triton.language as tl

TILE = 2048


@triton.jit
def embedding_kernel(table_ptr, indices_ptr, out_ptr, count, width, row, col, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    inside = (rows < count) & (cols < width)
    picked = tl.load(indices_ptr + rows, rows < count)
    tl.store(out_ptr + rows * width + cols, tl.load(table_ptr + picked * row + cols * col, inside), inside)


def embedding(weight, indices, padding_idx=-1, scale_grad_by_freq=False, sparse=False):
    count, width = indices.numel(), weight.shape[1]
    out = weight.new_empty(*indices.shape, width)
    cols = min(triton.next_power_of_2(width), TILE)
    grid = triton.cdiv(count, TILE // cols), triton.cdiv(width, cols)
    embedding_kernel[grid](weight, indices.contiguous(), out, count, width, *weight.stride(), TILE // cols, cols)
    return out
