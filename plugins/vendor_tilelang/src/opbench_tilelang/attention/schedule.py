"""Which queries and keys each block of the forward kernel takes, and in what order.

A tile is a strip of queries for each warp. Its strips come from all the heads that share a KV head, so it spans few
tokens and little of it hangs over the end of a sequence. A block's jobs are the tiles that it takes, one after another.
"""

import functools
from typing import Any, NamedTuple

import tilelang.language as T

from opbench_tilelang.attention.steps import CONSUMERS, KEY_PREFIX, PADDING_ROWS, WARP, place

STRIP = 16
STRIPS = CONSUMERS // WARP
ROWS = STRIPS * STRIP

_FEWEST_ROUNDS = 4
"""A band that is dealt in fewer rounds can leave some blocks with only long tiles."""


@functools.lru_cache
def share_out(
    kv_heads: int, group: int, q_len: int, band: int, unequal: bool, blocks: int | None
) -> tuple[int, int, int]:
    """The KV heads of a band, the tiles of a KV head, and the blocks to start.

    `band` is that of the operands, and `unequal` says whether a head's tiles differ in length. At most `blocks` start,
    or one for each tile if that is None.
    """
    tiles = _ceil_div(group * _ceil_div(q_len, STRIP), STRIPS)
    if blocks and unequal:
        band = max(band, _ceil_div(_FEWEST_ROUNDS * blocks, tiles))
    bands, total = _ceil_div(kv_heads, band), kv_heads * tiles
    return _ceil_div(kv_heads, bands), tiles, min(blocks or total, total)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Problem(NamedTuple):
    """What decides a block's jobs. `tiles` is the number of tiles for each KV head."""

    heads: Any
    kv_heads: Any
    q_len: Any
    kv_len: Any
    lengths: Any
    mask: Any
    shift: Any
    band: Any
    tiles: Any
    program: Any
    programs: Any


class Plan(NamedTuple):
    """A strip's head, its first row and its steps that hide nothing; then what all strips of its tile share.

    The steps start at the key `first`. Keys from `length` on are hidden, and rows from `valid` on are padding.
    """

    head: Any
    row: Any
    whole: Any
    kv_head: Any
    first: Any
    steps: Any
    length: Any
    valid: Any


class Plans:
    """What one warp works out about each job in flight, and leaves in shared memory for the others."""

    def __init__(self, problem: Problem, slots: int, keys: int) -> None:
        self.problem, self.slots, self.keys = problem, slots, keys
        self.made = T.alloc_barrier([STRIPS] * slots)
        self.fields = T.alloc_shared((slots, STRIPS, len(Plan._fields)), "int32")

    def read(self, job: Any, strip: Any = 0) -> Plan:
        """The plan of one of a job's strips."""
        return Plan(*(self.fields[job % self.slots, strip, field] for field in range(len(Plan._fields))))


def _dealt(problem: Problem, job: Any) -> Any:
    """A job's place among all tiles. They are dealt to and fro, which evens out a steady change in their lengths."""
    return job * problem.programs + T.Select(job % 2 == 0, problem.program, problem.programs - 1 - problem.program)


def count_jobs(problem: Problem) -> Any:
    """How many tiles a block takes."""
    tiles = problem.kv_heads * problem.tiles
    rounds = T.truncdiv(tiles, problem.programs)
    return rounds + T.Select(_dealt(problem, rounds) < tiles, 1, 0)


@T.macro
def make_plan(plans: Plans, job: Any, strip: Any) -> None:
    """One thread plans each strip of a job."""
    heads, kv_heads, q_len, kv_len, lengths, mask, shift, band, tiles = plans.problem[:-2]
    kv_head = T.alloc_var("int32")
    tile = T.alloc_var("int32")
    kv_head, tile = place(_dealt(plans.problem, job), tiles, kv_heads, band)
    # Tiles shrink through the last band, grow through the one before, and so on: their lengths never jump.
    if (T.truncdiv(kv_heads - 1, band) - T.truncdiv(kv_head, band)) % 2 == 1:
        tile = tiles - 1 - tile
    group = T.alloc_var("int32", T.truncdiv(heads, kv_heads))
    given = T.alloc_var("int32", kv_len)
    if mask != 0:
        item = T.alloc_var("int32", T.truncdiv(kv_head, T.truncdiv(kv_heads, lengths.shape[0])))
        given = lengths[item]

    # Strips count from the end, so the tile that lacks some is the shortest. Those that it lacks lie past the end.
    end = T.ceildiv(q_len, STRIP) * STRIP
    leading = tile * STRIPS
    row = T.alloc_var("int32", end - (T.truncdiv(leading + strip, group) + 1) * STRIP)
    low = T.alloc_var("int32", T.max(end - (T.truncdiv(leading + STRIPS - 1, group) + 1) * STRIP, 0))
    high = T.min(end - T.truncdiv(leading, group) * STRIP, q_len)
    length = T.Select(mask == KEY_PREFIX, T.clamp(given, 0, kv_len), kv_len)
    valid = T.Select(mask == PADDING_ROWS, given, end)
    first = T.Select(low < valid, 0, low)
    steps = T.max(T.ceildiv(T.min(high + shift, length) - first, plans.keys), 1)
    whole = T.Select(row + STRIP > valid, 0, (T.min(row + shift + 1, length) - first) // plans.keys)
    head = kv_head * group + T.truncmod(leading + strip, group)
    _write(plans, job, strip, Plan(head, T.Select(row < 0, end, row), whole, kv_head, first, steps, length, valid))
    T.mbarrier_arrive(plans.made[job % plans.slots])


def _write(plans: Plans, job: Any, strip: Any, plan: Plan) -> None:
    for field, value in enumerate(plan):
        T.buffer_store(plans.fields, value, [job % plans.slots, strip, field])
