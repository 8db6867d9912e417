"""Code that is not installed, as plain data, and the hash of its content."""

import ast
import contextlib
import functools
import hashlib
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from attrs import Factory, field, frozen

PLUGIN_LOADER = "plugin"
FUNCTIONS_LOADER = "functions"
DATASET_LOADER = "dataset"
INSTALL_FOLDERS = {"site-packages", "dist-packages"}

_LARGEST_PARSED_BYTES = 4 * 2**20
_CODE_SUFFIXES = (".py", ".so", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh")
_FUNCTION_NAME = re.compile(r"[\w.]+:[A-Za-z_][\w.]*")
_RELATIVE_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_PARSING = threading.RLock()


def local_files(paths: Iterable[Path | str]) -> list[Path]:
    """The files at or under `paths`, followed by the code beside them that they import or name, in a fixed order."""
    found: dict[Path, None] = {}
    for path in map(Path, paths):
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            waiting = [file]
            while waiting:
                if (current := waiting.pop()) not in found:
                    found[current] = None
                    waiting += _local_imports(current, file.parent)
    return list(found)


def content_hash(paths: Iterable[Path | str]) -> str:
    """A SHA-256 over the content of `local_files`. Moving the files together does not change it."""
    return hashlib.sha256(b"".join(map(file_digest, local_files(paths)))).hexdigest()


def file_digest(path: Path) -> bytes:
    """A file's SHA-256. It is empty for a file that cannot be read, which is for its loader to report."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""


def code_files(path: Path) -> list[Path]:
    """The source files and compiled libraries at or under a path, in a fixed order."""
    return sorted(file for file in (path, *path.rglob("*")) if file.suffix in _CODE_SUFFIXES and file.is_file())


def parse_python(code: bytes | str, file: str = "<unknown>") -> ast.Module:
    """`ast.parse`, which before Python 3.11.8 and 3.12.2 may raise `SystemError` if two threads are in it."""
    with _PARSING:
        return ast.parse(code, file)


def named_modules(file: Path) -> set[str]:
    """The top-level modules that a Python file imports, or names in a text such as `module:function`."""
    return {name for name in _mentions(file) if name.isidentifier()}


def _local_imports(file: Path, folder: Path) -> Iterator[Path]:
    for name in _mentions(file):
        with contextlib.suppress(OSError):
            places = (folder / f"{name}.py", folder / name) if name.isidentifier() else (file.parent / name,)
            yield from (found for place in places for found in code_files(place))


def _mentions(file: Path) -> tuple[str, ...]:
    """A file that does not parse mentions nothing here, and gets its error where it is loaded."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        if file.suffix.lower() == ".py" and file.stat().st_size <= _LARGEST_PARSED_BYTES:
            return _mentioned_in(file.read_bytes())
    return ()


@functools.lru_cache(maxsize=512)
def _mentioned_in(code: bytes) -> tuple[str, ...]:
    """Top-level modules, and the relative paths of code files, such as a `kernel.cu` that it compiles."""
    modules, files = [], []
    for node in ast.walk(parse_python(code)):
        match node:
            case ast.Import(names=aliases):
                modules += [alias.name for alias in aliases]
            case (
                ast.ImportFrom(module=str(name), level=0)
                | ast.Call(
                    func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                    args=[ast.Constant(value=str(name))],
                )
            ):
                modules.append(name)
            case ast.Constant(value=str(text)) if _FUNCTION_NAME.fullmatch(text):
                modules.append(text.partition(":")[0])
            case ast.Constant(value=str(text)) if text.endswith(_CODE_SUFFIXES) and _RELATIVE_PATH.fullmatch(text):
                files.append(text)
    return (*filter(str.isidentifier, (name.partition(".")[0] for name in modules)), *files)


def _texts(paths: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(str, paths))


@frozen
class Source:
    """Ops or implementations that are not installed. The named loader makes them in a worker.

    Args:
        loader: The name of a `Loader`.
        args: Plain JSON values for the loader. One that holds the first file to one content does so under the key
            `sha256`, which `run --like` renews.
        files: Absolute paths. Loaders read files through these alone, since executors may move them.
        sha256: The hash of the files and of the modules beside them that they import. By default it is taken now.
        payload: A temporary file with objects of the process that made the source, which can therefore not be loaded
            again later. It is not hashed, so `args` must stand for its code.
    """

    loader: str
    args: dict[str, Any] = field(factory=dict)
    files: tuple[str, ...] = field(default=(), converter=_texts)
    sha256: str = field(default=Factory(lambda self: content_hash(self.files), takes_self=True), kw_only=True)
    payload: str | None = field(default=None, kw_only=True, metadata={"seldom_set": True})


def dataset_source(name: str) -> Source:
    """The source that stands for the ops of a `Dataset`."""
    return Source(DATASET_LOADER, {"name": name})


def dataset_of(op: str) -> str:
    """The `Dataset` that an op of this name would belong to."""
    return op.rpartition("::")[0].lower()


def is_installed(source: Source | None) -> bool:
    """Whether what comes from this source, or from none, is part of an installed package."""
    return source is None or source.loader == DATASET_LOADER
