"""The MX kernel: one pass over an `Expression` that casts it with a scale for every 32 elements, in both directions.

A quadrant of 64 x 64 holds whole blocks of either direction, so it is cast as soon as it arrives. Blocks that run
over rows are cast from the quadrant's transpose: along a row of a tile, a maximum takes two shuffles and no barrier.
The scales of a macrotile's four quadrants meet in shared memory, where they are packed, four to a 32-bit *word*, as
`tcgen05.mma` reads them.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast.per_block import with_whole_blocks
from pallas_te.kernels.cast.quadrants import QUADRANT_SHAPE, QUADRANTS, Macrotile, QuadrantReader, store_words
from pallas_te.kernels.cast.reader import COLUMNS, LAYOUT, MAX_BLOCKS_PER_SM, ROWS, Reader
from pallas_te.kernels.cast.spec import CastResult, CastSpec, CastSpecs, Noises
from pallas_te.kernels.cast.store import store_codes
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.launch import Grid, LoopCost, Refs, Shapes, launch
from pallas_te.kernels.memory import oriented
from pallas_te.kernels.target import Target
from pallas_te.numerics.formulas import Activation, Identity, Norm
from pallas_te.numerics.microscaling import WIDTH
from pallas_te.numerics.scheme import BLOCK_SIZE


def cast(target: Target, value: Expression, specs: CastSpecs, noise: Noises, column_sums: bool) -> CastResult:
    """`kernels.cast.cast` for MX blocks, which always find their own amaxes."""
    value = with_whole_blocks(target, value, specs)
    kernel = MXKernel(*Reader.describe(value), COLUMNS, specs, column_sums, target.sms)
    out = launch(kernel, target, **kernel.operands(value), **kernel.all_noise_operands(specs, noise))
    codes = []
    for index, spec in enumerate(specs):
        data = kernel.unpadded(out[f"codes{index}"], transposed=spec.transposed)
        codes.append(spec.codes(value, data, kernel.unpadded_words(spec, out[f"words{index}"])))
    sums = kernel.summed_columns(value, out["column_sums"]) if column_sums else None
    return CastResult(tuple(codes), column_sums=sums)


def scaled_with_half_words(spec: CastSpec, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Scales a tile whose blocks run along its rows. Also returns each row's two inverse scales, as half a word."""
    scaled, exponents = [], []
    for start in range(0, COLUMNS, WIDTH):
        block = plgpu.layout_cast(tile[:, start : start + WIDTH], LAYOUT)
        amax = jnp.abs(block).max(axis=1)
        scale = spec.scale(amax)
        scaled.append(block * memory.spread(scale, block.shape, 0))
        # The biased exponents of a power of two and of its inverse add up to 254.
        exponent = 254 - lax.shift_right_logical(lax.bitcast_convert_type(scale, jnp.int32), 23)
        exponents.append(jnp.where(amax < jnp.inf, exponent, 255))
    halves = plgpu.layout_cast(exponents[0] + exponents[1] * 256, LAYOUT.reduce(1))
    return plgpu.layout_cast(jnp.concatenate(scaled, axis=1), LAYOUT), halves


