"""Compiles each kernel for a GPU, holds it to its recorded figure, and estimates a layer's time. Needs no GPU."""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.console import Console

from pallas_te.cli import machine, terminal
from pallas_te.cli.terminal import CommandError
from pallas_te.harness import catalogue, experts, inputs, models, recorded, workloads
from pallas_te.harness.models import BF16, OURS
from pallas_te.harness.programs import Program, Sizes, Workload
from pallas_te.harness.recipes import RECIPES
from pallas_te.kernels.matmul import config as matmul_config
from pallas_te.kernels.target import CARDS_BY_BANDWIDTH, Chip
from pallas_te.offline import estimate, inspection, sass, stand_in, topology
from pallas_te.offline.inspection import Inspection

SIZES = Sizes()

_KERNEL_METHOD = """\
Counted from the code compiled for {card}; nothing ran. In flight: the loads that an SM has outstanding at the worst \
moment, of which it needs about {needed} KiB. Instructions: those of one turn of the main loop, for one warp. Issue: \
the slots that they take on each of the SM's four schedulers. Stalls: the clocks that they take one warp, at the \
least. Budget (estimated): the clocks that the turn's memory traffic or MMAs take at the data sheet's rate. Load \
(estimated): the turn's own clocks, in percent of that budget. Over 100, the instructions set the pace."""
_EPILOGUE_METHOD = """\
Estimated. Instructions: the longer of the epilogue's issue slots and one warp's stalls. Exposed: the part of that for \
which the tensor cores wait. Pass: the traffic of the pass that it replaces, at the data sheet's rate. Load: the \
exposed clocks, in percent of that pass's. Under 100, fusing pays."""
_LAYER_METHOD = (
    "Estimated from the compiled program; nothing ran. Launches run one after another, and each takes "
    f"{estimate.LAUNCH_SECONDS * 1e6:g} microseconds besides its work. Of the data sheet's rates, matmuls are assumed "
    f"to reach {estimate.MATMUL_SHARE:.0%}, attention {estimate.ATTENTION_SHARE:.0%} and memory traffic "
    f"{estimate.BANDWIDTH_SHARE:.0%}. Our kernels reach less where their main loops allow less, and a "
    "fused epilogue adds the clocks that it is exposed for."
)
_EXTRAS = "int8 matmuls with block scales, four-over-six, and 8-bit casts that round half up or stochastically"
_LEFT_OUT = f"Left out without --all: {_EXTRAS}. No preset runs them by default."


class Subject(NamedTuple):
    """A program to compile. An `extra` one is left out unless `--all` is given."""

    name: str
    program: Program
    chip: Chip
    extra: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", action="append", metavar="PATTERN", help="take the kernels whose name contains this; * is a wildcard"
    )
    parser.add_argument("--all", action="store_true", help=f"also take {_EXTRAS}, which no preset runs by default")
    parser.add_argument(
        "--layer",
        action="append",
        choices=RECIPES,
        help="estimate a transformer layer's time under this recipe, and take no kernels but those of --only",
    )
    parser.add_argument("--mlp", action="store_true", help="estimate the layer's norm and MLP alone")
    parser.add_argument("--record", action="store_true", help="make the kernels' loads the recorded ones")
    machine.add_chip_argument(parser, "compile")


def subjects(chip: Chip = "hopper") -> Iterator[Subject]:
    """One kernel each: the matmul in each tile configuration and variant, then the rest of `bench`'s."""
    problem = next(iter(workloads.matmul_problems(SIZES).values()))
    target = machine.card(chip)
    tensor, tiled, integer = catalogue.MATMULS[chip]
    for config in matmul_config.candidates(problem, target.sms, chip):
        for variant in (*tensor, *tiled, *integer):
            program = workloads.matmul_programs(target, problem.m, problem.n, problem.k, variant, config)[OURS]
            yield Subject(f"matmul {variant} {config}", program, chip, variant.is_extra)
    for workload in (
        *workloads.epilogues(target, SIZES),
        *workloads.memory_bound(target, SIZES),
        *experts.kernels(target, SIZES),
    ):
        yield Subject(workload.name, workload.programs[OURS], chip, workload.extra)


def _compile(subject: Subject) -> tuple[Any, list[Inspection]]:
    arguments = inputs.abstract(subject.program.inputs)
    try:
        return inspection.compile_and_inspect(subject.program.function, *arguments, chip=subject.chip)
    except inspection.NoDisassemblerError as error:
        raise CommandError(str(error)) from error


def inspect(subject: Subject) -> Inspection:
    """For a subject that launches one kernel."""
    _, (found,) = _compile(subject)
    return found


def _loads(found: Inspection) -> list[int]:
    """In percent, on each card of its chip. The last is the highest."""
    return [round(100 * found.load(card)) for card in CARDS_BY_BANDWIDTH[found.chip]]


def _epilogue_loads(found: Inspection) -> list[int]:
    """`_loads` for a fused epilogue: the clocks that it is exposed for, against those of the pass that it replaces."""
    return [
        round(100 * found.exposed_clocks(card) / found.pass_clocks(card)) for card in CARDS_BY_BANDWIDTH[found.chip]
    ]


def _recorded_load(found: Inspection) -> int:
    """A matmul with a fused epilogue is held to that epilogue's load, since the plain matmul's is recorded anyway."""
    return (_epilogue_loads(found) if found.loop_cost.epilogue else _loads(found))[-1]


