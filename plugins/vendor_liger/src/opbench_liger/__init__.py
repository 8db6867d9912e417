"""Liger's Triton kernels, as the backend `liger`."""

from collections.abc import Iterator
from typing import Any

from opbench import Case, Implementation, hookimpl
from opbench.sdk import Library

LIGER = Library(backend="liger", distribution="liger-kernel", least_version="0.8.7", platforms=("nvidia",))

_DTYPES = "bf16, fp16, fp32"
_ROWS = f"{_DTYPES}; up to 65,536 columns"
_LOSS_TILE = 32768
_GATED_LIMITS = {"saved_tensors": "its backward pass overwrites the inputs that it saved, so it works only once"}
_LOSS_LIMITS = {
    "graph": "it counts the targets on the host",
    "saved_tensors": "its backward pass scales the saved gradient in place, so it works only once",
}
_GROUP_LIMITS = {
    **dict.fromkeys(("large_offset", "very_negative"), "it finds the variance as mean(x²) − mean(x)², which cancels"),
    "huge": "its offsets have 32 bits",
}


def _cross_entropy_limits(case: Case) -> dict[str, str]:
    masked = {"masked_vocabulary": f"a row whose first {_LOSS_TILE:,} logits are all −∞ gives NaN"}
    return _LOSS_LIMITS | (masked if case["vocab"] > _LOSS_TILE else {})


def _backend(op: str, supports: str, **fields: Any) -> Implementation:
    return LIGER.implementation(op, f"{__name__}.calls:build_{op}", supports=supports, **fields)


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends of this package."""
    yield _backend("rms_norm", f"fwd, bwd; {_ROWS}", features="no_weights")
    yield _backend("layer_norm", f"fwd, bwd; {_ROWS}; with weights")
    yield _backend("fused_add_rms_norm", f"fwd, bwd; {_ROWS}")
    yield _backend("modulated_rms_norm", f"fwd, bwd; {_ROWS}; not empty")
    yield _backend(
        "group_norm",
        f"fwd in {_DTYPES}; bwd in fp32 (in 16 bits it can fail the check); not empty",
        limits=_GROUP_LIMITS,
    )
    yield _backend("swiglu", f"fwd, bwd, not fwd_bwd; {_ROWS}", limits=_GATED_LIMITS)
    yield _backend("geglu", f"fwd, bwd, not fwd_bwd; {_ROWS}; the tanh form", limits=_GATED_LIMITS)
    yield _backend(
        "softmax", f"fwd in {_DTYPES}; bwd in fp16, fp32 (in bf16 it can fail the check); up to 65,536 columns"
    )
    yield _backend("rope", f"fwd, bwd; {_DTYPES}; not interleaved; shared angles")
    losses = f"fwd, fwd_bwd, not bwd; {_DTYPES}; not empty"
    yield _backend("cross_entropy", f"{losses}; fwd_bwd copies the logits", limits=_cross_entropy_limits)
    yield _backend("linear_cross_entropy", losses, limits=_LOSS_LIMITS)
    tuned = "fwd, bwd; bf16, fp16; not empty; tunes itself for minutes at each new width"
    yield _backend("moe", tuned, limits={"graph": "it counts its tiles on the host"}, by_default=False)
