"""The op `xpu_perf::quant_attention`: attention over keys and values of 8 bits, with a bf16 result."""

from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from opbench import BadCase, Case, Expected, Op, QuantFormat, Work, dequantize, quantize
from opbench_ops_attention import cases, hazards, operands, sdpa, truth, work_counts
from opbench_ops_attention.reference import reference as dense_reference

_DESCRIPTION = """softmax(QKᵀ/√D)V in bf16, where K and V are int8, fp8 or mxfp8. Each is [batch, heads, tokens, D].
An operand stands for its values times its scale: fp32 [1, heads, 1, D], or for mxfp8 E8M0 for each 32 along D.
With compute_dtype int8, Q is int8 too, scales are [1, heads, 1, 1], and the softmax weights may be rounded to int8."""
_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_FORMATS = "cache_dtype.compute_dtype"
_EVERY_FORMAT = [["int8", "bf16"], ["fp8", "bf16"], ["mxfp8", "bf16"], ["int8", "int8"]]
_SIZES = "batch_size.num_heads.num_kv_heads.q_len.cache_len.head_dim"
_PRESETS: dict[str, list[dict[str, Any]]] = {
    "smoke": [{_SIZES: [2, 4, 2, 21, 16, 64]}],
    "standard": [{_SIZES: [[1, 80, 8, 10240, 0, 128], [16, 80, 8, 1, 10240, 128]], _FORMATS: _EVERY_FORMAT}],
    "odd": [{_SIZES: [[1, 1, 1, 1, 0, 8], [3, 6, 2, 5, 130, 40]], _FORMATS: _EVERY_FORMAT}],
}


def build(case: Case) -> Callable[..., Tensor]:
    """The `torch` backend, which dequantises in the timed call."""
    case.record("resolved_backend", f"torch ({case['cache_dtype']} emulated)")
    return lambda options, **arguments: sdpa.attend(**_dequantised(arguments), options=options)


def prepare(**arguments: Any) -> dict[str, Any]:
    """Adds the options that torch takes for the mask."""
    mask = operands.mask_of(arguments)
    return arguments | {"options": sdpa.options_for(None, arguments["q"], arguments["k"], mask, None, torch.bfloat16)}


def _inputs(case: Case) -> dict[str, Any]:
    arguments: dict[str, Any] = operands.unquantised(case)
    in_int8 = case["compute_dtype"] == "int8"
    for name in "qkv" if in_int8 else "kv":
        # An integer product has no place for a scale that varies along its sum.
        stored = _stored(case, arguments[name], (0, 2, 3) if in_int8 else (0, 2))
        arguments[name], arguments[f"{name}_scale"] = stored
    return arguments | {"causal": case["causal"]}


def _stored(case: Case, tensor: Tensor, shared: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Scales are powers of two, so that a kernel may dequantise to bf16 without error."""
    if case["cache_dtype"] == "mxfp8":
        return quantize(tensor, "mxfp8")
    _, least = quantize(tensor.abs().amax(shared, keepdim=True), case["cache_dtype"], shared)
    # Some have a bit to spare, or all would be alike and taking another's scale would not show.
    exponents = least.log2().ceil() + case.randint(0, 2, least.shape)
    scales = (exponents.clamp(max=127).int() + 127 << 23).view(torch.float32)  # Exact on every device, unlike `exp2`.
    scaled = tensor / scales
    return (scaled.round_() if case["cache_dtype"] == "int8" else scaled).to(_DTYPES[case["cache_dtype"]]), scales


def _dequantised(arguments: dict[str, Any]) -> dict[str, Tensor]:
    def widened(values: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return values
        format: QuantFormat = "fp8" if values.is_floating_point() else "int8"
        return dequantize(values, scales, format if scales.is_floating_point() else "mxfp8", dtype=torch.bfloat16)

    return {name: widened(arguments[name], arguments.get(f"{name}_scale")) for name in "qkv"}


def _reference(**arguments: Any) -> Tensor:
    return dense_reference(**_dequantised(arguments), causal=arguments["causal"])


def _truth(case: Case, arguments: dict[str, Any]) -> Expected:
    return truth.truth(case, {**_dequantised(arguments), "causal": arguments["causal"]})


def _work(case: Case, arguments: dict[str, Any]) -> Work:
    return evolve(work_counts.work(case, arguments), dtype=case["compute_dtype"])


def _resolve(given: dict[str, Any]) -> dict[str, Any]:
    params = cases.resolve(given)
    if params["compute_dtype"] == "int8" != params["cache_dtype"]:
        raise BadCase(f"compute_dtype=int8 needs cache_dtype=int8, not {params['cache_dtype']}")
    for name in ("batch_size", "q_len", "kv_len"):
        if params[name] < 1:
            raise BadCase(f"{name} must be 1 or more")
    return params


OP = Op(
    name="xpu_perf::quant_attention",
    description=_DESCRIPTION,
    datasets="xpu_perf",
    params={**cases.SHAPE, "causal": False, "cache_len": None, "cache_dtype": "int8", "compute_dtype": "bf16"},
    added_params="cache_len",
    choices={"causal": cases.CAUSAL, "cache_dtype": ("int8", "fp8", "mxfp8"), "compute_dtype": ("bf16", "int8")},
    dtypes=("bf16",),
    inputs=_inputs,
    reference=_reference,
    truth=_truth,
    work=_work,
    resolve=_resolve,
    presets=_PRESETS,
    axis="q_len",
    ruled_out=hazards.RULED_OUT,
    key_aliases=cases.OTHER_TOOLS_KEYS,
    ignored_keys=("block_size", "attn_mode"),
)
