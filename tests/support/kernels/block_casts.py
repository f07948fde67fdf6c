"""The block kernel's cases, and the values that casts are tested on: plain, normed and activated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te import E4M3, E5M2
from pallas_te.cli.recipes import both_ways
from pallas_te.kernels.cast import per_block
from pallas_te.kernels.cast.per_block import Cast
from pallas_te.kernels.expression import Dims, Expression
from pallas_te.numerics.formulas import Activation, ActivationGradient, Norm
from pallas_te.numerics.tiling import SQUARE, STRIP
from tests.support import oracle

MATRIX = Dims(0, 1, 1)


def run(target, casts, value, *, measures=False, sums=False):
    measures = measures or casts[0].granularity == "row"
    amaxes = per_block.measure(target, value, casts) if measures else (None,) * len(casts)
    return per_block.cast(target, value, casts, amaxes, sums)


def plain(shape, dtype=jnp.bfloat16, dims=MATRIX):
    x = oracle.uneven(0, *shape, dtype=dtype)
    return Expression.of(x, dims), oracle.f64(x)


def normed(shape, dtype=jnp.bfloat16, centred=True):
    x, (scale, bias) = oracle.uneven(0, *shape, dtype=dtype), oracle.normal(1, 2, shape[1], dtype=np.float32)
    # A padded row would come out as the bias, and with this one, be the largest of its block.
    scale, bias = (jnp.abs(scale) + 1, bias + 50) if centred else (scale, None)
    mean = centred * oracle.f64(x).mean(-1)
    per_row = {"rstd": (np.square(oracle.f64(x) - mean[:, None]).mean(-1) + 1e-6) ** -0.5} | (
        {"mean": mean} if centred else {}
    )
    per_column = {"scale": scale} | ({"bias": bias} if centred else {})
    value = Expression({"x": x}, jax.tree.map(jnp.float32, per_row), per_column, Norm(centred), MATRIX)
    return value, oracle.norm(x, scale, bias, centred=centred)[0]


def activated(shape, dtype=jnp.bfloat16, name="swiglu", backward=False):
    z, dy = (
        oracle.uneven(0, shape[0], oracle.ACTIVATIONS[name], shape[1], dtype=dtype),
        oracle.uneven(1, *shape, dtype=dtype),
    )
    y, pullback = oracle.activation(name, z)
    if backward:
        return Expression({"z": z, "dy": dy}, {}, {}, ActivationGradient(Activation(name)), MATRIX), pullback(dy)
    return Expression({"z": z}, {}, {}, Activation(name), MATRIX), y


gradient = functools.partial(activated, backward=True)
# Gathers choose an orientation that need not be the direction of the blocks.
CROSSED = Cast(E5M2, STRIP, False, True), Cast(E4M3, STRIP, True, False, True)
CASES = {
    # name: value, shape, casts, options
    "strips": (plain, (300, 520), both_ways(STRIP), {"sums": True}),  # Each block goes round its ring.
    "squares": (functools.partial(plain, dtype=jnp.float32), (130, 321), both_ways(SQUARE), {}),
    "rows": (functools.partial(plain, dtype=jnp.float16), (192, 200), both_ways("row", E5M2, True), {"sums": True}),
    "crossed": (plain, (67, 129), CROSSED, {}),
    "one element": (plain, (1, 1), (Cast(E4M3, SQUARE, True, True, True),), {}),
    "given blocks": (plain, (130, 200), (both_ways(STRIP)[0], both_ways(SQUARE)[1]), {"measures": True}),
    "batches": (functools.partial(plain, dims=Dims(1, 2, 2)), (2, 3, 50, 2, 128), both_ways(STRIP), {"sums": True}),
    "layer norm": (normed, (192, 200), both_ways(STRIP), {}),
    "rms norm rows": (functools.partial(normed, centred=False, dtype=jnp.float32), (67, 200), both_ways("row"), {}),
    "swiglu": (activated, (130, 200), both_ways(STRIP, power_of_two=True), {}),
    "swiglu gradient": (gradient, (130, 256), both_ways(STRIP), {"sums": True}),
    "geglu gradient rows": (
        functools.partial(gradient, name="geglu", dtype=jnp.float32),
        (67, 200),
        both_ways("row"),
        {},
    ),
    # These two need the most registers.
    "gelu gradient": (functools.partial(gradient, name="gelu"), (67, 200), both_ways(STRIP), {"sums": True}),
    "geglu gradient": (
        functools.partial(gradient, name="geglu", dtype=jnp.float16),
        (67, 128),
        both_ways(STRIP),
        {"sums": True},
    ),
    "squares of a norm": (normed, (130, 130), (both_ways(SQUARE)[0], both_ways(STRIP)[1]), {}),
    "blocks across parts": (functools.partial(gradient, name="reglu"), (67, 100), both_ways(STRIP), {"sums": True}),
}


def grown(value):
    """Abstract operands with `value`'s dtypes and raggedness, and enough rows to fill the GPU."""

    def grow(x):
        shape = list(x.shape)
        shape[value.dims.batch] += 128 * 300
        return jax.ShapeDtypeStruct(shape, x.dtype)

    matrices, per_row = jax.tree.map(grow, (value.matrices, value.per_row))
    return Expression(matrices, per_row, value.per_column, value.formula, value.dims)
