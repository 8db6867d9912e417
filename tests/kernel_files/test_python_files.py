import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import opbench
from support.kernel_files import EXAMPLES, ORIGINAL_KEYS, QUICK, run_kernel, statuses

SETUP = """
import torch

def at(tensor, index):
    import ctypes
    return torch.frombuffer(ctypes.c_float.from_address(tensor.data_ptr() + 4 * index), dtype=torch.float32)

def setup(M=8, N=33, factor=2.5, seed=None):
    x = torch.randn(M, N, device="cuda")
    return {"inputs": {"x": x, "out": torch.empty_like(x), "factor": factor}, "outputs": ("out",)}

def run_kernel(x, out, factor):
"""
RIGHT = "    torch.mul(x, factor, out=out)\n"
REFERENCE = "def reference(x, out, factor):\n    out.copy_(x * factor)\n"


@pytest.fixture
def scale(write):
    write("scale_ref.py", REFERENCE)
    return write("scale.py", SETUP + RIGHT)


def test_a_right_kernel_gets_a_report_a_summary_and_a_run_folder(cli, scale):
    outcome, summary = run_kernel(cli, scale, "--m", "4", "--repeat=9", "--out=run")
    assert outcome.code == 0
    assert summary["dims"] == {"M": 4, "N": 33, "factor": 2.5}
    assert "using the defaults --N=33 --factor=2.5" in outcome.stderr
    assert summary["signature"] == [
        {"type": "tensor[float32]", "name": "x", "is_const": True},
        {"type": "tensor[float32]", "name": "out", "is_const": False},
        {"type": "float", "name": "factor", "is_const": True},
    ]
    assert (summary["ptr_elems"], summary["total_ptr_bytes"]) == (2 * 4 * 33, 8 * 4 * 33)
    assert (summary["backend"], summary["seed"], summary["repeat"]) == ("triton", 42, 9)
    assert summary["correctness"]["passed"] is True
    baseline, row = opbench.load("run")
    samples = sorted(row.timing.samples_us)
    shown = [1000 * summary["kernel"][name] for name in ("min_ms", "median_ms", "max_ms")]
    assert shown == pytest.approx([samples[0], samples[4], samples[8]])
    assert summary["speedup_vs_reference"] == pytest.approx(baseline.timing.mean_us / row.timing.mean_us)
    assert row.extra["source_sha256"] == hashlib.sha256(scale.read_bytes()).hexdigest()
    assert (row.work.read_bytes, row.work.write_bytes) == (4 * 4 * 33, 4 * 4 * 33)
    assert ("neither memory" if summary["bound"] == "neither" else f"{summary['bound']}-bound") in outcome.stdout


def test_the_last_line_repeats_the_run(cli, write):
    write("a folder/ref.py", "atol = 0.5\n" + REFERENCE)
    first, before = run_kernel(cli, write("a folder/k.py", SETUP + RIGHT), "--N=3,5", "--set", "seed=7", "--out=first")
    command = first.stdout.splitlines()[-1]
    assert "--M=8 --factor=2.5 --N=3,5" in command
    assert "--seed=7 --atol=0.5 --rtol=0.001" in command
    second = cli(*shlex.split(command)[1:], "--out=second")
    assert second.stdout.splitlines()[-1] == command == before["command"]
    assert [(row.case, row.settings) for row in opbench.load("first")] == [
        (row.case, row.settings) for row in opbench.load("second")
    ]


def test_each_fault_is_named_and_never_timed(cli, write, scale):
    faults = {
        "one_wrong": (RIGHT + "    out[5, 7] += 0.01", "mismatch", "out: 1 of 264 values are wrong; worst error 0.01"),
        "idle": ("    pass", "mismatch", "264 of 264"),
        "overrun": (RIGHT + "    at(out, 264).mul_(2)", "rejected", "wrote outside its argument out"),
        "underrun": (RIGHT + "    at(x, -1).zero_()", "rejected", "outside its argument x"),
        "spoiler": (RIGHT + "    x.zero_()", "rejected", "changed its argument x, which is declared read-only"),
        "remembers": ("    out.copy_(vars(torch).setdefault('kept', x * factor))", "mismatch", "reseeded"),
        "raises": ("    raise KeyError('oops')", "error", "oops"),
        "dies": ("    import os; os.abort()", "crash", "SIGABRT"),
    }
    files = [write(f"scale_{name}.py", f"{SETUP}{body}\n") for name, (body, _, _) in faults.items()]
    outcome, summary = run_kernel(cli, scale, *files)
    assert outcome.code == 1
    assert statuses(summary) == ["ok", *(status for _, status, _ in faults.values())]
    for entry, (_, _, message) in zip(summary["results"][1:], faults.values(), strict=True):
        assert message in entry["error"]
        assert entry["kernel"] is entry["reference"] is entry["speedup_vs_reference"] is None
        assert entry["source_sha256"][:8] in outcome.stdout
    wrong = summary["results"][1]["correctness"]
    assert (wrong["passed"], wrong["output"], wrong["first_bad_index"]) == (False, "out", [5, 7])


