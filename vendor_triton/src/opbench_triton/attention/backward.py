"""The backward kernels. One owns tiles of dQ and the other tiles of dK and dV, so neither needs atomics."""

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

_LARGE = tl.constexpr(2.0**10)
"""A peak from here on is kept out of its row's log-sum, whose rounding would otherwise show in the weights."""


@triton.jit(do_not_specialize=SIZES)
def query_gradients(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    dq: tl.tensor_descriptor,
    statistics: tl.tensor,
    row_terms: tl.tensor,
    any_large: tl.tensor,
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
    """Leaves `row_terms` in whole tiles for `key_gradients`, and sets `any_large` if a peak is.

    The terms are a row's log-sum, its centre, which is its weighted mean of dP, and its peak if that is large.
    """
    q, k, v = described(q), described(k), described(v)
    output, d_output, dq = described(output), described(d_output), described(dq)
    ROWS: tl.constexpr = q.block_shape[2]
    KEYS: tl.constexpr = k.block_shape[2]
    WIDTH: tl.constexpr = q.block_shape[3]
    slot, tile = place(tiles, band)
    item, head = slot // heads, slot % heads
    kv_head, first_row = head // group, (tiles - 1 - tile) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    queries, incoming = load_tile(q, item, head, first_row), load_tile(d_output, item, head, first_row)
    centre = tl.sum(incoming.to(tl.float32) * load_tile(output, item, head, first_row).to(tl.float32), 1)
    statistics += 2 * (slot.to(tl.int64) * q_len + rows)
    peak, sums = tl.load(statistics, rows < q_len, 0), tl.load(statistics + 1, rows < q_len, 1)
    large = tl.where(tl.abs(peak) < _LARGE, 0, peak)
    at = row_terms + slot.to(tl.int64) * 3 * padded_len + rows
    tl.store(at, peak - large + tl.log2(sums))
    tl.store(at + padded_len, centre)
    tl.store(at + 2 * padded_len, large)
    tl.store(any_large + tl.zeros_like(rows), 1, large != 0)
    factor = factor_for(peak, scale * LOG2_E)
    length = keys_of(item, lengths, kv_len)
    stops = tl.minimum(rows + shift + 1, length)
    whole, stop = tl.minimum(first_row + shift + 1, length), tl.minimum(first_row + shift + ROWS, length)

    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for key in range(0, tl.maximum(stop, 1), KEYS):
        keys = load_tile(k, item, kv_head, key)
        scores = product(queries, keys.T)
        if MASKED and key + KEYS > whole:
            scores = hide(scores, key, None, stops)
        d_weights = product(incoming, load_tile(v, item, kv_head, key).T)
        weights = tl.exp2(scores * factor[:, None] - peak[:, None])
        total = product(weights * (d_weights - centre[:, None]), keys, total)
    store_tile(dq, item, head, first_row, total * (scale / sums)[:, None])


@triton.jit(do_not_specialize=SIZES)
def key_gradients(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    d_output: tl.tensor_descriptor,
    dk: tl.tensor_descriptor,
    dv: tl.tensor_descriptor,
    row_terms: tl.tensor_descriptor,
    any_large: tl.tensor,
    lengths: tl.tensor | None,
    scale: float,
    heads: int,
    group: int,
    band: int,
    tiles: int,
    q_len: int,
    kv_len: int,
    shift: int,
    MASKED: tl.constexpr,
) -> None:
    """Works on transposed scores, so that they feed the next products from registers.

    Rows past `q_len` need no mask, since their dO reads as zero.
    """
    q, k, v, row_terms = described(q), described(k), described(v), described(row_terms)
    d_output, dk, dv = described(d_output), described(dk), described(dv)
    ROWS: tl.constexpr = q.block_shape[2]
    KEYS: tl.constexpr = k.block_shape[2]
    WIDTH: tl.constexpr = q.block_shape[3]
    slot, tile = place(tiles, band)
    item, kv_head = slot // (heads // group), slot % (heads // group)
    first_key = tile * KEYS
    positions = first_key + tl.arange(0, KEYS)
    keys, values = load_tile(k, item, kv_head, first_key), load_tile(v, item, kv_head, first_key)
    length = keys_of(item, lengths, kv_len)
    has_large = tl.load(any_large) != 0
    first = tl.maximum(first_key - shift, 0) // ROWS
    last = tl.where(first_key < length, tl.maximum(tl.cdiv(q_len, ROWS), first), first)

    d_keys = tl.zeros((KEYS, WIDTH), tl.float32)
    d_values = tl.zeros((KEYS, WIDTH), tl.float32)
    # One flat loop over the group's heads and their rows keeps the loads in flight between heads.
    head, row = kv_head * group, first * ROWS
    for _ in range((last - first) * group):
        queries, incoming = load_tile(q, item, head, row), load_tile(d_output, item, head, row)
        # Huge scores must match the forward pass's to the last bit, and fp32's three products do not commute.
        scores = product(queries, keys.T).T if keys.dtype.is_fp32() else product(keys, queries.T)
        if MASKED and row + shift < first_key + KEYS - 1:
            scores = tl.where(tl.arange(0, ROWS)[None, :] >= (positions - shift - row)[:, None], scores, -float("inf"))
        if has_large:  # Without the branch, the backward pass is up to 5% slower.
            large = row_terms.load([item, head, 2, row]).reshape(1, ROWS)
            scores = (scores * factor_for(large, scale * LOG2_E) - large) * (1 / (scale * LOG2_E))
        d_weights = product(values, incoming.T)
        weights = tl.exp2(scores * (scale * LOG2_E) - row_terms.load([item, head, 0, row]).reshape(1, ROWS))
        d_scores = weights * (d_weights - row_terms.load([item, head, 1, row]).reshape(1, ROWS))
        d_values = product(weights, incoming, d_values)
        d_keys = product(d_scores, queries, d_keys)
        wraps = row + ROWS == last * ROWS
        head, row = head + wraps, tl.where(wraps, first * ROWS, row + ROWS)
    if lengths is not None:
        d_keys = tl.where(positions[:, None] < length, d_keys, 0)
        d_values = tl.where(positions[:, None] < length, d_values, 0)
    store_tile(dk, item, kv_head, first_key, d_keys * scale)
    store_tile(dv, item, kv_head, first_key, d_values)
