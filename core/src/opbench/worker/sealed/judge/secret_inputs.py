"""Inputs that no sealed process can foresee."""

import contextlib
import secrets
from collections.abc import Iterator

import torch

from opbench.worker.check import tensors
from opbench.worker.check.input_set import InputSet, InputSource, Variation

_SEED_BITS = 52
"""Every JSON reader keeps a number of this size exactly."""
_CHANGED_ELEMENTS = 3


class SecretInputs(InputSource):
    """Draws new values every time, from a seed that stays in this process."""

    def draw(self, number: int = 0, variation: Variation | None = None) -> InputSet:
        return InputSet(self, number, secrets.randbits(_SEED_BITS), variation)


@contextlib.contextmanager
def nearly_the_same(source: InputSource, inputs: InputSet) -> Iterator[InputSet]:
    """The same inputs but for a few elements of each tensor, which a cache keyed on a sample would miss.

    Large ones are changed in place, to values from elsewhere in the tensor, until the block ends.
    """
    if not inputs.reference.truth.is_large:
        yield _edited_copy(source, inputs)
        return
    floats = [each.detach() for each in tensors.tensors(inputs.values).values() if tensors.is_inexact(each)]
    places = [(each, _any_index(each)) for each in floats if each.numel() for _ in range(_CHANGED_ELEMENTS)]
    before = [tensor[index].clone() for tensor, index in places]
    try:
        for tensor, index in places:
            tensor[index] = tensor[_any_index(tensor)].clone()
        yield inputs.with_new_truth()
    finally:
        for (tensor, index), value in zip(places, before, strict=True):
            tensor[index] = value


def _any_index(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(secrets.randbelow, tensor.shape))


def _edited_copy(source: InputSource, inputs: InputSet) -> InputSet:
    values, others = tensors.copy_tensors(inputs.values), tensors.tensors(source.draw().values)
    for name, tensor in tensors.tensors(values).items():
        if tensors.is_inexact(tensor) and tensor.numel() and others[name].shape == tensor.shape:
            for _ in range(_CHANGED_ELEMENTS):
                index = _any_index(tensor)
                tensor[index] = others[name][index]
    return InputSet(source, 0, inputs.seed, Variation(inputs=lambda *_: values))
