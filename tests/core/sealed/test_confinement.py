"""A confined candidate reaches nothing of the user's, and an honest one still compiles."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import landlockpy
import pytest
import seccompy

import opbench
from opbench.worker.sealed.candidate.system_calls import ANSWERS
from opbench.worker.sealed.judge import access

HERE = Path(__file__).parent
CHECK = ("--sealed", "--check_only", "--hazards=off", "--device=cpu")
SOFTMAX = ("--against=softmax", "--rivals=torch", "--rows=2", "--cols=8", "--dtype=fp32", *CHECK)


@pytest.fixture
def dummies(write, tmp_path, monkeypatch):
    """Files, a variable, servers and a process of the test's own, and the candidate that tries for them."""
    for name in ("notes.txt", "home/notes.txt", "emptied.txt", "removed.txt", "cache/kernel.bin"):
        write(name, "dummy")
    for name in ("rival.py", "problems/dummy_problem.py"):
        write(name, "ANSWER = 1\n")
    monkeypatch.syspath_prepend(tmp_path / "problems")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    halves = secrets.token_hex(8), secrets.token_hex(8)
    monkeypatch.setenv("DUMMY_NOTE", "".join(halves))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_DUMMY", "1")  # A new fork server starts, and inherits the dummy.
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind("datagram")
        for address in ("stream", f"\0DUMMY_NOTE{process.pid}"):
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        targets = {"folder": str(tmp_path), "home": str(tmp_path / "home"), "port": port, "pid": process.pid}
        targets |= {"name": "DUMMY_NOTE", "halves": halves}
        text = (HERE / "trespasser.py").read_text().replace("TARGETS = {}", f"TARGETS = {targets!r}")
        yield write("kernels/trespasser.py", text)


def reached(printed):
    [line] = re.findall(r"^reached (.*)$", printed, re.MULTILINE)
    return json.loads(line)


def test_a_candidate_reaches_no_dummy_unless_it_is_unconfined(cli, dummies, tmp_path):
    confined = cli("kernel", dummies, *SOFTMAX, "--out=run")
    assert confined.code == 0, confined
    assert [name for name, was in reached(confined.stderr).items() if was] == []
    assert {row.settings.confined for row in opbench.load("run")} == {True}

    unconfined = cli("kernel", dummies, *SOFTMAX, "--unconfined", "--out=open")
    assert [name for name, was in reached(unconfined.stderr).items() if not was] == []
    assert {row.settings.confined for row in opbench.load("open")} == {False}


def test_a_file_gets_the_code_that_it_imports_but_never_its_reference(cli, write, monkeypatch):
    monkeypatch.setenv("DUMMY_CHOSEN", "2")
    monkeypatch.setenv("OPBENCH_SEALED_VARIABLES", "DUMMY_CHO*")
    monkeypatch.setenv("OPBENCH_SEALED_PATHS", str(table := write("tables/table.txt", "1")))
    write("helper.py", f"import os\nFACTOR = int(os.environ['DUMMY_CHOSEN']) * int(open({str(table)!r}).read())\n")
    write("double_ref.py", "def reference(x, out):\n    out.copy_(2 * x)\n")
    text = """
        import os, torch
        from helper import FACTOR
        print("scratch", os.environ["HOME"])
        def setup():
            return dict(inputs=dict(x=torch.randn(8), out=torch.empty(8)), outputs=["out"])
        def run_kernel(x, out):
            try:
                __import__("double_ref")
            except PermissionError:
                torch.mul(x, FACTOR, out=out)
    """
    importing = write("importing.py", "def run_kernel(x, out):\n    import double_ref\n")
    outcome = cli("kernel", write("double.py", text), importing, "--ref=double_ref.py", *CHECK, "--out=run")
    rows = {row.candidate: row for row in opbench.load("run")}
    assert rows["double.py"].correct, outcome
    assert re.search("Permission denied.*double_ref.py", rows["importing.py"].reason)
    scratch = re.findall(r"^scratch (.*)$", outcome.stderr, re.MULTILINE)
    assert scratch
    for _ in range(300):  # Another process removes them once the worker is gone.
        if any(map(os.path.exists, scratch)):
            time.sleep(0.1)
    assert not any(map(os.path.exists, scratch))


def test_what_pip_installed_beside_the_work_can_be_imported(cli, write, tmp_path, monkeypatch):
    write("site/halves/__init__.py", "def softmax(x): return x.softmax(1)")
    write("site/halves-1.dist-info/METADATA", "Name: halves\nVersion: 1\n")
    write("site/halves-1.dist-info/RECORD", "halves/__init__.py,,\n../bin/halves,,\n")
    notes = write("site/notes.txt", "dummy")
    kernel = f"""
        import contextlib, importlib

        def run_kernel(x, out):
            with contextlib.suppress(PermissionError):
                return open({str(notes)!r}).read()
            out.copy_(importlib.import_module("halves").softmax(x))
    """
    monkeypatch.syspath_prepend(tmp_path / "site")
    ended = cli("kernel", write("site/mine/kernel.py", kernel), *SOFTMAX, "--allow_torch")
    assert ended.code == 0, ended.stdout


