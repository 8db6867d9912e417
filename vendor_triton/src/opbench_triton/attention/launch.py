"""Launches the attention kernels."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from opbench.sdk import packed
from opbench_ops_attention.fused import Operands
from opbench_ops_attention.masks import Mask
from opbench_triton.attention.backward import key_gradients, query_gradients
from opbench_triton.attention.forward import attend, merge
from opbench_triton.attention.tiles import HOPPER, Tiles, architecture, backward_tiles, forward_tiles
from opbench_triton.binding import View
from opbench_triton.launching import Launch, contiguous, planned
from opbench_triton.tiling import ceil_div, multiprocessors, power_of_two

ROW_BYTES = 16
"""A tensor descriptor needs an address and strides that are multiples of this."""
_MOST_PARTS = 64
_FEWEST_STEPS = 4


class _Plan(NamedTuple):
    """A forward pass for operands of given sizes."""

    attend: Launch
    merge: Launch | None
    parts: int
    blocks: tuple[tuple[int, int], ...] | None
    """Without TMA, the tiles of Q, K, V and the output."""


def describable(tensor: Tensor) -> Tensor:
    """The tensor if a descriptor can show it, as one can the heads that a projection gives; else a packed copy."""
    *strides, last = tensor.stride()
    steps = math.gcd(*strides) * tensor.itemsize
    fits = last == 1 and 0 not in strides and (steps | tensor.data_ptr()) % ROW_BYTES == 0
    return tensor if fits else packed(tensor)


def forward(
    operands: Operands, scales: tuple[Tensor, Tensor, Tensor] | None = None, blocks: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Launches the forward kernel.

    `scales` go with fp8 operands, whose V is transposed. `blocks` are a block mask's `block_lists`.
    """
    q, k, v, mask, scale = operands
    masking = (mask[:4], mask.lengths is None, mask.block_size, blocks and blocks[1].shape)
    forms = (q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, q.device)
    key = (_plan, forms, architecture(), scale, scales is None, masking)
    attend, merge, parts, tiles = planned(key, _plan, operands, scales is not None, blocks)
    output, statistics = partial_outputs, partial_statistics = _results(q, parts)
    tiled: tuple[Any, ...] = (q, k, v, partial_outputs)
    if tiles:
        tiled = tuple(_described(tensor, *tile) for tensor, tile in zip(tiled, tiles, strict=True))
    attend(*tiled, partial_statistics, contiguous(mask.lengths), scales, *(blocks or (None, None)))
    if merge:
        output, statistics = _results(q, 1, torch.contiguous_format)
        merge(partial_outputs, partial_statistics, output, statistics)
    return output, statistics


def _results(q: Tensor, parts: int, layout: torch.memory_format = torch.preserve_format) -> tuple[Tensor, Tensor]:
    """Room for an output that lies as Q does, or for each head's parts, and for their statistics."""
    batch, heads, q_len, head_dim = q.shape
    statistics = q.new_empty(batch * heads * parts, q_len, 2, dtype=torch.float32)
    if parts > 1:
        return statistics.new_empty(batch, heads * parts, q_len, head_dim), statistics
    return torch.empty_like(q, dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype, memory_format=layout), statistics


