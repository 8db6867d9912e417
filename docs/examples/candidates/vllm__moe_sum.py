"""Adds up each token's expert outputs in fp32."""

import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def moe_sum_kernel(x_ptr, out_ptr, hidden, TOPK: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for expert in tl.static_range(TOPK):
        total += tl.load(x_ptr + (token * TOPK + expert) * hidden + at, at < hidden).to(tl.float32)
    tl.store(out_ptr + token * hidden + at, total, at < hidden)


def moe_sum(input, output):
    tokens, topk, hidden = input.shape
    moe_sum_kernel[tokens, triton.cdiv(hidden, BLOCK)](input, output, hidden, topk, BLOCK)
