"""Tensors with guard bands around them, and tensors made by other people's code."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

GUARD_BYTES = 64 * 2**10
PREVIEW_VALUES = 8

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HAVE_SIGNALLING_NANS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PATTERNS = 31
_INTEGER_POISON = 0x5A
_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


def with_guards(arguments: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Copies of the tensors on `device`, with their strides and shared memory, each between two guard bands."""
    homes: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    guarded = dict(arguments)
    for name, tensor in tensors_of(arguments).items():
        if tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            guarded[name] = tensor.detach().to(device)
            continue
        band = GUARD_BYTES // tensor.element_size()
        key = (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in homes:
            content = _whole(tensor)
            homes[key] = torch.empty(len(content) + 2 * band, dtype=tensor.dtype, device=device)
            _mark(homes[key], len(homes))
            homes[key][band:-band] = content
        guarded[name] = homes[key].as_strided(tensor.shape, tensor.stride(), band + tensor.storage_offset())
    return guarded


def guard_bands(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the bytes around a tensor from `with_guards`."""
    memory = _whole(tensor).view(torch.uint8)
    return torch.cat([memory[:GUARD_BYTES], memory[-GUARD_BYTES:]])


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Fills a tensor with what shows that nothing wrote it."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.detach().fill_(math.nan if inexact else _INTEGER_POISON)


def is_blank(tensor: torch.Tensor) -> bool:
    """Whether it holds only zeros, or only what `poison` fills it with."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return bool((tensor == 0).all() or (tensor != tensor if inexact else tensor == _INTEGER_POISON).all())


def tensors_of(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def copies_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {**arguments, **{name: tensor.detach().clone() for name, tensor in tensors_of(arguments).items()}}


def preview(arguments: Mapping[str, Any]) -> dict[str, list[Any]]:
    dense = {name: each.detach() for name, each in tensors_of(arguments).items() if each.layout == torch.strided}
    return {name: tensor.flatten()[:PREVIEW_VALUES].tolist() for name, tensor in dense.items()}


class Placement(TorchFunctionMode):
    """Within it `cuda` means `device`, and `fill` gets each uninitialised tensor, which may hold an old answer."""

    def __init__(self, device: torch.device, fill: Callable[[torch.Tensor], object] = poison) -> None:
        super().__init__()
        self._device, self._fill = device, fill

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        kwargs = {name: self._moved(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        result = func(*(map(self._moved, args) if func is torch.Tensor.to else args), **kwargs)
        if func in _UNINITIALISED:
            self._fill(result.detach())
        return result

    def _moved(self, value: Any) -> Any:
        return self._device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _mark(memory: torch.Tensor, number: int) -> None:
    """Fills memory with a pattern of its own, so that even a copy of another buffer's band shows.

    For floats it is a signalling NaN: reading it spoils the result, and any arithmetic changes its bits.
    """
    if memory.dtype in _HAVE_SIGNALLING_NANS:
        memory.fill_(math.inf).view(_WORDS[memory.element_size()]).add_(1 + number % _PATTERNS)
    else:
        memory.view(torch.uint8).fill_(_INTEGER_POISON + 1 + number % _PATTERNS)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
