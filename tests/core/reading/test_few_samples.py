"""Rows with too few samples for an interval."""

import pytest

from opbench.results.ranking import rank_cases
from opbench.stats.summary import with_samples
from support.results import row, timing


@pytest.mark.parametrize(
    ("quick", "slow", "tied"),
    [([10, 11, 12, 13], [90, 91, 92, 93], False), ([10, 11, 12, 90], [90, 91, 92, 93], True), ([10], [90], True)],
)
def test_they_tie_unless_enough_samples_lie_wholly_apart(quick, slow, tied):
    rows = [row(backend=name, timing=with_samples(timing(1), [own])) for name, own in (("a", quick), ("b", slow))]
    (ranking,) = rank_cases(rows)
    assert (rows[0].timing.ci_low_us, ranking.fastest.backend, ranking.tied) == (None, "a", tied)
