"""The NVFP4 kernels: a pass over an `Expression` for its amax before and after the rotation, and one that casts it.

Both walk the quadrants of the MX kernel. A formula's value goes through shared memory in float32, and an array is read
where it landed. From there each direction is loaded as `positions`. The block scales of a macrotile meet in shared
memory, where they are packed into the words that `tcgen05.mma` reads. A word covers a quadrant's 64 terms.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast import positions
from pallas_te.kernels.cast.per_block import with_whole_blocks
from pallas_te.kernels.cast.per_tensor import amaxes_by_group
from pallas_te.kernels.cast.positions import BLOCKS
from pallas_te.kernels.cast.quadrants import QUADRANT_SHAPE, QUADRANTS, Macrotile, QuadrantReader, store_words
from pallas_te.kernels.cast.reader import COLUMNS, LAYOUT, MAX_BLOCKS_PER_SM, ROWS, Position, Reader
from pallas_te.kernels.cast.spec import Amaxes, CastResult, CastSpecs, Noises
from pallas_te.kernels.cast.store import tile_as_codes
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.launch import BLOCK_AXIS, Grid, LoopCost, Refs, Shapes, launch
from pallas_te.kernels.memory import oriented
from pallas_te.kernels.target import Target
from pallas_te.numerics import nvfp4
from pallas_te.numerics.formats import E2M1, E4M3, Format, bytes_of
from pallas_te.numerics.formulas import Identity
from pallas_te.numerics.nvfp4 import WIDTH, Positions, TensorScale
from pallas_te.numerics.scheme import BLOCK_SIZE

_CODES_BYTES = bytes_of(ROWS * COLUMNS, E2M1.dtype)  # A quadrant's.
_AMAXES = "amax", "rotated_amax"


def cast(
    target: Target, value: Expression, specs: CastSpecs, amaxes: Amaxes, noise: Noises, column_sums: bool
) -> CastResult:
    """`kernels.cast.cast` for two-level scales."""
    value = with_whole_blocks(target, value, specs)
    kernel = CastKernel(*Reader.describe(value), COLUMNS, target.sms, specs, column_sums)
    operands = kernel.operands(value) | kernel.all_noise_operands(specs, noise)
    for index, (spec, amax) in enumerate(zip(specs, amaxes, strict=True)):
        assert amax is not None
        if value.groups is None:
            operands[f"amax{index}"] = amax
        else:
            by_band = TensorScale.of(amax[value.groups.band_groups], spec.four_over_six)
            operands[f"tensor_scale{index}"] = jnp.stack(by_band)
    out = launch(kernel, target, **operands)
    codes = []
    for index, (spec, amax) in enumerate(zip(specs, amaxes, strict=True)):
        assert amax is not None
        if value.groups is None:
            tensor_scale_inv = out[f"tensor_scale_inv{index}"].reshape(())
        else:
            tensor_scale_inv = nvfp4.tensor_scale_inv(amax, spec.four_over_six)
        data = kernel.unpadded(out[f"codes{index}"], transposed=spec.transposed)
        codes.append(spec.codes(value, data, kernel.unpadded_words(spec, out[f"words{index}"]), tensor_scale_inv))
    sums = kernel.summed_columns(value, out["column_sums"]) if column_sums else None
    return CastResult(tuple(codes), column_sums=sums)


def measure(target: Target, value: Expression, specs: CastSpecs) -> tuple[jax.Array, ...]:
    """`kernels.cast.measure` for two-level scales. The specs that are rotated have one direction."""
    (contracts_rows,) = {spec.contracts_rows for spec in specs if spec.rotated}
    value = with_whole_blocks(target, value, specs)
    kernel = AmaxKernel(*Reader.describe(value), COLUMNS, target.sms, contracts_rows)
    out = launch(kernel, target, **kernel.operands(value))
    return tuple(from_partials(value, out["rotated_amax" if spec.rotated else "amax"]) for spec in specs)


def from_partials(value: Expression, partials: jax.Array) -> jax.Array:
    """A kernel's amaxes, as `SweepResults` has them. With groups they lie in the order of the rows."""
    return partials.ravel() if value.groups is None else amaxes_by_group(value.groups, partials, None)


