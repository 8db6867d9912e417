import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import opbench
from opbench import sdk
from support import user_files
from support.departures import left_to
from support.evaluation import OPS, QUICK, SQUARE, WRONG_SQUARE

PLUGIN = """
    import os, pathlib, time
    import beside
    from opbench import Implementation, Op, hookimpl

    def build(case):
        case.record("files", [__file__, beside.__file__])
        if folder := os.environ.get("VICTIM"):
            pathlib.Path(folder, "the victim has a job").touch()
            time.sleep(600)
        return beside.twice

    @hookimpl
    def opbench_ops():
        yield Op(name="twice", params={"n": 1}, inputs=lambda case: {"x": case.randn(4)}, reference=lambda x: 2 * x)

    @hookimpl
    def opbench_implementations():
        yield Implementation(op="twice", backend="mine", build=build)
"""
AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
UNSHARE = ["unshare", *AS_ROOT, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
CUT_OFF = [*UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_cut_off(folder, *command):
    """In a network namespace that has only loopback, and a process namespace that takes the cluster with it."""
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs the privilege to make namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # The paths of Ray's sockets must be short.
        own = {"RAY_TMPDIR": short, "HOME": short, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": ""}
        return subprocess.run(
            [*CUT_OFF, *map(str, command)],
            cwd=folder,
            env=os.environ | own,
            capture_output=True,
            text=True,
            timeout=400,
        )


def test_a_sweep_outlives_a_node_and_evaluations_and_the_manuals_commands_follow_on_the_other(write, tmp_path):
    write("own/beside.py", "def twice(x):\n    return x + x\n")
    write("kernels/toy__square.py", SQUARE)
    write("kernels/toy__halve.py", WRONG_SQUARE.replace("square", "halve"))
    torch.save({"x": torch.arange(4.0)}, tmp_path / "x.pt")
    sweep = [
        "run",
        "--plugin",
        str(write("own/plugin.py", PLUGIN)),
        "--n=1,2,3,4",
        "--inputs=x.pt",
        "--save",
        "--out=sweep",
    ]
    evaluation = ["eval", "kernels", "--plugin", str(write("ops.py", OPS)), "--dataset=toy", "--out=toy"]
    commands = [[*each, *QUICK, "--executor=ray"] for each in (sweep, evaluation)]
    user_files.bring("cluster", tmp_path)
    for example in left_to(__file__):  # two_nodes.py gives the address of its own cluster.
        commands.append(shlex.split(example.text.removeprefix("RAY_ADDRESS=head:6379 opbench ")))
    done = run_cut_off(tmp_path, sys.executable, Path(__file__).with_name("two_nodes.py"), *map(json.dumps, commands))
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "codes.json").read_text()) == [0] * len(commands), done.stderr
    assert "a Ray task was lost" in done.stderr

    lines = [json.loads(line) for line in (tmp_path / "sweep/results.jsonl").read_text().splitlines()]
    expected = [(n, backend, "ok") for n in (1, 2, 3, 4) for backend in ("mine", "torch")]
    assert sorted((line["case"]["n"], line["backend"], line["status"]) for line in lines) == expected
    (run,) = sdk.load_runs(tmp_path / "sweep")
    mine = [row for row in run.results if row.backend == "mine"]
    assert len(run.info.environments) == 1
    assert all("speedup" in row.metrics and row.settings.inputs == str(tmp_path / "x.pt") for row in mine)
    assert not any(name.startswith(str(tmp_path)) for row in mine for name in row.extra["files"])
    assert torch.load(tmp_path / "sweep" / mine[0].extra["saved"]["outputs"]["path"])["output"].tolist() == [0, 2, 4, 6]

    candidates = [row for row in opbench.load(tmp_path / "toy") if row.candidate]
    assert {(row.op, row.correct) for row in candidates} == {("toy::square", True), ("toy::halve", False)}
    assert all("node" in row.extra for row in candidates)
    assert json.loads((tmp_path / "verdicts.json").read_text()) == {"toy__square": "passed", "toy__halve": "mismatch"}
    assert {"node" in row.extra for row in opbench.load(tmp_path / "judged") if row.candidate} == {True}
    for name, op in {"run": "rms_norm", "graded": "aten::cos"}.items():
        assert {(row.op, "node" in row.extra) for row in opbench.load(tmp_path / name) if row.correct} == {(op, True)}


def test_an_address_that_nothing_listens_at_is_one_error(tmp_path):
    command = ["env", "RAY_ADDRESS=127.0.0.1:6379", sys.executable, "-m", "opbench", "run", "gelu", "--executor=ray"]
    done = run_cut_off(tmp_path, *command)
    assert (done.returncode, done.stderr.count("\n")) == (3, 1)
    assert "cannot join the Ray cluster at 127.0.0.1:6379" in done.stderr
