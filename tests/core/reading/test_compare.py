import json
import math
import random
import re
from xml.etree import ElementTree

import pytest
from attrs import evolve

import opbench
from opbench import sdk
from opbench.results.intervals import time_ratio_interval
from support.results import PEAKS, row, timing, write_run

OTHER = row(op="gelu")
CRASH = row(status="crash")
WRONG = row(status="mismatch")


@pytest.fixture
def compare(cli, tmp_path):
    def both(before, after, *arguments, **current):
        write_run(tmp_path / "old", before)
        write_run(tmp_path / "new", after, **current)
        assert cli("baseline", "old", "--out", "base.json").code == 0
        return cli("compare", "base.json", "new", *arguments)

    return both


def verdicts(outcome):
    return {job["op"]: job["verdict"] for job in outcome.json["jobs"]}


@pytest.mark.parametrize(
    ("before", "after", "verdict", "code"),
    [
        (row(), row(101), "unchanged", 0),
        (row(), row(105), "regressed", 1),
        (row(), row(95), "improved", 0),
        (row(), row(103.5), "inconclusive", 4),
        (row(), row(96.5), "no worse", 0),
        (row(rounds=5), row(104, rounds=5), "regressed", 1),
        (row(), row(110, spread=0.2), "inconclusive", 4),
        (row(spread=0.2), row(), "inconclusive", 4),
        (row(), row(timing=sdk.with_samples(timing(1), [[200]])), "inconclusive", 4),
        (row(), row(timing=sdk.with_samples(timing(1), [[200, 201, 202]])), "regressed", 1),
        (
            row(),
            row(timing=sdk.with_samples(timing(1), [[each] * 9 for each in (95, 110, 125)])),
            "inconclusive",
            4,
        ),
        (row(), CRASH, "broken", 1),
        (row(), row(status="unsupported"), "broken", 1),
        (row(), None, "missing", 1),
        (row(), row(timing=None, flags=("check_only",)), "missing", 1),
        (None, row(), "new", 0),
        (CRASH, row(), "improved", 0),
        (CRASH, CRASH, "broken", 1),
        (CRASH, None, "missing", 1),
        (None, WRONG, "broken", 1),
        (row(), row(status="mismatch", settings={"cache": "warm"}), "broken", 1),
        (row(), row(settings={"atol": 2}), "inconclusive", 4),
        (WRONG, row(settings={"atol": 2}), "inconclusive", 4),
        (WRONG, row(settings={"seed": 1}), "inconclusive", 4),
        (row(), row(105, settings={"atol": 2}), "regressed", 1),
        (row(settings={"atol": 2}), row(settings={"atol": 1}), "unchanged", 0),
        (row(settings={"atol": 2}), row(), "unchanged", 0),
        (row(settings={"atol": 1e-9}), row(), "inconclusive", 4),
        (row(), row(settings={"hazards": False}), "inconclusive", 4),
        (row(), row(settings={"inputs": "zeros.pt"}), "inconclusive", 4),
        (row(), row(check=None, flags=("unchecked",)), "inconclusive", 4),
        (row(), row(flags=("code_changed",)), "inconclusive", 4),
        (row(status="unsupported"), None, "not comparable", 0),
        (row(), row(200, device="GPU B"), "not comparable", 4),
        (row(), row(200, settings={"cache": "warm"}), "not comparable", 4),
        (row(), row(timing=evolve(timing(200), timer="events")), "not comparable", 4),
        (row(label="v1"), row(105, label="v2"), "regressed", 1),
    ],
)
def test_each_job_gets_one_verdict(compare, before, after, verdict, code):
    outcome = compare([OTHER, *filter(None, [before])], [OTHER, *filter(None, [after])], "--json")
    assert (len(outcome.json["jobs"]), verdicts(outcome), outcome.code) == (
        2,
        {"gelu": "unchanged", "rms_norm": verdict},
        code,
    )


