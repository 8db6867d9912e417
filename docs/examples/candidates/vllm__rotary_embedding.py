"""One program turns all the heads of a token."""

import triton
import triton.language as tl


@triton.jit
def rotary_kernel(
    x_ptr,
    positions_ptr,
    cache_ptr,
    x_row,
    heads,
    head_size,
    pairs,
    IS_NEOX: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, HEADS)[:, None], tl.arange(0, PAIRS)[None, :]
    angles = cache_ptr + tl.load(positions_ptr + token) * 2 * pairs + pair
    cos, sin = tl.load(angles, pair < pairs).to(tl.float32), tl.load(angles + pairs, pair < pairs).to(tl.float32)
    first = x_ptr + token * x_row + head * head_size + (pair if IS_NEOX else 2 * pair)
    second, inside = first + (pairs if IS_NEOX else 1), (head < heads) & (pair < pairs)
    x, y = tl.load(first, inside).to(tl.float32), tl.load(second, inside).to(tl.float32)
    tl.store(first, x * cos - y * sin, inside)
    tl.store(second, y * cos + x * sin, inside)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    pairs = cos_sin_cache.shape[1] // 2
    for x in (query, key):
        if x is not None:
            heads = x.shape[1] // head_size
            tile = triton.next_power_of_2(heads), triton.next_power_of_2(pairs)
            rotary_kernel[(len(x),)](x, positions, cos_sin_cache, x.stride(0), heads, head_size, pairs, is_neox, *tile)
