"""The backward kernels, for Hopper. A block owns a tile of dK and dV, and adds its share of dQ to an fp32 total."""

# mypy: disable-error-code="valid-type"

from typing import Any

import tilelang.language as T

from opbench_tilelang.attention.steps import (
    BY_ROWS,
    CONSUMERS,
    KEY_PREFIX,
    LOG2_E,
    WARPGROUP,
    factor_for,
    load,
    place,
    sizes,
    tile_width,
)

ROWS = 64
KEYS = 128
STAGES = 2
TERMS = 3 * ROWS

_SHARED = 1
"""The named barrier at which the two warpgroups meet."""
_LOG_SUM, _CENTRE, _LARGE_PEAK = range(0, TERMS, ROWS)
"""Where a cell's terms start. A row's centre is its weighted mean of dP, or dO·O."""
_LARGE = 2.0**10
"""A peak from here on is kept out of its row's log-sum, whose rounding would otherwise show in the weights."""


def _parity(step: Any) -> Any:
    """The phase of a stage's barrier in which `step` uses that stage."""
    return step // STAGES % 2


def differentiate(head_dim: int, dtype: str) -> Any:
    """The backward kernel of attention.

    Works on transposed scores, so that they feed the products for dK and dV from registers.

    Rows past `q_len` need no mask, since their dO reads as zero.
    """
    heads, kv_heads, q_len, kv_len, items, cells = sizes()
    width = tile_width(head_dim)

    @T.macro
    def begin(output: Any, d_output: Any, statistics: Any, row_terms: Any, any_large: Any, dq: Any) -> None:
        """Zeroes dQ, lays each cell's terms out for one load, and sets `any_large` if a peak is."""
        with T.Kernel(cells, threads=256) as cell:
            left = T.alloc_fragment((ROWS, width), dtype)
            right = T.alloc_fragment((ROWS, width), dtype)
            terms = T.alloc_fragment((ROWS, width), "float32")
            sums = T.alloc_fragment((ROWS,), "float32")
            head = T.alloc_var("int32", T.truncdiv(cell, T.truncdiv(cells, heads)))
            row = T.alloc_var("int32", T.truncmod(cell, T.truncdiv(cells, heads)) * ROWS)
            T.copy(output[head, row : row + ROWS, 0:width], left)
            T.copy(d_output[head, row : row + ROWS, 0:width], right)
            for i, j in T.Parallel(ROWS, width):
                dq[head, row + i, j] = 0
            for i, j in T.Parallel(ROWS, width):
                terms[i, j] = T.float32(left[i, j]) * T.float32(right[i, j])
            T.reduce_sum(terms, sums, dim=1)
            T.copy(sums, row_terms[cell, _CENTRE : _CENTRE + ROWS])
            for i in T.Parallel(ROWS):
                peak = statistics[head, row + i, 0]
                large = T.Select(T.abs(peak) < _LARGE, 0.0, peak)
                share = T.if_then_else(row + i < q_len, statistics[head, row + i, 1], 1.0)
                row_terms[cell, _LOG_SUM + i] = T.Select(large == 0, peak, 0.0) - T.log2(share)
                row_terms[cell, _LARGE_PEAK + i] = large
                if large != 0:
                    T.atomic_max(any_large[0], 1)

    @T.macro
    def advance(head: T.Ref, tile: T.Ref, first: Any, last: Any) -> None:
        tile += 1
        if tile == last:
            head += 1
            tile = first

    @T.prim_func
    def attention_backward(
        q: T.Tensor((heads, q_len, head_dim), dtype),
        k: T.Tensor((kv_heads, kv_len, head_dim), dtype),
        v: T.Tensor((kv_heads, kv_len, head_dim), dtype),
        output: T.Tensor((heads, q_len, head_dim), dtype),
        d_output: T.Tensor((heads, q_len, head_dim), dtype),
        statistics: T.Tensor((heads, q_len, 2), "float32"),
        row_terms: T.Tensor((cells, TERMS), "float32"),
        any_large: T.Tensor((1,), "int32"),
        dq: T.Tensor((heads, q_len, head_dim), "float32"),
        dk: T.Tensor((kv_heads, kv_len, head_dim), dtype),
        dv: T.Tensor((kv_heads, kv_len, head_dim), dtype),
        lengths: T.Tensor((items,), "int32"),
        mask: T.int32,
        shift: T.int32,
        scale: T.float32,
        band: T.int32,
    ) -> None:
        begin(output, d_output, statistics, row_terms, any_large, dq)
        with T.Kernel(kv_heads * T.ceildiv(kv_len, KEYS), threads=CONSUMERS + WARPGROUP) as program:
            k_tile = T.alloc_shared((KEYS, width), dtype)
            v_tile = T.alloc_shared((KEYS, width), dtype)
            q_tiles = T.alloc_shared((STAGES, ROWS, width), dtype)
            incoming = T.alloc_shared((STAGES, ROWS, width), dtype)
            d_score_tiles = T.alloc_shared((STAGES, KEYS, ROWS), dtype)
            dq_tile = T.alloc_shared((ROWS, width), "float32")
            by_row = T.alloc_shared((STAGES, TERMS), "float32")
            scores = T.alloc_fragment((KEYS, ROWS), "float32")
            d_weights = T.alloc_fragment((KEYS, ROWS), "float32")
            weights = T.alloc_fragment((KEYS, ROWS), dtype)
            d_scores = T.alloc_fragment((KEYS, ROWS), dtype)
            d_queries = T.alloc_fragment((ROWS, width), "float32")
            d_keys = T.alloc_fragment((KEYS, width), "float32")
            d_values = T.alloc_fragment((KEYS, width), "float32")
            kv_loaded = T.alloc_barrier(2)
            rows_loaded = T.alloc_barrier([3] * STAGES)
            rows_used = T.alloc_barrier([CONSUMERS] * STAGES)
            dq_written = T.alloc_barrier(CONSUMERS)
            dq_added = T.alloc_barrier(32)

            kv_head = T.alloc_var("int32")
            key = T.alloc_var("int32")
            kv_head, key = place(program, T.ceildiv(kv_len, KEYS), kv_heads, band)
            key *= KEYS
            length = T.alloc_var("int32", kv_len)
            if mask == KEY_PREFIX:
                length = T.min(lengths[T.truncdiv(kv_head, T.truncdiv(kv_heads, items))], kv_len)
            group = T.alloc_var("int32", T.truncdiv(heads, kv_heads))
            first = T.alloc_var("int32", T.max(key - shift, 0) // ROWS)
            last = T.ceildiv(q_len, ROWS)
            steps = T.alloc_var("int32", T.if_then_else(key < length, T.max(last - first, 0) * group, 0))
            head = T.alloc_var("int32", kv_head * group)
            tile = T.alloc_var("int32", first)

            thread = T.get_thread_binding()
            if thread < CONSUMERS:
                T.set_max_nreg(240, 1)
                has_large = T.alloc_var("int32", any_large[0])
                T.clear(d_keys)
                T.clear(d_values)
                T.mbarrier_wait_parity(kv_loaded[0], 0)
                for step in T.serial(steps):
                    stage = step % STAGES
                    T.mbarrier_wait_parity(rows_loaded[stage], _parity(step))
                    T.wgmma_gemm(
                        k_tile, q_tiles[stage, :, :], scores, transpose_B=True, clear_accum=True, policy=BY_ROWS
                    )
                    T.wgmma_gemm(
                        v_tile, incoming[stage, :, :], d_weights, transpose_B=True, clear_accum=True, policy=BY_ROWS
                    )
                    T.wait_wgmma(1)
                    T.warpgroup_fence_operand(scores, num_regs=KEYS * ROWS // CONSUMERS)
                    if key + KEYS > T.min(tile * ROWS + shift + 1, length):
                        for i, j in T.Parallel(KEYS, ROWS):
                            # Inside the comparison, this would cost TileLang's simplifier seconds.
                            edge = T.alloc_var("int32")
                            edge = T.if_then_else(key + i < length, key + i - shift - tile * ROWS, ROWS)
                            scores[i, j] = T.if_then_else(j >= edge, scores[i, j], -T.infinity("float32"))
                    if has_large != 0:  # Without the branch, the backward pass is 5% slower.
                        for i, j in T.Parallel(KEYS, ROWS):
                            large = by_row[stage, _LARGE_PEAK + j]
                            scores[i, j] = (scores[i, j] * factor_for(large, scale * LOG2_E) - large) / (scale * LOG2_E)
                    for i, j in T.Parallel(KEYS, ROWS):
                        scores[i, j] = T.exp2(scores[i, j] * (scale * LOG2_E) - by_row[stage, _LOG_SUM + j])
                    T.copy(scores, weights)
                    T.wgmma_gemm(weights, incoming[stage, :, :], d_values, policy=BY_ROWS)
                    T.wait_wgmma(1)
                    T.warpgroup_fence_operand(d_weights, num_regs=KEYS * ROWS // CONSUMERS)
                    for i, j in T.Parallel(KEYS, ROWS):
                        d_weights[i, j] = scores[i, j] * (d_weights[i, j] - by_row[stage, _CENTRE + j])
                    T.copy(d_weights, d_scores)
                    T.copy(d_scores, d_score_tiles[stage, :, :])
                    T.fence_proxy_async()
                    T.sync_threads(_SHARED, CONSUMERS)
                    T.wgmma_gemm(
                        d_score_tiles[stage, :, :],
                        k_tile,
                        d_queries,
                        transpose_A=True,
                        clear_accum=True,
                        policy=T.GemmWarpPolicy.FullCol,
                    )
                    T.wgmma_gemm(d_scores, q_tiles[stage, :, :], d_keys, policy=BY_ROWS)
                    T.mbarrier_wait_parity(dq_added[0], 1 - step % 2)
                    T.wait_wgmma(1)
                    T.warpgroup_fence_operand(d_queries, num_regs=ROWS * width // CONSUMERS)
                    for i, j in T.Parallel(ROWS, width):
                        dq_tile[i, j] = d_queries[i, j] * scale
                    T.fence_proxy_async()
                    T.mbarrier_arrive(dq_written[0])
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(d_keys, num_regs=KEYS * width // CONSUMERS)
                    T.warpgroup_fence_operand(d_values, num_regs=KEYS * width // CONSUMERS)
                    T.mbarrier_arrive(rows_used[stage])
                    advance(head, tile, first, last)
                for i, j in T.Parallel(KEYS, width):
                    d_keys[i, j] *= scale
                T.sync_threads(_SHARED, CONSUMERS)
                T.copy(d_keys, k_tile)
                T.copy(d_values, v_tile)
                T.fence_proxy_async()
                T.sync_threads(_SHARED, CONSUMERS)
                T.tma_copy(k_tile, dk[kv_head, key : key + KEYS, 0:width])
                T.tma_copy(v_tile, dv[kv_head, key : key + KEYS, 0:width])
                T.tma_store_wait(0)
            else:
                T.set_max_nreg(24, 0)
                if thread < CONSUMERS + 32:
                    load(k[kv_head, key : key + KEYS, 0:width], k_tile, kv_loaded[0])
                    load(v[kv_head, key : key + KEYS, 0:width], v_tile, kv_loaded[0])
                    cells_per_head = T.alloc_var("int32", T.truncdiv(cells, heads))
                    for step in T.serial(steps):
                        stage = step % STAGES
                        row = tile * ROWS
                        T.mbarrier_wait_parity(rows_used[stage], 1 - _parity(step))
                        load(q[head, row : row + ROWS, 0:width], q_tiles[stage, :, :], rows_loaded[stage])
                        load(d_output[head, row : row + ROWS, 0:width], incoming[stage, :, :], rows_loaded[stage])
                        load(row_terms[head * cells_per_head + tile, :], by_row[stage, :], rows_loaded[stage])
                        advance(head, tile, first, last)
                elif thread < CONSUMERS + 64:
                    for step in T.serial(steps):
                        row = tile * ROWS
                        T.mbarrier_wait_parity(dq_written[0], step % 2)
                        T.atomic_add(dq[head, row : row + ROWS, 0:width], dq_tile, use_tma=True)
                        T.mbarrier_arrive(dq_added[0])
                        advance(head, tile, first, last)

    return attention_backward
