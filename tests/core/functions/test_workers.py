"""Functions in a worker: what gets there, what survives it, and the command line."""

import ctypes
import functools
import importlib
import os
import sys
import threading
import time

import pytest
import torch

import opbench
from opbench import CheckFailed
from opbench.worker.functions.fingerprint import Fingerprint

triton = pytest.importorskip("triton")
tl = triton.language

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
KEYS = {"hazards": False, "repeat": 2, "warmup": 0, "cache": "warm", "peak_flops": 1, "peak_bw": 1}
check = functools.partial(opbench.check, **KEYS)

SCALING = """
import torch

SCALE, SHIFT = 1, torch.rand(32)

def sine(x):
    return x.sin() * SCALE

def shifted(x):
    return x + SHIFT
"""


def test_one_worker_serves_many_calls_and_its_death_is_only_a_failure(tmp_path, monkeypatch, write, caplog):
    def noting(x):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return x.sin()

    write("scaling.py", SCALING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "scaling", raising=False)
    scaling = importlib.import_module("scaling")
    first = check(scaling.sine, torch.sin, X)[1]
    assert check(noting, torch.sin, X)[1].time_us
    check(noting, torch.sin, X + 1)
    [pid] = [int(file.stem) for file in tmp_path.glob("*.pid")]
    assert pid != os.getpid()
    assert not caplog.records

    def faulty(x, FAULT):
        return ctypes.string_at(0) if FAULT else time.sleep(0.002) or x.sin()

    best = opbench.tune(faulty, torch.sin, X, space={"FAULT": [True, False]}, **KEYS)
    assert (best.config(), best.trials[0].status) == ({"FAULT": False}, "crash")

    # A worker would import the module as it is on disk, and pass it.
    scaling.SCALE = 2
    with pytest.raises(CheckFailed) as raised:
        check(scaling.sine, torch.sin, X)
    assert raised.value.results[1].code != first.code
    assert "runs in this process" in caplog.text

    # A worker's import would draw another one.
    shift = scaling.SHIFT
    assert check(scaling.shifted, lambda x: x + shift, X)[1].correct

    lock = threading.Lock()
    assert check(lambda x: lock and x.sin(), torch.sin, X)[1].correct
    assert "cannot be pickled" in caplog.text


HOLDING = """
import dataclasses, types
import numpy as np
import torch

@dataclasses.dataclass(slots=True)
class Options:
    scale: float = 1.0
    _shared = 1.0

TABLE, TABLES, ARRAY, CACHE = torch.ones(32), {"a": torch.ones(32)}, np.ones(32, "f"), {}
OPTIONS, SPACE = Options(), types.SimpleNamespace(scale=np.float32(1))

def sigmoid(x):
    from . import late
    from .late import FACTOR
    ones = CACHE.setdefault(x.dtype, torch.ones(32))
    scale = OPTIONS.scale * Options._shared * float(SPACE.scale) * sigmoid.scale * FACTOR * late.OTHER
    return torch.special.expit(x) * ones * TABLE * TABLES["a"] * torch.from_numpy(ARRAY) * scale

sigmoid.scale = 1.0
"""
LIBRARY = """
import torch.nn.functional as F
from torch import nn

GAIN = 1

def activation(x):
    return F.sigmoid(x)

class Layer(nn.Module):
    def forward(self, x):
        return GAIN * activation(x)
"""


