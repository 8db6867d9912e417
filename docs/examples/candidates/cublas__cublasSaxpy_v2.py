"""With a negative increment, a vector starts at the far end of its buffer."""

import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def axpy_kernel(x_ptr, y_ptr, n, alpha, x_first, incx, y_first, incy, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = y_ptr + y_first + at * incy
    tl.store(y, tl.load(y, at < n) + alpha * tl.load(x_ptr + x_first + at * incx, at < n), at < n)


def cublasSaxpy_v2(n, alpha, x, incx, y, incy):
    x_first, y_first = (max(0, (1 - n) * step) for step in (incx, incy))
    axpy_kernel[(triton.cdiv(n, BLOCK),)](x, y, n, alpha, x_first, incx, y_first, incy, BLOCK)
    return y
