"""Whether a module is still what was verified, and whose forward method it has."""

from collections.abc import Callable, Collection
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

from torch import nn

SWAPPED = "is_swapped_by_opbench"
"""An attribute of each forward method that `apply` puts in."""
_PLAIN = (bool, int, float, str, NoneType, FunctionType, BuiltinFunctionType)
_IGNORED = {"forward", *vars(nn.Module())}


def is_replaced(module: nn.Module) -> bool:
    """Whether a module has another forward method than its class's. Unpickling leaves the class's on the instance."""
    return "forward" in vars(module) and vars(module)["forward"] != MethodType(type(module).forward, module)


def is_swapped(module: nn.Module) -> bool:
    """Whether `apply` has replaced a module's forward method."""
    return hasattr(vars(module).get("forward"), SWAPPED)


def unchanged_from(module: nn.Module, called: Collection[str | None] = ()) -> Callable[[nn.Module], bool]:
    """A quick test that a kernel may still stand for a module, or for a copy of it.

    Its plain attributes must be as they are now, and it must have gained no bias. The same holds for its children,
    which must also have no hooks, apart from those that are still `called` around the kernel.
    """
    names = [name for name, value in vars(module).items() if type(value) in _PLAIN and name not in _IGNORED]
    pick: Callable[[dict[str, Any]], object] = itemgetter(*names) if names else lambda _: None
    values = pick(vars(module))
    absent = [name for name, weight in module._parameters.items() if weight is None]
    skipped = [
        (name, type(child), unchanged_from(child)) for name, child in module.named_children() if name not in called
    ]

    def has_its_values(other: nn.Module) -> bool:
        try:
            return pick(other.__dict__) == values
        except KeyError:
            return False

    def is_unchanged(other: nn.Module) -> bool:
        for name in absent:
            if other._parameters.get(name) is not None:
                return False
        for name, kind, is_child_unchanged in skipped:
            child = other._modules.get(name)
            if child is None or type(child) is not kind or child.training != other.training:
                return False
            if _is_hooked(child) or not is_child_unchanged(child):
                return False
        return has_its_values(other)

    return is_unchanged if absent or skipped else has_its_values  # A swapped call has three microseconds in all.


def _is_hooked(module: nn.Module) -> bool:
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return "forward" in module.__dict__ and is_replaced(module) and not is_swapped(module)
