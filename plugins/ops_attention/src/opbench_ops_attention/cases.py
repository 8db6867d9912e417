"""The legal cases of the attention ops, and their presets."""

import math
from typing import Any

from opbench import BadCase

SHAPE = {"batch_size": 1, "num_heads": 32, "num_kv_heads": None, "q_len": 1024, "kv_len": None, "head_dim": 128}
OPTIONS = {"scale": None, "window": None}
CAUSAL = (False, True, "bottom_right")
OTHER_TOOLS_KEYS = {
    "batch": "batch_size",
    "heads": "num_heads",
    "q_head_num": "num_heads",
    "kv_head_num": "num_kv_heads",
    "query_len": "q_len",
    "is_causal": "causal",
}

_SIZES = "batch_size.num_heads.num_kv_heads.q_len.kv_len.head_dim"
_MODELS: dict[str, list[dict[str, Any]]] = {
    "wan2.2-720p": [{"num_heads": 40, "q_len": 75600}],
    "flux": [{"num_heads": 24, "q_len": 4608}],
    "qwen-image": [{"num_heads": 24, "q_len": 16896}],
}
_LANGUAGE_MODELS: dict[str, dict[str, Any]] = {
    "llama3-8b": {"num_heads": 32, "num_kv_heads": 8},
    "qwen2.5-7b": {"num_heads": 28, "num_kv_heads": 4},
    "qwen3-30b-a3b": {"num_heads": 32, "num_kv_heads": 4},
    "mistral-7b": {"num_heads": 32, "num_kv_heads": 8, "window": 4096},
    "gemma3-27b": {"num_heads": 32, "num_kv_heads": 16, "window": 1024, "scale": 168**-0.5},
}
_EMPTY = [[0, 2, 2, 5, 5, 64], [1, 2, 2, 0, 5, 64], [1, 2, 1, 5, 0, 64]]

DENSE_PRESETS: dict[str, list[dict[str, Any]]] = {
    "smoke": [
        {_SIZES: [2, 2, 2, 37, 37, 32]},
        {_SIZES: [1, 4, 2, 70, 133, 64], "causal": "bottom_right"},
        {_SIZES: [3, 2, 1, 45, 45, 40], "causal": True, "mask": "key_prefix"},
    ],
    "standard": [
        {_SIZES: [2, 16, 16, 8192, 8192, 128], "causal": [False, True]},
        {_SIZES: [4, 32, 8, 2048, 2048, 128], "causal": True},
        {_SIZES: [8, 16, 16, 1024, 1024, 64]},
    ],
    "odd": [
        {
            _SIZES: [
                *_EMPTY,
                [1, 1, 1, 1, 1, 64],
                [2, 3, 3, 129, 1000, 80],
                [1, 2, 1, 100, 77, 256],
                [2, 2, 2, 33, 9, 7],
            ]
        },
        {_SIZES: [[2, 6, 2, 130, 515, 128], [1, 2, 2, 515, 130, 128]], "causal": [True, "bottom_right"]},
        {_SIZES: [3, 8, 2, 1, 4099, 128], "causal": "bottom_right"},
        {_SIZES: [3, 2, 1, 5, 4099, 128], "causal": "bottom_right", "mask": "key_prefix"},
        {_SIZES: [5, 2, 1, 300, 300, 64], "mask.causal": [["key_prefix", False], ["key_prefix", True]]},
        {_SIZES: [5, 2, 1, 300, 300, 64], "mask": "causal_valid"},
    ],
    "options": [
        {_SIZES: [2, 4, 2, 130, 300, 64], "causal": [True, "bottom_right"], "window": 45, "scale": 0.2},
        {_SIZES: [2, 4, 2, 70, 133, 64], "causal": [False, True], "mask": "explicit"},
    ],
    **_MODELS,
    **{name: [{**heads, "q_len": [1024, 8192], "causal": True}] for name, heads in _LANGUAGE_MODELS.items()},
}
SPARSE_PRESETS: dict[str, list[dict[str, Any]]] = {
    "smoke": [
        {_SIZES: [1, 2, 2, 150, 150, 32], "block_size": 32, "sparsity": 0.5},
        {_SIZES: [2, 4, 2, 70, 133, 64], "block_size": 16, "causal": "bottom_right"},
    ],
    "standard": [{_SIZES: [2, 16, 16, 8192, 8192, 128], "sparsity": [0.8, 0.95]}],
    "odd": [
        {_SIZES: [*_EMPTY, [1, 1, 1, 1, 1, 64], [2, 3, 3, 129, 1000, 80]]},
        {_SIZES: [2, 6, 2, 700, 1100, 128], "causal": [False, True, "bottom_right"], "sparsity": 0.5},
        {_SIZES: [1, 2, 2, 1030, 1030, 64], "block_size.sparsity": [[64, 0], [256, 0.6], [48, 1]]},
    ],
    **_MODELS,
}
_PACKED = "batch_size.num_heads.num_kv_heads.q_len.head_dim"
VARLEN_PRESETS: dict[str, list[dict[str, Any]]] = {
    "smoke": [{_PACKED: [3, 2, 1, 21, 64]}],
    "standard": [{_PACKED: [[8, 32, 8, 2048, 128], [64, 32, 8, 256, 128]], "causal": [False, True]}],
    "odd": [
        {_PACKED: [[0, 2, 2, 5, 64], [2, 2, 2, 0, 64], [3, 1, 1, 1, 64], [3, 3, 3, 33, 7]]},
        {_PACKED: [4, 4, 2, 133, 128], "causal": False},
        {_PACKED: [4, 4, 2, 133, 128], "window": 45, "scale": 0.2},
    ],
    **{name: [{**heads, "batch_size.q_len": [[16, 1024], [3, 8192]]}] for name, heads in _LANGUAGE_MODELS.items()},
}
_PAGED = "batch_size.num_heads.num_kv_heads.kv_len.head_dim.page_size"
PAGED_PRESETS: dict[str, list[dict[str, Any]]] = {
    "smoke": [{_PAGED: [3, 4, 2, 45, 64, 16]}],
    "standard": [{"num_kv_heads": 8, "batch_size.kv_len": [[1, 32768], [32, 4096], [256, 1024]]}],
    "odd": [
        {_PAGED: [[0, 2, 2, 5, 64, 16], [1, 1, 1, 1, 64, 1], [3, 3, 3, 33, 7, 5], [5, 7, 1, 1100, 128, 128]]},
        {_PAGED: [4, 8, 2, 133, 128, 16], "window": 45, "scale": 0.2},
    ],
    **{name: [{**heads, "batch_size.kv_len": [[8, 8192], [128, 2048]]}] for name, heads in _LANGUAGE_MODELS.items()},
}


