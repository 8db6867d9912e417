"""The dense product of 16-bit floats on Hopper, in Gluon: one warp loads, and up to three warpgroups multiply.

In `kernels.multiply` the same warps do both, and the tensor cores idle meanwhile unless a step is long. Without that
cost, small tiles pay too, and so do sides made of two powers of two, such as 192. Those fill the last wave better.

A tile is `left @ right`. The warpgroups share out the rows of `left`, and each reads both pieces of `right`. With
`SWAPPED`, `left` is the weight and the tile is transposed, so that it is the rows of `x` that come in pieces.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from opbench_triton.matmul.kernels import locate

_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Renamed in Triton 3.7.


@gluon.jit
def _start(first: int, offset: int, length: gl.constexpr, row_count: int, IS_X: gl.constexpr) -> int:
    """Where a piece of a tile starts. Rows overlap earlier ones, and do not pass the end, where TMA is slow."""
    return gl.minimum(first + offset, gl.maximum(row_count - length, 0)) if IS_X else first + offset


@gluon.jit
def _place(tile: int, sizes: gl.tuple, C: gl.constexpr) -> tuple[int, int, int]:
    """A tile's split of the reduction, and where it starts in `left` and in `right`."""
    split, _, row, _, col = locate(tile, None, gl.cdiv(sizes[0], C.rows), sizes[0], sizes[1], C.rows, C.cols)
    return split, col if C.swapped else row, row if C.swapped else col


@gluon.jit
def _copy(
    source: tma.tensor_descriptor,
    start: int,
    at: int,
    loaded: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    ALONG_ROWS: gl.constexpr,
) -> None:
    tma.async_copy_global_to_shared(source, [start, at] if ALONG_ROWS else [at, start], loaded, buffer)


