"""The tiny language model's job, trainer and compiled step."""

import dataclasses
import functools
from pathlib import Path

import jax
import pytest

import pallas_te as te
from examples import train_lm
from examples.data import text
from examples.support import common

ROOT = Path(__file__).parents[2]
TINY = dataclasses.replace(train_lm.SIZES["tiny"], steps=8)
EVERY_AXIS = {"data": 2, "fsdp": 2, "tensor": 2}
BF16_STEP = 2.0**-7  # The relative gap between neighbouring values.


def corpus_for(job):
    return text.Corpus.split(text.read(None), job.batch_size, job.length)


@functools.cache
def cpu_trainer(recipe, **sizes):
    return train_lm.make_trainer(TINY, common.RECIPES[recipe], common.make_mesh("interpret", sizes))


@functools.cache
def cpu_step(recipe, backend, batch_size, **sizes):
    """The trainer's step on the first `batch_size` sequences of a batch, compiled once for all the tests."""
    trainer = cpu_trainer(recipe, **sizes)

    def shard(batch):
        return trainer.shard(jax.tree.map(lambda x: x[:batch_size], batch))

    with te.backend(backend):
        lowered = trainer.step.lower(trainer.abstract_state, shard(corpus_for(TINY).training_batch(0, 0)))
    # By default XLA skips some of the twins' roundings to bf16, which kernels cannot. Each such
    # difference flips FP8 roundings downstream, and the gradients end up several percent apart.
    compiled = lowered.compile({"xla_allow_excess_precision": False})
    return lambda state, batch: compiled(state, shard(batch))


def refusal(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_lm.main(options.split())
    return capsys.readouterr().err
