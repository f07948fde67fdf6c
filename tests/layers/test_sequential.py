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
from pallas_te.layers.linen import Activation, Bias, Dense, DenseGeneral, LayerNorm, Quantize, RMSNorm, Sequential
from tests.support import layouts, oracle
from tests.support.helpers import RECIPES, with_gradients

KEY, X = jax.random.key(0), oracle.uneven(0, 2, 8, 128)
NOISE = jax.nn.initializers.normal(0.5)
ALL_RECIPES = RECIPES | {"delayed": te.DelayedScaling(history=2), "none": None}
Linear = functools.partial(Dense, use_bias=False)


@pytest.fixture(autouse=True)
def _in_bf16():
    with te.autocast(dtype=jnp.bfloat16):
        yield


def run(model, variables, x=X, dy=None):
    shape = jax.eval_shape(model.apply, variables, x).shape
    return jax.jit(with_gradients(model.apply))(oracle.normal(1, *shape) if dy is None else dy, variables, x)


def kernels(model):
    """The names of the kernels that a forward pass launches, in order."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield from (mesh.kernel_name.removeprefix("te_") for mesh in equation.params.get("meshes", ()))
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    with te.backend("pallas"):
        return list(walk(jax.make_jaxpr(model.apply)(jax.eval_shape(model.init, KEY, X), X)))


def as_sequential(variables):
    """`LayerNormMLP`'s variables, for a norm, a dense layer, an activation, a dense layer and a bias."""
    p, state = variables["params"], variables.get("scaling")
    first = {"kernel": p["wi_kernel"].reshape(128, -1), "bias": p["wi_bias"].ravel()}
    last = {"layers_3": {"kernel": p["wo_kernel"]}, "layers_4": {"bias": p["wo_bias"]}}
    states = state and {
        f"layers_{i}": {"scaling_state": state[f"{w}_scaling_state"]} for i, w in ((1, "wi"), (3, "wo"))
    }
    return {"params": {"layers_0": {"scale": p["scale"]}, "layers_1": first} | last} | (
        {"scaling": states} if state else {}
    )


MLP = Sequential([RMSNorm(), Dense(256), Activation("swiglu"), Linear(128), Bias()])


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.exhaustive(unless="current|delayed")
def test_a_norm_and_an_mlp_give_the_fused_layers_bytes(recipe):
    fused = layers.linen.LayerNormMLP(128, "swiglu", "rms", wi_bias_init=NOISE, wo_bias_init=NOISE, scale_init=NOISE)
    with te.autocast(ALL_RECIPES[recipe]):
        variables = jax.jit(fused.init)(KEY, X)
        y, (gradients, dx) = run(fused, variables)
        actual = run(MLP, as_sequential(variables))
    assert jax.tree.all(jax.tree.map(oracle.same_bytes, actual, (y, (as_sequential(gradients), dx))))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.exhaustive(unless="block")
def test_weights_cast_ahead_serve_a_gated_activation(recipe):
    def cast_ahead(variables, x):
        return MLP.apply(te.with_cast_weights(variables, te.cast_weights(jax.lax.stop_gradient(variables))), x)

    with te.autocast(RECIPES[recipe]):
        variables, dy = jax.jit(MLP.init)(KEY, X), oracle.normal(1, *X.shape)
        actual, expected = jax.jit(with_gradients(cast_ahead))(dy, variables, X), run(MLP, variables)
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < oracle.rounding(jnp.bfloat16)


@pytest.mark.parametrize(
    ("parts", "launched"),
    [
        ([RMSNorm(), Quantize()], ["rms_norm_amax", "rms_norm_cast"]),
        ([Activation("geglu"), Quantize()], ["geglu_amax", "geglu_cast"]),
        ([Activation("relu"), Linear(64), Bias()], ["amax", "relu_amax", "relu_cast", "cast_transpose", "matmul"]),
        ([RMSNorm(), Quantize(), Linear(64)], ["amax", "rms_norm_amax", "rms_norm_cast", "cast_transpose", "matmul"]),
        ([RMSNorm(), jnp.tanh, Linear(64)], ["rms_norm", "amax", "amax", "cast", "cast_transpose", "matmul"]),
    ],
)
def test_what_feeds_a_cast_is_computed_by_it_unless_another_module_comes_between(parts, launched):
    assert [name.split("_fast")[0] for name in kernels(Sequential(parts))] == launched