@dataclasses.dataclass(frozen=True)
class _BlockReader(QuadrantReader):
    """What both kernels share. An iteration of the loop works on every part of one quadrant."""

    sms: int

    @property
    def tile_count(self) -> int:
        """How many macrotiles the grid has. Each covers every part."""
        return self.extents.batch * self.macrotiles_down * self.macrotiles_across

    @property
    def _stages_value(self) -> bool:
        return not isinstance(self.formula, Identity) or bool(self.unpadded_matrices)

    @property
    def _max_blocks_per_sm(self) -> int:
        """As many as registers allow: the loop is bound by its instructions, and more warps hide its barriers."""
        return 3 if self.loads < 3 else MAX_BLOCKS_PER_SM  # Three have up to 168 registers a thread.

    @property
    def _output_smem_bytes(self) -> int:
        return 0

    @property
    def ring(self) -> stream.Ring:
        staged_bytes = 4 * ROWS * COLUMNS if self._stages_value else 0
        ring = stream.plan_ring(self.stage_bytes, staged_bytes + self._output_smem_bytes, self._max_blocks_per_sm)
        assert ring is not None  # A quadrant of the largest formula takes 48 KiB.
        return ring

    @property
    def grid(self) -> Grid:
        return Grid(min(self.tile_count, self.sms * self.ring.blocks_per_sm))

    def scratch(self) -> dict[str, Any]:
        staged = {"staged": memory.swizzled(QUADRANT_SHAPE, jnp.float32)} if self._stages_value else {}
        return self.ring_buffers(self.ring.stages) | staged

    def _stream(self, refs: Refs, first_carry: Callable[[], Any]) -> Any:
        """Runs `_compute` and `_flush` on this block's quadrants, and returns the last carry."""

        def located(index: jax.Array) -> tuple[Macrotile, jax.Array]:
            return self.locate(lax.div(index, QUADRANTS), 1), lax.rem(index, QUADRANTS)

        return stream.stream(
            self.in_use(refs, self.tile_count) * QUADRANTS,
            self.grid.clusters,
            self.ring.stages,
            fetch=lambda index, slot: self.fetch(refs, Macrotile.quadrant(*located(index)), slot),
            compute=lambda index, slot, carry: self._compute(refs, *located(index), slot, carry),
            flush=lambda index: self._flush(refs, *located(index)),
            carry=first_carry,
            consecutive=QUADRANTS,
        )

    def _compute(self, refs: Refs, macrotile: Macrotile, quadrant: jax.Array, slot: jax.Array, carry: Any) -> Any:
        raise NotImplementedError

    def _flush(self, refs: Refs, macrotile: Macrotile, quadrant: jax.Array) -> None:
        """Starts the stores of any output buffers."""

    def _parts(self, refs: Refs, position: Position, slot: jax.Array) -> Iterator[Any]:
        """Waits for a quadrant, and gives the shared memory that holds each part of its value in turn."""
        if not self._stages_value:
            plgpu.barrier_wait(refs.loaded.at[slot])
            yield refs.x_smem.at[slot]
            return
        for value in self.evaluate(refs, position, slot):
            refs.staged[...] = self.without_padding(refs, position, value)  # A store has a barrier on either side.
            yield refs.staged

    def _rotated(self, blocks: Positions, position: Position, contracts_rows: bool) -> Positions:
        """As `nvfp4.rotate`, which leaves a partial run at the end as it is."""
        size, start = (self.extents.rows, position.row) if contracts_rows else (self.extents.columns, position.column)
        if size % WIDTH == 0:
            return nvfp4.rotated(blocks)
        block = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, positions.SHAPE, 0), positions.LAYOUT)
        is_whole = block < size // WIDTH - start * BLOCKS
        return [jnp.where(is_whole, new, old) for new, old in zip(nvfp4.rotated(blocks), blocks, strict=True)]


