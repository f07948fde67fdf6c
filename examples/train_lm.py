"""Trains a byte-level Llama twice from the same seed and batches, in FP8 and in bf16, and compares the two."""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

if not __package__:  # Run as a script, it has this folder on the path instead of the one that holds it.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import jax
from jax.sharding import Mesh

import pallas_te as te
from examples.data import text
from examples.models import llama
from examples.support import checkpoints, common, layout, training
from examples.support.common import user_path

_SAVE_EVERY = 100


@dataclasses.dataclass(frozen=True)
class Job:
    """A model and how to train it. `batch_size` counts the sequences on all devices together."""

    model: llama.Config
    batch_size: int
    length: int
    steps: int
    learning_rate: float


SIZES = {
    "tiny": Job(llama.Config(layers=1, width=128, heads=2, mlp_width=128), 4, 32, steps=3, learning_rate=3e-3),
    "small": Job(llama.Config(layers=2, width=128, heads=2, mlp_width=384), 16, 64, steps=600, learning_rate=3e-3),
    "large": Job(llama.Config(layers=8, width=1024, heads=8, mlp_width=2816), 32, 256, steps=200, learning_rate=5e-4),
}


class Result(NamedTuple):
    """The training loss at each step, and the held-out loss at the end, in nats per byte."""

    losses: list[float]
    held_out: float


def make_trainer(job: Job, recipe: te.Recipe | None, mesh: Mesh) -> training.Trainer:
    """The job's model and optimizer on `mesh`."""
    optimizer = training.make_optimizer(job.learning_rate, job.steps, recipe)
    return training.Trainer(functools.partial(llama.Llama, job.model, recipe), optimizer, mesh)


def train(
    name: str,
    trainer: training.Trainer,
    job: Job,
    corpus: text.Corpus,
    seed: int,
    store: checkpoints.Store | None,
    save_every: int,
    scores_on_xla: bool = False,
) -> Result:
    """One run, on the back end of the enclosing `te.backend`.

    With a `store`, it starts from the last step saved there, and saves every `save_every` steps and at the end.
    """
    saved = store.restore(name, trainer.abstract_state) if store else None
    state, losses = saved or (trainer.initial_state(seed), [])
    if saved:
        print(f"{name}: resuming after step {len(losses)} of {job.steps}")
    with common.progress_bar() as bar:
        task = bar.add_task(name, total=job.steps, completed=len(losses), status="compiling")
        for step in range(len(losses), job.steps):
            state, loss = trainer.step(state, trainer.shard(corpus.training_batch(seed, step)))
            losses.append(float(loss))
            if store and (len(losses) % save_every == 0 or len(losses) == job.steps):
                store.save(name, state, losses)
            bar.update(task, advance=1, status=f"loss {losses[-1]:.3f}")
        with te.backend("xla") if scores_on_xla else contextlib.nullcontext():
            held_out = trainer.evaluate(state.params, corpus.held_out_batches()).loss
        bar.update(task, status=f"loss {losses[-1]:.3f}")
    if skipped := state.skipped_steps():
        print(f"{name}: {skipped} of {job.steps} steps had gradients that were not finite")
    return Result(losses, held_out)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--text",
        type=user_path,
        help="the file to learn (default: the language reference that ships with Python)",
    )
    add("--size", choices=SIZES, help="default: large on a GPU, else small; tiny suits --backend interpret")
    add("--steps", type=common.integer_from(1), help="default: depends on --size")
    add("--experts", type=common.integer_from(llama.TOP_K), default=0, help="make each MLP a mixture of this many")
    common.add_options(parser, plot="train_lm.png")
    add("--chip", choices=("hopper", "blackwell"), help="whose kernels --backend interpret runs (default: hopper's)")
    add("--mesh", type=layout.parse, help="such as data=2,fsdp=2,tensor=2 or expert=4; --devices N is short for data=N")
    add(
        "--checkpoint-dir",
        type=user_path,
        metavar="FOLDER",
        help="save both runs here, and resume them from here",
    )
    add("--save-every", type=common.integer_from(1), metavar="STEPS", help=f"default: {_SAVE_EVERY}")
    return parser


