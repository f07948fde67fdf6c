"""What a fused epilogue is asked for, and what it gives."""

import dataclasses
from typing import Any, NamedTuple

from pallas_te.kernels.cast.spec import CastSpecs
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.scheme import TENSOR, ScaleScheme


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpilogueRequest:
    """What to make of a formula of an accumulator.

    Attributes:
      specs: Codes. Those with a global scale are cast at a given one.
      wide: Write the value, in the accumulator's dtype.
      amax: Find its amax.
      rotated_amax: With `amax`: also find the one after the Hadamard rotation along the rows.
      column_sums: Sum it over rows.
      keeps_product: Also write the matmul's own result.
    """

    specs: CastSpecs = ()
    wide: bool = False
    amax: bool = False
    rotated_amax: bool = False
    column_sums: bool = False
    keeps_product: bool = False

    @property
    def scheme(self) -> ScaleScheme:
        return self.specs[0].scheme if self.specs else TENSOR


class EpilogueResults(NamedTuple):
    """What an `EpilogueRequest` asked for, in the shapes of `CastResult` and `SweepResults`. The rest is `None`."""

    codes: tuple[Codes, ...] = ()
    wide: Any = None
    amax: Any = None
    column_sums: Any = None
    product: Any = None
    rotated_amax: Any = None
