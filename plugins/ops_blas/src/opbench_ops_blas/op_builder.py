"""Turns a routine into an `Op`."""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch

from opbench import BadCase, Case, Expected, Op, Work
from opbench.sdk import rotate
from opbench_ops_blas.inputs import CUDA_DATA_TYPES, inputs
from opbench_ops_blas.routines import FLAG_LETTERS, Routine

_ODD_CASES = 12
_ODD_BATCHES = (1, 2, 5)
_SCALARS = {"alpha": (-0.999, 1.0, 100.001, 0.5), "beta": (0.75, 0.0, 1.0, -111.999)}
_IMAGINARY_SHARE = -0.5

_CONVENTIONS = {
    "lda": "Matrices are column-major in flat buffers: element (i, j) of A is A[i + j * lda].",
    "incx": "Element i of a vector is x[i * incx], or x[(length - 1 - i) * -incx] if incx is negative.",
    "trans": "op(X) is X for 'N', its transpose for 'T' and its conjugate transpose for 'C'.",
    "uplo": "uplo is 'L' (lower) or 'U' (upper); the rest of that matrix is neither read nor changed.",
    "beta": "If beta is 0, what it multiplies is not read and may be NaN.",
    "strideA": "Member b of the batch starts at b times the operand's stride.",
    "Atype": "Types are cudaDataType numbers: "
    + ", ".join(f"{number} for {dtype}" for dtype, number in CUDA_DATA_TYPES.items())
    + ".",
}
_CONVENTIONS["transa"] = _CONVENTIONS["trans"]
_POINTER_ARRAYS = (
    "A candidate gets each PointerArray as an int64 tensor with the address of each member's buffer. "
    "The reference has it as a 2-D tensor with a buffer in each row."
)


def routine_op(routine: Routine) -> Op:
    """The `Op` for one cuBLAS routine."""
    flags, options = _flags(routine), _options(routine)
    returned = routine.written[0] if len(routine.written) == 1 else f"({', '.join(routine.written)})"
    notes = [text for name, text in _CONVENTIONS.items() if name in routine.parameters]
    notes += [_POINTER_ARRAYS] * (routine.form == "Batched")
    notes += [f"{name} is a float if its imaginary part is 0, and else complex." for name in routine.real_scalars]
    for name in routine.numbered_flags:
        notes.append(f"{name} is a number: {', '.join(f'{at} for {x!r}' for at, x in enumerate(FLAG_LETTERS[name]))}.")
    declared = [f"{name}: PointerArray" if name in routine.pointer_arrays else name for name in routine.parameters]
    sizes = routine.family.sizes
    keys = ["batchCount"] * routine.is_batched + sizes.keys.split()
    standard = [
        dict(zip(keys, values, strict=True)) for values in (sizes.batched if routine.is_batched else sizes.standard)
    ]
    defaults = _with_imaginary_parts(routine, {name: values[0] for name, values in options.items()})
    usual = {f"{name}_imag": 0.0 for name in routine.real_scalars}
    # Products in fp16 add up in fp16, and a spike takes them out of its range.
    half: dict[str, Any] = {"truth": functools.partial(_half_truth, routine), "input_sets": ("plain", "small")}
    return Op(
        name=routine.op_name,
        description="\n".join([routine.family.formula, *notes, f"Returns {returned}."]),
        signatures={"default": f"{routine.name}({', '.join(declared)}) -> {returned}"},
        datasets=("cublas", "all"),
        baseline="cublas",
        params=standard[0] | defaults | usual,
        choices=flags,
        signed=[name for name in options if name.startswith("inc")],
        dtypes=routine.dtypes,
        inputs=functools.partial(inputs, routine),
        reference=routine.reference,
        work=functools.partial(_work, routine),
        resolve=functools.partial(_resolve, routine, keys),
        mutates=routine.written,
        hazards={f"complex_{name}": functools.partial(_made_complex, name) for name in routine.real_scalars},
        ruled_out=("layout", "far_offsets", "huge"),  # A routine takes flat buffers, and its parameters lay them out.
        presets={
            "smoke": dict(zip(keys, [3] * routine.is_batched + [*sizes.smoke], strict=True))
            | rotate(_columns(options), count=2)[1],
            "standard": rotate(standard, _columns(flags), count=len(standard)),
            "odd": [case | usual for case in _odd_cases(routine, keys, options)],
        },
        **half if routine.precision == "H" else {},
    )


def _flags(routine: Routine) -> dict[str, Sequence[Any]]:
    conjugates = routine.precision in "CZ" and "syrk" not in routine.name
    trans = ("N", "T", "C") if conjugates else ("N", "T")
    letters = {"trans": trans, "transa": trans, "transb": trans, "uplo": "LU", "side": "LR", "mode": "LR", "diag": "NU"}
    return {name: tuple(values) for name, values in letters.items() if name in routine.parameters}


