"""Launches kernels at little cost to the host."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import knobs
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from opbench.sdk import interpret_triton, is_interpreting_triton

_INTERPRETED = is_interpreting_triton()
if _INTERPRETED:
    interpret_triton()
_loaded: dict[Hashable, Any] = {}


def launch(
    kernel: Any,
    programs: int | tuple[int, int],
    tensors: tuple[Any, ...],
    numbers: tuple[float, ...],
    constants: tuple[Hashable, ...],
    warps: int = 4,
    stages: int = 3,
) -> None:
    """Launches a kernel on its tensors' device, and on that device's current stream.

    Triton's own dispatch takes about as long as the launch itself. So it is used once for each variant of a kernel,
    and later calls go straight to what it compiled.

    Args:
        kernel: A `triton.jit` function, whose parameters are the next three groups in turn.
        programs: The grid, of one dimension or two.
        tensors: Its pointers, descriptors, or tuples of them. With only descriptors, use `on_own_device`.
        numbers: Its other arguments that are not constant.
        constants: Its `tl.constexpr` arguments.
        warps: The warps of a program.
        stages: The depth of its loops' pipelines.
    """
    arguments, grid = (*tensors, *numbers, *constants), (programs, 1) if isinstance(programs, int) else programs
    if _INTERPRETED or torch.compiler.is_compiling():
        # torch.compile would take another option for an argument.
        kernel[grid](*arguments, num_warps=warps, num_stages=stages)
        return
    active = driver.active
    device = active.get_current_device()
    if (own := _other_device(tensors, device)) is not None:
        with torch.cuda.device(own):
            launch(kernel, programs, tensors, numbers, constants, warps, stages)
        return
    variant = (kernel.fn, device, warps, stages, constants, *map(_kind, tensors), *map(_kind_of_number, numbers))
    compiled = _loaded.get(variant)
    # Only Triton's own dispatch calls a profiler's hooks.
    if compiled is not None and not getattr(knobs.runtime.launch_enter_hook, "calls", knobs.runtime.launch_enter_hook):
        stream = active.get_current_stream(device)
        compiled.run(*grid, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
        return
    compiled = kernel[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
    if compiled is not None and compiled.function is not None:  # Else it was only compiled, and is on no device.
        _loaded[variant] = compiled


def _kind(argument: Any) -> Hashable:
    """All that Triton specialises a kernel on, of one argument."""
    if argument is None:
        return None
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    if isinstance(argument, tuple):
        return tuple(map(_kind, argument))
    return repr(argument) if isinstance(argument, tl.constexpr) else _kind_of_number(argument)


def _kind_of_number(number: float) -> Hashable:
    if type(number) is int:
        return number % 16 == 0, number == 1, -(2**31) <= number < 2**31
    return isinstance(number, float)


def _other_device(arguments: Iterable[Any], current: object) -> int | None:
    """The index of the first tensor's device, unless that is the current one or no GPU."""
    for each in arguments:
        if isinstance(each, Tensor):
            return each.get_device() if each.is_cuda and each.get_device() != current else None
    return None


def on_own_device(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, run with its first tensor's device as the current one, which is where Triton launches."""

    def call(*arguments: Any, **named: Any) -> Tensor:
        # torch.compile sets the device itself.
        if not (_INTERPRETED or torch.compiler.is_compiling()):
            own = _other_device(arguments or named.values(), driver.active.get_current_device())
            if own is not None:
                with torch.cuda.device(own):
                    return function(*arguments, **named)
        return function(*arguments, **named)

    return call


def is_tracked(*tensors: Tensor | None) -> bool:
    """Whether autograd must record a call on these tensors. A call that it need not is spared `Function.apply`."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """An optional tensor without gaps."""
    return None if tensor is None else tensor.contiguous()
