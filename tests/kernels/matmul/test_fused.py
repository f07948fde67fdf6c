"""Fused epilogues: every line of their catalogue, their synchronization, and when they are chosen."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pallas_te.cli import check
from pallas_te.harness import inputs
from pallas_te.harness.cases import epilogues
from pallas_te.harness.epilogues import EPILOGUES
from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.kernels.matmul import fused, tuning
from pallas_te.kernels.matmul.config import MatmulConfig
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest
from pallas_te.kernels.target import CARDS, INTERPRETERS
from pallas_te.numerics.formats import E4M3, Int
from pallas_te.numerics.scheme import BLOCK, ROW
from tests.support import oracle
from tests.support.kernels.compiled import B200, H100, compile_soundly
from tests.support.kernels.races import assert_races, dropped

LLAMAS = r"epilogue (swiglu (backward )?(amax|delayed cast|block cast)|residual) after .* cluster 2"


def each_case(on_gpu):
    found = [(chip, case) for chip in CARDS for case in epilogues.cases(on_gpu, chip)]
    return pytest.mark.parametrize(("chip", "case"), found, ids=[f"{chip} {case.name}" for chip, case in found])


def line(chip, name):
    return next(variant for variant in EPILOGUES[chip] if variant.then.name == name)


def interpret(chip, name, change=lambda value: value):
    variant = line(chip, name)
    value, operands = inputs.draw(variant.random_inputs(256, 512, 256, is_exact=True), np.random.default_rng(0))
    value, run = change(value), functools.partial(variant.run, INTERPRETERS[chip], fused.CONFIGS[chip][0])
    return value, jax.block_until_ready(jax.jit(run)(value, operands))


@each_case(on_gpu=False)
@pytest.mark.exhaustive(unless=LLAMAS)
def test_every_epilogue_matches_a_matmul_and_a_pass_in_the_interpreter(chip, case):
    assert check.run_case(case, INTERPRETERS[chip], np.random.default_rng(0), 1, twice=False).problem is None


@each_case(on_gpu=True)
@pytest.mark.offline
@pytest.mark.exhaustive(unless="epilogue swiglu backward (block cast|amax, not known) after .* cluster 2")
def test_every_epilogue_compiles_without_spills(chip, case):
    target = H100 if chip == "hopper" else B200
    compile_soundly(functools.partial(case.call, target), *inputs.abstract(case.inputs), chip=chip)


def test_swiglu_and_its_block_codes_match_float64():
    value, result = interpret("hopper", "swiglu block cast")
    matmul = value.matrices["z"]
    lhs = oracle.f64(matmul.lhs[0]) * oracle.f64(matmul.lhs_scale_inv[0]).T.repeat(128, 1)
    rhs = oracle.f64(matmul.rhs[0]) * oracle.f64(matmul.rhs_scale_inv[0]).T.repeat(128, 1)
    z = (lhs @ rhs.T).astype(oracle.BF16).reshape(256, 2, 512)
    np.testing.assert_array_equal(result.product, z)
    gate, up = oracle.f64(z[:, 0]), oracle.f64(z[:, 1])
    expected = gate / (1 + np.exp(-gate)) * up
    for codes, wanted in zip(result.codes, (expected, expected.T), strict=True):
        blocks = wanted.reshape(len(wanted), -1, 128)
        scale_inv = np.abs(blocks).max(-1, keepdims=True) / 448
        np.testing.assert_allclose(codes.scale_inv, scale_inv[..., 0].T, rtol=1e-6)
        wanted_codes = (blocks / scale_inv).astype(E4M3.dtype).reshape(wanted.shape)
        assert np.mean(np.asarray(codes.data) != wanted_codes) < 1e-3  # Ties, which float32 may round the other way.


@pytest.mark.parametrize("chip", CARDS)
@pytest.mark.parametrize("name", ["swiglu backward delayed cast", "swiglu backward block cast"])
@pytest.mark.exhaustive(unless="block.*hopper")
def test_a_nan_reaches_the_amax_or_the_scales_of_its_own_blocks(chip, name):
    def poisoned(value):
        return dataclasses.replace(
            value, matrices=value.matrices | {"z": value.matrices["z"].at[70, 1, 300].set(np.nan)}
        )

    _, result = interpret(chip, name, poisoned)
    if result.amax is not None:
        assert np.isnan(result.amax).any()
        return
    for codes in result.codes:  # Only the gate's gradient reads the other half of z.
        assert np.isnan(codes.spread_scales()).sum() == codes.scheme.block_length


@pytest.mark.parametrize(
    ("call", "caller"),
    [
        ("barrier_wait", "cast_column_blocks"),
        ("commit_smem", "_evaluate"),
        ("commit_smem", "_stage"),
        ("wait_smem_to_gmem", "store"),
    ],
)
@pytest.mark.exhaustive(unless="_evaluate")
def test_the_race_detector_sees_an_epilogues_synchronization(call, caller):
    name = "swiglu block cast" if caller == "_stage" else "swiglu backward block cast"
    with dropped(call, caller):
        assert_races(lambda: interpret("hopper", name))


def choice(target, rows=8192, columns=14336, k=4096, name="swiglu delayed cast", **changes):
    variant = line(target.chip, name)
    value, _ = inputs.abstract(variant.random_inputs(rows, columns, k))
    return fused.choose(target, value, dataclasses.replace(variant.request, **changes))


@pytest.mark.parametrize("chip", CARDS)
def test_every_line_of_the_catalogue_can_be_chosen(chip):
    for variant in EPILOGUES[chip]:
        value, _ = inputs.abstract(variant.random_inputs(8192, 4096, 4096))
        assert fused.choose(H100 if chip == "hopper" else B200, value, variant.request), variant.name


def test_a_large_matmul_of_whole_tiles_is_fused():
    assert choice(H100) == choice(B200) == MatmulConfig(128, 256, 2)
    assert choice(H100, rows=8192 + 128) == MatmulConfig(128, 256)


@pytest.mark.parametrize(
    "case",
    [
        {"rows": 8190},
        {"columns": 14336 + 64},
        {"rows": 128, "columns": 256},  # K is split.
        {"specs": (CastSpec(Int(8)),)},
        {"specs": (CastSpec(E4M3, rounding="stochastic"),)},
        {"specs": (CastSpec(E4M3, ROW),), "amax": False},
        {"specs": (CastSpec(E4M3, BLOCK),), "amax": False},  # The matmul has one scale a tensor.
        {"specs": (CastSpec(E4M3),) * 2},
        {"name": "swiglu backward block cast", "column_sums": True},
        {"name": "residual", "columns": 4096, "keeps_product": True},
    ],
    ids=str,
)
def test_anything_else_gets_a_pass_of_its_own(case):
    assert choice(H100, **case) is None


def test_the_tuning_file_decides_either_way(tmp_path):
    variant = line("hopper", "swiglu delayed cast")
    value, _ = inputs.abstract(variant.random_inputs(8192, 14336, 4096))
    key, path = fused.tuning_key(H100, value, variant.request), tmp_path / "tuning.json"

    def tuned(winners):
        tuning.store(path, "H100", winners)
        return choice(dataclasses.replace(H100, tuned=frozenset(tuning.load(path, "H100").items())))

    assert tuned({key.gemm: tuning.CUBLASLT}) is None
    assert tuned({key: True}) == MatmulConfig(128, 256, 2)
    assert tuned({key.gemm: MatmulConfig(128, 256)}) == MatmulConfig(128, 256)
    assert tuned({key: False}) is None
    assert choice(dataclasses.replace(H100, cublaslt=True)) is None


def test_a_known_amax_is_refused_beside_other_work():
    variant = line("hopper", "swiglu amax")
    value, _ = inputs.draw(variant.random_inputs(128, 128, 128), np.random.default_rng(0))
    with pytest.raises(ValueError, match="skips the whole kernel"):
        fused.in_epilogue(H100, value, EpilogueRequest(), MatmulConfig(128, 256), known_amax=np.float32(1))
