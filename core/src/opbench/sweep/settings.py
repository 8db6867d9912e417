"""The keys that are settings, and the values that each takes."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from opbench.errors import BadInput
from opbench.model.device import ANY_DTYPE
from opbench.model.dtypes import dtype_name
from opbench.model.settings import CACHES, SCOPES, Settings
from opbench.sweep import values

_MOST_CALLS = 1_000_000
_MOST_ROUNDS = 1000

ALIASES = {"steps": "repeat", "warmup_steps": "warmup", "repeats": "rounds"}
WITHOUT_EFFECT = ("func", "arg_type", "block_rows", "block_cols", "torch_threads")


def _at_least_zero(key: str, value: Any) -> float:
    if (found := values.number(key, value)) < 0:
        raise BadInput(f"{key} must be 0 or more, not {value}")
    return found


def _positive(key: str, value: Any) -> float:
    if (found := values.number(key, value)) <= 0:
        raise BadInput(f"{key} must be more than 0, not {value}")
    return found


def _file(key: str, value: Any) -> str:
    path = Path(os.path.expanduser(values.text(key, value)))
    if not os.path.isfile(path):
        raise BadInput(f"{key}: there is no file {path}")
    return str(path.resolve())


def _peak_flops(key: str, value: Any) -> dict[str, float]:
    """One number, a mapping by dtype, or texts such as `bf16:989`."""
    pairs: list[tuple[Any, Any]] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping):
            pairs += item.items()
        else:
            dtype, _, figure = str(item).replace("=", ":").rpartition(":")
            pairs.append((dtype or ANY_DTYPE, figure))
    peaks = {name if name == ANY_DTYPE else dtype_name(name): _positive(key, figure) for name, figure in pairs}
    if len(peaks) < len(pairs):
        raise BadInput(f"{key} takes one number, or one for each dtype as in bf16:989,fp8:1979")
    return peaks


READERS: dict[str, Callable[[str, Any], Any]] = {
    "dtype": lambda _, value: dtype_name(value),
    "label": values.text,
    "scope": partial(values.choice, choices=SCOPES),
    "cache": partial(values.choice, choices=CACHES),
    "sustain": _at_least_zero,
    "sealed": values.switch,
    "seed": partial(values.integer, least=0),
    "timeout": _positive,
    "budget": _positive,
    "rounds": partial(values.integer, least=1, most=_MOST_ROUNDS),
    "warmup": partial(values.integer, least=0, most=_MOST_CALLS),
    "repeat": partial(values.integer, least=1, most=_MOST_CALLS),
    "check_only": values.switch,
    "atol": _at_least_zero,
    "rtol": _at_least_zero,
    "inputs": _file,
    "save": values.switch,
    "allow_torch": values.switch,
    "calls": partial(values.integer, least=1),
    "peak_flops": _peak_flops,
    "peak_bw": _positive,
}

NEVER_AXES = ("timeout", "budget", "save", "allow_torch", "calls", "peak_bw")
"""Rows that differ only in these would be the same job twice."""


def read_settings(keys: Mapping[str, Any], allowed: tuple[str, ...]) -> Settings:
    """Settings from keys with one value each, of which only `allowed` may appear."""
    read = {}
    for key, value in keys.items():
        name = key.lower().replace("-", "_").removeprefix("bench.")
        if name not in allowed:
            raise BadInput.unknown("setting", key, allowed)
        single = value[0] if isinstance(value, list) and len(value) == 1 else value
        if single is not None:
            read[name] = READERS[name](name, single)
    return Settings(**read)
