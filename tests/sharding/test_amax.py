import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import with_gradients

MESH = jax.make_mesh((2, 4), ("a", "b"), devices=jax.devices("cpu"))
BOTH = jax.P("a", "b")
each_check_vma = pytest.mark.parametrize("check_vma", [True, False])


def on_shards(function, x, out_specs=BOTH, check_vma=True):
    mapped = jax.shard_map(function, mesh=MESH, in_specs=BOTH, out_specs=out_specs, check_vma=check_vma)
    return jax.device_get(jax.jit(mapped)(jax.device_put(x, jax.NamedSharding(MESH, BOTH))))


@each_check_vma
@pytest.mark.parametrize("planted", [-1000.0, np.inf, np.nan])
def test_every_device_sees_what_one_shard_holds(check_vma, planted):
    x = oracle.normal(0, 8, 32).at[5, 20].set(planted)

    def each_devices_view(x):
        return jnp.stack([te.sharding.global_amax(x), 448 * te.quantize(x, te.E4M3).scale_inv])[:, None, None]

    amax, from_scale = on_shards(each_devices_view, x, jax.P(None, "a", "b"), check_vma)
    np.testing.assert_array_equal(amax, np.full((2, 4), abs(planted)))
    np.testing.assert_allclose(from_scale, np.full((2, 4), 1000 if planted == -1000 else np.nan), rtol=1e-6)


def test_amax_axes_keep_different_tensors_apart():
    x = oracle.normal(0, 8, 32).at[0, 0].set(1000)

    def amaxes(x):
        return jnp.stack([te.sharding.global_amax(x, "b"), 448 * te.quantize(x, te.E4M3, amax_axes="b").scale_inv])[
            None
        ]

    expected = np.abs(oracle.f64(x)).reshape(2, -1).max(1, keepdims=True)
    np.testing.assert_allclose(on_shards(amaxes, x, jax.P("a")), expected.repeat(2, 1), rtol=1e-6)


def test_the_amax_has_no_gradient():
    assert not on_shards(jax.grad(te.sharding.global_amax), oracle.normal(0, 8, 32)).any()


@each_check_vma
@pytest.mark.parametrize("backend", ["xla", "interpret"])
def test_data_parallel_training_gives_one_devices_gradients(backend, check_vma):
    dy, x, w = (
        oracle.normal(0, 32, 8).at[3, 3].set(1e3),
        oracle.normal(1, 32, 16).at[30, 0].set(1e3),
        oracle.normal(2, 16, 8),
    )
    rows = jax.P(("a", "b"))

    @functools.partial(
        jax.shard_map, mesh=MESH, in_specs=(rows, rows, jax.P()), out_specs=(rows, rows, jax.P()), check_vma=check_vma
    )
    def step(dy, x, w):
        y, (dx, dw) = with_gradients(te.dense)(dy, x, w)
        return y, dx, dw if check_vma else jax.lax.psum(dw, ("a", "b"))

    with te.backend(backend), jax.set_mesh(MESH):
        results = jax.jit(step)(*jax.device_put((dy, x, w), (rows, rows, jax.P())))
    exact, pullback = oracle.product("mk,kn->mn", x, w)
    for actual, expected in zip(results, (exact, *pullback(dy)), strict=True):
        assert oracle.error(actual, expected) < oracle.rounding(oracle.BF16)
