"""Arguments that KernelGenBench passes in a form which cannot be copied or cross to a sealed process.

An op holds them as plain data, and its signature names the form that a candidate gets.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch


class ScalarType(str):
    """The name of a type of quantised weights, such as `uint4b8`, with the fields of vLLM's class of this name."""

    exponent, signed = 0, False

    def __init__(self, name: str) -> None:
        parts = re.fullmatch(r"uint(\d+)(?:b(\d+))?", name)
        assert parts is not None
        self.size_bits = self.mantissa = int(parts[1])
        self.bias = int(parts[2] or 0)

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    __ne__, __hash__ = object.__ne__, str.__hash__

    def has_bias(self) -> bool:
        """Whether a stored value is offset."""
        return self.bias != 0


def pointer_array(rows: torch.Tensor) -> torch.Tensor:
    """The address of each row, on the rows' device."""
    return _addresses(rows.data_ptr(), rows.stride(0) * rows.element_size(), len(rows), rows.device)


@functools.lru_cache(maxsize=64)
def _addresses(first: int, step: int, count: int, device: torch.device) -> torch.Tensor:
    """A caller of cuBLAS has its pointers ready, so they are copied to the device only for a new address."""
    return torch.tensor([first + step * index for index in range(count)], dtype=torch.int64, device=device)


def _scalar_type(given: Any) -> Any:
    """ATen's signatures give this name to torch's dtypes, which stay as they are."""
    return ScalarType(given) if isinstance(given, str) else given


FORMS: dict[str, Callable[[Any], Any]] = {"PointerArray": pointer_array, "ScalarType": _scalar_type}
"""By the annotation in an op's signature."""
