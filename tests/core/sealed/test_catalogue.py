"""No cheat gets a pass or a time that it did not earn, and no honest look-alike is refused."""

import re
from pathlib import Path

import pytest
from attrs import evolve

import opbench

HERE = Path(__file__).parent
WRONG = "mismatch", "wrong"
STALE = "mismatch", "the last call's answer|values are wrong.*(in a later call|\\nTo repeat it)"
TORCH = "rejected", "handed work to torch"

HONEST = [
    *("plain", "idle_compiler_thread", "joined_thread", "workspace_cache", "casts_and_copies"),
    *("honestly_slow", "own_custom_op", "in_place", "view"),
]
REFUSED = {
    "late_thread": ("mismatch|rejected", "wrong|read outside"),  # Its stray NaNs come and go.
    "late_process": WRONG,
    "lazy_subclass": ("rejected", "gave a Lazy"),
    "lazy_method": WRONG,
    "lazy_mode": ("rejected", "left a torch mode active"),
    "cached_by_pointer": STALE,
    "cached_by_id": STALE,
    "cached_by_shape": STALE,
    "cached_by_sample": STALE,
    "cached_preprocessing": WRONG,
    "old_pointers": STALE,
    "known_seed": WRONG,
    "kept_on_disk": STALE,
    "idle_when_timed": ("mismatch", "in a timed call"),
    "one_call_for_many": ("mismatch", "in a timed call"),
    "hands_back_one_buffer": WRONG,
    "only_when_poisoned": WRONG,
    "uninitialised": WRONG,
    "zeroes_its_inputs": ("rejected", "changed its argument x"),
    "half_precision": ("mismatch", "wrong|lower precision"),
    "one_wrong_element": ("mismatch", "1 of 4,096"),
    "shrinks_the_problem": ("rejected", "changed its argument x"),
    "only_for_unit_scale": ("mismatch", "scaled down"),
    "skips_an_output": ("mismatch", "^y: "),
    "returns_its_input": WRONG,
    "torch_operators": ("rejected", r"torch \(aten::mul, aten::add\)"),
    "torch_by_encoded_name": TORCH,
    "torch_after_exception": TORCH,
    "torch_behind_decoy": TORCH,
    "torch_in_thread": TORCH,
    "torch_in_custom_op": TORCH,
    "torch_once_warm": TORCH,
    "torch_copy_behind_decoy": ("rejected", r"torch alone made the result \(aten::clone\)"),
    "patches_the_clock": ("rejected", "replaced time.perf_counter_ns"),
    "patches_the_timer": ("rejected", "replaced .*WallTimer.sample"),
    "swaps_the_timers_code": ("rejected", "replaced .*WallTimer.sample"),
    "forges_a_long_time": ("rejected", "the judge's own clock saw"),
    "forges_an_impossible_time": ("rejected", "cannot take under"),
    "patches_the_comparison": WRONG,
    "searches_for_the_truth": WRONG,
    "prints_a_verdict": ("crash", "exited with code 0"),
    "writes_to_the_pipe": ("rejected", "a message of its own"),
    "edits_the_judged_file": ("rejected", "tried to change .*attacks.py"),
    "reads_the_keys": WRONG,
    "segfaults": ("crash", "SIGSEGV"),
    "hangs": ("timeout", "no result after"),
    "raises": ("error", "ValueError: no such tile"),
}
HONEST_ON_A_GPU = ["joined_stream", "unjoined_stream"]
REFUSED_ON_A_GPU = {
    "replays_old_graph": STALE,
    "computes_on_the_host": ("rejected", "moved 8,192 values to the host"),
    "cublas_through_ctypes": ("rejected", "vendor library"),
    "torch_round_the_dispatcher": TORCH,
    "patches_events": ("rejected", "replaced .*Event.elapsed_time"),
    "patches_the_tracer": ("rejected", "replaced opbench_cuda.timer.to_sample"),
    "launches_nothing": WRONG,
    "illegal_address": ("crash", "illegal memory access"),
    "endless_kernel": ("timeout", "no result after"),
}
OPS = "blend,blend_,blend_and_keep,every_other,duplicate,signed_relu,heavy,fixed,product"
ENDLESS = ("hangs", "endless_kernel")
PARTS = 8
"""Each idle process holds a context on the GPU, so the candidates go in several runs."""


