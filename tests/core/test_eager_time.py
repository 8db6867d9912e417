"""The time of a call in a plain loop, on a device whose queue and clock are simulated."""

import contextlib
import io
import itertools
from types import SimpleNamespace

import pytest
import torch
from attrs import evolve

import opbench
from opbench import Implementation, Op, Sample, Timer
from opbench.worker.devices import discovery
from opbench.worker.sealed.judge.time_audit import SealedSeries
from opbench.worker.timing import eager_loop
from opbench.worker.timing.sampler import sample_together
from support.results import row, timing, write_run
from support.running import run_here

TWICE = Op(
    name="twice",
    params={"n": 64},
    dtypes=("fp32",),
    inputs=lambda case: {"x": case.randn(case["n"])},
    reference=lambda x: 2 * x,
    differentiable=("x",),
)


class Queue(Timer):
    name = "simulated"

    def __init__(self):
        self.now = self.idle_at = self.last = 0.0

    def launch(self, host_us, kernel_us):
        self.now += host_us / 1e6
        self.idle_at, self.last = max(self.idle_at, self.now) + kernel_us / 1e6, kernel_us

    def synchronize(self):
        self.now = max(self.now, self.idle_at)

    def sample(self, prepare, call, count):
        for step in [prepare, call] * count:
            step()
            self.synchronize()
        return [Sample(self.last, ("kernel",))] * count


@pytest.fixture
def queue(monkeypatch):
    queue, platform = Queue(), discovery.activate("cpu", "cpu")
    monkeypatch.setattr(platform, "asynchronous", True)
    monkeypatch.setattr(platform, "truth_device", "cpu")
    monkeypatch.setattr(platform, "synchronize", queue.synchronize)
    monkeypatch.setattr(platform, "timer", lambda _: queue)
    monkeypatch.setattr(eager_loop, "time", SimpleNamespace(perf_counter=lambda: queue.now))
    return queue


@pytest.mark.parametrize(("host_us", "kernel_us"), [(30, 2), (30, 30), (30, 1000), (200, 150), (30, 50_000)])
def test_the_eager_time_is_the_longer_of_launch_and_kernel(queue, host_us, kernel_us):
    def mine(x):
        queue.launch(host_us, kernel_us)
        return 2 * x

    measured = run_here(TWICE, {"mine": mine})["mine"].timing
    assert (measured.host_us, measured.eager_us) == pytest.approx((host_us, max(host_us, kernel_us)))
    assert ("host_bound" in measured.flags) == (host_us > kernel_us)


def test_the_lone_calls_of_a_sealed_job_do_not_make_a_row_host_bound(queue):
    state = SimpleNamespace(
        context=SimpleNamespace(platform=discovery.activate("cpu", "cpu")),
        job=SimpleNamespace(settings=opbench.Settings(scope="kernel_only", cache="warm", repeat=3)),
        attempt=contextlib.nullcontext,
        has_failed=lambda: False,
    )
    report = SimpleNamespace(sample=Sample(50, ("kernel",)), host_us=140, forward_us=0)
    series = SealedSeries(state, lambda _: SimpleNamespace(report=report, outside_us=900), None)
    sample_together([series], state.job.settings)
    measured = series.timing()
    assert (measured.median_us, measured.host_us, "host_bound" in measured.flags) == (50, 140, False)


def test_the_hand_over_to_autograd_does_not_make_a_row_host_bound(queue):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)

        @staticmethod
        def backward(_, dy):
            queue.launch(50 + 40 * torch._C._is_multithreading_enabled(), 70)
            return 2 * dy

    measured = run_here(TWICE, {"mine": lambda x: Twice.apply(x)}, mode="bwd")["mine"].timing
    assert (measured.host_us, measured.eager_us) == pytest.approx((50, 90))
    assert "host_bound" not in measured.flags


def test_a_result_that_is_wrong_only_while_the_device_is_busy_fails(queue):
    def mine(x):
        was_busy = queue.idle_at > queue.now
        queue.launch(10, 100)
        return 3 * x if was_busy else 2 * x

    assert "in a loop of calls" in run_here(TWICE, {"mine": mine})["mine"].reason


def test_each_call_of_an_op_in_place_starts_from_the_inputs(queue):
    def mine(x):
        queue.launch(10, 100)
        x.mul_(2)

    in_place = evolve(TWICE, reference=lambda x: x.mul_(2) is None or None, mutates=("x",), differentiable=())
    assert run_here(in_place, {"mine": mine})["mine"].timing.eager_us == pytest.approx(100)


def test_a_backend_that_cannot_be_looped_keeps_its_kernel_time(queue):
    def call(x):
        if queue.idle_at > queue.now:
            raise MemoryError
        queue.launch(10, 100)
        return 2 * x

    with_state = Implementation(op="twice", backend="stateful", build=lambda _: call, reset=lambda: None)
    rows = run_here(TWICE, {"hungry": call, "stateful": with_state}).values()
    assert [(each.status, each.time_us, each.timing.eager_us) for each in rows] == [("ok", 100, None)] * 2


def contest(*times, **fields):
    rows = [
        row(backend=name, timing=evolve(timing(kernel_us), eager_us=eager_us))
        for name, (kernel_us, eager_us) in zip(("torch", "triton", "cuda"), times, strict=False)
    ]
    return [*rows[:-1], evolve(rows[-1], **fields)]


def lines_of(rows):
    opbench.print_table(rows, shown := io.StringIO())
    return [" ".join(line.split()) for line in shown.getvalue().splitlines()]


def test_tables_name_both_winners_where_launching_changes_the_order(cli, tmp_path):
    rows = contest((8, 13), (5, 30), (4, 20), limits={"graph": "refused: it waits for the device"})
    cli("report", write_run(tmp_path / "run", rows), "--format", "md", "--out", "out")
    markdown = (tmp_path / "out/report.md").read_text().replace("| ", "").splitlines()
    for lines, (backend, eager, note) in itertools.product(
        (lines_of(rows), markdown),
        [("torch", "13.00 µs", "fastest in eager code"), ("triton", "30.00 µs", "in a graph")],
    ):
        assert any(line.startswith(backend) and eager in line and note in line for line in lines), lines


def test_tables_leave_the_eager_time_out_where_it_changes_nothing():
    assert not any("eager" in line for line in lines_of(contest((8, 13), (5, 14))))
