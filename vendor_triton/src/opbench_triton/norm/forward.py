"""The forward pass: one read and one write of the matrix, or two reads where a row outgrows the registers."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench_triton.launching import launch
from opbench_triton.norm.steps import affine, like_tile, load_input, save_statistics, vector_start
from opbench_triton.parts import by_thread, columns, exchange, launch_in_parts, own_part, prepare_exchange, widened_anew
from opbench_triton.tiling import NARROW, Tiling, ceil_div, power_of_two, whole_row_tiling

_WIDEST_TILE = 8192  # Wider tiles leave so few programs on a multiprocessor that it idles while they sum.
_NARROW = tl.constexpr(NARROW)
# Where a sweep of 16-bit rows on Hopper beat the general rule: (over, up to) values a row, then rows and warps a tile.
_SWEPT_CENTRED = {
    (128, 256): (16, 4),
    (256, 512): (2, 2),
    (768, 1024): (2, 4),
    (1536, 2048): (1, 4),
    (3072, 4096): (2, 8),
    (5120, 6144): (2, 8),
}
_SWEPT_UNCENTRED = {(256, 512): (2, 1), (1024, 1536): (1, 1), (2048, 3072): (1, 4), (3072, 4096): (2, 8)}


@functools.cache
def choose_tiling(cols: int, itemsize: int, centred: bool) -> Tiling:
    """The forward kernel's tiling for rows of this width."""
    for (over, up_to), (rows, warps) in (_SWEPT_CENTRED if centred else _SWEPT_UNCENTRED).items():
        if itemsize == 2 and over < cols <= up_to:
            return Tiling(rows=rows, cols=power_of_two(cols), warps=warps)
    return whole_row_tiling(cols, itemsize, reductions=2 if centred else 1)


# The width is a constant of each kernel, so that loads are as wide as the rows' alignment allows.
@triton.jit(do_not_specialize=["sample_rows"])
def whole_rows(
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    sample_rows: tl.int64,
    eps: float,
    COLS: tl.constexpr,
    CENTRED: tl.constexpr,
    MODULATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """No tile spans two samples, so that it has one weight. Without AdaLN, all rows are one sample."""
    tile, start, first_col = tl.program_id(0), 0, 0
    if MODULATED:
        tiles = tl.cdiv(sample_rows, TILE_ROWS).to(tl.int32)
        sample = (tile // tiles).to(tl.int64)
        tile, start, first_col = tile % tiles, sample * sample_rows, sample * COLS
    row, end = start + tile.to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None], start + sample_rows
    col = tl.arange(0, TILE_COLS)[None, :]
    inside = (row < end) & (col < COLS)
    values, mean = load_input(x, residual, total, row * COLS + col, inside, "").to(tl.float32), 0.0
    if CENTRED:
        mean = tl.sum(values, 1, keep_dims=True) * (1 / COLS)
        values = tl.where(col < COLS, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1 / COLS) + eps)
    save_statistics(means, scales, row, mean, scale, row < end)
    # A narrow weight is cheaper to load once and hand round than to load for each row.
    at = first_col + (like_tile(col, TILE_ROWS, COLS) if TILE_COLS > _NARROW else col)
    tl.store(y + row * COLS + col, affine(values * scale, weight, bias, at, col < COLS, MODULATED), inside)


