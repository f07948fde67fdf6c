"""The block scales of MXFP8 and NVFP4, in the layout that Blackwell's tensor cores read.

An MX scale is an E8M0 byte, the exponent field of a float32 power of two, with 255 for NaN. NVFP4's is an E4M3 byte.
Four neighbours along the contraction make a little-endian 32-bit *word*, which covers 128 or 64 elements.

`tcgen05.mma` wants the words of 128 rows interleaved: row `r` at place `r % 32 * 4 + r // 32`. They are kept
in that order if the free dimensions hold a multiple of 128 rows. Otherwise they are kept in plain order,
and the matmul interleaves them after it has padded them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

E8M0 = np.dtype(jnp.float8_e8m0fnu)
WORD = np.dtype(jnp.uint32)
WIDTH = 32  # The elements that share an MX scale.
PER_WORD = 4
ROWS = 128  # The rows whose words are interleaved.
_MANTISSA_BITS = 23


def encode(scales: jax.Array) -> jax.Array:
    """Float32 powers of two, or NaN, as E8M0."""
    bits = lax.bitcast_convert_type(scales, jnp.uint32) >> _MANTISSA_BITS
    return lax.bitcast_convert_type(bits.astype(jnp.uint8), E8M0)


def interleaved(words: jax.Array, free: int, *, undo: bool = False) -> jax.Array:
    """From plain order to the order in which words with `free` free dimensions, the last, are kept."""
    lead, rows = words.shape[: words.ndim - free], math.prod(words.shape[words.ndim - free :])
    if rows % ROWS:
        return words
    return words.reshape(*lead, rows // ROWS, *((32, 4) if undo else (4, 32))).mT.reshape(words.shape)


def pack(scales: jax.Array, free: int) -> jax.Array:
    """From scales `(..., *free, 4)` to words."""
    return interleaved(lax.bitcast_convert_type(scales, WORD), free)


def unpack(words: jax.Array, free: int, dtype: np.dtype) -> jax.Array:
    """The inverse of `pack`."""
    return lax.bitcast_convert_type(interleaved(words, free, undo=True), dtype)
