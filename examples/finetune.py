"""Loads a Llama-family or Granite MoE model from Hugging Face, prints its loss under each recipe, and fine-tunes it."""

import argparse
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, it has this folder on the path instead of the one that holds it.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import jax
import numpy as np
import optax
from jax.sharding import Mesh

import pallas_te as te
from examples.data import text
from examples.models import pretrained, pretrained_files
from examples.models.pretrained_config import Config
from examples.models.pretrained_files import Checkpoint
from examples.support import common, layout, training
from examples.support.common import user_path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT_PARTS = 10


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A tokenized text. Every sequence gets the tokens `start` in front, which are never targets."""

    corpus: text.Corpus
    start: np.ndarray

    @classmethod
    def split(cls, checkpoint: Checkpoint, content: bytes, batch_size: int, length: int, scored: int) -> "Tokens":
        """Holds out the end of the text, for `scored` targets or a tenth of the text if that is less."""
        try:
            start, tokens = checkpoint.tokenize(content.decode())
        except UnicodeDecodeError as error:
            raise common.UsageError(f"--text must be UTF-8, and byte {error.start} is not") from error
        if not len(start) < length <= checkpoint.config.longest:
            raise common.UsageError(
                f"--length must be from {len(start) + 1} to {checkpoint.config.longest} for this model, got {length}"
            )
        if len(tokens) < (needed := _HELD_OUT_PARTS * (length + 1)):
            raise common.UsageError(f"--text has {len(tokens)} tokens, and --length {length} needs at least {needed}")
        held_out = min(len(tokens) // _HELD_OUT_PARTS, scored + 1)
        return cls(text.Corpus(tokens[:-held_out], tokens[-held_out:], batch_size, length - len(start)), start)

    def training_batch(self, seed: int, step: int) -> training.Batch:
        """Random sequences, which depend on nothing but `seed` and `step`."""
        return self._started(self.corpus.training_batch(seed, step))

    def held_out_batches(self) -> Iterator[training.Batch]:
        """Batches in which every held-out token but the first is a target exactly once."""
        return map(self._started, self.corpus.held_out_batches())

    def _started(self, batch: training.Batch) -> training.Batch:
        inputs, targets, weights = (np.pad(part, ((0, 0), (len(self.start), 0))) for part in batch)
        inputs[:, : len(self.start)] = self.start
        return training.Batch(inputs, targets, weights)


def make_trainer(
    config: Config, recipe: te.Recipe | None, optimizer: optax.GradientTransformation, mesh: Mesh
) -> training.Trainer:
    """The model and `optimizer` on `mesh`."""
    return training.Trainer(functools.partial(pretrained.Llama, config, recipe), optimizer, mesh)


def held_out_loss(config: Config, params: Any, recipe: te.Recipe | None, tokens: Tokens, mesh: Mesh) -> float:
    """The loss of `params`, in nats per token."""
    trainer = make_trainer(config, recipe, optax.identity(), mesh)
    return trainer.evaluate(trainer.initial_state(0, params).params, tokens.held_out_batches()).loss


def train(
    name: str, trainer: training.Trainer, params: Any, tokens: Tokens, steps: int, seed: int
) -> tuple[Any, list[float]]:
    """One run from `params`. Returns the parameters at its end, and the loss at each step."""
    state, losses = trainer.initial_state(seed, params), []
    with common.progress_bar() as bar:
        task = bar.add_task(name, total=steps, status="compiling")
        for step in range(steps):
            state, loss = trainer.step(state, trainer.shard(tokens.training_batch(seed, step)))
            losses.append(float(loss))
            bar.update(task, advance=1, status=f"loss {losses[-1]:.3f}")
    if skipped := state.skipped_steps():
        print(f"{name}: {skipped} of {steps} steps had gradients that were not finite")
    return state.params, losses


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, common.integer_from(1)
    add("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub (default: %(default)s)")
    add(
        "--text",
        type=user_path,
        help="the file to learn (default: the language reference that ships with Python)",
    )
    add("--steps", type=common.integer_from(0), default=20, help="0 only prints the losses (default: %(default)s)")
    add("--learning-rate", type=_rate, default=1e-4, help="at its peak (default: %(default)s)")
    add("--batch-size", type=count, default=2, help="sequences on all devices together (default: %(default)s)")
    add("--length", type=count, default=256, help="tokens in a sequence (default: %(default)s)")
    add("--held-out", type=count, default=2048, metavar="TOKENS", help="scored at the text's end (default: 2048)")
    add(
        "--save",
        type=user_path,
        metavar="FOLDER",
        help="write the FP8 run's model, or that of --only, for --model",
    )
    common.add_options(parser, plot="finetune.png")
    return parser


def _compare_recipes(config: Config, params: Any, tokens: Tokens, mesh: Mesh) -> None:
    print("Held-out loss as loaded, in nats per token:", flush=True)
    baseline = held_out_loss(config, params, None, tokens, mesh)
    print(f"  {'bf16':<8} {baseline:.4f}", flush=True)
    for name, recipe in common.RECIPES.items():
        loss = held_out_loss(config, params, recipe, tokens, mesh)
        note = "  (no history yet, so it scales as current does)" if recipe.history else ""
        print(f"  {name:<8} {loss:.4f}  {loss / baseline - 1:+.2%}{note}", flush=True)


def _fine_tune(options: argparse.Namespace, checkpoint: Checkpoint, params: Any, tokens: Tokens, mesh: Mesh) -> None:
    curves, held_out = {}, []
    for name, recipe in common.runs(options).items():
        # Decay would pull the weights towards zero, and not towards what they have learnt.
        optimizer = training.make_optimizer(options.learning_rate, options.steps, recipe, weight_decay=0.0)
        trainer = make_trainer(checkpoint.config, recipe, optimizer, mesh)
        tuned, curves[name] = train(name, trainer, params, tokens, options.steps, options.seed)
        held_out.append(f"{name} {trainer.evaluate(tuned, tokens.held_out_batches()).loss:.4f}")
        if options.save and name == (options.only or "FP8"):
            checkpoint.save(pretrained.to_weights(checkpoint.config, jax.device_get(tuned)), options.save)
            print(f"Saved the {name} run's model to {options.save}")
        del tuned  # The next run needs the room.
    summary = f"Held-out loss: {', '.join(held_out)} nats per token"
    print(summary)
    common.save_curves(options.plot, curves, summary)
    print(f"Saved the loss curves to {options.plot}")


def _run(options: argparse.Namespace) -> None:
    if options.save and not options.steps:
        raise common.UsageError("--save needs --steps of 1 or more")
    mesh = common.make_mesh(options.backend, options.devices)
    layout.check_divides(mesh.shape, layout.BATCH_AXES, "--batch-size", options.batch_size)
    content = text.read(options.text)
    if options.steps:
        options.plot = common.curves_path(options.plot)
    if options.save:
        pretrained_files.claim(options.save)
    checkpoint = Checkpoint.open(options.model)
    config = checkpoint.config
    tokens = Tokens.split(checkpoint, content, options.batch_size, options.length, options.held_out)
    params = pretrained.from_weights(config, checkpoint.read())

    print(f"Back end: {common.describe_backend(options.backend, mesh)}")
    print(f"Model: {config.layers} x {config.width} wide, {sum(p.size for p in jax.tree.leaves(params)):,} parameters")
    print(f"Text: {len(tokens.corpus.train):,} tokens to train on, {len(tokens.corpus.held_out) - 1:,} to score")
    with te.backend(options.backend):
        _compare_recipes(config, params, tokens, mesh)
        if options.steps:
            print(f"Runs: {common.describe_runs(options)}")
            print(f"Each run: {options.steps} steps of {options.batch_size} x {options.length} tokens", flush=True)
            _fine_tune(options, checkpoint, params, tokens, mesh)


def main(arguments: Sequence[str] | None = None) -> None:
    """The command line."""
    parser = _parser()
    try:
        _run(parser.parse_args(arguments))
    except common.UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
