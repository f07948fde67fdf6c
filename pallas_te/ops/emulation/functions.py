"""Sum, softmax and LayerNorm in an emulated format: each step is computed in float32, and its result rounded.

They are plain `jnp` on every back end. Gradients pass straight through each rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_te.numerics.formats import MiniFloat, check_flag
from pallas_te.numerics.tensor import straight_through
from pallas_te.ops import arguments
from pallas_te.sharding.axes import as_spec

type Axis = int | Sequence[int] | None
type Dims = tuple[int, ...]


def sum(x: ArrayLike, accumulator: MiniFloat | None, *, axis: Axis = -1, keepdims: bool = False) -> jax.Array:
    """Adds from left to right, and rounds after each addition. The gradient is a plain sum's.

    Args:
      x: A bfloat16, float16 or float32 array. Its elements are not rounded before they are added.
      accumulator: An unscaled `MiniFloat` that x's dtype can hold, or `None` to add in float32.
      axis: The dimensions to sum over, in row-major order. `None` is all of them.
      keepdims: Keep them, with size 1.

    Returns:
      An array of x's dtype.

    >>> sum(jnp.array([[8.0, 1, 1, 1, 1], [1, 1, 1, 1, 8]]), MiniFloat(-8, 8, 2)).tolist()
    [8.0, 12.0]
    """
    x = arguments.array("x", x)
    if accumulator is not None:
        _check_format("accumulator", accumulator, x.dtype)
    check_flag("keepdims", keepdims)
    dims = arguments.dimensions(axis, x.ndim)
    total = _sum(_widened(x), accumulator, dims).astype(x.dtype)
    return total if keepdims else total.squeeze(dims)


def softmax(x: ArrayLike, format: MiniFloat, *, accumulator: MiniFloat | None = None, axis: Axis = -1) -> jax.Array:
    """`e * (1 / sum(e))` for `e = exp(x - max(x))`, with the input and the result of each step rounded to `format`.

    Args:
      x: A bfloat16, float16 or float32 array. To mask an element, make it `-inf`.
      format: An unscaled `MiniFloat` that x's dtype can hold.
      accumulator: The format of the running sum, as in `sum`.
      axis: The dimensions to normalize over.

    Returns:
      An array like `x`.

    >>> softmax(jnp.arange(4.0), MiniFloat(-3, 3, 1)).tolist()
    [0.0, 0.0, 0.25, 0.75]
    """
    x = arguments.array("x", x)
    _check_formats(format, accumulator, x.dtype)
    return _softmax(_widened(x), format, accumulator, arguments.dimensions(axis, x.ndim)).astype(x.dtype)


def layer_norm(
    x: ArrayLike,
    format: MiniFloat,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    accumulator: MiniFloat | None = None,
    epsilon: float = 1e-6,
    axis: Axis = -1,
) -> jax.Array:
    """LayerNorm with its constants, its parameters and the result of each step rounded to `format`.

    Args:
      x: A bfloat16, float16 or float32 array.
      format: An unscaled `MiniFloat` that x's dtype can hold.
      scale: Has the sizes of the normalized dimensions, in x's order.
      bias: Likewise.
      accumulator: The format of the two running sums, as in `sum`.
      epsilon: Added to the variance. It is raised to the format's smallest magnitude.
      axis: The dimensions to normalize over.

    Returns:
      An array like `x`.

    >>> layer_norm(jnp.array([1.0, 2, 3, 6]), MiniFloat(-3, 3, 1)).tolist()
    [-1.0, -0.5, 0.0, 1.5]
    """
    x = arguments.array("x", x)
    _check_formats(format, accumulator, x.dtype)
    epsilon, dims = arguments.make_norm("layer", epsilon, False).epsilon, arguments.dimensions(axis, x.ndim)
    shape, others = tuple(x.shape[dim] for dim in dims), [dim for dim in range(x.ndim) if dim not in dims]
    scale, bias = (
        None if value is None else lax.expand_dims(_widened(arguments.array(name, value, shape)), others)
        for name, value in (("scale", scale), ("bias", bias))
    )
    return _layer_norm(_widened(x), scale, bias, format, accumulator, epsilon, dims).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sum(x: jax.Array, accumulator: MiniFloat | None, dims: Dims) -> jax.Array:
    """Keeps `dims`. XLA may reorder a reduction, so this is a loop."""
    terms, sharding = lax.stop_gradient(x), jax.typeof(x).sharding
    spec = as_spec(sharding.spec, x.ndim)
    if any(spec[dim] for dim in dims):  # Partial sums would round differently, so each device needs whole rows.
        whole = jax.P(*(None if dim in dims else axes or None for dim, axes in enumerate(spec)))
        terms = jax.reshard(terms, sharding.update(spec=whole))
    terms = jnp.moveaxis(terms, dims, range(len(dims)))
    terms = terms.reshape(math.prod(terms.shape[: len(dims)]), *terms.shape[len(dims) :])
    add = jnp.add if accumulator is None else functools.partial(_apply, accumulator, jnp.add)
    plain = x.sum(dims)
    total, _ = lax.scan(lambda total, term: (add(total, term), None), jnp.zeros_like(plain), terms)
    return lax.expand_dims(straight_through(total, plain), dims)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _softmax(x: jax.Array, format: MiniFloat, accumulator: MiniFloat | None, dims: Dims) -> jax.Array:
    if not x.size:
        return x
    round, apply = functools.partial(_round, format), functools.partial(_apply, format)
    x = round(x)
    powers = round(jnp.exp(apply(jnp.subtract, x, x.max(dims, keepdims=True))))
    return apply(jnp.multiply, powers, round(1 / round(_sum(powers, accumulator, dims))))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _layer_norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    format: MiniFloat,
    accumulator: MiniFloat | None,
    epsilon: float,
    dims: Dims,
) -> jax.Array:
    round, apply = functools.partial(_round, format), functools.partial(_apply, format)
    floor = round(jnp.float32(min(max(epsilon, 2.0**format.exp_min), format.max)))
    share = round(1 / round(jnp.float32(math.prod(x.shape[dim] for dim in dims))))
    share = jnp.where(share == 0, floor, share)

    def mean(values: jax.Array) -> jax.Array:
        return apply(jnp.multiply, round(_sum(values, accumulator, dims)), share)

    centered = apply(jnp.subtract, x, mean(round(x)))
    variance = mean(apply(jnp.multiply, centered, centered))
    factor = round(lax.rsqrt(apply(jnp.add, variance, floor)))
    if scale is not None:
        factor = apply(jnp.multiply, factor, round(scale))
    y = apply(jnp.multiply, centered, factor)
    return y if bias is None else apply(jnp.add, y, round(bias))


def _round(format: MiniFloat, x: jax.Array) -> jax.Array:
    return straight_through(format.round(lax.stop_gradient(x)), x)


def _apply(format: MiniFloat, operation: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """Rounds `operation(a, b)`. Where float32 itself overflows, the format still saturates."""
    result = operation(a, b)
    saturated = jnp.where(jnp.isfinite(a) & jnp.isfinite(b), jnp.clip(result, -format.max, format.max), result)
    return straight_through(format.round(lax.stop_gradient(saturated)), result)


def _widened(x: jax.Array) -> jax.Array:
    """Without the barrier, XLA may skip the rounding that made a narrow x out of float32."""
    return x if x.dtype == jnp.float32 else lax.optimization_barrier(x).astype(jnp.float32)


def _check_formats(format: Any, accumulator: Any, dtype: np.dtype) -> None:
    _check_format("format", format, dtype)
    if accumulator is not None:
        _check_format("accumulator", accumulator, np.dtype(jnp.float32))


def _check_format(name: str, format: Any, dtype: np.dtype) -> None:
    """Raises unless argument `name` is an unscaled `MiniFloat` whose values `dtype` holds."""
    if not isinstance(format, MiniFloat):
        raise TypeError(
            f"{name} must be a MiniFloat(exp_min, exp_max, sig_bits), got {format!r}. "
            "Other formats need a scale, and the steps of an emulated op have none."
        )
    if format.scaled:
        raise ValueError(
            f"{name} must be unscaled, got {format}. The steps of an emulated op have no bound to scale by."
        )
    info = jnp.finfo(dtype)
    finest = format.exp_min - format.sig_bits
    if format.sig_bits > info.nmant or format.exp_max >= info.maxexp or finest < info.minexp - info.nmant:
        raise TypeError(f"The result has x's dtype, {dtype}, which cannot hold {name} {format}. Convert x to float32.")
