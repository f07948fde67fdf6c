"""The preset recipes by name, and the variants of the kernels that they run."""

from collections.abc import Iterator
from typing import NamedTuple, cast

from pallas_te.kernels.cast.per_block import Cast, Casts
from pallas_te.kernels.matmul.config import Flags, Scaling
from pallas_te.kernels.matmul.tuning import Case
from pallas_te.kernels.target import Chip
from pallas_te.numerics.formats import E4M3, INT8, Format, Int
from pallas_te.numerics.recipe import (
    MXFP8,
    Accumulation,
    BlockScaling,
    CurrentScaling,
    DelayedScaling,
    Int8,
    Matmul,
    Recipe,
    RowwiseScaling,
)
from pallas_te.numerics.rounding import Rounding
from pallas_te.numerics.tiling import MX, SQUARE, STRIP, Granularity

RECIPES = {
    "current": CurrentScaling(),
    "delayed": DelayedScaling(),
    "rowwise": RowwiseScaling(),
    "block": BlockScaling(),
    "mxfp8": MXFP8(),
    "int8": Int8(),
}
INT = Int(8)
# A matmul's scaling is named after its right operand's granularity.
SCALING_OF: dict[Granularity, Scaling] = {"tensor": "tensor", "row": "row", STRIP: "block", SQUARE: "square", MX: "mx"}


class Mode(NamedTuple):
    """How a matmul sums, scales and finds its operands. The sum of int8 codes is exact in either accumulation."""

    accumulation: Accumulation
    scaling: Scaling = "tensor"
    int8: bool = False
    mn_major: Flags = (False, False)

    @classmethod
    def of(cls, case: Case) -> "Mode":
        accumulation, scaling = cast(Accumulation, case.accumulation), cast(Scaling, case.scaling)
        return cls(accumulation, scaling, case.lhs == INT8.name, case.mn_major)

    def shapes(self, m: int, n: int, k: int) -> list[tuple[int, int]]:
        """Those of the two operands, as they are stored."""
        return [(k, rows) if first else (rows, k) for rows, first in zip((m, n), self.mn_major, strict=True)]

    def __str__(self) -> str:
        turned = "".join(f" {side}.T" for side, first in zip(("lhs", "rhs"), self.mn_major, strict=True) if first)
        if self.int8:
            return f"int8 {self.scaling}{turned}"
        return (self.accumulation if self.scaling == "tensor" else f"{self.scaling} {self.accumulation}") + turned


class Modes(NamedTuple):
    """Every mode that a chip has a kernel of its own for: FP8 with one scale, FP8 with more, and int8."""

    tensor: tuple[Mode, ...]
    tiled: tuple[Mode, ...]
    int8: tuple[Mode, ...]


_TILED = Mode("precise", "row"), Mode("precise", "square"), Mode("precise", "block")
_INT8 = tuple(Mode("precise", scaling, int8=True) for scaling in ("tensor", "row", "block", "square"))
# Blackwell's kernel has one accumulation, and takes codes with tensor scales as they lie. The first three of
# these are a dense layer's products.
_ORIENTED = (
    Mode("fast", mn_major=(False, True)),
    Mode("precise"),
    Mode("precise", mn_major=(True, True)),
    Mode("precise", mn_major=(True, False)),
)
_ORIENTED_INT8 = tuple(_INT8[0]._replace(mn_major=mode.mn_major) for mode in _ORIENTED if any(mode.mn_major))
MODES: dict[Chip, Modes] = {
    "hopper": Modes((Mode("fast"), Mode("precise")), (Mode("fast", "row"), *_TILED), _INT8),
    "blackwell": Modes(_ORIENTED, (*_TILED, Mode("precise", "mx")), (*_INT8, *_ORIENTED_INT8)),
}


def lacks(recipe: Recipe, chip: Chip, int8: bool) -> str | None:
    """What a GPU's tensor cores would need for `recipe`, given its chip and whether it multiplies `int8`."""
    if chip != "blackwell" and any(quantizer.granularity == MX for quantizer in recipe.quantizers):
        return "MX scales"
    if not int8 and any(quantizer.format.dtype == INT8 for quantizer in recipe.quantizers):
        return "int8 products"
    return None


def products(sizes: tuple[int, ...], dtype: str, bias: bool, recipe: Recipe, chip: Chip) -> Iterator[Case]:
    """Those of a dense layer's three matmuls that one of `RECIPES` quantizes."""
    tokens, inputs, outputs = sizes

    def case(how: Matmul | None, mnk: tuple[int, ...], out: str, mn_major: Flags, bias: bool = False) -> Case:
        assert how is not None and how.lhs is not None and how.rhs is not None
        # In the kernel's gradient x goes first, to give the kernel's layout.
        lhs, rhs = (how.rhs, how.lhs) if mn_major[0] else (how.lhs, how.rhs)
        formats = lhs.format.dtype.name, rhs.format.dtype.name
        (m, n, k), scaling = mnk, SCALING_OF[rhs.granularity]
        # Only Blackwell reads codes as the tensors lie, and only with one scale. Other casts put K last.
        stored = mn_major if chip == "blackwell" and scaling == "tensor" else (False, False)
        return Case(1, m, n, k, *formats, out, how.accumulation, bias, scaling, *stored)

    yield case(recipe.forward, (tokens, outputs, inputs), dtype, (False, True), bias)
    yield case(recipe.dlhs, (tokens, inputs, outputs), dtype, (False, False))
    if recipe.drhs is None:
        return
    # Outside bf16, a kernel's gradient has the kernel's own dtype, which may be float32.
    for out in dict.fromkeys([dtype] if dtype == "bfloat16" else [dtype, "float32"]):
        yield case(recipe.drhs, (inputs, outputs, tokens), out, (True, True))


def both_ways(
    granularity: Granularity, format: Format = E4M3, power_of_two: bool = False, rounding: Rounding = "nearest"
) -> Casts:
    """What training makes of a tensor: codes for a sum over its columns, and for one over its rows."""
    return tuple(
        Cast(format, granularity, contracts_rows, contracts_rows, power_of_two, rounding)
        for contracts_rows in (False, True)
    )
