"""Reads a candidate's file, and runs none of it."""

import ast
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from opbench import BadInput
from opbench.sdk import describe, parse_python

LARGEST_CANDIDATE_BYTES = 2**20
TOO_LARGE = f"the file is larger than the limit of {LARGEST_CANDIDATE_BYTES // 2**20} MiB"

_PARSING = threading.Lock()
"""Python's filters of warnings belong to the whole process."""


def read_code(path: Path) -> bytes:
    """A candidate's bytes. Of a file that is too large, it reads only enough to tell that it is."""
    try:
        with path.open("rb") as file:
            return file.read(LARGEST_CANDIDATE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def why_unloadable(path: Path) -> str | None:
    """Why a file cannot be loaded, where that shows without running any of it."""
    if len(code := read_code(path)) > LARGEST_CANDIDATE_BYTES:
        return TOO_LARGE
    if path.suffix != ".py":
        return None
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):
            compile(code, path.name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        return describe(error)
    except (RecursionError, MemoryError):  # These depend on the process, so the sealed one decides.
        pass
    return None


def defined_names(code: bytes) -> Iterator[str]:
    """Read from the text, so that a candidate cannot decide to leave out a case once it has seen it."""
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):
            waiting: list[ast.AST] = [parse_python(code)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    while waiting:
        match node := waiting.pop():
            case ast.FunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Name(ctx=ast.Store()):
                yield node.id
            case ast.alias():
                yield node.asname or node.name
            case _:
                waiting += ast.iter_child_nodes(node)
