"""Logits that are computed only if something other than a cross-entropy needs them.

A model's own code then runs unchanged around a fused loss, and whoever reads `output.logits` gets the right values.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from attrs import define, field
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from opbench import Unsupported
from opbench_models.patterns.base import Function

_WAY_OUT = "undo the choices for this call"
_CASTS = (Tensor.float, Tensor.to, Tensor.contiguous)
_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten)
_OF_THE_FORM = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
)


def follow(func: Any, logits: Tensor, rows: Tensor, args: Any, kwargs: Any) -> tuple[Tensor, Tensor] | None:
    """For a call that only casts logits or rearranges their rows: its result's form, and the layer's input to match.

    Args:
        func: A torch function.
        logits: Its first argument, of which only the form is read.
        rows: The output layer's input, with the leading sizes of `logits`.
        args: Its other arguments.
        kwargs: Its keywords.
    """
    if func not in (*_CASTS, *_RESHAPES, Tensor.__getitem__):
        return None
    values = [*args, *kwargs.values()]
    values = [item for value in values for item in (value if isinstance(value, tuple | list) else [value])]
    if func is Tensor.__getitem__:
        is_plain = all(isinstance(each, slice) or each is ... for each in values)
    else:
        is_plain = all(each is torch.float32 if func in _CASTS else type(each) is int for each in values)
    if not is_plain:
        return None
    form = func(torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device="meta"), *args, **kwargs)
    if form.shape[-1:] != logits.shape[-1:] or not form.numel():
        return None
    picked = func(rows, *args) if func is Tensor.__getitem__ else rows.reshape(*form.shape[:-1], rows.shape[-1])
    return (form, picked) if picked.shape[-1] == rows.shape[-1] else None


@define
class _Layer:
    """One call of an output layer, which all logits that are made from its result share."""

    weight: Tensor
    loss: Callable[..., Tensor | None]
    waiting: list["weakref.ref[DeferredLogits]"] = field(factory=list)
    computed: list[Tensor] = field(factory=list)
    """Once they exist the logits may have been changed in place, so the loss must then be taken from them."""
    is_fused: bool = False


class DeferredLogits(Tensor):
    """A tensor without memory, which any use but a cross-entropy, a cast or a reshape fills in."""

    _rows: Tensor
    _layer: _Layer
    _make: Callable[[], Tensor]
    _real: Tensor | None

    def computed(self) -> Tensor:
        """The ordinary tensor that this stands for, as it would have been when the layer was called."""
        while self._layer.waiting:  # All at once, since a copy must not see what is then done to its source.
            if (other := self._layer.waiting.pop(0)()) is not None:
                other._filled()
        return self._filled()

    def _filled(self) -> Tensor:
        if self._real is None:
            plain = torch.autocast(self._rows.device.type, enabled=False)
            with torch.inference_mode(self._rows.is_inference()), torch.enable_grad(), plain:
                self._real = self._make()
            self._layer.computed.append(self._real)
        return self._real

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(logits := args[0], cls):
            with torch._C.DisableTorchFunctionSubclass():
                if func in _OF_THE_FORM:
                    return func(*args, **kwargs)
                if logits._layer.is_fused and func in (Tensor.register_hook, Tensor.retain_grad):
                    raise Unsupported(f"the loss was fused, so its gradient does not pass the logits; {_WAY_OUT}")
                if not logits._layer.computed and (result := logits._without_values(func, args[1:], kwargs)):
                    return result[0]
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda logits: logits.computed().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def _without_values(self, func: Any, args: Any, kwargs: Any) -> tuple[Tensor] | None:
        """The result of a call, if it can be had without the logits."""
        rows, layer = self._rows, self._layer
        if func is functional.cross_entropy:
            loss = layer.loss(rows, layer.weight, *args, **kwargs)
            layer.is_fused |= loss is not None
            is_widened = torch.is_autocast_enabled(rows.device.type)
            return None if loss is None else (loss.to(torch.float32 if is_widened else self.dtype),)
        if torch.is_grad_enabled() or not self.requires_grad:
            followed = follow(func, self, rows, args, kwargs)
            return followed and (_deferred(*followed, layer, lambda: func(self._filled(), *args, **kwargs)),)
        return None


class _Product(torch.autograd.Function):
    """Ties deferred logits into the graph, for a custom function, which takes a tensor without asking it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, others: tuple[Tensor, _Layer]) -> Tensor:
        form, ctx.layer = others
        ctx.save_for_backward(rows, weight)
        return Tensor._make_wrapper_subclass(
            DeferredLogits, form.shape, form.stride(), dtype=form.dtype, device=rows.device
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        if any(real._version for real in ctx.layer.computed):
            raise Unsupported(f"a custom function took deferred logits that were changed in place; {_WAY_OUT}")
        rows, weight = ctx.saved_tensors
        gradient = gradient.to(rows.dtype)
        return gradient @ weight, gradient.reshape(-1, len(weight)).T @ rows.reshape(-1, rows.shape[-1]), None


def _deferred(form: Tensor, rows: Tensor, layer: _Layer, make: Callable[[], Tensor]) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        logits: DeferredLogits = _Product.apply(rows, layer.weight, (form, layer))  # type: ignore[no-untyped-call]
    logits._rows, logits._layer, logits._make, logits._real = rows, layer, make, None
    layer.waiting.append(weakref.ref(logits))
    return logits


def defer_logits(x: Tensor, weight: Tensor, loss: Function) -> Tensor:
    """`linear(x, weight)`, deferred. `loss` gets the rows, the weight and a cross-entropy's other arguments."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    # Copies, since the logits may be read after an optimizer has changed the weight.
    rows, kept = (tensor.to(dtype or tensor.dtype, copy=True) for tensor in (x, weight))
    form = torch.empty((*x.shape[:-1], len(weight)), dtype=rows.dtype, device="meta")
    return _deferred(form, rows, _Layer(kept, loss), lambda: functional.linear(rows, kept))
