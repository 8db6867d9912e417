"""Samples a sealed process, and holds the times that it reports against the judge's clock and against physics."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple, Self

from attrs import evolve

from opbench.authoring.platform import Platform
from opbench.authoring.timers import Action, Sample, Timer
from opbench.errors import Rejected
from opbench.files.peaks import stored_peaks
from opbench.model.device import Peaks
from opbench.model.dtypes import ANY_DTYPE
from opbench.model.result import Result, Timing
from opbench.model.source import PLUGIN_LOADER
from opbench.results.floor import floor_us
from opbench.worker.job.job_state import JobState
from opbench.worker.registry import registry
from opbench.worker.sealed.judge.idle_times import IdleTime
from opbench.worker.sealed.judge.process import SealedCall
from opbench.worker.sealed.protocol.messages import SealedCallKind
from opbench.worker.timing.sampler import Series

_WALL_CALLS, _FEWEST_WALL_CALLS, _WALL_SECONDS = 5, 3, 0.5
_SLACK_US = 500
_SLACK_A_LAUNCH_US = 30
"""What the tracer may spend on each record."""
_SECOND_LOOK_CALLS = 12
_FLOOR_MARGIN = {True: 2, False: 8}
"""By `Platform.asynchronous`: a host's peaks may have been measured while it was busy."""
_CACHE_SPEEDUP = 16
"""No cache is this much faster than the memory behind it."""


class TimedCall(NamedTuple):
    """A timed call by both clocks. `claimed_us` is the longest that it took by the sealed process's account."""

    sample: Sample
    claimed_us: float
    outside_us: float
    host_us: float

    @classmethod
    def of(cls, done: SealedCall, kind: SealedCallKind, platform: Platform) -> Self:
        """Reads a call's report, and rejects a time that no timer gives."""
        report, sample = done.report, done.report.sample
        if sample is None or min(sample.microseconds, report.host_us, report.forward_us) < 0:
            raise _implausible("a time that no timer gives")
        if sample.microseconds == 0 and sample.kernels != ():
            raise _implausible("that it took no time")
        launch_us = report.host_us if platform.asynchronous and kind == "timed" else 0
        return cls(sample, sample.microseconds + launch_us + report.forward_us, done.outside_us, report.host_us)

    @property
    def unexplained_us(self) -> float:
        """What the judge's clock saw beyond the claim, after allowing for its noise."""
        return self.outside_us - 1.5 * self.claimed_us - _SLACK_A_LAUNCH_US * len(self.sample.kernels or ())


class SealedSeries(Series):
    """The samples of a sealed backend. `make_call` makes one call on new values, and checks it."""

    def __init__(
        self, state: JobState, make_call: Callable[[SealedCallKind], SealedCall], peak_memory: int | None
    ) -> None:
        platform, settings = state.context.platform, state.job.settings
        assert settings.scope is not None
        timer = _RemoteTimer(platform.timer(settings.scope), lambda: self._record("timed").sample)
        super().__init__(platform, settings, lambda: None, turn=state.attempt, failed=state.has_failed, timer=timer)
        self._make_call, self.peak_memory = make_call, peak_memory
        self.call_seconds = 1.0  # An exchange costs far more than its call, so the first turn is one call.
        self._calls: dict[SealedCallKind, list[TimedCall]] = {}

    def warm_up(self) -> None:
        """Calls with tracing off, which also give the time with launching included."""
        with self._turn():
            fixed, started = self._settings.warmup or 0, time.perf_counter()
            for number in range(1, max(fixed, _WALL_CALLS if self._platform.asynchronous else 0) + 1):
                self.host_us.append(self._record("wall").host_us)
                if number >= max(fixed, _FEWEST_WALL_CALLS) and time.perf_counter() - started > _WALL_SECONDS:
                    break

    def timing(self) -> Timing | None:
        """A lone call after an exchange launches many times slower than a loop's, so it cannot show `host_bound`."""
        timing = super().timing()
        return timing and evolve(timing, flags=tuple(flag for flag in timing.flags if flag != "host_bound"))

    def wall_us(self) -> float:
        """A call's time from an idle device to an idle device, by the host's clock."""
        calls = self._calls["wall" if self._platform.asynchronous else "timed"]
        return round(median(call.sample.microseconds for call in calls), 3)

    def is_explained_by(self, known: Callable[[SealedCallKind], IdleTime]) -> bool:
        """Whether idle exchanges of earlier jobs explain these, so that `audit` is not needed."""
        earlier = ((calls, known(kind).reuse()) for kind, calls in self._calls.items())
        return all(idle_us is not None and _is_explained(calls, [idle_us]) for calls, idle_us in earlier)

    def audit(self, idle_us: Callable[[SealedCallKind], float], known: Callable[[SealedCallKind], IdleTime]) -> None:
        """Rejects times that leave too much of each exchange unexplained. `idle_us` times one that does nothing."""
        for kind, calls in self._calls.items():
            first, second = idle_us(kind), idle_us(kind)
            known(kind).note(min(first, second))
            if not _is_explained(calls, [second]):
                self._look_again(kind, calls, idle_us)

    def _look_again(
        self, kind: SealedCallKind, calls: Sequence[TimedCall], idle_us: Callable[[SealedCallKind], float]
    ) -> None:
        """The machine may have been busy, so both kinds of exchange now take turns."""
        idle, again = [], []
        for _ in range(_SECOND_LOOK_CALLS):
            idle.append(idle_us(kind))
            again.append(TimedCall.of(self._make_call(kind), kind, self._platform))
            if _is_explained([*calls, *again], idle):
                return
        claimed_us = median(call.claimed_us for call in calls)
        outside_us = median(call.outside_us for call in again) - median(idle)
        raise _implausible(f"{claimed_us:,.0f} µs, and the judge's own clock saw {outside_us:,.0f} µs")

    def _record(self, kind: SealedCallKind) -> TimedCall:
        call = TimedCall.of(self._make_call(kind), kind, self._platform)
        self._calls.setdefault(kind, []).append(call)
        return call


