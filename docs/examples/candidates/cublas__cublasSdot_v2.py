"""Partial sums from many programs, then one program that adds them up."""

import triton
import triton.language as tl

BLOCK = 2048
PARTS = 1024


@triton.jit
def partial_kernel(x_ptr, y_ptr, parts_ptr, n, x_first, incx, y_first, incy, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + x_first + at * incx, at < n, other=0)
        total += x * tl.load(y_ptr + y_first + at * incy, at < n, other=0)
    tl.store(parts_ptr + tl.program_id(0), tl.sum(total))


@triton.jit
def final_kernel(parts_ptr, result_ptr, count, PARTS: tl.constexpr):
    at = tl.arange(0, PARTS)
    tl.store(result_ptr, tl.sum(tl.load(parts_ptr + at, at < count, other=0)))


def cublasSdot_v2(n, x, incx, y, incy, result):
    x_first, y_first = (max(0, (1 - n) * step) for step in (incx, incy))
    parts = x.new_empty(min(PARTS, triton.cdiv(n, BLOCK)))
    partial_kernel[(len(parts),)](x, y, parts, n, x_first, incx, y_first, incy, BLOCK, num_warps=8)
    final_kernel[(1,)](parts, result, len(parts), PARTS)
    return result
