"""The block kernel: one pass over an `Expression` that casts it with row or block scales, in both directions.

A step covers 128 x 128 elements, which hold whole blocks of either direction. They pass through
the ring as four pieces of 64 x 64 and stay in registers until their amaxes are known.

A row is longer than a step, and a block may continue on another device. For those, `measure` finds
the amaxes in a pass of its own, and `cast` is given them.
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
from pallas_te.kernels.cast.quadrants import PIECE, PIECES, PieceReader, Step
from pallas_te.kernels.cast.reader import COLUMNS, LAYOUT, MAX_BLOCKS_PER_SM, ROWS, Reader
from pallas_te.kernels.cast.store import store as store_codes
from pallas_te.kernels.expression import Dims, Expression, Request
from pallas_te.kernels.launch import Grid, Pace, Refs, Shapes, launch
from pallas_te.kernels.memory import resize
from pallas_te.kernels.target import Target
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import INT8, Format
from pallas_te.numerics.rounding import Noise, Rounding, nudge
from pallas_te.numerics.tensor import rotate
from pallas_te.numerics.tiling import BLOCK, SQUARE, Granularity, Tiling


class Cast(NamedTuple):
    """One set of codes to make.

    Attributes:
      format: Their format.
      granularity: `"row"` or a block shape.
      over_rows: Whether the product that reads them sums over the rows.
      transposed: Whether they are stored with the columns before the rows.
      power_of_two: Whether scales are rounded down to one.
      rounding: How the codes are rounded.
    """

    format: Format
    granularity: Granularity
    over_rows: bool
    transposed: bool
    power_of_two: bool = False
    rounding: Rounding = "nearest"

    def tiling(self, value: Expression) -> Tiling:
        """Describes the scales. A parts axis counts as a column dimension."""
        batch, rows, _ = value.dims
        return Tiling(self.granularity, rows, len(value.shape) - batch - rows, self.over_rows)

    def stored[T](self, value: Expression, dims: tuple[T, ...]) -> tuple[T, ...]:
        """One entry per dimension of the value, in the order of the codes'."""
        return rotate(dims, value.dims.batch, value.dims.rows) if self.transposed else dims

    def scale(self, amax: jax.Array) -> jax.Array:
        return scaling.scale_from_amax(amax, self.format, self.power_of_two)


type Casts = tuple[Cast, ...]
type Amaxes = tuple[jax.Array | None, ...]
type Noises = dict[int, Noise]


class Results(NamedTuple):
    """Codes and inverse scales (laid out as `Tiling` says) for each cast, and perhaps column sums."""

    codes: tuple[Any, ...]
    scales_inv: tuple[Any, ...]
    column_sums: Any = None


def measure_twin(value: Expression, casts: Casts) -> tuple[jax.Array, ...]:
    """`measure` in plain `jnp`."""
    x = value.evaluate()
    return tuple(how.tiling(value).amax(x) for how in casts)


def cast_twin(
    value: Expression, casts: Casts, amaxes: Amaxes, column_sums: bool = False, noise: Noises | None = None
) -> Results:
    """`cast` in plain `jnp`."""
    x, codes, scales_inv = value.evaluate(), [], []
    for index, (how, given) in enumerate(zip(casts, amaxes, strict=True)):
        amax = how.tiling(value).amax(x) if given is None else given
        tiling, scale = how.tiling(value), how.scale(amax)
        bits = noise[index].bits() if noise and index in noise else None
        plain = how.format.encode(
            nudge(how.format, how.rounding, x * tiling.spread(tiling.packed(scale), x.shape), bits)
        )
        codes.append(plain.transpose(how.stored(value, tuple(range(x.ndim)))))
        scales_inv.append(tiling.packed(scaling.invert(scale, amax)))
    sums = x.sum(tuple(range(value.dims.batch + value.dims.rows))) if column_sums else None
    return Results(tuple(codes), tuple(scales_inv), sums)


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def measure(target: Target, value: Expression, casts: Casts) -> tuple[jax.Array, ...]:
    """Reads `value`'s arrays once, and returns the amaxes that each cast's scales would come from."""
    if target.backend == "xla" or 0 in value.shape:
        return measure_twin(value, casts)
    value = with_whole_blocks(target, value, casts)
    kernel = BlockKernel(*Reader.describe(value), COLUMNS, casts, (False,) * len(casts), False, False, target.sms)
    out, amaxes = launch(kernel, target, **kernel.operands(value)), []
    for index, how in enumerate(casts):
        amax = kernel.unpadded_vectors(how.over_rows, out[f"amax{index}"])
        if how.granularity == "row":
            amax = scaling.amax_of(amax, axis=1)
        amaxes.append(amax.reshape(how.tiling(value).scale_shape(value.shape)))
    return tuple(amaxes)


