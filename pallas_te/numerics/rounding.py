"""Rounding other than to nearest even, and the noise that makes it stochastic.

An element's noise is a hash of two random words, its row's and its column's. So it depends only on the key
and on where the element lies in the whole tensor: not on tiles, and not on the mesh, which splits the
words as it splits the tensor. The kernels trace `random_bits` and `nudge`.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics.formats import Float4, Float8, Format, Int, floor

type Rounding = Literal["nearest", "half_up", "stochastic"]
ROUNDINGS = ("nearest", "half_up", "stochastic")

# MurmurHash3's multipliers, as int32.
_MIXERS = np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32).view(np.int32)
_ONE = int(np.float32(1).view(np.int32))


class Noise(NamedTuple):
    """Random int32 words for a tensor `(*batch, *rows, parts, *columns)`.

    Attributes:
      rows: `(*batch, *rows)`.
      columns: `(parts, *columns)`, without `parts` if the tensor has none.
    """

    rows: jax.Array
    columns: jax.Array

    def bits(self) -> jax.Array:
        """Each element's."""
        rows = lax.expand_dims(self.rows, range(self.rows.ndim, self.rows.ndim + self.columns.ndim))
        return random_bits(*jnp.broadcast_arrays(rows, lax.expand_dims(self.columns, range(self.rows.ndim))))


def _shifted(x: jax.Array, count: int) -> jax.Array:
    return lax.shift_right_logical(x, jnp.int32(count))


def random_bits(first: jax.Array, second: jax.Array) -> jax.Array:
    """Mixes two words into one whose high bits are good. It is one to one in each, so uniform words stay uniform."""
    x = (first ^ second) * _MIXERS[0]
    return (x ^ _shifted(x, 15)) * _MIXERS[1]


def words(seeds: jax.Array, indices: jax.Array) -> jax.Array:
    """A random word for each index, from two seeds. All are int32."""
    x = random_bits(indices, seeds[0])
    x = random_bits(x ^ _shifted(x, 16), seeds[1])
    return x ^ _shifted(x, 16)


def nudge(format: Format, rounding: Rounding, scaled: jax.Array, bits: jax.Array | None = None) -> jax.Array:
    """Moves float32 values so that `format.encode` rounds them as asked. `bits` come from `random_bits`."""
    if rounding == "nearest":
        return scaled
    if rounding == "half_up":
        return scaled if isinstance(format, Int) and format.floors else floor(_unfused(format, scaled) + 0.5)
    assert bits is not None
    if isinstance(format, Float8):
        return _to_random_neighbour(format, scaled, bits)
    if isinstance(format, Float4):
        return _to_random_e2m1(scaled, bits)
    # Sixteen bits, in (-0.5, 0.5): added to an 8-bit integer they are exact, so it stays itself.
    uniform = lax.bitcast_convert_type(_shifted(bits, 9) & -128 | (_ONE | 64), jnp.float32) - 1.5
    scaled = _unfused(format, scaled)
    if format.top <= 128:
        return scaled + uniform
    whole = jnp.floor(scaled)  # A float32 has no room for both a wide integer and the noise.
    return whole + (jnp.floor if isinstance(format, Int) and format.floors else jnp.round)(scaled - whole + uniform)


def _unfused(format: Format, scaled: jax.Array) -> jax.Array:
    """Changes no code, but keeps a compiler from fusing the scale's multiplication into the sum that follows."""
    return jnp.minimum(scaled, format.top + 1)


def _to_random_neighbour(format: Float8, x: jax.Array, bits: jax.Array) -> jax.Array:
    """Adds noise to the bits that the format lacks, and cuts them off."""
    info, size = jnp.finfo(format.dtype), jnp.abs(x)
    # Subnormals are spaced as the lowest binade is, so they are lifted into it.
    lift = jnp.where(size < float(info.smallest_normal), jnp.float32(info.smallest_normal), jnp.float32(0))
    lost = 23 - info.nmant
    cut = (lax.bitcast_convert_type(size + lift, jnp.int32) + _shifted(bits, 32 - lost)) & -(1 << lost)
    rounded = lax.bitcast_convert_type(cut, jnp.float32) - lift
    return jnp.where(size < format.max, jnp.where(x < 0, -rounded, rounded), x)


def _to_random_e2m1(x: jax.Array, bits: jax.Array) -> jax.Array:
    """The same in fewer instructions, which a format with no NaN to keep allows. The result may lie beyond 6."""
    sign = lax.bitcast_convert_type(x, jnp.int32) & -(2**31)
    lift = jnp.where(jnp.abs(x) < 1, jnp.float32(1), jnp.float32(0))
    lift = lax.bitcast_convert_type(lax.bitcast_convert_type(lift, jnp.int32) | sign, jnp.float32)
    cut = (lax.bitcast_convert_type(x + lift, jnp.int32) + _shifted(bits, 10)) & -(1 << 22)
    return lax.bitcast_convert_type(cut, jnp.float32) - lift
