"""The float64 truth, with the error that honest rounding inside a kernel may add to each value.

A fused kernel rounds the softmax weights, and their gradients, to the operands' dtype before it multiplies by them. So
a value's error follows the root sum of squares of its terms, which can be far above the value itself.
"""

import functools
from typing import Any, NamedTuple

import torch
from attrs import evolve
from torch import Tensor

from opbench import Case, Expected
from opbench.sdk import relative_distance
from opbench_ops_attention.masks import Mask
from opbench_ops_attention.operands import QUANTISED, dequantised, mask_of, stored, unquantised
from opbench_ops_attention.reference import Attention, Chunk, product

_TILE = 128
_PAIRS_ON_CPU = 2**26
_PAIRS_ON_DEVICE = 2**32
"""The query-key pairs whose forward truth takes about a second."""
_ERROR_SAMPLE_SHARE = 8


class Steps(NamedTuple):
    """The relative rounding steps of a softmax weight and of a score."""

    weight: float
    score: float
    fixed: float = 0
    """The step of weights that are rounded to integers, relative to the largest of their row."""


def _steps(case: Case) -> Steps:
    if case["dtype"] in QUANTISED:
        # Weights may be e4m3, and tensor cores sum fp8 products with about 14 bits.
        return Steps(weight=1.5 * torch.finfo(torch.float8_e4m3fn).eps, score=2.0**-11)
    fixed = 1 / torch.iinfo(torch.int8).max if case.get("compute_dtype") == "int8" else 0
    return Steps(weight=torch.finfo(case.dtype).eps, score=2.0**-21, fixed=fixed)


