"""Where a cast's scales come from: an amax pass, a history or a bound. Each function then casts."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.kernels.cast.spec import CastResult, CastSpec, CastSpecs, Noises
from pallas_te.kernels.devices import Capability, chip_of
from pallas_te.kernels.expression import Expression, SweepRequest
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest
from pallas_te.numerics import scaling
from pallas_te.numerics.delayed import history
from pallas_te.numerics.formats import E2M1
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import amax as global_amaxes
from pallas_te.sharding import auto, cast
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Spec


def without_kernel(quantizer: Quantizer, capability: Capability) -> str | None:
    """Names the cast, if such a GPU has no kernel for it."""
    format, scheme = quantizer.format, quantizer.scheme
    if not format.has_kernels:
        return f"a cast to {format}"
    if format == E2M1 and not scheme.is_two_level:
        return f"a cast to {format} with scales {scheme.description}"
    if scheme.is_packed and chip_of(capability) == "hopper":
        return f"{'NVFP4' if scheme.is_two_level else 'MXFP8'} on Hopper"
    return None


def spec_for(quantizer: Quantizer, *, contracts_rows: bool, transposed: bool, rotated: bool = False) -> CastSpec:
    """A quantizer, as the kernels take it."""
    options = quantizer.power_of_two, quantizer.rounding, quantizer.four_over_six, rotated
    return CastSpec(quantizer.format, quantizer.scheme, contracts_rows, transposed, *options)


def per_tensor(
    ctx: TraceContext, x: LazyTensor, quantizer: Quantizer, specs: CastSpecs, noise: Noises, sums_dtype: np.dtype | None
) -> CastResult:
    """Casts a GEMM's operand with one scale: from its history, or else from the amax that `x` has."""
    if quantizer.history:
        if (result := _delayed_in_epilogue(ctx, x, quantizer, specs, sums_dtype)) is not None:
            return result
        scale = specs[0].scale(_expected_amax(ctx, x, quantizer))
        return at_given_scale(ctx, x.expression, specs, noise, scale, sums_dtype)
    if quantizer.power_of_two:  # Mosaic cannot take a scalar's bits.
        return at_scale_from_xla(ctx, x, specs, noise, sums_dtype)
    assert x.amax is not None
    amaxes = (x.amax(),) * len(specs)
    return cast.cast(ctx.target, x.expression, specs, amaxes=amaxes, noise=noise, sums_dtype=sums_dtype)


def at_given_scale(
    ctx: TraceContext,
    value: Expression,
    specs: CastSpecs,
    noise: Noises,
    scale: jax.Array,
    sums_dtype: np.dtype | None = None,
) -> CastResult:
    """The global amax is needed only afterwards, to flag an overflow and for the history, so the cast finds it."""
    result = cast.cast(ctx.target, value, specs, scale=scale, noise=noise, find_amax=True, sums_dtype=sums_dtype)
    return _with_found_amax(ctx, result, scale)


def _with_found_amax(ctx: TraceContext, result: CastResult, scale: jax.Array) -> CastResult:
    amax = scaling.amax_of(ctx.amaxes.add(result.amax)())
    return _with_fields(result, scale_inv=scaling.invert(scale, amax), amax=amax)


def _delayed_in_epilogue(
    ctx: TraceContext, x: LazyTensor, quantizer: Quantizer, specs: CastSpecs, sums_dtype: np.dtype | None
) -> CastResult | None:
    """While the history is empty, the product runs twice: for the amax, and then for the cast."""
    if ctx.amax_axes and auto.is_active():  # A call that Auto axes partition cannot reduce over manual ones.
        return None
    assert x.history is not None
    request = EpilogueRequest(specs=specs, amax=True, column_sums=sums_dtype is not None)
    expected = history.expected_amax(x.history, quantizer)
    fused = x.in_epilogue(request, expected_amax=expected, amax_axes=ctx.amax_axes, sums_dtype=sums_dtype)
    if fused is None:
        return None
    results, scale = fused
    return _with_found_amax(ctx, CastResult(results.codes, results.amax, results.column_sums), scale)


