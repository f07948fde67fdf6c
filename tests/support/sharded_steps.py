"""Runs a step on a mesh of CPU devices, and compares the result with one device's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import with_gradients
from tests.support.layouts import called, cpu_mesh, mlp

# Each of up to 8 partial sums is rounded to bf16, and so is each addition of them.
SHARDED_ROUNDING = 2 * oracle.rounding(oracle.BF16)


def sharded_step(way, op, layout, dy, *operands):
    with jax.set_mesh(cpu_mesh(way)):
        placed = jax.device_put((dy, *operands), (layout.result, *layout.operands))
        return jax.device_get(jax.jit(with_gradients(called(way, op, layout)))(*placed))


def check_dense(way, layout):
    # One shard of each operand holds an outlier, so a scale taken per device would show.
    dy, x = oracle.normal(0, 8, 4, 24).at[7, 3, 1].set(300), oracle.normal(1, 8, 4, 16).at[0, 1, 15].set(300)
    w, bias = oracle.normal(2, 16, 24).at[9, 20].set(300), oracle.normal(3, 24)
    y, gradients = sharded_step(way, te.dense, layout, dy, x, w, bias)
    exact, pullback = oracle.product("bsk,kn->bsn", x, w)
    expected = exact + oracle.f64(bias), *pullback(dy), oracle.f64(dy).sum((0, 1))
    for actual, wanted in zip((y, *gradients), expected, strict=True):
        assert oracle.error(actual, wanted) < SHARDED_ROUNDING
        # The outliers dominate that norm. Without them, a different scale would still show.
        ordinary = np.abs(wanted) < 30
        assert oracle.error(actual[ordinary], wanted[ordinary]) < 2 * SHARDED_ROUNDING or not ordinary.any()


MLP_ARGUMENTS = [
    oracle.normal(seed, *shape, deviation=0.3)
    for seed, shape in enumerate([(8, 8, 32), (8, 8, 32), (32, 2, 48), (48, 32), (2, 48), (32,), (32,)])
]


@functools.cache
def on_one_device():
    wide = [argument.astype(jnp.float32) for argument in MLP_ARGUMENTS]
    exact = jax.jit(with_gradients(functools.partial(mlp, recipe=None)))(*wide)
    return exact, jax.tree.map(oracle.error, jax.jit(with_gradients(mlp))(*MLP_ARGUMENTS), exact)


def assert_as_close_as_one_device(actual):
    exact, baseline = on_one_device()
    for error, allowed in zip(
        *map(jax.tree.leaves, (jax.tree.map(oracle.error, actual, exact), baseline)), strict=True
    ):
        assert error < 1.1 * allowed + SHARDED_ROUNDING
