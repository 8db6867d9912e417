"""What the forward and backward kernels share. Operands are descriptors of [batch, heads, sequence, head_dim]."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
SIZES = ["heads", "group", "band", "tiles", "q_len", "kv_len", "shift"]
"""Arguments whose values must not cause another compilation."""
_HUGE = tl.constexpr(2.0**22)


@triton.jit
def described(operand: tl.tensor_descriptor | tl.tuple) -> tl.tensor_descriptor:
    """Before Hopper a descriptor becomes plain loads, which are wide only if the compiler sees its strides."""
    if isinstance(operand, tl.tensor_descriptor):
        tensor = operand
    else:
        tensor = tl.make_tensor_descriptor(
            operand[0],
            shape=[operand[1], operand[2], operand[3], operand[4]],
            strides=[operand[5], operand[6], operand[7], 1],
            block_shape=[1, 1, operand[8], operand[9]],
        )
    return tensor


@triton.jit
def load_tile(tensor: tl.tensor_descriptor, item: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Whatever lies past the end of the sequence or the head reads as zero."""
    return tensor.load([item, head, row, 0]).reshape(tensor.block_shape[2], tensor.block_shape[3])


@triton.jit
def store_tile(
    tensor: tl.tensor_descriptor, item: tl.tensor, head: tl.tensor, row: tl.tensor, values: tl.tensor
) -> None:
    tensor.store([item, head, row, 0], values.to(tensor.dtype).reshape(tensor.block_shape))


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor | None = None) -> tl.tensor:
    """At the precision of `right`. Three TF32 products keep fp32's accuracy on the tensor cores."""
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3" if right.dtype.is_fp32() else "ieee")


@triton.jit
def place(tiles: tl.tensor, band: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's head, among those of the whole batch, and its tile. See `Operands.band`."""
    first = tl.program_id(0) // (band * tiles) * band
    within = tl.program_id(0) - first * tiles
    width = tl.minimum(band, tl.num_programs(0) // tiles - first)
    return first + within % width, within // width


@triton.jit
def factor_for(peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """What scales a row's scores, given the highest of them once scaled.

    The rounding of a huge peak could overflow its exponential, so it gets a power of two, which scales exactly.
    """
    return tl.where(tl.abs(peak) < _HUGE, scale, tl.exp2(tl.ceil(tl.log2(scale))))


@triton.jit
def keys_of(item: tl.tensor, lengths: tl.tensor | None, kv_len: tl.tensor) -> tl.tensor:
    """How many keys a batch item has."""
    return kv_len if lengths is None else tl.minimum(tl.maximum(tl.load(lengths + item), 0), kv_len)


@triton.jit
def hide(scores: tl.tensor, key: tl.tensor, starts: tl.tensor | None, stops: tl.tensor) -> tl.tensor:
    """Keeps each row's scores for the keys from its start to before its stop. The tile begins at `key`."""
    keys = tl.arange(0, scores.shape[1])[None, :]
    seen = keys < (stops - key)[:, None]
    if starts is not None:
        seen &= keys >= (starts - key)[:, None]
    return tl.where(seen, scores, -float("inf"))
