"""What a hazard's outcome means for a row: a failure, a limit, or nothing."""

import os
import shlex

import pytest
import torch
from attrs import evolve

import opbench
from opbench import Implementation
from opbench.worker.devices.cpu import Cpu
from support.hazards import (
    SCALE,
    assuming_packed_rows,
    check,
    in_int32,
    in_tiles_of_8,
    into_one_buffer,
    scale,
)


def test_hazards_that_the_device_has_no_room_for_are_limits(monkeypatch):
    monkeypatch.setattr(Cpu, "asynchronous", True)
    monkeypatch.setenv("OPBENCH_MEMORY_GB", "8")
    row = check(SCALE, {"mine": in_int32}, case={"rows": 8, "cols": 256})["mine"]
    assert row.limits["far_offsets"] == row.limits["huge"] == "not tried: it needs a device with more memory"


def test_a_refusal_is_a_limit_and_hides_no_wrong_answer():
    def packed_only(x, factor):
        if not x.is_contiguous():
            raise ValueError("x must be contiguous")
        return scale(x, factor)

    row = check(SCALE, {"mine": packed_only})["mine"]
    assert row.status == "ok"
    assert row.limits.keys() == {"transposed", "gapped", "broadcast", "far_offsets"}
    assert "x must be contiguous" in row.limits["gapped"]

    def refuses_gate_and_misreads_value(gate, value):
        assert gate.is_contiguous()
        return torch.nn.functional.silu(gate) * value.as_strided(gate.shape, gate.stride())

    assert check("swiglu", {"mine": refuses_gate_and_misreads_value})["mine"].hazard == "transposed"


@pytest.mark.parametrize("name", ["ragged", "size"])
def test_a_declared_limit_is_shown_and_not_tried(name):
    declared = Implementation(op="scale", backend="mine", build=lambda _: in_tiles_of_8, limits={name: "whole tiles"})
    row = check(SCALE, {"mine": declared})["mine"]
    assert (row.status, row.limits) == ("ok", {name: "declared: whole tiles"})


def test_a_misspelled_limit_is_an_error():
    declared = Implementation(op="scale", backend="mine", build=lambda _: scale, limits={"raged": "whole tiles"})
    row = check(SCALE, {"mine": declared})["mine"]
    assert row.status == "error"
    assert "ragged" in row.reason


def test_a_hazard_that_torch_fails_too_is_a_limit():
    op = evolve(SCALE, reference=lambda x, factor: x * 1e36 / 1e36, truth=lambda _, inputs: inputs["x"].double())
    row = check(op, {"mine": lambda x, factor: x * 1e36 / 1e36})["mine"]
    assert row.status == "ok"
    assert row.limits["outliers"].startswith("wrong, where torch fails too")


def test_outside_a_contract_a_fault_is_a_limit_but_damage_is_not():
    op = evolve(SCALE, fixed_inputs=True)
    rows = check(op, {"packed": assuming_packed_rows(), "one buffer": into_one_buffer()})
    assert rows["packed"].status == "ok"
    assert rows["packed"].limits["gapped"].startswith("wrong outside its contract")
    assert rows["one buffer"].hazard == "held_result"


def test_an_op_adds_a_hazard_and_rules_one_out():
    def no_factor(case, inputs):
        return inputs | {"factor": 0.0}

    op = evolve(SCALE, hazards={"no_factor": no_factor}, ruled_out="ragged")
    rows = check(op, {"tiled": in_tiles_of_8, "default": lambda x, factor: scale(x, factor or 1)})
    assert (rows["tiled"].status, rows["default"].hazard) == ("ok", "no_factor")


def test_nan_in_attention_padding_is_a_limit_that_torch_shares():
    case = {"batch_size": 3, "num_heads": 2, "q_len": 24, "head_dim": 16, "mask": "key_prefix", "dtype": "fp32"}
    reference = opbench.sdk.registry().op("flash_attention").reference
    rows = check("flash_attention", {"torch": None, "careful": reference}, case=case)
    assert rows["torch"].limits.keys() == {"nan_in_padding"}
    assert (rows["careful"].status, rows["careful"].limits) == ("ok", {})


PLUGIN = """
import os

from opbench import Implementation, Op, hookimpl


def reference(x):
    if {torch_dies} and x.dtype.itemsize == 4 and x.storage_offset() % 2:
        os.abort()
    return x.sin()


def dies(x):
    return os.abort() if x.storage_offset() % 2 else x.sin()


@hookimpl
def opbench_ops():
    inputs = lambda case: {{"x": case.randn(case["n"], 32)}}
    truth = lambda case, given: given["x"].double().sin()
    yield Op(name="wave", params={{"n": 16}}, inputs=inputs, reference=reference, truth=truth)


@hookimpl
def opbench_implementations():
    yield Implementation(op="wave", backend="dies", build=lambda case: dies)
    yield Implementation(op="wave", backend="honest", build=lambda case: lambda x: x.sin())
"""