@dataclasses.dataclass(frozen=True)
class AmaxKernel(_BlockReader):
    """Writes each warp's two amaxes: at the end or, with groups, for each quadrant."""

    contracts_rows: bool

    @property
    def name(self) -> str:
        return "_".join(filter(None, [self.formula_name, "rotated_amax"]))

    @property
    def loop_cost(self) -> LoopCost:
        return self.ring.loop_cost(0)

    def outputs(self) -> Shapes:
        places = (self.row_tiles, self.column_tiles) if self.grouping else (stream.amax_slots(self.grid.clusters),)
        return dict.fromkeys(_AMAXES, jax.ShapeDtypeStruct((*places, BLOCKS), jnp.float32))

    def body(self, refs: Refs) -> None:
        if self.grouping:
            self._stream(refs, lambda: None)
            return
        for name, amaxes in self._stream(refs, _no_amaxes).items():
            stream.write_amax(getattr(refs, name), self.grid.clusters, positions.by_warp(amaxes))

    def _compute(self, refs: Refs, macrotile: Macrotile, quadrant: jax.Array, slot: jax.Array, carry: Any) -> Any:
        position, amaxes = macrotile.quadrant(quadrant), carry or _no_amaxes()
        for buffer in self._parts(refs, position, slot):
            blocks = positions.load(buffer, self.contracts_rows)
            found = {"amax": blocks, "rotated_amax": self._rotated(blocks, position, self.contracts_rows)}
            amaxes = {name: jnp.maximum(amaxes[name], nvfp4.amax_of(found[name])) for name in _AMAXES}
        if not self.grouping:
            return amaxes
        for name in _AMAXES:
            memory.store(getattr(refs, name).at[position.row, position.column], positions.by_warp(amaxes[name]))
        return None


def _no_amaxes() -> dict[str, jax.Array]:
    return {name: memory.zeros(positions.SHAPE, positions.LAYOUT) for name in _AMAXES}


def _rounded(format: Format, x: jax.Array) -> jax.Array:
    return x.astype(format.dtype).astype(jnp.float32)  # The GPU's conversion saturates.


