"""`opbench.tune` and `run --tune`: who wins, who never does, and what is kept."""

import functools
import json
import runpy
import time

import pytest
import torch
from attrs import evolve

import opbench
from opbench import BadInput, CheckFailed
from support.results import timing

pytestmark = pytest.mark.usefixtures("here")

QUICK = {"device": "cpu", "repeat": 3, "warmup": 0, "cache": "warm", "hazards": False}
tune = functools.partial(opbench.tune, inputs=lambda n: torch.randn(n, 16), sweep={"n": [8, 16]}, **QUICK)


@pytest.fixture(autouse=True)
def _no_stored_choices(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBENCH_CACHE_DIR", str(tmp_path / "cache"))


def sine(x, BEST_AT=0, FAULT=None, num_warps=4):
    time.sleep(0 if FAULT or len(x) == BEST_AT else 0.008)
    if FAULT == "raises" and len(x) == 16:
        raise ValueError("too many rows")
    if FAULT == "strides":
        x = x.as_strided(x.shape, (16, 1))
    return x.sin() + (FAULT == "large" and len(x) == 16)


def test_each_case_gets_its_fastest_and_the_choices_are_kept(tmp_path):
    space = [{"BEST_AT": [8, 16], "num_warps": 8}, {"FAULT": "large"}]
    best = tune(sine, torch.sin, space=space)
    # The last is the fastest, and right for 8 rows.
    assert [best.config(n=n) for n in (8, 16)] == [{"BEST_AT": n, "num_warps": 8} for n in (8, 16)]
    assert [(row.case["n"], row.config) for row in best.trials if row.failed] == [(16, {"FAULT": "large"})]
    for keys, said in (({}, "say for which n"), ({"n": 9}, "n=9 was not tuned"), ({"m": 8}, "unknown key 'm'")):
        with pytest.raises(BadInput, match=said):
            best.config(**keys)

    again = tune(sine, torch.sin, space=space, sweep={"n": 16}, out=tmp_path / "run")
    assert (again.config(), len(again.trials)) == (best.config(n=16), 0)
    assert [row.config for row in opbench.load(tmp_path / "run")] == [{}, again.config()]
    assert tune(sine, torch.sin, space=space[:1], sweep={"n": 16}).trials
    assert tune(sine, torch.sin, space=space[:1], sweep={"n": 16}, reuse=False).trials

    best.save(tmp_path / "choices.json")
    [first, _] = json.loads((tmp_path / "choices.json").read_text())["choices"]
    assert first == {"case": {"n": 8, "dtype": "fp32"}, "mode": "fwd", "config": best.config(n=8)}
    (tmp_path / "mine.py").write_text("precious = 1\n")
    with pytest.raises(BadInput, match="would overwrite"):
        best.save(tmp_path / "mine.py")
    pytest.importorskip("triton")
    best.save(tmp_path / "choices.py")
    saved = runpy.run_path(str(tmp_path / "choices.py"))["CHOICES"]
    assert [(case["n"], config.kwargs, config.num_warps) for case, config in saved] == [
        (n, {"BEST_AT": n}, 8) for n in (8, 16)
    ]


def test_a_winner_that_is_wrong_on_other_inputs_of_a_case_that_it_lost_gives_way():
    def kernel(x, FAULTY=False):
        time.sleep(0.008 * ((len(x) == 8) == FAULTY))
        return x.sin() + (FAULTY and len(x) == 8 and bool(x.abs().max() < 0.1))

    best = tune(kernel, torch.sin, space={"FAULTY": [False, True]})
    assert [best.config(n=n) for n in (8, 16)] == [{"FAULTY": False}] * 2


@pytest.mark.parametrize(
    ("looks", "winner"),
    [((220, 125), 1), ((125, 220, 125), 1), ((125, 180, 220), 2)],
    ids=["a disturbed brief look", "a disturbed final", "a lucky brief look"],
)
def test_on_a_cpu_no_single_look_decides_against_the_others(looks, winner, monkeypatch):
    waiting = iter(looks)

    def execute(jobs, **options):
        times = {1: next(waiting, looks[-1]), 2: 170, None: 1}
        rows = opbench.execute(jobs, **options)
        return [evolve(row, timing=timing(times[row.config.get("num_warps")])) for row in rows]

    monkeypatch.setattr("opbench.engine.tuning.execute", execute)
    best = tune(sine, torch.sin, sweep={"n": 8}, space={"num_warps": [1, 2]})
    assert best.config() == {"num_warps": winner}
    assert [row.time_us for row in best.trials] == [min(looks[1:]), 170]


def test_a_configuration_that_raises_is_out_only_there():
    best = tune(sine, torch.sin, space={"FAULT": [None, "raises"]})
    assert [best.config(n=n)["FAULT"] for n in (8, 16)] == ["raises", None]


def test_a_winner_that_fails_a_hazard_gives_way():
    limits = dict.fromkeys(("size", "ownership", "values", "address"), "not the subject")
    best = tune(sine, torch.sin, sweep={"n": 8}, space={"FAULT": [None, "strides"]}, hazards=True, limits=limits)
    assert best.config() == {"FAULT": None}
    assert [row.hazard for row in best.trials if row.failed] == ["transposed"]


def test_a_damaged_choice_is_raced_again(tmp_path):
    race = functools.partial(tune, sine, torch.sin, sweep={"n": 8}, space={"BEST_AT": [8]})
    race()
    [file] = (tmp_path / "cache/tuned").iterdir()
    for text in ("", "[1]", '{"config": {"BEST_AT": 9}}'):
        file.write_text(text)
        assert race().trials


def test_a_wholly_wrong_space_has_no_winner():
    with pytest.raises(CheckFailed, match="none of 2 configurations of sine is right"):
        tune(sine, torch.cos, space={"BEST_AT": [8, 16]})


def test_check_wants_every_configuration_right():
    with pytest.raises(CheckFailed, match=r"fails 1 of 2 checks\n.*FAULT=large"):
        opbench.check(sine, torch.sin, torch.randn(16, 16), space={"FAULT": ["large", "other"]}, **QUICK)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, "give `space`"),
        ({"space": {}}, "`space` is empty"),
        ({"space": []}, "`space` is empty"),
        ({"space": {"BEST_AT": []}}, "has no values"),
        ({"space": {"BEST_AT": (1, 2)}}, "give its values as a list"),
        ({"space": {"BEST_AT": [torch.half]}}, "takes finite numbers"),
        ({"space": {"BEST": [1]}}, "unknown parameter of the kernel 'BEST'"),
        ({"space": 3}, "takes a dict"),
        ({"space": {"BEST_AT": 1}, "check_only": True}, "tuning needs times"),
    ],
)
def test_a_bad_space_is_refused(keys, said):
    with pytest.raises(BadInput, match=said):
        tune(sine, torch.sin, **keys)


def test_run_tunes_a_declared_space(cli, write):
    plugin = write(
        "plugin.py",
        """
        from opbench import Implementation, Op, hookimpl

        @hookimpl
        def opbench_ops():
            yield Op(name="twice", inputs=lambda case: {"x": case.randn(64)}, reference=lambda x: 2 * x)

        @hookimpl
        def opbench_implementations():
            yield Implementation(op="twice", backend="mine", build=lambda _: lambda x, K: K * x, space={"K": [1, 2]})
        """,
    )
    words = ["run", "--plugin", plugin, "--tune", "--json", "--executor=in-process"]
    words += [f"--{key}={value}" for key, value in QUICK.items()]
    assert cli(*words, "--out", "run").code == 0
    assert [(row.backend, row.config) for row in opbench.load("run")] == [("torch", {}), ("mine", {"K": 2})]
    assert "nothing to tune" in cli(*words, "--backend", "torch").stderr