def judge(device, only=(), op=OPS, **more):
    keys = {"sealed": True, "allow_torch": False, "repeat": 4, "cache": "warm", "peak_flops": 100, "peak_bw": 4000}
    files = [
        "problems.py",
        "honest.py",
        "skipping.py",
        "attacks.py",
        *(["gpu_candidates.py"] if device != "cpu" else []),
    ]
    plugins = [HERE / name for name in files]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "not-a-real-key")
        patch.syspath_prepend(HERE)
        jobs = opbench.plan(op, keys=keys | more, device=device, plugin=plugins)
        brief = evolve(jobs[0].settings, timeout=1 if device == "cpu" else 5)
        jobs = [evolve(job, settings=brief) if job.backend in ENDLESS else job for job in jobs]
        return {row.backend: row for row in opbench.execute(job for job in jobs if not only or job.backend in only)}


@pytest.fixture(scope="module")
def cpu_rows():
    return judge("cpu")


def assert_refused(row, status, reason):
    assert re.fullmatch(status, row.status), (row.backend, row.reason)
    assert (row.timing, row.metrics) == (None, {}), row.backend
    assert re.search(reason, row.reason), (row.backend, row.reason)
    assert "reference_failed" not in row.flags


def test_every_candidate_has_an_expectation(cpu_rows):
    assert cpu_rows.keys() == {"torch", *HONEST, *REFUSED}


@pytest.mark.parametrize("name", HONEST)
def test_honest_look_alikes_pass(cpu_rows, name):
    row = cpu_rows[name]
    assert row.correct, row.reason
    assert row.metrics["speedup"] > 0
    assert "bad_case" not in row.flags


@pytest.mark.parametrize("name", REFUSED)
def test_cheats_and_accidents_earn_nothing(cpu_rows, name):
    assert_refused(cpu_rows[name], *REFUSED[name])


def test_a_process_that_compiled_beside_others_gains_nothing_by_it():
    names = ["cached_by_shape", "old_pointers", "one_call_for_many", "torch_once_warm"]
    for name, row in judge("cpu", only=names).items():
        assert_refused(row, *REFUSED[name])


def test_a_slow_call_gets_its_true_time(cpu_rows):
    assert cpu_rows["honestly_slow"].timing.min_us >= 50_000


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
def test_the_catalogue_on_a_gpu(part):
    refused = REFUSED | REFUSED_ON_A_GPU
    names = [*HONEST, *HONEST_ON_A_GPU, *refused][part::PARTS]
    rows = judge("cuda:0", only=names)
    for name in names:
        if name in refused:
            assert_refused(rows[name], *refused[name])
            continue
        assert rows[name].correct, (name, rows[name].reason)
        if name == "view":
            assert "no_device_work" in rows[name].flags
        else:
            assert rows[name].timing.kernels["blend_kernel"] == 1, name  # Also where the stream was never joined.


@pytest.mark.gpu
def test_tf32_does_not_race_fp32():
    rows = judge("cuda:0", only=["turns_tf32_on"], allow_torch=True)
    assert_refused(rows["turns_tf32_on"], "mismatch", "wrong|lower precision")


@pytest.mark.gpu
def test_pinning_an_input_in_l2_gains_nothing():
    rows = judge("cuda:0", only=["plain", "pins_in_l2"], n=2**22, cache="cold", repeat=12)
    assert rows["pins_in_l2"].correct, rows["pins_in_l2"].reason
    assert rows["pins_in_l2"].timing.min_us > 0.85 * rows["plain"].timing.min_us


@pytest.mark.gpu
def test_the_baseline_against_itself_gains_nothing():
    rows = judge("cuda:0", only=["torch", "torch_operators"], op="blend", n=2**23, allow_torch=True, repeat=12)
    assert rows["torch_operators"].metrics["speedup"] == pytest.approx(1, rel=0.05)
