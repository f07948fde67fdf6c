"""Runs a chain on this device's shards, with one custom gradient for all its stages."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from pallas_te._modes import default_modes
from pallas_te._reverse_mode import selective_vjp
from pallas_te.kernels.target import Target
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.numerics.tiling import is_aligned
from pallas_te.ops import first_order
from pallas_te.ops.attention.rotary import Rotary
from pallas_te.ops.chain.ends import Ends
from pallas_te.ops.product.stage import DenseStage
from pallas_te.ops.stages.base import Needs, Stage
from pallas_te.ops.stages.elementwise import NormStage
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.ops.stages.pending import computed
from pallas_te.sharding import auto, collectives, untouched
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


class _Results(NamedTuple):
    """What is differentiated: the chain's result and, if it gives that back, its input."""

    y: Any
    x: Any


class _Call(NamedTuple):
    """All that is static about one call.

    Attributes:
      settings: The caller's.
      amax_axes: The manual axes that amaxes are reduced over.
      varying: For each stage, the manual axes that its output varies over.
      returns_input: Whether x is a second result.
    """

    settings: Settings
    amax_axes: Axes
    varying: tuple[Axes, ...]
    returns_input: bool


@default_modes()
def run_on_shards(settings: Settings, x: Tensor, stages: Stages, ends: Ends) -> tuple[Any, Any]:
    """Applies the stages of one chain. The second result is x, if `ends` asks for that."""
    stages = tuple(stage.on_shards(x, settings.local_axes) for stage in stages)
    token_shape = None
    if not isinstance(x, QuantizedTensor) and _can_fold_tokens(stages, x.shape):
        token_shape, stages = x.shape[:-1], tuple(map(_with_tokens_folded, stages))
        x = x.reshape(math.prod(token_shape), x.shape[-1])
    last, reduce = stages[-1].without_reduction()
    stages = (*stages[:-1], last)

    sinks = _Sinks(x.carrier if isinstance(x, QuantizedTensor) else x, tuple(s.gradient_sinks() for s in stages))
    x, stages = jax.tree.map(_without_carrier, (x, stages), is_leaf=_is_quantized)
    x, stages = untouched.but_codes(lax.stop_gradient, (x, stages))
    varying = [mesh_axes.varying((x, stages[: index + 1])) for index in range(len(stages))]
    # Ends that vary over more axes than the product would make its gradient vary too.
    inner, outer = ends.divided(is_inside=reduce is None and mesh_axes.varying((x, stages, ends)) == varying[-1])
    amax_axes = tuple(axis for axis in mesh_axes.may_differ((x, stages)) if axis not in settings.local_axes)
    call = _Call(settings, amax_axes, tuple(varying), ends.returns_input and varying[0] == mesh_axes.varying(x))
    differentiable = selective_vjp(functools.partial(_inference, call), functools.partial(_training, call))
    (y, returned), codes = differentiable(x, stages, inner, _as_varying(sinks, call.varying))
    if ends.returns_input:
        returned = returned if call.returns_input else sinks.x
        returned = returned if token_shape is None else returned.reshape(*token_shape, x.shape[-1])
    if codes is not None:
        return dataclasses.replace(codes, carrier=y), returned
    y = y if reduce is None else reduce(y)
    y = y if token_shape is None else y.reshape(*token_shape, *y.shape[1:])
    return outer.finish(y), returned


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


def _needs(stages: Stages, wanted: _Sinks) -> list[Needs]:
    """What each stage has to deliver, given which sinks are differentiated."""
    needs, input_gradient = [], bool(wanted.x)
    for index, sinks in enumerate(wanted.stages):
        gradients = frozenset(name for name, is_wanted in sinks.items() if is_wanted)
        output_quantizer = stages[index + 1].input_quantizer if index + 1 < len(stages) else None
        needs.append(Needs(input_gradient, gradients, output_quantizer))
        input_gradient = needs[-1].backward
    return needs


