"""An estimate of what a model would gain from another backend, given how often it makes each call."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from attrs import frozen

from opbench.model.identity import comparable_key, grouped
from opbench.model.result import Result
from opbench.model.run import Run
from opbench.model.strictness import lacking_checks
from opbench.results.ranking import CaseRanking, time_bounds, variant_key
from opbench.results.select import is_baseline_row

Step = Mapping[Hashable, int]
"""How often a model calls each case in one step, by the case's `comparable_key`."""


@frozen(kw_only=True)
class Saving:
    """One op's time in a step of a model, with its baseline and with the one backend that is best over all its cases.

    `step` names the run or suite that gave the counts. `choice` is a row of that backend, or `None` if none is correct
    on every case, and `tied` has a row of each other that is not known to be slower. `example` is any row of the op.
    """

    step: str
    example: Result
    cases: int
    calls: int
    choice: Result | None
    tied: tuple[Result, ...]
    choice_us: float | None
    baseline_us: float | None

    @property
    def saved_us(self) -> float | None:
        """The time that the choice may take off a step. No clock has confirmed it."""
        return None if self.choice_us is None or self.baseline_us is None else self.baseline_us - self.choice_us


def steps_in(rows: Iterable[Result]) -> dict[str, Step]:
    """The steps that these rows were captured from, by suite. The only one goes by no name."""
    steps: dict[str, dict[Hashable, int]] = defaultdict(dict)
    for row in rows:
        for suite, calls in (row.calls_by_suite or {"": row.settings.calls or 0}).items():
            if calls:
                steps[suite][comparable_key(row)] = calls
    return {suite if len(steps) > 1 else "": step for suite, step in steps.items()}


def steps_of(runs: Sequence[Run]) -> dict[str, Step]:
    """The step of each captured model, by name. Suites and runs that make the very same calls are of one model."""
    models = {
        frozenset(step.items()): (str(run.path / Path(suite).name), step)
        for run in runs
        for suite, step in steps_in(run.results).items()
    }.values()
    names = Counter(name for name, _ in models)  # A baseline file may hold several runs.
    return {f"{name} #{number}" if names[name] > 1 else name: step for number, (name, step) in enumerate(models, 1)}


def savings(rankings: Sequence[CaseRanking], steps: Mapping[str, Step]) -> list[Saving]:
    """A saving for each op of each step, the largest of a step first."""
    by_case = {comparable_key(ranking.rows[0]): ranking for ranking in rankings} if steps else {}
    found: list[Saving] = []
    for name, step in steps.items():
        cases = [(by_case[case], calls) for case, calls in step.items() if case in by_case]
        ops = grouped(cases, lambda pair: comparable_key(pair[0].rows[0], case={}))
        # An op that is only replayed, and never checked, offers no choice.
        judged = [own for own in ops.values() if any(row.check or row.failed for case, _ in own for row in case.rows)]
        found += sorted((_saving(name, of_op) for of_op in judged), key=lambda saving: -(saving.saved_us or 0))
    return found


class _Total(NamedTuple):
    """One backend's time in a step, with its bounds and one of its rows."""

    time_us: float
    low_us: float
    high_us: float
    row: Result


def _saving(step: str, cases: Sequence[tuple[CaseRanking, int]]) -> Saving:
    called: dict[Hashable, list[tuple[Result, int]]] = defaultdict(list)
    for ranking, calls in cases:
        for row in ranking.ranked:
            called[variant_key(row)].append((row, calls))
    totals = sorted((_total(own) for own in called.values() if len(own) == len(cases)), key=lambda total: total.time_us)
    return Saving(
        step=step,
        example=cases[0][0].rows[0],
        cases=len(cases),
        calls=sum(calls for _, calls in cases),
        choice=totals[0].row if totals else None,
        tied=tuple(total.row for total in totals[1:] if total.low_us <= totals[0].high_us),
        choice_us=totals[0].time_us if totals else None,
        baseline_us=next((total.time_us for total in totals if is_baseline_row(total.row)), None),
    )


def _total(called: Sequence[tuple[Result, int]]) -> _Total:
    times = ([calls * time for time in _with_launch(row)] for row, calls in called)
    time_us, low_us, high_us = map(sum, zip(*times, strict=True))
    # The least checked row stands for the backend, so that what it lacks is shown.
    return _Total(time_us, low_us, high_us, min((row for row, _ in called), key=lambda row: not lacking_checks(row)))


def _with_launch(row: Result) -> list[float]:
    """A call's time and its bounds in eager code, which is never quicker than the host can launch it."""
    timing = row.timing
    # A sealed row's calls are made singly, and so launch many times slower than a model's.
    launching = (timing.eager_us or timing.host_us or 0) if timing and not row.settings.sealed else 0
    return [max(time, launching) for time in (row.time_us or 0, *time_bounds(row))]
