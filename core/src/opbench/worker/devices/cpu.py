"""The host's own processor as a platform."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from opbench.authoring.platform import Platform
from opbench.authoring.timers import Action
from opbench.hookspecs import hookimpl
from opbench.model.device import Device, Telemetry
from opbench.model.settings import SCOPES

_ASSUMED_CACHE_BYTES = 128 * 2**20
_LARGEST_REUSED_BYTES, _MOST_KEPT_BYTES = 2**25, 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -3, -4, -6
_FILL_WITH_ONES = 0x100
"""glibc fills new memory with the complement of the low byte, and takes 0 to mean off."""
_OWN_TUNING = re.compile(r"(MALLOC_|glibc\.malloc\.)(trim_threshold|top_pad|mmap_threshold|mmap_max)_?=", re.IGNORECASE)


class Cpu(Platform):
    """The host's processor."""

    name = "cpu"
    asynchronous = False
    truth_device = None
    _keeps_memory = False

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
        reuse_temporaries()

    def keep_memory(self) -> None:
        """From now on the process keeps what it frees for reuse, as torch does on a GPU, unless its user tuned glibc.

        Else chance in the heap's layout decides how many pages a step must fault in again, and so its time.
        """
        self._keeps_memory = _tune_glibc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})

    def release_memory(self) -> None:
        if self._keeps_memory:
            _glibc("malloc_trim", 0)

    def synchronize(self) -> None:
        """Calls have ended by the time they return."""

    def telemetry(self) -> Telemetry:
        # A run's own threads fill the cores at most; the one more allows for its parent.
        return Telemetry(contended=os.getloadavg()[0] > (os.cpu_count() or 1) + 1)

    @contextlib.contextmanager
    def poisoned_memory(self, sizes: Sequence[int]) -> Iterator[None]:
        # Large blocks come zeroed from the system, which would hide a kernel that skips writing zeros.
        with super().poisoned_memory(sizes):
            _glibc("mallopt", _M_PERTURB, _FILL_WITH_ONES)
            try:
                yield
            finally:
                _glibc("mallopt", _M_PERTURB, 0)

    def spin(self, microseconds: float) -> Action:
        def wait() -> None:
            end = time.perf_counter_ns() + 1000 * microseconds
            while time.perf_counter_ns() < end:
                pass

        return wait


@functools.cache  # A second call would undo `keep_memory`.
def reuse_temporaries() -> None:
    """Fixes which freed blocks glibc keeps. Left to itself it goes by the heap's past, and so would a call's time."""
    _tune_glibc({_M_MMAP_THRESHOLD: _LARGEST_REUSED_BYTES, _M_TRIM_THRESHOLD: _MOST_KEPT_BYTES})


def _tune_glibc(parameters: Mapping[int, int]) -> bool:
    """Sets the allocator's parameters unless its user did, and says whether they hold."""
    if any(_OWN_TUNING.search(f"{name}={value}") for name, value in os.environ.items()):
        return False
    return all(_glibc("mallopt", *each) for each in parameters.items())


def _glibc(function: str, *arguments: int) -> int:
    """Calls a function that other C libraries may lack."""
    return int(getattr(ctypes.CDLL(None), function, lambda *_: 0)(*arguments))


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
