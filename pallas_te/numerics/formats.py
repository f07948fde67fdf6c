"""The narrow formats that tensors are cast to, and the wide dtypes they are cast from."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

WIDE_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """A storage format for quantized codes.

    Attributes:
      name: How the format is spelled in `pallas_te`.
      dtype: The dtype of its codes.
      max: The largest finite code.
    """

    name: str
    dtype: np.dtype
    max: float

    def encode(self, scaled: jax.Array) -> jax.Array:
        """Saturates float32 values at `max` and rounds them to nearest even. NaN stays NaN."""
        return jnp.clip(scaled, -self.max, self.max).astype(self.dtype)

    def __repr__(self) -> str:
        return self.name


E4M3 = Format("E4M3", np.dtype(jnp.float8_e4m3fn), 448.0)
E5M2 = Format("E5M2", np.dtype(jnp.float8_e5m2), 57344.0)
FORMATS = {format.dtype: format for format in (E4M3, E5M2)}


def check_format(name: str, value: object) -> None:
    """Raises `TypeError` unless argument `name` is a `Format`."""
    if not isinstance(value, Format):
        raise TypeError(f"{name} must be pallas_te.E4M3 or pallas_te.E5M2, got {value!r}.")


def check_wide(name: str, dtype: DTypeLike) -> np.dtype:
    """Returns `dtype`, or raises `TypeError` if the kernels cannot read or write it."""
    if np.dtype(dtype) not in WIDE_DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {np.dtype(dtype).name}.")
    return np.dtype(dtype)
