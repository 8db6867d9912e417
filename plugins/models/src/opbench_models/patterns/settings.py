"""Whether a module is still what was verified, and whose forward method it has."""

from collections.abc import Callable, Collection
from operator import attrgetter, itemgetter
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

from torch import nn
from torch.nn.modules import module as all_modules

SWAPPED = "is_swapped_by_opbench"
"""An attribute of each forward method that `apply` puts in."""
hook_tables = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [
    getattr(all_modules, f"_global_{kind}_hooks") for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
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

    Its plain attributes must be as they are now, like those that it reads from a configuration, and it must have
    gained no bias. The same holds for its children, which must also have no hooks, apart from those that are still
    `called` around the kernel.
    """
    names = [name for name, value in vars(module).items() if type(value) in _PLAIN and name not in _IGNORED]
    pick: Callable[[dict[str, Any]], object] = itemgetter(*names) if names else lambda _: None
    values = pick(vars(module))
    configured = [(attrgetter(path), attrgetter(path)(module)) for path in _configured(module)]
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
        for read, value in configured:
            if read(other) != value:
                return False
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

    return is_unchanged if absent or skipped or configured else has_its_values  # A call has three microseconds in all.


def _configured(module: nn.Module) -> list[str]:
    """The plain values that its methods may read through another object, such as `config.eps`."""
    own = (vars(kind) for kind in type(module).__mro__ if kind not in nn.Module.__mro__)
    methods = [each for names in own for name, each in names.items() if name != "__init__"]
    named = {name for each in methods if isinstance(each, FunctionType) for name in each.__code__.co_names}
    holders = {name: getattr(value, "__dict__", {}) for name, value in vars(module).items() if name in named}
    return [
        f"{holder}.{name}"
        for holder, held in holders.items()
        for name, value in held.items()
        if name in named and type(value) in _PLAIN
    ]


def _is_hooked(module: nn.Module) -> bool:
    if any(hook_tables(module)) or any(GLOBAL_HOOKS):
        return True
    return "forward" in module.__dict__ and is_replaced(module) and not is_swapped(module)
