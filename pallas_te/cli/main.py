"""Parses the command line. A subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from rich.console import Console

import pallas_te
from pallas_te.cli import bench, check, machine, report, tune
from pallas_te.cli.terminal import CommandError

_COMMANDS = {"check": check, "bench": bench, "tune": tune, "report": report}
_PIPED_WIDTH = 120


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if a kernel failed, 2 if the command could not run, or 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(prog="pallas-te", description="Checks, times and tunes pallas_te's kernels.")
    parser.add_argument("--version", action="version", version=f"pallas_te {pallas_te.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    machine.skip_cuda_without_gpu()
    # Error messages are full of brackets, which are not markup.
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, markup=False, highlight=False)
    try:
        return _COMMANDS[arguments.command].run(arguments, console)
    except CommandError as error:
        print(f"pallas-te {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"pallas-te {arguments.command}: interrupted.", file=sys.stderr)
        return 130
