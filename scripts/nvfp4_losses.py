"""Trains the example's language model in bf16, in FP8, and in NVFP4 with each of its ingredients on and off."""

import argparse
import statistics

import pallas_te as te
from examples import train_lm
from examples.data import text
from examples.support import common, training

RECIPES = {
    "bf16": None,
    "FP8": te.CurrentScaling(),
    "NVFP4": te.NVFP4(),
    "four_over_six=True": te.NVFP4(four_over_six=True),
    "square_weights=False": te.NVFP4(square_weights=False),
    "both of those": te.NVFP4(four_over_six=True, square_weights=False),
    "hadamard=False": te.NVFP4(hadamard=False),
    "stochastic=False": te.NVFP4(stochastic=False),
}


def _train(trainer: training.Trainer, job: train_lm.Job, corpus: text.Corpus, seed: int) -> training.TrainState:
    state = trainer.initial_state(seed)
    for step in range(job.steps):
        state, loss = trainer.step(state, trainer.shard(corpus.training_batch(seed, step)))
        loss.block_until_ready()
    return state


def main() -> None:
    """Prints each recipe's held-out losses, in nats per byte."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--size", choices=train_lm.SIZES, default="small")
    options = parser.parse_args()
    mesh, job = common.make_mesh("auto", 1), train_lm.SIZES[options.size]
    corpus = text.Corpus.split(text.read(None), job.batch_size, job.length)
    wide = train_lm.make_trainer(job, None, mesh)
    for name in options.only:
        trainer = train_lm.make_trainer(job, RECIPES[name], mesh)
        trained = [_train(trainer, job, corpus, seed).params for seed in options.seeds]
        for label, scorer in {"as trained": trainer, "in bf16": wide}.items():
            losses = [scorer.evaluate(params, corpus.held_out_batches()).loss for params in trained]
            each = " ".join(f"{loss:.4f}" for loss in losses)
            print(f"{name}, scored {label}: {each}, mean {statistics.mean(losses):.4f}", flush=True)


if __name__ == "__main__":
    main()
