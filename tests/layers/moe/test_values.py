"""A mixture of experts on one device: its routing, its values and its gradients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_te as te
from pallas_te import layers
from pallas_te.layers.nnx import AttentionConfig, MoEConfig
from tests.support import experts, oracle
from tests.support.experts import assert_close
from tests.support.helpers import RECIPES

CONFIG = MoEConfig(6, 2)
ROUTERS = {
    "softmax": MoEConfig(8, 3),
    "not normalized": MoEConfig(8, 2, normalize=False),
    "one choice": MoEConfig(8, 1, normalize=False),
    "every expert": MoEConfig(3, 3, scores="sigmoid", normalize=False),
    "deepseek-v2": MoEConfig(8, 2, num_groups=4, top_groups=2, normalize=False, gate_scale=16),
    "deepseek-v3": MoEConfig(12, 3, scores="sigmoid", selection_bias=True, num_groups=4, top_groups=2, gate_scale=2.5),
}
# float32's noise tips a few of the activations' roundings, each of which moves one value by a whole step of FP8.
TIPPED = 2e-3


def run(config, recipe, parameters, x, dy, collections=None, layer_options=None, **arguments):
    layer = experts.layer_for(config, parameters, recipe, **(layer_options or {}))
    return jax.jit(functools.partial(experts.step, layer, **arguments))(parameters, x, dy, collections)


@pytest.mark.parametrize("name", ROUTERS)
def test_routing_matches_the_oracle(name):
    config = ROUTERS[name]
    parameters, x, dy = experts.problem(config, (70,), 24, 16)
    bias = oracle.normal(9, config.num_experts, dtype=np.float32, deviation=0.2) if config.selection_bias else None
    *results, routing = run(config, None, parameters, x, dy, {"routing": {"selection_bias": bias}})
    assert_close(tuple(results), experts.moe(None, config, parameters, x, dy, bias=bias), 1e-5)
    logits = oracle.f64(x) @ oracle.f64(parameters["router"])
    chosen = experts.choose(config, logits, bias)
    assert routing.counts.tolist() == chosen.sum(0).tolist()
    assert oracle.error(routing.balance_loss, experts.balance_loss(config, logits, chosen)) < 1e-5


def test_the_balance_loss_evens_out_the_load():
    parameters, x, _ = experts.problem(CONFIG, (256,), 16, 8)
    layer, x = experts.layer_for(CONFIG, parameters, None), x + 1

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(router):
        return layer.apply({"params": parameters | {"router": router}}, x, return_routing=True)[1]

    router = parameters["router"]
    _, before = gradient(router)
    for _ in range(100):
        router -= 0.05 * gradient(router)[0]
    assert np.ptp(gradient(router)[1]) < np.ptp(before) / 3


@pytest.mark.parametrize("name", [*RECIPES, "int8"])
def test_each_expert_is_quantized_as_an_mlp_of_its_own(name):
    recipe, (parameters, x, dy) = (RECIPES | {"int8": te.Int8()})[name], experts.problem(CONFIG, (450,), 136, 72)
    expected = experts.moe(recipe, CONFIG, parameters, x, dy)
    assert_close(run(CONFIG, recipe, parameters, x, dy)[:3], expected, TIPPED)


@pytest.mark.parametrize("activation", ["gelu", "squared_reglu"])
def test_other_activations(activation):
    parameters, x, dy = experts.problem(CONFIG, (70,), 24, 16, parts=oracle.ACTIVATIONS[activation])
    results = run(CONFIG, None, parameters, x, dy, layer_options={"activation": activation})
    assert_close(results[:3], experts.moe(None, CONFIG, parameters, x, dy, activation), 1e-5)


@pytest.mark.parametrize("name", RECIPES)
def test_recast_changes_nothing_and_saves_less(name):
    parameters, x, dy = experts.problem(CONFIG, (70,), 136, 72)
    recipes = RECIPES[name], dataclasses.replace(RECIPES[name], recast=True)
    assert_close(*(run(CONFIG, recipe, parameters, x, dy) for recipe in recipes), 0)

    def saved_codes(recipe):
        apply = experts.layer_for(CONFIG, parameters, recipe).apply
        pullback = jax.eval_shape(lambda: jax.vjp(apply, {"params": parameters}, x)[1])
        return sum(leaf.size for leaf in jax.tree.leaves(pullback) if leaf.dtype == recipe.forward.lhs.format.dtype)

    assert saved_codes(recipes[1]) < saved_codes(recipes[0]) - 2 * parameters["expert_wo_kernel"].size


@pytest.mark.parametrize("name", ["current", "block"])
def test_padding_is_not_routed_counted_or_read(name):
    parameters, x, dy = experts.problem(CONFIG, (3, 20), 24, 16)
    mask = np.arange(20) < np.array([[20], [0], [7]])
    y, dx, gradients, routing = run(
        CONFIG, RECIPES[name], parameters, jnp.where(mask[..., None], x, np.nan), dy, padding_mask=mask
    )
    assert not np.any(y[~mask]) and not np.any(dx[~mask])
    assert_close(
        (y[mask], dx[mask], gradients, routing), run(CONFIG, RECIPES[name], parameters, x[mask], dy[mask]), 1e-6
    )


@pytest.mark.parametrize("tokens", [(0,), (), (1, 1)])
def test_no_token_and_one_token(tokens):
    parameters, x, dy = experts.problem(CONFIG, tokens, 24, 16)
    y, dx, gradients, routing = run(CONFIG, te.BlockScaling(), parameters, x, dy)
    assert y.shape == dx.shape == x.shape and routing.counts.sum() == 2 * x.size // 24
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((y, dx, gradients, routing)))
    assert (np.abs(gradients["expert_wo_kernel"]).max((1, 2)) > 0).tolist() == (routing.counts > 0).tolist()


@pytest.mark.parametrize("name", RECIPES)
def test_an_experts_nan_reaches_only_its_own_tokens(name):
    parameters, x, dy = experts.problem(CONFIG, (70,), 24, 16)
    y, dx, gradients, _ = run(CONFIG, RECIPES[name], parameters, x, dy)
    broken = parameters | {"expert_wi_kernel": parameters["expert_wi_kernel"].at[2, 0, 0, 0].set(np.nan)}
    bad_y, bad_dx, bad_gradients, _ = run(CONFIG, RECIPES[name], broken, x, dy)
    is_hit = experts.choose(CONFIG, oracle.f64(x) @ oracle.f64(parameters["router"]))[:, 2]
    assert np.isnan(bad_y[is_hit]).all()
    assert oracle.same_bytes(bad_y[~is_hit], y[~is_hit]) and oracle.same_bytes(bad_dx[~is_hit], dx[~is_hit])
    for kernel in ("expert_wi_kernel", "expert_wo_kernel"):
        assert oracle.same_bytes(*(np.delete(each[kernel], 2, 0) for each in (gradients, bad_gradients)))


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_scores_that_underflow_leave_the_gates_finite(scores):
    config = MoEConfig(6, 2, scores=scores)
    parameters, x, dy = experts.problem(config, (20,), 24, 16)
    results = run(config, None, parameters | {"router": -50 * abs(parameters["router"])}, abs(x), dy)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results)) and np.all(np.any(results[0], axis=1))


def test_the_gradient_adds_nothing_in_an_order_that_could_change():
    parameters, x, dy = experts.problem(CONFIG, (20,), 24, 16)
    layer = experts.layer_for(CONFIG, parameters, te.BlockScaling())
    program = str(jax.make_jaxpr(functools.partial(experts.step, layer))(parameters, x, dy))
    assert "gather" in program and "scatter-add" not in program and "scatter_add" not in program


def test_a_norm_shared_experts_and_a_residual_are_those_of_the_other_layers():
    config = dataclasses.replace(CONFIG, shared_experts=3)
    whole = layers.nnx.MoE(24, 16, config, norm="rms", rngs=nnx.Rngs(0))
    parameters, x = nnx.to_pure_dict(nnx.state(whole)), oracle.normal(0, 2, 9, 24, dtype=np.float32)
    assert parameters["shared_wi_kernel"].shape == (24, 2, 48)
    normed = te.rms_norm(x, parameters["scale"])
    routed = experts.layer_for(CONFIG, parameters, te.INHERIT).apply({"params": parameters}, normed)
    kernels = parameters["shared_wi_kernel"], parameters["shared_wo_kernel"]
    assert_close(whole(x, residual=x), x + routed + te.norm_mlp(normed, *kernels, activation="swiglu", norm=None), 1e-6)


def test_each_expert_is_initialized_for_its_own_fan_in():
    layer = layers.nnx.MoE(64, 256, CONFIG, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(np.std(layer.expert_wi_kernel[...], (1, 2, 3)), 64**-0.5, rtol=0.05)
    np.testing.assert_allclose(np.std(layer.expert_wo_kernel[...], (1, 2)), 256**-0.5, rtol=0.05)
    assert not np.array_equal(layer.expert_wo_kernel[0], layer.expert_wo_kernel[1])


def test_a_transformer_layer_takes_it_as_its_mlp_in_both_apis():
    config, attention = MoEConfig(4, 2, shared_experts=1, selection_bias=True), AttentionConfig(2, causal=True)
    options = {"activation": "swiglu", "moe": config, "recipe": None}
    layer = layers.nnx.TransformerLayer(16, attention, 8, **options, rngs=nnx.Rngs(0))
    layer.mlp.selection_bias[...] = jnp.array([9.0, 0, 0, 0])
    x, mask = oracle.normal(0, 2, 9, 16, dtype=np.float32), np.arange(9) < np.array([[9], [4]])
    y, routing = nnx.jit(lambda layer: layer(x, padding_mask=mask, return_routing=True))(layer)
    attended = x + layer.self_attention(x, padding_mask=mask)
    assert_close(y, attended + layer.mlp(attended, padding_mask=mask), 1e-6)
    assert routing.counts[0] == 13 and routing.counts.sum() == 26

    twin = layers.linen.TransformerLayer(attention, 8, **options)
    kinds = {"params": nnx.Param, "routing": layers.nnx.SelectionBias}
    variables = {name: nnx.to_pure_dict(nnx.state(layer, kind)) for name, kind in kinds.items()}
    shapes = jax.eval_shape(twin.init, jax.random.key(0), x)
    assert jax.tree.map(jnp.shape, variables) == jax.tree.map(jnp.shape, shapes)
    assert_close(
        jax.jit(functools.partial(twin.apply, return_routing=True))(variables, x, padding_mask=mask), (y, routing), 1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 9}, "top_k must be an integer from 1 to 8"),
        ({"num_groups": 3}, "num_groups must divide"),
        ({"num_groups": 8}, "leaves 1 experts, too few for top_k=2"),
        ({"top_groups": 2}, "top_groups must be"),
        ({"scores": "relu"}, "'softmax' or 'sigmoid'"),
        ({"capacity_factor": 0.5}, "at least 1"),
        ({"gate_scale": float("nan")}, "positive number"),
    ],
)
def test_a_bad_config_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        MoEConfig(**{"num_experts": 8, "top_k": 2} | options)


def test_bad_arguments_are_named():
    layer, x = layers.nnx.MoE(16, 8, CONFIG, rngs=nnx.Rngs(0)), jnp.ones((2, 3, 16))
    dense = layers.nnx.TransformerLayer(16, AttentionConfig(2), 8, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="must be an MoEConfig"):
        layers.nnx.MoE(16, 8, 4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="With 15 features in x"):
        layer(x[..., 1:])
    with pytest.raises(ValueError, match="padding_mask must have x's shape"):
        layer(x, padding_mask=jnp.ones(3, bool))
    with pytest.raises(TypeError, match="padding_mask must be boolean"):
        layer(x, padding_mask=jnp.ones((2, 3)))
    with pytest.raises(ValueError, match="return_routing, but this layer has no experts"):
        dense(x, return_routing=True)
