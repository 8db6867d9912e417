"""Decides for each call at a site whether it lies within what was verified, and counts both kinds."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C._dynamo.guards import TensorGuards

from opbench import BadCase, Case, Implementation, Op, Unsupported
from opbench.sdk import HAZARDS, case_of, parse_strides, strides_of, to_json
from opbench_models.choices import Kernel
from opbench_models.patterns.base import Function, Pattern, autocast_of

_ALIGNMENT_BYTES = 16
_MOST_REMEMBERED = 4096
_PLAIN = (Tensor, nn.Parameter)


class Counts:
    """How many calls went to a chosen kernel, and how many to the model's own code."""

    __slots__ = ("original", "swapped")

    def __init__(self) -> None:
        self.swapped = self.original = 0

    def add(self, is_swapped: bool) -> None:
        """Counts one call."""
        self.swapped += is_swapped
        self.original += not is_swapped


class Backend:
    """A chosen kernel with its code. It is built once for each case that it gets."""

    def __init__(self, choice: Kernel, op: Op, implementation: Implementation, device: torch.device) -> None:
        self.choice, self.op, self.device, self._implementation = choice, op, device, implementation
        self._kinds = {HAZARDS[name].kind for name in choice.limits if name in HAZARDS}
        self._built: dict[str, Function | None] = {}

    def serve(self, case: Mapping[str, Any], inputs: Mapping[str, Any]) -> Function | None:
        """The kernel for a case and its inputs, if they are within what was verified."""
        job, sizes = self.choice.job, self.choice.sizes
        for name in case.keys() | job.case.keys():
            least, most = sizes.get(name, (1, 0))
            if case.get(name) != job.case.get(name) and not (name in sizes and least <= case[name] <= most):
                return None
        strides, measured = strides_of(inputs), job.settings.strides or ""
        if strides != measured and (case == job.case or not self._is_laid_out_alike(strides, measured)):
            return None
        if (key := to_json(case)) not in self._built:
            self._built[key] = self._build(case)
        return self._built[key]

    def least(self, name: str) -> int:
        """The least value of a parameter that it serves."""
        least: int = self.choice.sizes[name][0] if name in self.choice.sizes else self.choice.job.case[name]
        return least

    @property
    def is_watched(self) -> bool:
        """Whether it has limits that no tensor's form shows, so that `allows` must be asked at every call."""
        return "misaligned" in self.choice.limits or "stream" in self._kinds

    def allows(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a call is clear of those limits. A graph is always captured on a side stream."""
        if "misaligned" in self.choice.limits and any(tensor.data_ptr() % _ALIGNMENT_BYTES for tensor in tensors):
            return False
        streams = torch.get_device_module(self.device)
        return "stream" not in self._kinds or streams.current_stream() == streams.default_stream()

    def _is_laid_out_alike(self, strides: str, measured: str) -> bool:
        """At another size, each input must be contiguous, or run along the same dimension as the measured one."""
        known = {name: _innermost(*layout) for name, layout in parse_strides(measured).items()}
        is_alike = all(known.get(name) == _innermost(*layout) for name, layout in parse_strides(strides).items())
        return is_alike and not (strides and "layout" in self._kinds)

    def _build(self, case: Mapping[str, Any]) -> Function | None:
        job, prepare = self.choice.job, self._implementation.prepare
        try:
            built = self._implementation.build(
                Case({**self.op.params, **case}, device=self.device, mode=job.mode, platform=job.platform)
            )
        except Unsupported:
            return None
        return (lambda **inputs: built(**prepare(**inputs))) if prepare else built


def _innermost(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, bool]:
    """The dimension along which values are nearest, and whether any is broadcast."""
    steps = {dim: stride for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)) if size > 1}
    return min(steps, key=lambda dim: steps[dim] or float("inf")), 0 in steps.values()


class Guard:
    """The kernels that were chosen for one pattern, which all its sites with the same choices share."""

    def __init__(self, pattern: Pattern, backends: Sequence[Backend], counts: Counts) -> None:
        self._pattern, self._backends, self._counts = pattern, backends, counts
        self._known: dict[Hashable, tuple[Any, ...]] = {}
        self._last: tuple[Any, ...] = (None, None, None, None)

    def kernel_for(self, module: nn.Module | None, tensors: Sequence[Any], options: Any = ()) -> Function | None:
        """The kernel for a call, or `None` for the model's own code.

        Args:
            module: The module, if what it computes may depend on its mode.
            tensors: The border's tensors; none for a call that is not of the border's form.
            options: The border's plain values.
        """
        state = (is_grad_enabled(), module is not None and module.training, options, len(tensors))
        last_state, fits, kernel, allows = self._last
        # torch's own guard compares type, dtype, device, sizes, strides and autocast in a fraction of a microsecond.
        if state != last_state or not fits(*tensors):
            _, _, kernel, allows = self._look_up(state, module, tensors, options)
        if kernel is None or (allows and not allows(tensors)):
            self._counts.original += 1
            return None
        self._counts.swapped += 1
        return kernel  # type: ignore[no-any-return]

    def may_fit(self, module: nn.Module, x: Tensor, weight: Tensor) -> bool:
        """Whether a loss of this output layer could get a kernel. Deferring its logits costs a copy of the weight."""
        if not _are_plain(tensors := (x, weight)) or x.shape[-1:] != weight.shape[-1:]:
            return False
        if x.dtype != weight.dtype and not autocast_of(x):
            return False
        rows = x.shape[:-1].numel()  # The loss may be given fewer, but never more.
        return any(rows >= each.least("rows") and _is_its_pass(each, module, tensors) for each in self._backends)

    def _look_up(self, state: Hashable, module: nn.Module | None, tensors: Sequence[Any], options: Any) -> Any:
        if not _are_plain(tensors):
            return None, None, None, None
        forms = ((each.shape, each.stride(), each.dtype, each.device, each.requires_grad) for each in tensors)
        key = (state, autocast := autocast_of(tensors[0]), *forms)
        if key not in self._known:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = (state, _test_of_form(tensors, autocast), *self._choose(module, tensors, options))
        self._last = self._known[key]
        return self._last

    def _choose(self, module: nn.Module | None, tensors: Sequence[Tensor], options: Any) -> tuple[Any, Any]:
        pattern, backends = self._pattern, [each for each in self._backends if _is_its_pass(each, module, tensors)]
        backends = [each for each in backends if each.choice.autocast == autocast_of(tensors[0])]
        try:
            params = pattern.params(*tensors, *options) if backends else None
            case = params and case_of(backends[0].op, params, tensors[0].dtype)
            inputs = pattern.inputs(*tensors, *options) if case else {}
        except (BadCase, ValueError, TypeError, IndexError):  # The model's own code may take more than the op does.
            return None, None
        for backend in sorted(backends, key=lambda each: each.choice.job.case != case) if case else ():
            if kernel := backend.serve(case or {}, inputs):
                return kernel, backend.allows if backend.is_watched else None
        return None, None


def _test_of_form(tensors: Sequence[Tensor], autocast: str | None) -> Function:
    """torch's guard sees whether autocast is on, but not its dtype."""
    fits: Function = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return (lambda *others: fits(*others) and autocast_of(others[0]) == autocast) if autocast else fits


def _are_plain(tensors: Sequence[Any]) -> bool:
    return bool(tensors) and all(
        type(each) in _PLAIN
        and each.layout == torch.strided
        and not (each.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(each))
        for each in tensors
    )


def _is_its_pass(backend: Backend, module: nn.Module | None, tensors: Sequence[Tensor]) -> bool:
    mode = "fwd_bwd" if is_grad_enabled() and any(tensor.requires_grad for tensor in tensors) else "fwd"
    is_in_mode = module is None or module.training == backend.choice.training
    return is_in_mode and mode == backend.choice.job.mode and tensors[0].device == backend.device