@gluon.jit
def _load(
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    more: tma.tensor_descriptor,
    shared: gl.tuple,
    sizes: gl.tuple,
    C: gl.constexpr,
) -> None:
    lefts, rights, mores, loaded, free = shared
    row_count, _, tiles, steps = sizes
    GROUPS: gl.constexpr = C.groups
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        split, top, first = _place(tile, sizes, C)
        for step in range(steps):
            slot, at = count % C.stages, (split * steps + step) * C.depth
            mbarrier.wait(free.index(slot), count // C.stages & 1 ^ 1)
            done = loaded.index(slot)
            mbarrier.expect(done, (C.rows + C.cols) * C.depth * 2)
            for group in gl.static_range(GROUPS):
                start = _start(top, group * C.share, C.share, row_count, not C.swapped)
                _copy(left, start, at, done, lefts.index(slot * C.groups + group), C.left_along_rows)
            start = _start(first, 0, C.first, row_count, C.swapped)
            _copy(right, start, at, done, rights.index(slot), C.right_along_rows)
            if C.second:
                start = _start(first, C.first, C.second, row_count, C.swapped)
                _copy(more, start, at, done, mores.index(slot), C.right_along_rows)
            count += 1


@gluon.jit
def _zeros(HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros((HEIGHT, WIDTH), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))


@gluon.jit
def _add_product(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, total: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    left = left if C.left_along_rows else left.permute((1, 0))
    return hopper.warpgroup_mma(left, right.permute((1, 0)) if C.right_along_rows else right, total, is_async=True)


@gluon.jit
def _store(
    out: tma.tensor_descriptor,
    buffers: gl.shared_memory_descriptor,
    piece: gl.tensor,
    at: gl.tuple,
    DONE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Stores a piece in chunks, through two buffers in turn. `DONE` chunks of the tile came before it."""
    split, top, first = at
    HALF: gl.constexpr = piece.shape[1] // 2
    if piece.shape[1] > C.chunk:
        former, latter = piece.reshape(piece.shape[0], 2, HALF).permute(0, 2, 1).split()
        _store(out, buffers, former, at, DONE, C)
        _store(out, buffers, latter, (split, top, first + HALF), DONE + HALF // C.chunk, C)
    else:
        buffer = buffers.index(DONE % 2)
        tma.store_wait(1 if DONE else 0)
        _barrier()
        buffer.reshape([buffer.shape[1], buffer.shape[2]]).store(piece.permute(1, 0) if C.swapped else piece)
        hopper.fence_async_shared()
        _barrier()
        tma.async_copy_shared_to_global(out, [split, first, top] if C.swapped else [split, top, first], buffer)


@gluon.jit
def _finish(
    results: gl.tuple,
    total: gl.tensor,
    split: int,
    top: int,
    first: int,
    sizes: gl.tuple,
    OFFSET: gl.constexpr,
    C: gl.constexpr,
) -> None:
    out, buffers, bias = results
    first = _start(first, OFFSET, total.shape[1], sizes[0], C.swapped)
    if C.has_bias:  # Of the splits of a reduction, the first adds it.
        ROWS: gl.constexpr = 1 if C.swapped else 0
        cols = gl.arange(0, total.shape[1 - ROWS], gl.SliceLayout(ROWS, total.type.layout))
        cols += top if C.swapped else first
        total += gl.load(bias + cols, (cols < sizes[1]) & (split == 0), 0.0).to(gl.float32).expand_dims(ROWS)
    _store(out, buffers, total.to(out.dtype), (split, top, first), OFFSET // C.chunk, C)


@gluon.jit
def _sum(
    out: tma.tensor_descriptor, bias: gl.tensor, shared: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    lefts, rights, mores, loaded, free = shared
    row_count, _, tiles, steps = sizes
    results = (out, gl.allocate_shared_memory(out.dtype, [2] + out.block_shape, out.layout), bias)  # noqa: RUF005
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        total, more = _zeros(C.share, C.first), _zeros(C.share, C.second or 8)
        for step in range(steps):
            slot = count % C.stages
            mbarrier.wait(loaded.index(slot), count // C.stages & 1)
            left = lefts.index(slot * C.groups + GROUP)
            running = _add_product(left, rights.index(slot), total, C)
            if C.second:
                total, more = hopper.warpgroup_mma_wait(2, (running, _add_product(left, mores.index(slot), more, C)))
            else:
                total = hopper.warpgroup_mma_wait(1, (running,))
            _barrier()  # The step before has now ended in all four warps.
            mbarrier.arrive(free.index((count + C.stages - 1) % C.stages), pred=step > 0)
            count += 1
        if C.second:
            total, more = hopper.warpgroup_mma_wait(0, (total, more))
        else:
            total = hopper.warpgroup_mma_wait(0, (total,))
        _barrier()
        mbarrier.arrive(free.index((count - 1) % C.stages))
        split, top, first = _place(tile, sizes, C)
        top = _start(top, GROUP * C.share, C.share, row_count, not C.swapped)
        _finish(results, total, split, top, first, sizes, 0, C)
        if C.second:
            _finish(results, more, split, top, first, sizes, C.first, C)
    tma.store_wait(0)
    results[1]._keep_alive()


@gluon.jit
def _buffers(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(barriers.index(slot), ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["row_count", "col_count", "tiles", "steps"])
def multiply_in_groups(
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    more: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    bias: gl.tensor,
    row_count: int,
    col_count: int,
    tiles: int,
    steps: int,
    C: gl.constexpr,
) -> None:
    """Each program takes tiles in turn. `more` describes the second piece of `right`, and `C` is a `cuts.Cut`."""
    rights = _buffers(right, C.stages)
    # What is absent, here or as `more` or `bias`, has a stand-in that is never read.
    mores = _buffers(more, C.stages) if C.second else rights
    shared = (_buffers(left, C.stages * C.groups), rights, mores, _barriers(C.stages, 1), _barriers(C.stages, C.groups))
    hopper.fence_async_shared()
    sizes = (row_count, col_count, tiles, steps)
    if C.groups == 1:
        gl.warp_specialize(
            [(_sum, (out, bias, shared, sizes, 0, C)), (_load, (left, right, more, shared, sizes, C))], [1], [40]
        )
    elif C.groups == 2:
        gl.warp_specialize(
            [
                (_sum, (out, bias, shared, sizes, 0, C)),
                (_sum, (out, bias, shared, sizes, 1, C)),
                (_load, (left, right, more, shared, sizes, C)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_sum, (out, bias, shared, sizes, 0, C)),
                (_sum, (out, bias, shared, sizes, 1, C)),
                (_sum, (out, bias, shared, sizes, 2, C)),
                (_load, (left, right, more, shared, sizes, C)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
