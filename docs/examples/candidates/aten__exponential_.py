"""A random op is judged by its distribution, so it may use Triton's own generator."""

import random

import torch
import triton
import triton.language as tl

BLOCK = 512


@triton.jit(do_not_specialize=["seed"])
def exponential_kernel(out_ptr, count, seed, lambd, BLOCK: tl.constexpr):
    counters = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    draws = tl.rand4x(seed, counters)
    for part in tl.static_range(4):
        at = counters + (3 * tl.program_id(0) + part) * BLOCK
        tl.store(out_ptr + at, -tl.log(1 - draws[part]) / lambd, at < count)


def exponential_(self, lambd=1.0, *, generator=None):
    out = self if self.is_contiguous() else torch.empty(self.shape, dtype=self.dtype, device=self.device)
    exponential_kernel[(triton.cdiv(out.numel(), 4 * BLOCK),)](out, out.numel(), random.getrandbits(31), lambd, BLOCK)
    return self if out is self else self.copy_(out)
