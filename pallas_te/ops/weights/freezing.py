"""From a float weight to a `FrozenWeight`."""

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
from pallas_te.sharding.axes import partition
from pallas_te.sharding.tensors import spec_of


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
