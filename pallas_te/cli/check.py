"""Runs the kernels against their twins: on a Hopper or Blackwell GPU, or else in the interpreter."""

import argparse
import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from rich.console import Console

from pallas_te.cli import machine, terminal, workers
from pallas_te.cli.workers import Outcome
from pallas_te.harness import inputs, tolerances
from pallas_te.harness.cases import Case, Outputs, all_cases, essential_cases
from pallas_te.harness.errors import summarize
from pallas_te.kernels.target import INTERPRETERS, Target

_GPU_REPEATS = 10
_MOST_JOBS = 8  # On a GPU, each process takes a few GB for the largest cases.
_TIMEOUT = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="run every variant, not just the 70 or so that cover each family and preset"
    )
    parser.add_argument(
        "--only",
        action="append",
        metavar="PATTERN",
        help="run those of all the cases whose name contains this; * is a wildcard",
    )
    parser.add_argument(
        "--jobs",
        type=terminal.count,
        default=min(os.cpu_count() or 1, _MOST_JOBS),
        help="how many cases run at once, in processes of their own (default: %(default)s). "
        "0 runs them in this process, where a hang or a crash ends the run",
    )
    parser.add_argument(
        "--timeout",
        type=terminal.positive,
        default=_TIMEOUT,
        metavar="SECONDS",
        help="after which a case counts as hung (default: %(default)s)",
    )
    parser.add_argument(
        "--repeats",
        type=terminal.positive,
        help=f"sets of random inputs for each case, each run twice (default: {_GPU_REPEATS} on a GPU; "
        "in the interpreter, which detects races by itself, one set run once)",
    )
    parser.add_argument("--seed", type=terminal.positive, help="repeats the inputs of an earlier run")
    machine.add_chip_argument(parser, "check")


def run_case(case: Case, target: Target, rng: np.random.Generator, repeats: int, twice: bool = True) -> Outcome:
    """Runs `case` on `repeats` sets of inputs. An exception is an outcome like any other."""
    kernel = jax.jit(functools.partial(case.call, target))
    reference = case.reference or jax.jit(functools.partial(case.call, Target("xla")))
    accurate = _comparison(lambda name: case.tolerances.get(name, tolerances.Close()))
    identical = _comparison(lambda name: tolerances.exact)
    worst = 0.0
    try:
        for _ in range(repeats):
            arrays = inputs.draw(case.inputs, rng)
            got = jax.block_until_ready(kernel(*arrays))
            if twice and case.is_deterministic:
                used, name = identical(got, kernel(*arrays))
                if used:
                    return Outcome(math.inf, f"{name} changed between two runs on the same inputs: a race")
            want = reference(*arrays)
            if _shapes(got) != _shapes(want):
                return Outcome(math.inf, f"gave {_shapes(got)}, not {_shapes(want)}")
            used, name = accurate(got, want)
            if used > 1:
                by = f", by {used:.3g} times the allowance" if math.isfinite(used) else ""
                return Outcome(used, f"{name} differs from the reference{by}")
            worst = max(worst, used)
    except Exception as error:
        return Outcome(math.inf, summarize(error))
    return Outcome(worst)


def _shapes(outputs: Outputs) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in outputs.items()}


def _comparison(tolerance: Callable[[str], tolerances.Tolerance]) -> Callable[[Outputs, Outputs], tuple[float, str]]:
    """A function that finds the output that uses most of its allowance."""
    shares = jax.jit(lambda got, want: {name: tolerance(name)(got[name], want[name]) for name in want})
    return lambda got, want: max((float(share), name) for name, share in shares(got, want).items())


class Settings(NamedTuple):
    """All that a process needs to run a case by its name."""

    target: Target
    int8: bool
    seed: int
    repeats: int
    twice: bool


@functools.cache
def _cases_by_name(target: Target, int8: bool) -> dict[str, Case]:
    return {case.name: case for case in all_cases(target, int8)}


def run_named(settings: Settings, name: str) -> Outcome:
    """Runs one case, here or in a worker."""
    target, int8, seed, repeats, twice = settings
    machine.skip_cuda_without_gpu()
    is_interpreted = target.backend == "interpret"
    if not is_interpreted and machine.gpu() is None:
        return Outcome(math.inf, "its process found no GPU. If the GPU admits one process only, use --jobs 0")
    with jax.default_device(jax.local_devices(backend="cpu")[0]) if is_interpreted else contextlib.nullcontext():
        # A generator for each case, so that `--only` with `--seed` gives it the same inputs.
        rng = np.random.default_rng([seed, *name.encode()])
        return run_case(_cases_by_name(target, int8)[name], target, rng, repeats, twice)


def _run_all(
    settings: Settings, names: list[str], jobs: int, timeout: int, console: Console
) -> Iterator[workers.Ended]:
    def on_start(name: str) -> None:
        console.print(f"start {name}", style="dim", soft_wrap=True)

    run_one = functools.partial(run_named, settings)
    if jobs:
        return workers.run_apart(run_one, names, on_start, jobs, timeout)
    return workers.run_here(run_one, names, on_start)


def run(arguments: argparse.Namespace, console: Console) -> int:
    if arguments.jobs:  # By default the first process to start JAX takes three quarters of the GPU's memory.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    chip, gpu = machine.choose(arguments.chip, console)
    target = gpu or INTERPRETERS[chip]
    if not (int8 := machine.multiplies_int8(target)):
        console.print(machine.WITHOUT_INT8)
    every = all_cases(target, int8)
    cases = terminal.select(every, arguments.only) if arguments.all or arguments.only else essential_cases(target, int8)
    repeats, twice = arguments.repeats or (_GPU_REPEATS if gpu else 1), bool(gpu or arguments.repeats)
    seed = arguments.seed or int(np.random.default_rng().integers(1, 10**6))
    where = f"on {machine.describe()['device']}" if gpu else "in the interpreter, not on a GPU"
    if not gpu:
        console.print(
            f"JAX finds no {chip.title()} GPU here, so that chip's kernels run in the interpreter on the CPU, on small "
            "shapes. That checks their logic and looks for races. It says nothing about any hardware."
        )
    console.print(f"{machine.one_line()}; seed {seed}, {repeats} set(s) of inputs a case", soft_wrap=True)

    settings, names, failures = Settings(target, int8, seed, repeats, twice), [case.name for case in cases], {}
    ends = _run_all(settings, names, arguments.jobs, arguments.timeout, console)
    for count, (name, (used, problem), seconds) in enumerate(ends, 1):
        progress = f"[{count}/{len(names)}, {seconds:.1f} s]"
        if problem:
            failures[name] = problem
            console.print(f"FAIL  {name}: {problem} {progress}", style="bold red", soft_wrap=True)
        else:
            console.print(f"ok    {name}: {used:.0%} of the allowance {progress}", style="green", soft_wrap=True)

    console.print("", tolerances.explanation(chip), "", sep="\n")
    for name, problem in failures.items():
        console.print(f"{name}: {problem}", style="red", soft_wrap=True)
    if not (arguments.all or arguments.only):
        console.print(f"--all runs {len(every) - len(cases)} more variants.")
    if failures:
        console.print(f"FAILED: {len(failures)} of {len(cases)} cases, {where}.", style="bold red")
    else:
        console.print(f"PASSED: {len(cases)} of {len(cases)} cases, {where}.", style="bold green")
    return 1 if failures else 0
