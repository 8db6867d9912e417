"""One round of hazard trials, and what each outcome means for a row."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Sequence

from attrs import evolve

from opbench.authoring.op import Implementation, Op
from opbench.errors import BadInput, Unsupported
from opbench.model.hazards import HAZARDS, HOST_TRUTH, OF_THE_BACKWARD_PASS, HazardFailure, HazardOutcome
from opbench.model.identity import hashable
from opbench.model.job import Job
from opbench.model.parameters import format_case
from opbench.worker import catalogue
from opbench.worker.check import tensors
from opbench.worker.check.input_set import InputSet, Variation
from opbench.worker.devices import torch_compile
from opbench.worker.devices.interpreter_budget import OVER_BUDGET, at_most
from opbench.worker.hazards import cases, cost, long_ladder
from opbench.worker.hazards.backend import BackendOnTrial
from opbench.worker.hazards.cases import Params
from opbench.worker.hazards.conditions import Condition
from opbench.worker.hazards.table import OF_WARM_CODE, HazardTable, HazardTrial
from opbench.worker.job.case_runner import NewTarget
from opbench.worker.job.failures import JobFailed, shortages
from opbench.worker.job.job_state import JobContext, JobState, as_failure, declared_limits
from opbench.worker.job.local_target import LocalTarget
from opbench.worker.registry import ReferenceBuild

_MOST_ELEMENTS = {True: 2**21, False: 2**16}
"""By `Platform.asynchronous`: inputs of this size cost little more to check than the smallest do."""
_FEWEST_ELEMENTS = 128
_MOST_GROWTH = 2**26
"""The elements that a tensor of another case may have, beyond those of the job's own. A number may be an exponent."""
_LONGEST_LIMIT = 200
_ON_THE_HOST = Variation(truth_device="cpu", least_eps=2.0**-4)
"""Coarse, since the host's torch may sum more finely than the device's. The plain check has judged precision."""
_BY_TORCH = "torch: "
"""Marks a hazard while torch's own call is tried under it, so that a fault there counts against nobody."""
_ORDINARY_CALLS = ("held_result", "refilled", "repeated")
"""A backend cannot tell these from calls that it has taken, so raising is no refusal."""
_REFUSALS = ("unsupported", "error", "oom")
_NEEDS_NO_CONTRACT = "ownership"
"""The kind of hazard that binds even where a contract fixes the inputs."""


def meets_hazards(job: Job, op: Op) -> bool:
    """Whether a job is tried under hazards. torch fails none, but its row shows if one of the op's own is broken."""
    return bool(job.settings.hazards) and not (job.is_yardstick and job.backend == "torch" and not op.hazards)


