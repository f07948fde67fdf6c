"""The command line that the examples share: the recipe, devices and back end, progress, and the loss curves."""

import argparse
import csv
import importlib.util
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import rich
from jax.sharding import AxisType, Mesh
from rich import progress

import pallas_te as te
from pallas_te.kernels.devices import device as device_of
from pallas_te.kernels.target import Chip
from pallas_te.ops import context

DATA_AXIS = "data"
RECIPES = {
    "current": te.CurrentScaling(),
    "delayed": te.DelayedScaling(),
    "rowwise": te.RowwiseScaling(),
    "block": te.BlockScaling(),
    "mxfp8": te.MXFP8(),
    "nvfp4": te.NVFP4(),
}
_MOST_VIRTUAL_DEVICES = 64  # Each has its own threads, so a mistyped count could exhaust the machine.
_BACKEND_MEANINGS = {
    "pallas": "compiled Pallas kernels",
    "interpret": "the Pallas kernels, interpreted on the CPU",
    "xla": "the kernels' jnp twins",
}


class UsageError(Exception):
    """A mistake on the command line, which is reported without a traceback."""


def integer_from(least: int) -> Callable[[str], int]:
    """An `argparse` type for the 32-bit integers from `least` on."""

    def integer(text: str) -> int:
        if not least <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"must be from {least} to {2**31 - 1}, got {text}")
        return int(text)

    return integer


def user_path(text: str) -> Path:
    """An `argparse` type. A shell leaves the `~` in `--option=~/file` and in quotes as it is."""
    return Path(text).expanduser()


def add_options(parser: argparse.ArgumentParser, plot: str) -> None:
    """Adds `--recipe`, `--only`, `--backend`, `--devices`, `--seed` and `--plot`, whose default is `plot`."""
    add = parser.add_argument
    add("--recipe", choices=RECIPES, default="current", help="how the quantized run scales (default: %(default)s)")
    add("--only", choices=("FP8", "FP4", "bf16"), help="make just one of the two runs")
    add("--backend", choices=context.BACKENDS, default="auto", help="default: pallas on Hopper or Blackwell, else xla")
    add("--devices", type=integer_from(1), default=1, help="for data parallelism; virtual on a CPU (default: 1)")
    add("--seed", type=integer_from(0), default=0, help="for the parameters and the batches (default: 0)")
    add("--plot", type=user_path, default=Path(plot), help="where to save the loss curves (default: %(default)s)")


def quantized_run(options: argparse.Namespace) -> str:
    """The name of the run that has `--recipe`."""
    return "FP4" if options.recipe == "nvfp4" else "FP8"


def runs(options: argparse.Namespace) -> dict[str, te.Recipe | None]:
    """The name and the recipe of each run that `--recipe` and `--only` ask for."""
    both = {quantized_run(options): RECIPES[options.recipe], "bf16": None}
    if options.only not in (None, *both):
        raise UsageError(f"--recipe {options.recipe} has no {options.only} run: --only takes {' or '.join(both)}")
    return {name: recipe for name, recipe in both.items() if options.only in (None, name)}


def describe_runs(options: argparse.Namespace) -> str:
    """Those runs, in words."""
    return " and ".join(f"{name} with {options.recipe} scaling" if r else name for name, r in runs(options).items())


def make_mesh(backend: context.BackendName, shape: int | Mapping[str, int]) -> Mesh:
    """An Explicit mesh that can run `backend`. Call it before any other use of JAX.

    `shape` is the value of `--devices`, for data parallelism, or that of `--mesh`: a size for each axis.
    """
    sizes = {DATA_AXIS: shape} if isinstance(shape, int) else shape
    count = math.prod(sizes.values())
    if jax.config.jax_num_cpu_devices < 0:  # Unset; JAX refuses to change it once it has started.
        jax.config.update("jax_num_cpu_devices", min(count, _MOST_VIRTUAL_DEVICES))
    devices = jax.devices("cpu") if backend == "interpret" else jax.devices()
    if count > len(devices):
        wanted = f"--devices is {count}" if isinstance(shape, int) else f"--mesh needs {count} devices"
        raise UsageError(f"{wanted}, but JAX finds only {len(devices)} ({devices[0].device_kind})")
    grid = np.reshape(devices[:count], tuple(sizes.values()))
    mesh = Mesh(grid, tuple(sizes), axis_types=(AxisType.Explicit,) * len(sizes))
    if backend == "pallas" and (device := device_of(mesh.abstract_mesh)).chip is None:
        raise UsageError(
            f"--backend pallas needs a Hopper or Blackwell GPU, and JAX finds {device.kind}; use xla or interpret"
        )
    return mesh


def is_gpu(mesh: Mesh) -> bool:
    """Whether the mesh is made of GPUs."""
    return device_of(mesh.abstract_mesh).is_gpu


def describe_backend(backend: context.BackendName, mesh: Mesh, chip: Chip | None = None) -> str:
    """What the choice of `backend` comes to on `mesh`."""
    with te.backend(backend):
        name = context.targets(mesh.abstract_mesh)[0].backend
    meaning = f"{chip.title()}'s kernels, interpreted on the CPU" if chip else _BACKEND_MEANINGS[name]
    return f"{name} ({meaning}), on {mesh.size} x {mesh.devices.flat[0].device_kind}"


def progress_bar() -> progress.Progress:
    """A bar whose tasks have a field `status`."""
    return progress.Progress(
        progress.TextColumn("{task.description:<4}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=rich.get_console(),
        refresh_per_second=2,
    )


def curves_path(plot: Path) -> Path:
    """Where `save_curves` can write. Call it before training, so that a bad path does not cost a run."""
    if plot.is_dir() or not (plot.parent.is_dir() and os.access(plot.parent, os.W_OK)):
        raise UsageError(f"--plot must name a file in a writable folder, got {plot}")
    if plot.suffix not in (".png", ".svg", ".pdf", ".csv"):
        raise UsageError(f"--plot must end in .png, .svg, .pdf or .csv, got {plot}")
    if plot.suffix != ".csv" and importlib.util.find_spec("matplotlib") is None:
        plot = plot.with_suffix(".csv")
        print(f"matplotlib is not installed, so the loss curves will be saved as a table, in {plot}")
    return plot


def save_curves(path: Path, curves: Mapping[str, Sequence[float]], title: str) -> None:
    """Saves each run's loss at every step, as a table if `path` ends in `.csv` and otherwise as a plot."""
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            rows = enumerate(zip(*curves.values(), strict=True), start=1)
            csv.writer(file).writerows([("step", *curves), *((step, *losses) for step, losses in rows)])
        return
    from matplotlib.figure import Figure  # Optional: see `curves_path`.

    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, label=name, linewidth=1, alpha=0.8)
    axes.set(title=title, xlabel="step", ylabel="training loss (nats)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
