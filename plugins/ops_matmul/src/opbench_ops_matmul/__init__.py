"""Dense and grouped matrix products, plain and quantised, and the mixture-of-experts layer."""

from collections.abc import Iterator

from opbench import Implementation, Op, hookimpl
from opbench_ops_matmul import dense, grouped, moe, options, torch_calls


@hookimpl
def opbench_ops() -> Iterator[Op]:
    """Supplies this pack's ops."""
    yield dense.OP
    yield grouped.OP
    yield moe.OP


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends that come with this pack."""
    yield Implementation(
        op="matmul",
        backend="torch",
        build=torch_calls.build_matmul,
        features=options.FEATURES,
        supports="fwd, bwd; all dtypes and tiers; on a GPU, K and N are multiples of 8 for W8A8 and of 16 for "
        "W8A8_FP8; MX tiers are emulated, and W8A8_FP8_BLOCK except on sm_90",
    )
    yield Implementation(
        op="grouped_matmul",
        backend="torch",
        build=torch_calls.build_grouped_matmul,
        features=grouped.FEATURES,
        supports="fwd, bwd; all dtypes and tiers; one fused call for bf16 with sizes that are multiples of 8, else a "
        "loop over experts; tiers other than W8A8_DYNAMIC are emulated",
    )
    yield Implementation(
        op="moe",
        backend="grouped_mm",
        build=torch_calls.build_grouped_moe,
        platforms="nvidia",
        supports="fwd, bwd; bf16 on sm_90 and sm_100; sizes that are multiples of 8; under 1,024 experts; not empty",
    )
