"""`DenseStage`: `y = x @ weight + bias` as a `Stage`. Its arithmetic is in `gemms`, and `build` makes one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh

from pallas_te.kernels.devices import Capability
from pallas_te.kernels.matmul import add_bias
from pallas_te.kernels.target import Target
from pallas_te.numerics.delayed import history, reports
from pallas_te.numerics.formats import Float8
from pallas_te.numerics.recipe import Quantizer, Recipe
from pallas_te.numerics.tensor import QuantizedTensor, straight_through
from pallas_te.ops import checkpoint
from pallas_te.ops.context import left_wide
from pallas_te.ops.product import checks, gemms, observe
from pallas_te.ops.product.bounds import Bounds
from pallas_te.ops.product.gemms import Gemms
from pallas_te.ops.product.operand import Operand
from pallas_te.ops.product.placement import Placement
from pallas_te.ops.product.residuals import Residual, largest_amax
from pallas_te.ops.stages.base import Forward, Gradients, Needs, PlanRequest, Stage, StagePlan, pytree
from pallas_te.ops.stages.cast import CastStage
from pallas_te.ops.stages.elementwise import ActivationStage
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.ops.stages.pending import PendingProduct
from pallas_te.ops.weights import delayed
from pallas_te.ops.weights.weight import Weight
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import collectives, tensors
from pallas_te.sharding.axes import Axes, Spec
from pallas_te.sharding.matmul import Product
from pallas_te.sharding.tensors import Tensor

UNQUANTIZED = Recipe(None, None, None)


class ArgumentNames(NamedTuple):
    """What errors call a product's operands."""

    x: str = "x"
    weight: str = "kernel"
    bias: str = "bias"


class _Residuals(NamedTuple):
    x: Residual
    w: Residual
    dy_history: jax.Array | None
    seeds: jax.Array | None
    report: observe.Report | None


def _as_array(x: Tensor, dtype: np.dtype) -> jax.Array:
    return x.dequantize(dtype) if isinstance(x, QuantizedTensor) else x.astype(dtype)


