"""A routine's arguments for a case."""

import math
from typing import Any

import torch

from opbench import Case
from opbench_ops_blas import storage
from opbench_ops_blas.routines import FLAG_LETTERS, Routine, step_name
from opbench_ops_blas.storage import StoredOperand

CUDA_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.complex64: 4, torch.bfloat16: 14}


def plain_arguments(routine: Routine, case: Case) -> dict[str, Any]:
    """A routine's sizes, flags and scalars for a case.

    All but the buffers. `pad` is added to each leading dimension, and to each stride between members.
    """
    arguments = dict(case)
    for name in ("alpha", "beta"):
        if f"{name}_imag" in case and (case[f"{name}_imag"] or name not in routine.real_scalars):
            arguments[name] = complex(case[name], case[f"{name}_imag"])
    for name, (rows, columns) in routine.family.shapes(arguments).items():
        step = arguments.setdefault(step_name(name), 1 if columns is None else rows + case["pad"])
        arguments[f"stride{name}"] = StoredOperand(rows, columns, step).span + case.get("pad", 0)
        arguments[f"{name}type"] = CUDA_DATA_TYPES.get(case.dtype)
    return arguments


def inputs(routine: Routine, case: Case) -> dict[str, Any]:
    """Draws a routine's arguments.

    Padding and unused triangles hold random values too, so that reading or changing them shows.
    """
    arguments = plain_arguments(routine, case)
    for name, operand in routine.operands(arguments).items():
        shape = {
            "Batched": (case.get("batchCount", 1), operand.span),
            "StridedBatched": (case.get("batchCount", 1) * arguments[f"stride{name}"],),
        }.get(routine.form, (operand.span,))
        arguments[routine.buffer_name(name)] = case.randn(shape)
        values = storage.view(arguments[routine.buffer_name(name)], operand)
        if name == "A" and routine.family.solves:
            values.copy_(_well_conditioned(case, values.shape))
        elif name in routine.family.writes and arguments.get("beta") == 0:
            values.fill_(math.nan)
        elif case.input_set == "spike" and operand.columns is not None:
            values.copy_(case.randn(values.shape))
    arguments |= {name: FLAG_LETTERS[name].index(arguments[name]) for name in routine.numbered_flags}
    return {name: arguments[name] for name in routine.parameters}


def _well_conditioned(case: Case, shape: torch.Size) -> torch.Tensor:
    """A random triangular matrix has a condition number near 2**n, unless its diagonal dominates."""
    matrix = case.randn(shape, std=0.5 / math.sqrt(shape[-1]), vary=False)
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    diagonal.copy_(diagonal.sgn() * case.rand(diagonal.shape, dtype=torch.float32, low=1, high=2))
    return matrix
