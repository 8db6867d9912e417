"""The rule that says whether one tensor is near enough to its truth. docs/explanation/checking.md explains it."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from attrs import evolve, frozen

from opbench.authoring.checks import Expected
from opbench.model.result import Check
from opbench.worker.check.tensors import is_inexact
from opbench.worker.compare.mismatch import describe_place, describe_values
from opbench.worker.compare.sliced import Sliced, SlicedExpected

ERRORS = ("max_abs_error", "max_rel_error", "mean_abs_error", "mean_rel_error")
"""The fields of `Check` that measure error."""

_CHUNK = 2**24
_CHUNK_A_THREAD = 2**16
"""On the host, the float64 temporaries of so many values stay in a core's cache, and need no fresh pages."""
_MOST_AT_ONCE = 2**26
_COMPARABLE_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_COMPARABLE_INTEGERS = [{dtype} for dtype in (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)]
_DESCRIBED = {"place": "they lie in", "pattern": "they are"}
_DESCRIBED_VALUES = 2048
_SUMMATION_NOISE = 2.0**-16
_SUMMATION_NOISE_FP64 = 2.0**-40
_ELEMENT_UNITS = 4
_OVERALL_UNITS = 0.25
_TORCH_ERROR_FACTOR = 2
_MOST_SENSITIVITY = 4
_LEAST_PLAIN_NORM = 1e-140
"""Below it, squares are lost to underflow."""
_WITHOUT_ERROR = Check(passed=True, max_abs_error=0.0, max_rel_error=0.0, mean_abs_error=0.0, mean_rel_error=0.0)


@frozen(kw_only=True, eq=False)
class Tolerance:
    """What widens or replaces the plain rule for one tensor."""

    torch_result: torch.Tensor | Sliced | None = None
    """torch's own result at the case's dtype."""
    sensitivity: torch.Tensor | Sliced | None = None
    ill_conditioned: bool = False
    """True to let the sensitivity count in full, however far it exceeds the values."""
    least_rms: float = 0
    """The RMS to reckon with, where the truth's own is lower."""
    least_eps: float = 0
    """The rounding step to reckon with, where the dtype's own is finer."""
    any_finite: bool = False
    """True to accept every finite result."""
    only_finite: bool = False
    """True to accept any result where the truth is not a finite number of the result's dtype."""
    verdict_only: bool = False
    """True to stop at the first wrong value, and describe nothing."""
    with_errors: bool = True
    """False if a pass need not give its errors or flags. Most results then take a fraction of the time."""
    atol: float | None = None
    rtol: float | None = None

    @property
    def prescribed(self) -> bool:
        """Whether `atol` and `rtol` replace the rule."""
        return self.atol is not None or self.rtol is not None


class _Totals(NamedTuple):
    """Sums over all elements. Squares are in units of the truth's RMS, so that they cannot overflow."""

    bad: float
    error: float
    relative: float
    unit2: float
    error2: float
    unit4: float


class _Measured(NamedTuple):
    """For each element of a chunk: its error, true size, unit of error and bound, and whether it is wrong."""

    error: torch.Tensor
    size: torch.Tensor
    unit: torch.Tensor
    bound: torch.Tensor
    bad: torch.Tensor


def compare(name: str, result: Any, expected: Expected, tolerance: Tolerance | None = None) -> Check:
    """Holds one result against its truth, for type, shape, dtype and every value."""
    if problem := wrong_form(result, expected):
        return Check(passed=False, output=name, reason=f"{name} {problem}")
    actual = expected.part_of(result)
    if actual.shape != expected.values.shape:
        raise ValueError(f"`select` gave {list(actual.shape)} for a truth of shape {list(expected.values.shape)}")
    if not actual.numel():
        return _WITHOUT_ERROR
    tolerance = tolerance or Tolerance()
    if tolerance.atol == tolerance.rtol == 0 and _is_exactly(actual, expected):
        return evolve(_WITHOUT_ERROR, note=expected.note)
    comparison = _Comparison(name, actual, expected, tolerance)
    if tolerance.verdict_only and (bad_count := comparison.bad_among_the_first()):
        return _undescribed(name, bad_count)
    if not tolerance.with_errors and comparison.is_plainly_right():
        return Check(passed=True)
    return comparison.verdict()


def wrong_form(result: Any, expected: Expected) -> str | None:
    """What is wrong with a result's type, shape or dtype, if anything is."""
    if not isinstance(result, torch.Tensor):
        return "is missing" if result is None else f"is a {type(result).__name__}, not a tensor"
    shape = expected.values.shape if expected.shape is None else expected.shape
    if tuple(result.shape) != tuple(shape):
        return f"has shape {list(result.shape)}, not {list(shape)}"
    if result.dtype != (dtype := expected.dtype or expected.values.dtype):
        return f"has dtype {result.dtype}, not {dtype}"
    return None


