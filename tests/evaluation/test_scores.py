"""The formulas, on run folders whose times are known."""

import itertools
import json
from statistics import fmean

import pytest
from attrs import evolve
from hypothesis import given, strategies

from opbench import Check, Result, Settings, Timing
from opbench.sdk import to_json
from opbench_evaluation.records import Candidate, Cost, EvalManifest, Protocol, Task, write_record
from opbench_evaluation.scores import pass_at_k, score_folder


def row(op, n, microseconds, candidate=None, **fields):
    timing = Timing(scope="kernel_only", timer="cupti", cache="cold", median_us=microseconds) if microseconds else None
    good = Result(
        op=op,
        case={"n": n},
        mode="fwd",
        backend="candidate" if candidate else "torch",
        baseline="torch",
        candidate=candidate,
        settings=Settings(sealed=True),
        status="ok",
        check=Check(passed=True),
        timing=timing,
        extra={"wall_us": microseconds + 100} if microseconds else {},
    )
    return evolve(good, **fields)


def wrong(op, candidate):
    return row(op, 1, None, candidate, status="mismatch", reason="<b>wrong</b>\n\x1b[2J", check=None)


def store(folder, ops, rows, *, model="m", device="A", jobs=None, **more):
    """Candidates are named `op/round`."""
    files = dict.fromkeys(result.candidate for result in rows if result.candidate)
    candidates = tuple(
        Candidate(op=file.split("/")[0], file=file, round=int(file.split("/")[1]), sha256="", jobs=jobs or 1)
        for file in files
    )
    manifest = EvalManifest(
        model=model,
        device=device,
        protocol=Protocol(),
        rounds=tuple(sorted({candidate.round for candidate in candidates})),
        tasks=tuple(Task(op=op, source="aten") for op in ops),
        candidates=candidates,
        **more,
    )
    write_record(folder / "evaluation.json", manifest)
    (folder / "results.jsonl").write_text("".join(f"{to_json(result)}\n" for result in rows))
    return folder


def test_speedups_are_means_over_cases_and_then_ops_of_the_first_pass(tmp_path):
    rows = [
        *(row("a", 1, 100), row("a", 2, 100), row("a", 1, 50, "a/0"), row("a", 2, 12.5, "a/0")),
        *(row("a", 1, 1, "a/1"), row("a", 2, 1, "a/1")),
        *(row("b", 1, 100), wrong("b", "b/0"), row("b", 1, 100, "b/1")),
        *(row("view", 1, None), row("view", 1, None, "view/0"), row("view", 1, None, "view/1")),
    ]
    scores = score_folder(store(tmp_path, ["a", "b", "view", "missing"], rows, cost=Cost(tokens=900)))
    overall = scores.overall
    assert [outcome.speedup for outcome in scores.operators] == [pytest.approx(4), 1, None, None]
    assert (overall.accuracy, overall.timed, overall.speedup) == (0.75, 2, pytest.approx(2))
    assert overall.speedup_with_launch == pytest.approx((200 / 150 * 200 / 112.5) ** 0.25)
    assert overall.fast_p == {"0": 0.75, "0.5": 0.5, "0.8": 0.5, "1": 0.25, "1.5": 0.25, "2": 0.25}
    assert overall.pass_at_k_by_round == {"1": 0.5, "2": 0.75}
    assert overall.pass_at_k_unbiased == {"1": 0.625, "2": 0.75}
    assert scores.tokens_per_solved_operator == 300


def test_unbiased_pass_at_k_ends_where_solved_ops_stop_being_sampled(tmp_path):
    rows = [row("a", 1, 1, "a/0"), wrong("b", "b/0"), row("b", 1, 1, "b/1")]
    assert score_folder(store(tmp_path, "ab", rows)).overall.pass_at_k_unbiased == {"1": 0.5}


