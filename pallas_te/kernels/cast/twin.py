"""The cast kernels in plain `jnp`, for every `ScaleScheme`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels.cast.spec import Amaxes, CastResult, CastSpec, CastSpecs, Noises
from pallas_te.kernels.expression import Expression, SweepRequest, SweepResults
from pallas_te.kernels.groups import BAND, Groups
from pallas_te.kernels.memory import resize, round_up
from pallas_te.numerics import nvfp4, scaling
from pallas_te.numerics.formats import Format
from pallas_te.numerics.rounding import nudge
from pallas_te.numerics.tiling import block_counts


def cast(
    value: Expression,
    specs: CastSpecs,
    amaxes: Amaxes,
    scale: jax.Array | None,
    noise: Noises,
    find_amax: bool,
    column_sums: bool,
) -> CastResult:
    """See `kernels.cast.cast`."""
    x, made = value.evaluate(), []
    for spec, given, words in zip(specs, amaxes, noise, strict=True):
        tiling, tensor_scale_inv = spec.tiling(value), None
        if spec.scheme.is_two_level:
            assert given is not None
            amax = scaling.amax_of(given) if value.groups is None else given
            scaled, scale_inv = _at_two_levels(x, value, spec, amax)
            tensor_scale_inv = nvfp4.tensor_scale_inv(amax, spec.four_over_six)
        elif spec.scheme.is_global and given is None:
            scaled = x if scale is None else x * _against_rows(scale, value)
            scale_inv = None
        else:
            if given is None:
                amax = tiling.amax(x)
            elif spec.scheme.is_global:
                amax = scaling.amax_of(given)
            else:
                amax = given
            own_scale = spec.scale(amax)
            scaled = x * tiling.spread(tiling.packed(own_scale), x.shape)
            scale_inv = tiling.packed(scaling.invert(own_scale, amax))
        bits = None if words is None else words.bits()
        data = spec.format.encode(nudge(spec.format, spec.rounding, scaled, bits))
        data = data.transpose(spec.stored(value, tuple(range(x.ndim))))
        made.append(spec.codes(value, data, scale_inv, tensor_scale_inv))
    reduced = _reduce(x, value, SweepRequest(amax=find_amax, column_sums=column_sums))
    return CastResult(tuple(made), reduced.amax, reduced.column_sums)


def measure(value: Expression, specs: CastSpecs) -> tuple[jax.Array, ...]:
    """See `kernels.cast.measure`."""
    x = value.evaluate()
    if specs[0].scheme.is_two_level:
        return tuple(_amax(_rotated(x, value, spec), value.groups) for spec in specs)
    return tuple(spec.tiling(value).amax(x) for spec in specs)


def sweep(value: Expression, request: SweepRequest, known_amax: jax.Array | None) -> SweepResults:
    """See `kernels.cast.sweep`."""
    results = _reduce(value.evaluate(), value, request)
    return results if known_amax is None else results._replace(amax=jnp.where(known_amax > 0, known_amax, results.amax))


def _rotated(x: jax.Array, value: Expression, spec: CastSpec) -> jax.Array:
    """The float32 value, as `spec` casts it."""
    if not spec.rotated:
        return x
    tiling = spec.tiling(value)
    return nvfp4.rotate(x, value.dims.batch + (0 if spec.contracts_rows else tiling.rows), tiling.contracted)


def _at_two_levels(x: jax.Array, value: Expression, spec: CastSpec, amax: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scaled value, and the words of its block scales. `amax` is the tensor's, or each group's."""
    tiling, width = spec.tiling(value), nvfp4.WIDTH
    batch, rows, parts, columns = value.extents
    matrix = _rotated(x, value, spec).reshape(batch, rows, parts * columns)
    matrix = matrix if spec.contracts_rows else matrix.mT
    _, k, free = matrix.shape
    blocks, padded_free = round_up(k, width) // width, round_up(free, spec.scheme.block_rows)
    runs = resize(matrix, (batch, blocks * width, padded_free)).reshape(batch, blocks, width, padded_free)
    if value.groups is not None:
        by_row = jnp.repeat(amax[value.groups.band_groups], BAND)
        amax = by_row[::width, None, None] if spec.contracts_rows else by_row

    def rounded(format: Format, x: jax.Array) -> jax.Array:
        return format.encode(x).astype(jnp.float32)

    def over_block(reduce: Any, x: jax.Array) -> jax.Array:
        height = spec.scheme.block_rows
        squares = reduce(x, axis=2).reshape(batch, blocks, 1, padded_free // height, height)
        return jnp.repeat(reduce(squares, axis=4), height, axis=3)

    # Without the barrier, XLA may move the 1/6 into a later product, which then rounds differently.
    tensor = lax.optimization_barrier(nvfp4.TensorScale.of(amax, spec.four_over_six))
    scales, multipliers = nvfp4.block_scales([runs], tensor, spec.four_over_six, rounded, over_block)
    # Without the barrier, XLA would work out a block's multiplier again for each element.
    scaled = lax.collapse(runs * lax.optimization_barrier(multipliers), 1, 3)[:, :k, :free]
    groups = tiling.groups(x.shape)
    scales = scales[..., :free].reshape(groups.batch + block_counts(groups.contracted, width) + groups.free)
    scaled = scaled if spec.contracts_rows else scaled.mT
    return scaled.reshape(x.shape), tiling.from_blocks(scales.astype(spec.scheme.scale_dtype))


def _against_rows(scale: jax.Array, value: Expression) -> jax.Array:
    """A global scale, or each group's, as an array that broadcasts against the value."""
    if value.groups is None:
        return scale
    return lax.expand_dims(jnp.repeat(scale[value.groups.band_groups], BAND), range(1, len(value.shape)))


def _amax(x: jax.Array, groups: Groups | None) -> jax.Array:
    if groups is None:
        return scaling.amax_of(x)[None]
    return groups.maxima(scaling.amax_of(x.reshape(groups.rows // BAND, x.size * BAND // groups.rows), axis=1))


def _reduce(x: jax.Array, value: Expression, request: SweepRequest) -> SweepResults:
    batch, rows, _, columns = value.dims.split(tuple(range(x.ndim)))
    return SweepResults(
        wide=None if request.wide is None else x.astype(request.wide),
        amax=_amax(x, value.groups) if request.amax else None,
        column_sums=x.sum(batch + rows) if request.column_sums else None,
        row_sums=x.sum(columns) if request.row_sums else None,
    )
