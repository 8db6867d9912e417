"""Shares a row that outgrows one program's registers among several programs.

Each reduces its part to a pair of numbers, gets the pairs of the others, and writes its results. It keeps the start of
its part in registers meanwhile, and reads the rest again while that is in a cache. The programs of a row are a
cluster. Where there is none, the kernel is launched twice, and the first launch only stores the pairs.
"""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl

from opbench.sdk import is_interpreting_triton
from opbench_triton import clusters
from opbench_triton.chunks import SHORTEST_ROW, store_pair
from opbench_triton.clusters import gather, open_mailbox
from opbench_triton.launching import Launch, planned
from opbench_triton.tiling import ceil_div, clamp, multiprocessors, power_of_two

Work = Literal["uncentred", "centred", "softmax", "gradient"]
"""A norm's forward pass, or either pass of softmax. Each has one kernel."""

# Where many rows are shared out: the bytes of a part, and those of them that it keeps.
_SHARED = {"uncentred": (32768, 8192), "centred": (65536, 16384), "softmax": (32768, 32768), "gradient": (32768, 16384)}
_WIDEST_KEPT = 16384
_MOST_PARTS = 1024  # Every program reads all the pairs of its row.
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


def choose_cut(work: Work, rows: int, cols: int, itemsize: int, device: torch.device) -> Cut:
    """The cut for so many rows of this length. The figures are from a sweep of 16-bit rows on Hopper."""
    width, room, most = power_of_two(cols), multiprocessors(device), _largest_cluster(device)
    if width > _WIDEST_KEPT:
        # With few rows only latency counts, so they are spread widely and kept whole.
        parts = clamp(width // _WIDEST_KEPT, most, _MOST_PARTS) if most > 1 else min(width // 4096, _MOST_PARTS)
        kept = min(width // parts, _WIDEST_KEPT)
        are_few = (rows * kept <= 2048 * room) if most > 1 else (rows < room and cols >= SHORTEST_ROW)
        if are_few:
            return Cut(parts, kept, kept, 16 if kept == _WIDEST_KEPT else 8)
    # Here `kept` and `tile` are bytes.
    if width <= _WIDEST_KEPT and work == "centred":
        parts, kept, tile, warps = 1, 16384, 8192, 8
    elif most > 1 and width * itemsize > (2**15 if work in ("softmax", "gradient") else 2**16):
        span, kept = _SHARED[work]
        parts, tile, warps = min(width * itemsize // span, most), 8192, 8
    elif cols * itemsize > 2**17 and cols * itemsize % 16 == 0:
        # The longer the rows, the fewer may be under way if the second read is to come from L2. Rows that are read
        # in small pieces need more registers than so many warps leave.
        parts, kept, tile, warps = 1, 32768, 32768, 32
    elif work == "uncentred" and cols * itemsize > 2**15 and cols * itemsize % 16 == 0:
        parts, kept, tile, warps = 1, 32768, 16384, 16
    else:
        parts, kept, tile, warps = 1, 16384, 16384, 16
    return Cut(parts, kept // itemsize, tile // itemsize, warps)


def _largest_cluster(device: torch.device) -> int:
    return 1 if torch.compiler.is_compiling() else clusters.largest_cluster(device)


def launch_in_parts(
    kernel: Any, work: Work, tensors: tuple[Any, ...], numbers: tuple[float, ...], constants: tuple[Hashable, ...]
) -> None:
    """Launches a kernel on the rows of its first tensor. It also gets `pairs`, and more constants, after its own."""
    x = tensors[0]
    problem = (work, x.numel() // x.shape[-1], x.shape[-1], x.itemsize, x.device)
    launches, programs = planned((problem, numbers, constants), _plan, kernel, problem, numbers, constants)
    pairs = None if len(launches) == 1 else x.new_empty(programs, 2, dtype=torch.float32)
    for each in launches:
        each(*tensors, pairs)


def _plan(
    kernel: Any,
    problem: tuple[Work, int, int, int, torch.device],
    numbers: tuple[float, ...],
    constants: tuple[Hashable, ...],
) -> tuple[list[Launch], int]:
    (_, rows, cols, _, device), cut = problem, choose_cut(*problem)
    span, programs = ceil_div(cols, cut.parts * _SPAN_UNIT) * _SPAN_UNIT, rows * cut.parts
    constants = (*constants, cols, cut.parts, span, cut.kept, cut.tile, 32 * cut.warps)
    if cut.parts > _largest_cluster(device):
        return [Launch(kernel, programs, numbers, (*constants, last), cut.warps) for last in (False, True)], programs
    kernel = kernel if cut.parts == 1 else clusters.InClusters(kernel, cut.parts)
    return [Launch(kernel, rows, numbers, (*constants, True), cut.warps)], programs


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
def by_thread(values: tl.tensor, THREADS: tl.constexpr, COLS: tl.constexpr, source: tl.tensor) -> tl.tensor:
    """A tile of `source` as [threads, values of a thread], which reduces without an exchange."""
    each: tl.constexpr = values.shape[1] // THREADS
    vector: tl.constexpr = min(min(COLS & -COLS, 128 // source.dtype.element_ty.primitive_bitwidth), each)
    loads = values.reshape(each // vector, THREADS, vector)
    return loads.permute(1, 0, 2).reshape(THREADS, each)


@triton.jit
def widened_anew(values: tl.tensor, USE: tl.constexpr) -> tl.tensor:
    """In fp32. Unless it is led to think that they changed, the compiler keeps the wide values of an earlier use.

    `USE` is a name for this one, without which it would be merged with another.
    """
    if not _INTERPRETED and values.dtype.primitive_bitwidth == 16:
        unchanged: tl.constexpr = "{ .reg .b32 zero; mov.u32 zero, %ctaid.z; xor.b32 $0, $1, zero; } // " + USE
        values = tl.inline_asm_elementwise(unchanged, "=r,r", [values], values.dtype, True, 2)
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
