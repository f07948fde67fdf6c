"""What the kernels that work on tiles share: how an `Expression` is padded, loaded and computed."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory
from pallas_te.kernels.expression import Expression, Extents
from pallas_te.kernels.groups import BAND, Groups, Unpadded
from pallas_te.kernels.heads import SOURCES, HeadLayout, Heads
from pallas_te.kernels.launch import Refs
from pallas_te.kernels.memory import TMA_ROWS, oriented, resize, round_up
from pallas_te.numerics.formats import bytes_of
from pallas_te.numerics.formulas import Formula
from pallas_te.numerics.rounding import Noise

ROWS = 64  # One warpgroup's register layout covers 64 rows.
COLUMNS = 64  # The narrowest tile.
LAYOUT = plgpu.Layout.WGMMA
# Mosaic cannot cap a kernel's registers, and two blocks of 128 threads fit an SM however many
# they take. One block computes while the other waits at a barrier.
MAX_BLOCKS_PER_SM = 2


class Matrix(NamedTuple):
    """One of an expression's matrices."""

    name: str
    dtype: np.dtype
    parts: int | None


type Names = tuple[str, ...]


class Grouping(NamedTuple):
    """What a kernel needs to know of an expression that has groups.

    Attributes:
      unpadded: The matrices that are `Unpadded`.
      per_block: The names of the expression's `per_block`.
      block_length: The expression's.
    """

    unpadded: Names
    per_block: Names
    block_length: int


class Position(NamedTuple):
    """Where a tile lies, counted in tiles."""

    batch: jax.Array
    row: jax.Array
    column: jax.Array


