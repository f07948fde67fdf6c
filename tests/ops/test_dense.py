import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import each_backend, with_gradients

BF16_ROUNDING = oracle.rounding(oracle.BF16)


def check_dense(m, k, n, *, w_deviation=1.0, dy_deviation=1.0, w_dtype=oracle.BF16):
    x, w = oracle.normal(0, m, k), oracle.normal(1, k, n, dtype=w_dtype, deviation=w_deviation)
    bias, dy = oracle.normal(2, n, dtype=w_dtype, deviation=w_deviation), oracle.normal(3, m, n, deviation=dy_deviation)
    y, gradients = jax.jit(with_gradients(te.dense))(dy, x, w, bias)
    exact, pullback = oracle.product("mk,kn->mn", x, w)
    expected = exact + oracle.f64(bias), *pullback(dy), oracle.f64(dy).sum(0)
    for actual, wanted, like in zip((y, *gradients), expected, (x, x, w, bias), strict=True):
        assert actual.dtype == like.dtype
        assert oracle.error(actual, wanted) < BF16_ROUNDING


@pytest.mark.parametrize("backend", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sizes", [(2048, 767, 3072), (16, 64, 50257), (1, 256, 256), (5743, 64, 96)], ids=str)
def test_awkward_sizes_match_the_oracle(backend, sizes):
    with te.backend(backend):
        check_dense(*sizes)


@pytest.mark.parametrize("sizes", [(24, 767, 40), (8, 16, 2257), (1, 64, 64), (1743, 16, 8)], ids=str)
@pytest.mark.exhaustive(unless="767")
def test_awkward_sizes_match_the_oracle_in_the_interpreter(sizes):
    with te.backend("interpret"):
        check_dense(*sizes)


@each_backend
def test_the_first_step_with_small_float32_weights_and_tiny_gradients_is_accurate(backend):
    with te.backend(backend):
        check_dense(64, 64, 64, w_deviation=0.005, dy_deviation=1e-7, w_dtype=np.float32)


@each_backend
def test_no_tokens_give_zero_weight_gradients(backend):
    x, w = jnp.zeros((0, 1024), jnp.bfloat16), oracle.normal(0, 1024, 8)
    with te.backend(backend):
        y, (dx, dw, dbias) = with_gradients(te.dense)(x[:, :8], x, w, w[0])
    assert (y.shape, dx.shape) == ((0, 8), (0, 1024))
    np.testing.assert_array_equal(dw, np.zeros((1024, 8)))
    np.testing.assert_array_equal(dbias, np.zeros(8))


@each_backend
def test_zero_operands_give_exact_zeros(backend):
    dy, x, w = (oracle.normal(seed, 64, 64) for seed in range(3))
    with te.backend(backend):
        step = jax.jit(with_gradients(te.dense))
        results = [step(dy, 0 * x, w), step(dy, x, 0 * w), step(0 * dy, x, w), step(dy, x.at[3].set(0), w)]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
    are_zero = [[not leaf.any() for leaf in jax.tree.leaves(result)] for result in results[:3]]
    assert are_zero == [[True, False, True], [True, True, False], [False, True, True]]
    assert not results[3][0][3].any()


@each_backend
def test_steps_with_an_infinity_or_a_nan_are_skipped(backend):
    optimizer = optax.apply_if_finite(optax.adam(0.1), max_consecutive_errors=10)
    x, dy = oracle.normal(0, 64, 64), oracle.normal(1, 64, 64)

    @jax.jit
    def step(w, state, x, dy):
        _, (_, gradient) = with_gradients(te.dense)(dy, x, w)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(w, updates), state

    def train(batches):
        w = oracle.normal(2, 64, 64, dtype=np.float32)
        state = optimizer.init(w)
        for batch in batches:
            w, state = step(w, state, *batch)
        return w, state.total_notfinite

    bad = [batch for value in (np.inf, np.nan) for batch in ((x.at[1, 2].set(value), dy), (x, dy.at[3, 4].set(value)))]
    with te.backend(backend):
        (disturbed, skipped), (clean, _) = train([(x, dy), *bad, (dy, x)]), train([(x, dy), (dy, x)])
    assert skipped == 4
    assert oracle.same_bytes(disturbed, clean)


def test_quantized_operands_give_the_same_values_and_gradients_as_arrays():
    dy, x, w = oracle.normal(0, 3, 5, 2, 8), oracle.normal(1, 3, 5, 32), oracle.normal(2, 32, 2, 8, dtype=np.float32)
    ahead = with_gradients(lambda x, w: te.dense(te.quantize(x, te.E4M3), te.quantize(w, te.E4M3)))(dy, x, w)
    assert jax.tree.all(jax.tree.map(oracle.same_bytes, ahead, with_gradients(te.dense)(dy, x, w)))


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_norm_dense_casts_the_float32_norm(norm):
    dy, x, w = oracle.normal(0, 40, 2, 24), oracle.normal(1, 40, 64), oracle.normal(2, 64, 2, 24)
    scale, bias = oracle.normal(3, 64), oracle.normal(4, 64)
    function = lambda x, w, scale, bias: te.norm_dense(x, w, scale=scale, norm_bias=bias, norm=norm)  # noqa: E731
    y, (dx, dw, dscale, dbias) = with_gradients(function)(dy, x, w, scale, bias)

    normalized, norm_pullback = oracle.norm(x, scale, bias, centred=norm == "layer")
    exact, pullback = oracle.product("mk,kan->man", normalized, w)
    d_normalized, exact_dw = pullback(dy)
    for actual, expected in zip(
        (y, dw, dx, dscale, dbias), (exact, exact_dw, *norm_pullback(d_normalized)), strict=True
    ):
        assert oracle.error(actual, expected) < BF16_ROUNDING


def mlp(x, wi, wo, wi_bias, wo_bias, scale, **options):
    return te.norm_mlp(x, wi, wo, wi_bias, wo_bias, scale=scale, norm="rms", **options)


def mlp_arguments(activation, dtype=np.float32):
    parts = oracle.ACTIVATIONS[activation]
    shapes = (24, 40), (24, 40), (40, parts, 72), (72, 40), (parts, 72), (40,), (40,)
    return [oracle.normal(seed, *shape, dtype=dtype, deviation=0.3) for seed, shape in enumerate(shapes)]


def exact_mlp(product, activation, dy, x, wi, wo, wi_bias, wo_bias, scale):
    normalized, norm_pullback = oracle.norm(x, scale, centred=False)
    z, wi_pullback = product("mk,kai->mai", normalized, wi)
    hidden, activation_pullback = oracle.activation(activation, z + oracle.f64(wi_bias))
    y, wo_pullback = product("mi,in->mn", hidden, wo)
    d_hidden, dwo = wo_pullback(dy)
    dz = activation_pullback(d_hidden)
    d_normalized, dwi = wi_pullback(dz)
    dx, dscale, _ = norm_pullback(d_normalized)
    return y + oracle.f64(wo_bias), (dx, dwi, dwo, dz.sum(0), oracle.f64(dy).sum(0), dscale)


@pytest.mark.parametrize(
    ("backend", "activation"), [*(("xla", name) for name in oracle.ACTIVATIONS), ("interpret", "swiglu")]
)
@pytest.mark.exhaustive(unless="xla")
def test_the_mlp_and_all_its_gradients_match_the_oracle(backend, activation):
    # In float32 nothing is rounded between the stages, so the oracle makes the very same casts.
    arguments = mlp_arguments(activation)
    with te.backend(backend):
        actual = jax.jit(with_gradients(functools.partial(mlp, activation=activation)))(*arguments)
    errors = jax.tree.map(oracle.error, actual, exact_mlp(oracle.product, activation, *arguments))
    assert max(jax.tree.leaves(errors)) < 1e-5


def test_with_no_recipe_the_mlp_is_unquantized():
    def product(subscripts, lhs, rhs):
        y, pullback = jax.vjp(functools.partial(jnp.einsum, subscripts), jnp.float32(lhs), rhs)
        return y, lambda dy: pullback(jnp.float32(dy))

    arguments = mlp_arguments("geglu")
    actual = with_gradients(functools.partial(mlp, activation="geglu", recipe=None))(*arguments)
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, exact_mlp(product, "geglu", *arguments)))) < 1e-5


def test_the_backward_pass_keeps_one_fp8_copy_of_each_input():
    x, w = oracle.normal(0, 48, 64), oracle.normal(1, 64, 80)
    _, pullback = jax.vjp(te.dense, x, w)
    saved = [(leaf.dtype, leaf.size) for leaf in jax.tree.leaves(pullback) if leaf.size > 1]
    assert sorted(saved) == [(oracle.E4M3, 48 * 64), (oracle.E4M3, 64 * 80)]


@each_backend
def test_a_float32_weight_gets_its_gradient_from_the_float32_accumulator(backend):
    x, w, dy = oracle.normal(0, 72, 64), oracle.normal(1, 64, 40, dtype=np.float32), oracle.normal(2, 72, 40)
    with te.backend(backend):
        _, (_, dw) = jax.jit(with_gradients(te.dense))(dy, x, w)
    _, pullback = oracle.product("mk,kn->mn", x, w)
    assert oracle.error(dw, pullback(dy)[1]) < BF16_ROUNDING / 100
