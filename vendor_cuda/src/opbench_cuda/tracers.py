"""Two ways to record what the device does: CUPTI itself, or torch's profiler on top of it."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from opbench import OpbenchError
from opbench_cuda.timeline import Activity

_BUFFER_BYTES = 256 * 1024
"""CUPTI clears each buffer that it is given, and large ones stall the launch that asks for them."""
_LONGEST_NAME = 200
_FLUSH_FORCED = 1


class Tracer(Protocol):
    name: str
    batch: int | None

    def recording(self) -> AbstractContextManager[list[Activity]]:
        """The list is complete once the block has ended. The device must be idle by then."""


class CuptiTracer:
    name = "cupti"
    batch: int | None = None

    def __init__(self) -> None:
        from cupti import cupti

        self._cupti = cupti
        kinds, copies = cupti.ActivityKind, cupti.ActivityMemcpyKind
        self._kernel, self._memset = int(kinds.CONCURRENT_KERNEL), int(kinds.MEMSET)
        self._kinds = (self._kernel, self._memset, int(kinds.MEMCPY), int(kinds.MEMCPY2))
        self._copy_names = {int(each): f"memcpy {each.name}" for each in copies}
        self._host_copies = {int(each) for each in (copies.HTOD, copies.DTOH, copies.HTOA, copies.ATOH, copies.HTOH)}
        self._trace: list[Activity] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        cupti = self._cupti
        trace = self._trace = []
        # Registered each time, since any other profiler that ran in between has put its own in their place.
        cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), self._collect)
        try:
            for kind in self._kinds:
                cupti.activity_enable(kind)
            yield trace
        finally:
            for kind in self._kinds:
                cupti.activity_disable(kind)
            cupti.activity_flush_all(_FLUSH_FORCED)
        dropped = ctypes.c_size_t()
        cupti.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
        if dropped.value:
            raise OpbenchError(f"CUPTI dropped {dropped.value} records, so the time would be too short")

    def _collect(self, records: list[Any]) -> None:
        self._trace += [self._activity(record) for record in records if int(record.kind) in self._kinds]

    def _activity(self, record: Any) -> Activity:
        kind = int(record.kind)
        if kind == self._kernel:
            return Activity(record.start, record.end, _readable(record.name))
        if kind == self._memset:
            return Activity(record.start, record.end, "memset")
        copy = int(record.copy_kind)
        return Activity(record.start, record.end, self._copy_names[copy], copy in self._host_copies)


class ProfilerTracer:
    name = "torch-profiler"
    batch: int | None = 50

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        trace: list[Activity] = []
        with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
            yield trace
        assert profile.kineto_results is not None
        for event in profile.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
                name = event.name()
                with_host = name.startswith(("Memcpy Hto", "Memcpy DtoH", "Memcpy AtoH"))
                trace.append(Activity(event.start_ns(), event.end_ns(), name[:_LONGEST_NAME], with_host))


@functools.cache
def _readable(name: str) -> str:
    demangled: str = torch._C._demangle(name) if name.startswith("_Z") else name  # type: ignore[attr-defined]
    return demangled[:_LONGEST_NAME]
