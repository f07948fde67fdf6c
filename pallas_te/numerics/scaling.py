"""From an amax to a scale, and from scales back to values.

The kernels trace `scale_from_amax`, `invert` and `rescale` too, so those use only
operations that Mosaic GPU lowers.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics.formats import Format

# The inverse of anything larger is subnormal, and XLA flushes subnormals to zero.
_MAX_SCALE = 2.0**126


def magnitude_bits(x: jax.Array) -> jax.Array:
    """|x| as uint32, which orders like the floats and puts NaN on top.

    A float maximum across devices drops NaN; a maximum of these bits does not.
    """
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) & jnp.uint32(0x7FFFFFFF)


def amax_of(x: jax.Array) -> jax.Array:
    """The float32 maximum of |x|: NaN if `x` holds one, and 0 if it is empty."""
    return lax.bitcast_convert_type(jnp.max(magnitude_bits(x), initial=0), jnp.float32)


def scale_from_amax(amax: jax.Array, format: Format) -> jax.Array:
    """The float32 multiplier that takes `amax` to the format's largest value.

    It is 1 where no multiplier can: for an amax of zero, infinity or NaN.
    """
    usable = (amax > 0) & (amax < jnp.inf)
    return jnp.where(usable, jnp.minimum(jnp.float32(format.max) / amax, _MAX_SCALE), 1.0)


def invert(scale: jax.Array, amax: jax.Array) -> jax.Array:
    """`1 / scale`, or NaN where saturation would hide a fault: a non-finite amax, or an unusable scale."""
    return jnp.where((amax < jnp.inf) & (scale >= 1 / _MAX_SCALE) & (scale <= _MAX_SCALE), 1 / scale, jnp.nan)


def rescale(product: jax.Array, lhs_scale_inv: jax.Array, rhs_scale_inv: jax.Array) -> jax.Array:
    """Multiplies a product of codes by both inverse scales, with no needless overflow or flush.

    Factors on opposite sides of 1 are safe to combine. Factors on the same side are safe
    one after the other, since the intermediate then lies between the product and the result.
    """
    opposite = (jnp.minimum(lhs_scale_inv, rhs_scale_inv) < 1) & (jnp.maximum(lhs_scale_inv, rhs_scale_inv) > 1)
    first = jnp.where(opposite, lhs_scale_inv * rhs_scale_inv, lhs_scale_inv)
    return product * first * jnp.where(opposite, 1.0, rhs_scale_inv)
