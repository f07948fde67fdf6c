"""The main job: it trains alike on every back end and mesh, compiles to Pallas kernels, and is usable."""

import collections
import csv
import dataclasses
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import pallas_te as te
from examples import common, text, train_lm
from pallas_te.offline import compiler, traffic

ROOT = Path(__file__).parents[2]
TINY = train_lm.SIZES["tiny"]
BF16_STEP = 2.0**-7  # The relative gap between neighbouring values.


def corpus_for(job):
    return text.Corpus.split(text.read(None), job.batch_size, job.length)


def cpu_trainer(devices):
    mesh = Mesh(jax.devices("cpu")[:devices], (common.DATA_AXIS,), axis_types=(AxisType.Explicit,))
    return train_lm.make_trainer(TINY, te.CurrentScaling(), mesh), mesh


@functools.cache
def initial_state():
    return jax.tree.map(np.array, cpu_trainer(1)[0].initial_state(0))


@functools.cache
def two_steps(backend, devices):
    """Both losses, and Adam's momentum after the first step, which is a multiple of the gradient."""
    (trainer, mesh), corpus = cpu_trainer(devices), corpus_for(TINY)
    state = jax.device_put(jax.tree.map(np.copy, initial_state()), NamedSharding(mesh, jax.P()))
    # By default XLA skips some of the twins' roundings to bf16, which kernels cannot. Each such
    # difference flips FP8 roundings downstream, and the gradients end up several percent apart.
    step = jax.jit(trainer.step, compiler_options={"xla_allow_excess_precision": False})
    with te.backend(backend):
        state, first = step(state, trainer.shard(corpus.training_batch(0, 0)))
        momentum = jax.tree.map(np.array, optax.tree.get(state.optimizer, "mu"))
        _, second = step(state, trainer.shard(corpus.training_batch(0, 1)))
    return [float(first), float(second)], momentum


def assert_same_training(run, reference):
    (losses, momentum), (expected_losses, expected_momentum) = run, reference
    assert losses[1] < 0.95 * losses[0]
    np.testing.assert_allclose(losses, expected_losses, rtol=BF16_STEP / 2)  # The logits are rounded to bf16.
    errors = jax.tree.map(lambda x, y: float(np.linalg.norm(x - y) / np.linalg.norm(y)), momentum, expected_momentum)
    assert all(error < BF16_STEP for error in jax.tree.leaves(errors)), errors


def test_four_devices_train_as_one_does():
    # The scales are global, so all that differs is that each device rounds its share of a gradient to bf16.
    assert_same_training(two_steps("xla", 4), two_steps("xla", 1))


@pytest.mark.parametrize("devices", [1, 4])
def test_the_interpreted_kernels_train_as_their_twins_do(devices):
    assert_same_training(two_steps("interpret", devices), two_steps("xla", devices))


@pytest.mark.offline
def test_every_quantized_matmul_norm_and_cast_of_a_step_compiles_to_a_pallas_kernel():
    job = train_lm.SIZES["small"]
    job = dataclasses.replace(job, model=dataclasses.replace(job.model, layers=1))
    mesh = compiler.h100_mesh(AxisType.Explicit, data=4)
    trainer, split = train_lm.make_trainer(job, te.CurrentScaling(), mesh), NamedSharding(mesh, jax.P("data"))
    batch = corpus_for(job).training_batch(0, 0)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split), batch)
    compiled = compiler.compile_for_h100(trainer.step, jax.eval_shape(trainer.initial_state, 0), batch, mesh=mesh)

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
    # That leaves XLA the two matmuls of attention and the head's, each with two gradients.
    assert sum(line.kind.startswith("__cublas") or line.opcode == "dot" for line in xla) == 9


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


def test_the_script_trains_on_a_file_over_virtual_devices_and_saves_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "book.txt").write_text("All work and no play makes Jack a dull boy. " * 50)
    options = "--text book.txt --size tiny --steps 8 --devices 2"
    command = [sys.executable, ROOT / "examples/train_lm.py", *options.split()]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Back end: xla .* on 2 x cpu", done.stdout)
    fp8, bf16, ratio = map(float, re.search(r"FP8 (\S+), bf16 (\S+) .* ratio (\S+)", done.stdout).groups())
    assert fp8 != bf16
    assert max(fp8, bf16) < np.log(256) / 2
    assert ratio == pytest.approx(fp8 / bf16, abs=1e-3)
    assert (tmp_path / "train_lm.png").read_bytes().startswith(b"\x89PNG")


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
        ("--devices 3", "--devices must divide the batch of 4"),
        ("--devices 16", "--devices is 16, but JAX finds only 8"),
        ("--steps 0", "--steps: must be from 1"),
        ("--plot missing/curves.png", "--plot must name a file in a writable folder"),
        ("--plot curves.doc", "--plot must end in .png"),
        pytest.param(
            "--backend pallas",
            "--backend pallas needs a Hopper GPU",
            marks=pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="needs a machine without a GPU"),
        ),
    ],
)
def test_a_bad_option_is_explained_before_any_training(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("hello")
    with pytest.raises(SystemExit, match="2"):
        train_lm.main(["--size", "tiny", "--backend", "interpret", *options.split()])
    assert message in capsys.readouterr().err
