"""Keeps a model as it was: its weights, gradients, buffers and modes, its optimizers, and the random state."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opbench.sdk import generators_kept


class _Saved:
    """A tensor's memory and values. The copy is on the host, so that the step has all the room that it had."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._data, self._values = tensor, tensor.data, tensor.data.to("cpu", copy=True)

    def restore(self) -> None:
        """Through `data`, which leaves alone the version that a graph of the user's may depend on."""
        with torch.inference_mode(self._data.is_inference()):
            if self._data.layout == torch.strided and 0 not in self._data.stride():
                self._data.copy_(self._values)
            self._tensor.data = self._data


@contextlib.contextmanager
def kept(model: nn.Module, device: torch.device) -> Iterator[Callable[[], None]]:
    """Leaves everything as it was. The function that it gives puts the state back at once, without any gradients."""
    gradients = {weight: weight.grad for weight in model.parameters() if weight.is_leaf}
    restorers = [_Saved(tensor).restore for tensor in (*model.parameters(), *model.buffers())]
    restorers += map(_module_restorer, model.modules())
    optimizers: set[torch.optim.Optimizer] = set()

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in optimizers:
            optimizers.add(optimizer)
            restorers.extend(_optimizer_restorers(optimizer, gradients))

    def rewind() -> None:
        for restore in restorers:
            restore()
        for weight in gradients:
            weight.grad = None
        random_state.close()
        random_state.enter_context(generators_kept(device))

    with contextlib.ExitStack() as random_state, register_optimizer_step_pre_hook(before_step):
        random_state.enter_context(generators_kept(device))
        try:
            for weight in gradients:
                weight.grad = None
            yield rewind
        finally:
            rewind()
            for weight, gradient in gradients.items():
                weight.grad = gradient


def _module_restorer(module: nn.Module) -> Callable[[], None]:
    """A step may bind a name to a new tensor, switch the mode, or note a number such as a cached table's length."""
    held, weights, buffers = dict(vars(module)), dict(module._parameters), dict(module._buffers)

    def restore() -> None:
        for name, value in [*vars(module).items()]:
            if name not in held and type(value) in (int, float):
                del vars(module)[name]
            elif name in held and not name.endswith("_hook") and _is_plain(value) and _is_plain(held[name]):
                vars(module)[name] = held[name]
        module._parameters.update(weights)
        module._buffers.update(buffers)

    return restore


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, int | float | Tensor)


def _optimizer_restorers(optimizer: torch.optim.Optimizer, known: dict[Any, Any]) -> Iterator[Callable[[], None]]:
    """For an optimizer that is about to make its first step here, and for weights that only it knows."""
    state = {weight: dict(values) for weight, values in optimizer.state.items()}
    groups = [
        {key: value if key == "params" or torch.is_tensor(value) else copy.copy(value) for key, value in group.items()}
        for group in optimizer.param_groups
    ]
    others = [weight for group in groups for weight in group["params"] if weight not in known]
    held = [value for values in (*state.values(), *groups) for value in values.values() if torch.is_tensor(value)]
    yield from (_Saved(tensor).restore for tensor in (*others, *held))

    def restore() -> None:
        optimizer.state.clear()
        optimizer.state.update({weight: dict(values) for weight, values in state.items()})
        for group, before in zip(optimizer.param_groups, groups, strict=False):
            group.update(before)

    yield restore