@pytest.mark.parametrize("after", [row(device="GPU B"), OTHER], ids=["another device", "other jobs"])
def test_nothing_comparable_is_no_pass_and_no_failure(compare, after):
    outcome = compare([row()], [after])
    assert outcome.code == 3
    assert "opbench run --like base.json" in outcome.stdout


def test_a_wrong_result_fails_even_where_nothing_is_comparable(compare):
    assert compare([row()], [row(status="mismatch", device="GPU B")]).code == 1


def test_fewer_seeds_are_a_weaker_check(compare):
    [job] = compare([row(), row(settings={"seed": 1})], [row()], "--json").json["jobs"]
    assert (job["verdict"], job["doubt"]) == ("inconclusive", "weaker_check")


def test_rows_without_hazards_on_both_sides_pass_as_not_fully_checked(compare):
    outcome = compare(*[[row(settings={"hazards": False})]] * 2)
    assert (outcome.code, outcome.stdout.count("not fully checked")) == (0, 2)


def test_rows_of_a_plugins_command_are_not_sent_to_run_like(cli, tmp_path):
    write_run(tmp_path / "old", [row()], command="opbench pipeline cache --out run")
    write_run(tmp_path / "new", [row(spread=0.2)])
    outcome = cli("compare", "old", "new")
    assert outcome.code == 4
    assert "--like" not in outcome.stdout
    assert "the baseline's rows, with a new --out and --set rounds=5" in outcome.stdout


def test_a_failure_outranks_an_open_question_which_says_how_to_settle_it(compare):
    outcome = compare([row(), OTHER], [row(spread=0.2), row(110, op="gelu")])
    assert outcome.code == 1
    assert "opbench run --like base.json --set rounds=5" in outcome.stdout


def of_rounds(*medians, **fields):
    return row(timing=sdk.with_samples(timing(1), [[each] * 9 for each in medians]), **fields)


@pytest.mark.parametrize("platform", ["nvidia", "cpu"])
@pytest.mark.parametrize("change", [0, 10])
def test_rounds_that_scatter_too_much_get_a_threshold_that_they_can_decide(compare, change, platform):
    def scattered(middle, **fields):
        return of_rounds(*range(middle - 10, middle + 11, 5), platform=platform, **fields)

    outcome = compare([scattered(100), scattered(100, op="gelu")], [scattered(100 + change), scattered(70, op="gelu")])
    [advised] = re.findall(r"suit --threshold (\d+%)", outcome.stdout)
    assert outcome.code == 4
    assert opbench.compare("base.json", "new", threshold=int(advised[:-1]) / 100).exit_code == 0


@pytest.mark.parametrize(
    ("before", "after", "advice"),
    [
        ((83, 88, 100, 115, 121), (83, 88, 101, 115, 121), "--threshold 99%"),
        ((90, 95, 100, 105, 110), (125, 138, 150, 165, 180), "more rounds"),
        ((70, 75, 100, 130, 140), (70, 75, 101, 130, 140), "correctness alone"),
        (8 * (70, 75, 100, 130, 140), 8 * (77, 83, 110, 143, 154), "correctness alone"),
    ],
    ids=["scatter alone", "a likely regression", "scatter past any threshold", "the most rounds"],
)
def test_a_very_unsteady_cpu_is_advised_more_rounds_only_where_they_can_decide(compare, before, after, advice):
    outcome = compare([of_rounds(*before, platform="cpu")], [of_rounds(*after, platform="cpu")])
    assert (outcome.code, advice in outcome.stdout) == (4, True)


@pytest.mark.parametrize("rounds", [5, 10, 40])
def test_a_machine_whose_speed_wanders_seldom_gives_a_verdict_on_unchanged_code(rounds):
    chance, wrong = random.Random(0), 0
    for _ in range(200):
        level, medians = chance.gauss(0, 0.06), []
        for _ in range(2 * rounds):
            level = 0.97 * level + chance.gauss(0, 0.015)
            medians.append([100 * math.exp(level + chance.gauss(0, 0.03))] * 9)
        low, high = time_ratio_interval(*(sdk.with_samples(timing(1), medians[at : at + rounds]) for at in (0, rounds)))
        wrong += low > 1.03 or high < 0.97
    assert wrong <= 10


