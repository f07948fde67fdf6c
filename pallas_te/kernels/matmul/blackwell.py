"""Blackwell's FP8, MXFP8 and int8 matmul kernel: persistent and warp-specialized.

One warp keeps a ring of shared-memory slots filled by TMA. Another multiplies them with `tcgen05.mma`
into accumulators in tensor memory, which take turns, so a consumer warpgroup stores one tile while the next is
multiplied. In a cluster the first block issues MMAs of 256 rows for both, and each holds half of the right operand.

The tensor cores apply MX scales themselves. Float32 block scales they cannot: there each slice of K has a turn of
its own, and consumers of 128 columns each *promote* it, adding it to a total in registers.

Barriers:
  * `full[slot]`, in the first block, completes when the cluster's operands and MX scales have landed.
  * `scaled[slot]` completes when this block's float32 scales have.
  * `empty[slot]` completes when the slot's MMAs are done, and the consumers have read any float32 scales.
  * `ready[buffer]` completes when a turn's MMAs are done.
  * `drained[buffer]`, in the first block, completes when the cluster's consumers have read that turn.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory
from pallas_te.kernels.launch import CLUSTER_AXIS, WARPGROUP_AXIS, Grid, LoopCost, Refs, Shapes
from pallas_te.kernels.matmul.config import TILE_K, Flags, MatmulConfig, Problem, blackwell_stages
from pallas_te.kernels.matmul.epilogue import Epilogue
from pallas_te.kernels.matmul.schedule import Schedule
from pallas_te.numerics import microscaling, scaling
from pallas_te.numerics.formats import INT8
from pallas_te.numerics.scheme import TENSOR, ScaleScheme

_LAYOUT = plgpu.Layout.TCGEN05
_SIDES = "lhs", "rhs"
_LOADER, _MULTIPLIER = 0, 1  # Warps of the last warpgroup.
_TMEM_COLUMNS = 512
# A promoting consumer's total takes 128 registers. It reads a piece at a time beside them.
_PROMOTED_COLUMNS = 128
_ISSUER_REGISTERS, _CONSUMER_REGISTERS = 56, 224
MX_TILE = 1, 32, 16  # The bytes of 128 rows' scales for one slice of K, as `tcgen05.cp` takes them.


@dataclasses.dataclass(frozen=True)
class BlackwellMatmul:
    """See the module's docstring. `dtypes` are those of the two operands and the output."""

    problem: Problem
    config: MatmulConfig
    dtypes: tuple[np.dtype, np.dtype, np.dtype]
    promotes: bool
    has_bias: bool
    sms: int
    scheme: ScaleScheme = TENSOR
    mn_major: Flags = (False, False)

    @property
    def name(self) -> str:
        parts = ["int8"] if self.dtypes[0] == INT8 else []
        if not self.scheme.is_global:
            parts.append(self.scheme.name)
        parts += [f"{side}t" for side, mn_major in zip(_SIDES, self.mn_major, strict=True) if mn_major]
        return "_".join(["matmul", *parts, "tcgen05", f"{self.config.tile_m}x{self.config.tile_n}"])

    @property
    def consumers(self) -> int:
        return self.config.tile_n // _PROMOTED_COLUMNS if self.promotes else 1

    @property
    def stages(self) -> int:
        return blackwell_stages(self.config, self.scheme, self.consumers)

    @property
    def grid(self) -> Grid:
        return Grid(self._schedule.clusters, self.config.cluster, self.consumers + 1, reduction_bytes=0)

    @property
    def loop_cost(self) -> LoopCost:
        held = 2 if self._has_blocks else 1  # One stage is being multiplied, and one promoted.
        in_flight = (self.stages - held) * self.config.blackwell_stage_bytes
        return LoopCost(in_flight, macs=self.config.step_macs, warpgroups=self.consumers)

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.problem, self.config, self.sms)

    @property
    def _epilogue(self) -> Epilogue:
        return Epilogue(self.dtypes[2], self.scheme, self.has_bias, self.config.tile_m, _LAYOUT)

    @property
    def _has_blocks(self) -> bool:
        return self.scheme.needs_promotion

    @property
    def _pair(self) -> str | None:
        return CLUSTER_AXIS if self.config.cluster > 1 else None

    @property
    def _buffers(self) -> int:
        return _TMEM_COLUMNS // self.config.tile_n if self.promotes else 2

    @property
    def _overlap(self) -> int:
        """The columns that the two accumulators share, where they would leave no room for MX scales.

        The consumer reads that piece first, so the next tile waits for one load and not for the epilogue.
        """
        return self._epilogue.width if self.scheme.is_packed and 2 * self.config.tile_n == _TMEM_COLUMNS else 0

    def outputs(self) -> Shapes:
        return self._epilogue.outputs(self.problem, self.config.split_k)

    def scratch(self) -> dict[str, Any]:
        config, stages, buffers = self.config, self.stages, self._buffers
        tmem = functools.partial(plgpu.TMEM, collective=config.cluster > 1)
        tiles = dict(zip(_SIDES, (config.tile_m, config.tile_n), strict=True))
        held = config.tile_m, config.tile_n // config.cluster
        scratch = {
            f"{side}_smem": memory.swizzled((stages, TILE_K, size) if mn_major else (stages, size, TILE_K), dtype)
            for side, size, mn_major, dtype in zip(_SIDES, held, self.mn_major, self.dtypes[:2], strict=True)
        }
        scratch |= self._epilogue.scratch(self.consumers)
        columns = buffers * config.tile_n - self._overlap
        scratch["acc"] = tmem((config.tile_m, columns), jnp.int32 if self.dtypes[0] == INT8 else jnp.float32)
        for side, size in tiles.items():
            if self._has_blocks:
                scratch[f"{side}_scale_smem"] = plgpu.SMEM((stages, size), jnp.float32)
            elif self.scheme.is_packed:
                scratch[f"{side}_scale_smem"] = plgpu.SMEM(
                    (stages, size // microscaling.ROWS, *MX_TILE), microscaling.E8M0
                )
                scratch[f"{side}_scale_tmem"] = tmem(
                    (size, microscaling.PER_WORD), microscaling.E8M0, layout=plgpu.TMEMLayout.SCALES_LAYOUT
                )
        if self._has_blocks:
            scratch["scaled"] = plgpu.Barrier(num_arrivals=2, num_barriers=stages)
        released = (
            plgpu.Barrier
            if config.cluster == 1
            else functools.partial(plgpu.ClusterBarrier, collective_axes=(CLUSTER_AXIS,), leader_tracked=True)
        )
        readers = 1 + self.consumers * self._has_blocks
        return scratch | {
            # It must not order the tensor core: jax 0.11 miscounts TMA's arrivals on a barrier that does.
            "full": plgpu.Barrier(num_arrivals=4 if self.scheme.is_packed else 2, num_barriers=stages),
            "empty": plgpu.Barrier(num_arrivals=readers, num_barriers=stages, orders_tensor_core=True),
            "ready": plgpu.Barrier(num_barriers=buffers, orders_tensor_core=True),
            "drained": released(num_arrivals=self.consumers, num_barriers=buffers, orders_tensor_core=True),
        }

    def body(self, refs: Refs) -> None:
        warpgroup, jobs = lax.axis_index(WARPGROUP_AXIS), self._schedule.share()
        lax.cond(
            warpgroup == self.consumers, lambda: self._issue(refs, jobs), lambda: self._consume(refs, jobs, warpgroup)
        )

    def _issue(self, refs: Refs, jobs: jax.Array) -> None:
        if self.consumers == 2:
            plgpu.set_max_registers(_ISSUER_REGISTERS, action="decrease")
        rank = lax.axis_index(CLUSTER_AXIS) if self._pair else jnp.int32(0)

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            pl.when(warp == _LOADER)(lambda: self._load(refs, jobs, rank))
            pl.when((warp == _MULTIPLIER) & (rank == 0))(lambda: self._multiply(refs, jobs))

    def _fetch(self, source: Any, destination: Any, barrier: Any, axis: int | None) -> None:
        """Gives each block its half of `source` along `axis`, or all of it, and tells the first block's barrier."""
        how = plgpu.CopyPartition.REPLICATED if axis is None else plgpu.CopyPartition.PARTITIONED(axis)
        options: dict[str, Any] = {"collective_axes": CLUSTER_AXIS, "leader_tracked": how} if self._pair else {}
        plgpu.copy_gmem_to_smem(source, destination, barrier, **options)

    def _load(self, refs: Refs, jobs: jax.Array, rank: jax.Array) -> None:
        config, steps, stages = self.config, self._schedule.steps, self.stages

        @pl.loop(0, jobs)
        def _(index: jax.Array) -> None:
            job = self._schedule.job(index, rank=0)
            windows = (job.row, config.tile_m * config.cluster), (job.column, config.tile_n)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                count = index * steps + step
                slot, k = lax.rem(count, stages), pl.ds((job.first + step) * TILE_K, TILE_K)
                pl.when(count >= stages)(lambda: plgpu.barrier_wait(refs.empty.at[slot]))
                full = refs.full.at[slot]
                for side, (start, size), mn_major in zip(_SIDES, windows, self.mn_major, strict=True):
                    window = (k, pl.ds(start, size)) if mn_major else (pl.ds(start, size), k)
                    codes = getattr(refs, side).at[job.batch, *window]
                    self._fetch(codes, getattr(refs, f"{side}_smem").at[slot], full, int(mn_major))
                    if not self.scheme.has_blocks:
                        continue
                    scales, staged = getattr(refs, f"{side}_scale_inv"), getattr(refs, f"{side}_scale_smem").at[slot]
                    if self._has_blocks:
                        own = pl.ds(start + rank * config.tile_m if side == "lhs" else start, staged.shape[0])
                        plgpu.copy_gmem_to_smem(
                            scales.at[job.batch, job.first + step, own], staged, refs.scaled.at[slot]
                        )
                    else:  # Both blocks' rows meet every column, so both need all the right operand's scales.
                        rows = pl.ds(lax.div(start, microscaling.ROWS), size // microscaling.ROWS)
                        self._fetch(
                            scales.at[job.batch, job.first + step, rows], staged, full, 0 if side == "lhs" else None
                        )

        # A block must outlive the last arrivals on its barriers.
        @pl.loop(0, jnp.minimum(jobs * steps, stages))
        def _(slot: jax.Array) -> None:
            plgpu.barrier_wait(refs.empty.at[slot])

    def _accumulator(self, refs: Refs, turn: jax.Array, offset: Any, columns: int) -> Any:
        start = lax.rem(turn, self._buffers) * (self.config.tile_n - self._overlap)
        return refs.acc.at[:, pl.ds(start + offset, columns)]

    def _multiply(self, refs: Refs, jobs: jax.Array) -> None:
        steps = self._schedule.steps
        turns, length = (jobs * steps, 1) if self.promotes else (jobs, steps)
        # Turns are read in order, so once the shared piece of one has been, all of the one before has too.
        lead = 1 if self._overlap else self._buffers

        def await_reading(turn: jax.Array) -> None:
            plgpu.barrier_wait(refs.drained.at[lax.rem(turn, self._buffers)])

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            pl.when(turn >= lead)(lambda: await_reading(turn - lead))

            @pl.loop(0, length)
            def _(step: jax.Array) -> None:
                slot = lax.rem(turn * length + step, self.stages)
                plgpu.barrier_wait(refs.full.at[slot])
                lhs, rhs = refs.lhs_smem.at[slot], refs.rhs_smem.at[slot]
                plgpu.tcgen05_mma(
                    self._accumulator(refs, turn, 0, self.config.tile_n),
                    lhs.transpose((1, 0)) if self.mn_major[0] else lhs,
                    rhs if self.mn_major[1] else rhs.transpose((1, 0)),
                    accumulate=step > 0,
                    collective_axis=self._pair,
                    **self._mx_scales(refs, slot),
                )
                plgpu.tcgen05_commit_arrive(refs.empty.at[slot], collective_axis=self._pair)

            plgpu.tcgen05_commit_arrive(refs.ready.at[lax.rem(turn, self._buffers)], collective_axis=self._pair)

        pl.loop(jnp.maximum(turns - lead, 0), turns)(await_reading)

    def _mx_scales(self, refs: Refs, slot: jax.Array) -> dict[str, Any]:
        """Moves a slot's scales to tensor memory.

        One place serves, as in CUTLASS. So a copy has to wait for the MMA before it, which PTX does not promise.
        """
        if not self.scheme.is_packed:
            return {}
        for side in _SIDES:
            staged, tmem = getattr(refs, f"{side}_scale_smem").at[slot], getattr(refs, f"{side}_scale_tmem")
            plgpu.async_copy_scales_to_tmem(staged, tmem, collective_axis=self._pair)
        return {"a_scale": refs.lhs_scale_tmem, "b_scale": refs.rhs_scale_tmem}

    def _consume(self, refs: Refs, jobs: jax.Array, consumer: jax.Array) -> None:
        if self.consumers == 2:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        factors = self._epilogue.tensor_factors(refs)

        @pl.loop(0, jobs)
        def _(index: jax.Array) -> None:
            if self.promotes:
                totals, job = self._promote(refs, consumer, index), self._schedule.job(index)
                job = job._replace(column=job.column + consumer * _PROMOTED_COLUMNS)
                self._epilogue.store_panels(refs, consumer, job, factors, totals)
            else:
                self._store(refs, index, factors)

        plgpu.wait_smem_to_gmem(0)

    def _read(self, refs: Refs, turn: jax.Array, offset: Any, columns: int, release: bool) -> jax.Array:
        value = plgpu.async_load_tmem(self._accumulator(refs, turn, offset, columns), layout=_LAYOUT)
        if release:
            plgpu.wait_load_tmem()
            plgpu.barrier_arrive(refs.drained.at[lax.rem(turn, self._buffers)])
        return value.astype(jnp.float32)

    def _store(self, refs: Refs, turn: jax.Array, factors: tuple[jax.Array, ...]) -> None:
        width, buffer = self._epilogue.width, lax.rem(turn, self._buffers)
        pieces = self.config.tile_n // width
        offsets: list[Any] = [piece * width for piece in range(pieces)]
        if self._overlap:  # The shared piece is the last of the first accumulator, and the first of the second.
            offsets = [lax.rem(piece + pieces - 1 + buffer, pieces) * width for piece in range(pieces)]

        def product(piece: int) -> jax.Array:
            if piece == 0:  # Not before, so that the first scales and bias load during the wait.
                plgpu.barrier_wait(refs.ready.at[buffer])
            return self._read(refs, turn, offsets[piece], width, piece == (0 if self._overlap else pieces - 1))

        self._epilogue.store(refs, 0, self._schedule.job(turn), factors, offsets, product)

    def _promote(self, refs: Refs, consumer: jax.Array, index: jax.Array) -> list[jax.Array]:
        steps, width, left = self._schedule.steps, self._epilogue.width, consumer * _PROMOTED_COLUMNS
        shape, pieces = (self.config.tile_m, width), _PROMOTED_COLUMNS // width

        def add_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            turn, totals, factors = index * steps + step, list(totals), []
            slot = lax.rem(turn, self.stages)
            if self._has_blocks:
                plgpu.barrier_wait(refs.scaled.at[slot])
                per_row = memory.load(refs.lhs_scale_smem.at[slot], _LAYOUT.reduce(1))
            if self.scheme.is_2d:
                both = scaling.safe_factors(per_row, refs.rhs_scale_smem[slot, left])
                factors = [memory.spread(factor, shape, 0) for factor in both]
            plgpu.barrier_wait(refs.ready.at[lax.rem(turn, self._buffers)])
            for piece in range(pieces):
                offset = left + piece * width
                product = self._read(refs, turn, offset, width, piece == pieces - 1)
                if self._has_blocks and not self.scheme.is_2d:
                    per_column = memory.load(refs.rhs_scale_smem.at[slot, pl.ds(offset, width)], _LAYOUT.reduce(0))
                    factors = [memory.spread(per_row, shape, 0), memory.spread(per_column, shape, 1)]
                totals[piece] += functools.reduce(operator.mul, factors, product)
                if self.consumers == 1 and piece < pieces - 1:  # With no cap on its registers, ptxas overreaches.
                    plgpu.wait_load_tmem()
            if self._has_blocks:
                plgpu.commit_smem()  # Orders our reads of the scales before TMA overwrites them.
                plgpu.barrier_arrive(refs.empty.at[slot])
            return totals

        return lax.fori_loop(0, steps, add_step, [memory.zeros(shape, _LAYOUT) for _ in range(pieces)])