def _options(routine: Routine) -> dict[str, Sequence[Any]]:
    """The values that cases give to all but the sizes. The first of each is the default."""
    increments = (1, 2, -1, -3) if _takes_negative_increments(routine) else (1, 2, 3)
    numbers: dict[str, Sequence[Any]] = {**_SCALARS, "incx": increments, "incy": increments}
    if "scal" in routine.name:
        numbers["alpha"] = [alpha for alpha in _SCALARS["alpha"] if alpha != 1]
    options = _flags(routine) | {name: values for name, values in numbers.items() if name in routine.parameters}
    return options | ({"pad": (0, 3, 8)} if "lda" in routine.parameters else {})


def _takes_negative_increments(routine: Routine) -> bool:
    """BLAS has asum and scal do nothing for those."""
    return not any(family in routine.name for family in ("asum", "scal"))


def _columns(options: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """The options to rotate. Scalars stay at their defaults, and `transb` lags so that the two transposes differ."""
    return {
        name: [value for value in values for _ in range(2)] if name == "transb" else values
        for name, values in options.items()
        if name not in _SCALARS
    }


def _odd_cases(routine: Routine, keys: list[str], options: dict[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every value of every option comes up, each option in an order of its own."""
    shuffler = random.Random(0)
    columns = options | {"dtype": routine.dtypes, "sizes": routine.family.sizes.odd, "batchCount": _ODD_BATCHES}
    shuffled = {
        name: shuffler.sample((list(values) * _ODD_CASES)[:_ODD_CASES], _ODD_CASES) for name, values in columns.items()
    }
    cases = []
    for row in zip(*shuffled.values(), strict=True):
        case = dict(zip(shuffled, row, strict=True))
        sizes = [case.pop("batchCount")] * routine.is_batched + [*case.pop("sizes")]
        cases.append(_with_imaginary_parts(routine, case) | dict(zip(keys, sizes, strict=True)))
    return cases


def _with_imaginary_parts(routine: Routine, case: dict[str, Any]) -> dict[str, Any]:
    scalars = [name for name in _SCALARS if name in case and routine.precision in "CZ"]
    return case | {f"{name}_imag": 0.0 if case[name] in (0, 1) else case[name] * _IMAGINARY_SHARE for name in scalars}


def _made_complex(name: str, case: Case, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """A scalar of 0 stays, since what it multiplies may be NaN."""
    value = arguments[name]
    return arguments | {name: complex(value, value * _IMAGINARY_SHARE)} if value and not value.imag else None


def _resolve(routine: Routine, sizes: list[str], params: dict[str, Any]) -> dict[str, Any]:
    for name in sizes:
        if params[name] < (least := 0 if name == "k" and "bmv" in routine.name else 1):
            raise BadCase(f"{name} must be {least} or more")
    if params.get("pad", 0) < 0:
        raise BadCase("pad must be 0 or more")
    for name in ("incx", "incy"):
        if params.get(name) == 0 or (params.get(name, 1) < 0 and not _takes_negative_increments(routine)):
            raise BadCase(f"{name} cannot be {params[name]}")
    return params


def _work(routine: Routine, case: Case, arguments: dict[str, Any]) -> Work:
    arguments = routine.with_letters(arguments)
    family, members = routine.family, arguments.get("batchCount", 1)
    counts = {
        name: operand.rows * (operand.rows + 1) / 2 if name == family.triangular else operand.elements
        for name, operand in routine.operands(arguments).items()
    }
    scaled_by_beta = routine.family.parameters.partition("beta ")[2].split()[:1] if arguments.get("beta") == 0 else []
    return Work(
        flops=members * family.flops(arguments) * (4 if case.dtype.is_complex else 1),
        read_bytes=members
        * case.itemsize
        * sum(count for name, count in counts.items() if name not in (family.unread, *scaled_by_beta)),
        write_bytes=members * case.itemsize * sum(counts[name] for name in family.writes.split()),
        dtype={"complex64": "fp32", "complex128": "fp64"}.get(case["dtype"]),
    )


def _half_truth(routine: Routine, case: Case, arguments: dict[str, Any]) -> Expected:
    """The routine rounds each partial sum and both scalars to fp16, so its error grows as the root of k."""
    wide = {name: value.double() if torch.is_tensor(value) else value for name, value in arguments.items()}
    eps = torch.finfo(torch.float16).eps * (2 + math.sqrt(arguments["k"]) / 2)
    arguments[routine.written[0]] = truth = Expected(routine.reference(**wide), torch.float16, eps=eps)
    return truth
