"""The main job: it trains alike on every back end and mesh, compiles to Pallas kernels, and resumes."""

import collections
import csv
import dataclasses
import functools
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
from jax.sharding import AxisType

import pallas_te as te
from examples import checkpoints, common, text, train_lm
from pallas_te.offline import compiler, stand_in, traffic
from tests.support.kernels.compiled import compile_soundly

ROOT = Path(__file__).parents[2]
TINY = dataclasses.replace(train_lm.SIZES["tiny"], steps=8)
OPTIONS = "--text book.txt --size tiny --steps 8 --recipe delayed --checkpoint-dir saved --save-every 4"
BOOK = b"All work and no play makes Jack a dull boy. " * 50
EVERY_AXIS = {"data": 2, "fsdp": 2, "tensor": 2}
BF16_STEP = 2.0**-7  # The relative gap between neighbouring values.
E5M2_STEP = 2.0**-2


def corpus_for(job):
    return text.Corpus.split(text.read(None), job.batch_size, job.length)


@functools.cache
def cpu_trainer(recipe, **sizes):
    return train_lm.make_trainer(TINY, common.RECIPES[recipe], common.make_mesh("interpret", sizes))


@functools.cache
def cpu_step(recipe, backend, batch_size, **sizes):
    """The trainer's step on the first `batch_size` sequences of a batch, compiled once for all the tests."""
    trainer = cpu_trainer(recipe, **sizes)

    def shard(batch):
        return trainer.shard(jax.tree.map(lambda x: x[:batch_size], batch))

    with te.backend(backend):
        lowered = trainer.step.lower(trainer.abstract_state, shard(corpus_for(TINY).training_batch(0, 0)))
    # By default XLA skips some of the twins' roundings to bf16, which kernels cannot. Each such
    # difference flips FP8 roundings downstream, and the gradients end up several percent apart.
    compiled = lowered.compile({"xla_allow_excess_precision": False})
    return lambda state, batch: compiled(state, shard(batch))


@functools.cache
def initial_state(recipe):
    if recipe in ("rowwise", "block", "mxfp8"):
        return initial_state("current")
    return jax.tree.map(np.array, cpu_trainer(recipe, data=1).initial_state(0))


@functools.cache
def two_steps(recipe, backend="xla", batch_size=TINY.batch_size, **sizes):
    """Both losses, and Adam's momentum after the first step, which is a multiple of the gradient."""
    corpus, abstract = corpus_for(TINY), cpu_trainer(recipe, **sizes).abstract_state
    state = jax.tree.map(lambda x, like: jax.device_put(x.copy(), like.sharding), initial_state(recipe), abstract)
    state, first = cpu_step(recipe, backend, batch_size, **sizes)(state, corpus.training_batch(0, 0))
    momentum = [np.array(x) for x in jax.tree.leaves(optax.tree.get(state.optimizer, "mu"))]
    # The second loss only scores the first step's update, so the interpreter need not repeat its work.
    _, second = cpu_step(recipe, "xla", batch_size, **sizes)(state, corpus.training_batch(0, 1))
    return [float(first), float(second)], momentum


def assert_same_training(run, reference, gradient_error=BF16_STEP):
    (losses, momentum), (expected_losses, expected_momentum) = run, reference
    assert losses[1] < 0.95 * losses[0]
    np.testing.assert_allclose(losses, expected_losses, rtol=BF16_STEP / 2)  # The logits are rounded to bf16.
    errors = jax.tree.map(lambda x, y: float(np.linalg.norm(x - y) / np.linalg.norm(y)), momentum, expected_momentum)
    assert all(error < gradient_error for error in jax.tree.leaves(errors)), errors


@pytest.mark.parametrize("recipe", common.RECIPES)
@pytest.mark.exhaustive(unless="current|delayed|mxfp8")
def test_each_recipe_trains_in_its_own_way(recipe, quick_compiles):
    losses, _ = two_steps(recipe, **(EVERY_AXIS if recipe == "delayed" else {"data": 1}))  # Needed below anyway.
    assert losses[1] < 0.95 * losses[0]
    np.testing.assert_allclose(losses, two_steps("current", data=1)[0], rtol=BF16_STEP)
    assert (losses == two_steps("current", data=1)[0]) == (recipe == "current")


