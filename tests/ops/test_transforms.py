"""JAX's transformations must not change outputs or gradients."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te.offline import compiler, traffic
from tests import oracle
from tests.helpers import each_backend, shaped, with_gradients

LAYERS = 2
ARGUMENTS = [
    oracle.normal(seed, *shape, dtype=np.float32, deviation=0.3)
    for seed, shape in enumerate([(16, 32), (16, 32), (LAYERS, 32, 2, 24), (LAYERS, 24, 32), (LAYERS, 32)])
]


def block(x, wi, wo, scale):
    return x + te.norm_mlp(x, wi, wo, scale=scale, activation="swiglu")


def looped(layer):
    def model(x, *weights):
        for index in range(LAYERS):
            x = layer(x, *(weight[index] for weight in weights))
        return x

    return model


def scanned(layer):
    return lambda x, *weights: jax.lax.scan(lambda x, weights: (layer(x, *weights), None), x, weights)[0]


def with_a_louder_neighbour(x, *weights):
    return jax.vmap(lambda x: looped(block)(x, *weights))(jnp.stack([x, 1000 * x]))[0]


MODELS = {
    "scan": scanned(block),
    "checkpoint": looped(jax.checkpoint(block)),
    "scan of checkpoint": scanned(jax.checkpoint(block)),
    "vmap": with_a_louder_neighbour,
}


def assert_same(actual, expected):
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < 1e-5


@pytest.fixture(scope="module")
def eager():
    with te.backend("xla"):
        return with_gradients(looped(block))(*ARGUMENTS)


@pytest.mark.parametrize("name", MODELS)
def test_transformations_change_nothing(eager, name):
    assert_same(jax.jit(with_gradients(MODELS[name]))(*ARGUMENTS), eager)


@pytest.mark.parametrize("name", ["scan of checkpoint", "vmap"])
def test_transformations_change_nothing_in_the_interpreter(eager, name):
    with te.backend("interpret"):
        assert_same(jax.jit(with_gradients(MODELS[name]))(*ARGUMENTS), eager)


@pytest.mark.offline
@pytest.mark.parametrize("name", ["scan of checkpoint", "vmap"])
def test_transformed_kernels_compile(name):
    assert "te_swiglu_backward_cast" in compiler.compile_for_h100(with_gradients(MODELS[name]), *ARGUMENTS).as_text()


def test_an_exported_step_gives_the_same_results(eager):
    exported = jax.export.export(jax.jit(with_gradients(looped(block))))(*ARGUMENTS)
    assert_same(exported.call(*ARGUMENTS), eager)


@each_backend
@pytest.mark.parametrize("in_axes", [(None, 0), (0, 0)])
def test_vmap_over_weights_equals_a_loop(backend, in_axes):
    x, w = oracle.normal(0, 3, 8, 16), oracle.normal(1, 3, 16, 8) * jnp.array([1, 50, 0.1], jnp.bfloat16)[:, None, None]
    with te.backend(backend):
        y = jax.vmap(te.dense, in_axes)(x if in_axes[0] == 0 else x[0], w)
    for index in range(3):
        exact, _ = oracle.product("mk,kn->mn", x[index if in_axes[0] == 0 else 0], w[index])
        assert oracle.error(y[index], exact) < oracle.rounding(oracle.BF16)


@pytest.mark.offline
@pytest.mark.parametrize("examples", [(70000,), (300, 300)], ids=str)
def test_a_long_vmap_is_launched_in_pieces_that_a_grid_can_hold(examples):
    function = functools.partial(te.rms_norm, scale=None)
    for _ in examples:
        function = jax.vmap(function)
    compiled = compiler.compile_for_h100(function, shaped(*examples, 2048))
    kernels = [line for lines in traffic.computations(compiled).values() for line in lines if line.kernel]
    sizes = [math.prod(kernel.inputs[0].shape) // 2048 for kernel in kernels]
    assert max(sizes) <= 65535
    assert sum(sizes) == math.prod(examples)
