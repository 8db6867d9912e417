"""Hopper's clusters: neighbouring programs that run at the same time, and write to each other's shared memory.

Triton's own clusters are one program each, which cannot reduce across its blocks. So these kernels are compiled
without, only launched in clusters, and exchange their numbers in PTX.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from opbench_triton.binding import IS_KNOWN_RELEASE
from opbench_triton.tiling import multiprocessors

# A mailbox is a barrier that waits for 8 bytes from each program, then a slot for each.
_OPEN = tl.constexpr("""{
    .shared .align 8 .b64 mailbox[17];
    .reg .b32 thread, bytes;
    .reg .pred is_first;
    mov.u32 $0, mailbox;
    mov.u32 thread, %tid.x;
    mov.u32 bytes, %cluster_nctarank;
    shl.b32 bytes, bytes, 3;
    setp.eq.u32 is_first, thread, 0;
    @is_first mbarrier.init.shared::cta.b64 [$0], 1;
    @is_first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], bytes;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;
}""")
# Thread n writes to program n. A barrier of the whole cluster would do too, but it waits for all stores and empties L1.
_SEND_AND_WAIT = tl.constexpr("""{
    .reg .b32 thread, blocks, block, slot, theirs;
    .reg .b64 pair;
    .reg .pred sends, is_full;
    mov.u32 thread, %tid.x;
    mov.u32 blocks, %cluster_nctarank;
    mov.u32 block, %cluster_ctarank;
    mov.b64 pair, {$2, $3};
    setp.lt.u32 sends, thread, blocks;
    @sends mapa.shared::cluster.u32 theirs, $1, thread;
    @sends mad.lo.u32 slot, block, 8, theirs;
    @sends st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [slot + 8], pair, [theirs];
    WAIT:
    mbarrier.try_wait.parity.shared::cta.b64 is_full, [$1], 0;
    @!is_full bra WAIT;
    add.u32 $0, $1, 8;
}""")
_READ = tl.constexpr("ld.volatile.shared.v2.f32 {$0, $1}, [$2];")


@functools.cache
def largest_cluster(device: torch.device) -> int:
    """The most programs that a cluster may have. Only a whole GPU is sure to have room for more than 8."""
    if device.type != "cuda" or not IS_KNOWN_RELEASE or torch.cuda.get_device_capability(device)[0] != 9:
        return 1
    return 16 if multiprocessors(device) >= 128 else 8


class InClusters:
    """Stands for a kernel in `launch`, whose grid then counts clusters. The kernel's constants must fix their size."""

    def __init__(self, kernel: Any, size: int) -> None:
        self._kernel, self._size, self.fn = kernel, size, kernel.fn

    def __getitem__(self, grid: tuple[int, int]) -> Any:
        return functools.partial(self._run, grid)

    def _run(self, grid: tuple[int, int], *arguments: Any, **options: Any) -> Any:
        compiled = self._kernel.warmup(*arguments, grid=grid, **options)
        if compiled is not None:
            warps, _, shared = compiled.packed_metadata
            compiled.packed_metadata = (warps, self._size, shared)
        return self._kernel[grid](*arguments, **options)


@triton.jit
def open_mailbox() -> tl.tensor:
    """Its address, once every program of the cluster has one. A kernel has one mailbox, for one use."""
    return tl.inline_asm_elementwise(_OPEN, "=r", [], tl.int32, False, 1)


@triton.jit
def gather(mailbox: tl.tensor, first: tl.tensor, second: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Given two fp32 numbers by each program of the cluster, gives all the first and all the second."""
    slots = tl.inline_asm_elementwise(_SEND_AND_WAIT, "=r,r,f,f", [mailbox, first, second], tl.int32, False, 1)
    at = slots + 8 * tl.arange(0, SIZE)
    firsts, seconds = tl.inline_asm_elementwise(_READ, "=f,=f,r", [at], (tl.float32, tl.float32), False, 1)
    return firsts, seconds
