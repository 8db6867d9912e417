"""An op with one overload keeps its bare name."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def silu_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < count).to(tl.float32)
    tl.store(out_ptr + at, x * tl.sigmoid(x), at < count)


def silu(self):
    x = self.contiguous()
    out = torch.empty_like(x)
    silu_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, out, x.numel(), BLOCK)
    return out
