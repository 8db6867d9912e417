"""The op `paged_attention`: one step of decoding, whose keys and values lie in scattered pages of a cache."""

from typing import Any

import torch
from attrs import evolve
from torch import Tensor
from torch.nn import functional

from opbench import Case, Expected, Work
from opbench_ops_attention import operands, truth
from opbench_ops_attention.masks import Mask
from opbench_ops_attention.reference import reference as dense_reference


def inputs(case: Case) -> dict[str, Any]:
    """Draws one query a sequence, and a cache that is full throughout, so that a read past a length shows."""
    batch, per_sequence = case["batch_size"], -(-case["kv_len"] // case["page_size"])
    pages = (batch * per_sequence + 1, case["page_size"], case["num_kv_heads"], case["head_dim"])
    q, k_cache, v_cache = case.randn(batch, case["num_heads"], case["head_dim"]), case.randn(pages), case.randn(pages)
    table = case.randperm(pages[0], dtype=torch.int32)[1:].view(batch, per_sequence).clone()
    if batch:
        operands.add_peak(case, q[:, :, None], k_cache[int(table[0, 0])][None, :1, :1])
    lengths = operands.drawn_lengths(case, case["kv_len"])
    paging = {"k_cache": k_cache, "v_cache": v_cache, "block_table": table, "lengths": lengths}
    return {"q": q, **paging, **operands.options(case)}


def reference(**arguments: Any) -> Tensor:
    """softmax(qKᵀ/√D)V over each sequence's pages, computed in at least fp32."""
    return dense_reference(**_as_dense(**arguments))[:, :, 0]


def true_values(case: Case, arguments: dict[str, Any]) -> Expected:
    """The truth of dense attention on the gathered pages."""
    dense = truth.truth(case, _as_dense(**arguments))
    assert dense.slack is not None
    return evolve(dense, values=dense.values[:, :, 0], slack=dense.slack[:, :, 0])


def work(case: Case, arguments: dict[str, Any]) -> Work:
    """The flops and bytes of one call. Only the keys and values that a query sees are read."""
    seen = int(arguments["lengths"].clamp(max=case["window"] or case["kv_len"]).sum()) * case["head_dim"]
    besides = sum(arguments[name].nbytes for name in ("q", "block_table", "lengths"))
    return Work(
        flops=4 * case["num_heads"] * seen,
        read_bytes=2 * case["num_kv_heads"] * seen * case.itemsize + besides,
        write_bytes=arguments["q"].nbytes,
    )


def gathered(scale: float | None = None, **arguments: Any) -> Tensor:
    """The `torch` backend: gathers the pages, and calls `scaled_dot_product_attention` with a mask."""
    if not len(arguments["q"]):  # For an empty batch, torch's cuDNN path returns `None`.
        return torch.empty_like(arguments["q"])
    dense = _as_dense(**arguments)
    q, k, v = (dense.pop(name) for name in "qkv")
    items, row = torch.arange(len(q), device=q.device), torch.arange(1, device=q.device)
    seen = Mask(1, k.shape[2], **dense).visible(items, row, row)
    # A group's heads are the rows of one query, since the kernels that take a mask take no groups.
    rows = q.reshape(*k.shape[:2], q.shape[1] // k.shape[1], q.shape[3])
    return functional.scaled_dot_product_attention(rows, k, v, seen, scale=scale).reshape(arguments["q"].shape)


def _as_dense(q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, **rest: Any) -> dict[str, Any]:
    k, v = (cache[block_table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    return {"q": q[:, :, None], "k": k, "v": v, "mask": "key_prefix", **rest}
