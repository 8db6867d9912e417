"""Which backend is the fastest correct one for each case."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations

from attrs import frozen

from opbench.model.identity import backend_key, comparable_key, grouped
from opbench.model.result import Result
from opbench.results.intervals import half_width

_WIDEST_STARRED = 0.5
"""With half an interval wider than this share of it, a time is too little known to win."""
_FEWEST_APART = 4
"""Two sets of so many samples of one time lie wholly apart in 3% of runs. An interval needs more."""
_EAGER_MARGIN = 1.1
"""A short loop on a busy host is no more exact than this."""


@frozen(kw_only=True)
class CaseRanking:
    """The rows of one case under the same conditions, and their order by speed."""

    rows: tuple[Result, ...]
    ranked: tuple[Result, ...]
    """The best row of each variant that is correct and timed, fastest first. One that failed on any seed is out."""

    @property
    def fastest(self) -> Result | None:
        """The first of `ranked`, tied or not."""
        return self.ranked[0] if self.ranked else None

    @property
    def leaders(self) -> tuple[Result, ...]:
        """The fastest row, and those not known to be slower: their intervals, or else samples, overlap its own."""
        return tuple(row for row in self.ranked if row is self.fastest or not _is_slower(row, self.ranked[0]))

    @property
    def tied(self) -> bool:
        """Whether there are several leaders."""
        return len(self.leaders) > 1

    @property
    def has_winner(self) -> bool:
        """Whether there is one leader, whose time is known well enough to say so."""
        return len(self.leaders) == 1 and (half_width(self.ranked[0].timing) or 0) <= _WIDEST_STARRED

    @property
    def differs_when_eager(self) -> bool:
        """Whether, in a plain loop, some row clearly beats one whose kernels are faster."""
        times = [time for row in self.ranked if (time := eager_us(row))]
        return any(earlier > _EAGER_MARGIN * later for earlier, later in combinations(times, 2))


def eager_us(row: Result) -> float | None:
    """The time of a row's call in a plain loop, if it has one."""
    return row.timing.eager_us if row.timing else None


def eager_notes(rankings: Iterable[CaseRanking]) -> dict[int, tuple[str, ...]]:
    """By `id`, the rows of each case that launching ranks otherwise, with what a table says of its two winners."""
    notes: dict[int, tuple[str, ...]] = {}
    for ranking in (ranking for ranking in rankings if ranking.differs_when_eager):
        quickest = min(ranking.ranked, key=lambda row: eager_us(row) or math.inf)
        captured = [row for row in ranking.ranked if not {"graph", "stream"} & row.limits.keys()]
        notes |= dict.fromkeys(map(id, ranking.rows), ()) | {id(quickest): ("fastest in eager code",)}
        for row in captured:
            if row is captured[0] or not _is_slower(row, captured[0]):
                notes[id(row)] += ("fastest in a graph",)
    return notes


def variant_key(row: Result) -> Hashable:
    """Equal for the rows of one competitor: a backend with its candidate, config and label."""
    return backend_key(row), row.label


def time_bounds(row: Result) -> tuple[float, float]:
    """The 95% interval of a row's time. Without one, any time is possible."""
    timing = row.timing
    if timing is None or timing.ci_low_us is None or timing.ci_high_us is None:
        return 0, math.inf
    return timing.ci_low_us, timing.ci_high_us


def rank_cases(rows: Sequence[Result]) -> list[CaseRanking]:
    """A ranking for each case, in the order of the rows."""
    cases = grouped(rows, comparable_key)
    return [CaseRanking(rows=tuple(rivals), ranked=_ranked(rivals)) for rivals in cases.values()]


def leader_marks(rankings: Iterable[CaseRanking], star: str) -> dict[int, str]:
    """What a table puts after a name, by the row's `id`: `star` for a clear winner, and `=` for each row of a tie."""
    contested = [ranking for ranking in rankings if len({*map(variant_key, ranking.rows)}) > 1]
    ties = {id(row): " =" for ranking in contested if ranking.tied for row in ranking.leaders}
    return ties | {id(ranking.fastest): f" {star}" for ranking in contested if ranking.has_winner}


def _ranked(rows: Sequence[Result]) -> tuple[Result, ...]:
    out = {variant_key(row) for row in rows if row.failed}
    best: dict[Hashable, Result] = {}
    for row in sorted(rows, key=lambda row: row.time_us or 0):
        if row.correct and row.time_us and (variant := variant_key(row)) not in out:
            best.setdefault(variant, row)
    return tuple(best.values())


def _is_slower(row: Result, fastest: Result) -> bool:
    (low, high), (_, fastest_high) = time_bounds(row), time_bounds(fastest)
    if max(high, fastest_high) < math.inf:
        return low > fastest_high
    own, theirs = (each.timing.samples_us if each.timing else () for each in (row, fastest))
    return min(len(own), len(theirs)) >= _FEWEST_APART and min(own) > max(theirs)
