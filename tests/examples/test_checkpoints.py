"""The language model's checkpoints: a job saves, resumes on any mesh, and refuses a folder that is not its own."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import pallas_te as te
from examples.data import text
from examples.support import checkpoints, common
from tests.support.language_model import BF16_STEP, EVERY_AXIS, ROOT, TINY, cpu_step, cpu_trainer, refusal

OPTIONS = "--text book.txt --size tiny --steps 8 --recipe delayed --checkpoint-dir saved --save-every 4"
BOOK = b"All work and no play makes Jack a dull boy. " * 50


def run_process(arguments, folder, cache):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(ROOT) if arguments[0] == "-m" else "",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, *arguments, *OPTIONS.split()]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def compilations(tmp_path_factory):
    return tmp_path_factory.mktemp("compilations")


@pytest.fixture(scope="module")
def script_run(tmp_path_factory, compilations):
    """The folder and the output of a whole job, in a process of its own. It keeps steps 4 and 8."""
    pytest.importorskip("matplotlib")
    folder = tmp_path_factory.mktemp("job")
    (folder / "book.txt").write_bytes(BOOK)
    return folder, run_process([ROOT / "examples/train_lm.py", "--devices", "2"], folder, compilations)


@pytest.fixture
def interrupted(script_run, tmp_path, monkeypatch):
    """Moves to a copy of that folder in which neither run got to save its last step."""
    monkeypatch.chdir(shutil.copytree(script_run[0], tmp_path / "copy"))
    for run in ("FP8", "bf16"):
        shutil.rmtree(f"saved/{run}/8")


def restore(folder, run, **sizes):
    recipe = "delayed" if run == "FP8" else "current"  # Without histories, the state is that of bf16.
    return checkpoints.Store(folder / "saved").restore(run, cpu_trainer(recipe, **sizes).abstract_state)


def test_the_script_trains_on_a_file_over_virtual_devices_and_saves_a_plot(script_run):
    folder, output = script_run
    assert re.search(r"Back end: xla .* on 2 x cpu", output)
    assert "Runs: FP8 with delayed scaling and bf16" in output
    parameters = jax.tree.leaves(cpu_trainer("current", data=1).abstract_state.params)
    assert f" {sum(parameter.size for parameter in parameters):,} parameters" in output
    histories = te.amax_histories(jax.device_get(restore(folder, "FP8", data=1)[0].params))
    assert [np.count_nonzero(amaxes, axis=-1).tolist() for amaxes in histories.values()] == [[8, 8, 8]] * 4
    fp8, bf16, ratio = map(float, re.search(r"FP8 (\S+), bf16 (\S+) .* ratio (\S+)", output).groups())
    assert fp8 != bf16
    assert max(fp8, bf16) < np.log(256) / 2
    assert ratio == pytest.approx(fp8 / bf16, abs=1e-3)
    assert (folder / "train_lm.png").read_bytes().startswith(b"\x89PNG")


def test_a_job_resumed_in_a_new_process_ends_exactly_as_the_straight_one(script_run, interrupted, compilations):
    output = run_process(["-m", "examples.train_lm", "--mesh", "data=2", "--plot", "curves.csv"], ".", compilations)
    rows = list(csv.DictReader(Path("curves.csv").read_text().splitlines()))
    assert re.search("Held-out loss.*", script_run[1]).group() in output
    for run in ("FP8", "bf16"):
        assert f"{run}: resuming after step 4 of 8" in output
        (state, _), (expected, losses) = (restore(folder, run, data=1) for folder in (Path.cwd(), script_run[0]))
        jax.tree.map(np.testing.assert_array_equal, state, expected)
        assert [float(row[run]) for row in rows] == losses


def test_a_checkpoint_folder_may_have_any_name(script_run, tmp_path):
    state, losses = restore(script_run[0], "FP8", data=1)
    store = checkpoints.Store.open(tmp_path / "ck[1]", {"seed": 0})
    store.save("FP8", state, losses)
    restored, restored_losses = store.restore("FP8", state)
    jax.tree.map(np.testing.assert_array_equal, (restored, restored_losses), (state, losses))
    (tmp_path / "ck[1]" / "FP8" / str(len(losses)) / "default" / "manifest.ocdbt").unlink()
    with pytest.raises(common.UsageError, match=r"default/manifest\.ocdbt is missing"):
        store.restore("FP8", state)


def test_a_run_resumes_on_another_mesh_with_its_weights_and_optimizer_split(script_run, interrupted, quick_compiles):
    state, losses = restore(Path.cwd(), "FP8", **EVERY_AXIS)
    for tree in (state.params, optax.tree.get(state.optimizer, "nu")):
        kernels = [x for path, x in jax.tree.leaves_with_path(tree["blocks"]) if "kernel" in str(path)]
        assert [x.size // x.addressable_data(0).size for x in kernels] == [4] * 4
    assert all(x.is_fully_replicated for path, x in jax.tree.leaves_with_path(state) if "scaling_state" in str(path))
    corpus = text.Corpus.split(BOOK, TINY.batch_size, TINY.length)
    step = cpu_step("delayed", "xla", TINY.batch_size, **EVERY_AXIS)
    for index in range(4, 8):
        state, loss = step(state, corpus.training_batch(0, index))
        losses.append(float(loss))
    straight, expected_losses = restore(script_run[0], "FP8", data=1)
    np.testing.assert_allclose(losses, expected_losses, rtol=BF16_STEP / 2)
    histories, expected = (te.amax_histories(jax.device_get(x.params)) for x in (state, straight))
    for path, amaxes in histories.items():
        assert amaxes[:, :4].all()
        np.testing.assert_array_equal(amaxes[:, 4:], expected[path][:, 4:])  # The saved steps, moved along.


@pytest.mark.parametrize(
    ("options", "manifest", "message"),
    [
        ("--seed 1", None, "different job: seed was 0 and is now 1."),
        ("--recipe block", None, "different job: recipe was delayed and is now block."),
        ("--steps 9", None, "different job: steps was 8 and is now 9."),
        ("--size small", None, "different job: layers was 1 and is now 2; mlp_width was"),
        ("--text other.txt", None, "different job: text_sha256 was"),
        ("", json.dumps({"format": 3}), "has format 3, and this program reads 1 to 2"),
        ("", '{"format"', "pallas_te_job.json is damaged"),
        ("--checkpoint-dir .", None, "has other files and no pallas_te_job.json"),
        ("--checkpoint-dir book.txt", None, "cannot use --checkpoint-dir book.txt: Not a directory"),
    ],
)
def test_a_folder_that_is_not_this_jobs_is_refused_and_left_alone(options, manifest, message, interrupted, capsys):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    Path("other.txt").write_bytes(BOOK.upper())
    if manifest:
        Path("saved", checkpoints.MANIFEST).write_text(manifest)
    before = contents()
    assert message in refusal(f"{OPTIONS} {options}", capsys)
    assert contents() == before


def in_format_1(node, name=""):
    """A tree of NumPy arrays, with its names and its QKV kernels as format 1 has them."""
    if isinstance(node, dict):
        node = {key: value for key, value in node.items() if key != "self_attention"} | node.get("self_attention", {})
        node = {key: in_format_1(value, key) for key, value in node.items()}
        if name == "qkv":
            node["kernel"] = np.stack([node["kernel"][:, :, part] for part in range(3)], axis=1)
        return {key.replace("/self_attention", "") if name == "pending" else key: value for key, value in node.items()}
    if hasattr(node, "_fields"):
        return type(node)(*map(in_format_1, node, node._fields))
    return tuple(map(in_format_1, node)) if isinstance(node, tuple) else node


@pytest.mark.parametrize("recipe", ["delayed", "current"])
@pytest.mark.exhaustive(unless="delayed")
def test_a_folder_of_format_1_is_read_without_loss_and_its_steps_are_never_rewritten(recipe, tmp_path, quick_compiles):
    like, rng = cpu_trainer(recipe, **EVERY_AXIS).abstract_state, np.random.default_rng(0)
    state = jax.tree.map(lambda x: np.asarray(rng.uniform(0, 99, x.shape), x.dtype), like)
    old = in_format_1(state)
    assert old.params["blocks"][0]["qkv"]["kernel"].shape == (128, 3, 2, 64)
    checkpoints.Store.open(tmp_path, {"recipe": recipe}).save("FP8", old, [3.0, 2.0])
    manifest = tmp_path / checkpoints.MANIFEST
    manifest.write_text(json.dumps({"format": 1, "settings": {"recipe": recipe}}))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    store = checkpoints.Store.open(tmp_path, {"recipe": recipe})
    restored, losses = store.restore("FP8", like)
    assert losses == [3.0, 2.0]
    jax.tree.map(np.testing.assert_array_equal, restored, state)
    assert jax.tree.all(jax.tree.map(lambda x, y: x.sharding.is_equivalent_to(y.sharding, x.ndim), restored, like))
    assert [path for path in before if path.read_bytes() != before[path]] == []

    store.save("FP8", restored, [3.0, 2.0, 1.0])
    assert [path for path in before if path.read_bytes() != before[path]] == [manifest]
    assert json.loads(manifest.read_text()) == {"format": 2, "settings": {"recipe": recipe}}
    shutil.rmtree(tmp_path / "FP8/3")  # As if that save had been interrupted.
    assert checkpoints.Store.open(tmp_path, {"recipe": recipe}).restore("FP8", like)[1] == [3.0, 2.0]


def test_settings_that_name_no_recipe_mean_current_scaling(tmp_path):
    checkpoints.Store.open(tmp_path, {"seed": 0})
    checkpoints.Store.open(tmp_path, {"seed": 0, "recipe": "current"})
    with pytest.raises(common.UsageError, match="recipe was current and is now rowwise"):
        checkpoints.Store.open(tmp_path, {"seed": 0, "recipe": "rowwise"})


def test_a_damaged_step_is_named(interrupted, capsys):
    shutil.rmtree("saved/FP8/4/default")
    assert re.search("cannot restore .*saved/FP8/4; remove it", refusal(OPTIONS, capsys))
