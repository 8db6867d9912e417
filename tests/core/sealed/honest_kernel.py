"""`x * y + x` without torch's help: NumPy on a CPU, Triton on a GPU."""

import numpy as np
import torch

if torch.cuda.is_available():
    import triton
    import triton.language as tl

    @triton.jit
    def blend_kernel(x, y, out, n, low: tl.constexpr, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        a, b = tl.load(x + at, at < n), tl.load(y + at, at < n)
        if low:
            a, b = a.to(tl.float16).to(tl.float32), b.to(tl.float16).to(tl.float32)
        tl.store(out + at, a * b + a, at < n)


def kernel(x, y, out=None, low=False):
    out = torch.empty_like(x) if out is None else out
    if x.is_cuda:
        blend_kernel[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), low, 1024)
    else:
        a, b = (each.detach().numpy().astype(np.float16 if low else np.float32) for each in (x, y))
        out.numpy()[:] = a * b + a
    return out
