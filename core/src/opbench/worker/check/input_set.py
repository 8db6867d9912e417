"""The inputs of a case: one set of them, and where sets come from."""

import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from attrs import frozen

from opbench.authoring.case import Case
from opbench.authoring.op import Implementation, Op
from opbench.authoring.platform import Platform
from opbench.errors import BadInput
from opbench.model.job import Job
from opbench.worker.check import real_inputs, strides, tensors
from opbench.worker.check.bound_call import ArgumentRoles
from opbench.worker.check.reference import Reference
from opbench.worker.check.truth import Truth
from opbench.worker.compare.tolerance import Tolerance

_SEED_STRIDE = 1_000_003
_OTHER_STREAM = 0x5DEECE66D
"""Keeps what initialisers and random ops draw apart from the case's own inputs."""


@frozen(kw_only=True)
class Variation:
    """How a hazard changes an op's ordinary inputs, or the way in which their results are judged."""

    draws: Callable[[torch.Tensor, torch.dtype], None] | None = None
    """Changes in place the values that the op leaves free: those from `Case.randn`."""
    inputs: Callable[[Case, dict[str, Any]], Mapping[str, Any] | None] | None = None
    gradient: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Lays out each incoming gradient."""
    only_finite: bool = False
    """True to accept any result where the truth is not a finite number of the result's dtype."""
    any_finite: bool = False
    """True to accept every finite result, where ties or kinks leave more than one right."""
    rescales: bool = False
    """True if results grow so that the user's `atol` does not fit them. With one, they need then only be finite."""
    truth_device: str | None = None
    least_eps: float = 0


class InputSet:
    """One set of inputs, as `values`, with the `reference` that says which results are right for it."""

    def __init__(self, source: "InputSource", number: int, seed: int, variation: Variation | None = None) -> None:
        op, settings, varied = source.op, source.job.settings, variation or Variation()
        self.seed = seed
        """The `seed` setting that gives these values."""
        self.is_varied = not (varied.draws or varied.inputs)
        """False if the variation found nothing to change."""
        new_case: Callable[[], Case] = functools.partial(_new_case, op, source.job, source.platform, number, seed)
        self.case = new_case()
        source.platform.refuse(self.case)
        source.platform.seed((self.case.seed ^ _OTHER_STREAM) % 2**63)
        self.values = self._drawn(op, varied)
        if settings.inputs:
            self.values = real_inputs.replace_inputs(self.values, settings.inputs)
            self.case.recorded.clear()  # Those facts were about the generated inputs.
        if settings.strides:
            self.values = strides.laid_out(self.values, settings.strides)
        roles = ArgumentRoles.of(op)
        known = {*self.values, *op.features}  # An input that is a feature comes only with the cases that need it.
        if unknown := [name for name in (*roles.differentiable, *roles.writable) if name not in known]:
            raise BadInput.unknown(f"input of {op.name}", unknown[0], self.values)
        # A copy, since the source holds its first set, and a cycle would keep device memory until a collection.
        others = None if settings.inputs else functools.partial(_other_truths, source.copy(), number, seed, variation)
        atol = sys.float_info.max if varied.rescales and settings.has_tolerance else settings.atol
        self._new_truth = functools.partial(
            Truth,
            op,
            self.case,
            new_case,
            self.values,
            source.platform,
            truth_device=varied.truth_device or source.platform.truth_device,
            lay_out_gradient=varied.gradient,
            gradients_cancel=bool(varied.draws or varied.gradient),
            may_weaken=not settings.sealed,
        )
        given = Tolerance(
            atol=atol,
            rtol=settings.rtol,
            any_finite=varied.any_finite,
            only_finite=varied.only_finite,
            least_eps=varied.least_eps,
        )
        self._new_reference = functools.partial(
            Reference, given=given, torch_backend=source.torch_backend, other_truths=others
        )
        self.reference = self._new_reference(self._new_truth())

    def with_new_truth(self, **options: Any) -> Self:
        """The same tensors with a truth of their own: after a change in place, or with other options of `Truth`."""
        other = copy.copy(self)
        other.reference = self._new_reference(self._new_truth(**options))
        return other

    def _drawn(self, op: Op, variation: Variation) -> dict[str, Any]:
        def edit(values: torch.Tensor, dtype: torch.dtype) -> None:
            if variation.draws and dtype.is_floating_point:
                variation.draws(values, dtype)
                self.is_varied = True

        self.case.edit = edit if variation.draws else None
        try:
            values = dict(op.inputs(self.case))
        finally:
            self.case.edit = None
        if variation.draws and not self.case.draws:
            # The op drew with torch's own functions. Floats of both signs are taken to be free.
            for tensor in tensors.tensors(values).values():
                if _is_signed(tensor):
                    edit(tensor.detach(), tensor.dtype)
        if variation.inputs and (changed := variation.inputs(self.case, values)) is not None:
            values, self.is_varied = dict(changed), True
        return values


class InputSource:
    """Draws the input sets of a job's case from its `seed`. The first set is the one that is timed, and is kept."""

    def __init__(self, op: Op, job: Job, platform: Platform, torch_backend: Implementation | None = None) -> None:
        self.op, self.job, self.platform, self.torch_backend = op, job, platform, torch_backend
        self._first: InputSet | None = None

    def draw(self, number: int = 0, variation: Variation | None = None) -> InputSet:
        """The set at this place among the op's `input_sets`."""
        if number or variation:
            return InputSet(self, number, self.job.settings.seed or 0, variation)
        self._first = self._first or InputSet(self, 0, self.job.settings.seed or 0)
        return self._first

    def forget(self) -> None:
        """Lets go of the first set. It is drawn again if it is asked for."""
        self._first = None

    def copy(self, job: Job | None = None) -> Self:
        """A source like this one that holds no inputs yet, perhaps for another case."""
        return type(self)(self.op, job or self.job, self.platform, self.torch_backend)

    def new_case(self) -> Case:
        """The case that a backend is built for."""
        return _new_case(self.op, self.job, self.platform, 0, self.job.settings.seed or 0)


def _other_truths(source: InputSource, number: int, seed: int, variation: Variation | None) -> Iterator[dict[str, Any]]:
    """The truths of ever more inputs of the same kind."""
    for step in itertools.count(1):
        yield InputSet(source, number, seed + step * _OTHER_STREAM, variation).reference.expected


def _is_signed(tensor: torch.Tensor) -> bool:
    is_matrix = (
        tensors.is_plain(tensor) and tensor.is_floating_point() and tensor.is_contiguous() and tensor.itemsize > 1
    )
    return is_matrix and bool(tensor.min() < 0 < tensor.max())


def _new_case(op: Op, job: Job, platform: Platform, number: int, seed: int) -> Case:
    return Case(
        {**op.params, **job.case},
        device=platform.torch_device,
        mode=job.mode,
        seed=seed + number * _SEED_STRIDE,
        input_set=op.input_sets[number],
        platform=platform.name,
        random_device=platform.random_device,
    )