class HazardRound:
    """One round of hazards for several backends, which share each trial's inputs and truth."""

    def __init__(self, context: JobContext, jobs: Sequence[JobState], new_target: NewTarget) -> None:
        self._context, self._op = context, context.op
        self._own = {**context.op.params, **context.job.case}
        self._backends = {job: BackendOnTrial(job.index, job.job, new_target) for job in jobs}
        self._outcomes = {job: HazardOutcome(case=context.job.case) for job in jobs}
        self._contexts: dict[Hashable, JobContext] = {}
        self._small: tuple[Params, InputSet] | None = None
        self._own_size = 0
        self.is_telling = True
        """False if the case was too small to speak for the op's others."""
        self._shortages = shortages(context.platform)
        self._saw_shortage = False
        self._over_budget: set[tuple[JobState, HazardTrial]] = set()

    @property
    def lacked_memory(self) -> bool:
        """Whether memory ran out on the way, so that a trial may have been left out or left undecided."""
        return self._saw_shortage or shortages(self._context.platform) > self._shortages

    def outcomes(self) -> dict[JobState, HazardOutcome]:
        """Runs every trial."""
        jobs, platform = list(self._backends), self._context.platform
        if meets_hazards(self._context.job, self._op):
            for job in jobs:
                self._declare_limits(job)
            refusing = self._try_all(self._small_case(_MOST_ELEMENTS[platform.asynchronous]), jobs)
            self._try_all(self._own, refusing)
        on_the_device = platform.asynchronous and platform.truth_device is None and not self._op.host_truth
        is_open = not all(outcome.failure for outcome in self._outcomes.values())
        if on_the_device and is_open and (params := self._small_case(_MOST_ELEMENTS[False], must_fit=True)):
            trial = HazardTrial(hazard=HOST_TRUTH, params=params, variation=_ON_THE_HOST)
            if not self._device_agrees(trial):
                self._try(trial, jobs)
        return self._outcomes

    def outcomes_when_warm(self) -> dict[JobState, HazardOutcome]:
        """Runs, on the jobs' own case, only the trials that a backend may begin to fail after many calls."""
        if (inputs := self._draw(self._own)) is not None:
            self._small, jobs = (self._own, inputs), list(self._backends)
            for hazard in (each for each in OF_WARM_CODE if self._is_wanted(each, jobs=jobs, is_small=False)):
                self._try(HazardTrial(hazard=hazard, params=self._own, condition=Condition(hazard)), jobs)
        return self._outcomes

    def rehearse(self, chosen: slice) -> None:
        """Runs some of the trials, whose outcome nobody reads."""
        self._try_all(
            self._small_case(_MOST_ELEMENTS[self._context.platform.asynchronous]), list(self._backends), chosen
        )

    def close(self) -> None:
        """Frees the backends, and all that was compiled or allocated for the hazards' shapes."""
        for backend in self._backends.values():
            backend.close()
        if len(self._contexts) > 1:
            torch_compile.forget_shapes()

    def _declare_limits(self, job: JobState) -> None:
        known = {*self._op.hazards, *HAZARDS}
        for name, why in declared_limits(job.implementation, job.case).items():
            if name in known or any(name == hazard.kind for hazard in HAZARDS.values()):
                if job.job.mode != "fwd" or name not in OF_THE_BACKWARD_PASS:
                    self._outcomes[job].limits[name] = f"declared: {why}"
            else:
                self._outcomes[job].failure = HazardFailure(
                    status="error", reason=f"its `limits` name an {BadInput.unknown('hazard', name, known)}"
                )

    def _small_case(self, most: int, *, must_fit: bool = False) -> Params | None:
        """The job's case, shrunk to `most` input elements. A tiny one gives way to the op's usual sizes."""
        self._context.worker.announce_hazard("smaller")
        own = self._context.draw(with_truth=False)
        own_size = self._own_size = _elements(own)
        is_empty = any(not tensor.numel() for tensor in tensors.tensors(own.values).values())
        is_tiny = is_empty or own_size < _FEWEST_ELEMENTS or cases.rows(self._op, self._own) == 1
        keeps_size = self._op.fixed_inputs or _is_among("smaller", self._op.ruled_out)
        if keeps_size or "smaller" in self._context.job.hazard_faults:
            self.is_telling = own_size >= _FEWEST_ELEMENTS or not self._op.fixed_inputs
            return None if must_fit and own_size > most else self._own
        tried: list[Params] = []
        for start in cases.ordinary_cases(self._op, self._own) if is_tiny else [self._own]:
            for params in cases.smaller_cases(self._op, start):
                if params not in tried:
                    tried.append(params)
                    inputs = None if params == self._own else self._draw(params, with_truth=False)
                    if (own_size if params == self._own else _elements(inputs) if inputs else most + 1) <= most:
                        return params
        return None if must_fit else self._own

    def _try_all(self, params: Params | None, jobs: Sequence[JobState], chosen: slice | None = None) -> list[JobState]:
        """Tries every hazard around one case, and gives the jobs whose backends refuse that case itself."""
        if not jobs or params is None:
            return []
        self._context.worker.announce_hazard("smaller")
        if (inputs := self._draw(params)) is None:
            return list(jobs)
        self._small = params, inputs
        refusing = (
            [] if params == self._own or chosen else self._try(HazardTrial(hazard="smaller", params=params), jobs)
        )
        jobs = [job for job in jobs if job not in refusing]
        is_small = _elements(inputs) <= _MOST_ELEMENTS[self._context.platform.asynchronous]
        draw = functools.partial(self._draw, with_truth=False)
        table = HazardTable(self._op, self._context.job.mode, self._context.platform, params, inputs, draw)
        tiled, too_large = False, dict[str, HazardTrial]()
        wanted = functools.partial(self._is_wanted, is_small=is_small)
        trials = table.trials(lambda hazard: wanted(hazard, jobs=_in_full(hazard, jobs)))
        for trial in list(trials)[chosen] if chosen else trials:
            if trial.only_if and (tiled or not self._torch_passes(trial.only_if)):
                continue
            if not trial.has_room:
                too_large[trial.hazard] = trial
                continue
            tiled |= trial.only_if is not None
            too_large.pop(trial.hazard, None)
            with self._context.worker.claims.memory(trial.memory):
                refused = self._try(trial, _in_full(trial.hazard, jobs))
            for narrower in trial.if_refused:
                self._try(narrower, refused)
        for trial in too_large.values():
            self._note_untried(trial, JobFailed("oom", "it needs a device with more memory"), jobs)
        interpreted = [job for job in jobs if _is_interpreted(job) and not (chosen or self._outcomes[job].failure)]
        for ragged in (True, False):
            alike = [job for job in interpreted if wanted("ragged", jobs=[job]) == ragged]
            if alike := [job for job in alike if wanted("long", jobs=[job])]:
                for job, dear in long_ladder.descend(table, alike, self._try_on_a_budget, ragged=ragged).items():
                    limits = self._outcomes[job].limits
                    said = f"not tried{','.join(map(self._detail, dear))}: {OVER_BUDGET}"
                    limits["long"] = f"{limits['long']}; {said}" if "long" in limits else said
        return refusing

    def _try_on_a_budget(self, trial: HazardTrial, jobs: Sequence[JobState]) -> dict[JobState, bool]:
        """`_try`, which also says of each job that gave no result whether the trial was too dear for it."""
        try:
            return {job: (job, trial) in self._over_budget for job in self._try(trial, jobs)}
        except Unsupported:  # The reference is interpreted too.
            return dict.fromkeys(jobs, True)

    def _is_wanted(self, hazard: str, *, jobs: Sequence[JobState], is_small: bool) -> bool:
        if _is_among(hazard, self._op.ruled_out) or all(_is_declared(hazard, job) for job in jobs):
            return False
        if not self._op.fixed_inputs or self._binds(hazard):
            return True
        # Outside a contract a kernel may well fault, so only what stays near its own case is tried, for its limits.
        return is_small and HAZARDS[hazard].kind != "size" and hazard not in ("far_offsets", "huge")

    def _binds(self, hazard: str) -> bool:
        return not self._op.fixed_inputs or hazard not in HAZARDS or HAZARDS[hazard].kind == _NEEDS_NO_CONTRACT

    def _try(self, trial: HazardTrial, jobs: Sequence[JobState]) -> list[JobState]:
        """Gives each job's backend one trial, and gives the jobs that refused it."""
        hazard = trial.hazard
        jobs = [job for job in jobs if not (self._outcomes[job].failure or _is_declared(hazard, job))]
        for job in [job for job in jobs if job.job.hazard_faults.get(hazard, ...) is None]:
            self._outcomes[job].limits[hazard] = "not tried: the op's own code did not survive it"
            jobs.remove(job)
        self._context.worker.announce_hazard(hazard)
        if not jobs or (inputs := self._inputs_of(trial, jobs)) is None:
            return []
        is_fair = functools.cache(lambda: self._torch_passes(trial, inputs))
        refused = [job for job in jobs if trial.involves and _is_declared(trial.involves, job)]
        for job in [job for job in jobs if job not in refused]:
            # Again, since torch's call may have come between.
            self._context.worker.announce_hazard(hazard, self._detail(trial))
            fault = job.job.hazard_faults.get(hazard)
            failure = (
                JobFailed(fault.status, fault.reason) if fault else self._attempt(self._backends[job], trial, inputs)
            )
            if failure is None:
                continue
            if failure.status in _REFUSALS:
                refused.append(job)
            if trial.steps and str(failure) == OVER_BUDGET:
                self._over_budget.add((job, trial))
            else:
                self._record(job, trial, failure, is_fair)
        for harder in trial.if_right:
            self._try(harder, [job for job in jobs if job not in refused])
        return refused

    def _record(self, job: JobState, trial: HazardTrial, failure: JobFailed, is_fair: Callable[[], bool]) -> None:
        """Makes a failed trial the job's failure, one of its limits, or nothing if the trial was not a valid call."""
        hazard, outcome = trial.hazard, self._outcomes[job]
        detail = fault.trial if (fault := job.job.hazard_faults.get(hazard)) else self._detail(trial)
        said = f"{detail}: {str(failure).splitlines()[0][:_LONGEST_LIMIT]}"
        outcome.raised |= failure.status == "error"
        if failure.is_the_judges:  # The hazard was neither passed nor failed, so the job has no verdict.
            outcome.failure = HazardFailure(**failure.fields)
            return
        if failure.is_the_ops_own and failure.status != "oom" and is_fair():
            failure = JobFailed("mismatch", str(failure))  # The op's check raises on this result, and not on torch's.
        if failure.is_the_ops_own:
            self._note_untried(trial, failure, [job])
        elif failure.status == "oom" or (failure.status in _REFUSALS and hazard not in _ORDINARY_CALLS):
            is_own_limit = hazard not in ("smaller", HOST_TRUTH) and not trial.involves
            if is_own_limit and (not _is_among(hazard, ["size"]) or is_fair()):
                how = "not tried for lack of memory" if failure.status == "oom" else "refused"
                outcome.limits.setdefault(hazard, how + said)
        elif not self._binds(hazard) or _is_among(hazard, job.implementation.outside_contract):
            if is_fair():
                outcome.limits[hazard] = f"wrong outside its contract{said}"
        elif hazard != HOST_TRUTH and (job.job.backend == "torch" or not is_fair()):
            how = "where torch fails too" if self._torch_backends(trial) else "with no torch call to compare"
            outcome.limits[hazard] = f"wrong, {how}{said}"
        else:
            failure = JobFailed("error", str(failure)) if failure.status == "unsupported" else failure
            reason = f"{self._description(hazard)}{detail}: {failure}"
            outcome.failure = HazardFailure(**failure.reworded(reason, hazard=hazard).fields)

    def _note_untried(self, trial: HazardTrial, failure: JobFailed, jobs: Sequence[JobState]) -> None:
        """The op's own code failed. For another size, that only means that the op does not allow it."""
        for outcome in [self._outcomes[job] for job in jobs]:
            if trial.hazard in self._op.hazards and failure.status == "error":
                reason = f"{self._description(trial.hazard)}: {failure}"
                outcome.failure = HazardFailure(**failure.reworded(reason).fields)
            elif trial.hazard != HOST_TRUTH and not _is_among(trial.hazard, ["size"]):
                outcome.limits.setdefault(trial.hazard, f"not tried: {str(failure).splitlines()[0][:_LONGEST_LIMIT]}")

    def _attempt(self, backend: BackendOnTrial, trial: HazardTrial, inputs: InputSet) -> JobFailed | None:
        try:
            context = self._context_of(trial.built_for or trial.params)
        except BadInput:
            return None
        failure = backend.attempt(context, trial, inputs)
        self._saw_shortage |= bool(failure and failure.status == "oom")
        return failure

    def _device_agrees(self, trial: HazardTrial) -> bool:
        """Whether the host confirms all that the plain check took from the device: the truth, and torch's results."""
        if not self._torch_backends(trial) or any(HOST_TRUTH in job.job.hazard_faults for job in self._backends):
            return False
        self._context.worker.announce_hazard(HOST_TRUTH)
        if (on_host := self._inputs_of(trial)) is None or not self._torch_passes(trial, on_host):
            return False
        try:
            with self._context.own_code():
                return on_host.reference.confirms(on_host.with_new_truth(truth_device=None).reference)
        except Exception as error:
            as_failure(error, self._context.platform)  # It raises if the device is lost.
            return False

    def _torch_passes(self, trial: HazardTrial, inputs: InputSet | None = None) -> bool:
        """Whether torch's own call is right under a trial."""
        job = evolve(self._context.job, backend="torch", candidate=None, config={}, trusted=True)
        if not (backends := self._torch_backends(trial)):
            # Nothing shows that hard values can be computed at this precision, or that the op treats rows alike.
            return not _is_among(trial.hazard, ["values", "huge", "long"])
        self._context.worker.announce_hazard(_BY_TORCH + trial.hazard)
        if self._kills_torch(trial.hazard) or (inputs := inputs or self._inputs_of(trial)) is None:
            return False
        for implementation in backends:
            if _is_among(trial.hazard, declared_limits(implementation, inputs.case)):
                return False
            with contextlib.closing(BackendOnTrial(None, job, LocalTarget, implementation)) as backend:
                # Lacking memory for a huge case says nothing against it: torch has passed the same on a few rows.
                if (failure := self._attempt(backend, trial, inputs)) and not (
                    trial.only_if and failure.status == "oom"
                ):
                    return False
        return True

    def _torch_backends(self, trial: HazardTrial) -> list[Implementation]:
        """The op's `torch` backend, or else its reference. Both must pass hard values for those to be fair."""
        backends = list(filter(None, [self._context.inputs.torch_backend]))
        if self._op.reference and (not backends or _is_among(trial.hazard, ["values", HOST_TRUTH])):
            backends.append(Implementation(op=self._op.name, backend="torch", build=ReferenceBuild(self._op.reference)))
        return backends

    def _kills_torch(self, hazard: str) -> bool:
        """Whether an earlier worker died of torch's call under a hazard."""
        jobs = [state.job for state in self._backends]
        return any(
            _BY_TORCH + hazard in job.hazard_faults or (job.backend == "torch" and hazard in job.hazard_faults)
            for job in jobs
        )

    def _inputs_of(self, trial: HazardTrial, jobs: Sequence[JobState] = ()) -> InputSet | None:
        """`None` if the trial changes nothing, or if the op fails on it, which the rows of `jobs` then say."""
        if self._small and trial.variation is None and trial.params == self._small[0]:
            return self._small[1]
        with at_most(trial.steps) if trial.steps else contextlib.nullcontext():
            return self._draw(trial.params, trial.variation, failed=lambda why: self._note_untried(trial, why, jobs))

    def _draw(
        self,
        params: Params,
        variation: Variation | None = None,
        *,
        with_truth: bool = True,
        failed: Callable[[JobFailed], None] = lambda _: None,
    ) -> InputSet | None:
        """The inputs of a case, or `None` if the op does not allow it or the variation changes nothing."""
        try:
            settings = self._context.job.settings
            is_drawn = params == self._own and variation is None and not (settings.inputs or settings.strides)
            context = self._context if is_drawn else self._context_of(params)
            if params != self._own and not (self._small and params == self._small[0]):
                with cost.no_tensor_past(self._own_size + _MOST_GROWTH):
                    context.draw(with_truth=False)
            inputs = context.draw(with_truth=with_truth, variation=variation)
        except (Exception, SystemExit) as error:
            failed(failure := as_failure(error, self._context.platform))  # It raises if the device is lost.
            self._saw_shortage |= failure.status == "oom"
            return None
        return inputs if inputs.is_varied or variation is None else None

    def _context_of(self, params: Params) -> JobContext:
        if (key := hashable(params)) not in self._contexts:
            settings = evolve(self._context.job.settings, check_only=True, save=False, inputs=None, strides=None)
            job = evolve(self._context.job, case=catalogue.resolve(self._op, params), settings=settings)
            self._contexts[key] = self._context.for_job(job)
        return self._contexts[key]

    def _description(self, hazard: str) -> str:
        if hazard == HOST_TRUTH:
            return "against a truth that the host computed"
        return HAZARDS[hazard].description if hazard in HAZARDS else f"on the op's own hazard {hazard}"

    def _detail(self, trial: HazardTrial) -> str:
        differing = {
            name: value for name, value in (trial.built_for or trial.params).items() if value != self._own.get(name)
        }
        return f" ({', '.join(parts)})" if (parts := [*filter(None, [trial.detail, format_case(differing)])]) else ""


def _in_full(hazard: str, jobs: Sequence[JobState]) -> list[JobState]:
    """The jobs that get the table's trials of a hazard. An interpreter has no races, and its own trials of `long`."""
    return [job for job in jobs if not (_is_interpreted(job) and hazard in ("long", "repeated"))]


def _is_interpreted(job: JobState) -> bool:
    return job.why_untimed == "interpreted"


def _is_declared(hazard: str, job: JobState) -> bool:
    return _is_among(hazard, declared_limits(job.implementation, job.case))


def _is_among(hazard: str, names: Collection[str]) -> bool:
    """Whether a hazard is named, itself or by its kind."""
    return hazard in names or (hazard in HAZARDS and HAZARDS[hazard].kind in names)


def _elements(inputs: InputSet) -> int:
    return sum(tensor.numel() for tensor in tensors.tensors(inputs.values).values())
