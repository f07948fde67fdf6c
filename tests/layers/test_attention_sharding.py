"""`TransformerLayer` gives one device's result on any mesh, and moves no more than it has to."""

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
from pallas_te.layers.nnx import AttentionConfig
from pallas_te.offline import wire
from tests.support import oracle
from tests.support.helpers import with_gradients
from tests.support.layouts import cpu_mesh, only
from tests.support.variables import FLOAT32_CHAIN, KEY, random_variables, sines

X, MEMORY = (np.asarray(oracle.normal(seed, 4, 8, 16, dtype=np.float32)) for seed in range(2))
REAL = np.arange(8) >= np.array([[0], [1], [2], [3]])
BIAS = np.asarray(oracle.normal(3, 1, 4, 8, 8, dtype=np.float32))
POSITIONS = np.arange(32).reshape(4, 8) ** 2 % 11
LAYOUTS = {
    "data": (P(("d", "f")), {}),
    "fsdp": (P(("d", "f")), {"fsdp_axes": ("d", "f")}),
    "tensor": (P("d"), {"tensor_axes": "t"}),
    "everything": (P(("d", "f"), "t"), {"fsdp_axes": "f", "tensor_axes": "t"}),
    "only the sequence": (P("d", "t"), {}),
}


def config(rate=0.0):
    return AttentionConfig(4, num_kv_heads=2, causal=True, rotary_base=100.0, dropout_rate=rate)


def decoder(rate, **axes):
    return layers.linen.TransformerLayer(config(rate), 8, dropout_rate=rate, deterministic=False, recipe=None, **axes)


def apply(layer, variables, x, memory, real, positions):
    extras = {"padding_mask": real, "memory_padding_mask": real, "positions": positions, "bias": BIAS}
    return layer.apply(variables, x, memory, **extras, rngs={"dropout": KEY})


def step(function, variables, x, memory, real, positions):
    return with_gradients(lambda *operands: function(*operands, real, positions))(x, variables, x, memory)


@functools.cache
def on_one_device(rate):
    variables = random_variables(decoder(0.0), X, MEMORY)
    run = jax.jit(functools.partial(step, functools.partial(apply, decoder(rate))))
    return variables, jax.device_get(run(variables, X, MEMORY, REAL, POSITIONS))


def assert_as_on_one_device(actual, expected):
    errors = jax.tree.map(oracle.error, jax.device_get(actual), expected)
    assert max(jax.tree.leaves(errors)) < FLOAT32_CHAIN, errors


@pytest.mark.parametrize("rate", [0.0, 0.2])
@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.exhaustive(unless="everything-explicit-0.2")
def test_a_decoder_layer_and_its_gradients_are_one_devices(layout, way, rate):
    (stream, axes), (variables, expected) = LAYOUTS[layout], on_one_device(rate)
    layer = decoder(rate, **axes)
    specs = nn.get_partition_spec(jax.eval_shape(layer.clone(deterministic=True).init, KEY, X, MEMORY))
    with jax.set_mesh(cpu_mesh(way)):
        operands = jax.device_put((variables, X, MEMORY, REAL, POSITIONS), (specs, stream, stream, stream, P()))
        actual = jax.jit(functools.partial(step, functools.partial(apply, layer)))(*operands)
    assert_as_on_one_device(actual, expected)
    assert way == "auto" or actual[0].sharding.is_equivalent_to(operands[1].sharding, 3)


@pytest.mark.parametrize("way", ["manual", "manual unchecked", "manual over explicit", "manual over auto"])
@pytest.mark.exhaustive(unless="^manual$")
def test_inside_a_data_parallel_shard_map_it_is_one_devices(way):
    (variables, expected), manual = on_one_device(0.0), {"d"} if "over" in way else {"d", "f", "t"}
    layer = decoder(0.0, tensor_axes="t" if "over" in way else None)
    specs = nn.get_partition_spec(jax.eval_shape(layer.init, KEY, X, MEMORY))
    batch = P(("d", "f"))
    local = only(batch, manual)
    mapped = jax.shard_map(
        functools.partial(apply, layer),
        in_specs=(P(), *[local] * 4),
        out_specs=local,
        axis_names=manual,
        check_vma="unchecked" not in way,
    )
    with jax.set_mesh(cpu_mesh(way)):
        operands = jax.device_put((variables, X, MEMORY, REAL, POSITIONS), (specs, *[batch] * 4))
        assert_as_on_one_device(jax.jit(functools.partial(step, mapped))(*operands), expected)


@pytest.mark.parametrize("where", ["attention", "residual"])
@pytest.mark.exhaustive(unless="attention")
def test_the_shards_of_a_shard_map_drop_different_places_with_one_key(where):
    rates = config(0.5 * (where == "attention")), 8
    layer = layers.linen.TransformerLayer(*rates, dropout_rate=0.5 * (where == "residual"), recipe=None)
    variables = random_variables(layer.clone(deterministic=True), X)

    @jax.shard_map(in_specs=P(("d", "f")), out_specs=P(("d", "f")))
    def run(x):
        return layer.apply(variables, x, deterministic=False, rngs={"dropout": jax.random.key(0)})

    with jax.set_mesh(cpu_mesh("manual")):
        y = jax.jit(run)(jax.device_put(np.repeat(X[:1], 4, axis=0), P(("d", "f"))))
    assert len(np.unique(np.asarray(y), axis=0)) == 4


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.exhaustive(unless="nnx-explicit")
def test_kernels_are_created_split_and_only_fp8_is_gathered(api, way):
    (stream, axes), mesh, x = LAYOUTS["everything"], cpu_mesh(way), X.astype(jnp.bfloat16)
    options = {"dtype": x.dtype, "use_bias": False, "kernel_init": sines, "recipe": te.CurrentScaling(), **axes}
    if api == "nnx":
        with jax.set_mesh(mesh):
            model = jax.jit(lambda: layers.nnx.TransformerLayer(16, config(), 8, rngs=nnx.Rngs(0), **options))()
        forward = layers.nnx.TransformerLayer.__call__
    else:
        layer = layers.linen.TransformerLayer(config(), 8, **options)
        shardings = nn.get_sharding(jax.eval_shape(layer.init, KEY, x), mesh)
        model, forward = jax.jit(layer.init, out_shardings=shardings)(KEY, x), layer.apply
    assert [x.size // x.addressable_data(0).size for x in jax.tree.leaves(model) if x.ndim > 1] == [4] * 4
    with jax.set_mesh(mesh):
        compiled = jax.jit(forward, out_shardings=stream).lower(model, jax.device_put(x, stream)).compile()
    moved = [c for c in wire.collectives(compiled) if not c.is_amax]
    # Four kernels and two inputs come in, and two results are summed. Attention itself sends nothing.
    assert sorted(c.kind for c in moved) == ["all-gather"] * 6 + ["reduce-scatter"] * 2, moved
    # The CPU's compiler carries FP8 in float16, which nothing else here has.
    assert {c.operand.dtype for c in moved if c.kind == "all-gather"} <= {"u8", "f8e4m3fn", "f16"}, moved


def test_tensor_axes_must_divide_the_key_and_value_heads():
    with jax.set_mesh(cpu_mesh("explicit")), pytest.raises(ValueError, match="span 4 devices, which must divide the 2"):
        layers.nnx.MultiHeadAttention(16, config(), tensor_axes=("f", "t"), rngs=nnx.Rngs(0))
