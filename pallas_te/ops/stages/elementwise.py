"""The norm, activation and bias stages. The first two hand on an `Expression`, for the cast after them to compute."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_te.kernels.expression import Dims, Expression
from pallas_te.kernels.matmul import add_bias
from pallas_te.kernels.norm import Output
from pallas_te.numerics.formulas import Activation, ActivationGradient, Norm
from pallas_te.ops import arguments
from pallas_te.ops.stages.base import Gradients, Needs, PlanRequest, Stage, StagePlan, pytree, shaped_like
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.ops.stages.pending import PendingProduct, saved
from pallas_te.sharding import norms
from pallas_te.sharding.axes import Axes, Spec


@pytree("scale", "bias")
@dataclasses.dataclass(frozen=True)
class NormStage(Stage):
    """Normalizes the last dimension, which the manual `feature_axes` split."""

    norm: Norm
    scale: jax.Array | None
    bias: jax.Array | None
    feature_axes: Axes = ()

    @classmethod
    def of(
        cls,
        x: Any,
        norm: Norm,
        scale: Any,
        bias: Any,
        dtype: np.dtype,
        feature_axes: Axes = (),
        bias_name: str = "bias",
    ) -> "NormStage":
        """Checks the parameters against an input of x's shape."""
        if not x.ndim:
            raise ValueError("x must have at least one dimension to normalize, got a scalar.")
        scale = None if scale is None else arguments.array("scale", scale, x.shape[-1:])
        bias = None if bias is None else arguments.array(bias_name, bias, x.shape[-1:])
        return cls(dtype, norm, scale, bias, feature_axes)

    def absorbs(self, following: Sequence[Stage]) -> int:
        if not following or not following[0].casts_features:
            return 0
        return 1 + following[0].absorbs(following[1:])

    def plan(self, request: PlanRequest) -> StagePlan:
        features = request.input[-1]
        stage = dataclasses.replace(self, feature_axes=self.feature_axes + features)
        return StagePlan(stage, request.input, request.input, {"scale": (features,), "bias": (features,)})

    def gradient_sinks(self) -> dict[str, jax.Array | None]:
        return {"bias": self.bias, "scale": self.scale}

    def forward(self, ctx: TraceContext, needs: Needs, x: LazyTensor) -> tuple[LazyTensor, Any]:
        array, quantizer = ctx.materialize(x, self.dtype), needs.output_quantizer
        parameters = {name: value for name, value in self.gradient_sinks().items() if value is not None}
        wanted: Output = self.dtype
        if quantizer is not None:
            wanted = "amax" if quantizer.needs_amax_pass else "statistics"
        statistics, wide, amax = norms.forward(ctx.target, self.norm, array, parameters, wanted, self.feature_axes)
        residuals = array, parameters, statistics
        if quantizer is None:
            return LazyTensor.of(wide), residuals
        output = norms.output(self.norm, array, parameters, statistics)
        return LazyTensor(output, None if amax is None else ctx.amaxes.add(amax)), residuals

    def backward(self, ctx: TraceContext, needs: Needs, residuals: Any, dy: LazyTensor) -> tuple[LazyTensor, Gradients]:
        return self.backward_and_add(ctx, residuals, dy, None)

    def backward_and_add(
        self, ctx: TraceContext, residuals: Any, dy: LazyTensor, skipped: jax.Array | None
    ) -> tuple[LazyTensor, Gradients]:
        """`backward`, plus the gradient that has `skipped` the chain along a residual connection."""
        (x, parameters, statistics), gradient = residuals, ctx.materialize(dy, self.dtype)
        arrays = x, gradient, parameters, statistics
        dx, gradients = norms.backward(ctx.target, self.norm, *arrays, self.feature_axes, skipped)
        return LazyTensor.of(dx), gradients


@pytree()
@dataclasses.dataclass(frozen=True)
class ActivationStage(Stage):
    """Maps `(..., parts, features)` to `(..., features)`.

    Unless it is `stacked`, it takes `(..., parts * features)`, and `chain.fusion` gives the parts their dimension.
    """

    activation: Activation
    stacked: bool = True

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        name, parts = self.activation.name, self.activation.parts
        if self.stacked:
            if x.shape[-2:-1] != (parts,):
                raise ValueError(f"With stacked=True, {name!r} takes shape (..., {parts}, features), got {x.shape}.")
            return shaped_like(x, x.shape[:-2] + x.shape[-1:])
        if not x.shape or x.shape[-1] % parts:
            features = "features" if parts == 1 else f"{parts} * features"
            raise ValueError(f"{name!r} takes shape (..., {features}), got {x.shape}.")
        return shaped_like(x, (*x.shape[:-1], x.shape[-1] // parts))

    def absorbs(self, following: Sequence[Stage]) -> int:
        return 1 if following and following[0].casts_features else 0

    def plan(self, request: PlanRequest) -> StagePlan:
        output = request.input[:-2] + request.input[-1:]
        return StagePlan(self, self.input_spec(output), output, {})

    def input_spec(self, output: Spec) -> Spec:
        return (*output[:-1], (), output[-1])  # Both parts of a gated activation have to be on one device.

    def forward(self, ctx: TraceContext, needs: Needs, x: LazyTensor) -> tuple[LazyTensor, Any]:
        z = saved(self._matrix(ctx, x)) if needs.backward else self._matrix(ctx, x)
        return LazyTensor(Expression({"z": z}, {}, {}, self.activation, Dims(0, len(z.shape) - 2, 1))), z

    def _matrix(self, ctx: TraceContext, x: LazyTensor) -> jax.Array | PendingProduct:
        """A product stays pending, so that the formula can run in its epilogue."""
        return ctx.materialize(x, self.dtype) if x.plain is None else x.plain

    def backward(self, ctx: TraceContext, needs: Needs, residuals: Any, dy: LazyTensor) -> tuple[LazyTensor, Gradients]:
        z, formula = residuals, ActivationGradient(self.activation)
        matrices = {"z": z, "dy": self._matrix(ctx, dy)}
        return LazyTensor(Expression(matrices, {}, {}, formula, Dims(0, z.ndim - 2, 1))), {}


@pytree("bias")
@dataclasses.dataclass(frozen=True)
class BiasStage(Stage):
    """Adds to the last dimensions, in float32. After a product, `chain.fusion` moves it into that."""

    bias: jax.Array

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        if x.shape[max(x.ndim - self.bias.ndim, 0) :] != self.bias.shape:
            raise ValueError(f"A bias of shape {self.bias.shape} needs an input that ends in it, got {x.shape}.")
        return shaped_like(x)

    def in_plain_jax(self, x: Any) -> jax.Array:
        return add_bias(x, lax.expand_dims(self.bias, range(x.ndim - self.bias.ndim)), self.dtype)
