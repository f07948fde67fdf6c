"""From a float weight to a `FrozenWeight`, and from a weight and its adapter to one weight again."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics import frozen, nvfp4, scaling
from pallas_te.numerics.delayed import history
from pallas_te.numerics.frozen import FrozenWeight, Layout
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.chain import mesh
from pallas_te.ops.stages import noise
from pallas_te.ops.stages.cast import CastStage
from pallas_te.ops.weights.weight import Adapter, is_frozen
from pallas_te.sharding.axes import partition
from pallas_te.sharding.tensors import reshape, spec_of


@functools.partial(jax.jit, static_argnums=(0, 1))
def frozen_from(
    quantizer: Quantizer, layout: Layout, weight: jax.Array, state: jax.Array | None, key: Any = None
) -> FrozenWeight:
    """Freezes with the casts that a product would run, so that the codes are the same on any back end."""
    tiling, depth = layout.tiling(quantizer.scheme), weight.ndim - len(layout.order)
    mapped = depth + (layout.batch if tiling else 0)
    x = weight.transpose(layout.stored(tuple(range(weight.ndim))))
    spec = spec_of(x)
    if any(spec[:mapped]):  # The ops cannot be mapped over a split dimension.
        x = jax.reshard(x, jax.typeof(x).sharding.update(spec=partition(((),) * mapped + spec[mapped:])))
    stage = CastStage(
        x.dtype, quantizer.without_history(), tiling, ((),) * (x.ndim - mapped), seeds=noise.seeds_for(quantizer, key)
    )

    def cast(x: jax.Array, amax: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        if quantizer.scheme.is_two_level:
            tensor = mesh.run([dataclasses.replace(stage, amax=amax)], x)
        else:
            scale = None if amax is None else scaling.scale_from_amax(amax, quantizer.format, quantizer.power_of_two)
            tensor = mesh.run([dataclasses.replace(stage, scale=scale)], x)
        return tensor.data, tensor.scale_inv

    # Each layer of a stack has an amax of its own, which all its batches share.
    amax = None
    if state is not None or quantizer.scheme.is_two_level:
        amax = _amaxes(quantizer, lax.stop_gradient(x), depth, state)
    cast_all: Callable[..., Any] = cast
    for dim in reversed(range(mapped)):
        cast_all = jax.vmap(cast_all, (0, 0 if dim < depth else None))
    codes, scale_inv = cast_all(x, amax)
    how: dict[str, Any] = {"format": quantizer.format, "granularity": quantizer.granularity, "layout": layout}
    if amax is not None and quantizer.scheme.is_two_level:
        how["tensor_scale_inv"] = nvfp4.tensor_scale_inv(amax, quantizer.four_over_six)
    return frozen.with_scales(FrozenWeight(codes=codes, scale_inv=scale_inv, dtype=x.dtype, **how), scale_inv)


def _amaxes(quantizer: Quantizer, x: jax.Array, depth: int, state: jax.Array | None) -> jax.Array:
    """For each layer of a stack of rank `depth`: what its history says, if it has one, or else its own."""
    own = scaling.amax_of(x, tuple(range(depth, x.ndim)))
    if state is None:
        return own

    def of_one_layer(state: jax.Array) -> jax.Array:
        return history.expected_amax(history.read(state)[history.WEIGHT], quantizer)

    expected = jnp.vectorize(of_one_layer, signature="(t,h)->()")(state)  # A stacked state has a history a layer.
    return jnp.where(expected > 0, expected, own)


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
    values += reshape(update, values.shape, spec_of(values))
    if not is_frozen(weight):
        return values.astype(weight.dtype)

    def quantized(power_of_two: bool) -> FrozenWeight:
        quantizer = Quantizer(weight.format, weight.granularity, power_of_two=power_of_two, rounding="stochastic")
        return dataclasses.replace(frozen_from(quantizer, weight.layout, values, None, key), dtype=weight.dtype)

    if weight.scheme.is_two_level:
        return quantized(False)
    # Scales that are powers of two stay so. Others would move every value off its grid.
    fractions, _ = jnp.frexp(weight.scale_inv.astype(jnp.float32))
    return lax.cond((fractions == 0.5).all(), lambda: quantized(True), lambda: quantized(False))
