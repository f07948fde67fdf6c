"""`Accumulator`: a matmul that has not run yet, as one of the matrices of an `Expression`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from pallas_te.kernels.expression import Deferred
from pallas_te.kernels.matmul import matmul
from pallas_te.kernels.matmul.config import MnMajor
from pallas_te.kernels.matmul.tuning import GemmKey
from pallas_te.kernels.target import Target
from pallas_te.numerics.recipe import Accumulation
from pallas_te.numerics.scheme import ScaleScheme


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accumulator(Deferred):
    """The arguments of `matmul`. Its value is that function's result, scaled, biased and rounded, in `shape`."""

    lhs: jax.Array
    rhs: jax.Array
    lhs_scale_inv: Any
    rhs_scale_inv: Any
    bias: jax.Array | None
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    accumulation: Accumulation = dataclasses.field(metadata={"static": True})
    scheme: ScaleScheme = dataclasses.field(metadata={"static": True})
    mn_major: MnMajor = dataclasses.field(metadata={"static": True})

    @property
    def key(self) -> GemmKey:
        has_bias = self.bias is not None
        return GemmKey.of(self.lhs, self.rhs, has_bias, self.dtype, self.accumulation, self.scheme, self.mn_major)

    @property
    def operands(self) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        return self.lhs, self.rhs, self.lhs_scale_inv, self.rhs_scale_inv

    def compute(self, target: Target) -> jax.Array:
        """Runs the matmul by itself."""
        options = self.dtype, self.accumulation, None, self.scheme, self.mn_major
        return matmul(target, *self.operands, self.bias, *options).reshape(self.shape)
