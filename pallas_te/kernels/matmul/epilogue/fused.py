"""The epilogue that computes a formula of the accumulator, and casts, reduces or stores the formula's value.

It is the same on both chips. A consumer goes through its share of a tile in *strips* of 64 columns. It rounds a strip
to the compute dtype, exactly as the plain epilogue would, and stages it in shared memory. From there it reads
quadrants of 64 x 64, as the cast kernels do, and so gets their results. A sum or a block that runs over rows is taken
from the quadrant's transpose, which is computed again from transposed loads, so that no reduction crosses warps.

The formula's other matrices come through one buffer each. A consumer starts its next load as soon as it has read that.
`loaded[consumer]` completes when a quadrant of each has landed. `casts` and `amaxes` do the rest.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast.quadrants import QUADRANT_SHAPE, QuadrantReader
from pallas_te.kernels.cast.reader import COLUMNS, LAYOUT, ROWS, Matrix, Position
from pallas_te.kernels.groups import BAND
from pallas_te.kernels.launch import EpilogueCost, Refs, Shapes
from pallas_te.kernels.matmul.epilogue.amaxes import EpilogueAmaxes, RunningAmaxes
from pallas_te.kernels.matmul.epilogue.casts import EpilogueCasts, Parts, row_amaxes_of
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest


class Share(NamedTuple):
    """One consumer's part of a tile. Places count elements of the formula's value.

    Attributes:
      consumer: Its number in the block.
      row: Its first row.
      column: Its first column.
      is_reversed: If this scalar is true, it takes its strips from the last to the first.
    """

    consumer: jax.Array
    row: jax.Array
    column: jax.Array
    is_reversed: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class FusedEpilogue:
    """See the module's docstring. A consumer takes strips in *steps*, and numbers its quadrants down each in turn.

    Attributes:
      value: The formula and its shapes, which need no padding.
      leaf: The name of the matrix that the accumulator is.
      request: What to make.
      scalars: The names of the scalar operands: `scale`, or `known_amax`, which if positive skips all the work.
        With groups, `scale` has an entry for each band.
      consumers: How many warpgroups share a tile.
      rows: The rows of each one's share.
      strips: Its strips.
    """

    value: QuadrantReader
    leaf: str
    request: EpilogueRequest
    scalars: tuple[str, ...]
    consumers: int
    rows: int
    strips: int

    @property
    def name(self) -> str:
        request, words = self.request, [self.value.formula.name]
        if request.rotated_amax:
            words.append("rotated")
        if request.amax:
            words.append("amax_unless_known" if "known_amax" in self.scalars else "amax")
        if request.specs:
            words.append("cast" if request.scheme.is_global else f"{request.scheme.name}_cast")
        if any(spec.transposed for spec in request.specs):
            words.append("transpose")
        if request.column_sums:
            words.append("column_sums")
        return "_".join(filter(None, words))

    @property
    def product(self) -> Matrix:
        return next(matrix for matrix in self.value.matrices if matrix.name == self.leaf)

    @property
    def parts(self) -> int:
        """The accumulator's. A tile has the same columns of each, side by side."""
        return self.product.parts or 1

    @property
    def _inputs(self) -> list[Matrix]:
        return [matrix for matrix in self.value.matrices if matrix.name != self.leaf]

    @property
    def _casts(self) -> EpilogueCasts:
        return EpilogueCasts(self.value, self.request.specs, self.consumers)

    @property
    def amaxes(self) -> EpilogueAmaxes:
        shares = None
        if self.value.grouping:
            shares = self.value.extents.rows // self.rows, self.value.extents.columns // self._columns
        return EpilogueAmaxes(self.request, self.consumers, shares, "known_amax" in self.scalars)

    @property
    def _pairs_strips(self) -> bool:
        """Whether it makes blocks of 128 with float32 scales, which span two strips."""
        return self.request.scheme.needs_promotion

    @property
    def _looks_ahead(self) -> bool:
        """Whether a strip's scales depend on the strip to its right."""
        return self._pairs_strips and any(not spec.contracts_rows for spec in self.request.specs)

    @property
    def _halves(self) -> int:
        """The quadrants in a strip."""
        return self.rows // ROWS

    @property
    def _columns(self) -> int:
        """Those of a share."""
        return self.strips * COLUMNS

    @property
    def _unrolls(self) -> bool:
        """With no cast the loop over strips is short. Left as a loop on Hopper, it can make the main loop spill."""
        return not self.request.specs and self._halves == 1

    def cost(self, k_steps: int, *, overlaps: bool) -> EpilogueCost:
        """For a tile of `k_steps`."""
        request, value = self.request, self.value
        counts = (self.strips // 2, 2) if self._pairs_strips else (1 if self._unrolls else self.strips, self._halves)
        elements = self.consumers * self.rows * self.strips * COLUMNS
        read = sum(matrix.dtype.itemsize * (matrix.parts or 1) for matrix in value.matrices)
        written = value.extents.parts * len(request.specs) + (self.product.dtype.itemsize if request.wide else 0)
        trips = tuple(count for count in counts if count > 1)
        return EpilogueCost(trips, self.consumers, k_steps, overlaps, elements * (read + written))

    # Memory.

    def outputs(self, blocks: int) -> Shapes:
        value, request = self.value, self.request
        _, rows, parts, columns = value.extents
        outputs = self._casts.outputs()
        if request.keeps_product:
            outputs["product"] = jax.ShapeDtypeStruct((1, rows, self.parts * columns), self.product.dtype)
        if request.wide:
            outputs["wide"] = value.matrix_output(self.product.dtype)
        outputs |= self.amaxes.outputs(blocks)
        if request.column_sums:
            outputs["column_sums"] = jax.ShapeDtypeStruct((1, value.row_tiles, parts * columns), jnp.float32)
        return outputs

    def _buffers(self) -> dict[str, Any]:
        buffers = {"staged": memory.swizzled((self.parts * self.consumers, self.rows, COLUMNS), self.product.dtype)}
        for name, dtype, count in self._inputs:
            buffers[f"{name}_smem"] = memory.swizzled(((count or 1) * self.consumers, *QUADRANT_SHAPE), dtype)
        return buffers | self._casts.buffers() | self.amaxes.buffers()

    @property
    def smem_bytes(self) -> int:
        return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in self._buffers().values())

    def scratch(self) -> dict[str, Any]:
        scratch = self._buffers() | self._casts.barriers()
        if loads := sum(matrix.parts or 1 for matrix in self._inputs):
            scratch["loaded"] = plgpu.Barrier(num_arrivals=loads, num_barriers=self.consumers)
        return scratch

    def _buffer(self, refs: Refs, share: Share, name: str, part: int) -> Any:
        buffers = refs.staged if name == self.leaf else getattr(refs, f"{name}_smem")
        return buffers.at[part * self.consumers + share.consumer]

    # Once a kernel.

    def jobs_to_run(self, refs: Refs, jobs: jax.Array) -> jax.Array:
        """None of `jobs`, if all that is wanted is an amax that is known."""
        return jnp.where(refs.known_amax[0] > 0, 0, jobs) if "known_amax" in self.scalars else jobs

    # Once a tile.

    def strip_at(self, share: Share, step: Any) -> Any:
        """The strip that a consumer takes at `step`."""
        return step if share.is_reversed is None else jnp.where(share.is_reversed, self.strips - 1 - step, step)

    def prefetch(self, refs: Refs, rows: Any, columns: Any) -> None:
        """Brings this window of the other matrices into L2, so that no later load waits for memory."""
        for name, _, count in self._inputs:
            for part in range(count or 1):
                own = pl.ds(part * self.value.extents.columns + columns.start, columns.size)
                plgpu.async_prefetch(getattr(refs, name).at[0, rows, own])

    def start(self, refs: Refs, share: Share) -> None:
        """Loads the first quadrant of the other matrices, before the accumulator is ready."""
        self._fetch(refs, share, 1 if self._looks_ahead else 0)

    def store[State](
        self,
        refs: Refs,
        share: Share,
        read: Callable[[Any, State], tuple[Parts, State]],
        state: State,
        amaxes: RunningAmaxes,
    ) -> RunningAmaxes:
        """Works through a share, and returns the new `amaxes`.

        `read(step, state)` gives each part of the strip at `step`, rounded, and the next state.
        """

        def one_strip(step: Any, carry: tuple[State, Any]) -> tuple[State, Any]:
            state, amaxes = carry
            strip, state = read(step, state)
            self._stage(refs, share, step, strip, keep=self.request.keeps_product)
            amaxes = _loop(self._halves, functools.partial(self._quadrant, refs, share, step), amaxes)
            if self.request.wide:
                self._copy_staged(refs, share, step, refs.wide)
            return state, amaxes

        def two_strips(turn: Any, state: State) -> State:
            left, state = read(2 * turn, state)
            right, state = read(2 * turn + 1, state)
            self._pair(refs, share, 2 * turn, left, right)
            return state

        amaxes = self.amaxes.before_share(amaxes)
        if self._pairs_strips:
            _loop(self.strips // 2, two_strips, state)
        else:
            _, amaxes = _loop(self.strips, one_strip, (state, amaxes), self._unrolls)
        if self.request.scheme.is_packed:
            self._casts.store_mx_words(refs, share.consumer, self._position(share, 0))
        place = lax.div(share.row, self.rows), lax.div(share.column, self._columns)
        return self.amaxes.after_share(refs, place, amaxes)

    def _quadrant(self, refs: Refs, share: Share, step: Any, half: Any, amaxes: RunningAmaxes) -> RunningAmaxes:
        """Makes all but blocks with float32 scales."""
        request, position = self.request, self._position(share, step, half)
        self._await_inputs(refs, share)
        self._over_rows(refs, share, step, half)
        parts = self._evaluate(refs, share, half, then_fetch=step * self._halves + half + 1)
        amaxes = self.amaxes.including(refs, share.consumer, parts, amaxes)
        if request.wide:  # In place, which saves Hopper a stage.
            (value,), staged = parts, self._buffer(refs, share, self.leaf, 0)
            staged[pl.ds(half * ROWS, ROWS)] = value.astype(staged.dtype)
            plgpu.commit_smem()
        for index, spec in enumerate(request.specs):
            if spec.scheme.is_global:
                scale = refs.scale[lax.div(share.row, BAND) if self.value.grouping else 0]
                self._casts.store(refs, share.consumer, index, position, [part * scale for part in parts])
            elif not spec.contracts_rows:
                self._casts.cast_mx(refs, share.consumer, index, position, parts)
        return amaxes

    def _pair(self, refs: Refs, share: Share, first: Any, left: Parts, right: Parts) -> None:
        """Makes blocks with float32 scales from two strips of one quadrant each. The left is at step `first`.

        Registers cannot hold a strip's value until its neighbour's is known. So the right strip is computed once
        beforehand, for its amaxes alone.
        """
        casts, ahead = self._casts, []
        if self._looks_ahead:
            self._stage(refs, share, first + 1, right, keep=False)
            self._await_inputs(refs, share)
            ahead = row_amaxes_of(self._evaluate(refs, share, 0, then_fetch=first))

        def one_strip(within: jax.Array, carry: tuple[Parts, Parts]) -> tuple[Parts, Parts]:
            (strip, amaxes), step = carry, first + within
            self._stage(refs, share, step, strip, keep=self.request.keeps_product)
            self._await_inputs(refs, share)
            self._over_rows(refs, share, step, 0, within)
            # After the right strip comes the next pair's right one.
            parts = self._evaluate(refs, share, 0, then_fetch=step + 1 + (within if self._looks_ahead else 0))
            if self._looks_ahead:
                amaxes = list(map(jnp.maximum, amaxes, row_amaxes_of(parts)))
            for index, spec in enumerate(self.request.specs):
                if not spec.contracts_rows:
                    casts.cast_row_blocks(refs, share.consumer, index, self._position(share, step), parts, amaxes)
            return right, amaxes

        lax.fori_loop(0, 2, one_strip, (left, ahead))

    def _over_rows(self, refs: Refs, share: Share, step: Any, half: Any, within: Any = 0) -> None:
        """Makes the sums and the blocks that run over rows. The strip is number `within` of a pair."""
        request, position = self.request, self._position(share, step, half)
        blocks = [index for index, spec in enumerate(request.specs) if spec.scheme.has_blocks and spec.contracts_rows]
        if not (blocks or request.column_sums):
            return
        transposes = self.value.apply(self._load(refs, share, half, transposed=True))
        for part, transpose in enumerate(transposes if request.column_sums else ()):
            _, columns = self.value.window(position, part)
            memory.store(refs.column_sums.at[0, position.row, columns], transpose.sum(axis=1))
        for index in blocks:
            if request.scheme.is_packed:
                self._casts.cast_mx(refs, share.consumer, index, position, transposes)
            else:
                self._casts.cast_column_blocks(refs, share.consumer, index, position, transposes, within)

    # Moving quadrants.

    def _position(self, share: Share, step: Any, half: Any = 0) -> Position:
        column = lax.div(share.column, COLUMNS) + self.strip_at(share, step)
        return Position(jnp.int32(0), lax.div(share.row, ROWS) + half, column)

    def _fetch(self, refs: Refs, share: Share, quadrant: Any) -> None:
        for name, _, count in self._inputs:
            position = self._position(share, lax.div(quadrant, self._halves), lax.rem(quadrant, self._halves))
            for part in range(count or 1):
                source = getattr(refs, name).at[0, *self.value.window(position, part)]
                plgpu.copy_gmem_to_smem(source, self._buffer(refs, share, name, part), refs.loaded.at[share.consumer])

    def _await_inputs(self, refs: Refs, share: Share) -> None:
        if self._inputs:
            plgpu.barrier_wait(refs.loaded.at[share.consumer])

    def _stage(self, refs: Refs, share: Share, step: Any, strip: Parts, *, keep: bool) -> None:
        stream.wait_for_flush()  # This is also a barrier, after which every warp has read the strip before.
        for part, value in enumerate(strip):
            self._buffer(refs, share, self.leaf, part)[...] = value
        plgpu.commit_smem()
        if keep:
            self._copy_staged(refs, share, step, refs.product)

    def _copy_staged(self, refs: Refs, share: Share, step: Any, destination: Any) -> None:
        for part in range(self.parts):
            _, columns = self.value.window(self._position(share, step), part)
            buffer = self._buffer(refs, share, self.leaf, part)
            plgpu.copy_smem_to_gmem(buffer, destination.at[0, pl.ds(share.row, self.rows), columns])

    def _load(self, refs: Refs, share: Share, half: Any, *, transposed: bool) -> dict[str, list[jax.Array]]:
        """A quadrant of each part of each matrix."""
        loaded = {}
        for name, _, count in self.value.matrices:
            buffers = [self._buffer(refs, share, name, part) for part in range(count or 1)]
            if name == self.leaf:
                buffers = [buffer.at[pl.ds(half * ROWS, ROWS)] for buffer in buffers]
            loaded[name] = [plgpu.load(x.transpose((1, 0)) if transposed else x, layout=LAYOUT) for x in buffers]
        return loaded

    def _evaluate(self, refs: Refs, share: Share, half: Any, then_fetch: Any) -> Parts:
        """Each part of a quadrant's value. It is the last to read the buffers, so it refills them meanwhile."""
        loaded = self._load(refs, share, half, transposed=False)
        if self._inputs:
            plgpu.commit_smem()  # Orders our reads before TMA overwrites the buffers.
            pl.when(then_fetch < self.strips * self._halves)(lambda: self._fetch(refs, share, then_fetch))
        return self.value.apply(loaded)


def _loop[Carry](trips: int, body: Callable[[Any, Carry], Carry], carry: Carry, unroll: bool = False) -> Carry:
    return body(0, carry) if trips == 1 else lax.fori_loop(0, trips, body, carry, unroll=unroll)
