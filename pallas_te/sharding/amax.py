"""Amaxes that are the same on every device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics import scaling
from pallas_te.numerics.formats import check_wide
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes, AxesLike


def each_across(amaxes: jax.Array, axes: Axes) -> jax.Array:
    """Reduces each element over `axes`, which may be none."""
    if not axes:
        return amaxes
    return lax.bitcast_convert_type(bits_across(scaling.magnitude_bits(amaxes), axes), jnp.float32)


def bits_across(bits: jax.Array, axes: Axes) -> jax.Array:
    """The largest of each unsigned integer over `axes`."""
    return lax.pmax(mesh_axes.vary(bits, axes if mesh_axes.varying(bits) else ()), axes) if axes else bits


def across(partials: Sequence[jax.Array], axes: Axes) -> list[jax.Array]:
    """Reduces several tensors' partial amaxes over `axes` in one `pmax`. Each result has shape `(1,)`."""
    return jnp.split(each_across(jnp.stack(list(map(scaling.amax_of, partials))), axes), len(partials))


def of_whole_tensor(partial: jax.Array | None, axes: Axes, like: Any) -> jax.Array | None:
    """A shard's partial amaxes, reduced over `axes` into the shape that the unsplit tensor's have."""
    if partial is None or (not axes and partial.shape == like.shape):
        return partial
    return jnp.broadcast_to(across([partial], axes)[0], like.shape)


class AmaxPool:
    """Holds local amaxes back until one is needed, so that those ready by then share a `pmax`."""

    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._amaxes: list[jax.Array] = []
        self._reduced = 0

    def add(self, partial: jax.Array) -> Callable[[], jax.Array]:
        """Returns a function that gives a vector whose maximum is the global amax."""
        index = len(self._amaxes)
        self._amaxes.append(partial)

        def result() -> jax.Array:
            if self._axes and index >= self._reduced:
                self._amaxes[self._reduced :] = across(self._amaxes[self._reduced :], self._axes)
                self._reduced = len(self._amaxes)
            return self._amaxes[index]

        return result


def global_amax(x: jax.Array, axis_names: AxesLike = None) -> jax.Array:
    """The largest magnitude in `x` on any device. It has no gradient.

    Args:
      x: An array or, inside `shard_map`, this device's shard of one.
      axis_names: Inside `shard_map`, the axes to reduce over. The default is all of them.

    Returns:
      A float32 scalar: NaN if any shard holds one, and 0 for an empty array.

    >>> float(global_amax(jnp.array([1.0, -3.0])))
    3.0
    """
    x = jnp.asarray(x)
    check_wide("x", x.dtype)
    axes = mesh_axes.may_differ(x) if axis_names is None else mesh_axes.manual_axes("axis_names", axis_names)
    amax = scaling.amax_of(lax.stop_gradient(x))
    return across([amax], axes)[0][0] if axes else amax
