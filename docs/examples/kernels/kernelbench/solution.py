import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def scaled_relu(x, scale, out, count, features, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.maximum(tl.load(x + offsets, mask=offsets < count), 0)
    tl.store(out + offsets, values * tl.load(scale + offsets % features), mask=offsets < count)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(features))

    def forward(self, x):
        out = torch.empty_like(x)
        scaled_relu[(triton.cdiv(x.numel(), 1024),)](x, self.scale, out, x.numel(), x.shape[-1], BLOCK=1024)
        return out
