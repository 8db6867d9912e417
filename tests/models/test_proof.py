"""What the clock must show before a swap is kept."""

import random
from statistics import median
from types import SimpleNamespace

import pytest

from opbench.sdk import Swap, median_interval
from opbench_models import proof


def timing(median_us, spread_us):
    return of_samples([median_us - spread_us, median_us, median_us + spread_us] * 3)


def of_samples(samples):
    low, high = median_interval(samples)
    return SimpleNamespace(samples_us=samples, median_us=median(samples), ci_low_us=low, ci_high_us=high)


def test_a_gain_in_every_turn_counts_although_the_machine_drifts():
    drift = [100 + 10 * turn for turn in range(12)]
    shares = (0.9, 0.995, 1, 1.1)
    trials = [proof.Trial((), of_samples(drift), of_samples([share * each for each in drift])) for share in shares]
    assert [trial.helps for trial in trials] == [True, False, False, False]
    assert ["try again" in trial.verdict for trial in trials[1:]] == [True, False, False]


def test_a_gain_is_stated_rightly_although_the_machine_changes_speed():
    before, slow = [140] * 7 + [190] * 6, [0.7 * 190] * 5  # The quicker step has time for more samples.
    trial = proof.Trial((), of_samples(before), of_samples([0.7 * each for each in before] + slow))
    assert (trial.after.median_us, trial.after_us, trial.helps) == (133, pytest.approx(98), True)


def test_noise_alone_is_seldom_taken_for_a_gain():
    draw = random.Random(0).lognormvariate
    trials = [proof.Trial((), *(of_samples([draw(4, 0.3) for _ in range(24)]) for _ in "ab")) for _ in range(400)]
    assert sum(trial.helps for trial in trials) <= 0.025 * len(trials)


@pytest.mark.parametrize(
    ("afters", "is_kept"),
    [([(70, 40), (70, 5)], True), ([(70, 40), (100, 5)], False), ([(100, 40)], False), ([(70, 5)], True)],
)
def test_a_large_gain_within_noise_is_measured_afresh_for_longer(monkeypatch, afters, is_kept):
    budgets = []

    def time_steps(*_, budget, lead_in):
        budgets.append(budget)
        return [timing(100, 5), timing(*afters[len(budgets) - 1])]

    assert bool(proof_with(monkeypatch, time_steps).best_of_each([[choice("a")]])) == is_kept
    assert budgets == [1, 5][: len(afters)]


def choice(name):
    return SimpleNamespace(swap=Swap(op=name, backend="b", case={}, mode="fwd", modules=("norm",)))


def saving(saved):
    """A clock by which each plan, named by its choices, saves so much of 100."""

    def time_steps(_, variants, *__, **___):
        plans = ["".join(each.swap.op for each in plan) for plan in variants[1:]]
        return [timing(100 - saved.get(plan, 0), 1) for plan in ["", *plans]]

    return time_steps


def proof_with(monkeypatch, time_steps, host_bound=None):
    monkeypatch.setattr(proof, "time_steps", time_steps)
    monkeypatch.setattr(proof, "Applied", lambda _, plan, __: SimpleNamespace(for_a_turn=plan))
    monkeypatch.setattr(proof.Proof, "_fault", lambda *_: None)
    return proof.Proof(
        None, None, None, lambda: None, SimpleNamespace(device="cpu", clock_us=100, host_bound=host_bound)
    )


@pytest.mark.parametrize(
    ("saved", "kept"),
    [
        ({"a": 20, "b": 0.9, "ab": 21}, "ab"),
        ({"a": 20, "b": 0.9, "ab": 19}, "a"),
        ({"a": 20, "b": 0.1}, "a"),
        ({"a": 0.9, "b": 0.9, "ab": 3}, "ab"),
        ({"a": 0.9, "b": 0.9, "ab": 0.9}, ""),
    ],
)
def test_a_gain_within_noise_is_kept_only_as_part_of_a_proven_one(monkeypatch, saved, kept):
    trying = proof_with(monkeypatch, saving(saved))
    final = trying.together(trying.best_of_each([[choice("a")], [choice("b")]]), [])
    assert "".join(each.swap.op for each in (final.choices if final else ())) == kept
    assert sorted(swap.op for swap in trying.left_out) == sorted({"a", "b"} - set(kept))


def test_a_plan_that_fails_the_check_is_named_as_the_reason_once(monkeypatch):
    trying = proof_with(monkeypatch, lambda *_, **__: [timing(100, 1), timing(80, 1), timing(80, 1)])
    alone = trying.best_of_each([[choice("a")], [choice("b")]])
    monkeypatch.setattr(proof.Proof, "_fault", lambda *_: "it is wrong")
    assert trying.together(alone, []) is None
    assert [swap.reason for swap in trying.left_out] == ["beside the others, it is wrong"] * 2


@pytest.mark.parametrize(
    ("host_bound", "has_won", "saved", "kept"),
    [
        (False, True, {"b": -0.5, "ab": 22}, "ab"),
        (False, True, {"b": -0.5, "ab": 19.5}, "a"),
        (False, True, {"b": -3, "ab": 22}, "a"),
        (False, False, {"b": -0.5, "ab": 22}, "a"),
        (True, True, {"b": -0.5, "ab": 22}, "a"),
    ],
)
def test_a_races_winner_that_lost_in_noise_is_tried_with_the_others(monkeypatch, host_bound, has_won, saved, kept):
    trying, (a, b) = proof_with(monkeypatch, saving(saved | {"a": 20}), host_bound), map(choice, "ab")
    final = trying.together(trying.best_of_each([[a], [b]], [b] * has_won), [])
    assert "".join(each.swap.op for each in final.choices) == kept


def test_a_winner_that_loses_does_not_take_small_gains_with_it(monkeypatch):
    trying = proof_with(monkeypatch, saving({"a": 0.9, "b": 0.9, "c": -1, "ab": 4, "abc": 3}), host_bound=False)
    choices = [*map(choice, "abc")]
    final = trying.together(trying.best_of_each([[each] for each in choices], choices), [])
    assert final.choices == (*choices[:2],)
