"""How far a kernel may be from its reference, and why.

A tolerance maps two arrays to the share of the allowance that their difference uses: up to 1
passes, and NaN does not. It runs on the device, since a GPU's cases have 100 million elements.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_te.kernels.matmul.config import TILE_K
from pallas_te.kernels.target import Chip
from pallas_te.numerics.formats import INT8, Format, Int
from pallas_te.numerics.recipe import Accumulation

type Tolerance = Callable[[jax.Array, jax.Array], jax.Array]

# Two float32 evaluations differ by their order of summation, by fused multiply-adds and by the
# GPU's exp, rsqrt and division (2 ulp each). Where terms cancel that error keeps the size of the
# terms, so it is measured against the array's largest value: 64 of its ulp.
FLOAT32_NOISE = 2.0**-17
# Such noise moves a code only for a value on a rounding boundary, but all equal inputs then move
# together, and one bf16 magnitude can be 0.4% of a normal tensor. Wrong rounding moves half of all.
_MOVED_CODES = 0.01
# Tensor cores add 32 FP8 products at a time, and truncate the sum: Hopper's to about 14 bits, and Blackwell's
# to float32's 24. Microsoft's MMA-Sim models both bit for bit.
_ACCUMULATOR_ULP: dict[Chip, float] = {"hopper": 2.0**-13, "blackwell": 2.0**-23}
_PRODUCTS_PER_ADDITION = 32
# Flash attention rounds its weights, its saved result and the scores' gradient to bf16, each by up to 2^-9 of a
# term. A gradient's terms cancel, so this too is measured against the largest value.
ATTENTION_NOISE = 2.0**-7

_EXPLANATION = """\
Allowed: for a cast at a given or power-of-two scale, a transpose and a plain amax, no difference. For codes computed \
from a formula, a neighbouring code in 1% of places; for an array at its own blocks' scales, in as many as can be ties \
(1/16 from bf16 to E4M3). For other values, one unit in the last place, plus 2^-17 of the largest value for \
float32 arithmetic. A matmul is compared with a float32 product of the same codes; on a GPU, {accumulator}. \
An int8 sum is exact, and gets no such allowance. Stochastic rounding is compared on the same noise. On a GPU, \
cuDNN's attention is compared with XLA's in float32, and gets 2^-7 of the largest value.{mx}"""
_ACCUMULATORS: dict[Chip, str] = {
    "hopper": "whose FP8 accumulator keeps about 14 bits, it also gets (K/32 + 2 sqrt K) 2^-13 of the largest value, "
    "with K = 128 in precise mode",
    "blackwell": "whose float32 accumulator truncates, it also gets (K/32 + 2 sqrt K) 2^-23 of the largest value, "
    "with K = 128 under block scales",
}
_MX = (
    " Behind a formula, 1% of MX scales may be a power of two off, so the codes are compared times their scales. An "
    "array's NVFP4 codes and scales get no allowance, and behind a formula the scales get that of codes."
)


def explanation(chip: Chip) -> str:
    """All the allowances, for the reader of `check`'s results."""
    return _EXPLANATION.format(accumulator=_ACCUMULATORS[chip], mx=_MX if chip == "blackwell" else "")


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}"))


def exact(got: jax.Array, want: jax.Array) -> jax.Array:
    """The same bytes."""
    return jnp.where(jnp.all(_bits(got) == _bits(want)), 0.0, jnp.inf)


def neighbouring_codes(got: jax.Array, want: jax.Array, share: float = _MOVED_CODES) -> jax.Array:
    """Float or int8 codes at most one apart, and so in at most this `share` of places."""
    if want.dtype == INT8:
        steps = jnp.abs(got.astype(jnp.int32) - want.astype(jnp.int32))
        return jnp.where(jnp.all(steps <= 1), jnp.mean(steps, dtype=jnp.float32) / share, jnp.inf)

    def rank(codes: jax.Array) -> jax.Array:
        bits, sign = _bits(codes).astype(jnp.int32), 2 ** (jax.dtypes.itemsize_bits(codes.dtype) - 1)
        return jnp.where(bits < sign, bits, sign - bits)

    apart = jnp.abs(rank(got) - rank(want))
    difference = jnp.abs(got.astype(jnp.float32) - want.astype(jnp.float32))
    # Near zero, E5M2's codes are closer together than float32's noise.
    near = (apart <= 1) | (difference <= FLOAT32_NOISE * float(jnp.finfo(want.dtype).max))
    moved = jnp.mean(apart > 0, dtype=jnp.float32)
    return jnp.where(jnp.all(near & jnp.isfinite(difference)), moved / share, jnp.inf)


def codes_at_own_scale(dtype: DTypeLike, format: Format) -> Tolerance:
    """For an array that is scaled by one of its own elements, through the GPU's approximate division.

    That quotient can be a power of two. Every value whose dropped bits are exactly a half is then
    a tie, which an ulp of the scale decides. For int8 the element must be 127 times a power of two,
    which too few blocks' are to need more than the usual share.
    """
    if isinstance(format, Int):
        return neighbouring_codes
    ties = 2.0 ** (jnp.finfo(format.dtype).nmant - jnp.finfo(dtype).nmant)
    return functools.partial(neighbouring_codes, share=max(ties, _MOVED_CODES))


def neighbouring_values(format: Format) -> Tolerance:
    """`neighbouring_codes` for FP8 codes times their MX scales, which noise in an amax can double or halve."""
    info = jnp.finfo(format.dtype)
    # A block's amax takes at least a quarter of the format's range, even at the doubled scale.
    subnormal_step = 4 * float(info.smallest_subnormal) / format.max

    def tolerance(got: jax.Array, want: jax.Array) -> jax.Array:
        largest = jnp.abs(want).max()
        beyond_noise = jnp.abs(got - want) - FLOAT32_NOISE * largest
        step = float(info.eps) * jnp.minimum(jnp.abs(got), jnp.abs(want)) + subnormal_step * largest
        moved = jnp.mean(beyond_noise > 0, dtype=jnp.float32)
        return jnp.where(jnp.all(beyond_noise <= step), moved / _MOVED_CODES, jnp.inf)

    return tolerance


@dataclasses.dataclass(frozen=True)
class Close:
    """Within one unit in the last place of the result's dtype, plus `noise` times the largest value."""

    noise: float = FLOAT32_NOISE

    def __call__(self, got: jax.Array, want: jax.Array) -> jax.Array:
        info, got, want = jnp.finfo(got.dtype), got.astype(jnp.float32), want.astype(jnp.float32)
        allowed = float(info.eps) * jnp.abs(want) + self.noise * jnp.abs(want).max()
        share = jnp.where(got == want, 0.0, jnp.abs(got - want) / allowed)
        return jnp.where(jnp.isnan(share), jnp.inf, share).max()  # A maximum may drop NaN.


def accumulator_noise(k: int, accumulation: Accumulation, chip: Chip = "hopper") -> float:
    """The error of a chip's FP8 accumulator on zero-mean operands, as a share of the largest result.

    Each addition truncates the sum, always towards zero, so those errors add up. Each product is
    truncated too, with its own sign, so those grow as a square root; the 2 covers their tails.
    On Hopper that is 3% at K = 4096, where the DeepSeek-V3 report found nearly 2%. On Blackwell it is 0.003%.
    """
    run = k if accumulation == "fast" else min(k, TILE_K)
    return (run / _PRODUCTS_PER_ADDITION + 2 * math.sqrt(run)) * _ACCUMULATOR_ULP[chip]
