"""The routines of the dataset. A cuBLAS name says all: precision, family, and how it is batched."""

import functools
import re
from typing import Any

from attrs import frozen

from opbench_ops_blas import storage
from opbench_ops_blas.families import FAMILIES, Arguments, Family
from opbench_ops_blas.storage import StoredOperand

_NAMES = """
    Ccopy_v2 Dcopy_v2 Zswap_v2 Sscal_v2 Saxpy_v2 Daxpy_v2 Dasum_v2 Sdot_v2 Cdotu_v2 Zdotc_v2
    Cgemv_v2 Dgemv_v2 SgemvBatched DgemvBatched CgemvBatched_64 ZgemvBatched
    SgemvStridedBatched DgemvStridedBatched CgemvStridedBatched ZgemvStridedBatched
    Csymv_v2 Dsbmv_v2 Stbmv_v2 Strsv_v2 Sger_v2 Cgeru_v2 Zgerc_v2 Dsyr2_v2
    Sgemm_v2 Cgemm_v2 SgemmEx HgemmBatched SgemmBatched_64 DgemmBatched ZgemmBatched
    HgemmStridedBatched SgemmStridedBatched DgemmStridedBatched DgemmStridedBatched_64
    CgemmStridedBatched CgemmStridedBatched_64 ZgemmStridedBatched
    Csymm_v2 Ssyrk_v2 CsyrkEx Strsm_v2 DtrsmBatched ZtrsmBatched Sgeam Sdgmm
"""
_NUMBERED = """
    Csymv_v2 Dsbmv_v2 Stbmv_v2 Strsv_v2 Dsyr2_v2
    Csymm_v2 Ssyrk_v2 CsyrkEx Strsm_v2 DtrsmBatched ZtrsmBatched Sgeam Sdgmm
"""
"""The routines that KernelGenBench's tests give their flags as numbers. All others get letters."""
_REAL_SCALARS = """
    CgemvBatched_64 ZgemvBatched Csymv_v2 Cgeru_v2 Zgerc_v2
    ZgemmBatched CgemmStridedBatched CgemmStridedBatched_64 Csymm_v2 ZtrsmBatched
"""
"""The complex routines that those tests give a real alpha and beta."""
FLAG_LETTERS = {
    "trans": "NTC",
    "transa": "NTC",
    "transb": "NTC",
    "uplo": "LU",
    "side": "LR",
    "mode": "LR",
    "diag": "NU",
}
"""Each letter's position is its number in cublas_api.h."""
_NAME = re.compile(r"cublas(?P<precision>[HSDCZ])(?P<family>[a-z0-9]+)(?P<form>Ex|Batched|StridedBatched|)(_v2|_64)?")
_DTYPES = {"H": "fp16", "S": "fp32", "D": "fp64", "C": "complex64", "Z": "complex128"}


@frozen(kw_only=True, slots=False)
class Routine:
    """One cuBLAS routine: a family in one precision and one form of batching."""

    name: str
    precision: str
    family: Family
    form: str
    """`Ex`, `Batched`, `StridedBatched` or nothing."""

    @property
    def op_name(self) -> str:
        return f"cublas::{self.name}"

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("fp32", "fp16", "bf16") if self.name == "cublasSgemmEx" else (_DTYPES[self.precision],)

    @property
    def is_batched(self) -> bool:
        return self.form.endswith("Batched")

    @property
    def numbered_flags(self) -> list[str]:
        """The flags that it takes as numbers, and not as letters."""
        is_numbered = self.name.removeprefix("cublas") in _NUMBERED.split()
        return [name for name in self.parameters if is_numbered and name in FLAG_LETTERS]

    @property
    def real_scalars(self) -> list[str]:
        """The complex scalars that it gets as floats, unless a case gives them an imaginary part."""
        is_real = self.name.removeprefix("cublas") in _REAL_SCALARS.split()
        return [name for name in ("alpha", "beta") if is_real and name in self.parameters]

    @property
    def pointer_arrays(self) -> list[str]:
        """The operands that stand for arrays of pointers."""
        operands = (name for name in self.family.parameters.split() if name in "ABCxy")
        return [*map(self.buffer_name, operands)] if self.form == "Batched" else []

    def with_letters(self, arguments: Arguments) -> dict[str, Any]:
        """A call's arguments with every flag as its letter, which is how the mathematics reads them."""
        return {**arguments, **{name: FLAG_LETTERS[name][arguments[name]] for name in self.numbered_flags}}

    @property
    def written(self) -> list[str]:
        return [self.buffer_name(name) for name in self.family.writes.split()]

    @functools.cached_property
    def parameters(self) -> list[str]:
        """The family's, with what the form adds to each operand."""
        parameters = []
        for name in self.family.parameters.split():
            parameters.append(self.buffer_name(name) if name in "ABCxy" else name)
            if self.form == "Ex" and name in "ABC":
                parameters.append(f"{name}type")
            if self.form == "StridedBatched" and name.startswith(("ld", "inc")):
                parameters.append(f"stride{name[-1].upper() if name.startswith('ld') else name[-1]}")
        return parameters + ["batchCount"] * self.is_batched

    def buffer_name(self, operand: str) -> str:
        return f"{operand}array" if self.form == "Batched" and not self.family.solves else operand

    def operands(self, arguments: Arguments) -> dict[str, StoredOperand]:
        def batch(name: str) -> tuple[int, int] | None:
            return (arguments["batchCount"], arguments[f"stride{name}"]) if self.form == "StridedBatched" else None

        return {
            name: StoredOperand(rows, columns, arguments.get(step_name(name), 1), batch(name))
            for name, (rows, columns) in self.family.shapes(arguments).items()
        }

    def returned(self, arguments: Arguments) -> Any:
        buffers = tuple(arguments[name] for name in self.written)
        return buffers if len(buffers) > 1 else buffers[0]

    def reference(self, **arguments: Any) -> Any:
        arguments = self.with_letters(arguments)
        operands = self.operands(arguments)
        buffers = {name: arguments[self.buffer_name(name)] for name in operands}
        values = self.family.compute(
            **arguments | {name: storage.load(buffers[name], operand) for name, operand in operands.items()}
        )
        for name, new in zip(
            self.family.writes.split(), values if isinstance(values, tuple) else [values], strict=True
        ):
            storage.store(buffers[name], operands[name], new)
        return self.returned(arguments)


def step_name(operand: str) -> str:
    """That of the argument which holds a matrix's leading dimension or a vector's increment."""
    return f"ld{operand.lower()}" if operand.isupper() else f"inc{operand}"


def _routine(name: str) -> Routine:
    parts = _NAME.fullmatch(name)
    assert parts is not None
    return Routine(name=name, precision=parts["precision"], family=FAMILIES[parts["family"]], form=parts["form"])


ROUTINES = [_routine(f"cublas{name}") for name in sorted(_NAMES.split())]
