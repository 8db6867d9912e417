"""Gives typed or loaded values the type that their key needs."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from opbench.errors import BadInput, quoted
from opbench.model.catalogue import OpInfo
from opbench.model.parameters import NOT_FINITE

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_LONGEST_NUMBER = 64
_LITERALS = {"true": True, "false": False, "null": None, "none": None}
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}


def integer(key: str, value: Any, least: int | None = None, most: int = 2**63 - 1) -> int:
    exact = _decimal(value)
    if exact is None or exact != exact.to_integral_value():
        raise BadInput(f"{key} must be a whole number, not {quoted(value)}")
    if least is not None and exact < least:
        raise BadInput(f"{key} must be {least} or more, not {value}")
    if abs(exact) > most:
        raise BadInput(f"{key} must be at most {most:,}, not {value}")
    return int(exact)


def number(key: str, value: Any) -> float:
    exact = _decimal(value)
    if exact is None or not math.isfinite(float(exact)):
        raise BadInput(f"{key} must be a finite number, not {quoted(value)}")
    return float(exact)


def switch(key: str, value: Any) -> bool:
    if (found := _SWITCHES.get(str(value).lower())) is None:
        raise BadInput(f"{key} must be true or false, not {quoted(value)}")
    return found


def text(key: str, value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        raise BadInput(f"{key} must be text, not {quoted(value)}; put it in quotes")
    return str(value)


def choice(key: str, value: Any, choices: Sequence[Any]) -> Any:
    """The one of `choices` that `value` spells."""
    for each in choices:
        if str(each).lower() == str(value).lower() or each == guess(key, value):
            return each
        if isinstance(each, bool) and _SWITCHES.get(str(value).lower()) is each:
            return each
    raise BadInput.unknown(key, value, choices)


def guess(key: str, value: Any) -> Any:
    """A value whose key has no type: what looks like a number or a literal is one."""
    if isinstance(value, Mapping):
        return {str(name): guess(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [guess(key, item) for item in value]
    if isinstance(value, bool | None):
        return value
    if isinstance(value, float) or _decimal(value) is not None:
        whole = str(value).lstrip("+-").replace("_", "").isdigit()
        return integer(key, value) if whole else number(key, value)
    return _LITERALS.get(str(value).lower(), str(value))


def parameter(op: OpInfo, name: str, value: Any) -> Any:
    """A value of one of the op's parameters, typed like its default."""
    default = op.params[name]
    if not isinstance(default, list) and (spelling := _own_infinity(op, name, value)):
        return spelling
    if name in op.choices:
        return choice(name, value, op.choices[name])
    if isinstance(default, bool):
        return switch(name, value)
    if isinstance(default, int):
        return integer(name, value, least=0 if default > 0 and name not in op.signed else None)
    if isinstance(default, float) or default in NOT_FINITE.values():
        return number(name, value)
    if isinstance(default, str):
        return text(name, value)
    if isinstance(default, list):
        return _sequence(op, name, value)
    return guess(name, value)


def _own_infinity(op: OpInfo, name: str, value: Any) -> str | None:
    """The stored form of a number that is not finite, if the op itself gives the parameter that value."""
    try:
        spelling = NOT_FINITE[str(float(value))]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    given = [template.get(name) for templates in op.presets.values() for template in templates]
    return spelling if _holds([op.params[name], *op.choices.get(name, ()), *given], spelling) else None


def _holds(nested: Any, item: str) -> bool:
    return any(_holds(each, item) for each in nested) if isinstance(nested, list) else nested == item


def _sequence(op: OpInfo, name: str, value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else str(value).lower().split("x")
    default = op.params[name]
    sizes = default and all(type(each) is int and each > 0 for each in default)
    if sizes and name not in op.signed:
        return [integer(name, item, least=0) for item in items]
    return [_own_infinity(op, name, item) or guess(name, item) for item in items]


def _decimal(value: Any) -> Decimal | None:
    spelled = str(value).strip()
    return Decimal(spelled) if len(spelled) <= _LONGEST_NUMBER and _NUMBER.fullmatch(spelled) else None
