"""Launches a dense or grouped product of any tier."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from opbench import Case, Unsupported
from opbench.sdk import is_interpreting_triton
from opbench_ops_matmul.grouped import expert_of_each_row
from opbench_ops_matmul.sorted_moe import sorted_moe
from opbench_ops_matmul.tiers import tier_of
from opbench_triton.binding import IS_KNOWN_RELEASE, View
from opbench_triton.launching import Launch, contiguous, is_tracked, planned
from opbench_triton.matmul import formats, kernels, plans
from opbench_triton.matmul.backward import Product
from opbench_triton.matmul.plans import HOPPER, Gpu, ProductPlan, ProductShape
from opbench_triton.tiling import ceil_div, multiprocessors, power_of_two, shared_memory

_AMPERE, _ADA = 80, 89
_SIZES = ("M", "K", "N", "hidden_size", "moe_inter")
_LONGEST_SIDE = 2**30
_MOST_EXPERTS = 4096
_MOST_ROWS_FOR_FUSED_MX = 128
"""Past one tile of rows a weight would be decoded several times, and it pays to write it out in bf16 first."""
_TMA_ALIGNMENT = 16
_ADDED_AT_ONCE = 512
_KINDS: dict[torch.dtype, plans.Kind] = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.float32: "fp32"}


class _Launches(NamedTuple):
    """A product for operands of given sizes and layouts."""

    multiply: Callable[..., None]
    list_row_tiles: Launch | None
    add_splits: Launch | None
    arrange_x: Callable[[Tensor], Tensor] | None
    arrange_weight: Callable[[Tensor], Tensor] | None
    out_shape: tuple[int, int]
    splits: int
    table_size: int


def build(case: Case) -> Callable[..., Tensor]:
    """The product for a case on its own GPU."""
    major, minor = torch.cuda.get_device_capability(case.device) if case.device.type == "cuda" else divmod(HOPPER, 10)
    arch, is_gpu = 10 * major + minor, case.device.type == "cuda" and not is_interpreting_triton()
    runs_groups = arch == HOPPER and is_gpu and IS_KNOWN_RELEASE
    return build_for(case, Gpu(arch, multiprocessors(case.device), shared_memory(case.device), runs_groups))


def build_for(case: Case, gpu: Gpu) -> Callable[..., Tensor]:
    """The product for a case on the given GPU."""
    tier = tier_of(case)
    if gpu.arch < (needed := _ADA if tier.format in ("fp8", "mxfp8") else _AMPERE):
        raise Unsupported(f"{case['quant_algo']} needs sm_{needed} or newer, and this GPU is sm_{gpu.arch}")
    if case["dtype"] == "tf32":
        raise Unsupported("runs bf16, fp16 and fp32, not tf32")
    if max(case.get("num_tokens", 0) * case.get("top_k", 0), *(case.get(name, 0) for name in _SIZES)) > _LONGEST_SIDE:
        raise Unsupported(f"each side of a matrix must be at most {_LONGEST_SIDE:,} long")
    if case.get("experts", 0) > _MOST_EXPERTS:
        raise Unsupported(f"takes at most {_MOST_EXPERTS:,} experts")
    if tier.is_mx:
        case.record("resolved_backend", f"triton ({tier.format} emulated)")
    if tier.format == "fp8":
        case.record("fast_accumulation", True)
    return functools.partial(product if tier.format else _differentiable, gpu)


def build_moe(case: Case) -> Callable[..., Tensor]:
    """The op `moe`, with the grouped product for both of an expert's matrices."""
    return functools.partial(sorted_moe, build(Case({**case, "quant_algo": "NO_QUANT"}, device=case.device)))


def _differentiable(
    gpu: Gpu, x: Tensor, weight: Tensor, offsets: Tensor | None = None, bias: Tensor | None = None, **planning: Any
) -> Tensor:
    if is_tracked(x, weight, bias):
        multiply = functools.partial(product, gpu, **planning)
        return Product.apply(multiply, x, weight, offsets, bias)  # type: ignore[no-any-return, no-untyped-call]
    return product(gpu, x, weight, offsets, bias=bias, **planning)


def product(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    choose: Callable[[ProductShape, Gpu], ProductPlan] = plans.choose,
) -> Tensor:
    """Launches a dense or grouped product. Takes the arguments of either op."""
    if torch.compiler.is_compiling():  # It can trace neither a choice by address nor a kernel in Gluon.
        untraced: Callable[..., Tensor] = torch.compiler.disable(product)
        return untraced(gpu, x, weight, offsets, x_scale, weight_scale, bias, choose)
    rows, cols = x.shape[0], weight.shape[-1]
    if not x.numel() or not cols:
        zeros = x.new_zeros((rows, cols), dtype=x.dtype if weight_scale is None else torch.bfloat16)
        return zeros if bias is None else zeros + (bias if offsets is None else bias[expert_of_each_row(offsets, rows)])
    experts = 0 if offsets is None else len(offsets)
    if is_scaled := weight_scale is not None:
        x, weight, x_scale, weight_scale = _multipliable(x, weight, x_scale, weight_scale, experts)
    key = (
        (choose, gpu, experts, weight_scale is None, bias is None),
        (x.shape, x.stride(), x.dtype, x.data_ptr() % _TMA_ALIGNMENT),
        (weight.shape, weight.stride(), weight.dtype, weight.data_ptr() % _TMA_ALIGNMENT),
    )
    multiply, list_row_tiles, add_splits, arrange_x, arrange_weight, shape, splits, table_size = planned(
        key, _plan, gpu, choose, x, weight, experts, weight_scale is not None, bias is not None
    )
    out = x.new_empty(*shape, dtype=torch.bfloat16) if is_scaled else x.new_empty(*shape)
    parts, table = out.new_empty(splits, *shape, dtype=torch.float32) if add_splits else out, None
    if list_row_tiles and offsets is not None:
        table = offsets.new_empty(table_size, dtype=torch.int32)
        list_row_tiles(offsets.contiguous(), table)
    x, weight = arrange_x(x) if arrange_x else x, arrange_weight(weight) if arrange_weight else weight
    multiply(x, weight, parts, x_scale, weight_scale, contiguous(bias), table)
    if add_splits:
        add_splits(parts, out)
    return out if shape[1] == cols else out[:, :cols].contiguous()


