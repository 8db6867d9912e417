"""The one timing loop."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from statistics import median

from attrs import evolve

from opbench.authoring.platform import Platform
from opbench.authoring.timers import Action, Sample, Timer
from opbench.model.device import Telemetry
from opbench.model.result import Launch, Timing
from opbench.model.settings import Settings
from opbench.processes.tools import gc_paused
from opbench.stats import estimates
from opbench.stats.summary import PRECISION, sample_flags, with_host_time, with_samples
from opbench.worker.devices.heap import OwnRoom

_WARMUP_CALLS = 5
_WARMUP_SECONDS = 0.01
_ENOUGH_SAMPLES = 20
"""Fewer settle a median too, but only slow calls may stop there: a rare slow call would be missed."""
_DEFAULT_BUDGET_SECONDS = 0.3
_AMPLE_SAMPLES, _AMPLE_SECONDS = 80, 0.015
"""Without a `budget`, sampling gives up once it has both."""
_LAST_TURN_ENDS = 0.016
"""Aimed a little late: a last turn that fell just short would cost another, with hardly a sample in it."""
_LEAST_SECONDS = 0.005
"""The quickest calls scatter most, and their samples are cheap."""
_TURN_SECONDS = 0.008
_SAMPLES_A_SHARED_TURN = 10
_HOT_CALL_US = 250
_LONG_CALL_US = 100_000
"""Beside this, the time to fill a cache again is lost in the noise."""
_LONGEST_REST_SECONDS = 0.25


class Series:
    """The samples of one callable.

    `turn` wraps every use of it. It may swallow an exception, after which `failed` is true and the series left out.
    `check` looks at the last call's result, outside any timing. With `rests`, the device cools after each turn.
    """

    def __init__(
        self,
        platform: Platform,
        settings: Settings,
        call: Action,
        reset: Action | None = None,
        turn: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
        failed: Callable[[], bool] = lambda: False,
        timer: Timer | None = None,
        check: Action | None = None,
        rests: bool = True,
    ) -> None:
        assert settings.scope is not None
        self._platform, self._settings, self._call, self._given_turn = platform, settings, call, turn
        self._room: Callable[[], AbstractContextManager[object]] = (
            contextlib.nullcontext if platform.asynchronous else OwnRoom()
        )
        self._reset, self._check = reset or (lambda: None), check
        self._rests = rests and not settings.sustain
        # A timer may have a quicker way with calls that need the flush alone.
        self._prepare = platform.clear_cache if reset is None and settings.cache == "cold" else self._reset_and_clear
        self._timer = timer or platform.timer(settings.scope)
        self._samples: list[Sample] = []
        self._telemetry: list[Telemetry] = []
        self.host_us: list[float] = []
        self.peak_memory: int | None = None
        self._spent = 0.0
        self.call_seconds = 0.0
        self.failed = failed

    def warm_up(self) -> None:
        """Makes untimed calls, and measures what one costs the host, which must be done with tracing off."""
        fixed = self._settings.warmup
        most_seconds = _WARMUP_SECONDS if fixed is None else self._settings.budget or math.inf
        with self._turn():
            started = time.perf_counter()
            for index in range(_WARMUP_CALLS if fixed is None else fixed):
                self._reset()
                self._platform.synchronize()
                begun = time.perf_counter()
                if index == 0:
                    self.peak_memory = self._platform.peak_memory(self._call)
                else:
                    self._call()
                    self.host_us.append(1e6 * (time.perf_counter() - begun))
                self._platform.synchronize()
                self.call_seconds = time.perf_counter() - begun
                if self._check:
                    self._check()
                if index and time.perf_counter() - started > most_seconds:
                    break

    def heat_up(self) -> None:
        """Calls back to back for `sustain` seconds."""
        end = time.perf_counter() + (self._settings.sustain or 0)
        with self._turn():
            while time.perf_counter() < end:
                for _ in range(math.ceil(_TURN_SECONDS / max(self.call_seconds, 1e-4))):
                    self._reset()
                    self._call()
                self._platform.synchronize()

    def take_turn(self, *, shared: bool) -> None:
        """Takes a batch of samples: a short one if rivals are waiting for their turn."""
        count = self._turn_size(shared)
        with self._turn():
            if not self._telemetry:
                self._telemetry.append(self._platform.telemetry())
            started = time.perf_counter()
            taken = self._timer.sample(self._prepare, self._call, count)
            if self._check:
                self._check()
            elapsed = time.perf_counter() - started
            calling = max(elapsed - self._timer.overhead_seconds, 0)
            self._samples += taken
            self._spent += calling if self._settings.budget is None else elapsed
            self.call_seconds = calling / count
            busy_us = sum(sample.microseconds for sample in taken)
            if self._platform.asynchronous and busy_us > _HOT_CALL_US * count:
                self._telemetry.append(self._platform.telemetry())
                if self._rests:
                    # The next turn, perhaps a rival's, must not inherit this one's heat.
                    time.sleep(min(busy_us / 1e6, _LONGEST_REST_SECONDS))

    @property
    def exhausted(self) -> bool:
        """Whether it may take no more turns."""
        settings, count = self._settings, len(self._samples)
        if self.failed() or count >= (settings.repeat or math.inf):
            return True
        if settings.repeat and settings.budget is None:
            return False
        if settings.budget is None and count >= _AMPLE_SAMPLES and self._spent >= _AMPLE_SECONDS:
            return True
        return count >= estimates.FEWEST_SAMPLES and self._spent >= (settings.budget or _DEFAULT_BUDGET_SECONDS)

    @property
    def satisfied(self) -> bool:
        """Whether it needs no more turns."""
        too_few = len(self._samples) < _ENOUGH_SAMPLES or self._spent < _LEAST_SECONDS
        if self.exhausted or self._settings.repeat or too_few:
            return self.exhausted
        # One tick from end to end: so many looks would find a wider interval by luck, around a wrong median.
        return estimates.is_settled(self._times(), within=PRECISION, tick=self._timer.tick_us / 2)

    def timing(self) -> Timing | None:
        """The summary, or `None` if the calls gave the device nothing to do."""
        samples, settings = self._samples, self._settings
        if all(sample.kernels == () for sample in samples):
            return None
        launches = Counter(name for sample in samples for name in sample.kernels or ())
        telemetry = [*self._telemetry, self._platform.telemetry()]
        reasons = [state.throttle for state in telemetry if state.throttle is not None]
        throttle = tuple(sorted({reason for given in reasons for reason in given})) if reasons else None
        host_us = round(median(self.host_us), 3) if self.host_us and self._platform.asynchronous else None
        conditions = {
            "throttled": bool(throttle),
            "contended": any(state.contended for state in telemetry),
            "synchronizing": any(sample.synchronizing for sample in samples),
        }
        timing = Timing(
            scope=settings.scope,
            timer=self._timer.name,
            cache=settings.cache,
            tick_us=self._timer.tick_us,
            kernels=None if samples[0].kernels is None else {name: n / len(samples) for name, n in launches.items()},
            launches=self._typical_launches(),
            peak_memory_bytes=self.peak_memory,
            clock_start_mhz=telemetry[0].clock_mhz,
            clock_end_mhz=telemetry[-1].clock_mhz,
            throttle=throttle,
        )
        timing = with_samples(timing, [self._times()])
        flags = (*sample_flags(timing), *(flag for flag, on in conditions.items() if on))
        return with_host_time(evolve(timing, flags=flags), host_us)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._given_turn(), self._room():
            yield

    def _typical_launches(self) -> tuple[Launch, ...]:
        middle, detailed = median(self._times()), (sample for sample in self._samples if sample.launches)
        nearest = min(detailed, key=lambda sample: abs(sample.microseconds - middle), default=None)
        return nearest.launches[: Launch.MOST] if nearest else ()

    def _reset_and_clear(self) -> None:
        if self._check:
            self._check()
            is_long = self._samples and self._samples[-1].microseconds > _LONG_CALL_US
            if self._settings.cache == "warm" and not is_long:  # Checking has put other data in the cache.
                self._reset()
                self._call()
        self._reset()
        if self._settings.cache == "cold":
            self._platform.clear_cache()

    def _times(self) -> list[float]:
        return [sample.microseconds for sample in self._samples]

    def _turn_size(self, shared: bool) -> int:
        taken, cost = len(self._samples), max(self.call_seconds, 1e-9)
        if self._timer.batch:
            size = max(min(self._timer.batch, int(_DEFAULT_BUDGET_SECONDS / cost)), estimates.FEWEST_SAMPLES)
        elif not (taken or self.call_seconds):  # Without a warm-up, nothing says yet how long a call takes.
            size = 1
        else:
            # Starting a turn costs as much as several quick samples, so a lone series takes ever longer ones.
            longer = taken if self._spent >= _LEAST_SECONDS else 0
            most = _SAMPLES_A_SHARED_TURN if shared else max(_ENOUGH_SAMPLES, longer)
            size = min(most, max(1, int(_TURN_SECONDS / cost)))
            if self._settings.budget is None and not self._settings.repeat:
                size = min(size, max(_AMPLE_SAMPLES - taken, int((_LAST_TURN_ENDS - self._spent) / cost), 1))
        return min(size, self._settings.repeat - taken) if self._settings.repeat else size


def sample_together(rivals: Sequence[Series], settings: Settings) -> None:
    """Samples in turns until every series is satisfied, so that drift hits them alike."""
    with gc_paused():
        for series in rivals:
            series.warm_up()
        if not settings.sustain:
            _take_turns(rivals)
            return
        # A steady state is a backend's own, so here each runs alone.
        for series in rivals:
            if not series.failed():
                series.heat_up()
                _take_turns([series])


def _take_turns(rivals: Sequence[Series]) -> None:
    order = list(rivals)
    while not all(series.satisfied for series in order):
        for series in order:
            if not series.exhausted:
                series.take_turn(shared=len(order) > 1)
        order.reverse()  # Going first must not be an advantage.
