"""torch's OpInfo database, read without the side effects that it has on a process."""

import contextlib
import functools
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

OpInfo = Any
SampleInput = Any

_SEEDING_WRAPPER = "wrapper_set_seed"
_DRAWS, _SMALL_VALUES = 24, 128


def op_infos() -> list[OpInfo]:
    """The installed torch's records. The first call takes seconds."""
    # torch's test modules forbid later changes to `torch.backends`, and older ones parse the command line.
    with torch.backends.__allow_nonbracketed_mutation(), mock.patch.object(sys, "argv", sys.argv[:1]), quietly():
        from torch.testing._internal.common_methods_invocations import op_db
    return list(op_db)


def sample_inputs(info: OpInfo, dtype: torch.dtype, *, requires_grad: bool, seed: int) -> list[SampleInput]:
    """An operator's samples, made on the host so that they owe nothing to the device's kernels."""
    states = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**63)
        # Not `info.sample_inputs`, which searches the stack for a test and reseeds with torch's own seed.
        make = functools.partial(info.sample_inputs_func, info, "cpu", dtype, requires_grad)
        with mock.patch.object(torch.cuda, "is_available", bool):  # Or some would have tensors on the first GPU.
            return [*make(), *([_with_small_values(make)] if is_unary(info) and dtype.is_floating_point else [])]
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def is_unary(info: OpInfo) -> bool:
    """Whether the operator is an elementwise function of one tensor."""
    return type(info).__name__ == "UnaryUfuncInfo"


def _with_small_values(make: Callable[[], Iterable[SampleInput]]) -> SampleInput:
    """The first sample, on the smallest values of many draws.

    torch's has 20 values of up to 9. Errors count against the largest result, so `exp` would be judged on two or three.
    """
    draws = [next(iter(make())) for _ in range(_DRAWS)]
    sample, values = draws[0], torch.cat([each.input.detach().flatten() for each in draws])
    smallest = values.float().abs().argsort()[:_SMALL_VALUES].sort().values
    sample.input = values[smallest].requires_grad_(sample.input.requires_grad)
    return sample


def function_of(info: OpInfo) -> Callable[..., Any]:
    """The operator, without the wrapper that fixes its seed. That would hide that it is random."""
    function: Callable[..., Any] = info.op
    if not isinstance(function, types.FunctionType) or _SEEDING_WRAPPER not in function.__code__.co_names:
        return function
    names = function.__globals__ | {_SEEDING_WRAPPER: lambda op, /, *args, **kwargs: op(*args, **kwargs)}
    return types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences warnings: the samples try deprecated calls on purpose."""
    with warnings.catch_warnings(action="ignore"):
        yield
