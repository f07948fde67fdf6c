"""`layer_norm` and `rms_norm`."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from pallas_te.numerics.formulas import Norm
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops import arguments
from pallas_te.ops.chain import fusion
from pallas_te.ops.stages.cast import CastStage
from pallas_te.ops.stages.elementwise import NormStage
from pallas_te.sharding.axes import AxesLike, manual_axes


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    zero_centered: bool = False,
    quantizer: Quantizer | None = None,
    key: jax.Array | None = None,
    feature_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> Any:
    """Normalizes the last dimension to zero mean and unit variance, in float32.

    Args:
      x: `(..., features)`.
      scale: `(features,)` or `None`.
      bias: `(features,)` or `None`.
      epsilon: Added to the variance.
      zero_centered: Multiply by `1 + scale` instead of `scale`.
      quantizer: Cast the float32 result straight to FP8. Rows and blocks run along the last dimension.
      key: For a quantizer that rounds stochastically.
      feature_axes: Inside `shard_map`, the axes that split the last dimension.
      amax_axes: Inside `shard_map`, the axes that `x` is split over. The default is all of them.

    Returns:
      An array like `x` or, with a quantizer, a `QuantizedTensor`.

    >>> import jax.numpy as jnp
    >>> layer_norm(jnp.array([1.0, 3.0]), jnp.array([2.0, 2.0]), epsilon=0).tolist()
    [-2.0, 2.0]
    """
    norm = arguments.make_norm("layer", epsilon, zero_centered)
    return normalize(norm, x, scale, bias, quantizer=quantizer, key=key, feature_axes=feature_axes, amax_axes=amax_axes)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    *,
    epsilon: float = 1e-6,
    zero_centered: bool = False,
    quantizer: Quantizer | None = None,
    key: jax.Array | None = None,
    feature_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> Any:
    """Divides the last dimension by its root mean square, in float32. See `layer_norm` for the arguments."""
    norm = arguments.make_norm("rms", epsilon, zero_centered)
    return normalize(norm, x, scale, None, quantizer=quantizer, key=key, feature_axes=feature_axes, amax_axes=amax_axes)


def normalize(
    norm: Norm,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    dtype: np.dtype | None = None,
    quantizer: Quantizer | None = None,
    key: jax.Array | None = None,
    feature_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> Any:
    """Either norm, with a result of `dtype` (default: x's)."""
    x = arguments.array("x", x)
    dtype = x.dtype if dtype is None else dtype
    features = manual_axes("feature_axes", feature_axes)
    stage = NormStage.of(x, norm, scale, bias, dtype, features)
    if quantizer is None:
        return fusion.run([stage], x, amax_axes=amax_axes)
    cast = CastStage.of(stage.result(x), arguments.own_quantizer(quantizer), key, features)
    return fusion.run([stage, cast], x, amax_axes=amax_axes)
