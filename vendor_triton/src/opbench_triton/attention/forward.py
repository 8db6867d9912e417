"""The forward kernel: a program keeps a tile of queries, and an online softmax over the keys that it sees."""

import triton
import triton.language as tl

from opbench_triton.attention.steps import LOG2_E, described, hide, load_tile, place, product, store_tile

# A finite start for the running maximum, so that a row which sees no key gets zeros and not NaN.
_LOWEST = tl.constexpr(-1e30)
# e4m3 has no values under 2^-9, so weights are raised from at most 1 to at most 2^8.
_FP8_HEADROOM = tl.constexpr(8.0)


@triton.jit(do_not_specialize=["heads", "group", "band", "tiles", "kv_len", "shift", "q_blocks", "kv_blocks"])
def attend(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    log_sums: tl.tensor,
    lengths: tl.tensor | None,
    scales: tl.tuple | None,
    block_counts: tl.tensor | None,
    block_order: tl.tensor | None,
    scale: float,
    heads: int,
    group: int,
    band: int,
    tiles: int,
    padded_len: int,
    kv_len: int,
    shift: int,
    q_blocks: int,
    kv_blocks: int,
    BLOCK: tl.constexpr,
    MASKED: tl.constexpr,
    PADDING_ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """`scales` are those of fp8's Q, K and V, whose V is transposed. `log_sums` gets each row's, to base 2."""
    q, k, v, output = described(q), described(k), described(v), described(output)
    ROWS: tl.constexpr = q.block_shape[1]
    KEYS: tl.constexpr = k.block_shape[1]
    WIDTH: tl.constexpr = q.block_shape[2]
    head, tile = place(tiles, band)
    kv_head, first_row = head // group, (tiles - 1 - tile) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    queries = load_tile(q, head, first_row)
    scale *= LOG2_E
    if scales is not None:
        # Never zero, which would turn a hidden score into NaN.
        scale = tl.maximum(tl.load(scales[0] + head) * tl.load(scales[1] + kv_head) * scale, 1e-37)

    first, length = 0, kv_len
    if lengths is not None and not PADDING_ROWS:
        length = tl.load(lengths + head // heads)
    starts, stops = None, tl.minimum(rows + shift + 1, length)
    whole, stop = tl.minimum(first_row + shift + 1, length), tl.minimum(first_row + shift + ROWS, length)
    if PADDING_ROWS:
        valid = tl.load(lengths + head // heads)
        starts = tl.where(rows < valid, 0, rows)
        first = tl.where(first_row < valid, 0, first_row // KEYS)
        whole = tl.where(first_row + ROWS <= valid, whole, 0)
    # At least one step, whatever it hides: a loop that may be skipped makes ptxas wait for each product in turn.
    steps = tl.maximum(tl.cdiv(stop, KEYS), first + 1)
    key = first * KEYS
    if block_order is not None:
        block = head.to(tl.int64) * q_blocks + first_row // BLOCK
        block_order += block * kv_blocks
        count = tl.load(block_counts + block)
        steps, key = tl.maximum(count * (BLOCK // KEYS), 1), tl.load(block_order) * BLOCK
        if MASKED:
            stops, whole = tl.where(count == 0, 0, stops), tl.where(count == 0, 0, whole)

    total = tl.zeros((ROWS, WIDTH), tl.float32)
    highest = tl.full((ROWS,), _LOWEST, tl.float32)
    sums = tl.zeros((ROWS,), tl.float32)
    headroom: tl.constexpr = 0.0 if scales is None else _FP8_HEADROOM
    if SPLIT:
        scores = product(queries, load_tile(k, kv_head, key).T)
        weights, decay, highest, sums = _soften(
            scores, highest, sums, key, whole, starts, stops, scale, headroom, MASKED
        )
        for step in range(first + 1, steps):
            previous, key = key, _key(step, block_order, kv_blocks, BLOCK, KEYS)
            scores = product(queries, load_tile(k, kv_head, key).T)
            total = product(weights, _values(v, kv_head, previous, scales is not None), total * decay[:, None])
            weights, decay, highest, sums = _soften(
                scores, highest, sums, key, whole, starts, stops, scale, headroom, MASKED
            )
        total = product(weights, _values(v, kv_head, key, scales is not None), total * decay[:, None])
    else:
        for step in range(first, steps):
            scores = product(queries, load_tile(k, kv_head, key).T)
            weights, decay, highest, sums = _soften(
                scores, highest, sums, key, whole, starts, stops, scale, headroom, MASKED
            )
            total = product(weights, _values(v, kv_head, key, scales is not None), total * decay[:, None])
            key = _key(step + 1, block_order, kv_blocks, BLOCK, KEYS)

    sums = tl.where(sums == 0, 1.0, sums)
    factors = 1 / sums
    if scales is not None:
        factors *= tl.load(scales[2] + kv_head)
    store_tile(output, head, first_row, total * factors[:, None])
    tl.store(log_sums + head.to(tl.int64) * padded_len + rows, highest + tl.log2(sums))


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


@triton.jit
def _values(v: tl.tensor_descriptor, head: tl.tensor, key: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    if TRANSPOSED:
        values = v.load([head, 0, key]).reshape(v.block_shape[1], v.block_shape[2]).T
    else:
        values = load_tile(v, head, key)
    return values


@triton.jit
def _soften(
    scores: tl.tensor,
    highest: tl.tensor,
    sums: tl.tensor,
    key: tl.tensor,
    whole: tl.tensor,
    starts: tl.tensor | None,
    stops: tl.tensor,
    scale: tl.tensor,
    HEADROOM: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One step of the online softmax: its weights, what earlier ones shrink by, and the new maxima and sums."""
    if MASKED and key + scores.shape[1] > whole:
        scores = hide(scores, key, starts, stops)
    raised = tl.maximum(highest, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - (raised - HEADROOM)[:, None])
    decay = tl.exp2(highest - raised)
    return weights, decay, raised, sums * decay + tl.sum(weights, 1)
