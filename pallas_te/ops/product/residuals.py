"""What the forward pass keeps of x and of the weight, and how the backward pass makes GEMM operands of that."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels.expression import Expression
from pallas_te.numerics import fake, scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.product import reuse, served
from pallas_te.ops.product.operand import Gemm, Operand, cast_for
from pallas_te.ops.stages import pending
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import auto


class Recast(NamedTuple):
    """What the backward pass needs to cast a tensor by itself: the arrays of its `LazyTensor`."""

    value: Expression | QuantizedTensor
    amax: jax.Array | None
    history: jax.Array | None
    seeds: jax.Array | None


class Residual(NamedTuple):
    """What is saved of x or the weight. With neither `codes` nor `recast`, no backward GEMM reads the tensor.

    Attributes:
      codes: This device's shard, cast for the backward GEMM or, if that reuses codes, for the forward one.
      recast: In place of `codes`, under a recipe with `recast`, and for a frozen weight, whose own codes it has.
      amax: What a delayed cast for the forward GEMM found.
      clipped: Where the tensor's own gradient is to be zero.
    """

    codes: Codes | None = None
    recast: Recast | None = None
    amax: jax.Array | None = None
    clipped: jax.Array | None = None

    @property
    def frozen(self) -> QuantizedTensor | None:
        """The codes of a frozen weight."""
        return LazyTensor(self.recast.value).quantized if self.recast else None


def cast_and_save(
    ctx: TraceContext, x: LazyTensor, fprop: Gemm, operand: Operand, read_again_by: Gemm | None
) -> tuple[Codes, Residual]:
    """Casts and gathers an `operand` of fprop. Where it can, the same pass casts the tensor for its backward GEMM."""
    if operand.quantizer is not None and operand.quantizer.clip_gradient:
        x = x.without_pending()
    reuses_codes = read_again_by is not None and read_again_by.how.reuse_codes
    later = None if read_again_by is None or reuses_codes else read_again_by.rhs
    recast: Recast | None = None
    saved: Codes | None
    if later is not None and operand.is_served and x.quantized is not None:
        recast, later = Recast(x.quantized, None, x.history, x.seeds), None
    elif later is not None and _is_recast(x, later):
        x, recast = _prepare_recast(ctx, x, later)
        later = None

    if x.bound is None and later is not None:
        codes, saved = cast_for(ctx, x, [operand, later], fprop.compute_dtype).codes
    else:
        saved = None if later is None else later.cast(ctx, x, fprop.compute_dtype)
        codes = _cast_alone(ctx, x, fprop, operand)
    if reuses_codes:
        saved = codes.untransposed()
    residual = Residual(saved, recast, codes.amax, _clipped(x, operand, codes))
    if x.bound is not None and not fprop.how.multiplies_codes:
        codes = operand.wide(codes.dequantize().astype(fprop.compute_dtype))  # Such scales could not be gathered.
    return operand.gather(codes), residual


def _cast_alone(ctx: TraceContext, x: LazyTensor, fprop: Gemm, operand: Operand) -> Codes:
    """A bound applies to fprop alone, so a tensor that has one cannot share its cast with a backward GEMM."""
    if x.bound is None:
        return operand.cast(ctx, x, fprop.compute_dtype)
    if fprop.how.multiplies_codes:
        return operand.cast_at_bound(ctx, x, x.bound)
    return operand.emulate(x, x.bound)


def _prepare_recast(ctx: TraceContext, x: LazyTensor, later: Operand) -> tuple[LazyTensor, Recast]:
    """The amax is saved, so that the backward pass need not find it again."""
    value = pending.saved(x.value)
    assert isinstance(value, Expression)
    if not later.needs_amax_pass or later.cuts_blocks(value.shape):
        return x, Recast(value, None, x.history, x.seeds)
    x = ctx.with_amaxes(x, [later.cast_spec])
    return x, Recast(value, x.amax_for(later.cast_spec), x.history, x.seeds)


def _is_recast(x: LazyTensor, later: Operand) -> bool:
    """A plain input is not kept for anything else, so its codes are the least that can be saved."""
    if not later.recast or later.quantizer is None or x.quantized is not None:
        return False
    return later.layout.name == "w" or x.plain is None


def _clipped(x: LazyTensor, operand: Operand, codes: Codes) -> jax.Array | None:
    quantizer = operand.quantizer
    if quantizer is None or not quantizer.clip_gradient or x.quantized is not None:
        return None
    scale_inv = codes.tiling.spread(codes.scale_inv, x.expression.shape)
    clipped = fake.is_clipped(x.expression.evaluate(), quantizer.format, scale_inv)
    return clipped if x.bound is None else clipped & (x.bound >= 0)


class IncomingGradient:
    """dy, cast in one go for the backward GEMMs that will read it.

    Attributes:
      column_sums: The bias's gradient, if a dtype was given for that.
      amaxes: By the name of each tensor, what the delayed casts of the operands handed out so far have found.
    """

    def __init__(
        self, ctx: TraceContext, dy: LazyTensor, gemms: Sequence[Gemm], sums_dtype: np.dtype | None, weight: Residual
    ) -> None:
        """dgrad, if it runs, is the first of `gemms`."""
        self._shards: dict[Operand, Codes] = {}
        first, dtype = gemms[0], gemms[0].compute_dtype
        if weight.frozen is not None and served.folds_scales(weight.frozen, first):
            dy = dy._replace(value=Expression.of(ctx.materialize(dy, dtype), first.lhs.layout.dims))
            self._shards[first.lhs] = first.lhs.cast(ctx, served.scaled_gradient(ctx, first, dy, weight.frozen), dtype)
        operands = [gemm.lhs for gemm in gemms if not gemm.how.reuse_codes and gemm.lhs not in self._shards]
        if len(operands) < len(gemms):
            dy = dy.without_pending()
        self._ctx, self._dy = ctx, dy
        codes, _, self.column_sums = cast_for(ctx, dy, operands, dtype, sums_dtype)
        self._shards |= zip(operands, codes, strict=True)
        self._gathered: dict[int, Codes] = {}
        self.amaxes: dict[str, list[jax.Array]] = collections.defaultdict(list)

    def operands(self, gemm: Gemm, saved: Residual) -> tuple[Codes, Codes]:
        """dy and the saved tensor, both cast and gathered for `gemm`."""
        if gemm.how.reuse_codes:
            assert saved.codes is not None
            return reuse.operands(self._ctx, gemm, self._dy, saved.codes)
        other, dy = self._restore(gemm, saved), self._gather(gemm.lhs)
        for operand, codes in ((gemm.lhs, dy), (gemm.rhs, other)):
            if codes.amax is not None:
                self.amaxes[operand.layout.name].append(codes.amax)
        return dy, other

    def _gather(self, operand: Operand) -> Codes:
        """Where both GEMMs read the same array, it crosses the wire once."""
        shard = self._shards[operand]
        if id(shard.data) not in self._gathered:
            self._gathered[id(shard.data)] = operand.gather(shard)
        return dataclasses.replace(self._gathered[id(shard.data)], tiling=shard.tiling)

    def _restore(self, gemm: Gemm, saved: Residual) -> Codes:
        operand, codes = gemm.rhs, saved.codes
        if saved.recast is not None and saved.frozen is not None:
            weight = LazyTensor(self._after_dy(saved.frozen), history=saved.recast.history, seeds=saved.recast.seeds)
            codes, operand = served.codes_for(self._ctx, gemm, weight), operand._replace(is_served=True)
        elif saved.recast is not None:
            codes = operand.cast(self._ctx, self._lazy(saved.recast, operand), gemm.compute_dtype)
        # Without a delay, XLA would keep the forward pass's gather.
        elif any(operand.layout.gather) or (operand.may_be_mn_major and auto.is_active()):
            codes = self._after_dy(codes)
        assert codes is not None
        return operand.gather(codes)

    def _lazy(self, recast: Recast, operand: Operand) -> LazyTensor:
        """The tensor to cast again, with the smallest thing that its cast reads held back until dy exists."""
        x = LazyTensor(recast.value, history=recast.history, seeds=recast.seeds)
        if recast.amax is not None:
            amax = self._after_dy(recast.amax)
            return x._replace(rotated_amax=lambda: amax) if operand.rotated else x._replace(amax=lambda: amax)
        if operand.quantizer is not None and operand.quantizer.history:
            return x._replace(history=self._after_dy(recast.history))
        return x._replace(value=self._after_dy(recast.value))

    def _after_dy[T](self, tree: T) -> T:
        """XLA would otherwise recast or gather early, and hold the result until now."""
        first = next(iter(self._shards.values()))
        return lax.optimization_barrier((tree, first.data))[0]


def largest_amax(*amaxes: jax.Array | None) -> jax.Array:
    """Of those that were found, or zero."""
    return scaling.amax_of(jnp.array([amax for amax in amaxes if amax is not None], jnp.float32))
