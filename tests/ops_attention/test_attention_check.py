"""The check passes a kernel that rounds as fused kernels do, and fails it with any one small fault."""

import functools

import pytest
import torch

from opbench_ops_attention.operands import dequantised, mask_of
from support.attention import BSA, FA, sized
from support.running import run_here

TILE = 32


def tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Flash(torch.autograd.Function):
    """An online softmax that rounds its weights and its output, with the usual backward pass."""

    @staticmethod
    def forward(ctx, q, k, v, visible, narrow, fault):
        scale = (q.shape[-1] + 8 * (fault == "the scale of a padded head")) ** -0.5
        scores = (tf32(q) @ tf32(k).mT if fault == "TF32 scores" else q @ k.mT) * scale
        scores = scores.bfloat16().float() if fault == "scores rounded to bf16" else scores
        scores = scores.masked_fill(~visible, -torch.inf)
        highest, sums, total = torch.full_like(q[..., :1], -1e30), 0, 0
        for tile, values in zip(scores.split(TILE, -1), v.split(TILE, -2), strict=True):
            raised = highest.maximum(tile.amax(-1, keepdim=True))
            weights, decay, highest = (tile - raised).exp(), (highest - raised).exp(), raised
            sums = sums * decay + weights.sum(-1, keepdim=True)
            total = total * (1 if fault == "no rescaling" else decay) + narrow(weights) @ values
        if fault == "padding counted in the sum":
            sums = sums + (-highest).exp() * (-k.shape[2] % TILE)
        sums = sums.where(sums != 0, 1)
        output = total / sums
        ctx.saved = q, k, v, (scores - highest - sums.log()).exp(), output, scale, narrow, fault
        return output.clone()

    @staticmethod
    def backward(ctx, incoming):
        q, k, v, weights, output, scale, narrow, fault = ctx.saved
        centre = 0 if fault == "no centring" else (incoming * narrow(output)).sum(-1, keepdim=True)
        d_scores = narrow(weights * (incoming @ v.mT - centre))
        rows = slice(-1 if fault == "dK misses the last row" else None)
        dq = d_scores @ k * scale * (1.03 if fault == "dQ 3% too large" else 1)
        return dq, d_scores[:, :, rows].mT @ q[:, :, rows] * scale, narrow(weights).mT @ incoming, None, None, None


def kernel(fault, **arguments):
    quantised, dtype = "quant" in arguments, arguments["q"].dtype
    if fault == "one scale for all heads":
        arguments["v_scale"] = arguments["v_scale"][:1, :1]
    q, k, v = (each.float() for each in dequantised(arguments, torch.float32))
    group, mask = q.shape[1] // k.shape[1], mask_of(arguments)
    if fault == "heads paired in turn":
        k, v = (each.repeat(1, group, 1, 1) for each in (k, v))
    else:
        k, v = (each.repeat_interleave(group, 1) for each in (k, v))
    changes = {
        "the other alignment": lambda: {"causal": True},
        "one key past the length": lambda: {"lengths": mask.lengths + 1},
        "the first head's blocks": lambda: {"block_mask": mask.block_mask[:, :1].expand_as(mask.block_mask)},
    }
    mask = mask._replace(**changes.get(fault, dict)())
    items, heads, rows = map(torch.arange, q.shape[:3])
    rows = rows + {"one key too many": 1, "one key too few": -1}.get(fault, 0)
    visible = mask.visible(items, heads.expand(len(items), -1), rows).clone()
    if fault == "the last key dropped":
        visible[..., -1] = False

    def narrow(tensor):
        if quantised or fault == "weights rounded to fp8":
            return (tensor * 256).to(torch.float8_e4m3fn).float() / 256
        return tensor.to(torch.bfloat16 if fault == "weights rounded to bf16" else dtype).float()

    return Flash.apply(q, k, v, visible, narrow, fault).to(torch.bfloat16 if quantised else dtype)


ALL, UNQUANTISED = ("bf16", "fp16", "fp32", "fp8", "mxfp4"), ("bf16", "fp16", "fp32")
DECODING = sized(2, 4, 2, 70, 150, 40, causal="bottom_right")
SITUATIONS = {
    "causal": (
        FA,
        "fwd",
        DECODING,
        {
            "one key too many": ALL,
            "one key too few": ALL,
            "the last key dropped": ALL,
            "the other alignment": ALL,
            "heads paired in turn": ALL,
            "no rescaling": ALL,
            "the scale of a padded head": ALL,
            "padding counted in the sum": ALL,
            "one scale for all heads": ("fp8",),
            "weights rounded to fp8": UNQUANTISED,
            "scores rounded to bf16": UNQUANTISED,
            "weights rounded to bf16": ("fp16", "fp32"),
            "TF32 scores": ("fp32",),
        },
    ),
    "padded": (FA, "fwd", sized(3, 1, 1, 40, 200, 32, mask="key_prefix"), {"one key past the length": ALL}),
    "sparse": (BSA, "fwd", sized(1, 2, 2, 70, 70, 32, block_size=16), {"the first head's blocks": ALL}),
    "backward": (
        FA,
        "bwd",
        DECODING,
        dict.fromkeys(("no centring", "dK misses the last row", "dQ 3% too large"), UNQUANTISED),
    ),
}


@pytest.mark.parametrize(
    ("situation", "dtype"),
    [(name, dtype) for name in SITUATIONS for dtype in (UNQUANTISED if name == "backward" else ALL)],
)
def test_only_the_honest_kernel_passes(situation, dtype):
    op, mode, params, faults = SITUATIONS[situation]
    wrong = [fault for fault, dtypes in faults.items() if dtype in dtypes]
    backends = {fault: functools.partial(kernel, fault) for fault in ("honest", *wrong)}
    rows = run_here(op, backends, case={**params, "dtype": dtype}, mode=mode, check_only=True)
    assert rows["honest"].correct, rows["honest"].reason
    assert not rows["honest"].flags.count("weak_check")
    assert {fault: rows[fault].status for fault in wrong} == dict.fromkeys(wrong, "mismatch")


def test_a_gradient_that_cancels_to_zero_may_keep_the_error_of_its_terms():
    case = sized(1, 1, 1, 1, 1, 64, dtype="fp32")
    rows = [run_here(FA, {"torch": None}, case=case, mode="bwd", seed=seed, check_only=True) for seed in range(20)]
    assert [each["torch"].reason for each in rows] == [None] * 20


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_a_softmax_that_does_not_subtract_its_maximum_fails_at_any_seed(dtype):
    def unshifted(**arguments):
        q, k, v = (each.float() for each in dequantised(arguments, torch.float32))
        weights = (q @ k.mT * q.shape[-1] ** -0.5).exp()
        return (weights @ v / weights.sum(-1, keepdim=True)).bfloat16()

    case = sized(1, 1, 1, 9, 20, 128, dtype=dtype)
    rows = [run_here(FA, {"unshifted": unshifted}, case=case, seed=seed, check_only=True) for seed in range(5)]
    assert [each["unshifted"].status for each in rows] == ["mismatch"] * 5
