"""Softmax by row: one read of each input, or two where a row outgrows the registers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from opbench import Case
from opbench.sdk import refuse_second_derivative
from opbench_triton.launching import is_tracked, launch
from opbench_triton.parts import by_thread, columns, exchange, launch_in_parts, own_part, prepare_exchange, widened_anew
from opbench_triton.tiling import Tiling, ceil_div, check_row_length, whole_row_tiling

_WIDEST_TILE = 16384
_LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@functools.cache
def choose_tiling(cols: int, itemsize: int, inputs: int) -> Tiling:
    """The tiling for a kernel that reads this many matrices of this width."""
    return whole_row_tiling(cols, itemsize, reductions=2 if inputs == 1 else 1)


@triton.jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    """exp(x), but 0 where that is subnormal. `tl.exp` spends three more instructions on those."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def add_powers(tops: tl.tensor, sums: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes values from `by_thread` into each thread's maximum and Σ exp(x − maximum).

    The maxima start at `LOWEST`, so that values that are all −∞ add zeros and not NaN.
    """
    higher = tl.maximum(tops, tl.max(values, 1).to(tl.float32))
    return higher, sums * quick_exp(tops - higher) + tl.sum(quick_exp(widened_anew(values, "sum") - higher[:, None]), 1)


@triton.jit
def join_powers(tops: tl.tensor, sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The maximum and the sum of all that several maxima and sums stand for."""
    top = tl.max(tops)
    return top, tl.sum(sums * quick_exp(tops - top))


@triton.jit(do_not_specialize=["rows"])
def whole_rows(
    x: tl.tensor,
    dy: tl.tensor,
    result: tl.tensor,
    rows: tl.int64,
    COLS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    col = tl.arange(0, TILE_COLS)[None, :]
    at, inside = row * COLS + col, (row < rows) & (col < COLS)
    if dy is None:
        values = tl.load(x + at, inside, other=-float("inf")).to(tl.float32)
        powers = tl.exp(values - tl.max(values, 1, keep_dims=True))
        values = powers * (1 / tl.sum(powers, 1, keep_dims=True))
    else:
        incoming = tl.load(dy + at, inside, other=0.0).to(tl.float32)
        chances = tl.load(x + at, inside, other=0.0).to(tl.float32)
        values = chances * (incoming - tl.sum(incoming * chances, 1, keep_dims=True))
    tl.store(result + at, values, inside)


@triton.jit
def long_rows(
    x: tl.tensor,
    dy: tl.tensor,
    result: tl.tensor,
    pairs: tl.tensor,
    COLS: tl.constexpr,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
    KEPT: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    FINISHES: tl.constexpr,
) -> None:
    """A part's pair is its maximum and Σ exp(x − maximum); or with `dy`, 0 and Σ x · dy."""
    row, part = own_part(PARTS)
    x += row * COLS
    result += row * COLS
    if dy is not None:
        dy += row * COLS
    kept_col, kept_inside = columns(part, 0, KEPT, SPAN, COLS)
    kept, kept_incoming = _load(x, dy, kept_col, kept_inside, "evict_first")
    mailbox = prepare_exchange(pairs, PARTS)
    tops, sums = tl.full([THREADS], LOWEST, tl.float32), tl.zeros([THREADS], tl.float32)
    for start in range(KEPT, SPAN, TILE):
        col, inside = columns(part, start, TILE, SPAN, COLS)
        values, incoming = _load(x, dy, col, inside, "evict_last")
        tops, sums = _reduce(x, dy, tops, sums, values, incoming, COLS)
    tops, sums = _reduce(x, dy, tops, sums, kept, kept_incoming, COLS)
    top, total = _join(dy, tops, sums)
    tops, sums = exchange(mailbox, pairs, top, total, PARTS, FINISHES)
    if FINISHES:
        top, total = _join(dy, tops, sums)
        finished = _finish(dy, widened_anew(kept, "finish"), widened_anew(kept_incoming, "finish"), top, total)
        tl.store(result + kept_col, finished, kept_inside)
        # Backwards, since the end is likeliest still to be in a cache.
        for done in range(0, SPAN - KEPT, TILE):
            col, inside = columns(part, KEPT + (SPAN - KEPT - 1) // TILE * TILE - done, TILE, SPAN, COLS)
            values, incoming = _load(x, dy, col, inside, "evict_first")
            tl.store(result + col, _finish(dy, values.to(tl.float32), incoming.to(tl.float32), top, total), inside)


@triton.jit
def _load(
    x: tl.tensor, dy: tl.tensor, col: tl.tensor, inside: tl.tensor, POLICY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    values = tl.load(x + col, inside, other=-float("inf") if dy is None else 0.0, eviction_policy=POLICY)
    incoming = tl.zeros([], tl.float32) if dy is None else tl.load(dy + col, inside, other=0.0, eviction_policy=POLICY)
    return values, incoming


@triton.jit
def _reduce(
    x: tl.tensor,
    dy: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    values: tl.tensor,
    incoming: tl.tensor,
    COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if dy is None:
        tops, sums = add_powers(tops, sums, by_thread(values, sums.shape[0], COLS, x))
    else:
        sums += tl.sum(by_thread(values.to(tl.float32) * incoming.to(tl.float32), sums.shape[0], COLS, x), 1)
    return tops, sums


@triton.jit
def _join(dy: tl.tensor, tops: tl.tensor, sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return join_powers(tops, sums) if dy is None else (tl.zeros([], tl.float32), tl.sum(sums))


@triton.jit
def _finish(dy: tl.tensor, values: tl.tensor, incoming: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tensor:
    return quick_exp(values - top) * (1 / total) if dy is None else values * (incoming - total)


def _run_pass(x: torch.Tensor, dy: torch.Tensor | None = None) -> torch.Tensor:
    """The softmax of x; or with `dy`, the gradient x · (dy − Σ x · dy) that goes with the softmax x."""
    result, (rows, cols) = torch.empty_like(x), x.shape
    if cols > _WIDEST_TILE:
        launch_in_parts(long_rows, "softmax" if dy is None else "gradient", (x, dy, result), (), ())
    else:
        tile = choose_tiling(cols, x.itemsize, 1 if dy is None else 2)
        launch(
            whole_rows, ceil_div(rows, tile.rows), (x, dy, result), (rows,), (cols, tile.rows, tile.cols), tile.warps
        )
    return result


class _Softmax(torch.autograd.Function):
    """Joins the softmax kernels for autograd."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        y = _run_pass(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        refuse_second_derivative()
        return _run_pass(ctx.saved_tensors[0], dy.contiguous())


def softmax(x: torch.Tensor) -> torch.Tensor:
    """The softmax of each row, by the Triton kernels."""
    compute: Callable[..., torch.Tensor] = _Softmax.apply if is_tracked(x) else _run_pass
    return compute(x.contiguous())


def build(case: Case) -> Callable[..., torch.Tensor]:
    """The softmax for a case within the kernels' limits."""
    check_row_length(case["cols"])
    return softmax