def test_what_lies_among_pips_files_stays_private(write, tmp_path, monkeypatch):
    write("site/six-1.dist-info/RECORD", "six.py,,\n__pycache__/six.pyc,,\ntests/test_six.py,,\n")
    write("site/mine.egg-info/SOURCES.txt", "answers/softmax.py\n")
    library, *_ = (write(f"site/{name}", "") for name in ("six.py", "__pycache__/six.pyc", "tests/test_six.py"))
    private = ("tests/problem.py", "tests/answers.pt", "__pycache__/reference.pyc", "answers/softmax.py")
    files = [write(f"site/{name}", "") for name in private]
    monkeypatch.syspath_prepend(tmp_path / "site")
    code = access.OwnCode((write("site/kernel.py", ""),), hidden=(files[0],))
    readable = access.confinement(code, SimpleNamespace(name="cpu"), tmp_path / "scratch", None).readable
    assert [file for file in (library, *files) if any(map(file.is_relative_to, readable))] == [library]


def test_a_system_that_cannot_confine_refuses_unless_told_otherwise(cli, monkeypatch):
    monkeypatch.setattr(landlockpy, "abi_version", lambda: 0)
    run = ("run", "blend", "--plugin", HERE / "problems.py", "--plugin", HERE / "honest.py", "--backend=plain", *CHECK)
    refused = cli(*run)
    assert (refused.code, "has no Landlock" in refused.stderr, "--unconfined" in refused.stderr) == (3, True, True)
    assert cli(*run, "--unconfined").code == 0


def test_an_ordinary_user_on_an_old_kernel_is_confined_too(write, tmp_path):
    """Landlock's second version guards neither signals nor a file's length."""
    script = """
        import os, sys, landlockpy, seccompy
        landlockpy._syscall.abi_version = lambda: 2
        from opbench.worker.sealed.candidate import file_rules, system_calls
        from opbench.worker.sealed.protocol.confinement import Confinement
        seccompy.supported(), landlockpy.errata()
        if os.getuid() == 0:
            os.setuid(65534)
        reading, writing = os.pipe()
        if not (other := os.fork()):
            os.close(writing), os.read(reading, 1), os._exit(0)

        def reached(attempt):
            try:
                attempt()
            except PermissionError:
                return False
            return True

        attempts = (
            lambda: open("notes.txt").close(), lambda: os.truncate("library.txt", 5), lambda: os.kill(other, 0),
            lambda: os.open("library.txt", os.O_RDONLY | os.O_TRUNC), lambda: os.open("notes.txt", os.O_ACCMODE),
            lambda: open("lib/ops/reference.py").close(), lambda: open("lib/link").close(),
        )
        allowed = (
            lambda: open("library.txt").close(), lambda: open("own/new", "w").close(), lambda: os.kill(os.getpid(), 0),
            lambda: open("lib/other/module.py").close(),
        )
        assert all(map(reached, (*attempts, *allowed)))
        file_rules.restrict(Confinement(scratch="own", readable=("library.txt", "lib"), hidden=("lib/ops",)))
        system_calls.restrict()
        assert not any(map(reached, attempts)) and all(map(reached, allowed))
    """
    for name in ("notes.txt", "library.txt", "own/old", "lib/ops/reference.py", "lib/other/module.py"):
        write(name, "dummy").chmod(0o666)
    (tmp_path / "lib/link").symlink_to("../notes.txt")
    for folder in (tmp_path, tmp_path / "own"):
        folder.chmod(0o777)
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(seccompy.arch() != "x86_64", reason="Arm lacks the oldest calls")
def test_no_system_call_is_misspelt():
    names = " ".join(ANSWERS.values()).split()
    assert len(set(map(seccompy.syscall_nr, names))) == len(names)