def problems(name: str, found: Inspection) -> list[str]:
    """Why the kernel called `name` fails the command."""
    load, expected = _recorded_load(found), recorded.load(found.chip, name)
    if load <= expected * recorded.ALLOWANCE:
        return found.faults
    card = CARDS_BY_BANDWIDTH[found.chip][-1]
    return [*found.faults, f"has a load of {load}% on the {card.name}, up from at most {expected}%"]


def _choose_kernels(arguments: argparse.Namespace, chip: Chip, console: Console) -> list[Subject]:
    matching = terminal.select(list(subjects(chip)), arguments.only)
    chosen = [subject for subject in matching if arguments.all or not subject.extra]
    if not chosen:
        raise CommandError(f"--only matches nothing but {_EXTRAS}. Add --all to take them.")
    if len(chosen) < len(matching):
        console.print(_LEFT_OUT)
    return chosen


def _show_kernels(kernels: dict[str, Inspection], chip: Chip, console: Console) -> None:
    cards = CARDS_BY_BANDWIDTH[chip]
    headers = ["registers", "spilled bytes", "shared KiB", "blocks per SM", "KiB in flight"]
    resources = terminal.table("Resources", ["kernel"], headers)
    loops = terminal.table("Main loop", ["kernel"], list(sass.KINDS))
    load_headers = [f"% load, {card.name}" for card in cards]
    speeds = terminal.table("Speed", ["kernel"], ["issue", "stalls", f"budget, {cards[0].name}", *load_headers])
    for name, found in kernels.items():
        kernel, mix = found.kernel, sass.mix(found.loop)
        sizes = kernel.smem_bytes // 1024, kernel.blocks_per_sm, found.loop_cost.bytes_in_flight // 1024
        resources.add_row(name, *map(str, (kernel.registers, kernel.spill_bytes, *sizes)))
        loops.add_row(name, *(str(mix[kind]) for kind in sass.KINDS))
        clocks = found.issue_slots, found.stall_clocks, round(found.loop_cost.clocks(cards[0]))
        speeds.add_row(name, *map(str, (*clocks, *_loads(found))))
    needed = inspection.bytes_in_flight_needed(chip) // 1024
    console.print(resources, loops, speeds, _KERNEL_METHOD.format(card=machine.a_card(chip), needed=needed))
    fused = {name: found for name, found in kernels.items() if found.loop_cost.epilogue}
    headers = ["instructions", "exposed", f"pass, {cards[0].name}", *load_headers]
    epilogues = terminal.table("Fused epilogues, clocks a tile", ["kernel"], headers)
    for name, found in fused.items():
        times = found.epilogue_clocks, round(found.exposed_clocks(cards[0])), round(found.pass_clocks(cards[0]))
        epilogues.add_row(name, *map(str, (*times, *_epilogue_loads(found))))
    if fused:
        console.print(epilogues, _EPILOGUE_METHOD)


def _layer(recipes: Sequence[str], chip: Chip, mlp_alone: bool) -> Workload:
    """In bf16, and then under each recipe."""
    implementation_of = {recipe: name for name, recipe in models.OUR_RECIPES.items()}
    names = {recipe: implementation_of[RECIPES[recipe]] for recipe in recipes}
    for recipe, name in names.items():
        if name not in models.implementations(chip, int8=True):
            raise CommandError(f"{machine.a_card(chip)} has no kernels for --layer {recipe}. Try another --chip.")
    target, implementations = machine.card(chip), [BF16, *names.values()]
    if mlp_alone:
        return workloads.block(target, SIZES, implementations)
    return workloads.layer(target, SIZES, "Transformer layer", implementations)


def _show_layer(layer: Workload, chip: Chip, console: Console) -> None:
    layers = [Subject(name, program, chip) for name, program in layer.programs.items()]
    with warnings.catch_warnings(action="ignore", category=stand_in.StandInWarning):
        compiled = {subject.name: _compile(subject) for subject in terminal.with_progress(layers, console)}
    title = f"{layer.name}, forward and backward: estimated ms, not timed"
    table = terminal.table(title, ["card", "implementation"], [*estimate.Estimate._fields, "total", "speed-up"])
    for card in CARDS_BY_BANDWIDTH[chip]:
        times = {name: estimate.estimate(program, kernels, card) for name, (program, kernels) in compiled.items()}
        for name, time in times.items():
            milliseconds = (f"{1000 * seconds:.2f}" for seconds in (*time, time.total))
            table.add_row(card.name, name, *milliseconds, f"{times[BF16].total / time.total:.2f}")
    console.print(table, _LAYER_METHOD)


def run(arguments: argparse.Namespace, console: Console) -> int:
    if not topology.is_available():
        raise CommandError("this needs JAX's CUDA compiler. Install it with pip install '.[offline]' in the checkout.")
    chip, _ = machine.choose(arguments.chip, console)
    asks_for_estimate = arguments.layer or arguments.mlp
    wants_kernels, wants_layer = arguments.only or not asks_for_estimate, asks_for_estimate or not arguments.only
    layer = _layer(arguments.layer or ["current"], chip, arguments.mlp) if wants_layer else None
    kernels = {}
    if wants_kernels:
        chosen = _choose_kernels(arguments, chip, console)
        kernels = {subject.name: inspect(subject) for subject in terminal.with_progress(chosen, console)}
        _show_kernels(kernels, chip, console)
    if arguments.record:
        recorded.record(chip, {name: _recorded_load(found) for name, found in kernels.items()})
        console.print(f"Recorded {len(kernels)} loads in {recorded.FILE}.")
    if layer:
        _show_layer(layer, chip, console)
    failures = [f"FAILED: {name} {problem}." for name, found in kernels.items() for problem in problems(name, found)]
    for failure in failures:
        console.print(failure, style="red")
    return 1 if failures else 0
