"""Whole runs on the simulated device, whose operators have the real schemas and are held to the real meta kernels."""

import pytest

import opbench
from support.departures import left_to

PEAKS = ("--set", "peak_bw=1000", "--set", "peak_flops=100")
NEEDS_A5 = {"fp8", "mxfp8", "mxfp4", "W8A8_FP8", "W8A8_MXFP8", "W4A4_MXFP4"}
OPS = {"rms_norm", "layer_norm", "swiglu", "embedding_bag_mean", "matmul", "grouped_matmul", "flash_attention"}


def tier(row):
    return row.case["dtype"] if row.case.get("quant_algo", "NO_QUANT") == "NO_QUANT" else row.case["quant_algo"]


@pytest.mark.usefixtures("simulated")
def test_the_validation_command_and_a_report_on_a_910b(cli, tmp_path):
    [command] = left_to(__file__)
    outcome = cli(*command.text.split()[1:], *PEAKS, "--set=hazards=off")
    assert outcome.code == 0, outcome.stdout
    rows = opbench.load("check")
    assert {row.device for row in rows} == {"Simulated Ascend910B"}
    assert {row.op for row in rows if row.backend == "npu" and row.correct} == {*OPS, "block_sparse_attention"}
    for row in rows:
        assert row.correct != (tier(row) in NEEDS_A5), row
        assert row.correct or (row.status == "unsupported" and "needs an Ascend A5 chip" in row.reason)
    probes = [row for row in rows if row.op == "timer_probe"]
    assert [row.time_us for row in probes] == [None, pytest.approx(12.486), pytest.approx(49.943)]
    assert "no_device_work" in probes[0].flags
    assert cli("report", "check", "--format=md,csv", "--out=report").code == 0
    assert all("Simulated Ascend910B" in path.read_text() for path in (tmp_path / "report").iterdir())


@pytest.mark.usefixtures("simulated_950")
def test_the_tiers_and_mindiesd_on_a_950():
    from opbench_npu.validation import jobs

    planned = jobs((), {"check_only": True, "hazards": False}, ())
    rows = opbench.execute(job for job in planned if job.backend == "mindiesd" or tier(job) in NEEDS_A5)
    ran = {(row.op, row.backend, tier(row)) for row in rows if row.correct}
    assert not [row for row in rows if row.failed]
    assert ran == {
        *(("flash_attention", backend, name) for backend in ("npu", "mindiesd") for name in ("fp8", "mxfp8", "mxfp4")),
        *(("matmul", "npu", name) for name in ("W8A8_FP8", "W8A8_MXFP8", "W4A4_MXFP4")),
        ("grouped_matmul", "npu", "W8A8_MXFP8"),
        *(("layer_norm", "mindiesd", name) for name in ("bf16", "fp16", "fp32")),
        *(("block_sparse_attention", "mindiesd", name) for name in ("bf16", "fp16")),
    }


MISTAKES = """
import torch
from opbench import Implementation, hookimpl

def attention(scale=32**-0.5, mask=lambda hidden: hidden, layout="BNSD", **options):
    def call(q, k, v, causal):
        hidden = mask(torch.ones(20, 20, dtype=torch.bool).triu(1))
        given = {"atten_mask": hidden if hidden is None else hidden.to(q.device), "inner_precise": 2, **options}
        return torch.ops.npu.npu_fusion_attention(q, k, v, 2, layout, **given, **({"scale": scale} if scale else {}))[0]
    return lambda case: call

@hookimpl
def opbench_implementations():
    for name, build in {
        "right": attention(),
        "flipped_mask": attention(mask=torch.logical_not),
        "no_scale": attention(scale=None),
        "mode_without_mask": attention(mask=lambda _: None, sparse_mode=2),
        "small_triangle": attention(sparse_mode=2),
        "float_mask": attention(mask=torch.Tensor.float),
        "layout": attention(layout="BHSD"),
        "misspelt": attention(pre_tokens=5),
    }.items():
        yield Implementation(op="flash_attention", backend="mistakes", candidate=name, build=build)
"""


@pytest.mark.usefixtures("simulated")
def test_the_simulator_fails_the_usual_mistakes(write):
    keys = {"num_heads": 2, "q_len": 20, "head_dim": 32, "causal": True, "check_only": True, "hazards": False}
    rows = opbench.run("fa", plugin=write("mistakes.py", MISTAKES), backend="mistakes", keys=keys)
    assert [row.status for row in rows] == ["ok", *["mismatch"] * 3, *["error"] * 4]
    assert all("simulated constraint" in row.reason for row in rows[4:7])
    assert "pre_tokens" in rows[7].reason


@pytest.mark.usefixtures("simulated")
def test_awkward_cases_are_right_or_unsupported():
    ops = ["flash_attention", "block_sparse_attention", "grouped_matmul", "swiglu"]
    jobs = opbench.plan(ops, preset="odd", backend="npu", keys={"check_only": True, "hazards": False})
    small = [job for job in jobs if all(size < 600 for size in job.case.values() if isinstance(size, int))]
    rows = opbench.execute(small)
    assert not [row for row in rows if row.failed]
    assert {row.status for row in rows} == {"ok", "unsupported"}
