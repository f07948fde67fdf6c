"""From an amax to a scale, and from scales back to values.

The kernels trace these functions too, except `magnitude_bits`, `amax_of` and `can_combine`. So the rest use only
operations that Mosaic GPU lowers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics.formats import Format, Int, MiniFloat

# The inverse of anything larger is subnormal, and XLA flushes subnormals to zero.
_MAX_SCALE = 2.0**126
_EXPONENT_STEP, _EXPONENT_MASK = 1 << 23, 0xFF << 23


def magnitude_bits(x: jax.Array) -> jax.Array:
    """|x| as uint32, which orders like the floats and puts NaN on top.

    A float maximum across devices drops NaN; a maximum of these bits does not.
    """
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) & jnp.uint32(0x7FFFFFFF)


def amax_of(x: jax.Array, axis: int | tuple[int, ...] | None = None) -> jax.Array:
    """The float32 maximum of |x|: NaN if `x` holds one, and 0 if it is empty."""
    return lax.bitcast_convert_type(jnp.max(magnitude_bits(x), axis, initial=0), jnp.float32)


def scale_from_amax(amax: jax.Array, format: Format, power_of_two: bool = False) -> jax.Array:
    """The float32 multiplier that takes `amax` to the format's `top`, or the power of two below it.

    No multiplier can for an amax of zero, infinity or NaN. A float format then has scale 1, and an `Int` bound 1.
    """
    if isinstance(format, MiniFloat) and not format.scaled:
        return jnp.ones_like(amax)
    usable, idle = (amax > 0) & (amax < jnp.inf), format.top if isinstance(format, Int) else 1.0
    if not power_of_two and not isinstance(format, MiniFloat):
        scale = jnp.minimum(jnp.float32(format.top) / amax, _MAX_SCALE)
        return jnp.where(usable, jnp.maximum(scale, 1 / _MAX_SCALE) if format.top < 4 else scale, idle)
    # Subtracting the bit patterns gives the quotient's exponent exactly, which the GPU's division would not.
    difference = int(np.float32(format.top).view(np.int32)) - lax.bitcast_convert_type(amax, jnp.int32)
    difference = jnp.minimum(jnp.maximum(difference, -126 * _EXPONENT_STEP), 126 * _EXPONENT_STEP)
    scale = lax.bitcast_convert_type((difference + 127 * _EXPONENT_STEP) & _EXPONENT_MASK, jnp.float32)
    return jnp.where(usable, scale, 2.0 ** math.floor(math.log2(idle)))


def divide(a: jax.Array | float, b: jax.Array) -> jax.Array:
    """`a / b`, correctly rounded, where all three are positive and normal. A GPU's own division can be 2 ulp off."""

    def fields(x: jax.Array | float) -> tuple[Any, Any]:
        """The exponent, left in its place, and the significand as an integer."""
        bits = int(np.float32(x).view(np.int32)) if isinstance(x, float) else lax.bitcast_convert_type(x, jnp.int32)
        return bits & _EXPONENT_MASK, bits & (_EXPONENT_STEP - 1) | _EXPONENT_STEP

    (a_exponent, dividend), (b_exponent, divisor) = fields(a), fields(b)
    is_less = dividend < divisor
    dividend = jnp.where(is_less, jnp.int32(2) * dividend, dividend)
    exponent = a_exponent - b_exponent + jnp.where(is_less, jnp.int32(125 << 23), jnp.int32(126 << 23))
    estimate = (dividend.astype(jnp.float32) / divisor.astype(jnp.float32) * _EXPONENT_STEP).astype(jnp.int32)
    return lax.bitcast_convert_type(exponent + corrected(estimate, dividend, divisor), jnp.float32)


def corrected(estimate: jax.Array, dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """The integer nearest to `2**23 * dividend / divisor`, from an estimate that is at most 3 off. None is a tie."""
    remainder = dividend * _EXPONENT_STEP - estimate * divisor  # The products wrap around, and their difference fits.
    steps = sum((2 * jnp.abs(remainder) > halves * divisor).astype(jnp.int32) for halves in (1, 3, 5))
    return jnp.where(remainder < 0, estimate - steps, estimate + steps)


def invert(scale: jax.Array, amax: jax.Array) -> jax.Array:
    """`1 / scale`, or NaN where saturation would hide a fault: a non-finite amax, or an unusable scale."""
    return jnp.where((amax < jnp.inf) & (scale >= 1 / _MAX_SCALE) & (scale <= _MAX_SCALE), 1 / scale, jnp.nan)


def safe_factors(lhs_scale_inv: jax.Array, rhs_scale_inv: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two factors that, applied in turn, multiply by both inverse scales with no needless overflow or flush.

    Factors on opposite sides of 1 are safe to combine. Factors on the same side are safe
    one after the other, since the intermediate then lies between the product and the result.
    """
    opposite = (jnp.minimum(lhs_scale_inv, rhs_scale_inv) < 1) & (jnp.maximum(lhs_scale_inv, rhs_scale_inv) > 1)
    return jnp.where(opposite, lhs_scale_inv * rhs_scale_inv, lhs_scale_inv), jnp.where(opposite, 1.0, rhs_scale_inv)


def can_combine(lhs_scale_inv: jax.Array, rhs_scale_inv: jax.Array) -> jax.Array:
    """Whether all these inverse scales are so moderate that the product of any two is a normal float32, or NaN."""
    scales = jnp.concatenate([lhs_scale_inv.ravel(), rhs_scale_inv.ravel()])  # One reduction takes the fewest launches.
    return ~((scales < 2.0**-63) | (scales > 2.0**63)).any()


def rescale(product: jax.Array, lhs_scale_inv: jax.Array, rhs_scale_inv: jax.Array) -> jax.Array:
    """Multiplies a product of codes by both inverse scales."""
    first, second = safe_factors(lhs_scale_inv, rhs_scale_inv)
    return product * first * second


def split_factor(scale_inv: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A row's inverse scale as two factors, to go before and after a column's.

    That is as safe as `safe_factors` and needs no test for each pair: a product of codes times the
    first stays far inside float32's range, and the second is 1 unless the scale is extreme.
    """
    large, small = scale_inv > 2.0**64, scale_inv < 2.0**-64
    first = jnp.where(large, 2.0**64, jnp.where(small, 2.0**-64, scale_inv))
    return first, jnp.where(large, scale_inv * 2.0**-64, jnp.where(small, scale_inv * 2.0**64, 1.0))
