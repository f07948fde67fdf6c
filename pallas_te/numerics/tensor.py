"""`QuantizedTensor`: codes that carry their own scale."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_te.numerics.formats import FORMATS, Format


def rotate[T](dims: tuple[T, ...], batch: int, count: int) -> tuple[T, ...]:
    """Moves the `count` entries that follow the first `batch` to the end: an N-D transpose."""
    return dims[:batch] + dims[batch + count :] + dims[batch : batch + count]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizedTensor:
    """A tensor `x` held as codes and an inverse scale, with `x ~ data * scale_inv`. A pytree.

    Get one from `quantize` or a norm, and pass it to `dense` in place of an array.

    Attributes:
      data: The codes, in x's shape.
      scale_inv: A float32 scalar. It is NaN if x held an infinity or a NaN.
      dtype: The dtype of x.
      transposed: Internal. If present, the same codes with x's first dimension last.
      carrier: Internal. Codes and scale carry no gradient, since JAX would give FP8 codes an
        FP8 cotangent, which flushes small gradients to zero. The gradient goes straight through
        to this wide array of x's shape instead. It is never read, so inside `jit` it costs
        nothing, and a tensor made outside any JAX transformation has none.
    """

    data: jax.Array
    scale_inv: jax.Array
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    transposed: jax.Array | None = None
    carrier: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of x."""
        return self.data.shape

    @property
    def ndim(self) -> int:
        """The rank of x."""
        return self.data.ndim

    @property
    def format(self) -> Format:
        """The format of the codes."""
        return FORMATS[self.data.dtype]

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """Returns `data * scale_inv` in `dtype` (default: x's), with a straight-through gradient."""
        data, scale_inv = lax.stop_gradient((self.data, self.scale_inv))
        # Tensors stacked by `vmap` or `scan` have one scale for each leading index.
        scale_inv = scale_inv.reshape(scale_inv.shape + (1,) * (data.ndim - scale_inv.ndim))
        value = (data.astype(jnp.float32) * scale_inv).astype(self.dtype if dtype is None else dtype)
        return value if self.carrier is None else straight_through(value, self.carrier)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CastWeight:
    """A weight together with its codes. It stands for `master`; the codes only save a cast."""

    master: jax.Array
    codes: QuantizedTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.master.shape

    @property
    def ndim(self) -> int:
        return self.master.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.master.dtype

    def operand(self, formats: set[Format | None]) -> jax.Array | QuantizedTensor:
        """The codes, if every product wants the weight in their format, or else the weight itself."""
        if formats != {self.codes.format}:
            return self.master
        return dataclasses.replace(self.codes, carrier=self.master)


@jax.custom_jvp
def straight_through(value: jax.Array, carrier: jax.Array) -> jax.Array:
    """Has the value of `value` and the derivative of `carrier`."""
    del carrier
    return value


@straight_through.defjvp
def _straight_through_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[1].astype(primals[0].dtype)
