"""Holds everything that a call produced against the truth."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from attrs import evolve

from opbench.authoring.checks import Expected
from opbench.model.result import Check
from opbench.worker.check.bound_call import GRADIENT_OF
from opbench.worker.check.tensors import is_inexact, leaves
from opbench.worker.compare import scalars
from opbench.worker.compare.tolerance import ERRORS, Tolerance, compare

_PLAIN_FLOAT_TOLERANCE = 1e-6
"""For a Python float in `check_close`, which knows no case and so no dtype."""


def check_close(
    result: Any, truth: Any, *, name: str = "output", atol: float | None = None, rtol: float | None = None
) -> Check:
    """Holds a nesting of tensors against its truth, at the precision of the result's own dtypes.

    Args:
        result: A tensor, a plain value, or lists, tuples and dicts of them.
        truth: The same nesting, best in float64. To require a dtype too, wrap a tensor in `Expected`.
        name: What messages call the result.
        atol: With `rtol`, replaces the automatic tolerance.
        rtol: See `atol`.
    """
    produced = dict(leaves(result, name))
    expected: dict[str, Any] = {
        path: Expected(leaf, dtype=getattr(produced.get(path), "dtype", None)) if torch.is_tensor(leaf) else leaf
        for path, leaf in leaves(truth, name)
    }
    given = Tolerance(atol=atol, rtol=rtol)
    if given.prescribed:
        paired = scalars.inexact_pairs(produced, expected)
        produced |= paired
        expected |= {path: Expected(scalars.as_tensor(expected[path], expected[path])) for path in paired}
    return check_all(produced, expected, lambda _: [given])


def check_all(
    produced: Mapping[str, Any], expected: Mapping[str, Any], tolerances: Callable[[str], Iterable[Tolerance]]
) -> Check:
    """Holds named results against their truths. Each passes under any of its tolerances, which are computed in turn."""
    if missing := [name for name in expected if name not in produced and expected[name] is not None]:
        found = ", ".join(name for name, value in produced.items() if value is not None) or "nothing"
        return Check(passed=False, output=missing[0], reason=f"{missing[0]} is missing; the call gave {found}")
    checks = []
    for name, truth in expected.items():
        if not isinstance(truth, Expected):
            result = produced.get(name)
            is_free = isinstance(truth, int) and isinstance(result, int) and next(iter(tolerances(name))).any_finite
            checks.append(Check(passed=True) if is_free else _compare_plain(name, result, truth))
            continue
        if produced[name] is None and name.startswith(GRADIENT_OF) and not truth.values.any():
            checks.append(Check(passed=True))  # To autograd, no gradient is one of zeros.
            continue
        for tolerance in tolerances(name):
            check = compare(name, produced[name], truth, tolerance)
            if check.passed or check.bad_count is None or not is_inexact(produced[name]):
                break
        checks.append(check)
    if surplus := [name for name, value in produced.items() if name not in expected and value is not None]:
        checks.append(
            Check(passed=False, output=surplus[0], reason=f"the call gave {surplus[0]}, and the reference does not")
        )
    merged = merge_checks(checks)
    if others := [check.output or "" for check in checks if not check.passed][1:]:
        merged = evolve(merged, note=f"also wrong: {', '.join(others)}")
    telling = [check for check, truth in zip(checks, expected.values(), strict=False) if _has_values(truth)]
    weak = bool(telling) and all("weak_check" in check.flags for check in telling)
    return evolve(merged, flags=("weak_check",) if weak else ())


def merge_checks(checks: Iterable[Check]) -> Check:
    """The first failure, or a pass with the largest of each error."""
    checks = list(checks)
    if (failure := next((check for check in checks if not check.passed), None)) is not None:
        return failure
    known = {name: [value for check in checks if (value := getattr(check, name)) is not None] for name in ERRORS}
    return Check(
        passed=True,
        flags=tuple(dict.fromkeys(flag for check in checks for flag in check.flags)),
        note="; ".join(dict.fromkeys(check.note for check in checks if check.note)) or None,
        **{name: max(values, default=None) for name, values in known.items()},
    )


def _has_values(truth: Any) -> bool:
    return truth.values.numel() > 0 if isinstance(truth, Expected) else truth is not None


def _compare_plain(name: str, result: Any, truth: Any) -> Check:
    if truth is None:
        if name.startswith(GRADIENT_OF) and torch.is_tensor(result) and result.to_dense().any():
            return Check(passed=False, output=name, reason=f"{name} is not zero, and the reference does not use it")
        # In-place kernels often hand their buffer back; it is checked under its own name.
        return Check(passed=True)
    if isinstance(truth, float) and isinstance(result, int | float):
        same = math.isclose(result, truth, rel_tol=_PLAIN_FLOAT_TOLERANCE) or (math.isnan(result) and math.isnan(truth))
    else:
        same = not torch.is_tensor(result) and bool(result == truth)
    return (
        Check(passed=True) if same else Check(passed=False, output=name, reason=f"{name} is {result!r}, not {truth!r}")
    )
