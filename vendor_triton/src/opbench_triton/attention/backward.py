"""The backward kernels. One owns tiles of dQ and the other tiles of dK and dV, so neither needs atomics."""

import triton
import triton.language as tl

from opbench_triton.attention.steps import LOG2_E, SIZES, described, hide, load_tile, place, product, store_tile


@triton.jit(do_not_specialize=SIZES)
def query_gradients(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    dq: tl.tensor_descriptor,
    log_sums: tl.tensor,
    padded_log_sums: tl.tensor,
    centres: tl.tensor,
    lengths: tl.tensor | None,
    scale: float,
    heads: int,
    group: int,
    band: int,
    tiles: int,
    padded_len: int,
    q_len: int,
    kv_len: int,
    shift: int,
    MASKED: tl.constexpr,
) -> None:
    """Leaves each row's log-sum and centre, its weighted mean of dP, in whole tiles for `key_gradients`."""
    q, k, v = described(q), described(k), described(v)
    output, d_output, dq = described(output), described(d_output), described(dq)
    ROWS: tl.constexpr = q.block_shape[1]
    KEYS: tl.constexpr = k.block_shape[1]
    WIDTH: tl.constexpr = q.block_shape[2]
    head, tile = place(tiles, band)
    kv_head, first_row = head // group, (tiles - 1 - tile) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    queries, incoming = load_tile(q, head, first_row), load_tile(d_output, head, first_row)
    centre = tl.sum(incoming.to(tl.float32) * load_tile(output, head, first_row).to(tl.float32), 1)
    tl.store(centres + head.to(tl.int64) * padded_len + rows, centre)
    log_sum = tl.load(log_sums + head.to(tl.int64) * q_len + rows, rows < q_len, 0)
    tl.store(padded_log_sums + head.to(tl.int64) * padded_len + rows, log_sum)
    length = kv_len if lengths is None else tl.load(lengths + head // heads)
    stops = tl.minimum(rows + shift + 1, length)
    whole, stop = tl.minimum(first_row + shift + 1, length), tl.minimum(first_row + shift + ROWS, length)

    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for key in range(0, tl.maximum(stop, 1), KEYS):
        keys = load_tile(k, kv_head, key)
        scores = product(queries, keys.T)
        if MASKED and key + KEYS > whole:
            scores = hide(scores, key, None, stops)
        d_weights = product(incoming, load_tile(v, kv_head, key).T)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[:, None])
        total = product(weights * (d_weights - centre[:, None]), keys, total)
    store_tile(dq, head, first_row, total * scale)


@triton.jit(do_not_specialize=SIZES)
def key_gradients(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    dk: tl.tensor_descriptor,
    dv: tl.tensor_descriptor,
    padded_log_sums: tl.tensor,
    centres: tl.tensor,
    lengths: tl.tensor | None,
    scale: float,
    heads: int,
    group: int,
    band: int,
    tiles: int,
    padded_len: int,
    q_len: int,
    kv_len: int,
    shift: int,
    MASKED: tl.constexpr,
) -> None:
    """Works on transposed scores, so that they feed the next products from registers.

    Rows past `q_len` need no mask, since their dO reads as zero.
    """
    q, k, v = described(q), described(k), described(v)
    d_output, dk, dv = described(d_output), described(dk), described(dv)
    ROWS: tl.constexpr = q.block_shape[1]
    KEYS: tl.constexpr = k.block_shape[1]
    WIDTH: tl.constexpr = q.block_shape[2]
    kv_head, tile = place(tiles, band)
    first_key = tile * KEYS
    positions = first_key + tl.arange(0, KEYS)
    keys, values = load_tile(k, kv_head, first_key), load_tile(v, kv_head, first_key)
    length = kv_len if lengths is None else tl.load(lengths + kv_head * group // heads)
    first = tl.maximum(first_key - shift, 0) // ROWS
    last = tl.where(first_key < length, tl.maximum(tl.cdiv(q_len, ROWS), first), first)

    d_keys = tl.zeros((KEYS, WIDTH), tl.float32)
    d_values = tl.zeros((KEYS, WIDTH), tl.float32)
    # One flat loop over the group's heads and their rows keeps the loads in flight between heads.
    head, row = kv_head * group, first * ROWS
    for _ in range((last - first) * group):
        statistics = head.to(tl.int64) * padded_len + tl.multiple_of(row, ROWS) + tl.arange(0, ROWS)
        queries, incoming = load_tile(q, head, row), load_tile(d_output, head, row)
        scores = product(keys, queries.T)
        if MASKED and row + shift < first_key + KEYS - 1:
            scores = tl.where(tl.arange(0, ROWS)[None, :] >= (positions - shift - row)[:, None], scores, -float("inf"))
        d_weights = product(values, incoming.T)
        weights = tl.exp2(scores * (scale * LOG2_E) - tl.load(padded_log_sums + statistics)[None, :])
        d_scores = weights * (d_weights - tl.load(centres + statistics)[None, :])
        d_values = product(weights, incoming, d_values)
        d_keys = product(d_scores, queries, d_keys)
        wraps = row + ROWS == last * ROWS
        head, row = head + wraps, tl.where(wraps, first * ROWS, row + ROWS)
    if lengths is not None:
        d_keys = tl.where(positions[:, None] < length, d_keys, 0)
        d_values = tl.where(positions[:, None] < length, d_values, 0)
    store_tile(dk, kv_head, first_key, d_keys * scale)
    store_tile(dv, kv_head, first_key, d_values)
