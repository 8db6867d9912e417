"""How KernelGenBench's tests call a candidate, where an op's own description says otherwise.

Only its dataset names ask for this. The cases and the truth stay the op's: a candidate gets views of the same memory,
and indexes that change nothing where the op has none.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opbench_evaluation.signatures import caller, parse_signature

Arguments = dict[str, Any]
Change = Callable[[Any, Arguments], Any]
"""From an argument, and all of the call's, to what a candidate gets."""

_HEAD_SIZE = 64
_COLUMNS_FIRST = ("CgemmStridedBatched", "Cgemm_v2", "Dsbmv_v2", "Stbmv_v2", "Sdgmm")
"""The routines whose matrices have the shape [columns, ld]. The others' are [ld, columns], in the same memory."""
_STRIDED_BY_LD = ("Sger_v2", "Cgeru_v2")
_COMPLEX_TYPE = 8
"""Their number for complex64, which is 4 in CUDA's header."""


def _scalar(tensor: Tensor, _: Arguments) -> Tensor:
    return tensor.view(())


def _vector(tensor: Tensor, _: Arguments) -> Tensor:
    return tensor.view(-1)


def _matrix(tensor: Tensor, _: Arguments) -> Tensor:
    return tensor.flatten(1)


def _one_head(tensor: Tensor, _: Arguments) -> Tensor:
    return tensor.unsqueeze(-2)


def _heads(tensor: Tensor, arguments: Arguments) -> Tensor:
    return torch.unflatten(tensor, -1, (-1, arguments.get("head_size", _HEAD_SIZE)))


def _caches(caches: list[Tensor], _: Arguments) -> list[Tensor]:
    return [cache.view(len(cache), 1, -1, cache.shape[1]) for cache in caches]


def _tokens_first(tensor: Tensor, _: Arguments) -> Tensor:
    return tensor.view(tensor.shape[::-1])


def _by_column(weights: Tensor, arguments: Arguments) -> Tensor:
    columns = arguments["X"].shape[1]
    return weights if weights.numel() % columns else weights.view(columns, -1)


def _by_head(cache: Tensor, arguments: Arguments) -> Tensor:
    """Their sizes, but with the heads second: vLLM steps between heads by that stride, so theirs overlap."""
    return cache.view(len(cache), arguments["num_kv_heads"], arguments["block_size"], -1)


