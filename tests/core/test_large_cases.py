"""Cases that are large for their device: few copies, a truth in slices where that is valid, and the same verdicts."""

import ctypes
import itertools

import pytest
import torch
from attrs import evolve

import opbench
from opbench import Op
from opbench.worker.check import memory, tensors
from opbench.worker.check.input_set import InputSource
from opbench.worker.compare.timed_results import KnownGood
from opbench.worker.devices import discovery
from support.running import run_here

ROWS, COLS = 6, 512


def op_of(reference, inputs=lambda case: {"x": case.randn(case["rows"], case["cols"])}, **fields):
    params = {"rows": ROWS, "cols": COLS}
    return Op(name="large", params=params, dtypes=("fp32",), inputs=inputs, reference=reference, **fields)


def softmax(x):
    return x.softmax(1)


SOFTMAX = op_of(softmax, fixed_inputs=True)


@pytest.fixture(autouse=True)
def _small_device(monkeypatch):
    monkeypatch.setenv("OPBENCH_MEMORY_GB", "0.0001")
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of each test's time, and hide a cycle.


def last_row_wrong(x):
    out = softmax(x)
    out[-1] *= 1.01
    return out


def unwritten(x):
    out = torch.empty_like(x)
    out[:-1] = softmax(x[:-1])
    return out


def past_the_end(x):
    out = torch.empty_like(x).copy_(softmax(x))
    ctypes.memset(out.data_ptr() + out.nbytes, 0, 4)  # Its first call has a guard band there.
    return out


def changes_its_input(x):
    out = softmax(x)
    x[-1, -1] = 0
    return out


def wrong_from_call(first):
    calls = itertools.count()
    return lambda x: last_row_wrong(x) if next(calls) == first else softmax(x)


def one_buffer():
    buffer = torch.empty(ROWS, COLS)
    return lambda x: buffer.copy_(softmax(x))


def test_wrong_kernels_fail_in_the_same_words_as_on_a_roomy_device(monkeypatch):
    def rows():
        faulty = (last_row_wrong, unwritten, past_the_end, changes_its_input)
        return run_here(SOFTMAX, {"torch": None} | {kernel.__name__: kernel for kernel in faulty}, cache="cold")

    large = rows()
    monkeypatch.delenv("OPBENCH_MEMORY_GB")
    usual = rows()
    assert [row.status for row in large.values()] == ["ok", "mismatch", "mismatch", "rejected", "rejected"]
    assert "the last row" in large["last_row_wrong"].reason
    assert [row.reason for row in large.values()] == [row.reason for row in usual.values()]
    assert large["torch"].check.max_abs_error == usual["torch"].check.max_abs_error
    assert (large["torch"].extra, usual["torch"].extra) == ({"truth": "in slices"}, {})
    assert len(large["torch"].timing.samples_us) == 2


def test_one_wrong_timed_call_and_a_reused_buffer_are_found():
    rows = run_here(SOFTMAX, {"flaky": wrong_from_call(6), "reusing": one_buffer(), "torch": None}, hazards=True)
    assert (rows["flaky"].status, "in a timed call" in rows["flaky"].reason) == ("mismatch", True)
    assert (rows["reusing"].hazard, rows["torch"].status, rows["torch"].limits) == ("held_result", "ok", {})


def late_rows_scaled(x):
    out = x.clone()
    out[4:] *= 1.001
    return out


