"""Cross-entropy with one read of the logits in each pass. It changes no input, and never waits for the device.

The forward pass keeps each row's maximum and sum of exponentials, from which the backward pass finds the softmax.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from opbench import Case
from opbench.sdk import refuse_second_derivative
from opbench_triton.activation.softmax import LOWEST, add_powers, join_powers, quick_exp
from opbench_triton.chunks import store_pair
from opbench_triton.launching import is_tracked, launch
from opbench_triton.parts import by_thread
from opbench_triton.tiling import Tiling, ceil_div, check_row_length, clamp, multiprocessors, power_of_two

_BYTES_A_WARP = 1024  # Two loads of 16 bytes a thread.
_BACKWARD_BYTES = 8192  # Enough that the divisions of each program count for little.
_TOTAL_TILE = 4096


@functools.cache
def choose_tiling(vocab: int, itemsize: int, has_few_rows: bool) -> Tiling:
    """The forward kernel's tiling.

    Small programs share a multiprocessor, and one loads while another reduces. Few rows need large programs to fill it.
    """
    is_pipelined = has_few_rows and vocab * itemsize % 16 == 0
    warp_bytes = _BYTES_A_WARP * (2 if is_pipelined else 1)
    warps = clamp(power_of_two(vocab) * itemsize // warp_bytes, 1, 16 if has_few_rows else 4)
    cols = clamp(power_of_two(vocab), 64, warps * warp_bytes // itemsize)
    return Tiling(rows=1, cols=cols, warps=warps, stages=3 if is_pipelined and vocab > 2 * cols else 1)


@triton.jit(do_not_specialize=["ignore_index"])
def row_losses(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    statistics: tl.tensor,
    ignore_index: tl.int64,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """An ignored row is not read. A target outside the vocabulary makes its row's loss and gradient NaN."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    target = tl.load(targets + row)
    if target == ignore_index:
        tl.store(losses + row, 0.0)
    else:
        is_valid = (target >= 0) & (target < VOCAB)
        chosen = tl.load(logits + target, is_valid, other=0.0).to(tl.float32)
        tops, sums = tl.full([THREADS], LOWEST, tl.float32), tl.zeros([THREADS], tl.float32)
        for start in tl.range(0, VOCAB, TILE, num_stages=STAGES):
            col = start + tl.arange(0, TILE)[None, :]
            values = tl.load(logits + col, col < VOCAB, other=-float("inf"))
            tops, sums = add_powers(tops, sums, by_thread(values, THREADS, VOCAB, logits))
        top, total = join_powers(tops, sums)
        total = tl.where(is_valid, total, float("nan"))
        tl.store(losses + row, tl.log(total) - (chosen - top))
        if statistics is not None:
            store_pair(statistics, top, total)


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def add_losses(
    losses: tl.tensor,
    targets: tl.tensor,
    loss: tl.tensor,
    divisor: tl.tensor,
    rows: tl.int64,
    ignore_index: tl.int64,
    MEAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program adds up the rows' losses, in a fixed order."""
    sums, counts = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, rows, TILE):
        row = start + tl.arange(0, TILE)
        sums += tl.load(losses + row, row < rows, other=0.0)
        counts += ((row < rows) & (tl.load(targets + row, row < rows) != ignore_index)).to(tl.int32)
    count = tl.sum(counts.to(tl.float32)) if MEAN else 1.0
    tl.store(loss, tl.sum(sums) / count)
    if divisor is not None:
        tl.store(divisor, count)


@triton.jit(do_not_specialize=["ignore_index"])
def logit_gradients(
    dloss: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    statistics: tl.tensor,
    divisor: tl.tensor,
    dlogits: tl.tensor,
    ignore_index: tl.int64,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """(softmax − one-hot) · dloss. With a `divisor` the rows were added up, and they share one `dloss`."""
    tiles: tl.constexpr = (VOCAB + TILE - 1) // TILE
    row, col = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    # No load waits for another. So an ignored row is read too, with statistics that were never written.
    values = tl.load(logits + row * VOCAB + col, col < VOCAB).to(tl.float32)
    target, top, total = tl.load(targets + row), tl.load(statistics + 2 * row), tl.load(statistics + 2 * row + 1)
    factor = tl.load(dloss + row) if divisor is None else tl.load(dloss) / tl.load(divisor)
    gradient = quick_exp(values - top) * (factor / total) - tl.where(col == target.to(tl.int32), factor, 0.0)
    tl.store(dlogits + row * VOCAB + col, tl.where(target == ignore_index, 0.0, gradient), col < VOCAB)


def _forward(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    statistics: Tensor | None = None,
    divisor: Tensor | None = None,
) -> Tensor:
    rows, vocab = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    tile = choose_tiling(vocab, logits.itemsize, rows < 4 * multiprocessors(logits.device))
    tensors = (logits, target, losses, statistics)
    launch(row_losses, rows, tensors, (ignore_index,), (vocab, tile.cols, 32 * tile.warps, tile.stages), tile.warps)
    if reduction == "none":
        return losses
    loss = losses.new_empty(())
    launch(add_losses, 1, (losses, target, loss, divisor), (rows, ignore_index), (reduction == "mean", _TOTAL_TILE), 16)
    return loss


class _CrossEntropy(torch.autograd.Function):
    """Joins the loss's kernels for autograd."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
        statistics = logits.new_empty(len(logits), 2, dtype=torch.float32)
        divisor = None if reduction == "none" else statistics.new_empty(())
        ctx.ignore_index = ignore_index
        ctx.save_for_backward(logits, target, statistics, divisor)
        return _forward(logits, target, ignore_index, reduction, statistics, divisor)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved = ctx.saved_tensors
        dlogits = torch.empty_like(saved[0])
        rows, vocab = dlogits.shape
        tile = min(_BACKWARD_BYTES // dlogits.itemsize, power_of_two(vocab))
        tensors = (dloss.contiguous(), *saved, dlogits)
        launch(logit_gradients, rows * ceil_div(vocab, tile), tensors, (ctx.ignore_index,), (vocab, tile))
        return dlogits, None, None, None


def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """The op `cross_entropy`, by the Triton kernels."""
    compute: Callable[..., Tensor] = _CrossEntropy.apply if is_tracked(logits) else _forward
    return compute(logits.contiguous(), target.contiguous(), ignore_index, reduction)


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """The op `linear_cross_entropy`. Chunks would save memory, but each must read and add to the weight's gradient."""
    return cross_entropy(functional.linear(x, weight), target, ignore_index, reduction)


def build(case: Case) -> Callable[..., Tensor]:
    """The loss for a case within the kernels' limits."""
    check_row_length(case["vocab"])
    return cross_entropy


def build_linear(case: Case) -> Callable[..., Tensor]:
    """The output layer with that loss."""
    check_row_length(case["vocab"])
    return linear_cross_entropy
