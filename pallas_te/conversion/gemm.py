"""One `dot_general` or `ragged_dot` equation of a traced program, as a quantized product."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Primitive

from pallas_te.numerics.formats import WIDE_DTYPES
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops import dot
from pallas_te.ops.grouped.ragged_dot import ragged_dot
from pallas_te.ops.weights.weight import Weight
from pallas_te.sharding.axes import Axes, as_spec, partition

_RAGGED = "ragged_dot_general"


def obstacle(equation: JaxprEqn, weight_position: int) -> str | None:
    """Why a product that has a weight has to stay as it is."""
    name, params = equation.primitive.name, equation.params
    if name == "conv_general_dilated":
        return "a convolution"
    if not dot.is_default_precision(precision := params["precision"]):
        return f"precision={max(precision, key=str) if isinstance(precision, tuple) else precision}"
    if params.get("reduction_order") is not None:
        return "it has a reduction_order"
    types: list[Any] = [variable.aval for variable in (*equation.invars[:2], *equation.outvars)]
    if dtype := next((x.dtype.name for x in types if x.dtype not in WIDE_DTYPES), None):
        return f"a product in {dtype}"
    if any(x.sharding.spec.unreduced or x.sharding.spec.reduced for x in types):
        return "a sharding with reduced or unreduced axes"
    if name == _RAGGED:
        is_usual = weight_position == 1 and params["group_offset"] is None and _ragged_weight_order(params)
        return None if is_usual and types[0].ndim == 2 else "a ragged product other than rows by a stack of weights"
    (contracted, _), _ = params["dimension_numbers"]
    return None if contracted else "it sums over no dimension"


def _ragged_weight_order(params: Any) -> tuple[int, int, int] | None:
    """The weight's dimensions of groups, inputs and outputs, if the product is one that `ragged_dot` computes."""
    numbers = params["ragged_dot_dimension_numbers"]
    (x_contracted, contracted), (batch, _) = numbers.dot_dimension_numbers
    groups = tuple(numbers.rhs_group_dimensions)
    if batch or not groups or (tuple(numbers.lhs_ragged_dimensions), tuple(x_contracted)) != ((0,), (1,)):
        return None
    outputs = {0, 1, 2} - {*groups, *contracted}
    return (groups[0], contracted[0], outputs.pop()) if len(outputs) == 1 else None


class Gemm(NamedTuple):
    """All that is static about a converted product. Equal ones, as in the layers of a model, are traced once.

    Attributes:
      primitive: The equation's.
      params: The equation's, as pairs.
      operands: The types of its operands.
      result: The type of its result.
      weight_position: Whether the weight is the first operand or the second.
      recipe: What to quantize with.
    """

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[Any, ...]
    result: Any
    weight_position: int
    recipe: Recipe

    @classmethod
    def of(cls, equation: JaxprEqn, weight_position: int, recipe: Recipe) -> "Gemm":
        operands, (result,) = tuple(variable.aval for variable in equation.invars), equation.outvars
        return cls(equation.primitive, tuple(equation.params.items()), operands, result.aval, weight_position, recipe)

    @property
    def checkpoint_name(self) -> str:
        """What its result is called. Products that share the name look alike to a policy of `jax.checkpoint`."""
        params = dict(self.params)
        numbers = params.get("dimension_numbers") or params["ragged_dot_dimension_numbers"]
        return f"pallas_te_converted {self.operands} {numbers} {self.result}"

    @property
    def histories(self) -> tuple[int, ...]:
        """Under delayed scaling each group of a ragged product has a history of its own."""
        return self.operands[2].shape if self.primitive.name == _RAGGED else ()


class StoredWeight(NamedTuple):
    """A weight before the transposes and the cast that the function applied just ahead of the product.

    The quantizing cast does both for free, whereas XLA would write out a copy.

    Attributes:
      variable: The program's variable for it.
      order: The dimension of it that each dimension of the operand is.
    """

    variable: Any
    order: tuple[int, ...]

    @classmethod
    def of(cls, operand: Any, producers: dict[Any, JaxprEqn]) -> "StoredWeight":
        variable, order = operand, tuple(range(operand.aval.ndim))
        while (producer := producers.get(variable)) is not None:
            if producer.primitive is lax.transpose_p:
                order = tuple(int(producer.params["permutation"][dim]) for dim in order)
            elif producer.primitive is not lax.convert_element_type_p or not _only_narrows(producer, operand):
                break
            (variable,) = producer.invars
        return cls(variable, order)


