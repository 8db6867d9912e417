"""Liger's autograd functions under the ops' argument names. `Function.apply` takes no keywords."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbench import Case, Unsupported
from opbench_liger.importing import import_ops

ops = import_ops()

Call = Callable[..., Any]

_MOST_COLS = 65536
_NORM_OPTIONS = (0.0, "gemma", False)
"""The RMS norms' `offset`, `casting_mode` and `in_place`.

"gemma" rounds once, as the ops do; the default, "llama", rounds again before the weight. With `in_place`, the backward
pass would overwrite its incoming gradient.
"""


def _require_narrow(case: Case) -> None:
    if case["cols"] > _MOST_COLS:
        raise Unsupported(f"Liger takes at most {_MOST_COLS:,} columns")


def _require_filled(case: Case, *sizes: str) -> None:
    if not all(case[size] for size in sizes):
        raise Unsupported("Liger takes no empty input here")


def build_rms_norm(case: Case) -> Call:
    """The `liger` backend of `rms_norm` for a case."""
    _require_narrow(case)
    return lambda x, weight, eps: ops.LigerRMSNormFunction.apply(x, weight, eps, *_NORM_OPTIONS)


def build_layer_norm(case: Case) -> Call:
    """The `liger` backend of `layer_norm` for a case."""
    _require_narrow(case)
    return lambda x, weight, bias, eps: ops.LigerLayerNormFunction.apply(x, weight, bias, eps)


def build_fused_add_rms_norm(case: Case) -> Call:
    """The `liger` backend of `fused_add_rms_norm` for a case."""
    _require_narrow(case)
    norm = ops.LigerFusedAddRMSNormFunction.apply
    return lambda x, residual, weight, eps: norm(x, residual, weight, eps, *_NORM_OPTIONS)


def build_modulated_rms_norm(case: Case) -> Call:
    """The `liger` backend of `modulated_rms_norm` for a case."""
    _require_narrow(case)
    _require_filled(case, "batch", "tokens")
    norm = ops.LigerModulatedRMSNormFunction.apply
    return lambda x, scale, shift, eps: norm(x, None, scale, shift, eps, *_NORM_OPTIONS)


def build_group_norm(case: Case) -> Call:
    """The `liger` backend of `group_norm` for a case."""
    _require_filled(case, "batch")
    return lambda x, weight, bias, groups, eps: ops.LigerGroupNormFunction.apply(
        x, weight, bias, x.shape[1], groups, eps
    )


def build_softmax(case: Case) -> Call:
    """The `liger` backend of `softmax` for a case."""
    _require_narrow(case)
    return lambda x: ops.LigerSoftmaxFunction.apply(x)


def _gated(function: Any, case: Case) -> Call:
    _require_narrow(case)
    if case.mode == "fwd":
        return lambda gate, value, approximate=None: function.apply(gate, value)
    if case.mode == "bwd":  # The copies belong to the forward pass, which is not timed.
        return lambda gate, value, approximate=None: function.apply(gate.clone(), value.clone())
    raise Unsupported("Liger's backward pass overwrites its inputs, and copying them would be timed; use fwd and bwd")


def build_swiglu(case: Case) -> Call:
    """The `liger` backend of `swiglu` for a case."""
    return _gated(ops.LigerSiLUMulFunction, case)


def build_geglu(case: Case) -> Call:
    """The `liger` backend of `geglu` for a case."""
    if case["approximate"] != "tanh":
        raise Unsupported("Liger has only the tanh form")
    return _gated(ops.LigerGELUMulFunction, case)


def build_rope(case: Case) -> Call:
    """The `liger` backend of `rope`. It is the strided one: `liger_rope` overwrites q, k and their gradients."""
    if case["interleaved"] or not (case["shared_angles"] or case["batch"] == 1):
        raise Unsupported("Liger's rotation out of place pairs halves only, and has the same angles for every sample")

    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
        (cos,), (sin,) = cos, sin
        q, k = ops.LigerStridedRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin, cos.shape[-1], 1)
        return q.transpose(1, 2), k.transpose(1, 2)

    return rope


def _require_whole_loss(case: Case) -> None:
    _require_filled(case, "rows")
    if case.mode == "bwd":
        raise Unsupported("Liger finds the gradient in the forward pass, which bwd does not time; use fwd_bwd")


def build_cross_entropy(case: Case) -> Call:
    """The `liger` backend of `cross_entropy`. Liger stores the gradient over the logits, so it gets a copy."""
    _require_whole_loss(case)
    if case.mode != "fwd":
        case.record("copied", "logits")

    def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Any:
        own = logits.clone(memory_format=torch.contiguous_format) if logits.requires_grad else logits
        # No class weights, z-loss, label smoothing or soft cap; no further results; a loss in fp32.
        options = (None, ignore_index, 0.0, 0.0, reduction, None, False, False, False, torch.float32)
        return ops.LigerCrossEntropyFunction.apply(own, target, *options)[0]

    return cross_entropy


def build_linear_cross_entropy(case: Case) -> Call:
    """The `liger` backend of `linear_cross_entropy` for a case."""
    _require_whole_loss(case)

    def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Any:
        # The last is `accum_dtype`. By default, the weight's gradient is rounded anew after each chunk of rows.
        options = (None, None, ignore_index, 0.0, 0.0, reduction, None, False, torch.float32)
        return ops.LigerFusedLinearCrossEntropyFunction.apply(x, weight, target, *options)[0]

    return linear_cross_entropy


def build_moe(case: Case) -> Call:
    """The `liger` backend of `moe`, called as Liger's own module of experts calls it."""
    _require_filled(case, "num_tokens")
    if case.dtype == torch.float32:
        raise Unsupported("Liger multiplies fp32 values in TF32")
    return lambda x, gate_up, down, topk_ids, topk_weights: ops.LigerFusedMoEFunction.apply(
        x, gate_up, down, topk_ids.to(torch.int32), topk_weights
    )
