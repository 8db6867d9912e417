"""The torch calls that `opbench capture` takes for `embedding_bag_mean`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from opbench import Match


def _embedding_bag(
    ids: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    mode: str = "mean",
    padding_idx: int | None = None,
    **_: Any,
) -> Match | None:
    """The share of padding is rounded, so that batches which differ only by chance are one case."""
    if mode != "mean" or ids.ndim != 2 or not ids.numel() or max_norm is not None or padding_idx not in (None, 0):
        return None
    padding = 0.0 if padding_idx is None else round(float((ids == 0).float().mean()), 1)
    table = {"vocab_size": len(weight) - 1, "dim": weight.shape[1]}
    params = {"batch_size": len(ids), "bag_size": ids.shape[1], **table, "padding_prob": padding}
    return params, {"weight": weight, "ids": ids}


MATCHES: dict[Callable[..., Any], Callable[..., Match | None]] = {functional.embedding_bag: _embedding_bag}