@dataclasses.dataclass(frozen=True)
class MXKernel(QuadrantReader):
    """See the module's docstring. An iteration of its loop casts every part of one quadrant."""

    specs: CastSpecs
    column_sums: bool
    sms: int

    @property
    def name(self) -> str:
        words = [self.formula_name, "mx_cast"]
        if self.column_sums:
            words.append("column_sums")
        return "_".join(filter(None, words))

    @property
    def tile_count(self) -> int:
        """How many macrotiles the grid has. Each covers every part."""
        return self.extents.batch * self.macrotiles_down * self.macrotiles_across

    @property
    def _needs_transpose(self) -> bool:
        return self.column_sums or any(spec.contracts_rows for spec in self.specs)

    @property
    def _computes_twice(self) -> bool:
        """Whether the transpose is computed from transposed loads. Otherwise it passes through shared memory."""
        return isinstance(self.formula, Identity | Norm) and self.matrices[0].dtype.itemsize == 2

    @property
    def _transposes_in_smem(self) -> bool:
        return self._needs_transpose and not self._computes_twice

    @property
    def _copies(self) -> int:
        """How many quadrants of codes an iteration stores."""
        return self.extents.parts * len(self.specs)

    @property
    def _depth(self) -> int:
        """How many iterations' codes have buffers. With one, a short iteration would wait for the last stores."""
        return 2 if self.loads == 1 else 1

    @property
    def _max_blocks_per_sm(self) -> int:
        """As many as registers allow: the loop fills most issue slots, and more warps hide its barriers."""
        if isinstance(self.formula, Identity):
            return 4  # Up to 128 registers a thread.
        to_nearest = all(spec.rounding == "nearest" for spec in self.specs)
        is_light = isinstance(self.formula, Norm) or (isinstance(self.formula, Activation) and to_nearest)
        if is_light:
            return 3  # Up to 168 registers a thread.
        return MAX_BLOCKS_PER_SM

    @property
    def ring(self) -> stream.Ring:
        codes_bytes = self._depth * self._copies * ROWS * COLUMNS
        halves_bytes = self._copies * 2 * BLOCK_SIZE * 4
        transpose_bytes = 4 * ROWS * COLUMNS if self._transposes_in_smem else 0
        ring = stream.plan_ring(self.stage_bytes, codes_bytes + halves_bytes + transpose_bytes, self._max_blocks_per_sm)
        assert ring is not None  # A quadrant of the largest formula takes 48 KiB.
        return ring

    @property
    def loop_cost(self) -> LoopCost:
        return self.ring.loop_cost(self._copies * (ROWS * COLUMNS + ROWS * COLUMNS // WIDTH))

    @property
    def grid(self) -> Grid:
        return Grid(min(self.tile_count, self.sms * self.ring.blocks_per_sm))

    def outputs(self) -> Shapes:
        outputs = {}
        if self.column_sums:
            batch, _, width = self.vectors(contracts_rows=True).shape
            outputs["column_sums"] = jax.ShapeDtypeStruct((batch, self.row_tiles, width), jnp.float32)
        for index, spec in enumerate(self.specs):
            outputs[f"codes{index}"] = self.matrix_output(spec.format.dtype, transposed=spec.transposed)
            outputs[f"words{index}"] = self.words_output(spec)
        return outputs

    def scratch(self) -> dict[str, Any]:
        buffers, parts = self.ring_buffers(self.ring.stages), self.extents.parts
        if self._transposes_in_smem:
            # With rows of 32 bytes, neither the transposed store nor the load needs selects to avoid bank conflicts.
            transforms = plgpu.TilingTransform((8, 8)), plgpu.SwizzleTransform(32)  # type: ignore[abstract]
            buffers["transposed_smem"] = plgpu.SMEM(QUADRANT_SHAPE, jnp.float32, transforms=transforms)
        for index, spec in enumerate(self.specs):
            buffers[f"codes{index}_smem"] = memory.swizzled((self._depth * parts, *QUADRANT_SHAPE), spec.format.dtype)
            # For each part, the low and the high halves of a macrotile's words.
            buffers[f"halves{index}"] = plgpu.SMEM((parts, 2, BLOCK_SIZE), jnp.int32)
        return buffers

    def body(self, refs: Refs) -> None:
        def located(index: jax.Array) -> tuple[Macrotile, jax.Array]:
            return self.locate(lax.div(index, QUADRANTS), 1), lax.rem(index, QUADRANTS)

        stream.stream(
            self.in_use(refs, self.tile_count) * QUADRANTS,
            self.grid.clusters,
            self.ring.stages,
            fetch=lambda index, slot: self.fetch(refs, Macrotile.quadrant(*located(index)), slot),
            compute=lambda index, slot, _: self._cast(refs, *located(index), slot),
            flush=lambda index: self._flush(refs, *located(index)),
            carry=lambda: None,
            consecutive=QUADRANTS,
        )

    def _codes(self, refs: Refs, index: int, quadrant: jax.Array, part: int) -> Any:
        return getattr(refs, f"codes{index}_smem").at[lax.rem(quadrant, self._depth) * self.extents.parts + part]

    def _cast(self, refs: Refs, macrotile: Macrotile, quadrant: jax.Array, slot: jax.Array) -> None:
        position = macrotile.quadrant(quadrant)
        for part, value in enumerate(self.evaluate(refs, position, slot)):
            value = self.without_padding(refs, position, value)
            if part == 0:
                stream.wait_for_flush((self._depth - 1) * self._copies)
            self._encode(refs, macrotile, quadrant, part, value, contracts_rows=False)
            if not self._needs_transpose:
                continue
            if self._computes_twice:
                # The vectors are in L1 by now. Loaded any earlier, Mosaic would merge their loads in the two layouts.
                vectors = self.load_vectors(refs, position, transposed=True)
                (value,) = self.compute(refs, vectors, slot, transposed=True)
                value = self.without_padding(refs, position, value, transposed=True)
            else:
                memory.store_transposed(refs.transposed_smem, value)
                value = plgpu.load(refs.transposed_smem, layout=LAYOUT)
            if self.column_sums:
                _, columns = self.window(position, part)
                memory.store(refs.column_sums.at[macrotile.batch, position.row, columns], value.sum(axis=1))
            self._encode(refs, macrotile, quadrant, part, value, contracts_rows=True)

    def _encode(
        self, refs: Refs, macrotile: Macrotile, quadrant: jax.Array, part: int, tile: jax.Array, contracts_rows: bool
    ) -> None:
        """Makes the casts of one direction, from a tile whose rows run in that direction."""
        free, contracted = oriented(lax.div(quadrant, 2), lax.rem(quadrant, 2), transposed=contracts_rows)
        for index, spec in enumerate(self.specs):
            if spec.contracts_rows != contracts_rows:
                continue
            noise = None
            if spec.is_stochastic:
                noise = self.load_noise(
                    refs, f"codes{index}", macrotile.quadrant(quadrant), part, transposed=contracts_rows
                )
            scaled, halves = scaled_with_half_words(spec, tile)
            buffer = self._codes(refs, index, quadrant, part)
            # A tile whose blocks run over rows is transposed already.
            store_codes(buffer, scaled, spec._replace(transposed=spec.transposed != contracts_rows), noise)
            memory.store(getattr(refs, f"halves{index}").at[part, contracted, pl.ds(free * ROWS, ROWS)], halves)

    def _flush(self, refs: Refs, macrotile: Macrotile, quadrant: jax.Array) -> None:
        for part in range(self.extents.parts):
            for index, spec in enumerate(self.specs):
                window = oriented(*self.window(macrotile.quadrant(quadrant), part), spec.transposed)
                codes = getattr(refs, f"codes{index}").at[macrotile.batch, *window]
                plgpu.copy_smem_to_gmem(self._codes(refs, index, quadrant, part), codes)
        pl.when(quadrant == QUADRANTS - 1)(lambda: self._store_words(refs, macrotile))

    def _store_words(self, refs: Refs, macrotile: Macrotile) -> None:
        for part in range(self.extents.parts):
            for index, spec in enumerate(self.specs):
                place = self.place(macrotile._replace(part=part), spec.contracts_rows)
                words = getattr(refs, f"words{index}").at[macrotile.batch, *place]
                store_words(getattr(refs, f"halves{index}").at[part], words)
