"""quack's functions under the ops' argument names."""

from collections.abc import Callable
from typing import Any

import quack
import torch
from quack.rmsnorm import layernorm_bwd, layernorm_fwd
from quack.rotary import apply_rotary_emb
from torch import Tensor

from opbench import Case, Unsupported
from opbench.sdk import refuse_second_derivative

Call = Callable[..., Any]

_VECTOR = 8
"""The 16-bit values in a load of 16 bytes."""
_WIDEST_HEAD = 512


class _LayerNorm(torch.autograd.Function):
    """Joins the two passes of quack's layer norm, which has no autograd function of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        y, scales, means = layernorm_fwd(x, weight, bias, eps, return_rstd=True, return_mean=True)
        ctx.save_for_backward(x, weight, scales, means)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight, scales, means = ctx.saved_tensors
        return *layernorm_bwd(x, weight, dy.contiguous(), scales, means), None


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    is_tracked = x.requires_grad or weight.requires_grad or bias.requires_grad
    norm: Call = _LayerNorm.apply if is_tracked else layernorm_fwd
    return norm(x, weight, bias, eps)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return tuple(apply_rotary_emb(x.transpose(1, 2), cos, sin, interleaved).transpose(1, 2) for x in (q, k))


def _require_whole_words(case: Case, width: str) -> None:
    """Its copies to shared memory take at least four bytes, and a narrower one does not compile."""
    if case[width] * case.dtype.itemsize % 4:
        raise Unsupported(f"in 16 bits, quack needs {width} to be even")


def build_rms_norm(case: Case) -> Call:
    """The `quack` backend of `rms_norm`."""
    _require_whole_words(case, "cols")
    return lambda x, weight, eps: quack.rmsnorm(x, weight, eps=eps)


def build_layer_norm(case: Case) -> Call:
    """The `quack` backend of `layer_norm`."""
    _require_whole_words(case, "cols")
    return _layer_norm


def build_fused_add_rms_norm(case: Case) -> Call:
    """The `quack` backend of `fused_add_rms_norm`."""
    _require_whole_words(case, "cols")
    return lambda x, residual, weight, eps: quack.rmsnorm(x, weight, residual=residual, eps=eps, prenorm=True)


def build_softmax(case: Case) -> Call:
    """The `quack` backend of `softmax`."""
    _require_whole_words(case, "cols")
    return lambda x: quack.softmax(x)


def build_cross_entropy(case: Case) -> Call:
    """The `quack` backend of `cross_entropy`. Without `inplace_backward`, the logits stay as they are."""
    _require_whole_words(case, "vocab")
    return lambda logits, target, **options: quack.cross_entropy(logits, target, **options)


def build_rope(case: Case) -> Call:
    """The `quack` backend of `rope`: a launch for q and one for k, out of place."""
    head_dim = case["head_dim"]
    if head_dim > _WIDEST_HEAD or head_dim % _VECTOR or round(head_dim * case["partial"]) % _VECTOR:
        raise Unsupported(f"quack takes heads up to {_WIDEST_HEAD} wide, and rotates multiples of {_VECTOR} values")
    if not (case["shared_angles"] or case["batch"] == 1):
        raise Unsupported("quack has one table of angles for all samples")
    return _rope


def build_linear_cross_entropy(case: Case) -> Call:
    """The `quack` backend of `linear_cross_entropy`, with its default chunks and its own choice of pipeline."""
    if case.mode == "bwd":
        raise Unsupported("quack finds the gradients in the forward pass, which bwd does not time; use fwd_bwd")
    if case["reduction"] == "none" or case.dtype == torch.float32:
        raise Unsupported("quack's chunked loss takes bf16 or fp16, and gives a mean or a sum")
    if not case["rows"] or any(case[size] % _VECTOR for size in ("rows", "hidden", "vocab")):
        raise Unsupported(f"quack's chunked loss takes sizes that are positive multiples of {_VECTOR}")
    from quack.linear_cross_entropy import chunked_linear_cross_entropy  # It loads all of quack's products.

    return lambda x, weight, target, **options: chunked_linear_cross_entropy(x, weight, target, **options)
