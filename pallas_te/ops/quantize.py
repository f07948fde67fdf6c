"""`quantize`: an array to codes and scales."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_te.numerics.formats import Format, check_format
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments, dispatch
from pallas_te.sharding.axes import AxesLike, manual_axes


def quantize(
    x: ArrayLike,
    format: Format | Quantizer,
    *,
    scale: ArrayLike | None = None,
    axis: int = -1,
    contracting_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> QuantizedTensor:
    """Casts `x * scale` to `format`: in float32, saturating, rounding to nearest even.

    Args:
      x: A bfloat16, float16 or float32 array of any shape.
      format: `E4M3`, `E5M2`, or a `Quantizer`.
      scale: For one scale a tensor: a positive scalar. The default is `format.max` over the global amax of `x`.
      axis: For row and block scales: the dimension that a product will sum over, the first or the last.
      contracting_axes: For those, inside `shard_map`: the axes that split that dimension.
      amax_axes: Inside `shard_map`, the axes that `x` is split over. The default is all of them.

    Returns:
      A `QuantizedTensor`. Gradients pass straight through it to `x`.

    >>> import pallas_te as te
    >>> q = te.quantize(jnp.array([1.0, -2.0, 3.5]), te.E4M3)
    >>> q.data.tolist(), float(q.scale_inv)
    ([128.0, -256.0, 448.0], 0.0078125)
    >>> te.quantize(jnp.ones((4, 300)), te.Quantizer(te.E4M3, (1, 128))).scale_inv.shape
    (4, 3)
    """
    x = arguments.array("x", x)
    if not isinstance(format, Quantizer):
        check_format("format", format)
        format = Quantizer(format)
    if scale is not None and (format.granularity != "tensor" or format.power_of_two):
        raise ValueError(f"scale gives the tensor one fixed scale, which contradicts {format}. Pass only its format.")
    stage = arguments.cast_stage(format, x, x.dtype, axis, manual_axes("contracting_axes", contracting_axes))
    return dispatch.run([(stage, {"scale": None if scale is None else _checked_scale(scale)})], x, amax_axes=amax_axes)


def _checked_scale(scale: ArrayLike) -> jax.Array:
    if not jnp.issubdtype(dtype := jnp.result_type(scale), jnp.floating) and not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"scale must be a real number, got dtype {dtype}.")
    if np.shape(scale) not in ((), (1,)):
        raise ValueError(f"scale must be a scalar, got shape {np.shape(scale)}.")
    if not isinstance(scale, jax.Array) and not 2.0**-126 <= np.asarray(scale, np.float64).item() <= 2.0**126:
        raise ValueError(f"scale must be positive, between 2**-126 and 2**126, got {scale}.")
    return jnp.asarray(scale, jnp.float32).reshape(())