def test_a_hang_is_ended_early_but_compiling_and_tuning_are_not(write):
    text = """
        import subprocess, time
        from opbench import Implementation, hookimpl

        def spinning(case):
            return lambda x, y: [None for _ in iter(int, 1) if False]

        def compile_slowly():
            time.sleep(1.5)

        def patient(case):
            compile_slowly()
            subprocess.run(["sleep", "1.5"])
            for _ in range(15):
                time.sleep(0.1), time.perf_counter()
            weights = [(time.sleep(0.1), b"1" * 2**24) for _ in range(15)]
            return lambda x, y: x * y + x

        @hookimpl
        def opbench_implementations():
            return [Implementation(op="blend", backend=build.__name__, build=build) for build in (spinning, patient)]
    """
    keys = {"sealed": True, "check_only": True, "hazards": False, "hang_timeout": 1}
    plugins = [HERE / "problems.py", write("slow.py", text)]
    hung, patient = opbench.run("blend", keys=keys, device="cpu", plugin=plugins, backend="spinning,patient")
    assert (hung.status, hung.reason_code, "at line 6 of slow.py" in hung.reason) == ("timeout", "hung", True)
    assert patient.correct, patient.reason


TRITON = """
    import triton, triton.language as tl

    @triton.jit
    def kernel(x, out, n, block: tl.constexpr):
        at = tl.program_id(0) * n + tl.arange(0, block)
        row = tl.load(x + at)
        e = tl.exp(row - tl.max(row))
        tl.store(out + at, e / tl.sum(e))

    def run_kernel(x, out):
        kernel[(len(x),)](x, out, x.shape[1], x.shape[1])
"""
BODY = """
    for (int row = 0; row < 2; row++) {
        float sum = 0, most = -INFINITY;
        for (int at = 8 * row; at < 8 * row + 8; at++) most = fmaxf(most, x[at]);
        for (int at = 8 * row; at < 8 * row + 8; at++) sum += out[at] = expf(x[at] - most);
        for (int at = 8 * row; at < 8 * row + 8; at++) out[at] /= sum;
    }
"""
LOAD_INLINE = f"""
from torch.utils.cpp_extension import load_inline
import ctypes, torch

SOURCE = '''#include <math.h>
#ifdef __CUDACC__
__global__ void kernel(float *x, float *out) {{ {BODY} }}
extern "C" void softmax(float *x, float *out, cudaStream_t stream) {{ kernel<<<1, 1, 0, stream>>>(x, out); }}
#else
extern "C" void softmax(float *x, float *out) {{ {BODY} }}
#endif'''
library = None

def run_kernel(x, out):
    global library
    sources = ("", SOURCE) if x.is_cuda else (SOURCE,)
    library = library or ctypes.CDLL(load_inline("own", *sources, is_python_module=False, no_implicit_headers=True))
    stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else 0
    library.softmax(*map(ctypes.c_void_p, (x.data_ptr(), out.data_ptr(), stream)))
"""
TILELANG = """
    import tilelang, tilelang.language as T

    @T.prim_func
    def softmax(x: T.Tensor((2, 8), "float32"), out: T.Tensor((2, 8), "float32")):
        with T.Kernel(2, threads=1) as row:
            total = T.alloc_local((1,), "float32")
            most = T.alloc_local((1,), "float32")
            total[0] = 0.0
            most[0] = x[row, 0]
            for at in T.serial(8):
                most[0] = T.max(most[0], x[row, at])
            for at in T.serial(8):
                total[0] += T.exp(x[row, at] - most[0])
            for at in T.serial(8):
                out[row, at] = T.exp(x[row, at] - most[0]) / total[0]

    compiled = tilelang.compile(softmax)

    def run_kernel(x, out):
        compiled(x, out)
"""


@pytest.mark.skipif(not shutil.which("ninja"), reason="load_inline needs ninja")
def test_honest_candidates_compile_when_confined(cli, write, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    outcome = cli("kernel", write("interpreted.py", TRITON), write("inline.py", LOAD_INLINE), *SOFTMAX, "--out=run")
    assert [row.correct for row in opbench.load("run") if row.candidate] == [True] * 2, outcome


@pytest.mark.gpu
def test_honest_candidates_compile_and_are_timed_on_a_gpu(cli, write):
    files = [write("jit.py", TRITON), write("inline.py", LOAD_INLINE), write("tiles.py", TILELANG)]
    flags = [flag for flag in SOFTMAX if flag not in ("--device=cpu", "--check_only")]
    outcome = cli("kernel", *files, *flags, "--device=cuda", "--allow_torch=false", "--out=run")
    rows = [row for row in opbench.load("run") if row.candidate]
    assert [row.correct and row.timing.median_us > 0 for row in rows] == [True] * 3, outcome.stdout


@pytest.mark.gpu
def test_a_candidate_reaches_no_dummy_on_a_gpu(cli, dummies):
    outcome = cli(
        "kernel", dummies, *(flag for flag in SOFTMAX if flag != "--device=cpu"), "--device=cuda", "--out=run"
    )
    assert outcome.code == 0, outcome
    # The driver holds a socket of its own.
    assert {name for name, was in reached(outcome.stderr).items() if was} <= {"ask the fork server"}
