"""From a key to the noise of one device's shard, which is its part of the whole tensor's."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics import rounding
from pallas_te.numerics.recipe import Quantizer, Recipe
from pallas_te.numerics.rounding import Noise
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes, Spec

STREAMS = 6  # One for each operand of each of a layer's three products.
NO_KEY = """\
Stochastic rounding needs random numbers, and this cast has no key.
- Pass key= to an op, or rounding_key= to a converted function.
- Give a Linen layer a 'rounding' stream: apply(..., rngs={'rounding': key}). List it in the split_rngs of any nn.scan \
or nn.vmap around the layer.
- An NNX layer gets its stream by building or converting it with the recipe. Pass the layer to each transformation as \
an argument: one that closes over it cannot advance the stream.
- Flax's own layers pass no key to their dot_general=. Use pallas_te.layers.convert on them instead."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoKeyYet:
    """A layer's key when it has none. A forward pass may well need none, so only a cast that does will object."""


def checked(key: Any) -> jax.Array:
    """`key`, if it is one key."""
    if key is None:
        raise ValueError(NO_KEY)
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    is_typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == jnp.uint32 and len(shape) == 1):
        raise TypeError(f"key must be one key, such as jax.random.key(0), got {key!r}.")
    return key


def split(key: Any, count: int) -> tuple[jax.Array, ...]:
    """A key for each of several products."""
    return tuple(jax.random.split(checked(key), count))


def seeds_for(how: Quantizer | Recipe | None, key: Any) -> jax.Array | None:
    """`seeds_from(key)`, if `how` rounds stochastically. With no key, the first cast that needs one objects."""
    if how is None or not how.is_stochastic or key is None or isinstance(key, NoKeyYet):
        return None
    return seeds_from(key)


def seeds_from(key: Any) -> jax.Array:
    """Int32 `(STREAMS, 4)`."""
    return lax.bitcast_convert_type(jax.random.bits(checked(key), (STREAMS, 4), jnp.uint32), jnp.int32)


def of_shard(seeds: jax.Array, shape: tuple[int, ...], rows: int, split: Spec) -> Noise:
    """For one stream's seeds and a shard whose first `rows` dimensions are batch and row ones."""
    halves = slice(rows), slice(rows, None)
    indices = (_flat_indices(shape[half], split[half]) for half in halves)
    return Noise(*map(rounding.words, (seeds[:2], seeds[2:]), indices))


def _flat_indices(shape: tuple[int, ...], split: Spec) -> jax.Array:
    indices = jnp.zeros(shape, jnp.int32)
    for dim, (size, axes) in enumerate(zip(shape, split, strict=True)):
        along = lax.broadcasted_iota(jnp.int32, shape, dim) + (lax.axis_index(axes) * size if axes else 0)
        indices = indices * (size * lax.axis_size(axes)) + along
    return indices


def with_rest_on_first(split: Spec, x: Any, shared: Axes) -> Spec:
    """Puts the manual axes that split `x`, and that `split` has not placed, on its first dimension."""
    rest = tuple(axis for axis in shared if axis in mesh_axes.may_differ(x) and axis not in mesh_axes.flatten(split))
    return (rest + split[0], *split[1:]) if split else split
