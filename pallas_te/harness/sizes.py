"""The dtypes and shapes on which `check` tries a variant. Unless they are whole, shapes end in the middle of a tile."""

import dataclasses
from typing import NamedTuple

import numpy as np

from pallas_te.kernels.memory import round_up
from pallas_te.numerics.formats import WIDE_DTYPES
from pallas_te.numerics.scheme import BLOCK_SIZE
from pallas_te.numerics.tiling import Shape

BF16, F16, F32 = WIDE_DTYPES


class Shapes(NamedTuple):
    """A `small` shape suits the interpreter. On a `large` one, every block goes round its ring many times."""

    small: Shape
    large: Shape

    def small_batched(self) -> "Shapes":
        return Shapes((2, *self.small), self.large)

    def batched(self) -> "Shapes":
        return Shapes((2, *self.small), (2, *self.large))

    def with_whole_blocks(self) -> "Shapes":
        """With the columns rounded up to a multiple of 128."""
        return Shapes(*((rows, round_up(columns, BLOCK_SIZE)) for rows, columns in self))


TILES = Shapes((70, 100), (16390, 4100))
# These end far into a block. A block of a few values may have only small ones, and magnify a formula's float32 noise.
BLOCKS = Shapes((198, 228), (16454, 4196))
FEW_BLOCKS = Shapes(TILES.small, BLOCKS.large)
# The words of MX scales stay interleaved only along a multiple of 128.
WHOLE = Shapes((128, 256), (16512, 4224))
LARGE_ELEMENTS = TILES.large[0] * TILES.large[1]


@dataclasses.dataclass(frozen=True)
class CheckSizes:
    """Pairs of a dtype and a shape, for the interpreter and for a GPU. `check` takes the last of an essential kind."""

    interpreted: tuple[tuple[np.dtype, Shape], ...] = ()
    on_gpu: tuple[tuple[np.dtype, Shape], ...] = ()

    def __add__(self, other: "CheckSizes") -> "CheckSizes":
        return CheckSizes(self.interpreted + other.interpreted, self.on_gpu + other.on_gpu)

    def gpu_only(self) -> "CheckSizes":
        return CheckSizes(on_gpu=self.on_gpu)

    def taken(self, on_gpu: bool) -> tuple[tuple[np.dtype, Shape], ...]:
        return self.on_gpu if on_gpu else self.interpreted


def dtype_in_turn(turn: int) -> np.dtype:
    """Spreads the dtypes over variants, so that each variant need not take them all."""
    return WIDE_DTYPES[turn % len(WIDE_DTYPES)]


def once(dtype: np.dtype, shapes: Shapes) -> CheckSizes:
    """The small shape in the interpreter, and the large one on a GPU."""
    return CheckSizes(((dtype, shapes.small),), ((dtype, shapes.large),))


def all_dtypes(dtype: np.dtype, shapes: Shapes) -> CheckSizes:
    """`once`, and on a GPU also the small shape in every dtype."""
    return CheckSizes(on_gpu=tuple((each, shapes.small) for each in WIDE_DTYPES)) + once(dtype, shapes)
