"""What is done of a job ahead of its turn, beside other workers: a first call, which compiles, and the hazards."""

import contextlib
import sys
import time
from collections.abc import Sequence

from attrs import evolve

from opbench.model.job import Job
from opbench.worker.check import memory
from opbench.worker.check.input_set import InputSource
from opbench.worker.devices import torch_compile
from opbench.worker.hazards import cost
from opbench.worker.hazards.runner import compile_for_hazards, try_hazards
from opbench.worker.job.case_runner import CaseRunner
from opbench.worker.job.job_state import JobContext, WorkerState, as_failure
from opbench.worker.job.local_target import LocalTarget

_SMALL_ELEMENTS = 2**27
_MODULES_OF_A_COMPILER = 50
_ALL_MEMORY = 2**60
_COPIES = 3
"""Of the inputs: the call's own, its outputs and its gradients."""


def prepare(job: Job, worker: WorkerState, part: Sequence[int] | None = None) -> None:
    """Sends a row whose `compile_sec` alone means anything, and the hazards' outcome if it speaks for the run.

    With a `part`, which is its number and the count of parts, it only compiles for that share of the hazards.
    """
    job = evolve(job, settings=evolve(job.settings, check_only=True, save=False))
    torch_compile.lift_limits()
    with worker.claims.shared(), contextlib.ExitStack() as claimed:

        def call_once(case: CaseRunner) -> None:
            claimed.enter_context(worker.claims.memory(size := _draw(case.context)))
            with worker.claims.memory(_COPIES * size):
                _build(case) if part else _call(case)  # The round's own helper makes the call.

        def hazards(case: CaseRunner) -> None:
            # A large case may not shrink, and then its truth needs the whole device or the host.
            if not memory.is_large(memory.bytes_of(case.context.draw(with_truth=False).values), worker.platform):
                compile_for_hazards(case, *part) if part else try_hazards(case)

        steps = (call_once, hazards) if job.settings.hazards else (call_once,)
        CaseRunner(JobContext.of(job, worker, None, InputSource), {0: job}, LocalTarget, worker.report).run(steps)
    torch_compile.forget_shapes()


def _draw(context: JobContext) -> int:
    """Draws the inputs, and gives their bytes. Large ones are drawn by one worker at a time: they may fill the host."""
    try:
        with cost.no_tensor_past(_SMALL_ELEMENTS):
            inputs = context.draw(with_truth=False)
    except Exception as error:
        as_failure(error, context.platform)  # It raises if the device is lost.
        with context.worker.claims.memory(_ALL_MEMORY):
            inputs = context.draw(with_truth=False)
    return memory.bytes_of(inputs.values)


def _build(case: CaseRunner) -> None:
    for job in case.jobs():
        with job.attempt():
            job.target.build()


def _call(case: CaseRunner) -> None:
    inputs = case.context.draw(with_truth=False)
    for job in case.jobs():
        with job.attempt():
            started, modules = time.perf_counter(), len(sys.modules)
            job.target.build()
            with job.target.call(inputs, "guarded"):
                if len(sys.modules) - modules < _MODULES_OF_A_COMPILER:
                    job.compile_sec = time.perf_counter() - started
