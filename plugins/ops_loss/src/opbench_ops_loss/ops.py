"""The two losses."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opbench import BadCase, Case, Implementation, Match, Op, Work, hookimpl
from opbench.sdk import widened, work_of_passes

_IGNORE_INDEX = -100
_LOGIT_STD = 3
"""With less, every probability of a large vocabulary is too small to show in a gradient beside the target's."""
_LOSS_BYTES = 4
_FLOPS = 4
"""For each logit, in either pass. An exponential counts as one."""
_CUDA_EXTRA = "install opbench with its `cuda` extra"
_HINTS = {
    "triton": f"{_CUDA_EXTRA}, or `pip install ./vendor_triton` in a checkout",
    "liger": f"{_CUDA_EXTRA}, and liger-kernel",
    "quack": f"{_CUDA_EXTRA}, and quack-kernels",
}

# The hidden size and vocabulary of GPT-2, Mistral 7B, Llama 3.2 1B, Llama 3.1 8B, Qwen2.5-7B and Gemma 3 1B.
_MODELS = [[768, 50257], [4096, 32000], [2048, 128256], [4096, 128256], [3584, 152064], [1152, 262144]]
_PRESETS: dict[str, list[dict[str, Any]]] = {
    "smoke": [{"rows": 19, "vocab": 263}],
    "standard": [{"rows.vocab": [[8192, 32000], [2048, 128256]]}],
    "odd": [{"rows.vocab": [[0, 64], [1, 2], [130, 1000], [3, 50257]], "reduction": ["mean", "sum", "none"]}],
    "models": [{"rows": 2048, "vocab": sorted({vocab for _, vocab in _MODELS})}],
}
_LINEAR_PRESETS: dict[str, list[dict[str, Any]]] = {
    "smoke": [{"rows": 19, "hidden": 48, "vocab": 136}],
    "standard": [{"rows": 2048, "hidden": 2048, "vocab": 128256}],
    "odd": [{"rows.hidden.vocab": [[0, 8, 64], [1, 7, 2], [130, 72, 1001]], "reduction": ["mean", "sum", "none"]}],
    "models": [{"rows": 2048, "hidden.vocab": _MODELS}],
}


def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """−log softmax(logits)[target] in fp32: for each row, or as the sum or mean over the rows that are not ignored."""
    counted = target != ignore_index
    chosen = widened(logits).log_softmax(-1).gather(-1, target.where(counted, 0)[:, None])[:, 0]
    losses = (-chosen).where(counted, 0)
    if reduction == "none":
        return losses
    return losses.sum() / counted.sum() if reduction == "mean" else losses.sum()


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """The cross-entropy of the logits x @ weight.T, which are rounded to x's dtype as an output layer's are."""
    return cross_entropy(functional.linear(x, weight), target, ignore_index, reduction)


def _torch_cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """With the cast that language models make first: torch's loss has the dtype of its logits."""
    return functional.cross_entropy(logits.float(), target, ignore_index=ignore_index, reduction=reduction)


def _torch_linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    return _torch_cross_entropy(functional.linear(x, weight), target, ignore_index, reduction)


def _labels(case: Case) -> dict[str, object]:
    """No row is ignored, so that a kernel which skips such rows is timed on as much work as the others."""
    target = case.randint(0, case["vocab"], case["rows"])
    return {"target": target, "ignore_index": _IGNORE_INDEX, "reduction": case["reduction"]}


def _inputs(case: Case) -> dict[str, object]:
    return {"logits": case.randn(case["rows"], case["vocab"], std=_LOGIT_STD), **_labels(case)}


def _linear_inputs(case: Case) -> dict[str, object]:
    weight = case.randn(case["vocab"], case["hidden"], std=_LOGIT_STD / math.sqrt(case["hidden"]), vary=False)
    return {"x": case.randn(case["rows"], case["hidden"]), "weight": weight, **_labels(case)}


