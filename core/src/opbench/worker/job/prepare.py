"""What is done of a job ahead of its turn, beside other workers: a first call and the hazards, or all of a check."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

from attrs import evolve

from opbench.model.job import Job
from opbench.worker.check import memory
from opbench.worker.check.bound_call import Outputs
from opbench.worker.check.input_set import InputSet, InputSource
from opbench.worker.compare.timed_results import KnownGood
from opbench.worker.devices import torch_compile
from opbench.worker.hazards import cost
from opbench.worker.hazards.runner import compile_for_hazards, try_hazards
from opbench.worker.job.case_runner import CaseRunner, Step
from opbench.worker.job.job_state import JobContext, JobState, WorkerState, as_failure
from opbench.worker.job.local_target import LocalTarget
from opbench.worker.job.steps import STEPS

_SMALL_ELEMENTS = 2**27
_MODULES_OF_A_COMPILER = 50
_ALL_MEMORY = 2**60
_COPIES = 3
"""Of the inputs: a call's own, its outputs and its gradients."""
_COPIES_OF_A_CHECK = 24


def prepare(job: Job, worker: WorkerState, part: Sequence[int] | None, *, is_whole: bool, is_helper: bool) -> None:
    """Sends the hazards' outcome if it speaks for the run, and a row.

    With `is_whole` and an outcome, that is the untimed job's own row. Else only `compile_sec` means anything.
    With a `part`, which is its number and the count of parts, it only compiles for that share of the hazards.
    """
    job = job if is_whole else evolve(job, settings=evolve(job.settings, check_only=True, save=False))
    context, size = JobContext.of(job, worker, None, InputSource), 0

    def claim_inputs(_: CaseRunner) -> None:
        nonlocal size
        claimed.enter_context(worker.claims.memory(size := _draw(context)))

    def claim_check(_: CaseRunner) -> None:
        context.inputs.forget()  # They were drawn under a dispatch mode, which some operators notice.
        claimed.enter_context(worker.claims.memory(_COPIES_OF_A_CHECK * size))

    def call(case: CaseRunner) -> None:
        with worker.claims.memory(_COPIES * size * (1 if is_helper else 2)):
            _call(case, twice=not is_helper)

    def steps() -> Iterator[Step]:
        yield claim_inputs
        # A large case may not shrink, and then its truth needs the whole device or the host.
        if not job.settings.hazards or memory.is_large(size, worker.platform):
            yield call
        elif part:  # The round's own helper makes the first call.
            yield from (_build, lambda case: compile_for_hazards(case, *part))
        else:
            yield from (claim_check, *STEPS) if is_whole else (call, try_hazards)

    torch_compile.lift_limits()
    with worker.claims.shared(), contextlib.ExitStack() as claimed:
        CaseRunner(context, {0: job}, LocalTarget, worker.report).run(steps())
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


def _call(case: CaseRunner, *, twice: bool) -> None:
    inputs = case.context.draw(with_truth=False)
    for job in case.jobs():
        with job.attempt():
            started, modules = time.perf_counter(), len(sys.modules)
            job.target.build()
            with job.target.call(inputs, "guarded") as first:
                if len(sys.modules) - modules < _MODULES_OF_A_COMPILER:
                    job.compile_sec = time.perf_counter() - started
                if twice and job.context.op.checkable and not _is_steady(job, inputs, first):
                    job.judge(inputs, first)


def _is_steady(job: JobState, inputs: InputSet, first: Outputs) -> bool:
    """Whether a second call agrees. An autotuner may be wrong only at first, which the job's turn would miss."""
    known = KnownGood(first.named(), large=memory.is_large(memory.bytes_of(inputs.values), job.context.platform))
    with job.target.call(inputs, "guarded") as second:
        return known.matches(second.named())
