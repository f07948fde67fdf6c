"""What the kernels that work on whole rows share: the thread layout, the copies and the masks.

Here a tile is 1, 4 or 16 whole rows. A warpgroup works through it in *chunks* of 8 elements a thread.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.launch import Grid, LoopCost, Refs
from pallas_te.kernels.memory import resize, round_up
from pallas_te.kernels.target import REGISTERS_PER_SM, WARPGROUP

_PER_THREAD = 8  # Elements in a chunk.
_CHUNK = WARPGROUP * _PER_THREAD
_COPY_ELEMENTS = 8  # A bulk copy moves multiples of 16 bytes.
# A kernel that holds sums for each column in registers spills beyond this many columns.
_MAX_HELD_WIDTH = 8192
_WORKING_REGISTERS = 96
_UNROLLED_CHUNKS = 6
_MAX_BLOCKS_PER_SM = 4

# By the rows in a tile: the tiling, and which of its dimensions go to warps and to lanes. A row gets
# the whole warpgroup, one warp or 16 lanes; the last two reduce by shuffles alone. A thread takes
# 4 adjacent elements, so that in any dtype the lanes served together read 128 contiguous bytes and
# meet no bank conflict. With 8, float32 would conflict two ways.
_LAYOUTS = {
    1: (((1, 512), (128,), (4,)), (-3,), (-2,)),
    4: (((4, 128), (4,)), (-3,), (-2,)),
    16: (((8, 64), (2, 64), (4,)), (-5,), (-3, -2)),
}


@dataclasses.dataclass(frozen=True)
class Rows:
    """`count` rows of `width` elements, and how they are cut into tiles and chunks."""

    count: int
    width: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Rows":
        return cls(math.prod(shape[:-1]), shape[-1])

    @property
    def per_tile(self) -> int:
        """The rows in a tile. Narrow rows share one, so that a tile is never much under 4,096 elements."""
        if self.width <= 256:
            return 16
        if self.width <= 1024:
            return 4
        return 1

    @property
    def chunk_width(self) -> int:
        return _CHUNK // self.per_tile

    @property
    def chunk_shape(self) -> tuple[int, int]:
        return self.per_tile, self.chunk_width

    @property
    def chunks(self) -> range:
        return range(pl.cdiv(self.width, self.chunk_width))

    @property
    def elements_per_thread(self) -> int:
        return len(self.chunks) * _PER_THREAD

    @property
    def fits_registers(self) -> bool:
        """Whether a thread can keep its part of a tile, at no cost in resident blocks."""
        return self.elements_per_thread <= 32

    @property
    def padded_count(self) -> int:
        return round_up(self.count, self.per_tile)

    @property
    def padded_width(self) -> int:
        """The width in global memory: a multiple of 16 bytes, or whole chunks where 16 rows move in one copy."""
        return self.tiled_width if self.per_tile == 16 else round_up(self.width, _COPY_ELEMENTS)

    @property
    def tiled_width(self) -> int:
        """The width in shared memory, where whatever lies past `padded_width` is never written."""
        return len(self.chunks) * self.chunk_width

    @property
    def layout(self) -> Any:
        tiles, warp_dims, lane_dims = _LAYOUTS[self.per_tile]
        return plgpu.Layout.TILED(plgpu.Tiling(tiles), warp_dims=warp_dims, lane_dims=lane_dims, vector_dim=-1)

    def pad(self, *groups: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """Kernel operands from matrices, per-row vectors and per-column vectors."""
        logical = (self.count, self.width), (self.count,), (self.width,)
        padded = (self.padded_count, self.padded_width), (self.padded_count,), (self.padded_width,)
        return {
            name: resize(x.reshape(before), after)
            for group, before, after in zip(groups, logical, padded, strict=True)
            for name, x in group.items()
        }

    def unpad(self, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A matrix or per-row output, in its logical shape."""
        unpadded = (self.count, self.width) if x.ndim == 2 else (self.count,)
        return resize(x, unpadded).reshape(shape)

    def window(self, tile: jax.Array) -> Any:
        return pl.ds(tile * self.per_tile, self.per_tile)

    def columns(self, chunk: int) -> Any:
        return pl.ds(chunk * self.chunk_width, self.chunk_width)

    def zeros(self) -> jax.Array:
        return memory.zeros(self.chunk_shape, self.layout)

    def load_per_row(self, ref: Any, tile: jax.Array) -> jax.Array:
        return memory.load(ref.at[self.window(tile)], self.layout.reduce(1))

    def spread(self, per_row: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """Broadcasts one value a row to a chunk."""
        return {name: lax.broadcast_in_dim(x, self.chunk_shape, (0,)) for name, x in per_row.items()}

    def real_columns(self, chunk: int, x: jax.Array) -> jax.Array:
        """Zeroes what lies past the end of the row."""
        left = self.width - chunk * self.chunk_width
        if left >= self.chunk_width:
            return x
        return jnp.where(memory.iota(self.chunk_shape, 1, self.layout) < left, x, 0.0)

    def real_rows(self, tile: jax.Array, x: jax.Array) -> jax.Array:
        """Zeroes padded rows, which a norm's bias would make non-zero."""
        if self.count == self.padded_count:
            return x
        return jnp.where(memory.iota(self.chunk_shape, 0, self.layout) < self.count - tile * self.per_tile, x, 0.0)

    def means(self, terms: Callable[[int], tuple[jax.Array, ...]]) -> list[jax.Array]:
        """The row means of each of `terms(chunk)`. Threads reduce together once a term, not once a chunk."""
        *whole, last = self.chunks

        def add(chunk: Any, totals: list[jax.Array]) -> list[jax.Array]:
            return [total + term for total, term in zip(totals, terms(chunk), strict=True)]

        totals = [self.real_columns(last, term) for term in terms(last)]
        if self.fits_registers:
            totals = functools.reduce(lambda totals, chunk: add(chunk, totals), whole, totals)
        else:  # Unrolled over a wide row, the compiler would load all of it at once and spill.
            totals = lax.fori_loop(0, len(whole), add, totals, unroll=len(whole) < _UNROLLED_CHUNKS)
        return [total.sum(axis=1) * (1 / self.width) for total in totals]


class Buffer(NamedTuple):
    """One of a row kernel's arrays."""

    name: str
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """Streams rows of `inputs` past resident `vectors`, and streams `result` out."""

    rows: Rows
    inputs: tuple[Buffer, ...]
    vectors: tuple[Buffer, ...]
    result: Buffer | None
    sms: int

    @property
    def held_registers(self) -> int:
        """The registers a thread needs that grow with the width."""
        raise NotImplementedError

    @property
    def _bytes_written(self) -> int:
        return self.rows.per_tile * self.rows.tiled_width * self.result.dtype.itemsize if self.result else 0

    @property
    def loop_cost(self) -> LoopCost:
        return self.ring.loop_cost(self._bytes_written)

    @property
    def _ring(self) -> stream.Ring | None:
        if self.held_registers and self.rows.width > _MAX_HELD_WIDTH:
            return None
        width, elements = self.rows.tiled_width, self.rows.per_tile * self.rows.tiled_width
        other_bytes = self._bytes_written + 4 * _CHUNK + sum(width * dtype.itemsize for _, dtype in self.vectors)
        blocks = REGISTERS_PER_SM // (WARPGROUP * (self.held_registers + _WORKING_REGISTERS))
        stage_bytes = sum(elements * dtype.itemsize for _, dtype in self.inputs)
        return stream.plan_ring(stage_bytes, other_bytes, min(blocks, _MAX_BLOCKS_PER_SM))

    @property
    def fits(self) -> bool:
        return self._ring is not None

    @property
    def ring(self) -> stream.Ring:
        assert self._ring is not None
        return self._ring

    @property
    def tile_count(self) -> int:
        """How many tiles the grid has."""
        return self.rows.padded_count // self.rows.per_tile

    @property
    def grid(self) -> Grid:
        return Grid(min(self.tile_count, self.sms * self.ring.blocks_per_sm))

    def result_shape(self) -> dict[str, jax.ShapeDtypeStruct]:
        shape = self.rows.padded_count, self.rows.padded_width
        return {self.result.name: jax.ShapeDtypeStruct(shape, self.result.dtype)} if self.result else {}

    def scratch(self) -> dict[str, Any]:
        tile, stages = (self.rows.per_tile, self.rows.tiled_width), self.ring.stages
        scratch: dict[str, Any] = {f"{name}_smem": plgpu.SMEM((stages, *tile), dtype) for name, dtype in self.inputs}
        scratch |= {f"{name}_smem": plgpu.SMEM((self.rows.tiled_width,), dtype) for name, dtype in self.vectors}
        scratch["exchange"] = plgpu.SMEM(self.rows.chunk_shape, jnp.float32)
        if self.result:
            scratch["result_smem"] = plgpu.SMEM(tile, self.result.dtype)
        if self.vectors:
            scratch["vectors_loaded"] = plgpu.Barrier(num_arrivals=len(self.vectors))
        copies = len(self.inputs) * (1 if self._contiguous else self.rows.per_tile)
        return scratch | {"loaded": plgpu.Barrier(num_arrivals=copies, num_barriers=stages)}

    @property
    def _contiguous(self) -> bool:
        return self.rows.padded_width == self.rows.tiled_width

    def _copies(self, gmem: Any, smem: Any, tile: jax.Array) -> list[tuple[Any, Any]]:
        """The global and shared refs of each contiguous copy that moves a tile. TMA takes those at any length."""
        if self._contiguous:
            return [(gmem.at[self.rows.window(tile)], smem)]
        columns, count = pl.ds(0, self.rows.padded_width), self.rows.per_tile
        return [(gmem.at[tile * count + row], smem.at[row, columns]) for row in range(count)]

    def run[Carry](
        self, refs: Refs, compute: Callable[[jax.Array, jax.Array, Carry], Carry], carry: Callable[[], Carry]
    ) -> Carry:
        """`stream.stream` with this kernel's copies."""
        copy_in = functools.partial(plgpu.copy_gmem_to_smem, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        for name, _ in self.vectors:
            buffer = getattr(refs, f"{name}_smem").at[pl.ds(0, self.rows.padded_width)]
            copy_in(getattr(refs, name), buffer, refs.vectors_loaded)

        def fetch(tile: jax.Array, slot: jax.Array) -> None:
            for name, _ in self.inputs:
                for gmem, smem in self._copies(getattr(refs, name), getattr(refs, f"{name}_smem").at[slot], tile):
                    copy_in(gmem, smem, refs.loaded.at[slot])

        def start() -> Carry:
            if self.vectors:
                plgpu.barrier_wait(refs.vectors_loaded)
            return carry()

        def flush(tile: jax.Array) -> None:
            if self.result:
                for gmem, smem in self._copies(getattr(refs, self.result.name), refs.result_smem, tile):
                    plgpu.copy_smem_to_gmem(smem, gmem)

        blocks, stages = self.grid.clusters, self.ring.stages
        return stream.stream(self.tile_count, blocks, stages, fetch=fetch, compute=compute, flush=flush, carry=start)

    def read(self, refs: Refs, slot: jax.Array, chunk: int, names: Sequence[str]) -> dict[str, jax.Array]:
        columns, layout = self.rows.columns(chunk), self.rows.layout
        return {name: memory.load(getattr(refs, f"{name}_smem").at[slot, :, columns], layout) for name in names}

    def read_vectors(self, refs: Refs, chunk: int) -> dict[str, jax.Array]:
        rows = self.rows
        return {
            name: lax.broadcast_in_dim(
                memory.load(getattr(refs, f"{name}_smem").at[rows.columns(chunk)], rows.layout.reduce(0)),
                rows.chunk_shape,
                (1,),
            )
            for name, _ in self.vectors
        }

    def write(self, refs: Refs, chunk: int, value: jax.Array) -> None:
        memory.store(refs.result_smem.at[:, self.rows.columns(chunk)], value)

    # Mosaic cannot reduce over a dimension of size 1, so the two reductions over rows, each done
    # once a block, change layout by way of shared memory.

    def block_max(self, refs: Refs, chunk: jax.Array) -> jax.Array:
        memory.store(refs.exchange, chunk)
        return memory.load(refs.exchange, plgpu.Layout.WG_STRIDED(self.rows.chunk_shape, vec_size=4)).max()

    def column_sums(self, refs: Refs, chunk: jax.Array) -> jax.Array:
        memory.store(refs.exchange, chunk)
        layout = self.rows.layout.reduce(0)
        return functools.reduce(
            operator.add, (memory.load(refs.exchange.at[row], layout) for row in range(self.rows.per_tile))
        )
