"""The forward kernel, for Hopper. Three warps move Q, K and V, and eight attend, each for a strip of queries."""

# mypy: disable-error-code="valid-type"

import functools
from typing import Any, NamedTuple

import tilelang.language as T

from opbench_tilelang.attention.rings import Ring, exchange, stream
from opbench_tilelang.attention.schedule import ROWS, STRIP, STRIPS, Plan, Plans, Problem, count_jobs
from opbench_tilelang.attention.steps import (
    BY_ROWS,
    CONSUMERS,
    LOG2_E,
    WARPGROUP,
    assume_warps,
    factor_for,
    sizes,
    warp_number,
)

_LOWEST = -3e38
"""A finite start for the running maximum, so that a row which sees no key gets zeros and not NaN."""
_LONG = 8192
_TURN = 1
"""The first of two named barriers, one for each warpgroup's turn on the tensor cores."""


class Tiles(NamedTuple):
    """The keys of a step, and how many steps' keys and how many jobs' queries a block holds at once.

    A block that holds one job's queries can do no other job.
    """

    keys: int
    stages: int
    jobs: int


@functools.lru_cache
def tiles_for(width: int, kv_len: int) -> Tiles:
    """What fills shared memory.

    Three jobs let one be stored and another be loaded while the third runs. Long jobs gain more from wider steps.
    """
    if width == 128:
        return Tiles(128, 2, 3) if kv_len < _LONG else Tiles(160, 2, 2)
    return Tiles(128, 4, 3) if width == 64 else Tiles(64, 2, 1)


def _await_turn(warpgroup: Any) -> Any:
    """The warpgroups take turns to start their products, so that one's softmax falls under the other's."""
    return T.call_extern("handle", "__barrier_sync_count", _TURN + warpgroup, CONSUMERS)


def attend(width: int, dtype: str, tiles: Tiles) -> Any:
    """The forward kernel of attention. Heads are those of the whole batch.

    `statistics` gets each row's peak, which is its highest scaled score, and the share that normalises its weights.
    One logarithm of both would lose the share beside a large peak.

    `per_head` is the number of tiles for each KV head, and `programs` that of blocks.
    """
    heads, kv_heads, q_len, kv_len, items, _ = sizes()
    head_dim = T.dynamic("head_dim")

    @T.prim_func
    def attention_forward(
        q: T.Tensor((heads, q_len, head_dim), dtype),
        k: T.Tensor((kv_heads, kv_len, head_dim), dtype),
        v: T.Tensor((kv_heads, kv_len, head_dim), dtype),
        output: T.Tensor((heads, q_len, head_dim), dtype),
        statistics: T.Tensor((heads, q_len, 2), "float32"),
        lengths: T.Tensor((items,), "int32"),
        mask: T.int32,
        shift: T.int32,
        scale: T.float32,
        band: T.int32,
        per_head: T.int32,
        programs: T.int32,
    ) -> None:
        with T.Kernel(programs, threads=CONSUMERS + WARPGROUP) as program:
            queries = Ring(tiles.jobs, ROWS, width, dtype)
            keys = Ring(tiles.stages, tiles.keys, width, dtype)
            values = Ring(tiles.stages, tiles.keys, width, dtype)
            problem = Problem(heads, kv_heads, q_len, kv_len, lengths, mask, shift, band, per_head, program, programs)
            plans = Plans(problem, tiles.jobs, tiles.keys)
            jobs = T.alloc_var("int32", count_jobs(problem))
            warp = T.alloc_var("int32", warp_number())
            if warp < STRIPS:
                assume_warps(0, STRIPS)
                T.set_max_nreg(240, 1)
                _attend_jobs(queries, keys, values, plans, statistics, jobs, warp, scale * LOG2_E)
            else:
                T.set_max_nreg(24, 0)
                if warp == STRIPS:
                    assume_warps(STRIPS, 1)
                    exchange(q, output, queries, plans, jobs)
                elif warp == STRIPS + 1:
                    assume_warps(STRIPS + 1, 1)
                    stream(k, keys, plans, jobs)
                elif warp == STRIPS + 2:
                    assume_warps(STRIPS + 2, 1)
                    stream(v, values, plans, jobs)

    return attention_forward


