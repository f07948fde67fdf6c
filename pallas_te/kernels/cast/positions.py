"""A quadrant as the *positions* of `numerics.nvfp4`, laid out so that each thread holds two whole blocks of 16.

A block's amax and its rotation then need no shuffle, and no two threads work out the same scale. Either direction of a
quadrant is read from shared memory into the same layout, so a transpose is only a renaming of registers.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory
from pallas_te.kernels.cast.quadrants import QUADRANT_SHAPE
from pallas_te.kernels.cast.reader import ROWS
from pallas_te.kernels.registers import rearranged
from pallas_te.numerics.nvfp4 import WIDTH, Positions

BLOCKS = ROWS // WIDTH  # Along each side of a quadrant. Each warp takes one along the contraction.
# An entry for each block: by its place along the contraction, by its square across that, and by its row in the square.
SHAPE = BLOCKS, BLOCKS, WIDTH
LAYOUT = plgpu.Layout.TILED(plgpu.Tiling((SHAPE, (2,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1)


def tile_layout(is_k_major: bool, dtype: Any) -> Any:
    """That of a quadrant in which each thread has the blocks that it has in `LAYOUT`."""
    if not is_k_major:
        tiling = plgpu.Tiling((QUADRANT_SHAPE, (WIDTH, 2)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-3,), vector_dim=-1)
    length = 128 // jax.dtypes.itemsize_bits(dtype)  # A thread moves at most 16 bytes at once.
    if length >= WIDTH:
        tiling = plgpu.Tiling((QUADRANT_SHAPE, (2, WIDTH)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4,), vector_dim=-1)
    tiling = plgpu.Tiling((QUADRANT_SHAPE, (2, WIDTH), (length,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-5,), vector_dim=-1)


def load(buffer: Any, contracts_rows: bool) -> list[jax.Array]:
    """The float32 positions of the quadrant in `buffer`, for blocks over its rows or along them."""

    def split(tiles: Sequence[Any]) -> list[Any]:
        (tile,) = tiles
        blocks = (tile if contracts_rows else tile.T).reshape(BLOCKS, WIDTH, BLOCKS, WIDTH)
        return [blocks[:, position] for position in range(WIDTH)]

    layout = tile_layout(not contracts_rows, buffer.dtype)
    return rearranged(split, [memory.load(buffer, layout)], layout, LAYOUT)


def joined(positions: Positions, is_k_major: bool, dtype: Any) -> jax.Array:
    """The quadrant, in the `tile_layout` in which it is to be stored as `dtype`."""

    def join(positions: Sequence[Any]) -> list[Any]:
        tile = positions[0].__array_namespace__().stack(positions, axis=1).reshape(QUADRANT_SHAPE)
        return [tile.T if is_k_major else tile]

    (tile,) = rearranged(join, positions, LAYOUT, tile_layout(is_k_major, dtype))
    return tile


def over_square(reduce: Any, x: jax.Array) -> jax.Array:
    """A `nvfp4.BlockReducer`. A square's rows lie in eight neighbouring lanes."""
    return jax.lax.broadcast_in_dim(reduce(x, axis=2), SHAPE, (0, 1))


def by_warp(amaxes: jax.Array) -> jax.Array:
    """From an amax for each block to `(BLOCKS,)`, which needs no barrier."""
    return amaxes.max(axis=2).max(axis=1)
