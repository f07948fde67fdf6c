"""The tile kernel: one pass over an `Expression` that casts it with one scale, transposes it and reduces it.

Every per-tensor amax and cast, every activation and every transpose of codes is a variant of this kernel.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast.reader import COLUMNS, LAYOUT, MAX_BLOCKS_PER_SM, ROWS, Position, Reader
from pallas_te.kernels.cast.spec import CastResult, CastSpec, CastSpecs, Noises
from pallas_te.kernels.cast.store import store_codes
from pallas_te.kernels.expression import MATRIX, Expression, SweepRequest, SweepResults
from pallas_te.kernels.groups import BAND, Groups
from pallas_te.kernels.launch import BLOCK_AXIS, Grid, LoopCost, Refs, Shapes, launch
from pallas_te.kernels.memory import TMA_ROWS, oriented, resize, round_up
from pallas_te.kernels.target import Target
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import FORMATS, bytes_of
from pallas_te.numerics.rounding import Noise

type Arrays = dict[str, jax.Array]


def _output_name(spec: CastSpec) -> str:
    return "transposed" if spec.transposed else "plain"


def cast(
    target: Target,
    value: Expression,
    specs: CastSpecs,
    amax: jax.Array | None,
    scale: jax.Array | None,
    noise: Noises,
    find_amax: bool,
    column_sums: bool,
) -> CastResult:
    """`kernels.cast.cast` for a global scale."""
    scalars = {}
    if amax is not None:
        scalars["amax_in"] = amax
    elif scale is not None:
        scalars["scale_in"] = scale.reshape(1) if value.groups is None else scale[value.groups.band_groups]
    request = SweepRequest(amax=find_amax, column_sums=column_sums)
    # The kernel does not care which way codes will be summed, so leave that out of its identity.
    outputs = tuple(sorted((spec._replace(contracts_rows=False) for spec in specs), key=_output_name))
    out = _run(target, value, request, outputs, scalars, dict(zip(map(_output_name, specs), noise, strict=True)))
    codes = tuple(spec.codes(value, out[_output_name(spec)], out.get("scale_inv")) for spec in specs)
    return CastResult(codes, out.get("amax"), out.get("column_sums"))


def sweep(
    target: Target, value: Expression, request: SweepRequest, known_amax: jax.Array | None = None
) -> SweepResults:
    """`kernels.cast.sweep`."""
    scalars = {} if known_amax is None else {"known_amax": known_amax.reshape(1)}
    return SweepResults(**_run(target, value, request, (), scalars, {}))


def amaxes_by_group(groups: Groups, partials: jax.Array, known_amax: jax.Array | None) -> jax.Array:
    """From partial amaxes that lie in the order of the bands. With a positive `known_amax`, none was written."""
    found = groups.maxima(scaling.amax_of(partials.reshape(groups.rows // BAND, -1), axis=1))
    return found if known_amax is None else jnp.where(known_amax > 0, known_amax, found)


def _run(
    target: Target,
    value: Expression,
    request: SweepRequest,
    specs: CastSpecs,
    scalars: Arrays,
    noise: dict[str, Noise | None],
) -> Arrays:
    needs_shape = request.column_sums or request.row_sums or any(s.transposed or s.is_stochastic for s in specs)
    if value.array is None or value.groups is not None or needs_shape:
        return _launch(target, value, request, specs, scalars, noise)
    # Reshaped to rows of one tile's width, an array has contiguous tiles, and none is half empty.
    x, width = value.array, 2 * COLUMNS
    folded = resize(x.ravel(), (round_up(x.size, TMA_ROWS * width),)).reshape(-1, width)
    out = _launch(target, Expression.of(folded, MATRIX), request, specs, scalars, noise)
    for name in ("wide", "plain"):
        if name in out:
            out[name] = resize(out[name].ravel(), (x.size,)).reshape(x.shape)
    return out


def _launch(
    target: Target,
    value: Expression,
    request: SweepRequest,
    specs: CastSpecs,
    scalars: Arrays,
    noise: dict[str, Noise | None],
) -> Arrays:
    kernel = TileKernel.plan(target, value, request, specs, tuple(scalars))
    operands = scalars | kernel.operands(value)
    for name in kernel.noisy_outputs:
        operands |= kernel.noise_operands(name, noise[name])
    out = launch(kernel, target, **operands)

    batch, rows, parts, columns = value.extents
    batch_shape, row_shape, parts_shape, column_shape = value.dims.split(value.shape)
    for name in ("wide", "plain"):
        if name in out:
            out[name] = kernel.unpadded(out[name]).reshape(value.shape)
    if "transposed" in out:
        out["transposed"] = kernel.unpadded(out["transposed"], transposed=True)
    if request.amax and value.groups is not None:
        out["amax"] = amaxes_by_group(value.groups, out["amax"], scalars.get("known_amax"))
    if request.column_sums:
        sums = resize(out["column_sums"].sum((0, 1)), (parts, columns))
        out["column_sums"] = sums.reshape(parts_shape + column_shape)
    if request.row_sums:
        sums = resize(out["row_sums"].sum(2), (batch, parts, rows)).swapaxes(1, 2)
        out["row_sums"] = sums.reshape(batch_shape + row_shape + parts_shape)
    return out


@dataclasses.dataclass(frozen=True)
class TileKernel(Reader):
    """Walks tiles of `ROWS` by `tile_columns` in row-major order, so that neighbours share DRAM pages."""

    request: SweepRequest
    specs: CastSpecs
    scalars: tuple[str, ...]
    sms: int

    @classmethod
    def plan(
        cls, target: Target, value: Expression, request: SweepRequest, specs: CastSpecs, scalars: tuple[str, ...]
    ) -> "TileKernel":
        """Takes the wider tile where it divides the columns and costs no resident block."""
        narrow = cls(*Reader.describe(value), COLUMNS, request, specs, scalars, target.sms)
        wide = dataclasses.replace(narrow, tile_columns=2 * COLUMNS)
        # Each input costs a register for every 2 columns of the tile, and so does noise: more would risk a spill.
        fits = narrow.loads == 1 and not narrow.noisy_outputs and wide.padded_columns == narrow.padded_columns
        fits &= not narrow.unpadded_matrices  # Untiled, a wider row would meet bank conflicts.
        return wide if fits and wide._ring is not None and wide.ring.blocks_per_sm == MAX_BLOCKS_PER_SM else narrow

    @property
    def name(self) -> str:
        request = self.request
        is_transpose = self.matrices[0].dtype in FORMATS and not self.formula.name
        words = [self.formula_name] if self.formula_name else []
        if request.wide is not None and not self.formula.name:
            words.append("convert")
        if request.amax:
            words.append("amax_unless_known" if "known_amax" in self.scalars else "amax")
        if self.specs and not is_transpose:
            words.append("cast")
        if any(spec.transposed for spec in self.specs):
            words.append("transpose")
        if request.column_sums:
            words.append("column_sums")
        if request.row_sums:
            words.append("row_sums")
        return "_".join(words)

    @property
    def tile_count(self) -> int:
        """How many tiles the grid has."""
        return self.extents.batch * self.row_tiles * self.column_tiles

    @property
    def _stored(self) -> dict[str, np.dtype]:
        """The outputs that go out through shared memory."""
        wide = {} if self.request.wide is None else {"wide": self.request.wide}
        return wide | {_output_name(spec): spec.format.dtype for spec in self.specs}

    @property
    def noisy_outputs(self) -> list[str]:
        return [_output_name(spec) for spec in self.specs if spec.is_stochastic]

    @property
    def _bytes_written(self) -> int:
        return sum(bytes_of(self.extents.parts * ROWS * self.tile_columns, dtype) for dtype in self._stored.values())

    @property
    def loop_cost(self) -> LoopCost:
        return self.ring.loop_cost(self._bytes_written)

    @property
    def _ring(self) -> stream.Ring | None:
        return stream.plan_ring(self.stage_bytes, self._bytes_written, MAX_BLOCKS_PER_SM)

    @property
    def ring(self) -> stream.Ring:
        assert self._ring is not None  # The narrow tile of the largest formula takes 128 KiB.
        return self._ring

    @property
    def grid(self) -> Grid:
        return Grid(min(self.tile_count, self.sms * self.ring.blocks_per_sm))

    def outputs(self) -> Shapes:
        batch, _, parts, _ = self.extents
        outputs = {
            name: self.matrix_output(dtype, transposed=name == "transposed") for name, dtype in self._stored.items()
        }
        # Reductions across blocks are left as partials, which needs no atomics and is deterministic.
        shapes: dict[str, tuple[int, ...]] = {}
        if self.request.amax and self.grouping:
            shapes["amax"] = self.row_tiles, self.column_tiles, ROWS
        elif self.request.amax:
            shapes["amax"] = (stream.amax_slots(self.grid.clusters),)
        if "amax_in" in self.scalars:
            shapes["scale_inv"] = (1,)
        if self.request.column_sums:
            shapes["column_sums"] = batch, self.row_tiles, parts, self.padded_columns
        if self.request.row_sums:
            shapes["row_sums"] = batch, parts, self.column_tiles, self.tiled_rows
        return outputs | {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

    def scratch(self) -> dict[str, Any]:
        scratch = self.ring_buffers(self.ring.stages)
        for name, dtype in self._stored.items():
            tile = oriented(ROWS, self.tile_columns, transposed=name == "transposed")
            scratch[f"{name}_smem"] = memory.swizzled((self.extents.parts, *tile), dtype)
        return scratch

    def body(self, refs: Refs) -> None:
        blocks = self.grid.clusters
        known_amax = refs.known_amax[0] if "known_amax" in self.scalars else None

        def compute(tile: jax.Array, slot: jax.Array, carry: Any) -> Any:
            scale, row_amax = carry
            position = self._position(tile)
            noise = [  # Asked for before the wait for the tile.
                {name: self.load_noise(refs, name, position, part) for name in self.noisy_outputs}
                for part in range(self.extents.parts)
            ]
            own_scale = scale
            if self.grouping and "scale_in" in self.scalars:
                band, _ = self.band(position)
                own_scale = refs.scale_in[band]
            parts = self.evaluate(refs, position, slot)
            real_parts = tuple(self.without_padding(refs, position, part) for part in parts)
            row_amax = self._reduce(refs, position, real_parts, row_amax)
            self._store(refs, real_parts if self.grouping else parts, own_scale, noise)
            return scale, row_amax

        def first_carry() -> Any:
            if self.grouping:  # Each tile has its own scale and amax.
                return None, None
            return self._scale(refs), memory.zeros((ROWS,), LAYOUT.reduce(1)) if self.request.amax else None

        _, row_amax = stream.stream(
            self.in_use(refs, self.tile_count),
            blocks,
            self.ring.stages,
            fetch=lambda tile, slot: self.fetch(refs, self._position(tile), slot),
            compute=compute,
            flush=functools.partial(self._flush, refs),
            carry=first_carry,
            skip=None if known_amax is None else known_amax > 0,
        )
        if row_amax is not None:
            amax = row_amax.max(axis=0)
            if known_amax is not None:
                amax = jnp.where(known_amax > 0, known_amax, amax)
            stream.write_amax(refs.amax, blocks, amax)

    def _position(self, tile: jax.Array) -> Position:
        band, column = lax.div(tile, self.column_tiles), lax.rem(tile, self.column_tiles)
        return Position(lax.div(band, self.row_tiles), lax.rem(band, self.row_tiles), column)

    def _scale(self, refs: Refs) -> jax.Array | None:
        if "amax_in" not in self.scalars:
            return refs.scale_in[0] if "scale_in" in self.scalars else None
        amax = stream.read_amax(refs.amax_in)
        scale = self.specs[0].scale(amax)

        @pl.when(lax.axis_index(BLOCK_AXIS) == 0)
        def _() -> None:
            refs.scale_inv[0] = scaling.invert(scale, amax)

        return scale

    def _store(
        self, refs: Refs, parts: tuple[jax.Array, ...], scale: jax.Array | None, noise: list[dict[str, Noise]]
    ) -> None:
        if self._stored:
            stream.wait_for_flush()
        for part, value in enumerate(parts):
            scaled = value if scale is None else value * scale
            if "wide" in self._stored:
                refs.wide_smem[part] = value.astype(refs.wide.dtype)
            for spec in self.specs:
                name = _output_name(spec)
                buffer = getattr(refs, f"{name}_smem").at[part]
                store_codes(buffer, scaled, spec, noise[part].get(name))

    def _reduce(self, refs: Refs, position: Position, parts: tuple[jax.Array, ...], row_amax: Any) -> Any:
        rows, columns = self.window(position)
        for part, value in enumerate(parts):
            if self.request.amax:
                own = jnp.abs(value).max(axis=1)
                row_amax = own if row_amax is None else jnp.maximum(row_amax, own)
            if self.request.column_sums:
                memory.store(refs.column_sums.at[position.batch, position.row, part, columns], value.sum(axis=0))
            if self.request.row_sums:
                memory.store(refs.row_sums.at[position.batch, part, position.column, rows], value.sum(axis=1))
        if self.request.amax and self.grouping:
            memory.store(refs.amax.at[position.row, position.column], row_amax)
            return None
        return row_amax

    def _flush(self, refs: Refs, tile: jax.Array) -> None:
        position = self._position(tile)
        for name in self._stored:
            for part in range(self.extents.parts):
                window = oriented(*self.window(position, part), transposed=name == "transposed")
                buffer = getattr(refs, f"{name}_smem").at[part]
                plgpu.copy_smem_to_gmem(buffer, getattr(refs, name).at[position.batch, *window])
