"""`GroupedProduct`: the three GEMMs of `y = x @ w[group]`, in the padded layout.

fprop:  y        = x @ w[group]
dgrad:  dx       = dy @ w[group].T
wgrad:  dw[group] = x[rows of group].T @ dy[rows of group]
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels.groups import BAND
from pallas_te.kernels.matmul.config import Ragged
from pallas_te.kernels.matmul.grouped import GroupedAccumulator
from pallas_te.kernels.target import Target
from pallas_te.numerics import scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.delayed import history, reports
from pallas_te.numerics.nvfp4 import TwoLevel
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.scheme import TENSOR, ScaleScheme
from pallas_te.ops.grouped import observe
from pallas_te.ops.grouped.rows import GroupedContext, Rows, dequantize
from pallas_te.ops.grouped.weights import GroupWeights, gathered
from pallas_te.ops.product.gemms import Gemms
from pallas_te.ops.product.observe import Listener, Report, send
from pallas_te.ops.product.operand import Gemm
from pallas_te.ops.product.placement import Placement
from pallas_te.ops.product.stage import UNQUANTIZED
from pallas_te.ops.weights import delayed, frozen
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import collectives
from pallas_te.sharding.axes import Axes, Spec
from pallas_te.sharding.planning import Collectives, GemmDims


def check_recipe(recipe: Recipe | None) -> None:
    """Raises `ValueError` for the options that only a dense product has."""
    recipe = recipe or UNQUANTIZED
    options = {
        "reuse_codes": any(how and how.reuse_codes for how in (recipe.dlhs, recipe.drhs)),
        "clip_gradient": any(quantizer.clip_gradient for quantizer in recipe.quantizers),
        # Such a format has no zero to pad a group with.
        "half_shift": any(getattr(quantizer.format, "half_shift", False) for quantizer in recipe.quantizers),
    }
    for option, is_set in options.items():
        if is_set:
            raise ValueError(f"A grouped product has no {option}. Give it a recipe without that option.")


class Saved(NamedTuple):
    """What the backward pass needs of the forward one.

    Attributes:
      x: The codes for wgrad, unless it will not run or they are to be cast again.
      w: This device's shard of the codes for dgrad, unless they are to be cast again or are frozen.
      weights: With the master only if it is to be cast again.
      amaxes: What delayed casts found of x and of the weight.
      report: While a numerics report is made.
    """

    x: Codes | None
    w: Codes | None
    weights: GroupWeights
    amaxes: tuple[list[jax.Array], list[jax.Array]]
    report: Report | None


@dataclasses.dataclass(frozen=True)
class GroupedProduct:
    """All that is static about one grouped product on this device.

    Attributes:
      recipe: How it is quantized.
      shape: That of this device's weights.
      gather: The manual axes that split each weight's inputs, and its outputs.
      weight_amax_axes: Those that each weight's amax is taken over.
      gradient_dtype: That of the weights' gradient.
      listener: Is told what the casts did, while a numerics report is made.
    """

    recipe: Recipe
    shape: tuple[int, ...]
    gather: Spec
    weight_amax_axes: Axes
    gradient_dtype: np.dtype
    listener: Listener | None

    @classmethod
    def of(
        cls,
        recipe: Recipe | None,
        weights: GroupWeights,
        dtype: np.dtype,
        varying: Axes,
        gather: Spec,
        weight_amax_axes: Axes,
        listener: Listener | None,
    ) -> "GroupedProduct":
        """Where devices add up parts of the weights' gradient, bf16 halves the bytes, as for a dense product."""
        stack = weights.frozen if weights.master is None else weights.master
        assert stack is not None
        summed = mesh_axes.flatten(gather) + tuple(axis for axis in varying if axis not in mesh_axes.varying(stack))
        is_narrow = dtype == jnp.bfloat16 and (recipe is None or lax.axis_size(summed) > 1)
        listener = None if weights.site is None else listener
        gradient_dtype = dtype if is_narrow else np.dtype(stack.dtype)
        return cls(recipe or UNQUANTIZED, weights.shape, gather, weight_amax_axes, gradient_dtype, listener)

    def _gemms(self, target: Target, dtype: np.dtype) -> tuple[Gemm, Gemm, Gemm]:
        whole: Spec = ((), ())
        placement = Placement(GemmDims(0, 1, 1, 1), Collectives(whole, self.gather, whole), ((), (), ()))
        dtypes = dtype, dtype, self.gradient_dtype, self.gradient_dtype
        gemms: Gemms = placement.gemms(self.recipe, *dtypes, target.reads_mn_major, weight_is_served=False)
        assert gemms.dgrad and gemms.wgrad
        return gemms.fprop, gemms.dgrad, gemms.wgrad

    def _runs_wgrad(self, wanted: dict[str, Any]) -> bool:
        return bool(wanted["weight"]) or self.listener is not None

    def forward(
        self, ctx: GroupedContext, weights: GroupWeights, x: Rows, wanted: dict[str, Any] | None, saves_x: bool = True
    ) -> tuple[GroupedAccumulator, Saved | None]:
        """Returns y, which has not run. `wanted` says which gradient sinks are differentiated, if a gradient passes."""
        fprop, dgrad, wgrad = self._gemms(ctx.target, ctx.dtype)
        x_operands, w_operands = [fprop.lhs], [fprop.rhs]
        if wanted is not None:
            _check_gradient(weights, wanted)
            is_observed = self.listener is not None
            if is_observed or (saves_x and self._runs_wgrad(wanted)):
                x_operands.append(wgrad.rhs)
            if weights.frozen is None and (is_observed or not self.recipe.recast):
                w_operands.append(dgrad.rhs)
        x_codes = x.cast(x_operands, weights.amaxes(history.INPUT), weights.seeds)
        w_codes = ctx.typed(weights.cast(ctx.target, self.weight_amax_axes, w_operands, ctx.dtype))
        y = _multiply(ctx, fprop, "m", x_codes[0], ctx.typed(gathered(ctx.target, fprop.rhs, w_codes[0])))
        if wanted is None:
            return y, None
        report = None
        if self.listener is not None:
            x_measures = observe.of_rows(ctx, x, x_operands, x_codes)
            w_measures = observe.of_weights(weights, w_operands, w_codes) if weights.frozen is None else []
            report = Report(weights.site, x_measures, w_measures)
        (_, *later_x), (_, *later_w) = x_codes, w_codes
        kept = dataclasses.replace(weights, amax_sink=None, master=None if later_w else weights.master)
        amaxes = _found(x_codes), _found(w_codes)
        return y, Saved(next(iter(later_x), None), next(iter(later_w), None), kept, amaxes, report)

    def backward(
        self, ctx: GroupedContext, saved: Saved, dy: Rows, wanted: dict[str, Any], x: Rows | None = None
    ) -> tuple[GroupedAccumulator, dict[str, jax.Array | None]]:
        """Returns dx, which has not run, and the sinks' gradients. `x` is needed if `forward` did not save it."""
        _, dgrad, wgrad = self._gemms(ctx.target, ctx.dtype)
        weights, (x_amaxes, w_amaxes) = saved.weights, saved.amaxes
        dy_operands = [dgrad.lhs, wgrad.lhs] if self._runs_wgrad(wanted) else [dgrad.lhs]
        dy_codes = dy.cast(dy_operands, weights.amaxes(history.GRADIENT), weights.seeds)
        if saved.report is not None:
            assert self.listener is not None
            send(self.listener, self.recipe, saved.report, observe.of_rows(ctx, dy, dy_operands, dy_codes))

        w_codes = saved.w
        # Without a delay, XLA would keep the forward pass's codes, or its gather, until now.
        if w_codes is None:
            weights, _ = lax.optimization_barrier((weights, dy_codes[0].data))
            w_codes = ctx.typed(weights.for_dgrad(ctx.target, self.weight_amax_axes, dgrad.rhs, ctx.dtype))
        elif any(self.gather):
            w_codes, _ = lax.optimization_barrier((w_codes, dy_codes[0].data))
        dx = _multiply(ctx, dgrad, "m", dy_codes[0], gathered(ctx.target, dgrad.rhs, w_codes))

        gradients: dict[str, jax.Array | None] = {"weight": None, "amax_sink": None}
        if wanted["weight"]:
            x_codes = saved.x
            if x_codes is None:
                assert x is not None
                (x_codes,) = x.cast([wgrad.rhs], weights.amaxes(history.INPUT), weights.seeds)
            x_amaxes = x_amaxes + _found([x_codes])
            dw = ctx.typed(_multiply(ctx, wgrad, "k", x_codes, dy_codes[1]).compute(ctx.target))
            gradients["weight"] = collectives.scatter(dw, ((), *self.gather)).reshape(self.shape)
        if wanted["amax_sink"]:
            found = x_amaxes, w_amaxes + _found([w_codes]), _found(dy_codes)
            largest = [jnp.stack([jnp.zeros(self.shape[0], jnp.float32), *amaxes]) for amaxes in found]
            gradients["amax_sink"] = reports.encode(jnp.stack([scaling.amax_of(x, axis=0) for x in largest], axis=1))
        return dx, ctx.typed(gradients)


