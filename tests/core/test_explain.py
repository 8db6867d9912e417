"""What limits a row, its launches, and the tools that watch a call."""

import json

import pytest
from attrs import evolve

import opbench
from opbench import Launch, Sample, Settings, Timer, Work
from opbench.engine import inspection
from opbench.sdk import DeviceTools, Findings, bound_of, with_metrics
from opbench.worker.devices.cpu import Cpu
from opbench.worker.timing.sampler import Series, sample_together
from support.results import PEAKS, row, write_run


def timed(microseconds, work, launches=(), **timing):
    plain = row(microseconds, work=work)
    details = {"kernels": {"k": len(launches) or 1}, "launches": tuple(launches)} | timing
    return with_metrics(evolve(plain, timing=evolve(plain.timing, **details)), PEAKS, None)


def launch(start_us=0, duration_us=100, **resources):
    return Launch(name="k", start_us=start_us, duration_us=duration_us, **resources)


@pytest.mark.parametrize(
    ("microseconds", "work", "kind"),
    [
        (2, Work(read_bytes=4000), "launch"),
        (4.5, Work(read_bytes=12e6), "memory"),
        (200, Work(read_bytes=1e8, flops=1e11), "compute"),
        (200, Work(read_bytes=5e8, flops=1e9), "memory"),
        (9000, Work(read_bytes=1e8), "neither"),
        (45, Work(read_bytes=2e6, flops=3e8), "neither"),
    ],
)
def test_the_limit_is_named(microseconds, work, kind):
    assert bound_of(timed(microseconds, work)).kind == kind


def test_a_row_far_from_both_peaks_is_bound_by_neither():
    slow = timed(9000, Work(read_bytes=1e6, flops=1e11))
    assert slow.metrics["mbu"] < slow.metrics["mfu"] < 0.1
    assert "neither memory nor compute limits it" in opbench.explain(slow)


@pytest.mark.parametrize(
    ("moved", "launches", "advice"),
    [
        (1e8, [launch(0, 30), launch(30, 35), launch(65, 35)], "fusing"),
        (1e8, [launch(core_share=0.06, local_bytes=64)], "only 6% of the cores"),
        (1e8, [launch(core_share=1, local_bytes=64)], "64 bytes a thread"),
        (1e8, [launch(core_share=1)], "--profile"),
        (2.8e8, [launch(core_share=0.06)], "little is left"),
    ],
)
def test_the_likely_cause_is_named(moved, launches, advice):
    assert advice in bound_of(timed(100, Work(read_bytes=moved), launches)).advice


def test_a_stored_run_is_explained(cli, tmp_path):
    first = launch(0, 60, grid=(128, 2, 1), block=(256, 1, 1), registers=40, shared_bytes=2048, core_share=1)
    launches = [first, launch(10, 5), launch(67, 40)]
    slow = timed(100, Work(read_bytes=1e8), launches, kernels={"k": 5}, flags=("host_bound",), eager_us=180)
    write_run(tmp_path / "run", [slow, row(backend="triton", status="mismatch")])
    text, failed = cli("explain", tmp_path / "run").stdout.split("\n\n")
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "rms_norm torch (rows=1024 dtype=bf16 fwd): 100.0 µs",
        "memory-bound: 1,000.0 GB/s, 33% of the peak; there is room to gain, and --profile shows where",
        "in eager code the host takes 180.0 µs a call to launch it; a graph avoids that",
        "kernel gap time grid block registers shared",
        "k 60.00 µs 128×2 256 40 2,048 B",
        "k 5.00 µs",
        "k 7.00 µs 40.00 µs",
        "… and 2 more launches",
    ]
    assert failed.strip().endswith("no time (it went wrong)")
    assert opbench.explain(slow) == text


def test_a_row_keeps_the_launches_of_its_most_typical_sample():
    class Scripted(Timer):
        name, times = "scripted", iter([1, 90, 5, 7, 2, 6, 80])

        def sample(self, prepare, call, count):
            times = [next(self.times) for _ in range(count)]
            return [Sample(time, ("k",), launches=(launch(0, time),) * 40 * (time != 6)) for time in times]

    platform = Cpu()
    platform.activate(platform.detect()[0])
    settings = Settings(scope="kernel_only", cache="warm", repeat=7)
    series = Series(platform, settings, lambda: None, timer=Scripted())
    sample_together([series], settings)
    assert series.timing().launches == (launch(0, 5),) * 32


class Tools(DeviceTools):
    platform = "cpu"

    def sanitize(self, job):
        return Findings(verdict="faulty", lines=(f"a race in {job.case['rows']} rows",))

    def profile(self, job, report):
        return Findings(verdict="clean", lines=("fine",), details={"report": str(report)})


def test_run_hands_each_backends_last_case_to_the_tools(monkeypatch, tmp_path, capsys):
    from opbench.cli.commands.run import command

    def run(out, *flags):
        words = ["rms_norm", "--backend=torch", "--rows=2,3", "--cols=8", "--check_only=true", "--hazards=off"]
        with opbench.Engine("in-process"):
            words += ["--executor=in-process", "--device=cpu", "--peak_bw=1", "--peak_flops=1"]
            return command.main([*words, f"--out={tmp_path / out}", *flags], standalone_mode=False)

    assert run("none", "--profile") == 4
    assert "there is no such tool for cpu" in capsys.readouterr().out
    monkeypatch.setattr(inspection, "_tools_on", lambda _: Tools())
    assert run("both", "--profile", "--sanitize", "--json") == 1
    first, last = (each["extra"] for each in json.loads(capsys.readouterr().out))
    assert "sanitizer" not in first
    assert last["sanitizer"] == {"verdict": "faulty", "summary": ["a race in 3 rows"]}
    assert last["profile"]["report"].startswith(str(tmp_path / "both" / "rms_norm_torch"))