@pytest.mark.parametrize(
    ("own", "torch", "code", "versions", "verdict"),
    [
        (120, 100, "edited", {}, "regressed"),
        (80, 100, "edited", {}, "improved"),
        (101, 101, "edited", {}, "unchanged"),
        (120, 120, "edited", {}, "inconclusive"),
        (80, 80, "edited", {}, "no worse"),
        (100, 80, "edited", {}, "inconclusive"),
        (300, 300, "edited", {}, "regressed"),
        (120, 100, "first", {}, "regressed"),
        (120, None, "first", {}, "inconclusive"),
        (120, None, "edited", {}, "regressed"),
        (120, 120, "first", {"versions": {"torch": "2.13"}}, "regressed"),
    ],
)
def test_on_a_cpu_a_change_that_the_machine_may_have_made_gets_no_verdict(compare, own, torch, code, versions, verdict):
    def rows(own, torch, code):
        both = {"rounds": 5, "platform": "cpu", "code": code}
        return [row(own, backend="kernel", **both), *([row(torch, **both)] if torch else [])]

    flags = ("--json", "--filter", "backend=kernel")
    outcome = compare(rows(100, 100, "first"), rows(own, torch, code), *flags, **versions)
    assert verdicts(outcome) == {"rms_norm": verdict}
    assert "--threshold" not in (outcome.json["advice"] or "")


def test_no_growth_of_memory_is_laid_on_the_machine(compare):
    same = {"op": "cross_entropy", "platform": "cpu", "code": "first"}
    before, after = ([row(timing=evolve(timing(100), peak_memory_bytes=size), **same)] for size in (100, 140))
    assert verdicts(compare(before, after, "--json", "--metric", "peak_gib")) == {"cross_entropy": "regressed"}


@pytest.mark.parametrize(
    ("before", "after"), [((248, 255, 225, 230, 243), (206, 210, 202, 204, 209)), ((243,), (215,))]
)
def test_on_a_cpu_runs_may_differ_as_processes_do(compare, before, after):
    outcome = compare([of_rounds(*after, platform="cpu")], [of_rounds(*before, platform="cpu")], "--json")
    assert verdicts(outcome) == {"rms_norm": "inconclusive"}


def test_success_with_one_seed_hides_no_failure_with_another(compare):
    later = row(settings={"seed": 1}, time="2028-01-01T00:00:00Z")
    assert verdicts(compare([row()], [CRASH, later], "--json")) == {"rms_norm": "broken"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--threshold", "15%"], {"gelu": "unchanged", "rms_norm": "unchanged"}),
        (["--threshold", "gelu=0.15"], {"gelu": "unchanged", "rms_norm": "regressed"}),
        (["--threshold", "0.2,gelu=1%"], {"gelu": "regressed", "rms_norm": "unchanged"}),
        (["--filter", "*_NORM", "--filter", "rows=1024,8"], {"rms_norm": "regressed"}),
        (["--metric", "MFU"], {"gelu": "regressed", "rms_norm": "regressed"}),
        (["--metric", "speedup"], {"gelu": "unchanged", "rms_norm": "unchanged"}),
    ],
)
def test_thresholds_filters_and_metrics(compare, arguments, expected):
    assert verdicts(compare([row(), OTHER], [row(110), row(110, op="gelu")], "--json", *arguments)) == expected


def test_a_share_of_peak_is_moved_by_neither_new_peaks_nor_its_clamp(compare):
    outcome = compare(
        [row(), row(20, op="gelu")],
        [row(), row(30, op="gelu")],
        "--json",
        "--metric",
        "mbu",
        peaks=evolve(PEAKS, gbps=4000),
    )
    assert verdicts(outcome) == {"rms_norm": "unchanged", "gelu": "regressed"}


def test_a_speedup_is_as_uncertain_as_its_baseline(compare):
    steady = [row(), row(50, backend="triton")]
    outcome = compare(
        steady, [row(90, spread=0.3), steady[1]], "--json", "--metric", "speedup", "--filter", "backend=triton"
    )
    assert verdicts(outcome) == {"rms_norm": "inconclusive"}


