"""The cast kernels in plain `jnp`, for every `ScaleScheme`."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels.cast.spec import Amaxes, CastResult, CastSpecs, Noises
from pallas_te.kernels.expression import Expression, SweepRequest, SweepResults
from pallas_te.kernels.groups import BAND, Groups
from pallas_te.numerics import scaling
from pallas_te.numerics.rounding import nudge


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
        tiling = spec.tiling(value)
        if spec.scheme.is_global and given is None:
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
        made.append(spec.codes(value, data.transpose(spec.stored(value, tuple(range(x.ndim)))), scale_inv))
    reduced = _reduce(x, value, SweepRequest(amax=find_amax, column_sums=column_sums))
    return CastResult(tuple(made), reduced.amax, reduced.column_sums)


def measure(value: Expression, specs: CastSpecs) -> tuple[jax.Array, ...]:
    """See `kernels.cast.measure`."""
    x = value.evaluate()
    return tuple(spec.tiling(value).amax(x) for spec in specs)


def sweep(value: Expression, request: SweepRequest, known_amax: jax.Array | None) -> SweepResults:
    """See `kernels.cast.sweep`."""
    results = _reduce(value.evaluate(), value, request)
    return results if known_amax is None else results._replace(amax=jnp.where(known_amax > 0, known_amax, results.amax))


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
