"""Checks, times and trains on this machine's GPU within a time limit, and leaves one report. `make gpu` runs it.

The report grows a line at a time, so it holds everything up to the moment that a run is cut short. This process
never starts JAX, and so neither holds the GPU nor can hang on it.
"""

import argparse
import contextlib
import csv
import datetime
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parents[1]
PASSED, CUT_SHORT = "passed", "stopped at its time limit"
_PROBE = """
import sys
from pallas_te.cli import machine
machine.skip_cuda_without_gpu()
print(machine.one_line())
sys.exit(None if machine.gpu() else "JAX finds no Hopper or Blackwell GPU.")
"""
_NVIDIA_SMI = "nvidia-smi", "--query-gpu=name,driver_version,memory.total,power.limit,mig.mode.current", "--format=csv"


class Stage(NamedTuple):
    """One command.

    Attributes:
      name: Its heading in the report.
      command: What to run, in the checkout.
      until: The share of the time limit by which it must end. Time that a stage leaves goes to the next.
      is_needed: Whether the run has failed if this stage is cut short.
      verdict: Judges a command that exited with 0.
    """

    name: str
    command: Sequence[str]
    until: float
    is_needed: bool = True
    verdict: Callable[[], str] = lambda: PASSED


def stages(folder: Path, on_gpu: bool) -> list[Stage]:
    """The most important first. `folder` takes what is not part of the report."""
    pallas_te, curves = (sys.executable, "-m", "pallas_te"), folder / "losses.csv"
    # On a GPU a case takes seconds, and a family of kernels that hangs must not use up the stage.
    timeout = ("--timeout", "60") if on_gpu else ()
    train = sys.executable, "-m", "examples.train_lm", "--steps", "50", "--plot", str(curves)
    more = "by recipe", "mlp block", "8B up", "amax", "cast", "backward"
    return [
        Stage("check", (*pallas_te, "check", *timeout), 0.35),
        Stage("bench", (*pallas_te, "bench", "--only", "transformer layer", "--only", "training step"), 0.75),
        Stage("train", train, 1.0, verdict=lambda: losses_fall(curves)),
        Stage("more of bench", (*pallas_te, "bench", *(f"--only={name}" for name in more)), 1.0, is_needed=False),
    ]


def losses_fall(curves: Path) -> str:
    """Training exits with 0 whatever its losses are."""
    first, *_, last = csv.DictReader(curves.read_text().splitlines())
    stuck = [run for run in first if run != "step" and not float(last[run]) < float(first[run])]
    return f"failed: the loss of {' and '.join(stuck)} did not fall" if stuck else PASSED


class Report:
    """Markdown, written to the file and the terminal as it comes."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def add(self, *lines: str) -> None:
        print(*lines, sep="\n", file=self._file, flush=True)
        with contextlib.suppress(OSError):  # The terminal may be gone.
            print(*lines, sep="\n", flush=True)

    def run(self, command: Sequence[str], deadline: float) -> str:
        """Adds a command's output, and says how it ended. All that it started has ended too."""
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        self.add("```")
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        )
        copier = threading.Thread(target=self._copy, args=(process.stdout,), daemon=True)
        copier.start()
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return CUT_SHORT
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            copier.join(5)
            self.add("```", "")
        if status < 0:
            return f"failed: crashed with {signal.Signals(-status).name}"
        return f"failed with exit status {status}" if status else PASSED

    def _copy(self, output: TextIO) -> None:
        for line in output:
            self.add(line.rstrip())


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=20).stdout.strip() or "unknown"
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"


def _run_stages(report: Report, seconds: float, rehearse: bool) -> bool:
    started = time.monotonic()
    now = datetime.datetime.now(datetime.UTC)
    report.add("# pallas_te on a GPU", "", f"{now:%Y-%m-%d %H:%M} UTC, with a limit of {seconds / 60:g} minutes.")
    report.add(f"Commit: {_output_of('git', 'describe', '--always', '--dirty')}.", "", "## Card and versions", "")
    report.add("```", f"nvidia-smi: {_output_of(*_NVIDIA_SMI)}", "```", "")
    on_gpu = report.run((sys.executable, "-c", _PROBE), started + seconds) == PASSED
    if not on_gpu and not rehearse:
        report.add("**Nothing ran.** To try the same steps on the CPU: make gpu ARGS=--rehearse")
        return False
    if not on_gpu:
        report.add("**This is a rehearsal: nothing below ran on a GPU, and nothing was timed on one.**", "")

    with tempfile.TemporaryDirectory() as folder:
        planned = stages(Path(folder), on_gpu)
        results = {stage.name: "not started" for stage in planned}
        took = dict.fromkeys(results, 0.0)
        try:
            for stage in planned:
                begun, deadline = time.monotonic(), started + stage.until * seconds
                if begun >= deadline:
                    continue
                report.add(f"## {stage.name}", "")
                results[stage.name] = "interrupted"
                result = report.run(stage.command, deadline)
                results[stage.name] = stage.verdict() if result == PASSED else result
                took[stage.name] = time.monotonic() - begun
        finally:
            report.add("## Summary", "", "| Stage | Result | Seconds |", "|---|---|---|")
            report.add(*(f"| {name} | {result} | {took[name]:.0f} |" for name, result in results.items()))
    allowed = {True: [PASSED], False: [PASSED, CUT_SHORT, "not started"]}
    return all(results[stage.name] in allowed[stage.is_needed] for stage in planned)


def _minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return float(text)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if nothing failed, and `check`, the first `bench` and training all reached their ends."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=_minutes, default=9, help="the time limit (default: %(default)s)")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, interpret and count instead")
    options = parser.parse_args(arguments)
    path = options.report.expanduser()
    try:
        if path.is_file():  # Time on a GPU is scarce, so a second run does not erase the first.
            stamp = datetime.datetime.fromtimestamp(path.stat().st_mtime)
            path.rename(path.with_stem(f"{path.stem}-{stamp:%Y%m%d-%H%M%S}"))
        file = path.open("w", encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write --report {path}: {error.strerror}")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with file:
        try:
            status = 0 if _run_stages(Report(file), options.minutes * 60, options.rehearse) else 1
        except KeyboardInterrupt:
            status = 130
    print(f"\nThe report is in {path}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