@functools.partial(jax.jit, static_argnums=(0, 2, 4), inline=True)
def cast(
    target: Target,
    value: Expression,
    casts: Casts,
    amaxes: Amaxes,
    column_sums: bool = False,
    noise: Noises | None = None,
) -> Results:
    """Reads `value`'s arrays once and makes every cast.

    Args:
      target: What runs.
      value: The tensor.
      casts: The codes to make.
      amaxes: For each cast, its amaxes as `measure` lays them out. Blocks may have `None`, to find their own.
      column_sums: Also sum the value over batch and rows, as a bias gradient does.
      noise: That of each cast that rounds stochastically, by its index.
    """
    if target.backend == "xla" or 0 in value.shape:
        return cast_twin(value, casts, amaxes, column_sums, noise)
    value = with_whole_blocks(target, value, casts)
    # Squares leave no registers for anything else. The presets use them only for FP8 weights, which fit.
    is_busy = value.array is None or column_sums or len({how.granularity for how in casts}) > 1
    is_busy |= any(how.rounding == "stochastic" or how.format.dtype == INT8 for how in casts)
    if is_busy and any(how.granularity == SQUARE and amax is None for how, amax in zip(casts, amaxes, strict=True)):
        found = measure(target, value, casts)
        amaxes = tuple(own if amax is None else amax for own, amax in zip(found, amaxes, strict=True))
    scales = {index: casts[index].scale(amax) for index, amax in enumerate(amaxes) if amax is not None}
    given = tuple(amax is not None for amax in amaxes)
    kernel = BlockKernel(*Reader.describe(value), COLUMNS, casts, given, True, column_sums, target.sms)
    padded = {f"scale{index}": kernel.padded_vectors(casts[index], scale) for index, scale in scales.items()}
    for index, how in enumerate(casts):
        if how.rounding == "stochastic":
            padded |= kernel.noise_operands(f"codes{index}", (noise or {}).get(index))
    out, codes, scales_inv = launch(kernel, target, **kernel.operands(value), **padded), [], []
    for index, (how, amax) in enumerate(zip(casts, amaxes, strict=True)):
        stored = kernel.unpadded(out[f"codes{index}"], transposed=how.transposed)
        codes.append(stored.reshape(how.stored(value, value.shape)))
        if amax is None:
            found = kernel.unpadded_vectors(how.over_rows, out[f"scale_inv{index}"])
            scales_inv.append(found.reshape(how.tiling(value).scale_shape(value.shape)))
        else:
            scales_inv.append(scaling.invert(scales[index], amax))
    sums = kernel.total(value, out["column_sums"]) if column_sums else None
    return Results(tuple(codes), tuple(scales_inv), sums)


def with_whole_blocks(target: Target, value: Expression, casts: Casts) -> Expression:
    """A block that runs from one part into the next spans two steps, so that value is written out first."""
    _, _, parts, columns = value.extents
    along_columns = any(how.granularity == SQUARE or (how.granularity != "row" and not how.over_rows) for how in casts)
    if parts == 1 or columns % BLOCK == 0 or not along_columns:
        return value
    wide = per_tensor.sweep(target, value, Request(wide=jnp.dtype(jnp.float32))).wide
    return Expression.of(wide, Dims(value.dims.batch, value.dims.rows, value.dims.columns + 1))


def _halves(over_rows: bool) -> tuple[tuple[int, int], ...]:
    """For each half of a step's free dimension, the two pieces that its blocks run through."""
    return ((0, 2), (1, 3)) if over_rows else ((0, 1), (2, 3))


class _Piece(NamedTuple):
    """A piece's float32 value, and the scales of each cast that is given them, with its noise if loaded yet."""

    value: jax.Array
    scales: dict[int, jax.Array]
    noise: dict[int, Noise | None]


