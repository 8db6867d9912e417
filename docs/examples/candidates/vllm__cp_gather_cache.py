"""Follows each sequence's block table, one token to a program."""

import triton
import triton.language as tl


@triton.jit
def gather_kernel(
    cache_ptr, out_ptr, table_ptr, bounds_ptr, starts_ptr, table_row, block_size, width, BLOCK: tl.constexpr
):
    token, sequence = tl.program_id(0), tl.program_id(1)
    row = tl.load(bounds_ptr + sequence) + token
    if row < tl.load(bounds_ptr + sequence + 1):
        position = token if starts_ptr is None else token + tl.load(starts_ptr + sequence)
        block = tl.load(table_ptr + sequence * table_row + position // block_size).to(tl.int64)
        at = tl.arange(0, BLOCK)
        values = tl.load(cache_ptr + (block * block_size + position % block_size) * width + at, at < width)
        tl.store(out_ptr + row.to(tl.int64) * width + at, values, at < width)


def cp_gather_cache(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts=None):
    _, block_size, width = src_cache.shape
    grid = block_table.shape[1] * block_size, batch_size
    sizes = block_table.stride(0), block_size, width, triton.next_power_of_2(width)
    gather_kernel[grid](src_cache, dst, block_table, cu_seq_lens, seq_starts, *sizes, num_warps=1)
