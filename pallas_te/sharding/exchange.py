"""`Exchange`: sends each row to the device that has its expert, straight into the padded layout there, and back."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels import devices
from pallas_te.kernels.groups import Groups, room_for, starts_of, take_rows
from pallas_te.kernels.memory import round_up
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes
from pallas_te.sharding.collectives import as_integers

# XLA's kernel gives each slice one thread block, so an exchange is cut into about this many to fill the links.
# Through NCCL each slice is a message, so a small exchange is cut less.
_SLICES, _MIN_SLICE_BYTES = 512, 2**18


class Slices(NamedTuple):
    """The arguments of `jax.lax.ragged_all_to_all`. Each device has an equal, consecutive share of the entries."""

    input_offsets: jax.Array
    send_sizes: jax.Array
    output_offsets: jax.Array
    recv_sizes: jax.Array

    def cut(self, moved: jax.Array) -> "Slices":
        """The same exchange, of about the array `moved`, with each slice in equal pieces."""
        wanted = min(moved.size * moved.dtype.itemsize // _MIN_SLICE_BYTES, _SLICES)
        pieces = jnp.arange(max(wanted // self.send_sizes.size, 1), dtype=jnp.int32)[None]

        def offsets_and_sizes(sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
            sizes = sizes.reshape(-1, 1)
            length = -(-sizes // pieces.size)
            offsets = jnp.minimum(pieces * length, sizes)
            return offsets, jnp.minimum(length, sizes - offsets).ravel()

        (offsets, send_sizes), (_, recv_sizes) = map(offsets_and_sizes, (self.send_sizes, self.recv_sizes))
        inputs, outputs = ((x.reshape(-1, 1) + offsets).ravel() for x in (self.input_offsets, self.output_offsets))
        return Slices(inputs, send_sizes, outputs, recv_sizes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """The devices along `axes` have consecutive experts. An expert's rows lie in the order of their senders.

    Attributes:
      outward: From rows that are sorted by expert, to the padded layout.
      inward: The reverse.
      axes: Manual mesh axes.
    """

    outward: Slices
    inward: Slices
    axes: Axes = dataclasses.field(metadata={"static": True})

    @classmethod
    def plan(cls, counts: jax.Array, axes: Axes, capacity: int, alignment: int) -> tuple["Exchange", Groups]:
        """From this device's rows for each expert. If any device would get over `capacity`, none's groups are valid."""
        size, own = lax.axis_size(axes), lax.axis_index(axes)
        sent = lax.all_gather(counts, axes).reshape(size, size, -1)  # By source, destination and expert there.
        fits = (sent.sum((0, 2)) <= capacity).all()
        sent = jnp.where(fits, sent, 0)
        sizes = sent.sum(0, dtype=jnp.int32)
        at_source = starts_of(sent.reshape(size, -1)).reshape(sent.shape)
        at_destination = starts_of(round_up(sizes, alignment))[None] + jnp.cumsum(sent, 0, dtype=jnp.int32) - sent
        outward = Slices(at_source[own], sent[own], at_destination[own], sent[:, own])
        inward = Slices(at_destination[:, own], sent[:, own], at_source[:, own], sent[own])
        groups = Groups(sizes[own], fits, room_for(capacity, sizes.shape[1], alignment), alignment)
        outward, inward = jax.tree.map(jnp.ravel, (outward, inward))
        return cls(outward, inward, axes), groups

    def send(self, x: jax.Array, groups: Groups, padding: Any) -> jax.Array:
        """The padded layout, with `padding` in the rest of each group's last tile. The unused bands are not touched."""
        beyond = (groups.starts + groups.sizes)[:, None] + jnp.arange(groups.alignment, dtype=jnp.int32)[None]
        is_padding = (beyond < (groups.starts + groups.padded_sizes)[:, None]).ravel()
        rows = jnp.where(is_padding, beyond.ravel(), groups.rows + jnp.arange(beyond.size, dtype=jnp.int32))
        padded = _uninitialized(groups.rows, x).at[rows]
        output = padded.set(jnp.asarray(padding, x.dtype), mode="drop", unique_indices=True)
        return ragged_all_to_all(x, output, self.outward.cut(x), self.axes)

    def send_back(self, x: jax.Array, rows: int) -> jax.Array:
        """The inverse of `send`. Rows that were not sent hold anything."""
        output = _uninitialized(rows, x)
        return ragged_all_to_all(x, output, self.inward.cut(output), self.axes)


def _is_on_gpu() -> bool:
    return devices.device(jax.sharding.get_abstract_mesh()).is_gpu


def _uninitialized(rows: int, like: jax.Array) -> jax.Array:
    """Zeroing would take longer than filling the part that is used. On a CPU it is NaN, so that a read shows."""
    shape = rows, *like.shape[1:]
    if _is_on_gpu() or not jnp.issubdtype(like.dtype, jnp.floating):
        return lax.empty(shape, like.dtype)
    return jnp.full(shape, jnp.nan, like.dtype)


def ragged_all_to_all(x: jax.Array, output: jax.Array, slices: Slices, axes: Axes) -> jax.Array:
    """JAX's on a GPU, and a twin on a CPU, which lacks it."""
    dtype, x, output = x.dtype, as_integers(x), as_integers(output)
    varying = mesh_axes.varying((x, slices))
    x, output, slices = mesh_axes.vary((x, output, slices), varying)
    if _is_on_gpu():
        received = mesh_axes.vary(lax.ragged_all_to_all(x, output, *slices, axis_name=axes), varying)
    else:
        received = _twin(x, output, slices, axes)
    return lax.bitcast_convert_type(received, dtype)


def _twin(x: jax.Array, output: jax.Array, slices: Slices, axes: Axes) -> jax.Array:
    """Gathers every device's rows, and picks this one's."""
    per_device = len(slices.recv_sizes) // lax.axis_size(axes)
    sources, starts = (
        lax.all_to_all(offsets, axes, 0, 0, tiled=True) for offsets in (slices.input_offsets, slices.output_offsets)
    )
    within = jnp.arange(len(output), dtype=jnp.int32)[:, None] - starts[None]
    is_inside = (within >= 0) & (within < slices.recv_sizes[None])
    devices_first = jnp.arange(len(starts), dtype=jnp.int32) // per_device * len(x)
    rows = jnp.where(is_inside, (devices_first + sources)[None] + within, 0).sum(1)
    return take_rows(lax.all_gather(x, axes, tiled=True), rows, is_inside.any(1), output)
