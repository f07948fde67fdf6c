"""Runs a chain on this device's shards, with one custom gradient for all its stages."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te._reverse_mode import is_differentiated, no_tangent, tangent
from pallas_te.kernels.target import Target
from pallas_te.numerics.modes import default_modes
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.numerics.tiling import is_aligned
from pallas_te.ops import first_order
from pallas_te.ops.product.stage import DenseStage
from pallas_te.ops.stages.base import Needs, Stage
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import auto, collectives
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes
from pallas_te.sharding.tensors import Tensor

type Stages = tuple[Stage, ...]


class Settings(NamedTuple):
    """What `backend` and `amax_axes` said. The backward pass is traced after those contexts have closed.

    Attributes:
      forward_target: What runs the forward pass.
      backward_target: What runs the backward pass.
      local_axes: Manual mesh axes along which devices hold different tensors, each with its own amax.
    """

    forward_target: Target
    backward_target: Target
    local_axes: Axes


class _Sinks(NamedTuple):
    """The arrays that receive the gradients of x and of each stage's parameters. Their values are never read."""

    x: Any
    stages: tuple[dict[str, Any], ...]


class _Call(NamedTuple):
    """All that is static about one call.

    Attributes:
      settings: The caller's.
      amax_axes: The manual axes that amaxes are reduced over.
      varying: For each stage, the manual axes that its output varies over.
    """

    settings: Settings
    amax_axes: Axes
    varying: tuple[Axes, ...]


@default_modes()
def run_on_shards(settings: Settings, x: Tensor, stages: Stages) -> Tensor:
    """Applies the stages of one chain."""
    stages = tuple(stage.on_shards(x, settings.local_axes) for stage in stages)
    token_shape = None
    if not isinstance(x, QuantizedTensor) and _can_fold_tokens(stages, x.shape):
        token_shape, stages = x.shape[:-1], tuple(map(_with_tokens_folded, stages))
        x = x.reshape(math.prod(token_shape), x.shape[-1])
    last, reduce = stages[-1].without_reduction()
    stages = (*stages[:-1], last)

    sinks = _Sinks(x.carrier if isinstance(x, QuantizedTensor) else x, tuple(s.gradient_sinks() for s in stages))
    x, stages = lax.stop_gradient(jax.tree.map(_without_carrier, (x, stages), is_leaf=_is_quantized))
    varying = tuple(mesh_axes.varying((x, stages[: index + 1])) for index in range(len(stages)))
    amax_axes = tuple(axis for axis in mesh_axes.may_differ((x, stages)) if axis not in settings.local_axes)
    y = reduce(_differentiable(_Call(settings, amax_axes, varying), x, stages, _as_varying(sinks, varying)))
    return y if token_shape is None else y.reshape(*token_shape, *y.shape[1:])


def _is_quantized(x: Any) -> bool:
    return isinstance(x, QuantizedTensor)


def _without_carrier(x: Tensor) -> Tensor:
    return dataclasses.replace(x, carrier=None) if isinstance(x, QuantizedTensor) else x


def _as_varying(sinks: _Sinks, varying: tuple[Axes, ...]) -> _Sinks:
    """Marks each gradient sink as varying over every mesh axis that its stage's inputs vary over.

    JAX transposes that mark into a `psum`, which all-reduces the gradients of replicated parameters.
    """
    return _Sinks(mesh_axes.vary(sinks.x, varying[0]), tuple(map(mesh_axes.vary, sinks.stages, varying)))


def _can_fold_tokens(stages: Stages, shape: tuple[int, ...]) -> bool:
    """Whether this is a sequence-parallel MLP that gives the same over one token dimension as over several.

    It scatters the tokens that it gathered, so their order in between does not matter, and XLA
    can gather or scatter along the first dimension without transposing.
    """
    products = [stage for stage in stages if isinstance(stage, DenseStage)]
    if len(products) < 2 or auto.is_active():
        return False
    first, last, m = products[0].placement, products[-1].placement, products[0].placement.dims.m
    gathered = first.collectives.gather_lhs[:m]
    if m < 2 or not any(gathered) or gathered != last.collectives.scatter[:m]:
        return False
    if any(product.recipe and product.recipe.is_stochastic for product in products):
        return False  # The order of the tokens decides their noise.
    recipe = products[0].recipe
    has_blocks = recipe is not None and any(quantizer.has_blocks for quantizer in recipe.quantizers)
    return not has_blocks or is_aligned(shape[:m], first.layouts.x.held[:m])  # It also decides which share a block.


def _with_tokens_folded(stage: Stage) -> Stage:
    if not isinstance(stage, DenseStage):
        return stage
    return dataclasses.replace(stage, placement=stage.placement.with_tokens_folded())


