"""The block kernel: row and block scales in both directions, alone and behind a norm or an activation."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.cli.recipes import both_ways
from pallas_te.kernels.expression import Expression
from pallas_te.numerics.tiling import SQUARE, STRIP
from tests.support import oracle
from tests.support.helpers import each_backend, target_of
from tests.support.kernels.block_casts import CASES, MATRIX, grown, run
from tests.support.kernels.compiled import H100, compile_soundly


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
