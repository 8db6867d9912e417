import subprocess
import sys

import pytest

import opbench

pytestmark = pytest.mark.gpu

LOAD = """
import sys, torch
x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
x @ x
print(flush=True)
sys.stdin.readline()
x @ x
print(flush=True)
while True:
    x @ x
"""


def is_flagged():
    (row,) = opbench.run("rms_norm", backend="torch", keys={"rows": 64, "peak_flops": 1000, "peak_bw": 4000})
    return "contended" in row.flags


def test_another_programs_work_is_flagged_and_its_idle_context_is_not():
    with subprocess.Popen(
        [sys.executable, "-c", LOAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as other:
        try:
            other.stdout.readline()
            while_idle = is_flagged()
            other.stdin.write(b"\n")
            other.stdout.readline()
            assert (while_idle, is_flagged()) == (False, True)
            assert opbench.catalogue().busy_devices
        finally:
            other.kill()
