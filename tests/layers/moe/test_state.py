"""Experts under delayed scaling and stochastic rounding, frozen, converted, and in a numerics report."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import pallas_te as te
from pallas_te import layers
from pallas_te.layers.nnx import MoEConfig
from tests.support import experts, oracle
from tests.support.experts import assert_close
from tests.support.helpers import RECIPES

CONFIG, DELAYED = MoEConfig(4, 2), te.DelayedScaling(history=3)
OPTIMIZER = te.with_scaling_state(optax.sgd(0.0))


def delayed_layer(parameters, x, **options):
    layer = experts.layer_for(CONFIG, parameters, DELAYED, **options)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)["scaling"]
    return layer, {"params": parameters, "scaling": jax.tree.map(lambda x: jnp.zeros(x.shape), shapes)}


@functools.partial(jax.jit, static_argnums=0)
def train(layer, variables, x, dy):
    y, pullback = jax.vjp(layer.apply, variables, x)
    gradients, dx = pullback(dy)
    updates, _ = OPTIMIZER.update(gradients, OPTIMIZER.init(variables), variables)
    return optax.apply_updates(variables, updates), (y, dx, gradients["params"])


def test_each_expert_has_a_history_of_its_own_tokens():
    parameters, x, dy = experts.problem(CONFIG, (40,), 24, 16)
    parameters["router"], x = parameters["router"].at[0, 3].set(-99.0), x.at[:, 0].set(1.0)  # Expert 3 gets nothing.
    layer, variables = delayed_layer(parameters, x)
    variables, first = train(layer, variables, x, dy)
    assert_close(first, experts.moe(te.CurrentScaling(), CONFIG, parameters, x, dy), 2e-3)

    x_amaxes, w_amaxes, dy_amaxes = np.moveaxis(
        te.amax_histories(variables)["scaling", "expert_wi_scaling_state"], 1, 0
    )
    chosen = experts.choose(CONFIG, oracle.f64(x) @ oracle.f64(parameters["router"]))
    np.testing.assert_array_equal(x_amaxes[:, 0], (np.abs(x).max(1)[:, None] * chosen).max(0))
    np.testing.assert_array_equal(w_amaxes[:, 0], np.abs(parameters["expert_wi_kernel"]).max((1, 2, 3)))
    assert (dy_amaxes[:, 0] > 0).tolist() == [True, True, True, False]

    assert_close(train(layer, variables, x, dy)[1], first, 1e-6)
    y, *_ = first
    grown = variables | {"params": parameters | {"expert_wo_kernel": 8 * parameters["expert_wo_kernel"]}}
    assert oracle.error(train(layer, grown, x, dy)[1][0], 8 * y) > 0.3  # The history sets the scale.


@pytest.mark.exhaustive
def test_a_mesh_records_the_histories_of_one_device():
    parameters, x, dy = experts.problem(CONFIG, (40,), 24, 16)

    def two_steps(place, **options):
        layer, variables = delayed_layer(parameters, x, **options)
        for factor in (1.0, 1.5):
            variables, results = train(layer, variables, place(factor * x), place(dy))
        return jax.device_get((te.amax_histories(variables), results))

    expected = two_steps(lambda array: array)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "expert"), devices=jax.devices("cpu")[:4])):
        histories, results = two_steps(lambda array: jax.device_put(array, P(("data", "expert"))), expert_axes="expert")
    assert_close(histories, expected[0], 0.01)  # The largest of several devices' reports is read up to 0.8% high.
    assert_close(results, expected[1], 0.1)


def test_converting_gives_each_expert_a_state_and_keys():
    layer, x = layers.nnx.MoE(16, 8, CONFIG, rngs=nnx.Rngs(0)), oracle.normal(0, 9, 16, dtype="f4")
    wide = layers.convert(layer, None)
    delayed = layers.convert(layers.convert(layer, DELAYED), DELAYED)
    assert [history.shape for history in te.amax_histories(delayed).values()] == [(4, 3, 3)] * 2
    assert 0 < oracle.error(delayed(x), wide(x)) < 0.1

    stochastic = layers.convert(layer, te.Int8(stochastic=True))
    gradient = nnx.jit(nnx.grad(lambda x, layer: jnp.sin(layer(x)).sum(), argnums=1))
    first, second, exact = (gradient(x, each).expert_wi_kernel[...] for each in (stochastic, stochastic, wide))
    assert not np.array_equal(first, second) and oracle.error(first, exact) < 0.05


@pytest.mark.exhaustive(unless="block|delayed")
@pytest.mark.parametrize("name", [*RECIPES, "int8", "delayed"])
def test_frozen_experts_give_the_same_and_survive_a_folder(name, tmp_path):
    config = MoEConfig(4, 2)
    parameters, x, dy = experts.problem(config, (40,), 136, 72)
    if name == "delayed":
        layer, variables = delayed_layer(parameters, x)
        variables, _ = train(layer, variables, 2 * x, dy)
    else:
        layer, variables = (
            experts.layer_for(config, parameters, (RECIPES | {"int8": te.Int8()})[name]),
            {"params": parameters},
        )
    frozen = te.freeze(layer.apply, variables, x)
    kinds = {key: type(value) is te.FrozenWeight for key, value in frozen["params"].items()}
    assert kinds == {"router": False, "expert_wi_kernel": True, "expert_wo_kernel": True}
    te.save_frozen(tmp_path / "model", frozen)
    served = te.load_frozen(tmp_path / "model")
    assert_close(jax.jit(layer.apply)(served, x), jax.jit(layer.apply)(variables, x), 1e-6)
    with pytest.raises(ValueError, match="frozen weight is for serving"):
        jax.grad(lambda served: layer.apply(served, x).sum())(served)


def test_frozen_experts_are_served_from_a_mesh():
    x = oracle.normal(0, 8, 128, dtype="f4")
    with jax.set_mesh(jax.make_mesh((2, 2), ("fsdp", "expert"), devices=jax.devices("cpu")[:4])):
        options = {"expert_axes": "expert", "fsdp_axes": "fsdp", "recipe": te.RowwiseScaling()}
        layer = layers.nnx.MoE(128, 16, CONFIG, **options, rngs=nnx.Rngs(0))
        apply = jax.jit(lambda layer, x: layer(x))
        assert_close(apply(te.freeze(apply, layer, x), x), apply(layer, x), 1e-6)


@pytest.mark.parametrize("name", ["current", "rowwise", "block", "mxfp8"])
def test_the_numerics_report_covers_both_products_and_leaves_the_padding_out(name):
    parameters, x, dy = experts.problem(CONFIG, (40,), 24, 16)
    layer = experts.layer_for(CONFIG, parameters, RECIPES[name])
    x = x.at[:, :6].multiply(1e-9)
    report = te.numerics_report(lambda p, x: (layer.apply({"params": p}, x) * dy).sum(), parameters, x)
    rows = {(row.layer, row.tensor): row for row in report.rows}
    assert set(rows) == {(f"expert_{w}_kernel", t) for w in ("wi", "wo") for t in ("activation", "weight", "gradient")}
    assert rows["expert_wi_kernel", "activation"].amax == np.abs(x).max()
    assert rows["expert_wi_kernel", "activation"].flushed == 0.25
    assert rows["expert_wo_kernel", "weight"].amax == np.abs(parameters["expert_wo_kernel"]).max()
    assert all(0.01 < row.error < 0.08 and row.saturated == 0 for row in report.rows)
