"""The epilogue of every cast kernel: from a scaled float32 tile to codes in shared memory."""

from typing import Any

import jax

from pallas_te.kernels import memory
from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.numerics.formats import Int
from pallas_te.numerics.rounding import Noise, nudge, random_bits


def store_codes(buffer: Any, scaled: jax.Array, spec: CastSpec, noise: Noise | None) -> None:
    """Gives the bytes of `format.encode(nudge(...))`. `noise` has the words of the tile's rows and columns."""
    format, bits = spec.format, None
    if noise is not None:
        bits = random_bits(*(memory.spread(words, scaled.shape, axis) for axis, words in enumerate(noise)))
    value = nudge(format, spec.rounding, scaled, bits)
    # Integer and FP8 codes both stay 32 bits wide for the transpose's shuffle.
    # FP8 needs no clip, since its conversion saturates.
    if isinstance(format, Int):
        value = format.in_low_bits(value)
    if spec.transposed:
        memory.store_transposed(buffer, value)
    else:
        buffer[...] = value.astype(buffer.dtype)
