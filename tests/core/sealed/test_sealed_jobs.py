"""Sealed jobs as a mode of `run`: passes, settings, limits, and bad cases."""

import contextlib
import os
import platform
import select
from pathlib import Path

import pytest
from attrs import evolve

import opbench

HERE = Path(__file__).parent
QUICK = {"sealed": True, "repeat": 2, "cache": "warm", "peak_flops": 100, "peak_bw": 4000}
BACKENDS = """
    import os
    import psutil
    import torch
    from opbench import Implementation, hookimpl

    class WrongGradient(torch.autograd.Function):
        forward = staticmethod(lambda context, x, y: x * y + x)
        backward = staticmethod(lambda context, gradient: (gradient, gradient))

    def nosy(case):
        case.record("seed", case.seed)
        case.record("folder", os.listdir())
        case.record("pid", os.getpid())
        return lambda x, y: torch.addcmul(x, x, y)

    def roomy(case):
        [bytes(2**24) for _ in range(12)]
        mapped = []

        def blend(x, y):
            before, block = psutil.Process().memory_info().vms, bytes(40 * 2**20)
            mapped.append(psutil.Process().memory_info().vms - before >= len(block))
            case.record("mapped", sum(mapped))
            return x * y + x

        return blend

    def crashing(case):
        return lambda x, y: os._exit(7) if case["n"] == 8 else x * y + x

    @hookimpl
    def opbench_implementations():
        yield Implementation(op="blend", backend="nosy", build=nosy)
        yield Implementation(op="blend", backend="wrong_gradient", build=lambda _: WrongGradient.apply_by_name)
        yield Implementation(op="blend", backend="roomy", build=roomy)
        yield Implementation(op="blend", backend="prepared", build=nosy, prepare=dict)
        yield Implementation(op="blend", backend="crashing", build=crashing)
        yield Implementation(op="blend", backend="file", candidate="a.py", build=crashing)
        yield Implementation(op="nearly_flat", backend="constant", build=lambda _: lambda x, y: torch.full_like(x, 0.5))

    WrongGradient.apply_by_name = lambda x, y: WrongGradient.apply(x, y)
"""


@pytest.fixture
def run(write):
    plugins = [HERE / "problems.py", write("backends.py", BACKENDS)]

    def run_sealed(ops, keys=(), **choices):
        return opbench.run(ops, keys={**QUICK, **dict(keys)}, device="cpu", plugin=plugins, **choices)

    return run_sealed


def test_every_pass_is_checked_and_timed_beside_a_sealed_baseline(run):
    rows = run("blend", backend="torch,nosy,wrong_gradient", mode="fwd,bwd,fwd_bwd")
    assert {(row.backend, row.mode) for row in rows if not row.correct} == {
        ("wrong_gradient", "bwd"),
        ("wrong_gradient", "fwd_bwd"),
    }
    assert all(row.settings.sealed and len(row.timing.samples_us) == 2 for row in rows if row.correct)
    assert all(row.metrics["speedup"] > 0 for row in rows if row.correct)
    assert all("the gradient of x" in row.reason for row in rows if not row.correct)


def test_a_cell_has_no_seed_and_an_empty_folder_and_serves_one_backend(run):
    rows = run("blend", {"seed": 77, "n": [16, 32]}, backend="nosy,prepared")
    first, second = (row.extra for row in rows if row.backend == "nosy")
    assert (first["seed"], first["folder"], first["pid"]) == (0, [], second["pid"])
    with contextlib.suppress(ProcessLookupError):  # It is stopped between jobs, and must die with its worker anyway.
        assert select.select([os.pidfd_open(first["pid"])], [], [], 30)[0]
    assert (rows[1].status, rows[1].reason) == (
        "unsupported",
        "sealed jobs allow no untimed `prepare`, which this backend has",
    )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_what_a_process_freed_earlier_spares_its_timed_calls_no_page_faults(run):
    [row] = run("blend", {"hazards": False, "repeat": 8}, backend="roomy")
    assert row.extra["mapped"] >= 8