def blocks_in_epilogue(x: LazyTensor, specs: CastSpecs, sums_dtype: np.dtype | None = None) -> CastResult | None:
    """What `per_row_or_block` gives, if the product that `x` waits for can make it."""
    fused = x.in_epilogue(EpilogueRequest(specs=specs, column_sums=sums_dtype is not None), sums_dtype=sums_dtype)
    if fused is None:
        return None
    results, _ = fused
    return CastResult(results.codes, column_sums=results.column_sums)


def at_scale_from_xla(
    ctx: TraceContext, x: LazyTensor, specs: CastSpecs, noise: Noises, sums_dtype: np.dtype | None = None
) -> CastResult:
    """XLA, rather than the kernel, derives the scale from the amax that `x` has."""
    assert x.amax is not None
    amax = scaling.amax_of(x.amax())
    scale = specs[0].scale(amax)
    result = cast.cast(ctx.target, x.expression, specs, scale=scale, noise=noise, sums_dtype=sums_dtype)
    return _with_fields(result, scale_inv=scaling.invert(scale, amax))


def _with_fields(result: CastResult, scale_inv: jax.Array, amax: jax.Array | None = None) -> CastResult:
    codes = tuple(dataclasses.replace(codes, scale_inv=scale_inv, amax=amax) for codes in result.codes)
    return result._replace(codes=codes)


def _expected_amax(ctx: TraceContext, x: LazyTensor, quantizer: Quantizer) -> jax.Array:
    """The history's amax or, while the history is empty, the tensor's own."""
    assert x.history is not None
    expected = history.expected_amax(x.history, quantizer)
    partials = cast.sweep(ctx.target, x.expression, SweepRequest(amax=True), known_amax=expected).amax
    # Devices may have different histories, as stages of a pipeline do, and the pool has the largest of them.
    return jnp.where(expected > 0, expected, scaling.amax_of(ctx.amaxes.add(partials)()))


def per_row_or_block(
    ctx: TraceContext,
    value: Expression,
    specs: CastSpecs,
    noise: Noises,
    split: Spec,
    sums_dtype: np.dtype | None = None,
    bound: jax.Array | None = None,
) -> CastResult:
    """Makes all the casts in one pass, after one more if any has row scales. No block may cross `split`.

    A `bound` broadcasts to the value, and replaces the amax of each row that is finite.
    """
    row_amaxes = _row_amaxes(ctx, value, [spec for spec in specs if spec.scheme.is_per_row], split, bound)
    amaxes = tuple(map(row_amaxes.get, specs))
    result = cast.cast(ctx.target, value, specs, amaxes=amaxes, noise=noise, sums_dtype=sums_dtype)
    made = []
    for spec, amax, codes in zip(specs, amaxes, result.codes, strict=True):
        if amax is not None:  # Worked out here, a row's scale keeps the type that says which devices agree on it.
            codes = dataclasses.replace(codes, scale_inv=scaling.invert(spec.scale(amax), amax))
        made.append(codes)
    return result._replace(codes=tuple(made))


def _row_amaxes(
    ctx: TraceContext, value: Expression, specs: Sequence[CastSpec], split: Spec, bound: jax.Array | None
) -> dict[CastSpec, jax.Array]:
    distinct, amaxes = tuple(dict.fromkeys(specs)), {}
    for spec, amax in zip(distinct, cast.measure(ctx.target, value, distinct) if distinct else (), strict=True):
        tiling = spec.tiling(value)
        amax = global_amaxes.each_across(amax, mesh_axes.flatten(tiling.groups(split).contracted))
        if bound is not None:
            row_bounds = tiling.from_natural(jnp.broadcast_to(bound, tiling.natural_shape(value.shape)), value.shape)
            amax = jnp.where((amax < jnp.inf) & (row_bounds >= 0), row_bounds, jnp.nan)
        amaxes[spec] = amax
    return amaxes


def two_level(
    ctx: TraceContext, x: LazyTensor, specs: CastSpecs, noise: Noises, sums_dtype: np.dtype | None = None
) -> CastResult:
    """Casts to NVFP4, after a pass for the global amaxes that `x` lacks."""
    x = ctx.with_amaxes(x, specs)
    amaxes = tuple(map(x.amax_for, specs))
    return cast.cast(ctx.target, x.expression, specs, amaxes=amaxes, noise=noise, sums_dtype=sums_dtype)