def _multipliable(
    x: Tensor, weight: Tensor, x_scale: Tensor | None, weight_scale: Tensor, experts: int
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """A quantised tier's operands and scales, as the kernel takes them."""
    weight_scale = weight_scale.mT.contiguous()
    if x_scale is None:
        x, x_scale = formats.quantize_rows(x)
    elif x_scale.dtype == torch.uint8:
        x, x_scale = formats.expand_mx(x, x_scale), None
        if len(x) > _MOST_ROWS_FOR_FUSED_MX * max(experts, 1):
            return x, formats.expand_mx(weight.mT, weight_scale).mT, None, None
    return x, weight, contiguous(x_scale), weight_scale


def _plan(
    gpu: Gpu,
    choose: Callable[[ProductShape, Gpu], ProductPlan],
    x: Tensor,
    weight: Tensor,
    experts: int,
    has_scales: bool,
    has_bias: bool,
) -> _Launches:
    (rows, depth), cols = x.shape, weight.shape[-1]
    kind = _KINDS.get(x.dtype, "mx" if has_scales else "half")
    tile, splits = plan = choose(ProductShape(kind, rows, cols, depth * x.itemsize, experts), gpu)
    packing = 0 if weight.dtype == x.dtype else 2 if weight.dtype == torch.uint8 else 1
    transposed = weight.itemsize == 1 or not weight.is_contiguous()
    weight = weight.mT if transposed else weight
    step, width = tile.depth_bytes // x.itemsize, _rounded_up(cols, kernels.OUT_MULTIPLE)
    row_tiles = ceil_div(rows, tile.rows) + experts  # At most: each group may end in a partial tile.
    # With so few rows, aligning a weight for TMA would take longer than the product.
    tma = gpu.has_tma and (tile.rows > plans.FEWEST_ROWS or tile.groups > 0 or _is_aligned(weight))
    views = (
        _view(x, tile.rows, step),
        _view(weight, tile.cols, step // (packing or 1)) if transposed else _view(weight, step, tile.cols),
        View((splits, rows, width), (rows * width, width, 1), (1, tile.rows, tile.cols // 2)),
    )
    if tile.groups:
        from opbench_triton.matmul.cuts import launch_in_groups  # Gluon differs from one release to the next.

        multiply = launch_in_groups(gpu, plan, *views, transposed=transposed, has_bias=has_bias)
    else:
        # A descriptor cannot stop at the end of a group, and its buffer takes shared memory that other tiles lack.
        tma_store = not experts and splits == 1 and tile.rows >= 128 and tile.residents == 1
        programs = min(row_tiles * ceil_div(cols, tile.cols) * splits, gpu.processors * tile.residents)
        sizes = (rows, cols, depth, weight.shape[-1], splits, ceil_div(ceil_div(depth, step), splits))
        sums = tl.int32 if x.dtype == torch.int8 else tl.float32
        constants = (tile.rows, tile.cols, step, sums, packing, transposed, tma)
        described = views[: 0 if not tma else 3 if tma_store else 2]
        multiply = Launch(kernels.multiply, programs, sizes, constants, tile.warps, tile.stages, described)
    listing = (kernels.list_row_tiles, experts, (experts,), (power_of_two(experts), tile.rows))
    adding = ((rows * width, splits), (power_of_two(splits), _ADDED_AT_ONCE))
    return _Launches(
        multiply,
        Launch(*listing, warps=1) if experts else None,
        Launch(kernels.add_splits, ceil_div(rows * width, _ADDED_AT_ONCE), *adding) if splits > 1 else None,
        _arrangement(x, tma, transposed=False),
        _arrangement(weight, tma, transposed=transposed),
        (rows, width),
        splits,
        1 + 3 * row_tiles,
    )


def _rounded_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def _is_aligned(tensor: Tensor) -> bool:
    row_bytes = tensor.shape[-1] * tensor.itemsize
    return tensor.is_contiguous() and row_bytes % _TMA_ALIGNMENT == tensor.data_ptr() % _TMA_ALIGNMENT == 0


def _pitch(tensor: Tensor) -> int:
    return _rounded_up(tensor.shape[-1], _TMA_ALIGNMENT // tensor.itemsize)


def _view(tensor: Tensor, rows: int, cols: int) -> View:
    """A stack of matrices with aligned rows."""
    *layers, height, width = tensor.shape
    return View((*(layers or [1]), height, width), (height * _pitch(tensor), _pitch(tensor), 1), (1, rows, cols))


def _arrangement(tensor: Tensor, tma: bool, *, transposed: bool) -> Callable[[Tensor], Tensor] | None:
    """What copies such an operand to where the kernel can load it, unless it can as it is.

    For TMA, copying unaligned rows beats loading them in place.
    """
    if _is_aligned(tensor) if tma else tensor.is_contiguous():
        return None
    return functools.partial(_copied, _pitch(tensor) if tma else tensor.shape[-1], transposed)


def _copied(pitch: int, transposed: bool, tensor: Tensor) -> Tensor:
    tensor = tensor.mT if transposed else tensor
    return tensor.new_empty((*tensor.shape[:-1], pitch))[..., : tensor.shape[-1]].copy_(tensor)
