"""Helpers compile and try hazards side by side, and leave verdicts, timings and autotuners as they would be alone."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest

import opbench
from opbench.engine.device_share import DeviceShare
from opbench.engine.engine import keeping_helpers
from opbench.model.job import Claim
from opbench.worker.job.claims import Claims
from opbench.worker.job.extension_builds import remove_stale_locks

PLATFORM = """
from attrs import evolve
from opbench import hookimpl
from opbench.worker.devices.cpu import Cpu

class Shared(Cpu):
    name = "shared"

    def detect(self):
        return [evolve(super().detect()[0], id="cpu:0", name="Shared", platform="shared")]

    def synchronize(self):
        pass

    def free_memory(self):
        return 2**36

@hookimpl
def opbench_platforms():
    yield Shared()
"""

PLUGIN = """
import json, os, time
from pathlib import Path
import torch
from opbench import Implementation, Op, hookimpl

HERE = Path(__file__).parent

def note(what, started):
    with open(HERE / "log", "a") as log:
        log.write(json.dumps([what, os.getpid(), started, time.monotonic()]) + "\\n")

def compiled(name):
    def call(x):
        started = time.monotonic()
        if not (cached := HERE / f"{name}.{x.shape[1]}.built").exists():
            time.sleep(1.2 if x.shape[1] % 100 == 0 else 0)
            cached.touch()
            note("compile", started)
        with open(HERE / f"{name}.folders", "a") as folders:
            print(os.environ["TORCH_EXTENSIONS_DIR"], file=folders)
        note("call" if x.is_contiguous() else f"strided {name}", started)
        return 2 * x
    return call

def compiles_each_layout(x):
    started = time.monotonic()
    if not (cached := HERE / f"{x.shape}{x.stride()}.built").exists():
        time.sleep(1.1)
        cached.touch()
        note(f"compile {cached.name}", started)
    return 2 * x + (len(x) == 1)

tuned = set()

def tuner(x):
    if x.shape not in tuned:
        tuned.add(x.shape)
        torch.cpu.synchronize()
        started = time.monotonic()
        time.sleep(0.05)
        note("tune", started)
    return 2 * x

def dense_only(x):
    return 2 * x.as_strided(x.shape, (x.shape[1], 1)) if x.mT.is_contiguous() else 2 * x

def aborts(x):
    return os.abort() if x.storage_offset() % 2 else 2 * x

def wrong_at_100(x):
    return 2 * x + (x.shape[1] == 100)

def wrong_at_first(x):
    is_new = x.shape not in tuned
    tuned.add(x.shape)
    return 2 * x + (is_new and len(x) == 16)

buffers = {}

def keeps_a_buffer(x):
    return buffers.setdefault((x.shape, x.stride()), torch.empty(x.shape, dtype=x.dtype)).copy_(2 * x).clone()

def aborts_if_wide(x):
    return os.abort() if x.shape == (16, 200) else 2 * x

def refuses(x):
    assert len(x)
    return 2 * x

def short_at_first(x):
    if not x.is_contiguous() and not (HERE / "was_short").exists():
        (HERE / "was_short").touch()
        raise MemoryError
    return dense_only(x)

@hookimpl
def opbench_ops():
    inputs = lambda case: {"x": case.randn(case["m"], case["n"])}
    more = {"dtypes": ("fp32", "bf16"), "ruled_out": ("long",)}
    yield Op(name="twice", params={"m": 16, "n": 100}, inputs=inputs, reference=lambda x: 2 * x, **more)

@hookimpl
def opbench_implementations():
    functions = {name: compiled(name) for name in "abcd"}
    others = (tuner, dense_only, aborts, refuses, short_at_first, wrong_at_100, aborts_if_wide, compiles_each_layout)
    functions |= {each.__name__: each for each in (*others, wrong_at_first, keeps_a_buffer)}
    for name, function in functions.items():
        yield Implementation(op="twice", backend=name, build=lambda _, f=function: f)
