"""Modules whose whole forward method is one op: norms, activations, linear layers and experts."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from opbench.sdk import registry
from opbench_models.patterns.base import Function, Pattern, are_alike, as_matrix, call_stand_in, matrix_params, stand_in
from opbench_models.patterns.settings import unchanged_from

if TYPE_CHECKING:
    from opbench_models.guard import Guard

_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
_SMALL = 8
_MOST_TRIED = 2**25
"""The most weights of a linear layer that is not torch's own, since it is tried whole on the host."""


@frozen
class ModulePattern(Pattern):
    """A module that is the op. Its tensors are the arguments, followed by the parameters that `names` lists."""

    names: tuple[str, ...]

    def own_code(self, module: nn.Module) -> Function | None:
        def call(*tensors: Tensor) -> Any:
            count = len(tensors) - len(self.names)
            return call_stand_in(
                stand_in(module, dict(zip(self.names, tensors[count:], strict=True))), *tensors[:count]
            )

        return call

    def swapped(self, verified: nn.Module, forward: Function, guard: "Guard") -> Function:
        names, inputs, result, kernel_for = self.names, self.inputs, self.result, guard.kernel_for
        is_unchanged = unchanged_from(verified)

        def swapped_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                tensors, weights = args, module._parameters
                for name in names:
                    tensors += (weights.get(name),)
                if kernel := kernel_for(module, tensors if not kwargs and is_unchanged(module) else ()):
                    return result(kernel(**inputs(*tensors)), args[0])
            return forward(module, *args, **kwargs)

        return swapped_forward


@frozen
class Norm(ModulePattern):
    """An RMS norm or, if `centred`, a layer norm. With `plus_one` it scales by 1 + weight, as Gemma's does."""

    eps: float
    centred: bool
    plus_one: bool = False

    @property
    def op(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def params(self, *values: Any) -> Mapping[str, Any] | None:
        x, *vectors = values
        fits = are_alike(*values) and all(vector.shape == x.shape[-1:] for vector in vectors)
        return {**matrix_params(x), "eps": self.eps, "affine": bool(vectors)} if fits else None

    def inputs(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> dict[str, Any]:
        if self.centred:
            return {"x": as_matrix(x), "weight": weight, "bias": bias, "eps": self.eps}
        return {
            "x": as_matrix(x),
            "weight": weight + 1 if self.plus_one and weight is not None else weight,
            "eps": self.eps,
        }


@frozen
class Gelu(ModulePattern):
    """A GELU that is written out, as GPT-2's is."""

    approximate: str

    op: ClassVar[str] = "gelu"

    def params(self, *values: Any) -> Mapping[str, Any] | None:
        return {**matrix_params(values[0]), "approximate": self.approximate} if are_alike(*values) else None

    def inputs(self, x: Tensor) -> dict[str, Any]:
        return {"x": as_matrix(x), "approximate": "tanh"} if self.approximate == "tanh" else {"x": as_matrix(x)}


@frozen
class Linear(ModulePattern):
    """A linear layer. Its weight is [out, in] if `transposed`, as torch's is, and else [in, out], as GPT-2's is."""

    transposed: bool

    op: ClassVar[str] = "matmul"
    sizes: ClassVar[tuple[str, ...]] = ("M",)

    def params(self, *values: Any) -> Mapping[str, Any] | None:
        x, weight, *bias = values
        if not are_alike(*values) or torch.is_autocast_enabled(x.device.type):
            return None
        weight = weight if self.transposed else weight.t()
        match = weight.shape[1] == x.shape[-1] and registry().op(self.op).matches[functional.linear](x, weight, *bias)
        return match[0] if match and len(match[1]) == len(values) else None

    def inputs(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> dict[str, Any]:
        inputs = {"x": as_matrix(x), "weight": weight.t() if self.transposed else weight}
        return inputs if bias is None else inputs | {"bias": bias}

    def result(self, output: Any, x: Tensor) -> Any:
        return output.view(*x.shape[:-1], -1)

    def small(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A module of the user's may have the sizes written into it, so its weights stay whole."""
        return [*super().small(tensors[:1]), *tensors[1:]]

    def own_code(self, module: nn.Module) -> Function | None:
        return None if self.transposed and type(module).forward is nn.Linear.forward else super().own_code(module)


@frozen
class Experts(ModulePattern):
    """SwiGLU experts with stacked weights, called with the tokens, their experts and those experts' shares."""

    op: ClassVar[str] = "moe"
    sizes: ClassVar[tuple[str, ...]] = ("num_tokens",)

    def params(self, *values: Any) -> Mapping[str, Any] | None:
        x, ids, shares, gate_up, down = values
        experts, hidden, inner = down.shape
        if not are_alike(x, gate_up, down) or torch.is_autocast_enabled(x.device.type) or ids.dtype != torch.int64:
            return None
        if (x.shape, shares.shape, gate_up.shape) != ((len(ids), hidden), ids.shape, (experts, 2 * inner, hidden)):
            return None
        sizes = {"hidden_size": hidden, "moe_inter": inner, "experts": experts}
        return {"num_tokens": len(x), "top_k": ids.shape[-1], **sizes}

    def inputs(self, x: Tensor, ids: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> dict[str, Any]:
        return {"x": x, "gate_up": gate_up, "down": down, "topk_ids": ids, "topk_weights": shares.float()}

    def small(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        x, ids, shares, gate_up, down = tensors
        parts = [x[:_SMALL, :_SMALL], ids[:_SMALL], shares[:_SMALL]]
        return [*parts, gate_up[:, : 2 * _SMALL, :_SMALL], down[:, :_SMALL, :_SMALL]]


def module_patterns(module: nn.Module, arguments: int) -> Iterator[ModulePattern]:
    """What a module might be, from the number of its arguments and the dimensions of its parameters."""
    own = {name: parameter.ndim for name, parameter in module._parameters.items() if parameter is not None}
    if any(True for _ in module.buffers()) or len(own) != len([*module.parameters()]):
        return
    names, dimensions = tuple(sorted(own, key=lambda name: -own[name])), sorted(own.values())
    if arguments == 3 and dimensions == [3, 3]:
        yield from map(Experts, itertools.permutations(names))
    elif arguments == 1 and dimensions in ([2], [1, 2]):
        if type(module).forward is not nn.Linear.forward and module.get_parameter(names[0]).numel() > _MOST_TRIED:
            return
        yield from (Linear(names, transposed) for transposed in (True, False))
    elif arguments == 1 and dimensions in ([], [1], [1, 1]) and (names or not module._modules):
        if not names and not type(module).__module__.startswith("torch."):
            yield from (Gelu(names, approximate) for approximate in ("tanh", "none"))
        yield from _norms(module, names)


def _norms(module: nn.Module, names: tuple[str, ...]) -> Iterator[Norm]:
    stated = [value for value in vars(module).values() if type(value) is float and 0 < value < 1]
    if not (names or stated):
        return
    for eps in dict.fromkeys([*stated, *_USUAL_EPS] if names else stated):
        if len(names) < 2:
            yield Norm(names, eps, centred=False)
        if len(names) == 1:
            yield Norm(names, eps, centred=False, plus_one=True)
        else:
            yield from (Norm(order, eps, centred=True) for order in itertools.permutations(names))