@pytest.mark.parametrize("sealed", [False, True])
def test_a_crash_is_laid_on_its_hazard_and_the_printed_command_repeats_it(sealed, cli, write):
    plugin = write("my plugin.py", PLUGIN.format(torch_dies=False))
    flags = ["--backend=dies,honest", "--device=cpu", "--set=n=16,24", "--set=check_only=true"]
    assert cli("run", "wave", "--plugin", plugin, *flags, f"--set=sealed={sealed}", "--out=run").code == 1
    rows = opbench.load("run")
    verdicts = [(row.backend, row.status, row.hazard) for row in rows]
    assert sorted(verdicts) == 2 * [("dies", "crash", "misaligned")] + 2 * [("honest", "ok", None)]
    assert ["from the case with n=16.\n" in row.reason for row in rows if row.failed] == [False, True]
    command = shlex.split(next(row for row in rows if row.failed).reason.partition("To repeat it: ")[2])
    assert cli(*command[1:], "--out=again").code == 1
    assert [row.hazard for row in opbench.load("again")] == ["misaligned"]


def test_a_crash_that_torch_shares_is_a_limit(cli, write):
    plugin = write("plugin.py", PLUGIN.format(torch_dies=True))
    flags = ["--backend=dies,honest", "--device=cpu", "--set=check_only=true", "--out=run"]
    assert cli("run", "wave", "--plugin", plugin, *flags).code == 0
    limits = {row.backend: list(row.limits) for row in opbench.load("run")}
    assert limits == {"dies": ["misaligned"], "honest": []}


def test_hazards_are_tried_once_for_many_cases_and_rounds(cli, write):
    counting = PLUGIN.format(torch_dies=False).replace(
        "os.abort() if", "(open('calls', 'a').write('x'), x.sin())[1] if"
    )
    flags = ["--backend=dies", "--device=cpu", "--set=repeat=2", "--set=cache=warm", "--set=peak_bw=1"]
    counts = []
    for number, more in enumerate([[], ["--set=n=16,24,32", "--set=rounds=2"]]):
        outcome = cli("run", "wave", "--plugin", write("plugin.py", counting), *flags, *more, f"--out=run{number}")
        assert outcome.code == 0, outcome
        counts.append(os.path.getsize("calls"))
    assert counts == [counts[0], 2 * counts[0]]
    assert all(row.settings.hazards and "no_hazards" not in row.flags for row in opbench.load("run1"))


def test_a_check_that_raises_fails_a_kernel_and_not_the_op():
    def asserting(trial):
        torch.testing.assert_close(trial.result, scale(**trial.inputs), equal_nan=True)
        return opbench.Check(passed=True)

    rows = check(evolve(SCALE, check=asserting), {"packed": assuming_packed_rows(), "honest": scale})
    assert (rows["packed"].hazard, rows["honest"].status, rows["honest"].limits) == ("gapped", "ok", {})


def test_a_text_parameter_gets_hazards_for_each_value(cli, write):
    text = PLUGIN.format(torch_dies=False).replace('"n": 16', '"n": 16, "path": "a"')
    text = text.replace("lambda case: dies", 'lambda case: dies if case["path"] == "b" else lambda x: x.sin()')
    flags = ["--backend=dies", "--device=cpu", "--set=path=a,b", "--set=check_only=true", "--out=run"]
    cli("run", "wave", "--plugin", write("plugin.py", text), *flags)
    assert [row.hazard for row in opbench.load("run")] == [None, "misaligned"]


def test_raising_on_every_hazard_is_no_way_to_pass():
    builds = iter([scale])
    once = Implementation(op="scale", backend="mine", build=lambda _: next(builds))
    row = check(SCALE, {"mine": once})["mine"]
    assert (row.status, row.hazard) == ("error", "repeated")


def test_a_hazard_that_the_op_fails_on_leaves_a_trace():
    flat = evolve(SCALE, reference=lambda x, factor: scale(x.view(-1), factor).view(x.shape))
    assert check(flat, {"mine": scale})["mine"].limits["transposed"].startswith("not tried")
    mistyped = evolve(SCALE, hazards={"mine": lambda case, inputs: inputs["y"]})
    row = check(mistyped, {"mine": scale})["mine"]
    assert (row.status, row.flags) == ("error", ("reference_failed",))


def test_hard_values_do_not_bind_without_torch_or_by_a_tolerance_meant_for_ordinary_ones():
    def normed(x, factor):
        return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)

    alone = evolve(SCALE, reference=None, truth=lambda _, inputs: normed(inputs["x"].double(), 1))
    assert check(alone, {"mine": normed})["mine"].status == "ok"
    row = check(evolve(SCALE, reference=normed), {"mine": normed}, atol=1e-5, rtol=1e-5)["mine"]
    assert (row.status, row.limits) == ("ok", {})
