"""NVFP4's bytes do not depend on the mesh, whether or not shards fall on the boundaries of its blocks."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import with_gradients
from tests.support.layouts import DENSE, cpu_mesh
from tests.support.sharded_steps import sharded_step

KEY = jax.random.key(0)
QUANTIZERS = {
    "stochastic": te.NVFP4().dlhs.lhs,
    "squares": te.NVFP4().forward.rhs,
    "four over six": te.NVFP4(four_over_six=True).forward.rhs,
}


@pytest.mark.parametrize("shape", [(512, 256), (64, 96), (72, 100)], ids=str)
@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.exhaustive(unless=r"explicit-stochastic-\(64")
def test_quantize_gives_one_devices_bytes(way, name, shape):
    x, quantize = oracle.uneven(0, *shape).at[-1, -1].set(1e3), functools.partial(te.quantize, key=KEY)
    expected = quantize(x, QUANTIZERS[name])
    with jax.set_mesh(cpu_mesh(way)):
        actual = quantize(jax.device_put(x, P(("d", "f"), "t")), QUANTIZERS[name])
    assert jax.tree.all(jax.tree.map(oracle.same_bytes, *map(jax.tree.leaves, (actual, expected))))


# The ragged shards cut through the runs of 16 tokens that are rotated together.
@pytest.mark.parametrize("sizes", [(8, 64, 128, 64), (4, 22, 40, 24)], ids=["whole", "ragged"])
@pytest.mark.parametrize("layout", ["column, sequence, fsdp", "row, sequence, fsdp"])
@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
@pytest.mark.exhaustive(unless="explicit-column.*ragged")
def test_the_preset_draws_one_devices_noise(way, layout, sizes):
    b, s, k, n = sizes
    shapes = (b, s, n), (b, s, k), (k, n), (n,)
    arguments = [oracle.uneven(seed, *shape, dtype=np.float32) for seed, shape in enumerate(shapes)]
    dense = functools.partial(te.dense, recipe=te.NVFP4(), key=KEY)
    actual, expected = sharded_step(way, dense, DENSE[layout], *arguments), jax.jit(with_gradients(dense))(*arguments)
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < 1e-5  # Other noise: 0.2.


@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
@pytest.mark.exhaustive
def test_a_nan_on_one_shard_reaches_every_device(way):
    dy, x, w, bias = (oracle.normal(0, *shape) for shape in [(8, 32, 32), (8, 32, 32), (32, 32), (32,)])
    dense = functools.partial(te.dense, recipe=te.NVFP4(), key=KEY)
    y, (_, dw, _) = sharded_step(way, dense, DENSE["column, sequence, fsdp"], dy, x.at[7, 31, 0].set(np.nan), w, bias)
    assert np.isnan(y).all() and np.isnan(dw).all()
