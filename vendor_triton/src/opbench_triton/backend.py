"""What every Triton backend shares."""

from typing import Any

from opbench import Implementation
from opbench.sdk import is_interpreting_triton
from opbench_triton.release import missing_triton


def triton_backend(op: str, build: str, *, supports: str, **more: Any) -> Implementation:
    """A backend whose `build`, given as `module:function`, is imported on first use: Triton is slow to import."""
    return Implementation(
        op=op,
        backend="triton",
        build=build,
        supports=supports,
        platforms=("nvidia", "cpu") if is_interpreting_triton() else ("nvidia",),
        platform_hint="TRITON_INTERPRET=1 checks it on a CPU",
        missing=missing_triton(),
        interpreted=is_interpreting_triton(),
        **more,
    )
