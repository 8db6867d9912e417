"""One kernel rotates q and k in one launch, out of place. The backward pass is the same kernel, turning the other way.

It sees q and k as matrices with a row for each head of each token, so that any number of heads fills its tiles.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench import Case, Unsupported
from opbench.sdk import refuse_second_derivative
from opbench_triton.launching import is_tracked, launch
from opbench_triton.tiling import ceil_div, power_of_two

_WIDEST_HEAD = 4096
_TILE_BYTES = 4096  # For four warps, one load of 16 bytes a thread from each half of the heads.


@triton.jit
def _load_pairs(
    rows: tl.tensor, inside: tl.tensor, PAIRS: tl.constexpr, TILE_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second members of each row's pairs, in fp32."""
    if INTERLEAVED:
        col = tl.arange(0, 2 * TILE_PAIRS)[None, :]
        both = tl.load(rows + col, inside & (col < 2 * PAIRS)).to(tl.float32)
        first, second = tl.split(both.reshape(both.shape[0], TILE_PAIRS, 2))
    else:
        col = tl.arange(0, TILE_PAIRS)[None, :]
        first = tl.load(rows + col, inside & (col < PAIRS)).to(tl.float32)
        second = tl.load(rows + PAIRS + col, inside & (col < PAIRS)).to(tl.float32)
    return first, second


