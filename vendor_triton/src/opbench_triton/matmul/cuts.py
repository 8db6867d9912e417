"""Lays a tile out for the kernel in `hopper`, and makes its launch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from triton.experimental.gluon import language as gl

from opbench_triton.binding import View
from opbench_triton.launching import Launch
from opbench_triton.matmul.hopper import multiply_in_groups
from opbench_triton.matmul.plans import Gpu, ProductPlan
from opbench_triton.tiling import ceil_div, power_of_two

_WIDEST_CHUNK = 64
_BARRIER_BYTES = 1024


class Cut(NamedTuple):
    """The kernel's constants."""

    rows: int
    cols: int
    depth: int
    stages: int
    groups: int
    share: int
    """Each warpgroup's rows of `left`."""
    first: int
    second: int
    """The widths of the two pieces of `right`. The second may be 0."""
    chunk: int
    """The width that is stored at a time."""
    swapped: bool
    left_along_rows: bool
    right_along_rows: bool
    """Whether the sum runs along the operand's rows in memory."""
    has_bias: bool


def launch_in_groups(
    gpu: Gpu, plan: ProductPlan, x: View, weight: View, out: View, *, transposed: bool, has_bias: bool
) -> Callable[..., None]:
    """The launch of a dense product, which takes the tensors of `kernels.multiply`. The views' blocks are not read."""
    tile, splits = plan
    (_, rows, depth), cols, out_itemsize = x.shape, weight.shape[1 if transposed else 2], 2 if splits == 1 else 4
    height, width = (tile.cols, tile.rows) if tile.swapped else (tile.rows, tile.cols)
    step, share, first = tile.depth_bytes // 2, height // tile.groups, power_of_two(width + 1) // 2
    room = gpu.shared_bytes - _BARRIER_BYTES - tile.stages * (height + width) * tile.depth_bytes
    chunk = min(width - first or first, _WIDEST_CHUNK, power_of_two(room // (2 * height * out_itemsize) + 1) // 2)
    along_rows = (transposed, True) if tile.swapped else (True, transposed)
    pieces = (share, first, width - first, chunk)
    cut = Cut(tile.rows, tile.cols, step, tile.stages, tile.groups, *pieces, tile.swapped, *along_rows, has_bias)

    def operand(view: View, length: int, is_along_rows: bool) -> View:
        return _laid_out(view.shape[1:], view.strides[1:], (length, step) if is_along_rows else (step, length), 2)

    left, right = (weight, x) if tile.swapped else (x, weight)
    views = (
        operand(left, share, cut.left_along_rows),
        operand(right, first, cut.right_along_rows),
        operand(right, cut.second or first, cut.right_along_rows),
        _laid_out(out.shape, out.strides, (1, chunk, share) if tile.swapped else (1, share, chunk), out_itemsize),
    )
    tiles = ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols) * splits
    sizes = (rows, cols, tiles, ceil_div(ceil_div(depth, step), splits))
    launch = Launch(multiply_in_groups, min(tiles, gpu.processors), sizes, (cut,), views=views)

    def multiply(x: Tensor, weight: Tensor, out: Tensor, _x: None, _weight: None, bias: Tensor | None, _: None) -> None:
        left, right = (weight, x) if cut.swapped else (x, weight)
        launch(left, right, right, out, out if bias is None else bias)

    return multiply


def _laid_out(shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...], itemsize: int) -> View:
    layout = gl.NVMMASharedLayout.get_default_for(list(block), gl.float16 if itemsize == 2 else gl.float32)
    return View(shape, strides, block, layout)
