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


class Slices(NamedTuple):
    """The arguments of `jax.lax.ragged_all_to_all`. Each device has an equal, consecutive share of the entries."""

    input_offsets: jax.Array
    send_sizes: jax.Array
    output_offsets: jax.Array
    recv_sizes: jax.Array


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

    def send(self, x: jax.Array, rows: int, padding: Any) -> jax.Array:
        """The padded layout of `rows` rows, with `padding` in those that nothing is sent to."""
        return ragged_all_to_all(x, jnp.full((rows, *x.shape[1:]), padding, x.dtype), self.outward, self.axes)

    def send_back(self, x: jax.Array, rows: int) -> jax.Array:
        """The inverse of `send`."""
        return ragged_all_to_all(x, jnp.zeros((rows, *x.shape[1:]), x.dtype), self.inward, self.axes)


def ragged_all_to_all(x: jax.Array, output: jax.Array, slices: Slices, axes: Axes) -> jax.Array:
    """JAX's on a GPU, and a twin on a CPU, which lacks it. FP8 travels as bytes, which no pass of XLA widens."""
    dtype = x.dtype
    if dtype.itemsize == 1:
        x, output = (lax.bitcast_convert_type(array, jnp.uint8) for array in (x, output))
    varying = mesh_axes.varying((x, slices))
    x, output, slices = mesh_axes.vary((x, output, slices), varying)
    if devices.device(jax.sharding.get_abstract_mesh()).is_gpu:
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