@functools.lru_cache(maxsize=64)
def _counted(shape: tuple[int, ...], repeats: int, device: torch.device) -> Tensor:
    """Rows that count up from 0. They are kept, so that making them is not timed."""
    *batch, length = shape
    row = [index // repeats for index in range(length)]
    return torch.tensor([row] * batch[0] if batch else row, dtype=torch.int32, device=device)


def _order(rows: Callable[[Arguments], int]) -> Change:
    """Their tests always pass an order of the weights' rows, where vLLM also takes an empty one."""
    return lambda order, arguments: (
        order if order.numel() else _counted((*order.shape[:-1], rows(arguments)), 1, order.device)
    )


_SCALES: dict[str, Change] = {"k_scale": _scalar, "v_scale": _scalar}
_EXPERT_ORDERS = {"perm": _order(lambda a: a["size_k"])}
_VIEWS: dict[str, dict[str, Change]] = {
    "awq_marlin_moe_repack": _EXPERT_ORDERS,
    "concat_and_cache_mla": {"scale": _scalar},
    "convert_fp8": {"output": _matrix, "input": _matrix},
    "copy_blocks": {"key_caches": _caches, "value_caches": _caches},
    "cp_gather_cache": {"src_cache": _heads, "dst": _heads},
    "cutlass_scaled_mm_azp": {"azp_adj": _vector, "azp": _vector},
    "gather_and_maybe_dequant_cache": {"src_cache": _one_head, "dst": _one_head},
    "ggml_mul_mat_a8": {"W": _by_column},
    "ggml_mul_mat_vec_a8": {"W": _by_column},
    "gptq_gemm": {"b_g_idx": _order(lambda a: a["a"].shape[1])},
    "gptq_marlin_moe_repack": _EXPERT_ORDERS,
    "gptq_shuffle": {"q_perm": _order(lambda a: len(a["q_weight"]) * 32 // a["bit"])},
    "merge_attn_states": dict.fromkeys(("prefix_lse", "suffix_lse", "output_lse"), _tokens_first),
    "paged_attention_v1": {"key_cache": _by_head, "value_cache": _by_head},
    # vLLM takes the second size of cos_sin_cache for the width of its rows, whatever its rank.
    "rotary_embedding": {"query": _heads, "key": _heads, "cos_sin_cache": lambda cache, _: cache.unsqueeze(-1)},
    "paged_attention_v2": _SCALES,
    "reshape_and_cache": _SCALES,
    "reshape_and_cache_flash": _SCALES,
    "scaled_fp8_quant": {"scale": _scalar},
    "scaled_int8_quant": {"scale": _scalar, "azp": _scalar},
}
_FIRST_KEYWORD = {
    "vllm::cutlass_scaled_mm_azp": "azp",
    "vllm::hadacore_transform": "inplace",
    "vllm::paged_attention_v1": "num_kv_heads",
    "vllm::scaled_fp8_quant": "scale",
    "vllm::selective_scan_fwd": "u",
}


def their_arguments(op: str, inputs: Arguments) -> Arguments:
    """An op's inputs in the shapes of their tests. Those that agree already are the same objects."""
    source, _, name = op.partition("::")
    if source == "cublas":
        return inputs | _blas_arguments(name.removeprefix("cublas"), inputs)
    views = _VIEWS.get(name, {}) if source == "vllm" else {}
    changed = {key: view(inputs[key], inputs) for key, view in views.items() if inputs[key] is not None}
    return inputs | changed | (_marlin_arguments(inputs) if op == "vllm::gptq_marlin_gemm" else {})


def their_caller(op: str, function: Callable[..., Any], signature: str) -> Callable[..., Any]:
    """As `caller`, with their arguments, and with the result taken from where their tests take it."""
    if keyword := _FIRST_KEYWORD.get(op):
        signature = re.sub(rf"\b{keyword}:", r"*, \g<0>", signature, count=1)
    header, plain = parse_signature(signature), caller(function, signature)
    required = _required_keywords(function, header.args)
    returned = re.findall(r"\w+", ast.unparse(header.returns)) if header.returns else []
    buffers = returned if op.startswith("cublas::") else ["x"] if op == "vllm::hadacore_transform" else []

    def call(**inputs: Any) -> Any:
        given = their_arguments(op, inputs)
        result = plain(**given | {name: value for name, value in required.items() if name not in given})
        if not buffers:
            return None if returned == ["None"] else result
        # Their tests look at the buffer or at what is returned, and never at both.
        if all(_is_elsewhere(result, given[name]) for name in buffers):
            given[buffers[0]].copy_(result)
        return tuple(inputs[name] for name in buffers) if len(buffers) > 1 else inputs[buffers[0]]

    return call


def _blas_arguments(routine: str, inputs: Arguments) -> Arguments:
    if routine in _STRIDED_BY_LD:
        return {"A": inputs["A"].view(-1, inputs["lda"]).T[: inputs["m"]]}
    if "Batched" in routine and "Strided" not in routine:
        return {}
    batch = [inputs["batchCount"]] if "batchCount" in inputs else []
    changed: Arguments = {name: inputs[name].view(*batch, -1) for name in "xy" if batch and name in inputs}
    for name in inputs.keys() & set("ABC"):
        step = inputs[f"ld{name.lower()}"]
        if inputs.get(f"stride{name}", step) % step:  # A padded member is no whole number of columns.
            step = 1
        changed[name] = inputs[name].view(*batch, *((-1, step) if routine in _COLUMNS_FIRST else (step, -1)))
    return changed | (dict.fromkeys(("Atype", "Ctype"), _COMPLEX_TYPE) if routine == "CsyrkEx" else {})


def _marlin_arguments(inputs: Arguments) -> Arguments:
    """Tensors that mean what `None` does."""
    weights, rows = inputs["b_q_weight"], inputs["size_k"]
    changed = {"b_zeros": weights.new_empty(0)} if inputs["b_zeros"] is None else {}
    if inputs["perm"] is None:
        changed["perm"] = _counted((rows,), 1, weights.device)
        changed["g_idx"] = _counted((rows,), rows // len(inputs["b_scales"]), weights.device)
    return changed


def _required_keywords(function: Callable[..., Any], declared: ast.arguments) -> Arguments:
    """Defaults for those that a function needs, because torch's dispatcher always passes them in their tests."""
    own = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return {
        argument.arg: default.value
        for argument, default in zip(declared.kwonlyargs, declared.kw_defaults, strict=True)
        if isinstance(default, ast.Constant)
        and argument.arg in own
        and own[argument.arg].default is inspect.Parameter.empty
    }


def _is_elsewhere(result: Any, buffer: Tensor) -> bool:
    """Whether a result is the buffer's new values in other memory."""
    alike = torch.is_tensor(result) and (result.shape, result.dtype) == (buffer.shape, buffer.dtype)
    return alike and result.data_ptr() != buffer.data_ptr()