def test_neither_a_time_under_the_floor_nor_a_bad_case_lifts_a_speedup(tmp_path):
    rows = [row("a", 1, 20), row("a", 1, 6, "a/0", extra={"floor_us": 10})]
    rows += [row("a", 2, 1000), row("a", 2, 1, "a/0", flags=("bad_case",))]
    assert score_folder(store(tmp_path, "a", rows)).overall.speedup == pytest.approx(2)


def test_only_the_baseline_can_void_a_case(tmp_path):
    broken = {"status": "error", "flags": ("reference_failed",), "reason": "in the op's own code"}
    rows = [
        *(row("a", 1, 1), row("a", 1, 1, "a/0"), row("a", 2, None, **broken), row("a", 2, None, "a/0", **broken)),
        *(row("b", 1, 1), row("b", 1, 1, "b/0"), row("b", 2, 1), row("b", 2, None, "b/0", **broken)),
        *(row("c", 1, None, **broken), row("c", 1, None, "c/0", **broken)),
        *(row("d", 1, 1), row("d", 1, 1, "d/0", check=None)),
    ]
    statuses = [outcome.status for outcome in score_folder(store(tmp_path, "abcd", rows)).operators]
    assert statuses == ["passed", "error", "unjudged", "unjudged"]


def test_a_case_that_the_judge_could_not_run_neither_fails_nor_spares_a_candidate(tmp_path):
    lost = {"status": "error", "flags": ("reference_failed",), "reason_code": "judge_failed", "check": None}
    raised = {"status": "error", "check": None}
    rows = [
        *(row("a", 1, 1), row("a", 1, 1, "a/0"), row("a", 2, 1), row("a", 2, None, "a/0", **lost)),
        *(row("b", 1, 1), row("b", 1, 1, "b/0"), row("b", 2, None, **lost), row("b", 2, None, "b/0", **raised)),
        *(row("c", 1, 1), wrong("c", "c/0"), row("c", 2, 1), row("c", 2, None, "c/0", **lost)),
    ]
    statuses = [outcome.status for outcome in score_folder(store(tmp_path, "abc", rows)).operators]
    assert statuses == ["unjudged", "unjudged", "mismatch"]


def test_a_crash_on_a_held_out_case_is_not_laid_on_a_shown_one_that_never_ran(tmp_path):
    crash = {"status": "crash", "check": None}
    rows = [row("a", 1, None, "a/0", flags=("not_run",), **crash), row("a", 2, None, "a/0", label="held-out", **crash)]
    (verdict,) = score_folder(store(tmp_path, "a", rows)).operators[0].candidates
    assert (verdict.case, verdict.held_out) == ("n=2", True)


def without_truth(status, **own):
    """A candidate that is right on one case, and a held-out case whose reference fails for the baseline."""
    broken = {"status": status, "flags": ("reference_failed",), "check": None, "label": "held-out"}
    candidate = {"label": "held-out", **own} if own else broken
    return [row("a", 1, 1), row("a", 1, 1, "a/0"), row("a", 2, None, **broken), row("a", 2, None, "a/0", **candidate)]


@pytest.mark.parametrize("status", ["oom", "timeout", "crash"])
def test_no_candidate_passes_because_the_reference_could_not_finish(cli, tmp_path, status):
    outcome = cli("score", store(tmp_path / "run", "a", without_truth(status)), "--json")
    assert (outcome.code, outcome.json["runs"][0]["overall"]["statuses"]) == (3, {"unjudged": 1})
    assert f"--retry {status}" in outcome.stderr


@pytest.mark.parametrize("status", ["oom", "error"])
@pytest.mark.parametrize(("is_right", "expected"), [(True, "passed"), (False, "mismatch")])
def test_a_check_that_finished_counts_though_the_baselines_did_not(tmp_path, status, is_right, expected):
    rows = without_truth(status, check=Check(passed=is_right))
    rows[-1] = evolve(rows[-1], status="ok" if is_right else "mismatch")
    (verdict,) = score_folder(store(tmp_path, "a", rows)).operators[0].candidates
    assert (verdict.status, verdict.cases, verdict.ungraded_cases) == (expected, 2, 0)


