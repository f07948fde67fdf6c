"""Products with frozen weights, and the mark by which `freeze` finds the weights that could be."""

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
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.numerics.tiling import scale_dtype
from pallas_te.ops.bounds import Bounds
from pallas_te.ops.delayed import Tracked
from pallas_te.ops.operands import Side
from pallas_te.ops.product import DenseStage
from pallas_te.ops.sources import Copy, Pass, Source
from pallas_te.sharding.planning import Groups

_NO_GRADIENT = (
    "A frozen weight is for serving: no gradient goes to it or through its product. Differentiate the parameters "
    "that it was frozen from, or put jax.lax.stop_gradient on the frozen parameters and their result."
)

is_marking = jax.make_user_context(False)

# Takes a weight and any scaling state, and gives the weight. It is only ever traced.
weight_p = Primitive("te_weight")
weight_p.def_abstract_eval(lambda weight, *state, **_: weight)


def _batched(_: Any, operands: Any, dims: Any, **params: Any) -> tuple[jax.Array, int | None]:
    stacks = (x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True))
    return weight_p.bind(*stacks, **params), None if dims[0] is None else 0


batching.fancy_primitive_batchers[weight_p] = _batched


def marked(kernel: Any, recipe: Recipe | None, layout: Layout, bounds: Bounds, x_contracted: tuple[int, ...]) -> Any:
    """`kernel`, with a mark while `freeze` traces, if its codes depend on nothing but itself and its history."""
    weight, state = (kernel.weight, kernel.state) if isinstance(kernel, Tracked) else (kernel, None)
    forward = recipe and recipe.forward
    if not is_marking.value or not isinstance(weight, jax.Array) or not forward or forward.rhs is None:
        return kernel
    is_folded = bounds.lhs is not None and bounds.lhs.ndim and any(bounds.lhs.shape[dim] > 1 for dim in x_contracted)
    if bounds.rhs is not None or (is_folded and forward.multiplies_codes):
        return kernel
    states = [state] if forward.rhs.history and state is not None else []
    weight = weight_p.bind(weight, *states, quantizer=forward.rhs, layout=layout)
    return dataclasses.replace(kernel, weight=weight) if isinstance(kernel, Tracked) else weight


def checked(name: str, weight: FrozenWeight) -> FrozenWeight:
    """Raises unless the arrays are those of one weight, as `freeze` made them."""
    codes, scale_inv = weight.codes, weight.scale_inv
    if (codes.dtype, scale_inv.dtype) != (weight.format.dtype, wanted := scale_dtype(weight.granularity)):
        raise TypeError(
            f"{name} must have {weight.format} codes and {wanted} scales, got {codes.dtype} and {scale_inv.dtype}. "
            "Convert dtypes before freezing, not after."
        )
    if weight.ndim != len(weight.layout.order):
        raise ValueError(
            f"{name} was frozen with {len(weight.layout.order)} dimensions a layer, but has shape {weight.shape}. "
            "Scan or map over a stack of frozen weights."
        )
    if scale_inv.shape != (expected := frozen.scale_dims(weight, frozen.natural_shape(weight), 1)):
        raise ValueError(
            f"{name} has codes of shape {codes.shape}, which need scales of shape {expected}, got {scale_inv.shape}. "
            "Split a frozen weight with the specs from pallas_te.frozen_specs."
        )
    return weight


def operand(name: str, weight: FrozenWeight, groups: Groups, recipe: Recipe) -> QuantizedTensor:
    """The transposed weight, if it was frozen for a product like this."""
    wanted = recipe.forward.rhs if recipe.forward else None
    if wanted is None or (wanted.format, wanted.granularity) != (weight.format, weight.granularity):
        raise ValueError(
            f"{name} is frozen as {weight.format} with granularity {weight.granularity!r}, but the recipe in force "
            f"{f'needs {wanted}' if wanted else 'does not quantize it'}. Serve it under the recipe it was frozen with."
        )
    start = groups.batch + groups.n * groups.rhs_flipped
    layout = Layout.of(weight.ndim, range(groups.batch), range(start, start + groups.k))
    if weight.layout != layout:
        raise ValueError(
            f"{name}, of shape {weight.shape}, was frozen for a product over other dimensions: it has "
            f"{weight.layout}, and this one needs {layout}. Freeze the function that you serve."
        )
    return frozen.as_tensor(_constant(weight))


@jax.custom_jvp
def _constant(weight: FrozenWeight) -> FrozenWeight:
    """The weight itself. A product stops the gradients of codes and scales, so they would come out as zeros."""
    return weight


@functools.partial(_constant.defjvp, symbolic_zeros=True)
def _constant_jvp(primals: Any, tangents: Any) -> Any:
    if not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents)):
        raise ValueError(_NO_GRADIENT)
    return primals[0], tangents[0]


@dataclasses.dataclass(frozen=True)
class FrozenStage(DenseStage):
    """A product whose kernel is from `operand`. Its scales are those of the whole weight, however that is split."""

    def _prepare(self, run: Pass, index: int, source: Source, bound: jax.Array | None, saved: Any) -> Side:
        if run.saves:
            raise ValueError(_NO_GRADIENT)
        role, use, tensor = self.operands[index], self.uses[index][0], source.value
        if not index or not isinstance(tensor, QuantizedTensor) or role.cuts_blocks(tensor.shape, use):
            return super()._prepare(run, index, source, bound, saved)
        scale_inv = tensor.tiling.from_natural(tensor.scale_inv, tensor.shape) if tensor.tiling else tensor.scale_inv
        return role.side(role.gathered(Copy(tensor.data, scale_inv, granularity=tensor.granularity), use), use)
