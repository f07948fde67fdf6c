"""Reads packed scales by the layout's definition. It shares no code with `numerics.microscaling`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def exponents(words: jax.Array) -> jax.Array:
    """From words `(batch, words, rows)` to each block's byte, `(batch, rows, blocks)`: for MX, a biased exponent."""
    batch, k_steps, rows = words.shape
    row, block = np.arange(rows), np.arange(4 * k_steps)
    place = row if rows % 128 else row // 128 * 128 + row % 32 * 4 + row % 128 // 32
    shifts = (8 * (block % 4)).astype(np.uint32)
    return ((words[:, block // 4, place[:, None]] >> shifts) & 255).astype(jnp.int32).reshape(batch, rows, -1)


def scales(words: jax.Array, k: int) -> jax.Array:
    """The float32 inverse scale of each of `(batch, rows, k)` codes."""
    return jnp.repeat(lax.bitcast_convert_type(exponents(words) << 23, jnp.float32), 32, axis=-1)[..., :k]


def nvfp4_scales(words: jax.Array, k: int) -> jax.Array:
    """The same for NVFP4's, without the tensor's."""
    scales = lax.bitcast_convert_type(exponents(words).astype(jnp.uint8), jnp.float8_e4m3fn)
    return jnp.repeat(scales.astype(jnp.float32), 16, axis=-1)[..., :k]
