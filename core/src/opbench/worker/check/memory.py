"""Which cases are large. A large case is checked with fewer copies, at some cost in time."""

import os
from typing import Any

import psutil

from opbench.authoring.platform import Platform
from opbench.errors import BadInput
from opbench.worker.check import tensors

_VARIABLE = "OPBENCH_MEMORY_GB"
_LARGE_SHARE = 1 / 24
"""An ordinary check may hold the inputs and outputs over ten times."""
_HOST_SHARE = 0.75


def is_large(size: int, platform: Platform) -> bool:
    """Whether a case whose inputs and outputs take so many bytes is large. What is free now has no say in it."""
    return 0 < _LARGE_SHARE * device_room(platform) < size


def device_room(platform: Platform) -> int:
    """The bytes of the device that are ours to use, or 0 if that is not known."""
    return _given_bytes() or platform.device.memory_bytes or 0


def bytes_of(tree: Any) -> int:
    """The bytes of the plain tensors in a nesting."""
    return sum(tensor.nbytes for tensor in tensors.tensors(tree).values() if tensors.is_plain(tensor))


def host_has_room(size: int, platform: Platform) -> bool:
    """Whether the host can take bytes that the device cannot. It must be asked: a host that runs out kills."""
    return platform.torch_device.type != "cpu" and size <= _HOST_SHARE * psutil.virtual_memory().available


def _given_bytes() -> int | None:
    if not (given := os.environ.get(_VARIABLE)):
        return None
    try:
        if (size := int(float(given) * 1e9)) > 0:
            return size
    except (ValueError, OverflowError):
        pass
    raise BadInput(f"{_VARIABLE} must be a number of gigabytes above 0, not {given!r}")
