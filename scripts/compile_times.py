"""Compiles what `make gpu` runs, without a GPU, and prints how long each stage's programs took on one process."""

import argparse
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import AxisType

import pallas_te as te
from examples import train_lm
from examples.data import text
from pallas_te.cli import machine
from pallas_te.harness import cases, inputs, workloads
from pallas_te.kernels.target import CARDS, Target
from pallas_te.offline import compile_for_gpu, gpu_mesh, stand_in

type Compiles = Iterator[Callable[[], Any]]


def _check(target: Target) -> Compiles:
    """Each case's kernel and its reference."""

    def compile_case(case: cases.Case) -> None:
        reference = case.reference or functools.partial(case.call, Target("xla"))
        for function in (functools.partial(case.call, target), reference):
            compile_for_gpu(function, *inputs.abstract(case.inputs), chip=target.chip)

    return (functools.partial(compile_case, case) for case in cases.essential_cases(target))


def _bench(target: Target) -> Compiles:
    layer, step, *_ = workloads.all_workloads(target, workloads.Sizes())
    for program in (*layer.programs.values(), *step.programs.values()):
        yield functools.partial(compile_for_gpu, program.function, *inputs.abstract(program.inputs), chip=target.chip)


def _train(target: Target) -> Compiles:
    job, mesh = train_lm.SIZES["large"], gpu_mesh(AxisType.Explicit, target.chip, data=1)
    batch = text.Corpus.split(text.read(None), job.batch_size, job.length).training_batch(0, 0)
    for recipe in (te.CurrentScaling(), None):
        trainer = train_lm.make_trainer(job, recipe, mesh)
        yield functools.partial(compile_for_gpu, trainer.step, trainer.abstract_state, batch, mesh=mesh)


def main() -> None:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=CARDS, default="hopper")
    target = machine.card(parser.parse_args().chip)
    jax.config.update("jax_platforms", "cpu")
    warnings.simplefilter("ignore", stand_in.StandInWarning)
    print(f"{machine.one_line()}\n{stand_in.NOTE}")
    for stage, compiles in (("check", _check), ("bench", _bench), ("train", _train)):
        seconds = []
        for compile_one in compiles(target):
            started = time.monotonic()
            compile_one()
            seconds.append(time.monotonic() - started)
        print(f"{stage}: {len(seconds)} programs in {sum(seconds):.0f} s, the longest {max(seconds):.0f} s", flush=True)


if __name__ == "__main__":
    main()
