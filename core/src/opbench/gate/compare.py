"""Baselines, and holding results against them."""

import functools
import math
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

from attrs import evolve

from opbench.errors import BadInput, Unsupported, quoted
from opbench.gate.comparison import Comparison, Finding
from opbench.gate.findings import differences, find_changes
from opbench.gate.gated_metric import TIME, GatedMetric
from opbench.gate.sides import Side, read_sides, rows_never_reached
from opbench.logs import log
from opbench.model.identity import identity
from opbench.model.result import Result
from opbench.model.run import Run
from opbench.model.values import PathLike, user_path, user_paths
from opbench.results import baselines, filters, select
from opbench.results.intervals import is_on_host

DEFAULT_THRESHOLD = 0.03
CI_ROUNDS = 5

_MOST_ROUNDS_ADVISED = 40
_MOST_THRESHOLD = 0.99


def write_baseline(paths: PathLike | Iterable[PathLike], out: PathLike, *, only: Sequence[str] = ()) -> list[Result]:
    """`opbench baseline`: stores the newest rows of each job in the file `out`, and gives those rows.

    Args:
        paths: Run folders, folders to search for them, or earlier baselines.
        out: The file to write, or a folder for `baseline.json`.
        only: The texts of `--filter`.
    """
    baselines.BASELINE.check(baselines.baseline_file(user_path(out)))
    found = baselines.runs_in(paths)
    _require_finished(found, only)
    runs = select.newest(filters.filtered(found, only), identity, any_code=True)
    rows = [row for run in runs for row in run.results]
    if not any(row.status == "ok" for row in rows):
        raise Unsupported("no row is ok, so there is nothing to hold later runs against")
    baselines.write_baseline(baselines.baseline_file(user_path(out)), runs)
    if failed := sum(row.failed for row in rows):
        log.warning(
            "{failed:,} of the baseline's rows are failures; the gate fails until they are mended, "
            "unless it is given --known-failures",
            failed=failed,
        )
    if any(row.timing and len(row.timing.round_medians_us) == 1 for row in rows):
        log.info("a run with --set rounds={rounds} makes a baseline that knows how processes differ", rounds=CI_ROUNDS)
    return rows


def _require_finished(runs: Sequence[Run], only: Sequence[str]) -> None:
    """A job that a baseline lacks would never be gated. Another of the runs may have done it."""
    rows = [row for run in runs for row in run.results]
    done = set(map(identity, rows))
    for run in runs:
        missing = [row for row in rows_never_reached(run) if identity(row) not in done]
        if count := sum(map(filters.row_filter(only, [*rows, *missing]), missing)) if missing else 0:
            advice = "finish it with --resume, or choose its finished rows with --filter"
            raise Unsupported(f"{run.path} was interrupted, and has no row for {count:,} of its jobs; {advice}")


def compare(
    baseline: PathLike,
    current: PathLike | Iterable[PathLike],
    *,
    threshold: float = DEFAULT_THRESHOLD,
    op_thresholds: Mapping[str, float] | None = None,
    metric: str = TIME,
    higher_is_better: bool | None = None,
    only: Sequence[str] = (),
    known_failures: bool = False,
) -> Comparison:
    """`opbench compare`: gives each job of a baseline and of current results a verdict.

    Args:
        baseline: A baseline file, or a folder of runs.
        current: One or more of the same.
        threshold: The share by which a figure may change.
        op_thresholds: Other thresholds, by op.
        metric: `time`, or the name of a metric.
        higher_is_better: The metric's direction, needed only where its plugin is absent.
        only: The texts of `--filter`.
        known_failures: True to pass a job that fails just as it does in the baseline, or is right and timed on neither
            side.
    """
    old_runs, new_runs = read_sides(user_path(baseline), user_paths(current))
    rows = [row for run in (*old_runs, *new_runs) for row in run.results]
    thresholds = _thresholds(threshold, op_thresholds or {}, {row.op for row in rows})
    gated = GatedMetric.named(metric, {name for row in rows for name in row.metrics}, higher_is_better)
    wanted = filters.row_filter(only, rows)
    old, new = Side(old_runs, wanted, is_baseline=True), Side(new_runs, wanted)
    findings = tuple(find_changes(old, new, gated, thresholds.__getitem__, known_failures=known_failures))
    comparison = Comparison(metric=gated.name, findings=findings, differences=tuple(differences(old, new)))
    repeat = functools.partial(_way_to_repeat, baseline, old_runs)
    return evolve(comparison, advice=_advice(comparison, gated, repeat, known_failures))


