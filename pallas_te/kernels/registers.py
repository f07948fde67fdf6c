"""`rearranged`: gives the registers of an array another shape, which Mosaic does only for a few layouts of its own."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_te.kernels.target import WARPGROUP

# Only moves elements, and does so with methods that NumPy's arrays and JAX's share. Its results have one shape.
type Move = Callable[[Sequence[Any]], Sequence[Any]]


def rearranged(move: Move, arrays: Sequence[jax.Array], source: Any, result: Any) -> list[jax.Array]:
    """`move(arrays)`, from the tiled layout `source` to `result`, with no instruction.

    Raises `ValueError`, while the kernel is traced, unless each element stays in its thread.
    """
    shape, dtype = arrays[0].shape, arrays[0].dtype
    numbers = np.arange(len(arrays) * math.prod(shape)).reshape(len(arrays), *shape)
    moved = move(list(numbers))
    held, wanted = by_thread(numbers, source), by_thread(moved, result)
    places = {number: place for place, number in enumerate(held[0])}
    order = tuple(places.get(number, 0) for number in wanted[0])
    if not np.array_equal(held[:, order], wanted):
        raise ValueError(f"{move.__name__} would move elements between threads, from layout {source} to {result}.")
    result_types = [plgpu.ShapeDtypeStruct(x.shape, dtype, layout=result) for x in moved]
    renaming = Renaming(move, order, moved[0].shape, result.to_mgpu())
    return plgpu.inline_mgpu(arg_types=(source,) * len(arrays), return_type=result_types)(renaming)(*arrays)


def by_thread(arrays: Any, layout: Any) -> np.ndarray:
    """`(threads, elements)`: what each thread holds of these arrays, in the order of its registers."""
    layout, held = layout.to_mgpu(), []
    for x in map(np.ascontiguousarray, arrays):
        tiles = np.lib.stride_tricks.as_strided(
            x, layout.tiling.tile_shape(x.shape), layout.tiling.tile_strides(x.strides)
        )
        threads = *layout.warp_dims, *layout.lane_dims
        tiles = np.moveaxis(tiles, (*threads, layout.vector_dim), (*range(len(threads)), -1))
        held.append(tiles.reshape(WARPGROUP, -1))
    return np.concatenate(held, axis=1)


@dataclasses.dataclass(frozen=True)
class Renaming:
    """What Mosaic runs for `rearranged`. The interpreter, which has no registers, runs `move`.

    Attributes:
      move: What it stands for.
      order: For each element that a thread has of the results, which of its elements of the arguments that is.
      shape: That of each result.
      layout: Mosaic's, of the results.
    """

    move: Move
    order: tuple[int, ...]
    shape: tuple[int, ...]
    layout: Any

    def __call__(self, _: Any, *arrays: Any) -> list[Any]:
        elements = [
            vector.extract(register, [], [index])
            for x in arrays
            for register in x.registers.flat
            for index in range(x.layout.vector_length)
        ]
        register_type = ir.VectorType.get((self.layout.vector_length,), arrays[0].mlir_dtype)
        indices = np.reshape(self.order, (-1, self.layout.vector_length))
        registers = np.empty(len(indices), object)
        registers[:] = [vector.from_elements(register_type, [elements[index] for index in own]) for own in indices]
        return [
            mgpu.FragmentedArray(_registers=own, _layout=self.layout, _is_signed=arrays[0].is_signed)
            for own in registers.reshape(-1, *self.layout.registers_shape(self.shape))
        ]