@dataclasses.dataclass(frozen=True)
class BlockKernel(PieceReader):
    """See the module's docstring. It measures unless it `writes_codes`.

    The parts of a value are separate steps, since registers hold only one. They are neighbours in the
    grid, so the inputs that both read come from DRAM once and then from L2.
    """

    casts: Casts
    given: tuple[bool, ...]
    writes_codes: bool
    column_sums: bool
    sms: int

    @property
    def name(self) -> str:
        kind = "row" if all(how.granularity == "row" for how in self.casts) else "block"
        words = self.formula.name, kind, "cast" if self.writes_codes else "amax", "column_sums" * self.column_sums
        return "_".join(filter(None, words))

    @property
    def steps(self) -> int:
        return self.extents[0] * self.extents[2] * self.blocks[0] * self.blocks[1]

    @property
    def _bytes_written(self) -> int:
        return self.writes_codes * len(self.casts) * BLOCK * BLOCK

    @property
    def _reduction_bytes(self) -> int:
        """With 8 KiB, warps combine a half's columns in one round of barriers. Three inputs need the room more."""
        return 8192 if self.loads < 3 else 4096

    @property
    def _parks(self) -> bool:
        """Whether piece 1, which waits longest, waits in shared memory. A formula of several inputs would spill."""
        down_columns = (how.over_rows and not given for how, given in zip(self.casts, self.given, strict=True))
        return self.writes_codes and self.loads > 1 and (self.column_sums or any(down_columns))

    @property
    def ring(self) -> stream.Ring:
        other_bytes = self._bytes_written + self._reduction_bytes + self._parks * 4 * ROWS * COLUMNS
        ring = stream.plan_ring(self.stage_bytes, other_bytes, MAX_BLOCKS_PER_SM)
        assert ring is not None  # A piece of the largest formula takes 48 KiB.
        return ring

    @property
    def pace(self) -> Pace:
        in_flight, moved, *_ = self.ring.pace(self._bytes_written * self.extents[2] // PIECES)
        return Pace(in_flight, moved * PIECES / self.extents[2])

    @property
    def grid(self) -> Grid:
        return Grid(min(self.steps, self.sms * self.ring.blocks_per_sm), reduction_bytes=self._reduction_bytes)

    def padded_vectors(self, how: Cast, scales: jax.Array) -> jax.Array:
        """Scales in `Tiling`'s layout, as the kernel reads them. Rows have one vector for all blocks."""
        batch, rows, parts, columns = self.extents
        if not how.over_rows:
            scales = scales.reshape(batch, -1, rows)
            return resize(scales, (*scales.shape[:2], self.tiled_rows))
        scales = scales.reshape(batch, -1, parts, columns)
        return resize(scales, (*scales.shape[:3], self.padded_columns)).reshape(*scales.shape[:2], -1)

    def outputs(self) -> Shapes:
        outputs = {"column_sums": self.vectors(True)} if self.column_sums else {}
        for index, how in enumerate(self.casts):
            if self.writes_codes:
                outputs[f"codes{index}"] = self.matrix_output(how.format.dtype, transposed=how.transposed)
            if not self.given[index]:
                outputs[f"{'scale_inv' if self.writes_codes else 'amax'}{index}"] = self.vectors(how.over_rows)
        return outputs

    def scratch(self) -> dict[str, Any]:
        buffers = {
            f"codes{index}_smem": memory.swizzled((PIECES, *PIECE), how.format.dtype)
            for index, how in enumerate(self.casts)
            if self.writes_codes
        }
        if self._parks:
            buffers["parked"] = memory.swizzled(PIECE, jnp.float32)
        return buffers | self.ring_buffers(self.ring.stages)

    def body(self, refs: Refs) -> None:
        stream.stream_pieces(
            self.steps,
            PIECES,
            self.grid.clusters,
            self.ring.stages,
            fetch=lambda step, piece, slot: self.fetch(refs, self._step(step).piece(piece), slot),
            read=lambda step, piece, slot: self._read(refs, self._step(step), piece, slot),
            use=lambda step, pieces: self._use(refs, self._step(step), pieces),
            flush=lambda step: self._flush(refs, self._step(step)),
        )

    def _step(self, step: jax.Array) -> Step:
        return self.locate(step, self.extents[2])

    def _read(self, refs: Refs, step: Step, piece: int, slot: jax.Array) -> _Piece:
        position, scales, noise = step.piece(piece), {}, {}
        for index, how in enumerate(self.casts):
            if self.given[index]:  # They come straight from global memory, so ask for them before waiting.
                half = piece % 2 if how.over_rows else piece // 2
                vector = self._half(getattr(refs, f"scale{index}"), step, how.over_rows, half)
                scales[index] = memory.load(vector, LAYOUT.reduce(0 if how.over_rows else 1))
                if self.loads < 3:  # Three inputs leave no registers to hold the noise meanwhile.
                    noise[index] = self._noise(refs, step, index, piece)
        value, *others = self.evaluate(refs, position, slot)
        for part, other in enumerate(others, 1):
            value = jnp.where(lax.broadcast(step.part, PIECE) == part, other, value)
        # Left alone, the compiler puts the formula off and holds all its inputs instead.
        return _Piece(lax.optimization_barrier(self.without_padding(position, value)), scales, noise)

    def _noise(self, refs: Refs, step: Step, index: int, piece: int) -> Noise | None:
        is_stochastic = self.casts[index].rounding == "stochastic"
        return self.load_noise(refs, f"codes{index}", step.piece(piece), step.part) if is_stochastic else None

    def _half(self, ref: Any, step: Step, over_rows: bool, half: int) -> Any:
        """The 64 entries of a vector that belong to one half of the step's free dimension."""
        along, free = self.place(step, over_rows)
        return ref.at[step.batch, along if ref.shape[1] > 1 else 0, pl.ds(free * BLOCK + half * ROWS, ROWS)]

    def _use(self, refs: Refs, step: Step, so_far: list[_Piece]) -> None:
        """Does all that the newest piece completes, so that registers never hold all four unless for a square."""
        newest, pieces = len(so_far) - 1, [piece.value for piece in so_far]

        def strip_amax(over_rows: bool, half: int) -> jax.Array:
            first, second = (jnp.abs(pieces[index]) for index in _halves(over_rows)[half])
            return jnp.maximum(first, second).max(axis=0 if over_rows else 1)

        @functools.cache
        def square_amax() -> jax.Array:
            amax = jnp.maximum(strip_amax(False, 0), strip_amax(False, 1)).max(axis=0)
            return memory.zeros((ROWS,), LAYOUT.reduce(1)) + amax

        if self._parks and newest == 1:
            refs.parked[...] = pieces[1]
        if self._parks and newest == 3:
            pieces[1] = plgpu.load(refs.parked, layout=LAYOUT)
        if self.writes_codes and newest == (0 if any(self.given) else 1):
            stream.wait_for_flush()
        for half, (first, last) in enumerate(_halves(True)):
            if self.column_sums and last == newest:
                memory.store(self._half(refs.column_sums, step, True, half), (pieces[first] + pieces[last]).sum(axis=0))
        for index, how in enumerate(self.casts):
            if self.given[index]:
                scale = memory.spread(so_far[-1].scales[index], PIECE, int(how.over_rows))
                noise = so_far[-1].noise.get(index) or self._noise(refs, step, index, newest)
                self._encode(refs, index, newest, pieces[newest] * scale, noise)
                continue
            # A square's scale is the same everywhere, so it may as well be held as one a row.
            is_square = how.granularity == SQUARE
            for half, pair in enumerate(_halves(how.over_rows)):
                if newest != (PIECES - 1 if is_square else pair[1]):
                    continue
                amax = square_amax() if is_square else strip_amax(how.over_rows, half)
                if not self.writes_codes:
                    memory.store(self._half(getattr(refs, f"amax{index}"), step, how.over_rows, half), amax)
                    continue
                scale, vector = (
                    how.scale(amax),
                    self._half(getattr(refs, f"scale_inv{index}"), step, how.over_rows, half),
                )
                memory.store(vector, scaling.invert(scale, amax))
                scale = memory.spread(scale, PIECE, 1 if how.over_rows and not is_square else 0)
                for piece in pair:
                    self._encode(refs, index, piece, pieces[piece] * scale, self._noise(refs, step, index, piece))

    def _encode(self, refs: Refs, index: int, piece: int, scaled: jax.Array, noise: Noise | None) -> None:
        how, buffer = self.casts[index], getattr(refs, f"codes{index}_smem").at[piece]
        store_codes(buffer, scaled, how.format, how.rounding, noise, transposed=how.transposed)

    def _flush(self, refs: Refs, step: Step) -> None:
        for index, how in enumerate(self.casts if self.writes_codes else ()):
            for piece in range(PIECES):
                window = self.window(step.piece(piece), step.part)[:: -1 if how.transposed else 1]
                buffer = getattr(refs, f"codes{index}_smem").at[piece]
                plgpu.copy_smem_to_gmem(buffer, getattr(refs, f"codes{index}").at[step.batch, *window])
