"""Chooses how a product is cut up, from a model of its time: one kernel compiles, and every run makes one choice.

The paces and constants are fitted to times on an H200, for M from 1 to 3,072 on six weights from 2,048² up. The
paces of `HOPPER_TILES` are fitted for M to 4,096 on 22 weights, in both layouts.
"""

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from opbench_ops_matmul.tiers import LONGEST_FAST_SUM
from opbench_triton.tiling import ceil_div

Kind = Literal["half", "fp8", "int8", "fp32", "mx"]
"""What the kernel multiplies. `mx` is bf16 rows with a weight that it decodes as it goes."""


class Gpu(NamedTuple):
    """What a plan depends on in a GPU."""

    arch: int
    processors: int
    shared_bytes: int
    runs_groups: bool = False
    """Whether it can run the kernel in `hopper`."""

    @property
    def has_tma(self) -> bool:
        return self.arch // 10 in (9, 10)


class ProductShape(NamedTuple):
    """The kind and sizes of a product."""

    kind: Kind
    rows: int
    cols: int
    depth_bytes: int
    experts: int
    """0 for a dense product."""


class Tile(NamedTuple):
    """The part of the result that one program computes, with its launch options and its pace."""

    rows: int
    cols: int
    depth_bytes: int
    warps: int
    stages: int
    residents: int
    """Programs on each multiprocessor."""
    pace: float
    """Microseconds of a multiprocessor for each 128 bytes of depth."""
    groups: int = 0
    """The warpgroups that multiply in the kernel in `hopper`; 0 for the general kernel."""
    swapped: bool = False


class ProductPlan(NamedTuple):
    """How a product is cut up: its tile, and the splits of its reduction."""

    tile: Tile
    splits: int
    """Parts of the reduction that run side by side, and are added afterwards."""


_FLOAT_TILES = (
    Tile(16, 64, 256, warps=4, stages=5, residents=2, pace=0.115),
    Tile(16, 128, 256, warps=4, stages=5, residents=1, pace=0.23),
    Tile(64, 64, 256, warps=4, stages=6, residents=1, pace=0.13),
    Tile(64, 128, 256, warps=4, stages=4, residents=1, pace=0.19),
    Tile(64, 128, 128, warps=4, stages=4, residents=2, pace=0.21),
    Tile(128, 128, 128, warps=4, stages=3, residents=2, pace=0.365),
    Tile(128, 128, 128, warps=4, stages=5, residents=1, pace=0.33),
    Tile(128, 256, 128, warps=8, stages=4, residents=1, pace=0.625),
)
TILES: dict[Kind, tuple[Tile, ...]] = {
    "half": _FLOAT_TILES,
    "fp8": _FLOAT_TILES,
    # Triton waits for each integer product to end, so only a second program keeps the tensor cores busy.
    "int8": (
        Tile(16, 32, 512, warps=4, stages=5, residents=2, pace=0.075),
        Tile(16, 128, 256, warps=4, stages=5, residents=1, pace=0.23),
        Tile(64, 64, 256, warps=4, stages=6, residents=1, pace=0.18),
        Tile(64, 128, 256, warps=4, stages=4, residents=1, pace=0.25),
        Tile(64, 128, 128, warps=4, stages=4, residents=2, pace=0.2),
        Tile(128, 128, 128, warps=4, stages=3, residents=2, pace=0.345),
    ),
    "fp32": (
        Tile(16, 64, 128, warps=4, stages=4, residents=2, pace=0.4),
        Tile(128, 64, 128, warps=4, stages=3, residents=2, pace=1.65),
    ),
    "mx": (
        Tile(16, 64, 512, warps=4, stages=4, residents=2, pace=0.27),
        Tile(64, 64, 256, warps=4, stages=3, residents=3, pace=0.33),
        Tile(128, 64, 128, warps=4, stages=3, residents=3, pace=0.43),
    ),
}
_GROUPED_TILES = (
    Tile(16, 128, 256, warps=4, stages=5, residents=1, pace=0.25),
    Tile(64, 128, 128, warps=4, stages=4, residents=2, pace=0.25),
    Tile(128, 128, 128, warps=4, stages=3, residents=2, pace=0.355),
)
GROUPED_TILES = TILES | {
    "half": (*_GROUPED_TILES, Tile(128, 256, 128, warps=8, stages=4, residents=1, pace=0.65)),
    "int8": _GROUPED_TILES,
}
HOPPER_SPLIT_TILES = (
    Tile(16, 64, 256, warps=4, stages=8, residents=1, pace=0.09, groups=1, swapped=True),
    Tile(32, 64, 256, warps=4, stages=8, residents=1, pace=0.091, groups=1, swapped=True),
    Tile(32, 128, 256, warps=4, stages=5, residents=1, pace=0.159, groups=2, swapped=True),
    Tile(64, 64, 256, warps=4, stages=6, residents=1, pace=0.126, groups=1),
    Tile(64, 128, 256, warps=4, stages=4, residents=1, pace=0.201, groups=1),
    Tile(128, 128, 128, warps=4, stages=6, residents=1, pace=0.323, groups=2),
)
HOPPER_TILES = (
    *HOPPER_SPLIT_TILES,
    Tile(8, 64, 512, warps=4, stages=6, residents=1, pace=0.061, groups=1, swapped=True),
    Tile(16, 64, 512, warps=4, stages=5, residents=1, pace=0.071, groups=1, swapped=True),
    Tile(64, 128, 128, warps=4, stages=9, residents=1, pace=0.177, groups=1),
    Tile(64, 192, 128, warps=4, stages=6, residents=1, pace=0.255, groups=1),
    Tile(64, 256, 128, warps=4, stages=5, residents=1, pace=0.332, groups=1),
    Tile(80, 64, 256, warps=4, stages=6, residents=1, pace=0.155, groups=1, swapped=True),
    Tile(128, 160, 128, warps=4, stages=6, residents=1, pace=0.442, groups=2),
    Tile(128, 192, 128, warps=4, stages=5, residents=1, pace=0.482, groups=2),
    Tile(128, 256, 128, warps=4, stages=4, residents=1, pace=0.626, groups=2),
    Tile(160, 64, 128, warps=4, stages=7, residents=1, pace=0.232, groups=1, swapped=True),
    Tile(160, 128, 128, warps=4, stages=6, residents=1, pace=0.437, groups=2, swapped=True),
    Tile(192, 192, 128, warps=4, stages=4, residents=1, pace=0.71, groups=3),
)
"""For the kernel in `hopper`. Only the first ones may split their reduction."""
FEWEST_ROWS = 16
HOPPER = 90

