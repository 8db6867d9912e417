"""What a user's functions consist of: their code, and the values and other code that they refer to.

A file's hash says nothing of a notebook's cell, a closure, or a constant that was set after the import.
"""

import argparse
import dis
import enum
import functools
import hashlib
import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from opbench.model.source import INSTALL_FOLDERS
from opbench.worker.check import tensors
from opbench.worker.functions import patches, triton_kernels

_PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, np.number, np.bool_)
_ARRAYS = (torch.Tensor, np.ndarray)
_RECORDS = (torch.nn.Module, SimpleNamespace, argparse.Namespace)
"""Installed classes whose attributes are the user's values."""
_LOOKUPS = ("getattr", "vars", "__dict__")
_IMPORT = dis.opmap["IMPORT_NAME"]


class _Globals(NamedTuple):
    """Some names in a module, as the root of a walk."""

    module: ModuleType
    names: list[str]


class Fingerprint:
    """A walk from some objects through the user's own code. In installed libraries it looks only for patches."""

    def __init__(self, root: object) -> None:
        self.modules: dict[str, ModuleType] = {}
        """The user's own modules that it reached."""
        self.libraries: set[str] = set()
        """The top-level names of the others, and of those that a function imports when it runs."""
        self.autotuners: list[Any] = []
        self.late_imports: dict[str, list[str]] = defaultdict(list)
        """The modules that a function imports when it runs, each with the names that it may take from there."""
        self._arrays: dict[str, list[Any]] = defaultdict(list)
        self._place: list[str] = []
        """The keys that lead to what is being walked."""
        self._seen: dict[int, object] = {}
        self._classes: dict[str, dict[type, int]] = defaultdict(dict)
        self.sha256 = hashlib.sha256("\0".join(self._words(root)).encode(errors="replace")).hexdigest()

    def state(self) -> dict[str, str]:
        """Digests by place, on which two processes must agree wherever both have one. Only one may have filled a cache.

        Beyond `sha256`, they cover the values of tensors, and what functions will import from modules that are loaded.
        """
        state = self._digests()
        for module, names in self.late_imports.items():
            if is_users(module):
                digests = Fingerprint(_Globals(sys.modules[module], names))._digests()
                state |= {f"{module}:{place}": digest for place, digest in digests.items()}
        return state

    @property
    def files(self) -> list[str]:
        """The files of `modules`."""
        return sorted(filter(os.path.isfile, {vars(module).get("__file__") or "" for module in self.modules.values()}))

    def _digests(self) -> dict[str, str]:
        return {"": self.sha256} | {place: str([*map(_checksum, held)]) for place, held in self._arrays.items()}

    def _words(self, value: Any) -> Iterator[str]:
        """The texts that stand for a value in `sha256`."""
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, _ARRAYS):
            self._arrays["/".join(["", *self._place])].append(value)
        elif isinstance(value, _Globals):
            yield from self._globals(vars(value.module), value.names, (value.module,))
        elif isinstance(value, dict | list | tuple):
            # An item that says nothing leaves no trace, so that a cache of compiled kernels may fill up.
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if not isinstance(item, dict | list) or self._is_new(item):
                    self._place.append(str(key) if isinstance(key, (*_PLAIN, tuple)) else "")
                    words = list(self._words(item))
                    self._place.pop()
                    yield from [*self._words(key), *words] if words else ()
        elif isinstance(value, set | frozenset):
            yield from sorted(repr(item) for item in value if isinstance(item, _PLAIN))
        elif parts := compiled_parts(value):
            yield from self._compiled(*parts)
        elif isinstance(value, FunctionType | type | BuiltinFunctionType):
            yield self._name_of(value)
            yield from self._definition(value) if self._is_new(value) else ()
        elif self._is_new(value):
            yield from self._instance(value)

    def _name_of(self, definition: Any) -> str:
        """A class that is pickled by value loses its qualified name, so a number tells it from its namesakes."""
        if not isinstance(definition, type):
            return str(definition.__qualname__)
        namesakes = self._classes[definition.__name__]
        return f"{definition.__name__} {namesakes.setdefault(definition, len(namesakes))}"

    def _compiled(self, context: Any, original: Any) -> Iterator[str]:
        yield from self._words(["torch.compile", getattr(context, "_dynamic", None), original])

    def _definition(self, value: Any) -> Iterator[str]:
        is_function = isinstance(value, FunctionType)
        # A decorator's wrapper takes the `__module__` of what it wraps.
        is_own = self._is_own(value.__globals__.get("__name__") if is_function else value.__module__)
        if not is_own:
            yield from self._changes(patches.surroundings(value))
        if is_function:
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
            yield from self._words(cells if is_own else [cell for cell in cells if callable(cell)])
        if is_own and is_function:
            names = list(dict.fromkeys(_names(value.__code__)))
            # Not all of `names`: `x.softmax` does not refer to a global `softmax`, which is thus not sent along.
            used = {name: value.__globals__[name] for name in _global_names(value.__code__) & value.__globals__.keys()}
            if "globals" in names and value.__module__ != "__main__":
                names, used = names + sorted(value.__globals__), value.__globals__
            for module in _imports(value.__code__, value.__globals__.get("__package__") or ""):
                top = module.partition(".")[0]
                if top not in ("opbench", "", *sys.stdlib_module_names):
                    self.libraries.add(top)
                    self.late_imports[module] += names
                    self.late_imports[top] += names  # `import a.b` gives the function `a`.
            yield from _code_words(value.__code__)
            attributes = {name: item for name, item in vars(value).items() if name[0] != "_" and _is_data(name, item)}
            yield from self._words([value.__defaults__, value.__kwdefaults__, attributes])
            yield from self._globals(used, names)
        elif is_own and isinstance(value, type):
            members = {
                name: item
                for name, item in vars(value).items()
                if callable(item) or name[:1] != "_" or _is_data(name, item)
            }
            yield from self._words([value.__bases__, dict(sorted(members.items()))])

    def _globals(self, namespace: dict[str, Any], names: list[str], within: tuple[object, ...] = ()) -> Iterator[str]:
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            if not isinstance(value, ModuleType):
                yield from self._words({name: value}) if name[:2] != "__" else ()
            elif value not in within and self._is_own(value.__name__):
                # Which attribute is looked up cannot be told from the code, so all of them count.
                taken = [*names, *sorted(vars(value))] if any(map(names.__contains__, _LOOKUPS)) else names
                yield from self._globals(vars(value), list(dict.fromkeys(taken)), (*within, value))
            elif value not in within:
                yield from self._changes(patches.named_modules(value, names))
        if "ops" in names and not within:  # An operator is there only in a process that has registered it.
            operators = (name.partition(".")[0].split("::") for name in torch._C._dispatch_get_all_op_names())
            yield from sorted({name for space, name in operators if space in names and name in names})

    def _changes(self, holders: Iterable[Any]) -> Iterator[str]:
        """What a program may have changed in some installed modules and classes."""
        for holder in holders:
            if self._is_new(vars(holder) if isinstance(holder, ModuleType) else holder.__mro__):
                for name, value in patches.replaceable(holder):
                    yield name
                    if isinstance(value, _PLAIN) or self._is_own(origin := patches.origin(value)):
                        yield from self._words(value)
                    else:
                        yield f"{origin}.{value.__qualname__}"

    def _instance(self, value: Any) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, ModuleType):
            # It is held in a closure or an attribute, so nothing says which of its names are used.
            yield from self._globals({"": value}, ["", *_LOOKUPS]) if value.__name__ != "__main__" else ()
        elif triton_kernels.is_kernel(value):
            if triton_kernels.is_autotuner(value):
                self.autotuners.append(value)
                yield from self._words(triton_kernels.configurations(value))
            yield from self._words([value.fn, getattr(value, "values", None)])
        elif kind.__name__ == "OptimizedModule":
            yield from self._compiled(value.dynamo_ctx, value._orig_mod)
        elif isinstance(value, functools.partial):
            yield from self._words([value.func, value.args, value.keywords])
        elif isinstance(value, MethodType):
            yield from self._words([value.__func__, value.__self__])
        elif isinstance(value, staticmethod | classmethod | property):
            yield from self._words(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, _RECORDS) or self._is_own(kind.__module__) or kind.__name__ == "constexpr":
            yield from self._words([kind, _attributes(value)])
        elif callable(value):
            held = getattr(value, "__dict__", {})
            yield from self._words([held[name] for name in ("__wrapped__", "_init_fn") if name in held])

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value  # Held, so that no other object gets its id.
        return is_new

    def _is_own(self, name: object) -> bool:
        """Whether a module is the user's, and not installed. Either way it is noted."""
        if not isinstance(name, str) or name not in sys.modules:
            return True
        if is_users(name):
            self.modules[name] = sys.modules[name]
            return True
        if (top := name.partition(".")[0]) not in sys.stdlib_module_names and top != "opbench":
            self.libraries.add(top)
        return False


