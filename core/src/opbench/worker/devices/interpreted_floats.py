"""Has Triton's interpreter treat narrow floats as a GPU does. It would compute on bf16's bits, and round wrongly."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

Method = Callable[..., Any]

_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


@functools.cache
def install() -> None:
    """Makes each step in fp32, and rounds its result to the nearest."""
    builder, reductions = interpreter.InterpreterBuilder, interpreter.ReduceScanOpInterface
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        setattr(builder, name, _elementwise(getattr(builder, name)))
    builder.create_dot, builder.cast_impl = _dot(builder.create_dot), _cast(builder.cast_impl)
    builder.create_fp_to_fp = _conversion(builder.create_fp_to_fp)
    builder.get_bf16 = lambda self, value: _narrowed(self.get_fp32(value))
    reductions.apply = _reduction(reductions.apply)


def _elementwise(method: Method) -> Method:
    def in_fp32(self: Any, *operands: Any) -> Any:
        result = method(self, *map(_widened, operands))
        if not any(map(_is_bf16, operands)):
            return result
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else _narrowed(result)

    return in_fp32


def _dot(method: Method) -> Method:
    return lambda self, left, right, *rest: method(self, _widened(left), _widened(right), *rest)


def _cast(method: Method) -> Method:
    def through_fp32(self: Any, source: Any, dtype: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            return _narrowed(method(self, _widened(source), tl.float32))
        return method(self, _widened(source), dtype)

    return through_fp32


def _conversion(method: Method) -> Method:
    def to_nearest(self: Any, source: Any, dtype: Any, rounding: Any) -> Any:
        values, fp8 = _widened(source).data, _FP8.get(dtype.scalar.name)
        if fp8 is None or values.dtype.kind != "f" or rounding != interpreter._ir.ROUNDING_MODE.RTNE:
            return method(self, source, dtype, rounding)
        most = torch.finfo(fp8).max  # A GPU saturates.
        return TensorHandle(torch.tensor(values).clamp(-most, most).to(fp8).view(torch.uint8).numpy(), dtype.scalar)

    return to_nearest


def _reduction(method: Method) -> Method:
    def in_fp32(self: Any, inputs: Any) -> Any:
        if not (isinstance(inputs, tuple) and any(each.dtype == tl.bfloat16 for each in inputs)):
            return method(self, inputs)
        results = method(self, tuple(each.to(tl.float32) if each.dtype == tl.bfloat16 else each for each in inputs))
        return tuple(result.to(given.dtype) for result, given in zip(results, inputs, strict=False))

    return in_fp32


def _is_bf16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bf16(value) else value


def _narrowed(value: Any) -> Any:
    return TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
