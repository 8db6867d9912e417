"""Builds CUDA source into shared libraries, cached by content."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opbench import OpbenchError, Unsupported, cache_dir

_FLAGS = ("-O3", "-std=c++17", "-lineinfo", "--shared", "-Xcompiler=-fPIC")
_FIRST_WITH_OWN_FEATURES = 9


class CompileError(OpbenchError):
    """The message is nvcc's own."""


class Library(NamedTuple):
    path: Path
    compiled: bool
    """False if it came from the cache."""


def architecture(capability: tuple[int, int]) -> str:
    """Such as `sm_80`, or `sm_90a` where a chip has instructions that later ones lack."""
    return f"sm_{capability[0]}{capability[1]}{'a' if capability[0] >= _FIRST_WITH_OWN_FEATURES else ''}"


@functools.cache
def find_nvcc() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), *os.get_exec_path(), "/usr/local/cuda/bin"]
    if found := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return found
    raise Unsupported("nvcc was not found: install the CUDA toolkit, or set CUDA_HOME")


def build_library(source: Path, arch: str, flags: Sequence[str] = ()) -> Library:
    """Compiles one self-contained `.cu` file for `arch`, unless the same build is cached."""
    command = [find_nvcc(), *_FLAGS, f"-arch={arch}", *flags]
    version = subprocess.run([command[0], "--version"], capture_output=True, check=True).stdout
    digest = hashlib.sha256(b"\0".join([version, *map(os.fsencode, command), source.read_bytes()])).hexdigest()
    library = cache_dir("cuda") / f"{digest[:32]}.so"
    if library.exists():
        return Library(library, compiled=False)
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        draft = Path(scratch) / library.name
        done = subprocess.run(
            [*command, "-o", draft, source.absolute()], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise CompileError(f"nvcc failed:\n{(done.stderr + done.stdout).strip()}")
        draft.replace(library)
    return Library(library, compiled=True)