def _needs(stages: Stages, tangents: _Sinks | None = None) -> list[Needs]:
    """What each stage has to deliver, given the tangents of the sinks, or none if nothing is differentiated."""
    tangents = tangents or _Sinks(None, ({},) * len(stages))
    needs, input_gradient = [], is_differentiated(tangents.x)
    for index, named in enumerate(tangents.stages):
        gradients = frozenset(name for name in named if is_differentiated(named[name]))
        output_quantizer = stages[index + 1].input_quantizer if index + 1 < len(stages) else None
        needs.append(Needs(input_gradient, gradients, output_quantizer))
        input_gradient = needs[-1].backward
    return needs


def _differentiated(tangents: _Sinks, needs: list[Needs]) -> _Sinks:
    """Leaves out the tangents that are known to be zero."""
    stages = []
    for named, stage_needs in zip(tangents.stages, needs, strict=True):
        stages.append({name: named[name] for name in stage_needs.gradients})
    return _Sinks(tangents.x if needs[0].input_gradient else None, tuple(stages))


@default_modes()
def _forward(call: _Call, x: Tensor, stages: Stages, needs: list[Needs]) -> tuple[Tensor, list[Any]]:
    ctx = TraceContext(call.settings.forward_target, call.amax_axes)
    forwards = [stage.start(ctx, stage_needs) for stage, stage_needs in zip(stages, needs, strict=True)]
    tensor, residuals = LazyTensor.of(x), []
    for forward, stage_needs in zip(forwards, needs, strict=True):
        tensor, saved = forward(tensor)
        residuals.append(saved if stage_needs.backward else None)
    if tensor.quantized is None:
        return mesh_axes.vary(ctx.materialize(tensor, stages[-1].dtype), call.varying[-1]), residuals
    carrier = mesh_axes.vary(jnp.zeros(tensor.quantized.shape, tensor.quantized.dtype), call.varying[-1])
    return dataclasses.replace(tensor.quantized, carrier=carrier), residuals


@default_modes()
def _backward(call: _Call, stages: Stages, needs: list[Needs], residuals: list[Any], dy: jax.Array) -> _Sinks:
    ctx = TraceContext(call.settings.backward_target, call.amax_axes)
    tensor: LazyTensor | None = LazyTensor.of(dy)
    gradients: list[dict[str, Any]] = [{} for _ in stages]
    for index, stage in reversed(list(enumerate(stages))):
        assert tensor is not None
        tensor, found = stage.backward(ctx, needs[index], residuals[index], tensor)
        gradients[index] = {name: found[name] for name in needs[index].gradients}
        if not needs[index].input_gradient:
            return _Sinks(None, tuple(gradients))
        assert tensor is not None
        # Where only a stage's parameters are split, each device has a part of its input's gradient.
        if axes := tuple(axis for axis in call.varying[index] if axis not in call.varying[max(index - 1, 0)]):
            tensor = LazyTensor.of(collectives.total(ctx.materialize(tensor, stage.dtype), axes))
    assert tensor is not None
    return _Sinks(ctx.materialize(tensor, stages[0].dtype), tuple(gradients))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(call: _Call, x: Tensor, stages: Stages, sinks: _Sinks) -> Tensor:
    """The forward pass of inference. Under `jax.grad` this is traced too, but the rule below replaces it."""
    y, _ = _forward(call, x, stages, _needs(stages))
    return y


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _differentiable_jvp(call: _Call, primals: Any, tangents: Any) -> tuple[Tensor, Any]:
    """Runs the forward pass for just the gradients that are asked for, and says how to get those."""
    (x, stages, sinks), (_, _, sink_tangents) = primals, tangents
    needs = _needs(stages, sink_tangents)
    y, residuals = _forward(call, x, stages, needs)
    zeros = jax.tree.map(no_tangent, y)
    if not needs[-1].backward:
        return y, zeros
    witness = first_order.witness(sinks)  # Ties the results to the operands, so that a second derivative raises.
    wanted = _differentiated(sink_tangents, needs)
    # `pullback` outlives this trace, and so holds only shapes.
    abstract_stages, dtypes = jax.eval_shape(lambda: stages), jax.tree.map(lambda x: x.dtype, wanted)

    def pullback(saved: Any, dy: jax.Array) -> _Sinks:
        residuals, witness = saved
        gradients = _backward(call, abstract_stages, needs, residuals, lax.stop_gradient(dy))
        gradients = jax.tree.map(lambda gradient, dtype: gradient.astype(dtype), gradients, dtypes)
        return first_order.guarded(_as_varying(gradients, call.varying), (witness, dy))

    wide: Any = y.carrier if isinstance(y, QuantizedTensor) else y
    y_tangent = tangent(wide, wanted, (residuals, witness), pullback)
    wide = first_order.guarded(wide, witness)
    if isinstance(y, QuantizedTensor):
        return dataclasses.replace(y, carrier=wide), dataclasses.replace(zeros, carrier=y_tangent)
    return wide, y_tangent
