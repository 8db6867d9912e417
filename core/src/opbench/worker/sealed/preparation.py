"""Does the untimed part of many candidates' jobs at once: their starts, their compiling and their untimed cases.

Nothing is timed meanwhile. Each job is asked for afterwards as usual, so whatever is left undone here is done then.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opbench.model.job import Job
from opbench.model.keys import job_key
from opbench.model.result import Result
from opbench.worker.entrant import Announcer
from opbench.worker.platform import Platform
from opbench.worker.sealed.cell import JUDGE
from opbench.worker.sealed.cells import Cells, Owner, cells_of, owner_of
from opbench.worker.sealed.group import PREPARED, SealedGroup

_FEWEST_TOGETHER = 2
_RESERVED_CORES = 2
"""For the judge and the baselines."""


def prepare(groups: Sequence[Sequence[Job]], platform: Platform, folder: Path | None, announce: Announcer) -> None:
    """A thread takes each implementation through its jobs, in order."""
    turns: dict[Owner | None, list[tuple[SealedGroup, int]]] = defaultdict(list)
    for jobs in groups:
        group = SealedGroup(jobs, platform, folder, announce, report=lambda *_: None)
        for index, job in enumerate(jobs):
            turns[owner_of(job)].append((group, index))
    cells = cells_of(platform)
    cores = max(len(os.sched_getaffinity(0)) - _RESERVED_CORES, _FEWEST_TOGETHER)
    if (width := min(cores, cells.room, len(turns.keys() - {None}))) < _FEWEST_TOGETHER:
        return
    with JUDGE:
        cells.turn_to({jobs[0].op for jobs in groups})
        shortages = cells.shortages()
    with ThreadPoolExecutor(width + (None in turns), initializer=_enter_device, initargs=(platform,)) as pool:
        list(pool.map(lambda owner: _take_through(owner, turns[owner], cells, shortages), sorted(turns, key=bool)))
    with JUDGE:
        cells.await_quiet()
        platform.release_memory()


def _take_through(owner: Owner | None, turns: Sequence[tuple[SealedGroup, int]], cells: Cells, shortages: int) -> None:
    with JUDGE:
        cells.start([owner])
        left = len(turns)
        for group, index in turns:
            row = group.hear_beside_others(index)
            if cells.shortages() > shortages or (row and _lacked_memory(row)):
                break
            if row and row.status != "error":  # A library may give that too for want of memory.
                PREPARED.rows[job_key(row)] = row
                left -= 1
        cells.lost.pop(owner, None)  # It held for later cases, and must not for the earlier ones still to be timed.
        if owner and (not left or cells.has_tuned(owner)):
            cells.dismiss([owner])  # What it chose on a busy device must not be what is timed.
        if left:
            cells.start([owner])
        cells.dismiss_if_crowded(owner)


def _lacked_memory(row: Result) -> bool:
    """That may be another's fault, so the job is left to run alone."""
    return row.status == "oom" or (row.status == "crash" and "SIGKILL" in str(row.reason))


def _enter_device(platform: Platform) -> None:
    """The current device, and its context, are each thread's own."""
    if hasattr(platform.module, "set_device"):
        platform.module.set_device(platform.torch_device)
    platform.module.synchronize()
