"""The forward kernel's tiles in shared memory, and the work of the warps that fill and empty them."""

from typing import Any

import tilelang.language as T

from opbench_tilelang.attention.schedule import STRIP, STRIPS, Plans, make_plan
from opbench_tilelang.attention.steps import CONSUMERS, WARP, load

_BOX = 64
"""A tile lies in boxes of this many columns, one after another, whose rows of 128 bytes are swizzled."""
_UNIT = 8
"""The values in 16 bytes, by which the tensor cores count."""


class Ring:
    """Tiles in shared memory, which one warp fills in turn and the warps that attend give back."""

    def __init__(self, slots: int, rows: int, width: int, dtype: str) -> None:
        self.slots, self.rows, self.width = slots, rows, width
        self.tiles = T.alloc_shared((slots, rows, width), dtype)
        self.loaded = T.alloc_barrier([1] * slots)
        self.used = T.alloc_barrier([CONSUMERS] * slots)

    def tile(self, count: Any) -> Any:
        """The tile that holds the load of this number."""
        return self.tiles[count % self.slots, :, :]

    def describe(self, descriptor: Any) -> Any:
        """Points the tensor cores at the first tile: swizzled by 128 bytes, and read in groups of eight rows."""
        return T.initialize_wgmma_descriptor(descriptor, self.tiles.access_ptr("r"), 1, 1, 8 * _BOX // _UNIT)

    def offset(self, count: Any, row: Any, col: Any) -> Any:
        """How far from there a value of that load lies."""
        box = count % self.slots * (self.width // _BOX) + col // _BOX
        return (box * self.rows + row) * (_BOX // _UNIT) + col % _BOX // _UNIT

    def await_loaded(self, count: Any) -> Any:
        """Waits until that load has landed."""
        return _await(self.loaded, count, self.slots)

    def await_vacant(self, count: Any) -> Any:
        """Waits until its tile has been given back. Each tile's first load need not wait."""
        return _await(self.used, count + self.slots, self.slots)

    def give_back(self, count: Any) -> Any:
        """Says that this thread has done with it."""
        return T.mbarrier_arrive(self.used[count % self.slots])


def _await(barriers: Any, count: Any, slots: int) -> Any:
    return T.mbarrier_wait_parity(barriers[count % slots], count // slots % 2)


def _boxes(tensor: Any, ring: Ring, plans: Plans, job: Any, strip: Any, box: Any) -> tuple[Any, Any]:
    """Part of a strip, in the tensor and in its tile."""
    head, row, *_ = plans.read(job, strip)
    cols = slice(box * _BOX, (box + 1) * _BOX)
    in_tile = ring.tiles[job % ring.slots, strip * STRIP : (strip + 1) * STRIP, cols]
    return tensor[head, row : row + STRIP, cols], in_tile


@T.macro
def _load_queries(q: Any, ring: Ring, plans: Plans, job: Any) -> None:
    T.sync_warp()
    for strip in T.unroll(STRIPS, unroll_factor=1):
        for box in T.unroll(ring.width // _BOX):
            T.tma_copy(*_boxes(q, ring, plans, job, strip, box), barrier=ring.loaded[job % ring.slots])
    if T.shuffle_elect(WARP):
        T.mbarrier_arrive(ring.loaded[job % ring.slots])


@T.macro
def _store_outputs(ring: Ring, output: Any, plans: Plans, job: Any) -> None:
    """Empties the tile that `job` needs. The plan in its slot is still that of the job which filled it."""
    ring.await_vacant(job)
    for strip in T.unroll(STRIPS, unroll_factor=1):
        for box in T.unroll(ring.width // _BOX):
            T.tma_copy(*reversed(_boxes(output, ring, plans, job, strip, box)))
    T.tma_store_wait(0)
    T.sync_warp()


@T.macro
def exchange(q: Any, output: Any, ring: Ring, plans: Plans, jobs: Any) -> None:
    """Plans each job and loads its queries, into the tile from which it has stored an earlier job's output."""
    lane = T.get_thread_binding() % WARP
    for job in T.serial(jobs + ring.slots):
        if job >= ring.slots:
            _store_outputs(ring, output, plans, job)
        if job < jobs:
            if lane < STRIPS:
                make_plan(plans, job, lane)
            _load_queries(q, ring, plans, job)


@T.macro
def stream(source: Any, ring: Ring, plans: Plans, jobs: Any) -> None:
    """Loads the keys or the values of each step of each job."""
    count = T.alloc_var("int32", 0)
    for job in T.serial(jobs):
        _await(plans.made, job, plans.slots)
        head = T.alloc_var("int32", plans.read(job).kv_head)
        key = T.alloc_var("int32", plans.read(job).first)
        steps = T.alloc_var("int32", plans.read(job).steps)
        for _ in T.unroll(steps, unroll_factor=1):
            ring.await_vacant(count)
            load(source[head, key : key + ring.rows, 0 : ring.width], ring.tile(count), ring.loaded[count % ring.slots])
            key += ring.rows
            count += 1
