"""What a Python file defines, found without running it."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from opbench import BadInput
from opbench.sdk import local_files, parse_python
from opbench_kernel_files.model import Kernel, Parameter, source_hash

LARGEST_SOURCE_BYTES = 4 * 2**20
ENTRIES = ("run_kernel", "solve", "ModelNew")
_COMPILERS = ("tilelang", "triton")


def source_bytes(path: Path) -> bytes:
    """A source file's content. Raises `BadInput` if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_SOURCE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > LARGEST_SOURCE_BYTES:
        raise BadInput(f"{path} is larger than the limit of {LARGEST_SOURCE_BYTES // 2**20} MiB")
    return data


def parse(path: Path) -> ast.Module:
    """A Python file's syntax tree. Raises `BadInput` if it has none."""
    data = source_bytes(path)
    if b"\0" in data:
        raise BadInput(f"{path} is not UTF-8 text, which Python needs; save the file as UTF-8")
    try:
        return parse_python(data, str(path))
    except SyntaxError as error:
        raise BadInput(f"{path}:{error.lineno}: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise BadInput(f"{path} is nested too deeply for Python to read") from None


def definitions(tree: ast.AST) -> dict[str, ast.AST]:
    """The module's names, each with the last statement that sets it."""
    return dict(_definitions(tree))


def read_python(path: Path, entries: Sequence[str] = ENTRIES) -> Kernel:
    """The file as a kernel, whose entry point is the first of `entries` that it defines."""
    tree = parse(path)
    defined = definitions(tree)
    entry = next((name for name in entries if name in defined), None)
    if entry is None:
        raise BadInput(f"{path} has no entry point: it must define {' or '.join(entries)}")
    function = defined[entry]
    arguments = [*function.args.args, *function.args.kwonlyargs] if isinstance(function, ast.FunctionDef) else []
    return Kernel(
        path=path,
        backend=_compiler(tree),
        entry=entry,
        parameters=tuple(
            Parameter(name=argument.arg, type=ast.unparse(argument.annotation) if argument.annotation else None)
            for argument in arguments
        ),
        definitions=frozenset(defined),
        sha256=source_hash(local_files([path])),
    )


def compiler_of(path: Path) -> str:
    """The compiler that a file imports: `triton`, `tilelang`, or `python` for neither."""
    try:
        return _compiler(parse(path))
    except BadInput:  # Its row says what is wrong with it.
        return "python"


def uses_triton(path: Path) -> bool:
    """Whether a file imports Triton, itself or through the modules beside it."""
    return any(compiler_of(file) == "triton" for file in local_files([path]) if file.suffix.lower() == ".py")


def _compiler(tree: ast.AST) -> str:
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add((node.module or "").partition(".")[0])
    return next((name for name in _COMPILERS if name in imported), "python")


def _definitions(parent: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.alias):
            yield node.asname or node.name, parent
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, parent
        else:
            yield from _definitions(node)
