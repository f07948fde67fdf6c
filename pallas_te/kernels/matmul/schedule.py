"""The order in which a persistent matmul's clusters take the tiles of the output, on either chip.

A kernel asks its schedule where each job's operands lie and how long its sum is, and is otherwise the same for a dense
matmul and a grouped one. The grouped schedules read that from tables, which `tables` makes of the `Groups`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_te.kernels import stream
from pallas_te.kernels.groups import BAND, Groups
from pallas_te.kernels.launch import BLOCK_AXIS, CLUSTER_AXIS, Refs
from pallas_te.kernels.matmul.config import MatmulConfig, Problem, Ragged
from pallas_te.kernels.memory import round_up

# Tiles are walked down swaths of this many rows. A wave of 132 or 148 tiles of 128 x 256 then covers
# a near-square patch of the output, which reads the fewest distinct operand bytes into L2.
_SWATH_ROWS = 2048


class Job(NamedTuple):
    """Where a block's tile lies. `plane` indexes the output's batches and splits of K together, and `column` a part.

    In a grouped matmul, `batch` is the group.
    """

    plane: Any
    row: jax.Array
    column: jax.Array
    batch: jax.Array
    first_k_step: Any

    def batch_in(self, operand: Any) -> Any:
        """Its index in an operand's first dimension. An operand that has all groups side by side has just one."""
        return self.batch if operand.shape[0] > 1 else 0


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Deals the jobs of a dense matmul out round-robin to as many clusters as `sms` hold.

    If N is made of `parts`, as a gated activation's input is, a tile has the same columns of each part side by side.
    """

    problem: Problem
    config: MatmulConfig
    sms: int
    parts: int = 1
    name: ClassVar[str] = "matmul"

    @staticmethod
    def tables(groups: Groups, tile_k: int) -> dict[str, jax.Array]:
        """The operands that the schedule reads, for k-steps of `tile_k` terms."""
        return {}

    @property
    def clusters(self) -> int:
        return min(self.config.jobs(self.problem), self.sms // self.config.cluster)

    @property
    def k_steps(self) -> int:
        """The most that a job has."""
        return self.config.k_steps(self.problem)

    @property
    def part_columns(self) -> int:
        """How many columns of one part a tile has."""
        return self.config.tile_n // self.parts

    def rhs_column(self, job: Job, part: Any, offset: Any = 0) -> jax.Array:
        """Where in N the column lies that is `offset` into a tile's share of `part`."""
        return job.column + offset if self.parts == 1 else part * (self.problem.n // self.parts) + job.column + offset

    def block(self) -> jax.Array:
        """This block's number in the grid."""
        cluster, size = lax.axis_index(BLOCK_AXIS), self.config.cluster
        return cluster if size == 1 else cluster * size + lax.axis_index(CLUSTER_AXIS)

    def share(self, refs: Refs) -> jax.Array:
        """How many jobs this block has."""
        return stream.share(self.config.jobs(self.problem), self.clusters)

    def job(self, refs: Refs, index: jax.Array, rank: jax.Array | int | None = None) -> Job:
        """This block's job number `index`, or the matching job of the block with `rank` in the cluster."""
        plane, tile = self._plane_and_tile(index)
        row, column = self._corner(tile, self.config.tiles(self.problem)[0], rank)
        split_k = self.config.split_k
        return Job(plane, row, column, lax.div(plane, split_k), lax.rem(plane, split_k) * self.k_steps)

    def k_steps_of(self, refs: Refs, index: jax.Array) -> Any:
        """How many k-steps that job has: at least one."""
        return self.k_steps

    def run[Carry](
        self, refs: Refs, jobs: jax.Array, body: Callable[[jax.Array, jax.Array, Carry], Carry], carry: Carry
    ) -> tuple[jax.Array, Carry]:
        """Loops `body(index, k_steps_before, carry)` over `jobs` jobs. Returns all their k-steps, and the carry."""
        carry = lax.fori_loop(0, jobs, lambda index, carry: body(index, index * self.k_steps, carry), carry)
        return jobs * self.k_steps, carry

    def for_each_empty_tile(self, refs: Refs, jobs: jax.Array, fill: Callable[[Job], None]) -> None:
        """After this block's `jobs`, calls `fill` for its share of the output that has no terms."""

    def _number(self, index: jax.Array) -> jax.Array:
        """The job's number among those of all clusters."""
        return lax.axis_index(BLOCK_AXIS) + index * self.clusters

    def _plane_and_tile(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        m_tiles, n_tiles = self.config.tiles(self.problem)
        number = self._number(index)
        return lax.div(number, m_tiles * n_tiles), lax.rem(number, m_tiles * n_tiles)

    def _corner(self, tile: jax.Array, m_tiles: Any, rank: jax.Array | int | None) -> tuple[jax.Array, jax.Array]:
        """The first row and column of a block's part of a cluster's `tile`."""
        config = self.config
        _, n_tiles = config.tiles(self.problem)
        swath = _SWATH_ROWS // (config.tile_m * config.cluster)
        top, within = lax.div(tile, swath * n_tiles) * swath, lax.rem(tile, swath * n_tiles)
        height = jnp.minimum(swath, m_tiles - top)
        row = top + lax.rem(within, height)
        if config.cluster > 1:
            row *= config.cluster
            row += lax.axis_index(CLUSTER_AXIS) if rank is None else rank
        return row * config.tile_m, lax.div(within, height) * self.part_columns


class RaggedRows(Schedule):
    """A grouped fprop or dgrad. Each band of the left operand meets its own group's right operand."""

    name = "matmul_ragged_m"

    @staticmethod
    def tables(groups: Groups, tile_k: int) -> dict[str, jax.Array]:
        return {"used_rows": groups.used_rows[None], "band_groups": groups.band_groups}

    def _m_tiles(self, refs: Refs) -> jax.Array:
        return lax.div(refs.used_rows[0], self.config.tile_m * self.config.cluster)

    def share(self, refs: Refs) -> jax.Array:
        _, n_tiles = self.config.tiles(self.problem)
        return stream.share(self._m_tiles(refs) * n_tiles, self.clusters)

    def job(self, refs: Refs, index: jax.Array, rank: jax.Array | int | None = None) -> Job:
        row, column = self._corner(self._number(index), self._m_tiles(refs), rank)
        return Job(0, row, column, refs.band_groups[lax.div(row, BAND)], 0)


class RaggedSum(Schedule):
    """A grouped wgrad. Each group has an output of its own, which sums over that group's bands.

    The groups that have rows take their turns first. The rest never enter the pipeline, and are only filled.
    """

    name = "matmul_ragged_k"

    @staticmethod
    def tables(groups: Groups, tile_k: int) -> dict[str, jax.Array]:
        order = jnp.argsort(groups.sizes == 0, stable=True).astype(jnp.int32)
        return {
            "busy_groups": jnp.count_nonzero(groups.sizes).astype(jnp.int32)[None],
            "turn_groups": order,
            "turn_first_k_steps": groups.starts[order] // tile_k,
            "turn_k_steps": round_up(groups.sizes[order], tile_k) // tile_k,
            "fill": groups.fill[None],
        }

    def share(self, refs: Refs) -> jax.Array:
        m_tiles, n_tiles = self.config.tiles(self.problem)
        return stream.share(refs.busy_groups[0] * (m_tiles * n_tiles), self.clusters)

    def job(self, refs: Refs, index: jax.Array, rank: jax.Array | int | None = None) -> Job:
        turn, tile = self._plane_and_tile(index)
        row, column = self._corner(tile, self.config.tiles(self.problem)[0], rank)
        group = refs.turn_groups[turn]
        return Job(group, row, column, group, refs.turn_first_k_steps[turn])

    def k_steps_of(self, refs: Refs, index: jax.Array) -> jax.Array:
        turn, _ = self._plane_and_tile(index)
        # Unless the compiler knows that the main loop runs, it keeps a second set of totals, and spills.
        return jnp.maximum(refs.turn_k_steps[turn], 1)

    def run[Carry](
        self, refs: Refs, jobs: jax.Array, body: Callable[[jax.Array, jax.Array, Carry], Carry], carry: Carry
    ) -> tuple[jax.Array, Carry]:
        def counted(index: jax.Array, state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            k_steps_before, carry = state
            return k_steps_before + self.k_steps_of(refs, index), body(index, k_steps_before, carry)

        return lax.fori_loop(0, jobs, counted, (jnp.int32(0), carry))

    def for_each_empty_tile(self, refs: Refs, jobs: jax.Array, fill: Callable[[Job], None]) -> None:
        pl.loop(jobs, super().share(refs))(lambda index: fill(self.job(refs, index)))


SCHEDULES: dict[Ragged, type[Schedule]] = {"": Schedule, "m": RaggedRows, "k": RaggedSum}