def test_a_metric_whose_plugin_is_absent_needs_its_direction(compare, cli):
    outcome = compare([row(metrics={"joules": 1.0})], [row(metrics={"joules": 1.2})], "--metric", "joules")
    assert (outcome.code, "--better" in outcome.stderr) == (2, True)
    codes = [cli("compare", "old", "new", "--metric", "joules", "--better", way).code for way in ("lower", "higher")]
    assert codes == [1, 0]


def test_every_format_tells_the_same_story(compare, tmp_path):
    after = [row(110), row(op="gelu", status="error", reason="<b>\x1b[2J|"), row(op="silu", spread=0.2)]
    files = [word for name in ("a.md", "a.xml", "a.json") for word in ("--out", name)]
    outcome = compare([row(), OTHER, row(op="silu")], after, *files, versions={"torch": "2.12", "driver": "580"})
    assert "regressed rms_norm rows=1024 dtype=bf16 torch 100.0 µs 110.0 µs +10.0% +8.5% to +11.6%" in " ".join(
        outcome.stdout.split()
    )
    assert "\x1b" not in outcome.stdout
    markdown = (tmp_path / "a.md").read_text()
    assert all(part in markdown for part in ("1 regressed, 1 broken", "| torch | 2.11 | 2.12 |", "&lt;b&gt;"))
    assert json.loads((tmp_path / "a.json").read_text())["differences"] == [
        {"name": "driver", "baseline": None, "current": "580"},
        {"name": "torch", "baseline": "2.11", "current": "2.12"},
    ]
    suite = ElementTree.parse(tmp_path / "a.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["3", "2", "1"]
    assert [each.get("type") for each in suite.iter("failure")] == ["regressed", "broken"]


def test_a_missing_baseline_shows_the_command_that_makes_it(cli, tmp_path):
    write_run(tmp_path / "my run", [row()])
    outcome = cli("compare", "base.json", "my run")
    assert (outcome.code, (tmp_path / "base.json").exists()) == (2, False)
    assert "opbench baseline 'my run' --out base.json" in outcome.stderr
    flags = ("--report-dir", "my run", "--baseline-dir", "kept")
    assert [cli(command, *flags).code for command in ("compare", "baseline")] == [2, 0]
    write_run(tmp_path / "new run", [row()])
    assert cli("compare", "--report-dir", "new run", "--baseline-dir", "kept").code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare base.json new --threshold 3", "such as 0.03 or 3%"),
        ("compare base.json new --threshold 0,03", "finite number"),
        ("compare base.json new --threshold rms=0.1", "nearest is 'rms_norm'"),
        ("compare base.json new --metric mfus", "nearest is 'mfu'"),
        ("compare base.json new --out base.json", "would overwrite"),
        ("compare base.json absent", "no folder absent"),
        ("compare base.json", "BASELINE CURRENT"),
        ("compare notes.json new", "not a baseline"),
        ("compare torn.json new", "damaged"),
        ("compare future.json new", "has format 2"),
        ("baseline new --out notes.json", "exists and is not a baseline"),
        ("baseline new", "--out FILE"),
    ],
)
def test_bad_input_is_one_error_and_overwrites_nothing(compare, cli, tmp_path, line, message):
    compare([row()], [row()])
    baseline = (tmp_path / "base.json").read_text()
    files = {
        "notes.json": "{}",
        "torn.json": baseline[:-9],
        "future.json": baseline.replace('"format": 1', '"format": 2'),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    outcome = cli(*line.split())
    assert (outcome.code, message in outcome.stderr) == (2, True), outcome.stderr
    assert [(tmp_path / name).read_text() for name in ("base.json", "notes.json")] == [baseline, "{}"]


def test_a_run_with_no_success_makes_no_baseline(cli, tmp_path):
    write_run(tmp_path / "a", [CRASH])
    assert (cli("baseline", "a", "--out", "b.json").code, (tmp_path / "b.json").exists()) == (3, False)
