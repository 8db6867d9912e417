"""On a CPU, the program that applies choices must run the step as `optimize` timed it: without page faults."""

import itertools
import json
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest

from opbench.sdk import Account, ModelStep, Swap, step_tables
from opbench.worker.devices import heap
from opbench_models import memory

PROGRAM = """
import ctypes, json, os, resource, statistics, torch
from opbench_models import apply, optimize

ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE, so that each page is a fault.
model, x = torch.nn.ReLU(), torch.ones(2**23)  # Too large for glibc to reuse of its own accord.

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    model(x)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

if not os.fork():
    optimize(model, lambda: model(x)[:9], "choices.json")
    os._exit(0)
assert os.wait()[1] == 0
before = statistics.median(faults() for _ in range(3))
apply(model, "choices.json")
print(json.dumps([before, statistics.median(faults() for _ in range(25))]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_page_faults_are_named_as_a_gain_and_apply_removes_them_in_another_process(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # OpenMP's threads do not survive a fork.
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment)
    before, after = json.loads(printed)
    assert (before > 8000, after < 100) == (True, True), printed
    swaps = json.loads((tmp_path / "choices.json").read_text())["step"]["swaps"]
    assert [(swap["op"], swap["backend"]) for swap in swaps] == [("memory", "reuse")]


@pytest.mark.parametrize(
    ("found", "released_faults", "before_ms"),
    [((30_000, 4000), 4000, 31), ((20_000, 0), 4000, 21), ((30_000, 0), 4000, 21), ((30_000, 0), 100, None)],
    ids=["faults", "a lucky heap", "noise", "small temporaries"],
)
def test_only_time_that_faults_explain_is_added_to_the_step_before(monkeypatch, found, released_faults, before_ms):
    state = {"cost": found}

    def platform_of(_):
        state["cost"] = (20_000, 0)
        return SimpleNamespace(release_memory=lambda: state.update(cost=(30_000, released_faults)))

    monkeypatch.setattr(memory, "platform_of", platform_of)
    monkeypatch.setattr(memory, "_cost", lambda _: memory._Cost(*state["cost"]))
    result = ModelStep(model="m", account=Account(device="cpu", busy_us=1), before_ms=21, after_ms=19)
    reuse = memory.measure_reuse(None)
    assert (reuse and memory.with_reuse(result, reuse).before_ms) == before_ms


@pytest.mark.parametrize(("saved_us", "here"), [(20_000, "; 2.10× in this process"), (None, "")])
def test_the_gain_that_holds_in_any_process_leads(saved_us, here):
    result = ModelStep(model="m", account=Account(device="cpu", busy_us=1), before_ms=22, after_ms=20)
    reuse = Swap(op="memory", backend="reuse", case={}, mode="fwd", modules=("",), saved_us=saved_us)
    table = step_tables({"m": memory.with_reuse(result, reuse)})["steps"]
    assert f"1.10× or more{here}" in table.rows[0]


@pytest.fixture
def glibc_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(heap, "_glibc", lambda *call: calls.append(call) or 1)
    monkeypatch.setattr(heap, "_reused", None)
    return calls


@pytest.mark.parametrize(
    ("name", "value", "is_left_alone"),
    [
        ("MALLOC_TRIM_THRESHOLD_", "131072", True),
        ("GLIBC_TUNABLES", "glibc.malloc.check=0:glibc.malloc.mmap_max=9", True),
        ("MALLOC_ARENA_MAX", "2", False),
        ("MALLOC_TRIM_THRESHOLD_", "1073741824", False),
    ],
)
def test_an_allocator_that_the_user_tuned_is_left_alone(monkeypatch, glibc_calls, name, value, is_left_alone):
    monkeypatch.setenv(name, value)
    heap.keep_memory()
    heap.release_memory()
    assert (not glibc_calls) == is_left_alone


def test_a_check_after_apply_leaves_the_memory_kept(glibc_calls):
    heap.keep_memory()
    kept = list(glibc_calls)
    heap.reuse_temporaries()
    assert glibc_calls == kept


def test_a_step_that_was_spared_its_faults_by_chance_is_not_the_usual_one(monkeypatch):
    costs = itertools.cycle([(130_000, 16_000), (70_000, 0), (125_000, 16_100)])
    monkeypatch.setattr(memory, "_cost", lambda _: memory._Cost(*next(costs)))
    assert memory._usual_cost(dict) == (125_000, 16_000)
