"""The embedding bag as a differentiable function."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from opbench import Case, Unsupported
from opbench.sdk import packed, refuse_second_derivative
from opbench_tilelang.compiling import compile_kernel
from opbench_tilelang.embedding import kernels

_LIMIT = 2**30  # Ids, rows and columns are counted in 32 bits, with room for the last block's overhang.


_compiled = functools.cache(compile_kernel)


def _constants(ids: torch.Tensor, values: torch.Tensor) -> tuple[int, int, str]:
    return ids.shape[1], values.shape[1], str(values.dtype).removeprefix("torch.")


class _BagMean(torch.autograd.Function):
    """Joins the embedding bag's kernels for autograd."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        means = weight.new_empty(len(ids), weight.shape[1])
        if len(ids):
            _compiled(kernels.forward, *_constants(ids, weight))(weight, ids, means)
        ctx.table_shape = weight.shape
        ctx.save_for_backward(ids)
        return means

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        refuse_second_derivative()
        (ids,), (rows, dim) = ctx.saved_tensors, ctx.table_shape
        if not len(ids):
            return dy.new_zeros(rows, dim), None
        uses, groups = ids.view(-1), -(-ids.numel() // kernels.GROUP)
        counts, ranks = ids.new_zeros(rows, dtype=torch.int32), torch.empty_like(uses, dtype=torch.int32)
        _compiled(kernels.count_ids)(uses, counts, ranks)
        ends, dweight = counts.cumsum(0, dtype=torch.int32), dy.new_empty(rows, dim)
        lists, owners = torch.empty_like(ranks), counts.new_zeros(groups)
        scales, hot_sums = dy.new_empty(len(ids), dtype=torch.float32), dy.new_zeros(groups, dim, dtype=torch.float32)
        gather = _compiled(kernels.backward, *_constants(ids, dy))
        gather(packed(dy), uses, ranks, ends, lists, owners, scales, hot_sums, dweight)
        return dweight, None


def embedding_bag_mean(weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The mean of each bag's rows, by the TileLang kernels."""
    compute: Callable[..., torch.Tensor] = _BagMean.apply
    return compute(packed(weight), packed(ids))


def build(case: Case) -> Callable[..., torch.Tensor]:
    """The embedding bag for a case within the kernels' limits."""
    if max(case["batch_size"] * case["bag_size"], case["vocab_size"] + 1, case["dim"]) >= _LIMIT:
        raise Unsupported(f"takes fewer than {_LIMIT:,} ids, table rows and values in a row")
    return embedding_bag_mean
