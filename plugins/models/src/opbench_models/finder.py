"""Finds named ops at a model's borders while it is being recorded."""

import contextlib
import functools
import inspect
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional

from opbench.sdk import Recorder, Span
from opbench_models.patterns.base import Function, Pattern, autocast_of
from opbench_models.patterns.functions import Attention, Rope
from opbench_models.patterns.gated import gated_patterns, projections
from opbench_models.patterns.logits import follow
from opbench_models.patterns.loss import LinearLoss, is_output_layer
from opbench_models.patterns.modules import module_patterns
from opbench_models.patterns.redirect import named_globals, redirected, with_globals
from opbench_models.patterns.settings import is_replaced
from opbench_models.sites import Site, Verifier


@frozen(kw_only=True)
class Sighting:
    """One call at a site.

    Args:
        site: The site.
        module: Its module.
        training: The module's mode.
        autocast: The dtype of the autocast that a kernel would run under, if any.
        differentiated: Whether the result needs a gradient.
        is_torchs_own: Whether the model's code is already what the op's `torch` backend runs.
    """

    site: Site
    module: nn.Module
    training: bool
    autocast: str | None
    differentiated: bool
    is_torchs_own: bool


class _ChildCall(NamedTuple):
    """A call of a projection, which is remembered until its parent returns."""

    name: str
    args: Any
    result: Any
    span: Span


class _Trail(NamedTuple):
    """The latest linear layer's result, as far as it has only been cast and reshaped."""

    layer: nn.Module
    logits: Tensor
    rows: Tensor
    spans: list[Span]


