"""`Ends`: what a chain that ends in a product does besides its stages, so that it takes no pass of its own.

A residual's forward addition runs in the last GEMM's epilogue, on a value that has no gradient. Its backward addition
runs in the first norm's backward kernel, if the residual is the chain's input as the chain hands it back. The gradients
of q, k and v are rotated back and joined by the cast of the product's gradient.

Where a sum across devices or a sharding is in the way, `finish` does the same after the chain, in plain JAX.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.ops.attention.rotary import Rotary
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Spec, partition
from pallas_te.sharding.tensors import spec_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ends:
    """A pytree. It has at most one of `residual` and `rotary`.

    Attributes:
      residual: Is added to the result, whose dtype it has. It gets no gradient: see `with_gradient_of`.
      rotary: Splits the result into q, k and v, and rotates the first two.
      returns_input: Whether the chain, which then starts with a norm, gives x back as a second result.
    """

    residual: Any = None
    rotary: Rotary | None = None
    returns_input: bool = dataclasses.field(default=False, metadata={"static": True})

    def divided(self, *, is_inside: bool) -> tuple["Ends", "Ends"]:
        """The part for the chain, and the part to `finish` afterwards."""
        return (self, Ends()) if is_inside else (Ends(returns_input=self.returns_input), self)

    def finish(self, y: Any) -> Any:
        """The chain's result, made from the last product's."""
        if self.rotary is not None:
            return self.rotary.heads(y)
        return y if self.residual is None else add(self.residual, y)

    def suits(self, spec: Spec) -> bool:
        """Whether each device can finish its own part of a result that Explicit axes split as `spec` says."""
        if self.rotary is not None:
            return not any(spec[-2:])
        return self.residual is None or spec_of(self.residual) == spec

    def partitions(self, spec: Spec) -> tuple["Ends", Any]:
        """For a `spec` that `suits`: a `PartitionSpec` for each of its own arrays, and for each of `finish`'s."""
        if self.rotary is not None:
            rotary = dataclasses.replace(self.rotary, positions=partition(spec[:2]))
            return dataclasses.replace(self, rotary=rotary), (partition(spec[:3]),) * 3
        residual = None if self.residual is None else partition(spec)
        return dataclasses.replace(self, residual=residual), partition(spec)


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
