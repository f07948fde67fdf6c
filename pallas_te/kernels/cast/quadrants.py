"""How the block, MX and NVFP4 kernels walk a value: in *macrotiles* of 128 x 128, each loaded as four *quadrants*."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory
from pallas_te.kernels.cast.reader import COLUMNS, ROWS, Position, Reader
from pallas_te.kernels.cast.spec import CastSpec, CastSpecs, Noises
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.memory import resize
from pallas_te.numerics import microscaling
from pallas_te.numerics.scheme import BLOCK_SIZE

QUADRANTS = 4  # Quadrant `q` lies in half `q // 2` of a macrotile's rows and half `q % 2` of its columns.
QUADRANT_SHAPE = ROWS, COLUMNS
_INTERLEAVED = 32, 4  # The scale words of a macrotile's 128 rows, as they are stored.


def store_words(pieces: Any, words: Any) -> None:
    """Each thread joins the `pieces` of one row's word, lowest first, and stores it in its interleaved place."""
    count, *rows = pieces.shape
    layout = plgpu.Layout.WG_STRIDED(tuple(rows), vec_size=1)
    low, *higher = (memory.load(pieces.at[piece], layout, jnp.int32) for piece in range(count))
    shifted = (piece * 2 ** (32 // count * place) for place, piece in enumerate(higher, 1))
    memory.store(words.transpose((1, 0)), functools.reduce(operator.add, shifted, low).reshape(_INTERLEAVED[::-1]))


class Macrotile(NamedTuple):
    """Where a macrotile lies. `row` and `column` count macrotiles."""

    batch: jax.Array
    row: jax.Array
    column: jax.Array
    part: Any

    def quadrant(self, index: Any) -> Position:
        return Position(self.batch, 2 * self.row + lax.div(index, 2), 2 * self.column + lax.rem(index, 2))


@dataclasses.dataclass(frozen=True)
class QuadrantReader(Reader):
    """A `Reader` whose tiles are quadrants.

    What a macrotile has for each of its rows or columns, such as scales, goes in *vectors*: arrays
    `(batch, blocks along the contraction, free)`.
    """

    @property
    def span(self) -> tuple[int, int]:
        return BLOCK_SIZE, BLOCK_SIZE

    @property
    def macrotiles_down(self) -> int:
        return self.tiled_rows // BLOCK_SIZE

    @property
    def macrotiles_across(self) -> int:
        """In one part."""
        return self.padded_columns // BLOCK_SIZE

    def locate(self, index: jax.Array, parts: int) -> Macrotile:
        """Where macrotile `index` lies, if `parts` consecutive indices cover the parts of the same rows and columns."""
        down, across = self.macrotiles_down, self.macrotiles_across
        place = lax.div(index, parts)
        band = lax.div(place, across)
        return Macrotile(lax.div(band, down), lax.rem(band, down), lax.rem(place, across), lax.rem(index, parts))

    def all_noise_operands(self, specs: CastSpecs, noise: Noises) -> dict[str, jax.Array]:
        """`noise_operands` for each output `codes{index}` that is rounded stochastically."""
        operands: dict[str, jax.Array] = {}
        for index, spec in enumerate(specs):
            if spec.is_stochastic:
                operands |= self.noise_operands(f"codes{index}", noise[index])
        return operands

    def vectors(self, contracts_rows: bool) -> jax.ShapeDtypeStruct:
        """The shape of the vectors for a sum over rows, or over columns."""
        batch, _, parts, _ = self.extents
        down, across = self.macrotiles_down, self.macrotiles_across
        shape = (down, parts * self.padded_columns) if contracts_rows else (parts * across, self.tiled_rows)
        return jax.ShapeDtypeStruct((batch, *shape), jnp.float32)

    def place(self, macrotile: Macrotile, contracts_rows: bool) -> tuple[jax.Array, jax.Array]:
        """A macrotile's block in the vectors: along the contraction, and along the free dimension."""
        column = macrotile.part * self.macrotiles_across + macrotile.column
        return (macrotile.row, column) if contracts_rows else (column, macrotile.row)

    def unpadded_vectors(self, contracts_rows: bool, x: jax.Array) -> jax.Array:
        """Vectors that the kernel wrote, without their padding."""
        _, rows, parts, columns = self.extents
        if not contracts_rows:
            return resize(x, (*x.shape[:2], rows))
        return resize(x.reshape(*x.shape[:2], parts, -1), (*x.shape[:2], parts, columns))

    def words_output(self, spec: CastSpec) -> jax.ShapeDtypeStruct:
        """The shape in which `store_words` fills the packed scales of `spec`."""
        batch, macrotiles, free = self.vectors(spec.contracts_rows).shape
        shape = batch, macrotiles * BLOCK_SIZE // spec.scheme.span, free // BLOCK_SIZE, *_INTERLEAVED
        return jax.ShapeDtypeStruct(shape, microscaling.WORD)

    def unpadded_words(self, spec: CastSpec, words: jax.Array) -> jax.Array:
        """The words that the kernel wrote, without the padding, in `microscaling`'s layout."""
        _, rows, parts, columns = self.extents
        k, free = (rows, columns) if spec.contracts_rows else (parts * columns, rows)
        words = lax.collapse(words[:, : -(-k // spec.scheme.span)], 2)
        if free % microscaling.ROWS == 0:
            return words
        plain = self.unpadded_vectors(spec.contracts_rows, microscaling.interleaved(words, 1, undo=True))
        return microscaling.interleaved(plain, plain.ndim - 2)

    def summed_columns(self, value: Expression, partial_sums: jax.Array) -> jax.Array:
        """The value's column sums, from vectors of partial sums."""
        _, _, parts, columns = self.extents
        sums = resize(partial_sums.sum((0, 1)).reshape(parts, -1), (parts, columns))
        return sums.reshape(value.shape[value.dims.batch + value.dims.rows :])