@dataclasses.dataclass(frozen=True)
class Reader:
    """Computes tiles of `ROWS` by `tile_columns` of an expression, from a ring of TMA loads."""

    formula: Formula
    matrices: tuple[Matrix, ...]
    per_row: Names
    per_column: Names
    extents: Extents
    heads: tuple[tuple[str, HeadLayout], ...]  # The matrices that are `Heads`.
    grouping: Grouping | None
    tile_columns: int

    @staticmethod
    def describe(value: Expression) -> tuple[Formula, tuple[Matrix, ...], Names, Names, Extents, Any, Any]:
        """Every field of a `Reader` for `value`, except `tile_columns`."""
        matrices = tuple(Matrix(name, x.dtype, value.parts_of(name)) for name, x in value.matrices.items())
        heads = tuple((name, x.layout) for name, x in value.matrices.items() if isinstance(x, Heads))
        unpadded = tuple(name for name, x in value.matrices.items() if isinstance(x, Unpadded))
        grouping = None if value.groups is None else Grouping(unpadded, tuple(value.per_block), value.block_length)
        return value.formula, matrices, tuple(value.per_row), tuple(value.per_column), value.extents, heads, grouping

    @property
    def formula_name(self) -> str:
        """How a kernel's name starts."""
        words = "grouped" if self.grouping else "", "pad" if self.unpadded_matrices else "", self.formula.name
        return "_".join(filter(None, words))

    @property
    def unpadded_matrices(self) -> Names:
        return self.grouping.unpadded if self.grouping else ()

    def in_use(self, refs: Refs, count: int) -> Any:
        """How many of `count` tiles, which go through the rows in order, lie before the unused bands."""
        if self.grouping is None:
            return count
        return lax.div(refs.used_rows[0], BAND) * (count // (self.extents.rows // BAND))

    def band(self, position: Position) -> tuple[jax.Array, jax.Array]:
        """A tile's band, and its first row within that."""
        return lax.div(position.row, BAND // ROWS), lax.rem(position.row, BAND // ROWS) * ROWS

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that the value is padded to multiples of."""
        return ROWS, self.tile_columns

    @property
    def padded_rows(self) -> int:
        """The rows of a matrix in global memory. TMA reads zeros beyond them."""
        return round_up(self.extents.rows, TMA_ROWS)

    @property
    def tiled_rows(self) -> int:
        span_rows, _ = self.span
        return round_up(self.extents.rows, span_rows)

    @property
    def padded_columns(self) -> int:
        _, span_columns = self.span
        return round_up(self.extents.columns, span_columns)

    @property
    def row_tiles(self) -> int:
        return self.tiled_rows // ROWS

    @property
    def column_tiles(self) -> int:
        return self.padded_columns // self.tile_columns

    @property
    def loads(self) -> int:
        """How many copies fill a slot."""
        return sum(matrix.parts or 1 for matrix in self.matrices)

    @property
    def stage_bytes(self) -> int:
        return sum(bytes_of((parts or 1) * ROWS * self.tile_columns, dtype) for _, dtype, parts in self.matrices)

    def operands(self, value: Expression) -> dict[str, jax.Array]:
        """The expression's arrays, flattened and padded."""
        batch, rows, _, columns = self.extents
        operands = {}
        for name, x in value.matrices.items():
            if isinstance(x, Heads):  # Heads are made of whole tiles, so only their rows need padding.
                for source in SOURCES:
                    array = getattr(x, source).reshape(batch, rows, -1)
                    operands[f"{name}_{source}"] = resize(array, (batch, self.padded_rows, array.shape[2]))
                continue
            if isinstance(x, Unpadded):  # Mosaic drops the index of a dimension that one tile covers.
                operands[name] = resize(x.x, (max(len(x.x), BAND), self.padded_columns))[None]
                continue
            x = x.reshape(batch, rows, -1, columns)
            x = resize(x, (batch, self.padded_rows, x.shape[2], self.padded_columns))
            operands[name] = x.reshape(batch, self.padded_rows, -1)
        for name, x in value.per_row.items():
            operands[name] = resize(x.reshape(batch, rows), (batch, self.tiled_rows))
        for name, x in value.per_column.items():
            operands[name] = resize(x.ravel(), (self.padded_columns,))
        for name, x in value.per_block.items():
            operands[name] = resize(x, (pl.cdiv(self.padded_columns, value.block_length), rows))
        return operands if value.groups is None else operands | self._tables(value.groups)

    def _tables(self, groups: Groups) -> dict[str, jax.Array]:
        tables = {"used_rows": groups.used_rows[None]}
        if self.unpadded_matrices:
            tables |= {"band_sources": groups.band_sources, "band_sizes": groups.band_sizes}
        return tables

    def noise_operands(self, name: str, noise: Noise | None) -> dict[str, jax.Array]:
        """The random words for the output `name`, flattened and padded as the value is."""
        assert noise is not None
        batch, rows, parts, columns = self.extents
        return {
            f"{name}_row_words": resize(noise.rows.reshape(batch, rows), (batch, self.tiled_rows)),
            f"{name}_column_words": resize(noise.columns.reshape(parts, columns), (parts, self.padded_columns)).ravel(),
        }

    def load_noise(
        self, refs: Refs, name: str, position: Position, part: Any, *, transposed: bool = False, layout: Any = LAYOUT
    ) -> Noise:
        """A tile's share of `noise_operands`, or its transpose's, straight from global memory."""
        rows, columns = self.window(position, part)
        row_words = getattr(refs, f"{name}_row_words").at[position.batch, rows]
        column_words = getattr(refs, f"{name}_column_words").at[columns]
        first, second = oriented(row_words, column_words, transposed)
        return Noise(memory.load(first, layout.reduce(1), jnp.int32), memory.load(second, layout.reduce(0), jnp.int32))

    def unpadded(self, x: jax.Array, *, transposed: bool = False) -> jax.Array:
        """An output as `(batch, rows, parts, columns)`, or with the rows last."""
        batch, rows, parts, columns = self.extents
        if transposed:
            return resize(x.reshape(batch, parts, self.padded_columns, -1), (batch, parts, columns, rows))
        return resize(x.reshape(batch, self.padded_rows, parts, -1), self.extents)

    def matrix_output(self, dtype: np.dtype, *, transposed: bool = False) -> jax.ShapeDtypeStruct:
        """The padded shape in which a kernel writes a matrix."""
        batch, width = self.extents.batch, self.extents.parts * self.padded_columns
        shape = (batch, width, self.tiled_rows) if transposed else (batch, self.padded_rows, width)
        return jax.ShapeDtypeStruct(shape, dtype)

    def ring_buffers(self, stages: int) -> dict[str, Any]:
        """The ring's shared memory and barriers."""
        buffers = {}
        for name, dtype, parts in self.matrices:
            tma_rows = 1 if name in self.unpadded_matrices else TMA_ROWS  # A group may start on any row.
            buffers[f"{name}_smem"] = memory.swizzled((stages * (parts or 1), ROWS, self.tile_columns), dtype, tma_rows)
        return buffers | {"loaded": plgpu.Barrier(num_arrivals=self.loads, num_barriers=stages)}

    def window(self, position: Position, part: Any = 0) -> tuple[Any, Any]:
        """A tile's rows and columns."""
        column = part * self.column_tiles + position.column
        return pl.ds(position.row * ROWS, ROWS), pl.ds(column * self.tile_columns, self.tile_columns)

    def fetch(self, refs: Refs, position: Position, slot: jax.Array) -> None:
        """Starts a tile's loads."""
        for name, _, parts in self.matrices:
            for part in range(parts or 1):
                buffer = getattr(refs, f"{name}_smem").at[slot * (parts or 1) + part]
                self._fetch_part(refs, name, position, part, buffer, refs.loaded.at[slot])

    def _fetch_part(self, refs: Refs, name: str, position: Position, part: int, buffer: Any, barrier: Any) -> None:
        rows, columns = self.window(position, part)
        if name in self.unpadded_matrices:
            band, offset = self.band(position)
            # A tile that is all padding may lie past the last row.
            rows = pl.ds(jnp.minimum(refs.band_sources[band] + offset, getattr(refs, name).shape[1] - 1), ROWS)

        def copy(operand: str, column: Any) -> None:
            source = getattr(refs, operand).at[position.batch, rows, pl.ds(column, self.tile_columns)]
            plgpu.copy_gmem_to_smem(source, buffer, barrier)

        if layout := dict(self.heads).get(name):
            # Mosaic has to know that the copy starts on a tile's edge.
            layout.locate(
                columns.start,
                lambda source, column: copy(f"{name}_{source}", pl.multiple_of(column, self.tile_columns)),
            )
        else:
            copy(name, columns.start)

    def evaluate(self, refs: Refs, position: Position, slot: jax.Array) -> tuple[jax.Array, ...]:
        """Waits for a tile's loads, and returns each part of its float32 value."""
        vectors = self.load_vectors(refs, position)  # They come from global memory, so ask for them before waiting.
        plgpu.barrier_wait(refs.loaded.at[slot])
        return self.compute(refs, vectors, slot)

    def load_vectors(self, refs: Refs, position: Position, *, transposed: bool = False) -> dict[str, jax.Array]:
        """The formula's vectors, spread over a tile or its transpose."""
        rows, columns = self.window(position)
        tile = oriented(ROWS, self.tile_columns, transposed)
        row_axis, column_axis = oriented(0, 1, transposed)

        def spread(ref: Any, axis: int) -> jax.Array:
            return memory.spread(memory.load(ref, LAYOUT.reduce(1 - axis)), tile, axis)

        vectors = {name: spread(getattr(refs, name).at[position.batch, rows], row_axis) for name in self.per_row}
        vectors |= {name: spread(getattr(refs, name).at[columns], column_axis) for name in self.per_column}
        if self.grouping is None:
            return vectors
        length = self.grouping.block_length
        for name in self.grouping.per_block:
            for offset in range(0, self.tile_columns, length):
                block = spread(getattr(refs, name).at[lax.div(columns.start + offset, length), rows], row_axis)
                is_earlier = memory.iota(tile, column_axis, LAYOUT) < offset
                vectors[name] = jnp.where(is_earlier, vectors[name], block) if offset else block
        return vectors

    def compute(
        self, refs: Refs, vectors: dict[str, jax.Array], slot: jax.Array, *, transposed: bool = False
    ) -> tuple[jax.Array, ...]:
        """Each part of the float32 value of a tile that has arrived. Only 16-bit matrices load transposed."""
        loaded = {}
        for name, _, count in self.matrices:
            buffers = [getattr(refs, f"{name}_smem").at[slot * (count or 1) + part] for part in range(count or 1)]
            buffers = [buffer.transpose((1, 0)) if transposed else buffer for buffer in buffers]
            loaded[name] = [plgpu.load(buffer, layout=LAYOUT).astype(jnp.float32) for buffer in buffers]
        return self.apply(loaded, **vectors)

    def apply(self, loaded: dict[str, list[jax.Array]], **vectors: jax.Array) -> tuple[jax.Array, ...]:
        """Each part of the formula's value, given a tile of each part of each matrix."""
        values: dict[str, Any] = dict(vectors)
        for name, _, count in self.matrices:
            parts = tuple(part.astype(jnp.float32) for part in loaded[name])
            values[name] = parts if count else parts[0]
        value = self.formula(**values)
        return value if isinstance(value, tuple) else (value,)

    def without_padding(
        self, refs: Refs, position: Position, value: jax.Array, *, transposed: bool = False
    ) -> jax.Array:
        """Zeroes a tile's padding. TMA reads it as zeros, but a vector operand can turn a zero into anything."""
        tile = oriented(ROWS, self.tile_columns, transposed)
        row_axis, column_axis = oriented(0, 1, transposed)
        if self.unpadded_matrices:  # Here the padding is the next group's rows.
            band, offset = self.band(position)
            value = jnp.where(memory.iota(tile, row_axis, LAYOUT) < refs.band_sizes[band] - offset, value, 0.0)
        if not (self.per_row or self.per_column):
            return value
        span_rows, span_columns = self.span
        if self.extents.rows % span_rows:
            row = memory.iota(tile, row_axis, LAYOUT)
            value = jnp.where(row < self.extents.rows - position.row * ROWS, value, 0.0)
        if self.extents.columns % span_columns:
            column = memory.iota(tile, column_axis, LAYOUT)
            value = jnp.where(column < self.extents.columns - position.column * self.tile_columns, value, 0.0)
        return value
