"""A device's own torch kernels never give the truth that they are judged by."""

import pytest
import torch

import opbench
from opbench import Op
from opbench.worker.check.truth import Truth
from opbench.worker.devices.cpu import Cpu
from support.running import run_here
from support.simulated_device import install_acme


def test_a_device_without_float64_whose_cos_is_sin_fails_on_cos_alone(cli, write, monkeypatch):
    install_acme(cli, write, monkeypatch)
    rows = opbench.run("aten::cos,aten::sin", backend="torch", preset="smoke", device="acme", keys={"check_only": True})
    assert {row.op: row.status for row in rows} == {"aten::cos": "mismatch", "aten::sin": "ok"}, rows
    assert not any("low_precision_truth" in row.flags for row in rows)


@pytest.fixture
def trusted_float64(monkeypatch):
    """Has the CPU count as an accelerator that computes its own truths. Gives a test for the host's turn."""
    monkeypatch.setattr(Cpu, "asynchronous", True)
    monkeypatch.setattr(Cpu, "truth_device", None)
    on_the_host = []

    def noting_the_device(method):
        def noted(truth, *arguments):
            on_the_host.append(truth._truth_device == "cpu")
            try:
                return method(truth, *arguments)
            finally:
                on_the_host.pop()

        return noted

    for name in ("evaluate", "_probe"):
        monkeypatch.setattr(Truth, name, noting_the_device(getattr(Truth, name)))
    return lambda: any(on_the_host)


def cosine_op(reference):
    inputs = lambda case: {"x": case.randn(case["rows"], 512)}  # noqa: E731
    return Op(name="cosine", params={"rows": 512}, dtypes="fp32", inputs=inputs, reference=reference)


@pytest.mark.parametrize("faulty", [[torch.float32], [torch.float64], [torch.float32, torch.float64]], ids=str)
def test_a_fault_that_a_kernel_shares_with_its_device_is_found_on_the_host(trusted_float64, faulty):
    op = cosine_op(lambda x: x.sin() if x.dtype in faulty and not trusted_float64() else x.cos())
    row = run_here(op, {"sine": lambda x: x.sin()}, check_only=True)["sine"]
    assert (row.status, "a truth that the host computed" in row.reason) == ("mismatch", True)


def test_the_host_also_confirms_a_truth_that_is_a_plain_number(trusted_float64):
    op = cosine_op(lambda x: float((x.sin() if x.dtype == torch.float64 and not trusted_float64() else x.cos()).mean()))
    assert run_here(op, {"sine": lambda x: float(x.sin().mean())}, check_only=True)["sine"].status == "mismatch"


def test_without_hazards_a_sound_device_asks_a_kernel_for_no_other_size(trusted_float64):
    shapes = set()
    row = run_here(cosine_op(lambda x: x.cos()), {"fixed": lambda x: shapes.add(x.shape) or x.cos()}, check_only=True)
    assert (row["fixed"].status, shapes) == ("ok", {(512, 512)})
