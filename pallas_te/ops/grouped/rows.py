"""Activations and gradients in the padded layout of `Groups`, and how they are cast so that no scale spans two groups.

Their `Codes` are matrices, with scales as a dense GEMM's but for two cases. A tensor scale is `(groups,)`. A row that
runs over tokens ends with its group, so such scales are `(groups, columns)`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_te.kernels import cast
from pallas_te.kernels.cast.spec import CastSpec, CastSpecs, plain_and_rotated
from pallas_te.kernels.expression import Expression, SweepRequest
from pallas_te.kernels.groups import BAND, Groups
from pallas_te.kernels.matmul import fused
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest, EpilogueResults
from pallas_te.kernels.target import Target
from pallas_te.numerics import rounding, scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.delayed import history
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.scheme import BLOCK
from pallas_te.ops.product.operand import Operand, passes, share_codes
from pallas_te.ops.stages import noise
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.amax import each_across
from pallas_te.sharding.axes import Axes


class GroupedContext(NamedTuple):
    """One forward or backward pass of grouped products.

    Attributes:
      target: What runs.
      groups: This device's.
      dtype: The compute dtype.
      amax_axes: The manual axes along which devices have other rows of the same groups.
      varying: The manual axes that every array varies over.
    """

    target: Target
    groups: Groups
    dtype: np.dtype
    amax_axes: Axes
    varying: Axes

    def typed[T](self, results: T) -> T:
        """Inside `shard_map`, a kernel's results come back typed as equal on every device."""
        return mesh_axes.vary(results, self.varying)


class Rows(Protocol):
    """A tensor whose rows belong to groups."""

    def cast(self, operands: Sequence[Operand], amaxes: jax.Array | None, seeds: jax.Array | None) -> list[Codes]:
        """Its codes for each operand. Under delayed scaling, `amaxes` are each group's history."""

    def evaluate(self) -> jax.Array:
        """Its float32 value, as a matrix."""

    def rounds_twice(self, first: Operand, later: Operand) -> bool:
        """Whether `cast` makes the codes of a `later` operand by casting those of the first again."""


def expected_amaxes(amaxes: jax.Array | None, quantizer: Quantizer) -> jax.Array:
    """What each group's history says to scale for."""
    assert amaxes is not None
    return jax.vmap(lambda own: history.expected_amax(own, quantizer))(amaxes)


def noise_of(operand: Operand, seeds: jax.Array | None, rows: jax.Array, columns: tuple[int, ...]) -> Noise | None:
    """For rows that have these numbers on this device, if the operand rounds stochastically."""
    if not (operand.quantizer and operand.quantizer.is_stochastic):
        return None
    if seeds is None:
        raise ValueError(noise.NO_KEY)
    row_seeds, column_seeds = jnp.split(seeds[operand.noise_stream], 2)
    if axes := mesh_axes.may_differ(rows):
        row_seeds += lax.axis_index(axes)
    indices = jnp.arange(math.prod(columns), dtype=jnp.int32).reshape(columns)
    return Noise(rounding.words(row_seeds, rows), rounding.words(column_seeds, indices))


