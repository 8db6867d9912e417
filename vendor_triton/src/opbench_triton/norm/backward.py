"""The backward pass. With n the normalised row and g = dy · weight, dx = (g − mean(g) − n · mean(g · n)) · scale.

A persistent grid writes dx and keeps its share of the weight's and bias's gradients in registers. A small second
kernel adds the shares up, in a fixed order.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from opbench_triton.chunks import CHUNK, chunks_of_row, store_pair, sum_pairs
from opbench_triton.launching import launch
from opbench_triton.norm.forward import sizes_of
from opbench_triton.norm.steps import like_tile, times_weight, vector_start
from opbench_triton.tiling import NARROW, Tiling, ceil_div, clamp, multiprocessors, power_of_two, shared_memory

_WIDEST_TILE = 8192
_TALLEST_TILE = 256
_TILE_BYTES = 16384  # Of all the programs on a multiprocessor together.
_BYTES_IN_FLIGHT = 65536  # What a multiprocessor needs on its way to hide the latency of memory.
_SHARED_RESERVE = 16384


@functools.cache
def choose_tiling(cols: int, itemsize: int, biased: bool, matrices: int, device: torch.device) -> Tiling:
    """The backward kernel's tiling, where it reads so many matrices.

    Eight warps a multiprocessor, with much to do each: more would spend longer exchanging their sums.
    """
    width, room = power_of_two(cols), shared_memory(device) - _SHARED_RESERVE
    # Without a bias's gradient or a third matrix to keep, the registers hold a row twice as long.
    if width > _WIDEST_TILE and (biased or matrices > 2 or width > 2 * _WIDEST_TILE or 4 * width * itemsize > room):
        width = _WIDEST_TILE // 2
    residents = _residents(cols, itemsize)
    rows = 1 if cols > width else clamp(_TILE_BYTES // (residents * width * itemsize), 1, _TALLEST_TILE)
    # Each stage after the first holds a tile of each matrix in shared memory.
    stage = matrices * residents * rows * itemsize
    wanted, fitting = 1 + ceil_div(_BYTES_IN_FLIGHT, stage * min(cols, width)), 1 + room // (stage * width)
    return Tiling(rows, width, warps=8 // residents, stages=min(clamp(wanted, 3, 5), fitting), residents=residents)


def _residents(cols: int, itemsize: int) -> int:
    """The programs that share the eight warps. A short row, above all one read in small pieces, wants few of them."""
    row_bytes = cols * itemsize
    if row_bytes > 4096:
        return 1
    return 4 if row_bytes % 16 else 2 if cols > NARROW else 1


@triton.jit(do_not_specialize=["sample_rows", "sample_shares"])
def gradients(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    projections: tl.tensor,
    dtotal: tl.tensor,
    dx: tl.tensor,
    shares: tl.tensor,
    sample_rows: tl.int64,
    sample_shares: tl.int32,
    COLS: tl.constexpr,
    MODULATED: tl.constexpr,
    BIASED: tl.constexpr,
    CHUNKED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program keeps to one sample. Without AdaLN, all rows are one sample.

    Where a tile is narrower than a row, `projections` holds mean(g · n) and mean(g): of each row, or in parts if it is
    `CHUNKED`. `dtotal` is the gradient that reaches x by the residual stream.
    """
    col_tiles: tl.constexpr = (COLS + TILE_COLS - 1) // TILE_COLS
    share = tl.program_id(0) // col_tiles
    col = tl.program_id(0) % col_tiles * TILE_COLS + tl.arange(0, TILE_COLS)[None, :]
    start, end = share.to(tl.int64) * TILE_ROWS, sample_rows
    if MODULATED:
        sample = (share // sample_shares).to(tl.int64)
        start, end = sample * sample_rows + share % sample_shares * TILE_ROWS, (sample + 1) * sample_rows
        weight += sample * COLS
    if weight is not None:
        weights = tl.load(weight + like_tile(col, TILE_ROWS, COLS), col < COLS, other=0.0)
    dweight, dbias = tl.zeros([TILE_ROWS, TILE_COLS], tl.float32), tl.zeros([TILE_ROWS, TILE_COLS], tl.float32)
    for first in tl.range(start, end, sample_shares * TILE_ROWS, num_stages=STAGES):
        row = first + tl.arange(0, TILE_ROWS)[:, None]
        inside = (row < end) & (col < COLS)
        normal = tl.load(x + row * COLS + col, inside, other=0.0).to(tl.float32)
        incoming = tl.load(dy + row * COLS + col, inside, other=0.0).to(tl.float32)
        scale = tl.load(scales + row, row < end, other=0.0)
        if means is not None:
            normal -= tl.load(means + row, row < end, other=0.0)
        normal *= scale
        dweight += incoming * normal
        dbias += incoming
        weighted = incoming if weight is None else times_weight(incoming, weights, MODULATED)
        if CHUNKED:
            along, level = sum_pairs(projections, first, COLS)
        elif projections is not None:
            along, level = tl.load(projections + 2 * row, row < end), tl.load(projections + 2 * row + 1, row < end)
        elif means is not None:
            # Joined, the two sums share one exchange between warps.
            along, level = tl.split(tl.sum(tl.join(weighted * normal, weighted), 1, keep_dims=True) * (1 / COLS))
        else:
            along, level = tl.sum(weighted * normal, 1, keep_dims=True) * (1 / COLS), 0.0
        gradient = (weighted - level - normal * along) * scale
        if dtotal is not None:
            gradient += tl.load(dtotal + row * COLS + col, inside, other=0.0).to(tl.float32)
        tl.store(dx + row * COLS + col, gradient, inside)
    if shares is not None:
        shares += share.to(tl.int64) * COLS + col
        tl.store(shares, tl.sum(dweight, 0, keep_dims=True), col < COLS)
        if BIASED:
            shares += (tl.num_programs(0) // col_tiles).to(tl.int64) * COLS
            tl.store(shares, tl.sum(dbias, 0, keep_dims=True), col < COLS)


@triton.jit(do_not_specialize=["sample_rows"])
def project_long_rows(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    projections: tl.tensor,
    sample_rows: tl.int64,
    COLS: tl.constexpr,
    MODULATED: tl.constexpr,
    SPAN: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """A program takes `SPAN` columns: a row, or a chunk of one."""
    parts: tl.constexpr = (COLS + SPAN - 1) // SPAN
    row = (tl.program_id(0) // parts).to(tl.int64)
    mean = 0.0 if means is None else tl.load(means + row)
    along, level = tl.zeros([TILE_COLS], tl.float32), tl.zeros([TILE_COLS], tl.float32)
    for start in range(0, SPAN, TILE_COLS):
        col = tl.program_id(0) % parts * SPAN + start + tl.arange(0, TILE_COLS)
        weighted = tl.load(dy + row * COLS + col, col < COLS, other=0.0).to(tl.float32)
        if weight is not None:
            weights = tl.load(weight + vector_start(row, sample_rows, COLS, MODULATED) + col, col < COLS, other=0.0)
            weighted = times_weight(weighted, weights, MODULATED)
        along += weighted * (tl.load(x + row * COLS + col, col < COLS, other=0.0).to(tl.float32) - mean)
        level += weighted
    store_pair(
        projections, tl.sum(along) * tl.load(scales + row) / COLS, 0.0 if means is None else tl.sum(level) / COLS
    )


@triton.jit(do_not_specialize=["count"])
def add_shares(
    shares: tl.tensor,
    totals: tl.tensor,
    count: tl.int32,
    COLS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
) -> None:
    """Sums [vectors, count, COLS] over its middle axis, which one tile covers."""
    col_tiles: tl.constexpr = (COLS + TILE_COLS - 1) // TILE_COLS
    vector = (tl.program_id(0) // col_tiles).to(tl.int64)
    col = tl.program_id(0) % col_tiles * TILE_COLS + tl.arange(0, TILE_COLS)
    share = tl.arange(0, TILE_ROWS)[:, None]
    values = tl.load(shares + (vector * count + share) * COLS + col, (share < count) & (col < COLS), other=0.0)
    tl.store(totals + vector * COLS + col, tl.sum(values, 0), col < COLS)


def backward(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    means: Tensor | None,
    scales: Tensor,
    biased: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, and of the weight and the bias where there are any. x is what was normalised."""
    samples, rows, cols = sizes_of(x)
    tile = choose_tiling(cols, x.itemsize, biased, 2 if dtotal is None else 3, x.device)
    col_tiles, modulated, dx = ceil_div(cols, tile.cols), x.ndim == 3, torch.empty_like(x)
    most_shares = max(multiprocessors(x.device) * tile.residents // (col_tiles * max(samples, 1)), 1)
    count = clamp(ceil_div(rows, tile.rows), 1, most_shares)
    saved, projections, chunks = (dy, x, weight, means, scales), None, chunks_of_row(samples * rows, cols, x.device)
    if col_tiles > 1:
        programs, spans = samples * rows * (chunks or 1), (CHUNK.value,) * 2 if chunks else (cols, tile.cols)
        projections = scales.new_empty(programs, 2)
        launch(project_long_rows, programs, (*saved, projections), (rows,), (cols, modulated, *spans), tile.warps)
    vectors = 2 if biased else 1
    shares = None if weight is None else scales.new_empty(vectors * samples, count, cols)
    tensors = (*saved, projections, dtotal, dx, shares)
    constants = (cols, modulated, biased, chunks > 0, tile.rows, tile.cols, tile.stages)
    launch(gradients, samples * count * col_tiles, tensors, (rows, count), constants, tile.warps)
    if weight is None:
        return dx, None, None
    totals, height = weight.new_empty(vectors, *weight.shape), power_of_two(most_shares)
    width = clamp(power_of_two(samples * cols // (2 * multiprocessors(x.device))), 8, max(8192 // height, 8))
    launch(add_shares, vectors * samples * ceil_div(cols, width), (shares, totals), (count,), (cols, height, width), 8)
    return dx, totals[0], totals[1] if biased else None
