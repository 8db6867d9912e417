"""The step that tries hazards: once for all the jobs that a round speaks for."""

import contextlib
import hashlib
import json

from attrs import asdict, evolve

from opbench.authoring.platform import Platform
from opbench.model.codec import plain, to_json
from opbench.model.hazards import HazardOutcome
from opbench.model.job import Job
from opbench.model.parameters import format_case
from opbench.model.settings import Role, unusual_settings
from opbench.worker.check.input_set import InputSource
from opbench.worker.devices import torch_compile
from opbench.worker.hazards import cases
from opbench.worker.hazards.round import HazardRound, meets_hazards
from opbench.worker.job.case_runner import CaseRunner
from opbench.worker.job.failures import JobFailed
from opbench.worker.job.job_state import JobState, declared_limits
from opbench.worker.registry import registry


def try_hazards(case: CaseRunner) -> None:
    """Tries the hazards on each backend that has not had them in this run, and gives every job its outcome."""
    context, worker = case.context, case.context.worker
    if not context.op.checkable:
        return
    torch_compile.lift_limits()
    for job in case.jobs():
        job.close()  # Hazards build the backend afresh, and need the memory.
        job.flags += () if meets_hazards(job.job, context.op) else ("no_hazards",)
    keys = {job: hazard_key(job.job, context.platform) for job in case.jobs()}
    outcomes = {job: job.job.hazard_outcomes.get(key) or worker.hazard_outcomes.get(key) for job, key in keys.items()}
    known = {job: outcome for job, outcome in outcomes.items() if outcome is not None}
    if waiting := [job for job in outcomes if job not in known]:
        with contextlib.closing(HazardRound(context, waiting, case.new_target)) as run, torch_compile.without_tuning():
            outcomes |= (found := run.outcomes())
        worker.announce_hazard(None)  # Not after a fault, which the parent must lay on the hazard.
        worker.doubtful_hazards |= {keys[job] for job in waiting if run.lacked_memory or found[job].raised}
        for job in waiting if run.is_telling else ():
            worker.keep_hazard_outcome(job, keys[job], found[job], lacked_memory=run.lacked_memory)
    # Code that may cheat could have been honest only until it was timed.
    if timed := [job for job, outcome in known.items() if _is_untrusted_and_timed(job) and not outcome.failure]:
        with contextlib.closing(HazardRound(context, timed, case.new_target)) as run:
            for job, later in run.outcomes_when_warm().items():
                outcomes[job] = evolve(later, limits=later.limits | known[job].limits)
        worker.announce_hazard(None)
    for job, outcome in outcomes.items():
        assert outcome is not None
        job.limits = outcome.limits
        if outcome.failure:
            fields = asdict(outcome.failure, recurse=False)
            reason = _with_origin(fields.pop("reason"), outcome, job.job)
            job.fail(JobFailed(fields.pop("status"), reason, fields.pop("reason_code"), **fields))


def _with_origin(reason: str, outcome: HazardOutcome, job: Job) -> str:
    """A reason that was found on another case says so, since it names only what the trial changed of that."""
    other = format_case({name: value for name, value in outcome.case.items() if value != job.case.get(name)})
    return f"{reason}\nThe trial was derived from the case with {other}." if other else reason


def _is_untrusted_and_timed(state: JobState) -> bool:
    job = state.job
    return bool(job.settings.sealed and job.settings.hazards and not job.trusted and state.timing)


def compile_for_hazards(case: CaseRunner, part: int, parts: int) -> None:
    """Makes a part of the trials, for what they compile. It goes backwards, towards the worker that tries them all."""
    jobs = list(case.jobs())
    for job in jobs:
        job.close()
    with contextlib.closing(HazardRound(case.context, jobs, case.new_target)) as run, torch_compile.without_tuning():
        run.rehearse(slice(-1 - part, None, -parts))
    case.context.worker.announce_hazard(None)


def hazard_key(job: Job, platform: Platform) -> str:
    """Equal for the jobs that one round of hazards speaks for."""
    known = registry(job.sources)
    op, implementation = known.op(job.op), known.implementation(job.op, job.backend, job.candidate)
    case = InputSource(op, job, platform).new_case()
    computation = cases.variant_of(op, {**op.params, **job.case}), job.case.get("dtype"), job.mode
    checking = unusual_settings(job.settings, Role.CHECKING) | {"inputs": None, "strides": None, "save": None}
    checking["hazards"] = meets_hazards(job, op)
    declared = sorted(declared_limits(implementation, case))
    key = [job.op, job.backend, job.candidate, job.config, to_json(job.sources), computation, checking, declared]
    return hashlib.sha256(json.dumps(plain(key), sort_keys=True).encode()).hexdigest()
