"""The `torch-compile` backend, and keeping torch.compile from quietly running eagerly."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any

import torch

from opbench.authoring.case import Case

_NO_LIMIT = 10**6
_UNTUNED = {
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "test_configs.force_filter_reduction_configs": True,
}


def build_compiled(build: Callable[[Case], Callable[..., Any]], case: Case) -> Callable[..., Any]:
    """The `build` of `torch-compile`, from that of `torch`."""
    return torch.compile(build(case), dynamic=False)


def start_case(case: Hashable) -> None:
    """Gets dynamo ready for the jobs of a case."""
    if lift_limits():
        _forget_unless_repeated(case)


def lift_limits() -> bool:
    """After eight variants of one function, dynamo would silently stop compiling it. False if it is not in use."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.config.recompile_limit = dynamo.config.accumulated_recompile_limit = _NO_LIMIT
    return dynamo is not None


@functools.lru_cache(maxsize=1)
def _forget_unless_repeated(_case: Hashable) -> None:
    """An earlier shape must not shape this one's code; another seed of the same case may share it."""
    _reset()


def forget_shapes() -> None:
    """Drops what has been compiled, since other shapes would make the next case's code a slower, general one."""
    _reset()
    _forget_unless_repeated.cache_clear()


def _reset() -> None:
    """A reset imports all of inductor, which takes seconds, and many libraries import dynamo without compiling."""
    if (frames := sys.modules.get("torch._dynamo.convert_frame")) and frames.input_codes.seen:
        torch.compiler.reset()


@contextlib.contextmanager
def without_tuning() -> Iterator[None]:
    """Within it, inductor compiles one configuration of each kernel, and so need not have the device to itself."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    from torch._inductor import config

    with config.patch({name: value for name, value in _UNTUNED.items() if hasattr(config, name)}):
        yield


def runs_eagerly(call: Callable[[], object]) -> bool:
    """Makes a call, and says whether it entered a `torch.compile` function that ran no compiled graph."""
    depth, idle, graphs = 0, False, 0

    def watch(frame: FrameType, event: str, _: object) -> None:
        nonlocal depth, idle, graphs
        if event not in ("call", "return") or not frame.f_code.co_filename.endswith("_dynamo/eval_frame.py"):
            return
        # dynamo enters a compiled graph through the wrapper that switches it off.
        if frame.f_code.co_qualname.startswith("DisableContext.__call__."):
            graphs += 1
        elif frame.f_code.co_qualname.startswith("_TorchDynamoContext.__call__."):
            depth += 1 if event == "call" else -1
            if depth == 0:
                idle, graphs = idle or not graphs, 0

    earlier = sys.getprofile()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(earlier)
    return idle
