"""The numerics report as data, as a table and as a plot."""

import dataclasses
import io
import math
import os
from typing import Any, Final

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

TENSORS: Final = ("activation", "weight", "gradient")


@dataclasses.dataclass(frozen=True)
class Row:
    """One tensor of one product. Two GEMMs read it. Where they cast it differently, each figure is the worse.

    Attributes:
      layer: The path of the kernel, with `[i]` for a layer of a stack and `#2` for a second use.
      tensor: `"activation"`, `"weight"`, or `"gradient"`, which is the gradient of the product's output.
      format: What it is cast to.
      amax: Its largest magnitude. If that is not finite, the other figures are NaN.
      flushed: The share of its non-zero values that became zero.
      saturated: The share of its non-zero values that lay beyond the format's range at their scale.
      error: The L2 norm of what the cast changed, relative to the tensor's.
    """

    layer: str
    tensor: str
    format: str
    amax: float
    flushed: float
    saturated: float
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class NumericsReport:
    """The result of `numerics_report`. Print it for a table.

    Attributes:
      rows: One for each tensor that a product casts, with the fields `layer`, `tensor`, `format`,
        `amax`, `flushed`, `saturated` and `error`.
    """

    rows: tuple[Row, ...]

    def __rich__(self) -> Table:
        figures = (Column(name, justify="right") for name in ("amax", "flushed", "saturated", "error"))
        table = Table(Column("layer", overflow="fold"), "tensor", "format", *figures, box=box.SIMPLE_HEAD)
        for previous, row in zip((None, *self.rows), self.rows, strict=False):
            layer = "" if previous and previous.layer == row.layer else row.layer
            shares = map(_percent, (row.flushed, row.saturated, row.error))
            style = None if math.isfinite(row.amax) else "bold red"
            table.add_row(Text(layer), row.tensor, row.format, f"{row.amax:.3g}", *shares, style=style)
        return table

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws each figure for each layer. Returns the matplotlib `Figure`, and saves it if there is a `path`."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("Plotting a numerics report needs matplotlib: pip install matplotlib.") from error

        places = {layer: place for place, layer in enumerate(dict.fromkeys(row.layer for row in self.rows))}
        figure = Figure(figsize=(12, 1.6 + 0.2 * len(places)), dpi=120, layout="constrained")
        panels = dict(zip(("amax", "flushed", "saturated", "error"), figure.subplots(1, 4, sharey=True), strict=True))
        for name, axes in panels.items():
            for tensor, marker in zip(TENSORS, "os^", strict=True):
                rows = [row for row in self.rows if row.tensor == tensor]
                values = [getattr(row, name) * (1 if name == "amax" else 100) for row in rows]
                axes.plot(values, [places[row.layer] for row in rows], marker, markersize=4, alpha=0.8, label=tensor)
            axes.set_title(name if name == "amax" else f"{name} (%)")
            axes.grid(alpha=0.3)
            if name != "amax":
                right = max(axes.get_xlim()[1], 1)
                axes.set_xlim(-0.04 * right, right)
        if any(0 < row.amax < math.inf for row in self.rows):
            panels["amax"].set_xscale("log", nonpositive="mask")
        broken = {row.layer for row in self.rows if not math.isfinite(row.amax)}
        labels = [f"{layer} (not finite)" if layer in broken else layer for layer in places]
        panels["amax"].set_yticks(range(len(places)), labels, fontsize=8)
        panels["amax"].set_ylim(len(places) - 0.5, -0.5)
        figure.legend(*panels["amax"].get_legend_handles_labels(), loc="outside upper right", ncols=3)
        if path is not None:
            figure.savefig(os.path.expanduser(path))
        return figure


def _percent(share: float) -> str:
    if not share:
        return "0"
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share:.2%}"
