"""The `local` executor: a thread and a worker for each of this machine's devices, fed from one queue."""

import contextlib
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from opbench.engine.ahead import WorkAhead
from opbench.engine.batches import Batch, batches_of, parts_of, stages_of
from opbench.engine.device_runner import DeviceRunner
from opbench.engine.judge_team import JudgeTeam
from opbench.engine.rounds import run_rounds
from opbench.engine.worker_client import WorkerProcess
from opbench.errors import OpbenchError
from opbench.files.locks import Abandoned, device_lock, is_locked
from opbench.files.peaks import stored_peaks
from opbench.logs import log
from opbench.model.device import Environment, Peaks, candidates_at_once
from opbench.model.job import Job
from opbench.model.result import Result

Event = Environment | Sequence[Result]


class DevicePool:
    """The runners of this machine's devices. Between calls they keep their workers, but not their locks."""

    def __init__(self) -> None:
        self._idle: dict[tuple[str, str], JudgeTeam] = {}
        self._keeps_helpers = False
        self._early: WorkerProcess | None = None

    def start_worker(self, function: str, arguments: dict[str, Any]) -> None:
        """Has the next new runner's worker start now, and call a function while it has no device."""
        if not (self._early or self._idle):
            self._early = WorkerProcess()
            self._early.send(request="call", function=function, arguments=arguments)

    @contextlib.contextmanager
    def keeping_helpers(self) -> Iterator[None]:
        """Within it, helpers stay from one run to the next."""
        self._keeps_helpers = True
        try:
            yield
        finally:
            self._keeps_helpers = False
            for runner in list(self._idle.values()):
                runner.dismiss_helpers()

    def run(self, groups: Sequence[Sequence[Job]], folder: Path | None) -> Generator[Event, None, None]:
        """Yields each device's environment, then the rows of each group as it ends."""
        runnable: dict[tuple[str, ...], list[Sequence[Job]]] = defaultdict(list)
        for group in groups:
            if all(job.unsupported for job in group):
                yield [job.unsupported_result() for job in group]
            else:
                runnable[group[0].device_ids].append(group)
        waiting = {device_ids: deque(batches_of(theirs)) for device_ids, theirs in runnable.items()}

        events: queue.SimpleQueue[Event | BaseException | None] = queue.SimpleQueue()
        ended = threading.Event()
        runners, threads, ahead = {}, [], WorkAhead()
        for device_id in dict.fromkeys(device_id for device_ids in waiting for device_id in device_ids):
            queues = [batches for device_ids, batches in waiting.items() if device_id in device_ids]
            jobs = [job for batches in queues for batch in batches for group in batch for job in group]
            key = jobs[0].platform, device_id
            runners[key] = runner = self._idle.pop(key, None) or self._new_runner(*key, spawn=jobs[0].spawn)
            runner.begin(jobs, folder)
            runner.keeps_helpers = self._keeps_helpers
            arguments = runner, jobs, queues, events, ended, ahead
            threads.append(threading.Thread(target=_drive, args=arguments, daemon=True))
        try:
            for thread in threads:
                thread.start()
            for _ in threads:
                while (event := events.get()) is not None:
                    if isinstance(event, BaseException):
                        raise event
                    yield event
        except BaseException:
            ended.set()
            for runner in runners.values():
                runner.stop()
            raise
        for key, runner in runners.items():
            if not self._keeps_helpers:  # It may have begun during another thread's tuning.
                runner.dismiss_helpers()
            if self._idle.setdefault(key, runner) is not runner:  # Another thread's call has left one.
                _close(runner)

    def close(self) -> None:
        """Ends the idle workers."""
        while self._idle:
            _close(self._idle.popitem()[1])
        if self._early:
            self._early.close()
        self._early = None

    def _new_runner(self, platform: str, device_id: str, *, spawn: bool) -> JudgeTeam:
        runner, early, self._early = JudgeTeam(platform, device_id, spawn=spawn), self._early, None
        if early:
            with contextlib.suppress(OpbenchError):
                early.answer_to("call")
                runner.early_worker = early if not spawn and early.admit(()) else None
            if not runner.early_worker:
                early.close()
        return runner


def _close(runner: JudgeTeam) -> None:
    runner.dismiss_helpers()
    runner.dismiss_partners()
    runner.close()


def _drive(
    runner: JudgeTeam,
    jobs: list[Job],
    queues: list[deque[Batch]],
    events: queue.SimpleQueue[Event | BaseException | None],
    ended: threading.Event,
    ahead: WorkAhead,
) -> None:
    try:
        device = runner.environment().device
        if is_locked(device):
            _close(runner)  # A waiting worker would hold memory that the device's user may need.
        with contextlib.suppress(Abandoned), device_lock(device, wanted=lambda: any(queues) and not ended.is_set()):
            events.put(environment_with_peaks(runner, jobs))
            ahead.do_once(runner, jobs)
            for batches in queues:
                while batch := _take(batches):
                    for rows in _run_batch(runner, batch, candidates_at_once(device)):
                        events.put(rows)
            runner.release()
    except BaseException as error:
        runner.dismiss_partners()
        runner.close()
        events.put(error)
    finally:
        events.put(None)


def _run_batch(runner: JudgeTeam, batch: Batch, most_candidates: int) -> Iterator[list[Result]]:
    for number, part in enumerate(parts_of(batch, most_candidates)):
        if number:
            runner.release()  # The last part's processes would keep their room while their op is being judged.
        for stage in stages_of(part):
            yield from run_rounds(runner, stage)


def environment_with_peaks(runner: DeviceRunner, jobs: Iterable[Job]) -> Environment:
    """The device's environment. Its peaks are measured first if these jobs need them and none are stored."""
    environment = runner.environment()
    device = environment.device
    peaks = stored_peaks(device)
    if any(map(_needs_measured_peaks, jobs)) and (peaks is None or (peaks.provisional and not runner.ask("contended"))):
        log.info("measuring the peaks of {device}, once", device=device.name)
        try:
            peaks = runner.measure_peaks(device)
        except OpbenchError as error:
            log.warning("shares of peak are left out, since the peaks could not be measured: {error}", error=error)
    return evolve(environment, peaks=peaks or Peaks(cache_bytes=device.cache_bytes))


def _needs_measured_peaks(job: Job) -> bool:
    settings = job.settings
    return not (job.unsupported or settings.check_only or (settings.peak_flops and settings.peak_bw))


def _take(batches: deque[Batch]) -> Batch | None:
    try:
        return batches.popleft()
    except IndexError:  # Another device took the last.
        return None
