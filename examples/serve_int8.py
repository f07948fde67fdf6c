"""Trains a small language model in int8, freezes it, saves it, loads it back and serves it with no float kernels."""

import argparse
import dataclasses
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, it has this folder on the path instead of the one that holds it.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import pallas_te as te
from examples import train_lm
from examples.data import text
from examples.models import llama
from examples.support import common, layout
from examples.support.common import user_path
from pallas_te.ops import context

RECIPE = te.Int8()


def train(job: train_lm.Job, corpus: text.Corpus, mesh: Mesh, seed: int) -> Any:
    """The float parameters of a model that was trained in int8."""
    trainer = train_lm.make_trainer(job, RECIPE, mesh)
    state = trainer.initial_state(seed)
    with common.progress_bar() as bar:
        task = bar.add_task("int8", total=job.steps, status="compiling")
        for step in range(job.steps):
            state, loss = trainer.step(state, trainer.shard(corpus.training_batch(seed, step)))
            bar.update(task, advance=1, status=f"loss {float(loss):.3f}")
    return state.params


def describe_sizes(served: Any) -> str:
    """The bytes of the frozen kernels, and of the rest."""
    leaves = jax.tree.leaves(served, lambda node: isinstance(node, te.FrozenWeight))
    kernels = [leaf for leaf in leaves if isinstance(leaf, te.FrozenWeight)]
    held, whole = (sum(array.nbytes for array in jax.tree.leaves(tree)) for tree in (kernels, served))
    in_bf16 = 2 * sum(kernel.codes.size for kernel in kernels)
    return (
        f"Froze {len(kernels)} kernels: {held:,} bytes of codes and scales, "
        f"{held / in_bf16:.1%} of {in_bf16:,} in bf16\n"
        f"Left the embedding, the norms and the head as they are: {whole - held:,} bytes"
    )


def run(job: train_lm.Job, corpus: text.Corpus, mesh: Mesh, seed: int, folder: Path) -> None:
    """Goes from training to serving, by way of `folder`."""
    parameters = train(job, corpus, mesh, seed)
    batch = next(corpus.held_out_batches())
    with jax.set_mesh(mesh):
        # A server needs only the model's graph, which holds no arrays, and the folder.
        graph = nnx.graphdef(nnx.eval_shape(lambda: llama.Llama(job.model, RECIPE, nnx.Rngs(0))))
        tokens = jax.device_put(batch.inputs, layout.spec(layout.BATCH_AXES))

        @jax.jit
        def logits(parameters: Any, tokens: jax.Array) -> jax.Array:
            return nnx.merge(graph, parameters)(tokens)

        before = np.asarray(logits(parameters, tokens))
        te.save_frozen(folder, te.freeze(logits, parameters, tokens))
        del parameters
        served = te.load_frozen(folder)
        after = np.asarray(logits(served, tokens))

    print(describe_sizes(served))
    print(f"Served from the folder: {np.average(after.argmax(-1) == batch.targets, weights=batch.weights):.1%}", end="")
    print(" of the next bytes of a held-out batch are right")
    if before.tobytes() != after.tobytes():
        sys.exit(f"The frozen model's logits differ from the trained one's, by up to {np.abs(after - before).max()}")
    print(f"All {after.size:,} logits are equal to those before freezing, bit for bit")


def main(arguments: Sequence[str] | None = None) -> None:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--size", choices=train_lm.SIZES, default="small", help="of the model (default: %(default)s)")
    add("--steps", type=common.integer_from(1), default=100, help="default: %(default)s")
    add("--text", type=user_path, metavar="FILE", help="default: Python's language reference")
    add(
        "--save",
        type=user_path,
        metavar="FOLDER",
        help="a new folder for the frozen model (default: a temporary one)",
    )
    add("--backend", choices=context.BACKENDS, default="auto", help="default: pallas on Hopper or Blackwell, else xla")
    add("--devices", type=common.integer_from(1), default=1, help="for data parallelism (default: 1)")
    add("--seed", type=common.integer_from(0), default=0, help="for the parameters and the batches (default: 0)")
    options = parser.parse_args(arguments)
    job = dataclasses.replace(train_lm.SIZES[options.size], steps=options.steps)
    try:
        if (save := options.save) and save.exists() and (not save.is_dir() or any(save.iterdir())):
            raise common.UsageError(f"--save must name a new or empty folder, got {save}")
        mesh = common.make_mesh(options.backend, options.devices)
        layout.check_divides(mesh.shape, layout.BATCH_AXES, "the batch size", job.batch_size)
        corpus = text.Corpus.split(text.read(options.text), job.batch_size, job.length)
    except common.UsageError as error:
        parser.error(str(error))

    print(f"Back end: {common.describe_backend(options.backend, mesh)}", flush=True)
    with te.backend(options.backend), tempfile.TemporaryDirectory() as temporary:
        run(job, corpus, mesh, options.seed, save or Path(temporary))
    if save:
        print(f"Saved the frozen model to {save}")


if __name__ == "__main__":
    main()
