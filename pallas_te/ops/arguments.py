"""Checks on the ops' arguments, and the stages that they describe."""

import dataclasses
import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.numerics.formats import FORMATS, check_format, check_wide
from pallas_te.numerics.formulas import Norm
from pallas_te.numerics.frozen import FrozenWeight, refuse
from pallas_te.numerics.recipe import Quantizer, Recipe
from pallas_te.numerics.tensor import CastWeight, QuantizedTensor, rotate
from pallas_te.numerics.tiling import SQUARE, Tiling, scale_dtype
from pallas_te.ops import delayed, frozen, noise, precast
from pallas_te.ops.chain import Tensor
from pallas_te.ops.delayed import Tracked
from pallas_te.ops.product import UNQUANTIZED, DenseStage
from pallas_te.ops.stages import CastStage, NormStage, Parameters
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes, AxesLike, Spec
from pallas_te.sharding.planning import Collectives, Groups

type NormName = Literal["layer", "rms"]

LATER: Any = object()  # A layer's key when it has none: a forward pass may well need none.


def array(name: str, x: Any, shape: tuple[int, ...] | None = None) -> jax.Array:
    """`x` as an array of a dtype that the kernels read, and of `shape` if one is given."""
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"{name} must be an array, got a QuantizedTensor. Call its dequantize() first.")
    if isinstance(x, FrozenWeight):
        refuse(name)
    if x is None or isinstance(x, CastWeight):
        raise TypeError(f"{name} must be an array, got {'None' if x is None else 'a weight from with_cast_weights'}.")
    x = jnp.asarray(x)
    check_wide(name, x.dtype)
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {x.shape}.")
    return x


def tensor(name: str, x: Any) -> Tensor:
    """Like `array`, but lets a `QuantizedTensor` through."""
    if not isinstance(x, QuantizedTensor):
        return array(name, x)
    x = x.retiled()
    format = x.code_format or FORMATS.get(x.data.dtype)
    if format is None or x.data.dtype != format.dtype or x.scale_inv.dtype != scale_dtype(x.granularity):
        raise TypeError(
            f"{name} must have {format or 'FP8'} codes and a {scale_dtype(x.granularity)} scale, "
            f"got {x.data.dtype} and {x.scale_inv.dtype}. Convert dtypes before quantizing, not after."
        )
    if x.stack_shape:
        raise ValueError(
            f"{name} is a stack of QuantizedTensors with scales of shape {x.scale_inv.shape}. Map over it."
        )
    if x.tiling is not None and x.scale_inv.shape != (expected := x.tiling.natural_shape(x.shape)):
        raise ValueError(
            f"{name} has codes of shape {x.shape}, which need scales of shape {expected}, got {x.scale_inv.shape}. "
            "Slice or shard the scales along with the codes."
        )
    return x


def weight(name: str, x: Any) -> Tensor | CastWeight | FrozenWeight | Tracked:
    """Like `tensor`, but lets a weight from `with_cast_weights` or `freeze` through, and one with a layer's state."""
    if isinstance(x, FrozenWeight):
        return frozen.checked(name, x)
    if isinstance(x, Tracked):
        return dataclasses.replace(x, weight=weight(name, x.weight))
    if isinstance(x, CastWeight):
        if x.codes.stack_shape:
            precast.warn_cast_again(x.shape, "it was taken for a stack of layers. Tell cast_weights with stacked=")
            return array(name, x.master)
        tensor(name, x.codes)
        return CastWeight(x.master, x.codes)
    return tensor(name, x)


def make_norm(name: NormName, epsilon: float, zero_centered: bool) -> Norm:
    """The formula of the norm that these arguments describe."""
    if name not in ("layer", "rms"):
        raise ValueError(f"norm must be 'layer' or 'rms', got {name!r}.")
    if not isinstance(epsilon, numbers.Real) or not 0 <= float(epsilon) < math.inf:
        raise ValueError(f"epsilon must be a non-negative Python number, got {epsilon!r}.")
    return Norm(name == "layer", float(epsilon), bool(zero_centered))


