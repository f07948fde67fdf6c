"""`dot_general`, with JAX's signature."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_te._modes import default_modes
from pallas_te.numerics.formats import WIDE_DTYPES, check_wide
from pallas_te.numerics.frozen import FrozenWeight, Layout
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments
from pallas_te.ops.chain import fusion
from pallas_te.ops.context import INHERIT, RecipeLike, left_wide, resolve_recipe
from pallas_te.ops.product import build
from pallas_te.ops.product.bounds import Bounds
from pallas_te.ops.product.placement import Placement
from pallas_te.ops.product.stage import ArgumentNames
from pallas_te.ops.weights.weight import Weight, check_is_no_weight, is_only_codes, unquantized, without_state
from pallas_te.sharding import collectives
from pallas_te.sharding.axes import AxesLike, manual_axes
from pallas_te.sharding.planning import GemmDims
from pallas_te.sharding.tensors import OutSharding, Tensor

type Indices = tuple[int, ...]


def dot_general(
    lhs: ArrayLike | QuantizedTensor,
    rhs: ArrayLike | QuantizedTensor | FrozenWeight,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    reduction_order: Any = None,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
    lhs_bound: ArrayLike | None = None,
    rhs_bound: ArrayLike | None = None,
    contracting_axes: AxesLike = None,
    output_axes: AxesLike = None,
    amax_axes: AxesLike = None,
) -> jax.Array:
    """`jax.lax.dot_general`, with the product and its two gradients quantized as `recipe` says.

    Args:
      lhs: An array, or a `QuantizedTensor` whose dimensions need no reordering.
      rhs: The same. The two are promoted as in `jnp`, and quantized if that gives bfloat16, float16 or float32.
        A product of integers stays exact. One in float64 or a complex dtype is not quantized, and warns.
      dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
      precision: Must be the default, by any of its names, unless `recipe` is `None`.
      preferred_element_type: The result's dtype. The default is the operands'.
      out_sharding: Over Explicit mesh axes, the result's sharding.
      reduction_order: Only with `recipe=None`, and a JAX that has it.
      recipe: A `Recipe`, `None` for `jax.lax.dot_general` itself, or `INHERIT` for `autocast`'s.
      key: For recipes that round stochastically. Rounding to nearest ignores it.
      lhs_bound: For the forward product, in place of lhs's amax: a scalar, or an array that broadcasts
        to lhs. A negative one, which may be traced, leaves lhs unquantized. One that changes only
        along the contraction is folded into rhs, which is quantized after that.
      rhs_bound: The same for rhs. It may change along the contraction only in a fake product.
      contracting_axes: Inside `shard_map`, the axes that split the contracted dimensions.
      output_axes: Inside `shard_map`, axes that split rhs's last free dimension. See `dense`.
      amax_axes: Inside `shard_map`, the axes that the operands are split over. The default is all.

    Returns:
      `(*batch, *lhs_free, *rhs_free)`.

    >>> import jax.numpy as jnp
    >>> dot_general(jnp.ones((2, 4)), jnp.ones((4, 3)), (((1,), (0,)), ((), ()))).shape
    (2, 3)
    """
    order = {} if reduction_order is None else {"reduction_order": reduction_order}
    if (recipe := resolve_recipe(recipe)) is None or (dtype := quantizable_dtype(lhs, rhs)) is None:
        options = dimension_numbers, precision, preferred_element_type
        with left_wide():
            y = lax.dot_general(wide(lhs), wide(rhs), *options, out_sharding=out_sharding, **order)
        return collectives.total(y, manual_axes("contracting_axes", contracting_axes))
    check_quantizable(precision, reduction_order)
    x, weight = operands_in(dtype, lhs, rhs)
    return quantized_dot(
        x,
        weight,
        dimension_numbers,
        recipe=recipe,
        key=key,
        bounds=Bounds.of(x, weight, lhs_bound, rhs_bound),
        dtype=dtype,
        out_dtype=result_dtype(preferred_element_type, dtype),
        out_sharding=out_sharding,
        contracting_axes=contracting_axes,
        output_axes=output_axes,
        amax_axes=amax_axes,
    )


def quantized_dot(
    x: Tensor,
    weight: Weight,
    numbers: Any,
    *,
    recipe: Recipe,
    dtype: np.dtype,
    out_dtype: np.dtype,
    out_sharding: OutSharding,
    key: jax.Array | None = None,
    bounds: Bounds | None = None,
    amax_axes: AxesLike = None,
    **axes: Any,
) -> jax.Array:
    """The product of checked operands, computed in `dtype`. The weight keeps its stored dtype."""
    (x_k, weight_k), (x_batch, weight_batch) = _checked_dimensions(numbers, x.shape, weight.shape)
    # The contracted dimensions may pair up in any order, so take the one that x already has.
    pairs = sorted(zip(x_k, weight_k, strict=True))
    x_k, weight_k = tuple(dim for dim, _ in pairs), tuple(dim for _, dim in pairs)
    bounds = bounds or Bounds()
    weight = weight.without_spare_codes()  # They are laid out for a dense product only.
    weight = build.marked_for_freezing(weight, recipe, Layout.of(weight.ndim, weight_batch, weight_k), bounds, x_k)

    x_order, x_k_major = _grouped(x.ndim, x_batch, x_k, prefer_k_major=True)
    weight_order, weight_k_major = _grouped(weight.ndim, weight_batch, weight_k, prefer_k_major=False)
    if x_order != tuple(range(x.ndim)):
        x = arguments.array(_reordered("lhs", x_order), x).transpose(x_order)
    if weight_order != tuple(range(weight.ndim)):
        weight = weight.transposed(_reordered("rhs", weight_order), weight_order)
    batch, k = len(x_batch), len(x_k)
    dims = GemmDims(batch, x.ndim - batch - k, k, weight.ndim - batch - k, not x_k_major, weight_k_major)
    bounds = bounds.transposed(x_order, weight_order)
    stage = build.general_stage(
        weight, Placement.of(dims, **axes), recipe, dtype, out_dtype, key, bounds, ArgumentNames()
    )
    return fusion.run([stage], x, out_sharding=out_sharding, amax_axes=amax_axes)


def make_dot_general(recipe: RecipeLike = INHERIT) -> Callable[..., jax.Array]:
    """`dot_general` with `recipe` bound, for `nnx.Linear(dot_general=...)` and `nn.Dense(dot_general=...)`."""
    resolve_recipe(recipe)
    return _bound(recipe)


@functools.cache  # Equal recipes give one function, so that modules which hold it compare equal.
def _bound(recipe: RecipeLike) -> Callable[..., jax.Array]:
    return functools.partial(dot_general, recipe=recipe)


def quantizable_dtype(*operands: Any) -> np.dtype | None:
    """The dtype that a product's operands are promoted to, or `None` if there is no quantizing that."""
    operands = tuple(map(without_state, operands))
    for x in operands:
        if not is_only_codes(x):
            check_is_no_weight("An operand", x)
    given = [x.dtype if is_only_codes(x) else jnp.asarray(x) for x in operands]
    # jnp refuses to promote FP8 and int4, but lax multiplies them with anything.
    promotable = [x for x in given if jax.dtypes.itemsize_bits(jnp.result_type(x)) > 8]
    with default_modes():
        dtype = jnp.result_type(*promotable) if promotable else None
    if dtype in WIDE_DTYPES:
        return dtype
    if dtype is not None and jnp.issubdtype(dtype, jnp.inexact):
        warnings.warn(
            f"A product in {dtype} is not quantized. Convert to float32, or pass recipe=None.",
            stacklevel=3,
        )
    return None


