"""Attention: dense, quantised, block-sparse, on packed sequences, and over a paged cache."""

import functools
from collections.abc import Callable, Iterator

from torch.nn.attention import SDPBackend

from opbench import Case, Implementation, Op, hookimpl
from opbench_ops_attention import cases, flex, hazards, paged, quantised_cache, reference, sdpa, truth, varlen
from opbench_ops_attention.fused import Fused
from opbench_ops_attention.matches import MATCHES
from opbench_ops_attention.operands import QUANTISED, inputs
from opbench_ops_attention.work_counts import work

__all__ = ["Fused"]

_TRITON_HINT = {"triton": "install opbench with its `cuda` extra, or `pip install ./vendor_triton` in a checkout"}
_FLOATS = ("bf16", "fp16", "fp32")
_FEATURES: dict[str, Callable[[Case], object]] = {
    "scale": lambda case: case["scale"] is not None,
    "window": lambda case: case["window"] is not None,
    "explicit_mask": lambda case: case["mask"] == "explicit",
}
_LENGTHS = {"lengths": ("spread", "equal")}
_FLEX_LIMITS = dict.fromkeys(("far_offsets", "huge"), "its kernel fails to compile for offsets past 2^31")

_attention = functools.partial(
    Op,
    dtypes=(*_FLOATS, *QUANTISED),
    inputs=inputs,
    reference=reference.reference,
    truth=truth.truth,
    work=work,
    resolve=cases.resolve,
    axis="q_len",
    hazards=hazards.with_those_of_scores(hazards.nan_in_padding),
    ruled_out=hazards.RULED_OUT,
)


