from pathlib import Path

import pytest

import opbench

EXAMPLES = Path(__file__).parents[2] / "docs/examples/candidates"


def solved(cli, *flags):
    outcome = cli("eval", EXAMPLES, *flags, "--out", "scores")
    assert outcome.code == 0, outcome.stdout + outcome.stderr
    rows = [row for row in opbench.load("scores") if row.candidate]
    assert [(row.candidate, row.case, row.reason) for row in rows if not row.correct] == []
    return {row.op for row in rows}


def test_one_example_of_each_source_passes_in_the_interpreter(cli):
    ops = {"aten::silu", "cublas::cublasSger_v2", "vllm::rotary_embedding"}
    quick = ("--device=cpu", "--no-held-out", "--set=cache=warm", "--set=dtype=fp32")
    assert solved(cli, "--op", ",".join(ops), *quick) == ops


@pytest.mark.gpu
@pytest.mark.parametrize("source", sorted({file.stem.partition("__")[0] for file in EXAMPLES.glob("*.py")}))
def test_every_example_passes_on_a_gpu(cli, source):
    ops = {file.stem.replace("__", "::", 1) for file in EXAMPLES.glob(f"{source}__*.py")}
    assert solved(cli, "--op", ",".join(ops)) == ops
