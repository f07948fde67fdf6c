"""Casting weights once, and casting them again in the backward pass. Neither may change a result."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import P

import pallas_te as te
from pallas_te import layers
from tests.support import oracle
from tests.support.converting import KEY, filled
from tests.support.helpers import RECIPES, with_gradients
from tests.support.layouts import cpu_mesh

X, DY = oracle.normal(0, 8, 4, 16, dtype=np.float32), oracle.normal(1, 8, 4, 16, dtype=np.float32)
MLP = layers.linen.LayerNormMLP(
    24, "swiglu", wi_kernel_init=nn.with_partitioning(nn.initializers.normal(), (None,) * 3)
)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(MLP.init)(jax.random.key(0), X)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert max(map(oracle.error, *map(jax.tree.leaves, (actual, expected)))) < 1e-6


def step_with(cast):
    return with_gradients(lambda variables, x: MLP.apply(te.with_cast_weights(variables, cast), x))


@pytest.mark.parametrize(
    ("backend", "recipe"),
    [
        ("xla", te.CurrentScaling()),
        ("interpret", te.CurrentScaling()),
        ("xla", None),
        ("xla", te.CurrentScaling(forward_format=te.E5M2)),
    ],
)
@pytest.mark.exhaustive(unless="xla")
def test_cast_weights_change_nothing_whichever_recipe_the_layer_has(variables, backend, recipe):
    with te.autocast(recipe):
        expected = jax.jit(with_gradients(MLP.apply))(DY, variables, X)
    with te.backend(backend):
        cast = jax.jit(te.cast_weights)(variables)
        suits = recipe in (None, te.CurrentScaling())
        with te.autocast(recipe), contextlib.nullcontext() if suits else pytest.warns(UserWarning, match="cast again"):
            assert_same(jax.jit(step_with(cast))(DY, variables, X), expected)
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(cast) if leaf.ndim} == {1}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_it_is_the_codes_that_the_products_read(recipe):
    parameters, other = ({"kernel": oracle.uneven(seed, 16, 2, 72, dtype=np.float32)} for seed in (0, 1))
    stale = te.with_cast_weights(parameters, te.cast_weights(other, recipe=recipe))
    step = jax.jit(with_gradients(functools.partial(te.dense, recipe=recipe)))
    dy = oracle.normal(2, *X.shape[:-1], 2, 72, dtype=X.dtype)
    (y, (dx, _)), (expected_y, (expected_dx, _)) = (step(dy, X, weights["kernel"]) for weights in (stale, other))
    assert oracle.same_bytes(y, expected_y)
    assert oracle.same_bytes(dx, expected_dx)


@pytest.mark.parametrize("differentiate", ["each microbatch", "the whole scan"])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.filterwarnings("error:.*cast again")
def test_over_5_microbatches_tiny_gradients_reach_the_master_weight_with_flat_error(differentiate, recipe):
    cast_weights = functools.partial(te.cast_weights, recipe=recipe)
    xs, dys = oracle.normal(0, 5, 32, 16), oracle.normal(1, 5, 32, 8, deviation=1e-7)
    parameters = {"kernel": oracle.normal(2, 16, 8, dtype=np.float32)}

    def loss(parameters, cast, x, dy):
        y = te.dense(x, te.with_cast_weights(parameters, cast)["kernel"], recipe=recipe)
        return jnp.vdot(y, dy).astype(jnp.float32)

    def summed(function):
        return jax.tree.map(lambda each: each.sum(0), jax.lax.map(lambda batch: function(*batch), (xs, dys)))

    if differentiate == "each microbatch":
        gradient = summed(functools.partial(jax.grad(loss), parameters, cast_weights(parameters)))
    else:
        gradient = jax.grad(lambda p: summed(functools.partial(loss, p, cast_weights(p))))(parameters)
    expected = sum(oracle.dense(recipe, x, parameters["kernel"])[1](dy)[1] for x, dy in zip(xs, dys, strict=True))
    assert gradient["kernel"].dtype == jnp.float32
    assert oracle.error(gradient["kernel"], expected) < oracle.rounding(oracle.BF16)


@pytest.mark.filterwarnings("error")
def test_stacked_nnx_layers_each_keep_their_own_scale():
    graph, state = nnx.split(layers.nnx.DenseGeneral((4, 16), (4, 16), axis=(1, 2), rngs=nnx.Rngs(0)))
    stacked = jax.tree.map(lambda p: jnp.stack([p, 100 * p]), state)

    def model(stacked, x):
        return jax.lax.scan(lambda x, state: (nnx.merge(graph, state)(x), None), x, stacked)[0]

    cast = jax.vmap(te.cast_weights)(stacked)
    actual = with_gradients(lambda stacked, x: model(te.with_cast_weights(stacked, cast), x))(DY, stacked, X)
    assert_same(actual, with_gradients(model)(DY, stacked, X))


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("recast", [False, True], ids=["cast once", "recast"])
@pytest.mark.exhaustive(unless="once-explicit|recast-auto")
def test_both_work_under_fsdp_and_sequence_parallelism(way, recast):
    weights = {
        "wi_kernel": oracle.normal(2, 16, 2, 24, dtype=np.float32),
        "wo_kernel": oracle.normal(3, 24, 16, dtype=np.float32),
    }

    def model(weights, x):
        used = weights if recast else te.with_cast_weights(weights, te.cast_weights(weights))
        return te.norm_mlp(x, **used, activation="swiglu", recipe=te.CurrentScaling(recast=recast))

    expected = jax.jit(with_gradients(lambda weights, x: te.norm_mlp(x, **weights, activation="swiglu")))(
        DY, weights, X
    )
    specs = P(("d", "f"), "t"), {"wi_kernel": P("f", None, "t"), "wo_kernel": P("t", "f")}, P(("d", "f"), "t")
    with jax.set_mesh(cpu_mesh(way)):
        assert_same(jax.device_get(jax.jit(with_gradients(model))(*jax.device_put((DY, weights, X), specs))), expected)


@pytest.mark.parametrize("preset", [te.CurrentScaling, te.DelayedScaling, te.RowwiseScaling, te.BlockScaling])
@pytest.mark.exhaustive(unless="Current|Delayed")
def test_recast_gives_the_same_gradients_and_saves_no_codes(preset):
    both = [MLP.clone(recipe=preset(recast=recast)) for recast in (False, True)]
    variables = jax.jit(both[0].init)(jax.random.key(0), X)
    assert_same(*(jax.jit(with_gradients(layer.apply))(DY, variables, X) for layer in both))
    saved = [
        jax.tree.leaves(jax.eval_shape(functools.partial(jax.vjp, layer.apply), variables, X)[1]) for layer in both
    ]
    assert [sum(leaf.dtype == oracle.E4M3 for leaf in leaves) for leaves in saved] == [4, 0]


def test_under_scan_recast_saves_the_activations_input_once(variables):
    def model(variables, x):
        layer = MLP.clone(recipe=te.CurrentScaling(recast=True))
        return jax.lax.scan(lambda x, _: (layer.apply(variables, x), None), x, length=3)[0]

    saved = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(model, *args)[1], variables, X))
    assert sorted(leaf.shape for leaf in saved if leaf.ndim > 3) == [(3, 8, 4, 2, 24), (3, 8, 4, 16)]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("no leaf to cast", lambda: te.cast_weights({"w": X})),
        ("have no kernel", lambda: te.with_cast_weights({"w": X}, te.cast_weights({"kernel": X}))),
        ("was cast with shape", lambda: te.with_cast_weights({"kernel": X[0]}, te.cast_weights({"kernel": X}))),
    ],
)
def test_mismatched_parameters_are_named(message, call):
    with pytest.raises(ValueError, match=message):
        call()


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return layers.linen.LayerNormMLP(24, "swiglu")(layers.linen.Dense(16)(x)), None


@pytest.mark.filterwarnings("error")
@pytest.mark.exhaustive(unless="current|mxfp8")
@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_stacked_by_scan_are_cast_one_by_one(recipe):
    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    variables = filled(jax.eval_shape(model.init, jax.random.key(0), X, None))

    def step(cast):
        gradients = with_gradients(lambda v, x: model.apply(te.with_cast_weights(v, cast), x, None)[0])
        return gradients(DY, variables, X)

    with te.autocast(RECIPES[recipe]):
        cast = jax.jit(te.cast_weights)(variables)
        assert_same(jax.jit(step)(cast), jax.jit(step)({}))
        assert_same(cast, jax.jit(functools.partial(te.cast_weights, stacked=1))(variables))


@pytest.mark.filterwarnings("error")
def test_a_kernel_that_was_taken_for_a_stack_says_so_and_gives_the_right_result():
    layer = layers.linen.DenseGeneral((16, 16))
    variables = filled(jax.eval_shape(layer.init, jax.random.key(0), X))
    with pytest.warns(UserWarning, match="taken for a stack.*stacked="):
        y = layer.apply(te.with_cast_weights(variables, te.cast_weights(variables)), X)
    assert_same(y, layer.apply(variables, X))
    assert_same(y, layer.apply(te.with_cast_weights(variables, te.cast_weights(variables, stacked=0)), X))


class Stock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(16)(x), None


def stacked_on_axis_1(length):
    model = layers.convert(nn.scan(Stock, variable_axes={"params": 1}, split_rngs={"params": True}, length=length)())
    return lambda variables: model.apply(variables, X, None)[0], filled(jax.eval_shape(model.init, KEY, X, None))


def test_layers_stacked_on_another_axis_are_left_out_or_refused_and_never_wrong():
    with te.autocast(te.RowwiseScaling()):
        apply, variables = stacked_on_axis_1(3)
        with pytest.warns(UserWarning, match="layers along axis 1"):
            assert_same(apply(te.with_cast_weights(variables, te.cast_weights(variables))), apply(variables))
        apply, variables = stacked_on_axis_1(16)  # No shape shows which axis it is.
        with pytest.raises(ValueError, match="leading axis sizes"):
            apply(te.with_cast_weights(variables, te.cast_weights(variables)))


def test_flaxs_own_layers_use_the_weight_itself():
    model = layers.convert(nn.Sequential([nn.Conv(8, (1,)), nn.Dense(8)]))
    variables = filled(jax.eval_shape(model.init, KEY, X))
    cast = te.cast_weights(variables)
    assert_same(model.apply(te.with_cast_weights(variables, cast), X), model.apply(variables, X))
