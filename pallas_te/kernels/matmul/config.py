"""Which tile, cluster, pipeline depth and split of K a matmul runs with. Pure arithmetic."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_te.kernels.target import CARDS, SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK, Chip
from pallas_te.numerics.formats import E2M1, FORMATS, Float
from pallas_te.numerics.scheme import TENSOR, ScaleScheme

# A *k-step* multiplies this many bytes of K: one swizzle span, and the interval of precise accumulation.
TILE_K = 128
WARPGROUP_ROWS = 64
# Each consumer stores through two buffers of its rows by 128 bytes.
STORE_BUFFERS, STORE_ROW_BYTES = 2, 128
_BARRIER_BYTES = 1024
_USABLE_SMEM = SMEM_PER_SM - SMEM_RESERVED_PER_BLOCK - _BARRIER_BYTES

# (tile_m, tile_n, cluster). Clusters pay where L2 bandwidth binds, which is with many tiles.
# `tcgen05.mma` runs at half rate on fewer than 128 rows.
_TILES: dict[Chip, tuple[tuple[int, int, int], ...]] = {
    "hopper": ((128, 256, 2), (128, 256, 1), (128, 128, 2), (128, 128, 1), (64, 128, 1)),
    "blackwell": ((128, 256, 2), (128, 256, 1), (128, 128, 1)),
}
_SPLITS = (1, 2, 4, 8, 16)
_MIN_K_STEPS_PER_SPLIT = 4

# Estimates for an H100 and a B200, in clocks. Only their ratios matter.
_L2_BYTES_PER_CLOCK: dict[Chip, int] = {"hopper": 4096, "blackwell": 8192}  # What L2 gives the chip.
_SM_BYTES_PER_CLOCK = 64  # What one SM can take.
_LAUNCH_CLOCKS = 5000


type MnMajor = tuple[bool, bool]  # A flag for the left operand, and one for the right.
type Ragged = str  # The dimension that is cut into groups: "m", "k", or "" for none.


def terms_per_k_step(dtype: DTypeLike) -> int:
    """128 for codes of a byte."""
    return 8 * TILE_K // jax.dtypes.itemsize_bits(dtype)


class Dtypes(NamedTuple):
    """The dtypes that a matmul kernel reads and writes."""

    lhs: np.dtype
    rhs: np.dtype
    out: np.dtype

    @property
    def tile_k(self) -> int:
        """The terms in a k-step. Only a grouped matmul takes 16-bit operands, for which XLA has no kernel."""
        return terms_per_k_step(self.lhs)

    @property
    def kind(self) -> str:
        """How a kernel's name gives operands that are not narrow floats."""
        return "" if isinstance(FORMATS.get(self.lhs), Float) else self.lhs.name


class Problem(NamedTuple):
    """`batch` products of `(m, k)` by `(n, k)`. For a kernel, `k` counts bytes."""

    batch: int
    m: int
    n: int
    k: int