def _plan(operands: Operands, is_fp8: bool, blocks: tuple[Tensor, Tensor] | None) -> _Plan:
    q, k, v, mask, _ = operands
    heads, (q_len, head_dim), width = q.shape[0] * q.shape[1], q.shape[2:], _width(q)
    tiles = forward_tiles(width, q.itemsize, q_len, masked=_is_masked(mask, 128))
    if blocks:
        tiles = tiles._replace(rows=math.gcd(tiles.rows, mask.block_size), keys=math.gcd(tiles.keys, mask.block_size))
    count, steps = ceil_div(q_len, tiles.rows), ceil_div(mask.kv_len, tiles.keys)
    span = steps if blocks or mask.mask == "causal_valid" else _span(heads * count, steps, q.device)
    parts = ceil_div(steps, span)
    by_rows, by_keys = (tiles.rows, width), (tiles.keys, width)
    tiled = (by_rows, by_keys, by_keys[::-1] if is_fp8 else by_keys, by_rows)
    views = tuple(map(_view, (q, k, v, _results(q, parts)[0]), tiled)) if architecture() >= HOPPER else ()
    by_head = (operands.scale, q.shape[1], q.shape[1] // k.shape[1], operands.band)
    sizes = (count, span, q_len, mask.kv_len, mask.shift, *(blocks[1].shape[2:] if blocks else (0, 0)))
    is_masked = _is_masked(mask, mask.block_size if blocks else tiles.keys)
    constants = (mask.block_size, is_masked, mask.mask == "causal_valid")
    how = (tiles.warps, tiles.stages, views, tiles.most_registers)
    return _Plan(
        Launch(attend, (heads * count, parts), (*by_head, *sizes), constants, *how),
        Launch(merge, heads * q_len, (q_len, parts, head_dim), (power_of_two(parts), width)) if parts > 1 else None,
        parts,
        None if views else tiled,
    )


def backward(operands: Operands, output: Tensor, statistics: Tensor, incoming: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Launches the backward kernels. Gives the gradients of Q, K and V."""
    q, k, v, mask, _ = operands
    heads, width = q.shape[0] * q.shape[1], _width(q)
    for_queries, for_keys = backward_tiles(width, q.itemsize)
    row_tiles, key_tiles = ceil_div(mask.q_len, for_queries.rows), ceil_div(mask.kv_len, for_keys.keys)
    # A cache may have laid K and V out anew, but their gradients go back to projections like Q's.
    order = (0, 2, 1, 3) if q.stride(1) < q.stride(2) else (0, 1, 2, 3)
    dq, dk, dv = (torch.empty_permuted(each.shape, order, dtype=q.dtype, device=q.device) for each in (q, k, v))
    row_terms = statistics.new_empty((*q.shape[:2], 3, row_tiles * for_queries.rows))
    any_large = statistics.new_zeros(1)

    def arguments(tiles: Tiles, by_rows: dict[str, Tensor], by_keys: dict[str, Tensor]) -> dict[str, Any]:
        by_rows, by_keys = {"q": q, "d_output": incoming, **by_rows}, {"k": k, "v": v, **by_keys}
        return {
            **{name: _described(tensor, tiles.rows, width) for name, tensor in by_rows.items()},
            **{name: _described(tensor, tiles.keys, width) for name, tensor in by_keys.items()},
            "any_large": any_large,
            **_shared_arguments(operands, tiles),
        }

    query_gradients[(heads * row_tiles,)](
        statistics=statistics,
        row_terms=row_terms,
        padded_len=row_terms.shape[3],
        tiles=row_tiles,
        MASKED=_is_masked(mask, for_queries.keys),
        **arguments(for_queries, {"output": output, "dq": dq}, {}),
    )
    key_gradients[(k.shape[0] * k.shape[1] * key_tiles,)](
        row_terms=_described(row_terms, 1, for_keys.rows),
        tiles=key_tiles,
        MASKED=mask.has_diagonal,
        **arguments(for_keys, {}, {"dk": dk, "dv": dv}),
    )
    return dq, dk, dv


def _span(programs: int, steps: int, device: torch.device) -> int:
    """The steps of each program. Too few queries to fill the GPU, as in decoding, share out their keys."""
    parts = min(2 * multiprocessors(device) // programs, steps // _FEWEST_STEPS, _MOST_PARTS)
    return ceil_div(steps, max(parts, 1))


def _shared_arguments(operands: Operands, tiles: Tiles) -> dict[str, Any]:
    q, k, _, mask, scale = operands
    return {
        "lengths": contiguous(mask.lengths),
        "scale": scale,
        "heads": q.shape[1],
        "group": q.shape[1] // k.shape[1],
        "band": operands.band,
        "q_len": mask.q_len,
        "kv_len": mask.kv_len,
        "shift": mask.shift,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "maxnreg": tiles.most_registers,
        "enable_fp_fusion": True,
    }


def _is_masked(mask: Mask, keys: int) -> bool:
    return mask.has_diagonal or mask.lengths is not None or mask.kv_len % keys != 0


def _width(q: Tensor) -> int:
    """The tensor cores sum over at least 32 bytes, and at least 16 values."""
    return max(power_of_two(q.shape[3]), 32 if q.itemsize == 1 else 16)


def _view(tensor: Tensor, tile: tuple[int, int]) -> View:
    """The tensor in tiles. A dimension of one may have any stride, and gets one that a descriptor takes."""
    *sizes, width = shape = tensor.shape
    strides = [stride if size > 1 else width for size, stride in zip(sizes, tensor.stride(), strict=False)]
    return View(tuple(shape), (*strides, 1), (1, 1, *tile))


def _described(tensor: Tensor, rows: int, cols: int) -> object:
    view = _view(tensor, (rows, cols))
    if architecture() < HOPPER:
        return tensor, *view.shape, *view.strides[:-1], tl.constexpr(rows), tl.constexpr(cols)
    return view.of(tensor)
