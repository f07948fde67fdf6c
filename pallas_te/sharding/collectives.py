"""Gathers and sums over manual mesh axes, dimension by dimension."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.sharding.axes import Axes, Spec, summable


def as_integers(x: jax.Array) -> jax.Array:
    """Codes travel as their bits, which no pass of XLA widens. Anything wider stays as it is."""
    bits = jax.dtypes.itemsize_bits(x.dtype)
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}")) if bits <= 8 else x


def gather(x: jax.Array, spec: Spec, *, is_stored: bool = False) -> jax.Array:
    """All-gathers each dimension over its axes.

    XLA gathers along the major dimension. If x `is_stored`, perhaps in a stack of layers, it would make another one
    major by transposing the whole stack ahead of the loop. So such shards are gathered side by side, then reordered.
    """
    if not any(spec):
        return x
    wire = as_integers(x)
    for dim, axes in enumerate(spec):
        if axes and is_stored:
            wire = lax.collapse(jnp.moveaxis(lax.all_gather(wire, axes), 0, dim), dim, dim + 2)
        elif axes:
            wire = lax.all_gather(wire, axes, axis=dim, tiled=True)
    return lax.bitcast_convert_type(wire, x.dtype)


def scatter(x: jax.Array, spec: Spec) -> jax.Array:
    """The transpose of `gather`: sums over each dimension's axes, and leaves it split over them."""
    for dim, axes in enumerate(spec):
        if axes:
            x = summable(functools.partial(lax.psum_scatter, axis_name=axes, scatter_dimension=dim, tiled=True), x)
    return x


def total[T](tree: T, axes: Axes) -> T:
    """Sums over `axes`, which may be none."""
    return summable(lambda x: lax.psum(x, axes), tree) if axes else tree
