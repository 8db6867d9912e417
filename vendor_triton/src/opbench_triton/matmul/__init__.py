"""Dense and grouped products: one kernel serves both ops, their tiers and `moe`; another, 16-bit floats on Hopper."""

from collections.abc import Iterator

from opbench import Implementation, hookimpl
from opbench_triton.backend import triton_backend

_BUILD = "opbench_triton.matmul.product:build"
_FEATURES = ("backward", "bias", "weight_layout")


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends of this module."""
    yield triton_backend(
        "matmul",
        _BUILD,
        features=_FEATURES,
        supports="fwd, bwd; bf16, fp16, fp32; all tiers but W8A8_FP8_BLOCK; fp8 from sm_89; MX tiers are emulated",
    )
    yield triton_backend(
        "grouped_matmul",
        _BUILD,
        features=_FEATURES,
        supports="fwd, bwd; all dtypes; to 4,096 experts; W8A8_DYNAMIC; W8A8_MXFP8, emulated, on sm_89 or newer",
    )
    yield triton_backend("moe", f"{_BUILD}_moe", supports="fwd, bwd; bf16, fp16, fp32; to 4,096 experts")
