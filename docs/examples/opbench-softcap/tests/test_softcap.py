import pytest

import opbench
from opbench import testing
from opbench_ops_softcap.op import one_buffer


@pytest.mark.parametrize("check", testing.OP_CHECKS)
def test_the_op_conforms(check):
    check("softcap")


def test_the_kernel_is_right_and_gets_the_metric(opbench_kernel):
    row = opbench_kernel(one_buffer, "softcap", rows=100, cols=200, cache="warm")
    assert row.metrics["logits_per_ns"] == pytest.approx(20 / row.time_us)


def test_the_reporter_names_the_winner(tmp_path):
    keys = {"rows": 8, "cache": "warm", "peak_flops": 1, "peak_bw": 10}
    rows = opbench.run("softcap", keys=keys, out=tmp_path / "run")
    opbench.report(tmp_path / "run", tmp_path, formats="wins")
    assert (tmp_path / "wins.txt").read_text() == f"1 {min(rows, key=lambda row: row.time_us).backend}\n"
