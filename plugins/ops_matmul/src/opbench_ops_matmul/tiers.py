"""The values of `quant_algo`, and the operands that each gives a product."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from opbench import Case, QuantFormat, dequantize, quantize
from opbench.sdk import MX_BLOCK

OUTPUT_DTYPE = "bf16"
BLOCK = 128
"""In a blocked tier, one scale serves this many values of a row of x, or a square of the weight with this side."""
LONGEST_FAST_SUM = 8192
"""Hopper sums fp8 products at full speed with fewer bits than fp32. Over this many terms, the error that this adds
is about that of rounding the result to bf16, and a twentieth of `quant_error`."""
_LARGEST_INT4 = 7


class Tier(NamedTuple):
    """How one value of `quant_algo` quantises a product's operands."""

    format: QuantFormat | None
    """That of both operands; `None` leaves them in the case's dtype."""
    dynamic: bool = False
    """Whether the call gets bf16 activations, and quantises them itself."""
    blocked: bool = False
    """Whether scales serve a `BLOCK` of values, and not a row."""
    int4_weight: bool = False
    """Whether the weight is not of `format` but int4, two a byte."""

    @property
    def is_mx(self) -> bool:
        return self.format in ("mxfp8", "mxfp4")


TIERS = {
    "NO_QUANT": Tier(None),
    "W8A8": Tier("int8"),
    "W8A8_DYNAMIC": Tier("int8", dynamic=True),
    "W4A8": Tier("int8", int4_weight=True),
    "W8A8_FP8": Tier("fp8"),
    "W8A8_FP8_BLOCK": Tier("fp8", blocked=True),
    "W8A8_MXFP8": Tier("mxfp8"),
    "W4A4_MXFP4": Tier("mxfp4"),
}


def tier_of(case: Mapping[str, Any]) -> Tier:
    """The tier that a case names."""
    return TIERS[case["quant_algo"]]


class Operand(NamedTuple):
    """Rows that each run along the reduction: a product's activations, or its transposed weight."""

    values: torch.Tensor
    scales: torch.Tensor | None = None

    @classmethod
    def quantized(cls, rows: torch.Tensor, tier: Tier, block_rows: int = 1) -> "Operand":
        """The rows as a tier holds them. In a blocked one, `block_rows` of them share their scales."""
        if not (tier.format and tier.blocked):
            return cls(*quantize(rows, tier.format)) if tier.format else cls(rows)
        count, depth = rows.shape
        padded = functional.pad(rows, (0, -depth % BLOCK, 0, -count % block_rows))
        blocks = padded.reshape(len(padded) // block_rows, block_rows, padded.shape[1] // BLOCK, BLOCK)
        values, scales = quantize(blocks, tier.format, (1, 3))
        return cls(
            values.view(padded.shape)[:count, :depth].contiguous(), _repeated(scales[:, 0, :, 0], 0, count, block_rows)
        )

    @classmethod
    def in_int4(cls, rows: torch.Tensor) -> "Operand":
        """The rows from -7 to 7 in two's complement, with a scale each. A pair's first is in a byte's low four bits."""
        scales = quantize(rows, "int8")[1] * (torch.iinfo(torch.int8).max / _LARGEST_INT4)
        codes = functional.pad((rows / scales).round_(), (0, rows.shape[1] % 2)).to(torch.int8).view(torch.uint8)
        return cls((codes[:, ::2] & 0xF | codes[:, 1::2] << 4).contiguous(), scales)

    @classmethod
    def of_weight(cls, weight: torch.Tensor, scales: torch.Tensor | None) -> "Operand":
        """A weight [..., K, N] with its scales. Those of a block are repeated for each of its rows."""
        if scales is not None and scales.shape[-1] != weight.shape[-1]:
            scales = _repeated(scales, -1, weight.shape[-1])
        return cls(weight.mT, None if scales is None else scales.mT)

    def take(self, rows: int | slice | torch.Tensor) -> "Operand":
        return Operand(self.values[rows], None if self.scales is None else self.scales[rows])

    def dequantized(self, dtype: torch.dtype, depth: int | None = None) -> torch.Tensor:
        """What the values stand for. int4 needs the `depth` of its rows, if that is odd."""
        if self.scales is None:
            return self.values.to(dtype)
        if self.scales.is_floating_point() and self.values.dtype == torch.uint8:
            nibbles = torch.stack((self.values & 0xF, self.values >> 4), -1).flatten(-2)[..., :depth]
            return dequantize((nibbles ^ 8).to(torch.int8) - 8, self.scales, "int8", dtype=dtype)
        if self.scales.is_floating_point():
            scales = self.scales if self.scales.shape[-1] == 1 else _repeated(self.scales, -1, self.values.shape[-1])
            return dequantize(self.values, scales, "fp8" if self.values.is_floating_point() else "int8", dtype=dtype)
        return dequantize(
            self.values, self.scales, "mxfp8" if self.values.is_floating_point() else "mxfp4", dtype=dtype
        )


def arguments(x: Operand, weight: Operand, tier: Tier) -> dict[str, torch.Tensor]:
    """The operands under the names that callables get. A quantised weight stays contiguous along the reduction."""
    x_scale, weight_scale = x.scales, weight.scales
    if tier.blocked and x_scale is not None and weight_scale is not None:
        # Column-major, as cuBLAS and DeepGEMM read them.
        x_scale, weight_scale = x_scale.mT.contiguous().mT, weight_scale[..., ::BLOCK, :].contiguous()
    scales = {"x_scale": x_scale, "weight_scale": None if weight_scale is None else weight_scale.mT}
    present = {name: scale for name, scale in scales.items() if scale is not None}
    return {"x": x.values, "weight": weight.values.mT, **present}


def operand_bytes(case: Case, tier: Tier, rows: int, depth: int, block_rows: int = 1) -> float:
    """The size of `rows` rows of `depth` values, with their scales."""
    if tier.format is None:
        return rows * depth * case.itemsize
    if tier.blocked:
        return rows * depth + math.ceil(rows / block_rows) * math.ceil(depth / BLOCK) * torch.float32.itemsize
    values = math.ceil(depth / 2) if tier.format == "mxfp4" else depth
    scales = math.ceil(depth / MX_BLOCK) if tier.is_mx else torch.float32.itemsize
    return rows * (values + scales)


def weight_bytes(case: Case, tier: Tier, columns: int, depth: int) -> float:
    """The size of a weight, with its scales."""
    return operand_bytes(case, tier, columns, math.ceil(depth / 2) if tier.int4_weight else depth, BLOCK)


def _repeated(scales: torch.Tensor, dim: int, length: int, block: int = BLOCK) -> torch.Tensor:
    """Each block's scale once for each of its places along `dim`. The last block may be partial."""
    return scales.repeat_interleave(block, dim).narrow(dim, 0, length)