def test_without_a_reference_nothing_is_called_correct(cli, write):
    outcome, summary = run_kernel(cli, write("alone.py", SETUP + RIGHT))
    assert outcome.code == 0
    assert "correctness was NOT checked" in outcome.stdout
    assert (summary["has_reference"], summary["ref_file"], summary["reference"]) == (False, "", None)
    assert (summary["correctness"]["checked"], summary["correctness"]["passed"]) == (False, None)
    preview = summary["preview"]
    assert preview["after"]["out"] == pytest.approx([2.5 * each for each in preview["before"]["x"]])
    assert summary["kernel"]["median_ms"] > 0


def test_the_command_line_wins_over_the_tolerances_of_the_reference(cli, write):
    write("ref.py", "atol, rtol = 0.1, 0\ndef reference(x, factor):\n    return x * factor\n")
    kernel = write("near.py", SETUP + RIGHT + "    out += 0.05\n")
    assert run_kernel(cli, kernel)[0].code == 0
    outcome, summary = run_kernel(cli, kernel, "--atol=0.01")
    assert (outcome.code, summary["correctness"]["atol"], summary["correctness"]["rtol"]) == (1, 0.01, 0)


def test_in_place_work_is_restored_and_scratch_is_left_unchecked(cli, write):
    write("ref.py", "def reference(x):\n    x.copy_(x.sort().values)\n")
    kernel = write(
        "sort.py",
        """
        import torch

        def setup(**kwargs):
            x = torch.randn(kwargs["n"], dtype=torch.float64) * kwargs.get("spread", 3)
            return {"inputs": {"x": x, "work": torch.zeros_like(x), "label": "any value"}, "outputs": ["x"]}

        def run_kernel(x, work, **_):
            assert (x.diff() < 0).any(), "timed on sorted data"
            x.copy_(work.copy_(x.sort().values))
        """,
    )
    assert "changed its argument work" in run_kernel(cli, kernel, "--n=50")[1]["error"]
    outcome, summary = run_kernel(cli, kernel, "--n=50", "--role", "work=scratch")
    assert (outcome.code, summary["dims"]) == (0, {"n": 50, "spread": 3})
    assert run_kernel(cli, kernel, "--h=50")[0].code == 2


def test_a_file_that_has_no_output_does_not_pass(cli, write):
    write("ref.py", "def reference(x, out, factor): pass")
    outcome, summary = run_kernel(cli, write("k.py", SETUP.replace('("out",)', "[]") + "    pass"))
    assert outcome.code == 2
    assert "returns nothing" in summary["error"]


def test_a_reference_that_writes_nothing_passes_no_kernel(cli, write):
    write("ref.py", "def reference(x, out, factor): out = x * factor")
    outcome, summary = run_kernel(cli, write("k.py", SETUP + "    out = x"))
    assert outcome.code == 2
    assert "writes to none of out" in summary["error"]


def test_setup_takes_negative_numbers_and_fractions_that_have_no_default(cli, write):
    kernel = write("k.py", SETUP.replace("M=8, N=33, factor=2.5", "factor, M=8, N=33, dim=1") + RIGHT)
    outcome, summary = run_kernel(cli, kernel, "--dim=-1", "--Factor=0.5")
    assert (outcome.code, summary["dims"]) == (0, {"factor": 0.5, "M": 8, "N": 33, "dim": -1})


def test_triton_is_checked_in_its_interpreter_on_a_cpu(cli):
    folder = EXAMPLES / "softmax"
    _, summary = run_kernel(cli, folder / "softmax.py", folder / "softmax_broken.py", "--M=2", "--N=100")
    assert statuses(summary) == ["ok", "mismatch"]
    assert (summary["correctness"]["passed"], summary["kernel"]) == (True, None)


