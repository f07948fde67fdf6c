"""The routed experts' two passes: dispatch, two grouped products around an activation, and the weighted sum."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_te.kernels.expression import MATRIX, Expression
from pallas_te.kernels.target import Target
from pallas_te.numerics.formulas import Activation, ActivationGradient
from pallas_te.ops import checkpoint
from pallas_te.ops.grouped.product import GroupedProduct, Saved
from pallas_te.ops.grouped.rows import GroupedContext, LazyRows
from pallas_te.ops.moe.dispatch import Dispatch, DispatchedRows
from pallas_te.sharding.axes import Axes


class Inputs(NamedTuple):
    """What is differentiated, as operands, as gradient sinks, as flags or as gradients."""

    x: Any
    gates: Any
    wi: Any
    wo: Any


class _Residuals(NamedTuple):
    """`z` is the activation's input, and `results` are the experts', before their gates."""

    dispatch: Dispatch
    gates: jax.Array
    up: Saved
    z: jax.Array
    down: Saved
    results: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Experts:
    """All that is static about one call on this device. See `GroupedContext` for the axes."""

    up: GroupedProduct
    activation: Activation
    down: GroupedProduct
    forward_target: Target
    backward_target: Target
    dtype: np.dtype
    input_dtype: np.dtype
    amax_axes: Axes
    varying: Axes

    def _context(self, target: Target, dispatch: Dispatch) -> GroupedContext:
        return GroupedContext(target, dispatch.groups, self.dtype, self.amax_axes, self.varying)

    def _activated(self, z: Any) -> Expression:
        return Expression({"z": z}, {}, {}, self.activation, MATRIX)

    def forward(self, operands: tuple[Inputs, Dispatch], wanted: Inputs | None) -> tuple[jax.Array, _Residuals | None]:
        (x, gates, wi, wo), dispatch = operands
        ctx = self._context(self.forward_target, dispatch)
        z, up = self.up.forward(ctx, wi, DispatchedRows(ctx, dispatch, x), wanted and wanted.wi)
        z = dataclasses.replace(z, shape=(ctx.groups.rows, *wi.shape[2:]))
        hidden = LazyRows(ctx, self._activated(z), checkpoint.PRODUCT, keeps=wanted is not None)
        y, down = self.down.forward(ctx, wo, hidden, wanted and wanted.wo, saves_x=not self.down.recipe.recast)
        results = checkpoint_name(dispatch.collect(ctx.typed(y.compute(ctx.target))), checkpoint.PRODUCT)
        combined = dispatch.combine(results, gates).astype(self.dtype)
        if wanted is None:
            return combined, None
        assert up and down
        z_array = hidden.computed().matrices["z"]
        return combined, _Residuals(dispatch, gates, up, z_array, down, results if wanted.gates else None)

    def backward(self, saved: _Residuals, dy: jax.Array, wanted: Inputs) -> Inputs:
        dispatch, z = saved.dispatch, saved.z
        ctx = self._context(self.backward_target, dispatch)
        if saved.down.x is None:  # Without a delay, XLA would keep the forward pass's codes instead of casting again.
            z, dy = lax.optimization_barrier((z, dy))
        gated, hidden = DispatchedRows(ctx, dispatch, dy, saved.gates), LazyRows(ctx, self._activated(z))
        dhidden, dwo = self.down.backward(ctx, saved.down, gated, wanted.wo, hidden)
        dz = LazyRows(ctx, Expression({"z": z, "dy": dhidden}, {}, {}, ActivationGradient(self.activation), MATRIX))
        drows, dwi = self.up.backward(ctx, saved.up, dz, wanted.wi)
        dx = dispatch.combine(dispatch.collect(ctx.typed(drows.compute(ctx.target)))).astype(self.input_dtype)
        dgates = None if saved.results is None else dispatch.gate_gradients(saved.results, dy)
        return Inputs(dx, dgates, dwi, dwo)
