"""Trains the example's language model in bf16, in FP8, and in NVFP4 with each of its ingredients on and off."""

import argparse
import dataclasses
import functools
import statistics
from typing import Any, NamedTuple

from flax import nnx

import pallas_te as te
from examples import train_lm
from examples.data import text
from examples.models import llama
from examples.support import common, training
from pallas_te import layers


class Run(NamedTuple):
    """A recipe for all but the `last_wide` layers, which stay in bf16."""

    recipe: te.Recipe | None
    last_wide: int = 0


RUNS = {
    "bf16": Run(None),
    "FP8": Run(te.CurrentScaling()),
    "NVFP4": Run(te.NVFP4()),
    "square_weights=False": Run(te.NVFP4(square_weights=False)),
    "hadamard=False": Run(te.NVFP4(hadamard=False)),
    "stochastic=False": Run(te.NVFP4(stochastic=False)),
    "four_over_six=True": Run(te.NVFP4(four_over_six=True)),
    "last layer in bf16": Run(te.NVFP4(), last_wide=1),
    "fprop in bf16": Run(dataclasses.replace(te.NVFP4(), forward=None)),
    "dgrad and wgrad in bf16": Run(dataclasses.replace(te.NVFP4(), dlhs=None, drhs=None)),
}


def _model(config: llama.Config, run: Run, rngs: nnx.Rngs) -> Any:
    model = llama.Llama(config, run.recipe, rngs)
    if not run.last_wide:
        return model
    rules = te.keep_wide("blocks/{}", config.layers, last=run.last_wide) | {"head": None}
    return layers.convert(model, run.recipe, rules=rules)


def _train(trainer: training.Trainer, job: train_lm.Job, corpus: text.Corpus, seed: int) -> training.TrainState:
    state = trainer.initial_state(seed)
    for step in range(job.steps):
        state, loss = trainer.step(state, trainer.shard(corpus.training_batch(seed, step)))
        loss.block_until_ready()
    return state


def main() -> None:
    """Prints each recipe's held-out losses, in nats per byte."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--size", choices=train_lm.SIZES, default="small")
    options = parser.parse_args()
    mesh, job = common.make_mesh("auto", 1), train_lm.SIZES[options.size]
    corpus = text.Corpus.split(text.read(None), job.batch_size, job.length)
    optimizer = training.make_optimizer(job.learning_rate, job.steps, None)
    for name in options.only:
        trainer = training.Trainer(functools.partial(_model, job.model, RUNS[name]), optimizer, mesh)
        trained = (_train(trainer, job, corpus, seed).params for seed in options.seeds)
        losses = [trainer.evaluate(params, corpus.held_out_batches()).loss for params in trained]
        print(f"{name}: {' '.join(f'{loss:.4f}' for loss in losses)}, mean {statistics.mean(losses):.4f}", flush=True)


if __name__ == "__main__":
    main()