def test_a_triton_kernel_in_a_module_beside_the_file_is_interpreted_too(cli, write):
    write("library.py", (EXAMPLES / "softmax/softmax.py").read_text())
    own = "import library\ndef setup(**keys): return library.setup(M=2, N=100)\n"
    own += "def run_kernel(**given): return library.run_kernel(**given)\n"
    _, summary = run_kernel(cli, write("thin.py", own), "--ref", EXAMPLES / "softmax/softmax_ref.py")
    assert (statuses(summary), summary["kernel"]) == (["ok"], None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--wramup=10"], "--wramup is neither a flag nor a size that the kernel takes; did you mean --warmup?"),
        (["--mode=3"], "--mode is neither"),
        (["--N=1.5"], "N must be a whole number"),
        (["--N=1,000,000"], "write thousands without one"),
        (["--repeat=0"], "repeat must be 1 or more"),
        (["--gpu=x"], "--gpu"),
        (["--shape", "x=M,N"], "--shape has no use here"),
        (["--role", "x=output"], "unknown role"),
        (["--backend=cutlass"], "unknown backend for scale.py"),
        (["--ref=missing.py"], "there is no file missing.py"),
        (["--ref=scale.py"], "it must define `reference`"),
        (["--ref=scale_ref.py", "--against=rms_norm"], "give one"),
        (["scale_ref.py"], "scale_ref.py has no entry point"),
        (["notes.txt"], "must end in .cu or .py"),
        (["torn.py"], "torn.py:2:"),
    ],
)
def test_bad_input_is_named_and_leaves_no_stale_summary(cli, write, scale, arguments, message):
    write("notes.txt", "")
    write("torn.py", "x = 1\ndef run_kernel(:")
    write("new/summary.json", '{"format": 1, "solution_file": "earlier.py", "status": "ok"}')
    outcome, summary = run_kernel(cli, scale, *arguments)
    assert outcome.code == 2
    assert message in outcome.stderr
    assert message in summary["error"]
    assert summary["correctness"]["passed"] is summary["kernel"] is None


def test_a_broken_toolchain_is_reported_and_stops_only_its_own_files(write, scale, tmp_path):
    write("site/broken-1.dist-info/METADATA", "Name: broken\nVersion: 1\n")
    write("site/broken-1.dist-info/entry_points.txt", "[opbench.toolchains]\nxyz = absent_module:Tools\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    def run(*arguments):
        command = [sys.executable, "-m", "opbench", *map(str, arguments)]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    broken = json.loads(run("doctor", "--device=cpu", "--json").stdout)["broken_plugins"]
    assert "absent_module" in broken["xyz (broken)"]
    refused = run("kernel", write("k.xyz", ""))
    assert (refused.returncode, "absent_module" in refused.stderr) == (3, True)
    assert run("kernel", scale, *QUICK, "--sanitize").returncode == 4


def test_the_summary_never_replaces_a_source(cli, scale):
    assert cli("kernel", scale, f"--json-out={scale}").code == 2
    assert scale.read_text() == SETUP + RIGHT


def test_json_alone_goes_to_standard_output(cli, scale):
    outcome = cli("kernel", scale, "--compile-only", "--json", "--json-out=same.json")
    assert outcome.json == json.loads(Path("same.json").read_text())
    assert outcome.json.keys() >= ORIGINAL_KEYS
    assert [each["name"] for each in outcome.json["signature"]] == ["x", "out", "factor"]


def test_a_tool_that_could_not_run_is_a_stated_gap(cli, scale):
    outcome, summary = run_kernel(cli, scale, "--sanitize", "--profile")
    assert (outcome.code, summary["sanitizer"]["verdict"], summary["profile"]["verdict"]) == (4, *["unavailable"] * 2)


def test_a_kernel_whose_check_lacked_memory_still_goes_to_the_sanitizer(cli, write):
    text = """
        import torch

        def setup(N=64, seed=0):
            return {"inputs": {"x": torch.randn(N), "y": torch.empty(N)}, "outputs": ["y"]}

        def run_kernel(x, y):
            y.copy_(2.1 * x)

        def reference(x, y):
            if (x.numpy().astype("f4") != x.numpy()).any():  # Only a probe's values lie between those of fp32.
                torch.empty(2**55)
            y.copy_(2 * x)
    """
    outcome, summary = run_kernel(cli, write("k.py", text), "--sanitize")
    assert (outcome.code, statuses(summary)) == (1, ["oom"])
    assert "no such tool for cpu" in outcome.stdout
