"""The scales that Blackwell's tensor cores apply, MXFP8's and NVFP4's, on their way from words to tensor memory.

A *scale tile* is one word of each of 128 rows: 512 bytes, which `tcgen05.cp` takes as 32 lines of 16.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels.launch import Refs
from pallas_te.kernels.matmul.config import MatmulConfig, scale_words
from pallas_te.kernels.matmul.schedule import Job, Schedule
from pallas_te.kernels.memory import resize, round_up
from pallas_te.numerics import microscaling
from pallas_te.numerics.microscaling import ROWS
from pallas_te.numerics.scheme import ScaleScheme

_LINES, _LINE_BYTES = 32, 16
_SIDES = "lhs", "rhs"


def as_operand(words: jax.Array, scheme: ScaleScheme) -> jax.Array:
    """From `(batch, words, rows)` to bytes `(batch, words, lines, 16)`, padded to whole k-steps and tiles."""
    batch, count, rows = words.shape
    # A zero byte is a finite scale, here and where TMA fills.
    padded = resize(words, (batch, round_up(count, scale_words(scheme)), round_up(rows, ROWS)))
    if rows % ROWS:
        padded = microscaling.interleaved(padded, 1)
    return lax.bitcast_convert_type(padded, scheme.scale_dtype).reshape(*padded.shape[:2], -1, _LINE_BYTES)


@dataclasses.dataclass(frozen=True)
class PackedScales:
    """Both operands' scales travel through the ring with their k-step's codes."""

    config: MatmulConfig
    scheme: ScaleScheme

    @property
    def _rows(self) -> dict[str, int]:
        """Both blocks of a cluster meet every column, so each needs all the right operand's scales."""
        return {"lhs": self.config.tile_m, "rhs": self.config.tile_n}

    @property
    def copies(self) -> int:
        """How many `load` starts: one for each 128 rows."""
        return sum(self._rows.values()) // ROWS

    @property
    def tmem_columns(self) -> int:
        """A scale tile takes four."""
        return 4 * self.copies * scale_words(self.scheme)

    def scratch(self, stages: int) -> dict[str, Any]:
        words, dtype, scratch = scale_words(self.scheme), self.scheme.scale_dtype, {}
        for side, rows in self._rows.items():
            scratch[f"{side}_scale_smem"] = plgpu.SMEM((stages, rows // ROWS, words, _LINES, _LINE_BYTES), dtype)
            scratch[f"{side}_scale_tmem"] = plgpu.TMEM(
                (rows, words * microscaling.PER_WORD),
                dtype,
                layout=plgpu.TMEMLayout.SCALES_LAYOUT,
                collective=self.config.cluster > 1,
            )
        return scratch

    def load(
        self, refs: Refs, schedule: Schedule, job: Job, k_step: Any, slot: Any, fetch: Callable[[Any, Any, Any], None]
    ) -> None:
        """`fetch(source, destination, axis)` gives each block its half along `axis`, or with `None` all."""
        words = pl.ds(k_step * scale_words(self.scheme), scale_words(self.scheme))

        def tiles(scales: Any, first_row: jax.Array, count: int) -> Any:
            return scales.at[job.batch_in(scales), words, pl.ds(lax.div(first_row, ROWS) * _LINES, count * _LINES)]

        fetch(tiles(refs.lhs_scale_inv, job.row, self.config.cluster), refs.lhs_scale_smem.at[slot, 0], 1)
        for tile in range(self.config.tile_n // ROWS):
            part, offset = divmod(tile * ROWS, schedule.part_columns)
            source = tiles(refs.rhs_scale_inv, schedule.rhs_column(job, part, offset), 1)
            fetch(source, refs.rhs_scale_smem.at[slot, tile], None)

    def to_tmem(self, refs: Refs, slot: jax.Array, pair: str | None) -> dict[str, Any]:
        """Moves a slot's scales to tensor memory, and returns the arguments that name them to the MMA.

        Every k-step uses the same tensor memory, as in CUTLASS. That relies on a copy waiting for the MMA before it,
        which PTX does not promise.
        """
        for side in _SIDES:
            staged, tmem = getattr(refs, f"{side}_scale_smem").at[slot], getattr(refs, f"{side}_scale_tmem")
            plgpu.async_copy_scales_to_tmem(staged, tmem, collective_axis=pair)
        return {"a_scale": refs.lhs_scale_tmem, "b_scale": refs.rhs_scale_tmem}