def is_users(name: str) -> bool:
    """Whether a module is loaded, and is neither installed nor a part of Python, torch or opbench."""
    top = name.partition(".")[0]
    if sys.modules.get(name) is None or top in sys.stdlib_module_names or top in ("opbench", "torch"):
        return False
    file = vars(sys.modules[name]).get("__file__") or ""
    return name == "__main__" or INSTALL_FOLDERS.isdisjoint(Path(file).parts)


def compiled_parts(value: object) -> tuple[Any, Any] | None:
    """For a function from `torch.compile`: the decorator, with its options, and the function that it was given."""
    if not (isinstance(value, FunctionType) and vars(value).get("_torchdynamo_wrapper_id") == id(value)):
        return None
    cell = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)).get("self")
    return cell and (cell.cell_contents, vars(value)["_torchdynamo_orig_callable"])


def _is_data(name: str, value: object) -> bool:
    """Whether an attribute of a function or class is a constant or tensor, and none of Python's own."""
    return isinstance(value, (*_PLAIN, *_ARRAYS)) and not (name.startswith("__") or name.endswith("_"))


def _attributes(value: object) -> dict[str, Any]:
    """An instance's attributes by name, those in slots too."""
    members = (item for kind in type(value).__mro__ if "__slots__" in vars(kind) for item in vars(kind).values())
    slots = {
        item.__name__: getattr(value, item.__name__, None) for item in members if isinstance(item, MemberDescriptorType)
    }
    return dict(sorted({**getattr(value, "__dict__", {}), **slots}.items()))


def _checksum(array: Any) -> int:
    """Of all the values of a tensor or a NumPy array."""
    if isinstance(array, np.ndarray):
        return 0 if array.dtype.hasobject else zlib.crc32(array.tobytes())
    checksum = 0
    if tensors.is_plain(array) and not array.is_meta:
        for piece in tensors.pieces(array.detach()):
            dense = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
            checksum = zlib.crc32(dense.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def _code_words(code: CodeType) -> Iterator[str]:
    """What the code does, wherever in whichever file it stands."""
    yield from (code.co_code.hex(), *code.co_names, *code.co_varnames)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_words(constant)
        else:
            yield repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))


def _global_names(code: CodeType) -> set[str]:
    """Those of `_names` that are variables, and not attributes."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    return own.union(*(_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)))


def _imports(code: CodeType, package: str) -> Iterator[str]:
    """The full names of the modules in the code's `import` statements."""
    if _IMPORT in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opcode == _IMPORT:
                dots = steps[at - 2].argval  # Python loads their number, then the names to take, and then imports.
                yield f"{package.rsplit('.', dots - 1)[0]}.{step.argval}".strip(".") if dots else step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant, package)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
