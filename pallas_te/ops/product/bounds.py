"""Bounds that the caller gives in place of an amax, and their checks. `chain.bounded` runs their products."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics.recipe import Quantizer


def checked(name: str, bound: Any, shape: tuple[int, ...]) -> jax.Array:
    """A float32 bound with the rank of its operand, whose shape is `shape`, or a scalar. It has no gradient."""
    if not any(jnp.issubdtype(dtype := jnp.asarray(bound).dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must be real, got dtype {dtype}.")
    given = np.shape(bound)
    if len(given) > len(shape) or any(
        size not in (1, whole) for size, whole in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must be a scalar or broadcast to its operand's shape, {shape}, got shape {given}.")
    bound = lax.stop_gradient(jnp.asarray(bound, jnp.float32))
    return bound.reshape(()) if bound.size == 1 else lax.expand_dims(bound, range(len(shape) - len(given)))


def check_takes(name: str, quantizer: Quantizer) -> None:
    """Raises `ValueError` unless a bound can stand in for this quantizer's amax."""
    if quantizer.has_blocks or quantizer.history:
        raise ValueError(f"{name} replaces the amax of a tensor or a row, so it contradicts {quantizer}.")


def is_known_positive(bound: Any) -> bool:
    """Whether a bound, as the caller gave it, is seen while tracing not to turn quantization off."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(bound)) and not np.any(
        np.asarray(bound) < 0
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bounds:
    """Those of a product's operands, from `checked`, and whether any may be negative. A pytree."""

    lhs: jax.Array | None = None
    rhs: jax.Array | None = None
    may_be_off: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, lhs: Any, rhs: Any, lhs_bound: Any, rhs_bound: Any) -> "Bounds":
        return cls(
            None if lhs_bound is None else checked("lhs_bound", lhs_bound, lhs.shape),
            None if rhs_bound is None else checked("rhs_bound", rhs_bound, rhs.shape),
            not all(bound is None or is_known_positive(bound) for bound in (lhs_bound, rhs_bound)),
        )

    @property
    def are_given(self) -> bool:
        return self.lhs is not None or self.rhs is not None

    def transposed(self, lhs_order: tuple[int, ...] | None, rhs_order: tuple[int, ...] | None = None) -> "Bounds":
        lhs, rhs = (
            bound.transpose(order) if bound is not None and bound.ndim and order else bound
            for bound, order in ((self.lhs, lhs_order), (self.rhs, rhs_order))
        )
        return Bounds(lhs, rhs, self.may_be_off)
