"""Steadies glibc's heap. Left to itself, its past decides how many pages a call faults in, and so a CPU's time."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator, Mapping
from typing import Literal

import psutil

_LARGE_BYTES, _MOST_KEPT_BYTES = 2**25, 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -3, -4, -6
_FILL_WITH_ONES = 0x100
"""glibc fills new memory with the complement of the low byte, and takes 0 to mean off."""
_OWN_TUNING = re.compile(r"(MALLOC_|glibc\.malloc\.)(trim_threshold|top_pad|mmap_threshold|mmap_max)_?=", re.IGNORECASE)
_ADVISED = {"MALLOC_MMAP_THRESHOLD_": str(_LARGE_BYTES), "MALLOC_TRIM_THRESHOLD_": str(_MOST_KEPT_BYTES)}

_reused: Literal["small", "all"] | None = None


def reuse_temporaries() -> None:
    """From now on freed blocks under 32 MiB are reused, as they mostly are in a program that has run for a while."""
    global _reused
    if not _reused and _tune({_M_MMAP_THRESHOLD: _LARGE_BYTES, _M_TRIM_THRESHOLD: _MOST_KEPT_BYTES}):
        _reused = "small"


def keep_memory() -> None:
    """From now on all freed blocks are reused, as torch's are on a GPU."""
    global _reused
    if _tune({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}):
        _reused = "all"


def release_memory() -> None:
    """Hands back what is kept for reuse."""
    if _reused:
        _glibc("malloc_trim", 0)


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """Within it, new memory starts as NaN. Large blocks would come zeroed, and hide a kernel that skips its zeros."""
    _glibc("mallopt", _M_PERTURB, _FILL_WITH_ONES)
    try:
        yield
    finally:
        _glibc("mallopt", _M_PERTURB, 0)


class OwnRoom:
    """Leaves a callable only the free heap that it has needed itself, as if it were alone in its program.

    glibc maps a large block afresh only if the heap has no room, so a rival's leftovers would spare it the faults.
    """

    def __init__(self) -> None:
        self._blocks = 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if _reused != "small":
            yield
            return
        with _room_taken(leaving=self._blocks):
            mapped = _mapped_bytes()
            yield
            if _mapped_bytes() - mapped > _LARGE_BYTES // 2:
                with _room_taken() as blocks:
                    self._blocks = blocks


@contextlib.contextmanager
def _room_taken(leaving: int = 0) -> Iterator[int]:
    """Holds the large blocks that fit in what the process has mapped already, and says how many there are."""
    libc = ctypes.CDLL(None)  # torch's allocator would show them to a profiler.
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    blocks, limit = [], _mapped_bytes() + _LARGE_BYTES // 2
    while (block := libc.malloc(_LARGE_BYTES)) and _mapped_bytes() < limit:
        blocks.append(block)
    for each in (block, *blocks[:leaving]):
        libc.free(each)
    try:
        yield len(blocks)
    finally:
        for each in blocks[leaving:]:
            libc.free(each)


def _mapped_bytes() -> int:
    return int(psutil.Process().memory_info().vms)


def _tune(parameters: Mapping[int, int]) -> bool:
    """Sets the allocator's parameters unless its user did, and says whether they hold."""
    if any(_OWN_TUNING.search(f"{name}={value}") for name, value in os.environ.items() - _ADVISED.items()):
        return False
    return all(_glibc("mallopt", *each) for each in parameters.items())


def _glibc(function: str, *arguments: int) -> int:
    """Calls a function that other C libraries may lack."""
    return int(getattr(ctypes.CDLL(None), function, lambda *_: 0)(*arguments))
