"""Two ways to record what the device does: CUPTI itself, or torch's profiler on top of it."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from opbench import OpbenchError
from opbench_cuda.cupti_records import Recorder
from opbench_cuda.timeline import Activity, shorten


class Tracer(Protocol):
    """Records the kernels and copies that a GPU runs."""

    name: str
    batch: int | None

    def recording(self) -> AbstractContextManager[list[Activity]]:
        """The list is complete once the block has ended. The device must be idle by then."""


class CuptiTracer:
    """A tracer on CUPTI's activity API."""

    name = "cupti"
    batch: int | None = None

    def __init__(self) -> None:
        self._recorder = Recorder()

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        trace: list[Activity] = []
        try:
            self._recorder.start()
            yield trace
        finally:
            trace += self._recorder.stop()
        if dropped := self._recorder.dropped():
            raise OpbenchError(f"CUPTI dropped {dropped} records, so the time would be too short")


class ProfilerTracer:
    """A tracer on torch's profiler, for when CUPTI cannot be called directly."""

    name = "torch-profiler"
    batch: int | None = 50

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        trace: list[Activity] = []
        with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
            yield trace
        assert profile.kineto_results is not None
        for event in profile.kineto_results.events():
            if event.device_type().name == "CUDA" and not event.is_user_annotation():
                name = event.name()
                with_host = name.startswith(("Memcpy Hto", "Memcpy DtoH", "Memcpy AtoH"))
                trace.append(Activity(event.start_ns(), event.end_ns(), shorten(name), with_host))