@dataclasses.dataclass(frozen=True)
class CastKernel(_BlockReader):
    """Makes the codes and block scales of every spec.

    It derives a spec's tensor scale from the partial amaxes in `amax{index}`, which saves several small launches. With
    groups it is given `tensor_scale{index}` instead: each band's `TensorScale`.
    """

    specs: CastSpecs
    column_sums: bool

    @property
    def name(self) -> str:
        words = [self.formula_name, self.specs[0].scheme.name, "cast"]
        if any(spec.rotated for spec in self.specs):
            words.append("rotate")
        if self.column_sums:
            words.append("column_sums")
        return "_".join(filter(None, words))

    @property
    def _max_blocks_per_sm(self) -> int:
        holds_more = self.column_sums or any(spec.is_stochastic for spec in self.specs)
        return MAX_BLOCKS_PER_SM if holds_more and self._stages_value else super()._max_blocks_per_sm

    @property
    def _copies(self) -> int:
        """How many quadrants of codes an iteration stores."""
        return self.extents.parts * len(self.specs)

    @property
    def _output_smem_bytes(self) -> int:
        """Two iterations' codes, so that none waits for the last one's stores, and a macrotile's scales."""
        return self._copies * (2 * _CODES_BYTES + 4 * BLOCK_SIZE * BLOCK_SIZE // WIDTH)

    @property
    def loop_cost(self) -> LoopCost:
        return self.ring.loop_cost(self._copies * (_CODES_BYTES + ROWS * COLUMNS // WIDTH))

    def outputs(self) -> Shapes:
        outputs = {}
        if self.column_sums:
            batch, _, width = self.vectors(contracts_rows=True).shape
            outputs["column_sums"] = jax.ShapeDtypeStruct((batch, self.row_tiles, width), jnp.float32)
        for index, spec in enumerate(self.specs):
            outputs[f"codes{index}"] = self.matrix_output(E2M1.dtype, transposed=spec.transposed)
            outputs[f"words{index}"] = self.words_output(spec)
            if not self.grouping:
                outputs[f"tensor_scale_inv{index}"] = jax.ShapeDtypeStruct((1,), jnp.float32)
        return outputs

    def scratch(self) -> dict[str, Any]:
        buffers, parts = super().scratch(), self.extents.parts
        for_codes = memory.swizzled if memory.CAN_WAIVE_STORE_PROOF else plgpu.SMEM
        for index in range(len(self.specs)):
            buffers[f"codes{index}_smem"] = for_codes((2 * parts, *QUADRANT_SHAPE), E2M1.dtype)
            # By part, by a macrotile's word along the contraction, by the word's byte, and by row.
            buffers[f"bytes{index}"] = plgpu.SMEM((parts, 2, BLOCKS, BLOCK_SIZE // WIDTH, WIDTH), jnp.int32)
        return buffers

    def _codes(self, refs: Refs, index: int, quadrant: jax.Array, part: int) -> Any:
        return getattr(refs, f"codes{index}_smem").at[lax.rem(quadrant, 2) * self.extents.parts + part]

    def body(self, refs: Refs) -> None:
        indices = range(len(self.specs))
        self._stream(refs, lambda: None if self.grouping else [self._derive_scale(refs, index) for index in indices])

    def _derive_scale(self, refs: Refs, index: int) -> TensorScale:
        amax = stream.read_amax(getattr(refs, f"amax{index}"))
        copies = memory.zeros((8,), LAYOUT.reduce(0)) + amax  # Mosaic cannot take a scalar's bits.
        scale = TensorScale(*(x.max(axis=0) for x in TensorScale.of(copies, self.specs[index].four_over_six)))

        @pl.when(lax.axis_index(BLOCK_AXIS) == 0)
        def _() -> None:
            getattr(refs, f"tensor_scale_inv{index}")[0] = scale.inverse_or_nan(amax)

        return scale

    def _compute(self, refs: Refs, macrotile: Macrotile, quadrant: jax.Array, slot: jax.Array, carry: Any) -> Any:
        position, tensor_scales = macrotile.quadrant(quadrant), carry
        if self.grouping:  # These come from global memory, so ask for them before waiting.
            band, _ = self.band(position)
            by_band = (getattr(refs, f"tensor_scale{index}") for index in range(len(self.specs)))
            tensor_scales = [TensorScale(scales[0, band], scales[1, band]) for scales in by_band]
        for part, buffer in enumerate(self._parts(refs, position, slot)):
            if part == 0:
                stream.wait_for_flush(self._copies)
            if self.column_sums:
                _, columns = self.window(position, part)
                sums = memory.load(buffer, positions.tile_layout(False, buffer.dtype)).sum(axis=0)
                memory.store(refs.column_sums.at[macrotile.batch, position.row, columns], sums)
            for index, tensor_scale in enumerate(tensor_scales):
                self._encode(refs, index, tensor_scale, macrotile, quadrant, part, buffer)
        return carry

    def _encode(
        self, refs: Refs, index: int, tensor: TensorScale, macrotile: Macrotile, quadrant: Any, part: int, buffer: Any
    ) -> None:
        """Makes one spec's codes and scales of the quadrant in `buffer`."""
        spec, position = self.specs[index], macrotile.quadrant(quadrant)
        is_k_major, noise = spec.transposed == spec.contracts_rows, None
        if spec.is_stochastic:
            layout = positions.tile_layout(is_k_major, E2M1.dtype)
            noise = self.load_noise(refs, f"codes{index}", position, part, transposed=spec.transposed, layout=layout)
        blocks: Positions = positions.load(buffer, spec.contracts_rows)
        if spec.rotated:
            blocks = self._rotated(blocks, position, spec.contracts_rows)
        over_block = positions.over_square if spec.scheme.is_2d else lambda _, x: x
        scales, multipliers = nvfp4.block_scales(blocks, tensor, spec.four_over_six, _rounded, over_block)
        tile = positions.joined([x * multipliers for x in blocks], is_k_major, E2M1.dtype)
        memory.store(self._codes(refs, index, quadrant, part), tile_as_codes(spec, tile, noise))

        free, contracted = oriented(lax.div(quadrant, 2), lax.rem(quadrant, 2), transposed=spec.contracts_rows)
        scale_bytes = lax.bitcast_convert_type(scales.astype(E4M3.dtype), jnp.uint8)
        memory.store(getattr(refs, f"bytes{index}").at[part, contracted, :, pl.ds(free * BLOCKS, BLOCKS)], scale_bytes)

    def _flush(self, refs: Refs, macrotile: Macrotile, quadrant: jax.Array) -> None:
        for part in range(self.extents.parts):
            for index, spec in enumerate(self.specs):
                window = oriented(*self.window(macrotile.quadrant(quadrant), part), spec.transposed)
                codes = getattr(refs, f"codes{index}").at[macrotile.batch, *window]
                plgpu.copy_smem_to_gmem(self._codes(refs, index, quadrant, part), codes)
        pl.when(quadrant == QUADRANTS - 1)(functools.partial(self._store_words, refs, macrotile))

    def _store_words(self, refs: Refs, macrotile: Macrotile) -> None:
        for part in range(self.extents.parts):
            for index, spec in enumerate(self.specs):
                along, across = self.place(macrotile._replace(part=part), spec.contracts_rows)
                for word in range(2):
                    words = getattr(refs, f"words{index}").at[macrotile.batch, 2 * along + word, across]
                    store_words(getattr(refs, f"bytes{index}").at[part, word], words)
