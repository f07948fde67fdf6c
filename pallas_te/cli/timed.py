"""Times workloads on the default device, and shows rates and ratios."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

from pallas_te.cli import terminal
from pallas_te.cli.results import Row
from pallas_te.harness import inputs, timers
from pallas_te.harness.errors import summarize
from pallas_te.harness.models import BF16, OURS
from pallas_te.harness.programs import COPY, MODEL_TITLES, Group, Program, Workload
from pallas_te.harness.timers import Timer
from pallas_te.offline import traffic

_TITLES = {
    "matmul": "Matmuls (M x N x K), TFLOP/s",
    "grouped": "Grouped matmuls (M x N x K over all groups), TFLOP/s",
    "epilogue": "Matmuls with fused epilogues (rows x columns x K), TFLOP/s",
    "memory": "Memory-bound kernels, TB/s of operands and results",
}


class Timing(NamedTuple):
    """Seconds a call, and the memory that the compiler has planned for it."""

    seconds: float
    peak_mib: float


def time_program(program: Program, timer: Timer, rng: np.random.Generator) -> Timing:
    """Compiles as a user's `jit` would, and runs on random data: zeros would draw less power and run faster."""
    arguments = jax.block_until_ready(inputs.draw(program.inputs, rng))
    compiled = jax.jit(program.function, donate_argnums=program.donated).lower(*arguments).compile()
    if not program.carries_state:
        return Timing(timer.seconds(compiled, arguments), traffic.peak_mib(compiled))
    state, *rest = arguments

    def step(*rest: Any) -> Any:
        nonlocal state
        state, result = compiled(state, *rest)
        return result

    return Timing(timer.seconds(step, rest), traffic.peak_mib(compiled))


def method(timer: Timer) -> str:
    """How `measure` times, in words."""
    return f"for layers, steps and blocks, {timers.BACK_TO_BACK.method}. For kernels, {timer.method}"


def measure(workloads: Iterable[Workload], timer: Timer) -> Iterator[Row]:
    """One row for each implementation of each workload. One that fails has an `error` and no figures."""
    rng = np.random.default_rng(0)
    for workload in workloads:
        rates: dict[str, float] = {}
        for name, program in workload.programs.items():
            row: Row = {"group": workload.group, "workload": workload.name, "implementation": name}
            try:
                # A model's time includes the gaps between its kernels, which a sum of kernels' times would miss.
                seconds, peak_mib = time_program(program, timers.BACK_TO_BACK if workload.tokens else timer, rng)
                # The twin is credited with our bytes, so that the ratio of rates is one of times.
                work = workload.flops or workload.programs[COPY if name == COPY else OURS].operand_bytes()
            except Exception as error:
                row["error"] = summarize(error)
            else:
                rates[name] = work / seconds / 1e12
                row |= {"seconds": seconds, "rate": rates[name], "unit": "TFLOP/s" if workload.flops else "TB/s"}
                if workload.tokens:
                    row |= {"tokens_per_second": workload.tokens / seconds, "peak_mib": peak_mib}
                if name != OURS and OURS in rates:
                    row["ratio"] = rates[OURS] / rates[name]
            yield row


def describe(row: Row) -> str:
    """A row's figures, in a line."""
    figures = [f"{_milliseconds(row)} ms", f"{_rate(row)} {row['unit']}"]
    if "tokens_per_second" in row:
        figures += f"{row['tokens_per_second']:,.0f} tokens/s", f"peak {row['peak_mib']:,.0f} MiB"
    if "ratio" in row:
        figures.append(f"{OURS} has {row['ratio']:.2f}x this rate")
    return ", ".join(figures)


def _rate(row: Row) -> str:
    return f"{row['rate']:,.0f}" if row["unit"] == "TFLOP/s" else f"{row['rate']:.2f}"


def _cell(row: Row | None) -> str:
    if row is None:
        return "-"
    if "error" in row:
        return "failed"
    return f"{_rate(row)} ({row['ratio']:.2f}x)" if "ratio" in row else _rate(row)


def _milliseconds(row: Row) -> str:
    return f"{row['seconds'] * 1e3:.3f}" if "seconds" in row else "-"


def _model_table(group: Group, rows: list[Row], label: str) -> Table:
    """A line for each recipe and each peer."""
    headers = ["ms", "tokens/s", "peak MiB", "TFLOP/s", f"speed over {BF16}"]
    table = terminal.table(f"{MODEL_TITLES[group]}, {label}", ["workload", "implementation"], headers)
    bf16 = next((row.get("rate") for row in rows if row["implementation"] == BF16), None)
    for row in rows:
        figures = (f"{row[key]:,.0f}" if key in row else "-" for key in ("tokens_per_second", "peak_mib"))
        speed = f"{row['rate'] / bf16:.2f}x" if bf16 and "rate" in row else "-"
        table.add_row(row["workload"], row["implementation"], _milliseconds(row), *figures, _cell(row), speed)
    return table


def show(rows: list[Row], label: str, console: Console) -> None:
    """Prints a table for each group."""
    for kind in MODEL_TITLES:
        if of_kind := [row for row in rows if row["group"] == kind]:
            console.print(_model_table(kind, of_kind, label))
    for group, title in _TITLES.items():
        by_workload: dict[str, dict[str, Row]] = {}
        for row in rows:
            if row["group"] == group:
                by_workload.setdefault(row["workload"], {})[row["implementation"]] = row
        if not by_workload:
            continue
        names = list(dict.fromkeys(name for cells in by_workload.values() for name in cells))
        table = terminal.table(f"{title}, {label}", ["workload"], [f"{OURS} ms", *names])
        for name, cells in by_workload.items():
            table.add_row(name, _milliseconds(cells[OURS]), *map(_cell, map(cells.get, names)))
        console.print(table)
    console.print(
        f"In brackets: {OURS}'s rate over that one, so above 1 {OURS} is faster. Everything is compiled with the XLA "
        "flags in force, and no others. Peak memory is the compiled program's own figure. XLA FP8 is cuBLASLt in the "
        "same accumulation mode. Row scales, and all of int8's, are applied afterwards. "
        "The device copy is a kernel that negates an array."
    )
