"""Compiles TileLang programs, each only once however many processes want it at a time."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

import filelock
import tilelang

from opbench.sdk import cache_dir


def compile_kernel(kernel: Callable[..., Any], *constants: object, **options: Any) -> Any:
    """`tilelang.compile` of `kernel(*constants)`. While another process compiles it, this waits to find it cached."""
    name = hashlib.sha256(repr([kernel.__module__, kernel.__name__, constants]).encode()).hexdigest()
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            held.enter_context(filelock.FileLock(cache_dir("tilelang") / name))
        return tilelang.compile(kernel(*constants), **options)
