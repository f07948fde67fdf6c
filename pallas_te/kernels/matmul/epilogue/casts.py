"""The casts of a fused epilogue: from each part of a float32 quadrant to codes and scales in global memory.

Blocks always run along the rows of the quadrant that is given, so those over a value's rows come transposed.

Only Hopper's kernel makes blocks with float32 scales. Its two consumers hold the upper and the lower half of a block
over rows, and `exchanged` completes when both have written their halves' maxima. Only Blackwell's kernel makes MX
blocks, and there a consumer holds a whole macrotile.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast import mx
from pallas_te.kernels.cast.quadrants import QUADRANT_SHAPE, Macrotile, QuadrantReader, store_words
from pallas_te.kernels.cast.reader import COLUMNS, LAYOUT, ROWS, Position
from pallas_te.kernels.cast.spec import CastSpecs
from pallas_te.kernels.cast.store import store_codes
from pallas_te.kernels.launch import Refs
from pallas_te.kernels.memory import oriented
from pallas_te.numerics import scaling
from pallas_te.numerics.scheme import BLOCK_SIZE

type Parts = Sequence[jax.Array]

_HALVES = BLOCK_SIZE // ROWS  # The quadrants along one side of a macrotile.


def row_amaxes_of(parts: Parts) -> list[jax.Array]:
    """For each part of a quadrant, the amax of each row."""
    return [jnp.abs(part).max(axis=1) for part in parts]


@dataclasses.dataclass(frozen=True)
class EpilogueCasts:
    """See the module's docstring. All `specs` have one format and one scheme, and a method's `index` picks one."""

    value: QuadrantReader
    specs: CastSpecs
    consumers: int

    @property
    def _parts(self) -> int:
        return self.value.extents.parts

    @property
    def _exchanges_maxima(self) -> bool:
        return any(spec.scheme.needs_promotion and spec.contracts_rows for spec in self.specs)

    def outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        outputs = {}
        for index, spec in enumerate(self.specs):
            outputs[f"codes{index}"] = self.value.matrix_output(spec.format.dtype, transposed=spec.transposed)
            if spec.scheme.is_packed:
                outputs[f"scale_inv{index}"] = self.value.words_output(spec)
            elif spec.scheme.has_blocks:
                outputs[f"scale_inv{index}"] = self.value.vectors(spec.contracts_rows)
        return outputs

    def buffers(self) -> dict[str, Any]:
        count, buffers = self.consumers * self._parts, {}
        if self.specs:
            buffers["codes_smem"] = memory.swizzled((count, *QUADRANT_SHAPE), self.specs[0].format.dtype)
        for index, spec in enumerate(self.specs):
            if spec.scheme.is_packed:
                buffers[f"half_words{index}"] = plgpu.SMEM((count, _HALVES, BLOCK_SIZE), jnp.int32)
        if self._exchanges_maxima:  # Strips take these in turn, so that one barrier a strip is enough.
            buffers["maxima"] = plgpu.SMEM((2, count, COLUMNS), jnp.float32)
        return buffers

    def barriers(self) -> dict[str, Any]:
        return {"exchanged": plgpu.Barrier(num_arrivals=self.consumers)} if self._exchanges_maxima else {}

    def store(
        self, refs: Refs, consumer: Any, index: int, position: Position, parts: Parts, row_scales: Parts | None = None
    ) -> None:
        """Rounds and stores a quadrant that is scaled already, or that is to be scaled by `row_scales`."""
        if row_scales is not None:
            parts = [x * memory.spread(scale, QUADRANT_SHAPE, 0) for x, scale in zip(parts, row_scales, strict=True)]
        spec = self.specs[index]
        buffers = [refs.codes_smem.at[consumer * self._parts + part] for part in range(self._parts)]
        stream.wait_for_flush()
        for buffer, scaled in zip(buffers, parts, strict=True):
            store_codes(buffer, scaled, spec if spec.scheme.is_global else spec._replace(transposed=False), None)
        plgpu.commit_smem()
        for part, buffer in enumerate(buffers):
            window = oriented(*self.value.window(position, part), spec.transposed)
            plgpu.copy_smem_to_gmem(buffer, getattr(refs, f"codes{index}").at[0, *window])

    def cast_row_blocks(
        self, refs: Refs, consumer: Any, index: int, position: Position, parts: Parts, amaxes: Parts
    ) -> None:
        """`amaxes` are those of the whole blocks. Both of a block's quadrants store the same scales."""
        scales = list(map(self.specs[index].scale, amaxes))
        rows, _ = self.value.window(position)
        for part, (scale, amax) in enumerate(zip(scales, amaxes, strict=True)):
            block, _ = self.value.place(_macrotile(position, part), contracts_rows=False)
            memory.store(getattr(refs, f"scale_inv{index}").at[0, block, rows], scaling.invert(scale, amax))
        self.store(refs, consumer, index, position, parts, scales)

    def cast_column_blocks(
        self, refs: Refs, consumer: Any, index: int, position: Position, transposes: Parts, turn: Any
    ) -> None:
        """Both consumers call this for the same strip, with a `turn` that alternates between 0 and 1."""
        for part, amax in enumerate(row_amaxes_of(transposes)):
            memory.store(refs.maxima.at[turn, consumer * self._parts + part], amax)
        plgpu.barrier_arrive(refs.exchanged)
        plgpu.barrier_wait(refs.exchanged)
        scales = []
        for part in range(self._parts):
            halves = (refs.maxima.at[turn, each * self._parts + part] for each in range(self.consumers))
            amax = jnp.maximum(*(memory.load(half, LAYOUT.reduce(1)) for half in halves))
            scales.append(self.specs[index].scale(amax))
            _, columns = self.value.window(position, part)
            vector = getattr(refs, f"scale_inv{index}").at[0, _macrotile(position, part).row, columns]
            pl.when(consumer == 0)(functools.partial(memory.store, vector, scaling.invert(scales[-1], amax)))
        self.store(refs, consumer, index, position, transposes, scales)

    def cast_mx(self, refs: Refs, consumer: Any, index: int, position: Position, parts: Parts) -> None:
        """Stores a quadrant's codes, and keeps its scales for `store_mx_words`."""
        spec, scaled = self.specs[index], []
        within = lax.rem(position.row, _HALVES), lax.rem(position.column, _HALVES)
        free, contracted = oriented(*within, transposed=spec.contracts_rows)
        for part, tile in enumerate(parts):
            values, half_words = mx.scaled_with_half_words(spec, tile)
            buffer = getattr(refs, f"half_words{index}").at[consumer * self._parts + part]
            memory.store(buffer.at[contracted, pl.ds(free * ROWS, ROWS)], half_words)
            scaled.append(values)
        self.store(refs, consumer, index, position, scaled)

    def store_mx_words(self, refs: Refs, consumer: Any, position: Position) -> None:
        """After `cast_mx` of all four quadrants of the macrotile that `position` lies in."""
        for index, spec in enumerate(self.specs):
            for part in range(self._parts):
                place = self.value.place(_macrotile(position, part), spec.contracts_rows)
                half_words = getattr(refs, f"half_words{index}").at[consumer * self._parts + part]
                store_words(half_words, getattr(refs, f"scale_inv{index}").at[0, *place])


def _macrotile(quadrant: Position, part: int) -> Macrotile:
    return Macrotile(quadrant.batch, lax.div(quadrant.row, _HALVES), lax.div(quadrant.column, _HALVES), part)
