"""A solution of a definition as an implementation."""

import functools
import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from opbench import Case, Implementation, OpbenchError, Source, Unsupported
from opbench.sdk import from_data, import_file, interpret_triton
from opbench_kernel_files import python_text
from opbench_kernel_files.definitions.calling import as_op_call
from opbench_kernel_files.definitions.schema import PYTHON_FUNCTION, BuildSpec, CompileOptions
from opbench_kernel_files.definitions.sources import SolutionArguments
from opbench_kernel_files.model import source_hash

_ANYWHERE = {"python", "pytorch", "triton", "cpp"}
"""Every other language needs an NVIDIA device."""
_HOST_CODE = (".c", ".cc", ".cpp", ".cxx")
_PACKAGE = "opbench_solution_"


def load(source: Source) -> Implementation:
    """The implementation of a solution, which is compiled or imported only when it is built."""
    arguments, files = from_data(source.args, SolutionArguments), [*map(Path, source.files)]
    return Implementation(
        op=arguments.op,
        backend=arguments.backend,
        candidate=arguments.candidate,
        build=functools.partial(_build, arguments, files),
    )


def _build(arguments: SolutionArguments, files: Sequence[Path], case: Case) -> Callable[..., Any]:
    if arguments.error:
        raise OpbenchError(arguments.error)
    spec = arguments.spec
    case.record("source_sha256", source_hash(files))
    if case.platform != "nvidia" and spec and not {spec.language or "python", *spec.languages} <= _ANYWHERE:
        raise Unsupported(f"{', '.join(spec.languages) or spec.language} runs on nvidia, not on {case.platform}")
    if case.platform == "cpu" and any(python_text.uses_triton(file) for file in files if file.suffix == ".py"):
        if case["dtype"] == "bf16":
            raise Unsupported("Triton's interpreter only emulates bf16, so this solution needs a GPU")
        interpret_triton()
        case.record("interpreted", True)
    if spec is None:
        function = _entry(import_file(files[0]), files[0], PYTHON_FUNCTION)
        parameters = inspect.signature(function).parameters.values()
        required = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        return as_op_call(function, lambda inputs: required > inputs)
    entry_file, name = spec.entry
    folder = files[1].parents[len(PurePosixPath(entry_file).parts) - 1]
    module = _imported(folder, entry_file) if entry_file.endswith(".py") else _compiled(spec, folder, tuple(files[1:]))
    return as_op_call(_entry(module, files[1], name), lambda _: spec.destination_passing_style)


def _entry(module: object, file: Path, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        raise OpbenchError(f"{file.name} does not define {name}")
    return function


def _name(folder: Path) -> str:
    return _PACKAGE + hashlib.sha256(bytes(folder)).hexdigest()[:16]


@functools.cache
def _imported(folder: Path, entry_file: str) -> ModuleType:
    """flashinfer-bench's sources import each other as a package's modules, and SOL-ExecBench's by their bare names."""
    package = sys.modules[_name(folder)] = ModuleType(_name(folder))
    package.__path__ = [str(folder)]
    # Solutions that run side by side often give their modules the same names.
    for name, module in list(sys.modules.items()):
        if not name.startswith(_PACKAGE) and _is_of_a_solution(module, folder.parent):
            del sys.modules[name]
    sys.path.insert(0, str(folder))
    return importlib.import_module(".".join([package.__name__, *PurePosixPath(entry_file).with_suffix("").parts]))


def _is_of_a_solution(module: object, solutions: Path) -> bool:
    file = inspect.getattr_static(module, "__file__", None)
    return isinstance(file, str) and file.startswith(f"{solutions}{os.sep}")


@functools.cache
def _compiled(spec: BuildSpec, folder: Path, files: Sequence[Path]) -> object:
    """A torch extension, or a library for TVM's FFI, which is flashinfer-bench's default."""
    host = [str(file) for file in files if file.suffix in _HOST_CODE]
    device = [str(file) for file in files if file.suffix == ".cu"]
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
    includes = [
        str(path) for path in (folder, cutlass / "include", cutlass / "tools/util/include") if os.path.isdir(path)
    ]
    if spec.binding == "torch" or spec.languages:
        from torch.utils import cpp_extension

        options = spec.compile_options or CompileOptions(cuda_cflags=(), ld_flags=())
        return cpp_extension.load(
            _name(folder),
            [*host, *device],
            extra_cflags=[*options.cflags],
            extra_cuda_cflags=[*options.cuda_cflags],
            extra_ldflags=[*options.ld_flags],
            extra_include_paths=includes,
        )
    try:
        builder = importlib.import_module("tvm_ffi.cpp")
    except ModuleNotFoundError:
        raise Unsupported("this solution binds through TVM's FFI: pip install apache-tvm-ffi") from None
    root = os.environ.get("TORCH_EXTENSIONS_DIR")  # A job's own folder, which a sealed process may write to.
    library = builder.build(
        _name(folder),
        cpp_files=host,
        cuda_files=device,
        extra_include_paths=includes,
        extra_ldflags=["-lcuda", "-lcublas"] if device else [],
        build_directory=root and os.path.join(root, _name(folder)),
    )
    return importlib.import_module("tvm_ffi").load_module(library)
