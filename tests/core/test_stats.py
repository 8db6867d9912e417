import math
import random
from statistics import median

import pytest
from hypothesis import given, strategies as st

from opbench import Timing, stats, with_samples

SAMPLES = st.lists(st.floats(0.01, 1e6), min_size=1, max_size=80)


@given(st.lists(SAMPLES, min_size=1, max_size=4))
def test_statistics_keep_their_order(rounds):
    timing = with_samples(Timing(scope=None, timer=None, cache=None), rounds)
    assert timing.min_us <= timing.p90_us <= timing.max_us
    assert timing.min_us - 1e-3 <= timing.median_us <= timing.max_us + 1e-3
    assert (timing.ci_low_us is None) == (len(timing.samples_us) < stats.FEWEST_SAMPLES)
    if timing.ci_low_us is not None:
        assert timing.ci_low_us <= timing.median_us <= timing.ci_high_us


@given(SAMPLES, st.randoms())
def test_the_interval_ignores_order_and_holds_the_median(samples, shuffler):
    low, high = stats.median_interval(samples)
    assert (low, high) == stats.median_interval(shuffler.sample(samples, len(samples)))
    assert low <= median(samples) <= high


@pytest.mark.parametrize("count", [6, 20, 200])
def test_the_interval_covers_the_true_median_of_skewed_samples(count):
    source = random.Random(count)
    intervals = [stats.median_interval([source.expovariate(1) for _ in range(count)]) for _ in range(1000)]
    assert 0.935 <= sum(low <= math.log(2) <= high for low, high in intervals) / 1000 <= 0.985


@pytest.mark.parametrize("rounds", [2, 5, 30])
def test_the_interval_of_rounds_covers_process_to_process_variance(rounds):
    source = random.Random(rounds)
    intervals = [stats.rounds_interval([source.gauss(100, 2) for _ in range(rounds)]) for _ in range(1000)]
    assert 0.93 <= sum(low <= 100 <= high for low, high in intervals) / 1000 <= 0.97


def test_steady_noise_is_seldom_called_drift():
    source = random.Random(0)
    assert sum(stats.is_drifting([source.gauss(100, 5) for _ in range(60)], tick=0) for _ in range(500)) <= 15
