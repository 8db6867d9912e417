"""Guard bands: memory on both sides of a tensor that shows whether a kernel strayed into it."""

import itertools
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from opbench import Rejected

GUARD_BYTES = 64 * 2**10
RESULT = "the tensor that it returns"

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_HAVE_SIGNALLING_NANS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PATTERNS = 31
_CANNOT_GROW = "not resizable"
_FIRST_BYTE_PATTERN = 0x5B
_ALLOCATING = {"clone", "empty_strided", "new_empty_strided"} | {
    form.format(fill) for fill in ("empty", "zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")
}

Named = Mapping[str, Any]
"""Nestings of tensors, each under what a message calls it."""


def with_guards(tree: Any, device: torch.device | None = None) -> Any:
    """Copies of the tensors, with their strides, alignment and shared memory, each between two guard bands."""
    homes: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def guarded(tensor: torch.Tensor) -> torch.Tensor:
        if not _is_plain(tensor):
            return tensor.detach().to(device, copy=True)
        key = (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in homes:
            homes[key] = _home_for(tensor, device or tensor.device, len(homes))
        offset = GUARD_BYTES // tensor.element_size() + tensor.storage_offset()
        return homes[key].as_strided(tensor.shape, tensor.stride(), offset).detach()

    return tree_map_only(torch.Tensor, guarded, tree)


def refuse_overruns(call: Callable[[], Named], device: torch.device, given: Named | None = None) -> Named:
    """Makes a call in which each tensor that it allocates gets guard bands too, and refuses any write to them.

    `given` are its arguments from `with_guards`.
    """
    arguments = {name: _Watched.around(each) for name, each in _plain_tensors(given or {}).items()}
    try:
        with _allocations_on(device) as allocations:
            results = call()
    except RuntimeError as error:
        if _CANNOT_GROW not in str(error):
            raise
        allocations, results = _Allocations(device), call()  # Compiled code grew a tensor between bands.
    torch.get_device_module(device).synchronize(device)
    names = {each.untyped_storage().data_ptr(): name for name, each in _plain_tensors(results).items()}
    overrun = [name for name, each in arguments.items() if each.is_overrun()] + allocations.overrun(names)
    if overrun:
        raise Rejected(f"the call wrote outside {overrun[0]}")
    return results


def watched(call: Callable[[], Any], device: torch.device) -> Any:
    """`refuse_overruns`, for a call whose arguments someone else watches."""
    return refuse_overruns(lambda: {RESULT: call()}, device)[RESULT]


def refuse_stray_reads(call: Callable[[dict[str, Any]], Any], arguments: Mapping[str, Any], result: Any) -> None:
    """`result` is that of `call` on guarded arguments. Any NaN in it that goes away with their bands came from them."""

    def nans_without(names: list[str]) -> int:
        guarded = with_guards(dict(arguments))
        for tensor in _plain_tensors({name: guarded[name] for name in names}).values():
            for band in _bands(tensor):
                band.zero_()
        return _count_nans(call(guarded))

    names = [name for name, value in arguments.items() if _plain_tensors({name: value})]
    if (found := _count_nans(result)) and nans_without(names) < found:
        for end, name in enumerate(names, start=1):
            if nans_without(names[:end]) < found:
                raise Rejected(f"the call read outside its argument {name}")


class _Watched(NamedTuple):
    bands: tuple[torch.Tensor, ...]
    before: torch.Tensor

    @classmethod
    def around(cls, guarded: torch.Tensor) -> "_Watched":
        return cls(_bands(guarded), torch.cat(_bands(guarded)))

    def is_overrun(self) -> bool:
        return not torch.equal(torch.cat(self.bands), self.before)


class _Allocation(NamedTuple):
    watched: _Watched
    memory: StorageWeakRef
    address: int
    description: str


class _Allocations(TorchDispatchMode):
    """Puts guard bands around each new tensor, whether Python or a compiled extension asked for it."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._module = device, torch.get_device_module(device)
        self._kept: list[_Allocation] = []
        self._numbers = itertools.count(_PATTERNS // 2)  # Far from the patterns of the arguments.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def overrun(self, names: Mapping[int, str]) -> list[str]:
        """`names` are by address."""
        return [names.get(each.address, each.description) for each in self._kept if each.watched.is_overrun()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = _with_room(func, args, kwargs or {})
        allocates = func.namespace == "aten" and func.overloadpacket.__name__ in _ALLOCATING
        if not (allocates and "out" not in (kwargs or {}) and type(result) is torch.Tensor and _is_plain(result)):
            return result
        if result.device.type != self._device.type or getattr(self._module, "is_current_stream_capturing", bool)():
            return result
        if _is_tuning():
            return result
        self._forget_freed()
        home = _home_for(result, result.device, next(self._numbers))
        # A storage of its own, since code may count on a new tensor starting at offset 0.
        memory = home.untyped_storage()[GUARD_BYTES : home.nbytes - GUARD_BYTES]
        description = f"a tensor of shape {list(result.shape)} that it allocated"
        self._kept.append(_Allocation(_Watched.around(home), StorageWeakRef(memory), memory.data_ptr(), description))
        self._module.synchronize(self._device)  # A kernel on another stream does not wait for these writes.
        return result.set_(memory, 0, result.shape, result.stride())

    def _forget_freed(self) -> None:
        """A loop may allocate far more than fits at once."""
        if freed := {id(each) for each in self._kept if each.memory.expired()}:
            self._module.synchronize(self._device)
            self._kept = [each for each in self._kept if id(each) not in freed or each.watched.is_overrun()]


class _HiddenFromDynamo(_Allocations):
    """`torch.compile` would take the guards for the caller's own code after a graph break, and compile them."""

    __torch_dispatch__ = torch._disable_dynamo(_Allocations.__torch_dispatch__)  # type: ignore[attr-defined]


def _allocations_on(device: torch.device) -> _Allocations:
    return (_HiddenFromDynamo if "torch._dynamo" in sys.modules else _Allocations)(device)


def _is_tuning() -> bool:
    """The cost of the bands would drown an autotuner's times, and its choice is what gets timed."""
    return any(frame.f_code.co_name.startswith("do_bench") for frame, _ in traceback.walk_stack(sys._getframe()))


def _with_room(func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Runs an operator. A tensor that it must grow leaves its bands, for it would stay larger than its memory."""
    growing = args[:1] if func.__name__.startswith("resize_") else kwargs.values()
    layouts = [(each, each.storage_offset(), each.shape, each.stride()) for each in growing if _is_fixed(each)]
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if _CANNOT_GROW not in str(error):
            raise
    for tensor, *layout in layouts:
        tensor.set_(tensor.untyped_storage().clone(), *layout)
    return func(*args, **kwargs)


def _is_fixed(value: Any) -> bool:
    return type(value) is torch.Tensor and _is_plain(value) and not value.untyped_storage().resizable()


def _home_for(tensor: torch.Tensor, device: torch.device, number: int) -> torch.Tensor:
    """A copy of all the memory under a tensor, between bands with a pattern of their own: even a copied band shows.

    For floats the pattern is a signalling NaN: reading it spoils the result, and any arithmetic changes its bits.
    """
    content, width = _whole(tensor), GUARD_BYTES // tensor.element_size()
    home = torch.empty(len(content) + 2 * width, dtype=tensor.dtype, device=device)
    home[width:-width].view(torch.uint8).copy_(content.view(torch.uint8))  # Packed dtypes have no copy of their own.
    for band in (home[:width], home[-width:]):
        if home.dtype in _HAVE_SIGNALLING_NANS:
            band.fill_(math.inf).view(_WORDS[home.element_size()]).add_(1 + number % _PATTERNS)
        elif home.dtype == torch.bool:
            band.fill_(True)  # torch's copies do not keep other bits.
        else:
            band.view(torch.uint8).fill_(_FIRST_BYTE_PATTERN + number % _PATTERNS)
    return home


def _bands(guarded: torch.Tensor) -> tuple[torch.Tensor, ...]:
    memory = _whole(guarded).view(torch.uint8)
    return memory[:GUARD_BYTES], memory[-GUARD_BYTES:]


def _plain_tensors(named: Named) -> dict[str, torch.Tensor]:
    return {
        name + keystr(path): leaf
        for name, tree in named.items()
        for path, leaf in tree_flatten_with_path(tree)[0]
        if isinstance(leaf, torch.Tensor) and _is_plain(leaf)
    }


def _count_nans(tree: Any) -> int:
    return sum(int((each != each).sum()) for each in _plain_tensors({"": tree}).values())


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not special and tensor.numel() > 0


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
