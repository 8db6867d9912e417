"""GELU, SiLU and their gated forms. Each is x · cdf(x) for some distribution, times a second tensor if gated."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from opbench import Case
from opbench.sdk import refuse_second_derivative
from opbench_triton.launching import contiguous, is_tracked, launch
from opbench_triton.tiling import ceil_div

# The bytes of each tensor that a program takes. Backward reads more tensors, so one load a thread is enough in flight.
_FORWARD_BYTES, _BACKWARD_BYTES = 4096, 2048
_LOG2_NORMAL_PEAK = tl.constexpr(math.log2(1 / math.sqrt(2 * math.pi)))
_HALF_LOG2_E = tl.constexpr(math.log2(math.e) / 2)
# (1 + tanh(u)) / 2 is sigmoid(2u), and in GELU's tanh form 2u = x · (_LINEAR + _CUBIC · x²).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
_GELU_DISTRIBUTIONS = {"none": "normal", "tanh": "tanh"}


@triton.jit
def _normal_tail(a: tl.tensor) -> tl.tensor:
    """P(X > a) for a ≥ 0, within 1e-7 as with `tl.erf`, whose two branches would make the kernel compute-bound.

    The polynomial is a minimax fit of its log2, and keeps falling beyond the fitted range.
    """
    high = (((-2.26554785e-6 * a + 3.28924546e-5) * a - 1.57080123e-4) * a - 2.02702187e-4) * a + 7.14275786e-3
    return tl.exp2((((high * a - 5.25459004e-2) * a - 0.459193826) * a - 1.15110658) * a - 1)


@triton.jit
def _cdf_and_density(x: tl.tensor, DISTRIBUTION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if DISTRIBUTION == "normal":
        tail = _normal_tail(tl.abs(x))
        cdf = tl.where(x < 0, tail, 1 - tail)
        density = tl.exp2(-x * x * _HALF_LOG2_E + _LOG2_NORMAL_PEAK)
    elif DISTRIBUTION == "tanh":
        square = tl.minimum(x * x, 400.0)  # The cdf is 0 or 1 long before, and an overflow would make the density NaN.
        cdf = tl.sigmoid(x * (_LINEAR + _CUBIC * square))
        density = cdf * (1 - cdf) * (_LINEAR + 3 * _CUBIC * square)
    else:
        cdf = tl.sigmoid(x)
        density = cdf * (1 - cdf)
    return cdf, density


@triton.jit
def activate(
    x: tl.tensor, value: tl.tensor, y: tl.tensor, count: tl.int64, DISTRIBUTION: tl.constexpr, TILE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = index < count
    gate = tl.load(x + index, inside).to(tl.float32)
    factor = 1.0 if value is None else tl.load(value + index, inside).to(tl.float32)
    cdf, _ = _cdf_and_density(gate, DISTRIBUTION)
    tl.store(y + index, gate * cdf * factor, inside)


@triton.jit
def differentiate(
    dy: tl.tensor,
    x: tl.tensor,
    value: tl.tensor,
    dx: tl.tensor,
    dvalue: tl.tensor,
    count: tl.int64,
    DISTRIBUTION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = index < count
    incoming, gate = tl.load(dy + index, inside).to(tl.float32), tl.load(x + index, inside).to(tl.float32)
    factor = 1.0 if value is None else tl.load(value + index, inside).to(tl.float32)
    cdf, density = _cdf_and_density(gate, DISTRIBUTION)
    tl.store(dx + index, incoming * factor * (cdf + gate * density), inside)
    if value is not None:
        tl.store(dvalue + index, incoming * gate * cdf, inside)


def forward(distribution: str, x: torch.Tensor, value: torch.Tensor | None) -> torch.Tensor:
    """Launches the forward kernel."""
    y, count, tile = torch.empty_like(x), x.numel(), _FORWARD_BYTES // x.itemsize
    launch(activate, ceil_div(count, tile), (x, value, y), (count,), (distribution, tile))
    return y


def backward(
    distribution: str, dy: torch.Tensor, x: torch.Tensor, value: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Launches the backward kernel. Gives the gradients of `x` and `value`."""
    dx, dvalue = torch.empty_like(x), None if value is None else torch.empty_like(value)
    tile = _BACKWARD_BYTES // x.itemsize
    launch(differentiate, ceil_div(x.numel(), tile), (dy, x, value, dx, dvalue), (x.numel(),), (distribution, tile))
    return dx, dvalue


class _Activation(torch.autograd.Function):
    """Joins an activation's kernels for autograd."""

    @staticmethod
    def forward(ctx: Any, distribution: str, x: torch.Tensor, value: torch.Tensor | None) -> torch.Tensor:
        ctx.distribution = distribution
        ctx.save_for_backward(x, value)
        return forward(distribution, x, value)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        return None, *backward(ctx.distribution, dy.contiguous(), *ctx.saved_tensors)


def _activation(distribution: str, x: torch.Tensor, value: torch.Tensor | None = None) -> torch.Tensor:
    compute: Callable[..., torch.Tensor] = _Activation.apply if is_tracked(x, value) else forward
    return compute(distribution, x.contiguous(), contiguous(value))


def build_gelu(case: Case) -> Callable[..., torch.Tensor]:
    """The `triton` backend of `gelu`."""
    return lambda x, approximate="none": _activation(_GELU_DISTRIBUTIONS[approximate], x)


def build_geglu(case: Case) -> Callable[..., torch.Tensor]:
    """The `triton` backend of `geglu`."""
    return lambda gate, value, approximate: _activation(_GELU_DISTRIBUTIONS[approximate], gate, value)


def build_silu(case: Case) -> Callable[..., torch.Tensor]:
    """The `triton` backend of `silu`."""
    return lambda x: _activation("logistic", x)


def build_swiglu(case: Case) -> Callable[..., torch.Tensor]:
    """The `triton` backend of `swiglu`."""
    return lambda gate, value: _activation("logistic", gate, value)