_RESULT_BYTES = 2
_MOST_SPLITS = 8
_THIN, _MOST_THIN_TILES = 32, 4
"""Tiles of so few rows read the weight too often if more than this many are stacked."""
_LARGEST_SPLIT_TILE = 128 * 128
"""The fp32 partial sums of a larger one do not fit in shared memory beside its stages."""
_BYTES_A_MICROSECOND = 4.3e6
_STORE_US_A_VALUE = 0.9 / 128**2
_ADDING_US, _ADDING_US_A_VALUE = 1.2, 1.8e-6
_ABSENT_ROW_COST = 0.45
"""TMA is slower to fill in rows past a tensor's end than to load real ones."""
_LONE_TURN, _LONE_INT8_TURN = 0.25, 0.8
"""The share of a turn that is lost when a program has no neighbour to overlap with."""


@functools.lru_cache(maxsize=4096)
def choose(problem: ProductShape, gpu: Gpu) -> ProductPlan:
    """The plan that the time model expects to be fastest."""
    return min(candidates(problem, gpu), key=functools.partial(_microseconds, problem, gpu))


def candidates(problem: ProductShape, gpu: Gpu) -> Iterator[ProductPlan]:
    """The plans that could run a product.

    Splits are added in fp32, so they also keep an fp8 sum short enough to stay accurate.
    """
    if gpu.runs_groups and problem.kind == "half" and not problem.experts:
        yield from _hopper_candidates(problem.rows)
        return
    fewest = ceil_div(problem.depth_bytes, LONGEST_FAST_SUM) if problem.kind == "fp8" else 1
    tiles = (GROUPED_TILES if problem.experts else TILES)[problem.kind]
    for tile in (option for option in tiles if problem.rows > FEWEST_ROWS or option.rows == FEWEST_ROWS):
        for splits in range(fewest, max(fewest, 1 if problem.experts else _MOST_SPLITS) + 1):
            if splits == 1 or tile.rows * tile.cols <= _LARGEST_SPLIT_TILE:
                yield ProductPlan(_fitted(tile, gpu), splits)


def _hopper_candidates(rows: int) -> Iterator[ProductPlan]:
    for tile in HOPPER_TILES:
        is_half_empty = tile.rows >= 2 * rows and tile.rows > FEWEST_ROWS
        if not is_half_empty and (tile.rows > _THIN or rows <= _MOST_THIN_TILES * tile.rows):
            for splits in (1, 2, 3, 4, 6, 8) if tile in HOPPER_SPLIT_TILES else (1,):
                yield ProductPlan(tile, splits)


def _fitted(tile: Tile, gpu: Gpu) -> Tile:
    """The tile with no more stages than the GPU has room for. The tables are written for Hopper."""
    stage_bytes = (tile.rows + tile.cols) * tile.depth_bytes
    if gpu.arch == HOPPER:
        return tile
    if gpu.has_tma:  # Blackwell's sums are in tensor memory, and more of a result passes through shared memory.
        most = (gpu.shared_bytes - tile.rows * tile.cols * _RESULT_BYTES) // stage_bytes
    else:  # Without TMA, Triton keeps one buffer fewer than it has stages.
        most = max(gpu.shared_bytes // tile.residents // stage_bytes, 1) + 1
    return tile._replace(stages=min(tile.stages, most))


def _microseconds(problem: ProductShape, gpu: Gpu, plan: ProductPlan) -> float:
    (kind, rows, cols, depth_bytes, experts), (tile, splits) = problem, plan
    # Group sizes are known only on the device, so these are what an even routing leads one to expect.
    weights = -experts * math.expm1(-rows / experts) if experts else 1
    row_tiles = max(rows / tile.rows + weights / 2, weights) if experts else ceil_div(rows, tile.rows)
    turns: float = math.ceil(row_tiles * ceil_div(cols, tile.cols) * splits / gpu.processors)
    if turns % tile.residents:
        turns += _LONE_INT8_TURN if kind == "int8" else _LONE_TURN
    pace = tile.pace * (1 + _ABSENT_ROW_COST * max(1 - rows / tile.rows, 0))
    tile_bytes = ceil_div(depth_bytes, splits * tile.depth_bytes) * tile.depth_bytes
    computing = turns * (tile_bytes / 128 * pace + tile.rows * tile.cols * _STORE_US_A_VALUE)
    loading = (rows + weights * cols) * depth_bytes / _BYTES_A_MICROSECOND
    adding = _ADDING_US + splits * rows * cols * _ADDING_US_A_VALUE if splits > 1 else 0
    # The longer of the two, and somewhat more where they are close.
    return math.pow(computing**4 + loading**4, 1 / 4) + adding
