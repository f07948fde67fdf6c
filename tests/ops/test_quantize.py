import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import each_backend


@each_backend
@pytest.mark.parametrize("shape", [(), (8,), (32,), (4, 128, 32), (3, 5, 100), (0, 7)])
def test_quantize_takes_any_shape(backend, shape):
    x = oracle.normal(0, *shape)
    with te.backend(backend):
        q = te.quantize(x, te.E4M3)
    scale = oracle.scale_for(x, oracle.E4M3)
    assert (q.shape, q.dtype, q.format, q.scale_inv.shape) == (shape, x.dtype, te.E4M3, ())
    np.testing.assert_allclose(q.scale_inv, 1 / scale, rtol=5e-7)
    if x.size:
        oracle.assert_rounds_to(q.data, oracle.f64(x) * scale, slack=5e-7)
    assert q.dequantize().dtype == x.dtype
    assert oracle.error(q.dequantize(jnp.float32), x) < oracle.rounding(oracle.E4M3)


@each_backend
def test_an_explicit_scale_saturates(backend):
    with te.backend(backend):
        q = te.quantize(jnp.array([448, 464, 465, 1000, -1000], jnp.float32), te.E4M3, scale=1.0)
    assert q.data.tolist() == [448, 448, 448, 448, -448]
    assert q.scale_inv == 1


@each_backend
@pytest.mark.parametrize("scale", [None, 2.0])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_saturation_does_not_hide_a_non_finite_value(backend, scale, bad):
    with te.backend(backend):
        q = te.quantize(oracle.normal(0, 32).at[7].set(bad), te.E5M2, scale=scale)
    assert np.isnan(q.scale_inv)
    assert np.isnan(q.dequantize()).all()


@pytest.mark.parametrize("magnitude", [0.0, 1e-37, 1e-20, 1e38])
def test_extreme_magnitudes_survive(magnitude):
    x = jnp.array([1.0, -0.5, 0.25]) * magnitude
    np.testing.assert_allclose(te.quantize(x, te.E5M2).dequantize(), x, rtol=0.125)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_tiny_gradients_pass_straight_through_and_the_scale_has_none(wrap):
    x, dy = oracle.normal(0, 4, 32, dtype=np.float32), oracle.normal(1, 4, 32, dtype=np.float32, deviation=1e-7)
    quantize = wrap(lambda x, scale: te.quantize(x, te.E4M3, scale=scale))

    def loss(x, scale):
        q = quantize(x, scale)
        return jnp.vdot(q.dequantize(), dy) + q.scale_inv

    dx, dscale = jax.grad(loss, (0, 1))(x, 3.0)
    assert oracle.same_bytes(dx, dy)
    assert dscale == 0


def test_a_tensor_used_inside_scan_gathers_its_gradient_in_full_precision():
    x, dys = oracle.normal(0, 32, dtype=np.float32), oracle.normal(1, 5, 32, dtype=np.float32, deviation=1e-7)

    def loss(x):
        q = te.quantize(x, te.E4M3)
        return jax.lax.scan(lambda total, dy: (total + jnp.vdot(q.dequantize(), dy), None), 0.0, dys)[0]

    assert oracle.error(jax.grad(loss)(x), oracle.f64(dys).sum(0)) < 1e-6


def test_outside_a_transformation_only_codes_and_scale_are_kept():
    q = te.quantize(oracle.normal(0, 64, 64), te.E4M3)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(q)) == 64 * 64 + 4


@each_backend
def test_under_vmap_each_example_has_its_own_scale(backend):
    x = oracle.normal(0, 3, 40) * jnp.array([[1], [100], [0.01]], jnp.bfloat16)
    with te.backend(backend):
        q = jax.vmap(lambda row: te.quantize(row, te.E4M3))(x)
    np.testing.assert_allclose(q.scale_inv, np.abs(oracle.f64(x)).max(1) / 448, rtol=5e-7)
    for row, expected in zip(q.dequantize(jnp.float32), x, strict=True):
        assert oracle.error(row, expected) < oracle.rounding(oracle.E4M3)


@pytest.mark.parametrize("scale", [0.0, -1.0, 2e38, np.inf, np.nan])
def test_an_unusable_scale_that_cannot_be_checked_while_tracing_gives_nan(scale):
    assert np.isnan(te.quantize(jnp.array([1.0, 2.0]), te.E4M3, scale=jnp.float32(scale)).dequantize()).all()
