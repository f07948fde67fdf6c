"""The main job: it trains alike on every back end and mesh, compiles to Pallas kernels, and explains bad options."""

import collections
import csv
import dataclasses
import functools
import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import pallas_te as te
from examples import train_lm
from examples.data import text
from examples.support import common
from pallas_te.offline import compiler, stand_in, traffic
from tests.support.kernels.compiled import compile_soundly
from tests.support.language_model import BF16_STEP, EVERY_AXIS, TINY, corpus_for, cpu_step, cpu_trainer, refusal

E5M2_STEP = 2.0**-2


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
@pytest.mark.exhaustive(unless="4")
def test_the_interpreted_kernels_train_as_their_twins_do(devices, quick_compiles):
    # With a sequence on each device, both cases launch the same kernels, which are slow to trace.
    assert_same_training(*(two_steps("current", backend, devices, data=devices) for backend in ("interpret", "xla")))


@pytest.mark.offline
@pytest.mark.exhaustive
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
        "te_rms_norm_backward": 1,
        "te_rms_norm_backward_add": 2,  # With the gradient along the residual stream.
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
        ("--mesh data=2,model=2", "unknown axis 'model'; the axes are data, fsdp, expert, tensor"),
        ("--mesh data=2,data=2", "axis 'data' is given twice"),
        ("--mesh fsdp=0", "axis 'fsdp' needs a size of 1 or more"),
        ("--mesh data=4,fsdp=4", "--mesh needs 16 devices, but JAX finds only 8"),
        ("--mesh fsdp=2 --devices 2", "--mesh or --devices, not both"),
        ("--save-every 2", "--save-every needs --checkpoint-dir"),
        ("--devices 16", "--devices is 16, but JAX finds only 8"),
        ("--backend xla --chip blackwell", "--chip needs --backend interpret"),
        ("--recipe fp6", "--recipe: invalid choice"),
        ("--only FP4", "--recipe current has no FP4 run: --only takes FP8 or bf16"),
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


@pytest.mark.parametrize("mesh", ["data=1", "fsdp=2,expert=2,tensor=2"])
@pytest.mark.exhaustive
def test_experts_train_on_a_mesh(mesh, tmp_path, capsys, quick_compiles):
    train_lm.main(f"--size tiny --steps 12 --experts 4 --only FP8 --mesh {mesh} --plot {tmp_path}/plot.png".split())
    output = capsys.readouterr().out
    assert "with 4 experts" in output
    assert float(re.search(r"Held-out loss: FP8 ([\d.]+)", output)[1]) < 4  # Guessing gives 5.5.


def test_the_expert_axis_has_to_divide_the_experts(capsys):
    assert "expert axis needs --experts" in refusal("--size tiny --mesh expert=2", capsys)
    assert "expert=2 must divide --experts, which is 3" in refusal("--size tiny --mesh expert=2 --experts 3", capsys)
