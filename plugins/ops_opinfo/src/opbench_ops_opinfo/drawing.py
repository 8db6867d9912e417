"""Chooses a case's samples: those that have one right answer, which the host knows and the device can hold."""

import functools
import random
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from attrs import evolve
from torch.utils import _pytree as pytree

from opbench import Case, Unsupported
from opbench.sdk import copy_tensors, describe, one_line
from opbench_ops_opinfo import database, portable
from opbench_ops_opinfo.answers import answer_of, as_it_is
from opbench_ops_opinfo.database import OpInfo, SampleInput
from opbench_ops_opinfo.sample import Sample

Tensors = dict[str, torch.Tensor]

_HOST = torch.device("cpu")
_MOST_ELEMENTS = 2**16
_MOST_HOST_ERROR = 1 / 8
"""Of the largest true value. The allowed error grows with the host's, so beyond this nearly anything would pass."""
_FEW_VALUES, _MOST_HOST_STEPS, _MOST_HOST_NOISE = 64, 2, 2.0**-18
"""With few values, a host's error above both these is one chance draw, which says too little of a device's."""
_CANCELLED = 1e-5
"""A gradient below this is nothing beside the incoming one, which is about 1."""
_HEADROOM = 8
_DEFINED_BY_THE_DTYPE = ("nextafter", "hash_tensor", "nan_to_num")
_FIRST_EMPTY = 4
"""One sample without elements comes after so many others, and the rest last. Most of some operators' are empty."""
_LEAVE_VALUES_UNSET = re.compile(r"(new_)?empty(_\w+)?|.*_(flash|efficient)_attention_forward")
"""Only the newest versions of torch mark these in their records."""
_TAKE_HOST_TENSORS = ("tensor_split",)


class _LeftOut(Exception):
    """Why a sample cannot be used."""


class _NoRoom(_LeftOut):
    """The device cannot hold one of the sample's dtypes."""


def draw(info: OpInfo, case: Case) -> tuple[list[Sample], Tensors]:
    """A case's samples, and their tensors on the host. Those that get gradients have `requires_grad`."""
    _require_dtype(info, case)
    samples: list[Sample] = []
    tensors: Tensors = {}
    left_out: list[_LeftOut] = []
    for number, given in _in_turn(info, case):
        try:
            sample, own = _tried_on_the_host(info, case, number, given)
        except _LeftOut as why:
            left_out.append(why)
            continue
        samples.append(sample)
        tensors |= own
        if len(samples) >= case["samples"]:
            break
    if not samples:
        raise _none_left(left_out)
    samples.sort(key=lambda sample: sample.number)
    case.record("samples", [sample.number for sample in samples])
    if left_out:
        case.record("left_out", dict(Counter(map(str, left_out))))
    return samples, tensors


def _require_dtype(info: OpInfo, case: Case) -> None:
    name, backward = case["dtype"], case.mode != "fwd"
    if backward and case.dtype not in info.supported_backward_dtypes("cpu"):
        raise Unsupported(f"the host has no backward pass in {name}", code="no_truth")
    if not _holds(case.device, case.dtype):
        raise Unsupported(f"the device has no {name}", code="not_implemented")
    # Some of CUDA's refusals are assertions on the device, which cost the process.
    on_cuda = info.supported_backward_dtypes("cuda") if backward else info.supported_dtypes("cuda")
    if case.device.type == "cuda" and case.dtype not in on_cuda:
        raise Unsupported(f"torch lists no CUDA kernel for {name}", code="not_implemented")


def _in_turn(info: OpInfo, case: Case) -> list[tuple[int, SampleInput]]:
    """The samples, shuffled alike for every seed: torch lists them with their options in nested loops."""
    try:
        numbered = [
            *enumerate(database.sample_inputs(info, case.dtype, requires_grad=case.mode != "fwd", seed=case.seed))
        ]
    except Exception as error:
        raise Unsupported(f"torch cannot make its samples on the host: {describe(error)}", code="no_truth") from None
    random.Random(0).shuffle(numbered)
    if database.is_unary(info):  # Its last sample tells the most.
        last = len(numbered) - 1
        numbered.sort(key=lambda pair: pair[0] != last)
    full, empty = list[tuple[int, SampleInput]](), list[tuple[int, SampleInput]]()
    for number, given in numbered:
        if case["sample"] in (None, number):
            (full if all(tensor.numel() for tensor in _tensors_of(given)) else empty).append((number, given))
    return [*full[:_FIRST_EMPTY], *empty[:1], *full[_FIRST_EMPTY:], *empty[1:]]


def _tensors_of(given: SampleInput) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves((given.input, given.args, given.kwargs)) if torch.is_tensor(leaf)]


def _none_left(left_out: list[_LeftOut]) -> Unsupported:
    if lacking := next((why for why in left_out if isinstance(why, _NoRoom)), None):
        return Unsupported(lacking, code="not_implemented")
    return Unsupported(f"no sample can be checked: {left_out[0] if left_out else 'torch has none'}", code="no_truth")


