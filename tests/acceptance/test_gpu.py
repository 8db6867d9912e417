"""The worked example, and a CUDA file. Whether targets are met is for a quiet device to say."""

import pytest

from support.acceptance import EXAMPLES, outcomes, save, spec, verdict_in

pytestmark = pytest.mark.gpu


def test_triton_rms_norm_is_judged_and_then_serves_as_the_gpu_baseline(cli, tmp_path):
    cli("accept", EXAMPLES / "rms_norm.spec.json", "--backend", "triton", "--out", "first")
    cli("accept", EXAMPLES / "rms_norm_port.spec.json", "--backend", "torch", "--baseline", "first", "--out", "second")
    first, second = (verdict_in(tmp_path / name) for name in ("first", "second"))
    for verdict in (first, second):
        assert (verdict["gate"]["errors"], verdict["precision_verdict"]) == ([], "pass")
        assert verdict["state"] in ("PASSED", "FAILED_PERFORMANCE")
    assert outcomes(second, "performance", "baseline") == outcomes(first, "performance", "candidate")
    assert cli("accept", "--verify", "second").code == second["exit_code"]


def test_a_cuda_file(cli, write, tmp_path):
    kernel = write(
        "neg.cu",
        """
        __global__ void negate(const float* x, float* y, int n) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) y[i] = -x[i];
        }
        extern "C" void solve(const float* x, float* y, int n) {
            if (n) negate<<<(n + 255) / 256, 256>>>(x, y, n);
        }
        """,
    )
    path = save(tmp_path / "spec.json", spec(perf={"baseline": "tbe", "target_ratio": 1e-6}))
    outcome = cli("accept", path, "--backend", kernel, "--out", "out")
    assert outcome.code == 0, outcome.stdout + outcome.stderr
