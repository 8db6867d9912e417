"""Tensors for a case: values that suit an op's domain, in the case's memory layout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opbench import Case
from opbench.sdk import torch_dtype

LAYOUTS = ("contiguous", "transposed", "sliced")
BROADCASTS = ("none", "row", "column", "scalar")
MEMORY_FORMATS = {
    "preserve": torch.preserve_format,
    "contiguous": torch.contiguous_format,
    "channels_last": torch.channels_last,
}

Shape = Sequence[int]
Draw = Callable[[Case, Shape], torch.Tensor]

_GAP_VALUE = 77
_NEAR_ZERO = 0.3
"""A power of the dtype's least normal value, far enough above it that no square or quotient leaves the range."""


def is_whole(case: Case) -> bool:
    """Whether the case's dtype holds integers or booleans."""
    return not (case.dtype.is_floating_point or case.dtype.is_complex)


def normal(case: Case, shape: Shape) -> torch.Tensor:
    """Signed values of any dtype."""
    if case.dtype == torch.bool:
        return case.randint(0, 2, shape, dtype=torch.bool)
    return case.randint(-100, 101, shape, dtype=case.dtype) if is_whole(case) else case.randn(shape)


def wide(case: Case, shape: Shape) -> torch.Tensor:
    """Values that reach past the bends of activation functions."""
    return case.randn(shape, std=3)


def between(low: float, high: float) -> Draw:
    """A draw of uniform values from `low` to `high`."""
    return lambda case, shape: case.rand(shape, low=low, high=high)


def near_zero(name: str) -> dict[str, Callable[[Case, dict[str, Any]], dict[str, Any]]]:
    """The `hazards` of an op that is steep where this argument is zero. Ordinary inputs hide an epsilon or a clamp."""

    def shrink(case: Case, inputs: dict[str, Any]) -> dict[str, Any]:
        if is_whole(case) or inputs.get("rounding_mode"):
            return inputs
        return inputs | {name: inputs[name] * 2.0 ** round(_NEAR_ZERO * math.log2(torch.finfo(case.dtype).tiny))}

    return {"near_zero": shrink}


def steps(case: Case, shape: Shape) -> torch.Tensor:
    """Quarters from -4 to 4, or whole numbers: zeros and ties are common, and no dtype rounds them."""
    counts = case.randint(-16, 17, shape, dtype=case.dtype)
    return counts if is_whole(case) else counts / 4


def signs(case: Case, shape: Shape) -> torch.Tensor:
    """Draws -1 and 1."""
    return case.randint(0, 2, shape, dtype=case.dtype) * 2 - 1


def divisors(case: Case, shape: Shape) -> torch.Tensor:
    """Draws values to divide by.

    Away from zero, since one huge quotient would widen the tolerance of all the others.
    """
    return signs(case, shape) * case.rand(shape, low=0.5, high=4)


def nonzero_steps(case: Case, shape: Shape) -> torch.Tensor:
    """Draws as `steps` does, with 3 in place of each zero."""
    drawn = steps(case, shape)
    return drawn.masked_fill(drawn == 0, 3)


def sprinkled(draw: Draw, *specials: float) -> Draw:
    """`draw`, with one value in 16 replaced by each special one."""

    def draw_with_specials(case: Case, shape: Shape) -> torch.Tensor:
        drawn, lots = draw(case, shape), case.randint(0, 16, shape, dtype=torch.int8)
        for lot, special in enumerate(specials):
            drawn.masked_fill_(lots == lot, special)
        return drawn

    return draw_with_specials


def tensor(case: Case, draw: Draw = normal, shape: Shape | None = None) -> torch.Tensor:
    """A tensor in the case's layout, by default of its `shape`."""
    drawn = draw(case, case["shape"] if shape is None else shape)
    if case["layout"] == "transposed" and drawn.ndim > 1:
        return drawn.mT.contiguous().mT
    if case["layout"] == "sliced" and drawn.ndim:
        spread = drawn.new_full((*drawn.shape[:-1], 2 * drawn.shape[-1] + 1), _GAP_VALUE)
        return spread[..., 1::2].copy_(drawn)
    return drawn


def partner(case: Case, draw: Draw = normal) -> torch.Tensor:
    """A contiguous second operand that broadcasts to the case's shape."""
    shape = case["shape"]
    column = [*shape[:-1], 1][: len(shape)]
    return draw(case, {"none": shape, "row": shape[-1:], "column": column, "scalar": []}[case["broadcast"]])


def scalar(case: Case, key: str) -> float:
    """A parameter as a number of the case's kind, since torch refuses a fraction for whole tensors."""
    number: float = case[key]
    if case.dtype == torch.bool:
        return bool(number)
    # Away from zero, so that a small factor still has an effect.
    return int(math.copysign(math.ceil(abs(number)), number)) if is_whole(case) else number


def out_dtype(case: Case) -> torch.dtype | None:
    """The dtype that the case asks of the result, if any."""
    return torch_dtype(case["out_dtype"]) if case["out_dtype"] else None


def resized(case: Case, length: int | None) -> list[int]:
    """The case's shape with another length along `dim`, or without that dimension."""
    shape = list(case["shape"])
    dim = case["dim"] % len(shape)
    return [*shape[:dim], *([] if length is None else [length]), *shape[dim + 1 :]]


def given(case: Case, *keys: str) -> dict[str, object]:
    """Parameters that are arguments as they stand."""
    return {key: case[key] for key in keys}