def test_a_worker_never_stands_in_for_values_that_were_changed_after_the_import(tmp_path, monkeypatch, write, caplog):
    write("holding/__init__.py", "")
    write("holding/late.py", "FACTOR = OTHER = 1")
    write("holding/ops.py", HOLDING)
    monkeypatch.syspath_prepend(tmp_path)
    ops = importlib.import_module("holding.ops")
    ops.sigmoid(X)
    assert check(ops.sigmoid, torch.sigmoid, X, check_only=True)[1].correct
    assert not caplog.records  # A cache that is filled only here is no reason to do without the worker.

    last_differs = torch.cat([torch.ones(31), torch.zeros(1)])
    for holder, name, value in [
        (ops, "TABLE", last_differs),
        (ops.TABLES, "a", last_differs),
        (ops, "ARRAY", last_differs.numpy()),
        (ops.OPTIONS, "scale", 2.0),
        (ops.Options, "_shared", 2.0),
        (ops.SPACE, "scale", ops.np.float32(2)),
        (ops.sigmoid, "scale", 2.0),
        (sys.modules["holding.late"], "FACTOR", 2),
        (sys.modules["holding.late"], "OTHER", 2),
        (torch.special, "expit", lambda x: x.tanh()),
    ]:
        with monkeypatch.context() as patch:
            (patch.setitem if isinstance(holder, dict) else patch.setattr)(holder, name, value)
            with pytest.raises(CheckFailed, match="values are wrong"):
                check(ops.sigmoid, torch.sigmoid, X, check_only=True)


def test_a_worker_never_stands_in_for_a_patched_library_or_a_value_that_is_looked_up(
    tmp_path, monkeypatch, write, caplog
):
    write("site-packages/layers_library.py", LIBRARY)
    write("site-packages/patching_library.py", "def activation(x):\n    return x.tanh()")
    write("chosen_factors.py", "FOR_6 = 1")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path)
    library, other, factors = map(importlib.import_module, ["layers_library", "patching_library", "chosen_factors"])
    layer = library.Layer()

    def kernel(x):
        return layer(x) * getattr(factors, f"FOR_{6}")

    assert check(kernel, torch.sigmoid, X, check_only=True)[1].correct
    assert not caplog.records
    for holder, name, value in [
        (library, "activation", other.activation),
        (library, "GAIN", 2),
        (library.Layer, "forward", lambda _, x: x),
        (torch.nn.functional, "sigmoid", other.activation),
        (factors, "FOR_6", 2),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(holder, name, value)
            with pytest.raises(CheckFailed, match="values are wrong"):
                check(kernel, torch.sigmoid, X, check_only=True)


@triton.autotune([triton.Config({"BLOCK": 64, "SKIPPED": skipped}) for skipped in (0, 1)], key=["count"])
@triton.jit
def _double(x, out, count, BLOCK: tl.constexpr, SKIPPED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < count), at < count - SKIPPED)


def double(x):
    out = torch.empty_like(x)
    _double[(triton.cdiv(x.numel(), 64),)](x, out, x.numel())
    return out


def test_a_method_that_is_named_like_a_global_does_not_keep_a_function_from_the_worker(caplog):
    cell = {"__name__": "__main__", "torch": torch}
    exec("def sin(x): return torch.sin(x)\ndef reference(x): return x.sin()", cell)
    assert check(cell["sin"], cell["reference"], X, check_only=True)[1].correct
    assert not caplog.records


def test_two_classes_of_one_name_are_told_apart():
    first, second = (type("Config", (), {"scale": scale}) for scale in (1, 2))
    assert Fingerprint([first, second, first]).sha256 != Fingerprint([first, second, second]).sha256


def test_a_class_that_a_function_defines_reaches_the_worker(caplog):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.sin()

    assert check(lambda x: Sine.apply(x), torch.sin, X, check_only=True)[1].correct
    assert not caplog.records


@triton.jit
def _in_bf16(left, right, out):
    at = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    x, y = tl.load(left + at), tl.load(right + at)
    parts = x * y, tl.where(x < y, x, -y), tl.dot(x, y), tl.abs(x) * 1.5, tl.cumsum(x, 1), tl.sum(x, 1)[:, None]
    parts += tl.fma(x, x, y), tl.where((at >= 0) & (tl.load(left) > tl.load(right)), x, y)
    parts += ((x * 8).to(tl.int32).to(tl.bfloat16) + y.to(tl.float16).to(tl.bfloat16),)
    for index in tl.static_range(9):
        tl.store(out + 256 * index + at, parts[index])