def _tried_on_the_host(info: OpInfo, case: Case, number: int, given: SampleInput) -> tuple[Sample, Tensors]:
    backward = case.mode != "fwd"
    answer = answer_of(info.full_name)
    if backward and answer is as_it_is:
        answer = lambda result, /, *_args, **_kwargs: given.output_process_fn_grad(result)  # noqa: E731
    sample, tensors = Sample.of(
        number,
        given,
        on_host=info.name in _TAKE_HOST_TENSORS,
        function=database.function_of(info),
        answer=answer,
        keeps_dtype=info.name in _DEFINED_BY_THE_DTYPE,
    )
    if sum(tensor.numel() for tensor in tensors.values()) > _MOST_ELEMENTS:
        raise _LeftOut("it is too large")
    if not sample.reaches_the_device:
        raise _LeftOut("it has no tensor and names no device")
    portable.adjust_values(info, list(tensors.values()))
    if why := portable.why_not_portable(info, given, backward=backward):
        raise _LeftOut(why)
    sample = evolve(sample, form_only=bool(_LEAVE_VALUES_UNSET.fullmatch(info.name)))
    try:
        sample, results = _observed(sample, tensors)
        if backward and sample.form_only:
            raise _LeftOut("it is random")
        truths = _with_gradients(sample.truth, tensors)
    except _LeftOut:
        raise
    except Exception as error:
        raise _LeftOut(f"the host refuses it: {one_line(describe(error), 160)}") from None
    asked = [leaf for leaf in sample.arguments if isinstance(leaf, torch.dtype)]
    for dtype in {*asked, *(each.dtype for each in (*tensors.values(), *results) if torch.is_tensor(each))}:
        if not _holds(case.device, dtype):
            raise _NoRoom(f"the device has no {dtype}")
    if not sample.form_only and (len(results) != len(truths) or not all(map(_agree, results, truths))):
        raise _LeftOut("the host's own result is far from that in float64")
    if backward and any(map(_nearly_overflows, results)):
        raise _LeftOut("its gradient may overflow on the way")
    if backward and _has_cancelled_gradient(sample, tensors, truths):
        raise _LeftOut("its gradient cancels, which leaves only rounding errors")
    return sample, tensors


def _observed(sample: Sample, tensors: Tensors) -> tuple[Sample, list[Any]]:
    """The sample with what a call shows: the tensors that it changes, and whether it draws random numbers."""
    state, copies = torch.default_generator.get_state(), copy_tensors(tensors)
    with torch.no_grad():
        results = evolve(sample, form_only=False).run(copies, _HOST)
    # The host may write back the values that it found, and some kernels write without counting a version.
    written = tuple(name for name, copy in copies.items() if copy._version or not _is_same(copy, tensors[name]))
    is_random = not torch.equal(state, torch.default_generator.get_state())
    sample = evolve(sample, written=written, form_only=sample.form_only or is_random)
    if not sample.form_only and (written or torch.is_grad_enabled()):
        results = _with_gradients(functools.partial(sample.run, device=_HOST), tensors)
    return sample, results


def _with_gradients(run: Any, tensors: Mapping[str, torch.Tensor], scale: float = 1) -> list[Any]:
    """A call's results on copies of the tensors, followed in a backward mode by their gradients."""
    copies = copy_tensors(dict(tensors))
    if not torch.is_grad_enabled():
        return list(run(copies))
    leaves = [copies[name].requires_grad_() for name, tensor in tensors.items() if tensor.requires_grad]
    results = run(copies)
    outputs = [result for result in results if torch.is_tensor(result) and result.requires_grad]
    if not outputs:
        raise _LeftOut("it has no gradient")
    waves = [scale * torch.arange(1.0, 1 + each.numel()).sin() for each in outputs]
    incoming = [wave.view(each.shape).to(each.dtype) for wave, each in zip(waves, outputs, strict=True)]
    return [*results, *torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)]


def _has_cancelled_gradient(sample: Sample, tensors: Tensors, truths: list[Any]) -> bool:
    """Whether arithmetic makes a whole gradient vanish. An incoming NaN tells that from zeros that are just set."""
    gradients = range(-sum(tensor.requires_grad for tensor in tensors.values()), 0)
    dense = {place: truths[place].to_dense() for place in gradients if truths[place] is not None}
    vanished = [place for place, each in dense.items() if each.numel() and each.abs().max() < _CANCELLED]
    if not vanished:
        return False
    try:
        spoiled = _with_gradients(sample.truth, tensors, scale=torch.nan)
    except RuntimeError:  # Some formulas check their incoming gradient.
        return False
    return any(spoiled[place].to_dense().isnan().any() for place in vanished)


def _is_same(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    tensor, other = tensor.to_dense(), other.detach().to_dense()
    return tensor.shape == other.shape and bool(((tensor == other) | (other != other)).all())


def _agree(result: Any, truth: Any) -> bool:
    """Whether rounding leaves a result near its truth. It does not where it flips a comparison or overflows."""
    if not (torch.is_tensor(result) and torch.is_tensor(truth)):
        return type(result) is type(truth) and (isinstance(result, float | complex) or result == truth)
    result, truth = result.detach().to_dense(), truth.detach().to_dense()
    if result.shape != truth.shape or not (result.is_floating_point() or result.is_complex()):
        return torch.equal(result, truth)
    share = _MOST_HOST_ERROR
    if result.numel() < _FEW_VALUES:
        share = max(_MOST_HOST_STEPS * torch.finfo(result.dtype).eps, _MOST_HOST_NOISE)
    rounded, result = truth.to(result.dtype).to(torch.complex128), result.to(torch.complex128)
    size = float(rounded.abs().nan_to_num(0, 0).max()) if truth.numel() else 0
    return torch.allclose(result, rounded, rtol=0, atol=share * size, equal_nan=True)


def _nearly_overflows(result: Any) -> bool:
    """Whether that happens then depends on the incoming gradient, and on the order of a product's factors."""
    if not (torch.is_tensor(result) and result.dtype == torch.float16):
        return False
    return bool((result.detach().to_dense().abs() > torch.finfo(torch.float16).max / _HEADROOM).any())


@functools.cache
def _holds(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device takes tensors of a dtype. Some quietly make them narrower."""
    try:
        return torch.zeros(1, dtype=dtype).to(device).dtype == dtype
    except (RuntimeError, TypeError):
        return False