@triton.jit(do_not_specialize=["sample_rows"])
def long_rows(
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    pairs: tl.tensor,
    sample_rows: tl.int64,
    eps: float,
    CENTRED: tl.constexpr,
    MODULATED: tl.constexpr,
    COLS: tl.constexpr,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
    KEPT: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    FINISHES: tl.constexpr,
) -> None:
    """A part's pair is its mean, or 0, and its sum of squares about that. They are joined as Chan et al. do."""
    row, part = own_part(PARTS)
    first, first_col = row * COLS, vector_start(row, sample_rows, COLS, MODULATED)
    kept_col, kept_inside = columns(part, 0, KEPT, SPAN, COLS)
    kept = load_input(x, residual, total, first + kept_col, kept_inside, "evict_first")
    kept_at = first_col + like_tile(kept_col, 1, COLS)
    if SPAN <= KEPT:  # The rows are few, so these are in no cache yet, and there are registers to spare.
        gain = affine(1.0, weight, None, kept_at, kept_inside, MODULATED)
        offset = affine(0.0, None, bias, kept_at, kept_inside, MODULATED)
    mailbox = prepare_exchange(pairs, PARTS)
    size = _size(part, SPAN, COLS)
    # Sums are taken about the kept values' mean, so that a large common offset does not cancel the variance.
    centre = tl.zeros([], tl.float32)
    if CENTRED:
        centre = tl.sum(widened_anew(kept, "centre")) / tl.maximum(tl.minimum(size, KEPT), 1)
    sums, squares = tl.zeros([THREADS], tl.float32), tl.zeros([THREADS], tl.float32)
    for start in range(KEPT, SPAN, TILE):
        col, inside = columns(part, start, TILE, SPAN, COLS)
        values = load_input(x, residual, total, first + col, inside, "evict_last").to(tl.float32)
        values = by_thread(tl.where(inside, values - centre, 0.0) if CENTRED else values, THREADS, COLS, x)
        sums += tl.sum(values, 1)
        squares += tl.sum(values * values, 1)
    apart = tl.where(kept_inside, kept.to(tl.float32) - centre, 0.0) if CENTRED else kept.to(tl.float32)
    square = tl.sum(squares + tl.sum(by_thread(apart * apart, THREADS, COLS, x), 1))
    if CENTRED and SPAN > KEPT:
        shift = tl.sum(sums) / tl.maximum(size, 1)
        centre, square = centre + shift, tl.maximum(square - size * shift * shift, 0.0)
    centres, squares = exchange(mailbox, pairs, centre, square, PARTS, FINISHES)
    if FINISHES:
        mean = 0.0
        if CENTRED:
            sizes = _size(tl.arange(0, PARTS), SPAN, COLS)
            mean = tl.sum(centres * sizes) / COLS
            squares += sizes * (centres - mean) * (centres - mean)
        scale = tl.rsqrt(tl.sum(squares) / COLS + eps)
        save_statistics(means, scales, row, mean, scale, part == 0)
        normal = (widened_anew(kept, "finish") - mean) * scale
        if SPAN <= KEPT:
            scaled = normal * gain + offset
        else:
            scaled = affine(normal, weight, bias, kept_at, kept_inside, MODULATED)
        tl.store(y + first + kept_col, scaled, kept_inside)
        if residual is not None:
            tl.debug_barrier()  # A thread may read a part of the sum that another stored.
            x = total
        # Backwards, since the end is likeliest still to be in a cache.
        for done in range(0, SPAN - KEPT, TILE):
            col, inside = columns(part, KEPT + (SPAN - KEPT - 1) // TILE * TILE - done, TILE, SPAN, COLS)
            values = tl.load(x + first + col, inside, eviction_policy="evict_first").to(tl.float32)
            at = first_col + like_tile(col, 1, COLS)
            tl.store(y + first + col, affine((values - mean) * scale, weight, bias, at, inside, MODULATED), inside)


@triton.jit
def _size(part: tl.tensor, SPAN: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(COLS - part * SPAN, 0), SPAN).to(tl.float32)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    means: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Gives the norm; or with a residual, the norm of x + residual and that sum.

    x is [rows, cols]; or for AdaLN [batch, rows, cols], with each sample's scale and shift as `weight` and `bias`.
    Fills `means` and `scales`, where given, with each row's mean and 1 / √(variance + eps).
    """
    samples, rows, cols = sizes_of(x)
    y, total, modulated = torch.empty_like(x), None if residual is None else torch.empty_like(x), x.ndim == 3
    tensors = (x, residual, total, weight, bias, y, means, scales)
    if cols > _WIDEST_TILE:
        launch_in_parts(long_rows, "centred" if centred else "uncentred", tensors, (rows, eps), (centred, modulated))
    else:
        tile = choose_tiling(cols, x.itemsize, centred)
        constants = (cols, centred, modulated, tile.rows, tile.cols)
        launch(whole_rows, samples * ceil_div(rows, tile.rows), tensors, (rows, eps), constants, tile.warps)
    return y if total is None else (y, total)


def sizes_of(x: Tensor) -> tuple[int, ...]:
    """The samples, the rows of each and the columns. A matrix is one sample."""
    return x.shape if x.ndim == 3 else (1, *x.shape)
