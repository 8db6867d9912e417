"""The tile sizes of the attention kernels."""

from typing import NamedTuple

import triton

from opbench_triton.backend import interpreting

HOPPER = 90


def architecture() -> int:
    """That of the GPU which kernels compile for. The interpreter follows Hopper's path."""
    return HOPPER if interpreting() else int(triton.runtime.driver.active.get_current_target().arch)


class Tiles(NamedTuple):
    """A program's queries and keys at each step, and how it runs."""

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    split: bool = False


def forward_tiles(width: int, itemsize: int, q_len: int, steps: int) -> Tiles:
    if itemsize == 4:
        return Tiles(64, 32, 4, 2) if width <= 128 else Tiles(32, 16, 4, 1)
    if architecture() != HOPPER:
        return Tiles(128, 64, 8, 2) if width <= 128 else Tiles(64, 32, 4, 1)
    if width > 128:
        return Tiles(64, 64, 4, 2)
    if q_len <= 64:
        return Tiles(64, 64, 4, 3)
    return Tiles(128, 128, 8, 2)


def backward_tiles(width: int, itemsize: int) -> tuple[Tiles, Tiles]:
    if itemsize == 4:
        return (Tiles(32, 32, 4, 1),) * 2 if width <= 128 else (Tiles(16, 16, 4, 1),) * 2
    if architecture() != HOPPER:
        return (Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2)) if width <= 128 else (Tiles(32, 32, 4, 1),) * 2
    if width > 128:
        return Tiles(64, 32, 4, 2), Tiles(32, 64, 8, 1)
    return Tiles(128, 64, 8, 3), Tiles(64, 128, 8, 2)
