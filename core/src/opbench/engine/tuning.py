"""Chooses a configuration for each job, in three rounds of ordinary jobs.

Every configuration is checked on one set of inputs, and timed briefly. Those near the fastest are timed properly.
The winner gets the full check with hazards, and if it fails that, the next one is tried.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from attrs import define, evolve, field

from opbench.engine.code_hashes import CodeHashes
from opbench.engine.engine import current_engine, keeping_helpers
from opbench.engine.execute import execute
from opbench.errors import BadInput, OpbenchError, Unsupported, as_bad_input
from opbench.files.text import cache_dir, write_bytes
from opbench.logs import log
from opbench.model.codec import to_json
from opbench.model.identity import group_key, grouped, hashable, job_key
from opbench.model.job import Job
from opbench.model.parameters import format_case
from opbench.model.result import Result
from opbench.model.settings import Role, unusual_settings
from opbench.reports.naming import describe_failures
from opbench.results.intervals import is_on_host
from opbench.sweep.points import configurations_of

Config = dict[str, Any]

_BRIEF = {"warmup": 1, "repeat": 5, "budget": None, "sustain": 0, "rounds": 1}
_NEAR_THE_FASTEST = 1.15
"""Several times what the median of five samples scatters by."""
_NEAR_ON_A_HOST = 2
"""Other programs may take a CPU's caches for a while, which slows some configurations far more than others."""
_CLEARLY_SLOWER = 1.05
_MOST_FINALISTS = 6
_FAILED_WINNERS = 2
"""After so many the fault is likely the kernel's, and the remaining configurations are checked side by side."""
_WRONG = ("mismatch", "rejected", "crash", "timeout")


class NoWinner(OpbenchError):
    """No configuration is right for some case. `rows` are those of all that were tried."""

    rows: Sequence[Result] = ()


class Tuning(NamedTuple):
    """The jobs with their chosen configurations, their rows from the full check, and a row for each one tried."""

    jobs: list[Job]
    rows: list[Result]
    trials: list[Result]


def with_configurations(jobs: Iterable[Job], space_of: Callable[[Job], Sequence[Config]]) -> list[Job]:
    """The jobs, with each that has a space once for every configuration in it."""
    return [evolve(job, config=config) for job in jobs for config in space_of(job) or [job.config]]


def tune_jobs(
    jobs: Sequence[Job], space_of: Callable[[Job], Sequence[Config]], *, executor: str | None = None, reuse: bool = True
) -> Tuning:
    """Gives each job that has a space its fastest right configuration. `reuse` only checks a stored choice."""
    hashes = CodeHashes()
    contests = [
        _Contest(job, list(space), _stored_at(job, space, hashes))
        for job in jobs
        if not job.unsupported and (space := space_of(job))
    ]
    if any(contest.job.settings.check_only for contest in contests):
        raise BadInput("tuning needs times, so it cannot be `check_only`")
    for contest in contests if reuse else ():
        contest.choice = _read_choice(contest)
    with keeping_helpers():
        tuning = _Race(jobs, contests, executor).run()
    for contest in contests:
        with contextlib.suppress(BadInput):  # A cache that cannot be written only costs time.
            if contest.choice:
                write_bytes(contest.file, to_json({"config": contest.choice}).encode())
    return tuning


def with_declared_spaces(jobs: Sequence[Job], *, executor: str | None = None) -> list[Job]:
    """The jobs, each with the winner of the `space` that its implementation declares."""
    with current_engine() as engine:
        spaces: dict[Hashable, list[Config]] = {}
        for key, (job, *_) in grouped(jobs, lambda job: _key(job, {})).items():
            known = () if job.unsupported else engine.catalogue(job.sources).op(job.op).backends
            own = (each.space for each in known if (each.name, each.candidate) == (job.backend, job.candidate))
            with as_bad_input(f"{job.backend} of {job.op}", BadInput):
                spaces[key] = [] if (space := next(own, None)) is None else configurations_of(space)
        if not any(spaces.values()):
            raise BadInput("there is nothing to tune: none of these backends declares a `space` and runs here")
        return tune_jobs(jobs, lambda job: spaces[_key(job, {})], executor=executor).jobs


@define(eq=False)
class _Contest:
    """One job's configurations, and what is known of them so far."""

    job: Job
    space: list[Config]
    file: Path
    choice: Config | None = None
    times: dict[Hashable, float] | None = None
    """The brief time of each configuration that has not failed on this case."""
    failures: list[Result] = field(factory=list)
    checked: list[Config] = field(factory=list)
    """The winners of other cases that have had every input set of this one."""


