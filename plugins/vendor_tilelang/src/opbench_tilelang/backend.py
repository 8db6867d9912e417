"""What every TileLang backend shares."""

import os
import pkgutil
from collections.abc import Callable
from typing import Any

from opbench import Case, Implementation


def tilelang_backend(op: str, build: str, *, supports: str, **more: Any) -> Implementation:
    """`build` is `module:function`, imported on first use since TileLang takes seconds to import."""

    def build_lazily(case: Case) -> Callable[..., Any]:
        os.environ.setdefault("TILELANG_PRINT_ON_COMPILATION", "0")  # Or it logs two lines a kernel.
        function: Callable[..., Any] = pkgutil.resolve_name(build)(case)
        return function

    return Implementation(op=op, backend="tilelang", build=build_lazily, supports=supports, platforms="nvidia", **more)