def norm_step(
    norm: Norm, x: Any, scale: Any, bias: Any, dtype: np.dtype, feature_axes: Axes, *, bias_name: str = "bias"
) -> tuple[NormStage, Parameters]:
    """The stage that normalizes the last dimension of `x`."""
    if not x.ndim:
        raise ValueError("x must have at least one dimension to normalize, got a scalar.")
    parameters = {
        "scale": None if scale is None else array("scale", scale, x.shape[-1:]),
        "bias": None if bias is None else array(bias_name, bias, x.shape[-1:]),
    }
    return NormStage(dtype, norm, feature_axes), parameters


def on_dimension(ndim: int, dim: int, axes: Axes) -> Spec:
    """A spec that has `axes` on one dimension."""
    return tuple(axes if index == dim % ndim else () for index in range(ndim))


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


def seeds(how: Quantizer | Recipe | None, key: Any) -> Parameters:
    """The parameter that a stage needs to round stochastically. With `LATER` for a key, only its casts will object."""
    if how is None or not how.is_stochastic or key is LATER:
        return {}
    return {"seeds": noise.seeds_from(key)}


def cast_stage(
    quantizer: Quantizer, x: Any, dtype: np.dtype, axis: int, axes: Axes, *, transposed: bool = False
) -> CastStage:
    """The stage that casts `x`, or its norm, for a sum over its first or last dimension, which `axes` split."""
    if own_quantizer(quantizer).granularity == "tensor":
        return CastStage(dtype, quantizer, None, on_dimension(x.ndim, axis, axes), transposed)
    if not x.ndim or axis not in (0, -1, x.ndim - 1, -x.ndim):
        raise ValueError(f"Row and block scales need axis to be x's first or last, got {axis!r} for shape {x.shape}.")
    over_rows = x.ndim > 1 and axis % x.ndim == 0
    rows = 1 if over_rows or transposed else x.ndim - 1
    tiling = Tiling(quantizer.granularity, rows, x.ndim - rows, over_rows)
    if not tiling.is_aligned(x.shape, split := on_dimension(x.ndim, axis, axes)):
        raise ValueError(
            f"Mesh axes {axes} split x into shards of shape {x.shape}, which cut through its blocks of 128. "
            "Make the shards multiples of 128, or leave the cast to the product, which can share a block's scale."
        )
    return CastStage(dtype, quantizer, tiling, split, transposed)


class Manual(NamedTuple):
    """What the caller's own `shard_map` asks of a dense product: `DenseStage`'s fields of these names."""

    collectives: Collectives
    split: Spec


def manual_collectives(
    groups: Groups,
    *,
    contracting_axes: AxesLike = None,
    sequence_axes: AxesLike = None,
    fsdp_axes: AxesLike = None,
    output_axes: AxesLike = None,
    fsdp_dim: int = 0,
) -> Manual:
    """Checks a dense product's axis arguments."""
    outputs = mesh_axes.manual_axes("output_axes", output_axes)
    summed = mesh_axes.manual_axes("contracting_axes", contracting_axes)
    sequence = mesh_axes.manual_axes("sequence_axes", sequence_axes)
    fsdp = mesh_axes.manual_axes("fsdp_axes", fsdp_axes)
    if sequence and not groups.m:
        raise ValueError("sequence_axes needs x to have a sequence dimension before its features.")
    if set(fsdp) & set(summed + sequence):
        raise ValueError(f"fsdp_axes {fsdp} must not share an axis with contracting_axes or sequence_axes.")
    scattered, gathered = (tuple(axis for axis in sequence if (axis in summed) == side) for side in (True, False))
    if scattered and gathered:
        raise ValueError(f"sequence_axes {sequence} must all be among contracting_axes {summed}, or none of them.")
    if set(outputs) & set(summed + fsdp):
        raise ValueError(f"Mesh axes {outputs} split the outputs, so they cannot be contracting_axes or fsdp_axes too.")
    lhs, rhs, result = map(len, groups.names())
    collectives = Collectives(
        on_dimension(lhs, groups.batch + groups.m - 1, gathered),
        on_dimension(rhs, fsdp_dim, fsdp),
        on_dimension(result, groups.batch + groups.m - 1, scattered),
        tuple(axis for axis in summed if axis not in scattered),
    )
    split = on_dimension(groups.k, 0, summed) + on_dimension(groups.n, -1, outputs)
    return Manual(collectives, ((),) * (groups.batch + groups.m) + split)


