"""Checks the result of every timed call, between timings, at the cost of comparing it with one that passed."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opbench.worker.check import tensors

_SUMMATION_NOISE = 2.0**-16
_WORDS_A_ROW = 2**12


class KnownGood:
    """A copy of the named outputs of a call that passed the full check. Of `large` ones, only a fingerprint."""

    def __init__(self, outputs: Mapping[str, Any], *, large: bool = False) -> None:
        self._outputs = {
            name: _Fingerprint(value) if large and tensors.is_plain(value) else _dense_copy(value)
            for name, value in outputs.items()
        }
        self._bounds: dict[str, float] = {}

    def equals(self, outputs: Mapping[str, Any]) -> bool:
        """Whether outputs have the same bits, and so would get the same verdict and errors."""
        return outputs.keys() == self._outputs.keys() and all(map(self._equals, outputs, outputs.values()))

    def matches(self, outputs: Mapping[str, Any]) -> bool:
        """Whether outputs are the same, or within the one rounding step by which another order of sums moves them.

        If they are not, they may still be right, and need the full check.
        """
        return outputs.keys() == self._outputs.keys() and all(
            self._equals(name, value) or self._is_close(name, value) for name, value in outputs.items()
        )

    def _equals(self, name: str, value: Any) -> bool:
        known = self._outputs[name]
        if isinstance(known, _Fingerprint):
            return known.matches(value)
        if isinstance(known, int | float | complex | str | None):
            return type(value) is type(known) and value == known
        return _have_one_form(value, known) and tensors.have_same_bits(value, known)

    def _is_close(self, name: str, value: Any) -> bool:
        known: Any = self._outputs[name]
        if not (_have_one_form(value, known) and known.is_floating_point() and known.itemsize > 1):
            return False
        eps = torch.finfo(known.dtype).eps
        if name not in self._bounds:
            rms = float(torch.linalg.vector_norm(known, dtype=torch.promote_types(known.dtype, torch.float32)))
            self._bounds[name] = (
                (eps + (_SUMMATION_NOISE if known.itemsize < 8 else 0)) * rms / known.numel() ** 0.5 / 4
            )
        return self._bounds[name] < torch.inf and torch.allclose(value.detach(), known, eps, self._bounds[name])


class _Fingerprint:
    """Sums of a tensor's bits under random weights. Other bits give the same sums with a chance of 2⁻³² at most."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._form = tensor.shape, tensor.dtype, tensor.device
        random = bytearray(secrets.token_bytes(_WORDS_A_ROW * torch.int64.itemsize))
        self._weights = torch.frombuffer(random, dtype=torch.int64).to(tensor.device)
        self._sums = list(self._sums_of(tensor))

    def matches(self, value: Any) -> bool:
        is_alike = tensors.is_plain(value) and (value.shape, value.dtype, value.device) == self._form
        return is_alike and all(map(torch.equal, self._sums_of(value), self._sums))

    def _sums_of(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        for piece in tensors.pieces(tensor.detach()):
            # Words of 64 bits would not do: two changes of the highest bit cancel under any weights.
            word = {1: torch.uint8, 2: torch.int16}.get(piece.itemsize, torch.int32)
            words = piece.contiguous().as_strided((piece.numel(),), (1,)).view(word)
            if lacking := -len(words) % _WORDS_A_ROW:
                words = torch.cat([words, words.new_zeros(lacking)])
            yield words.view(-1, _WORDS_A_ROW).long().mul_(self._weights).sum(1)


def _have_one_form(value: Any, known: Any) -> bool:
    if not (torch.is_tensor(value) and torch.is_tensor(known) and value.layout == torch.strided):
        return False
    return (value.shape, value.dtype, value.device) == (known.shape, known.dtype, known.device)


def _dense_copy(value: Any) -> Any:
    return value.detach().to_dense().clone() if torch.is_tensor(value) else value
