"""`quantize`: an array to codes and scales."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_te.numerics import fake
from pallas_te.numerics.formats import Format
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments
from pallas_te.ops.chain import mesh
from pallas_te.ops.product import bounds
from pallas_te.ops.stages.cast import CastStage
from pallas_te.sharding.axes import AxesLike, manual_axes


def quantize(
    x: ArrayLike,
    format: Format | Quantizer,
    *,
    scale: ArrayLike | None = None,
    bound: ArrayLike | None = None,
    axis: int = -1,
    key: jax.Array | None = None,
    contracting_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> QuantizedTensor:
    """Casts `x * scale` to `format`: in float32, saturating, and by default rounding to nearest even.

    Args:
      x: A bfloat16, float16 or float32 array of any shape.
      format: `E4M3`, `E5M2`, an `Int`, a `MiniFloat`, or a `Quantizer`.
      scale: For one scale a tensor: a positive scalar. The default comes from the global amax of `x`.
      bound: In place of the amax: a scalar or, for row scales, an array that broadcasts to `scale_inv`.
      axis: For row and block scales: the dimension that a product will sum over, the first or the last.
      key: For stochastic rounding.
      contracting_axes: For row and block scales, inside `shard_map`: the axes that split that dimension.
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
    x, quantizer = arguments.array("x", x), arguments.as_quantizer(format)
    if scale is not None and (not quantizer.scheme.is_global or quantizer.power_of_two or bound is not None):
        other, advice = (quantizer, "Pass only its format") if bound is None else ("bound", "Pass only one")
        raise ValueError(f"scale gives the tensor one fixed scale, which contradicts {other}. {advice}.")
    stage = CastStage.of(x, quantizer, key, manual_axes("contracting_axes", contracting_axes), axis)
    if scale is not None:
        stage = dataclasses.replace(stage, scale=_checked_scale(scale))
    if bound is not None:
        stage = _with_bound(stage, bound, x.shape)
    return mesh.run([stage], x, amax_axes)


def _with_bound(stage: CastStage, bound: ArrayLike, shape: tuple[int, ...]) -> CastStage:
    bounds.check_takes("bound", stage.quantizer)
    checked = bounds.checked("bound", bound, shape)
    if not isinstance(bound, jax.core.Tracer) and not bounds.is_known_positive(bound):
        raise ValueError("bound must not be negative: codes cannot turn quantization off. Use fake_quantize.")
    scales = () if stage.tiling is None else stage.tiling.natural_shape(shape)
    if checked.ndim and (not scales or any(size > most for size, most in zip(checked.shape, scales, strict=True))):
        raise ValueError(
            f"bound must broadcast to the shape of the scales, {scales}, got shape {np.shape(bound)}. "
            "For a bound a channel, use Quantizer(format, 'row') and the axis that each covers."
        )
    if stage.tiling is None:
        return dataclasses.replace(stage, scale=fake.scale_for(checked, stage.quantizer))
    return dataclasses.replace(stage, bound=checked)


def _checked_scale(scale: ArrayLike) -> jax.Array:
    if not jnp.issubdtype(dtype := jnp.result_type(scale), jnp.floating) and not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"scale must be a real number, got dtype {dtype}.")
    if np.shape(scale) not in ((), (1,)):
        raise ValueError(f"scale must be a scalar, got shape {np.shape(scale)}.")
    if not isinstance(scale, jax.Array) and not 2.0**-126 <= np.asarray(scale, np.float64).item() <= 2.0**126:
        raise ValueError(f"scale must be positive, between 2**-126 and 2**126, got {scale}.")
    return jnp.asarray(scale, jnp.float32).reshape(())
