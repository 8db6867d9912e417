"""Sealed processes that start before their candidate is known, since opening a device takes longer than compiling."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from opbench.model.job import Job
from opbench.processes.scratch import Scratch
from opbench.worker.registry import registry
from opbench.worker.sealed.judge.access import own_code
from opbench.worker.sealed.judge.process import SealedProcess

_COPY_FOLDER = "source"


def only_file(job: Job) -> str | None:
    """The file of a job's backend, if a confined process needs no more than a copy of that."""
    source = registry(job.sources).supplied_implementations[job.op][job.backend, job.candidate].source
    if source is None or source.payload or len(source.files) != 1 or job.settings.confined is False:
        return None
    file = source.files[0]
    return file if not own_code(job).may_use_ops and os.path.abspath(file) == file and os.path.isfile(file) else None


class Spares:
    """The processes for one future candidate, which share a new scratch folder.

    Landlock must confine them before the driver starts its threads, so they can be granted no file later. The
    candidate's file is copied to them.

    Args:
        count: How many to start.
        start: Starts one that is confined to no code, from its folder and its lane.
    """

    def __init__(self, count: int, start: Callable[[Scratch, int], SealedProcess]) -> None:
        self.scratch = Scratch()
        self.processes = [start(self.scratch, lane) for lane in range(count)]

    def would_see_too_much(self, job: Job) -> bool:
        """Whether a file that is to be hidden from the job lies within one of the libraries that they can read."""
        confinement = self.processes[0].confinement
        assert confinement is not None
        libraries = tuple(os.path.join(path, "") for path in confinement.readable)
        return any(os.path.join(os.path.realpath(path), "").startswith(libraries) for path in own_code(job).hidden)

    def give(self, file: str) -> None:
        """Makes them the processes of this file. The copy's path ends in the file's, so tracebacks still name it."""
        folder = self.scratch.path / _COPY_FOLDER
        copy = Path(f"{folder}{file}")
        copy.parent.mkdir(parents=True)
        shutil.copyfile(file, copy)
        for process in self.processes:
            process.use_copy(file, folder)
