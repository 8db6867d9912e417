"""FlashInfer's kernels for serving, as the backend `flashinfer`. They have no backward pass."""

import pkgutil
from collections.abc import Iterator
from typing import Any

from opbench import Implementation, hookimpl
from opbench.sdk import Library
from opbench_flashinfer import in_place

FLASHINFER = Library(
    backend="flashinfer", distribution="flashinfer-python", least_version="0.6.18", platforms=("nvidia",)
)

_HALVES = "fwd; bf16, fp16; not empty"
_ATTENTION = f"{_HALVES}; head_dim 64, 128 or 256; planned beforehand"
_SCORES = {
    "very_negative_scores": "its running maximum starts at −50,000",
    "outliers": "it rounds the scaled maximum on its own, so scores past about 10⁹ give NaN",
}


def _backend(op: str, module: str, supports: str, *, prepared: bool = True, **fields: Any) -> Implementation:
    """The backend that is `build_OP` and `prepare_OP` of a module, which imports the library."""
    if prepared:
        fields["prepare"] = lambda **inputs: pkgutil.resolve_name(f"{__name__}.{module}:prepare_{op}")(**inputs)
    return FLASHINFER.implementation(op, f"{__name__}.{module}:build_{op}", supports=supports, **fields)


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends of this package."""
    dense = f"{_ATTENTION}; no mask; causal=true needs equal lengths"
    yield _backend("flash_attention", "attention", dense, features=("scale", "window"), limits=_SCORES)
    yield _backend("varlen_attention", "attention", _ATTENTION, limits=_SCORES)
    yield _backend("paged_attention", "attention", _ATTENTION, limits=_SCORES)
    blocked = "W8A8_FP8_BLOCK only, without a bias; sm_90; K a multiple of 128 and N of 64; not empty"
    yield _backend("matmul", "products", blocked, features="W8A8_FP8_BLOCK")
    tuned = f"{_HALVES}; from sm_90; sizes that are multiples of 8; built and tuned beforehand"
    yield _backend("moe", "products", tuned, by_default=False)
    yield _backend("rms_norm", "rowwise", f"{_HALVES}; with weights", prepared=False)
    yield _backend("layer_norm", "rowwise", "fwd; bf16; not empty; with weights, cast to fp32 beforehand")
    yield _backend(
        "fused_add_rms_norm",
        "rowwise",
        f"{_HALVES}; in place, on copies that are made before each call",
        reset=in_place.restore,
        limits={"ownership": "it writes its results over x and the residual"},
    )
    for op in ("swiglu", "geglu"):
        yield _backend(op, "rowwise", f"{_HALVES}; cols a multiple of 8; operands joined beforehand")
    yield _backend("rope", "rowwise", f"{_HALVES}; head_dim 64, 128 or 256, of which a multiple of 16 is turned")
