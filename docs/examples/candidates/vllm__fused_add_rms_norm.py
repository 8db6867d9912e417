"""Both results are written in place, and nothing is returned."""

import triton
import triton.language as tl


@triton.jit
def add_norm_kernel(x_ptr, residual_ptr, weight_ptr, x_row, hidden, epsilon, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    x, residual, inside = x_ptr + token * x_row + at, residual_ptr + token * hidden + at, at < hidden
    total = tl.load(x, inside, other=0).to(tl.float32) + tl.load(residual, inside, other=0).to(tl.float32)
    tl.store(residual, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / hidden + epsilon)
    tl.store(x, total * scale * tl.load(weight_ptr + at, inside).to(tl.float32), inside)


def fused_add_rms_norm(input, residual, weight, epsilon):
    tokens, hidden = input.shape
    block = triton.next_power_of_2(hidden)
    warps = min(16, max(1, block // 512))
    add_norm_kernel[(tokens,)](input, residual, weight, input.stride(0), hidden, epsilon, block, num_warps=warps)