class _RemoteTimer(Timer):
    """Stands for the timer in the sealed process, which is of the same kind as `own`."""

    def __init__(self, own: Timer, take: Callable[[], Sample]) -> None:
        self.name, self.tick_us, self._take = own.name, own.tick_us, take

    def sample(self, prepare: Action, call: Action, count: int) -> list[Sample]:
        return [self._take() for _ in range(count)]


def hold_to_floor(state: JobState, timing: Timing | None) -> float:
    """Rejects a time far under what the job's work takes at the device's peaks. Gives that floor, or 0 for none."""
    job, work, platform = state.job, state.context.work, state.context.platform
    source = registry(job.sources).supplied_ops[state.context.op.name].source
    if work and source and source.loader != PLUGIN_LOADER:
        work = evolve(work, flops=None)  # Counted by running a reference, whose algebra may be wasteful.
    least_us = _least_possible_us(job.result(status="ok", work=work), platform)
    took_us = timing.median_us or 0 if timing else 0
    if not job.floor_binds or (job.trusted and took_us < least_us):
        return 0  # The counts or the peaks are wrong.
    if took_us < least_us / _FLOOR_MARGIN[platform.asynchronous]:
        raise _implausible(f"{took_us:.3g} µs for work that cannot take under {least_us:.3g} µs here")
    return round(least_us, 3)


def _least_possible_us(row: Result, platform: Platform) -> float:
    stored = stored_peaks(platform.device)
    peaks = stored if stored and not stored.provisional else Peaks(cache_bytes=platform.device.cache_bytes)
    peaks = peaks.overridden(row.settings)
    # An honest kernel may compute in another dtype than its case's, as three TF32 products make an fp32 one.
    peaks = evolve(peaks, tflops={ANY_DTYPE: max(peaks.tflops.values(), default=0)})
    moved = row.work.moved_bytes if row.work else None
    from_cache_us = moved / peaks.gbps / 1e3 / _CACHE_SPEEDUP if moved and peaks.gbps else 0
    return max(floor_us(row, peaks) or 0, from_cache_us)


def _is_explained(calls: Sequence[TimedCall], idle_us: Sequence[float]) -> bool:
    """Noise only lengthens an exchange, so the best one counts: the best among those that set the median."""
    middle = median(call.claimed_us for call in calls)
    least = min(call.unexplained_us for call in calls if call.claimed_us <= middle)
    return least <= 2 * median(idle_us) + _SLACK_US


def _implausible(claim: str) -> Rejected:
    return Rejected(f"the call reported {claim}", code="implausible_time")