class _Race:
    """The rounds of all contests. A configuration that is wrong on any case wins none."""

    def __init__(self, jobs: Sequence[Job], contests: list[_Contest], executor: str | None) -> None:
        self._jobs, self._contests, self._executor = jobs, contests, executor
        self._trials: dict[Hashable, Result] = {}
        self._wrong: dict[Hashable, Result] = {}
        self._checked: dict[Hashable, Result] = {}

    def run(self) -> Tuning:
        """Goes on until every choice has passed the full check."""
        failed_rounds = 0
        while True:
            if failed_rounds == _FAILED_WINNERS:
                self._screen()
                self._run([(each, config) for each in self._open() for config in self._left(each)], check_only=True)
            while self._open():
                self._screen()
                self._choose(self._open())
                self._check_on_other_cases()
            chosen = {job_key(contest.job): contest.choice for contest in self._contests}
            jobs = [evolve(job, config=chosen.get(job_key(job)) or job.config) for job in self._jobs]
            self._check_fully(jobs)
            if not self._open():
                return Tuning(jobs, [self._checked[job_key(job)] for job in jobs], list(self._trials.values()))
            failed_rounds += 1

    def _open(self) -> list[_Contest]:
        return [each for each in self._contests if not each.choice or _key(each.job, each.choice) in self._wrong]

    def _left(self, contest: _Contest) -> list[Config]:
        """The configurations that may still win, the fastest first."""
        times = contest.times or {}
        left = [
            each for each in contest.space if hashable(each) in times and _key(contest.job, each) not in self._wrong
        ]
        return sorted(left, key=lambda config: times[hashable(config)])

    def _screen(self) -> None:
        contests = [contest for contest in self._open() if contest.times is None]
        entries = [(contest, config) for contest in contests for config in contest.space]
        for contest in contests:
            contest.times = {}
        for contest, row in self._run(entries, screening=True, hazards=False, **_BRIEF):
            if row.time_us is None:
                why = "is interpreted" if "interpreted" in row.flags else "gives the device no work"
                raise Unsupported(f"{row.op} {why} here, so it gets no time to be tuned by; it can only be checked")
            assert contest.times is not None
            contest.times[hashable(row.config)] = row.time_us

    def _choose(self, contests: Sequence[_Contest]) -> None:
        entries = []
        for contest in contests:
            times, left = contest.times or {}, self._left(contest)[:_MOST_FINALISTS]
            factor = _NEAR_ON_A_HOST if is_on_host(contest.job) else _NEAR_THE_FASTEST
            near = [each for each in left if times[hashable(each)] <= factor * times[hashable(left[0])]]
            entries += [(contest, config) for config in near if len(near) > 1]
        finals = self._run(entries, screening=True, hazards=False)
        disturbed = {contest for contest in contests if _looks_disturbed(contest, finals)}
        again = [(contest, row.config) for contest, row in finals if contest in disturbed]
        finals += self._run(again, screening=True, hazards=False)
        finals.sort(key=lambda pair: pair[1].time_us or 0)
        for contest, row in reversed(finals):  # Of two finals, the faster counts.
            self._keep_trial(contest, row)
        for contest in contests:
            left = self._left(contest)
            fastest = (row.config for own, row in finals if own is contest and row.config in left)
            contest.choice = next(fastest, left[0] if left else None)
            if contest.choice is None:
                self._give_up(contest)

    def _check_on_other_cases(self) -> None:
        """Where a winner lost it was only screened, and a fault that shows there must count."""
        winners = {_key(contest.job, contest.choice) for contest in self._contests if contest.choice}
        entries = [
            (contest, config)
            for contest in self._contests
            for config in self._left(contest)
            if _key(contest.job, config) in winners and config != contest.choice and config not in contest.checked
        ]
        for contest, config in entries:
            contest.checked.append(config)
        self._run(entries, hazards=False, check_only=True)

    def _give_up(self, contest: _Contest) -> None:
        if len(contest.failures) == len(contest.space) and all(row.status == "unsupported" for row in contest.failures):
            self._contests.remove(contest)  # The job's own row will say that the backend does not take this case.
            return
        elsewhere = filter(None, (self._wrong.get(_key(contest.job, config)) for config in contest.space))
        rows = {hashable(row.config): row for row in (*contest.failures, *elsewhere)}.values()
        job = contest.job
        problem = f"none of {len(contest.space)} configurations of {job.op} is right for {format_case(job.case)}"
        error = NoWinner(f"{problem} {job.mode}\n{describe_failures(rows)}")
        error.rows = list(self._trials.values())
        raise error

    def _check_fully(self, jobs: Sequence[Job]) -> None:
        """A new choice runs with all the backends of its case, which it is timed against."""
        groups = {group_key(job) for job in jobs if job_key(job) not in self._checked}
        rows = execute([job for job in jobs if group_key(job) in groups], executor=self._executor)
        self._checked |= {job_key(row): row for row in rows}
        for contest in self._contests:
            row = self._checked[job_key(evolve(contest.job, config=contest.choice or {}))]
            if not self._passes(contest, row):
                self._keep_trial(contest, row)
                contest.choice = None

    def _run(
        self, entries: Sequence[tuple[_Contest, Config]], *, screening: bool = False, **settings: Any
    ) -> list[tuple[_Contest, Result]]:
        """Runs configurations under other settings, and gives the rows of those that pass."""
        if not entries:
            return []
        log.info("trying {count:,} jobs of configurations", count=len(entries))
        jobs = [
            evolve(
                each.job, config=config, screening=screening, settings=evolve(each.job.settings, save=False, **settings)
            )
            for each, config in entries
        ]
        by_key: dict[Hashable, Result] = {}
        waiting, before = jobs, len(jobs) + 1
        while 0 < len(waiting) < before:  # Each configuration holds its results, so the later ones may lack memory.
            by_key |= {job_key(row): row for row in execute(waiting, executor=self._executor)}
            waiting, before = [job for job in waiting if by_key[job_key(job)].status == "oom"], len(waiting)
        pairs = [(contest, by_key[job_key(job)]) for (contest, _), job in zip(entries, jobs, strict=True)]
        for contest, row in pairs:
            self._keep_trial(contest, row)
        return [(contest, row) for contest, row in pairs if self._passes(contest, row)]

    def _keep_trial(self, contest: _Contest, row: Result) -> None:
        """A configuration has one row for a case: its first failure, else its latest time."""
        key = contest, hashable(row.config)
        if self._trials.setdefault(key, row).correct and (row.time_us or not row.correct):
            self._trials[key] = row

    def _passes(self, contest: _Contest, row: Result) -> bool:
        """Whether the row is correct. If not, its configuration is out: of this case if it refused, else of all."""
        if row.correct:
            return True
        if row.outdated:
            raise OpbenchError(f"the code of {row.op} was edited while it was tuned")
        if row.status == "ok":
            raise BadInput(f"{row.op} has no reference, so no configuration of it can be shown right")
        if (row.status in _WRONG or row.hazard) and "reference_failed" not in row.flags:
            self._wrong.setdefault(_key(contest.job, row.config), row)
        (contest.times or {}).pop(hashable(row.config), None)
        contest.failures.append(row)
        return False