def _check_gradient(weights: GroupWeights, wanted: dict[str, Any]) -> None:
    if weights.frozen is not None and wanted["weight"]:
        raise ValueError(frozen.NO_GRADIENT)
    if weights.history is not None and not any(wanted.values()):
        delayed.warn_of_standing_history()


def _found(made: Sequence[Codes]) -> list[jax.Array]:
    return [codes.amax for codes in made if codes.amax is not None]


def _multiply(ctx: GroupedContext, gemm: Gemm, ragged: Ragged, lhs: Codes, rhs: Codes) -> GroupedAccumulator:
    """With M ragged `rhs` is the weights, and otherwise it has rows as `lhs` has."""
    groups, scheme, lhs_scale_inv, rhs_scale_inv = ctx.groups, TENSOR, None, None
    if gemm.how.multiplies_codes:
        scheme = lhs.scheme.of_gemm(rhs.scheme)
        scheme = scheme.as_1d if ragged == "k" else scheme
        lhs_scale_inv, rhs_scale_inv = _scales(ctx, lhs, scheme), _scales(ctx, rhs, scheme)
    else:
        lhs, rhs = _as_array(ctx, lhs), _as_array(ctx, rhs)
    m, n = _free_size(lhs), _free_size(rhs)
    return GroupedAccumulator(
        lhs=lhs.data[None],
        rhs=rhs.data if rhs.batch else rhs.data[None],
        lhs_scale_inv=lhs_scale_inv,
        rhs_scale_inv=rhs_scale_inv,
        bias=None,
        shape=(m, n) if ragged == "m" else (groups.count, m, n),
        dtype=gemm.dtype,
        accumulation=gemm.how.accumulation,
        scheme=scheme,
        mn_major=(not lhs.is_k_major, not rhs.is_k_major),
        groups=groups,
        ragged=ragged,
    )


