"""How the memory-bound kernels cut up a matrix."""

import functools
from typing import NamedTuple

import torch

_INTERPRETED_PROCESSORS = 2


class Tiling(NamedTuple):
    """One program's tile, in powers of two, and how the program runs."""

    rows: int
    cols: int
    warps: int
    stages: int = 1
    """Tiles that a looping program has in flight."""
    residents: int = 1
    """Programs on each multiprocessor, where the grid is persistent."""


# Triton's own `cdiv` and `next_power_of_2` cost a microsecond or more a call on the host.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