def _thresholds(default: float, by_op: Mapping[str, float], ops: set[str]) -> dict[str, float]:
    if unknown := next((op for op in by_op if op not in ops), None):
        raise BadInput.unknown("op for --threshold", unknown, ops)
    for value in (default, *by_op.values()):
        if not 0 <= value < 1:
            raise BadInput(f"a threshold is a share from 0 to under 1, such as 0.03 or 3%, not {quoted(value)}")
    return {op: by_op.get(op, default) for op in ops}


def _way_to_repeat(baseline: PathLike, runs: Sequence[Run], rounds: int | None = None) -> str:
    """`run --like` knows installed ops, and those of stored jobs. A plugin's command may have made others."""
    if any(source.payload for run in runs for job in baselines.planned_jobs(run) for source in job.sources):
        keyword = f" and rounds={rounds}" if rounds else ""
        return f"run your program again, and give its call of opbench a new `out`{keyword}"
    setting = f" --set rounds={rounds}" if rounds else ""
    commands = [(run.info.command or "").split() for run in runs if not baselines.planned_jobs(run)]
    if commands and all(words[:1] == ["opbench"] and {"run", "import"}.isdisjoint(words[1:3]) for words in commands):
        return f"repeat the command that made the baseline's rows, with a new --out{setting and ' and'}{setting}"
    return f"opbench run --like {shlex.quote(str(baseline))}{setting}"


def _advice(
    comparison: Comparison, metric: GatedMetric, repeat: Callable[..., str], known_failures: bool
) -> str | None:
    if comparison.exit_code == 3:
        is_untimed = all(finding.current and finding.current.settings.check_only for finding in comparison.findings)
        if is_untimed and not known_failures:
            return "These rows were checked and not timed. To gate on their verdicts alone, add --known-failures."
        return f"To measure the baseline's own jobs, on the same model of device: {repeat()}"
    doubts = {finding.doubt for finding in comparison.findings}
    if doubts - {None, "noise", "drift"}:
        return f"To measure the code as it is now, under the baseline's conditions and check: {repeat()}"
    if "drift" in doubts:
        return f"To tell the code from the machine, make the baseline anew from the old code, and then: {repeat()}"
    if not (open_ := [finding for finding in comparison.findings if finding.doubt]):
        return None
    rounds = max(CI_ROUNDS, *map(_rounds_needed, open_))
    is_hopeless = rounds > _MOST_ROUNDS_ADVISED or any(map(_gains_nothing_from_rounds, open_))
    if is_hopeless and (needed := max(_threshold_needed(finding, metric) for finding in open_)) <= _MOST_THRESHOLD:
        return (
            f"These times scatter too much for the threshold, and suit --threshold {math.ceil(100 * needed)}%, "
            "which lets a regression of that size pass. A finer one needs a steadier device."
        )
    if all(_gains_nothing_from_rounds(finding) and not _may_prove_worse(finding, metric) for finding in open_):
        return (
            "These times scatter too much to gate on, with any number of rounds. Use a steadier device, or gate on "
            "correctness alone: measure with check_only=true, and compare with --known-failures."
        )
    return (
        f"To get an answer, measure on an idle device with more rounds: {repeat(min(rounds, _MOST_ROUNDS_ADVISED))}. "
        "If the interval stays wide, make the baseline anew with as many. "
        "If it is narrow, the change is about as large as the threshold."
    )


def _rounds_needed(finding: Finding) -> int:
    """Intervals shrink with the root of the rounds; the aim is half the threshold."""
    had = len(finding.row.timing.round_medians_us) if finding.row.timing else 0
    if had < 2 or not (finding.threshold and (width := _interval_width(finding))):
        return CI_ROUNDS
    return math.ceil(had * max(2, (width / finding.threshold) ** 2))


def _gains_nothing_from_rounds(finding: Finding) -> bool:
    rows = (finding.baseline, finding.current)
    return all(row and row.timing and is_on_host(row) and len(row.timing.round_medians_us) >= CI_ROUNDS for row in rows)


def _may_prove_worse(finding: Finding, metric: GatedMetric) -> bool:
    """Whether it looks like a regression, and has not had the most rounds yet."""
    rounds = len(finding.row.timing.round_medians_us) if finding.row.timing else 0
    ratio = finding.ratio or 1
    return rounds < _MOST_ROUNDS_ADVISED and metric.worst_loss(ratio, ratio) > finding.threshold


def _threshold_needed(finding: Finding, metric: GatedMetric) -> float:
    """One that decides this finding, and most others that scatter alike."""
    if finding.low is None or finding.high is None:
        return math.inf
    return max(min(_interval_width(finding), _MOST_THRESHOLD), metric.worst_loss(finding.low, finding.high))


def _interval_width(finding: Finding) -> float:
    return math.log(finding.high / finding.low) if finding.low and finding.high else 0
