"""The products of Flax's own dense and einsum layers, quantized. NNX and Linen name their options alike."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from jax import lax

from pallas_te.layers import _shared
from pallas_te.layers._shared import Sizes, Values
from pallas_te.numerics.formats import WIDE_DTYPES
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import dense, dot, einsum
from pallas_te.ops.context import INHERIT, resolve_dtype
from pallas_te.ops.weights.weight import Weight, unquantized
from pallas_te.sharding import tensors
from pallas_te.sharding.tensors import OutSharding

_DEFAULT_HOOKS = {
    "dot_general": (lax.dot_general,),
    "dot_general_cls": (),
    "einsum_op": (jnp.einsum,),
    "promote_dtype": (nn.dtypes.promote_dtype, nnx.nn.dtypes.promote_dtype),
}


def obstacle(layer: Any, stock: type) -> str | None:
    """Why `layer`, an instance of Flax's class `stock`, has to stay as it is."""
    if getattr(type(layer), "_stock_class", type(layer)).__call__ not in (stock.__call__, nnx.LoRALinear.__call__):
        return "a subclass with its own __call__"
    for name, defaults in _DEFAULT_HOOKS.items():
        if getattr(layer, name, None) not in (None, *defaults):
            return f"custom {name}"
    if not dot.is_default_precision(layer.precision):
        return f"precision={layer.precision}"
    for name in ("dtype", "param_dtype", "preferred_element_type"):
        if (dtype := getattr(layer, name, None)) is not None and np.dtype(dtype) not in WIDE_DTYPES:
            return f"{name}={np.dtype(dtype).name}"
    return None


def layer_dtype(layer: Any) -> np.dtype | None:
    """The layer's `dtype` or, if it has none, `autocast`'s."""
    return resolve_dtype(INHERIT if layer.dtype is None else layer.dtype)


def wide(value: Any) -> Any:
    """What Flax's own code can use in place of an operand that comes with codes."""
    return unquantized("The kernel of a layer with no recipe", value)


def _promoted(layer: Any, x: Any, values: Values) -> tuple[Any, np.dtype, np.dtype]:
    """The input as the ops take it, the dtype that Flax would compute in, and the dtype of the product."""
    x = x if isinstance(x, QuantizedTensor) else jnp.asarray(x)
    dtype = layer_dtype(layer)
    if dtype is None:
        given = x.dtype if isinstance(x, QuantizedTensor) else x  # An array may be weakly typed.
        dtype = jnp.result_type(given, *(value.dtype for value in values.values() if value is not None))
    if dtype not in WIDE_DTYPES:
        raise TypeError(
            f"A converted {type(layer).__name__} with an input of {x.dtype} would compute in {dtype}, which cannot be "
            "quantized. Give it bfloat16, float16 or float32, or leave it out with a rule such as {'its/path': None}."
        )
    out_dtype = dot.result_dtype(getattr(layer, "preferred_element_type", None), dtype)
    if x.dtype not in WIDE_DTYPES:
        x = x.astype(dtype)
    return x, dtype, out_dtype


def apply_dense(
    layer: Any, recipe: Recipe, x: Any, values: Values, out_sharding: OutSharding, axis: Sizes, batch_dims: Sizes
) -> jax.Array:
    """What `Linear`, `Dense` and their general forms compute."""
    x, dtype, out_dtype = _promoted(layer, x, values)
    if out_dtype == dtype:
        options = SimpleNamespace(dtype=dtype, recipe=recipe)
        return _shared.apply_dense(options, x, values, out_sharding, axis, batch_dims)
    dims, batch = _shared.contracted_dims(axis, batch_dims, x.ndim), len(_shared.as_tuple(batch_dims))
    numbers = (dims, range(batch, batch + len(dims))), (range(batch), range(batch))
    weight = Weight.of("kernel", values["kernel"])
    y = dot.quantized_dot(
        x, weight, numbers, recipe=recipe, dtype=dtype, out_dtype=out_dtype, out_sharding=out_sharding
    )
    bias = values["bias"]
    return y if bias is None else y + jnp.expand_dims(bias.astype(dtype), range(batch, x.ndim - len(dims)))


def einsum_bias_shape(subscripts: str, x_shape: tuple[int, ...], kernel_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of the kernel's dimensions that are in the result, in the result's order."""
    _, right, output = einsum.parse_subscripts(subscripts, x_shape, kernel_shape)
    return tuple(kernel_shape[right.index(letter)] for letter in output if letter in right)


def apply_einsum(
    layer: Any, recipe: Recipe, x: Any, values: Values, out_sharding: OutSharding, subscripts: str
) -> jax.Array:
    """What `Einsum` computes."""
    if "->" not in subscripts:
        raise ValueError(f"einsum_str must name the result's dimensions after '->', got {subscripts!r}.")
    x, dtype, out_dtype = _promoted(layer, x, values)
    kernel, bias = Weight.of("kernel", values["kernel"]), values["bias"]
    left, right, output = einsum.parse_subscripts(subscripts, x.shape, kernel.shape)
    batch = [letter for letter in right if letter in left and letter in output]
    contracted = [letter for letter in right if letter not in output]
    rows, columns = ([letter for letter in output if letter not in other] for other in (right, left))
    columns.sort(key=right.index)
    sizes = dict(zip(right, kernel.shape, strict=True))
    is_dense = (
        out_dtype == dtype
        and len(set(right)) == len(right)
        and list(right) == batch + contracted + columns
        and sorted(left) == sorted(batch + rows + contracted)
        and all(sizes.get(letter, size) == size for letter, size in zip(left, x.shape, strict=True))
    )
    if bias is not None:
        bias = bias.reshape([sizes.get(letter, 1) for letter in output])
    options: dict[str, Any] = {"recipe": recipe, "dtype": dtype, "out_sharding": out_sharding}
    if not is_dense:
        y = einsum.quantized_einsum(subscripts, x, kernel, out_dtype=out_dtype, **options)
        return y if bias is None else y + bias.astype(dtype)

    product, fused_bias = batch + rows + columns, None
    order = [output.index(letter) for letter in product]
    if (spec := tensors.out_spec(out_sharding, len(output), (x, kernel))) is not None:
        options["out_sharding"] = jax.P(*(spec[dim] or None for dim in order))
    if bias is not None and not batch:  # The matmul's epilogue has one bias for all batches.
        fused_bias = bias.transpose(order).reshape([sizes[letter] for letter in columns])
        bias = None
    if list(left) != batch + rows + contracted:
        x = x.transpose([left.index(letter) for letter in batch + rows + contracted])
    y = dense.dense_general(x, kernel, fused_bias, batch=len(batch), contracted=len(contracted), **options)
    y = y.transpose([product.index(letter) for letter in output])
    return y if bias is None else y + bias.astype(dtype)
