"""From a weight and its adapter to one weight again."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics import frozen, rounding
from pallas_te.numerics.formats import E2M1, E4M3
from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.weights.freezing import frozen_from
from pallas_te.ops.weights.weight import Adapter, is_frozen
from pallas_te.sharding import amax as global_amax
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.tensors import reshape, spec_of


def merged_in_place(weight: Any, adapter: Adapter, key: jax.Array) -> Any:
    """`merged`, on the devices that the weight is on."""

    def placed(new: jax.Array, old: Any) -> jax.Array:
        is_placed = isinstance(old, jax.Array) and not isinstance(new, jax.core.Tracer)
        return jax.device_put(new, old.sharding) if is_placed else new

    return jax.tree.map(placed, merged(weight, adapter, key), weight)


@jax.jit
def merged(weight: Any, adapter: Adapter, key: jax.Array) -> Any:
    """`weight + a @ b`, in the weight's own form. A stack is merged a layer at a time, so that only one is ever wide.

    A frozen weight's values lie on its format's grid, and rounding to nearest would undo every update of less than half
    a step. So it is rounded stochastically, which keeps each update on average.
    """
    if adapter.a.ndim > 2:
        return lax.map(lambda layer: merged(*layer), (weight, adapter, jax.random.split(key, len(adapter.a))))
    values = weight.dequantize() if is_frozen(weight) else weight.astype(jnp.float32)
    update = jnp.dot(*(x.astype(jnp.float32) for x in adapter), precision="highest")
    update = reshape(update, values.shape, spec_of(values))
    if not is_frozen(weight):
        return (values + update).astype(weight.dtype)
    if weight.scheme.is_two_level:
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, weight)
        if not (axes := shardings.codes.mesh.explicit_axes):
            return _merged_in_nvfp4(weight, update, key)
        # Explicit axes refuse the reshapes from blocks to elements.
        return jax.sharding.auto_axes(_merged_in_nvfp4, axes=axes, out_sharding=shardings)(weight, update, key)
    values += update

    def quantized(power_of_two: bool) -> FrozenWeight:
        quantizer = Quantizer(weight.format, weight.granularity, power_of_two=power_of_two, rounding="stochastic")
        return dataclasses.replace(frozen_from(quantizer, weight.layout, values, None, key), dtype=weight.dtype)

    # Scales that are powers of two stay so. Others would move every value off its grid.
    fractions, _ = jnp.frexp(weight.scale_inv.astype(jnp.float32))
    return lax.cond((fractions == 0.5).all(), lambda: quantized(True), lambda: quantized(False))


def _merged_in_nvfp4(weight: FrozenWeight, update: jax.Array, key: jax.Array) -> FrozenWeight:
    """New scales would move every value off its grid, so each block keeps its own for as long as that covers it."""
    tiling, shape, depth = weight.tiling, weight.codes.shape, len(weight.stack_shape)
    assert tiling is not None and weight.tensor_scale_inv is not None
    tensor_scale_inv, (block_key, element_key) = weight.tensor_scale_inv, jax.random.split(key)

    def by_layer(scalars: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.expand_dims(scalars, range(depth, like.ndim))

    def by_element(by_block: jax.Array) -> jax.Array:
        return tiling.spread_natural(by_block, shape)

    # In units of the tensor's scale, the old values are exact.
    scales = weight.scale_inv.reshape(frozen.natural_shape(weight)).astype(jnp.float32)
    update = update.transpose(weight.layout.stored(tuple(range(weight.ndim))))
    x = weight.codes.astype(jnp.float32) * by_element(scales) + update / by_layer(tensor_scale_inv, update)
    amaxes = tiling.natural_amax(x)
    needed = jnp.where(amaxes <= E2M1.max * scales, scales, amaxes / E2M1.max)

    # The tensor's scale moves only if it must, and then by a power of two, which keeps the blocks' on their grid.
    largest = needed.max(tuple(range(depth, needed.ndim)), initial=0)
    largest = global_amax.each_across(largest, mesh_axes.may_differ(x))
    _, exponent = jnp.frexp(largest / E4M3.max)
    exponent = jnp.where((largest >= 1) & (largest <= E4M3.max), 0, exponent)
    x, needed = (jnp.ldexp(each, -by_layer(exponent, each)) for each in (x, needed))
    tensor_scale_inv = jnp.where(jnp.isfinite(largest), jnp.ldexp(tensor_scale_inv, exponent), jnp.nan)

    # A block between two scales takes the larger one by chance. It then makes up for the times that it saturates.
    lower, upper = _e4m3_neighbours(needed)
    chance = (needed - lower) / (upper - lower)
    grows = jax.random.uniform(block_key, chance.shape) < chance
    scales, limit = jnp.where(grows, upper, lower), by_element(E2M1.max * lower)
    within = jnp.clip(x, -limit, limit)
    x = within + (x - within) * by_element(jnp.where(grows, 1 / chance, 0))

    bits = lax.bitcast_convert_type(jax.random.bits(element_key, shape, jnp.uint32), jnp.int32)
    scaled = x / by_element(jnp.where(scales > 0, scales, 1))
    codes = E2M1.encode(rounding.nudge(E2M1, "stochastic", scaled, bits))
    merged = dataclasses.replace(weight, codes=codes, tensor_scale_inv=tensor_scale_inv)
    return frozen.with_scales(merged, scales.astype(E4M3.dtype))


def _e4m3_neighbours(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The E4M3 value at or below each `x` from 0 to 448, and that plus one step."""
    info = jnp.finfo(E4M3.dtype)
    _, exponent = jnp.frexp(jnp.maximum(x, float(info.smallest_normal)))
    step = jnp.ldexp(jnp.float32(1), exponent - 1 - info.nmant)
    lower = jnp.floor(x / step) * step
    return lower, lower + step
