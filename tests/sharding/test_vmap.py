"""`vmap` over a dimension that Explicit mesh axes split gives what it gives on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import pallas_te as te
from pallas_te import layers
from pallas_te.offline import compiler, wire
from tests.support import oracle

MESH = jax.make_mesh((2, 2, 2), ("expert", "tensor", "data"))
# The examples differ in size, so that a scale which they shared would show.
X = np.asarray(oracle.normal(0, 4, 8, 16, dtype=jnp.float32)) * np.float32([1, 3, 10, 33])[:, None, None]
W = np.asarray(oracle.normal(1, 4, 16, 16, dtype=jnp.float32))


def with_gradients(function):
    def step(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(jnp.cos(y / 100))

    return step


def assert_as_on_one_device(step, arrays, specs):
    expected = jax.jit(step)(*arrays)
    with jax.set_mesh(MESH):
        got = jax.jit(step)(*map(jax.device_put, arrays, specs))
    for actual, wanted in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert oracle.error(actual, wanted) < 1e-5
    return got


OPS = {
    "dense": te.dense,
    "rowwise": functools.partial(te.dense, recipe=te.RowwiseScaling()),
    "stochastic": functools.partial(te.dense, recipe=te.Int8(stochastic=True), key=jax.random.key(0)),
    "norm": lambda x, w: te.rms_norm(x, w.sum(0)),
    "norm_mlp": lambda x, w: te.norm_mlp(x, w[:, None], w.T, recipe=None),
    "ragged_dot": lambda x, w: te.ragged_dot(x, jnp.stack([w, -w]), np.array([3, 5])),
    "loss": lambda x, w: te.linear_cross_entropy(x / 30, w, np.arange(8)),
    "converted": te.convert_function(lambda x, w: x @ w),
}


@pytest.mark.parametrize("op", OPS)
def test_each_expert_has_its_own_weight(op):
    y, _ = assert_as_on_one_device(with_gradients(jax.vmap(OPS[op])), (X, W), (P("expert"), P("expert")))
    assert y.sharding.spec[0] == "expert"


def test_the_kernels_run_on_each_devices_own_experts():
    with te.backend("interpret"):
        assert_as_on_one_device(jax.vmap(te.dense), (X[:2], W[:2]), (P("expert"), P("expert")))


@pytest.mark.parametrize(
    ("step", "arrays", "specs"),
    [
        (with_gradients(jax.vmap(te.dense)), (X, W), (P("expert", "data"), P("expert", None, "tensor"))),
        (with_gradients(jax.vmap(te.dense, (0, None))), (X, W[0]), (P(("expert", "data")), P(None, "tensor"))),
        (with_gradients(jax.vmap(te.dense, (None, 1))), (X[0], W), (P(), P(None, "expert"))),
        (with_gradients(jax.vmap(jax.vmap(te.dense, (0, None)))), (X, W), (P("expert", "data"), P("expert"))),
        (with_gradients(jax.vmap(jax.vmap(te.dense, (0, None)))), (X, W), (P("expert"), P("expert"))),
        (jax.vmap(with_gradients(te.dense)), (X, W), (P("expert", "data"), P("expert"))),
        (jax.vmap(with_gradients(te.dense), (0, None)), (X, W[0]), (P("expert"), P())),
    ],
    ids=["split experts", "shared weight", "shared x", "two axes", "nested", "grad inside", "per-example gradients"],
)
def test_other_arrangements(step, arrays, specs):
    if specs[1] == P(None, "expert"):
        arrays = arrays[0], np.swapaxes(arrays[1], 0, 1)
    assert_as_on_one_device(step, arrays, specs)


def test_a_converted_stack_of_flax_experts():
    stock = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 4))
    graph, state = nnx.split(layers.convert(stock))
    leaves, structure = jax.tree.flatten(state)

    def experts(x, *leaves):
        return nnx.vmap(lambda expert, x: expert(x))(nnx.merge(graph, jax.tree.unflatten(structure, leaves)), x)

    assert_as_on_one_device(with_gradients(experts), (X, *map(np.asarray, leaves)), [P("expert")] * 3)


@pytest.mark.offline
def test_experts_compile_for_gpus_and_exchange_nothing():
    mesh = compiler.gpu_mesh(AxisType.Explicit, "hopper", expert=4)
    stack = jax.ShapeDtypeStruct((8, 256, 256), jnp.bfloat16, sharding=jax.NamedSharding(mesh, P("expert")))
    compiled = compiler.compile_for_gpu(with_gradients(jax.vmap(te.dense)), stack, stack, mesh=mesh)
    assert "mosaic_gpu" in compiled.as_text()
    assert wire.collectives(compiled) == []