def test_a_mismatch_names_the_seed_that_repeats_it(run):
    (sealed,) = run("blend", backend="wrong_gradient", mode="bwd")
    (again,) = run("blend", {"sealed": False, "seed": sealed.extra["seed"]}, backend="wrong_gradient", mode="bwd")
    assert sealed.check == again.check


def test_a_crash_ends_a_candidate_but_only_one_case_of_a_backend(run):
    rows = run("blend", {"n": [8, 16]}, backend="crashing,file,nosy")
    assert [(row.backend, row.status, "not_run" in row.flags) for row in rows] == [
        *(("crashing", "crash", False), ("file", "crash", False), ("nosy", "ok", False)),
        *(("crashing", "ok", False), ("file", "crash", True), ("nosy", "ok", False)),
    ]


def test_a_floor_that_the_baseline_beat_binds_no_later_backend(run, tmp_path):
    absurd = {"peak_flops": 1e-9}
    (baseline,) = run("blend", absurd, backend="torch", out=tmp_path / "run")
    _, later = run("blend", absurd, backend="torch,nosy", out=tmp_path / "run", resume=True)
    assert (baseline.extra["floor_us"], later.status, later.extra["floor_us"]) == (0, "ok", 0)


def test_a_floor_that_the_baseline_beat_binds_no_later_part_of_its_case(run, monkeypatch):
    monkeypatch.setattr("opbench.engine.device_pool.candidates_at_once", lambda _: 1)
    rows = run("blend", {"peak_flops": 1e-9, "n": 16}, backend="torch,nosy,crashing")
    assert [(row.status, row.extra["floor_us"]) for row in rows] == [("ok", 0)] * 3


def test_a_yardsticks_row_answers_no_job_that_wants_hazards(tmp_path):
    (job,) = opbench.plan(
        "blend", keys={"check_only": True}, device="cpu", plugin=[HERE / "problems.py"], backend="torch"
    )
    for is_yardstick in (True, False):
        (row,) = opbench.execute([evolve(job, is_yardstick=is_yardstick)], tmp_path / "run", resume=True)
        assert (row.status, "no_hazards" in row.flags) == ("ok", is_yardstick)


def test_a_constant_that_passes_is_flagged_whichever_backend_came_before(run):
    rows = run("nearly_flat", {"check_only": True, "hazards": False, "atol": 0.01, "rtol": 0})
    assert {row.backend: row.extra.get("passed_by") for row in rows} == {"torch": None, "constant": ["a constant"]}


def test_cases_that_need_no_computing_are_bad(run):
    rows = run("positive_relu,vanishing,saturated,signed_relu,duplicate,blend_", {"check_only": True}, backend="torch")
    assert {row.op: row.extra["passed_by"] for row in rows if "bad_case" in row.flags} == {
        "positive_relu": ["an unchanged input"],
        "vanishing": ["a constant", "zeros"],
        "saturated": ["a constant"],
    }


def test_what_cannot_be_sealed_is_unsupported(run):
    (odd,) = run("odd_input", backend="torch")
    (sustained,) = run("blend", {"sustain": 1}, backend="torch")
    assert (odd.status, odd.reason) == ("unsupported", "an input is a slice, which cannot cross to a sealed process")
    assert (sustained.status, sustained.timing) == ("unsupported", None)


def test_a_check_that_memory_cut_short_is_oom(write):
    text = """
        import torch
        from opbench import Implementation, Op, hookimpl

        def double(x):
            if (x.numpy().astype("f4") != x.numpy()).any():  # Only a probe's values lie between those of fp32.
                torch.empty(2**55)
            return 2 * x

        @hookimpl
        def opbench_ops():
            yield Op(name="double", params={}, dtypes="fp32", inputs=lambda c: {"x": c.randn(64)}, reference=double)

        @hookimpl
        def opbench_implementations():
            yield Implementation(op="double", backend="off", build=lambda _: lambda x: 2.1 * x)
    """
    (row,) = opbench.run("double", keys=QUICK, backend="off", device="cpu", plugin=[write("double.py", text)])
    assert (row.status, row.check, "memory ran out" in row.reason) == ("oom", None, True)