def test_a_bias_goes_into_the_matmul():
    separate, own = Sequential([Linear(64), Bias()]), Sequential([Dense(64)])
    programs = [jax.make_jaxpr(model.apply)(jax.eval_shape(model.init, KEY, X), X) for model in (separate, own)]
    assert [[equation.primitive.name for equation in program.eqns] for program in programs] == [["jit"]] * 2


def test_every_run_of_a_long_sequence_matches_the_oracle():
    model = Sequential(
        [
            *(
                Activation("reglu"),
                Dense(48, bias_init=NOISE),
                Bias(bias_init=NOISE),
                LayerNorm(),
                Bias(bias_init=NOISE),
            ),
            *(DenseGeneral((2, 24), use_bias=False), Activation("geglu", stacked=True), Linear(16), Activation("silu")),
        ]
    )
    with te.autocast(dtype=jnp.float32):
        x = X[0].astype(jnp.float32)
        variables = jax.jit(model.init)(KEY, x)
        y, (_, dx) = run(model, variables, x, dy := oracle.normal(1, 8, 16, dtype=jnp.float32))
    p, dense = jax.tree.map(oracle.f64, variables["params"]), functools.partial(oracle.dense, te.CurrentScaling())
    h, back0 = oracle.activation("reglu", x.reshape(8, 2, 64))
    h, back1 = dense(h, p["layers_1"]["kernel"])
    h, back3 = oracle.norm(h + p["layers_1"]["bias"] + p["layers_2"]["bias"], centred=True)
    h, back5 = dense(h + p["layers_4"]["bias"], p["layers_5"]["kernel"].reshape(48, 48))
    h, back6 = oracle.activation("geglu", h.reshape(8, 2, 24))
    h, back7 = dense(h, p["layers_7"]["kernel"])
    h, back8 = oracle.activation("silu", h[:, None])
    g = back5(back6(back7(back8(dy)[:, 0])[0]).reshape(8, 48))[0]
    assert oracle.error(y, h) < oracle.rounding(jnp.float32)
    assert oracle.error(dx, back0(back1(back3(g)[0])[0]).reshape(8, 128)) < oracle.rounding(jnp.float32)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize("name", ["current", "block", "delayed", "none"])
def test_quantize_casts_the_value_the_gradient_or_both(name, forward, backward):
    recipe, x, dy = ALL_RECIPES[name], X[0].astype(jnp.float32), oracle.uneven(1, 8, 128, dtype=jnp.float32)

    def apply(x):
        y = Quantize(forward, backward, recipe).apply({}, x)
        assert isinstance(y, te.QuantizedTensor) == bool(recipe and forward)
        return y.dequantize() if recipe and forward else y

    y, (dx,) = jax.jit(with_gradients(apply))(dy, x)
    assert oracle.error(y, oracle.rounded(x, recipe.forward.lhs if recipe and forward else None)) < 1e-6
    assert oracle.error(dx, oracle.rounded(dy, recipe.dlhs.lhs if recipe and backward else None)) < 1e-6


def test_dense_returns_and_takes_a_quantized_tensor():
    first, second = Linear(64, quantizer=te.Quantizer(te.E4M3)), Linear(32)
    variables = jax.jit(Sequential([first, second]).init)(KEY, X)
    codes = first.apply({"params": variables["params"]["layers_0"]}, X)
    wide = Linear(64).apply({"params": variables["params"]["layers_0"]}, X)
    assert oracle.same_bytes(codes.data, oracle.cast(wide, oracle.E4M3, oracle.scale_for(wide, oracle.E4M3)))
    apart = run(nn.Sequential([first, second]), variables)
    assert jax.tree.all(jax.tree.map(oracle.same_bytes, apart, run(Sequential([Linear(64), second]), variables)))


def test_other_modules_get_arrays_and_flax_routes_their_arguments():
    class Doubled(layers.nnx.Dense):
        def __call__(self, x):
            return 2 * super().__call__(x)

    rngs, ours = nnx.Rngs(0), layers.nnx
    modules = [
        *(ours.RMSNorm(128, rngs=rngs), ours.Quantize(), nnx.Dropout(0.5), lambda x: (x, x), jnp.add),
        *(Doubled(128, 16, rngs=rngs), ours.Activation("swiglu"), ours.Bias(8, bias_init=NOISE, rngs=rngs)),
    ]
    apply = nnx.jit(lambda model: model(X, rngs=nnx.Rngs(1)))
    with te.autocast(None):
        expected = apply(nnx.Sequential(*modules))
        assert oracle.same_bytes(apply(ours.Sequential(*modules)), expected)
    assert 0 < oracle.error(apply(ours.Sequential(*modules)), expected) < 2 * oracle.rounding(oracle.E4M3)