@triton.jit
def _copy(source, out):
    tl.store(out + tl.arange(0, 128), tl.load(source + tl.arange(0, 128)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_interpreter_rounds_to_the_nearest_fp8(dtype):
    def kernel(x):
        _copy[(1,)](x, out := torch.empty_like(x, dtype=torch.float8_e4m3fn))
        return out.view(torch.uint8)

    def reference(x):
        return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)

    assert check(kernel, reference, (200 * X).to(dtype), check_only=True)[1].correct


def test_the_interpreter_computes_bf16():
    def kernel(x, y):
        _in_bf16[(1,)](x, y, out := x.new_empty(9, 16, 16))
        return out.unbind()

    def reference(x, y):
        sums = x.sum(1, keepdim=True).expand_as(x)
        parts = x * y, x.where(x < y, -y), x @ y, x.abs() * 1.5, x.cumsum(1), sums, y.addcmul(x, x)
        return *parts, x.where(x[0, 0] > y[0, 0], y), (x * 8).trunc() + y.half().to(y)

    x, y = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert check(kernel, reference, x, y, check_only=True)[1].correct


def test_a_triton_kernel_is_interpreted_with_each_of_its_configurations_and_never_timed():
    with pytest.raises(CheckFailed, match=r"fails 1 of 2 checks\n.*SKIPPED=1") as raised:
        check(double, lambda x: 2 * x, X, space=_double)
    reference, right, _ = raised.value.results
    assert (right.correct, right.timing, "interpreted" in right.flags) == (True, None, True)
    assert reference.time_us
    with pytest.raises(opbench.Unsupported, match="interpreted"):
        opbench.tune(double, lambda x: 2 * x, X, **KEYS)
    assert "TRITON_INTERPRET" not in os.environ


def test_the_command_imports_a_package_tunes_and_can_be_repeated(cli, write):
    write("lib/__init__.py", "")
    helper = write("lib/helper.py", "def twice(x):\n    return x + x\n")
    write(
        "lib/ops.py",
        """
        import torch
        from .helper import twice

        def kernel(x, EXTRA=0):
            return twice(x) + EXTRA

        def reference(x):
            return 2 * x

        def make(n, dtype):
            return torch.randn(n, 8, dtype=dtype)
        """,
    )
    named = ["kernel", "lib/ops.py:kernel", "--ref", "lib/ops.py:reference", "--inputs", "lib/ops.py:make"]
    keys = ["--device=cpu", *(f"--{key}={value}" for key, value in KEYS.items())]
    outcome = cli(*named, *keys, "--n=2,3", "--dtype=bf16", "--space", "EXTRA=1,0", "--out", "first", "--json")
    assert outcome.code == 0, outcome.stderr
    first = [row for row in opbench.load("first") if row.backend == "kernel"]
    assert [(row.case, row.config) for row in first] == [({"n": n, "dtype": "bf16"}, {"EXTRA": 0}) for n in (2, 3)]
    assert len(outcome.json) == 4

    helper.write_text("def twice(x):\n    return x + x + 1\n")
    assert cli("run", "--like", "first", "--out", "second").code == 1
    assert first[0].code not in {row.code for row in opbench.load("second")}
    assert "m is neither a setting nor a parameter of --inputs, which takes n, dtype" in cli(*named, "--m=2").stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("a.py:f", "a function needs --ref"),
        ("a.py:f --ref a.py --inputs a.py:g", "a.py does not name a function"),
        ("a.py:f --ref b.py:f --inputs a.py:g", "there is no file b.py"),
        ("a.py:f a.py:g", "further ones to --rivals"),
        ("a.py:f --compile-only", "--compile-only is for kernel files"),
        ("a.py --space B=1,2", "--space are for a kernel that is named as file.py:function"),
    ],
)
def test_the_command_refuses_what_does_not_fit(cli, write, words, said):
    write("a.py", "")
    outcome = cli("kernel", *words.split())
    assert (outcome.code, said in outcome.stderr) == (2, True), outcome.stderr
