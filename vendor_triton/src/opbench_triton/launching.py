"""Launches kernels at little cost to the host."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.compiler import is_compiling
from triton import knobs
from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from opbench.sdk import interpret_triton, is_interpreting_triton

_INTERPRETED = is_interpreting_triton()
if _INTERPRETED:
    interpret_triton()
_RELEASE = ".".join(triton.__version__.split(".")[:2])
IS_KNOWN_RELEASE = _RELEASE in ("3.6", "3.7")
"""Whether to use what Triton changes between releases: its launcher in C, and Gluon."""
MOST_KEPT = 4096

Plan = TypeVar("Plan")
_plans: dict[Hashable, Any] = {}
_compiled: dict[Hashable, Any] = {}
"""One entry for each variant that Triton has compiled, and keeps anyway."""


class View(NamedTuple):
    """How a kernel sees a tensor through a descriptor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: Hashable = None
    """For a kernel in Gluon, the block's layout in shared memory."""

    def of(self, tensor: Tensor) -> object:
        """The descriptor of a tensor."""
        sizes = (list(self.shape), list(self.strides), list(self.block))
        if self.layout is None:
            return TensorDescriptor(tensor, *sizes)
        from triton.experimental.gluon.nvidia import hopper

        return hopper.TensorDescriptor(tensor, *sizes, self.layout)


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
    ) -> None:
        self._kernel, self._grid = kernel, (programs, 1) if isinstance(programs, int) else programs
        self._numbers, self._constants, self._warps, self._stages = numbers, constants, warps, stages
        self._views = views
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
        options = (self._warps, self._stages, self._constants, blocks)
        variant = (self._kernel.fn, device, kinds, options, *map(_kind, self._numbers))
        compiled = _compiled.get(variant)
        # Only Triton's own dispatch calls a profiler's hooks.
        if compiled is None or getattr(hook := knobs.runtime.launch_enter_hook, "calls", hook):
            compiled = self._kernel[self._grid](
                *arguments, num_warps=self._warps, num_stages=self._stages, enable_fp_fusion=True
            )
            if compiled is not None and compiled.function is not None:  # Else it was only compiled, and not loaded.
                _compiled[variant] = compiled
            return
        stream = driver.active.get_current_stream(device)
        compiled.run(*self._grid, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
        if _can_bind(compiled, tensors):
            self._bound[kinds] = _bind(compiled, self._grid, self._views, arguments[len(tensors) :])


def _can_bind(compiled: Any, tensors: tuple[Any, ...]) -> bool:
    """Whether bare addresses will do. Only given a tensor does the launcher make sure that the GPU can reach it."""
    return (
        IS_KNOWN_RELEASE
        and isinstance(compiled.run, nvidia.CudaLauncher)
        and not (compiled.run.global_scratch_size or compiled.run.profile_scratch_size)
        and all(each.is_cuda if isinstance(each, Tensor) else type(each) is not TensorDescriptor for each in tensors)
    )


def _bind(
    compiled: Any, grid: tuple[int, int], views: tuple[View | None, ...], rest: list[Any]
) -> Callable[[list[Any]], bool]:
    """A function of the tensors' addresses that calls a kernel's launcher in C, and says whether it could."""
    current_device, current_stream, runtime = (
        driver.active.get_current_device,
        driver.active.get_current_stream,
        knobs.runtime,
    )
    device = current_device()
    if current_device is torch.cuda.current_device:  # That first sees to CUDA's start, which is long past.
        current_device = torch._C._cuda_getDevice
    run, (across, down), launcher = compiled.run, grid, _launcher_in_c(compiled.run)
    described: list[tuple[slice, int, _Encoding]] = []
    formats = iter(compiled.metadata.tensordesc_meta or ())
    for place, view in enumerate(views):
        if view is not None:  # The last first, since each becomes several arguments.
            described.insert(0, (slice(place, place + 1), place, _Encoding(view, next(formats, None))))
    settled: tuple[Any, ...] = (compiled.function, run.launch_cooperative_grid, run.launch_pdl)
    if is_spread := _RELEASE == "3.6":
        settled += (None, None, compiled.packed_metadata, None, None, None)
    else:
        settled += (compiled.packed_metadata, None, None, None, None, None, run.arg_annotations, run.kernel_signature)

    def bound(arguments: list[Any]) -> bool:
        if current_device() != device or getattr(hook := runtime.launch_enter_hook, "calls", hook):
            return False
        for places, place, encoding in described:
            arguments[places] = _encoded(encoding, arguments[place])
        arguments += rest
        if is_spread:
            launcher(across, down, 1, current_stream(device), *settled, *arguments)
        else:
            launcher(across, down, 1, current_stream(device), *settled, arguments)
        return True

    return bound


@functools.cache
def _launcher_in_c(run: Any) -> Any:
    """Where a kernel takes descriptors, Triton has wrapped it in a function that encodes them at every call."""
    return inspect.getclosurevars(run.launch).nonlocals["launcher"] if inspect.isfunction(run.launch) else run.launch


class _Encoding:
    """A view, in the format that a compiled kernel wants."""

    def __init__(self, view: View, format: object) -> None:
        self.view, self.format = view, format


class _Address(NamedTuple):
    """Stands for a tensor in a descriptor, without keeping its memory."""

    address: int

    def data_ptr(self) -> int:
        return self.address


class _Descriptor(NamedTuple):
    """What Triton reads of a `TensorDescriptor`, without the checks that the first launch has passed."""

    base: _Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str = "zero"
    round_f32_to_tf32: bool = False


@functools.lru_cache(maxsize=MOST_KEPT)
def _encoded(encoding: _Encoding, address: int) -> Any:
    """A descriptor as arguments. They depend on no contents, and torch's allocator gives out the same addresses."""
    return nvidia.make_tensordesc_arg(_Descriptor(_Address(address), *encoding.view[:2]), encoding.format)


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