@dataclasses.dataclass(frozen=True)
class MatmulConfig:
    """One way to run the matmul kernel.

    Attributes:
      tile_m: A block's rows: on Hopper, 64 for each consumer warpgroup.
      tile_n: Its columns.
      cluster: How many blocks, stacked along M, share each load of the right operand, and on Blackwell each MMA.
      split_k: How many blocks share a tile's contraction. XLA adds their float32 results.
    """

    tile_m: int
    tile_n: int
    cluster: int = 1
    split_k: int = 1

    @property
    def consumers(self) -> int:
        return self.tile_m // WARPGROUP_ROWS

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * TILE_K

    @property
    def blackwell_stage_bytes(self) -> int:
        """On Blackwell a block holds only its share of the right operand."""
        return (self.tile_m + self.tile_n // self.cluster) * TILE_K

    def staged_scales(self, scheme: ScaleScheme) -> dict[str, int]:
        """How many of each operand's scales travel through the ring with each k-step."""
        if not scheme.needs_promotion:
            return {}
        return {"lhs": self.tile_m} if scheme.is_2d else {"lhs": self.tile_m, "rhs": self.tile_n}

    @property
    def store_bytes(self) -> int:
        """The plain epilogue's buffers for a tile's rows."""
        return self.tile_m * STORE_BUFFERS * STORE_ROW_BYTES

    def stages(self, scheme: ScaleScheme = TENSOR, epilogue_bytes: int | None = None) -> int:
        """The length of Hopper's ring: as many stages as shared memory holds beside the epilogue's buffers."""
        stage = self.stage_bytes + 4 * sum(self.staged_scales(scheme).values())
        return (_USABLE_SMEM - (epilogue_bytes or self.store_bytes)) // stage

    @property
    def k_step_macs(self) -> int:
        """A block's multiply-adds for one k-step."""
        return self.tile_m * self.tile_n * TILE_K

    def tiles(self, problem: Problem) -> tuple[int, int]:
        """How many cluster-sized tiles cover M and N."""
        return pl.cdiv(problem.m, self.tile_m * self.cluster), pl.cdiv(problem.n, self.tile_n)

    def jobs(self, problem: Problem) -> int:
        """How many jobs the clusters share: one for each tile, in each batch and split of K."""
        m_tiles, n_tiles = self.tiles(problem)
        return problem.batch * self.split_k * m_tiles * n_tiles

    def k_steps(self, problem: Problem) -> int:
        """How many k-steps each job has."""
        return pl.cdiv(problem.k, TILE_K) // self.split_k

    def __str__(self) -> str:
        return f"{self.tile_m}x{self.tile_n} cluster {self.cluster} split {self.split_k}"


# A grouped matmul's tile is as tall as a band, and its sum is never split.
GROUPED_CONFIGS = MatmulConfig(128, 256, cluster=2), MatmulConfig(128, 256), MatmulConfig(128, 128)


def scale_words(scheme: ScaleScheme) -> int:
    """How many 32-bit scales or words of scales a row of either operand has in a k-step."""
    if scheme.is_two_level:
        return terms_per_k_step(E2M1.dtype) // scheme.span
    return 1 if scheme.has_blocks else 0


def blackwell_stages(config: MatmulConfig, scheme: ScaleScheme, epilogue_bytes: int) -> int:
    """As many stages as shared memory holds."""
    scales = 4 * scale_words(scheme) * (config.tile_m + config.tile_n)
    return (_USABLE_SMEM - epilogue_bytes) // (config.blackwell_stage_bytes + scales)


def can_run(config: MatmulConfig, problem: Problem, chip: Chip = "hopper") -> bool:
    """Whether `chip`'s kernel exists in this configuration, and its clusters and splits divide `problem`."""
    return (
        (config.tile_m, config.tile_n, config.cluster) in _TILES[chip]
        and config.split_k in _SPLITS
        and pl.cdiv(problem.m, config.tile_m) % config.cluster == 0
        and pl.cdiv(problem.k, TILE_K) % config.split_k == 0
    )


def candidates(problem: Problem, sms: int, chip: Chip = "hopper") -> list[MatmulConfig]:
    """Every configuration that `pick` or the tuner may choose for `problem`."""

    def is_worth_trying(config: MatmulConfig) -> bool:
        # Splitting K pays only while it puts idle SMs to work.
        fills_idle_sms = config.jobs(problem) * config.cluster <= sms
        is_long_enough = config.k_steps(problem) >= _MIN_K_STEPS_PER_SPLIT
        return config.cluster <= sms and (config.split_k == 1 or (fills_idle_sms and is_long_enough))

    configs = (MatmulConfig(*tile, split) for tile in _TILES[chip] for split in _SPLITS)
    return [config for config in configs if can_run(config, problem, chip) and is_worth_trying(config)]


def estimate_clocks(config: MatmulConfig, problem: Problem, sms: int, chip: Chip = "hopper") -> float:
    """Whole waves of tiles, each k-step bound by the tensor cores or by its loads."""
    jobs, clusters = config.jobs(problem), sms // config.cluster
    busy_sms = min(jobs, clusters) * config.cluster
    from_l2 = (config.tile_m + config.tile_n / config.cluster) * TILE_K
    card, l2_rate = CARDS[chip], _L2_BYTES_PER_CLOCK[chip]
    stage_bytes = config.stage_bytes if chip == "hopper" else config.blackwell_stage_bytes
    k_step = max(
        config.k_step_macs / card.macs_per_sm_clock,
        from_l2 * busy_sms / l2_rate,
        stage_bytes / _SM_BYTES_PER_CLOCK,
    )
    mainloop = config.k_steps(problem) * k_step
    epilogue = 500 + config.tile_m * config.tile_n / 32
    waves = pl.cdiv(jobs, clusters)
    if chip == "hopper":
        clocks = waves * (mainloop + epilogue)
    else:  # Every epilogue but the last runs beside the next tile's mainloop.
        clocks = mainloop + (waves - 1) * max(mainloop, epilogue) + epilogue
    # A soft maximum: where reading the operands sets the pace, more SMs still hide the latency better.
    clocks = math.hypot(clocks, problem.batch * (problem.m + problem.n) * problem.k / card.dram_bytes_per_clock)
    if config.split_k > 1:
        partial_bytes = 4 * config.split_k * problem.batch * problem.m * problem.n
        clocks += _LAUNCH_CLOCKS + 2 * partial_bytes / l2_rate
    return clocks


@functools.cache
def pick(problem: Problem, sms: int, chip: Chip = "hopper") -> MatmulConfig:
    """The candidate with the lowest estimated time; of equals, the one with the larger tile."""
    return min(candidates(problem, sms, chip), key=lambda config: estimate_clocks(config, problem, sms, chip))
