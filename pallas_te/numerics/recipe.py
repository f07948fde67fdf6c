"""Recipes: data that says how each operand of each of a layer's three products is quantized."""

import dataclasses
from typing import Literal

from pallas_te.numerics.formats import E4M3, E5M2, Format, check_format

type Accumulation = Literal["fast", "precise"]


def _check_optional(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{name} must be a pallas_te.{kind.__name__} or None, got {value!r}.")


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """How one operand is quantized.

    Attributes:
      format: `E4M3` or `E5M2`.
      granularity: What shares a scale. `"tensor"` is one scale, from the operand's global amax.
    """

    format: Format
    granularity: Literal["tensor"] = "tensor"

    def __post_init__(self) -> None:
        check_format("Quantizer's format", self.format)
        if self.granularity != "tensor":
            raise ValueError(f"Quantizer's granularity must be 'tensor', got {self.granularity!r}.")


@dataclasses.dataclass(frozen=True)
class Matmul:
    """How one product is computed.

    Attributes:
      lhs: The left operand's quantizer, or `None` to leave it wide.
      rhs: The same for the right operand. With only one quantizer, that operand is rounded
        to its format and the product runs in the compute dtype.
      accumulation: `"fast"` leaves the whole sum to the tensor cores, whose FP8 accumulator
        is shorter than float32. `"precise"` moves it to float32 every 128 terms.
    """

    lhs: Quantizer | None
    rhs: Quantizer | None
    accumulation: Accumulation = "precise"

    def __post_init__(self) -> None:
        _check_optional("Matmul's lhs", self.lhs, Quantizer)
        _check_optional("Matmul's rhs", self.rhs, Quantizer)
        if self.accumulation not in ("fast", "precise"):
            raise ValueError(f"Matmul's accumulation must be 'fast' or 'precise', got {self.accumulation!r}.")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The three products of `y = x @ w`. One that is `None` runs unquantized.

    Attributes:
      forward: Gives y. Its `lhs` is x and its `rhs` is w.
      dlhs: Gives x's gradient. Its `lhs` is y's gradient and its `rhs` is w.
      drhs: Gives w's gradient. Its `lhs` is y's gradient and its `rhs` is x.
      recast: Save memory rather than time. The backward pass casts the weights again, and also
        any norm's or activation's output, whose input it keeps anyway. No result changes.
    """

    forward: Matmul | None
    dlhs: Matmul | None
    drhs: Matmul | None
    recast: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("forward", "dlhs", "drhs"):
            _check_optional(f"Recipe's {name}", getattr(self, name), Matmul)


def CurrentScaling(*, forward_format: Format = E4M3, gradient_format: Format = E5M2, recast: bool = False) -> Recipe:
    """One scale a tensor, from the amax it has now. Accumulates fast forward, precisely backward.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> CurrentScaling().dlhs.lhs
    Quantizer(format=E5M2, granularity='tensor')
    """
    value, gradient = Quantizer(forward_format), Quantizer(gradient_format)
    backward = Matmul(gradient, value, "precise")
    return Recipe(Matmul(value, value, "fast"), backward, backward, recast=recast)