def test_nnx_and_linen_agree():
    rngs, ours = nnx.Rngs(0), layers.nnx
    model = ours.Sequential(
        *(ours.RMSNorm(128, rngs=rngs), ours.Dense(128, 256, bias_init=NOISE, rngs=rngs), ours.Activation("swiglu")),
        *(ours.Dense(128, 128, use_bias=False, rngs=rngs), ours.Bias(128, bias_init=NOISE, rngs=rngs)),
    )
    params = {f"layers_{index}": named for index, named in nnx.to_pure_dict(nnx.state(model))["layers"].items()}
    assert oracle.same_bytes(nnx.jit(lambda model: model(X))(model), jax.jit(MLP.apply)({"params": params}, X))


def test_changing_autocast_retraces_and_the_gradient_keeps_the_forward_passes_recipe():
    model = Sequential([Quantize(False, True), Linear(32)])
    variables, dy = model.init(KEY, X), oracle.normal(1, 2, 8, 32)
    apply = jax.jit(functools.partial(model.apply, variables))
    with te.autocast(None):
        wide, wide_pullback = jax.vjp(apply, X)
    with te.autocast(te.RowwiseScaling()):
        y, pullback = jax.vjp(apply, X)
        inside = pullback(dy)[0]
        assert (
            oracle.error(wide_pullback(dy)[0], oracle.f64(dy) @ oracle.f64(variables["params"]["layers_1"]["kernel"]).T)
            < 4e-3
        )
    assert oracle.error(y, wide) > 1e-2
    assert oracle.same_bytes(pullback(dy)[0], inside)


SHARDED = Sequential(
    [
        *(Quantize(True, True), Linear(512), Activation("swiglu"), Linear(512), Activation("geglu"), Linear(512)),
        *(Activation("reglu"), Quantize(True, True), jnp.tanh, RMSNorm(), Quantize(), Bias()),
    ]
)


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.exhaustive(unless="rowwise-explicit")
def test_on_a_mesh_every_kind_of_run_is_as_accurate_as_on_one_device(recipe, way):
    with te.autocast(RECIPES[recipe], jnp.float32):
        x, dy = X.astype(jnp.float32), oracle.normal(1, 2, 8, 256, dtype=jnp.float32)
        variables = jax.jit(SHARDED.init)(KEY, x)
        expected = run(SHARDED, variables, x, dy)
        specs = {"layers_1": P("f", "t"), "layers_3": P("t", "f"), "layers_5": P(None, "t")}
        with jax.set_mesh(layouts.cpu_mesh(way)):
            params = {name: jax.device_put(p, specs.get(name, P())) for name, p in variables["params"].items()}
            out = {"out_sharding": P("d")} if way == "explicit" else {}
            step = jax.jit(with_gradients(functools.partial(SHARDED.apply, **out)))
            actual = step(jax.device_put(dy, P("d")), {"params": params}, jax.device_put(x, P("d", "t")))
    # Another order of summation flips a few roundings in the casts that follow.
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < 1e-2


@pytest.mark.parametrize(
    ("parts", "options", "error", "message"),
    [
        ([Linear(7), Activation("swiglu"), Linear(4)], {}, ValueError, r"'swiglu' takes shape \(..., 2 \* features\)"),
        ([Activation("geglu", stacked=True)], {}, ValueError, r"takes shape \(..., 2, features\), got \(2, 8, 128\)"),
        ([Activation("tanh")], {}, ValueError, "activation must be one of"),
        ([Linear(8), Bias(4)], {}, ValueError, r"bias of shape \(4,\) needs an input that ends in it"),
        ([Quantize(te.CurrentScaling())], {}, ValueError, "forward must be True or False"),
        ([Linear(8, quantizer=te.E4M3)], {}, ValueError, "quantizer must be a Quantizer"),
        ([Linear(8), "relu"], {}, TypeError, "layer 1 must be a module or a function"),
        ([Linear(8)], {"contracting_axes": "t"}, TypeError, "which layer contracting_axes is for"),
        ([Linear(8), jnp.tanh], {"out_sharding": P()}, ValueError, "end in a layer that fuses"),
        ([], {}, ValueError, "at least one layer"),
    ],
)
def test_bad_sequences_are_refused(parts, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(Sequential(parts).init, **options), KEY, X)


def test_no_tokens_give_an_empty_result_and_zero_gradients():
    y, (gradients, _) = run(MLP, jax.jit(MLP.init)(KEY, X), X[:0])
    assert y.shape == (0, 8, 128)
    assert not any(map(np.any, jax.tree.leaves(gradients)))
