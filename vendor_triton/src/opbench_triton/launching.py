"""Launches kernels at little cost to the host."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from opbench.sdk import interpret_triton, is_interpreting_triton

_INTERPRETED = is_interpreting_triton()
if _INTERPRETED:
    interpret_triton()
_loaded: dict[Hashable, Any] = {}


def launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Tensor | None, ...],
    numbers: tuple[float, ...],
    constants: tuple[Hashable, ...],
    warps: int = 4,
) -> None:
    """Launches a kernel on a grid of one dimension, on its tensors' device and on that device's current stream.

    Triton's own dispatch takes about as long as the launch itself. So it is used once for each variant of a kernel,
    and later calls go straight to what it compiled.

    Args:
        kernel: A `triton.jit` function, whose parameters are the next three groups in turn.
        programs: The size of the grid.
        tensors: Its pointers.
        numbers: Its other arguments that are not constant. Each must be annotated with its type.
        constants: Its `tl.constexpr` arguments.
        warps: The warps of a program.
    """
    arguments = (*tensors, *numbers, *constants)
    if _INTERPRETED or torch.compiler.is_compiling():
        kernel[programs,](*arguments, num_warps=warps)  # torch.compile would take another option for an argument.
        return
    active = driver.active
    device = active.get_current_device()
    first = next(tensor for tensor in tensors if tensor is not None)
    if first.is_cuda and first.get_device() != device:
        with torch.cuda.device(first.get_device()):
            launch(kernel, programs, tensors, numbers, constants, warps)
        return
    # All that Triton specialises a kernel on. It would add a number's type and width, but annotations fix those.
    variant = (
        (kernel.fn, device, warps, constants),
        *[None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors],
        *[(number % 16 == 0, number == 1) for number in numbers],
    )
    if (compiled := _loaded.get(variant)) is not None:
        compiled[programs, 1, 1](*arguments, stream=active.get_current_stream(device))
        return
    _require_types(kernel, len(tensors), len(numbers))
    compiled = kernel[programs,](*arguments, num_warps=warps, enable_fp_fusion=True)
    if compiled is not None and compiled.function is not None:  # Else it was only compiled, and is on no device.
        _loaded[variant] = compiled


def _require_types(kernel: Any, tensors: int, numbers: int) -> None:
    """Refuses a number whose value or width Triton would compile in, since a kept kernel would then get others."""
    for parameter in kernel.params[tensors : tensors + numbers]:
        if not parameter.annotation_type:
            raise TypeError(f"{parameter.name} of {kernel.__name__} needs a type such as tl.int64 or float")


def on_own_device(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, run with its first tensor's device as the current one, which is where Triton launches."""

    def call(*arguments: Any, **named: Any) -> Tensor:
        first = next(each for each in (*arguments, *named.values()) if isinstance(each, Tensor))
        with torch.cuda.device(first.get_device()):
            return function(*arguments, **named)

    return call


def is_tracked(*tensors: Tensor | None) -> bool:
    """Whether autograd must record a call on these tensors. A call that it need not is spared `Function.apply`."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """An optional tensor without gaps."""
    return None if tensor is None else tensor.contiguous()
