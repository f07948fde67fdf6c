"""Grouped kernels: every line of their catalogue, the padded layout, and how much work a schedule does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_te.cli import check
from pallas_te.harness import grouped, inputs
from pallas_te.harness.cases import grouped as cases
from pallas_te.harness.grouped import Split
from pallas_te.kernels import matmul
from pallas_te.kernels.groups import Groups
from pallas_te.kernels.interpret import hardware_model
from pallas_te.kernels.matmul import tuning
from pallas_te.kernels.matmul.config import MatmulConfig
from pallas_te.kernels.matmul.tuning import GemmKey
from pallas_te.kernels.target import CARDS, INTERPRETER, INTERPRETERS, Target
from tests.support.kernels.compiled import B200, H100, compile_soundly
from tests.support.kernels.races import assert_races, dropped

DENSE = GemmKey(1, 128, 128, 128, "float8_e4m3fn", "float8_e4m3fn", "bfloat16", "precise", False)


def each_case(on_gpu):
    found = [(chip, case) for chip in CARDS for case in cases.cases(on_gpu, chip, int8=True)]
    return pytest.mark.parametrize(("chip", "case"), found, ids=[f"{chip} {case.name}" for chip, case in found])


def key_for(ragged, split, dense=DENSE):
    return grouped.grouped_key(dense, ragged, split.rows, len(split.sizes), split.alignment)


def run(target, ragged, split, config, dense=DENSE):
    product = inputs.draw(grouped.random_product(key_for(ragged, split, dense), split), np.random.default_rng(0))
    return jax.block_until_ready(product.compute(target, config))


@each_case(on_gpu=False)
@pytest.mark.exhaustive(unless=r"blackwell grouped (matmul ragged . (mx|block) |dequantize mx|epilogue swiglu delayed)")
def test_every_kernel_matches_its_reference_in_the_interpreter(chip, case):
    assert check.run_case(case, INTERPRETERS[chip], np.random.default_rng(0), 1, twice=False).problem is None


@each_case(on_gpu=True)
@pytest.mark.offline
@pytest.mark.exhaustive(
    unless="hopper grouped (matmul ragged k block|epilogue swiglu backward block cast after).* cluster 2"
)
def test_every_kernel_compiles_without_spills(chip, case):
    target = H100 if chip == "hopper" else B200
    compile_soundly(functools.partial(case.call, target), *inputs.abstract(case.inputs), chip=chip)


@given(st.lists(st.sampled_from([0, 0, 1, 2, 127, 128, 129, 300]), min_size=4, max_size=4), st.sampled_from([128, 256]))
def test_padding_gives_each_group_bands_of_its_own_and_can_be_undone(sizes, alignment):
    @jax.jit
    def there_and_back(sizes):
        groups = Groups.of(sizes, 1200, alignment)
        padded = groups.pad(jnp.arange(1.0, 1201))
        return padded, groups.unpad(padded, 1200)

    padded, restored = there_and_back(np.array(sizes))
    rows = np.arange(1, 1201) * (np.arange(1200) < sum(sizes))
    expected = np.concatenate(
        [np.pad(own, (0, -len(own) % alignment)) for own in np.split(rows, np.cumsum(sizes))[:-1]]
    )
    np.testing.assert_array_equal(padded, np.pad(expected, (0, len(padded) - len(expected))))
    np.testing.assert_array_equal(restored, rows)


@pytest.mark.parametrize("ragged", ["m", "k"])
def test_the_work_exceeds_the_useful_work_only_by_each_groups_last_tile(monkeypatch, ragged):
    mmas, wgmma = [], hardware_model._plain_wgmma
    monkeypatch.setattr(hardware_model, "_plain_wgmma", lambda **operands: mmas.append(1) or wgmma(**operands))
    run(INTERPRETER, ragged, Split((0, 257, 0, 0, 128, 1), rows=2048, alignment=128), MatmulConfig(128, 128))
    assert len(mmas) == 2 * (3 + 1 + 1)  # Each of two consumers multiplies half of a band.


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", CARDS)
@pytest.mark.parametrize("ragged", ["m", "k"])
def test_256_groups_of_which_many_are_empty(chip, ragged):
    split = Split.of(np.random.default_rng(0).choice([0, 0, 0, 0, 0, 0, 1, 130], 256).tolist(), 128)
    case = cases.matmul_case(key_for(ragged, split), MatmulConfig(128, 128), split, False, chip)
    assert check.run_case(case, INTERPRETERS[chip], np.random.default_rng(0), 1, twice=False).problem is None


@pytest.mark.exhaustive(unless="hopper")
@pytest.mark.parametrize("chip", CARDS)
def test_filling_an_empty_groups_tiles_must_wait_for_the_stores_before(chip):
    with dropped("wait_smem_to_gmem", caller="fill"):
        assert_races(lambda: run(INTERPRETERS[chip], "k", Split.of((1, 0, 0, 0), 128), MatmulConfig(128, 256)))


def test_a_cluster_never_spans_two_groups():
    narrow, wide = (
        key_for("m", Split((4000, 4000), 8192, alignment), DENSE._replace(n=4096, k=4096)) for alignment in (128, 256)
    )
    assert {config.cluster for config in narrow.candidates(132, "hopper")} == {1}
    assert matmul.choose(H100, wide).cluster == 2
    with pytest.raises(ValueError, match="cannot run 128x256 cluster 2"):
        run(INTERPRETER, "m", Split((1, 1), 256, 128), MatmulConfig(128, 256, cluster=2))


def test_a_tuning_file_keeps_grouped_and_dense_matmuls_apart(tmp_path):
    dense = DENSE._replace(m=8192, n=4096, k=4096)
    key, small = key_for("m", Split((4000, 4000), 8192, 256), dense), MatmulConfig(128, 128)
    tuning.store(tmp_path / "tuning.json", "H100", {key: small})
    target = Target("pallas", tuned=frozenset(tuning.load(tmp_path / "tuning.json", "H100").items()))
    assert matmul.choose(target, key) == small != matmul.choose(target, dense)