@hookimpl
def opbench_ops() -> Iterator[Op]:
    """Supplies this pack's ops."""
    yield _attention(
        name="flash_attention",
        aliases="fa",
        description="softmax(QKᵀ/√D)V, with grouped heads, a sliding window, and causal, padding or explicit masks.",
        params={**cases.SHAPE, "causal": False, "mask": "none", "cache_len": None, **cases.OPTIONS},
        choices={"causal": cases.CAUSAL, "mask": ("none", "key_prefix", "causal_valid", "explicit")},
        added_params=("cache_len", *cases.OPTIONS),
        features=_FEATURES,
        variants=("dtype", "causal", "mask", "window"),
        differentiable=("q", "k", "v"),
        presets=cases.DENSE_PRESETS,
        matches=MATCHES,
        key_aliases=cases.OTHER_TOOLS_KEYS,
        ignored_keys=("block_size", "scale_alg", "attn_mode"),
        install_hints={**_TRITON_HINT, "tilelang": "install opbench with its `tilelang` extra"},
    )
    yield _attention(
        name="block_sparse_attention",
        aliases="bsa",
        description="Attention in which each block of queries sees a random set of key blocks.",
        params={**cases.SHAPE, "causal": False, "sparsity": 0.8, "block_size": 128},
        choices={"causal": cases.CAUSAL},
        presets=cases.SPARSE_PRESETS,
        key_aliases={**cases.OTHER_TOOLS_KEYS, "sparse": "sparsity"},
        ignored_keys=("mask_type", "scale_alg"),
        install_hints=_TRITON_HINT,
    )
    heads = {"num_heads": 32, "num_kv_heads": None, "head_dim": 128}
    yield _attention(
        name="varlen_attention",
        description="Attention within each of several sequences, packed into one without padding.",
        params={"batch_size": 8, "q_len": 1024, **heads, "lengths": "spread", "causal": True, **cases.OPTIONS},
        choices=_LENGTHS,
        dtypes=_FLOATS,
        inputs=varlen.inputs,
        reference=varlen.reference,
        truth=varlen.true_values,
        work=varlen.work,
        differentiable=("q", "k", "v"),
        presets=cases.VARLEN_PRESETS,
        hazards=hazards.with_those_of_scores(hazards.empty_sequence),
        variants=("dtype", "causal", "window"),
        key_aliases={"batch": "batch_size", "heads": "num_heads", "is_causal": "causal"},
    )
    yield _attention(
        name="paged_attention",
        description="One step of decoding: a query for each sequence, over the pages of a KV cache.",
        params={"batch_size": 32, "kv_len": 2048, **heads, "page_size": 16, "lengths": "spread", **cases.OPTIONS},
        choices=_LENGTHS,
        dtypes=_FLOATS,
        inputs=paged.inputs,
        reference=paged.reference,
        truth=paged.true_values,
        work=paged.work,
        presets=cases.PAGED_PRESETS,
        axis="kv_len",
        hazards=hazards.with_those_of_scores(hazards.shared_pages),
        variants=("dtype", "window"),
        key_aliases={"batch": "batch_size", "heads": "num_heads", "block_size": "page_size"},
    )
    yield quantised_cache.OP


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    """Supplies the backends that come with this pack."""
    for op, passes in (("flash_attention", "fwd, bwd"), ("block_sparse_attention", "fwd")):
        yield Implementation(
            op=op,
            backend="torch",
            build=sdpa.build,
            features=_FEATURES,
            prepare=functools.partial(sdpa.prepare, None),
            limits=functools.partial(sdpa.limits, None),
            supports=f"{passes}; bf16, fp16, fp32; fp8, mxfp8 and mxfp4 emulated; a mask written out up to 8 GiB",
        )
    for backend, kernel, limits in (
        ("cudnn", SDPBackend.CUDNN_ATTENTION, "head_dim a multiple of 8; a mask written out up to 8 GiB"),
        ("flash2", SDPBackend.FLASH_ATTENTION, "head_dim to 256; no mask or window; causal=true needs equal lengths"),
    ):
        yield Implementation(
            op="flash_attention",
            backend=backend,
            build=functools.partial(sdpa.build_with, kernel),
            prepare=functools.partial(sdpa.prepare, kernel),
            limits=functools.partial(sdpa.limits, kernel),
            features=_FEATURES,
            platforms="nvidia",
            supports=f"fwd, bwd; bf16, fp16; {limits}; not empty",
        )
    yield Implementation(
        op="block_sparse_attention",
        backend="flex",
        build=flex.build,
        prepare=flex.prepare,
        limits=_FLEX_LIMITS,
        platforms="nvidia",
        supports="fwd; bf16, fp16, fp32; head_dim 16 to 256; block_size a multiple of 128; not empty",
    )
    for op, build, prepare in (
        ("flash_attention", flex.build, flex.prepare),
        ("varlen_attention", flex.build_packed, flex.prepare_packed),
    ):
        yield Implementation(
            op=op,
            backend="flex",
            build=build,
            prepare=prepare,
            features=_FEATURES,
            limits=_FLEX_LIMITS | {"nan_in_padding": "it multiplies hidden values by zero"},
            platforms="nvidia",
            by_default=False,
            supports="fwd, bwd; bf16, fp16, fp32; head_dim 16 to 256; masks to 2³¹ pairs; not empty",
        )
    yield Implementation(
        op="varlen_attention",
        backend="torch",
        build=lambda _: varlen.by_sequence,
        limits=functools.partial(sdpa.limits, None),
        supports="fwd, bwd; bf16, fp16, fp32; a loop over sequences",
    )
    yield Implementation(
        op="varlen_attention",
        backend="varlen",
        build=varlen.build_fused,
        limits=functools.partial(sdpa.limits, SDPBackend.FLASH_ATTENTION),
        platforms="nvidia",
        supports="fwd, bwd; bf16, fp16; head_dim a multiple of 8, to 256; not empty; torch 2.11 or newer",
    )
    yield Implementation(
        op="paged_attention",
        backend="torch",
        build=lambda _: paged.gathered,
        limits=functools.partial(sdpa.limits, None),
        supports="bf16, fp16, fp32; gathers the pages in the timed call",
    )
    yield Implementation(
        op=quantised_cache.OP.name,
        backend="torch",
        build=quantised_cache.build,
        prepare=quantised_cache.prepare,
        limits=functools.partial(sdpa.limits, None),
        supports="dequantises in the timed call",
    )
