import importlib.util

import pytest

import opbench

CHECKED = {"check_only": True, "dtype": "fp32", "samples": 2}

# FlagGems needs a device even to be imported. This has its `device` and `enable`, with kernels for the interpreter.
STAND_IN = """
import numpy as np
import torch
import triton
import triton.language as tl

device = "cpu"


@triton.jit
def kernel(a, b, out, count, WHAT: tl.constexpr):
    places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x, y = tl.load(a + places, places < count), tl.load(b + places, places < count)
    results = (-x, tl.sin(x), x * x, x * (1 - y), tl.sqrt(x))
    tl.store(out + places, results[WHAT], places < count)


def pointwise(what):
    def function(a, b=None):
        a, b, out = a.contiguous(), (a if b is None else b).contiguous(), a.new_empty(a.shape)
        kernel[(triton.cdiv(a.numel(), 1024),)](a, b, out, a.numel(), what)
        return out

    return function


def enable(lib):
    kernels = {
        "neg": pointwise(0),
        "sin": pointwise(1),
        "cos": pointwise(1),  # Wrong.
        "square": pointwise(2),  # A composite.
        "sigmoid": lambda x: torch.from_numpy(np.asarray(1 / (1 + np.exp(-x.numpy())))),  # No kernel runs.
        "rsqrt": lambda x: torch.reciprocal(pointwise(4)(x)),  # Half of it is torch's.
    }
    for name, function in kernels.items():
        lib.impl(name, function, "CPU")
"""


def test_only_what_flaggems_computes_counts_as_its_and_torch_is_left_alone(write, monkeypatch):
    write("site/flag_gems-5.0.2.dist-info/METADATA", "Name: flag-gems\nVersion: 5.0.2\n")
    monkeypatch.syspath_prepend(write("site/flag_gems.py", STAND_IN).parent)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    ops = {f"opinfo::{name}": {"mode": "fwd"} for name in ("cos", "exp", "sigmoid", "rsqrt", "t")}
    ops |= {f"opinfo::{name}": {"mode": "fwd,bwd"} for name in ("neg", "sin", "square")}
    ops["aten::cos"] = {"preset": "smoke", "hazards": False}
    rows = opbench.run(ops, backend="flaggems,torch", device="cpu", keys=CHECKED)
    assert [row for row in rows if row.backend == "torch" and not row.correct] == []
    found = {(row.op, row.mode): row.reason_code or row.status for row in rows if row.backend == "flaggems"}
    assert found == {
        ("aten::cos", "fwd"): "mismatch",
        ("opinfo::cos", "fwd"): "mismatch",
        ("opinfo::exp", "fwd"): "not_implemented",
        ("opinfo::sigmoid", "fwd"): "not_implemented",
        ("opinfo::rsqrt", "fwd"): "not_implemented",
        ("opinfo::t", "fwd"): "not_implemented",
        ("opinfo::neg", "fwd"): "ok",
        ("opinfo::neg", "bwd"): "ok",
        ("opinfo::sin", "fwd"): "ok",
        ("opinfo::sin", "bwd"): "not_implemented",  # Its `mul` would be torch's.
        ("opinfo::square", "fwd"): "ok",
        ("opinfo::square", "bwd"): "unsupported",
    }, [(row.op, row.mode, row.reason) for row in rows]


@pytest.mark.skipif(importlib.util.find_spec("flag_gems") is not None, reason="FlagGems is installed")
def test_without_the_library_it_runs_only_when_named_and_says_what_to_install():
    with opbench.Engine():
        assert {job.backend for job in opbench.plan("aten::cos", device="cpu")} == {"torch"}
        rows = opbench.run("aten::cos", backend="flaggems", device="cpu", keys={"check_only": True})
    assert {(row.status, "pip install 'flag-gems>=" in row.reason) for row in rows} == {("unsupported", True)}


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("flag_gems") is None, reason="needs FlagGems")
def test_the_real_library_computes_both_passes():
    rows = opbench.run("opinfo::nn.functional.relu", backend="flaggems,torch", mode="fwd,bwd", keys=CHECKED)
    assert [(row.status, row.reason) for row in rows] == [("ok", None)] * 4
