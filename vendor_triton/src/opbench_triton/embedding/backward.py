"""The backward pass, which writes each row of the dense gradient once.

A counting sort lists, for each table row, the bags that name it. Each row then gathers from dy, which is small enough
to stay in L2. So that a hot row does not hold up one program, its list is first summed in groups, in parallel.
"""

import functools

import torch
import triton
import triton.language as tl

from opbench_triton.launching import launch
from opbench_triton.tiling import Tiling, ceil_div, power_of_two

MOST_IDS = 2**31 - 1
_GROUP = 64
_IDS_A_PROGRAM = 512


@functools.cache
def choose_tiling(dim: int) -> Tiling:
    """The backward kernel's tiling for a table of this width."""
    cols = min(power_of_two(dim), 256)
    return Tiling(rows=min(1024 // cols, 64), cols=cols, warps=2)


@triton.jit(do_not_specialize=["bags"])
def count_ids(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    bags: tl.int64,
    BAG_SIZE: tl.constexpr,
    TILE_BAGS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Counts each row's uses, gives each use its rank among them, and finds 1 / size for each bag."""
    bag = tl.program_id(0).to(tl.int64) * TILE_BAGS + tl.arange(0, TILE_BAGS)[:, None]
    kept = tl.zeros([TILE_BAGS, SLOTS], tl.int32)
    for first in range(0, BAG_SIZE, SLOTS):
        slot = first + tl.arange(0, SLOTS)[None, :]
        inside = (bag < bags) & (slot < BAG_SIZE)
        row = tl.load(ids + bag * BAG_SIZE + slot, inside, other=0)
        tl.store(ranks + bag * BAG_SIZE + slot, tl.atomic_add(counts + row, 1, row != 0, sem="relaxed"), inside)
        kept += row != 0
    tl.store(scales + bag, 1.0 / tl.maximum(tl.sum(kept, 1, keep_dims=True), 1), bag < bags)


@triton.jit(do_not_specialize=["count"])
def list_bags(
    ids: tl.tensor,
    ranks: tl.tensor,
    ends: tl.tensor,
    lists: tl.tensor,
    owners: tl.tensor,
    count: tl.int64,
    BAG_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Row r's bags go to lists[ends[r - 1]:ends[r]]. `owners` gets the row of every GROUP-th place."""
    use = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row = tl.load(ids + use, use < count, other=0)
    place = tl.load(ends + row - 1, row != 0) + tl.load(ranks + use, use < count)
    tl.store(lists + place, use // BAG_SIZE, row != 0)
    tl.store(owners + place // GROUP, row, (row != 0) & (place % GROUP == 0))


@triton.jit
def sum_groups(
    dy: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    lists: tl.tensor,
    owners: tl.tensor,
    hot_sums: tl.tensor,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """A whole group of a row's list holds exactly one of the GROUP-th places, and that place's program sums it."""
    row = tl.load(owners + tl.program_id(0))
    if row != 0:
        start, end = tl.load(ends + row - 1), tl.load(ends + row)
        first = start + (tl.program_id(0) * GROUP - start) // GROUP * GROUP
        if end - first >= GROUP:
            bag = tl.load(lists + first + tl.arange(0, GROUP)[:, None]).to(tl.int64)
            scale = tl.load(scales + bag)
            for left in range(0, DIM, TILE_COLS):
                col = left + tl.arange(0, TILE_COLS)
                total = tl.sum(tl.load(dy + bag * DIM + col, col < DIM).to(tl.float32) * scale, 0)
                tl.atomic_add(hot_sums + (start // GROUP).to(tl.int64) * DIM + col, total, col < DIM, sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def sum_rows(
    dy: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    lists: tl.tensor,
    hot_sums: tl.tensor,
    dweight: tl.tensor,
    rows: tl.int64,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    col_tiles: tl.constexpr = (DIM + TILE_COLS - 1) // TILE_COLS
    row = (tl.program_id(0) // col_tiles).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    col = tl.program_id(0) % col_tiles * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    start, end = tl.load(ends + row - 1, (row > 0) & (row < rows), other=0), tl.load(ends + row, row < rows, other=0)
    is_hot, left_over = end - start >= GROUP, (end - start) % GROUP
    total = tl.load(hot_sums + (start // GROUP).to(tl.int64) * DIM + col, is_hot & (col < DIM), other=0.0)
    for step in range(tl.max(left_over)):
        bag = tl.load(lists + end - 1 - step, step < left_over, other=0).to(tl.int64)
        values = tl.load(dy + bag * DIM + col, (step < left_over) & (col < DIM), other=0.0)
        total += values.to(tl.float32) * tl.load(scales + bag)
    tl.store(dweight + row * DIM + col, total, (row < rows) & (col < DIM))


def backward(dy: torch.Tensor, ids: torch.Tensor, rows: int) -> torch.Tensor:
    """The gradient of a table of `rows` rows."""
    (bags, bag_size), dim, count = ids.shape, dy.shape[1], ids.numel()
    groups = ceil_div(count, _GROUP)
    counts, owners = ids.new_zeros(rows, dtype=torch.int32), ids.new_zeros(groups)
    ranks, lists, scales = counts.new_empty(count), counts.new_empty(count), dy.new_empty(bags, dtype=torch.float32)
    hot_sums, dweight = scales.new_zeros(groups, dim), dy.new_empty(rows, dim)

    slots = min(power_of_two(bag_size), _IDS_A_PROGRAM)
    tile_bags = _IDS_A_PROGRAM // slots
    launch(count_ids, ceil_div(bags, tile_bags), (ids, counts, ranks, scales), (bags,), (bag_size, tile_bags, slots))
    ends, programs = counts.cumsum(0, dtype=torch.int32), ceil_div(count, _IDS_A_PROGRAM)
    launch(list_bags, programs, (ids, ranks, ends, lists, owners), (count,), (bag_size, _GROUP, _IDS_A_PROGRAM))

    tile, listed = choose_tiling(dim), (dy, scales, ends, lists)
    launch(sum_groups, groups, (*listed, owners, hot_sums), (), (dim, _GROUP, min(tile.cols, 128)))
    programs = ceil_div(rows, tile.rows) * ceil_div(dim, tile.cols)
    launch(sum_rows, programs, (*listed, hot_sums, dweight), (rows,), (dim, _GROUP, tile.rows, tile.cols), tile.warps)
    return dweight
