"""Checks and times each way to run your matmuls and the passes after them, and stores the winners."""

import argparse
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console

from pallas_te.cli import check, machine, results, terminal, timed
from pallas_te.cli.terminal import CommandError
from pallas_te.harness import cases, grouped, inputs, timers
from pallas_te.harness.cases import Case
from pallas_te.harness.cases.epilogues import epilogue_case
from pallas_te.harness.epilogues import EpilogueVariant, of_an_mlp
from pallas_te.harness.errors import summarize
from pallas_te.harness.programs import LLAMA_8B, NOT_FUSED, Program
from pallas_te.harness.recipes import RECIPES, lacks, products
from pallas_te.harness.variants import MatmulVariant
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.matmul import config, fused, tuning
from pallas_te.kernels.matmul.tuning import CUBLASLT, EpilogueKey, GemmChoice, GemmKey
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import WIDE_DTYPES
from pallas_te.numerics.formulas import ACTIVATIONS, Activation

_FUSIONS = {True: "fused", False: NOT_FUSED}


class Trial(NamedTuple):
    """One choice for a matmul or an epilogue: its time, or what was wrong with it."""

    choice: Any
    seconds: float = math.inf
    problem: str | None = None


class _Job(NamedTuple):
    name: str
    key: GemmKey


class _EpilogueJob(NamedTuple):
    variant: EpilogueVariant
    sizes: tuple[int, int, int]
    value: Expression
    key: EpilogueKey

    @property
    def name(self) -> str:
        return f"{_name(self.key.gemm)} then {self.variant.then.name}"


def _sizes(text: str) -> tuple[int, ...]:
    sizes = text.replace("x", ",").split(",")
    if len(sizes) != 3:
        raise argparse.ArgumentTypeError(
            f"must be TOKENS,INPUTS,OUTPUTS or an MLP's three sizes, such as 8192,4096,28672; got {text!r}"
        )
    return tuple(terminal.positive(size.strip()) for size in sizes)


def _grouped_sizes(text: str) -> tuple[int, ...]:
    sizes = text.replace("x", ",").split(",")
    if len(sizes) != 4:
        raise argparse.ArgumentTypeError(f"must be ROWS,GROUPS,INPUTS,OUTPUTS, such as 32768,8,7168,2048; got {text!r}")
    return tuple(terminal.positive(size.strip()) for size in sizes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "layers",
        nargs="*",
        type=_sizes,
        metavar="TOKENS,INPUTS,OUTPUTS",
        help="a dense layer's sizes on one device, after any gather (default: a Llama-3-8B layer's)",
    )
    parser.add_argument(
        "--mlp",
        action="append",
        type=_sizes,
        metavar="TOKENS,HIDDEN,INTERMEDIATE",
        help="an MLP's sizes: tunes its two dense layers, and whether to fuse each pass into the matmul before it",
    )
    parser.add_argument(
        "--grouped",
        action="append",
        type=_grouped_sizes,
        metavar="ROWS,GROUPS,INPUTS,OUTPUTS",
        help="the sizes of a ragged_dot, or of one of a mixture of experts' two products, on one device",
    )
    parser.add_argument("--activation", choices=ACTIVATIONS, default="swiglu", help="the MLPs' (default: swiglu)")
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
    if key.ragged:
        return f"{name}, ragged {key.ragged} in {key.groups} groups"
    return f"{name} bias" if key.bias else name


def try_choice(target: Target, timer: timers.Timer, key: GemmKey, choice: GemmChoice) -> Trial:
    """Checks `choice` against a float32 product and, if it is right, times it."""
    if key.ragged:
        assert isinstance(choice, config.MatmulConfig)
        case = cases.grouped.matmul_case(key, choice, grouped.Split.typical(key), on_gpu=True, chip=target.chip)
        return _try_case(target, timer, case, choice)
    return _try_case(target, timer, cases.matmul_case(key, choice, on_gpu=True, chip=target.chip), choice)


def try_fusion(target: Target, timer: timers.Timer, job: _EpilogueJob, is_fused: bool) -> Trial:
    """The same for a matmul and the pass after it. `target` has the matmul's own winner."""
    wanted = dataclasses.replace(target, tuned=target.tuned | {(job.key, True)})
    config = fused.choose(wanted, job.value, job.variant.request) if is_fused else None
    checked = epilogue_case(job.variant, config, job.sizes)
    # The check's exact codes are mostly zeros and ones, which would draw less power and run faster.
    return _try_case(target, timer, checked, is_fused, job.variant.random_inputs(*job.sizes))


def _try_case(target: Target, timer: timers.Timer, checked: Case, choice: Any, timed_inputs: Any = None) -> Trial:
    rng = np.random.default_rng(0)
    if problem := check.run_case(checked, target, rng, repeats=1).problem:
        return Trial(choice, problem=problem)
    try:
        program = Program(functools.partial(checked.call, target), timed_inputs or checked.inputs)
        return Trial(choice, timed.time_program(program, timer, rng).seconds)
    except Exception as error:
        return Trial(choice, problem=summarize(error))


