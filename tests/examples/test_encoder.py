"""The encoder learns, and trains alike on one device, on a mesh, and in several processes."""

import csv
import dataclasses
import functools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import pallas_te as te
from examples import train_encoder
from examples.data import sentences, text
from examples.models import encoder
from examples.support import launch

ROOT = Path(__file__).parents[2]
TINY = train_encoder.SIZES["tiny"]
LOSS_TOLERANCE = 2.0**-8  # Half a bf16 step: devices round their partial sums before adding them.


@functools.cache
def task():
    return sentences.word_order_task(text.read(None).decode(), TINY.length)


def cpu_mesh(devices, model_parallel=1):
    return train_encoder.make_mesh("interpret", devices, model_parallel)


@functools.cache
def initial_state():
    return jax.device_get(train_encoder.make_trainer(TINY, task(), None, cpu_mesh(1)).initial_state(0))


def fp8_run(job):
    """On one device: the trainer, its last state, and the losses. Runs share a start, which is slow to compile."""
    trainer = train_encoder.make_trainer(job, task(), te.CurrentScaling(), cpu_mesh(1))
    state = jax.tree.map(
        lambda x, to: jax.device_put(np.array(x), to.sharding), initial_state(), trainer.abstract_state
    )
    losses = []
    for step in range(job.steps):
        state, loss = trainer.step(state, trainer.shard(task().training_batch(0, step, job.batch_size)))
        losses.append(float(loss))
    return trainer, state, losses


def test_model_parallelism_splits_every_kernel_of_the_blocks():
    params = train_encoder.make_trainer(TINY, task(), te.CurrentScaling(), cpu_mesh(4, 2)).abstract_state.params
    kernels = [leaf for leaf in jax.tree.leaves(params["blocks"]) if leaf.ndim > 1]
    assert [leaf.size // np.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in kernels] == [2] * 4


def test_data_and_model_parallelism_in_two_processes_train_as_one_device_does(tmp_path, quick_compiles):
    options = "--size tiny --only FP8 --processes 2 --devices 2 --model-parallel 2 --plot losses.csv"
    command = [sys.executable, ROOT / "examples/train_encoder.py", *options.split()]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Mesh: 2 data x 2 model, in 2 process") == 1
    losses = [float(row["FP8"]) for row in csv.DictReader((tmp_path / "losses.csv").read_text().splitlines())]
    np.testing.assert_allclose(losses, fp8_run(TINY)[2], rtol=LOSS_TOLERANCE)
    assert re.search(r"Held-out accuracy: FP8 \d+\.\d+%", done.stdout)


@pytest.mark.exhaustive
def test_fp8_learns_word_order(quick_compiles):
    trainer, state, _ = fp8_run(dataclasses.replace(TINY, steps=150, learning_rate=1e-2))
    assert trainer.evaluate(state.params, task().held_out_batches(1024)).accuracy > 0.7


def test_padding_does_not_change_the_logits(quick_compiles):
    @jax.jit
    def logits(params, tokens):
        graph = nnx.graphdef(encoder.Encoder(TINY.model, task().vocabulary_size, 2, None, nnx.Rngs(0)))
        return nnx.merge(graph, params)(tokens)

    tokens = task().train.inputs[:8]
    with jax.set_mesh(cpu_mesh(1)):
        short, padded = (logits(initial_state().params, np.pad(tokens, ((0, 0), (0, n)))) for n in (0, 9))
    np.testing.assert_allclose(padded, short, atol=LOSS_TOLERANCE * np.abs(short).max())


def test_a_failed_worker_stops_the_others(capsys):
    worker = "import sys, time; sys.exit(3) if sys.argv[-1] == '1' else time.sleep(60)"
    start = time.monotonic()
    assert launch.run_workers([sys.executable, "-c", worker], processes=2, devices=1) == 1
    assert time.monotonic() - start < 30
    assert "Process 1 failed with status 3" in capsys.readouterr().err


def test_each_worker_gets_its_own_gpus(capfd):
    worker = "import os, sys; os.write(1, f'{sys.argv[-1]}:{os.environ[\"JAX_LOCAL_DEVICE_IDS\"]} '.encode())"
    assert launch.run_workers([sys.executable, "-c", worker], processes=2, devices=2) == 0
    assert sorted(capfd.readouterr().out.split()) == ["0:0,1", "1:2,3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model-parallel 2", "--model-parallel must divide --devices times --processes, 1, got 2"),
        ("--devices 4 --model-parallel 4", "must divide the model's 2 heads"),
        ("--processes 3", "must divide the batch of 128, got 3"),
        ("--process-id 0", "--coordinator and --process-id go together"),
        ("--coordinator 127.0.0.1 --process-id 0", "--coordinator must be HOST:PORT"),
        ("--held-out one.csv", "need --data"),
        ("--data missing.csv", "cannot read missing.csv: No such file"),
        ("--data one.csv", "needs at least two labels"),
        ("--data one.csv --held-out other.csv", "other.csv: line 2 has the label 'no'; change it to one of ['yes']"),
    ],
)
def test_a_bad_option_is_explained_before_any_training(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("one.csv").write_text("text,label\na,yes\nb,yes\n")
    Path("other.csv").write_text("text,label\na,no\n")
    with pytest.raises(SystemExit, match="2"):
        train_encoder.main(["--size", "tiny", *options.split()])
    assert message in capsys.readouterr().err
