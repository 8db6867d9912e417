"""xpu-perf's ops that opbench has under another name, and each one's case in that op's keys."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from opbench import BadInput
from opbench.sdk import dtype_name, guess, integer, switch

Keys = dict[str, Any]

_QUANT_ALGOS = {"int8": "W8A8", "float8": "W8A8_FP8", "mxfloat8": "W8A8_MXFP8", "mxfloat4": "W4A4_MXFP4"}
_QUANT_ALGOS |= {"float8_e4m3": "W8A8_FP8", "mxfloat8_e4m3": "W8A8_MXFP8", "mxfloat4_e2m1": "W4A4_MXFP4"}
_GROUPED_ALGOS = _QUANT_ALGOS | {"bfloat16": "NO_QUANT", "int8": "W8A8_DYNAMIC", "int8 by int4": "W4A8"}
_CACHE_FORMATS = (("bf16", "int8"), ("bf16", "fp8"), ("bf16", "mxfp8"), ("int8", "int8"))
"""The dtypes of Q and of the cache that `QUANT_ATTENTION` has."""
QUANT_ATTENTION = "xpu_perf::quant_attention"
_MOE_DEFAULTS = {"ep_rank": 0, "sp_rank": 0, "res_scale": 1}


class NoCounterpart(Exception):
    """A case that opbench's op does not define. The message says what it has."""


def take_size(case: Keys, name: str) -> int:
    """Removes a size from a case, and gives it."""
    if name not in case:
        raise BadInput(f"a case lacks {name}")
    return integer(name, case.pop(name), least=0)


def _take_defaults(case: Keys, **defaults: float) -> None:
    """Removes keys that opbench's op has only at these values."""
    for name, default in defaults.items():
        if guess(name, case.pop(name, default)) != default:
            raise NoCounterpart(f"a {name} other than {default}")


def _matrix(case: Keys, *, rows: str = "batch_size", **fixed: Any) -> Keys:
    shape = [take_size(case, rows), take_size(case, "dim_size")]
    return {**case, "shape": [shape], **fixed}  # A list is an axis, so the shape goes inside another.


def _cast(case: Keys) -> Keys:
    return _matrix(case, out_dtype="bf16" if dtype_name(case.get("dtype", "fp32")) == "fp32" else "fp32")


def _table(case: Keys, **fixed: Any) -> Keys:
    """These ops take their number of indices from the table's rows."""
    if take_size(case, "dst_batch_size") != take_size(dict(case), "src_batch_size"):
        raise NoCounterpart("a dst_batch_size other than their src_batch_size")
    return _matrix(case, rows="src_batch_size", **fixed)


def _gating_product(case: Keys) -> Keys:
    if dtype_name(case.pop("compute_dtype", "fp32")) != dtype_name(case.setdefault("dtype", "fp32")):
        raise NoCounterpart("a compute_dtype other than their dtype")
    experts = take_size(case, "num_experts")
    return {**case, "N": experts}


def _quantized_product(case: Keys, algos: Mapping[str, str] = _QUANT_ALGOS) -> Keys:
    rows, weight, computed = (str(case.pop(name, "int8")).lower() for name in ("dtype", "w_dtype", "compute_dtype"))
    operands = rows if rows == weight else f"{rows} by {weight}"
    if operands not in algos:
        raise NoCounterpart(f"operands of {operands}")
    if computed != rows:
        raise NoCounterpart("a compute_dtype other than their dtype")
    for name in ("has_bias", "transpose_o"):
        if switch(name, case.pop(name, False)):
            raise NoCounterpart(name)
    if dtype_name(case.pop("dst_dtype", "bf16")) != "bf16":
        raise NoCounterpart("a dst_dtype other than bfloat16")
    return {**case, "dtype": "bf16", "quant_algo": algos[operands]}


def _routed(case: Keys) -> Keys:
    _take_defaults(case, **_MOE_DEFAULTS)
    return {"ep_size": 1, **case}


def _scatter_to_experts(case: Keys) -> Keys:
    quant_dtype = dtype_name(case.pop("dst_dtype", "int8"))
    return _routed(case) | {"quant_dtype": quant_dtype}