def operands_in(dtype: np.dtype, lhs: Any, rhs: Any) -> tuple[Tensor, Weight]:
    """The two operands of a quantized product, checked and in its dtype."""

    def promoted(name: str, x: Any) -> Any:
        if not is_only_codes(x):
            return jnp.asarray(x).astype(dtype)
        if x.dtype != dtype:
            raise TypeError(
                f"{name} was quantized from {x.dtype}, so the other operand must have the same dtype, got {dtype}. "
                "Convert that with astype."
            )
        return x

    if not is_only_codes(lhs):
        check_is_no_weight("lhs", lhs)
    weight = Weight.of("rhs", promoted("rhs", without_state(rhs)))
    if isinstance(rhs, Weight):
        weight = dataclasses.replace(weight, state=rhs.state, keeps_state=rhs.keeps_state)
    return arguments.tensor("lhs", promoted("lhs", lhs)), weight


def check_quantizable(precision: lax.PrecisionLike, reduction_order: Any) -> None:
    """Raises if these arguments ask for what a quantized product cannot give."""
    if not is_default_precision(precision):
        raise ValueError(f"precision={precision!r} contradicts quantization. Leave it out, or pass recipe=None.")
    if reduction_order is not None:
        raise ValueError("A quantized product has its own reduction_order. Leave it out, or pass recipe=None.")


