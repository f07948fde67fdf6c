"""Where each scale of a tensor lies, for any `ScaleScheme`.

A GEMM sums over one group of a tensor's dimensions, the *contracted* one; the other is *free*.
Blocks run along a group as if it were flattened, so they do not depend on how it is shaped.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics import microscaling
from pallas_te.numerics.scaling import amax_of, magnitude_bits
from pallas_te.numerics.scheme import BLOCK_SIZE, ScaleScheme

type Shape = tuple[int, ...]


def rotate[T](dims: tuple[T, ...], batch: int, count: int) -> tuple[T, ...]:
    """Moves the `count` entries that follow the first `batch` to the end: an N-D transpose."""
    return dims[:batch] + dims[batch + count :] + dims[batch : batch + count]


def move_to_end(x: jax.Array, start: int, count: int) -> jax.Array:
    """Moves the `count` dimensions at `start` to the end."""
    return x.transpose(rotate(tuple(range(x.ndim)), start, count))


def _whole_blocks_from(group: Shape) -> int | None:
    """The last dimension from which on the group holds a whole number of blocks."""
    return next((dim for dim in reversed(range(len(group))) if math.prod(group[dim:]) % BLOCK_SIZE == 0), None)


def block_counts(group: Shape, length: int = BLOCK_SIZE) -> Shape:
    """The shape of a group's blocks. Leading dimensions stay apart where they can, so that a mesh can split them."""
    dim = _whole_blocks_from(group) or 0
    return (*group[:dim], -(-math.prod(group[dim:]) // length))


def max_shards(group: Shape) -> Shape:
    """For each dimension, a number whose divisors split it without cutting through a block."""
    if (dim := _whole_blocks_from(group)) is None:
        return (1,) * len(group)
    return (*group[:dim], math.gcd(group[dim], block_counts(group)[-1]), *(1,) * len(group[dim + 1 :]))


def is_aligned(shard: Shape, is_split: Sequence[object], length: int = BLOCK_SIZE) -> bool:
    """Whether one shard of a group, split along the dimensions marked true, is made of whole blocks."""
    return all(math.prod(shard[dim:]) % length == 0 for dim, split in enumerate(is_split) if split)


def _block_maxima(x: jax.Array, start: int, count: int, length: int = BLOCK_SIZE) -> jax.Array:
    """The maximum of each block of the group of `count` dimensions at `start`."""
    before, group, after = x.shape[:start], x.shape[start : start + count], x.shape[start + count :]
    *kept, blocks = block_counts(group, length)
    size, axis = math.prod(group[len(kept) :]), start + len(kept)
    x = x.reshape(*before, *kept, size, *after)
    x = jnp.pad(x, [(0, blocks * length - size if dim == axis else 0) for dim in range(x.ndim)])
    return x.reshape(*before, *kept, blocks, length, *after).max(axis + 1)


def _repeat_over_blocks(x: jax.Array, start: int, group: Shape, length: int = BLOCK_SIZE) -> jax.Array:
    """Repeats each block's entry for every element of the block."""
    axis = start + len(block_counts(group)) - 1
    x = lax.slice_in_dim(jnp.repeat(x, length, axis), 0, math.prod(group[axis - start :]), axis=axis)
    return x.reshape(*x.shape[:start], *group, *x.shape[axis + 1 :])


def _group_into_words(x: jax.Array, axis: int, fill: float) -> jax.Array:
    """Pads an entry for each block, on `axis`, to whole words, and gives each word's entries a last dimension."""
    per_word = microscaling.PER_WORD
    words = -(-x.shape[axis] // per_word)
    padding = [(0, words * per_word - x.shape[axis] if dim == axis else 0, 0) for dim in range(x.ndim)]
    x = lax.pad(x, np.array(fill, x.dtype), padding)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], words, per_word, *x.shape[axis + 1 :]), axis + 1, -1)


def _ungroup_words(x: jax.Array, axis: int, count: int) -> jax.Array:
    """The inverse of `_group_into_words`, given how many entries there were."""
    x = jnp.moveaxis(x, -1, axis + 1)
    return lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, count, axis=axis)


class Grouped[T](NamedTuple):
    """An entry for each dimension of a tensor, such as its size or its mesh axes, by the dimension's role."""

    batch: tuple[T, ...]
    contracted: tuple[T, ...]
    free: tuple[T, ...]