def _looks_disturbed(contest: _Contest, finals: Sequence[tuple[_Contest, Result]]) -> bool:
    """Whether on a host some finalist's brief time clearly beat the time that would now win."""
    rows = sorted((row for own, row in finals if own is contest), key=lambda row: row.time_us or 0)
    brief_us = ((contest.times or {})[hashable(row.config)] for row in rows[1:])
    return is_on_host(contest.job) and any(_CLEARLY_SLOWER * each < (rows[0].time_us or 0) for each in brief_us)


def _key(job: Job, config: Config) -> Hashable:
    return job.op, job.device, job.backend, job.candidate, hashable(config)


def _stored_at(job: Job, space: Sequence[Config], hashes: CodeHashes) -> Path:
    """The file of a choice: by device, case, pass, code, space, and the settings that could change it."""
    settings = unusual_settings(job.settings, Role.IDENTITY | Role.CHECKING)
    known = [job.op, job.backend, job.candidate, job.device, job.case, job.mode, settings, hashes.of(job).sha256, space]
    return cache_dir("tuned") / f"{hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()}.json"


def _read_choice(contest: _Contest) -> Config | None:
    """A file that is missing or damaged says nothing."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return contest.space[contest.space.index(json.loads(contest.file.read_bytes())["config"])]
    return None
