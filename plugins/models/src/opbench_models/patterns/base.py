"""What every pattern has."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from opbench_models.guard import Guard

Function = Callable[..., Any]


class Pattern(ABC):
    """A named op at a border in a model. Subclasses are frozen records, whose fields are stored with a choice.

    A border is a call with some tensors, and perhaps with plain values that are called its options.

    Attributes:
        sizes: The op's parameters that follow the length of a sequence.
        batch: Its parameter that follows the size of a batch, if that is none of `sizes`.
    """

    sizes: ClassVar[tuple[str, ...]] = ("rows",)
    batch: ClassVar[str | None] = None

    @property
    @abstractmethod
    def op(self) -> str:
        """The name of the op."""

    @abstractmethod
    def params(self, *values: Any) -> Mapping[str, Any] | None:
        """The op's parameters for a call at the border, or `None` if that call is not the op."""

    @abstractmethod
    def inputs(self, *values: Any) -> dict[str, Any]:
        """The op's inputs for such a call."""

    def result(self, output: Any, x: Tensor) -> Any:
        """The op's output as the model expects it. `x` is the border's first tensor."""
        return output.view_as(x)

    @abstractmethod
    def own_code(self, module: nn.Module) -> Function | None:
        """The model's side of the border as a function, or `None` where that is torch's own function for the op."""

    @abstractmethod
    def swapped(self, verified: nn.Module, forward: Function, guard: "Guard") -> Function:
        """A forward method that calls the guard's kernel where it has one, and else does what `forward` does."""

    def small(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Parts of a call's tensors that make a valid call too. Leading sizes that differed still differ."""
        leading = sorted({size for tensor in tensors for size in tensor.shape[:-1]} - {1})
        cut = {size: slice(place + 2) for place, size in enumerate(leading)} | {1: slice(1)}
        return [tensor[tuple(cut[size] for size in tensor.shape[:-1])] for tensor in tensors]


def stand_in(module: nn.Module, parameters: Mapping[str, Tensor], children: Mapping[str, Any] | None = None) -> Any:
    """A shallow copy of a module with other parts, which can be called without touching the user's."""
    other = copy.copy(module)
    vars(other).pop("forward", None)
    vars(other).update(
        _parameters={**module._parameters, **parameters}, _modules={**module._modules, **(children or {})}
    )
    return other


def call_stand_in(other: nn.Module, *args: Any) -> Any:
    """Runs the forward method of a stand-in. One that leaves anything on its module cannot be swapped, and raises."""

    def state() -> dict[str, Any]:
        return {name: (id(value), len(value) if type(value) is list else 0) for name, value in vars(other).items()}

    vars(other).update({name: [*value] for name, value in vars(other).items() if type(value) is list})
    before, result = state(), other.forward(*args)
    if state() != before:
        raise ValueError("it changes its module")
    return result


def autocast_of(x: Tensor) -> str | None:
    """The dtype that autocast now gives to work on a tensor's device, if it is on."""
    device = x.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return str(torch.get_autocast_dtype(device)) if is_on else None


def as_matrix(x: Tensor) -> Tensor:
    """A row for each vector along the last dimension."""
    return x.flatten(0, -2)


def matrix_params(x: Tensor) -> dict[str, int]:
    """The parameters `rows` and `cols` of `as_matrix(x)`."""
    return {"rows": x.numel() // x.shape[-1], "cols": x.shape[-1]}


def are_alike(*tensors: Tensor) -> bool:
    """Whether they are floats of one dtype on one device, as an op's inputs are, and the first has rows."""
    first = tensors[0]
    return (
        first.is_floating_point()
        and first.ndim > 1
        and all(
            (tensor.dtype, tensor.device, tensor.layout) == (first.dtype, first.device, torch.strided)
            and not tensor.is_nested
            and tensor.ndim
            and tensor.numel()
            for tensor in tensors
        )
    )
