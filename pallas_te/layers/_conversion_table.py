"""The table of what `convert` did to each layer."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from flax import linen as nn
from flax import nnx
from rich.table import Table

from pallas_te.conversion.rules import LayerRecipe, Path
from pallas_te.conversion.table import add_row, as_text
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops.context import resolve_recipe

NOT_CONVERTED = "outside any converted model"
_ATTENTION = nn.MultiHeadDotProductAttention, nnx.MultiHeadAttention
_CONVOLUTIONS = nn.Conv, nn.ConvLocal, nn.ConvTranspose, nnx.Conv, nnx.ConvTranspose


@dataclasses.dataclass(frozen=True)
class Row:
    """One module.

    Attributes:
      path: Its path, as rules match it.
      layer: The name of its class.
      weights: How many weights it holds itself, without biases and norms' scales.
      recipe: What its products run with, or `None` if they are not quantized.
      reason: Why, or `""` for a layer that has the model's recipe.
    """

    path: str
    layer: str
    weights: int
    recipe: Recipe | None
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class ConversionTable:
    """Prints as a table, with `print` or with `rich`.

    Attributes:
      rows: A `Row` for each module that has weights or products of its own.
    """

    rows: tuple[Row, ...]

    def __rich__(self) -> Table:
        total = sum(row.weights for row in self.rows)
        quantized = sum(row.weights for row in self.rows if row.recipe)
        table = Table(caption=f"{quantized:,} of {total:,} weights are in quantized layers.")
        for heading in ("Path", "Layer", "Weights", "Quantized", "Why"):
            table.add_column(heading, justify="right" if heading == "Weights" else "left", overflow="fold")
        for row in self.rows:
            add_row(table, row.recipe, row.path, row.layer, f"{row.weights:,}", reason=row.reason)
        return table

    def __repr__(self) -> str:
        return as_text(self)


def rows_of(path: Path, layer: Any, parameters: Mapping[str, Any], verdict: LayerRecipe | str | None) -> list[Row]:
    """The row, if any, of a module with these parameters of its own.

    `verdict` is a dense layer's recipe, or why it has none. It is `None` for any other module.
    """
    # Weights are told by name as well as by rank, since stacked layers have vectors of rank 2.
    least_rank = 2 if verdict is None else 0
    shapes = [
        value.shape
        for name, value in parameters.items()
        if not name.endswith(("bias", "scale")) and getattr(value, "ndim", 0) >= least_rank
    ]
    recipe = None
    if isinstance(layer, _ATTENTION):
        reason = "attention's scores and weighted sum have no weights"
    elif not shapes and (verdict is None or not parameters):
        return []
    elif isinstance(verdict, LayerRecipe):
        recipe = resolve_recipe(verdict.recipe)
        reason = verdict.source
        if not reason and not recipe:
            reason = "the recipe is None"
    else:
        reason = verdict or why_not_dense(layer)
    return [Row("/".join(path), type(layer).__name__, sum(map(math.prod, shapes)), recipe, reason)]


def why_not_dense(layer: Any) -> str:
    """What a module with parameters is, if it is no dense layer."""
    if isinstance(layer, _CONVOLUTIONS):
        return "a convolution"
    if isinstance(layer, nn.Embed | nnx.Embed):
        return "an embedding: neither the lookup nor attend is quantized"
    return "a norm" if type(layer).__name__.endswith("Norm") else "raw weights in a custom module"
