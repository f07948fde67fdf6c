"""The block kernel: one pass over an `Expression` that casts it with row or block scales, in both directions.

A macrotile covers 128 x 128 elements, which hold whole blocks of either direction. It passes through the ring as four
quadrants of 64 x 64, which stay in registers until their amaxes are known.

A row is longer than a macrotile, and a block may continue on another device. In those two cases `measure` finds the
amaxes in a pass of its own, and `cast` is given them.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast import per_tensor
from pallas_te.kernels.cast.quadrants import QUADRANT_SHAPE, QUADRANTS, Macrotile, QuadrantReader
from pallas_te.kernels.cast.reader import COLUMNS, LAYOUT, MAX_BLOCKS_PER_SM, ROWS, Reader
from pallas_te.kernels.cast.spec import Amaxes, CastResult, CastSpec, CastSpecs, Noises
from pallas_te.kernels.cast.store import store_codes
from pallas_te.kernels.expression import Dims, Expression, SweepRequest
from pallas_te.kernels.launch import Grid, LoopCost, Refs, Shapes, launch
from pallas_te.kernels.memory import oriented, resize
from pallas_te.kernels.target import Target
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import INT8
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.scheme import BLOCK_SIZE


def measure(target: Target, value: Expression, specs: CastSpecs) -> tuple[jax.Array, ...]:
    """`kernels.cast.measure`."""
    value = with_whole_blocks(target, value, specs)
    given = (False,) * len(specs)
    kernel = BlockKernel(
        *Reader.describe(value), COLUMNS, specs, given, writes_codes=False, column_sums=False, sms=target.sms
    )
    out = launch(kernel, target, **kernel.operands(value))
    amaxes = []
    for index, spec in enumerate(specs):
        amax = kernel.unpadded_vectors(spec.contracts_rows, out[f"amax{index}"])
        if spec.scheme.is_per_row:
            amax = scaling.amax_of(amax, axis=1)
        amaxes.append(amax.reshape(spec.tiling(value).scale_shape(value.shape)))
    return tuple(amaxes)


def cast(
    target: Target, value: Expression, specs: CastSpecs, amaxes: Amaxes, noise: Noises, column_sums: bool
) -> CastResult:
    """`kernels.cast.cast` for rows, and for blocks with float32 scales."""
    value = with_whole_blocks(target, value, specs)
    if _squares_would_spill(value, specs, amaxes, column_sums):
        found = measure(target, value, specs)
        amaxes = tuple(own if amax is None else amax for own, amax in zip(found, amaxes, strict=True))
    scales = {index: specs[index].scale(amax) for index, amax in enumerate(amaxes) if amax is not None}
    given = tuple(amax is not None for amax in amaxes)
    kernel = BlockKernel(
        *Reader.describe(value), COLUMNS, specs, given, writes_codes=True, column_sums=column_sums, sms=target.sms
    )
    vectors = {f"scale{index}": kernel.padded_vectors(specs[index], scale) for index, scale in scales.items()}
    vectors |= kernel.all_noise_operands(specs, noise)
    out = launch(kernel, target, **kernel.operands(value), **vectors)

    codes = []
    for index, (spec, amax) in enumerate(zip(specs, amaxes, strict=True)):
        data = kernel.unpadded(out[f"codes{index}"], transposed=spec.transposed)
        if amax is None:
            scale_inv = kernel.unpadded_vectors(spec.contracts_rows, out[f"scale_inv{index}"])
        else:
            scale_inv = scaling.invert(scales[index], amax)
        codes.append(spec.codes(value, data, scale_inv))
    sums = kernel.summed_columns(value, out["column_sums"]) if column_sums else None
    return CastResult(tuple(codes), column_sums=sums)


def _squares_would_spill(value: Expression, specs: CastSpecs, amaxes: Amaxes, column_sums: bool) -> bool:
    """A square that finds its own amax leaves no registers for anything else. The presets' FP8 weights fit."""
    if not any(spec.scheme.is_2d and amax is None for spec, amax in zip(specs, amaxes, strict=True)):
        return False
    has_costly_codes = any(spec.is_stochastic or spec.format.dtype == INT8 for spec in specs)
    return has_costly_codes or value.array is None or column_sums or len({spec.scheme for spec in specs}) > 1