def gathered_shape(shape: tuple[int, ...], spec: Spec) -> tuple[int, ...]:
    """The shape of a shard after a gather."""
    return tuple(size * lax.axis_size(axes) for size, axes in zip(shape, spec, strict=True))


def dense_step(
    x: Any,
    kernel: Any,
    bias: Any,
    groups: Groups,
    manual: Manual,
    recipe: Recipe | None,
    dtype: np.dtype,
    *,
    out_dtype: np.dtype | None = None,
    key: Any = None,
    names: tuple[str, str, str] = ("x", "kernel", "bias"),
) -> tuple[DenseStage, Parameters, tuple[int, ...]]:
    """The stage that multiplies `x` (anything with a shape) by `kernel`, and the result's shape."""
    recipe, collectives = recipe or UNQUANTIZED, manual.collectives
    key = kernel.key if isinstance(kernel, Tracked) else key
    bare, codes = kernel.weight if isinstance(kernel, Tracked) else kernel, None
    if isinstance(bare, FrozenWeight):
        codes = frozen.operand(names[1], bare, groups, recipe)
        kernel = dataclasses.replace(kernel, weight=codes) if isinstance(kernel, Tracked) else codes
    kernel, state = delayed.unpack(names[1], kernel, recipe)
    lhs_names, rhs_names, result_names = groups.names()
    sizes = dict(zip(lhs_names, gathered_shape(x.shape, collectives.gather_lhs), strict=True))
    whole_kernel = gathered_shape(bare.shape, collectives.gather_rhs)
    for name, size in zip(rhs_names, whole_kernel, strict=True):
        if sizes.setdefault(name, size) != size:
            raise ValueError(
                f"{names[0]} of shape {x.shape} and {names[1]} of shape {whole_kernel} do not fit: "
                f"a dimension that they share has size {sizes[name]} in one and {size} in the other."
            )
    whole = tuple(sizes[name] for name in result_names)
    mesh_axes.check_divides("the result", whole, collectives.scatter, jax.sharding.get_abstract_mesh())
    shape = tuple(size // lax.axis_size(axes) for size, axes in zip(whole, collectives.scatter, strict=True))
    # As in Flax, a float32 weight's gradient is computed in bf16 if the layer is. float16 lacks the range.
    gradient_dtype = dtype if dtype == jnp.bfloat16 else np.dtype(kernel.dtype)
    if codes is not None and not groups.rhs_flipped:
        groups = groups._replace(rhs_flipped=True)
        gather = rotate(collectives.gather_rhs, groups.batch, groups.k)
        collectives = dataclasses.replace(collectives, gather_rhs=gather)
    stage = (DenseStage if codes is None else frozen.FrozenStage)(
        out_dtype or dtype, dtype, gradient_dtype, recipe, groups, collectives, bias is not None, manual.split
    )
    for name, operand, uses in zip(names, (x, kernel), stage.uses, strict=False):
        if operand is codes:
            continue
        formats = {use.quantizer.format for use in uses if use.quantizer}
        if isinstance(operand, QuantizedTensor) and formats - {operand.format}:
            raise ValueError(
                f"{name} is quantized to {operand.format}, but the recipe uses it in {sorted(map(repr, formats))}."
            )
        if isinstance(operand, QuantizedTensor) and (wanted := uses[0].quantizer) is not None:
            _check_scales_suit(name, operand, wanted, uses[0].over_rows)
    if isinstance(kernel, CastWeight) and not all(use.quantizer for use in stage.uses.kernel):
        kernel = kernel.master
    bias = None if bias is None else array(names[2], bias, shape[len(shape) - groups.n :])
    return stage, {"kernel": kernel, "bias": bias} | state | seeds(recipe, key), shape


def _check_scales_suit(name: str, x: QuantizedTensor, quantizer: Quantizer, over_rows: bool) -> None:
    if x.granularity != quantizer.granularity:
        raise ValueError(
            f"{name} is quantized with granularity {x.granularity!r}, but the recipe needs {quantizer.granularity!r}. "
            "Quantize it with the recipe's own Quantizer."
        )
    if x.tiling is not None and x.granularity != SQUARE and x.transposed is None and x.tiling.over_rows != over_rows:
        raise ValueError(
            f"{name}'s scales run along the wrong dimension. Quantize it with axis={0 if over_rows else -1}, "
            "the one that the product sums over."
        )
