"""The block kernel: row and block scales in both directions, alone and behind a norm or an activation."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.harness.catalogue import ARRAY
from pallas_te.harness.variants import CastVariant, both_ways
from pallas_te.kernels.cast import cast
from pallas_te.kernels.expression import Expression
from pallas_te.numerics.scheme import BLOCK, ROW, SQUARE
from tests.support import oracle
from tests.support.helpers import each_backend, target_of
from tests.support.kernels.cast_examples import PER_BLOCK, WITHOUT_CODES
from tests.support.kernels.casts import MATRIX, k_major, run
from tests.support.kernels.compiled import H100, compile_soundly


def distinct(per_element, scheme):
    """From an entry for each of `(..., free, contracted)` to one for each block, as `(..., blocks, free)`."""
    return per_element[..., :: per_element.shape[-1] if scheme.is_per_row else 128].mT


@PER_BLOCK.parametrize_with_backends()
@pytest.mark.exhaustive(unless="^(?!catalogue).*xla|^(strips|squares-|rows|given|layer|swiglu|blocks)")
def test_codes_and_scales_match_the_oracle(backend, example):
    variant, (value, exact) = example.variant, example.value()
    out = run(target_of(backend), variant, value)

    batch, rows, parts, columns = value.extents
    exact = exact.reshape(batch, rows, parts * columns)
    for spec, codes in zip(variant.specs, out.codes, strict=True):
        assert (codes.data.shape, codes.data.dtype) == (spec.stored(value, value.shape), spec.format.dtype)
        data, x = k_major(spec, codes.data, exact)
        scales = oracle.scales_for(oracle.block_amax(x, spec.scheme.granularity), data.dtype, spec.power_of_two)
        expected = 1 / distinct(scales, spec.scheme)
        np.testing.assert_allclose(np.reshape(codes.scale_inv, expected.shape), expected, rtol=1e-5)
        if value.array is not None and backend != "pallas":  # The GPU's division is off by up to 2 ulp.
            assert oracle.same_bytes(data, oracle.cast(x, data.dtype, scales))
        oracle.assert_rounds_to(data, x * scales)
    if variant.column_sums:
        assert oracle.error(out.column_sums.ravel(), exact.sum((0, 1))) < 1e-5


@WITHOUT_CODES.parametrize_with_backends()
@pytest.mark.exhaustive
def test_amaxes_and_wide_values_match_the_oracle(backend, example):
    variant, (value, exact) = example.variant, example.value()
    out = jax.jit(functools.partial(run, target_of(backend), variant))(value)
    if variant.job == "wide":
        assert oracle.error(out.wide, exact) < oracle.rounding(example.dtype)
    elif not variant.specs:
        np.testing.assert_allclose(out.amax.max(), np.abs(exact).max(), rtol=1e-5)
    else:
        matrix = exact.reshape(len(exact), -1)
        for spec, amax in zip(variant.specs, out, strict=True):
            expected = oracle.block_amax(matrix.T if spec.contracts_rows else matrix, spec.scheme.granularity)
            assert oracle.error(amax.ravel(), distinct(expected, spec.scheme).ravel()) < 1e-5


@pytest.mark.offline
@PER_BLOCK.parametrize()
@pytest.mark.exhaustive(unless="^(strips|squares$|rows|layer|swiglu|geglu gradient$)")
def test_it_compiles_without_spills(example):
    variant = example.variant
    kernels = compile_soundly(functools.partial(run, H100, variant), example.grown())
    measures_first = variant.scheme.is_per_row or variant.given or variant.name == "squares of a norm"
    assert len(kernels) == (2 if measures_first or variant.name == "blocks across parts" else 1)


@each_backend
@pytest.mark.parametrize("scheme", [BLOCK, SQUARE, ROW], ids=str)
def test_zeros_stay_exact_and_a_bad_value_spoils_only_the_scales_that_cover_it(backend, scheme):
    x = np.zeros((256, 256), np.float32)
    x[3, 5], x[200, 140], x[4, 130] = np.inf, np.nan, 1e-37
    out = run(target_of(backend), CastVariant("both", ARRAY, both_ways(scheme)), Expression.of(jnp.asarray(x), MATRIX))
    for seen, codes in zip((x, x.T), out.codes, strict=True):
        amax = distinct(oracle.block_amax(seen, scheme.granularity), scheme)
        expected = np.where(np.isfinite(amax), np.where(amax > 0, 2.0**-126, 1), math.nan)
        np.testing.assert_allclose(codes.scale_inv.reshape(amax.shape), expected, rtol=1e-6)
    assert not oracle.f64(out.codes[0].data)[x == 0].any()


@each_backend
def test_an_empty_tensor_has_empty_codes(backend):
    out = cast(target_of(backend), Expression.of(jnp.zeros((0, 200)), MATRIX), both_ways(BLOCK), column_sums=True)
    shapes = [(codes.data.shape, codes.scale_inv.shape) for codes in out.codes]
    assert shapes == [((0, 200), (2, 0)), ((200, 0), (0, 200))]
    assert out.column_sums.shape == (200,)
