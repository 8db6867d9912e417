"""Compiles a run's backends, and tries their hazards, on spare cores before anything is timed.

The helpers leave only compilers' caches and the hazards' outcomes. Every job is then run as usual, by a worker that
has the device to itself, so whatever is left undone or goes wrong here is done again there.
"""

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Container, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil
from attrs import define, evolve, field

from opbench.engine.device_runner import DeviceRunner, Stopped, call_key, series_key
from opbench.engine.device_share import DeviceShare
from opbench.errors import OpbenchError
from opbench.model.hazards import HazardOutcome
from opbench.model.identity import grouped, hashable
from opbench.model.job import Job
from opbench.model.result import Result
from opbench.processes.tools import usable_cores

_MOST_HELPERS = 15
_FEWEST_JOBS = 4
"""With fewer, starting helpers takes longer than the work."""
_SLOW_SECONDS = 1
"""A first call that takes longer has compiled something."""
_TELLING_CALLS = 2
"""So many slow calls show that helpers are needed, and so many quick ones in a row that a series is compiled."""
_MANY_CONFIGURATIONS = 8
_PARTS = 4
"""So many idle helpers compile for the hazards of one slow backend, each size of which may be a new kernel."""
_SLOW_HAZARDS_SECONDS = 1.5
_POLL_SECONDS = 0.05
_HOST_BYTES, _DEVICE_BYTES = 3 * 2**30, 2**30
"""What a helper takes without a claim: for its libraries and compilers, and for its context and small cases."""
_CLAIMABLE_SHARE = 0.8


_Outcomes = dict[Hashable, dict[str, HazardOutcome]]
"""By `series_key`."""


class WorkAhead:
    """The work ahead of one run. Of several devices of a model, the first does it, and the others wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_model: dict[str, _Outcomes] = {}

    def do_once(self, runner: DeviceRunner, jobs: Sequence[Job]) -> None:
        """Leaves the hazards' outcomes with `runner`, which has its device's lock and will time these jobs."""
        with self._lock:
            if (model := jobs[0].device) not in self._by_model:
                self._by_model[model] = _work_ahead(runner, jobs)
            runner.hazard_outcomes |= {key: dict(outcomes) for key, outcomes in self._by_model[model].items()}


def _work_ahead(runner: DeviceRunner, jobs: Sequence[Job]) -> _Outcomes:
    jobs = [job for job in jobs if not (job.unsupported or job.settings.sealed)]
    if len(jobs) < _FEWEST_JOBS or (cores := usable_cores()) < 2 or not (free := runner.ask("free_memory")):
        return {}
    room = min(free // _DEVICE_BYTES, psutil.virtual_memory().available // _HOST_BYTES) // 2
    if not (helpers := min(cores - 1, _MOST_HELPERS, len(jobs) * _PARTS, room)):
        return {}
    with_hazards = [job for job in jobs if job.settings.hazards]
    keys = runner.ask("hazard_keys", jobs=with_hazards)
    firsts = [same[0][1] for same in grouped(zip(keys, with_hazards, strict=True), lambda pair: pair[0]).values()]
    share = DeviceShare(int(_CLAIMABLE_SHARE * free) - helpers * _DEVICE_BYTES)
    jobs = [job for job in jobs if call_key(job) not in runner.compiled]
    return _Crew(runner, share, _Tasks(jobs, firsts if len(firsts) >= _FEWEST_JOBS else []), helpers).run()


@define(eq=False)
class _Round:
    """A job whose hazards one helper is trying, while others may compile for parts of them."""

    job: Job
    helper: DeviceRunner
    parts_taken: int = 0
    assistants: set[DeviceRunner] = field(factory=set)


class _Tasks:
    """The jobs that are still to be prepared: with their hazards, or by a first call alone."""

    def __init__(self, jobs: Sequence[Job], with_hazards: Sequence[Job]) -> None:
        self._lock, self._hazards = threading.Lock(), list(with_hazards)
        # Eager torch compiles nothing.
        distinct = {call_key(job): job for job in jobs if job.backend != "torch"}
        covered = set(map(call_key, with_hazards))
        self._calls = deque(_without_hazards(job) for key, job in distinct.items() if key not in covered)
        self.rounds: list[_Round] = []
        self.has_hazards = bool(with_hazards)
        self.warm_ups = [_without_hazards(job) for job in with_hazards]
        self._quick_calls: Counter[Hashable] = Counter()
        # Each configuration of a kernel compiles anew, though often in less than `_SLOW_SECONDS`.
        self._slow_calls = _TELLING_CALLS * (len({hashable(job.config) for job in jobs}) > _MANY_CONFIGURATIONS)

    @property
    def is_compiling(self) -> bool:
        """Whether enough first calls were slow to show that the compilers' caches do not hold this run."""
        return self._slow_calls >= _TELLING_CALLS

    def take_call(self, backends: Container[str] | None = None) -> Job | None:
        """The next job that may have something to compile, perhaps of these backends alone."""
        with self._lock:
            while self._calls and self._is_compiled(self._calls[0]):
                self._calls.popleft()
            for job in self._calls:
                if (backends is None or job.backend in backends) and not self._is_compiled(job):
                    self._calls.remove(job)
                    return job
            return None

    def take_round(self, helper: DeviceRunner, backends: Container[str]) -> _Round | None:
        """The next hazards to try. A helper keeps to the backends that it has imported, which may take seconds."""
        with self._lock:
            if not self._hazards:
                return None
            familiar = (index for index, job in enumerate(self._hazards) if job.backend in backends)
            self.rounds.append(_Round(self._hazards.pop(next(familiar, 0)), helper))
            return self.rounds[-1]

    def end_round(self, ended: _Round, *, failed: bool) -> None:
        """After a failure its assistants are stopped: they may hang on a trial that nobody needs."""
        with self._lock:
            self.rounds.remove(ended)
            for assistant in list(ended.assistants) if failed else ():
                assistant.stop()

    def take_part(self, assistant: DeviceRunner) -> tuple[_Round, int] | None:
        """The slow round that has had the least help, and the number of its next part."""
        with self._lock:
            slow = (each for each in self.rounds if each.helper.compiling_seconds > _SLOW_HAZARDS_SECONDS)
            chosen = min(slow, key=lambda each: each.parts_taken, default=None)
            if chosen is None or chosen.parts_taken == _PARTS:
                return None
            chosen.parts_taken += 1
            chosen.assistants.add(assistant)
            return chosen, chosen.parts_taken - 1

    def note(self, job: Job, row: Result) -> None:
        """Learns from a first call. One that had to import its compiler has no time, and tells nothing."""
        with self._lock:
            if row.compile_sec is None and row.status == "ok":
                return
            if (row.compile_sec or 0) < _SLOW_SECONDS:
                self._quick_calls[series_key(job)] += 1
            else:
                self._quick_calls[series_key(job)] = 0
                self._slow_calls += 1

    def _is_compiled(self, job: Job) -> bool:
        return self._quick_calls[series_key(job)] >= _TELLING_CALLS


