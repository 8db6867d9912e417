"""The forward pass. Rows lie anywhere in memory, so speed comes from having many loads in flight at once."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from opbench_triton.launching import launch
from opbench_triton.tiling import ceil_div, power_of_two


class Gather(NamedTuple):
    """What one program loads at once: `cols` values of `slots` rows for each of `bags` bags."""

    bags: int
    slots: int
    cols: int
    warps: int


@functools.cache
def choose_gather(bag_size: int, dim: int, itemsize: int) -> Gather:
    """How much one program gathers at a time, for bags and rows of these sizes."""
    cols = min(power_of_two(dim), 512 // itemsize)
    slots = 16 if bag_size % 16 == 0 else min(power_of_two(bag_size), 8)  # Slots past the bag's end are waste.
    return Gather(bags=min(512 // (cols * itemsize), 32), slots=slots, cols=cols, warps=1)


@triton.jit(do_not_specialize=["bags"])
def pool(
    weight: tl.tensor,
    ids: tl.tensor,
    means: tl.tensor,
    bags: tl.int64,
    BAG_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    TILE_BAGS: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    col_tiles: tl.constexpr = (DIM + TILE_COLS - 1) // TILE_COLS
    bag = (tl.program_id(0) // col_tiles).to(tl.int64) * TILE_BAGS + tl.arange(0, TILE_BAGS)[:, None]
    col = tl.program_id(0) % col_tiles * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    total, count = tl.zeros([TILE_BAGS, TILE_COLS], tl.float32), tl.zeros([TILE_BAGS, 1], tl.int32)
    for first in range(0, BAG_SIZE, SLOTS):
        # Unrolled, so that each thread starts all its loads before it waits for one, and sums without its neighbours.
        for step in tl.static_range(SLOTS):
            row = tl.load(ids + bag * BAG_SIZE + first + step, (bag < bags) & (first + step < BAG_SIZE), other=0)
            total += tl.load(weight + row.to(tl.int64) * DIM + col, (row != 0) & (col < DIM), other=0.0).to(tl.float32)
            count += row != 0
    tl.store(means + bag * DIM + col, total / tl.maximum(count, 1), (bag < bags) & (col < DIM))


def forward(weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Launches the forward kernel."""
    (bags, bag_size), dim = ids.shape, weight.shape[1]
    means = weight.new_empty(bags, dim)
    tile = choose_gather(bag_size, dim, weight.itemsize)
    programs = ceil_div(bags, tile.bags) * ceil_div(dim, tile.cols)
    launch(pool, programs, (weight, ids, means), (bags,), (bag_size, dim, tile.bags, tile.slots, tile.cols), tile.warps)
    return means
