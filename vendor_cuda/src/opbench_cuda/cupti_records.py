"""CUPTI's activity API, called in the library that every CUDA build of torch loads.

NVIDIA's cupti-python is not used: each release pins CUDA packages that only some builds of torch agree with, and it
wraps each record in a NumPy array, which takes longer than the call being timed.
"""

import ctypes
import functools
import struct
import time
from collections.abc import Iterator
from typing import Any

import torch

from opbench import OpbenchError
from opbench_cuda.timeline import Activity, shorten

CUDA_MAJORS = ("12", "13")
"""Those whose headers the numbers below were held against. Each new version of a record only adds fields to its end."""
_TORCHS_MAJOR = str(torch.version.cuda).partition(".")[0]

_MEMCPY, _MEMSET, _KERNEL, _PEER_MEMCPY = 1, 2, 10, 22
_COPY_LAYOUT = struct.Struct("=4xB11xQQ")  # copyKind, start, end
_LAYOUTS = {
    _KERNEL: struct.Struct("=6xH8xQQ20x9I16xQ"),  # registers, start, end, the rest of `Activity.resources`, name
    _MEMSET: struct.Struct("=16xQQ"),  # start, end
    _MEMCPY: _COPY_LAYOUT,
    _PEER_MEMCPY: _COPY_LAYOUT,
}
_COPY_KINDS = ("UNKNOWN", "HTOD", "DTOH", "HTOA", "ATOH", "ATOA", "ATOD", "DTOA", "DTOD", "HTOH", "PTOP")
_COPIES = [(f"memcpy {kind}", "H" in kind) for kind in _COPY_KINDS]
"""By `copyKind`: the name, and whether one end is the host."""
_FLUSH_FORCED = 1
_BUFFER_BYTES = 256 * 1024
"""CUPTI clears each buffer that it is given, and large ones stall the launch that asks for them."""
_SIZE, _POINTER = ctypes.c_size_t, ctypes.c_void_p
_REQUEST = ctypes.CFUNCTYPE(None, ctypes.POINTER(_POINTER), ctypes.POINTER(_SIZE), ctypes.POINTER(_SIZE))
_COMPLETE = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_uint32, _POINTER, _SIZE, _SIZE)
_NO_MORE_RECORDS = 12
_KIND = struct.Struct("i")
_SAME_CLOCK_NS = 10**9
_RATE_NS, _READINGS = 5 * 10**6, 3
"""Over this long, the best of so many readings give another clock's rate to about 0.02%."""


