"""Residual connections around a chain, with neither addition in a pass of its own.

The forward one runs in the last GEMM's epilogue, on a value that has no gradient. The backward one runs in the first
norm's backward kernel, if the residual is the chain's input as the chain hands it back.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.ops import arguments
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import partition
from pallas_te.sharding.tensors import spec_of


def checked(residual: Any, shape: tuple[int, ...]) -> jax.Array:
    """A `residual` argument for a result of `shape`."""
    return arguments.array("residual", residual, shape)


def add(residual: jax.Array, y: jax.Array) -> jax.Array:
    """In a pass of its own. The sum keeps the residual's dtype, as the carry of a `scan` over layers must."""
    return _split_like(y, residual) + y.astype(residual.dtype)


def with_gradient_of(residual: jax.Array, total: jax.Array) -> jax.Array:
    """`total`, which holds the residual's value already, with the residual's gradient too."""
    return _with_tangent(total, _split_like(total, residual))


def _split_like(y: jax.Array, residual: jax.Array) -> jax.Array:
    mesh = mesh_axes.mesh_of(y)
    if not mesh.explicit_axes or spec_of(residual) == spec_of(y):
        return residual
    return jax.reshard(residual, jax.NamedSharding(mesh, partition(spec_of(y))))


@jax.custom_jvp
def _with_tangent(total: jax.Array, residual: jax.Array) -> jax.Array:
    del residual
    return total


@_with_tangent.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return _with_tangent(*primals), jnp.add(*tangents)
