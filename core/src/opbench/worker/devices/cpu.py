"""The host's own processor as a platform."""

import contextlib
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from opbench.authoring.platform import Platform
from opbench.authoring.timers import Action
from opbench.hookspecs import hookimpl
from opbench.model.device import Device, Telemetry
from opbench.model.settings import SCOPES
from opbench.worker.devices import heap

_ASSUMED_CACHE_BYTES = 128 * 2**20


class Cpu(Platform):
    """The host's processor."""

    name = "cpu"
    asynchronous = False
    truth_device = None

    def detect(self) -> Sequence[Device]:
        device = Device(
            id="cpu",
            name=_model(),
            platform=self.name,
            scopes=SCOPES,
            cache_bytes=_cache_bytes() or _ASSUMED_CACHE_BYTES,
            memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            details={"cores": torch.get_num_threads()},
        )
        return [device]

    def activate(self, device: Device) -> None:
        super().activate(device)
        heap.reuse_temporaries()

    def release_memory(self) -> None:
        heap.release_memory()

    def synchronize(self) -> None:
        """Calls have ended by the time they return."""

    def telemetry(self) -> Telemetry:
        # A run's own threads fill the cores at most; the one more allows for its parent.
        return Telemetry(contended=os.getloadavg()[0] > (os.cpu_count() or 1) + 1)

    @contextlib.contextmanager
    def poisoned_memory(self, sizes: Sequence[int]) -> Iterator[None]:
        with super().poisoned_memory(sizes), heap.poisoned():
            yield

    def spin(self, microseconds: float) -> Action:
        def wait() -> None:
            end = time.perf_counter_ns() + 1000 * microseconds
            while time.perf_counter_ns() < end:
                pass

        return wait


def _model() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()


def _cache_bytes() -> int:
    """All the last-level caches that this process's threads can reach."""
    caches: dict[tuple[int, str], int] = {}
    for core in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ():
        for cache in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*"):
            with contextlib.suppress(OSError, ValueError):
                level, sharers, size = (
                    (cache / name).read_text().strip() for name in ("level", "shared_cpu_list", "size")
                )
                caches[int(level), sharers] = 1024 * int(size.removesuffix("K"))
    last = max((level for level, _ in caches), default=0)
    return sum(size for (level, _), size in caches.items() if level == last)


@hookimpl
def opbench_platforms() -> Iterator[Platform]:
    """Registers the CPU."""
    yield Cpu()
