"""What a sealed implementation may leave to torch, a vendor's library or the host."""

import sys
from collections.abc import Iterable
from typing import Any

from opbench.authoring.op import Implementation
from opbench.authoring.platform import Platform
from opbench.authoring.timers import Sample
from opbench.errors import Rejected, Unsupported
from opbench.model.job import Job
from opbench.model.settings import SCOPES
from opbench.worker.devices.triton_interpreter import is_interpreting_triton
from opbench.worker.sealed.protocol.messages import TorchUse

_FLOATS_TO_HOST = 16
_INTEGERS_TO_HOST = 4096
"""Enough for scales, lengths and offsets, which launchers do read."""
_MOST_NAMED = 4
_LONGEST_NAME = 80
_WAY_OUT = "write the kernel, or allow it with --allow-torch"


def require_sealable(job: Job, implementation: Implementation, platform: Platform) -> None:
    """Raises `Unsupported` for a job that asks for what sealing rules out."""
    settings = job.settings
    obstacles = {
        "need Linux": sys.platform != "linux",
        "allow no untimed `prepare`, which this backend has": implementation.prepare and not job.trusted,
        "need new values for each call, which a file of `inputs` cannot give": settings.inputs,
        "pause between calls, so they cannot `sustain`": settings.sustain,
        "have no scope with copies to and from the host": settings.scope == SCOPES[-1] and platform.asynchronous,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise Unsupported(f"sealed jobs {obstacle}")


def believed(recorded: dict[str, Any], platform: Platform) -> dict[str, Any]:
    """The facts that a sealed process recorded. One that claims an interpreter is spared timing and some hazards."""
    may_interpret = not platform.asynchronous or is_interpreting_triton()
    return {name: fact for name, fact in recorded.items() if may_interpret or name != "interpreted"}


def check_torch_use(use: TorchUse, *, copies_too: bool) -> None:
    """Rejects a call that had torch compute, and with `copies_too` one whose results are only torch's copies."""
    if use.computed_with:
        raise _delegated(f"the call handed work to torch ({_listed(use.computed_with)}); {_WAY_OUT}")
    if copies_too and use.copied_with:
        raise _delegated(f"torch alone made the result ({_listed(use.copied_with)}); {_WAY_OUT}")


def check_kernel_names(sample: Sample, platform: Platform) -> None:
    """Rejects a library's kernels in the device's record of a timed call, which also sees past the dispatcher."""
    pattern = platform.library_kernels
    if borrowed := [name for name in sample.kernels or () if pattern and pattern.search(name)]:
        raise _delegated(f"the call handed work to torch or a vendor library ({_listed(borrowed)}); {_WAY_OUT}")


def check_host_work(use: TorchUse) -> None:
    """Rejects moving data to the host, even where torch is allowed: the device's time would leave that work out."""
    if use.floats_to_host > _FLOATS_TO_HOST or use.integers_to_host > _INTEGERS_TO_HOST:
        moved = use.floats_to_host + use.integers_to_host
        raise _delegated(f"the call moved {moved:,} values to the host; the device must compute the result")


def _delegated(message: str) -> Rejected:
    return Rejected(message, code="delegated")


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(name[:_LONGEST_NAME] for name in names))
    return ", ".join(distinct[:_MOST_NAMED]) + (", …" if len(distinct) > _MOST_NAMED else "")
