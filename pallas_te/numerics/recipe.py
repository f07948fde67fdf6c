"""Recipes: data that says how each operand of each of a layer's three products is quantized."""

import dataclasses
from typing import Literal

from pallas_te.numerics.formats import (
    Format,
    Int,
    MiniFloat,
    brief_repr,
    check_count,
    check_flag,
    check_format,
)
from pallas_te.numerics.rounding import ROUNDINGS, Rounding
from pallas_te.numerics.scheme import Granularity, ScaleScheme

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
      format: `E4M3`, `E5M2`, `E2M1`, an `Int` or a `MiniFloat`.
      granularity: What shares a scale: the whole `"tensor"`; a `"row"`, which is all that one sum of
        the product reads; `(1, 128)`, 128 neighbours along the contraction; a `(128, 128)` block;
        `(1, 32)`, the MX formats' block, which is for FP8 and always has `power_of_two`; or NVFP4's `(1, 16)`
        or `(16, 16)`, which are for `E2M1`, and whose E4M3 scales are relative to one for the whole tensor.
      power_of_two: Round scales down to powers of two, so that scaling itself is exact.
      history: With `"tensor"`: take the scale from the amaxes of this many earlier optimizer steps,
        which only a layer can keep. With 0 it comes from the operand itself.
      margin: With a history: leave room for values `2**margin` times its amax.
      algorithm: With a history: use its `"max"`, or its `"most_recent"` entry.
      rounding: `"nearest"` (ties to even); `"stochastic"`, for the hardware's floats and integers, which needs a `key`;
        or `"half_up"`, for integers.
      clip_gradient: Zero the gradient of each value that this cast clipped. A backward product ignores it.
      four_over_six: With NVFP4's blocks: each tries taking its amax to 4 as well as to 6, and keeps the scale
        with the smaller squared error.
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
    four_over_six: bool = False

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
            raise ValueError(f"rounding='stochastic' is for FP8 or an Int, or E2M1, got format {self.format}.")
        if self.clip_gradient and self.has_blocks:
            raise ValueError(f"clip_gradient needs granularity 'tensor' or 'row', got {self.granularity}.")
        self._check_two_level()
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

    def _check_two_level(self) -> None:
        check_flag("four_over_six", self.four_over_six)
        if self.power_of_two and self.scheme.is_two_level:
            raise ValueError(f"Blocks of {self.granularity} have E4M3 scales, so they cannot have power_of_two.")
        if self.four_over_six and not self.scheme.is_two_level:
            raise ValueError(f"four_over_six needs granularity (1, 16) or (16, 16), got {self.granularity!r}.")
        if self.four_over_six and self.is_stochastic:
            raise ValueError("four_over_six compares the errors of rounding to nearest, so it cannot be stochastic.")

    @property
    def scheme(self) -> ScaleScheme:
        """Internal. What follows from `granularity`."""
        return ScaleScheme.of(self.granularity)

    @property
    def needs_amax_pass(self) -> bool:
        """Internal. Whether a cast has to wait for the whole tensor's amax."""
        return (self.scheme.is_global and not self.history) or self.scheme.is_two_level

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
      hadamard: For the weight's gradient in NVFP4: rotate both operands, 16 tokens at a time, before they are cast.
        That spreads an outlier over its block, and cancels in the product.
    """

    lhs: Quantizer | None
    rhs: Quantizer | None
    accumulation: Accumulation = "precise"
    _: dataclasses.KW_ONLY
    fake: bool = False
    reuse_codes: bool = False
    hadamard: bool = False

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
        check_flag("Matmul's hadamard", self.hadamard)
        if self.hadamard and not all(each and each.scheme.is_two_level for each in (self.lhs, self.rhs)):
            raise ValueError(f"hadamard needs NVFP4's blocks in both operands, got {self.lhs} and {self.rhs}.")
        if self.hadamard and self.reuse_codes:
            raise ValueError("hadamard rotates the operands before they are cast, so it cannot go with reuse_codes.")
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
        if any(product and product.hadamard for product in (self.forward, self.dlhs)):
            raise ValueError("hadamard is for a Recipe's drhs, which sums over tokens. Leave it out of the others.")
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
    def has_two_level_scales(self) -> bool:
        """Internal. Whether any operand is NVFP4."""
        return any(quantizer.scheme.is_two_level for quantizer in self.quantizers)

    @property
    def history(self) -> int:
        """How many steps' amaxes a layer keeps for this recipe: 0 if it needs no state."""
        return max((quantizer.history for quantizer in self.quantizers), default=0)
