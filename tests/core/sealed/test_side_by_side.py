"""Sealed implementations start and compile together, and are timed alone."""

import contextlib
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from attrs import evolve

import opbench
from opbench.engine import judge_team
from opbench.engine.batches import batches_of, parts_of, stages_of
from opbench.engine.device_runner import DeviceRunner
from opbench.engine.device_share import DeviceShare
from opbench.model.device import candidates_at_once
from opbench.model.identity import group_key, grouped
from opbench.model.job import HELD_OUT
from opbench.worker.hazards.conditions import Conditions
from opbench.worker.sealed.judge import policy
from opbench.worker.sealed.judge.idle_times import IdleTimes
from opbench.worker.sealed.judge.pool import Owner
from opbench.worker.sealed.judge.precompile import ActiveCandidates

PROBLEMS = Path(__file__).with_name("problems.py")
QUICK = {
    "sealed": True,
    "allow_torch": False,
    "repeat": 2,
    "hazards": False,
    "cache": "warm",
    "peak_flops": 100,
    "peak_bw": 4000,
}
BACKENDS = """
    import os
    import signal
    import sys
    import time
    from pathlib import Path

    import numpy as np
    import torch
    from opbench import Implementation, hookimpl
    from opbench.worker.sealed.protocol.confinement import STACK_SIGNAL

    MEETING = Path({meeting!r})

    def blend(x, y):
        out = torch.empty_like(x)
        np.add(x.numpy() * y.numpy(), x.numpy(), out=out.numpy())
        return out

    def awaiting(own, other):
        def build(case):
            (MEETING / own).touch()
            while not (MEETING / other).exists():
                time.sleep(0.01)
            return blend
        return build

    def counting_processes(name, before_call):
        def build(case):
            (Path.home() / f"{{name}}-{{os.getpid()}}").touch()
            case.record("processes", len(list(Path.home().glob(f"{{name}}-*"))))
            return lambda x, y: (before_call(), blend(x, y))[1]
        return build

    def stalling(name):
        def build(case):
            (MEETING / f"{{name}}-{{os.getpid()}}").touch()
            time.sleep(600)
        return build

    def killed_once(case):
        if not (MEETING / "killed").exists():
            (MEETING / "killed").touch()
            os.kill(os.getpid(), 9)
        return blend

    def dying_of_its_stack_once(case):
        def broken_dump(*_):
            os.write(sys._getframe(2).f_locals["self"]._clocks._progress, b"Stack (most recent call first):\\n")
            os.kill(os.getpid(), signal.SIGSEGV)

        if not (MEETING / "killed").exists():
            (MEETING / "killed").touch()
            signal.signal(STACK_SIGNAL, broken_dump)
            time.sleep(60)
        return blend

    def crashing_late(case):
        (MEETING / f"late-{{os.getpid()}}").touch()
        time.sleep(0.8)
        os.kill(os.getpid(), signal.SIGSEGV)

    def slow(case):
        (MEETING / f"slow-{{os.getpid()}}").touch()
        time.sleep(2)
        return blend

    def wrong_but_disturbed(disturbance):
        def build(case):
            if case["n"] != 4096 and (MEETING / "beside").exists():
                raise disturbance
            return blend if case["n"] == 4096 else lambda x, y: blend(y, x)
        return build

    calls, buffers = [], {{}}

    def with_one_buffer_when_warm(x, y):
        calls.append(1)
        out = blend(x, y).numpy()
        if len(calls) > 150:
            np.copyto(kept := buffers.setdefault(out.shape, out), out)
            return torch.from_numpy(kept)
        return torch.from_numpy(out)

    def wrong_on_small_values(x, y):
        return blend(x, y) if np.abs(x.numpy()).max() > 0.1 else blend(y, x)

    def wrong_once_built_again(case):
        calls.append(1)
        return blend if len(calls) == 1 else wrong_on_small_values

    def with_a_table_from_its_first_call(case):
        table = []
        return lambda x, y: (table or table.append(torch.ones(4).cos()), blend(x, y))[1]

    def read_the_clock():
        return time.perf_counter()

    @hookimpl
    def opbench_implementations():
        yield Implementation(op="blend", backend="left", build=awaiting("left", "right"))
        yield Implementation(op="blend", backend="right", build=awaiting("right", "left"))
        yield Implementation(op="blend", backend="tuner", build=counting_processes("tuner", read_the_clock))
        yield Implementation(op="blend", backend="plain", build=counting_processes("plain", dict))
        yield Implementation(op="blend", backend="killed_once", candidate="a.py", build=killed_once)
        yield Implementation(op="blend", backend="probed", candidate="c.py", build=dying_of_its_stack_once)
        yield Implementation(op="blend", backend="late", candidate="d.py", build=crashing_late)
        yield Implementation(op="blend", backend="slow", candidate="b.py", build=slow)
        yield Implementation(op="blend", backend="greedy", build=lambda case: lambda x, y: bytearray(2**60))
        yield Implementation(op="blend", backend="raising", build=wrong_but_disturbed(RuntimeError("no handle")))
        yield Implementation(op="blend", backend="short", build=wrong_but_disturbed(MemoryError()))
        yield Implementation(op="blend", backend="warm", build=lambda case: with_one_buffer_when_warm)
        yield Implementation(op="blend", backend="rebuilt", build=wrong_once_built_again)
        yield Implementation(op="blend", backend="lazy", build=with_a_table_from_its_first_call)
        for name in ("one", "other"):
            yield Implementation(op="silu", backend=name, build=lambda case: lambda x: torch.nn.functional.silu(x))
            yield Implementation(op="blend", backend=name, build=stalling(name))
"""


