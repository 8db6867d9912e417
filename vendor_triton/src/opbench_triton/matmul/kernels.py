"""The product kernel, and the two small ones that run before and after it."""

import triton
import triton.language as tl

from opbench_triton.matmul.formats import BLOCK, decode_mx

OUT_MULTIPLE = 8
"""The rows of `out` are padded to a multiple of this many values, so that stores are 16 bytes wide."""
_OUT_MULTIPLE = tl.constexpr(OUT_MULTIPLE)
_BAND = tl.constexpr(8)
"""Tiles go down bands of this many row tiles, so that those in flight share operands in L2."""


@triton.jit
def list_row_tiles(
    offsets: tl.tensor, table: tl.tensor, experts: int, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Writes the number of row tiles, then for each its expert, first row and group's end. One program an expert."""
    expert, each = tl.program_id(0), tl.arange(0, EXPERTS)
    ends = tl.load(offsets + each, mask=each < expert, other=0)
    starts = tl.load(offsets + each - 1, mask=(each > 0) & (each < expert), other=0)
    earlier = tl.sum(tl.cdiv(ends - starts, ROWS))
    start, end = tl.load(offsets + expert - 1, mask=expert > 0, other=0), tl.load(offsets + expert)
    count = tl.cdiv(end - start, ROWS)
    for first in range(0, count, 128):
        tiles = first + tl.arange(0, 128)
        entries = table + 1 + 3 * (earlier + tiles)
        tl.store(entries, expert, mask=tiles < count)
        tl.store(entries + 1, start + tiles * ROWS, mask=tiles < count)
        tl.store(entries + 2, end, mask=tiles < count)
    if expert == experts - 1:
        tl.store(table, earlier + count)


@triton.jit
def locate(
    tile: int,
    table: tl.tensor,
    row_tiles: int,
    row_count: int,
    col_count: int,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tuple[int, int, int, int, int]:
    """A tile's split of the reduction, expert, first row, the end of its group's rows, and its first column."""
    col_tiles = tl.cdiv(col_count, COLS)
    split, tile = tile // (row_tiles * col_tiles), tile % (row_tiles * col_tiles)
    top, within = tile // (_BAND * col_tiles) * _BAND, tile % (_BAND * col_tiles)
    height = tl.minimum(row_tiles - top, _BAND)
    row_tile, col = top + within % height, within // height * COLS
    if table is None:
        expert, row, end = 0, row_tile * ROWS, row_count
    else:
        entry = table + 1 + 3 * row_tile
        expert, row, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return split, expert, row, end, col


@triton.jit
def load_tile(
    source: tl.tensor,
    layer: int,
    top: int,
    left: int,
    height: int,
    width: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A tile from a stack of [height, width] matrices, with zeros past their edges."""
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([layer, top, left]).reshape(HEIGHT, WIDTH)
    else:
        rows, cols = top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]
        at = (tl.cast(layer, tl.int64) * height + rows) * width + cols
        tile = tl.load(source + at, mask=(rows < height) & (cols < width), other=0.0)
    return tile


@triton.jit
def _store(
    out: tl.tensor, tile: tl.tensor, split: int, row: int, end: int, col: int, row_count: int, width: int
) -> None:
    if isinstance(out, tl.tensor_descriptor):
        # In halves, whose smaller buffer leaves shared memory for one more stage of loads.
        ROWS: tl.constexpr = tile.shape[0]
        HALF: tl.constexpr = tile.shape[1] // 2
        first, second = tile.to(out.dtype).reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        out.store([split, row, col], first.reshape(1, ROWS, HALF))
        out.store([split, row, col + HALF], second.reshape(1, ROWS, HALF))
    else:
        rows, cols = row + tl.arange(0, tile.shape[0])[:, None], col + tl.arange(0, tile.shape[1])[None, :]
        at = (tl.cast(split, tl.int64) * row_count + rows) * width + cols
        tl.store(out + at, tile, (rows < end) & (cols < width))


@triton.jit(do_not_specialize=["row_count", "splits", "steps"])
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_scale: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    row_count: int,
    col_count: int,
    depth: int,
    weight_width: int,
    splits: int,
    steps: int,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    SUM: tl.constexpr,
    PACKING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program takes tiles in turn. `x`, `weight` and `out` are pointers or tensor descriptors.

    `table` comes from `list_row_tiles` for a grouped product. `PACKING` is the values a byte of an MX weight, else 0.
    With `OVERLAP`, the next tile's loads start before this one's result is stored.
    """
    row_tiles = tl.cdiv(row_count, ROWS) if table is None else tl.load(table)
    tiles = row_tiles * tl.cdiv(col_count, COLS) * splits
    tl.assume(steps > 0)
    # The stores count tiles for themselves: sharing `tile` would tie them to the loads, which run stages ahead.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=OVERLAP):
        split, expert, row, end, col = locate(tile, table, row_tiles, row_count, col_count, ROWS, COLS)
        total = tl.zeros((COLS, ROWS) if PACKING else (ROWS, COLS), SUM)
        for step in range(steps):
            at = (split * steps + step) * DEPTH
            left = load_tile(x, 0, row, at, row_count, depth, ROWS, DEPTH)
            if PACKING:
                values = load_tile(weight, expert, col, at // PACKING, col_count, weight_width, COLS, DEPTH // PACKING)
                scales = load_tile(
                    weight_scale, expert, col, at // BLOCK, col_count, depth // BLOCK, COLS, DEPTH // BLOCK
                )
                # The transposed product, since only its left operand can reach the tensor cores from registers.
                left, right = decode_mx(values, scales), left.T
            elif TRANSPOSED:
                right = load_tile(weight, expert, col, at, col_count, weight_width, COLS, DEPTH).T
            else:
                right = load_tile(weight, expert, at, col, depth, weight_width, DEPTH, COLS)
            total = tl.dot(left, right, total, input_precision="ieee", out_dtype=SUM)
        finished += tl.num_programs(0)
        split, expert, row, end, col = locate(finished, table, row_tiles, row_count, col_count, ROWS, COLS)
        result = (total.T if PACKING else total).to(tl.float32)
        if x_scale is not None and weight_scale is not None:
            rows, cols = row + tl.arange(0, ROWS), col + tl.arange(0, COLS)
            result *= tl.load(x_scale + rows, mask=rows < end)[:, None]
            result *= tl.load(weight_scale + tl.cast(expert, tl.int64) * col_count + cols, mask=cols < col_count)[
                None, :
            ]
        if bias is not None:  # Of the splits of a reduction, the first adds it.
            places = col + tl.arange(0, COLS)
            own = bias + tl.cast(expert, tl.int64) * col_count + places
            result += tl.load(own, mask=(places < col_count) & (split == 0), other=0.0).to(tl.float32)[None, :]
        _store(out, result, split, row, end, col, row_count, tl.cdiv(col_count, _OUT_MULTIPLE) * _OUT_MULTIPLE)


@triton.jit(do_not_specialize=["splits"])
def add_splits(
    parts: tl.tensor, out: tl.tensor, count: int, splits: int, SPLITS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """A pass of its own, not atomics, so that every call gives the same bits."""
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    each = tl.arange(0, SPLITS).to(tl.int64)[:, None]
    values = tl.load(parts + each * count + at[None, :], mask=(each < splits) & (at < count)[None, :], other=0.0)
    tl.store(out + at, tl.sum(values, 0), at < count)
