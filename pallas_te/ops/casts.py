"""The passes that each granularity takes from a tensor to its codes, and the amaxes that devices exchange."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels.cast.per_block import Cast
from pallas_te.kernels.cast.per_tensor import Noises
from pallas_te.kernels.devices import Capability, chip_of
from pallas_te.kernels.expression import Dims, Expression, Request, Results
from pallas_te.numerics import fake, history, scaling
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.tiling import MX, SQUARE, STRIP, Tiling
from pallas_te.ops.sources import Copy, Pass, Source
from pallas_te.sharding import amax as amaxes
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import steps
from pallas_te.sharding.axes import Spec
from pallas_te.sharding.unaligned import Shard

type Sums = jax.Array | None


def without_kernel(quantizer: Quantizer, capability: Capability) -> str | None:
    """Names the cast, if such a GPU has no kernel for it."""
    if not quantizer.format.has_kernels:
        return f"a cast to {quantizer.format}"
    return "MXFP8 on Hopper" if quantizer.granularity == MX and chip_of(capability) == "hopper" else None


def describe(quantizer: Quantizer, over_rows: bool, transposed: bool) -> Cast:
    """A row or block quantizer, as the kernel takes it."""
    return Cast(
        quantizer.format, quantizer.granularity, over_rows, transposed, quantizer.power_of_two, quantizer.rounding
    )


def request_for(quantizer: Quantizer, transposed: Collection[bool], *, column_sums: bool = False) -> Request:
    """A per-tensor cast to each orientation in `transposed`, as the kernel takes it."""
    orientations = {"plain": False in transposed, "transposed": True in transposed}
    return Request(format=quantizer.format, rounding=quantizer.rounding, column_sums=column_sums, **orientations)  # type: ignore[arg-type]


def by_orientation(noises: Mapping[bool, Noise | None]) -> Noises | None:
    """From whether the codes are transposed to the kernel's name for them."""
    return {"transposed" if t else "plain": noise for t, noise in noises.items() if noise is not None} or None


def per_tensor(
    run: Pass,
    source: Source,
    quantizer: Quantizer,
    transposed: Mapping[bool, Noise | None],
    sums: np.dtype | None,
    bound: jax.Array | None = None,
) -> tuple[dict[bool, Copy], Sums]:
    """Casts with one scale, to each orientation in `transposed`. Needs the source's amax, its history or a bound."""
    value, found, noise = source.value, None, by_orientation(transposed)
    assert isinstance(value, Expression)
    request = request_for(quantizer, transposed, column_sums=sums is not None)
    if bound is not None:
        cast, _ = at_given_scale(run, value, request, fake.scale_for(bound, quantizer), sums, noise)
    elif quantizer.history:
        expected = _expected_amax(run, source, quantizer)
        scale = scaling.scale_from_amax(expected, quantizer.format, quantizer.power_of_two)
        cast, found = at_given_scale(run, value, request, scale, sums, noise)
    elif quantizer.power_of_two:  # Mosaic cannot take a scalar's bits.
        cast = at_own_scale(run, source, request, quantizer, sums, noise)
    else:
        assert source.amax is not None
        cast = steps.sweep(run.target, value, request, amax=source.amax(), noise=noise, sums_dtype=sums)
    copies = {t: Copy(cast.transposed if t else cast.plain, cast.scale_inv, t, amax=found) for t in transposed}
    return copies, cast.column_sums


def at_given_scale(
    run: Pass, value: Expression, request: Request, scale: jax.Array, sums: np.dtype | None, noise: Noises | None
) -> tuple[Results, jax.Array]:
    """A cast with its `scale_inv`, and the global amax. That is needed only afterwards, so the cast finds it."""
    request = dataclasses.replace(request, amax=True)
    cast = steps.sweep(run.target, value, request, scale=scale, noise=noise, sums_dtype=sums)
    amax = scaling.amax_of(run.amaxes.add(cast.amax)())
    return cast._replace(scale_inv=scaling.invert(scale, amax)), amax


def at_own_scale(
    run: Pass, source: Source, request: Request, quantizer: Quantizer, sums: np.dtype | None, noise: Noises | None
) -> Results:
    """A cast with its `scale_inv`, for which XLA rather than the kernel derives the scale from the source's amax."""
    assert isinstance(source.value, Expression) and source.amax is not None
    amax = scaling.amax_of(source.amax())
    scale = scaling.scale_from_amax(amax, quantizer.format, quantizer.power_of_two)
    cast = steps.sweep(run.target, source.value, request, scale=scale, noise=noise, sums_dtype=sums)
    return cast._replace(scale_inv=scaling.invert(scale, amax))


def _expected_amax(run: Pass, source: Source, quantizer: Quantizer) -> jax.Array:
    """The history's amax or, while that is empty, the tensor's own."""
    value = source.value
    assert isinstance(value, Expression) and source.history is not None
    expected = history.expected_amax(source.history, quantizer)
    differs = tuple(axis for axis in mesh_axes.varying((value, expected)) if axis not in run.amax_axes)
    differs += mesh_axes.varying(expected)

    def measure() -> jax.Array:
        partial = steps.sweep(run.target, value, Request(amax=True)).amax
        return mesh_axes.vary(scaling.amax_of(amaxes.AmaxPool(run.amax_axes).add(partial)()), differs)

    return lax.cond(expected > 0, lambda: mesh_axes.vary(expected, differs), measure)


