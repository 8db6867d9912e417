"""What every fused kernel needs around it: autograd, empty operands, and head sizes that it cannot load."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional

from opbench.sdk import packed, refuse_second_derivative
from opbench_ops_attention.masks import Mask

_BAND_BYTES = 16 * 2**20
_SHORT = 64


class Operands(NamedTuple):
    """What a fused kernel is given: Q, K, V, the mask and the scale.

    Not empty, and as `Fused.loadable` left them. `scale` is that of the scores, which padding a head does not change.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask
    scale: float

    @property
    def band(self) -> int:
        """How many heads should start together, each one's longest tile before any shorter one.

        Causal tiles are unequal, and a long one that starts late leaves the GPU half idle. A band's keys fit in L2.
        """
        batch, heads, length, width = self.k.shape
        fitting = _BAND_BYTES // (2 * length * width * self.k.itemsize)
        return max(1, min(fitting, batch * heads)) if self.mask.has_diagonal else 1


@frozen
class Fused:
    """A forward and a backward kernel, callable as an attention op with autograd, empty operands and padded heads.

    Args:
        forward: Takes the operands (`q`, `k`, `v`, `mask` and `scale`). Gives the output, and the statistics of each
            row that `backward` needs.
        backward: Takes the operands, the output, the statistics and the output's gradient. Gives the gradients of Q,
            K and V.
        alignment: Heads are padded with zeros to a multiple of this many values.
        loadable: Gives a tensor in a layout that the kernels take; by default contiguous and aligned.
    """

    forward: Callable[[Operands], tuple[Tensor, Tensor]]
    backward: Callable[[Operands, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    alignment: int
    loadable: Callable[[Tensor], Tensor] = packed

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, **options: Any) -> Tensor:
        if not q.numel() or not k.numel():
            return nothing_attended(q, k, v)
        shape = q.shape
        mask, scale = Mask(shape[2], k.shape[2], **options), scale or shape[3] ** -0.5
        is_short = mask.q_len < _SHORT and mask.mask in ("none", "key_prefix")
        if is_short and not (mask.has_diagonal or mask.window or mask.block_mask is not None):
            # All rows see the same keys, so a group's heads can share one tile and read K and V once.
            q = q.reshape(*k.shape[:2], -1, shape[3])
            mask = Mask(q.shape[2], mask.kv_len, mask=mask.mask, lengths=mask.lengths)
        if shape[3] % self.alignment:
            q, k, v = (padded(tensor, self.alignment) for tensor in (q, k, v))
        q, k, v = self.loadable(q), self.loadable(k), self.loadable(v)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            output: Tensor = _Differentiable.apply(self, q, k, v, mask, scale)  # type: ignore[no-untyped-call]
        else:
            output = self.forward(Operands(q, k, v, mask, scale))[0]
        return output if output.shape == shape else output[..., : shape[3]].reshape(shape)


def nothing_attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The output where Q or K is empty: zeros, which the sums tie to the inputs for autograd."""
    return q * 0 + (k.sum() + v.sum()) * 0


def padded(tensor: Tensor, multiple: int) -> Tensor:
    """Contiguous, with zeros after each row to make its length a multiple."""
    missing = -tensor.shape[-1] % multiple
    return packed(functional.pad(tensor, (0, missing)) if missing else tensor)


class _Differentiable(torch.autograd.Function):
    """Joins the two kernels of a `Fused` for autograd."""

    @staticmethod
    def forward(ctx: Any, kernels: Fused, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> Tensor:
        output, statistics = kernels.forward(Operands(q, k, v, mask, scale))
        ctx.save_for_backward(q, k, v, output, statistics)
        ctx.kernels, ctx.mask, ctx.scale = kernels, mask, scale
        return output

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        q, k, v, output, statistics = ctx.saved_tensors
        operands = Operands(q, k, v, ctx.mask, ctx.scale)
        return None, *ctx.kernels.backward(operands, output, statistics, ctx.kernels.loadable(incoming)), None, None