class BorderFinder:
    """The finder that `opbench capture` loads. It only watches: every call still runs the model's own code."""

    _recorder: Recorder
    _verifier: Verifier

    def __init__(self) -> None:
        self._paths: dict[nn.Module, str] = {}
        self._projections: dict[nn.Module, dict[nn.Module, str]] = {}
        self._children: dict[nn.Module, list[_ChildCall]] = {}
        self._sites: dict[Hashable, Site | None] = {}
        self._trail: _Trail | None = None

    @contextlib.contextmanager
    def watch(self, model: nn.Module, recorder: Recorder) -> Iterator[None]:
        """Notes the model's modules, and listens to the functions that their forward methods call."""
        self._recorder, self._verifier = recorder, Verifier(recorder.ops)
        with contextlib.ExitStack() as stack:
            for path, module in model.named_modules():
                # A forward method that was set on the instance is another tool's, and may do anything.
                if module not in self._paths and not is_replaced(module):
                    self._paths[module] = path
                    self._projections[module] = {module.get_submodule(name): name for name in projections(module)}
                    if listening := self._listening(module):
                        vars(module)["forward"] = MethodType(listening, module)
                        stack.callback(vars(module).pop, "forward", None)
            yield

    def after_module(self, module: nn.Module, args: Any, kwargs: Any, result: Any, span: Span) -> None:
        """Looks at a module as a whole, and at what lies between its projections."""
        parent = self._recorder.modules[-2] if len(self._recorder.modules) > 1 else module
        if name := self._projections.get(parent, {}).get(module):
            self._children.setdefault(parent, []).append(_ChildCall(name, args, result, span))
        calls = self._children.pop(module, [])
        if module not in self._paths or kwargs or not args or not all(map(torch.is_tensor, (*args, result))):
            return
        if is_output_layer(module):
            self._trail = _Trail(module, result, args[0], [span])
        if not calls:
            patterns = module_patterns(module, len(args))
            borders = ((each, [*args, *map(module._parameters.get, each.names)]) for each in patterns)
            self._try(module, "module", borders, result, [span])
        elif len(args) == 1 and all(len(call.args) == 1 and torch.is_tensor(call.result) for call in calls):
            self._try_gated(module, args[0], calls, result, span)

    def after_function(self, func: object, args: Any, kwargs: Any, result: Any, span: Span) -> None:
        """Looks for attention, and follows logits to their loss."""
        modules = self._recorder.modules
        if func is functional.scaled_dot_product_attention and modules and modules[-1] in self._paths:
            tensors, options = Attention.border(*args, **kwargs)
            if tensors and _reaches_attention(type(modules[-1]).forward):
                self._try(modules[-1], "attention", [(Attention(), tensors)], result, [span], options)
        elif (trail := self._trail) and args and args[0] is trail.logits:
            with self._recorder.paused():
                followed = follow(func, trail.logits, trail.rows, args[1:], kwargs)
            self._trail = followed and _Trail(trail.layer, result, followed[1], [*trail.spans, span])
            if func is functional.cross_entropy and (labels := LinearLoss.labels(*args[1:], **kwargs)):
                self._claim_loss(trail, labels, result, span)

    def _claim_loss(self, trail: _Trail, labels: tuple[Tensor, str], result: Tensor, span: Span) -> None:
        device = result.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else trail.rows.dtype
        with self._recorder.paused():
            tensors = [trail.rows.to(dtype), trail.layer.get_parameter("weight").to(dtype), labels[0]]
        self._try(trail.layer, "loss", [(LinearLoss(), tensors)], result, [*trail.spans, span], labels[1:])

    def _try_gated(self, module: nn.Module, x: Tensor, calls: list[_ChildCall], result: Tensor, span: Span) -> None:
        patterns = [*gated_patterns([call.name for call in calls], [call.args[0] is x for call in calls])]
        if not patterns or (len(patterns[0].sources) == 1 and calls[0].result.shape[-1] % 2):
            return
        projected = [call.result for call in calls[: len(patterns[0].sources)]]
        with self._recorder.paused():
            borders = [(pattern, pattern.tensors(projected)) for pattern in patterns]
        product = calls[-1].args[0] if patterns[0].down else result
        if product.shape == borders[0][1][0].shape:
            self._try(module, "gated", borders, product, _between(span, [call.span for call in calls]))

    def _listening(self, module: nn.Module) -> Function | None:
        """The module's forward method with a listener around each function that could be a rotary embedding."""

        def listener(name: str, function: Function) -> Function:
            def listen(*args: Any, **kwargs: Any) -> Any:
                start = self._recorder.position()
                result = function(*args, **kwargs)
                is_forward = torch._C._current_autograd_node() is None and module in self._recorder.modules
                if is_forward and len(args) == 4 and not kwargs and all(map(torch.is_tensor, args)):
                    self._try_rope(module, name, args, result, self._recorder.since(start))
                return result

            return listen

        forward = type(module).forward
        functions = {name: value for name, value in named_globals(forward).items() if _takes_four(value)}
        listeners = {name: listener(name, function) for name, function in functions.items()}
        return with_globals(forward, listeners) if listeners else None

    def _try_rope(self, module: nn.Module, name: str, args: Any, result: Any, span: Span) -> None:
        if type(result) is tuple and len(result) == 2 and torch.is_tensor(result[0]):
            ropes = (Rope(name, interleaved) for interleaved in (False, True))
            borders = ((rope, args) for rope in ropes if rope.params(*args) and rope.has_each_angle_twice(*args[2:]))
            self._try(module, name, borders, result[0], [span])

    def _try(
        self,
        module: nn.Module,
        border: str,
        candidates: Iterable[tuple[Pattern, Sequence[Any]]],
        output: Tensor,
        spans: Sequence[Span],
        options: Sequence[Any] = (),
    ) -> None:
        """Claims the spans for the first pattern that the module agrees with. That is found out once for a border."""
        key, recorder = (module, border, module.training), self._recorder
        if module not in self._paths or self._sites.get(key, ...) is None:
            return
        with recorder.paused():
            for pattern, tensors in candidates:
                if pattern.op not in recorder.ops or not (params := pattern.params(*tensors, *options)):
                    continue
                if output.dtype != tensors[0].dtype and not isinstance(pattern, LinearLoss):
                    continue
                site = self._sites.get(key) or self._proven(module, pattern, tensors)
                if site and site.pattern == pattern:
                    self._sites[key] = site
                    match = {"dtype": tensors[0].dtype, **params}, pattern.inputs(*tensors, *options)
                    break
            else:
                self._sites.setdefault(key, None)
                return
        is_native = pattern.op in ("matmul", "flash_attention") or type(module) in (nn.LayerNorm, nn.RMSNorm)
        sighting = Sighting(
            site=site,
            module=module,
            training=module.training,
            autocast=None if isinstance(pattern, LinearLoss) else autocast_of(output),
            differentiated=output.requires_grad,
            is_torchs_own=is_native,
        )
        recorder.claim(pattern.op, match, output, spans, sighting)

    def _proven(self, module: nn.Module, pattern: Pattern, tensors: Sequence[Tensor]) -> Site | None:
        site = Site.of(self._paths[module], pattern)
        if pattern.own_code(module) is None:
            return site
        small = [tensor.detach().cpu() for tensor in pattern.small(tensors)]
        site = Site.of(site.module, pattern, small)
        return site if self._verifier.agrees(site, module, small) else None


def _between(whole: Span, parts: Sequence[Span]) -> list[Span]:
    """What is left of a span without some parts of it, which are in order."""
    starts = [(whole.calls.start, whole.nodes.start), *((part.calls.stop, part.nodes.stop) for part in parts)]
    stops = [*((part.calls.start, part.nodes.start) for part in parts), (whole.calls.stop, whole.nodes.stop)]
    return [Span(*map(range, start, stop)) for start, stop in zip(starts, stops, strict=True)]


def _takes_four(value: object) -> bool:
    if isinstance(value, nn.Module):  # The package `kernels` makes a module of each function that it may replace.
        return not [*value.parameters()]
    if not isinstance(value, FunctionType) or value.__module__.startswith("torch."):
        return False
    parameters = inspect.signature(value).parameters.values()
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters) == 4


@functools.lru_cache(maxsize=256)
def _reaches_attention(forward: Function) -> bool:
    attention = functional.scaled_dot_product_attention
    return redirected(forward, attention, attention) is not None
