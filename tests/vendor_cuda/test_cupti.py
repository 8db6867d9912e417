"""Our reading of CUPTI's records, held against the header and the library of the CUDA toolkit.

CUPTI_HOME names another copy, such as that of a torch, with `include` and `lib` in it.
"""

import ctypes
import os
import re
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest

from opbench import OpbenchError
from opbench_cuda import cupti_records
from opbench_cuda.cupti_records import Recorder
from opbench_cuda.nvcc import find_nvcc
from opbench_cuda.timeline import Activity

RECORDS = """
#include <cupti.h>
#define KIND(name) .kind = CUPTI_ACTIVITY_KIND_##name
#define COPY(name) .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_##name
struct {
    %(Kernel)s kernel; %(Memcpy)s to_host, within; %(MemcpyPtoP)s peer; %(Memset)s fill;
} records = {
    {KIND(CONCURRENT_KERNEL), .start = 1, .end = 2, .name = "_Z4fillPf", .registersPerThread = 32,
     .gridX = 3, .gridY = 4, .gridZ = 5, .blockX = 6, .blockY = 7, .blockZ = 8,
     .staticSharedMemory = 9, .dynamicSharedMemory = 10, .localMemoryPerThread = 11},
    {KIND(MEMCPY), COPY(DTOH), .start = 3, .end = 4},
    {KIND(MEMCPY), COPY(DTOD), .start = 5, .end = 6},
    {KIND(MEMCPY2), COPY(PTOP), .start = 7, .end = 8},
    {KIND(MEMSET), .start = 9, .end = 1ULL << 62},
};
int size = sizeof records, forced = CUPTI_ACTIVITY_FLAG_FLUSH_FORCED, no_more = CUPTI_ERROR_MAX_LIMIT_REACHED;
"""


@pytest.fixture(scope="module")
def cupti():
    """CUPTI's folder of headers, CUDA's, and the major version of the library, which is loaded as torch would."""
    steps = subprocess.run([find_nvcc(), "--dryrun", "-E", "any.cu"], capture_output=True, text=True, check=True).stderr
    toolkit = Path(re.search(r"#\$ TOP=(.*)", steps)[1])
    homes = [Path(os.environ["CUPTI_HOME"])] if "CUPTI_HOME" in os.environ else [toolkit / "extras/CUPTI", toolkit]
    home = next(home for home in homes if (home / "include/cupti.h").exists())
    library = next(home.glob("lib*/libcupti.so.??"))
    ctypes.CDLL(str(library))
    return home / "include", toolkit / "include", library.suffix[1:]


def test_records_as_the_header_lays_them_out_are_read(cupti, tmp_path):
    headers, cuda_headers, major = cupti
    header = (headers / "cupti_activity.h").read_text()
    types = {kind: name for name, kind in re.findall(r"^\} (CUpti_Activity([A-Za-z]+)\d+);", header, re.MULTILINE)}
    (tmp_path / "records.c").write_text(RECORDS % types)
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", f"-I{cuda_headers}", "records.c", "-o", "records.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    built = ctypes.CDLL(str(tmp_path / "records.so"))
    records, size, *constants = (ctypes.c_int.in_dll(built, name) for name in ("records", "size", "forced", "no_more"))
    assert list(Recorder(major).read(ctypes.addressof(records), size.value)) == [
        Activity(1, 2, "fill(float*)", resources=(32, 3, 4, 5, 6, 7, 8, 9, 10, 11)),
        Activity(3, 4, "memcpy DTOH", with_host=True),
        Activity(5, 6, "memcpy DTOD"),
        Activity(7, 8, "memcpy PTOP"),
        Activity(9, 2**62, "memset"),
    ]
    assert [constant.value for constant in constants] == [cupti_records._FLUSH_FORCED, cupti_records._NO_MORE_RECORDS]
    copies = re.findall(r"CUPTI_ACTIVITY_MEMCPY_KIND_([A-Z]+) += (\d+),", header)
    assert copies == [(name, str(number)) for number, name in enumerate(cupti_records._COPY_KINDS)]


@pytest.mark.parametrize("clock", [time.time_ns, lambda: 3 * time.monotonic_ns()], ids=["its own", "cycles"])
def test_times_are_nanoseconds_whichever_clock_another_profiler_has_left(cupti, clock):
    recorder = Recorder(cupti[2])
    recorder._library, recorder._check, recorder._ticks = mock.Mock(), bool, clock
    early = clock()
    recorder.start()
    length = 100_000 if clock is time.time_ns else 300_000
    recorder._filled, recorder.read = [(0, 0)], lambda *_: [Activity(early, early + length, "a"), Activity(0, 0, "b")]
    kernel, timeless = recorder.stop()
    assert (kernel.start > 0, timeless.start) == (True, 0)
    assert kernel.end - kernel.start == pytest.approx(100_000, rel=0.01)


def test_a_failure_is_named(cupti):
    with pytest.raises(OpbenchError, match="CUPTI_ERROR_INVALID_PARAMETER"):
        Recorder(cupti[2])._check(1)


def test_records_of_an_unknown_cuda_are_not_guessed_at():
    with pytest.raises(OpbenchError, match="CUDA 12 and 13, not 14"):
        Recorder("14")
