"""Times every matmul configuration and cuBLASLt for your shapes, checks each result, and stores the winners."""

import argparse
import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console

from pallas_te.cli import check, machine, results, terminal, timed
from pallas_te.cli.terminal import CommandError
from pallas_te.harness import cases, timers, workloads
from pallas_te.harness.errors import summarize
from pallas_te.harness.recipes import RECIPES, lacks, products
from pallas_te.harness.variants import MatmulVariant
from pallas_te.kernels.matmul import config, tuning
from pallas_te.kernels.matmul.tuning import CUBLASLT, GemmChoice, GemmKey
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import WIDE_DTYPES


class Trial(NamedTuple):
    """One choice for one matmul: its time, or what was wrong with it."""

    choice: GemmChoice
    seconds: float = math.inf
    problem: str | None = None


class _Job(NamedTuple):
    name: str
    key: GemmKey


def _sizes(text: str) -> tuple[int, ...]:
    sizes = text.replace("x", ",").split(",")
    if len(sizes) != 3:
        raise argparse.ArgumentTypeError(f"must be TOKENS,INPUTS,OUTPUTS, such as 8192,4096,28672; got {text!r}")
    return tuple(terminal.positive(size.strip()) for size in sizes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "layers",
        nargs="*",
        type=_sizes,
        metavar="TOKENS,INPUTS,OUTPUTS",
        help="a dense layer's sizes on one device, after any gather (default: Llama-3-8B's at 8,192 tokens)",
    )
    parser.add_argument(
        "--recipe",
        choices=RECIPES,
        default="current",
        help="the layers' recipe (default: current, whose matmuls are also delayed's)",
    )
    dtypes = [dtype.name for dtype in WIDE_DTYPES]
    parser.add_argument("--dtype", choices=dtypes, default="bfloat16", help="the layers' compute dtype")
    parser.add_argument("--bias", action="store_true", help="the layers have a bias")
    parser.add_argument("--file", type=Path, help=f"where the winners go (default: {tuning.default_path()})")
    results.add_argument(parser)


def _name(key: GemmKey) -> str:
    name = f"{key.m}x{key.n}x{key.k} {MatmulVariant.of(key)} {key.out}"
    return f"{name} bias" if key.bias else name


def try_choice(target: Target, timer: timers.Timer, key: GemmKey, choice: GemmChoice) -> Trial:
    """Checks `choice` against a float32 product and, if it is right, times it."""
    rng, checked = np.random.default_rng(0), cases.matmul_case(key, choice, on_gpu=True, chip=target.chip)
    if problem := check.run_case(checked, target, rng, repeats=1).problem:
        return Trial(choice, problem=problem)
    try:
        program = workloads.Program(functools.partial(checked.call, target), checked.inputs)
        return Trial(choice, timed.time_program(program, timer, rng).seconds)
    except Exception as error:
        return Trial(choice, problem=summarize(error))


def run(arguments: argparse.Namespace, console: Console) -> int:
    device = machine.describe()["device"]
    if (target := machine.gpu()) is None:
        raise CommandError(f"this times kernels, so it needs a Hopper GPU or a Blackwell one, and found {device}.")
    if missing := lacks(RECIPES[arguments.recipe], target.chip, machine.multiplies_int8(target)):
        raise CommandError(
            f"--recipe {arguments.recipe} needs tensor cores with {missing}, which this {device} lacks. "
            "XLA emulates that recipe here, so there is nothing to tune."
        )
    path = (arguments.file or tuning.default_path()).expanduser()
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):  # Better now than minutes later.
        raise CommandError(f"cannot write {path}. Choose another place with --file.")
    llama = workloads.LLAMA_8B
    hidden, intermediate, qkv = llama.hidden, llama.intermediate, llama.qkv
    default = [
        (8192, *sizes)
        for sizes in ((hidden, qkv), (hidden, hidden), (hidden, 2 * intermediate), (intermediate, hidden))
    ]
    options = arguments.dtype, arguments.bias, RECIPES[arguments.recipe], target.chip
    found = (key for layer in arguments.layers or default for key in products(layer, *options))
    # The largest product first, since it has the most to gain if the run is cut short.
    by_size = sorted(dict.fromkeys(found), key=lambda key: -math.prod(key.problem))
    jobs = [_Job(_name(key), key) for key in by_size]

    timer, failures = timers.best_available(), []
    log = results.Log(arguments.json, timed=True, label=f"timed on {device}", method=timer.method, chip=target.chip)
    console.print(f"Method: {timer.method}.\n{machine.one_line()}\n", soft_wrap=True)
    table = terminal.table(f"Timed on {device}", ["M x N x K", "winner"], ["TFLOP/s", "over default", "over cuBLASLt"])
    for name, key in terminal.with_progress(jobs, console):
        choices: list[GemmChoice] = list(config.candidates(key.problem, target.sms, target.chip))
        if key.suits_cublaslt:
            choices.append(CUBLASLT)
        trials = {}
        for choice in choices:
            trials[choice] = try_choice(target, timer, key, choice)
            _tell(name, key, trials[choice], log, console)
        failures += [f"FAILED: {name}, {trial.choice}: {trial.problem}" for trial in trials.values() if trial.problem]
        best = min(trials.values(), key=lambda trial: trial.seconds)
        if best.problem:
            continue
        _store(path, device, key, best.choice, console)  # Now, so that an interrupted run keeps what it has.
        others = config.pick(key.problem, target.sms, target.chip), CUBLASLT
        ratios = (_ratio(best, trials.get(other)) for other in others)
        table.add_row(name, str(best.choice), f"{_rate(key, best):,.0f}", *ratios)

    log.finish()
    console.print(table)
    if table.row_count:
        use = "Later runs use it." if path == tuning.default_path() else "Pass it to pallas_te.backend as tuning_file."
        console.print(f"Stored {table.row_count} winners in {path}. {use}", soft_wrap=True)
    for failure in failures:
        console.print(failure, style="red", soft_wrap=True)
    return 1 if failures else 0


def _rate(key: GemmKey, trial: Trial) -> float:
    return 2 * math.prod(key.problem) / trial.seconds / 1e12


def _tell(name: str, key: GemmKey, trial: Trial, log: results.Log, console: Console) -> None:
    row: results.Row = {"workload": name, "implementation": str(trial.choice)}
    if trial.problem:
        row["error"] = trial.problem
    else:
        row |= {"seconds": trial.seconds, "rate": _rate(key, trial), "unit": "TFLOP/s"}
    log.add(row)
    console.print(f"{name}, {trial.choice}: {trial.problem or timed.describe(row)}", soft_wrap=True)


def _ratio(best: Trial, other: Trial | None) -> str:
    return "-" if other is None else "failed" if other.problem else f"{other.seconds / best.seconds:.2f}x"


def _store(path: Path, device: str, key: GemmKey, choice: GemmChoice, console: Console) -> None:
    try:
        backup = tuning.store(path, device, {key: choice})
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}.") from error
    if backup is not None:
        console.print(f"{path} was not a tuning file that this release reads. It is kept as {backup}.", soft_wrap=True)
