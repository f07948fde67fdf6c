"""Trains a sentence classifier twice from the same seed and batches, in FP8 and in bf16, and compares the two.

  one device       python examples/train_encoder.py
  data parallel    python examples/train_encoder.py --devices 4
  model parallel   python examples/train_encoder.py --devices 2 --model-parallel 2
  multi-process    python examples/train_encoder.py --processes 2

They combine, and all see the same batches. Without --data, the task is to tell the sentences
of the language reference that ships with Python from shuffles of their words.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

if not __package__:  # Run as a script, it has this folder on the path instead of the one that holds it.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import jax
import rich
from jax.sharding import AxisType, Mesh

import pallas_te as te
from examples.data import labelled, sentences, text
from examples.models import encoder
from examples.support import common, launch, training
from examples.support.common import user_path
from examples.support.layout import TENSOR_AXIS
from pallas_te.ops.context import BackendName


@dataclasses.dataclass(frozen=True)
class Job:
    """A model and how to train it. `batch_size` counts the sentences on all devices together."""

    model: encoder.Config
    batch_size: int
    length: int
    steps: int
    learning_rate: float


SIZES = {
    "tiny": Job(encoder.Config(layers=1, width=32, heads=2, mlp_width=64), 128, 12, steps=5, learning_rate=3e-3),
    "small": Job(encoder.Config(layers=2, width=64, heads=4, mlp_width=128), 64, 24, steps=500, learning_rate=6e-3),
    "large": Job(encoder.Config(layers=4, width=512, heads=8, mlp_width=2048), 256, 64, steps=600, learning_rate=5e-4),
}


class Result(NamedTuple):
    """The training loss at each step, and the held-out accuracy at the end."""

    losses: list[float]
    accuracy: float


def make_mesh(backend: BackendName, devices: int, model_parallel: int) -> Mesh:
    """A (data, tensor) mesh. Neighbouring devices, which have the fastest links, share a copy of the model."""
    grid = common.make_mesh(backend, devices).devices.reshape(-1, model_parallel)
    return Mesh(grid, (common.DATA_AXIS, TENSOR_AXIS), axis_types=(AxisType.Explicit,) * 2)


def make_trainer(job: Job, task: sentences.Task, recipe: te.Recipe | None, mesh: Mesh) -> training.Trainer:
    """The job's model and optimizer on `mesh`."""
    model = functools.partial(encoder.Encoder, job.model, task.vocabulary_size, len(task.classes), recipe)
    return training.Trainer(model, training.make_optimizer(job.learning_rate, job.steps, recipe), mesh)


def train(name: str, recipe: te.Recipe | None, job: Job, task: sentences.Task, mesh: Mesh, seed: int) -> Result:
    """One run, on the back end of the enclosing `te.backend`."""
    losses: list[float] = []
    with common.progress_bar() as bar:
        progress = bar.add_task(name, total=job.steps, status="compiling")
        trainer = make_trainer(job, task, recipe, mesh)
        state = trainer.initial_state(seed)
        for step in range(job.steps):
            state, loss = trainer.step(state, trainer.shard(task.training_batch(seed, step, job.batch_size)))
            losses.append(float(loss))
            bar.update(progress, advance=1, status=f"loss {losses[-1]:.3f}")
        accuracy = trainer.evaluate(state.params, task.held_out_batches(job.batch_size)).accuracy
    if skipped := state.skipped_steps():
        print(f"{name}: {skipped} of {job.steps} steps had gradients that were not finite")
    return Result(losses, accuracy)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, positive = parser.add_argument, common.integer_from(1)
    add("--size", choices=SIZES, default="small", help="default: small; large suits a GPU, tiny --backend interpret")
    add("--steps", type=positive, help="default: depends on --size")
    add("--length", type=common.integer_from(8), help="the most tokens in a sentence (default: depends on --size)")
    common.add_options(parser, plot="train_encoder.png")
    add("--model-parallel", type=positive, default=1, help="how many devices share a copy of the model (default: 1)")
    launch.add_options(parser)
    add = parser.add_argument_group("your own sentences").add_argument
    add(
        "--data",
        type=user_path,
        help="a TSV or CSV: GLUE's CoLA layout, or text and label columns under a header",
    )
    add("--held-out", type=user_path, help="a second such file to score (default: a fifth of --data)")
    add("--text-column", help="its name in the header or, in a file without one, its number from 1")
    add("--label-column", help="likewise")
    add("--labels", nargs="+", default=(), help="the valid labels (default: any that --data has more than once)")
    return parser