def _inference(
    call: _Call, x: Tensor, stages: Stages, ends: Ends, sinks: _Sinks
) -> tuple[_Results, QuantizedTensor | None]:
    """The forward pass with nothing differentiated. Under `jax.grad` this is traced too, but `_training` runs."""
    results, codes, _ = _forward(call, x, stages, ends, _needs(stages, jax.tree.map(lambda _: False, sinks)))
    return results, codes


def _training(
    call: _Call, wanted: Any, x: Tensor, stages: Stages, ends: Ends, sinks: _Sinks
) -> tuple[_Results, QuantizedTensor | None, Partial]:
    """The forward pass for just the gradients that are asked for, and the pullback that computes those."""
    *_, wanted_sinks = wanted
    needs = _needs(stages, wanted_sinks)
    results, codes, saved = _forward(call, x, stages, ends, needs)
    witness = first_order.witness(sinks)  # Ties the results to the operands, so that a second derivative raises.
    # `pullback` outlives this trace, and so holds only shapes.
    abstract_stages, abstract_sinks = jax.eval_shape(lambda: (stages, sinks))

    def pullback(
        saved: list[Any], rotary: Any, witness: jax.Array, cotangents: _Results
    ) -> tuple[None, None, None, _Sinks | None]:
        if not needs[-1].backward:
            return None, None, None, None
        gradients = _backward(call, abstract_stages, needs, saved, rotary, lax.stop_gradient(cotangents))
        gradients = _as_varying(_like_sinks(gradients, abstract_sinks), call.varying)
        return None, None, None, first_order.guarded(gradients, (witness, cotangents))

    return first_order.guarded(results, witness), codes, Partial(pullback, saved, ends.rotary, witness)


def _like_sinks(gradients: _Sinks, sinks: _Sinks) -> _Sinks:
    """Gives each gradient its sink's dtype, and each sink without a gradient `None`."""

    def typed(gradient: Any, sink: Any) -> Any:
        return None if gradient is None else gradient.astype(sink.dtype)

    stages = []
    for found, stage_sinks in zip(gradients.stages, sinks.stages, strict=True):
        stages.append({name: typed(found.get(name), sink) for name, sink in stage_sinks.items()})
    return _Sinks(typed(gradients.x, sinks.x), tuple(stages))


@default_modes()
def _forward(
    call: _Call, x: Tensor, stages: Stages, ends: Ends, needs: list[Needs]
) -> tuple[_Results, QuantizedTensor | None, list[Any]]:
    """Returns the result and the residuals. If the chain ends in a cast, the array is only a sink for those codes."""
    ctx = TraceContext(call.settings.forward_target, call.amax_axes)
    forwards = [stage.start(ctx, stage_needs) for stage, stage_needs in zip(stages, needs, strict=True)]
    tensor, residuals = LazyTensor.of(x), []
    for forward, stage_needs in zip(forwards, needs, strict=True):
        tensor, saved = forward(tensor)
        residuals.append(saved if stage_needs.backward else None)
    codes = tensor.quantized
    y: Any
    if codes is not None:
        y = jnp.zeros(codes.shape, codes.dtype)
    elif ends.residual is not None:
        y = ctx.add(tensor, ends.residual)
    else:
        y = ends.finish(ctx.materialize(tensor, stages[-1].dtype))
    return _Results(mesh_axes.vary(y, call.varying[-1]), x if call.returns_input else None), codes, computed(residuals)


@default_modes()
def _backward(
    call: _Call, stages: Stages, needs: list[Needs], residuals: list[Any], rotary: Rotary | None, cotangents: _Results
) -> _Sinks:
    ctx = TraceContext(call.settings.backward_target, call.amax_axes)
    tensor: LazyTensor | None = (
        LazyTensor.of(cotangents.y) if rotary is None else LazyTensor(rotary.gradient(cotangents.y))
    )
    gradients: list[dict[str, Any]] = [{} for _ in stages]
    for index, stage in reversed(list(enumerate(stages))):
        assert tensor is not None
        if index == 0 and call.returns_input:
            assert isinstance(stage, NormStage)
            tensor, found = stage.backward_and_add(ctx, residuals[index], tensor, cotangents.x)
        else:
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
