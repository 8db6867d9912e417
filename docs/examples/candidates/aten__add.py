"""Two overloads in one file: each is a function named after it."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def add_kernel(x_ptr, y, out_ptr, alpha, count, Y_IS_TENSOR: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < count)
    other = tl.load(y + at, at < count) if Y_IS_TENSOR else y
    if x.dtype.is_floating():
        x, other = x.to(tl.float32), tl.cast(other, tl.float32)
    tl.store(out_ptr + at, x + alpha * other, at < count)


def add_Scalar(self, other, alpha=1):
    out = torch.empty(self.shape, dtype=self.dtype, device=self.device)
    grid = (triton.cdiv(out.numel(), BLOCK),)
    add_kernel[grid](self.contiguous(), other, out, alpha, out.numel(), isinstance(other, torch.Tensor), BLOCK)
    return out


def add_Tensor(self, other, *, alpha=1):
    x, y = torch.broadcast_tensors(self, other)
    return add_Scalar(x, y.contiguous(), alpha)
