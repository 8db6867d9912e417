"""Tries choices in the model: they must leave the step's results as they were, and shorten it by the clock."""

import contextlib
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
from attrs import evolve, frozen
from torch import nn

from opbench import OpbenchError, Timing
from opbench.sdk import Account, Swap, format_time, median_interval, platform_of, run_step, time_steps
from opbench_models.applying import Applied
from opbench_models.choices import Choice, CompiledBlocks
from opbench_models.outcome import Original

LEAST_GAIN = 0.003
"""Of a step. The clock could not confirm less."""

_SAMPLES = 12
"""With fewer, one slow step would decide an interval."""
_LEAST_SECONDS = 1.0
_LEAST_SHARE = 0.01
_WORTHWHILE_SHARE, _SECOND_LOOK = 0.05, 5
"""A gain of this share that is within noise is measured afresh, for so many times as long."""
_NOT_AGAIN = "its gain did not show a second time; if the machine was busy, try again when it is idle"

Faults = list[tuple[tuple[Choice, ...], str]]
"""Plans that are not right, and why."""


@frozen(eq=False)
class Trial:
    """Some choices, and the step's time without and with them."""

    choices: tuple[Choice, ...]
    before: Timing
    after: Timing

    @property
    def after_us(self) -> float:
        """From the ratios turn by turn. Where the machine changes speed, two medians may fall on different speeds."""
        pairs = zip(self.before.samples_us, self.after.samples_us, strict=False)
        return (self.before.median_us or 0) * median(after / before for before, after in pairs)

    @property
    def saved_us(self) -> float:
        return (self.before.median_us or 0) - self.after_us

    @property
    def helps(self) -> bool:
        return self.saved_us > 0 and _is_longer(self.before, self.after)

    @property
    def is_slower(self) -> bool:
        return self.saved_us < 0 and _is_longer(self.after, self.before)

    @property
    def gains(self) -> bool:
        """Whether kernels gained a little. Such gains may add up to a sure one. Compiled code must gain alone."""
        is_compiled = any(isinstance(choice, CompiledBlocks) for choice in self.choices)
        return not is_compiled and self.saved_us > LEAST_GAIN * (self.before.median_us or 0)

    @property
    def is_unclear(self) -> bool:
        """Whether noise may be hiding a gain that is worth a longer look."""
        return not self.helps and self.saved_us > _WORTHWHILE_SHARE * (self.before.median_us or 0)

    @property
    def verdict(self) -> str:
        """Why choices that do not help are left out."""
        times = f"{format_time(self.after_us)} with it, and {format_time(self.before.median_us)} without"
        advice = "; a busy or shared machine can hide a gain, so try again" if self.gains or self.is_unclear else ""
        return f"the step is {'slower' if self.is_slower else 'within noise'} by the clock: {times}{advice}"


