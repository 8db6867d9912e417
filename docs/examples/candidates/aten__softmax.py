"""A row that fits in registers is read once; a longer one is read twice."""

import torch
import triton
import triton.language as tl

LONGEST_BLOCK = 8192


@triton.jit
def softmax_kernel(x_ptr, out_ptr, length, BLOCK: tl.constexpr, FITS: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * length
    at = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + at, at < length, other=-float("inf")).to(tl.float32)
    top = tl.max(x)
    total = tl.sum(tl.exp(x - top))
    if not FITS:
        for first in range(BLOCK, length, BLOCK):
            more = tl.load(x_ptr + start + first + at, first + at < length, other=-float("inf")).to(tl.float32)
            new_top = tl.maximum(top, tl.max(more))
            total = total * tl.exp(top - new_top) + tl.sum(tl.exp(more - new_top))
            top = new_top
        for first in range(BLOCK, length, BLOCK):
            more = tl.load(x_ptr + start + first + at, first + at < length).to(tl.float32)
            tl.store(out_ptr + start + first + at, tl.exp(more - top) / total, first + at < length)
    tl.store(out_ptr + start + at, tl.exp(x - top) / total, at < length)


def softmax_int(self, dim, dtype=None):
    x = self.transpose(dim, -1).contiguous()
    out = torch.empty_like(x, dtype=dtype)
    length = x.shape[-1]
    block = min(triton.next_power_of_2(length), LONGEST_BLOCK)
    softmax_kernel[(x.numel() // length,)](x, out, length, block, length <= block, num_warps=max(1, block // 512))
    return out.transpose(dim, -1)
