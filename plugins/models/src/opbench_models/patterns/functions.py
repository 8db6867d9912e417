"""Ops that a forward method reaches by calling a function: rotary embeddings and attention."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from opbench.sdk import registry
from opbench_models.patterns.base import Function, Pattern, are_alike
from opbench_models.patterns.redirect import named_globals, redirected, with_globals

if TYPE_CHECKING:
    from opbench_models.guard import Guard


@frozen
class Rope(Pattern):
    """A global function of q, k, cos and sin, such as transformers' `apply_rotary_pos_emb`."""

    function: str
    interleaved: bool

    op: ClassVar[str] = "rope"
    sizes: ClassVar[tuple[str, ...]] = ("tokens",)
    batch: ClassVar[str | None] = "batch"

    def params(self, *values: Any) -> Mapping[str, Any] | None:
        q, k, cos, sin = values
        if not are_alike(*values) or (q.ndim, k.ndim, cos.ndim) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
            return None
        (batch, heads, tokens, width), turned = q.shape, cos.shape[-1]
        if k.shape != (batch, k.shape[1], tokens, width) or cos.shape != sin.shape or turned > width or turned % 2:
            return None
        if cos.shape[:2] not in ((1, tokens), (batch, tokens)):
            return None
        sizes = {"batch": batch, "tokens": tokens, "heads": heads, "kv_heads": k.shape[1], "head_dim": width}
        return sizes | {"partial": turned / width, "interleaved": self.interleaved, "shared_angles": len(cos) == 1}

    def inputs(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> dict[str, Any]:
        return {"q": q, "k": k, "cos": cos, "sin": sin, "interleaved": self.interleaved}

    def result(self, output: Any, x: Tensor) -> Any:
        return tuple(output)

    def has_each_angle_twice(self, *tables: Tensor) -> bool:
        """The op promises that to its backends, which may read only one of each pair."""
        pairs = [(each[..., ::2], each[..., 1::2]) if self.interleaved else each.chunk(2, -1) for each in tables]
        return all(torch.equal(*pair) for pair in pairs)

    def own_code(self, module: nn.Module) -> Function:
        function: Function = named_globals(type(module).forward)[self.function]
        return function

    def swapped(self, verified: nn.Module, forward: Function, guard: "Guard") -> Function:
        own = named_globals(forward)[self.function]

        def rope(*args: Any, **kwargs: Any) -> Any:
            if kernel := guard.kernel_for(None, () if kwargs else args):
                return tuple(kernel(**self.inputs(*args)))
            return own(*args, **kwargs)

        return _unless_compiling(with_globals(forward, {self.function: rope}), forward)


@frozen
class Attention(Pattern):
    """`scaled_dot_product_attention`. Its options are `is_causal` and the scale; the mask is the model's own."""

    op: ClassVar[str] = "flash_attention"
    sizes: ClassVar[tuple[str, ...]] = ("q_len", "kv_len")
    batch: ClassVar[str | None] = "batch_size"

    @staticmethod
    def border(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
        """The tensors and the options of a call of torch's function; no tensors if it has dropout."""
        tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        return () if dropout_p else tensors, (is_causal, scale)

    def params(self, *values: Any) -> Mapping[str, Any] | None:
        q, k, v, *mask, causal, scale = values
        if not are_alike(q, k, v) or q.ndim != 4 or (causal and (mask or q.shape[2] != k.shape[2])):
            return None  # torch aligns a causal mask of unequal lengths to the start, and kernels to the end.
        if mask and (mask[0].dtype, mask[0].shape) != (torch.bool, (len(q), 1, q.shape[2], k.shape[2])):
            return None
        if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.get_autocast_dtype(q.device.type):
            return None
        matcher = registry().op(self.op).matches[functional.scaled_dot_product_attention]
        match = matcher(q, k, v, *mask, is_causal=causal, scale=scale)
        return match[0] if match else None

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> dict[str, Any]:
        *mask, causal, scale = rest
        inputs = {"q": q, "k": k, "v": v, "causal": bool(causal)}
        if scale is not None and not math.isclose(scale, q.shape[-1] ** -0.5):
            inputs["scale"] = scale
        return inputs | {"mask": "explicit", "attn_mask": mask[0]} if mask else inputs

    def own_code(self, module: nn.Module) -> None:
        return None

    def swapped(self, verified: nn.Module, forward: Function, guard: "Guard") -> Function:
        own = functional.scaled_dot_product_attention

        def attention(*args: Any, **kwargs: Any) -> Any:
            tensors, options = self.border(*args, **kwargs)
            if kernel := guard.kernel_for(None, tensors, options):
                return kernel(**self.inputs(*tensors, *options))
            return own(*args, **kwargs)

        return _unless_compiling(redirected(forward, own, attention), forward)


def _unless_compiling(changed: Function | None, forward: Function) -> Function:
    if changed is None:
        return forward

    @functools.wraps(changed)  # So that a second pattern can redirect it in turn.
    def swapped_forward(*args: Any, **kwargs: Any) -> Any:
        return (forward if is_compiling() else changed)(*args, **kwargs)

    return swapped_forward