class Proof:
    """Runs trials on one model, and keeps a record of each choice that it turns down."""

    def __init__(
        self,
        model: nn.Module,
        step: Callable[[], object],
        original: Original,
        rewind: Callable[[], None],
        account: Account,
    ) -> None:
        self._model, self._step, self._original, self._rewind = model, step, original, rewind
        self._device, self._is_device_bound = torch.device(account.device), account.host_bound is False
        self._budget = max(_LEAST_SECONDS, _SAMPLES * (account.clock_us or 0) / 1e6)
        self.left_out: list[Swap] = []

    def best_of_each(self, rivals: Sequence[Sequence[Choice]], winners: Sequence[Choice] = ()) -> list[Trial]:
        """Of each list of rivals, the first that helps on its own, or else the most hopeful.

        `winners` beat torch in their race. Where the device bounds the step, that says more than one noisy trial.
        """

        def hopes(trial: Trial) -> tuple[bool, ...]:
            """The grounds for keeping it, the strongest first."""
            is_favoured = self._is_device_bound and _is_among(trial, winners) and not trial.is_slower
            return trial.helps, is_favoured, trial.gains

        best, waiting = [], [(list(choices), list[Trial]()) for choices in rivals if choices]
        while waiting:
            timed, faults = self._trials([(choices[0],) for choices, _ in waiting])
            self.left_out += [evolve(plan[0].swap, reason=fault) for plan, fault in faults]
            trials = {id(each.choices[0]): each for each in timed}
            for choices, tried in waiting:
                tried += filter(None, [trials.get(id(choices.pop(0)))])
                if not choices or (tried and tried[-1].helps):
                    choices.clear()
                    kept = sorted((trial for trial in tried if any(hopes(trial))), key=hopes, reverse=True)[:1]
                    best += kept
                    self.left_out += [_left_out(trial, trial.verdict) for trial in tried if trial not in kept]
            waiting = [entry for entry in waiting if entry[0]]
        return best

    def together(self, kernels: Sequence[Trial], compiled: Sequence[Trial]) -> Trial | None:
        """The best of some plans if it helps, measured afresh, since a winner's own figure flatters it."""
        alone = [*kernels, *compiled]
        sure = [trial for trial in alone if trial.helps]
        # Within a compiled model no kernel runs. Those that help by themselves stay, for its other shapes.
        is_whole = any(trial.choices[0].swap.modules == ("",) for trial in compiled)
        best = sorted(sure, key=lambda trial: -trial.saved_us)[:1]
        gaining = [trial for trial in kernels if trial.helps or trial.gains]
        picks = [kernels, gaining, sure] if is_whole else [kernels, gaining, alone, sure, best]
        plans = list({tuple(pick): tuple(trial.choices[0] for trial in pick) for pick in picks if pick}.values())
        faults: Faults = []
        if len(plans) > 1:
            trials, faults = self._trials(plans)
            plans = [each.choices for each in sorted(trials, key=lambda trial: -trial.saved_us)[:1]]
        trials, last_faults = self._trials(plans, lead_in=True)
        final = next((trial for trial in trials if trial.helps), None)
        for trial in alone:
            if not (final and _is_among(trial, final.choices)):
                reasons = [f"beside the others, {why}" for plan, why in faults + last_faults if _is_among(trial, plan)]
                usual = "it helps alone, but not beside the others" if final else _NOT_AGAIN
                self.left_out.append(_left_out(trial, next(iter(reasons), usual) if trial.helps else trial.verdict))
        return final

    def _trials(self, plans: Sequence[tuple[Choice, ...]], *, lead_in: bool = False) -> tuple[list[Trial], Faults]:
        """The plans that are right, which all take turns with the model's own code, and the others."""
        right, faults = [], []
        for plan in plans:
            applied = Applied(self._model, plan, self._device)
            if reason := self._fault(applied):
                faults.append((plan, reason))
            else:
                right.append((plan, applied))
        budget = self._budget * (1 + lead_in)
        trials = self._timed(right, budget, lead_in=lead_in)
        if unclear := [entry for entry, trial in zip(right, trials, strict=True) if trial.is_unclear]:
            trials = [trial for trial in trials if not trial.is_unclear]
            trials += self._timed(unclear, _SECOND_LOOK * budget, lead_in=lead_in)
        return trials, faults

    def _timed(
        self, plans: Sequence[tuple[tuple[Choice, ...], Applied]], budget: float, *, lead_in: bool
    ) -> list[Trial]:
        if not plans:
            return []
        self._rewind()
        variants: list[Any] = [contextlib.nullcontext, *(applied.for_a_turn for _, applied in plans)]
        before, *afters = time_steps(
            lambda: run_step(self._step), variants, platform_of(self._device), budget=budget, lead_in=lead_in
        )
        return [Trial(plan, before, after) for (plan, _), after in zip(plans, afters, strict=True)]

    def _fault(self, applied: Applied) -> str | None:
        try:
            with applied.for_a_turn():
                outcome = self._original.outcome()
        except OpbenchError as error:
            return f"with it, {error}"
        if not any(applied.swapped_calls.values()):
            return "no call of the step reached it"
        check = self._original.compare(outcome)
        return None if check.passed else f"it changes the step's results: {check.reason}"


def _is_longer(one: Timing, other: Timing) -> bool:
    """Whether the 95% intervals of the medians lie apart, or that of the gap from turn to turn is above 1%.

    The second holds where the machine's speed drifts, which widens both of the others.
    """
    gaps = [own - others for own, others in zip(one.samples_us, other.samples_us, strict=False)]
    in_turns = median_interval(gaps)[0] > _LEAST_SHARE * (one.median_us or 0)
    return in_turns or (other.ci_high_us or float("inf")) < (one.ci_low_us or 0)


def _left_out(trial: Trial, reason: str) -> Swap:
    return evolve(trial.choices[0].swap, reason=reason)


def _is_among(alone: Trial, plan: Sequence[Choice]) -> bool:
    return any(choice is alone.choices[0] for choice in plan)
