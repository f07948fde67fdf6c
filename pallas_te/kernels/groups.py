"""`Groups`: rows that belong to groups of run-time sizes, laid out so that no tile and no block spans two groups.

In the *padded* layout each group starts on a multiple of the alignment, and zeros fill the rest of its last tile. So a
*band* of 128 rows has one group, and kernels look it up in a table. The layout has room for the worst case. Kernels
neither read nor write the bands past the last group, which therefore hold anything.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels.memory import round_up
from pallas_te.kernels.target import Chip
from pallas_te.numerics import scaling
from pallas_te.numerics.scheme import BLOCK_SIZE

BAND = BLOCK_SIZE
# The two blocks of a cluster share a weight, so they need groups aligned to two bands. That wastes 64 more rows a
# group, which from this many rows on is less than a cluster is estimated to gain. On Blackwell it gains far more.
_ROWS_FOR_CLUSTERS: dict[Chip, int] = {"hopper": 2048, "blackwell": 256}


def alignment_for(chip: Chip, rows: int, groups: int, has_four_bits: bool = False) -> int:
    """For `groups` that share about `rows`. A k-step of four-bit codes sums over two bands."""
    return 2 * BAND if has_four_bits or rows >= groups * _ROWS_FOR_CLUSTERS[chip] else BAND


def room_for(rows: int, groups: int, alignment: int) -> int:
    """The padded rows that any `groups` of `rows` in all fit into."""
    worst = rows + min(groups, rows) * (alignment - 1)
    return max(worst // alignment, 1) * alignment


def starts_of(sizes: jax.Array) -> jax.Array:
    """Where each run begins, if runs of these sizes lie end to end along the last dimension."""
    return jnp.cumsum(sizes, -1, dtype=jnp.int32) - sizes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """See the module's docstring. A pytree. The tables are computed on the device, from `sizes`.

    Attributes:
      sizes: Int32, the rows in each group. They have to fit.
      is_valid: Whether those are the sizes that were asked for. If not they are zeros, and results are NaN.
      rows: The rows of the padded layout.
      alignment: One band or two.
    """

    sizes: jax.Array
    is_valid: jax.Array
    rows: int = dataclasses.field(metadata={"static": True})
    alignment: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sizes: jax.Array, rows: int, alignment: int) -> "Groups":
        """For integer `sizes`, which are valid if none is negative and together they cover at most `rows` rows."""
        if sizes.dtype.itemsize < 4:
            sizes = sizes.astype(jnp.int32)
        is_valid = ((sizes >= 0) & (sizes <= rows)).all()
        sizes = sizes.astype(jnp.int32)
        is_valid &= (jnp.cumsum(sizes) <= rows).all()  # A total alone could wrap around.
        return cls(jnp.where(is_valid, sizes, 0), is_valid, room_for(rows, len(sizes), alignment), alignment)

    @property
    def count(self) -> int:
        return self.sizes.shape[0]

    @property
    def padded_sizes(self) -> jax.Array:
        return round_up(self.sizes, self.alignment)

    @property
    def starts(self) -> jax.Array:
        """Each group's first padded row."""
        return starts_of(self.padded_sizes)

    @property
    def used_rows(self) -> jax.Array:
        """Where the last group's padding ends."""
        return self.padded_sizes.sum(dtype=jnp.int32)

    @property
    def fill(self) -> jax.Array:
        """The float32 value of results that no row contributes to."""
        return jnp.where(self.is_valid, np.float32(0), np.float32(np.nan))

    # For each band.

    @property
    def band_rows(self) -> jax.Array:
        """Its first padded row."""
        return jnp.arange(0, self.rows, BAND, dtype=jnp.int32)

    @property
    def band_groups(self) -> jax.Array:
        """Its group. An unused band counts to the last."""
        return _run_at(self.band_rows, self.starts)

    @property
    def band_sizes(self) -> jax.Array:
        """How many of its rows are not padding."""
        return jnp.clip((self.starts + self.sizes)[self.band_groups] - self.band_rows, 0, BAND)

    @property
    def band_sources(self) -> jax.Array:
        """Where its first row lies when the groups are not padded."""
        return self.band_rows + (starts_of(self.sizes) - self.starts)[self.band_groups]

    def maxima(self, amaxes: jax.Array) -> jax.Array:
        """From amaxes that lead with the bands, to each group's. An empty group's is 0."""
        groups = jnp.where(self.band_sizes > 0, self.band_groups, self.count)
        bits = jax.ops.segment_max(scaling.magnitude_bits(amaxes), groups, self.count)
        return lax.bitcast_convert_type(bits, jnp.float32)

    # For each row.

    def sources(self) -> tuple[jax.Array, jax.Array]:
        """For each padded row: which unpadded row it is, and whether it is one at all."""
        within = jnp.arange(BAND, dtype=jnp.int32)[None]
        return (self.band_sources[:, None] + within).ravel(), (within < self.band_sizes[:, None]).ravel()

    def places(self, rows: int) -> tuple[jax.Array, jax.Array]:
        """For each of `rows` unpadded rows: which padded row it is, and whether any group has it."""
        row, starts = jnp.arange(rows, dtype=jnp.int32), starts_of(self.sizes)
        return row + (self.starts - starts)[_run_at(row, starts)], row < self.sizes.sum(dtype=jnp.int32)

    def pad(self, x: jax.Array) -> jax.Array:
        """A matrix in the padded layout, made by XLA."""
        return take_rows(x, *self.sources())

    def unpad(self, x: jax.Array, rows: int) -> jax.Array:
        """The inverse of `pad`, with `fill` past the last group."""
        return take_rows(x, *self.places(rows), self.fill)


def _run_at(rows: jax.Array, starts: jax.Array) -> jax.Array:
    """The last run that starts at or before each row, which is the one that holds it."""
    return (rows[:, None] >= starts[None, 1:]).sum(1, dtype=jnp.int32)


def take_rows(x: jax.Array, rows: jax.Array, is_real: jax.Array, fill: Any = 0) -> jax.Array:
    """`x[rows]`, with `fill` in place of each row that is not real. Such a row's index may be anything."""
    taken = x.at[rows].get(mode="clip", wrap_negative_indices=False)
    is_real = lax.expand_dims(is_real, range(is_real.ndim, taken.ndim))
    return jnp.where(is_real, taken, jnp.asarray(fill).astype(x.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unpadded:
    """A matrix of an `Expression` whose groups lie end to end. It stands for `groups.pad(x)`, which has `rows` rows.

    A kernel loads each tile from where it lies in `x`, and zeroes the rows that belong to the next group.
    """

    x: Any
    rows: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, *self.x.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype
