"""Column-major storage and transposes are only strides. C is not read when beta is 0."""

import triton
import triton.language as tl

TILE = 64
DEPTH = 16


@triton.jit
def gemm_kernel(
    a_ptr, b_ptr, c_ptr, m, n, k, alpha, beta, a_row, a_col, b_row, b_col, ldc, TILE: tl.constexpr, DEPTH: tl.constexpr
):
    # The tile is worked out transposed, so that its last dimension is the one that is contiguous in C.
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, k, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        a = tl.load(a_ptr + rows * a_row + inner[:, None] * a_col, (rows < m) & (inner[:, None] < k), other=0)
        b = tl.load(b_ptr + inner[None, :] * b_row + cols * b_col, (inner[None, :] < k) & (cols < n), other=0)
        total = tl.dot(b, a, total, input_precision="ieee")
    c, inside = c_ptr + rows + cols * ldc, (rows < m) & (cols < n)
    tl.store(c, alpha * total + beta * tl.load(c, inside & (beta != 0), other=0), inside)


def cublasSgemm_v2(transa, transb, m, n, k, alpha, A, lda, B, ldb, beta, C, ldc):
    a_strides = (1, lda) if transa == "N" else (lda, 1)
    b_strides = (1, ldb) if transb == "N" else (ldb, 1)
    grid = triton.cdiv(m, TILE), triton.cdiv(n, TILE)
    gemm_kernel[grid](A, B, C, m, n, k, alpha, beta, *a_strides, *b_strides, ldc, TILE, DEPTH)
    return C