def per_row_or_block(
    run: Pass,
    value: Expression,
    casts: Sequence[Cast],
    split: Spec,
    sums: np.dtype | None,
    noises: Sequence[Noise | None],
    bound: jax.Array | None = None,
) -> tuple[list[Copy], Sums]:
    """Makes all the casts in one pass, after one more if any has row scales. No block may cross `split`.

    A `bound` broadcasts to the value, and replaces the amax of each row that is finite.
    """
    given: dict[Cast, jax.Array] = {}
    if rows := tuple(dict.fromkeys(how for how in casts if how.granularity == "row")):
        for how, amax in zip(rows, steps.measure(run.target, value, rows), strict=True):
            tiling = how.tiling(value)
            given[how] = amax = amaxes.each_across(amax, mesh_axes.flatten(tiling.groups(split)[1]))
            if bound is not None:
                each = tiling.from_natural(jnp.broadcast_to(bound, tiling.natural_shape(value.shape)), value.shape)
                given[how] = jnp.where((amax < jnp.inf) & (each >= 0), each, jnp.nan)
    made = steps.cast(run.target, value, tuple(casts), tuple(map(given.get, casts)), sums, _by_index(noises))
    # Worked out from the amax, a row's scale keeps the type that says which devices agree on it.
    scales = {how: scaling.invert(how.scale(amax), amax) for how, amax in given.items()}
    outputs = zip(casts, made.codes, map(scales.get, casts, made.scales_inv), strict=True)
    return [Copy(codes, scale, how.transposed, how.granularity) for how, codes, scale in outputs], made.column_sums


def _by_index(noises: Sequence[Noise | None]) -> dict[int, Noise] | None:
    return {index: noise for index, noise in enumerate(noises) if noise is not None} or None


def across_shards(run: Pass, x: jax.Array, dims: Dims, how: Cast, split: Spec, noise: Noise | None) -> Copy:
    """Casts an array whose blocks may cross `split`, with the contracted dimensions last. See `sharding.frames`."""
    value = Expression.of(x, dims)
    (batch, *shapes), (_, *splits) = how.tiling(value).groups(x.shape), how.tiling(value).groups(split)
    contracted, free = map(Shard, shapes, splits)
    how = how._replace(transposed=how.over_rows)
    if how.tiling(value).is_aligned(x.shape, split):
        return per_row_or_block(run, value, [how], split, None, [noise])[0][0]

    x = x.reshape(*batch, *(math.prod(dims.split(x.shape)[group]) for group in (1, 3)))
    noise = noise and Noise(noise.rows.reshape(x.shape[:-1]), noise.columns.ravel())
    if not contracted.is_aligned:
        x = contracted.framed(x, x.ndim - 1 - how.over_rows)
        if noise and how.over_rows:
            noise = noise._replace(rows=contracted.framed(noise.rows, len(batch)))
        elif noise:
            noise = noise._replace(columns=contracted.framed(noise.columns, 0))
    value = Expression.of(x, Dims(len(batch), 1, 1))
    is_ragged_square = how.granularity == SQUARE and not free.is_aligned
    how = how._replace(granularity=STRIP) if is_ragged_square else how
    if how.granularity == MX:
        codes, scale_inv = _mx_in_frames(run, value, how, contracted, noise)
    else:
        (amax,) = steps.measure(run.target, value, (how,))
        if not contracted.is_aligned:
            amax = contracted.share_frames(amax, len(batch))
        if is_ragged_square:
            amax = free.share_elements(amax, len(batch) + 1)
        (codes,), (scale_inv,), _ = steps.cast(run.target, value, (how,), (amax,), None, _by_index([noise]))

    # Frames keep the number of dimensions, so that either side of a product can be described alike.
    group = contracted.shape if contracted.is_aligned else (*(1,) * (len(contracted.shape) - 1), codes.shape[-1])
    stored = batch + free.shape + group
    tiling = Tiling(how.granularity, len(free.shape), len(group), over_rows=False)
    frames = None if contracted.is_aligned else contracted
    return Copy(
        codes.reshape(stored),
        scale_inv.reshape(tiling.scale_shape(stored)),
        how.over_rows,
        how.granularity,
        frames=frames,
    )


def _mx_in_frames(
    run: Pass, value: Expression, how: Cast, shard: Shard, noise: Noise | None
) -> tuple[jax.Array, jax.Array]:
    """The MX kernel takes no amaxes. So XLA, which frames the array, also scales it, and the tile kernel rounds it."""
    x, tiling = value.evaluate(), how.tiling(value)
    amax = shard.share_frames(tiling.amax(x), value.dims.batch)
    scale = how.scale(amax)
    scaled = Expression.of(x * tiling.spread(tiling.packed(scale), x.shape), value.dims)
    request = Request(format=how.format, rounding=how.rounding, plain=not how.transposed, transposed=how.transposed)
    cast = steps.sweep(run.target, scaled, request, noise=by_orientation({how.transposed: noise}))
    return cast.transposed if how.transposed else cast.plain, tiling.packed(scaling.invert(scale, amax))
