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
from pallas_te.ops.product import reuse
from pallas_te.ops.product.operand import Gemm, Operand, cast_for
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import auto


class Recast(NamedTuple):
    """What the backward pass needs to cast a tensor by itself: the arrays of its `LazyTensor`."""

    value: Expression
    amax: jax.Array | None
    history: jax.Array | None
    seeds: jax.Array | None


class Residual(NamedTuple):
    """What is saved of x or the weight. With neither `codes` nor `recast`, no backward GEMM reads the tensor.

    Attributes:
      codes: This device's shard, cast for the backward GEMM or, if that reuses codes, for the forward one.
      recast: In place of `codes`, under a recipe with `recast`.
      amax: What a delayed cast for the forward GEMM found.
      clipped: Where the tensor's own gradient is to be zero.
    """

    codes: Codes | None = None
    recast: Recast | None = None
    amax: jax.Array | None = None
    clipped: jax.Array | None = None


def cast_and_save(
    ctx: TraceContext, x: LazyTensor, fprop: Gemm, operand: Operand, read_again_by: Gemm | None
) -> tuple[Codes, Residual]:
    """Casts and gathers an `operand` of fprop. Where it can, the same pass casts the tensor for its backward GEMM."""
    reuses = read_again_by is not None and read_again_by.how.reuse_codes
    later = None if read_again_by is None or reuses else read_again_by.rhs
    saved = Residual()
    if later is not None and _is_recast(x, later):
        x = ctx.with_amax(x) if later.needs_amax_pass else x
        amax = x.amax() if later.needs_amax_pass and x.amax else None
        saved, later = Residual(recast=Recast(x.expression, amax, x.history, x.seeds)), None

    # A bound applies to the forward GEMM alone, which then has a cast of its own.
    operands = [operand] if x.bound is None else []
    operands += [later] if later else []
    made = cast_for(ctx, x, operands, fprop.compute_dtype).codes if operands else ()
    if later:
        saved = saved._replace(codes=made[-1])
    if x.bound is None:
        codes = rounded = made[0]
    elif fprop.how.multiplies_codes:
        codes = rounded = operand.cast_at_bound(ctx, x, x.bound)
    else:
        rounded = operand.emulate(x, x.bound)
        codes = operand.wide(rounded.dequantize().astype(fprop.compute_dtype))

    if reuses:
        saved = saved._replace(codes=rounded.untransposed())
    return operand.gather(codes), saved._replace(amax=codes.amax, clipped=_clipped(x, operand, rounded))


def _is_recast(x: LazyTensor, later: Operand) -> bool:
    """A plain input is not kept for anything else, so its codes are the least that can be saved."""
    if not later.recast or later.quantizer is None or x.codes is not None:
        return False
    return later.layout.name == "w" or x.expression.array is None


def _clipped(x: LazyTensor, operand: Operand, rounded: Codes) -> jax.Array | None:
    quantizer = operand.quantizer
    if quantizer is None or not quantizer.clip_gradient or x.codes is not None:
        return None
    scale_inv = rounded.tiling.spread(rounded.scale_inv, x.expression.shape)
    clipped = fake.is_clipped(x.expression.evaluate(), quantizer.format, scale_inv)
    return clipped if x.bound is None else clipped & (x.bound >= 0)


class IncomingGradient:
    """dy, cast in one go for the backward GEMMs that will read it.

    Attributes:
      column_sums: The bias's gradient, if a dtype was given for that.
      amaxes: By the name of each tensor, what the delayed casts of the operands handed out so far have found.
    """

    def __init__(self, ctx: TraceContext, dy: LazyTensor, gemms: Sequence[Gemm], sums_dtype: np.dtype | None) -> None:
        self._ctx, self._dy = ctx, dy
        casting = [gemm for gemm in gemms if not gemm.how.reuse_codes]
        operands, dtype = [gemm.lhs for gemm in casting], gemms[0].compute_dtype
        codes, _, self.column_sums = cast_for(ctx, dy, operands, dtype, sums_dtype)
        self._shards = dict(zip(operands, codes, strict=True))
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
        if saved.recast is not None:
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
            return x._replace(amax=lambda: amax)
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
