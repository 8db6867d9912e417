"""What every Triton backend shares."""

import os
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

from opbench import Case, Implementation


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")


def triton_backend(op: str, build: str, *, supports: str, backend: str = "triton", **more: Any) -> Implementation:
    """`build` is `module:function`, imported on first use so that other runs do not wait for Triton."""

    def build_lazily(case: Case) -> Callable[..., Any]:
        if interpreting():  # NumPy remarks on overflow, and on lanes that are masked off; a GPU does not.
            warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
        function: Callable[..., Any] = pkgutil.resolve_name(build)(case)
        return function

    return Implementation(
        op=op,
        backend=backend,
        build=build_lazily,
        supports=supports,
        platforms=("nvidia", "cpu") if interpreting() else ("nvidia",),
        platform_hint="TRITON_INTERPRET=1 checks it on a CPU",
        interpreted=interpreting(),
        **more,
    )
