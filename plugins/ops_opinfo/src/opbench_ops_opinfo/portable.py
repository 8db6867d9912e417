"""The samples that a right device may answer otherwise than the host."""

import math
import re

import torch

from opbench_ops_opinfo.database import OpInfo, SampleInput

_LOOK_FOR_SPECIAL_VALUES = re.compile(r"eq|ne|[lg][et]|is(in|close|nan|finite|(pos|neg)?inf)|logical_\w+")
_BREAK_TIES_FREELY = re.compile(r"m?sort|topk|kthvalue|mode|(masked\.|nan)?median|(nan)?quantile")
_LARGEST_EXPONENT = 100
_STEP_ROUNDING = 1e-5
"""The relative error of a value that was stepped to, or raised to a power, in float32."""


def why_not_portable(info: OpInfo, given: SampleInput, *, backward: bool) -> str | None:
    """What torch leaves to each backend, or offers on the CPU alone."""
    name, first = info.name, given.input
    if given.kwargs.get("driver") not in (None, "gels"):
        return "its driver is LAPACK's own"
    if given.kwargs.get("dropout_p"):
        return "it is random, and others are not"
    if name == "unique" and not given.kwargs.get("sorted", True):
        return "its order is free"
    if name == "byte" and first.dtype.is_signed and (first.is_floating_point() or first.is_complex()):
        return "negative floats have no unsigned value" if (first.real < 0).any() else None
    if name in ("linspace", "logspace") and _truncates_near_whole_numbers(name, given):
        return "rounding decides which whole number it gives"
    if info.full_name == "linalg.pinv.singular" and 0 < first.shape[-1] < min(first.shape[-2], given.args[0].shape[-2]):
        return "rounding decides its rank"
    if backward and name == "logcumsumexp" and (first.abs() > _LARGEST_EXPONENT).any():
        return "its gradient is the exponential of a rounding error"
    mask = given.kwargs.get("attn_mask")
    if backward and mask is not None and mask.requires_grad and mask.itemsize == 2:
        return "the host finds a mask's gradient in float32, where a fused kernel rounds"
    if backward and _BREAK_TIES_FREELY.fullmatch(name) and first.unique().numel() < first.numel():
        return "the gradient may go to either of two equal values"
    return None


def adjust_values(info: OpInfo, tensors: list[torch.Tensor]) -> None:
    """Changes in place the values that would let a wrong kernel pass, or a right one fail."""
    if _LOOK_FOR_SPECIAL_VALUES.fullmatch(info.name):
        for tensor in tensors:
            _plant_special_values(tensor.detach())
    elif info.full_name == "div.trunc_rounding" and len(tensors) == 2 and tensors[0].is_floating_point():
        _clear_borderline_quotients(tensors[0].detach(), tensors[1].detach())
    elif info.name == "nn.functional.ctc_loss":
        _favour_the_blank(tensors[0].detach())
    elif info.name == "nn.functional.scaled_dot_product_attention":
        for tensor in tensors[:2]:  # torch's values saturate the softmax, and then its gradients are rounding errors.
            tensor.detach().div_(8)


def _plant_special_values(tensor: torch.Tensor) -> None:
    """Puts them first in a tensor that has room. Without them, an operator that always says no would pass."""
    values = (0, 1, math.nan, math.inf, -math.inf) if tensor.is_floating_point() else (0, 1)
    if tensor.is_contiguous() and tensor.numel() > len(values):
        tensor.view(-1)[: len(values)] = torch.tensor(values)


def _clear_borderline_quotients(dividend: torch.Tensor, divisor: torch.Tensor) -> None:
    """A kernel may round a quotient to the dtype before it truncates it, which makes 3 of 2.999."""
    exact = dividend.double() / divisor.double()
    borderline = exact.to(dividend.dtype).trunc() != exact.trunc().to(dividend.dtype)
    dividend.masked_fill_(borderline.sum_to_size(dividend.shape) > 0, 0)


def _favour_the_blank(log_probs: torch.Tensor) -> None:
    """torch's values give losses of several hundred, and a rounding of those is a relative error in each gradient."""
    logits = log_probs / 8
    logits[..., 0] += 3
    log_probs.copy_(logits.log_softmax(-1))


def _truncates_near_whole_numbers(name: str, given: SampleInput) -> bool:
    """The host steps in float64 and CUDA in float32, so one may truncate 3.0 and the other 2.9999998."""
    dtype = given.kwargs.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return False
    start, end, (steps, *base) = int(given.input), int(given.args[0]), given.args[1:]
    if name == "linspace" and (steps < 2 or (end - start) % (steps - 1) == 0):
        return False  # Whole steps are exact.
    values = getattr(torch, name)(start, end, steps, *base, dtype=torch.float64)
    values = values[1:-1] if name == "linspace" else values[values != 1]
    return bool(((values - values.round()).abs() < _STEP_ROUNDING * values.abs()).any())
