"""The options that both products have: a bias, the layout of the weight, and a backward pass."""

from collections.abc import Callable
from typing import Any

import torch

from opbench import Case, Unsupported
from opbench_ops_matmul.tiers import OUTPUT_DTYPE, tier_of

PARAMS = {"bias": False, "weight_layout": "KN"}
CHOICES = {"weight_layout": ("KN", "NK")}
DIFFERENTIABLE = ("x", "weight", "bias")
FEATURES: dict[str, Callable[[Case], object]] = {
    "backward": lambda case: case.mode != "fwd",
    "bias": lambda case: case["bias"],
    "weight_layout": lambda case: case["weight_layout"] == "NK",
    "W8A8_FP8_BLOCK": lambda case: tier_of(case).blocked,
}


def has_tier(name: str, case: Case) -> bool:
    """Whether a case is of this tier."""
    return bool(case["quant_algo"] == name)


def resolved(params: dict[str, Any]) -> dict[str, Any]:
    """A quantised tier has one output dtype and one layout, so a sweep over either runs it once."""
    return {**params, "dtype": OUTPUT_DTYPE, "weight_layout": "KN"} if tier_of(params).format else params


def require_pass(case: Case) -> None:
    """Raises `Unsupported` for the backward pass of a quantised tier."""
    if case.mode != "fwd" and tier_of(case).format:
        raise Unsupported(f"{case['quant_algo']} has no backward pass")


def laid_out(case: Case, weight: torch.Tensor) -> torch.Tensor:
    """A weight [..., K, N] in the case's layout. `NK` is contiguous along K, as `nn.Linear` holds it."""
    return weight.mT.contiguous().mT if case["weight_layout"] == "NK" else weight


def drawn_bias(case: Case, depth: int, *shape: int) -> dict[str, torch.Tensor]:
    """The argument `bias`, if the case has one. It is as large as a product of this depth, so that neither hides."""
    return {"bias": case.randn(shape, std=max(depth, 1) ** 0.5)} if case["bias"] else {}
