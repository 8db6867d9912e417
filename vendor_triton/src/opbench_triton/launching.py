"""Launches kernels at little cost to the host."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
import triton.language as tl
from torch import Tensor
from torch.compiler import is_compiling
from triton import knobs
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from opbench.sdk import interpret_triton, is_interpreting_triton
from opbench_triton.binding import MOST_KEPT, View, bind, can_bind

_INTERPRETED = is_interpreting_triton()
if _INTERPRETED:
    interpret_triton()

Plan = TypeVar("Plan")
_plans: dict[Hashable, Any] = {}
_compiled: dict[Hashable, Any] = {}
"""One entry for each variant that Triton has compiled, and keeps anyway."""


class Launch:
    """A launch with all but its tensors settled. It runs on their device, and on that device's current stream.

    Triton's own dispatch takes several times as long as the launch itself. So it is used once for each variant of a
    kernel, and later calls go straight to what it compiled.

    Args:
        kernel: A `triton.jit` function, whose parameters are tensors, `numbers` and `constants` in turn.
        programs: The grid, of one dimension or two.
        numbers: Its arguments that are neither tensors nor constant.
        constants: Its `tl.constexpr` arguments.
        warps: The warps of a program.
        stages: The depth of its loops' pipelines.
        views: For each of the first tensors, its view if the kernel takes a descriptor of it.
        most_registers: A limit for each thread, so that more programs fit a multiprocessor.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int | tuple[int, int],
        numbers: tuple[float, ...],
        constants: tuple[Hashable, ...],
        warps: int = 4,
        stages: int = 3,
        views: tuple[View | None, ...] = (),
        most_registers: int | None = None,
    ) -> None:
        self._kernel, self._grid = kernel, (programs, 1) if isinstance(programs, int) else programs
        self._numbers, self._constants, self._warps, self._stages = numbers, constants, warps, stages
        self._views, self._registers = views, most_registers
        self._bound: dict[Hashable, Callable[[list[Any]], bool]] = {}

    def __call__(self, *tensors: Any) -> None:
        """Launches on these tensors. Each may also be `None`, or a tuple of arguments."""
        if _INTERPRETED or is_compiling():
            # torch.compile would take another option for an argument.
            self._kernel[self._grid](*self._arguments(tensors), num_warps=self._warps, num_stages=self._stages)
        else:
            self.run(tensors)

    def run(self, tensors: tuple[Any, ...]) -> None:
        """Launches a compiled kernel, outside torch.compile."""
        kinds: tuple[Hashable, ...] = ()
        addresses = []
        for each in tensors:
            if each is None:
                kinds += (None,)
            elif isinstance(each, Tensor):
                address = each.data_ptr()
                kinds += (each.dtype, address % 16 == 0, each.get_device())
                each = address
            else:
                kinds += (_kind(each),)
            addresses.append(each)
        bound = self._bound.get(kinds)
        if bound is None or not bound(addresses):
            self._dispatch(kinds, tensors)

    def _arguments(self, tensors: Iterable[Any]) -> list[Any]:
        arguments: list[Any] = [*tensors, *self._numbers, *self._constants]
        for place, view in enumerate(self._views):
            if view is not None:
                arguments[place] = view.of(arguments[place])
        return arguments

    def _dispatch(self, kinds: tuple[Any, ...], tensors: tuple[Any, ...]) -> None:
        """Launches the slow way, and binds the kernel for later tensors of these kinds."""
        device = driver.active.get_current_device()
        if (own := _other_device(tensors, device)) is not None:
            with torch.cuda.device(own):
                self.run(tensors)
            return
        arguments, blocks = self._arguments(tensors), tuple(view and view[2:] for view in self._views)
        options = (self._warps, self._stages, self._registers, self._constants, blocks)
        variant = (self._kernel.fn, device, kinds, options, *map(_kind, self._numbers))
        compiled = _compiled.get(variant)
        # Only Triton's own dispatch calls a profiler's hooks.
        if compiled is None or getattr(hook := knobs.runtime.launch_enter_hook, "calls", hook):
            compiled = self._kernel[self._grid](
                *arguments,
                num_warps=self._warps,
                num_stages=self._stages,
                maxnreg=self._registers,
                enable_fp_fusion=True,
            )
            if compiled is not None and compiled.function is not None:  # Else it was only compiled, and not loaded.
                _compiled[variant] = compiled
            return
        stream = driver.active.get_current_stream(device)
        compiled.run(*self._grid, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
        if can_bind(compiled, tensors):
            self._bound[kinds] = bind(compiled, self._grid, self._views, arguments[len(tensors) :])


def planned(key: Hashable, make: Callable[..., Plan], *arguments: Any) -> Plan:
    """`make(*arguments)`, kept under a key that holds all that it depends on. A plan must hold no tensor."""
    if is_compiling():
        return make(*arguments)
    plan: Plan | None = _plans.get(key)
    if plan is None:
        if len(_plans) >= MOST_KEPT:
            _plans.clear()
        plan = _plans[key] = make(*arguments)
    return plan


def launch(
    kernel: Any,
    programs: int | tuple[int, int],
    tensors: tuple[Any, ...],
    numbers: tuple[float, ...],
    constants: tuple[Hashable, ...],
    warps: int = 4,
    stages: int = 3,
) -> None:
    """Makes a `Launch`, or finds it made, and calls it on `tensors`."""
    if _INTERPRETED or is_compiling():
        Launch(kernel, programs, numbers, constants, warps, stages)(*tensors)
        return
    key = (kernel.fn, programs, numbers, constants, warps, stages, *map(type, numbers))  # 1, 1.0 and True are equal.
    (_plans.get(key) or planned(key, Launch, kernel, programs, numbers, constants, warps, stages)).run(tensors)


def _kind(argument: Any) -> Hashable:
    """All that Triton specialises a kernel on, of one argument."""
    if type(argument) is int:
        return argument % 16 == 0, argument == 1, -(2**31) <= argument < 2**31
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    if isinstance(argument, tuple):
        return tuple(map(_kind, argument))
    return repr(argument) if isinstance(argument, tl.constexpr) else type(argument).__name__


def _other_device(arguments: Iterable[Any], current: object) -> int | None:
    """The index of the first tensor's device, unless that is the current one or no GPU."""
    for each in arguments:
        if isinstance(each, Tensor):
            return own if (own := each.get_device()) != current and each.is_cuda else None
    return None


def on_own_device(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, run with its first tensor's device as the current one, which is where Triton launches."""

    def call(*arguments: Any, **named: Any) -> Tensor:
        # torch.compile sets the device itself.
        if not (_INTERPRETED or is_compiling()):
            own = _other_device(arguments or named.values(), driver.active.get_current_device())
            if own is not None:
                with torch.cuda.device(own):
                    return function(*arguments, **named)
        return function(*arguments, **named)

    return call


def is_tracked(*tensors: Tensor | None) -> bool:
    """Whether autograd must record a call on these tensors. A call that it need not is spared `Function.apply`."""
    if torch.is_grad_enabled():
        for tensor in tensors:  # `any` of a generator would take twice as long.
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """An optional tensor without gaps."""
    return None if tensor is None else tensor.contiguous()
