"""Compiles workloads for a GPU that need not exist, and shows what they would move and hold."""

from collections.abc import Callable, Iterable, Iterator

from rich.console import Console

from pallas_te.cli import terminal
from pallas_te.cli.results import Row
from pallas_te.harness import inputs
from pallas_te.harness.errors import summarize
from pallas_te.harness.models import OURS
from pallas_te.harness.programs import MODEL_TITLES, NOT_FUSED, TWIN, Program, Workload
from pallas_te.kernels.target import Chip
from pallas_te.offline import compiler, traffic


def count_program(program: Program, chip: Chip) -> dict[str, float]:
    """The traffic, launches and memory of one program."""
    arguments = inputs.abstract(program.inputs)
    compiled = compiler.compile_for_gpu(program.function, *arguments, chip=chip, donate_argnums=program.donated)
    return {
        "mib_moved": traffic.mib_moved(compiled),
        "launches": len(traffic.launches(compiled)),
        "temporary_mib": compiled.memory_analysis().temp_size_in_bytes / traffic.MIB,
        "peak_mib": traffic.peak_mib(compiled),
    }


def measure(workloads: Iterable[Workload], stack: Callable[[str], Program], chip: Chip) -> Iterator[Row]:
    """One row for each kernel, twin and model. `stack` gives several MLP blocks of an implementation."""
    for workload in workloads:
        for name, program in workload.programs.items():
            if workload.group not in MODEL_TITLES and name not in (OURS, TWIN, NOT_FUSED):
                continue  # A library's matmul and a copy move their operands and nothing else.
            row: Row = {"group": workload.group, "workload": workload.name, "implementation": name}
            try:
                row |= count_program(program, chip)
                if workload.group == "block":
                    row["stack_temporary_mib"] = count_program(stack(name), chip)["temporary_mib"]
            except Exception as error:
                row["error"] = summarize(error)
            yield row


def describe(row: Row) -> str:
    """A row's figures, in a line."""
    return f"{row['mib_moved']:,.0f} MiB moved in {row['launches']} launches, peak {row['peak_mib']:,.0f} MiB"


def _cells(row: Row | None, *keys: str) -> list[str]:
    return ["" if row is None else f"{row[key]:,.0f}" if key in row else "failed" for key in keys]


def show(rows: list[Row], label: str, depth: int, console: Console) -> None:
    """Prints a table for each kind of model, and one of the kernels."""
    for group, title in MODEL_TITLES.items():
        columns = {"mib_moved": "MiB moved", "launches": "launches", "temporary_mib": "temporary MiB"}
        if group == "block":
            columns["stack_temporary_mib"] = f"temporary MiB, {depth} blocks"
        columns["peak_mib"] = "peak MiB"
        table = terminal.table(f"{title}, {label}", ["workload", "implementation"], list(columns.values()))
        for row in rows:
            if row["group"] == group:
                table.add_row(row["workload"], row["implementation"], *_cells(row, *columns))
        if table.row_count:
            console.print(table)
    twins = {row["workload"]: row for row in rows if row["implementation"] in (TWIN, NOT_FUSED)}
    keys = "mib_moved", "launches"
    kernels = terminal.table(
        f"Kernels, {label}", ["workload"], ["MiB moved", "launches", "MiB, twin or not fused", "launches"]
    )
    for row in rows:
        if row["group"] not in MODEL_TITLES and row["implementation"] == OURS:
            kernels.add_row(row["workload"], *_cells(row, *keys), *_cells(twins.get(row["workload"]), *keys))
    if kernels.row_count:
        console.print(kernels)
    console.print("Lower is better. A launch counts each operand and result once, however often it reads them.")
