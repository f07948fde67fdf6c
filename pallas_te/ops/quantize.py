"""`quantize`: an array to codes and a scale."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_te.numerics.formats import Format, check_format
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments, dispatch
from pallas_te.ops.stages import CastStage
from pallas_te.sharding.axes import AxesLike


def quantize(
    x: ArrayLike, format: Format | Quantizer, *, scale: ArrayLike | None = None, amax_axes: AxesLike = None
) -> QuantizedTensor:
    """Casts `x * scale` to `format`: in float32, saturating, rounding to nearest even.

    Args:
      x: A bfloat16, float16 or float32 array of any shape.
      format: `E4M3`, `E5M2`, or a `Quantizer`.
      scale: A positive scalar. The default is `format.max` over the global amax of `x`.
      amax_axes: Inside `shard_map`, the axes that `x` is split over. The default is all of them.

    Returns:
      A `QuantizedTensor`. Gradients pass straight through it to `x`.

    >>> import pallas_te as te
    >>> q = te.quantize(jnp.array([1.0, -2.0, 3.5]), te.E4M3)
    >>> q.data.tolist(), float(q.scale_inv)
    ([128.0, -256.0, 448.0], 0.0078125)
    """
    x = arguments.array("x", x)
    format = format.format if isinstance(format, Quantizer) else format
    check_format("format", format)
    parameters = {"scale": None if scale is None else _checked_scale(scale)}
    return dispatch.run([(CastStage(x.dtype, format), parameters)], x, amax_axes=amax_axes)


def _checked_scale(scale: ArrayLike) -> jax.Array:
    if not jnp.issubdtype(dtype := jnp.result_type(scale), jnp.floating) and not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"scale must be a real number, got dtype {dtype}.")
    if np.shape(scale) not in ((), (1,)):
        raise ValueError(f"scale must be a scalar, got shape {np.shape(scale)}.")
    if not isinstance(scale, jax.Array) and not 2.0**-126 <= np.asarray(scale, np.float64).item() <= 2.0**126:
        raise ValueError(f"scale must be positive, between 2**-126 and 2**126, got {scale}.")
    return jnp.asarray(scale, jnp.float32).reshape(())
