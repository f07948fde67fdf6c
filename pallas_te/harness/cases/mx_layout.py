"""Reads MX scales by the layout's definition. It shares no code with `numerics.microscaling`, which the kernels use."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def exponents(words: jax.Array) -> jax.Array:
    """From words `(batch, k / 128, rows)` to each block's biased exponent, `(batch, rows, k / 32)`."""
    batch, k_steps, rows = words.shape
    row, block = np.arange(rows), np.arange(4 * k_steps)
    place = row if rows % 128 else row // 128 * 128 + row % 32 * 4 + row % 128 // 32
    shifts = (8 * (block % 4)).astype(np.uint32)
    return ((words[:, block // 4, place[:, None]] >> shifts) & 255).astype(jnp.int32).reshape(batch, rows, -1)


def scales(words: jax.Array, k: int) -> jax.Array:
    """The float32 inverse scale of each of `(batch, rows, k)` codes."""
    return jnp.repeat(lax.bitcast_convert_type(exponents(words) << 23, jnp.float32), 32, axis=-1)[..., :k]
