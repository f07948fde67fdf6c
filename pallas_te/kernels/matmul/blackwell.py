"""Blackwell's FP8, MXFP8, NVFP4 and int8 matmul kernel: persistent and warp-specialized.

One warp keeps a ring of shared-memory slots filled by TMA. Another multiplies them with `tcgen05.mma` into
accumulators in tensor memory. The accumulators are used in rotation, so a consumer warpgroup stores one tile while the
next is multiplied. In a cluster the first block issues MMAs of 256 rows for both blocks, and each block holds half of
the right operand.

A *fill* is the MMAs that go into one accumulator before it is read: usually all of a tile's k-steps. The tensor cores
apply packed scales, but not float32 block scales. With those, each k-step is a fill of its own, and consumers
of 128 columns each *promote* it: they scale it and add it to a total in registers.

A `FusedEpilogue` takes the place of the plain one, with a consumer for every 128 columns of its formula's value.
It needs a cluster, whose blocks then hold one part each of a gated activation's weight.

Barriers:
  * `full[slot]`, in the first block, completes when the cluster's operands and packed scales have landed.
  * `scaled[slot]` completes when this block's float32 scales have landed.
  * `empty[slot]` completes when the slot's MMAs are done, and the consumers have read any float32 scales.
  * `ready[buffer]` completes when a fill's MMAs are done.
  * `drained[buffer]`, in the first block, completes when the cluster's consumers have read that fill.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels import memory
from pallas_te.kernels.cast.reader import COLUMNS
from pallas_te.kernels.launch import CLUSTER_AXIS, WARPGROUP_AXIS, Grid, LoopCost, Refs, Shapes
from pallas_te.kernels.matmul.config import Dtypes, MatmulConfig, MnMajor, Problem, Ragged, blackwell_stages
from pallas_te.kernels.matmul.epilogue.fused import FusedEpilogue, Share
from pallas_te.kernels.matmul.epilogue.plain import Epilogue, Factors
from pallas_te.kernels.matmul.packed_scales import PackedScales
from pallas_te.kernels.matmul.schedule import SCHEDULES, Job, Schedule
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import INT8
from pallas_te.numerics.scheme import BLOCK_SIZE, TENSOR, ScaleScheme

_LAYOUT = plgpu.Layout.TCGEN05
_SIDES = "lhs", "rhs"
_LOADER, _MULTIPLIER = 0, 1  # Warps of the last warpgroup.
_TMEM_COLUMNS = 512
# A promoting consumer's total takes 128 registers. Beside the total it reads one strip at a time.
_PROMOTED_COLUMNS = 128
_ISSUER_REGISTERS, _CONSUMER_REGISTERS = 56, 224


def epilogue_shares(config: MatmulConfig, parts: int) -> tuple[int, int, int]:
    """The `consumers`, `rows` and `strips` of a `FusedEpilogue`. Each consumer takes a macrotile of the value."""
    return config.tile_n // parts // BLOCK_SIZE, config.tile_m, BLOCK_SIZE // COLUMNS


@dataclasses.dataclass(frozen=True)
class BlackwellMatmul:
    """See the module's docstring."""

    problem: Problem
    config: MatmulConfig
    dtypes: Dtypes
    promotes: bool
    has_bias: bool
    sms: int
    scheme: ScaleScheme = TENSOR
    mn_major: MnMajor = (False, False)
    fused: FusedEpilogue | None = None
    ragged: Ragged = ""

    @property
    def name(self) -> str:
        parts = [self.dtypes.kind] if self.dtypes.kind else []
        if not self.scheme.is_global:
            parts.append(self.scheme.name)
        parts += [f"{side}t" for side, mn_major in zip(_SIDES, self.mn_major, strict=True) if mn_major]
        name = "_".join([self._schedule.name, *parts, "tcgen05", f"{self.config.tile_m}x{self.config.tile_n}"])
        return f"{name}_{self.fused.name}" if self.fused else name

    @property
    def consumers(self) -> int:
        if self.fused:
            return self.fused.consumers
        return self.config.tile_n // _PROMOTED_COLUMNS if self.promotes else 1

    @property
    def stages(self) -> int:
        epilogue_bytes = self.fused.smem_bytes if self.fused else self.consumers * self.config.store_bytes
        return blackwell_stages(self.config, self.scheme, epilogue_bytes)

    @property
    def grid(self) -> Grid:
        return Grid(self._schedule.clusters, self.config.cluster, self.consumers + 1, reduction_bytes=0)

    @property
    def loop_cost(self) -> LoopCost:
        held = 2 if self._has_float32_blocks else 1  # One stage is being multiplied, and one promoted.
        in_flight = (self.stages - held) * self.config.blackwell_stage_bytes
        if self.fused:
            epilogue = self.fused.cost(self._schedule.k_steps, overlaps=True)
            return LoopCost(in_flight, macs=self.config.k_step_macs, epilogue=epilogue)
        return LoopCost(in_flight, macs=self.config.k_step_macs, warpgroups=self.consumers)

    @property
    def _schedule(self) -> Schedule:
        return SCHEDULES[self.ragged](self.problem, self.config, self.sms, self.fused.parts if self.fused else 1)

    @property
    def _epilogue(self) -> Epilogue:
        return Epilogue(self.dtypes.out, self.scheme, self.has_bias, self.config.tile_m, _LAYOUT)

    @property
    def _has_float32_blocks(self) -> bool:
        return self.scheme.needs_promotion

    @property
    def _packed_scales(self) -> PackedScales | None:
        return PackedScales(self.config, self.scheme) if self.scheme.is_packed else None

    @property
    def _pair(self) -> str | None:
        """The axis of a cluster of two blocks, if there is one."""
        return CLUSTER_AXIS if self.config.cluster > 1 else None

    @property
    def _buffers(self) -> int:
        return _TMEM_COLUMNS // self.config.tile_n if self.promotes else 2

    @property
    def _overlap(self) -> int:
        """The columns that the two accumulators share, where they would leave no room for packed scales.

        The consumer reads the shared strips first, so the next tile waits for a load and not for the epilogue.
        """
        if not self._packed_scales or 2 * self.config.tile_n < _TMEM_COLUMNS:
            return 0
        return memory.round_up(self._packed_scales.tmem_columns, self._epilogue.width)

    def outputs(self) -> Shapes:
        if self.fused:
            return self.fused.outputs(self.grid.blocks)
        return self._epilogue.outputs(self.problem, self.config.split_k)

    def scratch(self) -> dict[str, Any]:
        config, stages, buffers = self.config, self.stages, self._buffers
        held = config.tile_m, config.tile_n // config.cluster
        codes = self.dtypes.lhs, self.dtypes.rhs
        scratch = {
            f"{side}_smem": memory.swizzled((stages, *memory.oriented(size, self.dtypes.tile_k, mn_major)), dtype)
            for side, size, mn_major, dtype in zip(_SIDES, held, self.mn_major, codes, strict=True)
        }
        scratch |= self.fused.scratch() if self.fused else self._epilogue.scratch(self.consumers)
        columns = buffers * config.tile_n - self._overlap
        sums = jnp.int32 if self.dtypes.lhs == INT8 else jnp.float32
        scratch["acc"] = plgpu.TMEM((config.tile_m, columns), sums, collective=config.cluster > 1)
        if self._packed_scales:
            scratch |= self._packed_scales.scratch(stages)
        if self._has_float32_blocks:
            for side, size in zip(_SIDES, (config.tile_m, config.tile_n), strict=True):
                scratch[f"{side}_scale_smem"] = plgpu.SMEM((stages, size), jnp.float32)
            scratch["scaled"] = plgpu.Barrier(num_arrivals=2, num_barriers=stages)
        released = (
            plgpu.Barrier
            if config.cluster == 1
            else functools.partial(plgpu.ClusterBarrier, collective_axes=(CLUSTER_AXIS,), leader_tracked=True)
        )
        readers = 1  # The MMAs.
        if self._has_float32_blocks:
            readers += self.consumers
        copies = 2 + (self._packed_scales.copies if self._packed_scales else 0)
        return scratch | {
            # `full` must not order the tensor core: jax 0.11 miscounts TMA's arrivals on a barrier that does.
            "full": plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            "empty": plgpu.Barrier(num_arrivals=readers, num_barriers=stages, orders_tensor_core=True),
            "ready": plgpu.Barrier(num_barriers=buffers, orders_tensor_core=True),
            "drained": released(num_arrivals=self.consumers, num_barriers=buffers, orders_tensor_core=True),
        }

    def body(self, refs: Refs) -> None:
        warpgroup, jobs = lax.axis_index(WARPGROUP_AXIS), self._schedule.share(refs)
        if self.fused:
            jobs = self.fused.jobs_to_run(refs, jobs)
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

    def _fetch(self, barrier: Any, source: Any, destination: Any, axis: int | None) -> None:
        """Gives each block its half of `source` along `axis`, or all of it, and tells the first block's barrier."""
        how = plgpu.CopyPartition.REPLICATED if axis is None else plgpu.CopyPartition.PARTITIONED(axis)
        options: dict[str, Any] = {"collective_axes": CLUSTER_AXIS, "leader_tracked": how} if self._pair else {}
        plgpu.copy_gmem_to_smem(source, destination, barrier, **options)

    def _load(self, refs: Refs, jobs: jax.Array, rank: jax.Array) -> None:
        schedule, stages = self._schedule, self.stages

        def load_job(index: jax.Array, start: jax.Array, carry: None) -> None:
            job = schedule.job(refs, index, rank=0)

            @pl.loop(0, schedule.k_steps_of(refs, index))
            def _(k_step: jax.Array) -> None:
                count = start + k_step
                slot = lax.rem(count, stages)
                pl.when(count >= stages)(lambda: plgpu.barrier_wait(refs.empty.at[slot]))
                self._load_codes(refs, job, job.first_k_step + k_step, slot, rank)
                if self._has_float32_blocks:
                    self._load_float32_scales(refs, job, job.first_k_step + k_step, slot, rank)
                elif self._packed_scales:
                    fetch = functools.partial(self._fetch, refs.full.at[slot])
                    self._packed_scales.load(refs, schedule, job, job.first_k_step + k_step, slot, fetch)

        k_steps, _carry = schedule.run(refs, jobs, load_job, None)

        # A block must outlive the last arrivals on its barriers.
        @pl.loop(0, jnp.minimum(k_steps, stages))
        def _(slot: jax.Array) -> None:
            plgpu.barrier_wait(refs.empty.at[slot])

    def _load_codes(self, refs: Refs, job: Job, k_step: jax.Array, slot: jax.Array, rank: jax.Array) -> None:
        config, schedule, k = self.config, self._schedule, pl.ds(k_step * self.dtypes.tile_k, self.dtypes.tile_k)
        lhs_mn_major, rhs_mn_major = self.mn_major

        def fetch(codes: Any, window: Any, destination: Any, mn_major: bool) -> None:
            source = codes.at[job.batch_in(codes), *memory.oriented(window, k, mn_major)]
            self._fetch(refs.full.at[slot], source, destination, axis=1 if mn_major else 0)

        fetch(refs.lhs, pl.ds(job.row, config.tile_m * config.cluster), refs.lhs_smem.at[slot], lhs_mn_major)
        start = job.column
        if schedule.parts > 1:  # A block gets its half of the window that it names. That half has to be its own part.
            start = schedule.rhs_column(job, rank) - rank * schedule.part_columns
        fetch(refs.rhs, pl.ds(start, config.tile_n), refs.rhs_smem.at[slot], rhs_mn_major)

    def _load_float32_scales(self, refs: Refs, job: Job, k_step: jax.Array, slot: jax.Array, rank: jax.Array) -> None:
        rows, columns = (
            pl.ds(job.row + rank * self.config.tile_m, self.config.tile_m),
            pl.ds(job.column, self.config.tile_n),
        )
        for side, window in zip(_SIDES, (rows, columns), strict=True):
            scales = getattr(refs, f"{side}_scale_inv")
            source = scales.at[job.batch_in(scales), k_step, window]
            plgpu.copy_gmem_to_smem(source, getattr(refs, f"{side}_scale_smem").at[slot], refs.scaled.at[slot])

    def _accumulator(self, refs: Refs, fill: jax.Array, offset: Any, columns: int) -> Any:
        start = lax.rem(fill, self._buffers) * (self.config.tile_n - self._overlap)
        return refs.acc.at[:, pl.ds(start + offset, columns)]

    def _multiply(self, refs: Refs, jobs: jax.Array) -> None:
        # Fills are read in order, so once a fill's shared strips have been read, so has the whole fill before it.
        lead = 1 if self._overlap else self._buffers
        lhs_mn_major, rhs_mn_major = self.mn_major

        def await_reading(fill: jax.Array) -> None:
            plgpu.barrier_wait(refs.drained.at[lax.rem(fill, self._buffers)])

        def issue(fill: jax.Array, start: jax.Array, k_steps: Any) -> None:
            pl.when(fill >= lead)(lambda: await_reading(fill - lead))

            @pl.loop(0, k_steps)
            def _(k_step: jax.Array) -> None:
                slot = lax.rem(start + k_step, self.stages)
                plgpu.barrier_wait(refs.full.at[slot])
                lhs, rhs = refs.lhs_smem.at[slot], refs.rhs_smem.at[slot]
                plgpu.tcgen05_mma(
                    self._accumulator(refs, fill, 0, self.config.tile_n),
                    lhs.transpose((1, 0)) if lhs_mn_major else lhs,
                    rhs if rhs_mn_major else rhs.transpose((1, 0)),
                    accumulate=k_step > 0,
                    collective_axis=self._pair,
                    **(self._packed_scales.to_tmem(refs, slot, self._pair) if self._packed_scales else {}),
                )
                plgpu.tcgen05_commit_arrive(refs.empty.at[slot], collective_axis=self._pair)

            plgpu.tcgen05_commit_arrive(refs.ready.at[lax.rem(fill, self._buffers)], collective_axis=self._pair)

        def promote_each(start: Any, k_steps: Any) -> None:
            pl.loop(start, start + k_steps)(lambda fill: issue(fill, fill, 1))

        def issue_job(index: jax.Array, start: jax.Array, carry: None) -> None:
            k_steps = self._schedule.k_steps_of(refs, index)
            if self.promotes:
                promote_each(start, k_steps)
            else:
                issue(index, start, k_steps)

        if self.promotes and not self.ragged:
            # With a loop for each job here, ptxas adds moves to a dense kernel's main loop.
            all_k_steps = jobs * self._schedule.k_steps
            promote_each(0, all_k_steps)
        else:
            all_k_steps, _carry = self._schedule.run(refs, jobs, issue_job, None)
        fills = all_k_steps if self.promotes else jobs
        pl.loop(jnp.maximum(fills - lead, 0), fills)(await_reading)

    def _consume(self, refs: Refs, jobs: jax.Array, consumer: jax.Array) -> None:
        if self.consumers == 2:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        schedule, epilogue = self._schedule, self._epilogue
        factors, columns = epilogue.tensor_factors(refs), self.config.tile_n // self.consumers

        def own_columns(job: Job) -> Job:
            return job._replace(column=job.column + consumer * columns)

        def run_job(index: jax.Array, start: jax.Array, carry: None) -> None:
            if self.promotes:
                totals = self._promote(refs, consumer, start, schedule.k_steps_of(refs, index))
                job = own_columns(schedule.job(refs, index))
                epilogue.store_panels(refs, consumer, job, factors(job), totals)
            else:
                self._store(refs, index, factors)

        if self.fused:
            store = functools.partial(self._store_fused, refs, consumer, factors)
            row_amaxes = lax.fori_loop(0, jobs, store, self.fused.amaxes.before_first_tile())
            self.fused.amaxes.after_last_tile(refs, consumer, schedule.block(), self.grid.blocks, row_amaxes)
        else:
            schedule.run(refs, jobs, run_job, None)
            schedule.for_each_empty_tile(
                refs, jobs, lambda job: epilogue.fill(refs, consumer, own_columns(job), columns)
            )
        plgpu.wait_smem_to_gmem(0)

    def _read(self, refs: Refs, fill: jax.Array, offset: Any, columns: int, release: bool) -> jax.Array:
        value = plgpu.async_load_tmem(self._accumulator(refs, fill, offset, columns), layout=_LAYOUT)
        if release:
            plgpu.wait_load_tmem()
            plgpu.barrier_arrive(refs.drained.at[lax.rem(fill, self._buffers)])
        return value.astype(jnp.float32)

    def _store(self, refs: Refs, fill: jax.Array, factors: Factors) -> None:
        width, buffer = self._epilogue.width, lax.rem(fill, self._buffers)
        strips = self.config.tile_n // width
        offsets: list[Any] = [strip * width for strip in range(strips)]
        if (
            shared := self._overlap // width
        ):  # Those are the last of the first accumulator, and the first of the second.
            offsets = [lax.rem(strip + strips - shared + buffer * shared, strips) * width for strip in range(strips)]
        released_after = (shared or strips) - 1

        def product(strip: int) -> jax.Array:
            if strip == 0:  # Not before, so that the first scales and bias load during the wait.
                plgpu.barrier_wait(refs.ready.at[buffer])
            return self._read(refs, fill, offsets[strip], width, release=strip == released_after)

        job = self._schedule.job(refs, fill)
        self._epilogue.store(refs, 0, job, factors(job), offsets, product)

    def _store_fused(self, refs: Refs, consumer: jax.Array, factors: Factors, fill: jax.Array, row_amaxes: Any) -> Any:
        fused, schedule = self.fused, self._schedule
        assert fused
        job, buffer, left = schedule.job(refs, fill), lax.rem(fill, self._buffers), consumer * BLOCK_SIZE
        # The shared strip is the last of the first accumulator, and the first of the second.
        share = Share(consumer, job.row, job.column + left, buffer == 0 if self._overlap else None)
        released_after = 0 if self._overlap else fused.strips - 1
        own_factors = factors(job)
        fused.start(refs, share)
        fused.prefetch(refs, pl.ds(share.row, fused.rows), pl.ds(share.column, BLOCK_SIZE))
        plgpu.barrier_wait(refs.ready.at[buffer])

        def read(step: jax.Array, _: None) -> tuple[list[jax.Array], None]:
            offset, parts = left + fused.strip_at(share, step) * COLUMNS, []
            for part in range(schedule.parts):
                product = self._read(refs, fill, part * schedule.part_columns + offset, COLUMNS, release=False)
                plgpu.wait_load_tmem()
                parts.append(self._epilogue.rounded(refs, product, own_factors, schedule.rhs_column(job, part, offset)))
            pl.when(step == released_after)(lambda: plgpu.barrier_arrive(refs.drained.at[buffer]))
            return parts, None

        return fused.store(refs, share, read, None, row_amaxes)

    def _promote(self, refs: Refs, consumer: jax.Array, start: jax.Array, k_steps: Any) -> list[jax.Array]:
        width, left = self._epilogue.width, consumer * _PROMOTED_COLUMNS
        shape, strips = (self.config.tile_m, width), _PROMOTED_COLUMNS // width

        def add_k_step(k_step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            fill = start + k_step
            totals, factors = list(totals), []
            slot = lax.rem(fill, self.stages)
            if self._has_float32_blocks:
                plgpu.barrier_wait(refs.scaled.at[slot])
                per_row = memory.load(refs.lhs_scale_smem.at[slot], _LAYOUT.reduce(1))
            if self.scheme.is_2d:
                both = scaling.safe_factors(per_row, refs.rhs_scale_smem[slot, left])
                factors = [memory.spread(factor, shape, 0) for factor in both]
            plgpu.barrier_wait(refs.ready.at[lax.rem(fill, self._buffers)])
            for strip in range(strips):
                offset = left + strip * width
                product = self._read(refs, fill, offset, width, release=strip == strips - 1)
                if self._has_float32_blocks and not self.scheme.is_2d:
                    per_column = memory.load(refs.rhs_scale_smem.at[slot, pl.ds(offset, width)], _LAYOUT.reduce(0))
                    factors = [memory.spread(per_row, shape, 0), memory.spread(per_column, shape, 1)]
                totals[strip] += functools.reduce(operator.mul, factors, product)
                # With no cap on its registers, ptxas would overreach and load too many strips at once.
                if self.consumers == 1 and strip < strips - 1:
                    plgpu.wait_load_tmem()
            if self._has_float32_blocks:
                plgpu.commit_smem()  # Orders our reads of the scales before TMA overwrites them.
                plgpu.barrier_arrive(refs.empty.at[slot])
            return totals

        return lax.fori_loop(0, k_steps, add_k_step, [memory.zeros(shape, _LAYOUT) for _ in range(strips)])
