"""NVFP4's arithmetic: a float32 scale for the tensor, an E4M3 scale for each block, and the Hadamard rotation.

Blocks come as *positions*: 16 arrays of one shape, of which the first has every block's first element, and so on. All
the work within a block is then elementwise. The kernel and its twin trace the same functions, so they round alike.
The twin passes `block_scales` whole blocks as a single position, and a reducer that covers them.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics.formats import E2M1, E4M3, Format
from pallas_te.numerics.scaling import divide

WIDTH = 16  # The elements that share a block scale, and that are rotated together.
# The random signs in front of the Hadamard matrix. These are TransformerEngine's.
SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)
# Under four-over-six a block's scale may grow by half, so the largest starts from 256 instead of 448.
_TOP_BLOCK_SCALE = {False: E4M3.max, True: 256.0}
# With a larger scale, the smallest block scale times its inverse would be subnormal, and be flushed to zero.
_MAX_TENSOR_SCALE = 2.0**117
_ERROR_STEPS = 2.0**19  # Squared errors are summed as integers, so that the order of the sum does not matter.
_TIE = 2**7  # So small a gain, in those steps, may be only their rounding. Exact ties are common with 16-bit inputs.

type Positions = Sequence[jax.Array]
# Rounds float32 values to a format, and gives float32.
type Rounder = Callable[[Format, jax.Array], jax.Array]
# Applies `jnp.max` or `jnp.sum` across the entries of one position that share a scale, as the rows of a square do.
type BlockReducer = Callable[[Any, jax.Array], jax.Array]


class TwoLevel(NamedTuple):
    """One operand's inverse scales, as a matmul takes them.

    Attributes:
      words: The blocks', in the layout of `microscaling`.
      tensor: The tensor's, or each group's.
    """

    words: Any
    tensor: Any


class TensorScale(NamedTuple):
    """What a cast needs of the tensor's scale S.

    Attributes:
      sixth: S / 6, which takes a block's amax to its scale.
      inverse: 1 / S.
    """

    sixth: jax.Array
    inverse: jax.Array

    @classmethod
    def of(cls, amax: jax.Array, four_over_six: bool) -> "TensorScale":
        """S takes `amax` to the largest code times the largest block scale. It is 1 where no scale could."""
        top = E2M1.max * _TOP_BLOCK_SCALE[four_over_six]
        usable = jnp.where((amax > 0) & (amax < jnp.inf), jnp.maximum(amax, top / _MAX_TENSOR_SCALE), top)
        scale = divide(top, usable)
        return cls(scale * (1 / 6), divide(1.0, scale))

    def inverse_or_nan(self, amax: jax.Array) -> jax.Array:
        """What a product is scaled by. It is NaN if `amax` is not finite, which no E2M1 code could show."""
        return jnp.where(amax < jnp.inf, self.inverse, jnp.nan)


def tensor_scale_inv(amax: jax.Array, four_over_six: bool) -> jax.Array:
    """That of a tensor with this amax."""
    return TensorScale.of(amax, four_over_six).inverse_or_nan(amax)


def amax_of(positions: Positions) -> jax.Array:
    """Each block's."""
    return functools.reduce(jnp.maximum, map(jnp.abs, positions))


def block_scales(
    positions: Positions, tensor: TensorScale, four_over_six: bool, rounded: Rounder, over_block: BlockReducer
) -> tuple[jax.Array, jax.Array]:
    """Each block's E4M3 scale, as float32, and the multiplier that takes its elements to their codes."""
    ideal = over_block(jnp.max, amax_of(positions)) * tensor.sixth
    scale = rounded(E4M3, ideal)
    multiplier = _multiplier(scale, tensor)
    if not four_over_six:
        return scale, multiplier

    larger = rounded(E4M3, ideal * 1.5)
    larger_multiplier = _multiplier(larger, tensor)
    # Values are measured in units of the power of two below `scale`. Every code's value is then exact.
    exponent = lax.bitcast_convert_type(scale, jnp.int32) & (0xFF << 23)
    unit = lax.bitcast_convert_type((254 << 23) - exponent, jnp.float32)

    def gain(x: jax.Array) -> jax.Array:
        """By how much the larger scale lowers an element's squared error."""
        # The minimum changes nothing, but keeps a compiler from fusing this product into the difference below.
        twice = jnp.minimum(x * (multiplier * (2 * scale * unit)), 32.0)
        six = rounded(E2M1, x * multiplier) * (scale * unit)
        four = rounded(E2M1, x * larger_multiplier) * (larger * unit)
        return ((six - four) * (six + four - twice) * _ERROR_STEPS).astype(jnp.int32)

    gains = over_block(jnp.sum, functools.reduce(operator.add, map(gain, positions)))
    prefers_four = (gains > _TIE) & (scale > 0)
    return jnp.where(prefers_four, larger, scale), jnp.where(prefers_four, larger_multiplier, multiplier)


def _multiplier(scale: jax.Array, tensor: TensorScale) -> jax.Array:
    """A block far below the tensor's amax has scale 0. Its multiplier is finite, so that a zero stays one."""
    return jnp.where(scale > 0, divide(1.0, scale * tensor.inverse), np.finfo(np.float32).max)


def rotated(positions: Positions) -> list[jax.Array]:
    """Each block times `diag(SIGNS) H / 4`, with Sylvester's H. That is orthogonal, so no sum over a block changes."""
    x = [position * (sign / 4) for position, sign in zip(positions, SIGNS, strict=True)]
    for distance in (1, 2, 4, 8):
        x = [x[i - distance] - x[i] if i & distance else x[i] + x[i + distance] for i in range(WIDTH)]
    return x


def rotate(x: jax.Array, start: int, count: int) -> jax.Array:
    """`rotated`, along `count` dimensions of a float32 array, from `start` on. A last, partial run stays as it is."""
    flat = lax.collapse(x, start, start + count)
    before, size, after = flat.shape[:start], flat.shape[start], flat.shape[start + 1 :]
    whole, rest = jnp.split(flat, [size - size % WIDTH], start)
    runs = whole.reshape(*before, size // WIDTH, WIDTH, *after)
    runs = jnp.stack(rotated(jnp.unstack(runs, axis=start + 1)), start + 1)
    return jnp.concatenate([runs.reshape(whole.shape), rest], start).reshape(x.shape)
