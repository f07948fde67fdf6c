"""Compiles each kernel for an H100 or a B200, and holds its resources and main loop to a budget. Needs no GPU."""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from rich.console import Console

from pallas_te.cli import machine, terminal
from pallas_te.cli.terminal import CommandError
from pallas_te.harness import catalogue, inputs, workloads
from pallas_te.harness.models import OURS
from pallas_te.harness.workloads import Program
from pallas_te.kernels import launch, stream
from pallas_te.kernels.launch import LoopCost
from pallas_te.kernels.matmul import config as matmul_config
from pallas_te.kernels.target import CARDS, Chip
from pallas_te.offline import machine_code, sass, topology
from pallas_te.offline.machine_code import CompiledKernel

SIZES = workloads.Sizes()
_retrace = jax.make_user_context()

_EXPLANATION = """\
Counted from the code compiled for {card}; nothing ran. In flight: the loads that an SM has outstanding at the worst \
moment, of which it needs about {needed} KiB. Instructions: those of one turn of the \
main loop, for one warp. Issue: the slots that they take on each of the SM's four schedulers. Budget (estimated): the \
clocks that the turn's memory traffic or MMAs take at the data sheet's rate. A loop well under its budget is not \
limited by its instructions."""
_EXTRAS = "int8 matmuls with block scales, and casts that round half up or stochastically"
_LEFT_OUT = f"Left out without --all: {_EXTRAS}. No preset runs them by default, and most are over their budgets."


def bytes_in_flight_needed(chip: Chip) -> int:
    """At the same latency, an H100's figure grows with an SM's share of the bandwidth."""
    share, h100_share = (card.dram_bytes_per_clock / card.sms for card in (CARDS[chip], CARDS["hopper"]))
    return round(stream.BYTES_IN_FLIGHT_NEEDED * share / h100_share)


class Subject(NamedTuple):
    """A program that launches one kernel. An `extra` one is left out unless `--all` is given."""

    name: str
    program: Program
    chip: Chip
    extra: bool = False


class Inspection(NamedTuple):
    """What is known of one kernel."""

    name: str
    kernel: CompiledKernel
    loop_cost: LoopCost
    loop: list[str]
    chip: Chip

    @property
    def budget(self) -> float:
        return self.loop_cost.clocks(self.chip)

    @property
    def issue_slots(self) -> int:
        return len(self.loop) * self.loop_cost.warpgroups

    @property
    def problems(self) -> list[str]:
        checks = {
            "spills": self.kernel.spill_bytes > 0,
            "serializes wgmma": self.kernel.serializes_wgmma,
            "needs a second wave": self.kernel.blocks > CARDS[self.chip].sms * self.kernel.blocks_per_sm,
            "has too few bytes in flight": self.loop_cost.bytes_in_flight < bytes_in_flight_needed(self.chip),
            "is over its instruction budget": self.issue_slots > self.budget,
        }
        return [problem for problem, found in checks.items() if found]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", action="append", metavar="PATTERN", help="take the kernels whose name contains this; * is a wildcard"
    )
    parser.add_argument("--all", action="store_true", help=f"also take {_EXTRAS}, which no preset runs by default")
    machine.add_chip_argument(parser, "compile")


def subjects(chip: Chip = "hopper") -> Iterator[Subject]:
    """The matmul in each tile configuration and variant, then the memory-bound kernels of `bench`."""
    problem = next(iter(workloads.matmul_problems(SIZES).values()))
    target = machine.card(chip)
    tensor, tiled, integer = catalogue.MATMULS[chip]
    for config in matmul_config.candidates(problem, target.sms, chip):
        for variant in (*tensor, *tiled, *integer):
            program = workloads.matmul_programs(target, problem.m, problem.n, problem.k, variant, config)[OURS]
            yield Subject(f"matmul {variant} {config}", program, chip, variant.is_extra)
    for workload in workloads.memory_bound(target, SIZES):
        yield Subject(workload.name, workload.programs[OURS], chip, workload.extra)


def inspect(subject: Subject) -> Inspection:
    """Compiles `subject`, and notes how its kernel was planned on the way."""
    planned: list[launch.Kernel] = []
    call = launch._call

    def recording(kernel: launch.Kernel, *rest: Any) -> Any:
        planned.append(kernel)
        return call(kernel, *rest)

    function, arguments, _ = subject.program
    with mock.patch.object(launch, "_call", recording), _retrace(object()):
        (kernel,) = machine_code.compile_kernels(function, *inputs.abstract(arguments), chip=subject.chip)
    if not kernel.sass:
        raise CommandError("reading SASS needs nvdisasm. Install it with: pip install nvidia-cuda-nvdisasm")
    return Inspection(subject.name, kernel, planned[0].loop_cost, sass.main_loop(kernel.sass), subject.chip)


def run(arguments: argparse.Namespace, console: Console) -> int:
    if not topology.is_available():
        raise CommandError("this needs JAX's CUDA compiler. Install it with pip install '.[offline]' in the checkout.")
    chip, _ = machine.choose(arguments.chip, console)
    matching = terminal.select(list(subjects(chip)), arguments.only)
    chosen = [subject for subject in matching if arguments.all or not subject.extra]
    if not chosen:
        raise CommandError(f"--only matches nothing but {_EXTRAS}. Add --all to take them.")
    inspections = list(map(inspect, terminal.with_progress(chosen, console)))
    headers = ["registers", "spilled bytes", "shared KiB", "blocks per SM", "KiB in flight"]
    resources = terminal.table("Resources", ["kernel"], headers)
    loops = terminal.table("Main loop", ["kernel"], [*sass.KINDS, "issue", "budget"])
    for found in inspections:
        name, kernel, loop_cost, loop, _ = found
        sizes = kernel.smem_bytes // 1024, kernel.blocks_per_sm, loop_cost.bytes_in_flight // 1024
        resources.add_row(name, *map(str, (kernel.registers, kernel.spill_bytes, *sizes)))
        mix = sass.mix(loop)
        counts = *(mix[kind] for kind in sass.KINDS), found.issue_slots, round(found.budget)
        loops.add_row(name, *map(str, counts))
    console.print(
        resources, loops, _EXPLANATION.format(card=machine.a_card(chip), needed=bytes_in_flight_needed(chip) // 1024)
    )
    if len(chosen) < len(matching):
        console.print(_LEFT_OUT)
    problems = [f"FAILED: {found.name} {problem}." for found in inspections for problem in found.problems]
    for problem in problems:
        console.print(problem, style="red")
    return 1 if problems else 0
