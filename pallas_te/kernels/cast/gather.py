"""The gather kernel: casts rows that it picks from a matrix in any order, at given scales. It dispatches tokens.

The other casts load tiles, but Hopper's TMA cannot gather rows into one. So here each row is one bulk copy, and lies in
shared memory as it does in global memory. The kernel sees a row as a matrix of its blocks, each of which has one scale.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.kernels.cast.store import as_codes
from pallas_te.kernels.groups import take_rows
from pallas_te.kernels.launch import Grid, LoopCost, Refs, Shapes, launch
from pallas_te.kernels.memory import resize, round_up
from pallas_te.kernels.target import Target
from pallas_te.numerics.rounding import Noise, nudge, random_bits
from pallas_te.numerics.scheme import BLOCK_SIZE

_CHUNK = 512  # Four adjacent elements a thread, so that each warp reads and writes contiguous bytes.
_MAX_WIDTH = 8192  # A wider row is cut into segments, which keeps a thread under 128 registers.
_MIN_TILE, _MAX_ROWS = 4096, 8  # Narrow rows share a tile.
_MAX_BLOCKS_PER_SM = 4
# By a block's length: the tiling of a chunk, and which of its dimensions go to warps and to lanes.
_LAYOUTS = {
    128: (((4, 128), (4,)), (-3,), (-2,)),
    32: (((16, 32), (4, 32), (4,)), (-5,), (-3, -2)),
}


class Picks(NamedTuple):
    """The rows to make. The kernel checks no bounds.

    Attributes:
      rows: Int32: the row of the matrix that each is, or -1 for one of zeros.
      multipliers: Float32 `(rows, blocks)`: the scale of each block of the spec's scheme, or of the whole row.
      count: Int32. At most the number of rows. Those from this one on need not be written.
    """

    rows: Any
    multipliers: Any
    count: Any


@functools.partial(jax.jit, static_argnums=(0, 3), inline=True)
def cast(target: Target, x: jax.Array, picks: Picks, spec: CastSpec, noise: Noise | None = None) -> jax.Array:
    """The codes of `x[picks.rows] * picks.multipliers`. `noise` is that of the result."""
    if target.backend == "xla" or not x.size * len(picks.rows):
        return _twin(x, picks, spec, noise)
    count, hidden = len(picks.rows), x.shape[1]
    segments = pl.cdiv(hidden, _MAX_WIDTH)
    width = round_up(pl.cdiv(hidden, segments), BLOCK_SIZE)
    kernel = GatherKernel(count * segments, width, x.dtype, spec, target.sms)
    blocks, length = kernel.blocks, kernel.block_length

    def by_segment(array: jax.Array, columns: int) -> jax.Array:
        return resize(array, (len(array), segments * columns)).reshape(-1, columns)

    def for_each_segment(vector: jax.Array) -> jax.Array:
        return resize(jnp.repeat(vector, segments), (kernel.padded_rows,))

    sources = picks.rows[:, None] * segments + jnp.arange(segments, dtype=jnp.int32)[None]  # Padding stays negative.
    operands = {
        "x": by_segment(x, width).reshape(-1, blocks, length),
        "sources": resize(sources.ravel(), (kernel.padded_rows,)),
        "tiles": round_up(picks.count * segments, kernel.rows_per_tile)[None] // kernel.rows_per_tile,
    }
    if spec.scheme.has_blocks:
        multipliers = by_segment(picks.multipliers, blocks)
        operands["multipliers"] = resize(multipliers, (kernel.padded_rows, kernel.padded_blocks))
    else:
        operands["multipliers"] = for_each_segment(picks.multipliers.ravel())
    if noise is not None:
        words = by_segment(noise.columns[None], width).reshape(segments, blocks, length)
        operands["column_words"] = resize(words, (segments, kernel.padded_blocks, length))
        operands["row_words"] = for_each_segment(noise.rows)
    codes = launch(kernel, target, **operands)["codes"][: count * segments]
    return codes.reshape(count, segments * width)[:, :hidden]


def _twin(x: jax.Array, picks: Picks, spec: CastSpec, noise: Noise | None) -> jax.Array:
    multipliers, is_real = picks.multipliers, picks.rows >= 0
    if spec.scheme.has_blocks:
        multipliers = jnp.repeat(multipliers, spec.scheme.block_length, 1)[:, : x.shape[1]]
    scaled = jnp.where(is_real[:, None], take_rows(x, picks.rows, is_real).astype(jnp.float32) * multipliers, 0)
    return spec.format.encode(nudge(spec.format, spec.rounding, scaled, noise and noise.bits()))


@dataclasses.dataclass(frozen=True)
class GatherKernel:
    """See the module's docstring. It makes `rows` rows, or segments of rows, of `width` elements of `dtype`."""

    rows: int
    width: int
    dtype: np.dtype
    spec: CastSpec
    sms: int

    @property
    def name(self) -> str:
        return f"gather_{self.spec.scheme.name}_cast" if self.spec.scheme.has_blocks else "gather_cast"

    @property
    def block_length(self) -> int:
        return self.spec.scheme.block_length or BLOCK_SIZE

    @property
    def blocks(self) -> int:
        return self.width // self.block_length

    @property
    def padded_blocks(self) -> int:
        """In shared memory, where those past the row's end are neither loaded nor stored."""
        return round_up(self.width, _CHUNK) // self.block_length

    @property
    def rows_per_tile(self) -> int:
        return min(pl.next_power_of_2(pl.cdiv(_MIN_TILE, self.width)), _MAX_ROWS)

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, self.rows_per_tile)

    @property
    def tile_count(self) -> int:
        """How many tiles the grid has, at the most."""
        return self.padded_rows // self.rows_per_tile

    @property
    def _row(self) -> tuple[int, int]:
        return self.padded_blocks, self.block_length

    @property
    def _elements(self) -> int:
        return self.rows_per_tile * self.padded_blocks * self.block_length

    @property
    def _layout(self) -> Any:
        tiles, warp_dims, lane_dims = _LAYOUTS[self.block_length]
        return plgpu.Layout.TILED(plgpu.Tiling(tiles), warp_dims=warp_dims, lane_dims=lane_dims, vector_dim=-1)

    @property
    def ring(self) -> stream.Ring:
        most = 2 if self.spec.is_stochastic else _MAX_BLOCKS_PER_SM  # Noise takes a register an element.
        ring = stream.plan_ring(self._elements * self.dtype.itemsize, self._elements, most)
        assert ring is not None  # The widest float32 row takes 32 KiB.
        return ring

    @property
    def loop_cost(self) -> LoopCost:
        return self.ring.loop_cost(self._elements)

    @property
    def grid(self) -> Grid:
        return Grid(min(self.tile_count, self.sms * self.ring.blocks_per_sm), reduction_bytes=0)

    def outputs(self) -> Shapes:
        return {
            "codes": jax.ShapeDtypeStruct((self.padded_rows, self.blocks, self.block_length), self.spec.format.dtype)
        }

    def scratch(self) -> dict[str, Any]:
        # Left to choose, Mosaic would swizzle these, and a row's copy would no longer be contiguous.
        tile, plain = (self.rows_per_tile, *self._row), (plgpu.TilingTransform((1, self.block_length)),)  # type: ignore[abstract]
        return {
            "x_smem": plgpu.SMEM((self.ring.stages, *tile), self.dtype, transforms=plain),
            "codes_smem": plgpu.SMEM(tile, self.spec.format.dtype, transforms=plain),
            "loaded": plgpu.Barrier(num_arrivals=self.rows_per_tile, num_barriers=self.ring.stages),
        }

    def body(self, refs: Refs) -> None:
        within, blocks = range(self.rows_per_tile), pl.ds(0, self.blocks)

        def fetch(tile: jax.Array, slot: jax.Array) -> None:
            for index, source in enumerate([refs.sources[tile * self.rows_per_tile + index] for index in within]):
                plgpu.copy_gmem_to_smem(
                    refs.x.at[jnp.maximum(source, 0)],
                    refs.x_smem.at[slot, index, blocks],
                    refs.loaded.at[slot],
                    oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                )

        def compute(tile: jax.Array, slot: jax.Array, _: None) -> None:
            rows = [tile * self.rows_per_tile + index for index in within]
            # These come from global memory, so ask for them before waiting.
            given = [(refs.sources[row] >= 0, self._multipliers(refs, row)) for row in rows]
            plgpu.barrier_wait(refs.loaded.at[slot])
            stream.wait_for_flush()
            for index, (is_real, multipliers) in enumerate(given):
                scaled = memory.load(refs.x_smem.at[slot, index], self._layout) * multipliers
                scaled = jnp.where(lax.broadcast(is_real, scaled.shape), scaled, 0.0)
                codes = as_codes(self.spec, scaled, self._bits(refs, rows[index]))
                memory.store(refs.codes_smem.at[index], codes)

        def flush(tile: jax.Array) -> None:
            for index in within:
                plgpu.copy_smem_to_gmem(
                    refs.codes_smem.at[index, blocks], refs.codes.at[tile * self.rows_per_tile + index]
                )

        clusters, stages = self.grid.clusters, self.ring.stages
        stream.stream(refs.tiles[0], clusters, stages, fetch=fetch, compute=compute, flush=flush, carry=lambda: None)

    def _multipliers(self, refs: Refs, row: jax.Array) -> jax.Array:
        if not self.spec.scheme.has_blocks:
            return refs.multipliers[row]
        return memory.spread(memory.load(refs.multipliers.at[row], self._layout.reduce(1)), self._row, 0)

    def _bits(self, refs: Refs, row: jax.Array) -> jax.Array | None:
        if not self.spec.is_stochastic:
            return None
        columns = refs.column_words.at[lax.rem(row, refs.column_words.shape[0])]
        return random_bits(refs.row_words[row], memory.load(columns, self._layout, jnp.int32))