@pytest.fixture
def meeting(tmp_path):
    (tmp_path / "meeting").mkdir()
    return tmp_path / "meeting"


@pytest.fixture
def run(write, meeting):
    plugins = [PROBLEMS, write("backends.py", BACKENDS.format(meeting=str(meeting)))]
    return lambda backend, op="blend", **keys: opbench.run(
        op, keys=QUICK | {"timeout": 120} | keys, device="cpu", plugin=plugins, backend=backend
    )


def test_two_builds_that_wait_for_each_other_both_end(run):
    assert [(row.status, len(row.timing.samples_us)) for row in run("left,right", confined=False)] == [("ok", 2)] * 2


def test_only_code_that_read_a_clock_beside_others_gets_a_new_process_with_its_old_cache(run):
    rows = run("tuner,plain", check_only=[False, True])
    assert [row.status for row in rows] == ["ok"] * 4
    assert {row.backend: row.extra["processes"] for row in rows if row.timing} == {"tuner": 2, "plain": 1}


def test_the_build_that_is_timed_gets_every_step_although_an_earlier_one_had_a_head_start(run):
    rebuilt, lazy = run("rebuilt,lazy")
    assert (rebuilt.status, "scaled down" in rebuilt.reason, lazy.status) == ("mismatch", True, "ok")


def test_an_idle_time_is_reused_only_after_two_audits_and_for_a_while():
    known = IdleTimes().of("an exchange")
    assert (known.note(900), known.reuse(), known.note(1000)) == (None, None, None)
    assert [known.reuse() for _ in range(9)] == [900] * 8 + [None]


def test_the_side_stream_hazard_does_not_pass_for_an_autotuner():
    platform = mock.Mock(side_stream=contextlib.nullcontext)
    with mock.patch("time.perf_counter", return_value=0) as clock:
        Conditions(mock.Mock(), {}, platform, mock.Mock(), mock.Mock()).side_stream()
    assert not clock.called


def test_a_process_on_an_accelerator_cannot_claim_an_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    recorded = {"interpreted": True, "arch": "sm_90"}
    assert policy.believed(recorded, mock.Mock(asynchronous=True)) == {"arch": "sm_90"}
    assert policy.believed(recorded, mock.Mock(asynchronous=False)) == recorded


def test_a_job_that_ran_out_of_time_beside_another_is_tried_alone(run, meeting):
    assert [row.status for row in run("one,other", timeout=4, confined=False)] == ["timeout"] * 2
    assert sorted(file.name.split("-")[0] for file in meeting.iterdir()) == ["one", "one", "other", "other"]


def test_a_job_whose_process_was_killed_is_tried_once_more(run, meeting):
    (row,) = run("killed_once", confined=False)
    assert (row.status, (meeting / "killed").exists()) == ("ok", True)


def test_a_crash_is_the_codes_own_unless_it_came_of_being_asked_for_its_stack(run, meeting):
    probed, late = (run(name, hang_timeout=2, confined=False)[0] for name in ("probed", "late"))
    assert (probed.status, (meeting / "killed").exists()) == ("ok", True)
    assert (late.status, late.reason_code, len(list(meeting.glob("late-*")))) == ("crash", None, 1)


def test_code_that_is_slow_beside_another_gets_its_whole_time_alone(run, meeting):
    assert [row.status for row in run("slow,plain", hang_timeout=3, confined=False)] == ["ok"] * 2
    assert len(list(meeting.glob("slow-*"))) == 2


def test_what_passes_hazards_only_beside_others_or_before_its_timing_fails(run, meeting, monkeypatch):
    precompile = DeviceRunner.precompile

    def marked(*arguments):
        (meeting / "beside").touch()
        precompile(*arguments)
        (meeting / "beside").unlink()

    monkeypatch.setattr(DeviceRunner, "precompile", marked)
    rows = run("raising,short,warm,plain", hazards=True, repeat=160, confined=False)
    assert [row.status for row in rows] == ["mismatch", "mismatch", "mismatch", "ok"]
    assert rows[2].hazard == "held_result"


@pytest.fixture
def team(monkeypatch):
    """Has even this machine share two implementations among two workers."""
    for name in ("_CORES_A_MEMBER", "_BYTES_A_MEMBER", "_FEWEST_CANDIDATES_A_MEMBER"):
        monkeypatch.setattr(judge_team, name, 1)
    monkeypatch.setenv("OPBENCH_CORES", "2")