def is_default_precision(precision: lax.PrecisionLike) -> bool:
    """Whether `precision` asks for nothing that quantization would take away."""
    names = None, "default", "fastest", "bfloat16", "DEFAULT", lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT
    return all(entry in names for entry in (precision if isinstance(precision, tuple | list) else (precision,)))


def result_dtype(preferred_element_type: DTypeLike | None, dtype: np.dtype) -> np.dtype:
    """The dtype of a product that is computed in `dtype`."""
    if preferred_element_type is None:
        return dtype
    is_python_type = preferred_element_type is float  # To JAX, that is its default float.
    return check_wide("preferred_element_type", jnp.result_type(float) if is_python_type else preferred_element_type)


def _checked_dimensions(numbers: Any, *shapes: Indices) -> tuple[tuple[Indices, Indices], tuple[Indices, Indices]]:
    try:
        (lhs_k, rhs_k), (lhs_batch, rhs_batch) = ([tuple(map(int, dims)) for dims in pair] for pair in numbers)
    except (TypeError, ValueError):
        raise ValueError(
            f"dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch)), got {numbers!r}."
        ) from None
    for name, dims, shape in zip(("lhs", "rhs"), (lhs_k + lhs_batch, rhs_k + rhs_batch), shapes, strict=True):
        if len(set(dims)) != len(dims) or not set(dims) <= set(range(len(shape))):
            raise ValueError(
                f"dimension_numbers must name distinct dimensions of {name}, of shape {shape}, got {dims}."
            )
    for kind, pair in (("contracting", (lhs_k, rhs_k)), ("batch", (lhs_batch, rhs_batch))):
        left, right = (tuple(shape[dim] for dim in dims) for shape, dims in zip(shapes, pair, strict=True))
        if left != right:
            raise ValueError(
                f"The {kind} dimensions of lhs {shapes[0]} and rhs {shapes[1]} must have equal sizes, "
                f"got {left} and {right}."
            )
    return (lhs_k, rhs_k), (lhs_batch, rhs_batch)


def _grouped(ndim: int, batch: Indices, contracted: Indices, *, prefer_k_major: bool) -> tuple[Indices, bool]:
    """An order with batch dimensions first and contracted ones together, and whether the contracted ones are last.

    The cast transposes for free, so either order will do, and XLA moves nothing if the operand is in one of them.
    """
    free = tuple(dim for dim in range(ndim) if dim not in batch + contracted)
    k_major, mn_major = batch + free + contracted, batch + contracted + free
    if k_major != mn_major and tuple(range(ndim)) in (k_major, mn_major):
        return tuple(range(ndim)), k_major == tuple(range(ndim))
    return k_major if prefer_k_major else mn_major, prefer_k_major


def _reordered(name: str, order: Indices) -> str:
    return f"{name}, whose dimensions have to be put in the order {order},"


def wide(x: Any) -> Any:
    """An operand of a product that has no recipe."""
    return unquantized("An operand of a product with recipe=None", x)
