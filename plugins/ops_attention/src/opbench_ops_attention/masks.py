"""Which keys each query sees."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Causal = bool | Literal["bottom_right"]


def causal_shift(causal: Causal, q_len: int, kv_len: int) -> int:
    """Row `i` sees keys up to `i + shift`. Without `causal`, that is all of them."""
    if not causal:
        return kv_len
    return kv_len - q_len if causal == "bottom_right" else 0


class Mask(NamedTuple):
    """The fields after `kv_len` are an attention op's arguments of the same names."""

    q_len: int
    kv_len: int
    causal: Causal = False
    mask: str = "none"
    lengths: Tensor | None = None
    block_mask: Tensor | None = None
    block_size: int = 1

    @property
    def shift(self) -> int:
        return causal_shift(self.causal, self.q_len, self.kv_len)

    def spans(self, items: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For [items, rows], the first key seen and the one after the last, before any block mask."""
        stop = (rows + self.shift + 1).clamp(0, self.kv_len).expand(len(items), -1)
        start = torch.zeros_like(stop)
        if self.lengths is None:
            return start, stop
        lengths = self.lengths[items, None]
        if self.mask == "key_prefix":
            return start, torch.minimum(stop, lengths)
        return torch.where(rows < lengths, start, rows), (rows + 1).expand_as(stop)

    def visible(self, items: Tensor, heads: Tensor, rows: Tensor) -> Tensor:
        """Booleans that broadcast to [items, heads, rows, keys]. `heads` has a row for each of `items`."""
        keys = torch.arange(self.kv_len, device=rows.device)
        start, stop = self.spans(items, rows)
        seen = ((start[..., None] <= keys) & (keys < stop[..., None]))[:, None]
        if self.block_mask is None:
            return seen
        blocks = self.block_mask[items[:, None, None], heads[..., None], rows // self.block_size]
        return seen & blocks[..., keys // self.block_size]


def random_blocks(scores: Tensor, sparsity: float) -> Tensor:
    """Keeps in each row of `scores` the highest max(1, round(blocks × (1 − sparsity)))."""
    blocks = scores.shape[-1]
    kept = min(max(1, round(blocks * (1 - sparsity))), blocks)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(kept).indices, True)


def block_lists(block_mask: Tensor) -> tuple[Tensor, Tensor]:
    """How many key blocks each query block keeps, and all key blocks with the kept ones first, in order."""
    order = block_mask.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return block_mask.sum(-1, dtype=torch.int32), order.to(torch.int32)
