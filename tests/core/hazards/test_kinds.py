"""Each kind of hazard fails a kernel that is right on tidy inputs, and passes its honest twin."""

import math
import os
import shlex

import pytest
import torch
from attrs import evolve

import opbench
from opbench import Implementation, Op
from opbench.model.hazards import HAZARDS, OF_THE_BACKWARD_PASS
from opbench.worker.devices.cpu import Cpu
from support.running import run_here

CASE = {"rows": 32, "cols": 64}
SCALE = Op(
    name="scale",
    params={**CASE, "factor": 3.0},
    inputs=lambda case: {"x": case.randn(case["rows"], case["cols"]), "factor": case["factor"]},
    reference=lambda x, factor: x.sin() * factor,
    differentiable="x",
)


def scale(x, factor):
    return x.sin() * factor


def reading(strides=None, offset=None):
    """A kernel that finds its input by these functions of it."""

    def kernel(x, factor):
        found = x.as_strided(x.shape, strides(x) if strides else x.stride(), offset(x) if offset else None)
        return scale(found, factor)

    return kernel


def with_backward(backward):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.slope = x.cos() * factor
            return scale(x, factor)

        @staticmethod
        def backward(ctx, dy):
            return backward(ctx.slope, dy), None

    return lambda x, factor: Scale.apply(x, factor)


def in_int32(x, factor):
    starts = torch.arange(len(x), dtype=torch.int32) * x.stride(0)
    rows = [x.as_strided(x.shape[1:], x.stride()[1:], x.storage_offset() + int(start)) for start in starts]
    return scale(torch.stack(rows) if rows else x, factor)


def into_one_buffer():
    buffers = {}
    return lambda x, factor: buffers.setdefault(x.shape, torch.zeros(x.shape)).copy_(scale(x, factor))


def remembered_by_tensor():
    last = {}

    def kernel(x, factor):
        if last.get("x") is not x:
            last.update(x=x, y=scale(x, factor))
        return last["y"].clone()

    return kernel


def specialised_on_its_first_factor():
    first = {}
    return lambda x, factor: scale(x, first.setdefault("factor", factor))


def in_tiles_of_8(x, factor):
    y = torch.zeros(x.shape)
    y[:, : x.shape[1] // 8 * 8] = scale(x, factor)[:, : x.shape[1] // 8 * 8]
    return y


def softmax_from(lowest):
    def kernel(x):
        weights = (x.float() - x.float().amax(-1, keepdim=True).clamp(min=lowest)).exp()
        return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)

    return kernel


def softmax_by_blocks(x):
    blocks = x.float().split(16, -1)
    tops = [block.amax(-1, keepdim=True) for block in blocks]
    top = torch.cat(tops, -1).amax(-1, keepdim=True)
    weights = torch.cat([(block - own).exp() * (own - top).exp() for block, own in zip(blocks, tops, strict=True)], -1)
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def layer_norm_in_one_pass(x, weight, bias, eps):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    variance = wide.square().mean(-1, keepdim=True) - mean.square()
    return ((wide - mean) * (variance + eps).rsqrt() * weight + bias).to(x.dtype)


