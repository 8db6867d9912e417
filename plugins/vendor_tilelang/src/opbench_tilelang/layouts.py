"""How the memory-bound kernels deal a tile out to their threads.

A tile may overhang its tensor. TileLang guards each access: reads there give zero, and writes are dropped.
"""

import math
from typing import Any, NamedTuple

import tilelang.language as T


class Spread(NamedTuple):
    """A tile of `rows` rows. Each has `lanes` threads, which make `loads` interleaved loads of `vector` values."""

    rows: int
    lanes: int
    loads: int
    vector: int

    @property
    def cols(self) -> int:
        return self.lanes * self.loads * self.vector

    @property
    def threads(self) -> int:
        return self.rows * self.lanes

    def tiles(self, cols: int) -> int:
        return -(-cols // self.cols)

    def layouts(self, *fragments: Any) -> dict[Any, Any]:
        def place(row: Any, col: Any) -> tuple[Any, Any]:
            load, lane = col // (self.lanes * self.vector), col // self.vector % self.lanes
            return row * self.lanes + lane, load * self.vector + col % self.vector

        return dict.fromkeys(fragments, T.Fragment((self.rows, self.cols), forward_fn=place))


def widest_vector(cols: int, dtype: str) -> int:
    """The most values, up to 16 bytes of them, that rows of this length keep aligned."""
    return math.gcd(cols, 128 // T.dtype(dtype).bits)


def spread_row(cols: int, dtype: str, *, values: int, threads: int, most_lanes: int) -> Spread:
    """A tile with up to `values` values a thread and at least `threads` threads, a whole row wide if that fits."""
    vector = widest_vector(cols, dtype)
    # Eight neighbours or more load together, which uses whole cache lines.
    wanted = max(-(-cols // values), min(cols // vector, 8))
    lanes = min(1 << (wanted - 1).bit_length(), most_lanes)
    loads = min(-(-cols // (lanes * vector)), values // vector)
    return Spread(max(threads // lanes, 1), lanes, loads, vector)
