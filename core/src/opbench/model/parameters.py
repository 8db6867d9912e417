"""Parameters that are not finite, such as a norm's `p=inf`. JSON lacks those numbers, so cases hold them as text."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from opbench.model.codec import plain

NOT_FINITE = {"inf": "+Infinity", "-inf": "-Infinity", "nan": "+NaN"}
"""By Python's spelling. Ours are signed, so that they do not meet the values of a text parameter."""


def as_stored(value: Any) -> Any:
    """Any nesting of parameter values as JSON values."""
    return plain(_mapped(_to_text, value))


def as_used(value: Any) -> Any:
    """A copy of any nesting of parameter values, with the numbers that `as_stored` made text."""
    return _mapped(_to_number, value)


def _to_text(value: Any) -> Any:
    return NOT_FINITE[str(float(value))] if isinstance(value, float) and not math.isfinite(value) else value


def _to_number(value: Any) -> Any:
    return float(value) if isinstance(value, str) and value in NOT_FINITE.values() else value


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, item) for item in value)
    return change(value)