MIXING_ROWS = {
    "batch_norm": lambda x: (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt(),
    "frobenius": lambda x: x / x.norm(),
    "faintly": lambda x: x + 1e-7 * x.mean(),
    "by_count": lambda x: x / len(x),
    "running_sum": lambda x: x.cumsum(0),
    "loss": lambda x: x.square().mean(),
    "column_sums": lambda x: x.sum(0, keepdim=True),
    "from_a_size_on": late_rows_scaled,
    "looked_up": lambda x: x[torch.arange(len(x))] * 2,
}


@pytest.mark.parametrize("reference", MIXING_ROWS.values(), ids=MIXING_ROWS)
def test_a_reference_that_mixes_rows_is_not_cut(reference):
    row = run_here(op_of(reference), {"torch": None}, check_only=True)["torch"]
    assert (row.status, row.extra.get("truth")) == ("ok", None)


def test_of_a_square_product_only_the_left_side_is_cut():
    op = op_of(lambda a, b: a @ b, lambda case: {"a": case.randn(40, 40), "b": case.randn(40, 40)})
    rows = run_here(op, {"torch": None, "swapped": lambda a, b: b @ a}, check_only=True)
    assert [(row.status, row.extra["truth"]) for row in rows.values()] == [
        ("ok", "in slices"),
        ("mismatch", "in slices"),
    ]


def test_a_buffer_is_cut_with_its_input_and_saved_whole(tmp_path):
    def double(x, out):
        torch.mul(x, 2, out=out)

    op = op_of(double, lambda case: {"x": case.randn(ROWS, COLS), "out": case.zeros(ROWS, COLS)}, outputs=("out",))
    rows = run_here(op, {"torch": None, "idle": lambda x, out: None}, folder=tmp_path, save=True)
    assert (rows["torch"].status, rows["torch"].extra["truth"], rows["idle"].status) == ("ok", "in slices", "mismatch")
    outputs, truths = (torch.load(tmp_path / file["path"]) for file in rows["torch"].extra["saved"].values())
    assert torch.equal(outputs["out"].double(), truths["out"])


def test_a_kernel_that_needs_the_probes_passes_on_slices():
    op = op_of(lambda x: x - 1e3, lambda case: {"x": case.rand(ROWS, COLS) + 1e3}, input_sets=("plain",))
    backends = {"one_step_off": lambda x: torch.nextafter(x, 2 * x) - 1e3, "wrong": lambda x: x - 999}
    rows = run_here(op, backends, check_only=True)
    assert [(row.status, row.extra["truth"]) for row in rows.values()] == [
        ("ok", "in slices"),
        ("mismatch", "in slices"),
    ]


def test_a_backward_pass_has_a_whole_truth():
    rows = run_here(
        evolve(SOFTMAX, differentiable=("x",)),
        {"torch": None, "wrong": lambda x: softmax(x + 0.01 * (x - x.detach()))},
        mode="bwd",
    )
    assert [(row.status, row.extra) for row in rows.values()] == [("ok", {}), ("mismatch", {})]


def short_of_memory(reference, times=1000):
    """The reference, which runs out of memory on whole float64 inputs."""
    refusals = itertools.count()

    def limited(x):
        if x.dtype == torch.float64 and len(x) == ROWS and next(refusals) < times:
            raise torch.OutOfMemoryError("no room")
        return reference(x)

    return limited


def test_a_lack_of_memory_leads_to_slices_whatever_the_size(monkeypatch):
    monkeypatch.delenv("OPBENCH_MEMORY_GB")
    assert run_here(op_of(short_of_memory(softmax)), {"torch": None})["torch"].extra == {"truth": "in slices"}
    assert run_here(op_of(short_of_memory(MIXING_ROWS["frobenius"])), {"torch": None})["torch"].status == "oom"


def test_the_host_comes_before_a_weaker_truth_which_is_flagged(monkeypatch):
    right = MIXING_ROWS["frobenius"]
    backends = {"right": right, "wrong": lambda x: 1.001 * right(x)}
    rows = run_here(op_of(short_of_memory(right)), backends, check_only=True)
    assert (rows["right"].flags, rows["wrong"].status) == (
        ("check_only", "low_precision_truth", "no_hazards"),
        "mismatch",
    )
    monkeypatch.setattr(memory, "host_has_room", lambda *_: True)
    rows = run_here(op_of(short_of_memory(right, times=1)), backends, check_only=True)
    assert (rows["right"].flags, rows["right"].extra) == (("check_only", "no_hazards"), {"truth": "on the host"})


def test_a_sealed_job_never_gets_the_weaker_truth():
    op, settings = op_of(short_of_memory(MIXING_ROWS["frobenius"])), opbench.Settings(sealed=True)
    place = {"device": "cpu", "device_ids": ("cpu",), "platform": "cpu"}
    job = opbench.Job(op=op.name, case={"dtype": "fp32"}, mode="fwd", backend="torch", settings=settings, **place)
    with pytest.raises(MemoryError, match="no room for the truth"):
        InputSource(op, job, discovery.activate("cpu", "cpu")).draw().reference.expected  # noqa: B018


def test_a_weaker_truth_of_a_later_input_set_is_flagged_too():
    def reference(x):
        if x.dtype == torch.float64 and x.abs().max() < 0.1:
            raise torch.OutOfMemoryError("no room")
        return x / x.norm()

    assert "low_precision_truth" in run_here(op_of(reference), {"torch": None})["torch"].flags


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.bool])
def test_a_fingerprint_tells_any_change(dtype, monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE", 100)
    good = (torch.arange(1, 7 * 301 + 1).view(7, 301) % 3).to(dtype)
    known, last, moved = KnownGood({"out": good}, large=True), good.clone(), good.roll(1, 0)
    last[-1, -1] = not last[-1, -1]
    others = [last, moved, good.t(), None, *([] if dtype == torch.bool else [torch.cat([-good[:2], good[2:]])])]
    assert known.matches({"out": good.clone()})
    assert not any(known.matches({"out": other}) for other in others)


def test_a_whole_job_holds_under_three_times_its_inputs_and_outputs(monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE", 2**13)
    monkeypatch.setattr("opbench.worker.hazards.round._MOST_ELEMENTS", {False: 2**10})
    monkeypatch.setattr("opbench.worker.check.guard_bands.GUARD_BYTES", 2**10)
    monkeypatch.setattr("opbench.worker.check.sliced_truth._SLICES", 16)
    monkeypatch.setattr("opbench.worker.compare.tolerance._CHUNK", 2**12)
    op, case = evolve(SOFTMAX, input_sets=("plain", "small")), {"rows": 16, "cols": 8192}
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        rows = run_here(op, {"torch": None, "rival": softmax}, case=case, hazards=True)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert [row.status for row in rows.values()] == ["ok", "ok"]
    assert 1 < peak / (2 * 16 * 8192 * 4) < 3


def test_a_bad_memory_figure_is_named(monkeypatch):
    monkeypatch.setenv("OPBENCH_MEMORY_GB", "lots")
    assert "OPBENCH_MEMORY_GB must be a number" in run_here(SOFTMAX, {"torch": None})["torch"].reason


SEALED = """
    import torch
    from opbench import Implementation, Op, hookimpl

    def last_row_wrong(x):
        out = x.softmax(1)
        out[-1] *= 1.01
        return out

    def changes_its_input(x):
        out = x.softmax(1)
        x[-1, -1] = 0
        return out

    def remembering(x, seen={}):
        key = x[0, :4].sum().item()
        return seen.setdefault(key, x.softmax(1)).clone()

    @hookimpl
    def opbench_ops():
        inputs = lambda case: {"x": case.randn(case["rows"], 512)}
        yield Op(
            name="large", params={"rows": 6}, dtypes=("fp32",), inputs=inputs, reference=lambda x: x.softmax(1),
            fixed_inputs=True, ruled_out=("layout", "address", "values"),
        )

    @hookimpl
    def opbench_implementations():
        yield Implementation(op="large", backend="honest", build=lambda _: lambda x: x.softmax(1))
        for kernel in (last_row_wrong, changes_its_input, remembering):
            yield Implementation(op="large", backend=kernel.__name__, build=lambda _, kernel=kernel: kernel)
"""


def test_sealed_jobs_are_judged_and_timed(write):
    keys = {"sealed": True, "allow_torch": True, "repeat": 2, "cache": "warm", "peak_flops": 100, "peak_bw": 4000}
    backends = "torch,honest,last_row_wrong,changes_its_input,remembering"
    rows = opbench.run("large", keys=keys, device="cpu", plugin=[write("large.py", SEALED)], backend=backends)
    assert {row.backend: row.status for row in rows} == {
        "torch": "ok",
        "honest": "ok",
        "last_row_wrong": "mismatch",
        "changes_its_input": "rejected",
        "remembering": "mismatch",
    }
    assert all(row.timing and row.extra["truth"] == "in slices" for row in rows if row.correct)


@pytest.mark.gpu
def test_on_a_gpu(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("OPBENCH_MEMORY_GB", "8")
    case = {"rows": 4096, "cols": 65536}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    rows = run_here(SOFTMAX, {"torch": None, "wrong": last_row_wrong}, case=case, device="cuda:0", hazards=True)
    assert (rows["torch"].status, rows["torch"].extra["truth"]) == ("ok", "in slices")
    assert rows["torch"].limits.keys() <= {"far_offsets", "huge"}  # They take more than this share.
    assert (rows["wrong"].status, "the last row" in rows["wrong"].reason) == ("mismatch", True)
    # Pieces have a fixed size, which counts for more here than in a case that fills the device.
    assert torch.cuda.max_memory_allocated() - before < 4 * (2 * 4096 * 65536 * 4)

    def frobenius_on_the_host(x):
        if x.is_cuda and x.dtype == torch.float64:
            raise torch.OutOfMemoryError("no room")
        return x / x.norm()

    monkeypatch.setenv("OPBENCH_MEMORY_GB", "0.0001")
    row = run_here(op_of(frobenius_on_the_host), {"torch": None}, device="cuda:0")["torch"]
    assert (row.status, row.extra["truth"]) == ("ok", "on the host")


@pytest.mark.gpu
def test_sealed_on_a_gpu(write):
    keys = {"sealed": True, "allow_torch": True, "repeat": 2, "peak_flops": 100, "peak_bw": 4000}
    plugin = write("large.py", SEALED)
    rows = opbench.run("large", keys=keys, device="cuda:0", plugin=[plugin], backend="honest,changes_its_input")
    assert {row.backend: row.status for row in rows} == {"honest": "ok", "changes_its_input": "rejected"}
