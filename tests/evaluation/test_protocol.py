"""Scores claim only what was graded, and feedback gives nothing away."""

import json

import pytest

import opbench
from opbench import sdk
from opbench_evaluation.cases import plan_cases
from opbench_evaluation.feedback import failure_text
from opbench_evaluation.records import HELD_OUT, PROTOCOL, Protocol
from opbench_evaluation.scores import score_folder
from opbench_evaluation.tasks import load_task_set
from support.evaluation import OPS, QUICK, SQUARE, SQUARE_OF_64, WRONG_SQUARE, names_held_out_size

IGNORES_STRIDES = "def square(x):\n    return torch.from_numpy(x.as_strided(x.shape, (1,)).numpy() ** 2)\n"


@pytest.fixture
def grade(cli, write):
    plugin = write("ops.py", OPS)
    return lambda *words: cli("eval", "kernels", "--plugin", plugin, "--op=toy::square", *QUICK, "--out=run", *words)


def planned(op, **protocol):
    task_set = load_task_set([], None)
    jobs = plan_cases(task_set, [task_set.catalogue.op(op)], Protocol(**protocol), ["cpu"])[op]
    return [job for job in jobs if job.label != HELD_OUT], [job for job in jobs if job.label == HELD_OUT]


@pytest.mark.parametrize("op", ["rms_norm", "aten::add"])
@pytest.mark.parametrize("key", ["dtype", "DType"])
def test_held_out_cases_are_graded_in_the_chosen_dtype(op, key):
    shown, held_out = planned(op, keys={key: ["fp16"]})
    usual = [job.case | {"dtype": "fp16"} for job in planned(op)[1]]
    assert usual
    assert [job.case for job in held_out] == [case for case in usual if case not in [job.case for job in shown]]


def test_held_out_cases_take_the_chosen_pass():
    assert {job.mode for job in planned("rms_norm", keys={"mode": ["bwd"]})[1]} == {"bwd"}


def test_where_the_awkward_cases_are_shown_another_is_held_out():
    shown, (held_out,) = planned("rms_norm", presets=("odd",))
    assert held_out.case not in [job.case for job in shown]


def test_failures_are_shown_beside_a_pass_and_hazards_are_counted(grade, write, tmp_path):
    for number, code in enumerate([WRONG_SQUARE, IGNORES_STRIDES, SQUARE_OF_64, SQUARE]):
        write(f"kernels/round_{number}/toy__square.py", code)
    outcome = grade()
    lines = [line.split() for line in outcome.stdout.splitlines()]
    counts = lines[lines.index(["Candidates"]) + 1 :]
    assert " ".join(counts[0]) == "run candidates passed error mismatch failed on a hazard alone"
    assert counts[1][-5:] == ["4", "1", "1", "2", "1"]
    assert ["round_1/toy__square.py", "mismatch", "gapped"] in [line[:3] for line in lines]
    assert "| 4 | 1 | 1 | 2 | 1 |" in (tmp_path / "run/scores.md").read_text()
    assert '"failed_only_on_hazards": 1' in (tmp_path / "run/scores.json").read_text()

    feedback = [failure_text(verdict) for verdict in score_folder(tmp_path / "run").operators[0].candidates[:3]]
    seeds = [str(row.extra["seed"]) for row in opbench.load(tmp_path / "run") if "seed" in row.extra]
    assert seeds
    assert "gaps between" in feedback[1]
    assert not names_held_out_size("".join(feedback))
    assert not [secret for secret in ("opbench run", str(tmp_path), *seeds) if secret in "".join(feedback)]


@pytest.mark.parametrize(("setting", "suffix"), [("hazards=off", "no_hazards"), ("atol=9", "atol")])
def test_a_weaker_check_is_scored_under_another_name(grade, write, setting, suffix):
    write("kernels/toy__square.py", SQUARE)
    assert grade("--set", setting, "--json").json["runs"][0]["protocol"]["name"] == f"{PROTOCOL}+{suffix}"


def test_resuming_refuses_a_changed_op_and_keeps_edited_scores(cli, grade, write, tmp_path):
    write("kernels/toy__square.py", SQUARE)
    assert grade().code == 0
    write("ops.py", OPS.replace("x * x", "x * x * x"))
    refused = grade("--resume")
    assert (refused.code, "ops.py) has changed since the evaluation began" in refused.stderr) == (2, True)

    write("ops.py", OPS)
    page = tmp_path / "run/scores.md"
    page.write_text(noted := f"{page.read_text()}\nMy remark.\n")
    mine = write("mine/scores.json", "[1]")
    assert [grade("--resume").code, cli("score", "run", "--out=mine").code] == [2, 2]
    assert (page.read_text(), mine.read_text()) == (noted, "[1]")


def test_rows_of_a_candidate_that_was_edited_under_them_earn_nothing(grade, write, tmp_path):
    write("kernels/toy__square.py", WRONG_SQUARE)
    grade("--set=hazards=off")
    path = tmp_path / "run/results.jsonl"
    rows = [json.loads(line) | {"code": None, "flags": ["code_changed"]} for line in path.read_text().splitlines()]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert "its rows are of different code" in sdk.to_json(score_folder(tmp_path / "run"))
