"""Random operands, described first and drawn only when something runs."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_te.numerics.formats import Format

# Below this, drawing on the host is quicker than compiling a generator for the shape.
_HOST_ELEMENTS = 2**20


@dataclasses.dataclass(frozen=True)
class Random:
    """An array of normally distributed values, clipped to what `dtype` holds."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def codes(cls, shape: tuple[int, ...], format: Format) -> "Random":
        """Codes spread as current scaling spreads a normal tensor's."""
        return cls(shape, format.dtype, deviation=format.max / 5)

    def _from_normal(self, normal: Any) -> Any:
        limit = float(jnp.finfo(self.dtype).max)
        return (normal * self.deviation + self.mean).clip(-limit, limit).astype(self.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _draw_on_device(spec: Random, seed: int) -> jax.Array:
    return spec._from_normal(jax.random.normal(jax.random.key(seed), spec.shape, jnp.float32))


def draw(specs: Any, rng: np.random.Generator) -> Any:
    """Replaces each `Random` in a pytree by an array on the default device."""

    def one(spec: Random) -> jax.Array:
        if math.prod(spec.shape) > _HOST_ELEMENTS:
            return _draw_on_device(spec, int(rng.integers(2**31)))
        return jnp.asarray(spec._from_normal(rng.standard_normal(spec.shape, np.float32)))

    return jax.tree.map(one, specs)


def abstract(specs: Any) -> Any:
    """Replaces each `Random` in a pytree by its shape and dtype."""
    return jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), specs)
