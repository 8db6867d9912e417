"""Which rows are the baseline's, and which are the current ones."""

import functools
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from opbench.authoring.extensions import MetricContext
from opbench.errors import BadInput
from opbench.model.identity import grouped, identity, job_key
from opbench.model.job import Job
from opbench.model.result import Result
from opbench.model.run import Run
from opbench.model.source import content_hash
from opbench.results import baselines, derive, select

_UNFINISHED: dict[str, Any] = {"status": "unsupported", "flags": ("not_run",)}


class Side:
    """The baseline's or the current results. `alike` has all the rows of each job, and `rows` the one that is shown."""

    def __init__(
        self, runs: Sequence[Run], wanted: Callable[[Result], bool] = lambda _: True, *, is_baseline: bool = False
    ) -> None:
        whole = select.newest(runs)
        unfiltered = [row for run in whole for row in run.results]
        self.baseline_of, self._rows_like = select.baseline_finder(unfiltered), derive.row_finder(unfiltered)
        filtered = [evolve(run, results=tuple(filter(wanted, run.results))) for run in runs]
        self.runs = select.newest(filtered, identity, any_code=is_baseline)
        self._infos = {id(row): run.info for run in (*whole, *self.runs) for row in run.results}
        self.alike = grouped((row for run in self.runs for row in run.results), identity)
        self.rows = {key: max(rows, key=_worth if is_baseline else _gravity) for key, rows in self.alike.items()}

    def context(self, row: Result) -> MetricContext:
        """What a metric of one of this side's rows may use."""
        return MetricContext(
            peaks=self._infos[id(row)].peaks(row), baseline=self.baseline_of(row), rows_like=self._rows_like
        )

    @functools.cached_property
    def surroundings(self) -> dict[str, str]:
        """The device, drivers, packages and precision flags that its runs recorded."""
        values: dict[str, set[str]] = defaultdict(set)
        for found in (environment for run in self.runs for environment in run.info.environments):
            for name, value in {"device": found.device.name, **found.versions, **found.precision}.items():
                values[name].add(str(value))
        return {name: ", ".join(sorted(seen)) for name, seen in values.items()}


def is_unfinished(row: Result) -> bool:
    """Whether the row only stands in for a job that its run never reached."""
    return row.status == _UNFINISHED["status"] and "not_run" in row.flags


def read_sides(baseline: Path, paths: Sequence[Path]) -> tuple[list[Run], list[Run]]:
    """The baseline's runs and the current ones. No run is on both sides, since it would pass against itself."""
    baseline = baselines.baseline_source(baseline)
    old, found = baselines.load_baseline(baseline, *paths), [baselines.runs_in(path) for path in paths]
    new = {run.path.resolve() for runs in found for run in runs}
    inside = any(baseline.resolve() in path.resolve().parents for path in paths)
    if inside and not (old := [run for run in old if run.results and run.path.resolve() not in new]):
        command = shlex.join(["opbench", "baseline", "RUN", "--out", str(baselines.baseline_file(baseline))])
        raise BadInput(f"{baseline} holds only the current runs; make a baseline from one you trust: {command}")
    is_edited = _edit_finder(old)
    current: list[Run] = []
    for runs in found:
        seen = {run.path.resolve() for run in current}
        current += [
            run
            for run in _without_history([_with_gaps_marked(run, is_edited) for run in runs])
            if run.path.resolve() not in seen and not any(_is_same(run, other) for other in old)
        ]
    if not any(run.results for run in current):
        raise BadInput(f"there are no current results besides those of the baseline {baseline}; measure again first")
    return old, list(_with_outdated_flagged(current))


def _gravity(row: Result) -> tuple[Any, ...]:
    """Among a job's current rows, with other seeds, labels or checks, no success may hide a failure or a gap."""
    return row.failed, is_unfinished(row), row.outdated, row.time_us is not None, select.moment(row.time)


