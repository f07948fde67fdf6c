"""What `Weight` does with a frozen weight, and the mark by which `freeze` finds the weights that could be."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching

from pallas_te.numerics import frozen
from pallas_te.numerics.frozen import FrozenWeight, Layout
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor, check_tensor_scale
from pallas_te.sharding import tensors
from pallas_te.sharding.axes import Spec, partition

NO_GRADIENT = (
    "A frozen weight is for serving, or for training around: it has no gradient of its own. Differentiate only the "
    "other parameters, such as adapters (in NNX, nnx.DiffState(0, nnx.LoRAParam)), or the parameters that it was "
    "frozen from."
)

is_marking = jax.make_user_context(False)

# Takes a weight and any scaling state, and gives the weight. It is only ever traced.
weight_p = Primitive("te_weight")
weight_p.def_abstract_eval(lambda weight, *state, **_: weight)


def _batched(_: Any, operands: Any, dims: Any, **params: Any) -> tuple[jax.Array, int | None]:
    stacks = (x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True))
    return weight_p.bind(*stacks, **params), None if dims[0] is None else 0


batching.fancy_primitive_batchers[weight_p] = _batched


def marked(master: jax.Array, state: jax.Array | None, quantizer: Quantizer, layout: Layout) -> jax.Array:
    """`master`, with a mark while `freeze` traces."""
    if not is_marking.value:
        return master
    states = [state] if quantizer.history and state is not None else []
    return weight_p.bind(master, *states, quantizer=quantizer, layout=layout)


def checked(name: str, weight: FrozenWeight, stack: int = 0) -> FrozenWeight:
    """Raises unless the arrays are those of one weight, or of a `stack` of that rank, as `freeze` made them."""
    codes, scale_inv = weight.codes, weight.scale_inv
    if (codes.dtype, scale_inv.dtype) != (weight.format.dtype, wanted := weight.scheme.scale_dtype):
        raise TypeError(
            f"{name} must have {weight.format} codes and {wanted} scales, got {codes.dtype} and {scale_inv.dtype}. "
            "Convert dtypes before freezing, not after."
        )
    if weight.ndim != stack + len(weight.layout.order):
        raise ValueError(
            f"{name} was frozen with {len(weight.layout.order)} dimensions a layer, but has shape {weight.shape}. "
            "Scan or map over a stack of frozen weights."
        )
    if scale_inv.shape != (expected := frozen.scale_dims(weight, frozen.natural_shape(weight), 1)):
        raise ValueError(
            f"{name} has codes of shape {codes.shape}, which need scales of shape {expected}, got {scale_inv.shape}. "
            "Split a frozen weight with the specs from pallas_te.frozen_specs."
        )
    check_tensor_scale(name, weight.scheme, weight.tensor_scale_inv, weight.stack_shape)
    return weight


def operand(name: str, weight: FrozenWeight, wanted: Quantizer | None, layout: Layout) -> QuantizedTensor:
    """The transposed weight, if it was frozen for a product like this."""
    if wanted is None or (wanted.format, wanted.scheme) != (weight.format, weight.scheme):
        hint = f", such as NVFP4(square_weights={weight.scheme.is_2d})" if weight.scheme.is_two_level else ""
        raise ValueError(
            f"{name} is frozen as {weight.format} with granularity {weight.granularity!r}, but the recipe in force "
            f"{f'needs {wanted}' if wanted else 'does not quantize it'}. "
            f"Serve it under the recipe it was frozen with{hint}."
        )
    if weight.layout != layout:
        raise ValueError(
            f"{name}, of shape {weight.shape}, was frozen for a product over other dimensions: it has "
            f"{weight.layout}, and this one needs {layout}. Freeze the function that you serve."
        )
    return frozen.as_tensor(dataclasses.replace(weight, scale_inv=_constant_scales(weight)))


@jax.custom_jvp
def _constant_scales(weight: FrozenWeight) -> jax.Array:
    """Raises if the weight is differentiated. A product stops its gradients, so they would come out as zeros."""
    return weight.scale_inv


@functools.partial(_constant_scales.defjvp, symbolic_zeros=True)
def _constant_scales_jvp(primals: Any, tangents: Any) -> Any:
    if not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents)):
        raise ValueError(NO_GRADIENT)
    return primals[0].scale_inv, tangents[0].scale_inv


def spec_of(weight: FrozenWeight) -> Spec:
    """How Explicit mesh axes split the weight's own dimensions."""
    return weight.layout.original(tensors.spec_of(weight.codes))


def partitions(weight: FrozenWeight, spec: Spec) -> FrozenWeight:
    """A `PartitionSpec` for each of its arrays, given how the float weight would be split."""
    spec = weight.layout.stored(spec)
    stack = spec[: len(weight.stack_shape)]
    scales = stack if weight.tiling is None else weight.tiling.natural_dims(weight.codes.shape, spec, ())
    arrays: dict[str, Any] = {"codes": partition(spec), "scale_inv": partition(frozen.scale_dims(weight, scales, ()))}
    if weight.scheme.is_two_level:
        arrays["tensor_scale_inv"] = partition(stack)
    return dataclasses.replace(weight, **arrays)


def is_splittable(weight: FrozenWeight, spec: Spec, mesh: Any) -> bool:
    """`tensors.is_splittable`, given how the float weight would be split."""
    return tensors.is_splittable(frozen.as_tensor(weight), weight.layout.stored(spec), mesh)


def split_last(weight: FrozenWeight, parts: int) -> FrozenWeight:
    """`tensors.split_last`, for a matrix."""
    if weight.layout != frozen.MATRIX:
        raise ValueError(
            f"A kernel before an activation is summed over its rows, but it was frozen with {weight.layout}."
        )
    layout = Layout.of(3, (), (0,))
    shape, spec = tensors.with_parts_axis(weight.shape, spec_of(weight), parts)
    codes = tensors.reshape(weight.codes, layout.stored(shape), layout.stored(spec))
    split = dataclasses.replace(weight, layout=layout, codes=codes)
    return frozen.with_scales(split, tensors.reshape(weight.scale_inv, frozen.natural_shape(split), ()))
