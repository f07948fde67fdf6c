"""What a cast is asked for, and what it gives."""

from typing import Any, NamedTuple

import jax

from pallas_te.kernels.expression import Expression
from pallas_te.numerics import scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.formats import E2M1, Format
from pallas_te.numerics.rounding import Noise, Rounding
from pallas_te.numerics.scheme import NV_BLOCK, TENSOR, ScaleScheme
from pallas_te.numerics.tiling import Tiling, rotate


class CastSpec(NamedTuple):
    """One set of codes to make.

    Attributes:
      format: The codes' format.
      scheme: What shares a scale.
      contracts_rows: Whether the GEMM that reads the codes sums over the rows.
      transposed: Whether the codes are stored with the columns before the rows.
      power_of_two: Whether scales are rounded down to a power of two.
      rounding: How the codes are rounded.
      four_over_six: As in `Quantizer`.
      rotated: Whether the codes are those of the value after the Hadamard rotation along the contraction.
    """

    format: Format
    scheme: ScaleScheme = TENSOR
    contracts_rows: bool = False
    transposed: bool = False
    power_of_two: bool = False
    rounding: Rounding = "nearest"
    four_over_six: bool = False
    rotated: bool = False

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "stochastic"

    def tiling(self, value: Expression) -> Tiling:
        """Describes the scales. A parts axis counts as a column dimension."""
        batch, rows, _ = value.dims
        return Tiling(self.scheme, rows, len(value.shape) - batch - rows, self.contracts_rows)

    def stored[T](self, value: Expression, dims: tuple[T, ...]) -> tuple[T, ...]:
        """Puts an entry for each dimension of the value in the order of the codes' dimensions."""
        return rotate(dims, value.dims.batch, value.dims.rows) if self.transposed else dims

    def scale(self, amax: jax.Array) -> jax.Array:
        return scaling.scale_from_amax(amax, self.format, self.power_of_two)

    def codes(
        self, value: Expression, data: jax.Array, scale_inv: jax.Array | None, tensor_scale_inv: Any = None
    ) -> Codes:
        """Gives a kernel's flat outputs their shapes."""
        tiling = self.tiling(value)
        if scale_inv is not None:
            scale_inv = scale_inv.reshape(tiling.scale_shape(value.shape))
        data = data.reshape(self.stored(value, value.shape))
        return Codes(data, scale_inv, tiling, self.transposed, tensor_scale_inv=tensor_scale_inv)


type CastSpecs = tuple[CastSpec, ...]
# These have an entry for each spec.
type Amaxes = tuple[jax.Array | None, ...]
type Noises = tuple[Noise | None, ...]


def plain_and_rotated(contracts_rows: bool = True) -> CastSpecs:
    """What to give `measure` for a tensor's amax, and then for its amax after the Hadamard rotation."""
    plain = CastSpec(E2M1, NV_BLOCK, contracts_rows)
    return plain, plain._replace(rotated=True)


class CastResult(NamedTuple):
    """What `cast` gives.

    Attributes:
      codes: For each spec. If the caller gave the scale, or there was none, their `scale_inv` is `None`.
      amax: If asked for, a float32 vector whose maximum is the value's amax.
      column_sums: If asked for, float32 `(parts, *columns)`.
    """

    codes: tuple[Codes, ...]
    amax: Any = None
    column_sums: Any = None
