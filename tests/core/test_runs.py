"""A run from end to end: the example plugin, the rows, the table and the commands around them."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from attrs import evolve

import opbench
from opbench import BadInput, Check, Peaks, Result, Settings, Timing, Unsupported, Work, sdk
from opbench.engine.device_pool import environment_with_peaks
from opbench.engine.device_runner import DeviceRunner
from opbench.files.peaks import store_peaks
from opbench.results.derive import with_flat_series, with_metrics
from opbench.worker.timing.calibration import attainable
from support import results
from support.running import QUICK

EXAMPLE = Path(__file__).parents[2] / "docs/examples/scale.py"


def timed(microseconds=10.0, **fields):
    timing = Timing(scope="kernel_only", timer="wall", cache="cold", median_us=microseconds)
    timing = evolve(timing, ci_low_us=microseconds, ci_high_us=microseconds)
    base = Result(
        op="op",
        case={"n": 1, "dtype": "bf16"},
        mode="fwd",
        backend="torch",
        axis="n",
        settings=Settings(),
        status="ok",
        check=Check(passed=True),
        timing=timing,
    )
    return evolve(base, **fields)


def test_the_example_plugin_runs_and_its_folder_tells_how(cli):
    outcome = cli(
        "run",
        "--plugin",
        EXAMPLE,
        "--rows=16",
        "--factor=2,3",
        "--mode=fwd,bwd",
        "--repeat=6",
        "--peak_flops=1",
        "--peak_bw=1000",
        "--out=run",
    )
    assert outcome.code == 0
    assert "unsupported scale doubling (2 cases): only doubles" in outcome.stdout
    rows = opbench.load("run")
    assert [(row.backend, row.status) for row in rows] == [("torch", "ok"), ("doubling", "ok")] * 2 + [
        ("torch", "ok"),
        ("doubling", "unsupported"),
    ] * 2
    torch, doubling = rows[:2]
    assert doubling.work == Work(flops=16 * 1024, read_bytes=65536, write_bytes=65536)
    assert doubling.metrics["speedup"] == torch.timing.median_us / doubling.timing.median_us
    assert doubling.metrics["mbu"] == pytest.approx(131072 / doubling.timing.median_us / 1e6)
    info = json.loads(Path("run/run.json").read_text())
    assert (info["format"], info["command"].split()[:2]) == (1, ["opbench", "run"])
    assert {"torch", "python", "opbench-core"} <= info["environments"][0]["versions"].keys()
    assert "tf32" in info["environments"][0]["precision"]


def test_nothing_that_can_run_is_exit_3(cli):
    assert cli("run", "--plugin", EXAMPLE, "--factor=3", "--backend=doubling").code == 3


def test_torch_compile_runs_only_when_named_and_for_every_shape(write):
    assert "torch-compile" not in {job.backend for job in opbench.plan(plugin=EXAMPLE)}
    counting = write(
        "counting.py",
        """
        import torch
        from opbench import Op, hookimpl

        def backend(graph, inputs):
            return lambda x: (graph(x)[0] + 1,)

        torch.compile = lambda function, real=torch.compile, **options: real(function, backend=backend, **options)

        @hookimpl
        def opbench_ops():
            inputs = lambda case: {"x": case.randn(case["n"])}
            yield Op(name="sine", params={"n": 1}, inputs=inputs, reference=lambda x: x.sin())
        """,
    )
    # This compiler is wrong on purpose: a shape that fell back to eager mode would pass.
    rows = opbench.run(plugin=counting, backend="torch-compile", keys={**QUICK, "n": list(range(2, 13))})
    assert {row.status for row in rows} == {"mismatch"}


def test_two_suppliers_of_one_name_are_both_named(cli, write):
    twin = write("twin.py", EXAMPLE.read_text())
    outcome = cli("run", "--plugin", EXAMPLE, "--plugin", twin)
    assert outcome.code == 2
    assert str(EXAMPLE) in outcome.stderr
    assert str(twin) in outcome.stderr


def test_a_broken_plugin_is_named_and_the_others_go_on(cli, write, tmp_path, monkeypatch):
    write("site/broken.py", "import absent_library")
    write("site/broken-1.dist-info/METADATA", "Name: broken\nVersion: 1\n")
    write("site/broken-1.dist-info/entry_points.txt", "[opbench.ops]\nbroken = broken\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    outcome = cli("run", "rms_norm", "--backend=torch", "--rows=2", "--check_only")
    assert outcome.code == 0
    assert "broken (broken) failed to load: ModuleNotFoundError: No module named 'absent_library'" in outcome.stderr
    assert cli("doctor", "--device=cpu").code == 1


def test_list_doctor_and_calibrate(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPBENCH_CACHE_DIR", str(tmp_path))
    listed = cli("list", "--json").json
    assert set(listed) == {"ops", "datasets", "backends", "plugins", "devices"}
    assert "rms_norm" in [op["name"] for op in listed["ops"]]
    assert re.search(r"(?s)arguments\n +x, weight, eps\n.*rows +8192", cli("list", "rms_norm").stdout)
    assert "cos(self: Tensor" in cli("list", "aten::cos").stdout
    assert re.search(r"tilelang .*lacks no_weights", cli("list", "rms_norm").stdout)
    [measured] = cli("calibrate", "--device=cpu", "--json").json
    assert min(measured["peaks"]["gbps"], measured["peaks"]["tflops"]["fp32"]) > 0
    [found] = cli("doctor", "--device=cpu", "--json").json["devices"]
    assert found["peaks"] == measured["peaks"]
    assert [each["measured_us"] >= each["nominal_us"] for each in found["timer"]] == [True] * 4
    assert "1000 µs reads" in cli("doctor", "--device=cpu").stdout


def test_help_and_reading_results_or_kernel_files_import_no_torch():
    code = (
        "import sys, opbench.cli.main as m; m.build(); from opbench import load, run, sdk; "
        "sdk.load_group('toolchains'); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"


def test_bench_times_any_callable():
    calls = []
    timing = opbench.bench(
        lambda: calls.append("call"), "cpu", reset=lambda: calls.append("reset"), warmup=1, repeat=7, cache="warm"
    )
    assert calls == ["reset", "call"] * (8 + ("torch._dynamo" in sys.modules))  # One more looks for an eager fallback.
    assert (len(timing.samples_us), timing.scope, timing.cache) == (7, "kernel_only", "warm")
    with pytest.raises(BadInput, match="nearest is 'repeat'"):
        opbench.bench(print, "cpu", repeet=3)
    with pytest.raises((BadInput, Unsupported), match="device"):
        opbench.bench(print, "cuda:99")


def test_readers_ignore_new_fields_and_refuse_a_newer_format(tmp_path):
    stored = json.loads(sdk.to_json(timed()))
    (tmp_path / "results.jsonl").write_text(json.dumps({**stored, "new": 1}) + '\n{"torn')
    assert opbench.load(tmp_path) == [timed()]
    (tmp_path / "results.jsonl").write_text(json.dumps({**stored, "format": 2}))
    with pytest.raises(BadInput, match="has format 2"):
        opbench.load(tmp_path)


def test_a_rate_past_the_peak_is_clamped_and_flagged_unless_the_cache_explains_it():
    peaks = Peaks(tflops={"bf16": 100}, gbps=1000, cache_bytes=10**7)
    works = (Work(flops=2 * 10**9), Work(read_bytes=2 * 10**7), Work(read_bytes=3 * 10**7))
    rows = [with_metrics(timed(work=work), peaks, None) for work in works]
    assert [row.flags for row in rows] == [("above_peak",), (), ("above_peak",)]
    assert (rows[0].metrics, rows[1].metrics) == ({"tflops": 200, "mfu": 1}, {"gbps": 2000, "mbu": 1})


def test_a_series_whose_time_ignores_its_work_is_flagged():
    def flagged(time_of):
        rows = [timed(time_of(n), case={"n": n}, work=Work(flops=n)) for n in (1, 4, 16)]
        return ["flat_series" in row.flags for row in with_flat_series(rows)]

    assert (flagged(lambda n: 10), flagged(lambda n: 10 + n)) == ([True] * 3, [False] * 3)


def test_the_table_marks_the_fastest_correct_backend_and_keeps_text_as_text():
    rows = [
        timed(30),
        timed(20, backend="quick", flags=("noisy",)),
        timed(1, backend="unchecked", check=None),
        timed(backend="[bold]bad\x1b[2J", status="crash", reason="[/oops]", timing=None, check=None),
    ]
    opbench.print_table(rows, shown := io.StringIO())
    assert re.findall(r"(\w+) \*", shown.getvalue()) == ["quick"]
    assert all(text in shown.getvalue() for text in ("[bold]bad", "[/oops]", f"noisy: {sdk.FLAGS['noisy']}"))
    assert "\x1b" not in shown.getvalue()


@pytest.mark.parametrize(("stored", "contended", "gbps"), [(False, False, 1), (True, True, 1), (True, False, 2)])
def test_peaks_from_a_shared_device_are_replaced_once_it_is_idle(monkeypatch, tmp_path, stored, contended, gbps):
    monkeypatch.setenv("OPBENCH_CACHE_DIR", str(tmp_path))
    environment = opbench.Environment(device=opbench.Device(id="cpu", name="chip", platform="cpu"))
    store_peaks(environment.device, Peaks(gbps=1, provisional=stored))
    lane = SimpleNamespace(environment=lambda: environment, ask={"contended": contended, "peaks": {"gbps": 2}}.get)
    job = SimpleNamespace(unsupported=None, settings=Settings())
    lane.measure_peaks = lambda device: DeviceRunner.measure_peaks(lane, device)
    assert environment_with_peaks(lane, [job]).peaks.gbps == gbps


def test_the_table_holds_apart_rows_that_differ_in_a_setting():
    opbench.print_table([timed(settings=Settings(atol=atol)) for atol in (0, 0.5)], shown := io.StringIO())
    assert re.findall(r"atol=\S+|\*", shown.getvalue()) == ["atol=0", "atol=0.5"]


def test_a_dtype_that_torch_emulates_gets_the_peak_of_the_units_that_can_do_its_work():
    assert attainable({"bf16": 1, "int8": 2, "fp32": 9, "fp64": 4}) == {"bf16": 9, "int8": 9, "fp32": 9, "fp64": 4}
    assert attainable({"bf16": 800, "int8": 870, "fp8": 1500}) == {"bf16": 800, "int8": 1500, "fp8": 1500}


def test_doctor_gives_each_reason_once(cli):
    absent = opbench.catalogue().absent_platforms
    shown = cli("doctor", "--device=cpu").stdout
    assert all(name in shown and shown.count(f": {reason}\n") == 1 for name, reason in absent.items())


def test_a_run_folder_may_be_under_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cli("run", "rms_norm", "--backend=torch", "--device=cpu", "--check_only", "--out=~/typed").code == 0
    device = opbench.catalogue().devices[-1:]
    opbench.run("rms_norm", backend="torch", device=device, keys={"check_only": True}, out="~/called")
    assert opbench.load(tmp_path / "home/typed")
    assert opbench.load(tmp_path / "home/called")
    assert not (tmp_path / "~").exists()


def test_a_comparison_warns_of_other_inputs(tmp_path):
    before = results.write_run(tmp_path / "before", [results.row()])
    after = results.write_run(tmp_path / "after", [results.row(settings={"inputs": "real.pt"}, time=None)])
    assert "the inputs differ" in sdk.to_json(opbench.compare(before, after))
