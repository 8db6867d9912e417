"""What the NVIDIA platform declares is enough for its compilers. They need no GPU."""

import shutil

import pytest

from opbench import Case, Source
from opbench.sdk import call_sealed
from opbench.worker.sealed.judge import access

COMPILING = """
    from pathlib import Path
    from opbench_cuda.nvcc import build_library

    Path("kernel.cu").write_text("__global__ void kernel(float *x) { *x = 1; }")

    def setup(size=build_library(Path("kernel.cu"), "sm_90").path.stat().st_size): ...
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_in_a_confined_process(write, monkeypatch):
    declared = access.declared_access("nvidia")
    monkeypatch.setattr(access, "declared_access", lambda _: declared)
    path = str(write("compiling.py", COMPILING))
    describe = "opbench_kernel_files.formats.setup:describe"
    signature = call_sealed(describe, Source("setup", files=[path]), Case({}), path=path, typed_keys=[])
    assert signature["defaults"]["size"] > 0
