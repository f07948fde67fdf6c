"""Recipes: data that says how each operand of each of a layer's three products is quantized."""

import dataclasses
from typing import Literal

from pallas_te.numerics.formats import (
    E4M3,
    E5M2,
    Format,
    Int,
    MiniFloat,
    brief_repr,
    check_count,
    check_flag,
    check_format,
)
from pallas_te.numerics.rounding import ROUNDINGS, Rounding
from pallas_te.numerics.scheme import BLOCK, MX, SQUARE, Granularity, ScaleScheme

type Accumulation = Literal["fast", "precise"]
type Algorithm = Literal["max", "most_recent"]

_MAX_MARGIN = 16  # E4M3 spans under 18 binades, so with more every value would round to zero.


def _check_optional(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{name} must be a pallas_te.{kind.__name__} or None, got {value!r}.")


@dataclasses.dataclass(frozen=True, repr=False)
class Quantizer:
    """How one operand is quantized.

    Attributes:
      format: `E4M3`, `E5M2`, an `Int` or a `MiniFloat`.
      granularity: What shares a scale: the whole `"tensor"`; a `"row"`, which is all that one sum of
        the product reads; `(1, 128)`, 128 neighbours along the contraction; a `(128, 128)` block; or
        `(1, 32)`, the MX formats' block, which is for FP8 and always has `power_of_two`.
      power_of_two: Round scales down to powers of two, so that scaling itself is exact.
      history: With `"tensor"`: take the scale from the amaxes of this many earlier optimizer steps,
        which only a layer can keep. With 0 it comes from the operand itself.
      margin: With a history: leave room for values `2**margin` times its amax.
      algorithm: With a history: use its `"max"`, or its `"most_recent"` entry.
      rounding: `"nearest"` (ties to even); `"stochastic"`, for FP8 and integers, which needs a `key`;
        or `"half_up"`, for integers.
      clip_gradient: Zero the gradient of each value that this cast clipped. A backward product ignores it.
    """

    format: Format
    granularity: Granularity = "tensor"
    _: dataclasses.KW_ONLY
    power_of_two: bool = False
    history: int = 0
    margin: int = 0
    algorithm: Algorithm = "max"
    rounding: Rounding = "nearest"
    clip_gradient: bool = False

    def __post_init__(self) -> None:
        check_format("Quantizer's format", self.format)
        if isinstance(self.granularity, list):
            object.__setattr__(self, "granularity", tuple(self.granularity))
        self.scheme.check_format(self.format)
        check_flag("power_of_two", self.power_of_two)
        if self.scheme.needs_power_of_two:
            object.__setattr__(self, "power_of_two", True)
        check_flag("clip_gradient", self.clip_gradient)
        if self.rounding not in ROUNDINGS:
            raise ValueError(f"rounding must be 'nearest', 'stochastic' or 'half_up', got {self.rounding!r}.")
        if self.rounding == "half_up" and not isinstance(self.format, Int):
            raise ValueError(f"rounding='half_up' is for an Int, got format {self.format}.")
        if self.is_stochastic and isinstance(self.format, MiniFloat):
            raise ValueError(f"rounding='stochastic' is for FP8 or an Int, got format {self.format}.")
        if self.clip_gradient and self.has_blocks:
            raise ValueError(f"clip_gradient needs granularity 'tensor' or 'row', got {self.granularity}.")
        check_count("history", self.history, 0)
        check_count("margin", self.margin, 0, _MAX_MARGIN)
        if self.algorithm not in ("max", "most_recent"):
            raise ValueError(f"algorithm must be 'max' or 'most_recent', got {self.algorithm!r}.")
        if self.history and not self.scheme.is_global:
            raise ValueError(
                f"A history holds one amax a step, so it needs granularity 'tensor', got {self.granularity!r}. "
                "Row and block scales come from the operand itself: leave history out."
            )
        if not self.history and (self.margin or self.algorithm != "max"):
            raise ValueError("margin and algorithm apply to an amax history. Give history= too, or leave them out.")

    @property
    def scheme(self) -> ScaleScheme:
        """Internal. What follows from `granularity`."""
        return ScaleScheme.of(self.granularity)

    @property
    def needs_amax_pass(self) -> bool:
        """Internal. Whether a cast has to wait for the whole tensor's amax."""
        return self.scheme.is_global and not self.history

    @property
    def has_blocks(self) -> bool:
        """Whether the scale changes along the contraction."""
        return self.scheme.has_blocks

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "stochastic"

    def without_history(self) -> "Quantizer":
        """The same, with the scale from the operand's own amax."""
        return dataclasses.replace(self, history=0, margin=0, algorithm="max")

    def __repr__(self) -> str:
        return brief_repr(self)


@dataclasses.dataclass(frozen=True, repr=False)
class Matmul:
    """How one product is computed.

    Attributes:
      lhs: The left operand's quantizer, or `None` to leave it wide.
      rhs: The same for the right operand. With only one quantizer, that operand is rounded
        to its format and the product runs in the compute dtype.
      accumulation: `"fast"` leaves the whole sum to the tensor cores, whose FP8 accumulator
        is shorter than float32. `"precise"` moves it to float32 every 128 terms.
        Integers are summed exactly either way.
      fake: Dequantize both operands and multiply them in the compute dtype, rather than multiply their codes.
      reuse_codes: For a backward product: take the forward pass's codes as `rhs`, instead of the
        original. Their inverse scales are first multiplied into the incoming gradient.
    """

    lhs: Quantizer | None
    rhs: Quantizer | None
    accumulation: Accumulation = "precise"
    _: dataclasses.KW_ONLY
    fake: bool = False
    reuse_codes: bool = False

    @property
    def multiplies_codes(self) -> bool:
        return self.lhs is not None and self.rhs is not None and not self.fake

    def __repr__(self) -> str:
        return brief_repr(self)

    def __post_init__(self) -> None:
        _check_optional("Matmul's lhs", self.lhs, Quantizer)
        _check_optional("Matmul's rhs", self.rhs, Quantizer)
        if self.accumulation not in ("fast", "precise"):
            raise ValueError(f"Matmul's accumulation must be 'fast' or 'precise', got {self.accumulation!r}.")
        check_flag("Matmul's fake", self.fake)
        check_flag("Matmul's reuse_codes", self.reuse_codes)
        if self.lhs is None or self.rhs is None or self.fake:
            return
        self.lhs.scheme.check_partner(self.rhs.scheme)
        if self.lhs.has_blocks and self.accumulation == "fast":
            raise ValueError("Block scales are applied as the sum moves to float32. Use accumulation='precise'.")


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
        if len(lengths := {quantizer.history for quantizer in self.quantizers} - {0}) > 1:
            raise ValueError(f"A Recipe's quantizers must agree on the length of the history, got {sorted(lengths)}.")
        if self.forward and self.forward.reuse_codes:
            raise ValueError("reuse_codes is for a Recipe's dlhs and drhs: the forward product makes the codes.")
        for name, product, side in (("dlhs", self.dlhs, "rhs"), ("drhs", self.drhs, "lhs")):
            if product is None:
                continue
            source = getattr(self.forward, side, None)
            if product.reuse_codes and (source is None or source.has_blocks):
                raise ValueError(
                    f"Recipe's {name} reuses the codes of the forward product's {side}, so that needs a Quantizer "
                    f"with granularity 'tensor' or 'row', got {source}."
                )
            if product.reuse_codes and self.history:
                raise ValueError(f"Recipe's {name} cannot reuse codes under delayed scaling. Leave history out.")

    @property
    def quantizers(self) -> list[Quantizer]:
        """Those of every operand that has one."""
        products = filter(None, (self.forward, self.dlhs, self.drhs))
        return [quantizer for product in products for quantizer in (product.lhs, product.rhs) if quantizer]

    @property
    def is_stochastic(self) -> bool:
        """Whether it needs a key."""
        return any(quantizer.is_stochastic for quantizer in self.quantizers)

    @property
    def history(self) -> int:
        """How many steps' amaxes a layer keeps for this recipe: 0 if it needs no state."""
        return max((quantizer.history for quantizer in self.quantizers), default=0)


def CurrentScaling(*, forward_format: Format = E4M3, gradient_format: Format = E5M2, recast: bool = False) -> Recipe:
    """One scale a tensor, from the amax it has now. Accumulates fast forward, precisely backward.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> CurrentScaling().dlhs.lhs
    Quantizer(format=E5M2)
    """
    return _fast_forward(Quantizer(forward_format), Quantizer(gradient_format), recast)


def DelayedScaling(
    *,
    history: int = 1024,
    margin: int = 0,
    algorithm: Algorithm = "max",
    forward_format: Format = E4M3,
    gradient_format: Format = E5M2,
    recast: bool = False,
) -> Recipe:
    """One scale a tensor, from the amaxes of earlier steps, so that a cast takes one pass.

    The layers keep the history and `with_scaling_state` moves it. Values beyond its amax saturate.

    Args:
      history: How many optimizer steps to remember.
      margin: As in `Quantizer`.
      algorithm: As in `Quantizer`.
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.
    """
    check_count("history", history, 1)
    value = Quantizer(forward_format, history=history, margin=margin, algorithm=algorithm)
    return _fast_forward(value, dataclasses.replace(value, format=gradient_format), recast)


def RowwiseScaling(
    *, forward_format: Format = E4M3, gradient_format: Format = E4M3, power_of_two: bool = False, recast: bool = False
) -> Recipe:
    """A scale for each row of a product's left operand and each column of its right one.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      power_of_two: As in `Quantizer`.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.
    """
    value = Quantizer(forward_format, "row", power_of_two=power_of_two)
    return _fast_forward(value, dataclasses.replace(value, format=gradient_format), recast)


def BlockScaling(
    *, forward_format: Format = E4M3, gradient_format: Format = E4M3, power_of_two: bool = False, recast: bool = False
) -> Recipe:
    """DeepSeek-V3's recipe: 1 x 128 blocks for activations and gradients, 128 x 128 for weights.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      power_of_two: As in `Quantizer`.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> BlockScaling(power_of_two=True).forward.rhs
    Quantizer(format=E4M3, granularity=(128, 128), power_of_two=True)
    """
    value = Quantizer(forward_format, BLOCK.granularity, power_of_two=power_of_two)
    weight = dataclasses.replace(value, granularity=SQUARE.granularity)
    gradient = dataclasses.replace(value, format=gradient_format)
    return Recipe(Matmul(value, weight), Matmul(gradient, weight), Matmul(gradient, value), recast=recast)


def MXFP8(*, forward_format: Format = E4M3, gradient_format: Format = E4M3, recast: bool = False) -> Recipe:
    """An E8M0 scale, a power of two, for each 32 values along the contraction. Blackwell's tensor cores apply them.

    Args:
      forward_format: The format of inputs and weights.
      gradient_format: The format of incoming gradients.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> MXFP8().forward.rhs
    Quantizer(format=E4M3, granularity=(1, 32), power_of_two=True)
    """
    value, gradient = Quantizer(forward_format, MX.granularity), Quantizer(gradient_format, MX.granularity)
    return Recipe(Matmul(value, value), Matmul(gradient, value), Matmul(gradient, value), recast=recast)


def Int8(*, stochastic: bool = False, weight_gradient: bool = False, recast: bool = False) -> Recipe:
    """int8, with a scale for each row of a product's left operand and each column of its right one.

    Args:
      stochastic: Round incoming gradients stochastically, so that small ones count on average. It needs a key.
      weight_gradient: Quantize the product that gives the weight's gradient too. It sums over all
        tokens, so one large token sets the scale of the rest, and by default it stays wide.
      recast: As in `Recipe`.

    Returns:
      A `Recipe`.

    >>> Int8(stochastic=True).dlhs.lhs
    Quantizer(format=Int(8), granularity='row', rounding='stochastic')
    """
    check_flag("stochastic", stochastic)
    check_flag("weight_gradient", weight_gradient)
    value = Quantizer(Int(8), "row")
    backward = Matmul(dataclasses.replace(value, rounding="stochastic") if stochastic else value, value)
    return Recipe(Matmul(value, value), backward, backward if weight_gradient else None, recast=recast)


def _fast_forward(value: Quantizer, gradient: Quantizer, recast: bool) -> Recipe:
    backward = Matmul(gradient, value, "precise")
    return Recipe(Matmul(value, value, "fast"), backward, backward, recast=recast)
