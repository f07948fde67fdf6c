"""The stages that cast outside any product: a tensor on its way forward, or its gradient on the way back."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from pallas_te.kernels.devices import Capability
from pallas_te.kernels.expression import Dims
from pallas_te.kernels.target import Target
from pallas_te.numerics import fake, nvfp4, scaling
from pallas_te.numerics.formats import Float
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.numerics.tiling import Tiling
from pallas_te.ops.stages import noise, scales
from pallas_te.ops.stages.base import Gradients, Needs, PlanRequest, Stage, StagePlan, pytree
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import tensors
from pallas_te.sharding.axes import Axes, Spec


@pytree("scale", "bound", "seeds", "amax")
@dataclasses.dataclass(frozen=True)
class CastStage(Stage):
    """Gives a `QuantizedTensor`, with a straight-through gradient.

    Attributes:
      quantizer: How to cast. The stage keeps no state, so it takes the tensor's own amax in place of any history.
      tiling: For row and block scales, what they cover.
      split: For those and for stochastic rounding, the manual axes that split each dimension.
      transposed: Also make codes with the first dimension last, for a sum over it.
      scale: In place of a global scale from the amax.
      bound: In place of each row's amax.
      seeds: For stochastic rounding.
      amax: For two-level scales, the amax of the whole tensor, if the stage is given only a part of that.
    """

    quantizer: Quantizer
    tiling: Tiling | None
    split: Spec
    transposed: bool = False
    scale: jax.Array | None = None
    bound: jax.Array | None = None
    seeds: jax.Array | None = None
    amax: jax.Array | None = None

    @classmethod
    def of(
        cls, x: Any, quantizer: Quantizer, key: Any = None, axes: Axes = (), axis: int = -1, transposed: bool = False
    ) -> "CastStage":
        """Casts an input like `x` for a sum over `axis`, its first or last dimension, which the manual `axes` split."""
        tiling, split = None, mesh_axes.on_dimension(x.ndim, axis, axes)
        if not quantizer.scheme.is_global:
            if not x.ndim or axis not in (0, -1, x.ndim - 1, -x.ndim):
                raise ValueError(
                    f"Row and block scales need axis to be x's first or last, got {axis!r} for shape {x.shape}."
                )
            contracts_rows = x.ndim > 1 and axis % x.ndim == 0
            rows = 1 if contracts_rows or transposed else x.ndim - 1
            tiling = Tiling(quantizer.scheme, rows, x.ndim - rows, contracts_rows)
            if not tiling.is_aligned(x.shape, split):
                raise ValueError(
                    f"Mesh axes {axes} split x into shards of shape {x.shape}, which cut through its blocks. Make the "
                    f"shards multiples of {quantizer.scheme.alignment}, or leave the cast to the product, which can "
                    "share a block's scale."
                )
        return cls(x.dtype, quantizer, tiling, split, transposed, seeds=noise.seeds_for(quantizer, key))

    @property
    def casts_features(self) -> bool:
        return True

    @property
    def input_quantizer(self) -> Quantizer:
        return self.quantizer.without_history()

    def with_manual_axes(self, inputs: Any, axes: Axes) -> Self:
        if not self.quantizer.is_stochastic:
            return self
        x, _ = inputs
        return dataclasses.replace(self, split=noise.with_rest_on_first(self.split, x, axes))

    def without_kernel(self, capability: Capability) -> str | None:
        return scales.without_kernel(self.quantizer, capability)

    def for_target(self, target: Target) -> Self:
        return dataclasses.replace(self, transposed=False) if target.reads_mn_major and self.tiling is None else self

    def plan(self, request: PlanRequest) -> StagePlan:
        spec = request.input
        if self.tiling is not None:
            spec = tensors.along_blocks(request.shape, spec, self.tiling, self.transposed, request.mesh)
        stage = dataclasses.replace(self, split=mesh_axes.nested(self.split, spec))
        return StagePlan(stage, spec, spec, {"bound": tensors.broadcasting_spec(self.bound, spec)})

    def result_partitions(self, shape: tuple[int, ...], spec: Spec) -> Any:
        names = ["data", "scale_inv", "carrier"]
        if self.quantizer.scheme.is_two_level:
            names.append("tensor_scale_inv")
        if self.transposed:
            names += ["transposed", "transposed_scale_inv"] if self.tiling else ["transposed"]
        return tensors.partitions(self._tensor(**dict.fromkeys(names, jax.ShapeDtypeStruct(shape, self.dtype))), spec)

    def forward(self, ctx: TraceContext, needs: Needs, x: LazyTensor) -> tuple[LazyTensor, Any]:
        x = x.with_dims(self._dims(len(x.value.shape)))._replace(seeds=self.seeds)
        if self.quantizer.clip_gradient or self.bound is not None:
            x = x.without_pending()
        contracts_rows = self.tiling is not None and self.tiling.contracts_rows
        specs = [scales.spec_for(self.quantizer, contracts_rows=contracts_rows, transposed=False)]
        if self.transposed:
            specs.append(scales.spec_for(self.quantizer, contracts_rows=True, transposed=True))
        words = (x.noise(self.quantizer, 0, self.split),) * len(specs)
        if self.quantizer.scheme.is_two_level:
            x = ctx.with_amax(x if (amax := self.amax) is None else x._replace(amax=lambda: amax[None]))
            result = scales.two_level(ctx, x, tuple(specs), words)
        elif self.tiling is not None:
            result = scales.blocks_in_epilogue(x, tuple(specs)) or scales.per_row_or_block(
                ctx, x.expression, tuple(specs), words, self.split, bound=self.bound
            )
        elif self.scale is not None:
            result = scales.at_given_scale(ctx, x.expression, tuple(specs), words, self.scale)
        else:  # Worked out outside the kernel, the scale keeps its replicated type.
            result = scales.at_scale_from_xla(ctx, ctx.with_amax(x), tuple(specs), words)

        plain = result.codes[0]
        arrays: dict[str, Any] = {
            "data": plain.data,
            "scale_inv": plain.tiling.to_natural(plain.scale_inv, plain.data.shape),
        }
        if self.quantizer.scheme.is_two_level:  # As for one scale a tensor, the kernel's own would not be replicated.
            whole_amax = scaling.amax_of(x.amax_for(specs[0]))
            arrays["tensor_scale_inv"] = nvfp4.tensor_scale_inv(whole_amax, self.quantizer.four_over_six)
        if self.transposed:
            transposed = result.codes[1]
            arrays |= {"transposed": transposed.data, "transposed_scale_inv": self.tiling and transposed.scale_inv}
        clipped = None
        if self.quantizer.clip_gradient and needs.backward:
            clipped = fake.is_clipped(x.expression.evaluate(), self.quantizer.format, arrays["scale_inv"])
        return LazyTensor(self._tensor(**arrays)), clipped

    def backward(self, ctx: TraceContext, needs: Needs, residuals: Any, dy: LazyTensor) -> tuple[LazyTensor, Gradients]:
        if (clipped := residuals) is None:
            return dy, {}
        return LazyTensor.of(jnp.where(clipped, 0, ctx.materialize(dy, self.dtype))), {}

    def _dims(self, ndim: int) -> Dims:
        if self.tiling is not None:
            return Dims(0, self.tiling.rows, self.tiling.columns)
        rows = min(1, ndim) if self.transposed else max(ndim - 1, 0)
        return Dims(0, rows, ndim - rows)

    def _tensor(self, **arrays: Any) -> QuantizedTensor:
        quantizer = self.quantizer
        return QuantizedTensor(
            **arrays,
            dtype=self.dtype,
            code_format=None if isinstance(quantizer.format, Float) else quantizer.format,
            tiling=self.tiling,
            power_of_two=quantizer.power_of_two,
            four_over_six=quantizer.four_over_six,
        )


@pytree("cast")
@dataclasses.dataclass(frozen=True)
class GradientCastStage(Stage):
    """Passes its input on, and applies `cast` to the gradient."""

    cast: CastStage

    def with_manual_axes(self, inputs: Any, axes: Axes) -> Self:
        return dataclasses.replace(self, cast=self.cast.with_manual_axes(inputs, axes))

    def without_kernel(self, capability: Capability) -> str | None:
        return self.cast.without_kernel(capability)

    def plan(self, request: PlanRequest) -> StagePlan:
        plan = self.cast.plan(request)
        assert isinstance(plan.stage, CastStage)
        return plan._replace(stage=dataclasses.replace(self, cast=plan.stage))

    def forward(self, ctx: TraceContext, needs: Needs, x: LazyTensor) -> tuple[LazyTensor, Any]:
        return x, self.cast

    def backward(self, ctx: TraceContext, needs: Needs, residuals: Any, dy: LazyTensor) -> tuple[LazyTensor, Gradients]:
        cast: CastStage = residuals
        dx, _ = cast.forward(ctx, Needs(), dy)
        return dx, {}