def test_the_scaling_state_changes_no_parameter_and_gets_no_moments(quick_compiles):
    delayed, current = initial_state("delayed"), initial_state("current")
    params = [x for path, x in jax.tree.leaves_with_path(delayed.params) if "scaling_state" not in str(path)]
    jax.tree.map(np.testing.assert_array_equal, params, jax.tree.leaves(current.params))
    assert len(jax.tree.leaves(optax.tree.get(delayed.optimizer, "nu"))) == len(params)


@pytest.mark.exhaustive
def test_four_devices_train_as_one_does(quick_compiles):
    # The scales are global, so all that differs is that each device rounds its share of a gradient to bf16.
    assert_same_training(two_steps("current", data=4), two_steps("current", data=1))


def test_a_data_by_fsdp_by_tensor_mesh_trains_as_one_device_does(quick_compiles):
    # Partial products are summed in another order, which flips some roundings in the next cast. A sum
    # that missed one of two devices would be off by a half or more. Delayed scaling's first step is current scaling.
    assert_same_training(two_steps("delayed", **EVERY_AXIS), two_steps("current", data=1), gradient_error=E5M2_STEP / 2)


@pytest.mark.parametrize("devices", [1, 4])
def test_the_interpreted_kernels_train_as_their_twins_do(devices, quick_compiles):
    # With a sequence on each device, both cases launch the same kernels, which are slow to trace.
    assert_same_training(*(two_steps("current", backend, devices, data=devices) for backend in ("interpret", "xla")))


@pytest.mark.offline
def test_every_quantized_matmul_norm_and_cast_of_a_step_compiles_to_a_pallas_kernel(quick_compiles):
    job = dataclasses.replace(TINY, length=128)  # Whole tiles, and few distinct shapes.
    mesh = compiler.gpu_mesh(AxisType.Explicit, data=4)
    trainer = train_lm.make_trainer(job, te.CurrentScaling(), mesh)
    batch = corpus_for(job).training_batch(0, 0)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=trainer.batch_sharding), batch)
    compiled = compiler.compile_for_gpu(trainer.step, trainer.abstract_state, batch, mesh=mesh)

    lines = [line for computation in traffic.computations(compiled).values() for line in computation]
    # A block has four quantized matmuls. Each has a weight, an input and an incoming gradient to cast.
    assert collections.Counter(re.sub(r"_\d+x\d+$", "", line.kernel) for line in lines if line.kernel) == {
        "te_matmul_fast": 4,
        "te_matmul_precise": 8,
        "te_amax": 4 + 1 + 3,  # The weights, attention's output, and the gradients that no activation produces.
        "te_cast_transpose": 4 + 1 + 3,
        "te_rms_norm_amax": 2,
        "te_rms_norm_cast_transpose": 2,
        "te_swiglu_amax": 1,
        "te_swiglu_cast_transpose": 1,
        "te_swiglu_backward_amax": 1,
        "te_swiglu_backward_cast_transpose": 1,
        "te_rms_norm": 1,  # Before the unquantized head.
        "te_rms_norm_backward": 3,
    }
    xla = [line for line in lines if not line.kernel and line.opcode not in ("get-tuple-element", "tuple", "bitcast")]
    assert [line.name for line in xla if any(x.dtype.startswith("f8") for x in line.inputs + line.outputs)] == []
    # That leaves cuDNN attention, forward and backward, and XLA the head's matmul with its two gradients.
    assert sum(line.kind == stand_in.TARGET for line in xla) == 2
    assert sum(line.kind.startswith("__cublas") or line.opcode == "dot" for line in xla) == 3


@pytest.mark.offline
@pytest.mark.parametrize("chip", ["hopper", "blackwell"])
@pytest.mark.exhaustive
def test_the_large_step_compiles_without_spills_and_fits_80_gb(chip):
    job, mesh = train_lm.SIZES["large"], compiler.gpu_mesh(AxisType.Explicit, chip, data=1)
    trainer = train_lm.make_trainer(job, te.CurrentScaling(), mesh)
    step = trainer.step, trainer.abstract_state, corpus_for(job).training_batch(0, 0)
    assert any("matmul" in kernel.name for kernel in compile_soundly(*step, chip=chip, mesh=mesh))
    assert traffic.peak_mib(compiler.compile_for_gpu(*step, mesh=mesh)) * traffic.MIB < 80e9


