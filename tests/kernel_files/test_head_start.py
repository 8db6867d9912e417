"""The worker that starts while a command's jobs are being planned."""

import json
import shutil
import threading

import pytest

from opbench import sdk
from opbench_cuda import nvcc
from opbench_cuda.kernel_files import compiler
from opbench_cuda.kernel_files.cuda_file import CudaFile
from opbench_kernel_files.command import head_start
from opbench_kernel_files.model import Build
from opbench_kernel_files.sources import read_kernel


def sent_for(monkeypatch, path, build):
    sent = {}
    monkeypatch.setattr("opbench.Engine.start_worker", lambda _, __, **arguments: sent.update(arguments))
    head_start.give_head_start([read_kernel(path)], build)
    return json.loads(sdk.to_json(sent))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_build_that_began_ahead_is_waited_for_and_counts_as_compiled_once(write, tmp_path, monkeypatch):
    monkeypatch.setenv("OPBENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sdk, "platforms_with_device_files", lambda: {"nvidia"})
    path, build = write("empty.cu", 'extern "C" void solve(float* x, int N) {}'), Build(arch="sm_80")
    began, run = threading.Event(), nvcc.subprocess.run
    monkeypatch.setattr(
        nvcc.subprocess, "run", lambda words, **how: ("-o" in words and began.set(), run(words, **how))[1]
    )
    head_start.begin(**sent_for(monkeypatch, path, build))
    assert began.wait(60)
    library = compiler.build(CudaFile(path), build, "sm_80", cutlass=False)
    assert [library.compiled, nvcc.take_if_unused(library), nvcc.take_if_unused(library)] == [False, True, False]


@pytest.mark.parametrize(("line", "is_early"), [("", True), ("os.environ['TRITON_INTERPRET'] = '1'", False)])
def test_triton_is_imported_early_unless_a_file_sets_its_variables(write, monkeypatch, line, is_early):
    write("settings.py", f"import os\n{line}")
    path = write("kernel.py", "import settings, triton\ndef run_kernel(x): ...")
    assert sent_for(monkeypatch, path, Build())["triton"] is is_early
