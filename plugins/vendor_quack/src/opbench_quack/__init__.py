"""quack's kernels, written in the CuTe DSL, as the backend `quack`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from opbench import Case, Implementation, hookimpl
from opbench.sdk import Library

QUACK = Library(backend="quack", distribution="quack-kernels", least_version="0.6.5", platforms=("nvidia",))

_FLOATS = "fwd, bwd; bf16, fp16, fp32"
_WIDEST_ROW_OF_ONE_WARP = 3072
_OUTLIERS = {"outliers": "it rounds the scaled maximum on its own, so values past about 10⁹ overflow"}


def _softmax_limits(hazard: str, width: str) -> Callable[[Case], dict[str, str]]:
    """Each warp subtracts the maximum of its own part of a row."""
    limit = {hazard: "a row is NaN if one warp's part of it is all −∞"}
    return lambda case: _OUTLIERS | (limit if case[width] > _WIDEST_ROW_OF_ONE_WARP else {})


def _with_fp32_weights(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> dict[str, Any]:
    """quack's layer norm takes no others."""
    return {"x": x, "weight": weight.float(), "bias": bias.float(), "eps": eps}


def _with_each_angle_once(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> dict[str, Any]:
    """A model that calls quack keeps its tables as [tokens, pairs]."""
    once = slice(None, None, 2) if interleaved else slice(cos.shape[-1] // 2)
    (cos,), (sin,) = cos, sin
    return {
        "q": q,
        "k": k,
        "cos": cos[:, once].contiguous(),
        "sin": sin[:, once].contiguous(),
        "interleaved": interleaved,
    }


def _backend(op: str, supports: str = _FLOATS, **fields: Any) -> Implementation:
    return QUACK.implementation(op, f"{__name__}.calls:build_{op}", supports=supports, **fields)


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends of this package."""
    yield _backend("rms_norm", features="no_weights")
    yield _backend("layer_norm", f"{_FLOATS}; with weights, cast to fp32 beforehand", prepare=_with_fp32_weights)
    yield _backend("fused_add_rms_norm")
    yield _backend("softmax", limits=_softmax_limits("negative_infinity", "cols"))
    yield _backend(
        "rope",
        f"{_FLOATS}; shared angles; head_dim to 512; it and its rotated part multiples of 8",
        prepare=_with_each_angle_once,
    )
    yield _backend("cross_entropy", limits=_softmax_limits("masked_vocabulary", "vocab"))
    yield _backend(
        "linear_cross_entropy",
        "fwd, fwd_bwd, not bwd; bf16, fp16; mean or sum; sizes that are multiples of 8; not empty",
        limits={"saved_tensors": "its backward pass scales the saved gradients in place, so it works only once"},
    )
