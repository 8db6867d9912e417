"""Compiles a run's backends, and tries their hazards, on spare cores before anything is timed.

The helpers leave compilers' caches, the hazards' outcomes, and the rows of untimed jobs that did not fail. Every other
job is then run as usual, by a worker that has the device to itself, so whatever is left undone or goes wrong here is
done again there.
"""

import contextlib
import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from opbench.engine.ahead_tasks import PARTS, Round, Tasks, implementation_key
from opbench.engine.device_runner import DeviceRunner, Stopped, call_key, series_key
from opbench.engine.device_share import DeviceShare
from opbench.errors import OpbenchError
from opbench.model.hazards import HazardOutcome
from opbench.model.identity import grouped
from opbench.model.job import Job
from opbench.model.result import Result
from opbench.processes.tools import usable_cores

_MOST_HELPERS = 15
_FEWEST_JOBS = 4
"""With fewer, starting helpers takes longer than the work."""
_POLL_SECONDS = 0.05
_START_SECONDS = 0.1
"""A driver shares its time among the processes that it is admitting, so those that start together are all late."""
_LONG_ROUND_SECONDS = 9
"""A round of this age may be the last to end, so its parts go before the first calls of other cases."""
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
    fewest = 1 if runner.idle_helpers else _FEWEST_JOBS
    if len(jobs) < fewest or (cores := usable_cores()) < 2 or not (free := runner.ask("free_memory")):
        return {}
    room = min(free // _DEVICE_BYTES, psutil.virtual_memory().available // _HOST_BYTES) // 2
    if not (helpers := min(cores - 1, _MOST_HELPERS, len(jobs) * PARTS, room)):
        return {}
    with_hazards = [job for job in jobs if job.settings.hazards]
    keys = runner.ask("hazard_keys", jobs=with_hazards)
    firsts = [same[0][1] for same in grouped(zip(keys, with_hazards, strict=True), lambda pair: pair[0]).values()]
    share = DeviceShare(int(_CLAIMABLE_SHARE * free) - helpers * _DEVICE_BYTES)
    jobs = [job for job in jobs if call_key(job) not in runner.compiled]
    is_untimed = all(job.settings.check_only and not job.settings.save for job in firsts)
    are_whole = is_untimed and len(set(map(implementation_key, firsts))) > helpers
    tasks = Tasks(jobs, firsts if len(firsts) >= fewest else [], are_whole=are_whole, are_kept=runner.keeps_helpers)
    return _Crew(runner, share, tasks, helpers).run()


class _Crew:
    """The device's own runner and its helpers, who start only when there is work enough."""

    def __init__(self, runner: DeviceRunner, share: DeviceShare, tasks: Tasks, size: int) -> None:
        self._runner, self._share, self._tasks, self._size = runner, share, tasks, size
        self._outcomes: _Outcomes = {}
        self._sound_rows: dict[int, Result] = {}

    def run(self) -> _Outcomes:
        """Returns once every helper has gone."""
        tasks = self._tasks
        with ThreadPoolExecutor(self._size) as threads:
            while not (tasks.has_hazards or tasks.is_compiling):
                if not (job := tasks.take_call()):
                    return {}
                self._prepare(self._runner, job)
            ready = len(self._runner.idle_helpers)
            helping = [threads.submit(self._help, max(number - ready, 0)) for number in range(self._size)]
            while job := tasks.take_call():
                self._prepare(self._runner, job)
            # Meanwhile it imports and loads what it would otherwise wait for between timings.
            for job in tasks.warm_ups:
                if not all(helper.done() for helper in helping):
                    self._runner.prepare(job, self._share)
        for helper in helping:
            helper.result()
        # After a failure all of a backend's jobs run again, since an earlier one may have caused it.
        for jobs in tasks.whole_chains:
            if all(id(job) in self._sound_rows for job in jobs):
                self._runner.done_ahead |= {id(job): self._sound_rows[id(job)] for job in jobs}
        return self._outcomes

    def _help(self, place_in_line: int) -> None:
        time.sleep(place_in_line * _START_SECONDS)
        tasks, backends = self._tasks, set[str]()
        # A device may admit no further process.
        with contextlib.suppress(OpbenchError, Stopped), self._runner.helper() as helper:
            while True:
                # What may be slow comes first, so that quick work fills the end.
                if taken := tasks.take_round(helper, backends, only_new=True):
                    backends.add(taken.job.backend)
                    self._try_hazards(taken)
                elif part := tasks.take_part(helper, older_than=_LONG_ROUND_SECONDS):
                    backends.add(part[0].job.backend)
                    self._assist(helper, *part)
                elif job := tasks.take_call(None if tasks.is_compiling else backends):
                    backends.add(job.backend)
                    self._prepare(helper, job)
                elif part := tasks.take_part(helper):
                    backends.add(part[0].job.backend)
                    self._assist(helper, *part)
                elif taken := tasks.take_round(helper, backends, only_new=False):
                    backends.add(taken.job.backend)
                    self._try_hazards(taken)
                elif tasks.may_have_more:
                    time.sleep(_POLL_SECONDS)
                else:
                    return

    def _assist(self, helper: DeviceRunner, helped: Round, part: int) -> None:
        helper.prepare(helped.job, self._share, (part, PARTS))
        self._tasks.end_part(helped, helper)

    def _try_hazards(self, taken: Round) -> None:
        outcomes: dict[str, HazardOutcome] = {}
        try:
            row, outcomes = self._prepare(taken.helper, taken.job, is_whole=self._tasks.are_whole)
        finally:
            failed = not outcomes or any(outcome.failure for outcome in outcomes.values())
            self._tasks.end_round(taken, failed=failed)
        # It may have met an assistant's half-written build. The lone worker then tries again, on warm caches.
        if not (taken.parts_taken and (failed or any(outcome.raised for outcome in outcomes.values()))):
            self._outcomes.setdefault(series_key(taken.job), {}).update(outcomes)
            # A large case's truth may have been weakened by the neighbours' use of memory.
            is_sound = row.status == "unsupported" or (row.status == "ok" and outcomes and "truth" not in row.extra)
            if is_sound:
                self._sound_rows[id(taken.job)] = row

    def _prepare(
        self, runner: DeviceRunner, job: Job, *, is_whole: bool = False
    ) -> tuple[Result, dict[str, HazardOutcome]]:
        row = None
        try:
            row, outcomes = runner.prepare(job, self._share, is_whole=is_whole)
        finally:
            self._tasks.note(job, row)
        return row, outcomes
