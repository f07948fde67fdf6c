"""Blackwell's matmul, in every configuration and scaling that can be chosen."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.kernels.matmul import MAX_INT8_TERMS, matmul
from pallas_te.kernels.matmul.config import MatmulConfig, Problem, candidates
from pallas_te.offline import compiler, traffic
from tests.support import oracle
from tests.support.helpers import shaped, target_of
from tests.support.kernels.compiled import B200, H100, compile_soundly
from tests.support.oracle import E4M3, E5M2

each_backend = pytest.mark.parametrize(
    "backend", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu("blackwell"))]
)
TILES = candidates(Problem(1, 256, 256, 128), B200.sms, "blackwell")
PAIR, INT8, BF16, F32 = MatmulConfig(128, 256, 2), (np.int8, np.int8), np.dtype(jnp.bfloat16), np.dtype("f4")
K_LAST = False, False
# Scaling, formats, orientations, output and bias.
MODES = {
    "tensor": ("tensor", (E4M3, E4M3), K_LAST, BF16, True),
    "lhst": ("tensor", (E5M2, E5M2), (True, False), np.dtype("f2"), False),
    "rhst": ("tensor", (E5M2, E4M3), (False, True), BF16, False),
    "botht": ("tensor", (E4M3, E5M2), (True, True), F32, False),
    "row": ("row", (E4M3, E4M3), K_LAST, BF16, True),
    "block": ("block", (E5M2, E4M3), K_LAST, F32, False),
    "blockbias": ("block", (E4M3, E4M3), K_LAST, BF16, True),
    "square": ("square", (E4M3, E4M3), K_LAST, BF16, True),
    "mx": ("mx", (E4M3, E4M3), K_LAST, BF16, True),
    "mxwide": ("mx", (E5M2, E4M3), K_LAST, F32, False),
    "int8": ("tensor", INT8, (True, True), F32, True),
    "int8row": ("row", INT8, K_LAST, F32, False),
    "int8block": ("block", INT8, K_LAST, BF16, False),
    "int8square": ("square", INT8, K_LAST, F32, True),
}
each_tile = pytest.mark.parametrize("config", TILES, ids=lambda config: f"{config.tile_n}x{config.cluster}")
each_mode = pytest.mark.parametrize("mode", MODES)


def mx_words(exponents):
    """From bytes `(batch, rows, k / 32)`. Whole tiles follow the recipe in JAX's `async_copy_scales_smem_to_tmem`."""
    batch, rows, count = exponents.shape
    if rows % 128:
        ordered = exponents.reshape(batch, rows, count // 4, 4).transpose(0, 2, 1, 3)
    else:
        tiles = exponents.reshape(batch, rows // 128, 4, 32, count // 4, 4).transpose(0, 1, 4, 3, 2, 5)
        ordered = tiles.swapaxes(1, 2)
    return np.ascontiguousarray(ordered).reshape(batch, count // 4, 4 * rows).view("<u4")


def operand(seed, batch, rows, k, dtype, scaling):
    """Codes, their scales, and the values that they stand for."""
    rng, slices = np.random.default_rng(seed), -(-k // 128)
    codes = (
        rng.integers(-128, 128, (batch, rows, k), np.int8)
        if dtype == np.int8
        else oracle.normal(seed, batch, rows, k, dtype=dtype)
    )
    if scaling == "mx":
        exponents = rng.integers(124, 131, (batch, rows, 4 * slices), np.uint8)
        return codes, mx_words(exponents), oracle.f64(codes) * 2.0 ** (exponents[..., np.arange(k) // 32] - 127.0)
    shape = {"tensor": (), "row": (batch, rows)}.get(scaling, (batch, slices, rows))
    scales = np.asarray(np.exp(rng.standard_normal(shape)), np.float32)
    if scaling == "square":
        scales = scales[..., np.arange(rows) // 128 * 128]
    return (
        codes,
        scales,
        oracle.f64(codes) * (scales[:, np.arange(k) // 128].mT if len(shape) == 3 else scales[..., None]),
    )


def check(backend, problem, mode, config=None):
    (batch, m, n, k), (scaling, formats, k_first, dtype, has_bias) = problem, MODES[mode]
    lhs, lhs_scales, lhs_values = operand(0, batch, m, k, formats[0], scaling.replace("square", "block"))
    rhs, rhs_scales, rhs_values = operand(1, batch, n, k, formats[1], scaling)
    exact = lhs_values @ rhs_values.mT
    bias = np.float32(oracle.f64(oracle.normal(2, n)) * exact.std()) if has_bias else None
    codes = [x.mT if flag else x for x, flag in zip((lhs, rhs), k_first, strict=True)]
    target = target_of(backend, "blackwell")
    y = matmul(target, *codes, lhs_scales, rhs_scales, bias, dtype, "precise", config, scaling, k_first)
    accumulator = 2.0**-23 * k / 32 if backend == "pallas" else 0  # Each MMA truncates its sum to float32.
    assert y.dtype == dtype
    assert oracle.error(y, exact + (bias if has_bias else 0)) < oracle.rounding(dtype) + accumulator


def arrival_counts(ptx):
    counts = set(re.findall(r"mbarrier\.init\S* \[.*\], (%?\w+);", ptx))
    return {int(re.search(rf"mov\.\w+\s+{x}, (\d+);", ptx)[1] if x[0] == "%" else x) for x in counts}


def compilable(problem, mode, config=None, target=B200):
    (batch, m, n, k), (scaling, formats, k_first, dtype, has_bias) = problem, MODES[mode]
    codes = [
        shaped(batch, *((k, rows) if flag else (rows, k)), dtype=format)
        for rows, format, flag in zip((m, n), formats, k_first, strict=True)
    ]
    shapes = [{"tensor": (), "row": (batch, rows)}.get(scaling, (batch, -(-k // 128), rows)) for rows in (m, n)]
    scales = [shaped(*shape, dtype="u4" if scaling == "mx" else "f4") for shape in shapes]
    options = {"dtype": dtype, "accumulation": "precise", "config": config, "scaling": scaling, "k_first": k_first}
    return functools.partial(matmul, target, **options), *codes, *scales, shaped(n, dtype="f4") if has_bias else None


@each_backend
@each_tile
@each_mode
@pytest.mark.exhaustive(unless="(botht|mx)-256x2|int8square-128")
def test_every_variant_matches_the_oracle_on_ragged_tiles(backend, config, mode):
    # At least three tiles a block, so the accumulators come round again, and a ring that wraps in the middle of one.
    check(
        backend,
        Problem(1, 251, 2 * config.tile_n + 9, 7 * 128 - 3 if config.tile_n == 256 else 4 * 128 - 3),
        mode,
        config,
    )


@pytest.mark.offline
@each_tile
@each_mode
@pytest.mark.exhaustive(unless="^(mx|square)-256x2|int8-128")
def test_every_variant_compiles_to_tcgen05_without_spills(config, mode):
    (kernel,) = compile_soundly(*compilable(Problem(2, 2040, 5000, 4096), mode, config), chip="blackwell")
    # The interpreter counts a copy as one arrival. In the compiled code it is one for each thread of a warpgroup.
    assert (512 if "mx" in mode else 256) in arrival_counts(kernel.ptx)
    kind = "mxf8f6f4.block_scale" if "mx" in mode else "i8" if "int8" in mode else "f8f6f4"
    assert set(re.findall(r"tcgen05\.mma\.cta_group::(\d)\.kind::(\w+(?:\.block_scale)?)", kernel.ptx)) == {
        (str(config.cluster), kind)
    }


@each_backend
@pytest.mark.parametrize("mode", ["mx", "botht", "block", "row"])
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Problem(2, 256, 384, 512), MatmulConfig(128, 256, 2, 2)),
        (Problem(1, 256, 100, 8), PAIR),  # The second block's columns all lie past the edge.
        (Problem(1, 8, 8, 2048), MatmulConfig(128, 128, 1, 16)),
        (Problem(3, 1, 130, 1), None),
    ],
    ids=["split", "narrow", "small", "batches"],
)
@pytest.mark.exhaustive(unless="split-mx")
def test_batches_splits_and_narrow_results_match_the_oracle(backend, problem, config, mode):
    check(backend, problem, mode, config)


@pytest.mark.offline
@pytest.mark.parametrize("mode", ["mx", "botht", "block"])
@pytest.mark.parametrize(
    "problem", [Problem(1, 1, 1, 1), Problem(1, 256, 128, 128), Problem(1, 16, 256, 65536)], ids=str
)
@pytest.mark.exhaustive
def test_small_problems_compile(problem, mode):
    for config in {None, PAIR if problem.m == 256 else None}:
        assert len(compile_soundly(*compilable(problem, mode, config), chip="blackwell")) == 1


@pytest.mark.offline
@pytest.mark.parametrize("mode", ["mxwide", "botht"])
@pytest.mark.exhaustive(unless="mx")
def test_neither_mx_scales_nor_transposed_codes_are_copied(mode):
    lowered = compiler.lower_for_gpu(*compilable(Problem(1, 1024, 2176, 1024), mode), chip="blackwell")
    compiled = compiler.finish(lowered)
    assert [bool(launch.kernel) for launch in traffic.launches(compiled)] == [True]


@each_backend
@pytest.mark.exhaustive
def test_a_long_int8_sum_does_not_overflow(backend):
    k, one = MAX_INT8_TERMS + 256, jnp.float32(1)
    codes = jnp.full((1, 8, k), -128, jnp.int8)
    y = matmul(target_of(backend, "blackwell"), codes, codes, one, one, None, F32, "fast", MatmulConfig(128, 128))
    np.testing.assert_array_equal(y, 128.0**2 * k)


@pytest.mark.offline
@each_tile
@pytest.mark.exhaustive
def test_a_long_int8_sum_compiles(config):
    compile_soundly(*compilable(Problem(1, 256, 256, 2**18), "int8row", config), chip="blackwell")


@pytest.mark.offline
def test_one_process_compiles_for_both_chips():
    for target, architecture in ((B200, "sm_100a"), (H100, "sm_90a")):
        (kernel,) = compile_soundly(*compilable(Problem(1, 8, 8, 128), "lhst", target=target), chip=target.chip)
        assert f".target {architecture}" in kernel.ptx


def test_what_a_chip_lacks_is_refused():
    problem = Problem(1, 128, 128, 128)
    with pytest.raises(ValueError, match="MX scales only to FP8 on Blackwell"):
        jax.eval_shape(*compilable(problem, "mx", target=H100))
    with pytest.raises(ValueError, match="cannot run 64x128"):
        jax.eval_shape(*compilable(problem, "tensor", MatmulConfig(64, 128)))


@pytest.mark.offline
@pytest.mark.parametrize("mode", ["block", "square"])
@pytest.mark.exhaustive
def test_a_lone_promoting_consumer_does_not_spill_without_a_bias(mode):
    codes = (shaped(1, rows, 4096, dtype=E4M3) for rows in (8192, 6144))
    options = {"dtype": BF16, "accumulation": "precise", "config": MatmulConfig(128, 128), "scaling": mode}
    scales = (shaped(1, 32, rows, dtype="f4") for rows in (8192, 6144))
    compile_soundly(functools.partial(matmul, B200, **options), *codes, *scales, None, chip="blackwell")
