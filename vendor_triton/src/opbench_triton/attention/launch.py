"""Launches the attention kernels."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from opbench_ops_attention import Operands
from opbench_triton.attention import backward as backward_kernels, forward as forward_kernels
from opbench_triton.attention.tiles import HOPPER, Tiles, architecture, backward_tiles, forward_tiles
from opbench_triton.tiling import ceil_div, power_of_two

_LONGEST_TILE = 256


def forward(
    operands: Operands,
    scales: tuple[Tensor, Tensor, Tensor] | None = None,
    blocks: tuple[Tensor, Tensor] | None = None,
    tiles: Tiles | None = None,
) -> tuple[Tensor, Tensor]:
    """`scales` go with fp8 operands, whose V is transposed. `blocks` are a block mask's `block_lists`."""
    q, k, v, mask, _ = operands
    width = _width(q)
    tiles = tiles or forward_tiles(width, q.itemsize, q.shape[2], 0)
    if blocks:
        tiles = tiles._replace(rows=math.gcd(tiles.rows, mask.block_size), keys=math.gcd(tiles.keys, mask.block_size))
    output = torch.empty_like(q, dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype)
    log_sums = _statistics(q)
    count = ceil_div(q.shape[2], tiles.rows)
    forward_kernels.attend[(q.shape[0] * q.shape[1] * count,)](
        q=_described(q, tiles.rows, width),
        k=_described(k, tiles.keys, width),
        v=_described(v, width, tiles.keys) if scales else _described(v, tiles.keys, width),
        output=_described(output, tiles.rows, width),
        log_sums=log_sums,
        scales=scales,
        block_counts=blocks[0] if blocks else None,
        block_order=blocks[1] if blocks else None,
        tiles=count,
        q_blocks=blocks[1].shape[2] if blocks else 0,
        kv_blocks=blocks[1].shape[3] if blocks else 0,
        BLOCK=mask.block_size,
        MASKED=_is_masked(operands, mask.block_size if blocks else tiles.keys),
        PADDING_ROWS=mask.mask == "causal_valid",
        **_shared_arguments(operands, log_sums, tiles),
    )
    return output, log_sums


def backward(
    operands: Operands, output: Tensor, log_sums: Tensor, incoming: Tensor, chosen: tuple[Tiles, Tiles] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, mask, _ = operands
    width = _width(q)
    dq, dk, dv, centres = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), _statistics(q)

    def arguments(tiles: Tiles, by_rows: dict[str, Tensor], by_keys: dict[str, Tensor]) -> dict[str, Any]:
        return {
            **{
                name: _described(each, tiles.rows, width)
                for name, each in {"q": q, "d_output": incoming, **by_rows}.items()
            },
            **{name: _described(each, tiles.keys, width) for name, each in {"k": k, "v": v, **by_keys}.items()},
            "log_sums": log_sums,
            "centres": centres,
            "q_len": q.shape[2],
            **_shared_arguments(operands, log_sums, tiles),
        }

    for_queries, for_keys = chosen or backward_tiles(width, q.itemsize)
    count = ceil_div(q.shape[2], for_queries.rows)
    backward_kernels.query_gradients[(q.shape[0] * q.shape[1] * count,)](
        tiles=count,
        MASKED=_is_masked(operands, for_queries.keys),
        **arguments(for_queries, {"output": output, "dq": dq}, {}),
    )
    count = ceil_div(k.shape[2], for_keys.keys)
    backward_kernels.key_gradients[(k.shape[0] * k.shape[1] * count,)](
        tiles=count, MASKED=mask.has_diagonal, **arguments(for_keys, {}, {"dk": dk, "dv": dv})
    )
    return dq, dk, dv


def _shared_arguments(operands: Operands, log_sums: Tensor, tiles: Tiles) -> dict[str, Any]:
    q, k, _, mask, scale = operands
    return {
        "lengths": mask.lengths,
        "scale": scale,
        "heads": q.shape[1],
        "group": q.shape[1] // k.shape[1],
        "band": operands.band,
        "padded_len": log_sums.shape[2],
        "kv_len": mask.kv_len,
        "shift": mask.shift,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "maxnreg": tiles.registers,
        "SPLIT": tiles.split,
    }


def _is_masked(operands: Operands, keys: int) -> bool:
    mask = operands.mask
    return mask.has_diagonal or mask.lengths is not None or mask.kv_len % keys != 0


def _width(q: Tensor) -> int:
    """The tensor cores sum over at least 32 bytes, and at least 16 values."""
    return max(power_of_two(q.shape[3]), 32 if q.itemsize == 1 else 16)


def _statistics(q: Tensor) -> Tensor:
    """A number for each row, and zeros up to the end of any last tile, so that kernels load them without a mask."""
    missing = -q.shape[2] % _LONGEST_TILE
    allocate = torch.zeros if missing else torch.empty
    return allocate((*q.shape[:2], q.shape[2] + missing), dtype=torch.float32, device=q.device)


def _described(tensor: Tensor, rows: int, cols: int) -> TensorDescriptor | tuple[object, ...]:
    batch, heads, length, width = tensor.shape
    if architecture() < HOPPER:
        return tensor, batch * heads, length, width, tl.constexpr(rows), tl.constexpr(cols)
    return TensorDescriptor(tensor, [batch * heads, length, width], [length * width, width, 1], [1, rows, cols])
