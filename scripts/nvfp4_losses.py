"""Trains the example's language model in bf16, in FP8, and in NVFP4 with each of its ingredients on and off."""

import argparse
import statistics

import pallas_te as te
from examples import train_lm
from examples.data import text
from examples.support import common

RECIPES = {
    "bf16": None,
    "FP8": te.CurrentScaling(),
    "NVFP4": te.NVFP4(),
    "four_over_six=True": te.NVFP4(four_over_six=True),
    "square_weights=False": te.NVFP4(square_weights=False),
    "hadamard=False": te.NVFP4(hadamard=False),
    "stochastic=False": te.NVFP4(stochastic=False),
}


def main() -> None:
    """Prints each recipe's held-out losses, in nats per byte."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--size", choices=train_lm.SIZES, default="small")
    options = parser.parse_args()
    mesh, job = common.make_mesh("auto", 1), train_lm.SIZES[options.size]
    corpus = text.Corpus.split(text.read(None), job.batch_size, job.length)
    for name in options.only:
        trainer = train_lm.make_trainer(job, RECIPES[name], mesh)
        losses = [train_lm.train(name, trainer, job, corpus, seed, None, 0).held_out for seed in options.seeds]
        print(f"{name}: {' '.join(f'{loss:.4f}' for loss in losses)}, mean {statistics.mean(losses):.4f}", flush=True)


if __name__ == "__main__":
    main()
