"""Keeps a backend from the cases that need a feature of its op which it does not have."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import evolve

from opbench.authoring.op import Implementation, Op
from opbench.errors import Unsupported

if TYPE_CHECKING:
    from opbench.authoring.case import Case


def refusing_what_it_lacks(op: Op, implementation: Implementation) -> Implementation:
    """The implementation, with a `build` that raises `Unsupported` where a case needs a feature that it lacks."""
    lacking = {name: is_needed for name, is_needed in op.features.items() if name not in implementation.features}

    def build(case: Case) -> Callable[..., Any]:
        if needed := [name for name, is_needed in lacking.items() if is_needed(case)]:
            raise Unsupported(f"does not implement {' or '.join(needed)}")
        return implementation.build(case)

    supports = "; ".join(filter(None, [implementation.supports, f"lacks {', '.join(lacking)}"]))
    return evolve(implementation, build=build, supports=supports) if lacking else implementation
