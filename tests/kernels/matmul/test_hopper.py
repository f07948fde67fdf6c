"""The FP8 matmul, in every configuration that can be chosen."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.harness import catalogue
from pallas_te.kernels.matmul import matmul
from pallas_te.kernels.matmul.config import MatmulConfig, Problem
from tests.support import oracle
from tests.support.helpers import each_backend, shaped, target_of
from tests.support.kernels.compiled import H100, compile_soundly
from tests.support.kernels.hopper_matmul import CONFIGS, options_for
from tests.support.oracle import E4M3, E5M2

each_config = pytest.mark.parametrize("config", CONFIGS, ids=str)
each_accumulation = pytest.mark.parametrize(
    "accumulation", [variant.accumulation for variant in catalogue.MATMULS["hopper"].tensor]
)


def check(backend, problem, formats, dtype, has_bias, accumulation, config=None, scales=(0.03, 1.7)):
    batch, m, n, k = problem
    lhs, rhs = oracle.normal(0, batch, m, k, dtype=formats[0]), oracle.normal(1, batch, n, k, dtype=formats[1])
    bias = oracle.normal(2, n, dtype=np.float32) if has_bias else None
    y = matmul(target_of(backend), lhs, rhs, *map(jnp.float32, scales), bias, np.dtype(dtype), accumulation, config)

    exact = oracle.f64(lhs) @ oracle.f64(rhs).swapaxes(1, 2) * scales[0] * scales[1]
    # Hopper's tensor cores keep about 14 bits of a running sum, and truncate at each of its steps of 32.
    terms = k if accumulation == "fast" else min(k, 128)
    accumulator = 2.0**-13 * (terms / 32 + 1) if backend == "pallas" else 0
    assert y.dtype == dtype
    assert oracle.error(y, exact + (oracle.f64(bias) if has_bias else 0)) < oracle.rounding(dtype) + accumulator


@pytest.mark.parametrize("backend", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu("hopper"))])
@each_config
@each_accumulation
@pytest.mark.exhaustive(unless="split 2")
def test_every_configuration_matches_the_oracle_on_ragged_tiles(backend, config, accumulation):
    # Several tiles a block, and a ring that wraps in the middle of one.
    problem = Problem(1, 2 * config.tile_m - 5, 2 * config.tile_n + 9, 6 * 128 - 3)
    check(backend, problem, *options_for(config, accumulation), accumulation, config)


@pytest.mark.offline
@each_config
@each_accumulation
@pytest.mark.exhaustive(unless="split 1|cluster 2")
def test_every_configuration_compiles_to_fp8_wgmma(config, accumulation):
    formats, dtype, has_bias = options_for(config, accumulation)
    lhs, rhs, scale = (
        shaped(2, 2040, 4096, dtype=formats[0]),
        shaped(2, 5000, 4096, dtype=formats[1]),
        shaped(dtype="f4"),
    )
    function = functools.partial(matmul, H100, dtype=dtype, accumulation=accumulation, config=config)
    (kernel,) = compile_soundly(function, lhs, rhs, scale, scale, shaped(5000, dtype="f4") if has_bias else None)
    names = [np.dtype(format).name.split("_")[1][:4] for format in formats]
    assert f"k32.f32.{names[0]}.{names[1]}" in kernel.ptx
    assert ("multicast::cluster" in kernel.ptx) == (config.cluster > 1)
    assert ("setmaxnreg" in kernel.ptx) == (config.consumers == 2)


@pytest.mark.offline
@pytest.mark.parametrize("backend", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu("hopper"))])
@pytest.mark.parametrize("split", [4, 8, 16])
def test_larger_splits_of_k_match_the_oracle_and_compile(backend, split):
    config, dtype = MatmulConfig(64, 128, split_k=split), np.dtype(jnp.bfloat16)
    check(backend, Problem(1, 8, 8, 2048), (E4M3, E4M3), dtype, True, "fast", config)
    codes, scale = shaped(1, 8, 8192, dtype=E4M3), shaped(dtype="f4")
    compile_soundly(lambda *args: matmul(H100, *args, None, dtype, "fast", config), codes, codes, scale, scale)


PROBLEMS = [Problem(1, 1, 1, 1), Problem(3, 70, 130, 200), Problem(1, 2300, 8, 64), Problem(2, 8, 8, 4096)]


@each_backend
@pytest.mark.parametrize("problem", [*PROBLEMS, Problem(1, 0, 4, 4), Problem(1, 4, 4, 0)], ids=str)
def test_the_chosen_configuration_matches_the_oracle(backend, problem):
    check(backend, problem, (E4M3, E4M3), jnp.bfloat16, True, "fast")


@pytest.mark.offline
@pytest.mark.parametrize("problem", [*PROBLEMS, Problem(1, 2**17, 2**15, 128)], ids=str)
@pytest.mark.exhaustive(unless="m=1,|k=128")
def test_the_chosen_configuration_compiles_to_one_launch(problem):
    batch, m, n, k = problem
    function = functools.partial(matmul, H100, bias=None, dtype=np.dtype(jnp.bfloat16), accumulation="precise")
    scale = shaped(dtype="f4")
    assert (
        len(compile_soundly(function, shaped(batch, m, k, dtype=E5M2), shaped(batch, n, k, dtype=E4M3), scale, scale))
        == 1
    )


@each_backend
@pytest.mark.exhaustive(unless="xla")
def test_tiles_in_a_short_last_band_are_all_visited(backend):
    check(
        backend, Problem(1, 2048 + 3 * 128, 300, 128), (E4M3, E4M3), jnp.float32, False, "fast", MatmulConfig(128, 256)
    )


@each_backend
@pytest.mark.parametrize(
    ("code", "scales"), [(448, (1e36, 1e-36)), (448, (1e-36, 1e36)), (448, (1e-30, 1e-12)), (2**-9, (1e21, 1e20))]
)
def test_extreme_scales_neither_overflow_nor_flush(backend, code, scales):
    codes = jnp.full((1, 8, 128), code, E4M3)
    function = jax.jit(functools.partial(matmul, target_of(backend), dtype=np.dtype("f4"), accumulation="fast"))
    y = function(codes, codes, *map(jnp.float32, scales), None)
    np.testing.assert_allclose(y, 128.0 * code**2 * scales[0] * scales[1], rtol=1e-6)


@pytest.mark.offline
@pytest.mark.parametrize(("n", "dtype"), [(64, jnp.bfloat16), (8, jnp.float32)])
def test_the_stores_of_a_narrow_result_go_to_different_columns(n, dtype):
    # The interpreter clips a store that lies past the end, so only the compiled code can show this.
    function = functools.partial(matmul, H100, bias=None, dtype=np.dtype(dtype), accumulation="fast")
    scale = shaped(dtype="f4")
    (kernel,) = compile_soundly(function, shaped(1, 256, 128, dtype=E4M3), shaped(1, n, 128, dtype=E4M3), scale, scale)
    stores = re.findall(r"cp\.async\.bulk\.tensor\.\dd\.global\S*\s+\[%\w+, ?\{([^}]*)\}", kernel.ptx)
    assert len(set(stores)) == len(stores) > 1
