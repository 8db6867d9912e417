"""How far a row's time, and a ratio of such figures, may be from what further runs would give."""

import math
from collections.abc import Sequence
from statistics import stdev
from typing import NamedTuple

from opbench.model.job import Job
from opbench.model.result import Result, Timing
from opbench.stats import estimates

ONE_ROUND_ALLOWANCE = 0.01
"""What a row of one round is allowed, at 95%, for the differences between processes that it cannot show."""
HOST_ROUND_ALLOWANCE = 0.1
"""The same on a CPU, whose clock, caches and memory serve other programs too."""
RUN_ALLOWANCE = 0.003
"""What every row is allowed, at 95%, for the differences that all rounds of a run share."""

_MANY = 1000
_FEW = 2
"""A run sees only two or three stretches of its machine's slow changes."""


class LogError(NamedTuple):
    """One source of error in a figure's logarithm: standard errors each way, and their degrees of freedom."""

    down: float
    up: float
    freedom: int = _MANY

    def raised_to(self, power: float) -> "LogError":
        """The error of a figure that goes with this one to that power."""
        down, up = (self.down, self.up) if power > 0 else (self.up, self.down)
        return LogError(abs(power) * down, abs(power) * up, self.freedom)


def half_width(timing: Timing | None) -> float | None:
    """Half the median's recorded interval, as a share of the median."""
    if timing is None or not timing.median_us or timing.ci_low_us is None or timing.ci_high_us is None:
        return None
    return (timing.ci_high_us - timing.ci_low_us) / 2 / timing.median_us


def is_on_host(row: Job | Result) -> bool:
    """Whether it is timed on a CPU."""
    return row.platform == "cpu"


def time_errors(timing: Timing, time_us: float, *, on_host: bool = False) -> list[LogError] | None:
    """The errors of a row's time, or `None` where nothing bounds them. Imported rows rest on the allowance."""
    rounds = [value for value in timing.round_medians_us if value > 0]
    samples = [value for value in timing.samples_us if value > 0]
    freedom = len(rounds) - 1 if len(rounds) > 1 else _MANY
    of_one_round = HOST_ROUND_ALLOWANCE if on_host else ONE_ROUND_ALLOWANCE
    allowance = (RUN_ALLOWANCE if len(rounds) > 1 else of_one_round) / estimates.student_t(_MANY)
    if timing.ci_low_us and timing.ci_high_us and 0 < timing.ci_low_us <= timing.ci_high_us:
        low, high = timing.ci_low_us, timing.ci_high_us
    elif len(values := rounds if len(rounds) > 1 else samples) > 1:
        (low, high), freedom = estimates.rounds_interval(values), len(values) - 1
    elif not samples:
        low = high = time_us
    else:
        return None
    down, up = (max(math.log(ratio), 0) / estimates.student_t(freedom) for ratio in (time_us / low, high / time_us))
    if on_host and len(rounds) > 1:  # What sets a host's rounds apart sets its runs apart too.
        shared, shared_freedom = stdev(map(math.log, rounds)), freedom
    else:
        shared, shared_freedom = estimates.wandering(rounds), _FEW
    return [LogError(down, up, freedom), LogError(allowance, allowance), LogError(shared, shared, shared_freedom)]


def ratio_interval(ratio: float, above: Sequence[LogError], below: Sequence[LogError]) -> tuple[float, float]:
    """A 95% interval of a ratio, from the independent errors of the figures above and below the line."""
    parts = [*above, *(part.raised_to(-1) for part in below)]
    down = _margin([(part.down, part.freedom) for part in parts])
    up = _margin([(part.up, part.freedom) for part in parts])
    return ratio * math.exp(-down), ratio * math.exp(min(up, 700))


def time_ratio_interval(above: Timing, below: Timing) -> tuple[float, float] | None:
    """The 95% interval that `compare` gives one time over another, or `None` where nothing bounds it."""
    top, bottom = (timing.median_us or timing.mean_us for timing in (above, below))
    if not top or not bottom:
        return None
    over, under = time_errors(above, top), time_errors(below, bottom)
    return None if over is None or under is None else ratio_interval(top / bottom, over, under)


def _margin(errors: Sequence[tuple[float, int]]) -> float:
    """Welch and Satterthwaite's combination."""
    variance = sum(error**2 for error, _ in errors)
    if not variance:
        return 0.0
    freedom = 1 / sum((error**2 / variance) ** 2 / degrees for error, degrees in errors)
    return estimates.student_t(max(int(freedom + 1e-9), 1)) * math.sqrt(variance)
