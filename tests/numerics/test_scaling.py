import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_te as te
from pallas_te.numerics import scaling

TINY = float(np.finfo(np.float32).tiny)


@given(st.floats(0, float(np.finfo(np.float32).max), width=32), st.sampled_from([te.E4M3, te.E5M2]))
def test_any_finite_amax_gives_a_scale_that_fits_and_has_a_normal_inverse(amax, format):
    scale = scaling.scale_from_amax(jnp.float32(amax), format)
    assert TINY <= scale < np.inf
    assert TINY <= scaling.invert(scale, jnp.float32(amax)) < np.inf
    assert amax * float(scale) <= format.max * (1 + 1e-6)


@pytest.mark.parametrize(("amax", "scale"), [(0, 1), (448, 1), (3.5, 128), (1e-37, 2.0**126)])
def test_the_scale_takes_the_amax_to_the_largest_code(amax, scale):
    assert scaling.scale_from_amax(jnp.float32(amax), te.E4M3) == scale


@given(*[st.integers(-126, 126)] * 2, st.integers(-25, 40))
def test_rescale_is_exact_whenever_the_result_is_a_normal_number(a, b, product):
    result = scaling.rescale(*(jnp.float32(2.0**exponent) for exponent in (product, a, b)))
    if -126 <= a + b + product <= 127:
        assert result == 2.0 ** (a + b + product)
    else:
        assert result == np.inf if a + b + product > 0 else result < TINY


def test_recipes_are_frozen_values():
    assert te.CurrentScaling() == te.CurrentScaling()
    assert len({te.CurrentScaling(), te.CurrentScaling(), te.CurrentScaling(gradient_format=te.E4M3)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        te.CurrentScaling().forward = None


def test_current_scaling_has_the_documented_defaults():
    e4m3, e5m2 = te.Quantizer(te.E4M3), te.Quantizer(te.E5M2)
    backward = te.Matmul(e5m2, e4m3, "precise")
    assert te.CurrentScaling() == te.Recipe(te.Matmul(e4m3, e4m3, "fast"), backward, backward)


def test_divide_rounds_as_ieee_division_does():
    a, b = np.exp(np.random.default_rng(0).uniform(-40, 40, (2, 100_000))).astype(np.float32)
    edges = np.float32([1, 1 + 2**-23, 1.5, 2 - 2**-23])
    a, b = np.append(a, edges.repeat(4)), np.append(b, np.tile(edges, 4))
    np.testing.assert_array_equal(scaling.divide(jnp.asarray(a), jnp.asarray(b)), a / b)


def test_a_quotient_is_corrected_from_any_estimate_that_a_gpu_could_give():
    rng = np.random.default_rng(0)
    divisor = rng.integers(2**23, 2**24, 10_000)
    dividend = rng.integers(divisor, 2 * divisor)
    exact = (dividend * 2**24 + divisor) // (2 * divisor)
    estimates = exact + np.arange(-3, 4)[:, None]
    assert np.all(np.asarray(scaling.corrected(*map(jnp.int32, (estimates, dividend, divisor)))) == exact)