def _is_exactly(actual: torch.Tensor, expected: Expected) -> bool:
    """True only if the full rule would find no error, and nothing to flag."""
    truth, dtypes = expected.values, {actual.dtype, expected.values.dtype}
    is_comparable = dtypes <= _COMPARABLE_FLOATS or dtypes in _COMPARABLE_INTEGERS
    if isinstance(expected, SlicedExpected) or not is_comparable or actual.numel() > _MOST_AT_ONCE:
        return False
    return bool((_flat(actual) == _flat(truth)).all() & truth.any())


class _Comparison:
    """The rule applied to one tensor, a chunk at a time."""

    def __init__(self, name: str, actual: torch.Tensor, expected: Expected, tolerance: Tolerance) -> None:
        self._name, self._expected, self._tolerance = name, expected, tolerance
        self._shape, self._dtype = actual.shape, actual.dtype
        self._inexact, self._width = is_inexact(actual), 2 if actual.is_complex() else 1
        truth = expected.values.detach()
        truth = truth.to(torch.complex128) if self._width == 2 else truth
        self._actual = _flat(actual)
        self._truth = expected.slices if isinstance(expected, SlicedExpected) else _flat(truth)
        self._count = len(self._truth)
        torch_result, sensitivity = tolerance.torch_result, tolerance.sensitivity
        self._torch_result = _flat(expected.part_of(torch_result)) if torch.is_tensor(torch_result) else torch_result
        self._sensitivity = _flat(sensitivity) if torch.is_tensor(sensitivity) else sensitivity
        self._slack = None if expected.slack is None else _flat(expected.slack)
        self._torch_rms = 0.0 if torch_result is None else _rms(map(self._torch_error, self._parts()))

    @functools.cached_property
    def _rms(self) -> float:
        return max(self._truth_rms(), self._tolerance.least_rms)

    @property
    def _scale(self) -> float:
        return self._rms or 1.0

    def bad_among_the_first(self) -> int:
        """How many of the first values are wrong. Where most are, that spares a pass over all."""
        is_worthwhile = self._count > _CHUNK_A_THREAD and not isinstance(self._truth, Sliced)
        return int(self._measure(slice(0, _CHUNK_A_THREAD)).bad.sum()) if is_worthwhile else 0

    def is_plainly_right(self) -> bool:
        """True only if `verdict` would pass. It needs few passes over memory, since a plain bound is linear in size."""
        widening = (self._torch_result, self._sensitivity, self._slack)
        if not self._inexact or self._tolerance.least_rms or any(each is not None for each in widening):
            return False
        norms = []
        for part in self._parts():
            truth = self._truth[part].double()
            error = _difference(self._actual[part], truth)
            figures = torch.stack([torch.linalg.vector_norm(error, order) for order in (math.inf, 2)])
            least_bound, slope, least_allowed = self._plain_rule  # Only now, so that one wait for the device serves.
            largest, norm = figures.tolist()
            if not math.isfinite(largest):
                return False
            norms.append(norm if not largest or _LEAST_PLAIN_NORM < norm < math.inf else _norm(error))
            if largest > least_bound and not error.abs_().sub_(truth.abs(), alpha=slope).max() <= least_bound:
                return False
        return self._tolerance.prescribed or math.hypot(*norms) / math.sqrt(self._count) <= least_allowed

    @functools.cached_property
    def _plain_rule(self) -> tuple[float, float, float]:
        """The bound at a true value of 0, its growth with that value, and the least RMS error that is allowed."""
        units, bounds = self._bounds(slice(0), torch.tensor([0, self._rms], dtype=torch.float64, device="cpu"))
        (least_unit, typical_unit), (least_bound, typical_bound) = units.tolist(), bounds.tolist()
        least_allowed = _OVERALL_UNITS * math.hypot(least_unit, typical_unit - least_unit)
        return least_bound, (typical_bound - least_bound) / self._scale, least_allowed

    def verdict(self) -> Check:
        sums, maxima = np.zeros(len(_Totals._fields)), np.zeros(2)
        first_bad = None
        for part in self._parts():
            measured = self._measure(part)
            if self._tolerance.verdict_only and (bad_count := int(measured.bad.sum())):
                return _undescribed(self._name, bad_count)
            largest, totals = self._figures(measured)
            sums, maxima = sums + totals, np.maximum(maxima, largest)
            if first_bad is None and totals.bad:
                first_bad = part.start + int(measured.bad.to(torch.uint8).argmax())
            del measured  # Before the next chunk takes its memory.
        totals = _Totals(*sums.tolist())
        overall, allowed = self._scale * math.sqrt(totals.error2 / self._count), self._allowed_overall(totals)
        errors = [*maxima.tolist(), totals.error / self._count, totals.relative / self._count]
        found: dict[str, Any] = {name: value for name, value in zip(ERRORS, errors, strict=True) if value < math.inf}
        if first_bad is None and overall <= allowed:
            weak = self._rms <= allowed and not self._rejects_zeros()
            return Check(passed=True, flags=("weak_check",) if weak else (), note=self._expected.note, **found)
        if first_bad is None:
            reason = f"no element is far off, but the RMS error is {overall:.3g} where {allowed:.3g} is allowed"
            reason += f" (worst error {maxima[0]:.3g}), as from lower precision or a small bias"
        else:
            index = tuple(map(int, np.unravel_index(first_bad // self._width, self._shape)))
            found["first_bad_index"] = index
            if self._actual[first_bad].double().isnan():
                found["reason_code"] = "unwritten_output"
            found |= self._description(int(totals.bad))
            reason = (
                f"{int(totals.bad):,} of {self._count:,} values are wrong; worst error {maxima[0]:.3g}; first at "
                f"{list(index)}{' of the checked part' if self._expected.select else ''}: "
                f"{_shown(self._actual[first_bad])} for {_shown(self._truth[first_bad : first_bad + 1])}"
            )
            reason += "".join(f"; {words} {found[key]}" for key, words in _DESCRIBED.items() if found[key])
        return Check(
            passed=False, output=self._name, reason=f"{self._name}: {reason}", bad_count=int(totals.bad), **found
        )

    def _description(self, bad_count: int) -> dict[str, str | None]:
        """Where the wrong values lie, and what they have in common."""
        bad = torch.empty(self._count, dtype=torch.bool, device=self._actual.device)
        actual = self._actual.view(torch.uint8) if self._actual.itemsize == 1 else self._actual
        step, seen, values, truths = max(bad_count // _DESCRIBED_VALUES, 1), 0, [], []
        for part in self._parts():
            bad[part] = self._measure(part).bad
            places = bad[part].nonzero().flatten()
            places, seen = places[-seen % step :: step], seen + len(places)
            values.append(actual[part][places])
            truths.append(self._truth[part][places])
        whole = bad.view(self._shape) if self._width == 1 else bad.view(*self._shape, self._width).any(-1)
        return {
            "place": None if self._expected.select or bad_count == 1 else describe_place(whole),
            "pattern": describe_values(torch.cat(values).view(self._actual.dtype), torch.cat(truths)),
        }

    def _measure(self, part: slice) -> _Measured:
        actual, truth = self._actual[part].double(), self._truth[part].double()
        error, magnitude = (actual - truth).abs_(), truth.abs()
        is_finite = math.isfinite(error.max())  # Nearly always, and that spares half the passes over memory.
        size = magnitude if is_finite else _finite(magnitude)
        unit, bound = self._bounds(part, size)
        if not is_finite:
            agree = (actual == truth) | (actual.isnan() & truth.isnan())
            if self._inexact:
                # A true value at the edge of the dtype's range may round to infinity.
                agree |= (actual == truth * math.inf) & (size + bound > torch.finfo(self._dtype).max)
            error.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(agree, 0)
        if self._inexact and self._tolerance.only_finite:
            error.masked_fill_(~(magnitude <= torch.finfo(self._dtype).max), 0)
        if not self._inexact and not is_inexact(self._expected.values):
            # float64 cannot tell large integers apart.
            error = torch.maximum(error, (self._actual[part].long() != self._truth[part].long()).double())
        if self._tolerance.any_finite:
            error.masked_fill_(actual.isfinite(), 0)
        return _Measured(error, size, unit, bound, error > bound)

    def _figures(self, measured: _Measured) -> tuple[list[float], _Totals]:
        """The largest error and relative error, and the totals."""
        error, norm = measured.error, torch.linalg.vector_norm
        relative = error / measured.size.clamp(min=self._scale)
        beyond_atol = (error - self._expected.atol).clamp_(min=0) if self._expected.atol else error
        unit2 = (measured.unit / self._scale).square_()
        figures = [error.max(), relative.max(), measured.bad.sum(dtype=error.dtype), error.sum(), relative.sum()]
        figures += [unit2.sum(), norm(beyond_atol / self._scale).square_(), norm(unit2).square_()]
        values = torch.stack(figures).tolist()
        return values[:2], _Totals(*values[2:])

    def _rejects_zeros(self) -> bool:
        """A true NaN does not count: memory that was never written holds NaN too."""
        magnitudes = ((part, self._truth[part].double().abs()) for part in self._parts())
        return any((size > self._bounds(part, _finite(size))[1]).any() for part, size in magnitudes)

    def _bounds(self, part: slice, size: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each element's unit of rounding error, and the most error that it may have."""
        tolerance = self._tolerance
        if not self._inexact:
            return size, torch.full_like(size, self._expected.atol)
        if tolerance.prescribed:
            return size, size * (tolerance.rtol or 0) + (tolerance.atol or 0)
        limits = torch.finfo(self._dtype)
        eps = max(limits.eps, self._expected.eps or 0, tolerance.least_eps)
        noise = _SUMMATION_NOISE_FP64 if eps < _SUMMATION_NOISE_FP64 else _SUMMATION_NOISE
        tiny = 2 * limits.tiny  # With less, perfectly rounded subnormal values would fail the overall test.
        if self._sensitivity is None:
            unit = size * eps + (eps * (self._rms + tiny) + 2 * noise * self._rms)
        else:
            sensitivity = _finite(self._sensitivity[part])
            capped = sensitivity if tolerance.ill_conditioned else sensitivity.clamp(max=_MOST_SENSITIVITY * self._rms)
            unit = eps * (size + capped + tiny) + noise * (sensitivity + self._rms)
        if self._slack is not None:
            unit = unit + _finite(self._slack[part])
        bound = unit * _ELEMENT_UNITS + self._expected.atol
        if self._torch_result is not None:
            bound += _TORCH_ERROR_FACTOR * self._torch_error(part).clamp_(min=self._torch_rms)
        return unit, bound

    def _allowed_overall(self, totals: _Totals) -> float:
        if self._tolerance.prescribed or not self._inexact or not 0 < totals.unit4 < math.inf:
            return math.inf
        effective_count = totals.unit2 * (totals.unit2 / totals.unit4)  # The square alone may overflow.
        unit_rms = self._scale * math.sqrt(totals.unit2 / self._count)
        return _OVERALL_UNITS * (1 + 4 / math.sqrt(effective_count)) * unit_rms + _TORCH_ERROR_FACTOR * self._torch_rms

    def _torch_error(self, part: slice) -> torch.Tensor:
        assert self._torch_result is not None
        return _finite(self._torch_result[part].double() - self._truth[part].double()).abs_()

    def _truth_rms(self) -> float:
        sliced = self._truth if isinstance(self._truth, Sliced) else None
        if sliced is not None and sliced.rms is not None:
            return sliced.rms
        rms = _rms(self._truth[part].double() for part in self._parts())
        if sliced is not None:
            sliced.rms = rms
        return rms

    def _parts(self) -> Iterator[slice]:
        size = min(_CHUNK, _CHUNK_A_THREAD * torch.get_num_threads()) if self._actual.is_cpu else _CHUNK
        if isinstance(self._truth, Sliced):
            return self._truth.parts(size)
        return (slice(start, start + size) for start in range(0, self._count, size))


def _undescribed(name: str, bad_count: int) -> Check:
    return Check(passed=False, output=name, reason=f"{name} is wrong", bad_count=bad_count)


def _shown(value: torch.Tensor) -> str:
    """Whole numbers in full, since being one off is a failure."""
    return f"{value.item():.7g}" if is_inexact(value) else str(value.item())


def _difference(values: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
    """A device widens as it subtracts. The host would make a copy for that, which may as well hold the result."""
    if values.is_cpu or values.dtype not in _COMPARABLE_FLOATS:
        return values.to(wide.dtype, copy=True).sub_(wide)
    return values - wide


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)


def _rms(parts: Iterator[torch.Tensor]) -> float:
    """Values that are not finite count as 0."""
    norms, count = [], 0
    for part in parts:
        norms.append(_norm(part))
        count += len(part)
    return min(math.hypot(*norms) / math.sqrt(count), torch.finfo(torch.float64).max)


def _norm(values: torch.Tensor) -> float:
    if _LEAST_PLAIN_NORM < (norm := float(torch.linalg.vector_norm(values))) < math.inf:
        return norm
    # Scaled first, since the square of a large float64 is infinite and would allow any error.
    values = _finite(values)
    largest = values.abs().max().clamp_(min=torch.finfo(torch.float64).tiny)
    return float(torch.linalg.vector_norm(values / largest) * largest)
