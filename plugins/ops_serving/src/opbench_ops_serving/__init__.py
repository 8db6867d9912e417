"""The `vllm` dataset: 50 custom ops of vLLM 0.13.0, with references in plain torch. docs/datasets.md describes it."""

import functools
from collections.abc import Iterator

from opbench import Implementation, Op, hookimpl
from opbench_ops_serving import (
    aligning,
    attention,
    backend,
    cache_reads,
    cache_writes,
    ggml,
    gptq,
    marlin,
    normalising,
    quantising,
    routing,
    rowwise,
    scaled_products,
    scan,
    sparse_indexes,
)

_FAMILIES = (
    *(normalising, rowwise, quantising, scan),
    *(attention, sparse_indexes, cache_reads, cache_writes),
    *(routing, aligning),
    *(scaled_products, gptq, marlin, ggml),
)


@functools.cache
def _ops() -> list[Op]:
    return sorted((op for family in _FAMILIES for op in family.ops()), key=lambda op: op.name)


@hookimpl
def opbench_ops() -> Iterator[Op]:
    yield from _ops()


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    if backend.is_installed():
        for op in _ops():
            build = functools.partial(backend.build, op)
            yield Implementation(op=op.name, backend="vllm", build=build, platforms="nvidia")
