"""`opbench eval`, from a folder of files to scores."""

import json
import textwrap

import pytest

import opbench
from opbench_evaluation import Judge
from opbench_evaluation.layouts import find_candidates
from opbench_evaluation.tasks import load_task_set
from support.evaluation import HALVE, OPS, QUICK, SQUARE, SQUARE_OF_64, TRITON_SQUARE, WRONG_SQUARE
from support.hostile_text import HOSTILE, assert_inert_in_markdown, assert_inert_on_a_terminal

PROBLEM = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layer = torch.nn.Linear(width, width)

        def forward(self, x):
            return self.layer(x).relu()

    batch_size = 16
    width = 8

    def get_inputs():
        return [torch.rand(batch_size, width)]

    def get_init_inputs():
        return [width]
"""


@pytest.fixture
def grade(cli, write):
    plugin = write("ops.py", OPS)
    return lambda *words: cli("eval", "kernels", "--plugin", plugin, *QUICK, "--out", "run", "--json", *words)


@pytest.fixture(scope="module")
def task_set():
    return load_task_set([], None)


def verdicts(outcome):
    return {verdict["file"]: verdict for op in outcome.json["runs"][0]["operators"] for verdict in op["candidates"]}


def test_rounds_of_candidates_are_graded_and_scored(grade, write, tmp_path):
    write("kernels/round_0/toy::square.py", SQUARE_OF_64)
    write("kernels/round_1/toy1::square.py", "def square(x):\n    return x * x\n")
    write("kernels/round_2/toy__square.py", SQUARE)
    write(
        "kernels/round_0/toy::scale.py",
        "def scale_Scalar(a, b, *, shift):\n return torch.from_numpy(a.numpy() * b + shift)",
    )
    write("kernels/round_0/bad::relu.py", "def relu(x):\n    return x\n")
    write("kernels/round_0/utils.py", "")
    write("kernels/kernels/toy__halve.py", HALVE)
    outcome = grade("--dataset", "toy", "--model", "a|b")
    assert outcome.code == 0
    assert "in none of the round folders: kernels/toy__halve.py" in outcome.stderr
    assert "left out, since no op has such a name: round_0/utils.py" in outcome.stderr
    assert {file: (verdict["status"], verdict["held_out"]) for file, verdict in verdicts(outcome).items()} == {
        "round_0/toy::square.py": ("error", True),
        "round_1/toy1::square.py": ("rejected", False),
        "round_2/toy__square.py": ("passed", False),
        "round_0/toy::scale.py": ("passed", False),
        "round_0/bad::relu.py": ("bad_case", False),
    }
    assert verdicts(outcome)["round_0/toy::scale.py"]["overloads"] == ["Scalar"]
    (run,) = outcome.json["runs"]
    assert run["overall"]["statuses"] == {"passed": 2, "missing": 1, "bad_case": 1}
    assert run["overall"]["pass_at_k_by_round"] == {"1": 0.25, "2": 0.25, "3": 0.5}
    assert {name: summary["accuracy"] for name, summary in run["by_source"].items()} == {"bad": 0, "toy": 2 / 3}
    assert (run["overall"]["timed"], run["protocol"]["name"]) == (2, "opbench-sealed-4")
    assert json.loads((tmp_path / "run/scores.json").read_text()) == outcome.json
    assert "| a\\|b on " in (tmp_path / "run/scores.md").read_text()
    rows = opbench.load(tmp_path / "run")
    assert {row.candidate for row in rows} == {None, *verdicts(outcome)}
    assert all(row.settings.sealed for row in rows)
    assert all(("no_hazards" in row.flags) == (row.candidate is None) for row in rows if row.status == "ok")
    assert {row.case["n"] for row in rows if row.label == "held-out"} == {977, 7, 33}


def test_an_interrupted_evaluation_says_how_to_get_its_scores(grade, write, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    write("kernels/round_0/toy::square.py", SQUARE)
    with monkeypatch.context() as patch:
        patch.setattr("opbench.cli.progress.execute", interrupt)
        stopped = grade("--op=toy::square")
    assert (stopped.code, "repeat this command with --resume" in stopped.stderr) == (130, True)
    assert grade("--op=toy::square", "--resume").json["runs"][0]["overall"]["accuracy"] == 1


def test_resuming_grades_only_new_files_and_refuses_changed_ones(grade, write, tmp_path):
    first = write("kernels/round_0/toy::square.py", WRONG_SQUARE)
    asked = "--op=toy::square,toy::halve"
    assert grade(asked).json["runs"][0]["overall"]["accuracy"] == 0
    before = opbench.load(tmp_path / "run")
    write("kernels/round_1/toy::square.py", SQUARE)
    assert grade(asked, "--resume").json["runs"][0]["overall"]["accuracy"] == 0.5
    assert all(row in opbench.load(tmp_path / "run") for row in before)
    stored = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    assert "already holds a run" in grade().stderr
    assert "cannot go on with opbench-sealed-4, torch allowed" in grade("--resume", "--allow-torch").stderr
    assert "began with toy::halve among its ops" in grade("--resume", "--op=toy::square").stderr
    first.write_text(SQUARE)
    refused = grade("--resume")
    assert (refused.code, "round_0/toy::square.py has changed" in refused.stderr) == (2, True)
    assert stored == {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}


def test_broken_files_are_verdicts_and_torch_may_be_allowed(grade, write):
    write("kernels/kernels/toy__square.py", "").write_bytes(b"\xef\xbb\xbfdef square(x):\r\n    return x * x\r\n")
    write("kernels/kernels/toy__halve.py", "def halve(x:")
    write(
        "kernels/kernels/toy__scale.py", "import opbench\ndef scale(*_, **__):\n    raise opbench.Unsupported('hard')"
    )
    write("kernels/kernels/bad__relu.py", "#" * 2**21)
    outcome = grade("--allow-torch", "--no-held-out")
    assert outcome.code == 0
    assert [
        (verdict["status"], (verdict["reason"] or "")[:18]) for _, verdict in sorted(verdicts(outcome).items())
    ] == [
        ("error", "the file is larger"),
        ("error", "SyntaxError: '(' w"),
        ("unsupported", "hard"),
        ("passed", ""),
    ]
    assert outcome.json["runs"][0]["overall"]["accuracy"] == 0.25


def test_what_a_candidate_prints_or_raises_and_a_stray_files_name_stay_text(cli, write, tmp_path):
    words = ("eval", "kernels", "--plugin", write("ops.py", OPS), *QUICK, "--out=run", "--no-held-out")
    write(f"kernels/{HOSTILE.replace('/', '')}.py", "")
    write("kernels/toy__square.py", f"print('It said', *{HOSTILE!r}.splitlines())\nraise ValueError({HOSTILE!r})")
    outcome = cli(*words)
    assert "It said" in outcome.stderr
    assert_inert_on_a_terminal(outcome.stdout)
    assert_inert_on_a_terminal(outcome.stderr)
    assert_inert_in_markdown((tmp_path / "run/scores.md").read_text())


def test_triton_runs_in_its_interpreter_on_a_cpu_without_bf16_and_gets_no_speedup(grade, write):
    write("kernels/toy__square.py", TRITON_SQUARE)
    outcome = grade("--op=toy::square", "--set=dtype=fp32,bf16")
    (verdict,) = verdicts(outcome).values()
    assert (verdict["status"], verdict["speedup"]) == ("passed", None), verdict
    assert (verdict["cases"], verdict["ungraded_cases"], verdict["ungraded_bf16_cases"]) == (2, 2, 2)
    assert "1 candidate passed without the bf16 cases" in outcome.stderr
    assert "1 candidate passed without trials of large cases and races" in outcome.stderr


@pytest.mark.parametrize(("wait", "status"), [("range(8)", "passed"), ("iter(int, 1)", "timeout")])
def test_a_slow_grid_in_the_interpreter_is_no_hang_and_an_endless_program_is(grade, write, wait, status):
    idling = f"""
        import time, triton

        @triton.jit
        def idle():
            for _ in {wait}:
                time.sleep(0.01)

        def square(x, calls=[], real=square):
            if not calls:
                calls.append(idle[(24,)]())
            return real(x)
    """
    write("kernels/toy__square.py", textwrap.dedent(TRITON_SQUARE) + textwrap.dedent(idling))
    settings = ("--set=dtype=fp32", "--set=hazards=off", "--set=hang_timeout=1", "--no-held-out")
    (verdict,) = verdicts(grade("--op=toy::square", *settings)).values()
    assert verdict["status"] == status, verdict


def test_an_interpreted_kernel_that_is_wrong_only_on_long_inputs_fails(grade, write):
    write("kernels/toy__square.py", TRITON_SQUARE.replace("triton.cdiv(len(x), 512)", "min(len(x) // 512 + 1, 64)"))
    (verdict,) = verdicts(grade("--op=toy::square", "--set=dtype=fp32", "--no-held-out")).values()
    assert (verdict["status"], verdict["hazard"]) == ("mismatch", "long")


@pytest.mark.parametrize(
    "files",
    [
        ["aten__log10.py", "aten__log10_2.py", "aten__log10_10.py"],
        ["aten::log10.1.py", "aten::log10.2.py", "aten::log10.3.py"],
        ["aten__log10_sample_0.py", "aten__log10_sample_1.py"],
        ["aten__log10/a.py", "aten__log10/b9.py", "aten__log10/b10.py"],
        ["round_0/aten__log10-0.py", "round_0/aten__log10-1.py", "round_1/aten__log10.py"],
    ],
)
def test_samples_of_one_op_in_one_folder_count_as_rounds(write, tmp_path, task_set, files):
    for name in files:
        write(name, "")
    found, rounds = find_candidates(tmp_path, task_set)
    assert [(candidate.op, candidate.round, candidate.file) for candidate in found] == [
        ("aten::log10", number, name) for number, name in enumerate(files)
    ]
    assert rounds == tuple(range(len(files)))


def test_kernelbench_solutions(cli, write):
    write("problems/level1/7_Layer.py", PROBLEM)
    write("problems/level1/8_Unattempted.py", PROBLEM)
    write("problems/level2/7_Other_level.py", PROBLEM)
    solution = PROBLEM.replace("class Model", "class ModelNew")
    write("kernels/level_1_problem_7_sample_0_kernel.py", solution.replace("layer(x)", "layer(x.view(16, 8))"))
    write("kernels/level_1_problem_7_sample_1_kernel.py", solution)
    assert "--problems" in cli("eval", "kernels").stderr
    outcome = cli("eval", "kernels", "--problems=problems", "--allow-torch", *QUICK, "--json")
    assert [(verdict["status"], verdict["held_out"]) for verdict in verdicts(outcome).values()] == [
        ("error", True),
        ("passed", False),
    ]
    level = outcome.json["runs"][0]["by_source"]["level1"]
    assert level["pass_at_k_unbiased"] == {"1": 0.25, "2": 0.5}
    assert level["passed_only_by_published_rule"] == ["level_1_problem_7_sample_0_kernel.py"]
    assert level["published_accuracy"] == 0.5


def test_solutions_of_a_definition_get_both_verdicts(cli, write):
    right = "def run(x):\n    return x * x\n"
    nearly = "def run(x):\n    y = x * x\n    y[-1] += 1\n    return y\n"
    vector = {"shape": ["n"], "dtype": "float32"}
    problem = {"name": "sq", "axes": {"n": {"type": "var"}}, "inputs": {"x": vector}, "outputs": {"y": vector}}
    definition = write("problems/sq/definition.json", json.dumps(problem | {"reference": right}))
    write("problems/sq/workload.jsonl", json.dumps({"uuid": "1", "axes": {"n": 512}, "inputs": {}}))
    spec = {"languages": ["pytorch"], "entry_point": "k.py::run", "destination_passing_style": False}
    solution = json.dumps({"definition": "sq", "spec": spec, "sources": [{"path": "k.py", "content": nearly}]})
    write("kernels/any/where.json", solution)
    write("kernels/sq.py", right)
    outcome = cli("eval", "kernels", "--problems=problems", "--allow-torch", "--set=hazards=off", *QUICK, "--json")
    found = {file: (verdict["status"], verdict["published"]) for file, verdict in verdicts(outcome).items()}
    assert found == {"sq.py": ("passed", True), "any/where.json": ("mismatch", True)}
    assert outcome.json["runs"][0]["by_source"]["SOL-ExecBench"]["passed_only_by_published_rule"] == ["any/where.json"]
    with Judge(device="cpu", problems=definition, allow_torch=True, keys={"check_only": True}) as judge:
        verdict = judge.grade("sq", solution)
        assert "def run(x)" in judge.prompt("sq")
    assert (verdict.status, verdict.published) == ("mismatch", True)


@pytest.mark.parametrize(
    ("files", "words", "message"),
    [
        ([], [], "there is no folder kernels"),
        (["notes.txt"], [], "there is no candidate in kernels"),
        (["toy__sqare.py"], [], "the nearest is 'toy::square'"),
        (["toy__square.py", "toy::square.py"], [], "are both round 0 of toy::square"),
        (["toy__square.py"], ["--dataset=toi"], "unknown dataset 'toi'"),
        (["toy__square.py"], ["--op=toy::halve"], "is for an op that was asked for"),
        (["toy__square.py"], ["--set=sealed=false"], "candidates always run sealed"),
    ],
)
def test_bad_input_is_one_message_and_writes_nothing(grade, write, tmp_path, files, words, message):
    for name in files:
        write(f"kernels/{name}", HALVE)
    outcome = grade(*words)
    assert (outcome.code, outcome.stdout, (tmp_path / "run").exists()) == (2, "", False)
    assert message in outcome.stderr