class Tiling(NamedTuple):
    """The scales of a tensor `(*batch, *rows, *columns)`. They have two layouts.

    The *kernel* layout is `()` for one scale, `(*batch, *free)` for rows and `(*batch, *blocks, *free)` for blocks,
    with a square block's scale repeated along `free`, and packed scales as the words of `microscaling`.
    Users see the *natural* layout: the tensor's own order, with one entry for each scale.
    The tensor scale of a two-level scheme is kept apart from both.

    Attributes:
      scheme: What shares a scale.
      rows: How many dimensions are row ones.
      columns: How many are column ones.
      contracts_rows: Whether the rows are the contracted group.
    """

    scheme: ScaleScheme
    rows: int
    columns: int
    contracts_rows: bool

    @property
    def free(self) -> int:
        """How many dimensions are free ones."""
        return self.columns if self.contracts_rows else self.rows

    @property
    def contracted(self) -> int:
        """How many dimensions are contracted ones."""
        return self.rows if self.contracts_rows else self.columns

    def transposed(self) -> "Tiling":
        """Describes the same scales against the tensor's transpose."""
        return Tiling(self.scheme, self.columns, self.rows, not self.contracts_rows)

    def groups[T](self, dims: tuple[T, ...]) -> Grouped[T]:
        """Sorts an entry for each dimension by role."""
        rows_start, columns_start = len(dims) - self.columns - self.rows, len(dims) - self.columns
        batch, rows, columns = dims[:rows_start], dims[rows_start:columns_start], dims[columns_start:]
        return Grouped(batch, rows, columns) if self.contracts_rows else Grouped(batch, columns, rows)

    def _in_tensor_order[T](
        self, batch: tuple[T, ...], contracted: tuple[T, ...], free: tuple[T, ...]
    ) -> tuple[T, ...]:
        return batch + (contracted + free if self.contracts_rows else free + contracted)

    def _blocked_groups[T](self, dims: tuple[T, ...]) -> list[tuple[T, ...]]:
        """The groups along which blocks run."""
        _, contracted, free = self.groups(dims)
        if self.scheme.is_2d:
            return [contracted, free]
        return [contracted] if self.scheme.has_blocks else []

    def is_aligned(self, shard: Shape, is_split: tuple[object, ...]) -> bool:
        """Whether no block reaches beyond this shard."""
        groups = zip(self._blocked_groups(shard), self._blocked_groups(is_split), strict=True)
        return all(is_aligned(sizes, splits, self.scheme.alignment) for sizes, splits in groups)

    def max_shards(self, shape: Shape) -> dict[int, int]:
        """`max_shards`, by dimension, for those along which blocks run or words are interleaved."""
        dims = tuple(range(len(shape)))
        limited = self._blocked_groups(dims)
        if self.scheme.is_packed and math.prod(self.groups(shape).free) % microscaling.ROWS == 0:
            limited.append(self.groups(dims).free)
        limits: dict[int, int] = {}
        for group in limited:
            limits |= zip(group, max_shards(tuple(shape[dim] for dim in group)), strict=True)
        return limits

    def max_natural_shards(self, shape: Shape) -> dict[int, int]:
        """`max_shards` for scales in the natural layout. Casting NVFP4 again loses much, so it splits at any block."""
        if not self.scheme.is_two_level:
            return self.max_shards(shape)
        limits: dict[int, int] = {}
        for group in self._blocked_groups(tuple(range(len(shape)))):
            sizes = tuple(shape[dim] for dim in group)
            limits |= zip(group, max_shards(sizes), strict=True)
            blocks, rest = divmod(math.prod(sizes), self.scheme.block_length)
            if len(block_counts(sizes)) == 1 and not rest:
                limits[group[0]] = math.gcd(sizes[0], blocks)
        return limits

    def scale_shape(self, shape: Shape) -> Shape:
        """The shape of the scales in the kernel layout."""
        if self.scheme.is_global:
            return ()
        batch, contracted, free = self.groups(shape)
        return batch + (block_counts(contracted, self.scheme.span) if self.scheme.has_blocks else ()) + free

    def scale_dims[T](self, shape: Shape, dims: tuple[T, ...], blank: T) -> tuple[T, ...]:
        """Given a name or a sharding for each dimension of the tensor, those of its scales in the kernel layout."""
        if self.scheme.is_global:
            return ()
        batch, contracted, free = self.groups(dims)
        count = len(self.scale_shape(shape)) - len(batch + free)
        return batch + (*contracted, blank)[:count] + free

    def natural_shape(self, shape: Shape) -> Shape:
        """The shape of row or block scales in the natural layout."""
        batch, contracted, free = self.groups(shape)
        if not self.scheme.has_blocks:
            return self._in_tensor_order(batch, (1,) * len(contracted), free)
        contracted = block_counts(contracted, self.scheme.block_length)
        if self.scheme.is_2d:
            free = block_counts(free, self.scheme.block_rows)
        return self._in_tensor_order(batch, contracted, free)

    def natural_dims[T](self, shape: Shape, dims: tuple[T, ...], blank: T) -> tuple[T, ...]:
        """`scale_dims` for the natural layout."""
        (batch, contracted, free), sizes = self.groups(dims), self.groups(shape)
        if not self.scheme.has_blocks:
            return self._in_tensor_order(batch, (blank,) * len(contracted), free)
        contracted = (*contracted, blank)[: len(block_counts(sizes.contracted))]
        if self.scheme.is_2d:
            free = (*free, blank)[: len(block_counts(sizes.free))]
        return self._in_tensor_order(batch, contracted, free)

    def amax(self, x: jax.Array) -> jax.Array:
        """The float32 amax that each scale comes from, in the kernel layout. MX words add a last dimension of 4."""
        if self.scheme.is_global:
            return amax_of(x)
        batch, contracted, free = self.groups(x.shape)
        bits = magnitude_bits(x if self.contracts_rows else move_to_end(x, len(batch), len(free)))
        if self.scheme.has_blocks:
            bits = _block_maxima(bits, len(batch), len(contracted), self.scheme.block_length)
        else:
            bits = bits.max(tuple(range(len(batch), len(batch + contracted))), initial=0)
        free_start = bits.ndim - len(free)
        if self.scheme.is_packed:
            bits = _group_into_words(bits, free_start - 1, 0)
        if self.scheme.is_2d:
            bits = _repeat_over_blocks(_block_maxima(bits, free_start, len(free)), free_start, free)
            # XLA in jax 0.11 turns a division by a broadcast into a product with its inverse, which rounds twice.
            bits = lax.optimization_barrier(bits)
        return lax.bitcast_convert_type(bits, jnp.float32)

    def natural_amax(self, x: jax.Array) -> jax.Array:
        """Each block's amax, in the natural layout."""
        bits = magnitude_bits(x)
        for dims in sorted(self._blocked_groups(tuple(range(x.ndim))), reverse=True):
            bits = _block_maxima(bits, dims[0], len(dims), self.scheme.block_length)
        return lax.bitcast_convert_type(bits, jnp.float32)

    def spread_natural(self, x: jax.Array, shape: Shape) -> jax.Array:
        """From an entry for each block, in the natural layout, to one for each element of the tensor."""
        for dims in sorted(self._blocked_groups(tuple(range(len(shape))))):
            x = _repeat_over_blocks(x, dims[0], tuple(shape[dim] for dim in dims), self.scheme.block_length)
        return x

    def packed(self, scales: jax.Array) -> jax.Array:
        """From float32 scales, or inverse ones, in `amax`'s shape to the kernel layout."""
        return microscaling.pack(microscaling.encode(scales), self.free) if self.scheme.is_packed else scales

    def by_block(self, scales: jax.Array, contracted: Shape) -> jax.Array:
        """From the kernel layout to the same with an entry for each block, in place of each word."""
        if not self.scheme.is_packed:
            return scales
        count = block_counts(contracted, self.scheme.block_length)[-1]
        unpacked = microscaling.unpack(scales, self.free, self.scheme.scale_dtype)
        return _ungroup_words(unpacked, scales.ndim - self.free - 1, count)

    def from_blocks(self, scales: jax.Array) -> jax.Array:
        """The inverse of `by_block`. A last word is filled with what a block of zeros has."""
        if not self.scheme.is_packed:
            return scales
        fill = 0 if self.scheme.is_two_level else 1
        return microscaling.pack(_group_into_words(scales, scales.ndim - self.free - 1, fill), self.free)

    def spread(self, scales: jax.Array, shape: Shape) -> jax.Array:
        """From the kernel layout to a float32 array that broadcasts against the tensor."""
        if self.scheme.is_global:
            return scales
        if self.scheme.is_per_row:
            return scales.reshape(self.natural_shape(shape))
        batch, contracted, _ = self.groups(shape)
        scales = self.by_block(scales, contracted).astype(jnp.float32)
        scales = _repeat_over_blocks(scales, len(batch), contracted, self.scheme.block_length)
        return scales if self.contracts_rows else move_to_end(scales, len(batch), len(contracted))

    def to_natural(self, scales: jax.Array, shape: Shape) -> jax.Array:
        """From the kernel layout to the natural one."""
        if not self.scheme.has_blocks:
            return self.spread(scales, shape)
        batch, contracted, free = self.groups(shape)
        scales = self.by_block(scales, contracted)
        if self.scheme.is_2d:
            kept = len(block_counts(free)) - 1
            scales = scales.reshape(*scales.shape[: scales.ndim - len(free) + kept], math.prod(free[kept:]))
            scales = lax.slice_in_dim(scales, 0, None, self.scheme.block_rows, axis=-1)
        return scales if self.contracts_rows else move_to_end(scales, len(batch), len(block_counts(contracted)))

    def from_natural(self, scales: jax.Array, shape: Shape) -> jax.Array:
        """The inverse of `to_natural`."""
        if not self.scheme.has_blocks:
            return scales.reshape(self.scale_shape(shape))
        batch, contracted, free = self.groups(shape)
        free_start = len(batch + block_counts(contracted))
        if not self.contracts_rows:
            scales = move_to_end(scales, len(batch), scales.ndim - free_start)
        if self.scheme.is_2d:
            scales = _repeat_over_blocks(scales, free_start, free, self.scheme.block_rows)
        return self.from_blocks(scales)
