"""Launches a dense or grouped product of any tier."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from opbench import Case, Unsupported
from opbench_ops_matmul.grouped import expert_of_each_row
from opbench_ops_matmul.sorted_moe import sorted_moe
from opbench_ops_matmul.tiers import tier_of
from opbench_triton.launching import contiguous, is_tracked, launch, on_own_device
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


def build(case: Case) -> Callable[..., Tensor]:
    """The product for a case on its own GPU."""
    major, minor = torch.cuda.get_device_capability(case.device) if case.device.type == "cuda" else divmod(HOPPER, 10)
    return build_for(case, Gpu(10 * major + minor, multiprocessors(case.device), shared_memory(case.device)))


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
    return on_own_device(functools.partial(product if tier.format else _differentiable, gpu))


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
    rows, cols, dtype = x.shape[0], weight.shape[-1], x.dtype if weight_scale is None else torch.bfloat16
    if not x.numel() or not cols:
        zeros = x.new_zeros((rows, cols), dtype=dtype)
        return zeros if bias is None else zeros + (bias if offsets is None else bias[expert_of_each_row(offsets, rows)])
    out = x.new_empty((rows, _rounded_up(cols, kernels.OUT_MULTIPLE)), dtype=dtype)
    experts = 0 if offsets is None else len(offsets)
    weight_scale = None if weight_scale is None else weight_scale.mT.contiguous()
    if weight_scale is not None and x_scale is None:
        x, x_scale = formats.quantize_rows(x)
    elif weight_scale is not None and x_scale is not None and x_scale.dtype == torch.uint8:
        x, x_scale = formats.expand_mx(x, x_scale), None
        if rows > _MOST_ROWS_FOR_FUSED_MX * max(experts, 1):
            weight, weight_scale = formats.expand_mx(weight.mT, weight_scale).mT, None
    kind = _KINDS.get(x.dtype, "half" if weight_scale is None else "mx")
    plan = choose(ProductShape(kind, rows, cols, x.shape[1] * x.itemsize, experts), gpu)
    parts = out if plan.splits == 1 else out.new_empty((plan.splits, *out.shape), dtype=torch.float32)
    x_scale = contiguous(x_scale)
    _multiply(gpu, plan, x, weight, parts, x_scale, weight_scale, offsets, bias)
    if plan.splits > 1:
        count, constants = out.numel(), (power_of_two(plan.splits), _ADDED_AT_ONCE)
        launch(kernels.add_splits, ceil_div(count, _ADDED_AT_ONCE), (parts, out), (count, plan.splits), constants)
    return out if out.shape[1] == cols else out[:, :cols].contiguous()


def _multiply(
    gpu: Gpu,
    plan: ProductPlan,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    offsets: Tensor | None,
    bias: Tensor | None,
) -> None:
    (tile, splits), (row_count, depth), col_count = plan, x.shape, weight.shape[-1]
    packing = 0 if weight.dtype == x.dtype else 2 if weight.dtype == torch.uint8 else 1
    transposed = weight.itemsize == 1 or not weight.is_contiguous()
    weight = weight.mT if transposed else weight
    step = tile.depth_bytes // x.itemsize
    weight_tile = (tile.cols, step // (packing or 1)) if transposed else (step, tile.cols)
    row_tiles, table = ceil_div(row_count, tile.rows), None
    if offsets is not None:
        experts = len(offsets)
        row_tiles += experts  # At most: each group may end in a partial tile.
        table = offsets.new_empty(1 + 3 * row_tiles, dtype=torch.int32)
        kernels.list_row_tiles[(experts,)](
            offsets.contiguous(), table, experts, power_of_two(experts), tile.rows, num_warps=1, enable_fp_fusion=True
        )
    # With so few rows, aligning a weight for TMA would take longer than the product.
    tma = gpu.has_tma and (tile.rows > plans.FEWEST_ROWS or _is_aligned(weight))
    # A descriptor cannot stop at the end of a group, and its buffer takes shared memory that other tiles lack.
    tma_store = tma and offsets is None and splits == 1 and tile.rows >= 128 and tile.residents == 1
    programs = min(row_tiles * ceil_div(col_count, tile.cols) * splits, gpu.processors * tile.residents)
    tensors = (
        _described(x, tile.rows, step) if tma else x.contiguous(),
        _described(weight, *weight_tile) if tma else weight.contiguous(),
        _described(out, tile.rows, tile.cols // 2) if tma_store else out,
        x_scale,
        weight_scale,
        contiguous(bias),
        table,
    )
    sizes = (row_count, col_count, depth, weight.shape[-1], splits, ceil_div(ceil_div(depth, step), splits))
    constants = (
        tile.rows,
        tile.cols,
        step,
        tl.int32 if x.dtype == torch.int8 else tl.float32,
        packing,
        transposed,
        tma,
    )
    launch(kernels.multiply, programs, tensors, sizes, constants, tile.warps, tile.stages)


def _rounded_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def _is_aligned(tensor: Tensor) -> bool:
    row_bytes = tensor.shape[-1] * tensor.itemsize
    return tensor.is_contiguous() and row_bytes % _TMA_ALIGNMENT == tensor.data_ptr() % _TMA_ALIGNMENT == 0


def _described(tensor: Tensor, rows: int, cols: int) -> Any:
    """A descriptor of a stack of matrices. Unaligned rows are copied first, which beats loading them in place."""
    *layers, height, width = tensor.shape
    pitch = _rounded_up(width, _TMA_ALIGNMENT // tensor.itemsize)
    if not _is_aligned(tensor):
        tensor = tensor.new_empty((*layers, height, pitch))[..., :width].copy_(tensor)
    return TensorDescriptor(tensor, [*(layers or [1]), height, width], [height * pitch, pitch, 1], [1, rows, cols])
