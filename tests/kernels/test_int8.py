"""The int8 variants of the kernels, and their other ways of rounding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te import Int
from pallas_te.harness import catalogue
from pallas_te.harness.variants import both_ways
from pallas_te.kernels.cast import cast
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.matmul import MAX_INT8_TERMS, matmul
from pallas_te.kernels.matmul.config import MatmulConfig, Problem
from pallas_te.kernels.target import Target
from pallas_te.layers import linen
from pallas_te.numerics.scheme import TENSOR
from tests.support import oracle
from tests.support.helpers import each_backend, shaped, target_of, with_gradients
from tests.support.kernels.cast_examples import ROUNDED, TRANSPOSES
from tests.support.kernels.casts import MATRIX, run
from tests.support.kernels.compiled import H100, compile_soundly
from tests.support.kernels.hopper_matmul import TILES, scale_shapes

each_kernel_backend = pytest.mark.parametrize("backend", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
ON_HOPPER = pytest.param("pallas", marks=pytest.mark.gpu("hopper"))  # For the tests that choose `wgmma`'s tiles.


@ROUNDED.parametrize_with_backends(twin=False)
@pytest.mark.exhaustive(unless="^(tensor, stochastic|row, stochastic)-")
def test_a_cast_gives_its_twins_codes(backend, example):
    value, _ = example.value()
    results = (run(target, example.variant, value) for target in (target_of(backend), Target("xla")))
    ours, twins = ([codes.data for codes in result.codes] for result in results)
    for codes, expected in zip(ours, twins, strict=True):
        assert len(np.unique(oracle.f64(codes))) > 4
        if value.array is not None:
            assert oracle.same_bytes(codes, expected)
        else:  # A formula's last bit depends on the compiler. Other noise would move a third of the codes.
            assert np.mean(np.asarray(codes) != np.asarray(expected)) < 1e-3
            assert oracle.error(codes, expected) < 5e-3


@each_backend
def test_every_finite_bf16_value_casts_to_its_nearest_int8(backend):
    x = np.arange(2**16, dtype=np.uint16).view(oracle.BF16).reshape(256, 256)
    x = np.where(np.isnan(x.astype(np.float32)), 0, x).astype(oracle.BF16)
    value = Expression.of(jnp.asarray(x), MATRIX)
    plain, transposed = cast(target_of(backend), value, both_ways(TENSOR, Int(8)), scale=jnp.float32(0.5)).codes
    expected = np.clip(np.rint(oracle.f64(x) / 2), -127, 127).astype(np.int8)
    assert oracle.same_bytes(plain.data, expected)
    assert oracle.same_bytes(transposed.data, expected.T)


@pytest.mark.offline
@ROUNDED.parametrize()
@pytest.mark.exhaustive(unless="^(tensor, stochastic|row, stochastic|square)$")
def test_a_cast_compiles_without_spills(example):
    compile_soundly(functools.partial(run, H100, example.variant), example._replace(shape=(70, 256)).grown())


def transpose(target, codes):
    return run(target, TRANSPOSES[Int(8)], Expression.of(codes, MATRIX)).codes[0].data


@pytest.mark.offline
@each_kernel_backend
@pytest.mark.exhaustive
def test_the_transpose_keeps_every_code_and_compiles(backend):
    codes = np.random.default_rng(0).integers(-127, 128, (100, 256), np.int8)
    assert oracle.same_bytes(transpose(target_of(backend), jnp.asarray(codes)), codes.T)
    compile_soundly(functools.partial(transpose, H100), shaped(4096, 4096, dtype=np.int8))


each_matmul = pytest.mark.parametrize(
    ("config", "scheme"),
    [
        pytest.param(
            MatmulConfig(c.tile_m, c.tile_n, c.cluster, 1 + (i + j) % 2), variant.scheme, id=f"{variant.scheme} {i}"
        )
        for j, variant in enumerate(catalogue.MATMULS["hopper"].int8)
        for i, c in enumerate(TILES)
    ],
)


@pytest.mark.parametrize("backend", ["interpret", ON_HOPPER])
@each_matmul
@pytest.mark.exhaustive(unless="row 1")
def test_a_product_of_codes_is_exact(backend, config, scheme):
    problem = batch, m, n, k = Problem(1, 2 * config.tile_m - 5, config.tile_n + 9, 6 * 128 - 3)
    rng = np.random.default_rng(0)
    codes = [rng.integers(-127, 128, (batch, rows, k), np.int8) for rows in (m, n)]
    scales = [np.float32(2.0 ** rng.integers(-1, 1, shape)) for shape in scale_shapes(problem, scheme)]
    if scheme.is_2d:
        scales[1] = scales[1][..., np.arange(n) // 128 * 128]
    y = matmul(target_of(backend), *codes, *scales, None, np.dtype("f4"), "fast", config, scheme)
    lhs, rhs = (
        oracle.f64(x) * (scale[:, np.arange(k) // 128].mT if scale.ndim == 3 else scale[..., None])
        for x, scale in zip(codes, scales, strict=True)
    )
    np.testing.assert_array_equal(y, lhs @ rhs.mT)


@pytest.mark.offline
@each_matmul
@pytest.mark.exhaustive(unless="row 1")
def test_the_matmul_compiles_to_int8_wgmma_with_an_int32_accumulator(config, scheme):
    problem = batch, m, n, k = Problem(2, 2040, 5000, 4096)
    codes = (shaped(batch, rows, k, dtype=np.int8) for rows in (m, n))
    scales = (shaped(*shape, dtype="f4") for shape in scale_shapes(problem, scheme))
    options = {"dtype": np.dtype(jnp.bfloat16), "accumulation": "precise", "config": config, "scheme": scheme}
    (kernel,) = compile_soundly(functools.partial(matmul, H100, **options), *codes, *scales, shaped(n, dtype="f4"))
    assert "k32.s32.s8.s8" in kernel.ptx


@pytest.mark.offline
@pytest.mark.parametrize("backend", ["xla", "interpret", ON_HOPPER])
@pytest.mark.exhaustive(unless="xla")
def test_a_sum_too_long_for_an_int32_does_not_wrap(backend):
    k, one = MAX_INT8_TERMS + 4096, jnp.float32(1)
    codes = jnp.full((1, 8, k), 127, np.int8)
    options = {"bias": None, "dtype": np.dtype("f4"), "accumulation": "fast", "config": MatmulConfig(64, 128)}
    assert 127**2 * k > 2**31
    np.testing.assert_allclose(matmul(target_of(backend), codes, codes, one, one, **options), 127**2 * k, rtol=1e-4)
    if backend != "xla":
        compile_soundly(functools.partial(matmul, H100, **options), codes, codes, one, one)


def training_step(width, recipe):
    block = linen.LayerNormMLP(width, "swiglu", "rms", recipe=recipe, dtype=jnp.float32)
    return block, with_gradients(functools.partial(block.apply, rngs={"rounding": jax.random.key(1)}))


@each_kernel_backend
@pytest.mark.exhaustive
def test_an_mlp_gives_its_twins_output_and_gradients(backend):
    block, step = training_step(128, te.Int8(stochastic=True, weight_gradient=True))
    x, dy = oracle.normal(0, 2, 40, 128, dtype=np.float32)
    variables = block.init({"params": jax.random.key(0), "rounding": jax.random.key(1)}, x)
    results = []
    for name in (backend, "xla"):
        with te.backend(name):
            results.append(jax.tree.leaves(jax.jit(step)(dy, variables, x)))
    assert max(map(oracle.error, *results)) < 2e-3  # Other noise would differ by about 1e-2.


@pytest.mark.offline
@pytest.mark.exhaustive
def test_an_mlp_compiles_to_six_int8_products():
    block, step = training_step(2048, te.Int8(stochastic=True, weight_gradient=True))
    x, keys = shaped(4096, 1024, dtype="f4"), {"params": jax.random.key(0), "rounding": jax.random.key(1)}
    kernels = compile_soundly(step, x, jax.eval_shape(block.init, keys, x), x)
    products = [kernel for kernel in kernels if "matmul" in kernel.name]
    assert len(products) == 6
    assert all("s32.s8.s8" in kernel.ptx for kernel in products)
