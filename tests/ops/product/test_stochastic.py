"""Stochastic rounding: its statistics, and where its keys come from."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import pallas_te as te
from pallas_te import Int, Matmul, Quantizer, Recipe, layers
from tests.support import oracle
from tests.support.helpers import with_gradients

KEY, SIGMAS = jax.random.key(0), 4.5
Stochastic = functools.partial(Quantizer, rounding="stochastic")


def codes(x, format, key=KEY):
    return oracle.f64(te.quantize(jnp.asarray(x, jnp.float32), Stochastic(format), scale=1, key=key).data)


@pytest.mark.parametrize(
    "format", [Int(8), Int(22), Int(12, half_shift=True), Int(4, half_shift=True), te.E4M3, te.E5M2], ids=repr
)
def test_a_value_goes_to_one_of_its_two_neighbours_and_to_itself_on_average(format):
    if isinstance(format, Int):
        grid = np.arange(-format.max, format.max + 1)
    else:
        grid = np.unique(oracle.f64(np.arange(256, dtype=np.uint8).view(format.dtype)))
        grid = grid[np.isfinite(grid)]
    # Gaps all along the range: among the subnormals, at the ends of binades, and at both ends.
    gaps = np.random.default_rng(0).permutation(len(grid) - 1)[:256]
    low, high, chance = grid[gaps], grid[gaps + 1], np.resize([0.25, 0.5, 0.75, 0], len(gaps))
    draws = codes(np.tile(low + chance * (high - low), (4096, 1)), format)
    assert np.all((draws == low) | (draws == high))
    deviation = np.sqrt(chance * (1 - chance) / len(draws))
    errors = np.mean(draws == high, axis=0) - chance
    assert np.all(np.abs(errors) <= SIGMAS * deviation)
    assert abs(errors.sum()) < SIGMAS * np.linalg.norm(deviation)


@pytest.mark.parametrize("format", [Int(8), te.E4M3, te.E5M2], ids=repr)
def test_it_saturates_and_does_not_hide_a_nan(format):
    assert np.array_equal(
        codes(np.tile([format.max, 1e9, -1e9, 0], (64, 1)), format), [[format.max] * 2 + [-format.max, 0]] * 64
    )
    assert np.isnan(te.quantize(jnp.array([1, jnp.nan]), Stochastic(format), key=KEY).dequantize()).all()


def test_the_noise_is_not_correlated_along_rows_columns_rectangles_or_keys():
    signs, other = (2 * codes(np.full((512, 512), 0.5), Int(8), jax.random.key(seed)) - 1 for seed in (0, 1))
    down, across = signs[::2] * signs[1::2], signs[:, ::2] * signs[:, 1::2]
    for product in (signs, down, across, down[:, ::2] * down[:, 1::2], signs * other, np.triu(signs * signs.T, 1)):
        assert abs(product.sum()) < SIGMAS * np.sqrt(np.count_nonzero(product))
    # A product sums along a row or a column, where errors must cancel as independent ones do.
    for sums in (signs.sum(0), signs.sum(1), down.sum(1), across.sum(0)):
        assert sums.var() / 512 == pytest.approx(1, abs=SIGMAS * np.sqrt(2 / len(sums)))


@pytest.mark.parametrize("granularity", ["tensor", "row"])
def test_each_operand_of_each_product_has_noise_of_its_own(granularity):
    """With the identity as the other operand, a product shows how one operand was rounded."""
    quantizer, eye = Stochastic(Int(2), granularity), jnp.eye(32)
    half = jnp.maximum(eye, 0.5)
    dense = functools.partial(te.dense, recipe=Recipe(*[Matmul(quantizer, quantizer)] * 3), key=KEY)
    step = jax.jit(with_gradients(dense))
    (x, (_, x_again)), (w, (w_again, _)), (_, (dy, dy_again)) = (
        step(eye, half, eye),
        step(eye, eye, half),
        step(half, eye, eye),
    )
    seen = np.array([x, x_again.T, w, w_again.T, dy, dy_again]).reshape(6, -1)[:, eye.ravel() == 0]
    assert set(seen.ravel()) == {0, 1}
    assert np.abs(np.corrcoef(seen) - np.eye(6)).max() < SIGMAS / np.sqrt(seen.shape[1])


def test_recasting_and_checkpointing_repeat_the_same_noise():
    quantizer, operands = (
        Stochastic(te.E4M3),
        (oracle.normal(0, 8, 16), oracle.normal(1, 16, 1, 8), oracle.normal(2, 8, 16)),
    )
    recipe = Recipe(*[Matmul(quantizer, quantizer)] * 3)
    plain, recast = (
        functools.partial(te.norm_mlp, recipe=r, key=KEY) for r in (recipe, dataclasses.replace(recipe, recast=True))
    )
    results = [jax.jit(with_gradients(f))(operands[0], *operands) for f in (plain, jax.checkpoint(recast))]
    assert jax.tree.all(jax.tree.map(oracle.same_bytes, *results))


X, RECIPE = oracle.normal(0, 8, 16, dtype=jnp.float32), te.Int8(stochastic=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, **key: te.quantize(x, Stochastic(te.E4M3), **key),
        lambda x, **key: te.fake_quantize(x, Stochastic(Int(8)), **key),
        lambda x, **key: te.rms_norm(x, None, quantizer=Stochastic(Int(8)), **key),
        lambda x, **key: te.dense(x, X.T, recipe=RECIPE, **key),
        lambda x, **key: te.einsum("ik,jk->ij", x, X, recipe=RECIPE, **key),
        lambda x, **key: te.norm_dense(x, X.T, recipe=RECIPE, **key),
        lambda x, **key: te.norm_mlp(x, X.T[:, None], X, recipe=RECIPE, **key),
    ],
)
def test_an_op_needs_one_key(call):
    with pytest.raises(ValueError, match="Stochastic rounding needs random numbers"):
        jax.eval_shape(jax.grad(lambda x: jax.tree.leaves(call(x))[0].astype(x.dtype).sum()), X)
    for key in (0, jax.random.split(KEY)):
        with pytest.raises(TypeError, match="key must be one key"):
            call(X, key=key)
    assert jax.eval_shape(lambda: call(X, key=jax.random.PRNGKey(0))).shape[0] == 8


@pytest.mark.parametrize(
    "model",
    [
        layers.linen.Dense(4, recipe=RECIPE),
        layers.linen.Sequential([layers.linen.Quantize(False, True, RECIPE), nn.Dense(4)]),
        layers.convert(nn.Dense(4), RECIPE),
    ],
    ids=["layer", "quantize", "converted"],
)
def test_linen_layers_draw_from_the_rounding_stream_which_evaluation_does_not_need(model):
    variables = jax.jit(model.init)(KEY, X)
    gradient = jax.jit(jax.grad(lambda x, rngs: jnp.sin(model.apply(variables, x, rngs=rngs)).sum()))
    first, again, second = (gradient(X, {"rounding": jax.random.key(seed)}) for seed in (0, 0, 1))
    assert oracle.same_bytes(first, again)
    assert 0 < oracle.error(first, second) < 0.02
    assert jax.eval_shape(model.apply, variables, X).shape == (8, 4)
    with pytest.raises(ValueError, match="'rounding' stream"):
        gradient(X, {})


def mlp(recipe):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(layers.nnx.Dense(16, 8, recipe=recipe, rngs=rngs), nnx.Linear(8, 4, rngs=rngs))


@pytest.mark.parametrize(
    "make", [lambda: mlp(RECIPE), lambda: layers.convert(mlp(te.INHERIT), RECIPE)], ids=["layer", "converted"]
)
def test_nnx_layers_keep_a_stream_that_moves_with_each_step(make):
    model, built_without = make(), mlp(te.INHERIT)
    gradient = nnx.jit(nnx.grad(lambda x, model: jnp.sin(model(x)).sum()))
    assert 0 < oracle.error(gradient(X, model), gradient(X, model)) < 0.02
    assert jax.tree.all(jax.tree.map(oracle.same_bytes, nnx.state(model, nnx.Param), nnx.state(mlp(None), nnx.Param)))
    with te.autocast(RECIPE), pytest.raises(ValueError, match="building or converting it with the recipe"):
        gradient(X, built_without)


def test_an_nnx_model_that_is_closed_over_can_be_evaluated_and_its_gradient_says_why_it_has_no_key():
    model = mlp(RECIPE)
    assert jax.eval_shape(lambda x: model(x), X).shape == (8, 4)
    with pytest.raises(ValueError, match="one that closes over it"):
        jax.eval_shape(jax.grad(lambda x: model(x).sum()), X)
