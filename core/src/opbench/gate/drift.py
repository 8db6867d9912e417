"""How much of a change on a CPU may be the machine's, whose speed can differ from one run to the next."""

from typing import NamedTuple

from opbench.gate.gated_metric import GatedMetric
from opbench.gate.sides import Side
from opbench.model.result import Result
from opbench.results.intervals import is_on_host
from opbench.results.select import is_baseline_row

_MOST = 1.5
"""No more of a change is laid on the machine."""


class Drift(NamedTuple):
    """The ratio by which a figure moved whose code is not in question, and whose figure that is."""

    ratio: float
    witness: str

    def widened(self, low: float, high: float) -> tuple[float, float]:
        """An interval that holds whether or not the machine caused this."""
        return min(low, low / self.ratio), max(high, high / self.ratio)


def drift_of(before: Result, after: Result, baseline: Side, current: Side, metric: GatedMetric) -> Drift | None:
    """That of the case's baseline, or failing that of the job itself if its code is the same."""
    if not is_on_host(after) or baseline.surroundings != current.surroundings:
        return None
    old, new = baseline.baseline_of(before), current.baseline_of(after)
    if old and new and not is_baseline_row(after) and _is_steady_baseline(old, new):
        before, after, witness = old, new, f"its baseline {new.backend} moved too"
    elif _have_same_code(before, after):
        witness = "both runs had the same code"
    else:
        return None
    earlier, later = metric.read(before, baseline.context(before)), metric.read(after, current.context(after))
    # A figure with no errors, such as the memory, does not rest on a time.
    if not (earlier and later and earlier.errors and earlier.gated > 0 and later.gated > 0):
        return None
    return Drift(min(max(later.gated / earlier.gated, 1 / _MOST), _MOST), witness)


def _is_steady_baseline(old: Result, new: Result) -> bool:
    """torch's hash also covers the file that names it, which is often the kernel's."""
    is_timed = bool(old.timing and new.timing)
    return is_timed and old.backend == new.backend and (new.backend == "torch" or _have_same_code(old, new))


def _have_same_code(before: Result, after: Result) -> bool:
    return before.code is not None and before.code == after.code
