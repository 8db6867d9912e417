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
    with ThreadPoolExecutor(width + (None in turns), initializer=_enter_device, initargs=(platform,)) as pool:
        list(pool.map(lambda owner: _take_through(owner, turns[owner], cells), sorted(turns, key=bool)))
    with JUDGE:
        cells.await_quiet()
        platform.release_memory()


def _take_through(owner: Owner | None, turns: Sequence[tuple[SealedGroup, int]], cells: Cells) -> None:
    with JUDGE:
        cells.start([owner])
        unfinished = False
        for group, index in turns:
            row = group.hear_beside_others(index)
            if row and not _may_be_anothers_fault(row):
                PREPARED.rows[job_key(row)] = row
            else:
                unfinished = True
        cells.lost.pop(owner, None)  # It holds for later cases, and those have their rows.
        if owner and (not unfinished or cells.has_tuned(owner)):
            cells.dismiss([owner])  # What it chose on a busy device must not be what is timed.
        if unfinished:
            cells.start([owner])
        cells.dismiss_if_crowded(owner)


def _may_be_anothers_fault(row: Result) -> bool:
    """A lack of memory also shows as a library's error, or as a kill by the system."""
    return row.status in ("oom", "error") or (row.status == "crash" and "SIGKILL" in str(row.reason))


def _enter_device(platform: Platform) -> None:
    """The current device, and its context, are each thread's own."""
    if hasattr(platform.module, "set_device"):
        platform.module.set_device(platform.torch_device)
    platform.module.synchronize()
