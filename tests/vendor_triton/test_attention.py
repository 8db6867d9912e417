"""The attention kernels: interpreted, compiled without a device, and on a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from opbench import Unsupported
from opbench.sdk import registry
from support import extreme_attention
from support.attention import (
    BSA,
    FA,
    assert_passes,
    assert_preset_passes,
    assert_right_past_two_billion,
    call,
    case_of,
    sized,
)
from support.compiling import compiled_for, disassembled, launches_for, resources
from support.memory_bound import run_interpreted

BOTH_PASSES = [
    sized(1, 2, 1, 0, 5, 16),
    sized(1, 1, 1, 5, 0, 16),
    sized(1, 4, 2, 70, 133, 20, causal="bottom_right", dtype="fp16"),
    sized(1, 1, 1, 270, 70, 16, causal="bottom_right", dtype="fp32"),
    sized(1, 1, 1, 70, 270, 7, causal=True, dtype="fp16"),
    sized(2, 1, 1, 37, 200, 16, mask="key_prefix"),
    sized(2, 2, 1, 3, 1030, 12, mask="key_prefix", dtype="fp16"),  # Heads share a tile, and keys are shared out.
]
FORWARD_ONLY = {
    FA: [
        sized(2, 1, 1, 270, 270, 16, mask="causal_valid", dtype="fp16"),
        sized(1, 2, 1, 37, 133, 40, dtype=["fp8", "mxfp8", "mxfp4"]),
        sized(1, 1, 1, 5, 0, 7, dtype=["fp8", "mxfp4"]),
    ],
    BSA: [
        sized(1, 2, 1, 70, 100, 16, block_size=32, sparsity=0.5, causal=[False, True], dtype="fp16"),
        sized(1, 1, 1, 100, 192, 32, block_size=96, sparsity=0.5, dtype="fp8"),
    ],
}


@pytest.mark.parametrize(("ops", "mode"), [({FA: BOTH_PASSES}, "fwd_bwd"), (FORWARD_ONLY, "fwd")])
def test_the_kernels_are_right_in_the_interpreter(monkeypatch, ops, mode):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    rows = run_interpreted(ops, mode)
    assert_passes(rows)
    for row in rows:
        dtype = row.case["dtype"]
        assert row.resolved_backend == (f"triton ({dtype} emulated)" if dtype.startswith("mx") else "triton")


def test_extreme_inputs_in_the_interpreter():
    command = [sys.executable, "-m", extreme_attention.__name__]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": ":".join(sys.path)}, check=True)


def compile_case(arch, op, params, mode="fwd"):
    case = case_of(op, sized(1, 1, 1, 512, 2048, 128, **params), mode=mode)
    inputs = registry().op(op).inputs(case)
    with compiled_for(arch) as kernels, torch.set_grad_enabled(mode != "fwd"):
        inputs["q"].requires_grad_(mode != "fwd")
        output = call(op, "triton", case, inputs)
        if mode != "fwd":
            output.backward(output)
    return kernels


def test_both_passes_compile():
    kernels = compile_case(90, FA, {"causal": True}, "fwd_bwd")
    assert [kernel.name for kernel in kernels] == ["attend", "query_gradients", "key_gradients"]
    assert all("wgmma" in kernel.asm["ptx"] for kernel in kernels)
    assert [resources(kernel)["STACK"] for kernel in kernels] == [0, 0, 0], "registers spill"
    waits = [disassembled(kernel).count("WARPGROUP.DEPBAR") for kernel in kernels]
    assert max(waits) < 8, "ptxas waits for each of a product's eight steps in turn"


@pytest.mark.parametrize(("arch", "dtype", "operands"), [(80, "mxfp4", "bf16.bf16"), (90, "fp8", "e4m3.e4m3")])
def test_sparse_and_quantised_attention_compile(arch, dtype, operands):
    assert operands in compile_case(arch, BSA, {"dtype": dtype})[-1].asm["ptx"]


@pytest.mark.parametrize(
    ("op", "params", "limit"),
    [
        (FA, {"head_dim": 257}, "at most 256"),
        (FA, {"kv_len": 2**30}, "536,870,912"),
        (BSA, {"block_size": 24}, "multiple of 16"),
        (BSA, {"block_size": 48, "dtype": "fp8"}, "multiple of 32"),
        (FA, {"dtype": "fp8"}, "8.9"),
    ],
)
def test_limits_are_stated(op, params, limit):
    with launches_for(86), pytest.raises(Unsupported, match=limit):
        registry().implementation(op, "triton").build(case_of(op, params))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32", "fp8", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("preset", ["odd", "standard"])
@pytest.mark.parametrize("op", [FA, BSA])
def test_the_presets_pass_on_a_gpu(op, preset, dtype):
    assert_preset_passes(op, "triton", preset, dtype, "fwd,bwd", ["multiple of 32", "compute capability"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("sizes", [(2, 8, 2, 333, 333, 128), (2, 2, 1, 3, 1030, 128)], ids=["whole", "spans"])
@pytest.mark.parametrize("extreme", extreme_attention.EXTREMES)
def test_extreme_inputs(extreme, sizes, dtype):
    extreme_attention.assert_right(extreme, "triton", "cuda", dtype=dtype, **sized(*sizes))


@pytest.mark.gpu
def test_the_heads_of_a_projection_are_taken_as_they_lie():
    extreme_attention.assert_takes_projected_heads("triton", "cuda", "bf16")


@pytest.mark.gpu
def test_offsets_past_two_billion():
    assert_right_past_two_billion("triton")
