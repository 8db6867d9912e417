"""Chooses how a product is cut up, from a model of its time: one kernel compiles, and every run makes one choice."""

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from opbench_ops_matmul import LONGEST_FAST_SUM
from opbench_triton.tiling import ceil_div

Kind = Literal["half", "fp8", "int8", "fp32", "mx"]


class Gpu(NamedTuple):
    arch: int
    processors: int
    shared_bytes: int

    @property
    def has_tma(self) -> bool:
        return self.arch // 10 in (9, 10)


class Tile(NamedTuple):
    rows: int
    cols: int
    depth_bytes: int
    warps: int
    stages: int
    residents: int
    pace: float = 1
    tma: bool = True


class Problem(NamedTuple):
    kind: Kind
    rows: int
    cols: int
    depth_bytes: int
    experts: int


class Plan(NamedTuple):
    tile: Tile
    splits: int = 1


_SMALL = (
    Tile(16, 32, 512, 4, 5, 2, 0.1),
    Tile(16, 128, 256, 4, 5, 1, 0.2),
    Tile(64, 64, 256, 4, 6, 1, 0.125),
    Tile(64, 128, 256, 4, 4, 1, 0.2),
    Tile(128, 128, 128, 4, 3, 2, 0.345),
)
TILES: dict[Kind, tuple[Tile, ...]] = {
    "half": (*_SMALL, Tile(128, 256, 128, 8, 4, 1, 0.66)),
    "fp8": (*_SMALL, Tile(128, 256, 128, 8, 4, 1, 0.66)),
    "int8": _SMALL,
    "fp32": (Tile(16, 64, 128, 4, 4, 2, 0.3), Tile(128, 64, 128, 4, 3, 2, 1.7)),
    "mx": (Tile(16, 64, 512, 4, 4, 2, 0.22), Tile(128, 128, 256, 8, 3, 1, 0.8)),
}
_MOST_SPLITS = 8


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, gpu: Gpu) -> Plan:
    return min(candidates(problem, gpu), key=lambda plan: _microseconds(problem, gpu, plan))


def candidates(problem: Problem, gpu: Gpu) -> Iterator[Plan]:
    fewest = ceil_div(problem.depth_bytes, LONGEST_FAST_SUM) if problem.kind == "fp8" else 1
    for tile in TILES[problem.kind]:
        stage_bytes = (tile.rows + tile.cols) * tile.depth_bytes
        fitted = (
            tile
            if gpu.has_tma
            else tile._replace(stages=min(tile.stages, 1 + gpu.shared_bytes // tile.residents // stage_bytes))
        )
        for splits in range(fewest, fewest + (1 if problem.experts else _MOST_SPLITS)):
            if splits == 1 or tile.cols < 256:
                yield Plan(fitted, splits)


def _microseconds(problem: Problem, gpu: Gpu, plan: Plan) -> float:
    (_, rows, cols, depth_bytes, experts), (tile, splits) = problem, plan
    weights = -experts * math.expm1(-rows / experts) if experts else 1
    row_tiles = max(rows / tile.rows + weights / 2, weights) if experts else ceil_div(rows, tile.rows)
    turns = math.ceil(row_tiles * ceil_div(cols, tile.cols) * splits / gpu.processors)
    steps = ceil_div(depth_bytes, splits * tile.depth_bytes) * tile.depth_bytes / 128
    computing = turns * (steps + 2) * tile.pace
    loading = (rows + weights * cols) * depth_bytes / 3.5e6
    return (computing**4 + loading**4) ** 0.25 + (0 if splits == 1 else 1.5 + splits * rows * cols * 8 / 8e6)
