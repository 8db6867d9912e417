"""Builds CUDA source into shared libraries, cached by content."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from opbench import BadInput, OpbenchError, Unsupported, write_text
from opbench.sdk import cache_dir, is_disk_nearly_full, says_disk_full

_FLAGS = ("-O3", "-std=c++17", "-lineinfo", "--shared", "-Xcompiler=-fPIC")
_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH")
_FIRST_WITH_OWN_FEATURES = 9
_CHECKSUM = ".sum"
"""The suffix of the file that says a cached library is whole. Loading a truncated one kills the process."""

_building: dict[str, threading.Lock] = {}
_unused: dict[Path, bool] = {}


class CompileError(OpbenchError):
    """nvcc could not build a file. The message is nvcc's own."""


class Library(NamedTuple):
    """A shared library that nvcc built."""

    path: Path
    compiled: bool
    """False if it came from the cache."""


def architecture(capability: tuple[int, int]) -> str:
    """nvcc's name for a compute capability.

    Such as `sm_80`, or `sm_90a` where a chip has instructions that later ones lack.
    """
    return f"sm_{capability[0]}{capability[1]}{'a' if capability[0] >= _FIRST_WITH_OWN_FEATURES else ''}"


@functools.cache
def find_nvcc() -> str:
    """The path of nvcc: under CUDA_HOME or CUDA_PATH, on the PATH, or in /usr/local/cuda."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), *os.get_exec_path(), "/usr/local/cuda/bin"]
    if found := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return found
    raise Unsupported("nvcc was not found: install the CUDA toolkit, or set CUDA_HOME")


def build_library(source: Path, arch: str, flags: Sequence[str] = (), *, nvcc: str | None = None) -> Library:
    """Compiles one `.cu` file for `arch`, unless the same build of it and of all its headers is cached."""
    command = [_named_nvcc(nvcc) if nvcc else find_nvcc(), *_FLAGS, _target(arch), *flags]
    source = source.absolute()
    implicit = [os.environ.get(name, "") for name in _VARIABLES]
    words = map(os.fsencode, [*command, *implicit, str(source.parent)])
    key = _digest([_version(command[0]), *words, source.read_bytes()])
    with _building.setdefault(key, threading.Lock()):
        return _cached_or_built(key, command, source, flags)


def take_if_unused(library: Library) -> bool:
    """True once for a library that this process has compiled, even if that was ahead of its use."""
    return _unused.pop(library.path, False)


def _cached_or_built(key: str, command: Sequence[str], source: Path, flags: Sequence[str]) -> Library:
    folder = cache_dir("cuda")
    manifest = folder / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        library = folder / _library_name(key, json.loads(manifest.read_bytes()))
        if _digest([library.read_bytes()]) == library.with_suffix(_CHECKSUM).read_text(encoding="ascii"):
            return Library(library, compiled=False)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft, rule = Path(scratch) / "library.so", Path(scratch) / "library.d"
        arguments = [*command, "-MMD", "-MF", str(rule), "-o", str(draft), str(source)]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if done.returncode or not draft.exists():
            raise _failure((done.stderr + done.stdout).strip())
        # Libraries and objects named among the flags are inputs too.
        inputs = [*_prerequisites(rule), *(flag for flag in flags if os.path.isfile(flag))]
        library = draft.replace(folder / _library_name(key, inputs))
    write_text(library.with_suffix(_CHECKSUM), _digest([library.read_bytes()]))
    write_text(manifest, json.dumps(inputs))
    _unused[library] = True
    return Library(library, compiled=True)


def _failure(output: str) -> OpbenchError:
    """Some of nvcc's stages do not say why they could not write a file."""
    if says_disk_full(output) or is_disk_nearly_full():
        return BadInput(f"nvcc failed on a full disk:\n{output}", code="disk_full")
    return CompileError(f"nvcc failed:\n{output}")


def _target(arch: str) -> str:
    # `-arch=sm_90a` would add code for plain sm_90 too, which has no wgmma.
    return f"-gencode=arch=compute_{arch[3:]},code={arch}" if re.fullmatch(r"sm_\d+[af]", arch) else f"-arch={arch}"


def _named_nvcc(name: str) -> str:
    if found := shutil.which(os.path.expanduser(name)):
        return os.path.abspath(found)
    raise BadInput(f"there is no program {name}")


@functools.cache
def _version(nvcc: str) -> bytes:
    return subprocess.run([nvcc, "--version"], capture_output=True).stdout


def _prerequisites(rule: Path) -> list[str]:
    """The files in a Makefile rule, in which a backslash continues a line or protects a space."""
    text = os.fsdecode(rule.read_bytes()).partition(" : ")[2].replace("\\\n", " ")
    names = (name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", text))
    return [name for name in dict.fromkeys(names) if os.path.isfile(name)]


def _library_name(key: str, inputs: Sequence[str]) -> str:
    return f"{key}-{_digest(Path(name).read_bytes() for name in inputs)}.so"


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:24]