class Recorder:
    """Turns CUPTI's recording on and off, lends it buffers, and reads those that it has handed back."""

    def __init__(self, cuda_major: str = _TORCHS_MAJOR) -> None:
        if cuda_major not in CUDA_MAJORS:
            raise OpbenchError(f"opbench-cuda reads the records of CUDA {' and '.join(CUDA_MAJORS)}, not {cuda_major}")
        self._library = ctypes.CDLL(f"libcupti.so.{cuda_major}")  # The copy that torch has loaded.
        self._callbacks = (_REQUEST(self._lend), _COMPLETE(self._take_back))
        self._buffers: dict[int, ctypes.Array[ctypes.c_uint64]] = {}
        self._free: list[int] = []
        self._filled: list[tuple[int, int]] = []
        self._began: tuple[int, int] | None = None
        """`_both_clocks` at the start, if CUPTI's does not count nanoseconds."""

    def start(self) -> None:
        # Registered each time, since any other profiler that ran in between has put its own in their place.
        self._check(self._library.cuptiActivityRegisterCallbacks(*self._callbacks))
        for kind in _LAYOUTS:
            self._check(self._library.cuptiActivityEnable(kind))
        # torch's profiler leaves CUPTI counting the processor's cycles, and nothing takes that back.
        self._began = self._both_clocks() if abs(self._ticks() - time.time_ns()) > _SAME_CLOCK_NS else None

    def stop(self) -> list[Activity]:
        """Ends the recording, and gives what it holds."""
        for kind in _LAYOUTS:
            self._check(self._library.cuptiActivityDisable(kind))
        self._check(self._library.cuptiActivityFlushAll(_FLUSH_FORCED))
        trace: list[Activity] = []
        while self._filled:
            address, size = self._filled.pop()
            trace += self.read(address, size)
            self._free.append(address)
        return self._in_nanoseconds(trace, *self._began) if self._began else trace

    def detach(self) -> None:
        """Takes CUPTI out of the process until its next use. Every device must be idle."""
        self._check(self._library.cuptiActivityFlushAll(_FLUSH_FORCED))
        self._check(self._library.cuptiFinalize())

    def dropped(self) -> int:
        """How many records CUPTI has had no room for since it was last asked."""
        count = _SIZE()
        self._check(self._library.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(count)))
        return count.value

    def read(self, address: int, size: int) -> Iterator[Activity]:
        data, record = ctypes.string_at(address, size), _POINTER()
        arguments = (_POINTER(address), _SIZE(size), ctypes.byref(record))
        while size and (status := self._library.cuptiActivityGetNextRecord(*arguments)) != _NO_MORE_RECORDS:
            self._check(status)
            offset = (record.value or 0) - address
            [kind] = _KIND.unpack_from(data, offset)
            if kind in _LAYOUTS:
                yield _activity(kind, _LAYOUTS[kind].unpack_from(data, offset))

    def _in_nanoseconds(self, trace: list[Activity], first_ticks: int, first_ns: int) -> list[Activity]:
        time.sleep(max(first_ns + _RATE_NS - time.monotonic_ns(), 0) / 1e9)
        ticks, ns = self._both_clocks()

        def converted(moment: int) -> int:
            """A record that has no time holds 0."""
            return moment and first_ns + (moment - first_ticks) * (ns - first_ns) // (ticks - first_ticks)

        return [each._replace(start=converted(each.start), end=converted(each.end)) for each in trace]

    def _both_clocks(self) -> tuple[int, int]:
        """CUPTI's clock and the host's at one moment."""
        readings = [(time.monotonic_ns(), self._ticks(), time.monotonic_ns()) for _ in range(_READINGS)]
        before, ticks, after = min(readings, key=lambda reading: reading[2] - reading[0])
        return ticks, (before + after) // 2

    def _ticks(self) -> int:
        ticks = ctypes.c_uint64()
        self._check(self._library.cuptiGetTimestamp(ctypes.byref(ticks)))
        return ticks.value

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        if not self._free:
            buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
            self._buffers[ctypes.addressof(buffer)] = buffer
            self._free.append(ctypes.addressof(buffer))
        address[0], size[0], most_records[0] = self._free.pop(), _BUFFER_BYTES, 0

    def _take_back(self, _context: int, _stream: int, address: int, _size: int, filled: int) -> None:
        if address in self._buffers:
            self._filled.append((address, filled))

    def _check(self, status: int) -> None:
        if status:
            name = ctypes.c_char_p()
            self._library.cuptiGetResultString(status, ctypes.byref(name))
            raise OpbenchError(f"CUPTI failed with {name.value.decode() if name.value else status}")


def _activity(kind: int, fields: tuple[int, ...]) -> Activity:
    if kind == _KERNEL:
        registers, start, end, *resources, address = fields
        name = _readable(ctypes.string_at(address)) if address else "kernel"
        return Activity(start, end, name, resources=(registers, *resources))
    if kind == _MEMSET:
        return Activity(fields[0], fields[1], "memset")
    return Activity(fields[1], fields[2], *_COPIES[fields[0]])


@functools.cache
def _readable(name: bytes) -> str:
    text = name.decode(errors="replace")
    return shorten(torch._C._demangle(text) if text.startswith("_Z") else text)
