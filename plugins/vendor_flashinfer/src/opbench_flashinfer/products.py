"""FlashInfer's block-scaled fp8 product, and its fused mixture of experts."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import flashinfer
import torch
from torch import Tensor
from torch.nn import functional

from opbench import Case, Unsupported
from opbench.sdk import packed
from opbench_flashinfer.limits import require

_HOPPER = (9, 0)
_SCALES_A_LOAD = 4
_MOST_TUNED_TOKENS = 8192
"""The same in every call: the library heeds a value only once, and would later use another's kernels."""


def build_matmul(case: Case) -> Callable[..., Any]:
    """The backend of `matmul` for a case."""
    if case["quant_algo"] != "W8A8_FP8_BLOCK" or torch.cuda.get_device_capability(case.device) != _HOPPER:
        raise Unsupported("runs W8A8_FP8_BLOCK on sm_90 only")
    require(case, M=1, K=128, N=64)
    return lambda **operands: flashinfer.gemm.fp8_blockscale_gemm_sm90(**operands)


def prepare_matmul(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> dict[str, Tensor]:
    """Lays the operands out as the kernel reads them, since it looks at no strides.

    The scales of x are column-major, and each column is padded to 16 bytes.
    """
    columns = packed(functional.pad(x_scale.mT, (0, -len(x) % _SCALES_A_LOAD)))
    weights = {"weight": packed(weight.mT), "weight_scale": packed(weight_scale.mT)}
    return {"input": packed(x), "input_scale": columns.mT[: len(x)], **weights}


def build_moe(case: Case) -> Callable[..., Tensor]:
    """The backend of `moe` for a case."""
    if (capability := torch.cuda.get_device_capability(case.device)) < _HOPPER:
        raise Unsupported("needs compute capability 9.0 or higher")
    require(case, num_tokens=1, hidden_size=8, moe_inter=8)
    _require_built("".join(map(str, capability)))
    return _moe


def _require_built(architecture: str) -> None:
    """A first call would compile hundreds of CUTLASS files, and the job would time out without saying why."""
    try:
        with mock.patch.dict(os.environ, FLASHINFER_DISABLE_JIT="1"):
            flashinfer.fused_moe.core.get_cutlass_fused_moe_module(architecture)
    except flashinfer.jit.MissingJITCacheError as missing:
        if not missing.spec.is_compiled:  # It also raises for what it has built before, since that may be stale.
            build = f"from flashinfer.fused_moe import core; core.get_cutlass_fused_moe_module('{architecture}')"
            raise Unsupported(
                "its kernels take longer to build than a job may. Get them with `flashinfer install-jit-cache-wheel`, "
                f'or build them once with `python -c "{build}"`'
            ) from None


def prepare_moe(x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> dict[str, Tensor]:
    """Puts each gate after its up projection, and lets the library choose its kernels, as a server does once."""
    arguments = {
        "input": packed(x),
        "token_selected_experts": packed(topk_ids.int()),
        "token_final_scales": packed(topk_weights),
        "fc1_expert_weights": packed(gate_up.roll(down.shape[2], 1)),
        "fc2_expert_weights": packed(down),
    }
    bucket = flashinfer.fused_moe.utils.map_to_hybrid_bucket(len(x), _MOST_TUNED_TOKENS)
    with flashinfer.autotune(tuning_buckets=(bucket,)):  # By default it tunes for every smaller batch too.
        _moe(**arguments)
    return arguments


def _moe(input: Tensor, **experts: Tensor) -> Tensor:
    output = torch.empty_like(input)
    flashinfer.cutlass_fused_moe(
        input,
        **experts,
        output_dtype=input.dtype,
        quant_scales=None,
        output=output,
        tune_max_num_tokens=_MOST_TUNED_TOKENS,
    )
    return output
