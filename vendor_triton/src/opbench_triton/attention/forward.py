"""The forward kernel: a program keeps a tile of queries, and an online softmax over the keys that it sees."""

import triton
import triton.language as tl

from opbench_triton.attention.steps import LOG2_E, load_tile, place, product, store_tile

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
    ROWS: tl.constexpr = q.block_shape[1]
    KEYS: tl.constexpr = k.block_shape[1]
    head, tile = place(tiles, band)
    kv_head, first_row = head // group, (tiles - 1 - tile) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    queries = load_tile(q, head, first_row)
    scale *= LOG2_E
    if scales is not None:
        scale *= tl.load(scales[0] + head) * tl.load(scales[1] + kv_head)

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
    steps = tl.cdiv(stop, KEYS)
    if block_order is not None:
        block = head.to(tl.int64) * q_blocks + first_row // BLOCK
        block_order += block * kv_blocks
        steps = tl.load(block_counts + block) * (BLOCK // KEYS)

    total = tl.zeros((ROWS, q.block_shape[2]), tl.float32)
    highest = tl.full((ROWS,), _LOWEST, tl.float32)
    sums = tl.zeros((ROWS,), tl.float32)
    middle = tl.maximum(whole, 0) // KEYS
    for phase in tl.static_range(2 if SPLIT and MASKED else 1):
        low, high = first, steps
        if SPLIT and MASKED:
            if phase == 0:
                high = middle
            else:
                low = tl.maximum(middle, first)
        if block_order is not None:
            upcoming = tl.load(block_order)
        for step in range(low, high):
            key = step * KEYS
            if block_order is not None:
                key = upcoming * BLOCK + step % (BLOCK // KEYS) * KEYS
                upcoming = tl.load(block_order + tl.minimum((step + 1) // (BLOCK // KEYS), kv_blocks - 1))
            scores = product(queries, load_tile(k, kv_head, key).T)
            if MASKED and not SPLIT:
                if key + KEYS > whole:
                    scores = _hide(scores, key, starts, stops)
            elif MASKED and phase == 1:
                scores = _hide(scores, key, starts, stops)
            raised = tl.maximum(highest, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - (raised if scales is None else raised - _FP8_HEADROOM)[:, None])
            decay = tl.exp2(highest - raised)
            highest, sums = raised, sums * decay + tl.sum(weights, 1)
            if scales is None:
                values = load_tile(v, kv_head, key)
            else:
                values = v.load([kv_head, 0, key]).reshape(v.block_shape[1], KEYS).T
            total = product(weights, values, total * decay[:, None])

    sums = tl.where(sums == 0, 1.0, sums)
    factors = 1 / sums
    if scales is not None:
        factors *= tl.load(scales[2] + kv_head)
    store_tile(output, head, first_row, total * factors[:, None])
    tl.store(log_sums + head.to(tl.int64) * padded_len + rows, highest + tl.log2(sums))


@triton.jit
def _hide(scores: tl.tensor, key: tl.tensor, starts: tl.tensor | None, stops: tl.tensor) -> tl.tensor:
    keys = tl.arange(0, scores.shape[1])[None, :]
    seen = keys < (stops - key)[:, None]
    if starts is not None:
        seen &= keys >= (starts - key)[:, None]
    return tl.where(seen, scores, -float("inf"))
