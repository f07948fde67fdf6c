"""How the block and MX kernels walk a value: in steps of 128 x 128 elements, each loaded as four pieces."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels.cast.reader import COLUMNS, ROWS, Position, Reader
from pallas_te.kernels.cast.spec import CastSpecs, Noises
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.memory import resize
from pallas_te.numerics.scheme import BLOCK_SIZE

PIECES = 4  # Piece `p` lies in half `p // 2` of the step's rows and half `p % 2` of its columns.
PIECE = ROWS, COLUMNS


class Step(NamedTuple):
    """Where a step lies. `row` and `column` count blocks of 128."""

    batch: jax.Array
    row: jax.Array
    column: jax.Array
    part: Any

    def piece(self, index: Any) -> Position:
        return Position(self.batch, 2 * self.row + lax.div(index, 2), 2 * self.column + lax.rem(index, 2))


@dataclasses.dataclass(frozen=True)
class PieceReader(Reader):
    """A `Reader` whose tiles are pieces.

    What a step has for each of its rows or columns, such as scales, goes in *vectors*: arrays
    `(batch, blocks along the contraction, free)`.
    """

    @property
    def span(self) -> tuple[int, int]:
        return BLOCK_SIZE, BLOCK_SIZE

    @property
    def blocks(self) -> tuple[int, int]:
        """How many steps one part has, down and across."""
        return self.tiled_rows // BLOCK_SIZE, self.padded_columns // BLOCK_SIZE

    def locate(self, step: jax.Array, parts: int) -> Step:
        """Where a step lies, if `parts` neighbouring ones cover the parts of the same rows and columns."""
        (down, across), block = self.blocks, lax.div(step, parts)
        band = lax.div(block, across)
        return Step(lax.div(band, down), lax.rem(band, down), lax.rem(block, across), lax.rem(step, parts))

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
        down, across = self.blocks
        shape = (down, parts * self.padded_columns) if contracts_rows else (parts * across, self.tiled_rows)
        return jax.ShapeDtypeStruct((batch, *shape), jnp.float32)

    def place(self, step: Step, contracts_rows: bool) -> tuple[jax.Array, jax.Array]:
        """A step's block in the vectors: along the contraction, and along the free dimension."""
        column = step.part * self.blocks[1] + step.column
        return (step.row, column) if contracts_rows else (column, step.row)

    def unpadded_vectors(self, contracts_rows: bool, x: jax.Array) -> jax.Array:
        """Vectors that the kernel wrote, without their padding."""
        _, rows, parts, columns = self.extents
        if not contracts_rows:
            return resize(x, (*x.shape[:2], rows))
        return resize(x.reshape(*x.shape[:2], parts, -1), (*x.shape[:2], parts, columns))

    def total(self, value: Expression, partial_sums: jax.Array) -> jax.Array:
        """The value's column sums, from vectors of partial ones."""
        sums = resize(partial_sums.sum((0, 1)).reshape(self.extents[2], -1), self.extents[2:])
        return sums.reshape(value.shape[value.dims.batch + value.dims.rows :])
