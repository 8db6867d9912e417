"""One call of an operator, kept apart from its tensors so that it can be made on any device and at any precision."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from attrs import frozen
from torch.utils import _pytree as pytree

from opbench_ops_opinfo.answers import Answer

_DEVICE_NAMES = ("cpu", "cuda", "cuda:0")


class _Slot(NamedTuple):
    """Where a tensor goes among a call's arguments."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    offset: int

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@frozen(kw_only=True, eq=False)
class Sample:
    """One of an operator's samples.

    Args:
        number: Its place among those that torch makes.
        function: The operator.
        arguments: The leaves of its positional and keyword arguments, with a slot for each tensor.
        nesting: How the leaves nest.
        answer: Gives a result the form in which it is compared.
        written: The tensors that the call changes. It gets copies of them, which count among its results.
        form_only: True if its values are random or uninitialised, so that only shapes and dtypes are compared.
        keeps_dtype: True if float64 would change the mathematics, so that the truth is the host's own result.
    """

    number: int
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    nesting: pytree.TreeSpec
    answer: Answer
    written: tuple[str, ...] = ()
    form_only: bool = False
    keeps_dtype: bool = False

    @classmethod
    def of(cls, number: int, given: Any, *, on_host: bool, **fields: Any) -> tuple[Self, dict[str, torch.Tensor]]:
        """A sample from torch's `SampleInput`, and its tensors by name. With `on_host`, only its input may move."""
        leaves, nesting = pytree.tree_flatten_with_path(((given.input, *given.args), given.kwargs))
        tensors: dict[str, torch.Tensor] = {}
        arguments = []
        for path, leaf in leaves:
            if torch.is_tensor(leaf) and not (on_host and tensors):
                name = f"sample{number}.{'kwargs' if path[0].idx else 'args'}{pytree.keystr(path[1:])}"  # type: ignore[attr-defined]
                offset = leaf.storage_offset() if leaf.layout == torch.strided else 0
                tensors[name], leaf = leaf, _Slot(name, leaf.dtype, leaf.shape, int(offset))
            arguments.append(leaf)
        return cls(number=number, arguments=tuple(arguments), nesting=nesting, **fields), tensors

    @property
    def name(self) -> str:
        """What its results are called in messages."""
        return f"sample{self.number}"

    @property
    def reaches_the_device(self) -> bool:
        """False if its call would be made on the host, whatever the device."""
        return any(isinstance(leaf, _Slot) or _names_a_device(leaf) for leaf in self.arguments)

    def __str__(self) -> str:
        args, kwargs = pytree.tree_unflatten([_shown(leaf) for leaf in self.arguments], self.nesting)
        shown = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return f"sample {self.number} ({', '.join(shown)})"

    def run(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> list[Any]:
        """The call's results, in the form in which they are compared."""
        return self._run(tensors, device, lambda leaf: leaf)

    def truth(self, tensors: Mapping[str, torch.Tensor]) -> list[Any]:
        """The same in float64, for tensors on the host."""
        slots, host = [leaf for leaf in self.arguments if isinstance(leaf, _Slot)], torch.device("cpu")
        if self.keeps_dtype or self.form_only:
            results = self.run({slot.name: tensors[slot.name].to(slot.dtype) for slot in slots}, host)
        else:
            usual = torch.get_default_dtype()
            torch.set_default_dtype(torch.float64)  # Whole numbers are promoted to it.
            try:
                results = self._run({slot.name: _widened(tensors[slot.name]) for slot in slots}, host, _widened)
            finally:
                torch.set_default_dtype(usual)
        return [_widened(result) for result in results]

    def _run(
        self, tensors: Mapping[str, torch.Tensor], device: torch.device, convert: Callable[[Any], Any]
    ) -> list[Any]:
        copies = {name: tensors[name].clone() for name in self.written}

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return copies[leaf.name] if leaf.name in copies else tensors[leaf.name]
            return device if _names_a_device(leaf) else convert(leaf)

        args, kwargs = pytree.tree_unflatten([filled(leaf) for leaf in self.arguments], self.nesting)
        if kwargs.get("storage_offset") is not None:
            args, kwargs = _counted_from(self.arguments[0].offset, args, kwargs)
        result = self.function(*args, **kwargs)
        if self.form_only:
            return [f"{leaf.dtype} of shape {list(leaf.shape)}" for leaf in _leaves(result) if torch.is_tensor(leaf)]
        return [*_leaves(self.answer(result, *args, **kwargs)), *copies.values()]


def _counted_from(offset: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a call that counts on its input's `offset`. On some devices a guard band comes before that."""
    shift = args[0].storage_offset() - offset
    if shift and not offset:  # Unlike a clone, this copy gets no bands.
        return (torch.cat([args[0]]), *args[1:]), kwargs
    return args, kwargs | {"storage_offset": kwargs["storage_offset"] + shift}


def _leaves(result: Any) -> list[Any]:
    return list(result) if isinstance(result, torch.Size) else pytree.tree_leaves(result)


def _names_a_device(leaf: Any) -> bool:
    return isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf in _DEVICE_NAMES)


def _widened(leaf: Any) -> Any:
    """A tensor or a dtype with all the precision that there is. Whole numbers and anything else stay."""
    if torch.is_tensor(leaf):
        return leaf.to(_widened(leaf.dtype))
    if isinstance(leaf, torch.dtype):
        return torch.complex128 if leaf.is_complex else torch.float64 if leaf.is_floating_point else leaf
    return leaf


def _shown(leaf: Any) -> Any:
    """Without addresses, so that a failure reads the same in every run."""
    return "device" if _names_a_device(leaf) else type(leaf).__name__ if callable(leaf) else leaf
