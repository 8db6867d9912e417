"""What the forward and backward kernels share."""

from typing import Any

import tilelang.language as T

LOG2_E = 1.4426950408889634
WARP, WARPGROUP = 32, 128
CONSUMERS = 2 * WARPGROUP
"""The threads that multiply. A third warpgroup moves data, and gives them most of its registers."""
BY_ROWS = T.GemmWarpPolicy.FullRow
MASKS = ("none", "key_prefix", "causal_valid")
"""Kernels take a mask's place in this list, so that one compiled kernel serves them all."""
KEY_PREFIX, PADDING_ROWS = 1, 2
_HUGE = 2.0**22


def sizes() -> list[Any]:
    """The sizes that are not compiled in. A cell is one tile of one head's rows."""
    return [T.dynamic(name) for name in ("heads", "kv_heads", "q_len", "kv_len", "items", "cells")]


def tile_width(head_dim: int) -> int:
    """The width of the tiles that hold a head.

    Loads fill a tile with zeros past the end of a head, and stores leave that part out.
    """
    return next(width for width in (64, 128, 256) if head_dim <= width)


def factor_for(peak: Any, scale: Any) -> Any:
    """What scales a row's scores, given the highest of them once scaled.

    The rounding of a huge peak could overflow its exponential, so it gets a power of two, which scales exactly.
    """
    return T.Select(T.abs(peak) < _HUGE, scale, T.exp2(T.ceil(T.log2(scale))))


def warp_number() -> Any:
    """This thread's warp. The shuffle shows ptxas that the warp stays together, so it can use uniform registers."""
    return T.shfl_sync(T.get_thread_binding() // WARP, 0)


@T.macro
def assume_warps(first: int, count: int) -> None:
    """Tells TileLang which threads run a branch on `warp_number`. It would otherwise elect from the whole block."""
    T.assume(T.get_thread_binding() >= first * WARP)
    T.assume(T.get_thread_binding() < (first + count) * WARP)


def place(program: Any, tiles: Any, heads: Any, band: Any) -> tuple[Any, Any]:
    """A program's head and tile. See `Operands.band`."""
    first = T.truncdiv(program, band * tiles) * band
    within, width = program - first * tiles, T.min(band, heads - first)
    return first + T.truncmod(within, width), T.truncdiv(within, width)


@T.macro
def load(source: Any, tile: Any, loaded: T.Ref) -> None:
    """One warp starts a copy, which counts as one arrival at `loaded` when it has landed."""
    T.tma_copy(source, tile, barrier=loaded)
    if T.shuffle_elect(32):
        T.mbarrier_arrive(loaded)
