"""Whether a product's recipe suits the codes that it is given, the mesh and the GPU."""

import jax

from pallas_te.kernels.devices import Capability, multiplies_int8
from pallas_te.numerics.formats import INT8
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.product.bounds import Bounds
from pallas_te.ops.product.operand import Operand
from pallas_te.ops.stages import scales
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes
from pallas_te.sharding.planning import Collectives
from pallas_te.sharding.tensors import Tensor, warn_cast_again


def codes_suit(name: str, x: QuantizedTensor, forward: Operand, backward: Operand) -> None:
    """Raises unless the caller's own codes are what the two GEMMs that read them want."""
    formats = {operand.quantizer.format for operand in (forward, backward) if operand.quantizer}
    if formats - {x.format}:
        raise ValueError(f"{name} is quantized to {x.format}, but the recipe uses it in {sorted(map(repr, formats))}.")
    if forward.quantizer is None:
        return
    if x.scheme != forward.quantizer.scheme:
        raise ValueError(
            f"{name} is quantized with granularity {x.granularity!r}, but the recipe needs "
            f"{forward.quantizer.granularity!r}. Quantize it with the recipe's own Quantizer."
        )
    serves_both_ways = x.scheme.is_2d or x.transposed is not None
    if x.tiling is not None and not serves_both_ways and x.tiling.contracts_rows != forward.contracts_rows:
        raise ValueError(
            f"{name}'s scales run along the wrong dimension. Quantize it with "
            f"axis={0 if forward.contracts_rows else -1}, the one that the product sums over."
        )


def spare_codes_suit(codes: QuantizedTensor, *operands: Operand) -> bool:
    """Whether codes from `cast_weights` are those that the GEMMs would make. If not, it warns."""
    for operand in operands:
        quantizer = operand.quantizer
        assert quantizer is not None
        wanted = quantizer.format, quantizer.power_of_two, quantizer.four_over_six
        is_alike = wanted == (codes.format, codes.power_of_two, codes.four_over_six)
        if not is_alike or quantizer.is_stochastic or quantizer.clip_gradient or not operand.existing_codes(codes):
            warn_cast_again(codes.shape, f"its codes do not suit {quantizer} in this product and layout")
            return False
    return True


def gathers_share_a_scale(moves: Collectives, x: Tensor, weight: Tensor, bounds: Bounds, local_axes: Axes) -> None:
    """Gathered codes are read with one device's scale, so all their shards must have that scale."""
    gathers = (
        (moves.gather_lhs, _given_scale(x, bounds.lhs)),
        (moves.gather_rhs, _given_scale(weight, bounds.rhs)),
        (moves.scatter, None),  # The backward pass gathers dy.
    )
    for spec, scale in gathers:
        differing = local_axes + mesh_axes.varying(scale)
        if axes := tuple(axis for axis in mesh_axes.flatten(spec) if axis in differing):
            raise ValueError(
                f"A tensor is gathered over mesh axes {axes}, so its shards need one scale. "
                "Add them to amax_axes, here and wherever an operand was quantized."
            )


def _given_scale(x: Tensor, bound: jax.Array | None) -> jax.Array | None:
    """What sets the scale of a whole operand, if that was settled before the product."""
    if isinstance(x, QuantizedTensor):
        return x.scale_inv if x.scheme.is_global else x.tensor_scale_inv
    return None if bound is None or bound.ndim else bound


def without_kernel(recipe: Recipe, capability: Capability) -> str | None:
    """Names a cast or a GEMM of the recipe for which such a GPU has no kernel, if there is one."""
    for quantizer in recipe.quantizers:
        if cast := scales.without_kernel(quantizer, capability):
            return cast
    for how in (recipe.forward, recipe.dlhs, recipe.drhs):
        if not (how and how.lhs and how.rhs) or how.fake:
            continue
        lhs, rhs = how.lhs.format, how.rhs.format
        if (lhs.dtype == INT8) != (rhs.dtype == INT8):
            return f"a product of {lhs} and {rhs}"
        if lhs.dtype == INT8 and not multiplies_int8(capability):
            return f"an int8 product at compute capability {'.'.join(map(str, capability))}"
    return None