def resolve(params: dict[str, Any]) -> dict[str, Any]:
    """Checks a case's parameters, and fills in those that follow from others."""
    params = _with_cache(params) if params.get("cache_len") is not None else dict(params)
    for derived, source in (("num_kv_heads", "num_heads"), ("kv_len", "q_len")):
        if derived in params:
            params[derived] = params[source] if params[derived] is None else _count(params, derived)
    paging = ("page_size", "kv_len") if "page_size" in params else ()
    for name in ("num_heads", "num_kv_heads", "head_dim", "block_size", *paging):
        if params.get(name, 1) < 1:
            raise BadCase(f"{name} must be 1 or more")
    if params["num_heads"] % params["num_kv_heads"]:
        raise BadCase(f"num_kv_heads ({params['num_kv_heads']}) must divide num_heads ({params['num_heads']})")
    if params.get("mask") == "causal_valid" and params["q_len"] != params["kv_len"]:
        raise BadCase(f"mask=causal_valid needs kv_len ({params['kv_len']}) to equal q_len ({params['q_len']})")
    if not 0 <= params.get("sparsity", 0) <= 1:
        raise BadCase(f"sparsity must be from 0 to 1, not {params['sparsity']}")
    return params | {
        name: read(params) for name, read in (("window", _window), ("scale", _scale)) if params.get(name) is not None
    }


def _window(params: dict[str, Any]) -> int:
    if _count(params, "window") < 1:
        raise BadCase("window must be 1 or more, since it counts the query's own key")
    if not params.get("causal", True):
        raise BadCase("window needs a causal mask")
    return _count(params, "window")


def _scale(params: dict[str, Any]) -> float | None:
    """`None` for the usual one, so that a case has one identity however it was asked for."""
    scale = params["scale"]
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not 0 < scale < math.inf:
        raise BadCase(f"scale must be a number above 0, not {scale!r}")
    return None if math.isclose(scale, params["head_dim"] ** -0.5) else float(scale)


def _with_cache(params: dict[str, Any]) -> dict[str, Any]:
    """`cache_len` is short for the two parameters that it sets, and rows store only those."""
    kv_len = _count(params, "cache_len") + params["q_len"]
    if params["kv_len"] not in (None, kv_len):
        raise BadCase(f"kv_len ({params['kv_len']}) must equal cache_len + q_len ({kv_len}); set only one of them")
    return {**params, "kv_len": kv_len, "causal": "bottom_right", "cache_len": None}


def _count(params: dict[str, Any], name: str) -> int:
    """A parameter whose default is derived arrives untyped."""
    value = params[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value != int(value):
        raise BadCase(f"{name} must be a whole number, 0 or more, not {value!r}")
    return int(value)
