"""Converted NNX models: their graph, and their scaling state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import pallas_te as te
from pallas_te import layers
from pallas_te.layers import convert
from pallas_te.layers.nnx import TRAINED, ScalingState
from tests.support import oracle
from tests.support.converting import built, verdicts

X = oracle.normal(0, 4, 8, dtype=jnp.float32)
DELAYED = te.DelayedScaling(history=4)


def stacked(make):
    return built(lambda rngs: nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), 3)))


def state_shapes(model):
    return [state.shape[:-2] for state in jax.tree.leaves(nnx.state(model, ScalingState))]


def test_the_copy_has_its_own_variables_and_keeps_sharing_and_annotations():
    def make(rngs):
        layer = nnx.Linear(8, 8, kernel_metadata={"tag": "mine"}, rngs=rngs)
        return nnx.Sequential(layer, layer)

    stock = built(make)
    graph, model = nnx.graphdef(stock), convert(stock, DELAYED)
    model.layers[0].bias.set_value(np.zeros(8, np.float32))
    assert model.layers[0] is model.layers[1]
    assert model.layers[0].kernel.tag == "mine"
    assert nnx.graphdef(stock) == graph
    assert np.all(stock.layers[0].bias.get_value())


def test_a_partitioned_model_keeps_its_shardings():
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    with jax.set_mesh(jax.make_mesh((2,), ("model",))):
        model = convert(nnx.Linear(8, 4, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0)), DELAYED)
        y = jax.jit(lambda model: model(jnp.ones((2, 8))))(model)
    assert y.sharding.spec == model.kernel.get_value().sharding.spec == jax.P(None, "model")
    np.testing.assert_allclose(y, 8, rtol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda rngs: nnx.Linear(8, 8, rngs=rngs), marks=pytest.mark.exhaustive),
        lambda rngs: nnx.Einsum("bd,fd->bf", (8, 8), rngs=rngs),
    ],
)
def test_layers_stacked_for_scan_have_a_history_each(make):
    model = convert(stacked(make), DELAYED)
    optimizer = nnx.Optimizer(model, te.with_scaling_state(optax.sgd(0.0)), wrt=TRAINED)

    def loss(model):
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(X, model).sum()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, TRAINED))(model))
        return te.amax_histories(model)

    (history,) = step(model, optimizer).values()
    np.testing.assert_array_equal(np.asarray(history)[:, 1, 0], np.abs(model.kernel.get_value()).max((1, 2)))


def test_every_kind_of_layer_gets_a_state_as_deep_as_its_stack():
    def make(rngs):
        return nnx.Sequential(
            nnx.LinearGeneral(8, (2, 4), rngs=rngs),
            layers.nnx.Dense(8, 8, rngs=rngs),
            layers.nnx.DenseGeneral(8, (2, 4), rngs=rngs),
            layers.nnx.LayerNormMLP(8, 16, rngs=rngs),
        )

    assert state_shapes(convert(built(make), DELAYED)) == [()] * 5
    assert state_shapes(convert(stacked(make), DELAYED)) == [(3,)] * 5


def test_one_of_our_layers_with_several_output_dimensions_is_not_taken_for_a_stack():
    layer = layers.nnx.DenseGeneral(4, (2, 3), use_bias=False, rngs=nnx.Rngs(0))
    assert layers.convert(layer, te.DelayedScaling(history=2)).scaling_state.shape == (3, 3078)


def test_converting_again_keeps_resizes_or_drops_the_history():
    with te.autocast(DELAYED):
        model = convert(built(lambda rngs: nnx.Linear(8, 8, rngs=rngs)))
    model.scaling_state.set_value(np.ones(model.scaling_state.shape, np.float32))
    assert np.all(convert(model, DELAYED).scaling_state.get_value())
    longer = convert(model, te.DelayedScaling(history=8))
    assert [history.shape for history in jax.eval_shape(te.amax_histories, longer).values()] == [(3, 8)]
    assert state_shapes(convert(model, te.CurrentScaling())) == []
    assert verdicts(convert(model, None)) == {"": "the recipe is None"}
