"""A gated activation between a module's projections: SwiGLU and GeGLU."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.compiler import is_compiling

from opbench_models.patterns.base import Function, Pattern, are_alike, as_matrix, call_stand_in, matrix_params, stand_in
from opbench_models.patterns.settings import unchanged_from

if TYPE_CHECKING:
    from opbench_models.guard import Guard


@frozen
class Gated(Pattern):
    """down(activation(gate(x)) * value(x)). The projections are any children, and are called as they were.

    Args:
        activation: `silu`, or GELU's approximation: `none` or `tanh`.
        sources: The children that give the gate and the value, or the one whose two halves they are.
        gate_first: Whether the gate is the first of the two.
        down: The child that takes the product, unless that is the module's result.
    """

    activation: str
    sources: tuple[str, ...]
    gate_first: bool
    down: str | None

    @property
    def op(self) -> str:
        return "swiglu" if self.activation == "silu" else "geglu"

    def params(self, *values: Any) -> Mapping[str, Any] | None:
        gate, value = values
        return matrix_params(gate) | self._options() if are_alike(*values) and gate.shape == value.shape else None

    def inputs(self, gate: Tensor, value: Tensor) -> dict[str, Any]:
        return {"gate": as_matrix(gate), "value": as_matrix(value), **self._options()}

    def tensors(self, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The gate and the value in what the sources gave."""
        first, second = projected if len(projected) == 2 else projected[0].chunk(2, -1)
        return (first, second) if self.gate_first else (second, first)

    def own_code(self, module: nn.Module) -> Function:
        def call(gate: Tensor, value: Tensor) -> Any:
            pair = [gate, value] if self.gate_first else [value, gate]
            x, last = torch.randn_like(gate), torch.randn_like(gate)
            given = pair if len(self.sources) == 2 else [torch.cat(pair, -1)]
            stubs = {name: _Stub(result) for name, result in zip(self.sources, given, strict=True)}
            stubs |= {self.down: _Stub(last)} if self.down else {}
            result = call_stand_in(stand_in(module, {}, stubs), x)
            if not all(stubs[name].received is x for name in self.sources) or (self.down and result is not last):
                raise ValueError("it does more than project, gate and project")
            if x._version or last._version:
                raise ValueError("it works in place")
            return stubs[self.down].received if self.down else result

        return call

    def swapped(self, verified: nn.Module, forward: Function, guard: "Guard") -> Function:
        refused: set[object] = set()
        is_unchanged = unchanged_from(verified, (*self.sources, self.down))

        def swapped_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return forward(module, *args, **kwargs)
            is_border = not kwargs and len(args) == 1 and is_unchanged(module)
            if not is_border or (refused and _kind_of_call(module, args[0]) in refused):
                guard.kernel_for(module, ())
                return forward(module, *args, **kwargs)
            children: Any = module._modules
            tensors = self.tensors([children[name](*args) for name in self.sources])
            if kernel := guard.kernel_for(module, tensors):
                product = kernel(**self.inputs(*tensors)).view_as(tensors[0])
                return children[self.down](product) if self.down else product
            # Only the projections show whether a kernel fits. This once, the module's own code is handed them.
            refused.add(_kind_of_call(module, args[0]))
            return self._finish(module, forward, args[0], tensors)

        return swapped_forward

    def _finish(self, module: nn.Module, forward: Function, x: Tensor, tensors: Sequence[Tensor]) -> Any:
        pair = tensors if self.gate_first else tensors[::-1]
        given = pair if len(self.sources) == 2 else [torch.cat([*pair], -1)]
        return forward(stand_in(module, {}, dict(zip(self.sources, map(_Stub, given), strict=True))), x)

    def _options(self) -> dict[str, Any]:
        return {} if self.activation == "silu" else {"approximate": self.activation}


class _Stub(nn.Module):
    """Stands in for a projection: it keeps what it receives, and gives a ready result."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result, self.received = result, None

    def forward(self, x: Any) -> Tensor:
        self.received = x
        return self.result


def _kind_of_call(module: nn.Module, x: Tensor) -> object:
    form = x.shape, x.dtype, x.device, x.requires_grad
    return form, module.training, torch.is_grad_enabled(), torch.is_autocast_enabled(x.device.type)


def projections(module: nn.Module) -> list[str]:
    """The children with weights, if the module has up to three of those and no tensors of its own."""
    names = [name for name, child in module.named_children() if any(True for _ in child.parameters())]
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return names if len(names) <= 3 and not own else []


def gated_patterns(called: Sequence[str], takes_input: Sequence[bool]) -> Iterator[Gated]:
    """What a module might be, from the order in which it called its projections and which of them got its input."""
    sources = tuple(itertools.compress(called, takes_input))
    rest = called[len(sources) :]
    if len(sources) in (1, 2) and len(rest) <= 1 and tuple(called[: len(sources)]) == sources:
        for activation, gate_first in itertools.product(("silu", "tanh", "none"), (True, False)):
            yield Gated(activation, sources, gate_first, rest[0] if rest else None)