def _only_narrows(cast: JaxprEqn, operand: Any) -> bool:
    """Whether `cast` takes a float32 weight straight to the dtype of the product's `operand`, where it lies."""
    before: Any = cast.invars[0].aval
    after: Any = cast.outvars[0].aval
    return (before.dtype, after.dtype, before.sharding) == (jnp.float32, operand.aval.dtype, after.sharding)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def run(gemm: Gemm, order: tuple[int, ...], local_axes: Axes, operands: Any, state: Any, key: Any) -> jax.Array:
    """The equation's result.

    Args:
      gemm: The product.
      order: That of its `StoredWeight`.
      local_axes: Manual mesh axes along which devices cannot exchange amaxes here.
      operands: The equation's, with the stored weight in the weight's place.
      state: Under delayed scaling, the product's state.
      key: For stochastic rounding.
    """
    weight = Weight(operands[gemm.weight_position], state=state, key=key, keeps_state=True)
    dtype = jnp.promote_types(*(x.dtype for x in gemm.operands[:2]))
    x = operands[1 - gemm.weight_position]
    if gemm.primitive.name == _RAGGED:
        y = _ragged(gemm, order, local_axes, x.astype(dtype), weight, operands[2])
    else:
        y = _dense(gemm, order, local_axes, x, weight, dtype)
    return checkpoint_name(y, gemm.checkpoint_name)


def _out_sharding(gemm: Gemm, order: list[int]) -> jax.P | None:
    """Over Explicit axes the rest of the program relies on the result's type. `order` has the result's dimensions."""
    spec = as_spec(gemm.result.sharding.spec, gemm.result.ndim)
    return partition(tuple(spec[dim] for dim in order)) if gemm.result.sharding.mesh.explicit_axes else None


def _dense(gemm: Gemm, order: tuple[int, ...], local_axes: Axes, x: Any, weight: Weight, dtype: np.dtype) -> jax.Array:
    at, (contracted, batch) = gemm.weight_position, dict(gemm.params)["dimension_numbers"]
    numbers = [(pair[1 - at], [order[dim] for dim in pair[at]]) for pair in (contracted, batch)]

    # The equation gives (batch, lhs's free, rhs's free), and the op (batch, x's free, the stored weight's free).
    weight_free = [order[dim] for dim in range(weight.ndim) if dim not in (*contracted[at], *batch[at])]
    batch_rank, x_rank = len(batch[at]), gemm.result.ndim - len(batch[at]) - len(weight_free)
    x_start, weight_start = (batch_rank, batch_rank + x_rank) if at else (batch_rank + len(weight_free), batch_rank)
    places = [*range(batch_rank), *range(x_start, x_start + x_rank)]
    places += [weight_start + weight_free.index(dim) for dim in sorted(weight_free)]

    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    y = dot.quantized_dot(
        x,
        weight,
        numbers,
        recipe=gemm.recipe,
        dtype=dtype,
        out_dtype=gemm.result.dtype,
        out_sharding=_out_sharding(gemm, places),
        amax_axes=tuple(axis for axis in manual_axes if axis not in local_axes),
    )
    return y.transpose([places.index(dim) for dim in range(y.ndim)])


def _ragged(gemm: Gemm, order: tuple[int, ...], local_axes: Axes, x: Any, weight: Weight, sizes: Any) -> jax.Array:
    usual_order = _ragged_weight_order(dict(gemm.params))
    assert usual_order is not None and weight.master is not None
    master = weight.master.transpose([order[dim] for dim in usual_order])
    return ragged_dot(
        x,
        dataclasses.replace(weight, master=master if master.dtype == jnp.float32 else master.astype(x.dtype)),
        sizes,
        preferred_element_type=gemm.result.dtype,
        out_sharding=_out_sharding(gemm, [0, 1]),
        recipe=gemm.recipe,
        amax_axes=() if local_axes else None,
    )