def _with_ignored_targets(_: Case, inputs: dict[str, Any]) -> dict[str, Any]:
    """Every third row is padding or a prompt, from the second on."""
    target = inputs["target"].clone()
    target[1::3] = inputs["ignore_index"]
    return inputs | {"target": target}


def _with_masked_vocabulary(case: Case, inputs: dict[str, Any]) -> dict[str, Any]:
    """All logits are −∞ but the last eighth and the target's, so that the loss stays finite."""
    column = torch.arange(case["vocab"], device=case.device)
    masked = (column < case["vocab"] * 7 // 8) & (column != inputs["target"][:, None])
    return inputs | {"logits": inputs["logits"].masked_fill(masked, -math.inf)}


def _work(case: Case, inputs: dict[str, Any]) -> Work:
    """The least that is needed: the fused loss stores no logits, and its backward pass is two products."""
    logits, hidden = case["rows"] * case["vocab"], case.get("hidden", 0)
    floats = sum(inputs[name].nbytes for name in ("logits", "x", "weight") if name in inputs)
    read, loss = floats + inputs["target"].nbytes, _LOSS_BYTES * (case["rows"] if case["reduction"] == "none" else 1)
    return work_of_passes(
        case,
        forward=((2 * hidden + _FLOPS) * logits, read, loss),
        backward=((4 * hidden + _FLOPS) * logits, read + loss, floats),
    )


def _resolve(params: dict[str, Any]) -> dict[str, Any]:
    if params["vocab"] < 2:
        raise BadCase("vocab must be 2 or more")
    if params.get("hidden", 1) < 1:
        raise BadCase("hidden must be 1 or more")
    return params


def _match(
    logits: Tensor, target: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **others: object
) -> Match | None:
    """The op has no soft targets, no label smoothing and no class weights. torch passes all options as keywords."""
    is_plain = not label_smoothing and all(value is None for value in others.values())
    if logits.ndim != 2 or target.dtype != torch.int64 or not is_plain:
        return None
    params = {"rows": len(logits), "vocab": logits.shape[1], "reduction": reduction}
    return params, {"logits": logits, "target": target.where(target != ignore_index, _IGNORE_INDEX)}


def _loss(reference: Callable[..., Tensor], description: str, sizes: dict[str, int], **fields: Any) -> Op:
    return Op(
        name=reference.__name__,
        description=description,
        params=sizes | {"reduction": "mean"},
        choices={"reduction": ("mean", "sum", "none")},
        dtypes=("bf16", "fp16", "fp32"),
        reference=reference,
        work=_work,
        resolve=_resolve,
        axis="rows",
        key_aliases={"num_tokens": "rows", "vocab_size": "vocab"},
        install_hints=_HINTS,
        **fields,
    )


@hookimpl
def opbench_ops() -> Iterator[Op]:
    """Supplies this pack's ops."""
    yield _loss(
        cross_entropy,
        "The negative log-probability of each row's target, in fp32.",
        {"rows": 2048, "vocab": 128256},
        inputs=_inputs,
        differentiable="logits",
        presets=_PRESETS,
        hazards={"ignored_targets": _with_ignored_targets, "masked_vocabulary": _with_masked_vocabulary},
        matches={functional.cross_entropy: _match},
    )
    yield _loss(
        linear_cross_entropy,
        "The output layer and its cross-entropy in one call, which need not store the logits.",
        {"rows": 2048, "hidden": 2048, "vocab": 128256},
        inputs=_linear_inputs,
        differentiable=("x", "weight"),
        presets=_LINEAR_PRESETS,
        hazards={"ignored_targets": _with_ignored_targets},
    )


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends that come with this pack."""
    yield Implementation(op="cross_entropy", backend="torch", build=lambda _: _torch_cross_entropy)
    yield Implementation(op="linear_cross_entropy", backend="torch", build=lambda _: _torch_linear_cross_entropy)
