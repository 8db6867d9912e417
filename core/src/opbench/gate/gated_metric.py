"""The figure that a gate watches, read from a row together with its errors."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from attrs import evolve, frozen

from opbench import plugins
from opbench.authoring.extensions import Metric, MetricContext
from opbench.errors import BadInput
from opbench.model.result import Result
from opbench.results.derive import metric_value
from opbench.results.intervals import LogError, is_on_host, time_errors

TIME = "time"

_TIME_NAMES = (TIME, "latency", "median_us", "time_us")
_UNCLAMPED = {"mfu": "tflops", "mbu": "gbps"}
_NUDGE = 1.01


class Reading(NamedTuple):
    """A row's figure and its errors. `gated` is `shown`, except where a clamp at the peak would hide a change."""

    shown: float
    gated: float
    errors: list[LogError] | None


@frozen(kw_only=True)
class GatedMetric:
    """Time, an installed metric, or a metric that only the rows still hold."""

    name: str
    higher_is_better: bool
    metric: Metric | None = None

    @classmethod
    def named(cls, name: str, stored: set[str], higher_is_better: bool | None) -> "GatedMetric":
        """The metric that `--metric` names. `stored` has the names of those that the rows hold."""
        if name.lower() in _TIME_NAMES:
            if higher_is_better:
                raise BadInput("a longer time is never better; name the metric that --better is for with --metric")
            return cls(name=TIME, higher_is_better=False)
        installed = plugins.extensions(Metric)
        known = {*installed, *stored}
        if (found := name if name in known else {other.lower(): other for other in known}.get(name.lower())) is None:
            raise BadInput.unknown("metric", name, {TIME, *known})
        metric = installed.get(found)
        if higher_is_better is None:
            if metric is None:
                raise BadInput(f"the plugin of the metric {found} is absent, so add --better higher or --better lower")
            higher_is_better = metric.higher_is_better
        return cls(name=found, higher_is_better=higher_is_better, metric=metric)

    def worst_loss(self, low: float, high: float) -> float:
        """The share by which the figure may have got worse, given the interval of its ratio."""
        return 1 - low if self.higher_is_better else high - 1

    def read(self, row: Result, context: MetricContext) -> Reading | None:
        """The row's figure, if it has one."""
        if self.name == TIME:
            return Reading(row.time_us, row.time_us, _errors_of(row)) if row.time_us and row.time_us > 0 else None
        if self.metric and (shown := metric_value(self.metric, row, context)) is not None:
            gated = plugins.extensions(Metric).get(_UNCLAMPED.get(self.name, self.name), self.metric)
            return _propagated(gated, shown, row, context)
        if (stored := row.metrics.get(self.name)) is None:
            return None
        # With no formula at hand, it is taken to be as uncertain as the time, and to be better when that is shorter.
        return Reading(stored, stored, _raised(row, -1 if self.higher_is_better else 1))


def _propagated(metric: Metric, shown: float, row: Result, context: MetricContext) -> Reading:
    """Finds how the metric goes with the time of each row that it may rest on, by slowing one at a time."""
    sources = {id(source): source for source in (row, context.baseline) if source}

    def noting(like: Result, key: Callable[[Result], Hashable]) -> Sequence[Result]:
        found = context.rows_like(like, key)
        sources.update((id(source), source) for source in found)
        return found

    def value_with_slower(source: Result) -> float | None:
        def swapped(other: Result) -> Result:
            return _slowed(other) if other is source else other

        changed = evolve(
            context,
            baseline=context.baseline and swapped(context.baseline),
            rows_like=lambda like, key: [*map(swapped, context.rows_like(like, key))],
        )
        return metric_value(metric, swapped(row), changed)

    value = metric_value(metric, row, evolve(context, rows_like=noting)) or 0.0
    parts = [
        _raised(source, math.log(moved / value) / math.log(_NUDGE))
        for source in sources.values()
        if value and (moved := value_with_slower(source)) and moved / value > 0 and moved != value
    ]
    bounded = all(part is not None for part in parts)
    return Reading(shown, value, [error for part in parts for error in part or ()] if bounded else None)


def _raised(row: Result, power: float) -> list[LogError] | None:
    found = _errors_of(row)
    return found and [error.raised_to(power) for error in found]


def _errors_of(row: Result) -> list[LogError] | None:
    if row.timing is None or not row.time_us or row.time_us < 0:
        return []
    return time_errors(row.timing, row.time_us, on_host=is_on_host(row))


def _slowed(row: Result) -> Result:
    if row.timing is None:
        return row
    names = ("median_us", "mean_us", "min_us", "max_us", "p90_us")
    times = {name: value * _NUDGE for name in names if (value := getattr(row.timing, name))}
    return evolve(row, timing=evolve(row.timing, **times))
