"""The order in which a persistent matmul's clusters take the tiles of the output, on either chip."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels import stream
from pallas_te.kernels.launch import BLOCK_AXIS, CLUSTER_AXIS
from pallas_te.kernels.matmul.config import MatmulConfig, Problem

# Tiles are walked down bands of this many rows. A wave of 132 or 148 tiles of 128 x 256 then covers
# a near-square patch of the output, which reads the fewest distinct operand bytes into L2.
_BAND_ROWS = 2048


class Job(NamedTuple):
    """Where a block's tile lies. `plane` indexes the output's batches and splits of K together, and `column` a part."""

    plane: jax.Array
    row: jax.Array
    column: jax.Array
    batch: jax.Array
    first_k_step: jax.Array


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Deals the jobs out round-robin to as many clusters as `sms` hold.

    If N is made of `parts`, as a gated activation's input is, a tile has the same columns of each part side by side.
    """

    problem: Problem
    config: MatmulConfig
    sms: int
    parts: int = 1

    @property
    def clusters(self) -> int:
        return min(self.config.jobs(self.problem), self.sms // self.config.cluster)

    @property
    def k_steps(self) -> int:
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

    def share(self) -> jax.Array:
        """How many jobs this block has."""
        return stream.share(self.config.jobs(self.problem), self.clusters)

    def job(self, index: jax.Array, rank: jax.Array | int | None = None) -> Job:
        """This block's job number `index`, or the matching job of the block with `rank` in the cluster."""
        config = self.config
        m_tiles, n_tiles = config.tiles(self.problem)
        job = lax.axis_index(BLOCK_AXIS) + index * self.clusters
        plane, tile = lax.div(job, m_tiles * n_tiles), lax.rem(job, m_tiles * n_tiles)
        band = _BAND_ROWS // (config.tile_m * config.cluster)
        top, within = lax.div(tile, band * n_tiles) * band, lax.rem(tile, band * n_tiles)
        height = jnp.minimum(band, m_tiles - top)
        row = top + lax.rem(within, height)
        if config.cluster > 1:
            row *= config.cluster
            row += lax.axis_index(CLUSTER_AXIS) if rank is None else rank
        batch, first_k_step = lax.div(plane, config.split_k), lax.rem(plane, config.split_k) * self.k_steps
        return Job(plane, row * config.tile_m, lax.div(within, height) * self.part_columns, batch, first_k_step)
