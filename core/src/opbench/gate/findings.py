"""Gives each job of two sets of runs one verdict."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from attrs import evolve

from opbench.gate.comparison import FAILING, VERDICTS, Difference, Doubt, Finding, Verdict
from opbench.gate.drift import Drift, drift_of
from opbench.gate.gated_metric import GatedMetric, Reading
from opbench.gate.known_failures import fails_as_before
from opbench.gate.sides import Side, is_unfinished
from opbench.model.identity import backend_key, grouped, hashable, identity
from opbench.model.result import Result
from opbench.model.settings import Role, settings_with
from opbench.model.strictness import lacking_checks, weaker_checks
from opbench.results import intervals, provenance

_SETTINGS = settings_with(Role.IDENTITY)
_UNSTEADY_FLAGS = ("contended", "throttled", "drifting", "bimodal")


def find_changes(
    baseline: Side,
    current: Side,
    metric: GatedMetric,
    threshold_of: Callable[[str], float],
    *,
    known_failures: bool = False,
) -> list[Finding]:
    """A finding for each job of either side, the gravest first. `threshold_of` takes an op's name.

    With `known_failures`, the baseline is the accepted state: a job may fail as it did there, or be only checked.
    """
    found = []
    for before, after in _pairs(baseline, current):
        row = before or after
        assert row
        threshold = threshold_of(row.op)
        found.append(find_change(before, after, baseline, current, metric, threshold, known_failures=known_failures))
    return sorted(found, key=lambda finding: (VERDICTS.index(finding.verdict), -abs(math.log(finding.ratio or 1))))


def find_change(
    before: Result | None,
    after: Result | None,
    baseline: Side,
    current: Side,
    metric: GatedMetric,
    threshold: float,
    *,
    known_failures: bool = False,
) -> Finding:
    """The finding for one job, whose rows are `before` in `baseline` and `after` in `current`."""
    finding = Finding(verdict="not comparable", baseline=before, current=after, threshold=threshold)
    if known_failures and (accepted := _as_accepted(finding, baseline, current)):
        finding = accepted
    elif settled := _by_status(finding):
        finding = settled
    elif before and after:
        readings = metric.read(before, baseline.context(before)), metric.read(after, current.context(after))
        finding = _by_figures(evolve(finding, notes=tuple(_caveats(before, after))), metric, *readings)
        if drift := drift_of(before, after, baseline, current, metric):
            finding = _with_drift(finding, drift, metric)
    return _with_doubt(finding, baseline, current)


def differences(baseline: Side, current: Side) -> list[Difference]:
    """What changed around the jobs. A side that recorded nothing, as an import does, has nothing to differ in."""
    before, after = baseline.surroundings, current.surroundings
    names = sorted({name for name, _ in before.items() ^ after.items()}) if before and after else []
    return [Difference(name=name, baseline=before.get(name), current=after.get(name)) for name in names]


def _pairs(baseline: Side, current: Side) -> Iterator[tuple[Result | None, Result | None]]:
    """Rows of one identity, then rows that compute the same under other conditions, then the rest alone."""
    unmatched = grouped((row for key, row in current.rows.items() if key not in baseline.rows), _computation)
    for key, row in baseline.rows.items():
        if key in current.rows:
            yield row, current.rows[key]
        else:
            others = unmatched.get(_computation(row))
            yield row, others.pop(0) if others else None
    yield from ((None, row) for rows in unmatched.values() for row in rows)


def _computation(row: Result) -> Hashable:
    return row.op, hashable(row.case), row.mode, backend_key(row)


def _conditions(row: Result) -> dict[str, Any]:
    return {"device": row.device, **{name: getattr(row.settings, name) for name in _SETTINGS}}


def _unsaid_by_one(before: Result, after: Result) -> list[str]:
    """Between two imports, a setting that one leaves null is not known to differ: a failed row names no timer."""
    if not (provenance.is_imported(before) and provenance.is_imported(after)):
        return []
    old, new = _conditions(before), _conditions(after)
    return [name for name in _SETTINGS if (old[name] is None) != (new[name] is None)]


def _as_accepted(finding: Finding, baseline: Side, current: Side) -> Finding | None:
    """The finding of a job that fails as in the baseline, or that is right on both sides and timed on neither."""
    before, after = finding.baseline, finding.current
    if not (before and after) or _changed_conditions(before, after):
        return None
    if not after.failed:
        is_unchanged = all(row.correct and row.time_us is None for row in (before, after))
        return evolve(finding, verdict="unchanged") if is_unchanged else None
    if fails_as_before(current.alike[identity(after)], baseline.alike.get(identity(after), ())):
        return evolve(finding, verdict="known failure", notes=(_outcome(after),))
    notes = ("fails otherwise than in the baseline", _outcome(after))
    return evolve(finding, verdict="broken", notes=notes) if before.failed else None


def _by_status(finding: Finding) -> Finding | None:
    """The finding with its verdict, unless both rows are ok and were measured alike."""
    before, after = finding.baseline, finding.current

    def settled(verdict: Verdict, *notes: str) -> Finding:
        return evolve(finding, verdict=verdict, notes=notes)

    was = [] if before is None or before.status == "ok" else [f"was {before.status}"]
    if after is None:
        return settled("not comparable" if finding.row.status == "unsupported" else "missing", *was)
    if is_unfinished(after):
        return settled("missing", "the run ended before this job; --resume finishes it")
    changed = _changed_conditions(before, after) if before else []
    if after.failed:
        return settled("broken", _outcome(after), *(was if before else ["not in the baseline"]), *changed)
    if before is None:
        return settled("new", *([] if after.status == "ok" else [_outcome(after)]))
    if changed:
        doubt: Doubt | None = None if before.status == "unsupported" else "other_conditions"
        return evolve(settled("not comparable", *changed), doubt=doubt)
    if before.status == "ok":
        return None if after.status == "ok" else settled("broken", _outcome(after))
    return settled("improved" if after.status == "ok" else "not comparable", f"{was[0]}, and is {_outcome(after)}")


def _changed_conditions(before: Result, after: Result) -> list[str]:
    old, new = _conditions(before), _conditions(after)
    if before.timing and after.timing:
        old["timer"], new["timer"] = before.timing.timer, after.timing.timer
    unsaid = _unsaid_by_one(before, after)
    changed = (name for name in old if old[name] != new[name] and name not in unsaid)
    return [f"{name} was {_said(old[name])}, and is {_said(new[name])}" for name in changed]


def _with_doubt(finding: Finding, baseline: Side, current: Side) -> Finding:
    """A job that has not failed passes only on the code as it is now, checked as strictly as in the baseline."""
    if (after := finding.current) is None or finding.verdict in FAILING:
        return finding
    if after.outdated:
        notes = ("its code has changed since it ran", *finding.notes)
        return evolve(finding, verdict="inconclusive", doubt="code_changed", notes=notes)
    checked = [row for row in current.alike[identity(after)] if row.status == "ok"]
    earlier = [row for row in baseline.alike.get(identity(after), ()) if row.status != "unsupported"]
    if checked and (ways := weaker_checks(checked, earlier)):
        note = f"checked less strictly than the baseline: {', '.join(ways)}"
        return evolve(finding, verdict="inconclusive", doubt="weaker_check", notes=(note, *finding.notes))
    if lacking := lacking_checks(after):
        finding = evolve(finding, notes=(*finding.notes, f"not fully checked: {', '.join(lacking)}"))
    return evolve(finding, doubt=finding.doubt or "noise") if finding.verdict == "inconclusive" else finding


def _by_figures(finding: Finding, metric: GatedMetric, before: Reading | None, after: Reading | None) -> Finding:
    finding = evolve(finding, baseline_value=before and before.shown, current_value=after and after.shown)
    if before is None or after is None:
        lacking = "the current row has" if before else "the baseline has" if after else "both rows have"
        verdict: Verdict = "missing" if before else "not comparable"
        return evolve(finding, verdict=verdict, notes=(f"{lacking} no {metric.name}",))
    if before.gated <= 0 or after.gated <= 0:
        if before.gated == after.gated:
            return evolve(finding, verdict="unchanged")
        return evolve(finding, verdict="inconclusive", notes=("a figure that is not above 0 has no ratio",))
    ratio = after.gated / before.gated
    if before.errors is None or after.errors is None:
        return evolve(finding, verdict="inconclusive", ratio=ratio, notes=("a single sample has no interval",))
    low, high = intervals.ratio_interval(ratio, after.errors, before.errors)
    return evolve(finding, verdict=_verdict(low, high, finding.threshold, metric), ratio=ratio, low=low, high=high)


def _with_drift(finding: Finding, drift: Drift, metric: GatedMetric) -> Finding:
    if finding.low is None or finding.high is None:
        return finding
    low, high = drift.widened(finding.low, finding.high)
    if (verdict := _verdict(low, high, finding.threshold, metric)) == finding.verdict:
        return evolve(finding, low=low, high=high)
    notes = (f"{drift.witness}, so the machine's speed may have changed", *finding.notes)
    doubt: Doubt | None = "drift" if verdict == "inconclusive" else None
    return evolve(finding, verdict=verdict, low=low, high=high, doubt=doubt, notes=notes)


def _verdict(low: float, high: float, threshold: float, metric: GatedMetric) -> Verdict:
    rose, fell = low > 1 + threshold, high < 1 - threshold
    if rose or fell:
        return "improved" if rose == metric.higher_is_better else "regressed"
    if metric.worst_loss(low, high) > threshold:
        return "inconclusive"
    return "unchanged" if 1 - threshold <= low and high <= 1 + threshold else "no worse"


def _caveats(before: Result, after: Result) -> Iterator[str]:
    if before.time and (before.time, before.time_us) == (after.time, after.time_us):
        yield "one measurement is on both sides"
    unsaid = _unsaid_by_one(before, after)
    if unknown := [name for name, value in _conditions(after).items() if value is None and name not in unsaid]:
        yield f"rests on what neither row records: {', '.join(unknown)}"
    if unsaid:
        yield f"rests on what only one row records: {', '.join(unsaid)}"
    if any(row.timing and row.timing.ci_low_us is None and not row.timing.samples_us for row in (before, after)):
        yield "no interval was recorded"
    if before.resolved_backend != after.resolved_backend:
        yield f"ran as {_said(before.resolved_backend)}, and now as {_said(after.resolved_backend)}"
    if before.settings.inputs != after.settings.inputs:
        yield "the inputs differ, and values can change speed"
    for side, row in (("baseline", before), ("current", after)):
        if flags := [flag for flag in row.flags if flag in _UNSTEADY_FLAGS]:
            yield f"{side}: {', '.join(flags)}"


def _outcome(row: Result) -> str:
    return f"{row.status}: {row.reason}" if row.reason else row.status


def _said(value: object) -> str:
    return "not recorded" if value is None else str(value)
