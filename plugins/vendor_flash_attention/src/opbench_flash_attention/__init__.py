"""FlashAttention-4, written in the CuTe DSL, as the backend `flash4`."""

from collections.abc import Iterator
from typing import Any

from opbench import Implementation, hookimpl
from opbench.sdk import Library

FLASH4 = Library(backend="flash4", distribution="flash-attn-4", least_version="4.0.0b43", platforms=("nvidia",))

_LIMITS = "bf16, fp16; sm_90 and sm_100; head_dim a multiple of 8, to 256 (on sm_100, to 128 or 256); not empty"
_KNOWN_FAULTS = {"outliers": "it rounds the scaled maximum on its own, so scores past about 10⁹ give NaN"}


def _backend(op: str, build: str, **fields: Any) -> Implementation:
    return FLASH4.implementation(op, f"{__name__}.calls:{build}", limits=_KNOWN_FAULTS, **fields)


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends of this package."""
    dense = f"fwd, bwd; {_LIMITS}; no mask; causal=true needs equal lengths"
    yield _backend("flash_attention", "build_dense", features=("scale", "window"), supports=dense)
    yield _backend("varlen_attention", "build_varlen", supports=f"fwd, bwd; {_LIMITS}")
    yield _backend("paged_attention", "build_paged", supports=_LIMITS)
