"""The tile sizes of the attention kernels."""

import functools
from typing import NamedTuple

import triton

from opbench.sdk import is_interpreting_triton

HOPPER = 90
_THREE_PROGRAMS, _FOUR_PROGRAMS = 168, 128
"""The most registers with which so many programs of four warps fit an SM."""
_INTERPRETED = is_interpreting_triton()


def architecture() -> int:
    """The GPU architecture, as a number such as 90.

    That of the GPU which kernels compile for. The interpreter follows Hopper's path.
    """
    return HOPPER if _INTERPRETED else _architecture_of(triton.runtime.driver.active.get_current_device())


@functools.cache
def _architecture_of(_device: object) -> int:
    return int(triton.runtime.driver.active.get_current_target().arch)


class Tiles(NamedTuple):
    """A program's queries and keys at each step, and how it runs."""

    rows: int
    keys: int
    warps: int
    stages: int
    most_registers: int | None = None


# One warpgroup a program, and several programs an SM. Triton keeps a program's warps in step, so only another
# program's products can overlap a softmax. On an H200, tiles of 128×128 with 8 warps are 7 to 25% slower.
def forward_tiles(width: int, itemsize: int, q_len: int, *, masked: bool) -> Tiles:
    """The forward kernel's tiles for a head width, item size and number of queries."""
    if itemsize == 4 and width == 128 and architecture() != HOPPER:
        return Tiles(32, 32, 4, 2)  # 64 rows would need 112 KiB of shared memory, and sm_86 and sm_89 have 99.
    if itemsize == 4:
        return Tiles(64, 32, 4, 2) if width <= 128 else Tiles(16, 32, 8, 1)
    if architecture() != HOPPER:
        return Tiles(128, 64, 8, 2) if width <= 128 else Tiles(64, 32, 4, 1)
    if width > 128:
        return Tiles(128, 64, 8, 2)
    if itemsize == 1:
        return Tiles(64, 128, 4, 3)
    if not masked and q_len >= 64:
        # Without a pipeline a third program fits. A mask would take its registers, and decoding needs loads in flight.
        return Tiles(64, 128, 4, 1)
    return Tiles(64, 64, 4, 3) if width == 128 else Tiles(64, 128, 4, 2, _THREE_PROGRAMS if q_len >= 64 else None)


def backward_tiles(width: int, itemsize: int) -> tuple[Tiles, Tiles]:
    """The tiles of the two backward kernels.

    For dQ, and for dK and dV. The first's rows are a multiple of the second's.
    """
    if itemsize == 4:
        return (Tiles(32, 32, 4, 1),) * 2 if width <= 128 else (Tiles(16, 32, 8, 1), Tiles(16, 16, 8, 1))
    if architecture() != HOPPER:
        return (Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2)) if width <= 128 else (Tiles(32, 32, 4, 1),) * 2
    if width > 128:
        return Tiles(64, 32, 4, 2), Tiles(32, 64, 8, 1)
    if width == 128:
        return Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 2)
    if width == 64:
        return Tiles(64, 64, 4, 2, _FOUR_PROGRAMS), Tiles(64, 64, 4, 3, _THREE_PROGRAMS)
    return (Tiles(64, 64, 4, 3),) * 2
