"""The forward kernel: a program keeps a tile of queries, and an online softmax over the keys that it sees."""

import triton
import triton.language as tl

from opbench_triton.attention.steps import (
    LOG2_E,
    SIZES,
    described,
    factor_for,
    hide,
    keys_of,
    load_tile,
    place,
    product,
    store_tile,
)

# A finite start for the running maximum, so that a row which sees no key gets zeros and not NaN.
_LOWEST = tl.constexpr(-3e38)
# e4m3 has no values under 2^-9, so weights are raised from at most 1 to at most 2^8.
_FP8_HEADROOM = tl.constexpr(8.0)


@triton.jit(do_not_specialize=[*SIZES, "span", "q_blocks", "kv_blocks"])
def attend(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    statistics: tl.tensor,
    lengths: tl.tensor | None,
    scales: tl.tuple | None,
    block_counts: tl.tensor | None,
    block_order: tl.tensor | None,
    scale: float,
    heads: int,
    group: int,
    band: int,
    tiles: int,
    span: int,
    q_len: int,
    kv_len: int,
    shift: int,
    q_blocks: int,
    kv_blocks: int,
    BLOCK: tl.constexpr,
    MASKED: tl.constexpr,
    PADDING_ROWS: tl.constexpr,
) -> None:
    """`scales` are those of fp8's Q, K and V, whose V is transposed.

    `statistics` gets each row's peak, which is its highest scaled score, and the sum of its weights relative to that.
    One logarithm of both would lose the sum beside a large peak.

    The grid's second axis cuts the keys into spans of `span` steps, each with results of its own for `merge`.
    """
    q, k, v, output = described(q), described(k), described(v), described(output)
    ROWS: tl.constexpr = q.block_shape[2]
    KEYS: tl.constexpr = k.block_shape[2]
    WIDTH: tl.constexpr = q.block_shape[3]
    slot, tile = place(tiles, band)
    item, head = slot // heads, slot % heads
    kv_head, first_row = head // group, (tiles - 1 - tile) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    queries = load_tile(q, item, head, first_row)
    scale *= LOG2_E
    if scales is not None:
        # Never zero, which would turn a hidden score into NaN.
        scale = tl.maximum(tl.load(scales[0] + slot) * tl.load(scales[1] + slot // group) * scale, 1e-37)

    first, length = 0, kv_len if PADDING_ROWS else keys_of(item, lengths, kv_len)
    starts, stops = None, tl.minimum(rows + shift + 1, length)
    whole, stop = tl.minimum(first_row + shift + 1, length), tl.minimum(first_row + shift + ROWS, length)
    if PADDING_ROWS:
        valid = tl.load(lengths + item)
        starts = tl.where(rows < valid, 0, rows)
        first = tl.where(first_row < valid, 0, first_row // KEYS)
        whole = tl.where(first_row + ROWS <= valid, whole, 0)
    first += tl.program_id(1) * span
    stop, key = tl.minimum(tl.cdiv(stop, KEYS), first + span), first * KEYS
    if block_order is not None:
        block = slot.to(tl.int64) * q_blocks + first_row // BLOCK
        block_order += block * kv_blocks
        stop, key = tl.load(block_counts + block) * (BLOCK // KEYS), tl.load(block_order) * BLOCK

    total = tl.zeros((ROWS, WIDTH), tl.float32)
    highest = tl.full((ROWS,), _LOWEST, tl.float32)
    sums = tl.zeros((ROWS,), tl.float32)
    # At least one step, whatever it hides: a loop that may be skipped makes ptxas wait for each product in turn.
    end = tl.maximum(stop, first + 1)
    tl.assume(end > first)
    for step in range(first, end):
        scores = product(queries, load_tile(k, item, kv_head, key).T)
        if MASKED and key + KEYS > whole:
            scores = hide(scores, key, starts, stops)
        top = tl.max(scores, 1)
        factor = factor_for(top * scale, scale)
        raised = tl.maximum(highest, top * factor)
        weights = tl.exp2(scores * factor[:, None] - (raised if scales is None else raised - _FP8_HEADROOM)[:, None])
        decay = tl.exp2(highest - raised)
        highest, sums = raised, sums * decay + tl.sum(weights, 1)
        if scales is None:
            values = load_tile(v, item, kv_head, key)
        else:
            values = v.load([item, kv_head, 0, key]).reshape(WIDTH, KEYS).T
        total = product(weights, values, total * decay[:, None])
        key = _key(step + 1, block_order, kv_blocks, BLOCK, KEYS)

    sums = tl.where(sums == 0, 1.0, sums)
    factors = tl.where(stop > first, 1 / sums, 0)
    if scales is not None:
        factors *= tl.load(scales[2] + slot // group)
    part, parts = tl.program_id(1), tl.num_programs(1)
    store_tile(output, item, head * parts + part, first_row, total * factors[:, None])
    statistics += 2 * ((slot.to(tl.int64) * parts + part) * q_len + rows)
    tl.store(statistics, highest, rows < q_len)
    tl.store(statistics + 1, sums, rows < q_len)


@triton.jit
def _key(
    step: tl.tensor, order: tl.tensor | None, blocks: tl.tensor, BLOCK: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """The first key of a step."""
    if order is None:
        key = step * KEYS
    else:
        key = tl.load(order + tl.minimum(step // (BLOCK // KEYS), blocks - 1)) * BLOCK + step % (BLOCK // KEYS) * KEYS
    return key


@triton.jit(do_not_specialize=["q_len", "parts"])
def merge(
    partial_outputs: tl.tensor,
    partial_statistics: tl.tensor,
    output: tl.tensor,
    statistics: tl.tensor,
    q_len: int,
    parts: int,
    head_dim: int,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Joins what `attend` gave for one row on each span of keys, weighted by the span's share of the softmax."""
    row, part, cols = tl.program_id(0), tl.arange(0, PARTS), tl.arange(0, WIDTH)
    slots = (row // q_len * parts + part) * q_len + row % q_len
    peaks = tl.load(partial_statistics + 2 * slots, part < parts, -float("inf"))
    highest = tl.max(peaks)
    shares = tl.exp2(peaks - highest) * tl.load(partial_statistics + 2 * slots + 1, part < parts, 0)
    inside = (part < parts)[:, None] & (cols < head_dim)
    values = tl.load(partial_outputs + slots[:, None] * head_dim + cols, inside, 0)
    tl.store(output + row * head_dim + cols, tl.sum(values * shares[:, None], 0) / tl.sum(shares), cols < head_dim)
    tl.store(statistics + 2 * row, highest)
    tl.store(statistics + 2 * row + 1, tl.sum(shares))
