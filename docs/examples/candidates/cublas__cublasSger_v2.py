"""A rank-one update, with tiles that are long in the direction of memory."""

import triton
import triton.language as tl

ROWS = 256
COLS = 8


@triton.jit
def ger_kernel(
    x_ptr, y_ptr, a_ptr, m, n, alpha, x_first, incx, y_first, incy, lda, ROWS: tl.constexpr, COLS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[:, None]
    x = tl.load(x_ptr + x_first + rows * incx, rows < m)
    y = tl.load(y_ptr + y_first + cols * incy, cols < n)
    a, inside = a_ptr + rows + cols * lda, (rows < m) & (cols < n)
    tl.store(a, tl.load(a, inside) + alpha * x * y, inside)


def cublasSger_v2(m, n, alpha, x, incx, y, incy, A, lda):
    x_first, y_first = max(0, (1 - m) * incx), max(0, (1 - n) * incy)
    grid = triton.cdiv(m, ROWS), triton.cdiv(n, COLS)
    ger_kernel[grid](x, y, A, m, n, alpha, x_first, incx, y_first, incy, lda, ROWS, COLS)
    return A