@pytree("weight", "bias", "bounds", "history", "amax_sink", "seeds", "site")
@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseStage(Stage):
    """A product and its two gradients, each as the recipe says.

    Attributes:
      weight: The right operand.
      bias: Added once, however the sum is split.
      bounds: In place of the amaxes of the forward GEMM's operands.
      history: Under delayed scaling, the earlier amaxes of x, the weight and dy.
      amax_sink: Under delayed scaling, the array whose "gradient" reports the new ones.
      seeds: For stochastic rounding.
      site: While a numerics report is made, the number of this product in the program.
      listener: Is then told what the casts did.
      recipe: `None` leaves a product on one device to plain JAX.
      placement: Its dimensions, and how they are split over manual mesh axes.
      compute_dtype: That of unquantized products and of x's gradient.
      weight_gradient_dtype: That of the weight's gradient, and the bias's.
      reads_mn_major: Whether the target's matmul reads codes with global scales in either orientation.
    """

    weight: Weight
    bias: jax.Array | None
    bounds: Bounds
    history: jax.Array | None = None
    amax_sink: jax.Array | None = None
    seeds: jax.Array | None = None
    site: jax.Array | None = None
    listener: observe.Listener | None = None
    recipe: Recipe | None
    placement: Placement
    compute_dtype: np.dtype
    weight_gradient_dtype: np.dtype
    reads_mn_major: bool = False
    names: ArgumentNames = dataclasses.field(default_factory=ArgumentNames)

    @functools.cached_property
    def gemms(self) -> Gemms:
        """All three, whatever is differentiated."""
        dtypes = self.dtype, self.compute_dtype, self.weight_gradient_dtype, self._wire_dtype
        recipe = self.recipe or UNQUANTIZED
        return self.placement.gemms(recipe, *dtypes, self.reads_mn_major, self.weight.is_served)

    @property
    def _wire_dtype(self) -> np.dtype:
        """That in which devices sum the weight's gradient. bf16 halves the bytes, and float16 lacks the range."""
        return self.compute_dtype if self.compute_dtype == jnp.bfloat16 else self.weight_gradient_dtype

    @property
    def features(self) -> tuple[int, ...]:
        """The shape of the outputs, for a weight that has its contracted dimensions before them."""
        return self.weight.shape[self.weight.ndim - self.placement.dims.n :]

    # Shapes and fusion.

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        shape = self.placement.result_shape(x.shape, self.weight.shape, self.names.x, self.names.weight)
        return jax.ShapeDtypeStruct(shape, self.dtype)

    @property
    def casts_features(self) -> bool:
        dims = self.placement.dims
        return (dims.batch, dims.k) == (0, 1)

    def absorbs(self, following: Sequence[Stage]) -> int:
        """A cast, or an activation and a second product. Only a chain's last stage may sum across devices."""
        match following:
            case [CastStage(quantizer=quantizer), *_] if not quantizer.is_stochastic:
                return 0 if self.placement.collectives.reduces or self.bounds.are_given or not self.recipe else 1
            case [ActivationStage(stacked=stacked), DenseStage() as second, *_] if second.casts_features:
                return 2 if self.casts_features and len(self.features) == 1 + stacked else 0
        return 0

    def with_outputs_split(self, parts: int) -> Self:
        """Gives the parts of a gated activation that follows a dimension of their own."""
        bias = None if self.bias is None else tensors.split_last(self.bias, parts)
        weight, placement = self.weight.split_last(parts), self.placement.with_parts_axis()
        return dataclasses.replace(self, weight=weight, bias=bias, placement=placement)

    def for_input(self, x: Any) -> Self:
        fprop, dgrad, wgrad = self.gemms
        assert dgrad and wgrad
        if isinstance(x, QuantizedTensor):
            checks.codes_suit(self.names.x, x, fprop.lhs, wgrad.rhs)
        if self.weight.given_codes is not None:
            checks.codes_suit(self.names.weight, self.weight.given_codes, fprop.rhs, dgrad.rhs)
        if self.weight.frozen is not None:
            weight = self.weight.served(self.names.weight, fprop.rhs.quantizer, self.placement.frozen_layout)
            return dataclasses.replace(self, weight=weight, placement=self.placement.with_k_major_weight())
        if not (fprop.rhs.quantizer and dgrad.rhs.quantizer):
            return dataclasses.replace(self, weight=self.weight.without_spare_codes())
        return self

    def in_plain_jax(self, x: Tensor) -> jax.Array | None:
        """Rounded as Flax rounds it, and open to every transformation."""
        if self.recipe is not None or self.placement.has_axes or mesh_axes.mesh_of((x, self)).explicit_axes:
            return None
        dims, dtype = self.placement.dims, self.dtype
        lhs, rhs = _as_array(x, dtype), _as_array(self.weight.tensor, dtype)
        batch, contracted = range(dims.batch), (range(x.ndim - dims.k, x.ndim), range(dims.batch, dims.batch + dims.k))
        with left_wide():
            y = lax.dot_general(lhs, rhs, (contracted, (batch, batch)))
        return y if self.bias is None else y + lax.expand_dims(self.bias.astype(dtype), range(x.ndim - dims.k))

    # Devices.

    def observed(self, x: Tensor) -> Self:
        """While a numerics report is made, has a quantized product tell it."""
        listener = observe.listener.value
        if listener is None or not (self.recipe and self.recipe.quantizers):
            return self
        return dataclasses.replace(self, listener=listener, site=observe.site_of(x, self.weight))

    def with_manual_axes(self, inputs: Any, axes: Axes) -> Self:
        x_axes, weight_axes = mesh_axes.may_differ(inputs), mesh_axes.may_differ(self.weight)
        return dataclasses.replace(self, placement=self.placement.with_manual_axes(axes, x_axes, weight_axes))

    def without_kernel(self, capability: Capability) -> str | None:
        return checks.without_kernel(self.recipe or UNQUANTIZED, capability)

    def for_target(self, target: Target) -> Self:
        return dataclasses.replace(self, reads_mn_major=target.reads_mn_major)

    def plan(self, request: PlanRequest) -> StagePlan:
        placement, plan = self.placement.over_explicit_axes(request, self.weight.sharding)
        arrays = {
            "weight": plan.rhs,
            "bias": plan.result[len(plan.result) - placement.dims.n :],
            # These two are the fields of `Bounds`.
            "lhs": tensors.broadcasting_spec(self.bounds.lhs, plan.lhs),
            "rhs": tensors.broadcasting_spec(self.bounds.rhs, plan.rhs),
        }
        return StagePlan(dataclasses.replace(self, placement=placement), plan.lhs, plan.result, arrays)

    def splittable(self, specs: Mapping[str, Spec], mesh: AbstractMesh) -> Self:
        return dataclasses.replace(self, weight=self.weight.splittable(specs["weight"], mesh))

    def partitions(self, specs: Mapping[str, Spec]) -> Self:
        return dataclasses.replace(super().partitions(specs), weight=self.weight.partitions(specs["weight"]))

    def on_shards(self, x: Tensor, local_axes: Axes) -> Self:
        fprop, dgrad, _ = self.gemms
        assert dgrad
        weight = self.weight
        if weight.master is not None and weight.codes is not None:
            is_usable = checks.spare_codes_suit(weight.codes, fprop.rhs, dgrad.rhs)
            weight = weight.with_codes_chosen() if is_usable else weight.without_spare_codes()
        checks.gathers_share_a_scale(self.placement.collectives, x, weight.tensor, self.bounds, local_axes)
        dtype = self._wire_dtype if self._sums_weight_gradient(x) else self.weight_gradient_dtype
        return dataclasses.replace(self, weight=weight, weight_gradient_dtype=dtype)

    def _sums_weight_gradient(self, x: Tensor) -> bool:
        """Whether devices add up parts of the weight's gradient. Over Auto axes a GEMM of codes finds out later."""
        mesh, wgrad = jax.sharding.get_abstract_mesh(), self.gemms.wgrad
        assert wgrad
        axes = mesh_axes.flatten(self.placement.collectives.gather_rhs)
        axes += tuple(axis for axis in mesh_axes.varying(x) if axis not in mesh_axes.varying(self.weight))
        if not wgrad.how.multiplies_codes:
            axes += mesh.auto_axes
        return mesh_axes.device_count(mesh, axes) > 1

    def without_reduction(self) -> tuple[Self, Callable[[Any], Any] | None]:
        if not self.placement.collectives.reduces:
            return super().without_reduction()
        return dataclasses.replace(self, bias=None), self._reduce_and_add_bias

    def _reduce_and_add_bias(self, y: jax.Array) -> jax.Array:
        """Left to JAX, the sum's gradient follows the convention of the caller's `check_vma`."""
        if axes := self.placement.collectives.sum:
            y = checkpoint_name(collectives.total(y, axes), self._checkpoint_name)
        if self.bias is None:
            return y
        axes = mesh_axes.varying(y)
        sink = mesh_axes.vary(self.bias.astype(self.weight_gradient_dtype), axes)
        return add_bias(y, straight_through(mesh_axes.vary(lax.stop_gradient(self.bias), axes), sink), y.dtype)

    @property
    def _checkpoint_name(self) -> str:
        """What a policy of `jax.checkpoint` knows the result by."""
        return checkpoint.BATCHED_PRODUCT if self.placement.dims.batch else checkpoint.PRODUCT

    # The two passes.

    def gradient_sinks(self) -> dict[str, jax.Array | None]:
        """Apart from the values, so that a weight is cast from float32 while its gradient crosses the wire in bf16."""
        sinks = {"weight": self.weight.gradient_sink, "bias": self.bias}
        typed = {name: None if x is None else x.astype(self.weight_gradient_dtype) for name, x in sinks.items()}
        return typed | {"amax_sink": self.amax_sink}

    @property
    def input_quantizer(self) -> Quantizer | None:
        return self.gemms.fprop.lhs.quantizer

    @property
    def casts_dy_plainly(self) -> bool:
        """Whether both backward GEMMs take dy in FP8, rounded to nearest, with one scale or with blocks along a row."""
        _, *backward = self.gemms
        quantizers = [gemm.lhs.quantizer if gemm and not gemm.how.reuse_codes else None for gemm in backward]
        return all(
            each is not None
            and isinstance(each.format, Float8)
            and each.rounding == "nearest"
            and not (each.scheme.is_per_row or each.scheme.is_2d)
            for each in quantizers
        )

    def _needed_gemms(self, needs: Needs) -> Gemms:
        fprop, dgrad, wgrad = self.gemms
        if needs.backward and self.listener is not None:
            return self.gemms  # A numerics report covers every cast.
        needs_wgrad = "weight" in needs.gradients
        # With only the bias or the history differentiated, dgrad's cast of dy serves them, and its GEMM is dead code.
        needs_dgrad = needs.input_gradient or (needs.backward and not needs_wgrad)
        return Gemms(fprop, dgrad if needs_dgrad else None, wgrad if needs_wgrad else None)

    def start(self, ctx: TraceContext, needs: Needs) -> Forward:
        """The forward pass has two halves here: this one needs only the weight, and `_forward` needs x too."""
        if needs.backward and self.history is not None and not needs.gradients & {"weight", "amax_sink"}:
            delayed.warn_of_standing_history()
        fprop, dgrad, _ = self._needed_gemms(needs)
        w = self._lazy(LazyTensor.of(self.weight.tensor), fprop.rhs, history.WEIGHT, self.bounds.rhs)
        if fprop.rhs.needs_amax_pass or (dgrad and dgrad.rhs.needs_amax_pass):
            w = ctx.with_amax(w)  # Now, so that every weight's amax can share the `pmax` of the chain's input.
        return functools.partial(self._forward, ctx, needs, w)

    def _lazy(self, x: LazyTensor, operand: Operand, history_row: int, bound: jax.Array | None) -> LazyTensor:
        amaxes = None if self.history is None else self.history[history_row]
        return x.with_dims(operand.layout.dims)._replace(history=amaxes, seeds=self.seeds, bound=bound)

    def _forward(self, ctx: TraceContext, needs: Needs, w: LazyTensor, x: LazyTensor) -> tuple[LazyTensor, _Residuals]:
        needed = self._needed_gemms(needs)
        x = self._lazy(x, needed.fprop.lhs, history.INPUT, self.bounds.lhs)
        y, x_saved, w_saved = gemms.forward(ctx, needed, x, w, self.bias)
        scatter, name = self.placement.collectives.scatter, self._checkpoint_name
        if isinstance(y, Product) and not any(scatter):
            result = LazyTensor.of(PendingProduct(ctx.target, y, name))
        else:
            result = LazyTensor.of(checkpoint_name(collectives.scatter(gemms.run(ctx, y), scatter), name))
        report = observe.start_report(ctx, needed, x, w, self.site) if self.listener and needs.backward else None
        dy_history = None if self.history is None else self.history[history.GRADIENT]
        return result, _Residuals(x_saved, w_saved, dy_history, self.seeds, report)

    def backward(
        self, ctx: TraceContext, needs: Needs, residuals: _Residuals, dy: LazyTensor
    ) -> tuple[LazyTensor | None, Gradients]:
        needed = self._needed_gemms(needs)
        dy = dy.with_dims(self.placement.layouts.dy.dims)._replace(history=residuals.dy_history, seeds=residuals.seeds)
        if self.listener and residuals.report:
            observe.finish_report(ctx, self.listener, self.recipe or UNQUANTIZED, needed, residuals.report, dy)
        bias_dtype = self.weight_gradient_dtype if "bias" in needs.gradients else None
        dx, dw, dbias, found = gemms.backward(ctx, needed, residuals.x, residuals.w, dy, bias_dtype)
        gradients = {"weight": dw, "bias": dbias}
        if "amax_sink" in needs.gradients:
            x_amax, w_amax = largest_amax(residuals.x.amax, *found["x"]), largest_amax(residuals.w.amax, *found["w"])
            gradients["amax_sink"] = reports.encode(jnp.stack([x_amax, w_amax, largest_amax(*found["dy"])]))
        if dx is None:
            return None, gradients
        return LazyTensor.of(PendingProduct(ctx.target, dx) if isinstance(dx, Product) else dx), gradients
