"""The FP8 matmul with row and block scales."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.harness import catalogue
from pallas_te.kernels.matmul import matmul
from pallas_te.kernels.matmul.config import MatmulConfig, Problem
from pallas_te.numerics.scheme import BLOCK, ROW, SCHEMES, SQUARE
from tests.support import oracle
from tests.support.helpers import each_backend, shaped, target_of
from tests.support.kernels.compiled import H100, compile_soundly
from tests.support.kernels.hopper_matmul import TILES, options_for, scale_shapes
from tests.support.oracle import E4M3

TILED = sorted(catalogue.MATMULS["hopper"].tiled, key=lambda variant: list(SCHEMES.values()).index(variant.scheme))
VARIANTS = [
    pytest.param(
        dataclasses.replace(tile, split_k=1 + (index + turn) % 2),
        variant.scheme,
        variant.accumulation,
        id=f"{variant.scheme} {variant.accumulation} {index}",
    )
    for turn, variant in enumerate(TILED)
    for index, tile in enumerate(TILES)
]
each_variant = pytest.mark.parametrize(("config", "scheme", "accumulation"), VARIANTS)


def check(backend, problem, scheme, accumulation, formats=(E4M3, E4M3), dtype=np.float32, has_bias=True, config=None):
    batch, m, n, k = problem
    codes = oracle.normal(0, batch, m, k, dtype=formats[0]), oracle.normal(1, batch, n, k, dtype=formats[1])
    scales = [np.exp(oracle.normal(2, *shape, dtype=np.float32)) for shape in scale_shapes(problem, scheme)]
    if scheme.is_2d:
        scales[1] = scales[1][..., np.arange(n) // 128 * 128]
    bias = oracle.normal(3, n, dtype=np.float32) if has_bias else None
    y = matmul(target_of(backend), *codes, *scales, bias, np.dtype(dtype), accumulation, config, scheme)

    lhs, rhs = (
        oracle.f64(x) * (scale[..., None] if scheme.is_per_row else scale[:, np.arange(k) // 128].mT)
        for x, scale in zip(codes, scales, strict=True)
    )
    terms = k if accumulation == "fast" else min(k, 128)
    accumulator = 2.0**-13 * (terms / 32 + 1) if backend == "pallas" else 0  # As in test_hopper.py.
    assert oracle.error(y, lhs @ rhs.mT + (oracle.f64(bias) if has_bias else 0)) < oracle.rounding(dtype) + accumulator


@pytest.mark.parametrize("backend", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu("hopper"))])
@each_variant
@pytest.mark.exhaustive(unless="[04]-")
def test_every_variant_matches_the_oracle_on_ragged_tiles(backend, config, scheme, accumulation):
    problem = Problem(1, 2 * config.tile_m - 5, config.tile_n + 9, 6 * 128 - 3)
    check(backend, problem, scheme, accumulation, *options_for(config, accumulation), config)


@pytest.mark.offline
@each_variant
@pytest.mark.exhaustive(unless="[03]$")
def test_every_variant_compiles_without_spills(config, scheme, accumulation):
    (formats, dtype, has_bias), problem = options_for(config, accumulation), Problem(2, 2040, 5000, 4096)
    codes = shaped(2, 2040, 4096, dtype=formats[0]), shaped(2, 5000, 4096, dtype=formats[1])
    scales = (shaped(*shape, dtype="f4") for shape in scale_shapes(problem, scheme))
    function = functools.partial(matmul, H100, dtype=dtype, accumulation=accumulation, config=config, scheme=scheme)
    (kernel,) = compile_soundly(function, *codes, *scales, shaped(5000, dtype="f4") if has_bias else None)
    assert "wgmma" in kernel.ptx


@pytest.mark.offline
@pytest.mark.parametrize("accumulation", ["fast", "precise"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.exhaustive(unless="bfloat16-fast")
def test_row_scales_and_a_bias_fit_beside_the_widest_accumulator(dtype, accumulation):
    options = {"dtype": np.dtype(dtype), "accumulation": accumulation, "config": MatmulConfig(128, 256, 2)}
    codes, scales = shaped(1, 4096, 1024, dtype=E4M3), shaped(1, 4096, dtype="f4")
    function = functools.partial(matmul, H100, scheme=ROW, **options)
    compile_soundly(function, codes, codes, scales, scales, shaped(4096, dtype="f4"))


@each_backend
@pytest.mark.parametrize("scheme", [ROW, BLOCK, SQUARE], ids=str)
def test_each_batch_has_its_own_scales(backend, scheme):
    check(backend, Problem(3, 70, 130, 200), scheme, "precise")


@each_backend
@pytest.mark.parametrize("scheme", [ROW, SQUARE], ids=str)
def test_extreme_scales_neither_overflow_nor_flush(backend, scheme):
    shapes = scale_shapes(Problem(1, 8, 8, 128), scheme)
    function = functools.partial(
        matmul, target_of(backend), dtype=np.dtype("f4"), accumulation="precise", scheme=scheme
    )
    for code, scales in [(448, (1e35, 1e-36)), (448, (1e-36, 1e35)), (448, (1e-30, 1e-12)), (2**-9, (1e21, 1e20))]:
        codes = jnp.full((1, 8, 128), code, E4M3)
        y = jax.jit(function)(codes, codes, *map(functools.partial(jnp.full, dtype="f4"), shapes, scales), None)
        np.testing.assert_allclose(y, 128.0 * code**2 * scales[0] * scales[1], rtol=1e-5)


@pytest.mark.parametrize("backend", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu("hopper"))])
@pytest.mark.parametrize("config", TILES, ids=str)
@pytest.mark.exhaustive(unless="128x256 cluster 2")
def test_one_extreme_row_among_ordinary_ones_is_not_flushed_in_any_tile(backend, config):
    problem = Problem(1, 2 * config.tile_m, 2 * config.tile_n, 3 * 128)
    lhs, rhs = (jnp.full((1, rows, problem.k), 448, E4M3) for rows in (problem.m, problem.n))
    lhs_scales, rhs_scales = (np.ones(shape, np.float32) for shape in scale_shapes(problem, SQUARE))
    lhs_scales[..., -1], rhs_scales[..., -128:] = 1e-30, 1e-14
    y = matmul(target_of(backend), lhs, rhs, lhs_scales, rhs_scales, None, np.dtype("f4"), "precise", config, SQUARE)
    np.testing.assert_allclose(y, 128 * 448**2 * oracle.f64(lhs_scales).mT @ oracle.f64(rhs_scales), rtol=1e-5)
