"""Shares a long row among programs in a norm's backward pass, where there are too few rows to fill the device.

One kernel reduces each chunk to a pair of numbers. A second joins a row's pairs and writes the results, and it finds
its input in L2.
"""

import torch
import triton
import triton.language as tl

from opbench_triton.tiling import ceil_div, multiprocessors

CHUNK = tl.constexpr(4096)
"""The values of a chunk."""

SHORTEST_ROW = 2**15
"""One program is done with a shorter row in about the time of a second launch."""

_LONGEST_ROW = 2**22  # Every program reads all the pairs of its row.


def chunks_of_row(rows: int, cols: int, device: torch.device) -> int:
    """How many chunks each row is cut into, or 0 if whole rows keep the device busy."""
    is_cut = SHORTEST_ROW <= cols <= _LONGEST_ROW and rows < multiprocessors(device)
    return ceil_div(cols, CHUNK.value) if is_cut else 0


@triton.jit
def store_pair(pairs: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    """Stores what this program has reduced its part of a row to."""
    tl.store(pairs + 2 * tl.program_id(0).to(tl.int64), first)
    tl.store(pairs + 2 * tl.program_id(0).to(tl.int64) + 1, second)


@triton.jit
def sum_pairs(pairs: tl.tensor, row: tl.tensor, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The sums of the first and of the second numbers of a row's chunks."""
    count: tl.constexpr = (COLS + CHUNK - 1) // CHUNK
    chunk = tl.arange(0, triton.next_power_of_2(count))
    at = pairs + 2 * (row * count + chunk)
    firsts, seconds = tl.load(at, chunk < count, other=0.0), tl.load(at + 1, chunk < count, other=0.0)
    return tl.sum(firsts), tl.sum(seconds)