class _Crew:
    """The device's own runner and its helpers, who start only when there is work enough."""

    def __init__(self, runner: DeviceRunner, share: DeviceShare, tasks: _Tasks, size: int) -> None:
        self._runner, self._share, self._tasks, self._size = runner, share, tasks, size
        self._outcomes: _Outcomes = {}

    def run(self) -> _Outcomes:
        """Returns once every helper has gone."""
        tasks = self._tasks
        with ThreadPoolExecutor(self._size) as threads:
            while not (tasks.has_hazards or tasks.is_compiling):
                if not (job := tasks.take_call()):
                    return {}
                self._prepare(self._runner, job)
            helping = [threads.submit(self._help) for _ in range(self._size)]
            while job := tasks.take_call():
                self._prepare(self._runner, job)
            # Meanwhile it imports and loads what it would otherwise wait for between timings.
            for job in tasks.warm_ups:
                if not all(helper.done() for helper in helping):
                    self._runner.prepare(job, self._share)
        for helper in helping:
            helper.result()
        return self._outcomes

    def _help(self) -> None:
        tasks, backends = self._tasks, set[str]()
        # A device may admit no further process.
        with contextlib.suppress(OpbenchError, Stopped), self._runner.helper() as helper:
            while True:
                if taken := tasks.take_round(helper, backends):
                    backends.add(taken.job.backend)
                    self._try_hazards(taken)
                elif job := tasks.take_call(None if tasks.is_compiling else backends):
                    backends.add(job.backend)
                    self._prepare(helper, job)
                elif part := tasks.take_part(helper):
                    helper.prepare(part[0].job, self._share, (part[1], _PARTS))
                    part[0].assistants.discard(helper)
                elif tasks.rounds:
                    time.sleep(_POLL_SECONDS)
                else:
                    return

    def _try_hazards(self, taken: _Round) -> None:
        outcomes: dict[str, HazardOutcome] = {}
        try:
            outcomes = self._prepare(taken.helper, taken.job)
        finally:
            failed = not outcomes or any(outcome.failure for outcome in outcomes.values())
            self._tasks.end_round(taken, failed=failed)
        # It may have met an assistant's half-written build. The lone worker then tries again, on warm caches.
        if not (taken.parts_taken and (failed or any(outcome.raised for outcome in outcomes.values()))):
            self._outcomes.setdefault(series_key(taken.job), {}).update(outcomes)

    def _prepare(self, runner: DeviceRunner, job: Job) -> dict[str, HazardOutcome]:
        row, outcomes = runner.prepare(job, self._share)
        self._tasks.note(job, row)
        return outcomes


def _without_hazards(job: Job) -> Job:
    return evolve(job, settings=evolve(job.settings, hazards=False))
