"""The tile kernel: one pass over an `Expression` that casts, transposes and reduces it.

Every per-tensor amax and cast, every activation and every transpose of codes is a variant of this kernel.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast import store as codes
from pallas_te.kernels.cast.reader import COLUMNS, LAYOUT, MAX_BLOCKS_PER_SM, ROWS, Position, Reader
from pallas_te.kernels.expression import Dims, Expression, Request, Results, result_dims
from pallas_te.kernels.launch import BLOCK, Grid, Pace, Refs, Shapes, launch
from pallas_te.kernels.memory import TMA_ROWS, resize, round_up
from pallas_te.kernels.target import Target
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import FORMATS
from pallas_te.numerics.rounding import Noise, nudge
from pallas_te.numerics.tensor import rotate

type Noises = dict[str, Noise]


def sweep_twin(
    value: Expression,
    request: Request,
    *,
    amax: jax.Array | None = None,
    scale: jax.Array | None = None,
    noise: Noises | None = None,
) -> Results:
    """`sweep` in plain `jnp`."""
    x, dims = value.evaluate(), value.dims
    results: dict[str, jax.Array] = {}
    if request.wide is not None:
        results["wide"] = x.astype(request.wide)
    if request.amax:
        results["amax"] = scaling.amax_of(x)[None]
    if request.format is not None:
        if amax is not None:
            amax = scaling.amax_of(amax)
            scale = scaling.scale_from_amax(amax, request.format)
            results["scale_inv"] = scaling.invert(scale, amax)
        scaled = x if scale is None else x * scale
        for name in request.orientations:
            bits = noise[name].bits() if noise else None
            results[name] = request.format.encode(nudge(request.format, request.rounding, scaled, bits))
        if request.transposed:
            results["transposed"] = results["transposed"].transpose(rotate(tuple(range(x.ndim)), dims.batch, dims.rows))
    if request.column_sums:
        results["column_sums"] = x.sum(tuple(range(dims.batch + dims.rows)))
    if request.row_sums:
        results["row_sums"] = x.sum(tuple(range(x.ndim - dims.columns, x.ndim)))
    return Results(**results)


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def sweep(
    target: Target,
    value: Expression,
    request: Request,
    *,
    amax: jax.Array | None = None,
    scale: jax.Array | None = None,
    noise: Noises | None = None,
) -> Results:
    """Reads `value`'s arrays once and produces everything in `request`.

    Args:
      target: What runs.
      value: The tensor.
      request: What to produce.
      amax: For a cast: a vector of partial amaxes, from which the kernel derives the scale.
      scale: For a cast, in place of `amax`: the float32 multiplier. With neither, it is 1.
      noise: For stochastic rounding: that of `plain` and that of `transposed`, by name.
    """
    if target.backend == "xla" or not math.prod(value.shape):  # An empty tensor leaves nothing to launch.
        return sweep_twin(value, request, amax=amax, scale=scale, noise=noise)
    scalars = {"amax_in": amax} if amax is not None else {} if scale is None else {"scale_in": scale.reshape(1)}
    needs_shape = request.transposed or request.column_sums or request.row_sums or request.stochastic
    if value.array is not None and not needs_shape:
        return _sweep_flat(target, value.array, request, scalars)
    return _sweep(target, value, request, scalars, noise or {})


def _sweep_flat(target: Target, x: jax.Array, request: Request, scalars: dict[str, jax.Array]) -> Results:
    """Refolds an array whose shape does not matter, so that tiles are contiguous and none is half empty."""
    width = 2 * COLUMNS
    folded = resize(x.ravel(), (round_up(x.size, TMA_ROWS * width),)).reshape(-1, width)
    results = _sweep(target, Expression.of(folded, Dims(0, 1, 1)), request, scalars, {})
    wide, plain = jax.tree.map(lambda y: resize(y.ravel(), (x.size,)).reshape(x.shape), (results.wide, results.plain))
    return results._replace(wide=wide, plain=plain)


def _sweep(
    target: Target, value: Expression, request: Request, scalars: dict[str, jax.Array], noise: Noises
) -> Results:
    kernel = TileKernel.plan(target, value, request, tuple(scalars))
    batch, rows, parts, columns = value.extents
    operands = scalars | kernel.operands(value)
    for name in request.stochastic:
        operands |= kernel.noise_operands(name, noise.get(name))
    out = launch(kernel, target, **operands)
    for name in {"wide", "plain", "transposed"} & out.keys():
        out[name] = kernel.unpadded(out[name], transposed=name == "transposed")
    if request.column_sums:
        out["column_sums"] = resize(out["column_sums"].sum((0, 1)), (parts, columns))
    if request.row_sums:
        out["row_sums"] = resize(out["row_sums"].sum(2), (batch, parts, rows)).swapaxes(1, 2)
    shapes = result_dims(value.dims, value.shape)
    return Results(**{name: x.reshape(shapes.get(name, x.shape)) for name, x in out.items()})


@dataclasses.dataclass(frozen=True)
class TileKernel(Reader):
    """Walks tiles of `ROWS` by `tile_columns` in row-major order, so that neighbours share DRAM pages."""

    request: Request
    scalars: tuple[str, ...]
    sms: int

    @classmethod
    def plan(cls, target: Target, value: Expression, request: Request, scalars: tuple[str, ...]) -> "TileKernel":
        """Takes the wider tile where it divides the columns and costs no resident block."""
        narrow = cls(*Reader.describe(value), COLUMNS, request, scalars, target.sms)
        wide = dataclasses.replace(narrow, tile_columns=2 * COLUMNS)
        # Each input costs a register for every 2 columns of the tile, and so does noise: more would risk a spill.
        fits = narrow.loads == 1 and not request.stochastic and wide.padded_columns == narrow.padded_columns
        return wide if fits and wide._ring is not None and wide.ring.blocks_per_sm == MAX_BLOCKS_PER_SM else narrow

    @property
    def name(self) -> str:
        request = self.request
        is_transpose = self.matrices[0].dtype in FORMATS
        words = {
            self.formula.name: self.formula.name,
            "convert": not self.formula.name and request.wide is not None,
            "amax": request.amax,
            "cast": request.format is not None and not is_transpose,
            "transpose": request.transposed,
            "column_sums": request.column_sums,
            "row_sums": request.row_sums,
        }
        return "_".join(word for word, present in words.items() if present)

    @property
    def steps(self) -> int:
        return self.extents[0] * self.row_tiles * self.column_tiles

    @property
    def _stored(self) -> dict[str, np.dtype]:
        """The outputs that go out through shared memory."""
        request, stored = self.request, {}
        if request.wide is not None:
            stored["wide"] = request.wide
        if request.format is not None:
            stored |= dict.fromkeys(request.orientations, request.format.dtype)
        return stored

    @property
    def _bytes_written(self) -> int:
        return sum(dtype.itemsize for dtype in self._stored.values()) * self.extents[2] * ROWS * self.tile_columns

    @property
    def pace(self) -> Pace:
        return self.ring.pace(self._bytes_written)

    @property
    def _ring(self) -> stream.Ring | None:
        return stream.plan_ring(self.stage_bytes, self._bytes_written, MAX_BLOCKS_PER_SM)

    @property
    def ring(self) -> stream.Ring:
        assert self._ring is not None  # The narrow tile of the largest formula takes 128 KiB.
        return self._ring

    @property
    def grid(self) -> Grid:
        return Grid(min(self.steps, self.sms * self.ring.blocks_per_sm))

    def outputs(self) -> Shapes:
        batch, _, parts, _ = self.extents
        outputs = {
            name: self.matrix_output(dtype, transposed=name == "transposed") for name, dtype in self._stored.items()
        }
        # Reductions across blocks are left as partials, which needs no atomics and is deterministic.
        partials = {
            "amax": (self.request.amax, (stream.amax_slots(self.grid.clusters),)),
            "scale_inv": ("amax_in" in self.scalars, (1,)),
            "column_sums": (self.request.column_sums, (batch, self.row_tiles, parts, self.padded_columns)),
            "row_sums": (self.request.row_sums, (batch, parts, self.column_tiles, self.tiled_rows)),
        }
        return outputs | {
            name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, (on, shape) in partials.items() if on
        }

    def scratch(self) -> dict[str, Any]:
        tile, scratch = (ROWS, self.tile_columns), self.ring_buffers(self.ring.stages)
        for name, dtype in self._stored.items():
            scratch[f"{name}_smem"] = memory.swizzled(
                (self.extents[2], *tile[:: -1 if name == "transposed" else 1]), dtype
            )
        return scratch

    def body(self, refs: Refs) -> None:
        blocks = self.grid.clusters

        def compute(step: jax.Array, slot: jax.Array, carry: Any) -> Any:
            scale, row_amax = carry
            position = self._position(step)
            noise = [  # Asked for before the wait for the tile.
                {name: self.load_noise(refs, name, position, part) for name in self.request.stochastic}
                for part in range(self.extents[2])
            ]
            parts = self.evaluate(refs, position, slot)
            row_amax = self._reduce(refs, position, parts, row_amax)
            self._store(refs, parts, scale, noise)
            return scale, row_amax

        _, row_amax = stream.stream(
            self.steps,
            blocks,
            self.ring.stages,
            fetch=lambda step, slot: self.fetch(refs, self._position(step), slot),
            compute=compute,
            flush=functools.partial(self._flush, refs),
            carry=lambda: (self._scale(refs), memory.zeros((ROWS,), LAYOUT.reduce(1)) if self.request.amax else None),
        )
        if row_amax is not None:
            stream.write_amax(refs.amax, blocks, row_amax.max(axis=0))

    def _position(self, step: jax.Array) -> Position:
        band, column = lax.div(step, self.column_tiles), lax.rem(step, self.column_tiles)
        return Position(lax.div(band, self.row_tiles), lax.rem(band, self.row_tiles), column)

    def _scale(self, refs: Refs) -> jax.Array | None:
        if "amax_in" not in self.scalars:
            return refs.scale_in[0] if self.scalars else None
        assert self.request.format is not None
        amax = stream.read_amax(refs.amax_in)
        scale = scaling.scale_from_amax(amax, self.request.format)

        @pl.when(lax.axis_index(BLOCK) == 0)
        def _() -> None:
            refs.scale_inv[0] = scaling.invert(scale, amax)

        return scale

    def _store(self, refs: Refs, parts: tuple[jax.Array, ...], scale: jax.Array | None, noise: list[Noises]) -> None:
        format, rounding = self.request.format, self.request.rounding
        if self._stored:
            stream.wait_for_flush()
        for part, value in enumerate(parts):
            scaled = value if scale is None else value * scale
            if "wide" in self._stored:
                refs.wide_smem[part] = value.astype(refs.wide.dtype)
            for name in self.request.orientations:
                assert format is not None
                buffer = getattr(refs, f"{name}_smem").at[part]
                codes.store(buffer, scaled, format, rounding, noise[part].get(name), transposed=name == "transposed")

    def _reduce(self, refs: Refs, position: Position, parts: tuple[jax.Array, ...], row_amax: Any) -> Any:
        rows, columns = self.window(position)
        for part, value in enumerate(parts):
            value = self.without_padding(position, value)
            if self.request.amax:
                row_amax = jnp.maximum(row_amax, jnp.abs(value).max(axis=1))
            if self.request.column_sums:
                memory.store(refs.column_sums.at[position.batch, position.row, part, columns], value.sum(axis=0))
            if self.request.row_sums:
                memory.store(refs.row_sums.at[position.batch, part, position.column, rows], value.sum(axis=1))
        return row_amax

    def _flush(self, refs: Refs, step: jax.Array) -> None:
        position = self._position(step)
        for name in self._stored:
            for part in range(self.extents[2]):
                window = self.window(position, part)[:: -1 if name == "transposed" else 1]
                buffer = getattr(refs, f"{name}_smem").at[part]
                plgpu.copy_smem_to_gmem(buffer, getattr(refs, name).at[position.batch, *window])