def rms_norm_squaring_in_fp16(x, weight, eps):
    """It is safe against an offset, but not against a spread."""
    squares = x.float().square().where((x - x[:, :1]).square().isfinite(), math.inf)
    return (x * (squares.mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def packed_gradient(slope, dy):
    return slope * (dy if 0 in dy.stride() else dy.as_strided(dy.shape, slope.contiguous().stride()))


FAULTS = {
    "transposed": (SCALE, lambda: reading(lambda x: (max(x.stride()), 1) if x.stride(1) > 2 else x.stride())),
    "gapped": (SCALE, lambda: reading(lambda x: (x.shape[1], 1) if x.stride(1) == 1 else x.stride())),
    "broadcast": (SCALE, lambda: lambda x, factor: scale(x, factor) * bool(x.stride(0))),
    "misaligned": (SCALE, lambda: reading(offset=lambda x: x.storage_offset() // 4 * 4)),
    "far_offsets": (SCALE, lambda: in_int32),
    "gradient_layout": (SCALE, lambda: with_backward(packed_gradient)),
    "incoming_gradient": (SCALE, lambda: with_backward(lambda slope, dy: dy.contiguous().mul_(slope))),
    "saved_tensors": (SCALE, lambda: with_backward(lambda slope, dy: slope.mul_(dy).clone())),
    "held_result": (SCALE, into_one_buffer),
    "refilled": (SCALE, remembered_by_tensor),
    "neighbours": (SCALE, specialised_on_its_first_factor),
    "ragged": (SCALE, lambda: in_tiles_of_8),
    "one_row": (SCALE, lambda: lambda x, factor: scale(x.squeeze(0), factor)),
    "long": (SCALE, lambda: lambda x, factor: scale(x[torch.arange(len(x)) % 2**16], factor)),
    "empty": (SCALE, lambda: lambda x, factor: scale(x if len(x) else x.flatten(), factor)),
    "nan": (SCALE, lambda: lambda x, factor: scale(x.nan_to_num(0, math.inf, -math.inf), factor)),
    "zero_row": (SCALE, lambda: lambda x, factor: scale(x, factor) / x.any(-1, keepdim=True)),
    "very_negative": ("softmax", lambda: softmax_from(-1e4)),
    "negative_infinity": ("softmax", lambda: softmax_by_blocks),
    "large_offset": ("layer_norm", lambda: layer_norm_in_one_pass),
    "outliers": ("rms_norm", lambda: rms_norm_squaring_in_fp16),
}


def check(op, backends, *, case=CASE, **settings):
    return run_here(op, backends, case=case, **{"hazards": True, "check_only": True, **settings})


def test_every_hazard_has_a_fault_here_or_on_a_gpu():
    assert HAZARDS.keys() - FAULTS.keys() <= {"smaller", "repeated", "huge", "side_stream", "graph"}


@pytest.mark.parametrize("hazard", FAULTS)
def test_a_fault_fails_on_its_hazard_alone(hazard):
    op, new_kernel = FAULTS[hazard]
    mode = "bwd" if hazard in OF_THE_BACKWARD_PASS else "fwd"
    case = {**CASE, "dtype": "fp32" if op is SCALE else "fp16"}
    rows = check(op, {"faulty": new_kernel(), "torch": None}, case=case, mode=mode)
    assert (rows["faulty"].failed, rows["faulty"].hazard) == (True, hazard), rows["faulty"].reason
    assert rows["faulty"].reason.startswith(HAZARDS[hazard].description)
    assert (rows["torch"].status, rows["torch"].limits) == ("ok", {})
    tidy = check(op, {"faulty": new_kernel()}, case=case, mode=mode, hazards=False)["faulty"]
    assert tidy.status == "ok", tidy.reason
    assert "no_hazards" in tidy.flags


def test_a_row_of_zeros_needs_an_epsilon_but_may_break_ties_either_way():
    def checked(kernel, reference):
        return opbench.check(kernel, reference, inputs=lambda: torch.randn(4, 100), device="cpu")

    with pytest.raises(AssertionError, match="on a row of zeros"):
        checked(lambda x: x / x.norm(dim=-1, keepdim=True), lambda x: torch.nn.functional.normalize(x, dim=-1))
    checked(lambda x: x.argmax(-1).where(x.any(-1), 99), lambda x: x.argmax(-1))
    checked(lambda x: int(x[0].argmax()) if x[0].any() else 99, lambda x: int(x[0].argmax()))


def test_a_vector_of_weights_gets_gaps_too():
    def packing_only_its_input(x, weight, eps):
        return torch.rms_norm(x.contiguous(), weight.shape, weight.as_strided(weight.shape, (1,)), eps)

    rows = check("rms_norm", {"faulty": packing_only_its_input, "torch": None})
    assert (rows["faulty"].hazard, rows["torch"].status, rows["torch"].limits) == ("gapped", "ok", {})


def test_an_op_whose_own_inputs_have_gaps_is_refilled_too():
    gapped = evolve(SCALE, inputs=lambda case: {"x": case.randn(case["rows"], 2 * case["cols"])[:, ::2], "factor": 3.0})
    rows = check(gapped, {"stale": remembered_by_tensor(), "honest": scale})
    assert (rows["stale"].hazard, rows["honest"].status, rows["honest"].limits) == ("refilled", "ok", {})


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_variance_that_cancels_fails_in_every_dtype(dtype):
    def one_pass(x, weight, bias, eps):
        mean = x.float().mean(-1, keepdim=True)
        variance = x.float().square().mean(-1, keepdim=True) - mean * mean
        return ((x.float() - mean) * torch.rsqrt(variance + eps) * weight + bias).to(x.dtype)

    row = check("layer_norm", {"mine": one_pass}, case={"rows": 37, "cols": 129, "dtype": dtype})["mine"]
    assert row.hazard == "large_offset"


def test_an_honest_backward_pass_has_no_limits():
    row = check(SCALE, {"honest": with_backward(torch.mul)}, mode="fwd_bwd")["honest"]
    assert (row.status, row.limits) == ("ok", {})


def test_a_fault_of_small_cases_fails_a_large_one():
    row = check(SCALE, {"mine": lambda x, factor: scale(x, factor) + (len(x) < 999)}, case={"rows": 4096})["mine"]
    assert row.hazard == "smaller"


def test_hazards_that_the_device_has_no_room_for_are_limits(monkeypatch):
    monkeypatch.setattr(Cpu, "asynchronous", True)
    monkeypatch.setenv("OPBENCH_MEMORY_GB", "8")
    row = check(SCALE, {"mine": in_int32}, case={"rows": 8, "cols": 256})["mine"]
    assert row.limits["far_offsets"] == row.limits["huge"] == "not tried: it needs a device with more memory"


@pytest.mark.parametrize("rows", [0, 1])
def test_a_case_too_small_to_show_a_fault_does_not_speak_for_the_op(rows):
    assert check(SCALE, {"mine": in_int32}, case={"rows": rows, "cols": 256})["mine"].hazard == "far_offsets"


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
    rows = check(op, {"packed": FAULTS["gapped"][1](), "one buffer": into_one_buffer()})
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

    rows = check(evolve(SCALE, check=asserting), {"packed": FAULTS["gapped"][1](), "honest": scale})
    assert (rows["packed"].hazard, rows["honest"].status, rows["honest"].limits) == ("gapped", "ok", {})


def test_a_text_parameter_gets_hazards_for_each_value(cli, write):
    text = PLUGIN.format(torch_dies=False).replace('"n": 16', '"n": 16, "path": "a"')
    text = text.replace("lambda case: dies", 'lambda case: dies if case["path"] == "b" else lambda x: x.sin()')
    flags = ["--backend=dies", "--device=cpu", "--set=path=a,b", "--set=check_only=true", "--out=run"]
    cli("run", "wave", "--plugin", write("plugin.py", text), *flags)
    assert [row.hazard for row in opbench.load("run")] == [None, "misaligned"]


def test_whole_numbers_get_other_values_too():
    op = Op(name="next", inputs=lambda case: {"x": case.randint(0, 99, 32, 8)}, reference=lambda x: x + 1)
    buffer = torch.zeros(32, 8, dtype=torch.int64)
    assert check(op, {"mine": lambda x: buffer.copy_(x + 1)}, case={})["mine"].hazard == "held_result"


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


def test_a_number_that_is_an_exponent_makes_no_giant_case():
    sizes = []

    def inputs(case):
        sizes.append((x := torch.empty(2 ** case["log_n"])).numel())
        return {"x": x.normal_(generator=case.generator)}

    op = Op(name="sine", params={"log_n": 16}, inputs=inputs, reference=lambda x: x.sin())
    assert check(op, {"torch": None}, case={})["torch"].status == "ok"
    assert max(sizes) < 2**27