def _choose_job(options: argparse.Namespace, mesh: Mesh) -> Job:
    size = options.size or ("large" if common.is_gpu(mesh) else "small")
    job = SIZES[size]
    for axes, what, count in (
        (layout.BATCH_AXES, "batch size", job.batch_size),
        ((layout.FSDP_AXIS,), "width", job.model.width),
        ((layout.TENSOR_AXIS,), "number of heads", job.model.heads),
        ((layout.TENSOR_AXIS,), "MLP width", job.model.mlp_width),
        ((layout.TENSOR_AXIS,), "sequence length", job.length),
    ):
        layout.check_divides(mesh.shape, axes, f"the {what} of --size {size}", count)
    if layout.EXPERT_AXIS in mesh.shape and not options.experts:
        raise common.UsageError(f"the mesh's {layout.EXPERT_AXIS} axis needs --experts")
    layout.check_divides(mesh.shape, (layout.EXPERT_AXIS,), "--experts", options.experts)
    model = dataclasses.replace(job.model, experts=options.experts)
    return dataclasses.replace(job, model=model, steps=options.steps or job.steps)


def _settings(job: Job, content: bytes, seed: int, recipe: str) -> checkpoints.Settings:
    """What a resumed job must share with the saved one. The mesh and the back end may change."""
    settings = dataclasses.asdict(job)
    model = settings.pop("model")
    return model | settings | {"seed": seed, "recipe": recipe, "text_sha256": hashlib.sha256(content).hexdigest()}


def _describe(job: Job, corpus: text.Corpus, mesh: Mesh) -> str:
    state = make_trainer(job, None, mesh).abstract_state  # With no recipe, there is no scaling state to count.
    parameters = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    passes = job.steps * job.batch_size * job.length / len(corpus.train)
    experts = f" with {job.model.experts} experts" if job.model.experts else ""
    return (
        f"Mesh: {','.join(f'{axis}={size}' for axis, size in mesh.shape.items())}\n"
        f"Model: {job.model.layers} x {job.model.width} wide{experts}, {parameters:,} parameters\n"
        f"Text: {len(corpus.train):,} bytes to train on, {len(corpus.held_out):,} held out\n"
        f"Each run: {job.steps} steps of {job.batch_size} x {job.length} bytes, {passes:.2g} passes over the text"
    )


def _run(options: argparse.Namespace) -> None:
    if options.mesh and options.devices != 1:
        raise common.UsageError("give --mesh or --devices, not both: --devices N is short for --mesh data=N")
    if options.save_every and not options.checkpoint_dir:
        raise common.UsageError("--save-every needs --checkpoint-dir")
    if options.chip and options.backend != "interpret":
        raise common.UsageError("--chip needs --backend interpret: the other back ends go by the device")
    mesh = common.make_mesh(options.backend, options.mesh or options.devices)
    job, content = _choose_job(options, mesh), text.read(options.text)
    corpus = text.Corpus.split(content, job.batch_size, job.length)
    path = common.curves_path(options.plot)
    store, save_every = None, options.save_every or _SAVE_EVERY
    if options.checkpoint_dir:
        store = checkpoints.Store.open(options.checkpoint_dir, _settings(job, content, options.seed, options.recipe))

    print(f"Back end: {common.describe_backend(options.backend, mesh, options.chip)}")
    print(f"Runs: {common.describe_runs(options)}")
    print(_describe(job, corpus, mesh), flush=True)
    if is_interpreted := options.backend == "interpret":
        print(
            "The held-out text is scored on the xla back end: its hundreds of batches would take the interpreter long."
        )
    with te.backend(options.backend, chip=options.chip):
        results = {
            name: train(
                name, make_trainer(job, recipe, mesh), job, corpus, options.seed, store, save_every, is_interpreted
            )
            for name, recipe in common.runs(options).items()
        }

    held_out = ", ".join(f"{name} {result.held_out:.4f}" for name, result in results.items())
    summary = f"Held-out loss: {held_out} nats per byte"
    if not options.only:
        summary += f", ratio {results[common.quantized_run(options)].held_out / results['bf16'].held_out:.4f}"
    print(summary)
    common.save_curves(path, {name: result.losses for name, result in results.items()}, summary)
    print(f"Saved the loss curves to {path}")


def main(arguments: Sequence[str] | None = None) -> None:
    """The command line."""
    parser = _parser()
    try:
        _run(parser.parse_args(arguments))
    except common.UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
