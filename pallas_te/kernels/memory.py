"""Padding, shared-memory layouts and register loads that the kernels share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

# A swizzled TMA copy moves groups of 8 rows, so a matrix's rows are padded to a multiple.
TMA_ROWS = 8
# jax 0.11 insists that a store to swizzled memory has no bank conflicts. Of other stores it asks no proof.
CAN_WAIVE_STORE_PROOF = hasattr(plgpu, "store")


def round_up[Size: (int, jax.Array)](size: Size, multiple: int) -> Size:
    """The least multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def resize(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Pads with zeros, or cuts, the end of each dimension. Free when `x` has that shape."""
    kept = tuple(map(min, x.shape, shape))
    if kept != x.shape:
        x = lax.slice(x, (0,) * x.ndim, kept)
    if kept != tuple(shape):
        x = jnp.pad(x, [(0, new - old) for old, new in zip(kept, shape, strict=True)])
    return x


def oriented[T](rows: T, columns: T, transposed: bool) -> tuple[T, T]:
    """A tile's sizes or slices, in the order in which a plain or a transposed array has them."""
    return (columns, rows) if transposed else (rows, columns)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, tma_rows: int = TMA_ROWS) -> Any:
    """Shared memory that TMA, `wgmma` and register loads all reach without bank conflicts.

    A copy into it has to start on a multiple of `tma_rows` in global memory. `wgmma` needs the default.
    """
    bits = jax.dtypes.itemsize_bits(dtype)
    swizzle = min(128, shape[-1] * bits // 8)
    tiling = plgpu.TilingTransform((tma_rows, 8 * swizzle // bits))  # type: ignore[abstract]
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzling))


def load(ref: Any, layout: Any, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Loads as `dtype`, without Mosaic's proof that the access pattern is the ideal one."""
    return plgpu.load(ref, layout=layout, optimized=False).astype(dtype)


def store(ref: Any, value: jax.Array) -> None:
    """Stores in `ref`'s dtype, also without Mosaic's proof."""
    value = value.astype(ref.dtype)
    if CAN_WAIVE_STORE_PROOF:
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def store_transposed(ref: Any, value: jax.Array) -> None:
    """Stores the transpose of a tile of 32-bit values in swizzled shared memory."""
    # One shuffle gives each thread two neighbours in a column instead of two in a row.
    paired = plgpu.layout_cast(plgpu.layout_cast(value, plgpu.Layout.WGMMA), plgpu.Layout.WGMMA_TRANSPOSED)
    ref.transpose((1, 0))[...] = paired.astype(ref.dtype)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Broadcasts a vector that runs along `axis` of a tile."""
    return lax.broadcast_in_dim(vector, shape, (axis,))


def iota(shape: tuple[int, int], axis: int, layout: Any) -> jax.Array:
    """Each element's index along `axis`."""
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def zeros(shape: tuple[int, ...], layout: Any) -> jax.Array:
    """A float32 accumulator."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)