def _attend_jobs(
    queries: Ring,
    keys: Ring,
    values: Ring,
    plans: Plans,
    statistics: Any,
    jobs: Any,
    warp: Any,
    scale: Any,
) -> None:
    """The work of the warps that attend. Its steps run on from job to job, so the tensor cores never drain."""
    cols, width, shift, warpgroup = keys.rows, queries.width, plans.problem.shift, warp // 4
    scores = T.alloc_fragment((ROWS, cols), "float32")
    weights = T.alloc_fragment((ROWS, cols), queries.tiles.dtype)
    total = T.alloc_fragment((ROWS, width), "float32")
    highest, raised, decay, sums, shares = (T.alloc_fragment((ROWS,), "float32") for _ in range(5))
    edges = T.alloc_fragment((ROWS,), "int32")
    left, right = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
    short = "bf16" if weights.dtype == "bfloat16" else "fp16"

    @T.macro
    def score(job: Any, count: Any) -> None:
        """`T.wgmma_gemm`, but for finding the warpgroup's rows by `warp`, which keeps the addresses uniform."""
        T.warpgroup_fence_operand(scores, num_regs=cols // 2)
        T.warpgroup_arrive()
        for part in T.unroll(width // 16):
            at_query, at_key = queries.offset(job, warpgroup * (ROWS // 2), part * 16), keys.offset(count, 0, part * 16)
            operands = (left.data, at_query, right.data, at_key, scores.data, 0)
            T.ptx_wgmma_ss("float32", f"m64n{cols}k16", True, True, short, short, "fp32", *operands, part > 0, 1, 1)
        T.warpgroup_commit_batch()
        T.warpgroup_fence_operand(scores, num_regs=cols // 2)

    @T.macro
    def hide(plan: Plan, step: Any) -> None:
        """A thread holds two columns of every eight. Edges count from its first, to be compared with constants."""
        row, valid = plan.row, plan.valid
        own = plan.first + step * cols + T.get_thread_binding() % 4 * 2
        for i in T.Parallel(ROWS):
            edges[i] = T.min(row + i % STRIP + shift + 1, plan.length) - own
        for i, j in T.Parallel(ROWS, cols):
            scores[i, j] = T.if_then_else(j // 8 * 8 + j % 2 < edges[i], scores[i, j], -T.infinity("float32"))
        if row + STRIP > valid:
            for i in T.Parallel(ROWS):
                edges[i] = T.Select(row + i % STRIP < valid, 0, row + i % STRIP - own)
            for i, j in T.Parallel(ROWS, cols):
                scores[i, j] = T.if_then_else(j // 8 * 8 + j % 2 >= edges[i], scores[i, j], -T.infinity("float32"))

    @T.macro
    def soften(job: Any, step: Any, whole: Any, count: Any, pending: int) -> None:
        """One step of the online softmax, once its scores are there. `pending` products were started after them."""
        T.wait_wgmma(pending)
        T.warpgroup_fence_operand(scores, num_regs=cols // 2)
        keys.give_back(count)
        if step >= whole:
            hide(plans.read(job, warp), step)
        T.reduce_max(scores, raised, dim=1)
        for i in T.Parallel(ROWS):
            factor = factor_for(raised[i] * scale, scale)
            top = T.max(raised[i] * factor, highest[i])
            decay[i] = T.exp2(highest[i] - top)
            highest[i] = top
            raised[i] = factor
        for i, j in T.Parallel(ROWS, cols):
            scores[i, j] = T.exp2(scores[i, j] * raised[i] - highest[i])
        T.reduce_sum(scores, raised, dim=1)
        for i in T.Parallel(ROWS):
            sums[i] = sums[i] * decay[i] + raised[i]

    @T.macro
    def accumulate(count: Any) -> None:
        for i, j in T.Parallel(ROWS, width):
            total[i, j] *= decay[i]
        values.await_loaded(count)
        T.wgmma_gemm(weights, values.tile(count), total, policy=BY_ROWS)

    @T.macro
    def await_total() -> None:
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(total, num_regs=width // 2)

    @T.macro
    def close_sums(job: Any) -> None:
        head = T.alloc_var("int32", plans.read(job, warp).head)
        row = T.alloc_var("int32", plans.read(job, warp).row)
        for i in T.Parallel(ROWS):
            sums[i] = T.if_then_else(sums[i] == 0, 1, sums[i])
            shares[i] = 1 / sums[i]
            statistics[head, row + i % STRIP, 0] = highest[i]
            statistics[head, row + i % STRIP, 1] = shares[i]

    @T.macro
    def hand_over(job: Any) -> None:
        """A warp overwrites only its own queries, which it has done with."""
        for i, j in T.Parallel(ROWS, width):
            total[i, j] *= shares[i]
        T.copy(total, queries.tile(job))
        T.fence_proxy_async()
        queries.give_back(job)

    @T.macro
    def overlap(job: Any, step: Any, whole: Any, count: Any, opens: bool) -> None:
        """A step's softmax runs while the tensor cores multiply the previous step's weights.

        `count` is the previous step's place among all. If this step `opens` a job, that one ends the job before.
        """
        keys.await_loaded(count + 1)
        _await_turn(warpgroup)
        score(job, count + 1)
        accumulate(count)
        T.named_barrier_arrive(_TURN + 1 - warpgroup, CONSUMERS)
        if opens:
            close_sums(job - 1)
            T.fill(highest, _LOWEST)
            T.clear(sums)
        soften(job, step, whole, count + 1, pending=1)
        # V has long been there, but waiting for it stops ptxas from moving the next wait above the softmax.
        T.warpgroup_fence_operand(scores, num_regs=cols // 2)
        values.await_loaded(count)
        await_total()
        values.give_back(count)
        T.copy(scores, weights)
        if opens:
            hand_over(job - 1)
            T.clear(total)

    @T.macro
    def run() -> None:
        count = T.alloc_var("int32", 0)
        T.fill(highest, _LOWEST)
        T.clear(sums)
        T.clear(total)
        queries.describe(left)
        keys.describe(right)
        queries.await_loaded(0)
        keys.await_loaded(0)
        # From this product TileLang learns the layouts, which `score` takes for granted.
        T.wgmma_gemm(queries.tile(0), keys.tile(0), scores, transpose_B=True, clear_accum=True, policy=BY_ROWS)
        whole = T.alloc_var("int32", plans.read(0, warp).whole)
        soften(0, 0, whole, 0, pending=0)
        T.copy(scores, weights)
        if warpgroup == 1:
            T.named_barrier_arrive(_TURN, CONSUMERS)
        for job in T.serial(jobs if queries.slots > 1 else 1):
            steps = T.alloc_var("int32", plans.read(job).steps)
            for step in T.serial(1, steps):
                overlap(job, step, whole, count, opens=False)
                count += 1
            if queries.slots > 1:
                if job + 1 == jobs:
                    T.loop_break()
                queries.await_loaded(job + 1)
                whole = plans.read(job + 1, warp).whole
                overlap(job + 1, 0, whole, count, opens=True)
                count += 1
        if warpgroup == 0:
            _await_turn(0)
        accumulate(count)
        close_sums(jobs - 1)
        await_total()
        hand_over(jobs - 1)

    run()
