"""Hopper's FP8 and int8 matmul kernel: persistent and warp-specialized.

One producer warpgroup keeps a ring of shared-memory slots filled by TMA. One or two consumer
warpgroups each multiply 64 rows of the tile with `wgmma`. The ring runs on from one tile to
the next, so the next tile's operands arrive while the consumers store the finished tile.

Tensor and row scales are applied to the finished tile. Block scales come through the ring with
their k-step's operands, and are applied as each k-step's product is added to the float32 total.
With square blocks that takes one FMA an element if `can_combine_scales`; a second copy of the
consumer applies the two scales in turn, for values near the ends of float32's range.
A `FusedEpilogue` takes the finished tile in place of the plain one. Both consumers run it at once, while the
tensor cores wait: registers have no room for a second tile.
int8 differs only in its accumulator, an int32 that is converted as it is read, and a grouped matmul in its schedule.
Only 16-bit operands may be MN-major.

Barriers:
  * `full[slot]` completes when the slot's operands and scales have landed.
  * `empty[slot]` completes when every consumer of the cluster has read its scales and retired its MMAs.
  * `ping_pong[consumer]`, in precise mode, completes when the other consumer has issued its MMAs (ping-pong).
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
from pallas_te.kernels.matmul.config import WARPGROUP_ROWS, Dtypes, MatmulConfig, MnMajor, Problem, Ragged
from pallas_te.kernels.matmul.epilogue.fused import FusedEpilogue, Share
from pallas_te.kernels.matmul.epilogue.plain import Epilogue
from pallas_te.kernels.matmul.schedule import SCHEDULES, Job, Schedule
from pallas_te.kernels.memory import oriented
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import INT8
from pallas_te.numerics.recipe import Accumulation
from pallas_te.numerics.scheme import TENSOR, ScaleScheme

_LAYOUT = plgpu.Layout.WGMMA
# Three warpgroups start with 168 registers a thread. The producer gives up most of its share.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
# Precise mode holds a running total and a fresh accumulator. Over 256 columns the two would
# need 256 registers, so the accumulator covers one *panel* of 128 columns at a time.
_PRECISE_COLUMNS = 128
_PANEL = WARPGROUP_ROWS, _PRECISE_COLUMNS
# A fused epilogue's other matrices are asked for this long before a tile's last load. At an H100's bandwidth, that is
# about as long as the largest of them take to arrive.
_PREFETCH_K_STEPS = 8


def epilogue_shares(config: MatmulConfig, parts: int) -> tuple[int, int, int]:
    """The `consumers`, `rows` and `strips` of a `FusedEpilogue`. Each consumer keeps the rows that it multiplied."""
    return config.consumers, WARPGROUP_ROWS, config.tile_n // parts // COLUMNS


@dataclasses.dataclass(frozen=True)
class HopperMatmul:
    """See the module's docstring."""

    problem: Problem
    config: MatmulConfig
    dtypes: Dtypes
    accumulation: Accumulation
    has_bias: bool
    sms: int
    scheme: ScaleScheme = TENSOR
    fused: FusedEpilogue | None = None
    ragged: Ragged = ""
    mn_major: MnMajor = (False, False)

    @property
    def name(self) -> str:
        parts = [self._schedule.name, self.dtypes.kind, "" if self.scheme.is_global else self.scheme.name]
        parts += [f"{side}t" for side, mn_major in zip(("lhs", "rhs"), self.mn_major, strict=True) if mn_major]
        name = "_".join(filter(None, [*parts, self.accumulation, f"{self.config.tile_m}x{self.config.tile_n}"]))
        return f"{name}_{self.fused.name}" if self.fused else name

    def _accumulator(self, shape: tuple[int, int]) -> Any:
        return plgpu.ACC(shape, jnp.int32 if self.dtypes.lhs == INT8 else jnp.float32)

    @property
    def stages(self) -> int:
        return self.config.stages(self.scheme, self.fused.smem_bytes if self.fused else None)

    @property
    def _staged_scales(self) -> dict[str, int]:
        return self.config.staged_scales(self.scheme)

    @property
    def grid(self) -> Grid:
        return Grid(self._schedule.clusters, self.config.cluster, self.config.consumers + 1, reduction_bytes=0)

    @property
    def loop_cost(self) -> LoopCost:
        config = self.config  # The consumers hold up to two stages: one being read, one in flight.
        in_flight, awaits_mmas = (self.stages - 2) * config.stage_bytes, self.accumulation == "precise"
        epilogue = self.fused.cost(self._schedule.k_steps, overlaps=False) if self.fused else None
        return LoopCost(in_flight, 0, config.k_step_macs, config.consumers, awaits_mmas, epilogue)

    @property
    def _schedule(self) -> Schedule:
        return SCHEDULES[self.ragged](self.problem, self.config, self.sms, self.fused.parts if self.fused else 1)

    @property
    def _epilogue(self) -> Epilogue:
        return Epilogue(self.dtypes.out, self.scheme, self.has_bias, WARPGROUP_ROWS, _LAYOUT)

    @property
    def _is_ping_pong(self) -> bool:
        return self.accumulation == "precise" and self.config.consumers == 2

    def outputs(self) -> Shapes:
        if self.fused:
            return self.fused.outputs(self.grid.blocks)
        return self._epilogue.outputs(self.problem, self.config.split_k)

    def scratch(self) -> dict[str, Any]:
        config, stages = self.config, self.stages
        (lhs_mn_major, rhs_mn_major), tile_k = self.mn_major, self.dtypes.tile_k
        scratch = {
            "lhs_smem": memory.swizzled((stages, *oriented(config.tile_m, tile_k, lhs_mn_major)), self.dtypes.lhs),
            "rhs_smem": memory.swizzled((stages, *oriented(config.tile_n, tile_k, rhs_mn_major)), self.dtypes.rhs),
            **(self.fused.scratch() if self.fused else self._epilogue.scratch(config.consumers)),
        }
        for side, count in self._staged_scales.items():
            scratch[f"{side}_scale_smem"] = plgpu.SMEM((stages, count), jnp.float32)
        scratch["full"] = plgpu.Barrier(
            num_arrivals=1 + self._schedule.parts + len(self._staged_scales), num_barriers=stages
        )
        if config.cluster == 1:
            scratch["empty"] = plgpu.Barrier(num_arrivals=config.consumers, num_barriers=stages)
        else:
            scratch["empty"] = plgpu.ClusterBarrier(
                collective_axes=(CLUSTER_AXIS,), num_arrivals=config.consumers, num_barriers=stages
            )
        if self._is_ping_pong:
            scratch["ping_pong"] = plgpu.Barrier(num_barriers=2)
        return scratch

    def body(self, refs: Refs) -> None:
        warpgroup = lax.axis_index(WARPGROUP_AXIS)
        jobs = self._schedule.share(refs)
        if self.fused:
            jobs = self.fused.jobs_to_run(refs, jobs)
        lax.cond(
            warpgroup == self.config.consumers,
            lambda: self._produce(refs, jobs),
            lambda: self._consume(refs, jobs, warpgroup),
        )

    def _produce(self, refs: Refs, jobs: jax.Array) -> None:
        if self.config.consumers == 2:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        k_steps, _carry = self._schedule.run(refs, jobs, functools.partial(self._load, refs), None)

        # A block must outlive its neighbour's last arrivals on its barriers.
        @pl.loop(0, jnp.minimum(k_steps, self.stages))
        def _(slot: jax.Array) -> None:
            plgpu.barrier_wait(refs.empty.at[slot])

    def _load(self, refs: Refs, index: jax.Array, start: jax.Array, _: None) -> None:
        """Puts one job through the ring, which has taken `start` k-steps before."""
        config, schedule = self.config, self._schedule
        job, k_steps = schedule.job(refs, index), schedule.k_steps_of(refs, index)
        (lhs_mn_major, rhs_mn_major), tile_k = self.mn_major, self.dtypes.tile_k

        @pl.loop(0, k_steps)
        def _load_k_step(k_step: jax.Array) -> None:
            count = start + k_step
            slot, k = lax.rem(count, self.stages), pl.ds((job.first_k_step + k_step) * tile_k, tile_k)
            pl.when(count >= self.stages)(lambda: plgpu.barrier_wait(refs.empty.at[slot]))
            rows, columns = pl.ds(job.row, config.tile_m), pl.ds(job.column, config.tile_n)
            if fused := self.fused:
                is_time = k_step == max(k_steps - _PREFETCH_K_STEPS, 0)
                pl.when(is_time)(lambda: fused.prefetch(refs, rows, pl.ds(job.column, schedule.part_columns)))
            full = refs.full.at[slot]
            lhs = refs.lhs.at[job.batch_in(refs.lhs), *oriented(rows, k, lhs_mn_major)]
            plgpu.copy_gmem_to_smem(lhs, refs.lhs_smem.at[slot], full)
            for part in range(schedule.parts):
                width = schedule.part_columns
                own, buffered = pl.ds(schedule.rhs_column(job, part), width), pl.ds(part * width, width)
                plgpu.copy_gmem_to_smem(
                    refs.rhs.at[job.batch_in(refs.rhs), *oriented(own, k, rhs_mn_major)],
                    refs.rhs_smem.at[slot, *oriented(buffered, slice(None), rhs_mn_major)],
                    full,
                    collective_axes=CLUSTER_AXIS if config.cluster > 1 else None,
                )
            for side in self._staged_scales:
                scales, window = getattr(refs, f"{side}_scale_inv"), rows if side == "lhs" else columns
                source = scales.at[job.batch_in(scales), job.first_k_step + k_step, window]
                plgpu.copy_gmem_to_smem(source, getattr(refs, f"{side}_scale_smem").at[slot], full)

    def _consume(self, refs: Refs, jobs: jax.Array, consumer: jax.Array) -> None:
        if self.config.consumers == 2:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        schedule, epilogue = self._schedule, self._epilogue
        factors = epilogue.tensor_factors(refs)
        if self._is_ping_pong:
            pl.when(consumer == 1)(lambda: plgpu.barrier_arrive(refs.ping_pong.at[0]))

        def own_rows(job: Job) -> Job:
            return job._replace(row=job.row + consumer * WARPGROUP_ROWS)

        def run_job(combines_scales: bool, index: jax.Array, start: jax.Array, amaxes: Any) -> Any:
            if self.fused:
                job = own_rows(schedule.job(refs, index))
                self.fused.start(refs, Share(consumer, job.row, job.column))
            if self.accumulation == "fast":
                panels = self._accumulate_fast(refs, consumer, start, schedule.k_steps_of(refs, index))
            else:
                panels = self._accumulate_precisely(refs, consumer, start, index, combines_scales)
            job = own_rows(schedule.job(refs, index))
            if self.fused:
                return self._store_fused(refs, consumer, job, factors(job), panels, amaxes)
            return epilogue.store_panels(refs, consumer, job, factors(job), panels)

        def run_jobs(combines_scales: bool) -> None:
            first: Any = self.fused.amaxes.before_first_tile() if self.fused else None
            _, amaxes = schedule.run(refs, jobs, functools.partial(run_job, combines_scales), first)
            if self.fused:
                self.fused.amaxes.after_last_tile(refs, consumer, schedule.block(), self.grid.blocks, amaxes)

        if self.scheme.is_2d:
            lax.cond(refs.can_combine_scales[0] != 0, lambda: run_jobs(True), lambda: run_jobs(False))
        else:
            run_jobs(False)
        schedule.for_each_empty_tile(
            refs, jobs, lambda job: epilogue.fill(refs, consumer, own_rows(job), self.config.tile_n)
        )
        if self._is_ping_pong:
            pl.when(consumer == 0)(lambda: plgpu.barrier_wait(refs.ping_pong.at[0]))
        plgpu.wait_smem_to_gmem(0)

    def _store_fused(
        self, refs: Refs, consumer: jax.Array, job: Job, factors: Any, panels: list[jax.Array], amaxes: Any
    ) -> Any:
        """Rounds the whole tile first, which frees half its registers for the formula."""
        assert self.fused
        epilogue, schedule = self._epilogue, self._schedule

        def rounded(part: int, offset: int) -> jax.Array:
            product = epilogue.strip_of(panels, part * schedule.part_columns + offset)
            return epilogue.rounded(refs, product, factors, schedule.rhs_column(job, part, offset))

        offsets = range(0, schedule.part_columns, COLUMNS)
        strips = [[rounded(part, offset) for part in range(schedule.parts)] for offset in offsets]

        def read(_: Any, strips: list[list[jax.Array]]) -> Any:
            """Registers cannot be indexed, so the strips move up as in a queue."""
            return strips[0], strips[1:] + strips[-1:]

        return self.fused.store(refs, Share(consumer, job.row, job.column), read, strips, amaxes)

    def _multiply(self, refs: Refs, acc: Any, consumer: jax.Array, slot: jax.Array, column: int = 0) -> None:
        lhs_mn_major, rhs_mn_major = self.mn_major
        rows, columns = pl.ds(consumer * WARPGROUP_ROWS, WARPGROUP_ROWS), pl.ds(column, acc.shape[1])
        lhs = refs.lhs_smem.at[slot, *oriented(rows, slice(None), lhs_mn_major)]
        rhs = refs.rhs_smem.at[slot, *oriented(columns, slice(None), rhs_mn_major)]
        plgpu.wgmma(acc, lhs.transpose((1, 0)) if lhs_mn_major else lhs, rhs if rhs_mn_major else rhs.transpose((1, 0)))

    def _accumulate_fast(self, refs: Refs, consumer: jax.Array, start: jax.Array, k_steps: Any) -> list[jax.Array]:
        stages = self.stages

        def run(acc: Any) -> jax.Array:
            @pl.loop(0, k_steps)
            def _(k_step: jax.Array) -> None:
                slot = lax.rem(start + k_step, stages)
                plgpu.barrier_wait(refs.full.at[slot])
                self._multiply(refs, acc, consumer, slot)
                # This k-step's MMAs stay in flight, so the previous slot is the one that comes free.
                plgpu.wgmma_wait(1)
                pl.when(k_step > 0)(lambda: plgpu.barrier_arrive(refs.empty.at[lax.rem(start + k_step - 1, stages)]))

            total = acc[...]
            plgpu.barrier_arrive(refs.empty.at[lax.rem(start + k_steps - 1, stages)])
            return total.astype(jnp.float32)

        return [pl.run_scoped(run, self._accumulator((WARPGROUP_ROWS, self.config.tile_n)))]

    def _accumulate_precisely(
        self, refs: Refs, consumer: jax.Array, start: jax.Array, index: jax.Array, combines_scales: bool
    ) -> list[jax.Array]:
        job = self._schedule.job(refs, index) if self.scheme.is_2d else None
        k_steps = self._schedule.k_steps_of(refs, index)

        def panel_product(slot: jax.Array, panel: int, acc: Any) -> jax.Array:
            # Consumers strictly alternate, so one adds to its total while the other's MMAs run.
            if self._is_ping_pong:
                plgpu.barrier_wait(refs.ping_pong.at[consumer])
            self._multiply(refs, acc, consumer, slot, panel * _PRECISE_COLUMNS)
            if self._is_ping_pong:
                plgpu.barrier_arrive(refs.ping_pong.at[1 - consumer])
            return acc[...].astype(jnp.float32)

        def square_scales(k_step: Any) -> list[jax.Array]:
            return [] if job is None else self._square_scales(refs, job, k_step)

        def add_k_step(k_step: jax.Array, carry: tuple[list[jax.Array], list[jax.Array], jax.Array]) -> Any:
            totals, squares, slot = carry
            totals = list(totals)
            # Load square scales a k-step ahead, or a consumer would wait for them while it holds up the other.
            next_squares = square_scales(jnp.minimum(k_step + 1, k_steps - 1))
            plgpu.barrier_wait(refs.full.at[slot])
            if self._staged_scales:
                rows = pl.ds(consumer * WARPGROUP_ROWS, WARPGROUP_ROWS)
                per_row = memory.load(refs.lhs_scale_smem.at[slot, rows], _LAYOUT.reduce(1))
            for panel in range(len(totals)):
                product = pl.run_scoped(functools.partial(panel_product, slot, panel), self._accumulator(_PANEL))
                factors = []
                if combines_scales:
                    factors = [memory.spread(per_row * squares[panel], _PANEL, 0)]
                elif self.scheme.is_2d:
                    factors = [memory.spread(x, _PANEL, 0) for x in scaling.safe_factors(per_row, squares[panel])]
                elif self.scheme.has_blocks:
                    columns = pl.ds(panel * _PRECISE_COLUMNS, _PRECISE_COLUMNS)
                    per_column = memory.load(refs.rhs_scale_smem.at[slot, columns], _LAYOUT.reduce(0))
                    factors = [memory.spread(per_row, _PANEL, 0), memory.spread(per_column, _PANEL, 1)]
                if panel == len(totals) - 1:
                    if factors:
                        plgpu.commit_smem()  # Orders our reads of the scales before TMA overwrites them.
                    plgpu.barrier_arrive(refs.empty.at[slot])
                totals[panel] += functools.reduce(operator.mul, factors, product)
            # The slot is counted, since `lax.rem` costs issue slots that the narrow tile does not have.
            return totals, next_squares, jnp.where(slot == self.stages - 1, 0, slot + 1)

        zeros = [memory.zeros(_PANEL, _LAYOUT) for _ in range(self.config.tile_n // _PRECISE_COLUMNS)]
        totals, _, _ = lax.fori_loop(0, k_steps, add_k_step, (zeros, square_scales(0), lax.rem(start, self.stages)))
        return totals

    def _square_scales(self, refs: Refs, job: Job, k_step: jax.Array) -> list[jax.Array]:
        """One scalar a panel, from global memory: in the ring they would cost the widest tile a stage."""
        schedule = self._schedule
        places = (divmod(start, schedule.part_columns) for start in range(0, self.config.tile_n, _PRECISE_COLUMNS))
        columns = (schedule.rhs_column(job, part, offset) for part, offset in places)
        scales = refs.rhs_scale_inv
        return [scales[job.batch_in(scales), job.first_k_step + k_step, column] for column in columns]