def test_a_pass_without_some_cases_says_so(cli, tmp_path):
    outcome = cli("score", store(tmp_path / "run", "a", without_truth("error")), "--json")
    (verdict,) = outcome.json["runs"][0]["operators"][0]["candidates"]
    assert (outcome.code, verdict["status"], verdict["cases"], verdict["ungraded_cases"]) == (0, "passed", 1, 1)
    assert "1 candidate passed without the cases" in outcome.stderr


def test_an_interrupted_evaluation_has_no_verdict(cli, tmp_path):
    outcome = cli("score", store(tmp_path / "run", "a", [row("a", 1, 1), row("a", 1, 1, "a/0")], jobs=2), "--json")
    assert (outcome.code, outcome.json["runs"][0]["overall"]["solved"]) == (3, 0)
    assert "1 of its 2 cases have run" in outcome.stderr


def test_passes_that_were_never_timed_are_not_shown_as_slow(cli, tmp_path):
    outcome = cli("score", store(tmp_path / "run", "ab", [row("a", 1, 1), row("a", 1, None, "a/0")]))
    assert outcome.stdout.splitlines()[2].split()[-6:] == ["50.0%", *"–" * 5]
    assert "different ops" not in outcome.stderr


def test_each_passing_candidate_of_an_op_is_listed_with_its_speedup(cli, tmp_path):
    rows = [row("a", 1, 4), row("a", 1, 2, "a/0"), row("a", 1, 1, "a/1"), row("b", 1, 1), row("b", 1, 1, "b/0")]
    table = cli("score", store(tmp_path / "run", "ab", rows)).stdout.partition("Ops that several")[2]
    assert [line.split()[1:3] for line in table.splitlines()[2:]] == [["a/1", "4.00×"], ["a/0", "2.00×"]]


def test_chips_are_compared_on_the_ops_that_all_were_asked(cli, tmp_path):
    both = [row("a", 1, 4), row("a", 1, 2, "a/0"), row("b", 1, 1)]
    store(tmp_path / "runs/1", "abc", [*both, row("b", 1, 2, "b/0")], device="A")
    store(tmp_path / "runs/2", "ab", [*both, wrong("b", "b/0")], device="B")
    store(tmp_path / "runs/3", "ab", [*both, wrong("b", "b/0")], model="other")
    outcome = cli("score", "runs", "runs/1", "--out", "scores")
    assert (outcome.code, "were asked different ops" in outcome.stderr) == (0, True)
    scores = json.loads((tmp_path / "scores/scores.json").read_text())
    assert [(run["model"], run["device"]) for run in scores["runs"]] == [("m", "A"), ("m", "B"), ("other", "A")]
    assert [(table["model"], table["solved_everywhere"]) for table in scores["portability"]] == [("m", 0.5)]
    report = (tmp_path / "scores/scores.md").read_text()
    assert "| m | 2 | 100.0% / 1.00× | 50.0% / 2.00× | 50.0% |" in report
    assert "&lt;b&gt;wrong&lt;/b&gt; \ufffd\\[2J" in report


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "there is no evaluation.json"), ("{", "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "format 2")],
)
def test_a_folder_that_is_no_evaluation_is_refused(cli, write, text, message):
    write("run/other.txt" if text is None else "run/evaluation.json", text or "")
    outcome = cli("score", "run")
    assert (outcome.code, message in outcome.stderr) == (2, True)


@given(strategies.lists(strategies.booleans(), min_size=1, max_size=8), strategies.integers(1, 8))
def test_pass_at_k_is_the_share_of_draws_with_a_pass(samples, k):
    k = min(k, len(samples))
    assert pass_at_k(len(samples), sum(samples), k) == pytest.approx(
        fmean(map(any, itertools.combinations(samples, k)))
    )
