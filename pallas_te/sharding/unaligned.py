"""Block scales for a shard that does not fall on block boundaries.

Such a shard holds parts of blocks that continue on other devices. Each part goes into a *padded block*:
a block's places, with zeros where the other devices' elements would be. The kernels treat padded blocks as whole
blocks. Devices exchange the amaxes of the blocks that they share, or for NVFP4 the elements themselves, so every scale
equals what one device would find.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics.scaling import magnitude_bits
from pallas_te.numerics.scheme import BLOCK_SIZE
from pallas_te.numerics.tiling import is_aligned
from pallas_te.sharding import amax as amaxes
from pallas_te.sharding import auto
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Spec


def _whole_along(x: jax.Array, axis: int) -> jax.Array:
    """Inside a partly manual `shard_map`, XLA aborts on indexing a dimension that Auto axes split."""
    if not auto.is_active():
        return x
    return lax.with_sharding_constraint(
        x, jax.P(*(None if dim == axis else jax.P.UNCONSTRAINED for dim in range(x.ndim)))
    )


def _take(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """`jnp.take`, with zeros for indices past the end."""
    taken = jnp.take(_whole_along(x, axis), _whole_along(indices.ravel(), 0), axis, mode="fill", fill_value=0)
    return _whole_along(taken, axis)


def _group_max(bits: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """The maximum of each group along the first dimension. Entries of a group past `count` are dropped."""
    return _whole_along(jax.ops.segment_max(_whole_along(bits, 0), _whole_along(groups, 0), count), 0)


class Shard(NamedTuple):
    """This device's part of a group of dimensions: its shape, the manual axes that split each, and a block's length.

    Flattened, it is a number of *runs*: stretches that are contiguous in the whole group too.
    """

    shape: tuple[int, ...]
    split: Spec
    length: int = BLOCK_SIZE

    @property
    def is_aligned(self) -> bool:
        return is_aligned(self.shape, self.split, self.length)

    @property
    def _outer(self) -> int:
        """How many dimensions lie outside a run."""
        return max(dim for dim, axes in enumerate(self.split) if axes)

    @property
    def _run(self) -> int:
        return math.prod(self.shape[self._outer :])

    @property
    def _blocks_per_run(self) -> int:
        latest_start = self.length - math.gcd(self._run, self.length)  # Runs start at multiples of their length.
        return -(-(latest_start + self._run) // self.length)

    @property
    def _whole(self) -> tuple[int, ...]:
        return tuple(size * lax.axis_size(axes) for size, axes in zip(self.shape, self.split, strict=True))

    def _starts(self) -> jax.Array:
        """Where each run starts in the whole group, as a column."""
        starts = jnp.zeros((), jnp.int32)
        for dim in range(self._outer + 1):
            first = lax.axis_index(self.split[dim]) * self.shape[dim] if self.split[dim] else 0
            indices = first + jnp.arange(self.shape[dim] if dim < self._outer else 1)
            starts = starts[..., None] + indices * math.prod(self._whole[dim + 1 :])
        return starts.reshape(-1, 1)

    def pad_to_blocks(self, x: jax.Array, axis: int) -> jax.Array:
        """Lays the flattened group, on `axis`, out in padded blocks."""
        starts, run = self._starts(), self._run
        within = jnp.arange(self._blocks_per_run * self.length) - starts % self.length
        is_local = (within >= 0) & (within < run)
        source = jnp.where(is_local, within + run * jnp.arange(len(starts))[:, None], x.shape[axis])
        return _take(x, source, axis)

    def unpad(self, x: jax.Array, axis: int) -> jax.Array:
        """The inverse of `pad_to_blocks`."""
        starts = self._starts()
        firsts = starts % self.length + self._blocks_per_run * self.length * jnp.arange(len(starts))[:, None]
        return _take(x, firsts + jnp.arange(self._run), axis)

    @property
    def _blocks(self) -> jax.Array:
        """Which block of the whole group each padded block is."""
        return (self._starts() // self.length + jnp.arange(self._blocks_per_run)).ravel()

    def in_whole_blocks(self) -> jax.Array:
        """For each place of the padded blocks, whether the group is long enough to fill that block."""
        return jnp.repeat(self._blocks < math.prod(self._whole) // self.length, self.length)

    def share_blocks(self, amax: jax.Array, axis: int) -> jax.Array:
        """From an amax for each padded block, on `axis`, to the amax of the whole block, across devices."""
        return self._share(magnitude_bits(amax), axis, self._blocks)

    def share_elements(self, amax: jax.Array, axis: int) -> jax.Array:
        """`share_blocks`, from an amax for each element."""
        return self._share(magnitude_bits(amax), axis, (self._starts() + jnp.arange(self._run)).ravel() // self.length)

    def fill(self, x: jax.Array, axis: int) -> jax.Array:
        """Gives float32 padded blocks the other devices' elements. Each has more bits set than the zeros elsewhere."""
        blocks = x.reshape(*x.shape[:axis], x.shape[axis] // self.length, self.length, *x.shape[axis + 1 :])
        return self._share(lax.bitcast_convert_type(blocks, jnp.uint32), axis, self._blocks).reshape(x.shape)

    def _share(self, bits: jax.Array, axis: int, blocks: jax.Array) -> jax.Array:
        """The float32 whose bits are the largest that any entry of the same block has."""
        bits, run = jnp.moveaxis(bits, axis, 0), self._run
        # First take maxima among this device's entries, which may hold a block more than once.
        local = jnp.cumsum(blocks != jnp.roll(blocks, 1))
        bits = _take(_group_max(bits, local, len(blocks) + 1), local, 0)
        # Only blocks that leave a run go on the wire. No two such blocks start within one run or block.
        stride = max(run, self.length)
        slots, firsts = -(-math.prod(self._whole) // stride), blocks * self.length
        is_shared = firsts // run != (firsts + self.length - 1) // run
        slot = jnp.where(is_shared, firsts // stride, slots)
        table = amaxes.bits_across(_group_max(bits, slot, slots), mesh_axes.flatten(self.split))
        return lax.bitcast_convert_type(jnp.moveaxis(jnp.maximum(bits, _take(table, slot, 0)), 0, axis), jnp.float32)
