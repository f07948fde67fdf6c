"""The block kernel: row and block scales in both directions, alone and behind a norm or an activation."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te import E4M3, E5M2
from pallas_te.cli.recipes import both_ways
from pallas_te.kernels.cast import per_block
from pallas_te.kernels.cast.per_block import Cast
from pallas_te.kernels.expression import Dims, Expression
from pallas_te.numerics.formulas import Activation, ActivationGradient, Norm
from pallas_te.numerics.tiling import SQUARE, STRIP
from tests.support import oracle
from tests.support.helpers import each_backend, target_of
from tests.support.kernels.compiled import H100, compile_soundly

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


@each_backend
@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive(unless="xla|^(strips|squares-|rows|given|layer|swiglu|blocks)")
def test_codes_and_scales_match_the_oracle(backend, case):
    make, shape, casts, options = CASES[case]
    value, exact = make(shape)
    out = run(target_of(backend), casts, value, **options)

    batch, rows, parts, columns = value.extents
    exact = exact.reshape(batch, rows, parts * columns)
    for how, codes, scale_inv in zip(casts, out.codes, out.scales_inv, strict=True):
        assert (codes.shape, codes.dtype) == (how.stored(value, value.shape), how.format.dtype)
        x = exact.mT if how.over_rows else exact
        codes = np.asarray(codes).reshape((exact.mT if how.transposed else exact).shape)
        codes = codes if how.transposed == how.over_rows else codes.mT
        scales = oracle.scales_for(oracle.block_amax(x, how.granularity), codes.dtype, how.power_of_two)
        distinct = scales[..., :: x.shape[-1] if how.granularity == "row" else 128].mT
        np.testing.assert_allclose(np.reshape(scale_inv, distinct.shape), 1 / distinct, rtol=1e-5)
        if value.array is not None and backend != "pallas":  # The GPU's division is off by up to 2 ulp.
            assert oracle.same_bytes(codes, oracle.cast(x, codes.dtype, scales))
        oracle.assert_rounds_to(codes, x * scales)
    if options.get("sums"):
        assert oracle.error(out.column_sums.ravel(), exact.sum((0, 1))) < 1e-5


def grown(value):
    """Abstract operands with `value`'s dtypes and raggedness, and enough rows to fill the GPU."""

    def grow(x):
        shape = list(x.shape)
        shape[value.dims.batch] += 128 * 300
        return jax.ShapeDtypeStruct(shape, x.dtype)

    matrices, per_row = jax.tree.map(grow, (value.matrices, value.per_row))
    return Expression(matrices, per_row, value.per_column, value.formula, value.dims)


@pytest.mark.offline
@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive(unless="^(strips|squares$|rows|layer|swiglu|geglu gradient$)")
def test_it_compiles_without_spills(case):
    make, shape, casts, options = CASES[case]
    kernels = compile_soundly(functools.partial(run, H100, casts, **options), grown(make(shape)[0]))
    takes_two_passes = casts[0].granularity == "row" or case in (
        "given blocks",
        "blocks across parts",
        "squares of a norm",
    )
    assert len(kernels) == 1 + takes_two_passes


@each_backend
@pytest.mark.parametrize("granularity", [STRIP, SQUARE, "row"], ids=str)
def test_zeros_stay_exact_and_a_bad_value_spoils_only_the_scales_that_cover_it(backend, granularity):
    x = np.zeros((256, 256), np.float32)
    x[3, 5], x[200, 140], x[4, 130] = np.inf, np.nan, 1e-37
    out = run(target_of(backend), both_ways(granularity), Expression.of(jnp.asarray(x), MATRIX))
    for seen, scale_inv in zip((x, x.T), out.scales_inv, strict=True):
        amax = oracle.block_amax(seen, granularity)[:, :: 256 if granularity == "row" else 128].T
        expected = np.where(np.isfinite(amax), np.where(amax > 0, 2.0**-126, 1), math.nan)
        np.testing.assert_allclose(scale_inv.reshape(amax.shape), expected, rtol=1e-6)
    assert not oracle.f64(out.codes[0])[x == 0].any()


@each_backend
def test_an_empty_tensor_has_empty_codes(backend):
    out = run(target_of(backend), both_ways(STRIP), Expression.of(jnp.zeros((0, 200)), MATRIX), sums=True)
    assert jax.tree.map(jnp.shape, out) == (((0, 200), (200, 0)), ((2, 0), (0, 200)), (200,))
