"""Binds a compiled kernel to Triton's launcher in C, past the Python that Triton runs at every launch."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import knobs
from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

_RELEASE = ".".join(triton.__version__.split(".")[:2])
IS_KNOWN_RELEASE = _RELEASE in ("3.6", "3.7")
"""Whether to use what Triton changes between releases: its launcher in C, and Gluon."""
MOST_KEPT = 4096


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


def can_bind(compiled: Any, tensors: tuple[Any, ...]) -> bool:
    """Whether bare addresses will do. Only given a tensor does the launcher make sure that the GPU can reach it."""
    return (
        IS_KNOWN_RELEASE
        and isinstance(compiled.run, nvidia.CudaLauncher)
        and not (compiled.run.global_scratch_size or compiled.run.profile_scratch_size)
        and all(each.is_cuda if isinstance(each, Tensor) else type(each) is not TensorDescriptor for each in tensors)
    )


def bind(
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
