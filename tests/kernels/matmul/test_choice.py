"""Choosing a matmul: the estimate, cuBLASLt, and the tuning file."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_te as te
from pallas_te.kernels.matmul import choose, tuning
from pallas_te.kernels.matmul.config import MatmulConfig, Problem, blackwell_stages, can_run, candidates, pick
from pallas_te.kernels.matmul.tuning import CUBLASLT, GemmKey
from pallas_te.kernels.target import Target
from pallas_te.numerics.scheme import BLOCK
from pallas_te.offline import compiler, traffic
from tests.support.helpers import shaped

H100 = "NVIDIA H100 80GB HBM3"
KEY = GemmKey(1, 256, 512, 1024, "float8_e4m3fn", "float8_e4m3fn", "bfloat16", "fast", False)


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Problem(1, 8192, 28672, 4096), MatmulConfig(128, 256, cluster=2)),
        (Problem(1, 8192, 8192, 28672), MatmulConfig(128, 256, cluster=2)),
        (Problem(1, 1024, 2048, 4096), MatmulConfig(128, 128, cluster=2)),  # Wider tiles would idle half the SMs.
        (Problem(1, 16, 16384, 4096), MatmulConfig(64, 128)),
    ],
)
def test_the_picker_minds_waves_and_small_m(problem, config):
    assert pick(problem, 132) == config


def test_k_is_split_where_there_are_too_few_tiles():
    config = pick(problem := Problem(1, 256, 256, 65536), 132)
    assert config.split_k > 1
    assert 64 <= config.jobs(problem) * config.cluster <= 132


@given(st.builds(Problem, st.integers(1, 4), *[st.integers(1, 40000)] * 3), st.integers(1, 132))
def test_every_candidate_can_run_and_fills_shared_memory(problem, sms):
    assert pick(problem, sms) in candidates(problem, sms)
    for config in candidates(problem, sms):
        assert can_run(config, problem)
        assert config.cluster <= sms
        assert config.k_steps(problem) * config.split_k == -(-problem.k // 128)
        assert (
            227 * 1024 - config.stage_bytes - 1024
            < config.stages() * config.stage_bytes + config.tile_m * 256
            < 227 * 1024
        )


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Problem(1, 8192, 28672, 4096), MatmulConfig(128, 256, cluster=2)),
        (Problem(1, 4096, 4096, 8192), MatmulConfig(128, 256, cluster=2)),
        (Problem(1, 16, 16384, 4096), MatmulConfig(128, 128)),
        (Problem(1, 128, 256, 65536), MatmulConfig(128, 128, split_k=16)),
    ],
)
def test_blackwells_picker_pairs_blocks_or_fills_the_chip(problem, config):
    assert pick(problem, 148, "blackwell") == config


@given(st.builds(Problem, st.integers(1, 4), *[st.integers(1, 40000)] * 3), st.integers(1, 148))
def test_every_candidate_for_blackwell_has_whole_mmas_and_a_ring(problem, sms):
    assert pick(problem, sms, "blackwell") in candidates(problem, sms, "blackwell")
    for config in candidates(problem, sms, "blackwell"):
        assert (config.tile_m, config.cluster <= sms) == (128, True)
        assert blackwell_stages(config, BLOCK, config.tile_n // 128 * config.store_bytes) >= 3


def test_a_tuned_configuration_that_the_chip_lacks_gets_a_warning():
    target = Target("pallas", 148, tuned=frozenset({(KEY, MatmulConfig(64, 128))}), chip="blackwell")
    with pytest.warns(UserWarning, match="blackwell has no such kernel"):
        assert choose(target, KEY) == pick(KEY.problem, 148, "blackwell")


def test_orientations_and_mx_have_entries_of_their_own(tmp_path):
    table = {
        KEY: CUBLASLT,
        KEY._replace(rhs_k_first=True): MatmulConfig(128, 128),
        KEY._replace(scaling="mx"): MatmulConfig(128, 256, 2),
    }
    tuning.store(path := tmp_path / "tuning.json", "NVIDIA B200", table)
    assert tuning.load(path, "NVIDIA B200") == table


def test_storing_merges_with_what_other_runs_and_other_gpus_stored(tmp_path):
    path, other = tmp_path / "new folder" / "tuning.json", KEY._replace(scaling="row")
    tuning.store(path, H100, {KEY: CUBLASLT, other: CUBLASLT})
    tuning.store(path, "NVIDIA H200", {KEY: MatmulConfig(64, 128)})
    tuning.store(path, H100, {KEY: MatmulConfig(128, 256, 2, 2)})
    expected = {
        H100: {KEY: MatmulConfig(128, 256, 2, 2), other: CUBLASLT},
        "NVIDIA H200": {KEY: MatmulConfig(64, 128)},
    }
    assert tuning.read(path) == expected
    assert os.listdir(path.parent) == ["tuning.json"]


VERSION_1 = """{"format": "pallas_te tuning", "version": 1, "devices": {"NVIDIA H100 80GB HBM3": [
 {"batch": 1, "m": 256, "n": 512, "k": 1024, "lhs": "float8_e4m3fn", "rhs": "float8_e4m3fn", "out": "bfloat16",
  "accumulation": "fast", "bias": false, "choice": {"tile_m": 128, "tile_n": 256, "cluster": 2, "split_k": 1}},
 {"batch": 1, "m": 256, "n": 512, "k": 1024, "lhs": "float8_e4m3fn", "rhs": "float8_e4m3fn", "out": "bfloat16",
  "accumulation": "fast", "bias": true, "choice": "cublaslt"}]}}"""


def test_format_version_1_opens(tmp_path):
    (path := tmp_path / "tuning.json").write_text(VERSION_1)
    assert tuning.load(path, H100) == {KEY: MatmulConfig(128, 256, 2), KEY._replace(bias=True): CUBLASLT}


UNUSABLE = {
    "damaged .JSONDecodeError": VERSION_1[:200],
    "damaged .UnicodeDecodeError": b"\x80\x81 not text",
    "damaged .KeyError": VERSION_1.replace('"lhs"', '"left"'),
    "not a pallas_te tuning file": json.dumps({"results": []}),
    "format version 2": VERSION_1.replace('"version": 1', '"version": 2'),
    "wrong type": VERSION_1.replace('"m": 256', '"m": "256"'),
    "unknown scaling 'column'": VERSION_1.replace('"bias": false', '"bias": false, "scaling": "column"'),
    "cuBLASLt cannot run": VERSION_1.replace('"bias": true', '"bias": true, "scaling": "block"'),
    "cuBLASLt cannot run .*mx": VERSION_1.replace('"bias": true', '"bias": true, "scaling": "mx"'),
    "cannot run 128x128 cluster 2": VERSION_1.replace('256, "cluster', '128, "cluster').replace(
        "false", 'false, "scaling": "mx"'
    ),
    "cannot run 128x512": VERSION_1.replace('"tile_n": 256', '"tile_n": 512'),
    "cannot run 128x256 cluster 2 split 16": VERSION_1.replace('"split_k": 1', '"split_k": 16'),
    "not on this NVIDIA H100": VERSION_1.replace(H100, "NVIDIA H200"),
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_a_damaged_or_foreign_file_gets_a_warning_and_is_not_lost_to_the_next_store(tmp_path, message):
    contents = UNUSABLE[message] if isinstance(UNUSABLE[message], bytes) else UNUSABLE[message].encode()
    (path := tmp_path / "tuning.json").write_bytes(contents)
    with pytest.warns(UserWarning, match=message):
        assert tuning.load(path, H100) == {}
    backup = tuning.store(path, H100, {KEY: CUBLASLT})
    assert tuning.load(path, H100) == {KEY: CUBLASLT}
    assert len(tuning.read(path)["NVIDIA H200"]) == 2 if backup is None else backup.read_bytes() == contents


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    (path := tmp_path / "tuning.json").write_text(VERSION_1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tuning.store(path, H100, {KEY: CUBLASLT})
    assert (os.listdir(tmp_path), path.read_text()) == (["tuning.json"], VERSION_1)


@pytest.mark.offline
@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("auto", ["te_matmul_fast_128x256", "__cublas$lt$matmul$f8"]),
        ("pallas", ["te_matmul_fast_128x256", "te_matmul_fast_64x128"]),
    ],
)
def test_a_compiled_program_follows_the_file(tmp_path, choice, expected):
    (path := tmp_path / "tuning.json").write_text(VERSION_1)
    with te.backend("auto", matmul=choice, tuning_file=path):
        function = lambda x, w: (te.dense(x, w), te.dense(x, w, w[0]))  # noqa: E731
        compiled = compiler.compile_for_gpu(function, shaped(256, 1024), shaped(1024, 512))
    names = [launch.kernel or launch.kind for launch in traffic.launches(compiled)]
    assert {name for name in names if "matmul" in name} == set(expected)
