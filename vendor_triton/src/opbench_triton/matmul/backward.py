"""The backward pass of a dense or grouped product."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench.sdk import refuse_second_derivative
from opbench_triton.launching import launch
from opbench_triton.matmul.kernels import load_tile
from opbench_triton.tiling import ceil_div

_SIDE, _STEP_BYTES = 128, 64
"""Three stages of such tiles take 48 KiB of shared memory, which every GPU has."""


class Product(torch.autograd.Function):
    """An unquantised product for autograd. `multiply` takes `x`, `weight`, `offsets` and `bias`."""

    @staticmethod
    def forward(
        ctx: Any,
        multiply: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.multiply = multiply
        ctx.save_for_backward(x, weight, offsets)
        return multiply(x, weight, offsets, bias=bias)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight, offsets = ctx.saved_tensors
        _, for_x, for_weight, _, for_bias = ctx.needs_input_grad

        def summed_over_rows(left: Tensor, right: Tensor) -> Tensor:
            return ctx.multiply(left.mT, right) if offsets is None else multiply_by_group(left, right, offsets)

        d_x = ctx.multiply(incoming, weight.mT, offsets) if for_x else None
        d_weight = d_bias = None
        if for_weight:  # In the weight's own layout, or autograd would copy it into that.
            d_weight = summed_over_rows(x, incoming) if weight.stride(-1) == 1 else summed_over_rows(incoming, x).mT
        if for_bias:
            d_bias = (
                incoming.sum(0)
                if offsets is None
                else multiply_by_group(x.new_ones(len(x), 1), incoming, offsets)[:, 0]
            )
        return None, d_x, d_weight, None, d_bias


def multiply_by_group(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """For each group of rows, `left.T @ right`."""
    height, width = left.shape[1], right.shape[1]
    if not left.numel() or not right.numel():
        return left.new_zeros((len(offsets), height, width))
    out = left.new_empty((len(offsets), height, width))
    grid = (ceil_div(height, _SIDE) * ceil_div(width, _SIDE), len(offsets))
    operands = (left.contiguous(), right.contiguous(), offsets.contiguous(), out)
    step = _STEP_BYTES // left.itemsize
    launch(_multiply_groups, grid, operands, (height, width), (_SIDE, step), warps=8)
    return out


@triton.jit
def _multiply_groups(
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program a tile of one group's result. A group without rows gives zeros."""
    group, across = tl.program_id(1), tl.cdiv(width, SIDE)
    top, col = tl.program_id(0) // across * SIDE, tl.program_id(0) % across * SIDE
    start, end = tl.load(offsets + group - 1, mask=group > 0, other=0), tl.load(offsets + group)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for row in range(start, end, STEP):
        first = load_tile(left, 0, row, top, end, height, STEP, SIDE)
        second = load_tile(right, 0, row, col, end, width, STEP, SIDE)
        total = tl.dot(first.T, second, total, input_precision="ieee")
    rows, cols = top + tl.arange(0, SIDE)[:, None], col + tl.arange(0, SIDE)[None, :]
    tl.store(out + (group.to(tl.int64) * height + rows) * width + cols, total, (rows < height) & (cols < width))
