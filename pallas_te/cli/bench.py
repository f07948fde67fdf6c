"""Times a Llama layer, a training step and the kernels beside bf16 and Flax's FP8. Without a GPU, counts bytes."""

import argparse
import functools
import warnings

from rich.console import Console

from pallas_te.cli import counted, machine, results, terminal, timed
from pallas_te.cli.terminal import CommandError
from pallas_te.harness import timers, workloads
from pallas_te.harness.programs import Sizes
from pallas_te.offline import stand_in, topology

SIZES = Sizes()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="append",
        metavar="PATTERN",
        help="take the workloads whose name contains this; * is a wildcard",
    )
    parser.add_argument("--counts", action="store_true", help="count bytes even if there is a GPU to time")
    machine.add_chip_argument(parser, "time or count")
    results.add_argument(parser)


def run(arguments: argparse.Namespace, console: Console) -> int:
    chip, gpu = machine.choose(arguments.chip, console)
    gpu = None if arguments.counts else gpu
    if gpu is None and not topology.is_available():
        raise CommandError(
            f"there is no {chip.title()} GPU to time, and counting bytes instead needs JAX's CUDA compiler. Install "
            "pallas_te's 'offline' extra (Linux only): pip install '.[offline]' in its checkout. "
            "On a machine with such a GPU, install 'cuda12' or 'cuda13' so that JAX finds it."
        )
    target = gpu or machine.card(chip)
    if not (int8 := machine.multiplies_int8(target)):
        console.print(machine.WITHOUT_INT8)
    every = workloads.all_workloads(target, SIZES, int8)
    chosen = terminal.with_progress(terminal.select(every, arguments.only), console)

    if gpu:
        timer = timers.best_available()
        label, method = f"timed on {machine.describe()['device']}", timed.method(timer)
        rows, describe = timed.measure(chosen, timer), timed.describe
    else:
        label = "counted, not timed"
        method = f"compiled for {machine.a_card(chip)} and read from the compiled program; nothing ran. {stand_in.NOTE}"
        console.print(f"These are counts for {machine.a_card(chip)}, not timings. Timings need a {chip.title()} GPU.")
        rows = counted.measure(chosen, functools.partial(workloads.stack, target, SIZES), chip)
        describe = counted.describe
    found = results.Log(arguments.json, timed=bool(gpu), label=label, method=method, chip=chip)
    console.print(f"Method: {method.removesuffix('.')}.\n{machine.one_line()}\n", soft_wrap=True)
    with warnings.catch_warnings(action="ignore", category=stand_in.StandInWarning):  # The method has said it.
        for row in rows:
            found.add(row)
            name = f"{row['workload']}, {row['implementation']}"
            if "error" in row:
                console.print(f"FAILED: {name}: {row['error']}", style="red", soft_wrap=True)
            else:
                console.print(f"{name}: {describe(row)}", soft_wrap=True)
    found.finish()

    console.print()
    if gpu:
        timed.show(found.rows, label, console)
    else:
        counted.show(found.rows, label, SIZES.depth, console)
    if failures := sum("error" in row for row in found.rows):
        console.print(f"FAILED: {failures} of {len(found.rows)} rows, as named above.", style="bold red")
    return 1 if failures else 0
