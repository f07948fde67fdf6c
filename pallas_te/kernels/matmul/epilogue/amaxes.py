"""The amaxes of a fused epilogue: that of the formula's value and, for NVFP4, that after the rotation.

A consumer carries them in registers from tile to tile, and writes them at the end. With groups it writes them after
each share instead, since the next may be another group's.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory, stream
from pallas_te.kernels.cast import positions
from pallas_te.kernels.cast.quadrants import QUADRANT_SHAPE
from pallas_te.kernels.cast.reader import LAYOUT, ROWS
from pallas_te.kernels.launch import Refs, Shapes
from pallas_te.kernels.matmul.epilogue.casts import Parts, row_amaxes_of
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest
from pallas_te.numerics import nvfp4


class RunningAmaxes(NamedTuple):
    """What a consumer has found so far. Each is `None` unless it is wanted.

    Attributes:
      rows: For each row of a quadrant.
      rotated: For each block of a quadrant's `positions`.
    """

    rows: Any = None
    rotated: Any = None


@dataclasses.dataclass(frozen=True)
class EpilogueAmaxes:
    """See the module's docstring.

    Attributes:
      request: Says which amaxes are wanted, if any.
      consumers: How many warpgroups share a tile.
      shares: With groups, how many shares the value has down and across.
      may_be_known: Whether there is an operand `known_amax`, which is the result if it is positive.
    """

    request: EpilogueRequest
    consumers: int
    shares: tuple[int, int] | None
    may_be_known: bool

    @property
    def _are_carried(self) -> bool:
        return self.request.amax and not self.shares

    @property
    def _are_by_share(self) -> bool:
        return self.request.amax and bool(self.shares)

    def outputs(self, blocks: int) -> Shapes:
        places, outputs = self.shares or (stream.amax_slots(blocks * self.consumers),), {}
        if self.request.amax:
            outputs["amax"] = jax.ShapeDtypeStruct((*places, ROWS) if self.shares else places, jnp.float32)
        if self.request.rotated_amax:
            outputs["rotated_amax"] = jax.ShapeDtypeStruct((*places, positions.BLOCKS), jnp.float32)
        return outputs

    def buffers(self) -> dict[str, Any]:
        buffers = {}
        if self.request.rotated_amax:
            buffers["to_rotate"] = memory.swizzled((self.consumers, *QUADRANT_SHAPE), jnp.float32)
        if self._are_carried:
            buffers["row_amaxes"] = plgpu.SMEM((self.consumers, ROWS), jnp.float32)
        return buffers

    def _zeros(self) -> RunningAmaxes:
        rotated = memory.zeros(positions.SHAPE, positions.LAYOUT) if self.request.rotated_amax else None
        return RunningAmaxes(memory.zeros((ROWS,), LAYOUT.reduce(1)), rotated)

    def before_first_tile(self) -> RunningAmaxes:
        return self._zeros() if self._are_carried else RunningAmaxes()

    def before_share(self, amaxes: RunningAmaxes) -> RunningAmaxes:
        return self._zeros() if self._are_by_share else amaxes

    def including(self, refs: Refs, consumer: jax.Array, parts: Parts, amaxes: RunningAmaxes) -> RunningAmaxes:
        """`amaxes` and those of one more quadrant."""
        if self.request.amax:
            amaxes = amaxes._replace(rows=functools.reduce(jnp.maximum, row_amaxes_of(parts), amaxes.rows))
        for part in parts if self.request.rotated_amax else ():
            buffer = refs.to_rotate.at[consumer]
            buffer[...] = part
            found = nvfp4.amax_of(nvfp4.rotated(positions.load(buffer, contracts_rows=True)))
            amaxes = amaxes._replace(rotated=jnp.maximum(amaxes.rotated, found))
        return amaxes

    def after_share(self, refs: Refs, place: tuple[jax.Array, jax.Array], amaxes: RunningAmaxes) -> RunningAmaxes:
        """`place` counts shares down and across."""
        if not self._are_by_share:
            return amaxes
        memory.store(refs.amax.at[place], amaxes.rows)
        if self.request.rotated_amax:
            memory.store(refs.rotated_amax.at[place], positions.by_warp(amaxes.rotated))
        return RunningAmaxes()

    def after_last_tile(
        self, refs: Refs, consumer: jax.Array, block: jax.Array, blocks: int, amaxes: RunningAmaxes
    ) -> None:
        if not self._are_carried:
            return
        # Read back as columns, the rows' amaxes all lie in each warp.
        memory.store(refs.row_amaxes.at[consumer], amaxes.rows)
        plgpu.commit_smem()
        amax = memory.load(refs.row_amaxes.at[consumer], LAYOUT.reduce(0)).max(axis=0)
        if self.may_be_known:
            amax = jnp.where(refs.known_amax[0] > 0, refs.known_amax[0], amax)
        workers, worker = blocks * self.consumers, block * self.consumers + consumer
        stream.write_amax(refs.amax, workers, amax, worker)
        if self.request.rotated_amax:
            stream.write_amax(refs.rotated_amax, workers, positions.by_warp(amaxes.rotated), worker)
