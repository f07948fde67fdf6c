"""The table of what `convert_function` does with each product."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pallas_te.conversion.decisions import Decision
from pallas_te.numerics.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Row:
    """One product.

    Attributes:
      path: Its weight's path, as rules match it, or `""` if it has no weight.
      operands: The shapes of its two operands, or of the weight of a call that hides its products.
      work: Its multiply-adds in the forward pass, over all iterations of a `scan`. `None` for such a call.
      recipe: What it runs with, or `None` if it stays as it is.
      reason: Why, or `""` for a product that has the function's recipe.
    """

    path: str
    operands: tuple[tuple[int, ...], ...]
    work: int | None
    recipe: Recipe | None
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class ProductTable:
    """Prints as a table, with `print` or with `rich`.

    Attributes:
      rows: A `Row` for each product, in the order of the forward pass.
    """

    rows: tuple[Row, ...]

    @classmethod
    def of(cls, decisions: Sequence[Decision]) -> "ProductTable":
        rows = []
        for decision in decisions:
            product, work = decision.product, decision.product.work
            shapes = [getattr(variable.aval, "shape", ()) for variable in product.equation.invars]
            if work is None:
                paths = {weight.source.path: shapes[weight.position] for weight in reversed(product.weights)}
                rows += [Row("/".join(path), (shape,), None, None, decision.reason) for path, shape in paths.items()]
            else:
                path = "/".join(decision.weight.source.path) if decision.weight else ""
                rows.append(Row(path, tuple(shapes[:2]), work, decision.recipe, decision.reason))
        return cls(tuple(rows))

    @property
    def share(self) -> float:
        """The share of the rows' work that is quantized, from 0 to 1."""
        return sum(row.work or 0 for row in self.rows if row.recipe) / self._total_work

    @property
    def _total_work(self) -> int:
        return max(sum(row.work or 0 for row in self.rows), 1)

    def __rich__(self) -> Table:
        caption = f"{self.share:.1%} of the matmul work is quantized."
        if any(row.work is None for row in self.rows):
            caption += " Work marked ? is not counted."
        table = Table(caption=caption)
        for heading in ("Weight", "Operands", "Work", "Quantized", "Why"):
            table.add_column(heading, justify="right" if heading == "Work" else "left", overflow="fold")
        total = self._total_work
        for row in self.rows:
            operands = " x ".join(str(list(shape)) for shape in row.operands)
            work = "?" if row.work is None else f"{row.work / total:.1%}"
            add_row(table, row.recipe, row.path, operands, work, reason=row.reason)
        return table

    def __repr__(self) -> str:
        return as_text(self)


def add_row(table: Table, recipe: Recipe | None, *cells: str, reason: str) -> None:
    """Adds a row that ends in the recipe and the reason."""
    texts = map(Text, (*cells, _describe(recipe), reason))  # A pattern's brackets would be read as markup.
    table.add_row(*texts, style=None if recipe else "yellow")


def as_text(table: Any) -> str:
    """What `rich` would print, without colours."""
    console = Console(file=(text := io.StringIO()), width=120, force_jupyter=False, color_system=None)
    console.print(table)
    return text.getvalue().rstrip()


def _describe(recipe: Recipe | None) -> str:
    if recipe is None:
        return "no"
    if recipe.forward is None or (quantizer := recipe.forward.rhs or recipe.forward.lhs) is None:
        return "backward only"
    scales = "delayed" if recipe.history else quantizer.scheme.description
    return f"{quantizer.format!r}, {scales}"
