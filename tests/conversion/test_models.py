"""`convert_function` on other people's modules: Equinox's, Flax's, and a decoder in MaxText's style."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import P
from jax.sharding import AxisType

import pallas_te as te
from pallas_te.layers import conversion_table
from pallas_te.offline import compiler, traffic
from tests.support import decoder, oracle
from tests.support.converting import KEY, built, normal, quantized, variables_of

X = normal(0, 2, 6, 16)
TOKENS = np.arange(12).reshape(2, 6)


def equinox_attention():
    module = eqx.nn.MultiheadAttention(2, 16, key=KEY)
    return lambda module, x: jax.vmap(module)(x, x, x), module, X


def equinox_mlp():
    return lambda module, x: jax.vmap(jax.vmap(module))(x), eqx.nn.MLP(16, 8, 32, 2, jax.nn.gelu, key=KEY), X


def equinox_gru():
    def run(cell, x):
        return jax.lax.scan(lambda hidden, x: (jax.vmap(cell)(x, hidden), None), jnp.ones((6, 8)), x)[0]

    return run, eqx.nn.GRUCell(16, 8, key=KEY), X


class Einsums(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(12, 16, name="embed")
        qkv = self.param("qkv", nn.with_partitioning(nn.initializers.normal(), (None,) * 4), (3, 2, 16, 8))
        q, k, v = jnp.einsum("btd,sndh->sbtnh", embed(tokens), qkv)
        out = self.param("out", nn.initializers.normal(), (2, 8, 16))
        return embed.attend(jnp.einsum("btnh,nhd->btd", jax.nn.dot_product_attention(q, k, v), out))


def linen_einsums():
    return Einsums().apply, variables_of(Einsums(), TOKENS), TOKENS


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.value = nnx.Embed(12, 16, rngs=rngs), nnx.LoRALinear(16, 16, lora_rank=4, rngs=rngs)

    def __call__(self, tokens):
        return self.embed.attend(self.value(self.embed(tokens)))


def nnx_lora():
    return Tied.__call__, built(Tied), TOKENS


MODELS = {
    equinox_attention: [f"{name}_proj/weight" for name in ("query", "key", "value", "output")],
    equinox_mlp: [f"layers/{index}/weight" for index in range(3)],
    equinox_gru: ["weight_ih", "weight_hh"],
    linen_einsums: ["params/qkv", "params/out", "params/embed/embedding"],
    nnx_lora: ["value/kernel", "value/lora/lora_a", "value/lora/lora_b", "embed/embedding"],
}


@eqx.filter_jit
def result_and_gradients(function, parameters, x):
    y, pullback = eqx.filter_vjp(lambda parameters: function(parameters, x), parameters)
    return jax.tree.leaves((y, pullback(jnp.cos(y))))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_every_weights_product_is_quantized_and_with_no_recipe_none_is(model):
    function, parameters, x = model()
    converted = te.convert_function(function)
    assert [row.path for row in conversion_table(converted, parameters, x).rows if row.recipe] == MODELS[model]
    assert quantized(lambda x: converted(parameters, x), x) == len(MODELS[model])

    expected = result_and_gradients(function, parameters, x)
    jax.tree.map(
        np.testing.assert_array_equal,
        result_and_gradients(te.convert_function(function, None), parameters, x),
        expected,
    )
    y, *gradients = result_and_gradients(converted, parameters, x)
    assert 1e-3 < oracle.error(y, expected[0]) < 0.1  # E4M3 rounds each operand by about 3%,
    assert (
        oracle.error(*(np.concatenate(list(map(np.ravel, g))) for g in (gradients, expected[1:]))) < 0.2
    )  # E5M2 by 5%.


def test_arguments_and_results_that_are_no_arrays_pass_through():
    def function(parameters, x, mode, *, train, sizes):
        y = parameters["activation"](x @ parameters["w"]) if train and mode == "full" else x
        return {"y": y.reshape(sizes), "mode": mode, "count": 3}

    parameters = {"w": np.asarray(normal(1, 16, 4)), "activation": jnp.abs}
    result = te.convert_function(function)(parameters, X, "full", train=True, sizes=np.array([4, 12]))
    assert (result["mode"], result["count"]) == ("full", 3)
    np.testing.assert_allclose(result["y"], jnp.abs(te.dense(X, parameters["w"])).reshape(4, 12), atol=1e-5)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.first = self.second = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, rngs):
        return self.linear(self.first(self.norm(x)) + self.second(x) + rngs.normal(x.shape))


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "nnx.jit"])
def test_what_an_nnx_model_writes_to_its_variables_is_kept(transform):
    def two_calls(function):
        model, rngs = Stateful(nnx.Rngs(0)), nnx.Rngs(1)
        return [function(model, X, rngs) for _ in range(2)], model.norm.mean[...]

    ys, mean = two_calls(transform(te.convert_function(Stateful.__call__)))
    expected_ys, expected_mean = two_calls(Stateful.__call__)
    np.testing.assert_allclose(mean, expected_mean, atol=1e-7)
    assert max(map(oracle.error, ys, expected_ys)) < 0.1 < 0.5 < oracle.error(*ys)


def test_any_other_change_to_the_arguments_is_an_error():
    def function(w, x, metrics):
        metrics["norm"] = jnp.linalg.norm(x)
        return x @ w

    with pytest.raises(ValueError, match="changes its arguments at 1/norm"):
        te.convert_function(function)(normal(1, 16, 4), X, {})
    with pytest.raises(ValueError, match="changes its arguments in an attribute"):
        te.convert_function(lambda model: model.eval())(Stateful(nnx.Rngs(0)))


def test_dicts_keep_their_order():
    def function(weights, x, steps):
        return [*weights["layers"], *steps], x @ weights["layers"]["up"]

    order, _ = te.convert_function(function)({"layers": {"up": X[0].T, "down": X[0]}}, X, {"z": 1, "a": 2})
    assert order == ["up", "down", "z", "a"]


def test_it_can_be_a_method_and_take_its_keywords_through_equinoxs_jit():
    class Model(nnx.Linear):
        __call__ = te.convert_function(lambda self, x: x @ self.kernel[...], te.Int8(stochastic=True))

    model = Model(16, 4, use_bias=False, rngs=nnx.Rngs(0))
    expected = te.dense(X, model.kernel[...], recipe=te.Int8())
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
    np.testing.assert_allclose(eqx.filter_jit(Model.__call__)(model, X, rounding_key=KEY), expected, atol=1e-5)


def test_a_decoder_trains_on_an_auto_mesh_as_it_does_on_one_device():
    config, optimizer = decoder.Config(), te.with_scaling_state(optax.adam(1e-2))
    tokens, loss = (
        np.arange(64).reshape(4, 16) % 7,
        te.convert_function(decoder.loss_of(config), te.DelayedScaling(history=4)),
    )
    variables = nn.unbox(jax.jit(decoder.Decoder(config).init)(KEY, tokens))
    rows = conversion_table(loss, variables, tokens).rows
    names = [row.path.split("/")[-2] for row in rows if row.recipe]
    assert names == ["query", "key", "value", "out", "wi_0", "wi_1", "wo", "logits"]

    def scaled_loss(trained):
        return loss(trained[0], tokens, scaling_state=trained[1])

    @jax.jit
    def step(trained, state):
        value, gradients = jax.value_and_grad(scaled_loss)(trained)
        updates, state = optimizer.update(gradients, state, trained)
        return optax.apply_updates(trained, updates), state, value

    on_one_device = jax.jit(scaled_loss)((variables, loss.init_scaling_state(variables, tokens)))
    mesh, losses = jax.make_mesh((2, 2), ("fsdp", "tensor"), (AxisType.Auto,) * 2), []
    with jax.set_mesh(mesh):
        shardings = jax.tree.map(lambda x: x.sharding, decoder.abstract_variables(config, mesh))
        trained = jax.device_put(variables, shardings), loss.init_scaling_state(variables, tokens)
        state = optimizer.init(trained)
        for _ in range(12):
            trained, state, value = step(trained, state)
            losses.append(float(value))
    assert losses[0] == pytest.approx(float(on_one_device), rel=0.01)
    assert losses[-1] < losses[0] / 4
    assert all(np.all(history > 0) for history in te.amax_histories(trained).values())


@pytest.mark.offline
@pytest.mark.parametrize("recipe", [te.CurrentScaling(), te.BlockScaling()], ids=["current", "block"])
@pytest.mark.exhaustive
def test_a_decoder_on_h100s_gathers_no_more_than_in_bf16(recipe):
    config = decoder.Config(layers=6, embed=1024, heads=8, mlp=1024, vocab=1024)
    mesh = compiler.gpu_mesh(AxisType.Auto, "hopper", fsdp=4, tensor=2)
    variables = decoder.abstract_variables(config, mesh)
    tokens = jax.ShapeDtypeStruct((8, 256), jnp.int32, sharding=jax.NamedSharding(mesh, P("fsdp")))

    def gathers(recipe):
        step = jax.grad(te.convert_function(decoder.loss_of(config), recipe))
        shardings = jax.tree.map(lambda x: x.sharding, variables)
        compiled = compiler.compile_for_gpu(step, variables, tokens, mesh=mesh, out_shardings=shardings)
        return [launch.inputs for launch in traffic.launches(compiled) if launch.opcode.startswith("all-gather")]

    ours, wide = gathers(recipe), gathers(None)
    assert len(ours) <= len(wide)
    our_bytes, wide_bytes = (sum(x.bytes for call in calls for x in call) for calls in (ours, wide))
    assert our_bytes < 0.75 * wide_bytes  # Under remat, at most three gathers of one byte for two gathers of two.
    assert {x.dtype for call in ours for x in call if x.bytes > 2**14} == {"f8e4m3fn"}
