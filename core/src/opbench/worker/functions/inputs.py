"""Input sets from a user's own tensors, in which floats vary while integers, masks and tables stay valid."""

import contextlib
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from opbench.authoring.case import Case
from opbench.model.functions import FRESH_WEIGHTS
from opbench.worker.check import tensors

Make = Callable[[], dict[str, Any]]

_NORMAL_DRAWS = (torch.randn, torch.randn_like, torch.normal, torch.Tensor.normal_)
_MOST_ZEROS = 0.1
_NEARLY_ONE = 0.99
_WEIGHT_NOISE = 0.25
_NO_WEIGHT = re.compile("mask|valid|keep|zero|zp", re.IGNORECASE)


def drawn_inputs(make: Make, case: Case) -> dict[str, Any]:
    """The inputs that `make` gives under the case's seed.

    Normal and uniform values are varied as they are drawn, so whatever `make` derives from them, such as probabilities
    or a triangular matrix, is still that.
    """
    if _is_plain(case):
        return _made(make, case)
    try:
        with _VariedDraws(case) as draws:
            inputs = _made(make, case)
    except Exception:
        if case.edit:
            raise
        return _made(make, case)  # A factorisation, say, may fail on the varied values.
    if not draws.count:
        return varied_inputs(inputs, case)
    case.draws += draws.count
    if all(map(tensors.is_inexact, tensors.tensors(inputs).values())):
        return inputs
    # An index that was computed from varied values may be out of range.
    plain = _made(make, case)
    exact = {name: value for name, value in plain.items() if torch.is_tensor(value) and not tensors.is_inexact(value)}
    return inputs | exact if _shapes(plain) == _shapes(inputs) else inputs


def varied_inputs(given: Mapping[str, Any], case: Case) -> dict[str, Any]:
    """Copies of tensors whose origin is unknown. Only those that look like plain data are varied."""
    inputs = _placed(given, case.device)
    case.draws += 1  # Hazards would otherwise change every float of both signs.
    if _is_plain(case):
        return inputs
    floats = [*_floats(inputs).values()]
    free = {value.data_ptr(): value for value in floats if _is_free(value)}  # A tensor may be given twice.
    for value in free.values():
        value.copy_(case.varied(value.contiguous(), value.dtype))
    if not free and not case.edit and floats and floats[0].ndim and floats[0].isfinite().all() and floats[0].all():
        floats[0].copy_(floats[0].roll(1 + case.seed % 2, 0))
    return inputs


def vary_fresh_weights(inputs: Mapping[str, Any], mutated: Collection[str], case: Case) -> None:
    """Moves in place the vectors that are all 1 or all 0 and fit a matrix's columns, as a new layer's weights are."""
    floats = _floats(inputs)
    vectors = {name: value for name, value in floats.items() if 1 < value.numel() in value.shape}
    constant = [name for name, vector in vectors.items() if not vector.any() or (vector == 1).all()]
    widths = {size for name, value in floats.items() if name not in constant for size in value.shape[1:]}
    fitting = (name for name in constant if vectors[name].numel() in widths)
    fresh = [name for name in fitting if name not in mutated and not _NO_WEIGHT.search(name)]
    if fresh:
        case.record(FRESH_WEIGHTS, ", ".join(fresh))
    for name in fresh:
        _move(floats[name], case)


def varied_weights(weights: Mapping[str, torch.Tensor], case: Case) -> dict[str, torch.Tensor]:
    """Copies of a module's parameters, which move since fresh ones are often all 0 or 1."""
    copies: dict[str, torch.Tensor] = tensors.copy_tensors(dict(weights), device=case.device)
    for weight in copies.values():
        if weight.is_floating_point() and weight.itemsize > 1:
            _move(weight, case)
    return copies


def _move(weight: torch.Tensor, case: Case) -> None:
    """In every input set but the first."""
    if case.input_set != "plain":
        noise = case.rand(weight.shape, dtype=weight.dtype, low=-_WEIGHT_NOISE, high=_WEIGHT_NOISE)
        weight.add_(noise * weight if weight.any() else noise)


def made_on(device: torch.device, make: Make) -> dict[str, Any]:
    """What `make` gives where new tensors are on the device by default, or if it cannot run so, as it is."""
    if device.type != "cpu":
        with contextlib.suppress(RuntimeError, TypeError), device:  # It may use NumPy, or a generator of the host.
            return make()
    return make()


def _made(make: Make, case: Case) -> dict[str, Any]:
    seed = case.seed % 2**32
    with generators_kept(case.device):
        torch.default_generator.manual_seed(seed)
        if case.device.type != "cpu":
            torch.get_device_module(case.device).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        return _placed(made_on(case.device, make), case.device)


def _placed(inputs: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Copies on the device. Among tensors that are on such a device already, one on the host is there on purpose."""
    on_host = {name: value for name, value in inputs.items() if torch.is_tensor(value) and value.is_cpu}
    kept = on_host if any(not tensor.is_cpu for tensor in tensors.tensors(inputs).values()) else {}
    moved = {name: value for name, value in inputs.items() if name not in kept}
    return dict(inputs) | tensors.copy_tensors(moved, device=device) | tensors.copy_tensors(kept)  # type: ignore[no-any-return]


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Leaves every generator that a user's function may draw from as it was."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class _VariedDraws(TorchFunctionMode):
    """A mode in which torch's normal values, and uniform ones around zero, are varied as those of `Case.randn` are."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self._case, self.count = case, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_uniform = func is torch.Tensor.uniform_ and tensors.is_plain(result) and result.is_floating_point()
        if (func in _NORMAL_DRAWS and result.is_floating_point()) or (is_uniform and _is_free(result.detach())):
            self.count += 1
            values = result.detach()
            # It may be rounded to the case's dtype next, and outliers must fit that.
            narrowest = min(result.dtype, self._case.dtype, key=_largest_value)
            values.copy_(self._case.varied(values.contiguous(), narrowest))
        return result


def _largest_value(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else float("inf")


def _is_plain(case: Case) -> bool:
    return case.input_set == "plain" and not case.edit


def _floats(inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those whose values can be changed one by one."""
    return {
        name: value
        for name, value in inputs.items()
        if tensors.is_plain(value) and value.is_floating_point() and value.itemsize > 1 and 0 not in value.stride()
    }


def _is_free(values: torch.Tensor) -> bool:
    """False for what may be a mask, probabilities, a table of sines, or a triangular or symmetric matrix."""
    least, most = (float(end) for end in values.aminmax())
    if not -float("inf") < least < 0 < most < float("inf") or _NEARLY_ONE <= max(-least, most) <= 1:
        return False
    is_square = values.ndim > 1 and values.shape[-1] == values.shape[-2] > 1
    if is_square and torch.allclose(values, values.mT):
        return False
    return int(values.count_nonzero()) >= (1 - _MOST_ZEROS) * values.numel()


def _shapes(inputs: Mapping[str, Any]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.tensors(inputs).items()}
