"""Ops that gather whole sequences out of a paged cache."""

from collections.abc import Iterator

import torch
from attrs import evolve
from torch import Tensor

from opbench import Case, Op
from opbench.sdk import exactly
from opbench_ops_serving.helpers import paged_caches
from opbench_ops_serving.helpers.numbers import from_cache
from opbench_ops_serving.helpers.op_builder import Arguments, Sizes, serving, size
from opbench_ops_serving.helpers.rows import ragged_lengths, starts_of

_NOTE = (
    "Sequence s fills rows cu_seq_lens[s] up to cu_seq_lens[s + 1]. Its token t is at place p % block_size of block "
    "block_table[s, p // block_size], where p = t + seq_starts[s], or t if there is no seq_starts."
)
_SEQUENCES = Sizes(
    keys="sequences longest block_size",
    smoke=[3, 21, 8],
    standard=[[32, 2048, 16], [8, 8192, 64], [256, 256, 16]],
    odd=[[1, 1, 16], [5, 77, 16], [9, 130, 64], [130, 9, 8]],
)
_LATENT_WIDTH = 576
_LATEST_START = 40
_QUANT_BLOCK = 128


def _locate(
    block_table: Tensor, cu_seq_lens: Tensor, tokens: int, block_size: int, seq_starts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The block and place of each token."""
    rows = torch.arange(tokens, dtype=torch.int32, device=cu_seq_lens.device)
    sequences = torch.searchsorted(cu_seq_lens.contiguous(), rows, right=True) - 1
    positions = rows - cu_seq_lens[sequences] + (0 if seq_starts is None else seq_starts[sequences])
    return block_table[sequences, positions // block_size], positions % block_size


def cp_gather_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    """Copies sequences from src_cache, which is [blocks, block_size, width], into the rows of dst."""
    dst.copy_(src_cache[_locate(block_table, cu_seq_lens, len(dst), src_cache.shape[1], seq_starts)])


def gather_and_maybe_dequant_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    token_to_seq: Tensor,
    num_tokens: int,
    kv_cache_dtype: str,
    scale: Tensor,
    seq_starts: Tensor | None = None,
) -> None:
    """Copies sequences from src_cache, which is [blocks, block_size, 576], into the rows of dst, dequantising fp8.

    token_to_seq gives the sequence of each of the num_tokens rows.
    """
    stored = src_cache[_locate(block_table, cu_seq_lens, num_tokens, src_cache.shape[1], seq_starts)]
    dst.copy_(from_cache(stored, kv_cache_dtype, scale, dst.dtype))


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    """Copies the bytes of each token's fp8 key and fp32 scales from kv_cache into the rows of dst_k and dst_scale.

    All three are uint8. A block of kv_cache, which is [blocks, block_size, both widths], holds all its tokens' keys
    and then all their scales.
    """
    block_size = kv_cache.shape[1]
    where = _locate(block_table, cu_seq_lens, len(dst_k), block_size)
    parts = kv_cache.flatten(1).split([block_size * dst_k.shape[1], block_size * dst_scale.shape[1]], 1)
    for part, target in zip(parts, (dst_k, dst_scale), strict=True):
        target.copy_(part.unflatten(1, (block_size, -1))[where])


def _sequences(case: Case) -> tuple[Arguments, int, int]:
    """The arguments that locate tokens, the cache's blocks, and the tokens."""
    count, lengths = case["sequences"], ragged_lengths(case, case["sequences"], case["longest"])
    table, blocks = paged_caches.block_table(case, count, case["longest"] + _LATEST_START * case.get("with_starts", 0))
    tokens = int(lengths.sum())
    arguments = {
        "block_table": table,
        "cu_seq_lens": starts_of(lengths),
        "seq_starts": case.randint(0, _LATEST_START, count, dtype=torch.int32) if case.get("with_starts") else None,
        "token_to_seq": torch.repeat_interleave(lengths).int(),
    }
    return arguments | {"batch_size": count, "num_tokens": tokens}, blocks, tokens


def _latent_arguments(case: Case) -> Arguments:
    arguments, blocks, tokens = _sequences(case)
    cache = paged_caches.cache(case, blocks, case["block_size"], _LATENT_WIDTH)
    scales = paged_caches.scales(case) if "kv_cache_dtype" in case else {}
    return arguments | scales | {"src_cache": cache, "dst": case.zeros(tokens, _LATENT_WIDTH)}


def _indexer_arguments(case: Case) -> Arguments:
    arguments, blocks, tokens = _sequences(case)
    widths = {"dst_k": case["head_dim"], "dst_scale": 4 * case["head_dim"] // _QUANT_BLOCK}
    cache = case.randint(0, 256, blocks, case["block_size"], sum(widths.values()), dtype=torch.uint8)
    return (
        arguments
        | {"kv_cache": cache}
        | {name: case.zeros(tokens, width, dtype=torch.uint8) for name, width in widths.items()}
    )


def ops() -> Iterator[Op]:
    """The ops of this family."""
    options = {"with_starts": (False, True, True, False)}
    latent: Arguments = {
        "outputs": "dst",
        "check": exactly,
        "reads": lambda a: a["dst"].numel() * a["src_cache"].element_size(),
    }
    yield serving(cp_gather_cache, _latent_arguments, _SEQUENCES, options=options, notes=_NOTE, **latent)
    yield serving(
        gather_and_maybe_dequant_cache,
        _latent_arguments,
        _SEQUENCES,
        options=options | {"kv_cache_dtype": ("auto", "fp8")},
        notes=f"{_NOTE}\n{paged_caches.FP8_NOTE}",
        **latent,
    )
    yield serving(
        cp_gather_indexer_k_quant_cache,
        _indexer_arguments,
        evolve(_SEQUENCES, standard=[[64, 4096, 64], [8, 32768, 64], [512, 512, 16]]),
        options={"head_dim": (128, 128, 256)},
        dtypes=(),
        notes=_NOTE,
        outputs=("dst_k", "dst_scale"),
        check=exactly,
        reads=lambda a: size(a["dst_k"], a["dst_scale"]),
    )
