"""Chooses a kernel and a tile for a product, and launches it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbench import Case, Unsupported
from opbench.sdk import packed
from opbench_ops_matmul.tiers import LONGEST_FAST_SUM, tier_of
from opbench_tilelang.compiling import compile_kernel
from opbench_tilelang.matmul import kernels
from opbench_tilelang.matmul.kernels import Tile

_AMPERE, _HOPPER = (8, 0), (9, 0)
_TMA_ALIGNMENT = 16
_LONGEST_SIDE = 2**22

PORTABLE_TILE = Tile(128, 128, 64, stages=4, threads=128)
HOPPER_TILES = {
    Tile(64, 64, 256, stages=6, threads=128): 0.15,
    Tile(64, 128, 256, stages=4, threads=128): 0.225,
    Tile(128, 128, 128, stages=6, threads=128): 0.38,
    Tile(128, 192, 128, stages=4, threads=256): 0.5,
    Tile(128, 256, 128, stages=4, threads=256, pieces=2): 0.66,
}
"""Each with the microseconds that it takes on an H200 for 128 bytes of depth."""


def build(case: Case) -> Callable[..., Tensor]:
    """The product for a case on its own GPU."""
    gpu = torch.cuda.get_device_properties(case.device)
    return build_for(case, (gpu.major, gpu.minor), gpu.multi_processor_count)


def build_for(case: Case, capability: tuple[int, int], processors: int) -> Callable[..., Tensor]:
    """The product for a case on a GPU of this capability and number of multiprocessors."""
    format, (rows, depth, cols) = tier_of(case).format, (case[name] for name in "MKN")
    if tier_of(case).is_mx or case["dtype"] not in ("bf16", "fp16"):
        raise Unsupported("runs bf16, fp16, W8A8 and W8A8_FP8 only")
    if capability < _AMPERE:
        raise Unsupported("needs compute capability 8.0 or newer")
    if max(rows, depth, cols) > _LONGEST_SIDE:
        raise Unsupported(f"M, K and N must be at most {_LONGEST_SIDE:,}")
    if not rows * depth * cols:
        return lambda x, **_: x.new_zeros((rows, cols), dtype=case.dtype)
    aligned = depth * (1 if format else 2) % _TMA_ALIGNMENT == cols * 2 % _TMA_ALIGNMENT == 0
    if format and not (capability == _HOPPER and aligned):
        raise Unsupported(f"{case['quant_algo']} needs a Hopper GPU, with K a multiple of 16 and N a multiple of 8")
    if format == "fp8":
        if depth > LONGEST_FAST_SUM:
            raise Unsupported(
                f"W8A8_FP8 needs K to be at most {LONGEST_FAST_SUM:,}, since it sums in fewer bits than fp32"
            )
        case.record("fast_accumulation", True)
    if capability == _HOPPER and aligned:
        return functools.partial(on_hopper, choose_tile(rows, cols, processors), processors)
    return anywhere


def choose_tile(rows: int, cols: int, processors: int) -> Tile:
    """The Hopper tile that is expected to be fastest for a result of this size."""

    def time(tile: Tile) -> float:
        tiles = -(-rows // tile.rows) * -(-cols // tile.cols)
        return -(-tiles // processors) * HOPPER_TILES[tile]

    return min(HOPPER_TILES, key=time)


def on_hopper(
    tile: Tile,
    programs: int,
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """Launches the Hopper kernel."""
    out = x.new_empty((len(x), weight.shape[1]), dtype=x.dtype if x_scale is None else torch.bfloat16)
    transposed = x.itemsize == 1 or not weight.is_contiguous()
    scales = [None if scale is None else scale.flatten().contiguous() for scale in (x_scale, weight_scale)]
    kernel = _compiled(kernels.hopper, *weight.shape, x.dtype, tile, programs, transposed)
    kernel(packed(x), packed(weight.mT if transposed else weight), out, *scales)
    return out


def anywhere(x: Tensor, weight: Tensor) -> Tensor:
    """Launches the portable kernel."""
    out = x.new_empty((len(x), weight.shape[1]))
    _compiled(kernels.portable, *weight.shape, x.dtype, PORTABLE_TILE)(packed(x), packed(weight), out)
    return out


@functools.cache
def _compiled(kernel: Callable[..., Any], depth: int, cols: int, dtype: torch.dtype, *more: Any) -> Any:
    return compile_kernel(kernel, depth, cols, str(dtype).removeprefix("torch."), *more)
