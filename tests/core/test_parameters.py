"""Parameters that JSON cannot hold or that share a name with a flag, and files of real inputs."""

import math

import pytest
import torch

import opbench

PLUGIN = """
    import math
    import torch
    from opbench import Implementation, Op, hookimpl

    def bounds(case):
        case.record("seen", repr([case["p"], case["limit"], case["range"]]))
        return {"x": case.randn(8), "p": case["p"]}

    @hookimpl
    def opbench_implementations():
        yield Implementation(op="capped", backend="own", build=lambda case: lambda x: x.abs().clamp(max=case["most"]))

    @hookimpl
    def opbench_ops():
        yield Op(
            name="normed",
            params={"p": math.inf, "limit": None, "range": [-math.inf, 0.0], "eps": 0.1},
            presets={"tiny": {"eps": [-math.inf, 0.5]}},
            resolve=lambda params: params | {"limit": params["limit"] or -params["p"]},
            inputs=bounds,
            reference=lambda x, p: torch.linalg.vector_norm(x, p),
        )
        yield Op(
            name="capped",
            params={"most": math.inf},
            added_params=("most",),
            inputs=lambda case: {"x": case.randn(8)},
            reference=lambda x: x.abs(),
        )
        yield Op(
            name="padded",
            params={"mode": "constant"},
            choices={"mode": ["constant", "reflect", "circular"]},
            inputs=lambda case: {"x": case.randn(1, 8), "mode": case["mode"]},
            reference=lambda x, mode: torch.nn.functional.pad(x, (1, 1), mode),
            differentiable="x",
            matches={torch.nn.functional.pad: lambda x, _, mode, **__: ({"mode": mode}, {})},
        )
"""


@pytest.fixture
def plugin(write):
    return write("parameters.py", PLUGIN)


@pytest.mark.parametrize("sealed", [False, True])
def test_an_infinite_default_reaches_the_op_and_survives_the_run_folder(plugin, tmp_path, sealed):
    keys = {"check_only": True, "sealed": sealed}
    [row] = opbench.run("normed", plugin=plugin, keys=keys, device="cpu", out=tmp_path / "out")
    assert row.correct
    assert row.extra["seen"] == "[inf, -inf, [-inf, 0.0]]"
    assert opbench.load(tmp_path / "out")[0].case == row.case
    assert (row.case["p"], row.case["limit"]) == ("+Infinity", "-Infinity")


def test_an_infinite_default_that_rows_leave_out_reaches_a_sealed_backend(plugin):
    [row] = opbench.run("capped", plugin=plugin, backend="own", keys={"check_only": True, "sealed": True}, device="cpu")
    assert (row.status, row.reason) == ("ok", None)


def test_a_parameter_may_be_infinite_only_where_its_op_says_so(plugin):
    def planned(name, **sweep):
        return [job.case[name] for job in opbench.plan("normed", plugin=plugin, device="cpu", **sweep)]

    assert planned("p", keys={"p": ["2", "inf", math.inf]}) == [2, "+Infinity"]
    assert planned("eps", preset="tiny") == ["-Infinity", 0.5]
    assert planned("range", keys={"range": [["-inf", "1.5"], [-math.inf, 2]]}) == [["-Infinity", 1.5], ["-Infinity", 2]]
    for keys in ({"p": "nan"}, {"eps": "inf"}, {"p": "two"}):
        with pytest.raises(opbench.BadInput, match="must be a finite number"):
            planned("p", keys=keys)


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["padded", "--set", "mode=reflect,circular"], [("reflect", "fwd"), ("circular", "fwd")]),
        (["padded", "--set", "mode=reflect", "--mode", "bwd"], [("reflect", "bwd")]),
        (["padded", "--set", "mode=BWD"], [("constant", "bwd")]),
        (["--op", "{padded: {mode: reflect, modes: bwd}}"], [("reflect", "bwd")]),
    ],
)
def test_mode_is_a_parameter_unless_it_names_a_pass(cli, plugin, arguments, meant):
    jobs = cli("run", *arguments, "--plugin", plugin, "--dry-run", "--json").json
    assert [(job["case"]["mode"], job["mode"]) for job in jobs] == meant


@pytest.mark.parametrize("arguments", [["rms_norm", "--set", "mode=bdw"], ["--op", "{rms_norm: {mode: bdw}}"]])
def test_a_mistyped_pass_is_still_named(cli, arguments):
    outcome = cli("run", *arguments, "--dry-run")
    assert outcome.code == 2
    assert "unknown mode 'bdw'; the nearest is 'bwd'" in outcome.stderr


def test_a_captured_mode_parameter_is_kept(plugin, tmp_path):
    with opbench.capture(tmp_path / "suite.yaml", plugin=plugin):
        torch.nn.functional.pad(torch.ones(1, 8), (1, 1), mode="reflect")
    [job] = opbench.plan(suite=tmp_path / "suite.yaml", plugin=plugin, device="cpu")
    assert (job.case["mode"], job.mode) == ("reflect", "fwd")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a file of tensors"),
        (b"x,y\n1,2\n", "is not a file of tensors"),
        ([torch.ones(4, 8)], "must hold a dict"),
        ({"y": torch.ones(4, 8)}, "unknown argument in"),
        ({"x": torch.ones(8, 4)}, "is torch.float32 [8, 4], and this case needs torch.bfloat16 [4, 8]"),
    ],
)
def test_a_bad_file_of_inputs_is_bad_input_and_starts_no_run(cli, tmp_path, content, message):
    if isinstance(content, bytes):
        (tmp_path / "real.pt").write_bytes(content)
    else:
        torch.save(content, tmp_path / "real.pt")
    outcome = cli("run", "rms_norm", "--rows=4", "--cols=8", "--dtype=bf16", "--inputs=real.pt", "--out", "out")
    assert (outcome.code, len(outcome.stderr.splitlines())) == (2, 1)
    assert message in outcome.stderr
    assert not (tmp_path / "out").exists()
