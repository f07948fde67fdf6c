"""How a layer reports its amaxes to the optimizer: as the *gradient* of the last part of its scaling state.

On the way, gradients are added over uses, microbatches and devices, averaged, unscaled, clipped and rounded. So a
report says everything by which of its entries are not zero, and any positive weighted sum is the union of its terms.

| Field | Entries | Marks |
|---|---|---|
| exponents | 256 | The amax's exponent |
| fractions | 16 x 128 | The 7 leading bits of its fraction, in a row chosen by the exponent |
| tails | 48 x 16 | Each of its other 16 bits that is set, in a row chosen by the 15 before them |

The largest amax is read back field by field. Another amax can only add marks, so the result is never too low.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics.scaling import magnitude_bits

_EXPONENTS, _FRACTIONS, _TAIL_BITS = 256, 128, 16
_FRACTION_ROWS, _TAIL_ROWS = 16, 48
_TAIL_ROWS_USED = 47  # A prime, so that amaxes a power of two apart do not share a row.
SIZE = _EXPONENTS + _FRACTION_ROWS * _FRACTIONS + _TAIL_ROWS * _TAIL_BITS
# It vanishes from a gradient norm, and float32 and bf16 can still scale it down by 2**86.
_MARK = 2.0**-40


def _index(size: int, like: jax.Array) -> jax.Array:
    """0 to `size - 1`, along a dimension after those of `like`."""
    return lax.broadcasted_iota(jnp.int32, (1,) * like.ndim + (size,), like.ndim)


def encode(amaxes: jax.Array) -> jax.Array:
    """The report of each amax, in a new last dimension."""
    bits = magnitude_bits(amaxes).astype(jnp.int32)[..., None]
    head = bits >> _TAIL_BITS
    exponents = _index(_EXPONENTS, amaxes) == head // _FRACTIONS
    fractions = _index(_FRACTION_ROWS * _FRACTIONS, amaxes) == head % (_FRACTION_ROWS * _FRACTIONS)
    row, bit = jnp.divmod(_index(_TAIL_ROWS * _TAIL_BITS, amaxes), _TAIL_BITS)
    tails = (row == head % _TAIL_ROWS_USED) & ((bits >> bit) & 1 == 1)
    # Zero says nothing of the next step's range, and is reported as a layer that did not run is.
    marks = jnp.concatenate([exponents, fractions, tails], -1) & (bits != 0)
    return jnp.where(marks, jnp.float32(_MARK), jnp.float32(0))


def decode(reports: jax.Array) -> jax.Array:
    """The largest amax in a weighted sum of reports: zero for none, and not finite if any amax or weight was not.

    One report comes back exactly, and so do any number of bf16 values. Others come back up to 0.8% high. With amaxes
    more than 2**15 apart, it can be up to twice the largest.
    """
    exponents, fractions, tails = jnp.split(reports != 0, [_EXPONENTS, SIZE - _TAIL_ROWS * _TAIL_BITS], axis=-1)
    like = reports[..., 0]
    exponent = jnp.where(exponents, _index(_EXPONENTS, like), 0).max(-1)

    row, fraction = jnp.divmod(_index(fractions.shape[-1], like), _FRACTIONS)
    in_row = fractions & (row == exponent[..., None] % _FRACTION_ROWS)
    head = exponent * _FRACTIONS + jnp.where(in_row, fraction, 0).max(-1)

    row, bit = jnp.divmod(_index(tails.shape[-1], like), _TAIL_BITS)
    in_row = tails & (row == head[..., None] % _TAIL_ROWS_USED)
    tail = jnp.where(in_row, jnp.int32(1) << bit, 0).sum(-1, dtype=jnp.int32)

    infinity = jnp.int32(255 << 23)
    bits = jnp.where(jnp.isfinite(reports).all(-1), jnp.minimum(head << _TAIL_BITS | tail, infinity), infinity)
    return lax.bitcast_convert_type(bits, jnp.float32)
