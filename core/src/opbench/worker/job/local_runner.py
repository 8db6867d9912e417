"""Runs jobs that are not sealed."""

import functools
from collections.abc import Sequence
from pathlib import Path

from opbench.model.identity import comparable_key
from opbench.model.job import Job
from opbench.worker.check.bound_call import ArgumentRoles
from opbench.worker.check.input_set import InputSource
from opbench.worker.devices import torch_compile
from opbench.worker.job.case_runner import CaseRunner
from opbench.worker.job.job_state import JobContext, WorkerState
from opbench.worker.job.local_target import LocalTarget
from opbench.worker.job.shared_inputs import SharedInputs
from opbench.worker.job.steps import SCREENING_STEPS, steps_for


def run_locally(jobs: Sequence[Job], worker: WorkerState, folder: Path | None) -> None:
    """Takes the jobs of one case through the steps together, in this process."""
    context = JobContext.of(jobs[0], worker, folder, InputSource)
    shared = SharedInputs(ArgumentRoles.of(context.op), worker.platform) if len(jobs) > 1 else None
    torch_compile.start_case(comparable_key(context.job))
    new_target = functools.partial(LocalTarget, shared=shared)
    steps = SCREENING_STEPS if all(job.screening for job in jobs) else steps_for(worker.probe)
    CaseRunner(context, dict(enumerate(jobs)), new_target, worker.report).run(steps)
