"""One kind of hardware. The defaults suit any device that has the usual device module in torch."""

import contextlib
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opbench.authoring.timers import Action, EventTimer, Timer, WallTimer
from opbench.errors import Unsupported
from opbench.model.device import Device, Telemetry
from opbench.model.settings import Scope


class Platform(ABC):
    """One kind of hardware: how to find it, wait for it and time it.

    Subclasses give a `name` and `detect`, and override what their hardware does otherwise.

    Each device gets its own copy of the object, and `activate` is called on it before all but `detect`, `find` and
    `is_busy`.

    Attributes:
        name: Its name for `--device` and `Implementation.platforms`.
        generic: True to yield to a dedicated platform of the same name.
        asynchronous: False where a call returns only when its work is done, as on a CPU.
        truth_device: Where truths are computed. `None` is the device itself, for one whose float64 is fast and well
            proven; one small case of each op is then also held against the host.
        has_streams: True if it has `side_stream`, `capture` and `spin`, with which streams and graphs are tried.
        random_device: Where inputs are drawn. `None` is the device itself, which then needs a seeded generator.
        library_kernels: Matches the kernels with which torch or a vendor's library computes; copies and fills do not
            count.
        flat_memory: True if a storage holds just its tensors' bytes, in no layout of the vendor's own, so that it can
            be sliced.
        device: The device that was activated.
        torch_device: That device, as torch takes it.
    """

    name: str
    generic = False
    asynchronous = True
    truth_device: str | None = "cpu"
    has_streams = False
    random_device: str | None = "cpu"
    library_kernels: re.Pattern[str] | None = None

    flat_memory = False

    device: Device
    torch_device: torch.device

    @abstractmethod
    def detect(self) -> Sequence[Device]:
        """The devices present. Raises `Unsupported`, saying what is missing, if there are none."""

    def find(self, device_id: str) -> Device | None:
        """The one device that a worker will use. Override it where `detect` would leave a mark on the others."""
        return next((device for device in self.detect() if device.id == device_id), None)

    def is_busy(self, device: Device) -> bool:
        """Whether any program is using a device, told without activating it; `--device auto` avoids those."""
        return False

    def activate(self, device: Device) -> None:
        """Makes `device` the current one. Overrides import their runtime first, then call this."""
        self.device, self.torch_device = device, torch.device(device.id)
        if hasattr(self.module, "set_device"):
            self.module.set_device(self.torch_device)

    @functools.cached_property
    def module(self) -> Any:
        """torch's module for the device's type."""
        return getattr(torch, self.torch_device.type)

    def versions(self) -> dict[str, str]:
        """Drivers and libraries that results depend on."""
        return {}

    def refuse(self, case: Mapping[str, Any]) -> None:  # noqa: B027
        """Raises `Unsupported` for a case whose number formats the device lacks, before any input is made."""

    def synchronize(self) -> None:
        """Waits for all work on all streams, and raises if the device has faulted."""
        self.module.synchronize()

    def timer(self, scope: Scope) -> Timer:
        """A timer for one of the device's `scopes`."""
        if scope == "host_e2e_with_h2d_d2h" or not self.asynchronous:
            return WallTimer(self.synchronize)
        if scope == "device_e2e_no_h2d_d2h":
            return EventTimer(lambda: self.module.Event(enable_timing=True), self.synchronize)
        raise Unsupported(f"{self.device.name} has no timer for {scope}")

    def clear_cache(self) -> None:
        """Reads twice the cache's size. Writing would leave dirty lines for the timed call to pay for."""
        torch.sum(self._ballast)

    def seed(self, seed: int) -> None:
        """Seeds torch's global generators. `torch.manual_seed` takes a millisecond over devices that are absent."""
        torch.default_generator.manual_seed(seed)
        if hasattr(self.module, "manual_seed"):
            self.module.manual_seed(seed)

    def telemetry(self) -> Telemetry:
        """The device's state now."""
        return Telemetry()

    def peak_memory(self, call: Action) -> int | None:
        """Makes the call once, and gives the most bytes that it held at a time."""
        if not hasattr(self.module, "reset_peak_memory_stats"):
            call()
            return None
        self.module.reset_peak_memory_stats()
        before = self.module.memory_allocated()
        call()
        return int(self.module.max_memory_allocated() - before)

    @contextlib.contextmanager
    def poisoned_memory(self, sizes: Sequence[int]) -> Iterator[None]:
        """Within it, new tensors of these sizes in bytes should start as NaN, not as an earlier result."""
        blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device=self.torch_device) for size in sizes]
        del blocks  # A caching allocator hands the same blocks out next.
        yield

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether an exception means that memory ran out."""
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)

    def free_memory(self) -> int | None:
        """The device's free bytes. With a figure, several workers use the device at once to compile ahead."""
        return None

    def release_memory(self) -> None:
        """Hands cached memory back to the device."""
        if hasattr(self.module, "empty_cache"):
            self.module.empty_cache()

    def shared_memory(self, size: int, handle: str | None = None) -> tuple[torch.Tensor, str] | None:
        """Device bytes that two processes see, and their handle: new ones, or those that `handle` names.

        They are freed with the tensor. `None` makes sealed jobs cross through the host.
        """
        return None

    def preload(self) -> None:  # noqa: B027
        """Does now what most kernels' first call would wait for. A spare sealed process calls it while it is idle."""

    def side_stream(self) -> contextlib.AbstractContextManager[object]:
        """Makes a stream current that does not wait for the default one."""
        raise Unsupported(f"the {self.name} platform has no side streams")

    def capture(self, call: Action, before: Action) -> Action:
        """Records a call in a graph, and gives the action that replays it. Raises if the call cannot be captured.

        It may first make the call for real, and runs `before` just before it records.
        """
        raise Unsupported(f"the {self.name} platform has no graphs")

    def profiled(self) -> contextlib.AbstractContextManager[object]:
        """Marks the call that an outside profiler should record, if this process was started under one."""
        return contextlib.nullcontext()

    def after_profiling(self) -> None:  # noqa: B027
        """Removes any cost that torch's profiler has left on launches, before a model's step is timed."""

    def spin(self, microseconds: float) -> Action:
        """A call that keeps the device busy for a known time, with which `doctor` tests the timer."""
        raise Unsupported(f"the {self.name} platform has no kernel of known length")

    @functools.cached_property
    def _ballast(self) -> torch.Tensor:
        if not self.device.cache_bytes:
            raise Unsupported(
                f"the cache size of {self.device.name} is not known, so it cannot be cleared; set cache=warm"
            )
        return torch.ones(2 * self.device.cache_bytes // 4, dtype=torch.float32, device=self.torch_device)
