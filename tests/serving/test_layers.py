"""Frozen weights in the NNX and Linen layers, in converted models and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding

import pallas_te as te
from pallas_te.layers import convert, linen
from pallas_te.layers import nnx as layers
from pallas_te.numerics.delayed import history
from tests.support.freezing import INT8, check, filled, normal

RECIPES = {"int8": INT8, "current": te.CurrentScaling(), "block": te.BlockScaling(), "mxfp8": te.MXFP8()}
RECIPES["nvfp4"] = te.NVFP4()
DELAYED = te.DelayedScaling(history=4, margin=1)
KEY = jax.random.key(0)
TRANSFORMER = "self_attention/qkv/kernel", "self_attention/out/kernel", "mlp/wi_kernel", "mlp/wo_kernel"


def variables_of(model, x):
    return filled(jax.eval_shape(model.init, KEY, x))


def split(make):
    """The function and the state of an NNX model."""
    graph, state = nnx.split(nnx.eval_shape(make))
    return lambda state, x: nnx.merge(graph, state)(x), filled(state)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("fsdp", "tensor"), (kind,) * 2)


@pytest.mark.exhaustive(unless="int8")
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_nnx_transformer_layer_freezes_as_a_module(recipe):
    attention = layers.AttentionConfig(4, num_kv_heads=2)
    make = functools.partial(layers.TransformerLayer, 16, attention, 24, activation="swiglu", recipe=RECIPES[recipe])
    model = filled(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))
    check(lambda model, x: model(x), model, normal(2, 3, 16), names=TRANSFORMER)


@pytest.mark.exhaustive(unless="block")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_sequential_splits_a_frozen_kernel_for_its_gate(recipe):
    dense, width = functools.partial(linen.Dense, recipe=RECIPES[recipe]), 512 if recipe == "block" else 16
    model, x = linen.Sequential([linen.RMSNorm(), dense(width), linen.Activation("swiglu"), dense(8)]), normal(3, 16)
    check(model.apply, variables_of(model, x), x, names=["params/layers_1/kernel", "params/layers_3/kernel"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", RECIPES)
def test_dense_general_freezes_with_batch_and_several_contracted_dimensions(recipe):
    model = linen.DenseGeneral((3, 5), axis=(1, 3), batch_dims=(0,), recipe=RECIPES[recipe], param_dtype=jnp.bfloat16)
    x = normal(2, 4, 7, 6)
    check(model.apply, variables_of(model, x), x, names=["params/kernel"])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return linen.Dense(8, recipe=DELAYED, name="dense")(x), None


def test_each_layer_of_a_stack_takes_its_scale_from_its_own_history():
    stacked = nn.scan(nn.remat(Block), variable_axes={"params": 0, "scaling": 0}, split_rngs={"params": True}, length=3)
    x = normal(4, 8)
    variables = filled(jax.eval_shape(stacked().init, KEY, x, None))
    state = variables["scaling"]["dense"]
    amaxes = jnp.array([[3.0, 0.25, 1.0], [3.0, 7.0, 1.0], [0.0, 0.0, 0.0]])  # Saturating, roomy, and empty.
    state["scaling_state"] = jax.jit(history.pushed)(state["scaling_state"], amaxes)
    served = check(lambda v, x: stacked().apply(v, x, None)[0], variables, x, names=["params/dense/kernel"])
    own = np.abs(variables["params"]["dense"]["kernel"][2]).max()
    np.testing.assert_allclose(served["params"]["dense"]["kernel"].scale_inv * 448, [0.5, 14, own], rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", [INT8, DELAYED, te.Int8(stochastic=True)], ids=["int8", "delayed", "stochastic"])
def test_nnx_layers_freeze_under_scan(recipe):
    stack = nnx.vmap(lambda key: layers.LayerNormMLP(8, 16, recipe=recipe, rngs=nnx.Rngs(key)))(jax.random.split(KEY))

    def apply(stack, x):
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, stack)

    check(apply, stack, normal(4, 8), names=["wi_kernel", "wo_kernel"])


class Stock(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(10, 8)
        x = nn.DenseGeneral((2, 3), name="general")(nn.Dense(6, name="dense")(embed(tokens)))
        x = nn.Einsum((2, 5, 3), "thd,hfd->tf", name="einsum")(x)
        return embed.attend(nn.Dense(8, name="head")(x))


def test_a_converted_linen_model_freezes_and_keeps_its_checks():
    model, tokens = convert(Stock(), INT8, rules={"head": None}), jnp.arange(4)
    names = [f"params/{name}/kernel" for name in ("dense", "general", "einsum")]
    served = check(model.apply, variables_of(model, tokens), tokens, names=names)
    with pytest.raises(TypeError, match="'dense', which has no recipe, is a frozen weight"):
        jax.eval_shape(convert(Stock(), None).apply, served, tokens)
    with pytest.raises(errors.ScopeParamShapeError):
        linen.Dense(7, recipe=INT8).apply({"params": served["params"]["dense"]}, normal(4, 8))


def test_a_converted_nnx_model_freezes_under_autocast():
    def make():
        rngs = nnx.Rngs(0)
        general = nnx.LinearGeneral(6, (2, 3), preferred_element_type=jnp.bfloat16, rngs=rngs)
        einsum = nnx.Einsum("thd,hdf->tf", (2, 3, 5), rngs=rngs)
        return convert(nnx.Sequential(nnx.Linear(8, 6, rngs=rngs), general, einsum))

    (apply, state), x = split(make), normal(4, 8)
    with te.autocast(INT8):
        served = check(apply, state, x, names=[f"layers/{index}/kernel" for index in range(3)])
    with te.autocast(None), pytest.raises(TypeError, match="layer with no recipe is a frozen weight"):
        apply(served, x)


@pytest.mark.exhaustive(unless="Explicit-int8")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_codes_are_split_as_their_partitioned_kernels_were(kind, recipe):
    specs = {"wi_kernel": ("fsdp", None, "tensor"), "wo_kernel": ("tensor", "fsdp")}
    inits = {f"{name}_init": nn.with_partitioning(nn.initializers.normal(), spec) for name, spec in specs.items()}
    model, x = linen.LayerNormMLP(256, "swiglu", recipe=RECIPES[recipe], **inits), normal(4, 256)
    variables = variables_of(model, x)
    with jax.set_mesh(mesh_of(kind)):
        variables, x = jax.device_put((variables, x), (nn.get_partition_spec(variables), jax.P("fsdp")))
        served = check(model.apply, variables, x, names=[f"params/{name}" for name in specs])["params"]
    assert served["wi_kernel"].codes.sharding.spec == jax.P(None, "tensor", "fsdp")
    assert served["wo_kernel"].codes.sharding.spec == jax.P("fsdp", "tensor")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_a_partitioned_nnx_transformer_layer_freezes(kind):
    with jax.set_mesh(mesh_of(kind)):
        options = {"fsdp_axes": "fsdp", "tensor_axes": "tensor", "recipe": INT8, "rngs": nnx.Rngs(0)}
        graph, state = nnx.split(layers.TransformerLayer(16, layers.AttentionConfig(4), 24, **options))
        x = jax.device_put(normal(2, 4, 16), jax.P("fsdp"))
        check(lambda state, x: nnx.merge(graph, state)(x), state, x, names=TRANSFORMER)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_the_parallel_ops_take_frozen_weights(kind, recipe):
    def apply(p, x):
        axes = {"tensor_axes": "tensor", "fsdp_axes": "fsdp", "sequence_parallel": True}
        return te.parallel_mlp(x, p["wi"], p["wo"], activation="swiglu", recipe=RECIPES[recipe], **axes)

    with jax.set_mesh(mesh_of(kind)):
        check(apply, {"wi": normal(256, 2, 256), "wo": normal(256, 256)}, normal(2, 2, 256), names=["wi", "wo"])


@pytest.mark.exhaustive(unless="block")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_shard_map_needs_frozen_specs(recipe):
    def apply(w, x, adapt=te.frozen_specs):
        local = functools.partial(te.dense, recipe=RECIPES[recipe], fsdp_axes="fsdp", output_axes="tensor")
        in_specs = jax.P("fsdp"), adapt(w, jax.P("fsdp", "tensor"))
        return jax.shard_map(local, in_specs=in_specs, out_specs=jax.P("fsdp", "tensor"))(x, w)

    with jax.set_mesh(mesh_of(AxisType.Auto)):
        served = check(apply, normal(256, 256), x := normal(4, 256), names=[""])
        with pytest.raises(ValueError, match=r"in_specs|divisible"):  # It would fit the codes, the wrong way round.
            apply(served, x, lambda w, spec: spec)


@pytest.mark.exhaustive
def test_shards_that_cut_blocks_are_cast_again_with_a_warning():
    apply, x = jax.jit(lambda w, x: te.dense(x, w, recipe=te.BlockScaling())), normal(4, 128)
    mesh = mesh_of(AxisType.Explicit)
    w = jax.device_put(normal(128, 128), NamedSharding(mesh, jax.P(None, "tensor")))
    with jax.set_mesh(mesh), pytest.warns(UserWarning, match="cut through its blocks"):
        np.testing.assert_allclose(apply(te.freeze(apply, w, x), x), apply(w, x), rtol=1e-5, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_a_split_stack_of_gated_sequentials_freezes(kind, recipe):
    model = linen.Sequential([linen.Dense(512, use_bias=False, recipe=RECIPES[recipe]), linen.Activation("swiglu")])

    def apply(stack, x):
        def layer(_, kernel):
            return None, model.apply({"params": {"layers_0": {"kernel": kernel}}}, x)

        return jax.lax.scan(layer, None, stack)[1]

    with jax.set_mesh(mesh_of(kind)):
        check(apply, jax.device_put(normal(2, 8, 512), jax.P(None, None, "tensor")), normal(4, 8), names=[""])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_experts_that_are_split_over_the_mesh_freeze(kind):
    with jax.set_mesh(mesh_of(kind)):
        w, x = jax.device_put((normal(2, 8, 6), normal(2, 4, 8)), (jax.P("fsdp", None, "tensor"), jax.P("fsdp")))
        served = check(lambda w, x: te.einsum("etd,edf->etf", x, w, recipe=INT8), w, x, names=[""])
    assert served.codes.sharding.spec == jax.P("fsdp", "tensor", None)
