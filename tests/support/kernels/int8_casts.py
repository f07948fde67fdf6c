"""The cases of the casts to int8, and of the other ways of rounding."""

import functools

import jax
import jax.numpy as jnp

from pallas_te import E4M3, E5M2, Int
from pallas_te.kernels.cast import per_block, per_tensor
from pallas_te.kernels.cast.per_block import Cast
from pallas_te.kernels.expression import Request
from pallas_te.numerics.tiling import SQUARE, STRIP
from pallas_te.ops.stages import noise
from tests.support.kernels.block_casts import activated, gradient, normed, plain

CASTS = {
    # name: value, granularity, format, rounding
    "tensor": (plain, "tensor", Int(8), "nearest"),
    "tensor, unsigned": (plain, "tensor", Int(7, signed=False), "nearest"),
    "tensor, half up": (functools.partial(normed, centred=False), "tensor", Int(4), "half_up"),
    "tensor, stochastic": (plain, "tensor", Int(8), "stochastic"),
    "tensor, stochastic FP8": (gradient, "tensor", E5M2, "stochastic"),
    "row": (activated, "row", Int(8), "nearest"),
    "row, norm": (normed, "row", Int(8), "nearest"),
    "row, half up": (plain, "row", Int(8, bound_at="edge"), "half_up"),
    "row, stochastic": (gradient, "row", Int(8), "stochastic"),
    "row, stochastic FP8": (plain, "row", E4M3, "stochastic"),
    "strip": (gradient, STRIP, Int(8), "nearest"),
    "strip, stochastic": (activated, STRIP, Int(8), "stochastic"),
    "strip, stochastic FP8": (gradient, STRIP, E4M3, "stochastic"),
    "square": (plain, SQUARE, Int(8), "nearest"),
    "square, stochastic": (plain, SQUARE, E4M3, "stochastic"),
}


def cast_both_ways(target, granularity, format, rounding, value):
    """Plain and transposed codes, at powers of two so that no division can tip a rounding."""
    seeds, whole = noise.seeds_from(jax.random.key(0)), ((),) * len(value.shape)
    noises = [noise.of_shard(seed, value.shape, 1, whole) for seed in seeds[:2] if rounding == "stochastic"]
    if granularity == "tensor":
        request = Request(format=format, rounding=rounding, plain=True, transposed=True)
        named = dict(zip(request.stochastic, noises, strict=True))
        out = per_tensor.sweep(target, value, request, scale=jnp.float32(format.top // 7 + 1), noise=named)
        return out.plain, out.transposed
    casts = tuple(Cast(format, granularity, way, way, True, rounding) for way in (False, True))
    amaxes = per_block.measure(target, value, casts) if granularity == "row" else (None, None)
    return per_block.cast(target, value, casts, amaxes, False, dict(enumerate(noises))).codes
