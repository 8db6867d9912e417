import json

import pytest
import torch
from torch.nn import functional

import opbench
from opbench_ops_norm import layer_norm, rms_norm
from support.memory_bound import DTYPES, NORMS, assert_correct, counts
from support.running import run_here


def test_references_give_values_worked_by_hand():
    x, weight = torch.tensor([[1.0, 7.0]]).double(), torch.tensor([1.0, -2.0]).double()
    assert rms_norm(x, weight, eps=75).tolist() == [pytest.approx([0.1, -1.4])]
    assert layer_norm(x, weight, bias=weight, eps=16).tolist() == [pytest.approx([0.4, -3.2])]


@pytest.mark.parametrize(
    ("op", "mode", "expected"),
    [
        ("rms_norm", "fwd", (67_108_864, 33_562_624, 33_554_432)),
        ("layer_norm", "fwd", (117_440_512, 33_570_816, 33_554_432)),
        ("rms_norm", "bwd", (150_994_944, 67_117_056, 33_562_624)),
        ("layer_norm", "fwd_bwd", (335_544_320, 100_687_872, 67_125_248)),
    ],
)
def test_counts(op, mode, expected):
    assert counts(op, mode, rows=4096, cols=4096) == expected


@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_passes_with_many_rows_to_sum(op, dtype):
    case = {"rows": 1001, "cols": 33, "dtype": dtype}
    assert_correct(run_here(op, {"torch": None}, case=case, mode="fwd_bwd", check_only=True).values())


def test_the_inputs_expose_usual_faults():
    def without_last_term(x, weight, eps):
        return (x * torch.rsqrt(x[:, :-1].float().square().sum(-1, keepdim=True) / 4100 + eps) * weight).to(x.dtype)

    faults = {
        "wrong_eps": lambda x, weight, eps: rms_norm(x, weight, 10 * eps),
        "no_weight": lambda x, weight, eps: functional.rms_norm(x, weight.shape, None, eps),
        "centred": lambda x, weight, eps: functional.layer_norm(x, weight.shape, weight, None, eps),
        "without_last_term": without_last_term,
    }
    rows = run_here("rms_norm", faults, case={"rows": 3, "cols": 4100}, check_only=True)
    assert {name: row.status for name, row in rows.items()} == dict.fromkeys(faults, "mismatch")


def test_an_xpu_perf_workload_plans_under_our_names(write):
    template = {"arg_type": "default", "dtype": ["float32", "bfloat16"], "batch_size": [1024], "dim_size": [128, 256]}
    jobs = opbench.plan(suite=write("rms_norm.json", json.dumps({"cases": [template]})), backend="torch")
    planned = sorted((job.case["rows"], job.case["cols"], job.case["dtype"]) for job in jobs)
    assert planned == [(1024, cols, dtype) for cols in (128, 256) for dtype in ("bf16", "fp32")]


@pytest.mark.parametrize("key", ["cols=0", "eps=-1"])
def test_an_illegal_case_is_bad_input(cli, key):
    outcome = cli("run", "layer_norm", "--set", key, "--dry-run")
    assert outcome.code == 2
    assert f"{key.partition('=')[0]} must be" in outcome.stderr
