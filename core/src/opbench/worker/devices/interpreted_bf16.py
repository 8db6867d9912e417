"""Has Triton's interpreter compute bf16 as a GPU does. Left to itself, it computes on the bits, and truncates."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

Method = Callable[..., Any]


@functools.cache
def install() -> None:
    """Makes each step in fp32, and rounds its result to the nearest."""
    builder, reductions = interpreter.InterpreterBuilder, interpreter.ReduceScanOpInterface
    for name in ("unary_op", "binary_op", "ternary_op"):
        setattr(builder, name, _elementwise(getattr(builder, name)))
    builder.create_dot, builder.cast_impl = _dot(builder.create_dot), _cast(builder.cast_impl)
    builder.get_bf16 = lambda self, value: _narrowed(self.get_fp32(value))
    reductions.apply = _reduction(reductions.apply)


def _elementwise(method: Method) -> Method:
    def in_fp32(self: Any, *operands: Any) -> Any:
        result = method(self, *map(_widened, operands))
        return _narrowed(result) if any(map(_is_bf16, operands)) and result.data.dtype == np.float32 else result

    return in_fp32


def _dot(method: Method) -> Method:
    return lambda self, left, right, *rest: method(self, _widened(left), _widened(right), *rest)


def _cast(method: Method) -> Method:
    def through_fp32(self: Any, source: Any, dtype: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            return _narrowed(method(self, _widened(source), tl.float32))
        return method(self, _widened(source), dtype)

    return through_fp32


def _reduction(method: Method) -> Method:
    def in_fp32(self: Any, inputs: Any) -> Any:
        if not (isinstance(inputs, tuple) and any(each.dtype == tl.bfloat16 for each in inputs)):
            return method(self, inputs)
        results = method(self, tuple(each.to(tl.float32) if each.dtype == tl.bfloat16 else each for each in inputs))
        return tuple(result.to(given.dtype) for result, given in zip(results, inputs, strict=False))

    return in_fp32


def _is_bf16(value: Any) -> bool:
    """A comparison's result has its operands' dtype, but holds truth values."""
    return isinstance(value, TensorHandle) and value.data.dtype == np.uint16 and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bf16(value) else value


def _narrowed(value: Any) -> Any:
    return TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