@triton.jit
def _store_pairs(
    rows: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    inside: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        col = tl.arange(0, 2 * first.shape[1])[None, :]
        tl.store(rows + col, tl.interleave(first, second), inside & (col < 2 * PAIRS))
    else:
        col = tl.arange(0, first.shape[1])[None, :]
        tl.store(rows + col, first, inside & (col < PAIRS))
        tl.store(rows + PAIRS + col, second, inside & (col < PAIRS))


@triton.jit(do_not_specialize=["tokens", "q_sample", "q_head", "q_token", "k_sample", "k_head", "k_token"])
def rotate(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    new_q: tl.tensor,
    new_k: tl.tensor,
    tokens: tl.int64,
    q_sample: tl.int64,
    q_head: tl.int64,
    q_token: tl.int64,
    k_sample: tl.int64,
    k_head: tl.int64,
    k_token: tl.int64,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    STRIDE_UNIT: tl.constexpr,
    SHARED_ANGLES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """A sample has q's tiles, then k's. Strides count units of `STRIDE_UNIT` values, which shows their alignment."""
    q_tiles = tl.cdiv(tokens * HEADS, TILE_ROWS).to(tl.int32)
    tiles = q_tiles + tl.cdiv(tokens * KV_HEADS, TILE_ROWS).to(tl.int32)
    sample, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    if not SHARED_ANGLES:
        cos += sample * tokens * (2 * PAIRS)
        sin += sample * tokens * (2 * PAIRS)
    # A branch, since Triton 3.9 forgets the alignment of pointers that `tl.where` chose.
    if tile < q_tiles:
        row, token, head = _rows_of(tile, HEADS, TILE_ROWS)
        source = q + (sample * q_sample + head * q_head + token * q_token) * STRIDE_UNIT
        target = new_q + (sample * tokens * HEADS + row) * HEAD_DIM
        _rotate_rows(source, target, cos, sin, token, tokens, HEAD_DIM, PAIRS, INTERLEAVED, BACKWARD)
    else:
        row, token, head = _rows_of(tile - q_tiles, KV_HEADS, TILE_ROWS)
        source = k + (sample * k_sample + head * k_head + token * k_token) * STRIDE_UNIT
        target = new_k + (sample * tokens * KV_HEADS + row) * HEAD_DIM
        _rotate_rows(source, target, cos, sin, token, tokens, HEAD_DIM, PAIRS, INTERLEAVED, BACKWARD)


@triton.jit
def _rows_of(tile: tl.tensor, HEADS: tl.constexpr, TILE_ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, and their tokens and heads. Only one division has 64 bits."""
    first, lane = tile.to(tl.uint64) * TILE_ROWS, tl.arange(0, TILE_ROWS)[:, None]
    head = (first % HEADS).to(tl.uint32) + lane
    return first.to(tl.int64) + lane, (first // HEADS).to(tl.int64) + head // HEADS, head % HEADS


@triton.jit
def _rotate_rows(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    tile_pairs: tl.constexpr = triton.next_power_of_2(PAIRS)
    inside, angles = token < tokens, token * (2 * PAIRS)
    a, b = _load_pairs(source, inside, PAIRS, tile_pairs, INTERLEAVED)
    cos_a, cos_b = _load_pairs(cos + angles, inside, PAIRS, tile_pairs, INTERLEAVED)
    sin_a, sin_b = _load_pairs(sin + angles, inside, PAIRS, tile_pairs, INTERLEAVED)
    # With the sines negated first, the assembler issues all six loads at once. Otherwise two wait for the others.
    sin_a, sin_b = -sin_a, -sin_b
    if BACKWARD:
        a, b = a * cos_a - b * sin_b, b * cos_b + a * sin_a
    else:
        a, b = a * cos_a + b * sin_a, b * cos_b - a * sin_b
    if HEAD_DIM > 2 * PAIRS:
        col = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(HEAD_DIM - 2 * PAIRS))[None, :]
        tl.store(target + col, tl.load(source + col, inside & (col < HEAD_DIM)), inside & (col < HEAD_DIM))
    _store_pairs(target, a, b, inside, PAIRS, INTERLEAVED)


@functools.cache
def _tile_rows(head_dim: int, rotary_dim: int, itemsize: int) -> int:
    """Enough for wide loads of the rotated part, unless the rest would then outgrow the registers."""
    return max(_TILE_BYTES // (power_of_two(max(rotary_dim, head_dim // 4)) * itemsize), 1)


def _rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool = False
) -> tuple[Tensor, Tensor]:
    """The results lie token by token, which is how projections give them and attention kernels take them."""
    q, k = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k))
    (batch, heads, tokens, head_dim), kv_heads, rotary_dim = q.shape, k.shape[1], cos.shape[-1]
    new_q, new_k = (
        x.new_empty_strided(x.shape, (tokens * count * head_dim, head_dim, count * head_dim, 1))
        for x, count in ((q, heads), (k, kv_heads))
    )
    strides = (*q.stride()[:3], *k.stride()[:3])
    unit, tile_rows = math.gcd(16 // q.itemsize, *strides), _tile_rows(head_dim, rotary_dim, q.itemsize)
    tiles = ceil_div(tokens * heads, tile_rows) + ceil_div(tokens * kv_heads, tile_rows)
    launch(
        rotate,
        batch * tiles,
        (q, k, cos, sin, new_q, new_k),
        (tokens, *[stride // unit for stride in strides]),
        (heads, kv_heads, unit, len(cos) == 1, head_dim, rotary_dim // 2, interleaved, backward, tile_rows),
    )
    return new_q, new_k


class _Rope(torch.autograd.Function):
    """Joins the two directions for autograd."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
        ctx.interleaved = interleaved
        ctx.save_for_backward(cos, sin)
        return _rotated(q, k, cos, sin, interleaved)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        cos, sin = ctx.saved_tensors
        return *_rotated(dq, dk, cos, sin, ctx.interleaved, backward=True), None, None, None


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The op `rope`, by the Triton kernel. `cos` and `sin` may have another dtype than q and k."""
    if is_tracked(cos, sin):
        raise Unsupported("gives no gradient for cos and sin")
    compute: Callable[..., tuple[Tensor, Tensor]] = _Rope.apply if is_tracked(q, k) else _rotated
    return compute(q, k, cos.contiguous(), sin.contiguous(), interleaved)


def build(case: Case) -> Callable[..., tuple[Tensor, Tensor]]:
    """The rotation for a case within the kernel's limits."""
    if case["head_dim"] > _WIDEST_HEAD:
        raise Unsupported(f"takes a head_dim of at most {_WIDEST_HEAD:,}")
    return rope
