"""The preset recipes by name, and the variants of the kernels that they run."""

from typing import NamedTuple

from pallas_te.kernels.blocks import Cast, Casts
from pallas_te.kernels.matmul_config import Scaling
from pallas_te.numerics.formats import E4M3, Format
from pallas_te.numerics.recipe import Accumulation, BlockScaling, CurrentScaling, DelayedScaling, RowwiseScaling
from pallas_te.numerics.tiling import SQUARE, STRIP, Granularity

RECIPES = {
    "current": CurrentScaling(),
    "delayed": DelayedScaling(),
    "rowwise": RowwiseScaling(),
    "block": BlockScaling(),
}
# A matmul's scaling is named after its right operand's granularity.
SCALING_OF: dict[Granularity, Scaling] = {"tensor": "tensor", "row": "row", STRIP: "block", SQUARE: "square"}


class Mode(NamedTuple):
    """How a matmul sums and scales."""

    accumulation: Accumulation
    scaling: Scaling = "tensor"

    def __str__(self) -> str:
        return self.accumulation if self.scaling == "tensor" else f"{self.scaling} {self.accumulation}"


TENSOR_MODES = Mode("fast"), Mode("precise")
TILED_MODES = Mode("fast", "row"), Mode("precise", "row"), Mode("precise", "square"), Mode("precise", "block")


def both_ways(granularity: Granularity, format: Format = E4M3, power_of_two: bool = False) -> Casts:
    """What training makes of a tensor: codes for a sum over its columns, and for one over its rows."""
    return tuple(Cast(format, granularity, over_rows, over_rows, power_of_two) for over_rows in (False, True))
