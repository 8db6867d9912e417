"""The `triton` backend of both attention ops, for each dtype."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from opbench import Case, Unsupported
from opbench.sdk import is_interpreting_triton
from opbench_ops_attention import Fused
from opbench_ops_attention.fused import Operands, padded
from opbench_ops_attention.masks import Mask, block_lists
from opbench_ops_attention.operands import mask_of
from opbench_triton.attention import launch
from opbench_triton.attention.microscaling import expand
from opbench_triton.attention.tiles import architecture
from opbench_triton.launching import on_own_device

_LARGEST_HEAD = 256
_LONGEST_SEQUENCE = 2**29
_AMPERE, _FP8_FROM = 80, 89
_INTERPRETED = is_interpreting_triton()
_FUSED = {size: Fused(launch.forward, launch.backward, launch.ROW_BYTES // size, launch.describable) for size in (2, 4)}

Blocks = tuple[Tensor, Tensor] | None


def build(case: Case) -> Callable[..., Tensor]:
    """The attention backend for a case that its kernels support."""
    dtype = case["dtype"]
    if case["head_dim"] > _LARGEST_HEAD:
        raise Unsupported(f"head_dim must be at most {_LARGEST_HEAD}")
    if max(case["q_len"], case["kv_len"]) > _LONGEST_SEQUENCE:
        raise Unsupported(f"sequences must be at most {_LONGEST_SEQUENCE:,} long")
    if case.get("block_size", 0) % (smallest := 32 if dtype == "fp8" else 16):
        raise Unsupported(f"block_size must be a multiple of {smallest} for {dtype}")
    if architecture() < _AMPERE:
        raise Unsupported("needs compute capability 8.0 or higher")
    if dtype == "fp8":
        if architecture() < _FP8_FROM:
            raise Unsupported("fp8 needs compute capability 8.9 or higher")
        return on_own_device(functools.partial(_attend_fp8, head_dim=case["head_dim"]))
    if dtype in ("mxfp8", "mxfp4"):
        case.record("resolved_backend", f"triton ({dtype} emulated)")
        return on_own_device(_attend_mx)
    return on_own_device(_attend)


def prepare(**arguments: Any) -> dict[str, Any]:
    """Lists a block mask's kept blocks, and lays fp8 out as the tensor cores read it."""
    if "block_mask" in arguments:
        arguments["blocks"] = block_lists(torch.logical_or(*mask_of(arguments).blocks()))
    if arguments.pop("quant", None) == "fp8":
        # An fp8 product needs the dimension that it sums over to be contiguous, which for V is the sequence.
        for name, tensor in (("q", arguments["q"]), ("k", arguments["k"]), ("v", arguments["v"].mT)):
            arguments[name] = padded(tensor.view(torch.uint8), launch.ROW_BYTES).view(tensor.dtype)
            arguments[f"{name}_scale"] = arguments[f"{name}_scale"].contiguous()
    return arguments


def _attend(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks = None, **options: Any) -> Tensor:
    fused = _FUSED[q.itemsize]
    if blocks:
        fused = evolve(fused, forward=functools.partial(launch.forward, blocks=blocks))
    return fused(q, k, v, **options)


def _attend_fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    head_dim: int,
    blocks: Blocks = None,
    **options: Any,
) -> Tensor:
    if not q.numel() or not k.numel():
        return q.new_zeros((*q.shape[:3], head_dim), dtype=torch.bfloat16)
    if _INTERPRETED:
        q, k, v = q.float(), k.float(), v.float()
    operands = Operands(q, k, v, Mask(q.shape[2], k.shape[2], **options), head_dim**-0.5)
    return launch.forward(operands, (q_scale, k_scale, v_scale), blocks)[0][..., :head_dim].bfloat16()


def _attend_mx(
    q: Tensor, k: Tensor, v: Tensor, q_scale: Tensor, k_scale: Tensor, v_scale: Tensor, **options: Any
) -> Tensor:
    q_len, kv_len, head_dim = q.shape[2], k.shape[2], v.shape[3]
    return _attend(
        expand(q, q_scale, q_len, head_dim, along_rows=False),
        expand(k, k_scale, kv_len, head_dim, along_rows=False),
        expand(v, v_scale, kv_len, head_dim, along_rows=True),
        **options,
    )