def _choose_job(options: argparse.Namespace) -> Job:
    job, devices, model = SIZES[options.size], options.devices * options.processes, options.model_parallel
    if devices % model:
        raise common.UsageError(f"--model-parallel must divide --devices times --processes, {devices}, got {model}")
    if job.model.heads % model:
        raise common.UsageError(f"--model-parallel must divide the model's {job.model.heads} heads, got {model}")
    if job.batch_size % (devices // model):
        raise common.UsageError(
            f"--devices times --processes over --model-parallel must divide the batch of {job.batch_size}, "
            f"got {devices // model}"
        )
    return dataclasses.replace(job, steps=options.steps or job.steps, length=options.length or job.length)


def _load_task(options: argparse.Namespace, length: int) -> sentences.Task:
    columns = options.text_column, options.label_column
    if options.data is None:
        if options.held_out or options.labels or any(columns):
            raise common.UsageError("--held-out, --text-column, --label-column and --labels need --data")
        return sentences.word_order_task(text.read(None).decode(), length)
    rows = labelled.read(options.data, *columns, options.labels)
    labels = options.labels or sorted({row.label for row in rows})
    held_out = labelled.read(options.held_out, *columns, labels) if options.held_out else None
    return sentences.labelled_task(rows, held_out, length)


def _describe(job: Job, task: sentences.Task, mesh: Mesh) -> str:
    data, model = mesh.devices.shape
    full = (task.train.inputs[:, -1] != sentences.PADDING).mean()
    return (
        f"Mesh: {data} data x {model} model, in {jax.process_count()} process(es)\n"
        f"Classes: {', '.join(task.classes)}; a constant answer scores {task.majority_accuracy():.2%}\n"
        f"Sentences: {len(task.train.inputs):,} to train on ({full:.0%} fill or overrun --length {job.length}), "
        f"{len(task.held_out.inputs):,} held out\n"
        f"Each run: {job.steps} steps of {job.batch_size} sentences, model {job.model.layers} x {job.model.width} wide"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """The command line."""
    parser, arguments = _parser(), sys.argv[1:] if arguments is None else arguments
    options = parser.parse_args(arguments)
    try:
        launch.check_options(options)
        job = _choose_job(options)
        task = _load_task(options, job.length)
        path = None if options.process_id else common.curves_path(options.plot)
        if options.coordinator:
            launch.join(options)
        elif options.processes > 1:
            command = [sys.executable, __file__, *arguments, f"--plot={path}"]
            sys.exit(launch.run_workers(command, options.processes, options.devices))
        mesh = make_mesh(options.backend, options.devices * options.processes, options.model_parallel)
    except (common.UsageError, labelled.FormatError) as error:
        parser.error(str(error))

    if path:  # Only the first process reports.
        print(f"Back end: {common.describe_backend(options.backend, mesh)}")
        print(f"Runs: {common.describe_runs(options)}")
        print(_describe(job, task, mesh), flush=True)
    else:
        rich.get_console().quiet = True
    with te.backend(options.backend):
        runs = common.runs(options)
        results = {name: train(name, recipe, job, task, mesh, options.seed) for name, recipe in runs.items()}
    if path:
        summary = "Held-out accuracy: " + ", ".join(f"{name} {run.accuracy:.2%}" for name, run in results.items())
        print(summary)
        common.save_curves(path, {name: run.losses for name, run in results.items()}, summary)
        print(f"Saved the loss curves to {path}")


if __name__ == "__main__":
    main()
