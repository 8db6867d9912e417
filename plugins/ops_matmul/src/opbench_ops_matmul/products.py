"""The mathematics that both ops share: the plain product, the exact one, and which rows to check."""

import functools
import math
from collections.abc import Iterable

import torch

from opbench import Case, Expected
from opbench.sdk import relative_distance
from opbench_ops_matmul.tiers import Operand, tier_of

_CHUNK_VALUES = 2**24
"""Operands are widened this many values at a time, so that the truth needs little more memory than its result."""
_MOST_TRUE_VALUES = 2**28
_MOST_FLOPS_ON_CPU = 4e10
_MOST_FLOPS_ON_DEVICE = 1e13
_EDGE_ROWS = 128
_FEWEST_INNER_ROWS = 128
_ERROR_ROWS = 256
_MOST_SENSITIVITY = 4
"""In units of the result's RMS, as in the core's rule."""


def plain_product(x: Operand, weight: Operand, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The reference product of two operands.

    Quantised operands are dequantised and multiplied, which any device can do.
    """
    if weight.scales is None:
        return x.values @ weight.values.mT if bias is None else torch.addmm(bias, x.values, weight.values.mT)
    # MX values are exact in bf16, but few CPUs multiply it fast.
    narrow = not weight.scales.is_floating_point() and not weight.values.is_cpu
    dtype = torch.bfloat16 if narrow else torch.float32
    wide = Operand(x.dequantized(dtype)), Operand(weight.dequantized(dtype, x.values.shape[1]))
    return plain_product(*wide, None if bias is None else bias.to(dtype)).bfloat16()


def wide_product(x: Operand, weight: Operand, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """The product of the dequantised operands in `dtype`, computed in chunks to bound its memory."""
    step = max(_CHUNK_VALUES // max(x.values.shape[1], 1), 1)
    product = torch.empty(len(x.values), len(weight.values), dtype=dtype, device=x.values.device)
    for columns in _chunks(len(weight.values), step):
        wide_weight = weight.take(columns).dequantized(dtype, x.values.shape[1]).mT
        for rows in _chunks(len(x.values), step):
            product[rows, columns] = x.take(rows).dequantized(dtype) @ wide_weight
    return product


def rows_to_check(case: Case, x: torch.Tensor, depth: int, columns: int) -> torch.Tensor:
    """All rows of `x`, or where that costs too much the first and last tiles and one row from each stretch between."""
    most_flops = _MOST_FLOPS_ON_CPU if x.is_cpu else _MOST_FLOPS_ON_DEVICE
    affordable = min(int(most_flops / max(2 * depth * columns, 1)), _MOST_TRUE_VALUES // max(columns, 1))
    inner, count = max(affordable - 2 * _EDGE_ROWS, _FEWEST_INNER_ROWS), len(x)
    if count <= inner + 2 * _EDGE_ROWS:
        return torch.arange(count, device=x.device)
    bounds = _EDGE_ROWS + torch.arange(inner + 1) * (count - 2 * _EDGE_ROWS) // inner
    draws = torch.randint(count, (inner,), generator=torch.Generator().manual_seed(case.seed % 2**63))
    parts = (torch.arange(_EDGE_ROWS), bounds[:-1] + draws % bounds.diff(), torch.arange(count - _EDGE_ROWS, count))
    return torch.cat(parts).to(x.device)


def expected(values: torch.Tensor, rows: torch.Tensor, row_count: int, slack: torch.Tensor | None = None) -> Expected:
    """The truth of a result with `row_count` rows, from the `values` of some or all of them."""
    if len(rows) == row_count:
        return Expected(values, slack=slack)
    return Expected(
        values,
        slack=slack,
        shape=(row_count, values.shape[1]),
        select=functools.partial(_pick, rows),
        note=f"checked on {len(rows):,} of {row_count:,} rows: the first and last {_EDGE_ROWS} and a seeded sample",
    )


def sampled_product(case: Case, left: torch.Tensor, right: torch.Tensor) -> Expected:
    """The truth of `left @ right`, on the rows that are worth their cost."""
    rows = rows_to_check(case, left, *right.shape)
    return expected(wide_product(Operand(left[rows]), Operand(right.mT)), rows, len(left))


def row_slack(case: Case, truth: torch.Tensor) -> torch.Tensor | None:
    """The sensitivity of rows that are larger than the rest, which the core cannot probe for in an op with a `truth`.

    An fp8 sum's error follows the size of its terms, and so of its row, however small the sum comes out.
    """
    if tier_of(case).format != "fp8":
        return None
    sizes = torch.linalg.vector_norm(truth, dim=1, keepdim=True) / math.sqrt(max(truth.shape[1], 1))
    overall = sizes.square().mean().sqrt()
    excess = sizes.clamp(overall, _MOST_SENSITIVITY * overall) - overall
    slack: torch.Tensor = (excess * torch.finfo(torch.bfloat16).eps).float().expand_as(truth).contiguous()
    return slack


def rows_for_error(count: int, device: torch.device) -> torch.Tensor:
    """Evenly spread rows: `quant_error` is an average, which a few hundred settle."""
    taken = min(count, _ERROR_ROWS)
    return torch.arange(taken, device=device) * count // max(taken, 1)


def both_products(x: torch.Tensor, weight: torch.Tensor, quantized: tuple[Operand, Operand]) -> torch.Tensor:
    """The quantised product stacked on the unquantised one. `weight` is transposed, like an `Operand`."""
    pairs = (quantized, (Operand(x), Operand(weight)))
    return torch.stack([wide_product(*pair, torch.float32) for pair in pairs])


def record_quant_error(case: Case, products: Iterable[torch.Tensor]) -> None:
    """Records how far quantisation moves the product, as `quant_error`. `products` come from `both_products`."""
    quantized, unquantized = torch.cat(list(products), dim=1)
    if unquantized.numel():
        case.record("quant_error", relative_distance(quantized, unquantized))


def _pick(rows: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return result[rows.to(result.device)]


def _chunks(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]