def dequantize(codes: Codes, groups: Groups) -> jax.Array:
    """The float32 `(rows, columns)` that codes stand for."""
    codes = codes.untransposed()
    if codes.scale_inv is None:
        return codes.data.astype(jnp.float32)
    if codes.scheme.is_global or (codes.scheme.is_per_row and codes.tiling.contracts_rows):
        by_band = codes.scale_inv[groups.band_groups].reshape(groups.rows // BAND, -1)
        return codes.data.astype(jnp.float32) * jnp.repeat(by_band, BAND, 0)
    if codes.scheme.is_two_level:
        by_row = jnp.repeat(codes.tensor_scale_inv[groups.band_groups], BAND)[:, None]
        return dataclasses.replace(codes, tensor_scale_inv=by_row).dequantize()
    return codes.dequantize()


class LazyRows:
    """`Rows` that are an `Expression`. If it reads a grouped matmul, the first pass may run in that one's epilogue.

    Attributes:
      value: The expression, with the matmul's result in its place once that has been written.
    """

    def __init__(self, ctx: GroupedContext, value: Expression, name: str | None = None, keeps: bool = False) -> None:
        """`name` is what `jax.checkpoint` knows the matmul's result by. With `keeps`, an epilogue writes it too."""
        self.value = dataclasses.replace(value, groups=ctx.groups)
        self._ctx, self._name, self._keeps = ctx, name, keeps

    def computed(self) -> Expression:
        """The value as a formula of arrays. So a matmul that has not run does so now, by itself."""
        if (leaf := self.value.deferred) is not None:
            product = self.value.matrices[leaf].compute(self._ctx.target)
            self.value = self.value.with_computed(self._named(self._ctx.typed(product)))
        return self.value

    def evaluate(self) -> jax.Array:
        return lax.collapse(self.computed().evaluate(), 1)

    def rounds_twice(self, first: Operand, later: Operand) -> bool:
        return False

    def cast(self, operands: Sequence[Operand], amaxes: jax.Array | None, seeds: jax.Array | None) -> list[Codes]:
        made = {operand: operand.wide(self._wide()) for operand in operands if operand.quantizer is None}
        groups = passes([operand for operand in operands if operand.quantizer is not None])
        if len(groups) > 1:
            self.computed()
        for group in groups:
            first, *others = group
            is_shared = bool(others) and all(share_codes(first, other) for other in others)
            found = self._cast_in_one_pass([first] if is_shared else group, amaxes, seeds)
            if is_shared:
                found = [found[0].contracting(operand.contracts_rows) for operand in group]
            made |= zip(group, found, strict=True)
        return [self._ctx.typed(made[operand]) for operand in operands]

    def _wide(self) -> jax.Array:
        value, ctx = self.computed(), self._ctx
        array = cast.sweep(ctx.target, value, SweepRequest(wide=ctx.dtype)).wide if value.array is None else value.array
        return lax.collapse(array.astype(ctx.dtype), 1)

    def _cast_in_one_pass(
        self, operands: Sequence[Operand], amaxes: jax.Array | None, seeds: jax.Array | None
    ) -> list[Codes]:
        specs, quantizer = tuple(operand.cast_spec for operand in operands), operands[0].quantizer
        assert quantizer is not None
        sources, _ = self._ctx.groups.sources()
        noises = tuple(noise_of(operand, seeds, sources, self.value.shape[1:]) for operand in operands)
        if quantizer.scheme.is_global:
            return self._per_group(quantizer, specs, noises, amaxes)
        if quantizer.scheme.is_two_level:
            return self._two_level(specs, noises)
        if any(spec.scheme.is_per_row for spec in specs):
            return self._per_row(specs, noises)
        return list(map(_as_matrix, self._run(EpilogueRequest(specs=specs), noise=noises).codes))

    def _per_group(self, quantizer: Quantizer, specs: CastSpecs, noises: Any, amaxes: jax.Array | None) -> list[Codes]:
        request = EpilogueRequest(specs=specs, amax=bool(quantizer.history))
        if quantizer.history:
            if not self._fusion(request):
                self.computed()
            amax = self._expected_or_own(expected_amaxes(amaxes, quantizer))
        else:
            amax = self._shared(self._run(EpilogueRequest(amax=True, keeps_product=True)).amax)
        scale = specs[0].scale(amax)
        results = self._run(request, scale=scale, noise=noises)
        found = self._shared(results.amax) if quantizer.history else None
        scale_inv = scaling.invert(scale, amax if found is None else found)
        return [dataclasses.replace(_as_matrix(codes), scale_inv=scale_inv, amax=found) for codes in results.codes]

    def _expected_or_own(self, expected: jax.Array) -> jax.Array:
        """A group with no history takes its own amax. Unless such a group has rows here, the pass reads nothing."""
        is_known = ((expected > 0) | (self._ctx.groups.sizes == 0)).all()
        own = self._run(EpilogueRequest(amax=True), known_amax=is_known.astype(jnp.float32)).amax
        return jnp.where(expected > 0, expected, self._shared(jnp.where(is_known, 0.0, own)))

    def _per_row(self, specs: CastSpecs, noises: Any) -> list[Codes]:
        """Over tokens, a row is cast as blocks that are all given their group's amax."""
        ctx, value = self._ctx, self.computed()
        as_run = tuple(spec._replace(scheme=BLOCK) if _runs_over_tokens(spec) else spec for spec in specs)
        amaxes = list(ctx.typed(cast.measure(ctx.target, value, as_run)))
        scale_invs = {}
        for index, spec in enumerate(specs):
            if _runs_over_tokens(spec):
                amax = self._shared(ctx.groups.maxima(amaxes[index]))
                amaxes[index], scale_invs[index] = amax[ctx.groups.band_groups], scaling.invert(spec.scale(amax), amax)
        made = list(map(_as_matrix, cast.cast(ctx.target, value, as_run, amaxes=tuple(amaxes), noise=noises).codes))
        for index, scale_inv in scale_invs.items():
            tiling = made[index].tiling._replace(scheme=specs[index].scheme)
            made[index] = dataclasses.replace(made[index], scale_inv=lax.collapse(scale_inv, 1), tiling=tiling)
        return made

    def _two_level(self, specs: CastSpecs, noises: Any) -> list[Codes]:
        """Each group has a tensor scale of its own. Its padding is zeros, so its last run is rotated like the rest."""
        request = EpilogueRequest(amax=True, rotated_amax=any(spec.rotated for spec in specs), keeps_product=True)
        if not request.rotated_amax or self._fusion(request):
            found = self._run(request)
            amax, rotated_amax = found.amax, found.rotated_amax
        else:
            amax, rotated_amax = cast.measure(self._ctx.target, self.computed(), plain_and_rotated())
        amaxes = tuple(self._shared(rotated_amax if spec.rotated else amax) for spec in specs)
        made = cast.cast(self._ctx.target, self.computed(), specs, amaxes=amaxes, noise=noises).codes
        return list(map(_as_matrix, made))

    def _shared(self, amaxes: jax.Array) -> jax.Array:
        return each_across(self._ctx.typed(amaxes), self._ctx.amax_axes)

    def _fusion(self, request: EpilogueRequest) -> Any:
        """The configuration of the matmul that would make `request` in its epilogue, if one would."""
        return self.value.deferred and fused.choose(self._ctx.target, self.value, request)

    def _run(
        self, request: EpilogueRequest, scale: Any = None, known_amax: Any = None, noise: Any = None
    ) -> EpilogueResults:
        """One pass over the value."""
        target = self._ctx.target
        if known_amax is None:
            request = dataclasses.replace(request, keeps_product=request.keeps_product or self._keeps)
        if config := self._fusion(request):
            results = fused.in_epilogue(target, self.value, request, config, scale, known_amax)
            results = self._named(self._ctx.typed(results))
            if request.keeps_product:
                self.value = self.value.with_computed(results.product)
            return results
        if not request.specs:
            return EpilogueResults(amax=cast.sweep(target, self.computed(), SweepRequest(amax=True), known_amax).amax)
        made = cast.cast(target, self.computed(), request.specs, scale=scale, noise=noise, find_amax=request.amax)
        return EpilogueResults(made.codes, amax=made.amax)

    def _named[T](self, tree: T) -> T:
        name = self._name
        return tree if name is None else jax.tree.map(lambda x: checkpoint_name(x, name), tree)


def _runs_over_tokens(spec: CastSpec) -> bool:
    return spec.scheme.is_per_row and spec.contracts_rows


def _as_matrix(codes: Codes) -> Codes:
    """With the parts of a gated activation's gradient side by side."""
    tiling, scale_inv = codes.tiling._replace(columns=1), codes.scale_inv
    data = lax.collapse(codes.data, 0, codes.data.ndim - 1) if codes.transposed else lax.collapse(codes.data, 1)
    if scale_inv is not None:
        scale_inv = scale_inv.reshape(tiling.scale_shape(data.shape[::-1] if codes.transposed else data.shape))
    return dataclasses.replace(codes, data=data, scale_inv=scale_inv, tiling=tiling)
