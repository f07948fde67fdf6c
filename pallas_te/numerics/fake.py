"""Quantization element by element in plain `jnp`, at a bound of any shape."""

import jax
import jax.numpy as jnp

from pallas_te.numerics import scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.formats import Format
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.rounding import nudge
from pallas_te.numerics.scheme import TENSOR
from pallas_te.numerics.tiling import Tiling


def scale_for(bound: jax.Array, quantizer: Quantizer) -> jax.Array:
    """The scale for a bound that was given. It is NaN for one that is negative or not finite."""
    scale = scaling.scale_from_amax(bound, quantizer.format, quantizer.power_of_two)
    return jnp.where((bound >= 0) & (bound < jnp.inf), scale, jnp.nan)


def rounded(x: jax.Array, quantizer: Quantizer, bound: jax.Array, bits: jax.Array | None) -> Codes:
    """Float32 codes of float32 values. Infinities and NaN stay as they are, and so does all under a negative bound."""
    scale, format = scale_for(bound, quantizer), quantizer.format
    codes = format.encode(nudge(format, quantizer.rounding, x * scale, bits)).astype(jnp.float32)
    codes = jnp.where((bound < 0) | ~jnp.isfinite(x), x, codes)
    return Codes(codes, jnp.where(bound < 0, 1.0, 1 / scale), Tiling(TENSOR, 0, x.ndim, contracts_rows=False))


def is_clipped(x: jax.Array, format: Format, scale_inv: jax.Array) -> jax.Array:
    """Which values lie outside the format's limits. Scales round too, so one at its own amax needs some slack."""
    low, high = (limit * (1 + 2**-21) * scale_inv for limit in format.limits)
    return (x < low) | (x > high)