def _grouped_product(case: Keys) -> Keys:
    """One rank's share: its experts, and the rows that go to them."""
    case = _quantized_product(_routed(case), _GROUPED_ALGOS)
    case.pop("sp_size", None)  # xpu-perf does not read it either.
    ranks = integer("ep_size", case.pop("ep_size"), least=1)
    rows = math.ceil(take_size(case, "num_tokens") * take_size(case, "topk") / ranks)
    sizes = {"experts": take_size(case, "num_experts") // ranks, "moe_inter": take_size(case, "new_hidden_size")}
    return {**case, **sizes, "num_tokens": rows, "top_k": 1}


def _combined_product(case: Keys) -> Keys:
    case = _quantized_product(_routed(case), {"int8": "W8A8"})
    del case["quant_algo"]
    return case


def _take_lengths(case: Keys) -> tuple[int, int, int]:
    """The sequences, the new tokens of each, and all its tokens."""
    if "batch" in str(case.get("arg_type")):
        raise NoCounterpart("a length for each sequence")
    case.pop("attn_mode", None)
    batch, new = (integer(name, case.pop(name, 1), least=0) for name in ("batch_size", "q_len"))
    return batch, new, take_size(case, "cache_len") + new


def _rotation(case: Keys) -> Keys:
    batch, tokens, _ = _take_lengths(case)
    _take_defaults(case, rope_offset=0)
    heads = {"heads": take_size(case, "q_head_num"), "kv_heads": take_size(case, "kv_head_num")}
    partial = take_size(case, "rope_dim") / max(take_size(dict(case), "head_dim"), 1)
    return {**case, **heads, "batch": batch, "tokens": tokens, "partial": partial}


def _cache_write(case: Keys) -> Keys:
    batch, new, length = _take_lengths(case)
    cache_dtype = dtype_name(case.pop("cache_dtype", case.setdefault("dtype", "bf16")))
    if cache_dtype not in ("int8", dtype_name(case["dtype"])):
        raise NoCounterpart(f"a cache of {cache_dtype}")
    # A cache without pages is one with a page for each sequence.
    block_size = integer("block_size", case.pop("block_size", 0), least=0) or length
    sizes = {"batch_size": batch, "q_len": new, "kv_len": length, "block_size": block_size}
    return {**case, **sizes, "int8_cache": cache_dtype == "int8"}


def quant_attention(given: Mapping[str, Any]) -> Keys | None:
    """A case of `flash_attention` in the keys of `QUANT_ATTENTION`, or `None` if its dtypes are not that op's."""
    case = dict(given)
    query, cache, result = (dtype_name(case.pop(name, "bf16")) for name in ("dtype", "cache_dtype", "dst_dtype"))
    products = {dtype_name(case.pop(name, query)) for name in ("qk_compute_dtype", "pv_compute_dtype")}
    if (query, cache) not in _CACHE_FORMATS or products != {query} or result != "bf16":
        return None
    return case | {"cache_dtype": cache, "compute_dtype": query}


COUNTERPARTS: dict[str, tuple[str, Callable[[Keys], Keys]]] = {
    **{name: (f"aten::{name}", functools.partial(_matrix, alpha=1)) for name in ("add", "sub")},
    **{name: (f"aten::{name}", _matrix) for name in ("mul", "div", "sin", "cos", "exp", "log", "sqrt", "topk")},
    **{
        f"reduce_{name}": (f"aten::{name}", functools.partial(_matrix, dim=-1, keepdim=True)) for name in ("max", "min")
    },
    "index_add": ("aten::index_add_", _table),
    **{name: (f"aten::{name}", functools.partial(_table, dim=0)) for name in ("gather", "index_select", "scatter")},
    "embedding": ("aten::embedding", _table),
    "cast": ("aten::_to_copy", _cast),
    "device2device": ("aten::copy_", _matrix),
    "reduce_sum": ("aten::sum", functools.partial(_matrix, overload="dim_IntList", dim=-1, keepdim=True)),
    "moe_gating_gemm": ("matmul", _gating_product),
    "quant_matmul": ("matmul", _quantized_product),
    "moe_quant_group_gemm": ("grouped_matmul", _grouped_product),
    "moe_quant_group_gemm_combine": ("xpu_perf::moe_quant_group_gemm_combine", _combined_product),
    "moe_scatter_dynamic_quant": ("xpu_perf::moe_scatter_dynamic_quant", _scatter_to_experts),
    "moe_gather": ("xpu_perf::moe_gather", _routed),
    "rotary_embedding": ("rope", _rotation),
    "store_kv_cache": ("xpu_perf::store_kv_cache", _cache_write),
    "eqbsa": ("block_sparse_attention", lambda case: {"num_kv_heads": 32, "dtype": "fp8", **case}),
}
"""By xpu-perf's name: opbench's op, and a function that takes a case apart and gives it in that op's keys."""
