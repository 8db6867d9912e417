"""What the tests of `opbench kernel` share."""

import json
import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs/examples/kernels"
QUICK = ("--device=cpu", "--cache=warm", "--peak_bw=100", "--peak_flops=1", "--warmup=1", "--repeat=3")
ORIGINAL_KEYS = {
    *("solution_file", "cu_file", "backend", "ref_file", "has_reference", "dims", "warmup", "repeat", "seed"),
    *("ptr_size_override", "gpu_index", "gpu_name", "arch", "correctness", "kernel", "reference"),
    *("speedup_vs_reference", "signature", "ptr_elems", "total_ptr_bytes"),
}

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def run_kernel(cli, *arguments, quick=QUICK):
    """The outcome of `opbench kernel`, and its JSON."""
    outcome = cli("kernel", *quick, *arguments, "--json-out", "new/summary.json")
    summary = json.loads(Path("new/summary.json").read_text())
    assert summary.keys() >= ORIGINAL_KEYS
    assert summary["exit_code"] == outcome.code
    return outcome, summary


def statuses(summary):
    return [each["status"] for each in summary["results"]]
