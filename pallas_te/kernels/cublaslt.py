"""The FP8 matmul as a pattern that XLA hands to cuBLASLt whole, scales and bias included."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics.recipe import Accumulation

_CANDIDATES = 256  # Enough steps across one binade to meet each of bf16's 128 significands.


def bf16_factors(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two bf16 numbers whose product is that of two float32 ones, to 11 bits or more rather than 7.

    XLA takes cuBLASLt's scales only in the dtype of the result, and rounding each to bf16 would
    bias a whole layer by up to 0.8%. So try every significand for one, and keep the best pair.
    """

    def rounded(x: jax.Array) -> jax.Array:  # A pair of conversions would be optimized away.
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)

    # The smaller grows and the larger shrinks, so neither leaves the range of normal numbers.
    small, large = jnp.minimum(first, second), jnp.maximum(first, second)
    smalls = rounded(small * (1 + jnp.arange(_CANDIDATES, dtype=jnp.float32) / _CANDIDATES))
    larges = large * (small / smalls)
    best = jnp.argmin(jnp.abs(rounded(larges) / larges - 1))
    return smalls[best].astype(jnp.bfloat16), larges[best].astype(jnp.bfloat16)


def matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale_inv: jax.Array,
    rhs_scale_inv: jax.Array,
    bias: jax.Array | None,
    dtype: np.dtype,
    accumulation: Accumulation,
) -> jax.Array:
    """`kernels.matmul.matmul`, written as a product of dequantized operands."""
    scales = lhs_scale_inv, rhs_scale_inv
    # float16 cannot hold a scale, so that result is written in float32 and converted.
    if dtype == jnp.bfloat16:
        scales = bf16_factors(*scales)
    wide = scales[0].dtype
    # XLA turns cuBLASLt's fast accumulation on at the default precision, and off at the highest.
    precision = lax.Precision.DEFAULT if accumulation == "fast" else lax.Precision.HIGHEST
    operands = [codes.astype(wide) * scale for codes, scale in zip((lhs, rhs), scales, strict=True)]
    y = jnp.einsum("bmk,bnk->bmn", *operands, precision=precision)
    return (y if bias is None else y + bias.astype(wide)).astype(dtype)
