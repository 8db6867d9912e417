"""A CPU's time must not depend on what its process has freed before."""

import os
import platform
import re
import subprocess
import sys

import pytest

from support.manual import ROOT

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")

PROGRAM = """
import ctypes, resource
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE, so that each page is a fault.

def share_faulted(count, mebibytes):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [b"1" * (mebibytes * 2**20) for _ in range(count)]
    return round((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / (256 * count * mebibytes), 1)
"""
RIVALS = """
from opbench import Settings
from opbench.worker.devices import discovery
from opbench.worker.timing.sampler import Series, sample_together

cpu, small, large = discovery.activate("cpu", "cpu"), [], []
share_faulted(12, 16)
settings = Settings(scope="kernel_only", cache="warm", warmup=1, repeat=4)
calls = (lambda: small.append(share_faulted(8, 16)), lambda: large.append(share_faulted(1, 40)))
sample_together([Series(cpu, settings, call) for call in calls], settings)
print(*small[-3:], *large[-3:])  # In the first turn after warming up, the heap may still grow by one block.
"""


def shares(code, variables=()):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM + code], env=os.environ | dict(variables))
    return [float(share) for share in printed.split()]


def test_a_caller_and_a_program_with_the_manuals_variables_reuse_more_than_glibc_would():
    twice = "print(share_faulted(8, 16), share_faulted(8, 16))"
    advised = re.findall(r"(MALLOC_\w+)=(\d+)", (ROOT / "docs/explanation/measuring.md").read_text())
    caller = "import opbench, torch; opbench.check(abs, torch.abs, torch.randn(9), check_only=True, hazards=False); "
    assert [shares(twice)[1], shares(twice, advised)[1], shares(caller + twice)[1]] == [1, 0, 0]


def test_small_temporaries_are_reused_and_a_large_one_is_not_whatever_ran_before_or_beside():
    assert shares(RIVALS) == [0, 0, 0, 1, 1, 1]
