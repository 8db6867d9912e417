"""Whatever a kernel does, it costs one job; whatever happens to the run, finished rows stay."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from attrs import evolve

import opbench
from support.running import QUICK

PLUGIN = """
    import ctypes, os, subprocess, time
    from pathlib import Path
    from opbench import Implementation, Op, hookimpl

    def hang(x):
        helper = subprocess.Popen(["sleep", "600"])
        Path("pids.tmp").write_text(f"{os.getpid()} {os.getppid()} {helper.pid}")
        Path("pids.tmp").rename("pids")
        time.sleep(600)

    def good(case):
        case.record("pid", os.getpid())
        print("noise on standard output")
        return lambda x: x + x

    def reference(x):
        return ctypes.string_at(0) if len(x) == 13 else 2 * x

    BUILDS = {
        "first": good,
        "segfault": lambda _: lambda x: ctypes.string_at(0),
        "hang": lambda _: hang,
        "exit": lambda _: os._exit(7),
        "hungry": lambda _: lambda x: x.new_empty(2**50),
        "wrong": lambda _: lambda x: x,
        "flaky": lambda case: good(case) if Path("fixed").exists() else hang if case["n"] > 1 else good(case),
        "last": good,
    }

    @hookimpl
    def opbench_ops():
        yield Op(name="twice", params={"n": 4}, inputs=lambda case: {"x": case.randn(case["n"])}, reference=reference)

    @hookimpl
    def opbench_implementations():
        for name, build in BUILDS.items():
            yield Implementation(op="twice", backend=name, build=build, by_default=name != "flaky")
"""


@pytest.fixture
def plugin(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write("faults.py", PLUGIN)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def all_gone(pids):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    return not any(map(alive, pids))


def impatient_with(backend, jobs):
    """Only the job that hangs gets a short limit, so that a slow machine fails no other."""
    return [evolve(job, settings=evolve(job.settings, timeout=5)) if job.backend == backend else job for job in jobs]


def test_each_fault_gets_its_own_status_and_the_sweep_goes_on(cli, plugin, tmp_path):
    opbench.execute(impatient_with("hang", opbench.plan(plugin=plugin, keys={"repeat": 2})), "run")
    outcome = cli("run", "--resume", "--json", "--out", "run")
    rows = {row["backend"]: row for row in outcome.json}
    assert outcome.code == 1
    assert {name: row["status"] for name, row in rows.items()} == {
        **dict.fromkeys(["torch", "first", "last"], "ok"),
        **dict.fromkeys(["segfault", "exit"], "crash"),
        "hang": "timeout",
        "hungry": "oom",
        "wrong": "mismatch",
    }
    assert "SIGSEGV" in rows["segfault"]["reason"]
    assert "code 7" in rows["exit"]["reason"]
    assert all((row["median_us"] is None) == (row["status"] != "ok") for row in rows.values())
    worker, _, helper = (tmp_path / "pids").read_text().split()
    eventually(lambda: all_gone([worker, helper]))


def test_a_reference_that_crashes_blames_no_backend(plugin):
    rows = opbench.run(plugin=plugin, backend="first,last", keys={"n": [13, 4], **QUICK})
    assert [(row.status, "reference_failed" in row.flags) for row in rows] == [("crash", True)] * 2 + [
        ("ok", False)
    ] * 2


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_keeps_its_rows_leaves_no_process_and_resumes(cli, plugin, tmp_path, interruption):
    command = [
        sys.executable,
        "-m",
        "opbench",
        "run",
        "--plugin",
        plugin,
        "--backend=flaky",
        "--n=1,2,3",
        "--repeat=2",
        "--hazards=off",
        "--out=run",
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as run:
        eventually(lambda: (tmp_path / "pids").exists() and (tmp_path / "run/results.jsonl").stat().st_size)
        os.kill(run.pid, interruption)
        assert b"Traceback" not in run.communicate()[1]
    assert run.returncode == (130 if interruption == signal.SIGINT else -signal.SIGKILL)
    eventually(lambda: all_gone((tmp_path / "pids").read_text().split()))
    [kept] = opbench.load("run")
    refused = cli("baseline", "run", "--out", "baseline.json")
    assert (refused.code, "no row for 2 of its jobs" in refused.stderr) == (3, True)
    assert cli("baseline", "run", "--out", "baseline.json", "--filter", "n=1").code == 0
    with open("run/results.jsonl", "a") as file:
        file.write('{"format": 1, "op": "tw')
    (tmp_path / "fixed").touch()
    assert cli("run", "--resume", "--out", "run").code == 0
    rows = opbench.load("run")
    assert ([row.case["n"] for row in rows], rows[0]) == ([1, 2, 3], kept)


def test_retry_reruns_only_what_ended_that_way(plugin, tmp_path):
    jobs = opbench.plan(plugin=plugin, backend="torch,flaky,wrong", keys=QUICK)
    before = opbench.execute(impatient_with("flaky", jobs), "run")
    (tmp_path / "fixed").touch()
    after = opbench.execute(jobs, "run", retry="timeout")
    assert [row.status for row in before + after] == ["ok", "timeout", "mismatch", "ok", "ok", "mismatch"]
    assert (after[0], after[2]) == (before[0], before[2])
    assert after[1].metrics["speedup"] == before[0].time_us / after[1].time_us
    assert sorted(json.loads(line)["backend"] for line in Path("run/results.jsonl").read_text().splitlines()) == [
        "flaky",
        "torch",
        "wrong",
    ]


def test_a_run_never_overwrites_another(cli, plugin, tmp_path):
    opbench.run(plugin=plugin, backend="first", keys=QUICK, out="run")
    stored = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    outcome = cli("run", "rms_norm", "--out", "run")
    assert (outcome.code, "already holds a run" in outcome.stderr) == (2, True)
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == stored


def test_each_round_has_a_fresh_worker(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging = write(
        "logged.py", PLUGIN.replace('print("noise on standard output")', 'print(os.getpid(), file=open("log", "a"))')
    )
    rows = opbench.run(plugin=logging, backend="first,wrong", keys={**QUICK, "n": [1, 2], "rounds": 3})
    assert [row.timing and (len(row.timing.round_medians_us), len(row.timing.samples_us)) for row in rows] == [
        (3, 6),
        None,
    ] * 2
    assert len(set(Path("log").read_text().split())) == 3