def truth(case: Case, inputs: dict[str, Any]) -> Expected:
    """The float64 output and gradients of a case, each with its allowed error."""
    q, k, v = (tensor.detach() for tensor in dequantised(inputs, torch.float64))
    attention = Attention(q, k, v, mask_of(inputs), torch.float64, inputs.get("scale"))
    budget = _PAIRS_ON_CPU if q.device.type == "cpu" else _PAIRS_ON_DEVICE
    part = (
        _sample_rows(attention, budget, case.seed)
        if case.mode == "fwd"
        else _sample_groups(attention, budget, case.seed)
    )
    if case.input_set == "plain":
        _record_errors(case, inputs, attention, _sample_rows(attention, budget // _ERROR_SAMPLE_SHARE, case.seed))
    solver = _Solver(attention, part, _steps(case), case.dtype)
    dtype = torch.bfloat16 if "quant" in inputs else case.dtype
    expected = solver.expected(*solver.forward(), q.shape, dtype)
    if case.mode == "fwd":
        return expected
    return evolve(expected, backward=functools.partial(solver.gradients, (q.shape, k.shape, v.shape)))


class _Solver:
    """Computes the output and gradients in float64, a chunk of rows at a time."""

    def __init__(self, attention: Attention, part: Chunk, steps: Steps, dtype: torch.dtype) -> None:
        self._attention, self._part, self._steps, self._dtype = attention, part, steps, dtype

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output and its slack."""
        pieces = [
            torch.cat([torch.stack(self._forward(chunk)[2:]) for chunk in chunks], 3)
            for chunks in self._attention.chunks(self._part)
        ]
        output, variance = torch.cat(pieces, 1)
        return output, variance.sqrt_()

    def gradients(self, shapes: tuple[torch.Size, ...], incoming: Tensor) -> dict[str, Expected]:
        incoming = self._attention.grouped(incoming.to(self._attention.q.device))
        pieces = []
        for chunks in self._attention.chunks(self._part):
            dq, dk, dv = self._backward(chunks[0], incoming)
            rows = [dq]
            for chunk in chunks[1:]:
                dq, more_dk, more_dv = self._backward(chunk, incoming)
                rows.append(dq)
                dk, dv = dk + more_dk, dv + more_dv
            pieces.append((torch.cat(rows, 3), dk, dv))
        totals = (torch.cat(parts, 1) for parts in zip(*pieces, strict=True))
        return {
            name: self.expected(values, variance.sqrt_(), shape, self._dtype)
            for name, (values, variance), shape in zip("qkv", totals, shapes, strict=True)
        }

    def expected(self, values: Tensor, slack: Tensor, shape: torch.Size, dtype: torch.dtype) -> Expected:
        attention, (groups, rows) = self._attention, self._part
        if values.numel() == shape.numel():
            return Expected(values.reshape(shape), dtype=dtype, slack=slack.reshape(shape))
        all_groups, all_rows = map(len, attention.everything)
        sampled = f"{len(rows):,} of {all_rows:,} query rows"
        if len(groups) < all_groups:
            sampled = f"{len(groups):,} of {all_groups:,} key-value heads with their query heads"

        def select(result: Tensor) -> Tensor:
            grouped = attention.grouped(result)
            if len(groups) < all_groups:
                return grouped[groups.to(result.device)]
            return grouped[:, :, rows.to(result.device)]

        note = f"checked on a seeded sample of {sampled}, the first and last included"
        return Expected(values, dtype=dtype, shape=tuple(shape), select=select, slack=slack, note=note)

    def _forward(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The weights and their variances, and the output and its variance."""
        q, k, v = self._attention.operands(chunk)
        scores = product(q * self._attention.scale, k.mT)
        # A norm, unlike a maximum, is defined where there are no keys.
        largest = torch.linalg.vector_norm(scores, torch.inf if scores.shape[-1] else 2, -1, keepdim=True)
        weights = self._attention.softmax(scores, chunk)
        variances = (weights * (self._steps.weight + self._steps.score * largest)).square_()
        if self._steps.fixed:  # A weight under half a step becomes zero, and is off by no more than itself.
            variances += (2 * weights).minimum(self._steps.fixed * weights.amax(-1, keepdim=True)).square_()
        return weights, variances, product(weights, v), product(variances, v.square())

    def _backward(self, chunk: Chunk, incoming: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The chunk's dQ and its share of dK and dV, each stacked on its variance."""
        q, k, v = self._attention.operands(chunk)
        q, k = q * self._attention.scale, k * self._attention.scale
        d_output = self._attention.pick(incoming, chunk).double()
        weights, variances, output, output_variance = self._forward(chunk)
        centred = product(d_output, v.mT).sub_((d_output * output).sum(-1, keepdim=True))
        d_scores, d_variances = weights * centred, variances * centred.square_()
        # Kernels centre with the output as they stored it, which shifts a whole row of dS at once. dP and the
        # centre are sums over a head, whose errors remain where the two cancel, as for a row with one key.
        step = self._steps.weight + self._steps.score * q.shape[-1] ** 0.5
        stored_variance = output_variance + (step * output).square()
        shift = (d_output.square() * stored_variance).sum(-1, keepdim=True)
        dq_variance = product(d_variances, k.square()) + shift * product(weights, k).square()
        dk_variance = _summed(d_variances, q.square()) + _summed(weights.square(), shift * q.square())
        return (
            torch.stack((product(d_scores, k), dq_variance)),
            torch.stack((_summed(d_scores, q), dk_variance)),
            torch.stack((_summed(weights, d_output), _summed(variances, d_output.square()))),
        )


def _summed(weights: Tensor, rows: Tensor) -> Tensor:
    """For each key, the weighted sum of `rows` over a group's heads and queries."""
    return (weights.flatten(1, 2).mT @ rows.flatten(1, 2))[:, None]


def _sample_rows(attention: Attention, budget: int, seed: int) -> Chunk:
    groups, rows = attention.everything
    affordable = budget // max(1, len(groups) * attention.q.shape[1] * attention.mask.kv_len)
    return Chunk(groups, _sample(rows, max(affordable, 3 * _TILE), _TILE, seed))


def _sample_groups(attention: Attention, budget: int, seed: int) -> Chunk:
    """dK and dV sum over every row of a group, so a backward pass is sampled by whole groups."""
    groups, rows = attention.everything
    affordable = budget // 2 // max(1, len(rows) * attention.q.shape[1] * attention.mask.kv_len)
    return Chunk(_sample(groups, max(affordable, 2), 1, seed), rows)


def _sample(indices: Tensor, count: int, ends: int, seed: int) -> Tensor:
    """`count` of the indices: `ends` at each end, and the rest at random."""
    if count >= len(indices):
        return indices
    shuffled = torch.randperm(len(indices) - 2 * ends, generator=torch.Generator().manual_seed(seed % 2**63))
    middle = shuffled[: count - 2 * ends].sort().values.to(indices.device) + ends
    return torch.cat((indices[:ends], middle, indices[-ends:]))


def _record_errors(case: Case, inputs: dict[str, Any], given: Attention, part: Chunk) -> None:
    """How far quantising alone, and dropping blocks alone, move the result from dense, unquantised attention."""
    if "quant" not in inputs and "block_mask" not in inputs:
        return
    operands = _before_quantising(case, inputs) if "quant" in inputs else dequantised(inputs, torch.float64)
    if operands is None:
        return
    dense = given.mask._replace(block_mask=None)

    def output(operands: tuple[Tensor, Tensor, Tensor], mask: Mask) -> Tensor:
        return Attention(*operands, mask, torch.float64).output(part)

    exact = output(operands, dense)
    if "quant" in inputs:
        case.record("quant_error", relative_distance(output(dequantised(inputs, torch.float64), dense), exact))
    if "block_mask" in inputs:
        case.record("sparse_error", relative_distance(output(operands, given.mask), exact))


def _before_quantising(case: Case, inputs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor] | None:
    """Q, K and V drawn again. `None` if saved tensors have taken their place, whose originals are not known."""
    drawn = unquantised(Case(case, device=case.device, seed=case.seed, random_device=case.generator.device))
    again, device = stored(drawn, case["dtype"]), inputs["q"].device
    if not all(torch.equal(again[name].view(torch.uint8).to(device), inputs[name].view(torch.uint8)) for name in drawn):
        return None
    return drawn["q"].to(device), drawn["k"].to(device), drawn["v"].to(device)
