"""`fake_quantize`: the values that codes stand for."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_te._modes import default_modes
from pallas_te.numerics import fake, scaling
from pallas_te.numerics.formats import Format, MiniFloat
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import straight_through
from pallas_te.ops import arguments
from pallas_te.ops.product import bounds
from pallas_te.ops.quantize import quantize
from pallas_te.ops.stages import noise
from pallas_te.sharding import amax as amaxes
from pallas_te.sharding.axes import AxesLike, manual_axes, on_dimension


@default_modes()
def fake_quantize(
    x: ArrayLike,
    format: Format | Quantizer,
    *,
    bound: ArrayLike | None = None,
    axis: int | Sequence[int] = -1,
    key: jax.Array | None = None,
    contracting_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> jax.Array:
    """Quantizes and dequantizes `x`, with a straight-through gradient. Without blocks it is plain `jnp` everywhere.

    Args:
      x: A bfloat16, float16 or float32 array. An infinity or a NaN in it stays one.
      format: A format, or a `Quantizer`.
      bound: In place of the amax: a scalar, or any array that broadcasts to x. Zero counts
        as 1 for an `Int`, and where it is negative x stays as it is.
      axis: For row scales: the dimensions that each amax is taken over. For blocks: as in `quantize`.
      key: For stochastic rounding.
      contracting_axes: As in `quantize`.
      amax_axes: As in `quantize`.

    Returns:
      An array like `x`.

    >>> import pallas_te as te
    >>> fake_quantize(jnp.array([-5.0, 0.3, 1.2]), te.Int(4), bound=3.5).tolist()
    [-3.5, 0.5, 1.0]
    """
    x, quantizer = arguments.array("x", x), arguments.as_quantizer(format)
    if bound is not None:
        bounds.check_takes("bound", quantizer)
    if quantizer.has_blocks:
        options: dict[str, Any] = {"axis": axis, "contracting_axes": contracting_axes, "amax_axes": amax_axes}
        return quantize(x, quantizer, key=key, **options).dequantize()
    summed, wide = manual_axes("contracting_axes", contracting_axes), lax.stop_gradient(x).astype(jnp.float32)
    dims = arguments.dimensions(axis, x.ndim) if quantizer.scheme.is_per_row or summed else ()
    if bound is not None:
        limit = bounds.checked("bound", bound, x.shape)
    elif isinstance(quantizer.format, MiniFloat) and not quantizer.format.scaled:
        limit = jnp.float32(1)
    elif quantizer.scheme.is_per_row:
        limit = amaxes.each_across(lax.expand_dims(scaling.amax_of(wide, dims), dims), summed)
    else:
        limit = amaxes.global_amax(wide, amax_axes)

    bits = None
    if quantizer.is_stochastic:
        shared = (
            jax.sharding.get_abstract_mesh().manual_axes if amax_axes is None else manual_axes("amax_axes", amax_axes)
        )
        split = on_dimension(x.ndim, min(dims, default=0), summed)
        split = noise.with_rest_on_first(split, x, shared)
        bits = noise.of_shard(noise.seeds_from(key)[0], x.shape, max(x.ndim - 1, 0), split).bits()
    rounded = fake.rounded(wide, quantizer, limit, bits)
    if quantizer.clip_gradient:
        x = jnp.where(fake.is_clipped(wide, quantizer.format, rounded.scale_inv) & (limit >= 0), 0, x)
    return straight_through(rounded.dequantize().astype(x.dtype), x)
