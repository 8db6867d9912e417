"""Shares a row that outgrows one program's registers among several programs.

Each reduces its part to a pair of numbers, gets the pairs of the others, and writes its results. It keeps the start of
its part in registers meanwhile, and reads the rest again while that is in a cache. The programs of a row are a
cluster. Where there is none, the kernel is launched twice, and the first launch only stores the pairs.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench.sdk import is_interpreting_triton
from opbench_triton import clusters
from opbench_triton.chunks import store_pair
from opbench_triton.clusters import gather, open_mailbox
from opbench_triton.launching import launch
from opbench_triton.tiling import ceil_div, power_of_two

_INTERPRETED = tl.constexpr(is_interpreting_triton())
_SPAN_UNIT = 64  # Parts start on a line of the cache, if their row does.


class Cut(NamedTuple):
    """How a row is cut up, in powers of two."""

    parts: int
    kept: int
    """The values of a part that stay in registers."""
    tile: int
    """The rest is read so many at a time."""
    warps: int


def launch_in_parts(
    kernel: Any, cut: Cut, x: Tensor, tensors: tuple[Any, ...], numbers: tuple[float, ...], constants: tuple[Hashable, ...]
) -> None:
    """Launches a kernel on the rows of x, with `pairs` after its tensors and the cut after its constants."""
    cols = x.shape[-1]
    rows, span = x.numel() // cols, ceil_div(cols, cut.parts * _SPAN_UNIT) * _SPAN_UNIT
    constants = (*constants, cols, cut.parts, span, cut.kept, cut.tile, 32 * cut.warps)
    if cut.parts <= (1 if torch.compiler.is_compiling() else clusters.largest_cluster(x.device)):
        kernel = kernel if cut.parts == 1 else clusters.InClusters(kernel, cut.parts)
        launch(kernel, rows, (*tensors, None), numbers, (*constants, True), cut.warps)
    else:
        pairs = x.new_empty(rows * cut.parts, 2, dtype=torch.float32)
        for finishes in (False, True):
            launch(kernel, rows * cut.parts, (*tensors, pairs), numbers, (*constants, finishes), cut.warps)


@triton.jit
def own_part(PARTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row, and the number of its part."""
    return (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS


@triton.jit
def columns(
    part: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns of a tile that starts so far into a part, and which of them the part has."""
    lane = start + tl.arange(0, WIDTH)[None, :]
    col = part * SPAN + lane
    return col, (lane < SPAN) & (col < COLS)


@triton.jit
def by_thread(
    values: tl.tensor, THREADS: tl.constexpr, COLS: tl.constexpr, source: tl.tensor
) -> tl.tensor:
    """A tile of `source` as [threads, values of a thread], which reduces without an exchange."""
    each: tl.constexpr = values.shape[1] // THREADS
    vector: tl.constexpr = min(min(COLS & -COLS, 128 // source.dtype.element_ty.primitive_bitwidth), each)
    loads = values.reshape(each // vector, THREADS, vector)
    return loads.permute(1, 0, 2).reshape(THREADS, each)


@triton.jit
def widened_anew(values: tl.tensor) -> tl.tensor:
    """In fp32. Unless it is led to think that they changed, the compiler keeps the wide values of an earlier use."""
    if not _INTERPRETED and values.dtype.primitive_bitwidth == 16:
        unchanged: tl.constexpr = "{ .reg .b32 zero; mov.u32 zero, %ctaid.z; xor.b32 $0, $1, zero; }"
        values = tl.inline_asm_elementwise(unchanged, "=r,r", [values], values.dtype, False, 2)
    return values.to(tl.float32)


@triton.jit
def prepare_exchange(pairs: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """What `exchange` needs. It takes a while, so it belongs after the first loads."""
    return open_mailbox() if pairs is None and PARTS > 1 else 0


@triton.jit
def exchange(
    mailbox: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    PARTS: tl.constexpr,
    FINISHES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From this part's pair, the first and the second numbers of all parts of the row, if the launch `FINISHES`."""
    if not FINISHES:
        store_pair(pairs, first, second)
    if PARTS == 1 or not FINISHES:
        firsts, seconds = tl.zeros([1], tl.float32) + first, tl.zeros([1], tl.float32) + second
    elif pairs is None:
        firsts, seconds = gather(mailbox, first, second, PARTS)
    else:
        at = pairs + 2 * (tl.program_id(0).to(tl.int64) // PARTS * PARTS + tl.arange(0, PARTS))
        firsts, seconds = tl.load(at), tl.load(at + 1)
    return firsts, seconds


def choose_cut(kind: str, x: Tensor) -> Cut:
    """Provisional."""
    return Cut(min(16, max(1, power_of_two(x.shape[-1]) // 16384)), 8192, 4096, 8)
