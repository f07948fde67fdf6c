"""What release 0.1.0 wrote still opens and gives the same values, and its public names take the same arguments."""

import dataclasses
import json
import pickle
import shutil

import jax
import numpy as np
import pytest
from flax import traverse_util

import pallas_te as te
from pallas_te.kernels.matmul import tuning
from pallas_te.kernels.matmul.config import MatmulConfig
from tests.support import oracle
from tests.support.released import make
from tests.support.released.make import FOLDER

FLOAT32_SUMS = 1e-5  # CPUs add in different orders. One wrong code or scale is off by far more.
# `jax.checkpoint` calls a policy, and passes the primitive by position. The name of that parameter is free.
POLICIES = {"pallas_te.dots_saveable"}


def arrays(name):
    with np.load(FOLDER / name) as file:
        return dict(file)


def test_the_frozen_folder_gives_the_same_weights_and_outputs():
    served, expected = te.load_frozen(FOLDER / "frozen"), arrays("frozen_expected.npz")
    assert served.keys() == make.FROZEN_RECIPES.keys()
    for name, y in jax.jit(make.serve)(served, expected["x"]).items():
        assert isinstance(served[name]["kernel"], te.FrozenWeight)
        np.testing.assert_array_equal(served[name]["kernel"].dequantize(), expected[f"{name}_kernel"], name)
        assert oracle.error(y, expected[name]) < FLOAT32_SUMS, name


def test_the_tuning_file_gives_the_same_choices():
    def case(lhs="float8_e4m3fn", accumulation="fast", bias=False, scaling="tensor", rhs_k_first=False):
        rhs, out = "float8_e4m3fn", "bfloat16"
        return tuning.GemmKey(1, 256, 512, 1024, lhs, rhs, out, accumulation, bias, scaling, False, rhs_k_first)

    assert tuning.read(FOLDER / "tuning.json") == {
        "NVIDIA H100 80GB HBM3": {
            case(): MatmulConfig(128, 256, 2),
            case(bias=True, scaling="row"): tuning.CUBLASLT,
            case(lhs="float8_e5m2", accumulation="precise", scaling="block"): MatmulConfig(64, 128, 1, 2),
        },
        "NVIDIA B200": {case(scaling="mx"): MatmulConfig(128, 256, 2), case(rhs_k_first=True): MatmulConfig(128, 128)},
    }


def test_the_scaling_state_gives_the_same_amaxes_scales_and_next_step():
    variables, expected = traverse_util.unflatten_dict(arrays("delayed.npz"), sep="/"), arrays("delayed_expected.npz")
    fresh = jax.eval_shape(make.DELAYED_LAYER.init, jax.random.key(0), expected["x"])
    assert jax.tree.map(np.shape, variables) == jax.tree.map(lambda leaf: leaf.shape, fresh)
    (amaxes,) = te.amax_histories(variables).values()
    np.testing.assert_array_equal(amaxes, expected["amaxes"])
    assert np.count_nonzero(amaxes, axis=-1).tolist() == [2, 2, 2]

    assert np.abs(expected["x"]).max() > 2 * amaxes[0].max()  # x saturates, so y shows the scale.
    later, y, dx = make.delayed_step(variables, expected["x"])
    assert oracle.error(y, expected["y"]) < FLOAT32_SUMS
    assert oracle.error(dx, expected["dx"]) < FLOAT32_SUMS
    (later_amaxes,) = te.amax_histories(later).values()
    np.testing.assert_allclose(later_amaxes, expected["later_amaxes"], rtol=FLOAT32_SUMS)


def test_the_example_checkpoint_resumes_to_the_same_losses_and_state(tmp_path, capsys):
    losses = make.train_language_model(shutil.copytree(FOLDER / "checkpoint", tmp_path / "saved"), tmp_path)
    expected = json.loads((FOLDER / "checkpoint_expected.json").read_text())
    assert "FP8: resuming after step 2 of 4" in capsys.readouterr().out
    assert losses[:2] == expected["losses"][:2]
    np.testing.assert_allclose(losses[2:], expected["losses"][2:], rtol=1e-3)  # CPUs differ in how they round to bf16.
    # Moments or amax histories that had restarted from zero would hold two steps, not four.
    assert make.saved_norms(tmp_path / "saved/FP8/4") == pytest.approx(expected["norms_after_step_4"], rel=0.05)


@pytest.fixture(scope="module")
def signatures():
    """Each public name of the release, with its parameters then and now. Now is `None` if the name is gone."""
    released, current = json.loads((FOLDER / "signatures.json").read_text()), make.public_signatures()
    return [(name, then, current.get(name)) for name, then in released.items()]


def test_every_public_name_is_still_there(signatures):
    assert [name for name, _, now in signatures if now is None] == []


def test_every_call_of_a_public_name_is_still_accepted(signatures):
    for name, then, now in signatures:
        if now is None:
            continue
        if name in POLICIES:
            assert len(now["positional"]) == len(then["positional"]), name
            assert now["variadic"] == then["variadic"], name
            continue
        positional = then.get("positional", [])
        assert now.get("positional", [])[: len(positional)] == positional, name
        assert set(then.get("keyword", [])) <= {*now.get("positional", []), *now.get("keyword", [])}, name
        assert set(then.get("variadic", [])) <= set(now.get("variadic", [])), name
        assert set(now.get("required", [])) <= set(then.get("required", [])), name


def test_a_pickled_tensor_with_row_or_block_scales_still_dequantizes():
    for granularity in ("row", (1, 128)):
        tensor = te.quantize(np.arange(600, dtype=np.float32).reshape(2, 300), te.Quantizer(te.E4M3, granularity))
        as_released = dataclasses.replace(tensor, tiling=tensor.tiling._replace(scheme=granularity))
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(as_released)).dequantize(), tensor.dequantize())