"""


@pytest.fixture
def run(write, tmp_path, monkeypatch):
    write("site/shared_cpu.py", PLATFORM)
    write("site/shared_cpu-1.dist-info/METADATA", "Name: shared_cpu\nVersion: 1\n")
    write("site/shared_cpu-1.dist-info/entry_points.txt", "[opbench.vendors]\nshared = shared_cpu\n")
    monkeypatch.syspath_prepend(tmp_path / "site")

    def run_with(backends, cores=4, **keys):
        monkeypatch.setenv("OPBENCH_CORES", str(cores))
        plugin = write(f"{cores}/plugin.py", PLUGIN)
        keys = {"cache": "warm", "repeat": 3, "peak_bw": 1, "peak_flops": 1, **keys}
        rows = opbench.run("twice", plugin=plugin, backend=backends, device="shared", keys=keys)
        log = Path(plugin.parent / "log")
        return rows, [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    return run_with


def test_verdicts_and_limits_are_those_of_a_lone_worker(run):
    def verdicts(cores):
        rows, _ = run("torch,dense_only,aborts,refuses", cores, m=[16, 32])
        return [(row.backend, row.status, row.hazard, row.limits, (row.reason or "").split("\n")[0]) for row in rows]

    together = verdicts(4)
    assert together == verdicts(1)
    assert {backend: (status, hazard, list(limits)) for backend, status, hazard, limits, _ in together} == {
        "torch": ("ok", None, []),
        "dense_only": ("mismatch", "transposed", []),
        "aborts": ("crash", "misaligned", []),
        "refuses": ("ok", None, ["empty"]),
    }


def test_hazards_are_tried_once_by_helpers_that_are_gone_before_any_timing(run):
    rows, log = run("a,b,c,d")
    assert [row.status for row in rows] == ["ok"] * 4
    timer = log[-1][1]
    tried_by = [{pid for what, pid, *_ in log if what == f"strided {name}"} for name in "abcd"]
    helpers = set().union(*tried_by)
    assert [len(pids) for pids in tried_by] == [1] * 4
    assert len(helpers) > 1
    assert timer not in helpers
    assert {pid for _, pid, *_ in log[-4 * 3 :]} == {timer}
    assert not any(map(psutil.pid_exists, helpers))


def test_idle_helpers_compile_for_the_hazards_of_a_slow_backend(run):
    (row, *_), log = run("compiles_each_layout,torch,refuses,dense_only")
    assert (row.status, row.hazard) == ("mismatch", "one_row")
    assert len({pid for what, pid, *_ in log if what.startswith("compile") and "[16, 100])(100, 1)" not in what}) > 1


def test_a_crash_names_the_trial_that_caused_it(run):
    [row], _ = run("aborts_if_wide")
    assert (row.status, row.hazard, "(n=200)" in row.reason) == ("crash", "neighbours", True), row.reason


def test_each_backend_builds_extensions_in_its_own_folder_whichever_worker_calls_it(run, tmp_path):
    run("a,b,c,d")
    folders = [set((tmp_path / f"4/{name}.folders").read_text().split()) for name in "abcd"]
    assert [len(own) for own in folders] == [1] * 4
    assert len(set().union(*folders)) == 4


def test_an_autotuner_has_the_device_to_itself(run):
    _, log = run("tuner,a,b,c")
    tunings = [entry for entry in log if entry[0] == "tune"]
    assert len({pid for _, pid, *_ in tunings}) > 1
    for _, tuner, started, ended in tunings:
        assert [entry for entry in log if entry[1] != tuner and entry[2] < ended and entry[3] > started] == []


def test_hazards_that_lacked_memory_beside_others_are_tried_again_alone(run):
    rows, _ = run("short_at_first,a,b,c")
    assert (rows[0].status, rows[0].hazard, rows[0].limits) == ("mismatch", "transposed", {})


def test_hazards_around_a_case_that_fails_do_not_speak_for_the_others(run):
    rows, _ = run("wrong_at_100,torch,refuses,dense_only", n=[100, 64])
    assert [(row.status, row.hazard) for row in rows if row.backend == "wrong_at_100"] == [
        ("mismatch", None),
        ("ok", None),
    ]


def test_an_autotuner_is_not_kept_waiting_by_many_busy_workers():
    share, done, turns = DeviceShare(100), threading.Event(), []

    def busy(name):
        with share.present(name):
            while not done.wait(0.01):
                turns.append(name)
                share.grant(name, Claim())

    with ThreadPoolExecutor(5) as threads, share.present("tuner"):
        threads.map(busy, range(5))
        time.sleep(0.1)
        share.grant("tuner", Claim(alone=True))
        before = len(turns)
        time.sleep(0.1)
        during = len(turns) - before
        done.set()
    assert (before > 0, during) == (True, 0)


def test_a_sweep_gets_helpers_only_while_it_has_something_to_compile(run):
    def processes():
        _, log = run("a", n=[100 * size for size in range(1, 8)], hazards=False)
        return {pid for _, pid, *_ in log}

    cold = processes()
    assert len(cold) > 1
    assert len(processes() - cold) == 1


def test_claims_wait_for_memory_but_never_for_each_other():
    share, order = DeviceShare(100), []

    def second():
        with share.present("second"):
            share.grant("second", Claim(memory=50))
            order.append("second")

    with share.present("first"):
        share.grant("first", Claim(memory=1000))
        waiting = threading.Thread(target=second)
        waiting.start()
        time.sleep(0.2)
        order.append("first")
        share.grant("first", Claim(memory=1000, alone=True))
    waiting.join()
    assert order == ["first", "second"]


def test_a_backend_that_is_wrong_only_in_its_first_call_fails(run):
    rows, _ = run("wrong_at_first", m=[16, 32, 48, 64], hazards=False)
    assert "mismatch" in {row.status for row in rows}


def test_untimed_jobs_are_checked_by_helpers_and_failures_again_alone(run):
    rows, log = run("a,b,c,wrong_at_100", check_only=True)
    assert [row.status for row in rows] == ["ok"] * 3 + ["mismatch"]
    assert all(row.correct and row.check.max_abs_error == 0 for row in rows[:3])
    assert {pid for what, pid, *_ in log if what == "call"} == {pid for what, pid, *_ in log if "strided" in what}


def test_a_tuner_keeps_its_helpers_between_rounds_and_no_longer(run):
    with opbench.Engine():
        with keeping_helpers():
            _, log = run("a,b,c,d")
            helpers = {pid for what, pid, *_ in log if "strided" in what}
            _, later = run("a", n=50)
            assert helpers & {pid for what, pid, *_ in later[len(log) :] if "strided" in what}
        assert not psutil.wait_procs([psutil.Process(pid) for pid in helpers if psutil.pid_exists(pid)], 10)[1]


def test_what_a_backend_carries_from_one_dtype_to_the_next_is_seen(run):
    rows, _ = run("keeps_a_buffer,a,b,c", check_only=True, dtype=["fp32", "bf16"], rounds=2)
    assert [(row.backend, row.case["dtype"]) for row in rows if row.failed] == [("keeps_a_buffer", "bf16")]


@pytest.mark.parametrize(("unused_gib", "is_released"), [(0.5, False), (2, True)])
def test_after_a_large_claim_memory_is_freed_only_if_this_process_holds_much(unused_gib, is_released):
    platform = mock.Mock()
    platform.module.memory_allocated.return_value = 2**32
    platform.module.memory_reserved.return_value = 2**32 + unused_gib * 2**30
    with Claims(platform, print).memory(2**34):
        pass
    assert platform.release_memory.called == is_released


def test_only_the_lock_of_a_dead_build_is_removed(write, tmp_path):
    dead, live = write("dead/lock", ""), write("live/lock", "")
    with live.open():
        remove_stale_locks(tmp_path)
    assert (dead.exists(), live.exists()) == (False, True)
