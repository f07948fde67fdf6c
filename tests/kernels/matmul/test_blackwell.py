"""Blackwell's matmul, in every configuration and scheme that can be chosen."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.kernels.matmul import MAX_INT8_TERMS, matmul
from pallas_te.kernels.matmul.config import MatmulConfig, Problem, candidates, terms_per_k_step
from pallas_te.numerics.nvfp4 import TwoLevel
from pallas_te.offline import compiler, traffic
from tests.support.helpers import shaped, target_of
from tests.support.kernels.blackwell_matmul import BF16, F32, INT8, MODES, PAIR, check
from tests.support.kernels.compiled import B200, H100, compile_soundly
from tests.support.kernels.hopper_matmul import scale_shapes
from tests.support.oracle import E4M3

each_backend = pytest.mark.parametrize(
    "backend", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu("blackwell"))]
)
TILES = candidates(Problem(1, 256, 256, 128), B200.sms, "blackwell")
each_tile = pytest.mark.parametrize("config", TILES, ids=lambda config: f"{config.tile_n}x{config.cluster}")
each_mode = pytest.mark.parametrize("mode", MODES)


def arrival_counts(ptx):
    counts = set(re.findall(r"mbarrier\.init\S* \[.*\], (%?\w+);", ptx))
    return {int(re.search(rf"mov\.\w+\s+{x}, (\d+);", ptx)[1] if x[0] == "%" else x) for x in counts}


def compilable(problem, mode, config=None, target=B200):
    (batch, m, n, k), (scheme, formats, mn_major, dtype, has_bias) = problem, MODES[mode]
    codes = [
        shaped(batch, *((k, rows) if flag else (rows, k)), dtype=format)
        for rows, format, flag in zip((m, n), formats, mn_major, strict=True)
    ]
    shapes = scale_shapes(problem, scheme)
    scales = [shaped(*shape, dtype="u4" if scheme.is_packed else "f4") for shape in shapes]
    if scheme.is_two_level:
        scales = [TwoLevel(shaped(batch, -(-k // 64), rows, dtype="u4"), shaped(dtype="f4")) for rows in (m, n)]
    options = {"dtype": dtype, "accumulation": "precise", "config": config, "scheme": scheme, "mn_major": mn_major}
    return functools.partial(matmul, target, **options), *codes, *scales, shaped(n, dtype="f4") if has_bias else None


@each_backend
@each_tile
@each_mode
@pytest.mark.exhaustive(unless="(botht|mx|nvfp4wide)-256x2|int8square-128")
def test_every_variant_matches_the_oracle_on_ragged_tiles(backend, config, mode):
    # At least three tiles a block, so the accumulators come round again, and a ring that wraps in the middle of one.
    terms = terms_per_k_step(MODES[mode].formats[0])
    check(backend, Problem(1, 251, 2 * config.tile_n + 9, (7 if config.tile_n == 256 else 4) * terms - 3), mode, config)


@pytest.mark.offline
@each_tile
@each_mode
@pytest.mark.exhaustive(unless="^(nvfp4|square)-256x2|int8-128")
def test_every_variant_compiles_to_tcgen05_without_spills(config, mode):
    (kernel,) = compile_soundly(*compilable(Problem(2, 2040, 5000, 4096), mode, config), chip="blackwell")
    scheme, is_int8 = MODES[mode].scheme, MODES[mode].formats == INT8
    # The interpreter counts a copy as one arrival. In the compiled code it is one for each thread of a warpgroup.
    copies = 3 + config.tile_n // 128 if scheme.is_packed else 2
    assert 128 * copies in arrival_counts(kernel.ptx)
    kind = {"mx": "mxf8f6f4.block_scale", "nvfp4": "mxf4nvf4.block_scale"}.get(
        scheme.name, "i8" if is_int8 else "f8f6f4"
    )
    assert set(re.findall(r"tcgen05\.mma\.cta_group::(\d)\.kind::(\w+(?:\.block_scale)?)", kernel.ptx)) == {
        (str(config.cluster), kind)
    }


@each_backend
@pytest.mark.parametrize("mode", ["mx", "nvfp4", "botht", "block", "row"])
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Problem(2, 256, 384, 512), MatmulConfig(128, 256, 2, 2)),
        (Problem(1, 256, 100, 8), PAIR),  # The second block's columns all lie past the edge.
        (Problem(1, 8, 8, 4096), MatmulConfig(128, 128, 1, 16)),
        (Problem(3, 1, 130, 1), None),
    ],
    ids=["split", "narrow", "small", "batches"],
)
@pytest.mark.exhaustive(unless="split-mx")
def test_batches_splits_and_narrow_results_match_the_oracle(backend, problem, config, mode):
    check(backend, problem, mode, config)


@pytest.mark.offline
@pytest.mark.parametrize("mode", ["mx", "nvfp4", "botht", "block"])
@pytest.mark.parametrize(
    "problem", [Problem(1, 1, 1, 1), Problem(1, 256, 128, 128), Problem(1, 16, 256, 65536)], ids=str
)
@pytest.mark.exhaustive
def test_small_problems_compile(problem, mode):
    for config in {None, PAIR if problem.m == 256 else None}:
        assert len(compile_soundly(*compilable(problem, mode, config), chip="blackwell")) == 1


@pytest.mark.offline
@pytest.mark.parametrize("mode", ["mxwide", "nvfp4", "botht"])
@pytest.mark.exhaustive(unless="mx")
def test_neither_packed_scales_nor_transposed_codes_are_copied(mode):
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
    options = {"dtype": BF16, "accumulation": "precise", "config": MatmulConfig(128, 128), "scheme": MODES[mode].scheme}
    scales = (shaped(1, 32, rows, dtype="f4") for rows in (8192, 6144))
    compile_soundly(functools.partial(matmul, B200, **options), *codes, *scales, None, chip="blackwell")
