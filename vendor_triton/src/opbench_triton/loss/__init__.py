"""Cross-entropy."""

from collections.abc import Iterator

from opbench import Implementation, hookimpl
from opbench_triton.backend import triton_backend


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends of this module."""
    supports = "fwd, bwd; bf16, fp16, fp32; any vocabulary below 2³⁰"
    yield triton_backend("cross_entropy", f"{__name__}.cross_entropy:build", supports=supports)
    stored = f"{supports}; stores the logits, which torch multiplies"
    yield triton_backend("linear_cross_entropy", f"{__name__}.cross_entropy:build_linear", supports=stored)