@pytest.mark.parametrize("chip", ["hopper", "blackwell"])
@pytest.mark.exhaustive
def test_on_its_real_text_the_script_lowers_its_loss_on_each_chips_kernels_as_on_xla(chip, tmp_path, capsys):
    def losses(*options):
        path = tmp_path / "curves.csv"
        train_lm.main(["--size", "tiny", "--steps", "8", "--only", "FP8", "--plot", str(path), *options])
        return [float(row["FP8"]) for row in csv.DictReader(path.read_text().splitlines())]

    interpreted = losses("--backend", "interpret", "--chip", chip)
    assert f"{chip.title()}'s kernels" in capsys.readouterr().out
    assert interpreted[-1] < 0.8 * interpreted[0]
    np.testing.assert_allclose(interpreted, losses("--backend", "xla"), rtol=BF16_STEP)


def test_a_batch_depends_only_on_the_seed_and_the_step():
    corpus = corpus_for(TINY)
    batch = corpus.training_batch(1, 2)
    assert not np.array_equal(batch.inputs, corpus.training_batch(1, 3).inputs)
    assert not np.array_equal(batch.inputs, corpus.training_batch(2, 2).inputs)
    np.testing.assert_array_equal(batch.inputs, corpus.training_batch(1, 2).inputs)
    np.testing.assert_array_equal(batch.inputs[:, 1:], batch.targets[:, :-1])


def test_every_held_out_byte_is_scored_once_and_never_trained_on():
    corpus = text.Corpus.split(bytes(range(250)), batch_size=2, length=5)
    scored = np.concatenate([batch.targets[batch.weights == 1] for batch in corpus.held_out_batches()])
    np.testing.assert_array_equal(scored, range(226, 250))
    assert max(corpus.training_batch(0, step).targets.max() for step in range(1000)) == 224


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


def refusal(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_lm.main(options.split())
    return capsys.readouterr().err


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


def test_without_matplotlib_the_curves_become_a_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    path = common.curves_path(tmp_path / "curves.png")
    assert "matplotlib is not installed" in capsys.readouterr().out
    common.save_curves(path, {"FP8": [3.0, 2.0], "bf16": [3.5, 2.5]}, "title")
    rows = list(csv.reader((tmp_path / "curves.csv").read_text().splitlines()))
    assert rows == [["step", "FP8", "bf16"], ["1", "3.0", "3.5"], ["2", "2.0", "2.5"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--text missing.txt", "cannot read --text missing.txt: No such file"),
        ("--text short.txt", "--text has 5 bytes, and sequences of 32 need at least 330"),
        ("--devices 3", "data=3 must divide the batch size of --size tiny, which is 4"),
        ("--mesh data=2,fsdp=4", "data=2 x fsdp=4 must divide the batch size"),
        ("--mesh tensor=4", "tensor=4 must divide the number of heads of --size tiny, which is 2"),
        ("--mesh data=2,model=2", "unknown axis 'model'; the axes are data, fsdp, tensor"),
        ("--mesh data=2,data=2", "axis 'data' is given twice"),
        ("--mesh fsdp=0", "axis 'fsdp' needs a size of 1 or more"),
        ("--mesh data=4,fsdp=4", "--mesh needs 16 devices, but JAX finds only 8"),
        ("--mesh fsdp=2 --devices 2", "--mesh or --devices, not both"),
        ("--save-every 2", "--save-every needs --checkpoint-dir"),
        ("--devices 16", "--devices is 16, but JAX finds only 8"),
        ("--backend xla --chip blackwell", "--chip needs --backend interpret"),
        ("--recipe nvfp4", "--recipe: invalid choice"),
        ("--steps 0", "--steps: must be from 1"),
        ("--plot missing/curves.png", "--plot must name a file in a writable folder"),
        ("--plot curves.doc", "--plot must end in .png"),
        pytest.param(
            "--backend pallas",
            "--backend pallas needs a Hopper or Blackwell GPU",
            marks=pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="needs a machine without a GPU"),
        ),
    ],
)
def test_a_bad_option_is_explained_before_any_training(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("hello")
    assert message in refusal(f"--size tiny --backend interpret {options}", capsys)
