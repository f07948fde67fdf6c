import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import each_backend, shaped, with_gradients
from tests.support.kernels.compiled import compile_soundly

SHAPES = [(8,), (32,), (4, 128, 32), (3, 5, 100), (3, 576), (3, 1000), (2, 65536)]
E4M3 = te.Quantizer(te.E4M3)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("centred", [True, False], ids=["layer", "rms"])
def test_norms_and_their_gradients_match_the_oracle(shape, centred):
    x, dy = oracle.normal(0, *shape, mean=1), oracle.normal(1, *shape)
    parameters = [oracle.normal(seed, shape[-1], dtype=np.float32) for seed in range(2, 3 + centred)]
    norm = functools.partial(te.layer_norm if centred else te.rms_norm, epsilon=1e-2, zero_centered=True)
    y, gradients = jax.jit(with_gradients(norm))(dy, x, *parameters)
    exact, pullback = oracle.norm(x, *parameters, centred=centred, epsilon=1e-2, zero_centered=True)
    for actual, expected, like in zip((y, *gradients), (exact, *pullback(dy)), (x, x, *parameters), strict=False):
        assert actual.dtype == like.dtype
        assert oracle.error(actual, expected) < oracle.rounding(like.dtype)


@each_backend
@pytest.mark.parametrize("shape", [(8,), (3, 5, 100)], ids=str)
def test_a_quantized_norm_skips_bf16_and_passes_gradients_through(backend, shape):
    x, scale, bias = oracle.normal(0, *shape), oracle.normal(1, shape[-1]), oracle.normal(2, shape[-1])
    dy = oracle.normal(3, *shape, deviation=1e-7)

    def norm(x, scale, bias):
        q = te.layer_norm(x, scale, bias, quantizer=E4M3)
        return q.dequantize(), q

    with te.backend(backend):
        _, pullback, q = jax.vjp(norm, x, scale, bias, has_aux=True)
    exact, exact_pullback = oracle.norm(x, scale, bias, centred=True)
    oracle.assert_rounds_to(q.data, exact * oracle.scale_for(exact, oracle.E4M3))
    for actual, expected in zip(pullback(dy), exact_pullback(dy), strict=True):
        assert oracle.error(actual, expected) < oracle.rounding(oracle.BF16)


@pytest.mark.offline
@pytest.mark.parametrize("shape", [(8,), (4, 128, 32), (3, 5, 100), (3, 1000)], ids=str)
@pytest.mark.exhaustive(unless=r"100\)")
def test_small_and_odd_shapes_compile(shape):
    def norm_and_cast(x, scale):
        return te.rms_norm(x, scale, quantizer=E4M3).data, te.quantize(x, te.E5M2).data

    compile_soundly(norm_and_cast, shaped(*shape), shaped(shape[-1]))


@each_backend
def test_no_rows_give_zero_parameter_gradients(backend):
    x, ones = jnp.zeros((0, 1024), jnp.bfloat16), jnp.ones(1024)
    with te.backend(backend):
        y, (dx, dscale, dbias) = with_gradients(te.layer_norm)(x, x, ones, ones)
    assert y.shape == dx.shape == (0, 1024)
    np.testing.assert_array_equal([dscale, dbias], np.zeros((2, 1024)))


@pytest.mark.parametrize("norm", [te.layer_norm, te.rms_norm])
def test_a_zero_row_stays_zero(norm):
    x = oracle.normal(0, 3, 64).at[1].set(0)
    q = norm(x, None, quantizer=E4M3)
    assert not q.dequantize()[1].any()
    assert np.isfinite(q.scale_inv)