def _free_size(codes: Codes) -> int:
    return codes.data.shape[-2 if codes.is_k_major else -1]


def _scales(ctx: GroupedContext, codes: Codes, scheme: ScaleScheme) -> Any:
    """As a GEMM with `scheme` takes them. A tensor scale that meets row scales becomes row scales too."""
    scale_inv, is_by_group = codes.scale_inv, bool(codes.batch) or codes.tiling.contracts_rows
    if scheme.is_global:
        return scale_inv
    if scheme.is_two_level:
        return TwoLevel(scale_inv if codes.batch else scale_inv[None], codes.tensor_scale_inv)
    if codes.scheme.is_global and is_by_group:
        return jnp.broadcast_to(scale_inv[:, None], (ctx.groups.count, _free_size(codes)))
    if codes.scheme.is_global:
        return jnp.repeat(scale_inv[ctx.groups.band_groups], BAND)[None]
    return scale_inv if codes.batch or (is_by_group and scheme.is_per_row) else scale_inv[None]


def _as_array(ctx: GroupedContext, codes: Codes) -> Codes:
    """For a GEMM that does not multiply codes."""
    if codes.scale_inv is None:
        return codes
    if codes.batch:
        values = jax.vmap(lambda one: one.untransposed().dequantize())(codes)
    else:
        values = dequantize(codes, ctx.groups)
    return Codes(values.astype(ctx.dtype), None, codes.tiling._replace(scheme=TENSOR))
