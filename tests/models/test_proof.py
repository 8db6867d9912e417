"""What the clock must show before a swap is kept."""

from types import SimpleNamespace

import pytest

from opbench_models import proof


def timing(median_us, spread_us):
    return SimpleNamespace(median_us=median_us, ci_low_us=median_us - spread_us, ci_high_us=median_us + spread_us)


@pytest.mark.parametrize(
    ("afters", "is_kept"),
    [([(70, 40), (70, 5)], True), ([(70, 40), (100, 5)], False), ([(99, 40)], False), ([(70, 5)], True)],
)
def test_a_large_gain_within_noise_is_measured_afresh_for_longer(monkeypatch, afters, is_kept):
    budgets = []

    def time_steps(*_, budget, lead_in):
        budgets.append(budget)
        return [timing(100, 5), timing(*afters[len(budgets) - 1])]

    monkeypatch.setattr(proof, "time_steps", time_steps)
    monkeypatch.setattr(proof, "Applied", lambda *_: SimpleNamespace(for_a_turn=None))
    monkeypatch.setattr(proof.Proof, "_fault", lambda *_: None)
    trying = proof.Proof(None, None, None, lambda: None, SimpleNamespace(device="cpu", clock_us=100))
    assert bool(trying.trials([["a choice"]], note=False)) == is_kept
    assert budgets == [1, 5][: len(afters)]
