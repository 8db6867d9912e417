"""The steps that the norms' kernels share."""

import triton
import triton.language as tl


@triton.jit
def like_tile(col: tl.tensor, TILE_ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """`col`, in a form that has for the compiler the shape and alignment of offsets into the matrix.

    Otherwise it spreads the weight and the tile over its threads differently, and converts between them.
    """
    return tl.minimum(tl.program_id(0) + tl.arange(0, TILE_ROWS)[:, None], 0) * COLS + col


@triton.jit
def load_input(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, at: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr
) -> tl.tensor:
    """What is normalised: x, or with a residual their rounded sum, which is also stored in `total`."""
    values = tl.load(x + at, mask, other=0.0, eviction_policy=POLICY if residual is None else "")
    if residual is not None:
        added = values.to(tl.float32) + tl.load(residual + at, mask, other=0.0).to(tl.float32)
        values = added.to(total.dtype.element_ty)
        tl.store(total + at, values, mask)
    return values


@triton.jit
def times_weight(values: tl.tensor, weights: tl.tensor, MODULATED: tl.constexpr) -> tl.tensor:
    """AdaLN's scale is the weight less one."""
    return values * (weights.to(tl.float32) + 1 if MODULATED else weights.to(tl.float32))


@triton.jit
def affine(
    normal: tl.tensor, weight: tl.tensor, bias: tl.tensor, at: tl.tensor, mask: tl.tensor, MODULATED: tl.constexpr
) -> tl.tensor:
    """Applies the weight and the bias, where there are any."""
    if weight is not None:
        normal = times_weight(normal, tl.load(weight + at, mask), MODULATED)
    if bias is not None:
        normal += tl.load(bias + at, mask).to(tl.float32)
    return normal


@triton.jit
def vector_start(row: tl.tensor, sample_rows: tl.tensor, COLS: tl.constexpr, MODULATED: tl.constexpr) -> tl.tensor:
    """Where a row's weight and bias start: with AdaLN, each sample has its own."""
    return row // sample_rows * COLS if MODULATED else 0


@triton.jit
def save_statistics(
    means: tl.tensor, scales: tl.tensor, row: tl.tensor, mean: tl.tensor, scale: tl.tensor, mask: tl.tensor
) -> None:
    """Stores what the backward pass will need, if there is to be one."""
    if means is not None:
        tl.store(means + row, mean, mask)
    if scales is not None:
        tl.store(scales + row, scale, mask)
