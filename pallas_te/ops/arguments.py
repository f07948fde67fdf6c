"""Checks on the ops' arguments. Weights are checked by `Weight.of`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from pallas_te.numerics.formats import check_format, check_wide
from pallas_te.numerics.formulas import Norm
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.weights.weight import check_is_no_weight
from pallas_te.sharding.tensors import Tensor

type NormName = Literal["layer", "rms"]


def array(name: str, x: Any, shape: tuple[int, ...] | None = None) -> jax.Array:
    """`x` as an array of a dtype that the kernels read, and of `shape` if one is given."""
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"{name} must be an array, got a QuantizedTensor. Call its dequantize() first.")
    check_is_no_weight(name, x)
    x = jnp.asarray(x)
    check_wide(name, x.dtype)
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {x.shape}.")
    return x


def tensor(name: str, x: Any) -> Tensor:
    """Like `array`, but lets a `QuantizedTensor` through."""
    return x.checked(name) if isinstance(x, QuantizedTensor) else array(name, x)


def make_norm(name: NormName, epsilon: float, zero_centered: bool) -> Norm:
    """The formula of the norm that these arguments describe."""
    if name not in ("layer", "rms"):
        raise ValueError(f"norm must be 'layer' or 'rms', got {name!r}.")
    if not isinstance(epsilon, numbers.Real) or not 0 <= float(epsilon) < math.inf:
        raise ValueError(f"epsilon must be a non-negative Python number, got {epsilon!r}.")
    return Norm(name == "layer", float(epsilon), bool(zero_centered))


def own_quantizer(quantizer: Any) -> Quantizer:
    """Checks the `quantizer` argument of a cast that is no part of a product."""
    if not isinstance(quantizer, Quantizer):
        raise ValueError(f"quantizer must be a Quantizer, such as Quantizer(E4M3), or None, got {quantizer!r}.")
    if quantizer.history:
        raise ValueError("This cast has nowhere to keep an amax history. Leave history out of the Quantizer.")
    return quantizer


def as_quantizer(format: Any) -> Quantizer:
    """Checks an argument that is a format, for one scale a tensor, or a `Quantizer`."""
    if not isinstance(format, Quantizer):
        check_format("format", format)
        format = Quantizer(format)
    return own_quantizer(format)


def dimensions(axis: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """Checks an `axis` argument, and gives its dimensions in order. `None` is all of them."""
    given = range(ndim) if axis is None else tuple(axis) if isinstance(axis, Sequence) else (axis,)
    dims = {int(dim) % ndim for dim in given if isinstance(dim, numbers.Integral) and -ndim <= int(dim) < ndim}
    if len(dims) != len(given):
        raise ValueError(f"axis must name distinct dimensions of x, which has {ndim}, got {axis!r}.")
    return tuple(sorted(dims))
