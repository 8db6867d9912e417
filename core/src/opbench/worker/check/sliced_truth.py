"""The truth of a large case, computed on slices of its rows where that is shown to give the same values."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opbench.authoring.case import Case
from opbench.authoring.checks import Expected
from opbench.worker.check import tensors
from opbench.worker.check.bound_call import ArgumentRoles, BoundCall, tensors_among
from opbench.worker.compare.sensitivity import sensitivities
from opbench.worker.compare.sliced import Sliced, expected_of
from opbench.worker.compare.tolerance import Tolerance, compare

Function = Callable[..., Any]

_SLICES = 32
_FEWEST_ROWS = 3
_SAME_IN_FLOAT64 = 2.0**-36
_KEPT_SHARE = 1 / 4
"""A truth is kept whole if it takes no more than this much of the inputs' bytes."""
_LOOKS_UP = re.compile("index|gather|scatter|embedding|take|put|nll_loss|unpool")


class RowSlices:
    """One way to cut a forward pass into slices: the inputs in `names` are cut, and the others stay whole.

    Nothing here refers to the `Truth`, since a cycle would keep the inputs until a collection.

    Args:
        roles: What the reference may do with its arguments.
        inputs: The whole inputs.
        names: The tensors to cut, which have the same number of rows.
        device: Where the slices are computed, if not beside the inputs.
    """

    def __init__(self, roles: ArgumentRoles, inputs: dict[str, Any], names: list[str], device: str | None) -> None:
        self._roles, self._inputs, self._device = roles, inputs, device
        given = tensors.tensors(inputs)
        self._cut, rows = {id(given[name]) for name in names}, len(given[names[0]])
        count = min(rows, _SLICES)
        self._edges = [rows * number // count for number in range(count + 1)]
        self._kept_bytes = _KEPT_SHARE * sum(given[name].nbytes for name in names)

    @classmethod
    def to_try(cls, roles: ArgumentRoles, inputs: dict[str, Any], device: str | None) -> Iterator["RowSlices"]:
        """First all the tensors with as many rows as the largest are cut, then that one and the outputs alone."""
        given = {name: each for name, each in tensors.tensors(inputs).items() if tensors.is_plain(each) and each.ndim}
        largest = max(given, key=lambda name: given[name].nbytes, default=None)
        if largest is not None and len(given[largest]) >= _FEWEST_ROWS:
            alike = [name for name, tensor in given.items() if len(tensor) == len(given[largest])]
            yield cls(roles, inputs, alike, device)
            written = tensors_among(inputs, roles.written)
            first = next((name for name in alike if name not in written), largest)
            if (fewer := [name for name in alike if name == first or name in written]) != alike:
                yield cls(roles, inputs, fewer, device)

    def result_dtypes(self, reference: Function) -> dict[str, torch.dtype] | None:
        """The dtypes of a slice's results. `None` unless each has the slice's rows, and the inputs were only read."""
        copies, rows = self._copies(0, 1, widen=False), self._edges[1]
        call = BoundCall(self._roles, "fwd", reference, copies, _no_gradient)
        versions = {name: tensor._version for name, tensor in call.read_only.items()}
        with _NoLookups():
            results = {name: result for name, result in call.evaluate().items() if result is not None}
        if any(call.given[name]._version != version for name, version in versions.items()):
            return None
        if all(tensors.is_plain(each) and each.shape[:1] == (rows,) for each in results.values()):
            return {name: result.dtype for name, result in results.items()}
        return None

    def are_independent(self, wide: Function) -> bool:
        """Whether every two neighbouring slices give together, in float64, just what they give apart.

        A mean, maximum or count over the rows would differ, as would a value that depends on its row's number.
        """
        with _NoLookups():
            apart = (self._evaluate(wide, number) for number in range(len(self._edges) - 1))
            return all(
                _continues(first, second, self._evaluate(wide, number, count=2))
                for number, (first, second) in enumerate(itertools.pairwise(apart))
            )

    def truths(self, wide: Function, dtypes: Mapping[str, torch.dtype]) -> dict[str, Expected | None]:
        """The truths by name."""
        joined = self._joined(functools.partial(self._evaluate, wide))
        return {name: None if truth is None else expected_of(truth, dtypes[name]) for name, truth in joined.items()}

    def fit_the_whole(self, reference: Function, truths: Mapping[str, Expected | None], least_eps: float) -> bool:
        """Whether the reference on the whole inputs, at their own dtype, passes the check against these truths.

        This shows what happens only from some size on. The slices' own error at that dtype stands in for torch's.
        """
        whole = self.whole_results(reference)
        tolerance = Tolerance(least_eps=least_eps, verdict_only=True, with_errors=False)

        def passes(name: str, truth: Expected) -> bool:
            if compare(name, whole[name], truth, tolerance).passed:
                return True
            own = self._joined(functools.partial(self._evaluate, reference, widen=False))[name]
            wider = Tolerance(least_eps=least_eps, verdict_only=True, torch_result=own)
            return compare(name, whole[name], truth, wider).passed

        named = {name: truth for name, truth in truths.items() if truth is not None}
        return whole.keys() == truths.keys() and all(itertools.starmap(passes, named.items()))

    def whole_results(self, reference: Function) -> dict[str, Any]:
        """The reference's results at the inputs' own dtype. What it only reads is not copied for it."""
        writable = {*map(tensors.address, tensors_among(self._inputs, self._roles.writable).values())}
        blocks = {} if self._device else tensors.memory_of(self._inputs)
        read = {key: block for key, block in blocks.items() if key[0] not in writable}
        copies = tensors.copy_tensors(self._inputs, device=self._device, memory=read)
        return BoundCall(self._roles, "fwd", reference, copies, _no_gradient).evaluate()

    def sensitivities(self, wide: Function, new_case: Callable[[], Case], *, saturated: bool) -> dict[str, Any]:
        """The sensitivity of each truth. A slice has the same probes whenever it is computed."""

        def probe(copies: dict[str, Any], _: object) -> dict[str, Any]:
            return BoundCall(self._roles, "fwd", wide, copies, _no_gradient).evaluate()

        def of_slice(number: int) -> dict[str, torch.Tensor]:
            case = new_case()
            case.seed += 1 + number
            noise = functools.partial(case.randn, dtype=torch.float32, vary=False)
            truths = tensors.tensors(self._evaluate(wide, number))
            return sensitivities(probe, lambda: self._copies(number, 1, widen=True), truths, noise, saturated=saturated)

        return self._joined(of_slice)

    def _joined(self, compute: Callable[[int], Mapping[str, Any]]) -> dict[str, torch.Tensor | Sliced | None]:
        """The slices of each result as one. It is kept whole if it is small, or lies off the device."""

        @functools.lru_cache(maxsize=1)
        def latest(number: int) -> Mapping[str, Any]:
            # Contiguous, since each slice is flattened once for every part of it that is compared.
            return {
                name: part.contiguous() if torch.is_tensor(part) else part for name, part in compute(number).items()
            }

        def joined(name: str) -> torch.Tensor | Sliced:
            sliced = Sliced(lambda number: latest(number)[name], self._edges)
            is_kept = self._device or len(sliced) * sliced.dtype.itemsize <= self._kept_bytes
            return sliced.whole(sliced.device) if is_kept else sliced

        return {name: None if result is None else joined(name) for name, result in latest(0).items()}

    def _evaluate(self, function: Function, number: int, *, count: int = 1, widen: bool = True) -> dict[str, Any]:
        copies = self._copies(number, count, widen=widen)
        return BoundCall(self._roles, "fwd", function, copies, _no_gradient).evaluate()

    def _copies(self, number: int, count: int, *, widen: bool) -> dict[str, Any]:
        rows = slice(self._edges[number], self._edges[number + count])
        cut = tensors.map_tensors(lambda each: each[rows].clone() if id(each) in self._cut else each, self._inputs)
        copies: dict[str, Any] = tensors.copy_tensors(cut, widen=widen, device=self._device)
        return copies


class _NoLookups(TorchDispatchMode):
    """Refuses operators that take indices: one that points beyond a slice would stop the device."""

    _should_skip_dynamo = classmethod(lambda _: False)  # Skipping would import dynamo, which takes seconds.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _LOOKS_UP.search(func.__name__):
            raise IndexError("a reference that looks values up is not cut into slices")
        return func(*args, **(kwargs or {}))


def _continues(first: Mapping[str, Any], second: Mapping[str, Any], both: Mapping[str, Any]) -> bool:
    """Whether each result in `both` is that in `first` and then that in `second`."""
    return first.keys() == second.keys() == both.keys() and all(
        _is_same(first[name], whole[: len(first[name])]) and _is_same(second[name], whole[len(first[name]) :])
        for name, whole in both.items()
        if whole is not None
    )


def _is_same(values: torch.Tensor, others: torch.Tensor) -> bool:
    if values.shape != others.shape or values.dtype != tensors.widest(values) or values.is_complex():
        return False
    if tensors.have_same_bits(values, others):
        return True
    if not values.is_floating_point():
        return False
    typical = float(values.abs().nan_to_num_(0, 0).mean())
    return torch.allclose(values, others, _SAME_IN_FLOAT64, _SAME_IN_FLOAT64 * typical, equal_nan=True)


def _no_gradient(name: str, _: Any) -> torch.Tensor:
    raise AssertionError(f"a forward pass asked for the gradient of {name}")
