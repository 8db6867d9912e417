"""Both norms as differentiable functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from opbench import Case, Unsupported
from opbench.sdk import packed, refuse_second_derivative
from opbench_tilelang.compiling import compile_kernel
from opbench_tilelang.norm import backward, forward

_LIMIT = 2**30  # Rows and columns are counted in 32 bits, with room for the last tile's overhang.


@functools.cache
def _forward_kernel(cols: int, dtype: str, centred: bool) -> Any:
    return compile_kernel(forward.kernel, cols, dtype, centred, forward.choose_spread(cols, dtype))


class _Kernels:
    """One norm, compiled for one width and dtype."""

    def __init__(self, cols: int, dtype: str, centred: bool, differentiable: bool, multiprocessors: int) -> None:
        self.vectors = 2 if centred else 1
        self.forward = _forward_kernel(cols, dtype, centred)
        if differentiable:
            spread = backward.choose_spread(cols, dtype)
            self.shares = backward.count_shares(cols, spread, multiprocessors)
            self.backward = compile_kernel(backward.kernel, cols, dtype, centred, self.shares, spread)


_compiled = functools.cache(_Kernels)


class _Norm(torch.autograd.Function):
    """Joins a norm's kernels for autograd."""

    @staticmethod
    def forward(
        ctx: Any, kernels: _Kernels, eps: float, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        y, statistics = torch.empty_like(x), x.new_empty(len(x), 2, dtype=torch.float32)
        if len(x):
            kernels.forward(
                x, weight, weight if bias is None else bias, y, statistics, eps, int(any(ctx.needs_input_grad))
            )
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        kernels, (x, weight, statistics) = ctx.kernels, ctx.saved_tensors
        dx, totals = torch.empty_like(x), weight.new_empty(kernels.vectors, len(weight))
        if len(x):
            scratch = torch.empty_like(statistics), statistics.new_empty(kernels.vectors, kernels.shares, len(weight))
            kernels.backward(packed(dy), x, weight, statistics, *scratch, dx, totals)
        else:
            totals.zero_()
        return None, None, dx, totals[0], totals[1] if kernels.vectors == 2 else None


_norm: Callable[..., torch.Tensor] = _Norm.apply


def _build(case: Case, *, centred: bool) -> Callable[..., torch.Tensor]:
    if max(case["rows"], case["cols"]) >= _LIMIT:
        raise Unsupported(f"takes fewer than {_LIMIT:,} rows and columns")
    multiprocessors = torch.cuda.get_device_properties(case.device).multi_processor_count
    dtype = str(case.dtype).removeprefix("torch.")
    kernels = _compiled(case["cols"], dtype, centred, case.mode != "fwd", multiprocessors)

    def norm(x: torch.Tensor, weight: torch.Tensor, eps: float, bias: torch.Tensor | None = None) -> torch.Tensor:
        return _norm(kernels, eps, packed(x), packed(weight), None if bias is None else packed(bias))

    return norm


build_rms_norm = functools.partial(_build, centred=False)
build_layer_norm = functools.partial(_build, centred=True)
