"""Runs a backend in the worker's own process, beside its rivals."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from opbench.model.result import Timing
from opbench.worker.check import tensors
from opbench.worker.check.bound_call import (
    ArgumentRoles,
    BoundCall,
    Outputs,
    check_arguments,
    configured,
    own_gradient,
)
from opbench.worker.check.input_set import InputSet
from opbench.worker.compare.timed_results import KnownGood
from opbench.worker.devices import torch_flags
from opbench.worker.hazards.conditions import Condition
from opbench.worker.job.extension_builds import building_in, extension_folder, remove_stale_locks
from opbench.worker.job.failures import failure_of
from opbench.worker.job.job_state import JobState, declared_limits
from opbench.worker.job.shared_inputs import SharedInputs
from opbench.worker.job.target import CallKind, Target
from opbench.worker.job.untimed_calls import UntimedCalls
from opbench.worker.timing.eager_loop import EagerLoop
from opbench.worker.timing.sampler import Series


class LocalTarget(Target):
    """A backend in this process. Its code runs only within its turn, so that what goes wrong is laid on it."""

    _function: Callable[..., Any]

    def __init__(self, state: JobState, shared: SharedInputs | None = None) -> None:
        self._state, self._context = state, state.context
        self._offered = None if state.job.settings.check_only else shared
        self._roles = ArgumentRoles.of(state.context.op)
        self._flags, self._calls = torch_flags.BackendFlags(), UntimedCalls(state.context.platform)
        self._timed: tuple[InputSet, BoundCall] | None = None
        self._known_good: KnownGood | None = None
        self._extensions = extension_folder(state.job)

    @property
    def _shared(self) -> SharedInputs | None:
        """Shared inputs are read after each turn, which leaves a warm cache cold; but none holds a large case."""
        return self._offered if self._state.job.settings.cache == "cold" or self._context.is_large else None

    def build(self) -> None:
        if self._extensions:
            remove_stale_locks(self._extensions)
        with self._turn():
            self._function = configured(self._state.implementation.build(self._state.case), self._state.job.config)

    @contextlib.contextmanager
    def call(self, inputs: InputSet, kind: CallKind, condition: Condition | None = None) -> Iterator[Outputs]:
        if kind == "guarded" and inputs.reference.truth.is_large:
            self._context.platform.release_memory()  # Cached blocks are just too small for a copy with bands.
        if kind != "guarded" and self._shared:
            with self._context.own_code():
                self._shared.hold(inputs.values)
        with self._turn():
            if condition:
                call = self._calls.under(condition, functools.partial(self._bind, inputs), inputs.values)
            elif kind == "guarded":
                call = self._calls.guarded(functools.partial(self._bind, inputs), inputs.values)
            else:
                call = self._timed_call(inputs)
                self._calls.plain(call, probed=kind == "probed")
            check_arguments(self._roles, inputs.values, call.given)
        try:
            yield call.outputs
            if kind == "plain" and not (self._known_good or self._state.why_untimed):
                with self._context.own_code():
                    is_large = inputs.reference.truth.is_large
                    self._known_good = self._state.known_good(inputs) or KnownGood(call.outputs.named(), large=is_large)
        finally:
            call.discard_results()
            if self._context.is_large and self._state.why_untimed:
                self._timed = None

    def make_room(self) -> None:
        self._timed = self._known_good = None
        if self._shared:
            self._shared.release()

    def series(self) -> Series:
        if self._timed is None:
            inputs = self._context.draw()
            with self.call(inputs, "plain") as outputs:
                self._state.judge(inputs, outputs, "in a later call")
        assert self._timed is not None
        call, platform, settings = self._timed[1], self._context.platform, self._state.job.settings
        with self._turn():
            copied = settings.scope == "host_e2e_with_h2d_d2h" and platform.asynchronous
            run = call.run_from_host() if copied else call.run
            check = self._check_timed_call if self._context.op.checkable else None
            return Series(platform, settings, run, call.reset, self._timed_turn, self._state.has_failed, check=check)

    def time_eager_loop(self, timing: Timing) -> Timing:
        assert self._timed is not None
        state, (inputs, first) = self._state, self._timed
        limits = {*declared_limits(state.implementation, state.case), *self._context.op.ruled_out}
        if state.implementation.reset or "ownership" in limits or "held_result" in limits:
            return timing
        loop = EagerLoop(
            platform=self._context.platform,
            first=first,
            another=lambda: self._bind(inputs, first.sibling_arguments(inputs.values), originals=inputs.values),
            check=lambda call: self._check_results(call, "in a loop of calls"),
        )
        with self._turn():
            return loop.add_to(timing, has_backward=state.job.mode != "fwd")

    def close(self, *, unfit: bool) -> None:
        self._timed = self._known_good = None

    def _check_timed_call(self) -> None:
        """Judges the last call's results, if they are still there, and poisons them for the next."""
        assert self._timed is not None
        if (call := self._timed[1]).has_results:
            self._check_results(call, "in a timed call")
            call.discard_results()
            call.poison_buffers()

    def _check_results(self, call: BoundCall, occasion: str) -> None:
        assert self._timed is not None
        assert self._known_good is not None
        if self._context.op.checkable and not self._known_good.matches(call.outputs.named()):
            inputs = self._timed[0]
            check_arguments(self._roles, inputs.values, call.given)
            self._state.judge(inputs, call.outputs, occasion)
            self._context.worker.announce(self._state.index)

    def _bind(self, inputs: InputSet, arguments: dict[str, Any], **options: Any) -> BoundCall:
        gradient, implementation = inputs.reference.truth.incoming_gradient, self._state.implementation
        mode = self._state.job.mode
        return BoundCall(
            self._roles, mode, self._function, arguments, gradient, implementation=implementation, **options
        )

    def _timed_call(self, inputs: InputSet) -> BoundCall:
        if self._timed is None or self._timed[0] is not inputs:
            arguments = self._shared.arguments() if self._shared else tensors.copy_tensors(inputs.values)
            place = self._shared.incoming if self._shared else own_gradient
            self._timed = inputs, self._bind(inputs, arguments, originals=inputs.values, place_gradient=place)
        return self._timed[1]

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Whatever goes wrong within it, even at the next synchronisation, is this job's."""
        context = self._context
        context.worker.announce(self._state.index)
        context.pin_flags()
        try:
            with self._flags.applied(), building_in(self._extensions):
                yield
            context.platform.synchronize()
            if self._shared:
                self._shared.check_unchanged()
        except (Exception, SystemExit) as error:
            failure = failure_of(error, context.platform)
            if self._shared:
                self._shared.restore()
                context.platform.synchronize()
            raise failure from None
        finally:
            context.pin_flags()

    @contextlib.contextmanager
    def _timed_turn(self) -> Iterator[None]:
        """Leaves the memory of the results free, so that a rival's land in the same place."""
        with self._state.attempt(), self._turn():
            yield
            if self._shared and self._timed:
                inputs, call = self._timed
                call.discard_results()
                check_arguments(self._roles, inputs.values, call.given)