def with_whole_blocks(target: Target, value: Expression, specs: CastSpecs) -> Expression:
    """A block that runs from one part into the next spans two macrotiles, so such a value is written out first."""
    _, _, parts, columns = value.extents
    along_columns = any(spec.scheme.is_2d or (spec.scheme.has_blocks and not spec.contracts_rows) for spec in specs)
    if parts == 1 or columns % BLOCK_SIZE == 0 or not along_columns:
        return value
    wide = per_tensor.sweep(target, value, SweepRequest(wide=jnp.dtype(jnp.float32))).wide
    return Expression.of(wide, Dims(value.dims.batch, value.dims.rows, value.dims.columns + 1), value.groups)


def _halves(contracts_rows: bool) -> tuple[tuple[int, int], ...]:
    """For each half of a macrotile's free dimension, the two quadrants that its blocks run through."""
    return ((0, 2), (1, 3)) if contracts_rows else ((0, 1), (2, 3))


class _Quadrant(NamedTuple):
    """A quadrant's float32 value. For the specs whose scales are given, by index: the scales, and any noise loaded."""

    value: jax.Array
    scales: dict[int, jax.Array]
    noise: dict[int, Noise | None]


@dataclasses.dataclass(frozen=True)
class BlockKernel(QuadrantReader):
    """See the module's docstring. Without `writes_codes` it writes only amaxes.

    Each part of a value has macrotiles of its own, since registers hold only one part. Those macrotiles are neighbours
    in the grid, so the inputs that both parts read come from DRAM once and then from L2.

    `given` says, for each spec, whether its scales are an operand.
    """

    specs: CastSpecs
    given: tuple[bool, ...]
    writes_codes: bool
    column_sums: bool
    sms: int

    @property
    def name(self) -> str:
        kind = "row" if all(spec.scheme.is_per_row for spec in self.specs) else "block"
        words = [self.formula_name, kind, "cast" if self.writes_codes else "amax"]
        if self.column_sums:
            words.append("column_sums")
        return "_".join(filter(None, words))

    @property
    def tile_count(self) -> int:
        """How many macrotiles the grid has."""
        return self.extents.batch * self.extents.parts * self.macrotiles_down * self.macrotiles_across

    @property
    def _bytes_written(self) -> int:
        return len(self.specs) * BLOCK_SIZE * BLOCK_SIZE if self.writes_codes else 0

    @property
    def _reduction_bytes(self) -> int:
        """With 8 KiB, warps combine a half's columns in one round of barriers. Three inputs need the room more."""
        return 8192 if self.loads < 3 else 4096

    @property
    def _parks(self) -> bool:
        """Whether quadrant 1, which is held longest, waits in shared memory. Otherwise several inputs would spill."""
        down_columns = (spec.contracts_rows and not given for spec, given in zip(self.specs, self.given, strict=True))
        return self.writes_codes and self.loads > 1 and (self.column_sums or any(down_columns))

    @property
    def ring(self) -> stream.Ring:
        parked_bytes = 4 * ROWS * COLUMNS if self._parks else 0
        other_bytes = self._bytes_written + self._reduction_bytes + parked_bytes
        ring = stream.plan_ring(self.stage_bytes, other_bytes, MAX_BLOCKS_PER_SM)
        assert ring is not None  # A quadrant of the largest formula takes 48 KiB.
        return ring

    @property
    def loop_cost(self) -> LoopCost:
        per_load = self.ring.loop_cost(self._bytes_written * self.extents.parts // QUADRANTS)
        return LoopCost(per_load.bytes_in_flight, per_load.bytes_moved * QUADRANTS / self.extents.parts)

    @property
    def grid(self) -> Grid:
        return Grid(min(self.tile_count, self.sms * self.ring.blocks_per_sm), reduction_bytes=self._reduction_bytes)

    def padded_vectors(self, spec: CastSpec, scales: jax.Array) -> jax.Array:
        """Scales in `Tiling`'s layout, as the kernel reads them. Rows have one vector for all blocks."""
        batch, rows, parts, columns = self.extents
        if not spec.contracts_rows:
            scales = scales.reshape(batch, -1, rows)
            return resize(scales, (*scales.shape[:2], self.tiled_rows))
        scales = scales.reshape(batch, -1, parts, columns)
        return resize(scales, (*scales.shape[:3], self.padded_columns)).reshape(*scales.shape[:2], -1)

    def outputs(self) -> Shapes:
        outputs = {"column_sums": self.vectors(contracts_rows=True)} if self.column_sums else {}
        for index, spec in enumerate(self.specs):
            if self.writes_codes:
                outputs[f"codes{index}"] = self.matrix_output(spec.format.dtype, transposed=spec.transposed)
            if not self.given[index]:
                name = "scale_inv" if self.writes_codes else "amax"
                outputs[f"{name}{index}"] = self.vectors(spec.contracts_rows)
        return outputs

    def scratch(self) -> dict[str, Any]:
        buffers = {
            f"codes{index}_smem": memory.swizzled((QUADRANTS, *QUADRANT_SHAPE), spec.format.dtype)
            for index, spec in enumerate(self.specs)
            if self.writes_codes
        }
        if self._parks:
            buffers["parked"] = memory.swizzled(QUADRANT_SHAPE, jnp.float32)
        return buffers | self.ring_buffers(self.ring.stages)

    def body(self, refs: Refs) -> None:
        stream.stream_quadrants(
            self.in_use(refs, self.tile_count),
            QUADRANTS,
            self.grid.clusters,
            self.ring.stages,
            fetch=lambda index, quadrant, slot: self.fetch(refs, self._macrotile(index).quadrant(quadrant), slot),
            read=lambda index, quadrant, slot: self._read(refs, self._macrotile(index), quadrant, slot),
            compute=lambda index, quadrants: self._finish_blocks(refs, self._macrotile(index), quadrants),
            flush=lambda index: self._flush(refs, self._macrotile(index)),
        )

    def _macrotile(self, index: jax.Array) -> Macrotile:
        return self.locate(index, self.extents.parts)

    def _read(self, refs: Refs, macrotile: Macrotile, quadrant: int, slot: jax.Array) -> _Quadrant:
        position = macrotile.quadrant(quadrant)
        scales, noise = {}, {}
        for index, spec in enumerate(self.specs):
            if self.given[index]:  # Scales come straight from global memory, so ask for them before waiting.
                half = quadrant % 2 if spec.contracts_rows else quadrant // 2
                vector = self._half(getattr(refs, f"scale{index}"), macrotile, spec.contracts_rows, half)
                scales[index] = memory.load(vector, LAYOUT.reduce(0 if spec.contracts_rows else 1))
                if self.loads < 3:  # Three inputs leave no registers to hold the noise meanwhile.
                    noise[index] = self._noise(refs, macrotile, index, quadrant)
        value, *others = self.evaluate(refs, position, slot)
        for part, other in enumerate(others, 1):
            value = jnp.where(lax.broadcast(macrotile.part, QUADRANT_SHAPE) == part, other, value)
        # Left alone, the compiler puts the formula off and holds all its inputs instead.
        return _Quadrant(lax.optimization_barrier(self.without_padding(refs, position, value)), scales, noise)

    def _noise(self, refs: Refs, macrotile: Macrotile, index: int, quadrant: int) -> Noise | None:
        if not self.specs[index].is_stochastic:
            return None
        return self.load_noise(refs, f"codes{index}", macrotile.quadrant(quadrant), macrotile.part)

    def _half(self, ref: Any, macrotile: Macrotile, contracts_rows: bool, half: int) -> Any:
        """The 64 entries of a vector that belong to one half of the macrotile's free dimension."""
        along: Any
        along, free = self.place(macrotile, contracts_rows)
        if ref.shape[1] == 1:  # Row scales have one vector for all blocks.
            along = 0
        return ref.at[macrotile.batch, along, pl.ds(free * BLOCK_SIZE + half * ROWS, ROWS)]

    def _finish_blocks(self, refs: Refs, macrotile: Macrotile, so_far: list[_Quadrant]) -> None:
        """After each quadrant loads, casts every 1 x 128 block that is now complete, which frees its registers.

        Only 128 x 128 blocks need all four quadrants at once.
        """
        newest = len(so_far) - 1
        quadrants = [quadrant.value for quadrant in so_far]

        def half_amax(contracts_rows: bool, half: int) -> jax.Array:
            first, second = (jnp.abs(quadrants[index]) for index in _halves(contracts_rows)[half])
            return jnp.maximum(first, second).max(axis=0 if contracts_rows else 1)

        @functools.cache
        def square_amax() -> jax.Array:
            amax = jnp.maximum(half_amax(False, 0), half_amax(False, 1)).max(axis=0)
            return memory.zeros((ROWS,), LAYOUT.reduce(1)) + amax

        if self._parks and newest == 1:
            refs.parked[...] = quadrants[1]
        if self._parks and newest == 3:
            quadrants[1] = plgpu.load(refs.parked, layout=LAYOUT)
        first_to_store = 0 if any(self.given) else 1  # A block that finds its own amax needs two quadrants.
        if self.writes_codes and newest == first_to_store:
            stream.wait_for_flush()
        for half, (first, last) in enumerate(_halves(contracts_rows=True)):
            if self.column_sums and last == newest:
                sums = self._half(refs.column_sums, macrotile, True, half)
                memory.store(sums, (quadrants[first] + quadrants[last]).sum(axis=0))
        for index, spec in enumerate(self.specs):
            if self.given[index]:
                scale = memory.spread(so_far[-1].scales[index], QUADRANT_SHAPE, 1 if spec.contracts_rows else 0)
                noise = so_far[-1].noise.get(index) or self._noise(refs, macrotile, index, newest)
                self._encode(refs, index, newest, quadrants[newest] * scale, noise)
                continue
            # A square's scale is the same everywhere, so it may as well be held as one scale a row.
            is_square = spec.scheme.is_2d
            for half, pair in enumerate(_halves(spec.contracts_rows)):
                last_needed = QUADRANTS - 1 if is_square else pair[-1]
                if newest != last_needed:
                    continue
                amax = square_amax() if is_square else half_amax(spec.contracts_rows, half)
                if not self.writes_codes:
                    memory.store(self._half(getattr(refs, f"amax{index}"), macrotile, spec.contracts_rows, half), amax)
                    continue
                scale = spec.scale(amax)
                vector = self._half(getattr(refs, f"scale_inv{index}"), macrotile, spec.contracts_rows, half)
                memory.store(vector, scaling.invert(scale, amax))
                scale = memory.spread(scale, QUADRANT_SHAPE, 1 if spec.contracts_rows and not is_square else 0)
                for quadrant in pair:
                    scaled = quadrants[quadrant] * scale
                    self._encode(refs, index, quadrant, scaled, self._noise(refs, macrotile, index, quadrant))

    def _encode(self, refs: Refs, index: int, quadrant: int, scaled: jax.Array, noise: Noise | None) -> None:
        spec, buffer = self.specs[index], getattr(refs, f"codes{index}_smem").at[quadrant]
        store_codes(buffer, scaled, spec, noise)

    def _flush(self, refs: Refs, macrotile: Macrotile) -> None:
        if not self.writes_codes:
            return
        for index, spec in enumerate(self.specs):
            for quadrant in range(QUADRANTS):
                window = oriented(*self.window(macrotile.quadrant(quadrant), macrotile.part), spec.transposed)
                buffer = getattr(refs, f"codes{index}_smem").at[quadrant]
                plgpu.copy_smem_to_gmem(buffer, getattr(refs, f"codes{index}").at[macrotile.batch, *window])