def test_workers_prepare_their_shares_together_and_once_more_after_a_kill(run, team, monkeypatch):
    asked, precompile = [], DeviceRunner.precompile

    def noted(member, *arguments):
        asked.append(member)
        assert arguments[-1] == 2
        precompile(member, *arguments)
        if member is asked[0] and asked.count(member) == 1:
            member._worker.kill()

    monkeypatch.setattr(DeviceRunner, "precompile", noted)
    assert [row.status for row in run("left,right", n=[64, 128], confined=False)] == ["ok"] * 4
    assert sorted(Counter(asked).values()) == [1, 2]


def test_workers_claim_the_memory_of_large_hazards_from_one_share(run, team):
    with mock.patch.object(DeviceShare, "grant", autospec=True, side_effect=DeviceShare.grant) as granted:
        rows = run("one,other", "silu", rows=4, cols=64, dtype="fp32", allow_torch=True, hazards=True, check_only=True)
    claims = grouped([call.args for call in granted.call_args_list], lambda arguments: arguments[1]).values()
    assert [row.status for row in rows] == ["ok"] * 2
    assert [[claim.memory for *_, claim in own] for own in claims] == [[0, 2**34, 0]] * 2
    assert len({share for own in claims for share, *_ in own}) == 1


def test_a_worker_that_lacks_memory_has_the_others_make_room(run, team):
    with mock.patch.object(DeviceRunner, "ask", autospec=True, side_effect=DeviceRunner.ask) as asked:
        assert [row.status for row in run("greedy,plain")] == ["oom", "ok"]
    assert [call.args[1] for call in asked.call_args_list].count("make_room") == 1


def test_a_timeout_stands_only_if_the_others_had_long_finished():
    left, right = (Owner("blend", name, "") for name in ("left", "right"))
    active = ActiveCandidates([left, right])
    assert not active.has_left_one_alone(seconds=0)
    active.leave(left)
    assert active.has_left_one_alone(seconds=0)
    assert not active.has_left_one_alone(seconds=60)


def stages(groups):
    return [stage for batch in batches_of(groups) for part in parts_of(batch, 24) for stage in stages_of(part)]


def sizes(ops, candidates, devices=1, **settings):
    """The number of groups in each batch, for ops with three cases each."""
    (job,) = opbench.plan("blend", keys=settings, device="cpu", plugin=[PROBLEMS], backend="torch")
    job = evolve(job, device_ids=tuple(map(str, range(devices))))
    groups = [
        [
            evolve(job, op=f"op{op}", case={"n": n}, candidate=name, trusted=name is None)
            for name in (None, *map(str, range(candidates)))
        ]
        for op in range(ops)
        for n in range(3)
    ]
    ordered = [job for stage in stages(groups) for group in stage for job in group]
    assert Counter(map(id, ordered)) == Counter(id(job) for group in groups for job in group)
    assert all(jobs[0].trusted for jobs in grouped(ordered, group_key).values())
    return [len(stage) for stage in stages(groups)]


def test_no_held_out_group_is_in_an_earlier_batch_or_stage_than_a_shown_one_of_its_op():
    (job,) = opbench.plan("blend", keys={"sealed": True}, device="cpu", plugin=[PROBLEMS], backend="torch")
    labels = (HELD_OUT, None, HELD_OUT, None)
    groups = [[evolve(job, op=op, label=label, device_ids=("0", "1", "2"))] for op in "ab" for label in labels]
    found = [[(each.op, each.label) for (each,) in stage] for stage in stages(groups)]
    assert found == [[("a", None)] * 2, [("a", HELD_OUT)], [("b", None)] * 2, [("a", HELD_OUT)], [("b", HELD_OUT)] * 2]


def test_batches():
    assert sizes(26, 1, sealed=True) == [24 * 3, 2 * 3]
    assert sizes(2, 30, sealed=True) == [3, 6, 3]
    assert sizes(4, 1, devices=2, sealed=True) == [6, 6]
    assert sizes(12, 1, rounds=2) == [32, 4]
    assert sizes(1, 1) == [1, 1, 1]


@pytest.mark.parametrize(
    ("platform", "gib", "counts"), [("nvidia", 80, [20, 4]), ("nvidia", 24, [6] * 4), ("cpu", 8, [24])]
)
def test_a_stage_has_no_more_candidates_than_its_device_keeps_processes_for(platform, gib, counts):
    (job,) = opbench.plan("blend", keys={"sealed": True}, device="cpu", plugin=[PROBLEMS], backend="torch")
    batch = [[evolve(job, op=op, candidate=name, trusted=False) for name in "wxyz"] for op in "abcdef"]
    device = opbench.Device(id="any", name="any", platform=platform, memory_bytes=gib * 2**30)
    assert [sum(map(len, part)) for part in parts_of(batch, candidates_at_once(device))] == counts