def _sizes_to_tune(arguments: argparse.Namespace) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The dense layers, and the MLPs."""
    layers, mlps, llama = list(arguments.layers), arguments.mlp or [], LLAMA_8B
    if not (layers or mlps or arguments.grouped):
        layers = [(8192, llama.hidden, llama.qkv), (8192, llama.hidden, llama.hidden)]
        mlps = [(8192, llama.hidden, llama.intermediate)]
    parts = Activation(arguments.activation).parts
    for tokens, hidden, intermediate in mlps:
        layers += [(tokens, hidden, parts * intermediate), (tokens, intermediate, hidden)]
    return layers, mlps


def _epilogue_jobs(
    target: Target, mlps: list[tuple[int, ...]], arguments: argparse.Namespace
) -> Iterator[_EpilogueJob]:
    """Those that have a kernel. Current and delayed scaling share a file's matmuls, so either tunes both."""
    recipes = {"current", "delayed"} if arguments.recipe in ("current", "delayed") else {arguments.recipe}
    variants = of_an_mlp(target.chip, Activation(arguments.activation), arguments.bias)
    for mlp, variant in itertools.product(mlps if arguments.dtype == "bfloat16" else [], variants):
        sizes = variant.sizes_in(*mlp)
        value = inputs.abstract(variant.random_inputs(*sizes)[0])
        if recipes & set(variant.recipes) and fused.configs_for(target, value, variant.request):
            yield _EpilogueJob(variant, sizes, value, fused.tuning_key(target, value, variant.request))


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
    layers, mlps = _sizes_to_tune(arguments)
    options = arguments.dtype, arguments.bias, RECIPES[arguments.recipe], target.chip
    found = [key for layer in layers for key in products(layer, *options)]
    for sizes in arguments.grouped or []:
        found += grouped.products_of(sizes, arguments.dtype, RECIPES[arguments.recipe], target.chip)
    # The largest product first, since it has the most to gain if the run is cut short.
    by_size = sorted(dict.fromkeys(found), key=lambda key: -_macs(key))
    jobs = [_Job(_name(key), key) for key in by_size]

    timer, failures, winners = timers.best_available(), [], {}
    log = results.Log(arguments.json, timed=True, label=f"timed on {device}", method=timer.method, chip=target.chip)
    console.print(f"Method: {timer.method}.\n{machine.one_line()}\n", soft_wrap=True)
    table = terminal.table(f"Timed on {device}", ["M x N x K", "winner"], ["TFLOP/s", "over default", "over cuBLASLt"])
    for name, key in terminal.with_progress(jobs, console):
        choices: list[GemmChoice] = list(key.candidates(target.sms, target.chip))
        if key.suits_cublaslt:
            choices.append(CUBLASLT)
        trials = {}
        for choice in choices:
            trials[choice] = try_choice(target, timer, key, choice)
            _tell(name, str(choice), key, trials[choice], log, console)
        failures += [f"FAILED: {name}, {trial.choice}: {trial.problem}" for trial in trials.values() if trial.problem]
        best = min(trials.values(), key=lambda trial: trial.seconds)
        if best.problem:
            continue
        _store(path, device, key, best.choice, console)  # Now, so that an interrupted run keeps what it has.
        winners[key] = best.choice
        others = key.default(target.sms, target.chip), CUBLASLT
        ratios = (_ratio(best, trials.get(other)) for other in others)
        table.add_row(name, str(best.choice), f"{_rate(key, best):,.0f}", *ratios)

    target = dataclasses.replace(target, tuned=frozenset(winners.items()))
    fusions = terminal.table(f"Timed on {device}", ["M x N x K", "winner"], ["TFLOP/s", "over the other"])
    for job in terminal.with_progress(list(_epilogue_jobs(target, mlps, arguments)), console):
        pair = []
        for is_fused, label in _FUSIONS.items():
            pair.append(try_fusion(target, timer, job, is_fused))
            _tell(job.name, label, job.key.gemm, pair[-1], log, console)
        failures += [
            f"FAILED: {job.name}, {_FUSIONS[trial.choice]}: {trial.problem}" for trial in pair if trial.problem
        ]
        best, other = sorted(pair, key=lambda trial: trial.seconds)
        if not best.problem:
            _store(path, device, job.key, best.choice, console)
            fusions.add_row(job.name, _FUSIONS[best.choice], f"{_rate(job.key.gemm, best):,.0f}", _ratio(best, other))

    log.finish()
    console.print(table, *([fusions] if fusions.row_count else []))
    if stored := table.row_count + fusions.row_count:
        use = "Later runs use it." if path == tuning.default_path() else "Pass it to pallas_te.backend as tuning_file."
        console.print(f"Stored {stored} winners in {path}. {use}", soft_wrap=True)
    for failure in failures:
        console.print(failure, style="red", soft_wrap=True)
    return 1 if failures else 0


def _macs(key: GemmKey) -> int:
    """The useful ones: a grouped matmul's padding does not count."""
    if not key.ragged:
        return math.prod(key.problem)
    return math.prod(grouped.dense_key(key, sum(grouped.Split.typical(key).sizes)).problem)


def _rate(key: GemmKey, trial: Trial) -> float:
    return 2 * _macs(key) / trial.seconds / 1e12


def _tell(name: str, label: str, key: GemmKey, trial: Trial, log: results.Log, console: Console) -> None:
    row: results.Row = {"workload": name, "implementation": label}
    if trial.problem:
        row["error"] = trial.problem
    else:
        row |= {"seconds": trial.seconds, "rate": _rate(key, trial), "unit": "TFLOP/s"}
    log.add(row)
    console.print(f"{name}, {label}: {trial.problem or timed.describe(row)}", soft_wrap=True)


def _ratio(best: Trial, other: Trial | None) -> str:
    return "-" if other is None else "failed" if other.problem else f"{other.seconds / best.seconds:.2f}x"


def _store(path: Path, device: str, key: GemmKey | EpilogueKey, choice: Any, console: Console) -> None:
    try:
        backup = tuning.store(path, device, {key: choice})
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}.") from error
    if backup is not None:
        console.print(f"{path} was not a tuning file that this release reads. It is kept as {backup}.", soft_wrap=True)
