"""`Codes`: what a cast writes and a GEMM reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.numerics.scheme import ScaleScheme
from pallas_te.numerics.tiling import Tiling, move_to_end


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Codes:
    """A tensor's codes with their scales and their orientation. A pytree. Users see `QuantizedTensor` instead.

    Attributes:
      data: The codes. For an operand that the recipe leaves wide, the array itself.
      scale_inv: In `tiling`'s kernel layout, however the codes are stored, or `None` for a wide operand.
        Where fake quantization was given a bound, it is any array that broadcasts against the codes.
      tiling: What shares a scale, and which dimensions of the tensor are contracted.
      transposed: Whether `data` has the tensor's columns before its rows.
      amax: Under delayed scaling, the global amax that the cast found.
      is_gathered: Whether the tensor had to be gathered before it was cast.
      padded_shard: If the contracted dimensions are laid out in padded blocks, the `unaligned.Shard` that did so.
      tensor_scale_inv: Under a two-level scheme, the float32 that every block's inverse scale is multiplied by.
    """

    data: jax.Array
    scale_inv: Any
    tiling: Tiling = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    amax: jax.Array | None = None
    is_gathered: bool = dataclasses.field(default=False, metadata={"static": True})
    padded_shard: Any = dataclasses.field(default=None, metadata={"static": True})
    tensor_scale_inv: Any = None

    @property
    def scheme(self) -> ScaleScheme:
        return self.tiling.scheme

    @property
    def stored_tiling(self) -> Tiling:
        """`tiling`, against the dimensions of `data`."""
        return self.tiling.transposed() if self.transposed else self.tiling

    @property
    def is_k_major(self) -> bool:
        """Whether the contracted dimensions are the last of `data`, as Hopper's tensor cores need them."""
        return not self.stored_tiling.contracts_rows

    @property
    def batch(self) -> int:
        """How many dimensions are batch ones."""
        return self.data.ndim - self.tiling.rows - self.tiling.columns

    def contracting(self, contracts_rows: bool) -> "Codes":
        """The same codes for a sum over the tensor's rows, or its columns. Only a global scale serves both."""
        return dataclasses.replace(self, tiling=self.tiling._replace(contracts_rows=contracts_rows))

    def untransposed(self) -> "Codes":
        """With `data` in the tensor's own order."""
        if not self.transposed:
            return self
        return dataclasses.replace(self, data=move_to_end(self.data, self.batch, self.tiling.columns), transposed=False)

    def spread_scales(self) -> jax.Array:
        """The inverse scales, as float32 that broadcasts against `data`."""
        scales = self.stored_tiling.spread(self.scale_inv, self.data.shape)
        return scales * self.tensor_scale_inv if self.scheme.is_two_level else scales

    def dequantize(self) -> jax.Array:
        """The float32 values, in the order of `data`."""
        return self.data.astype(jnp.float32) * self.spread_scales()