def _worth(row: Result) -> tuple[Any, ...]:
    """Among a job's rows in a baseline, one with a time keeps the job gated."""
    return row.time_us is not None, row.status == "ok", row.failed, select.moment(row.time)


def _is_same(run: Run, other: Run) -> bool:
    """A run without an id is known by its start and its rows."""
    if run.info.id or other.info.id:
        return run.info.id == other.info.id
    if run.path.resolve() == other.path.resolve():
        return True
    measured = {(identity(row), row.time, row.time_us) for row in run.results}
    shared = all((identity(row), row.time, row.time_us) in measured for row in other.results)
    return run.info.started == other.info.started and shared


def _edit_finder(baseline: Sequence[Run]) -> Callable[[Job], bool]:
    """A test for jobs whose files here are no longer those that ran. Going back to a good baseline's is no edit."""
    hashes: dict[bool, set[str]] = {False: set(), True: set()}
    for run in baseline:
        failed = {job_key(row) for row in run.results if row.failed}
        for job in baselines.planned_jobs(run):
            hashes[job_key(job) in failed].update(source.sha256 for source in job.sources)
    trusted = hashes[False] - hashes[True]

    @functools.cache
    def is_edited(files: tuple[str, ...], sha256: str) -> bool:
        return bool(files) and os.path.exists(files[0]) and content_hash(files) not in (sha256, *trusted)

    return lambda job: any(is_edited(source.files, source.sha256) for source in job.sources)


def _with_gaps_marked(run: Run, is_edited: Callable[[Job], bool]) -> Run:
    """The run with a flag on the rows of edited files, and a stand-in for each job that it never reached."""
    edited = {job_key(job) for job in baselines.planned_jobs(run) if is_edited(job)}
    rows = (row.as_outdated() if job_key(row) in edited else row for row in run.results)
    return evolve(run, results=(*rows, *rows_never_reached(run)))


def rows_never_reached(run: Run) -> list[Result]:
    """A stand-in for each of a run's jobs that has no row."""
    finished, started = set(map(job_key, run.results)), (run.info, *run.info.resumed)[-1].started
    waiting = (job for job in baselines.planned_jobs(run) if job_key(job) not in finished)
    return [evolve(job.result(**_UNFINISHED), time=started) for job in waiting]


def _newest_first(runs: Sequence[Run]) -> list[Run]:
    def age(run: Run) -> tuple[Any, ...]:
        starts = [select.moment(start.started) for start in (run.info, *run.info.resumed)]
        return max(*starts, *(select.moment(row.time) for row in run.results), starts[0]), starts[0]

    return sorted(runs, key=age)[::-1]


def _without_history(runs: Sequence[Run]) -> list[Run]:
    """A run that a newer one in its folder repeats, even in part, cannot vouch for a job. Its failures still count."""
    newer: set[Hashable] = set()
    kept = []
    for run in _newest_first(runs):
        jobs = set(map(identity, run.results))
        # Rows of repeated jobs stay, since they may be what clears a still older failure.
        counted = (row for row in run.results if row.failed or identity(row) in newer)
        is_history = not newer.isdisjoint(jobs) and not run.path.is_file()
        kept.append(evolve(run, results=tuple(counted)) if is_history else run)
        newer |= jobs
    return kept[::-1]


def _with_outdated_flagged(runs: Sequence[Run]) -> Iterator[Run]:
    """A row is outdated once a newer run has measured its backend with other code."""
    latest: dict[Hashable, set[str | None]] = {}
    for run in _newest_first(runs):
        measured = grouped((row for row in run.results if row.code), _backend)
        latest = {key: {row.code for row in rows} for key, rows in measured.items()} | latest
        rows = (row.as_outdated() if row.code and row.code not in latest[_backend(row)] else row for row in run.results)
        yield evolve(run, results=tuple(rows))


def _backend(row: Result) -> Hashable:
    return row.op, row.backend, row.candidate, row.platform, row.settings.inputs
