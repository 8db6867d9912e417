import csv
import shlex

import opbench
from support.simulated_device import MISSING, install_acme

LACKING = [name.lstrip("_") for name in MISSING]
SOUND = """abs neg sin sqrt add sub mul maximum amax argmax sum mean where gather sort bmm cat t clamp floor sigmoid
    nn.functional.relu nn.functional.batch_norm ones_like zeros""".split()  # noqa: SIM905
DTYPES = ("fp32", "bf16", "int64")


def test_the_matrix_shows_exactly_the_planted_faults_and_the_missing_operators(cli, write, monkeypatch, tmp_path):
    install_acme(cli, write, monkeypatch)
    everything = {f"opinfo::{name}": {} for name in (*SOUND, *LACKING, "cos", "exp", "mm", "cumsum", "tanh", "atan")}
    everything["opinfo::neg"] = {"dtype": ["fp32", "fp64"]}
    everything["opinfo::double"] = {"dtype": "fp32"}
    for name in everything.keys() - {"opinfo::tanh", "opinfo::abs"}:
        everything[name]["mode"] = "fwd"
    with opbench.Engine():
        config = {"dtype": list(DTYPES), "samples": 3, "check_only": True}
        opbench.run(everything, config=config, device="acme", out="run")
        assert cli("report", "run", "--format", "csv").code == 0
        assert [path.name for path in (tmp_path / "run/report").iterdir()] == ["ops-by-dtype.csv"]
        with (tmp_path / "run/report/ops-by-dtype.csv").open() as file:
            lines = {(line["op"].removeprefix("opinfo::"), line["mode"]): line for line in csv.DictReader(file)}
        command = lines["exp", "fwd"]["reason"].partition("To repeat it: ")[2]
        assert cli(*shlex.split(command)[1:]).code == 1

    def cells(verdict):
        return {(*key, dtype) for key, line in lines.items() for dtype in (*DTYPES, "fp64") if line[dtype] == verdict}

    def in_each_dtype(*names):
        return {(name, "fwd", dtype) for name in names for dtype in DTYPES}

    faults = {("exp", "fwd", "bf16"), ("mm", "fwd", "fp32"), ("cumsum", "fwd", "int64")}
    assert cells("wrong") == faults | in_each_dtype("cos") | {("tanh", "bwd", "fp32"), ("tanh", "bwd", "bf16")}
    without_float64 = {("neg", "fwd", "fp64"), ("double", "fwd", "fp32")}
    assert cells("missing") == in_each_dtype(*LACKING) - cells("n/a") | without_float64
    assert {name for name, *_ in cells("missing")} >= set(LACKING)
    assert cells("on CPU") == in_each_dtype("atan")
    assert not cells("error") | cells("crash")
    assert {name for name, *_ in cells("ok") | cells("weak")} >= set(SOUND)
    assert lines["softmax", "fwd"]["reason"] == "the device has no kernel for aten::_softmax"
    assert lines["atan", "fwd"]["reason"] == "the device leaves aten::atan to the CPU"
    assert "; in sample " in lines["mm", "fwd"]["reason"]
