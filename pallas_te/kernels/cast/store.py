"""The epilogue of every cast kernel: from a scaled float32 tile to codes in shared memory."""

from typing import Any

import jax

from pallas_te.kernels import memory
from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.numerics.formats import Int
from pallas_te.numerics.rounding import Noise, nudge, random_bits


def as_codes(spec: CastSpec, scaled: jax.Array, bits: jax.Array | None) -> jax.Array:
    """32-bit values that a conversion turns into the bytes of `format.encode(nudge(...))`.

    A float needs no clip, since its conversion saturates.
    """
    value = nudge(spec.format, spec.rounding, scaled, bits)
    return spec.format.in_low_bits(value) if isinstance(spec.format, Int) else value


def tile_as_codes(spec: CastSpec, scaled: jax.Array, noise: Noise | None) -> jax.Array:
    """`as_codes` for a tile. `noise` has the words of its rows and columns."""
    bits = None
    if noise is not None:
        bits = random_bits(*(memory.spread(words, scaled.shape, axis) for axis, words in enumerate(noise)))
    return as_codes(spec, scaled, bits)


def store_codes(buffer: Any, scaled: jax.Array, spec: CastSpec, noise: Noise | None) -> None:
    """Rounds and stores a tile."""
    value = tile_as_codes(spec, scaled, noise)  # The transpose's shuffle needs them 32 bits wide.
    if spec.transposed:
        memory.store_transposed(buffer, value)
    else:
        buffer[...] = value.astype(buffer.dtype)
