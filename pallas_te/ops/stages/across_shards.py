"""Casts of a tensor whose blocks continue on other devices. `sharding.unaligned` says how those are laid out."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.kernels.expression import Dims, Expression
from pallas_te.numerics import nvfp4, scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.tiling import Tiling
from pallas_te.ops.stages import scales
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import cast
from pallas_te.sharding.axes import Spec
from pallas_te.sharding.unaligned import Shard


def codes_of(ctx: TraceContext, value: Expression, spec: CastSpec, noise: Noise | None, split: Spec) -> Codes:
    """Casts an array whose blocks may cross `split`, to K-major codes."""
    x, tiling = value.array, spec.tiling(value)
    assert x is not None
    spec = spec._replace(transposed=spec.contracts_rows)
    if tiling.is_aligned(x.shape, split):
        if spec.scheme.is_two_level:
            return scales.two_level(ctx, LazyTensor(value), (spec,), (noise,)).codes[0]
        return scales.per_row_or_block(ctx, value, (spec,), (noise,), split).codes[0]
    shapes, splits = tiling.groups(x.shape), tiling.groups(split)
    contracted = Shard(shapes.contracted, splits.contracted, spec.scheme.alignment)
    free = Shard(shapes.free, splits.free, spec.scheme.alignment)

    batch, rows, _, columns = value.dims.split(x.shape)
    x = x.reshape(*batch, math.prod(rows), math.prod(columns))
    noise = noise and Noise(noise.rows.reshape(x.shape[:-1]), noise.columns.ravel())
    if not contracted.is_aligned:
        x, noise = _padded_to_blocks(x, noise, contracted, spec.contracts_rows)
    matrices = Expression.of(x, Dims(len(batch), 1, 1))
    if spec.scheme.is_two_level:
        codes = _cast_padded_nvfp4(ctx, matrices, spec, noise, contracted, free)
    elif spec.scheme.is_packed:
        codes = _cast_padded_mx(ctx, matrices, spec, noise, contracted)
    else:
        codes = _cast_padded(ctx, matrices, spec, noise, contracted, free)

    # Padded blocks keep the number of dimensions, so that either side of a product can be described alike.
    k_shape = contracted.shape
    if not contracted.is_aligned:
        k_shape = (1,) * (len(k_shape) - 1) + codes.data.shape[-1:]
    stored = batch + free.shape + k_shape
    stored_tiling = Tiling(codes.scheme, len(free.shape), len(k_shape), contracts_rows=False)
    return Codes(
        codes.data.reshape(stored),
        codes.scale_inv.reshape(stored_tiling.scale_shape(stored)),
        tiling._replace(scheme=codes.scheme),
        spec.transposed,
        padded_shard=None if contracted.is_aligned else contracted,
        tensor_scale_inv=codes.tensor_scale_inv,
    )


def _padded_to_blocks(
    x: jax.Array, noise: Noise | None, shard: Shard, along_rows: bool
) -> tuple[jax.Array, Noise | None]:
    row_axis = x.ndim - 2
    if along_rows:
        x = shard.pad_to_blocks(x, row_axis)
        return x, noise and noise._replace(rows=shard.pad_to_blocks(noise.rows, row_axis))
    x = shard.pad_to_blocks(x, row_axis + 1)
    return x, noise and noise._replace(columns=shard.pad_to_blocks(noise.columns, 0))


def _cast_padded(
    ctx: TraceContext, value: Expression, spec: CastSpec, noise: Noise | None, contracted: Shard, free: Shard
) -> Codes:
    """Devices exchange the amaxes of the blocks that they share."""
    cuts_squares = spec.scheme.is_2d and not free.is_aligned
    if cuts_squares:
        spec = spec._replace(scheme=spec.scheme.as_1d)
    (amax,) = cast.measure(ctx.target, value, (spec,))
    if not contracted.is_aligned:
        amax = contracted.share_blocks(amax, value.dims.batch)
    if cuts_squares:
        amax = free.share_elements(amax, value.dims.batch + 1)
    return cast.cast(ctx.target, value, (spec,), amaxes=(amax,), noise=(noise,)).codes[0]


def _cast_padded_mx(
    ctx: TraceContext, value: Expression, spec: CastSpec, noise: Noise | None, contracted: Shard
) -> Codes:
    """The MX kernel takes no amaxes. So XLA, which pads the array, also scales it, and the tile kernel rounds it."""
    x, tiling = value.evaluate(), spec.tiling(value)
    amax = contracted.share_blocks(tiling.amax(x), value.dims.batch)
    scale = spec.scale(amax)
    scaled = Expression.of(x * tiling.spread(tiling.packed(scale), x.shape), value.dims)
    unscaled_spec = CastSpec(spec.format, transposed=spec.transposed, rounding=spec.rounding)
    (codes,) = cast.cast(ctx.target, scaled, (unscaled_spec,), noise=(noise,)).codes
    return spec.codes(value, codes.data, tiling.packed(scaling.invert(scale, amax)))


def _cast_padded_nvfp4(
    ctx: TraceContext, value: Expression, spec: CastSpec, noise: Noise | None, contracted: Shard, free: Shard
) -> Codes:
    """Rotation and four-over-six need whole blocks. So each device casts those, and keeps its own elements' codes."""
    x, batch = value.evaluate(), value.dims.batch
    k_axis, free_axis = (batch, batch + 1) if spec.contracts_rows else (batch + 1, batch)
    if not contracted.is_aligned:
        x = contracted.fill(x, k_axis)
        x, spec = _rotated(x, k_axis, contracted) if spec.rotated else x, spec._replace(rotated=False)
    if cuts_squares := spec.scheme.is_2d and not free.is_aligned:
        x, noise = _padded_to_blocks(x, noise, free, not spec.contracts_rows)
        x = free.fill(x, free_axis)
    (codes,) = scales.two_level(ctx, LazyTensor(Expression.of(x, value.dims)), (spec,), (noise,)).codes

    data, tiling = codes.data, codes.tiling._replace(scheme=spec.scheme.as_1d)
    blocks = tiling.by_block(codes.scale_inv, data.shape[-1:])
    if not contracted.is_aligned:
        is_own = contracted.pad_to_blocks(jnp.ones(math.prod(contracted.shape), bool), 0)
        data = jnp.where(lax.expand_dims(is_own, range(batch + 1)), data, jnp.zeros((), data.dtype))
    if cuts_squares:
        data, blocks = free.unpad(data, batch), free.unpad(blocks, batch + 1)
    return dataclasses.replace(codes, data=data, scale_inv=tiling.from_blocks(blocks), tiling=tiling)


def _rotated(filled: jax.Array, axis: int, contracted: Shard) -> jax.Array:
    is_whole = lax.broadcast_in_dim(contracted.in_whole_blocks(), filled.shape, (axis,))
    return jnp.where(is_whole, nvfp4.rotate(filled, axis, 1), filled)


def rotated(x: jax.Array, tiling: Tiling, split: Spec) -> jax.Array:
    """This device's part of a float32 tensor after the Hadamard rotation, made by XLA."""
    sizes = tiling.groups(x.shape)
    contracted = Shard(sizes.contracted, tiling.groups(split).contracted, nvfp4.WIDTH)
    axis = len(sizes.batch) + (0 if tiling.contracts_rows else tiling.rows)
    if contracted.is_aligned:
        return nvfp4.rotate(x, axis, tiling.contracted)
    padded = contracted.pad_to_blocks(lax.collapse(x, axis, axis + tiling.contracted), axis)
    return contracted.unpad(_rotated(contracted.fill(padded, axis), axis, contracted), axis).reshape(x.shape)
