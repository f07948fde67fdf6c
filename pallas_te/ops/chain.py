"""A chain of stages with one custom gradient, on this device's shards. Every op is one."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_te.kernels.matmul import add_bias
from pallas_te.kernels.target import Target
from pallas_te.numerics.microscaling import E8M0
from pallas_te.numerics.modes import default_modes
from pallas_te.numerics.tensor import QuantizedTensor, straight_through
from pallas_te.numerics.tiling import is_aligned
from pallas_te.ops import delayed, first_order, precast
from pallas_te.ops.product import DenseStage
from pallas_te.ops.sources import Pass, Source
from pallas_te.ops.stages import CastStage, Parameters, Stage
from pallas_te.sharding import auto, collectives
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes, Spec

type Tensor = jax.Array | QuantizedTensor


@dataclasses.dataclass(frozen=True)
class Chain:
    """Everything static about one call.

    A backward pass is traced after `backend` and `autocast` have closed, so it reads this instead.

    Attributes:
      stages: What to compute.
      targets: What runs the forward and the backward pass.
      local_axes: Manual mesh axes along which devices hold different tensors, each with its own amax.
    """

    stages: tuple[Stage, ...]
    targets: tuple[Target, Target]
    local_axes: Axes = ()


@default_modes()
def run_on_shards(chain: Chain, x: Tensor, parameters: tuple[Parameters, ...]) -> Tensor:
    """Runs `chain`, with one dictionary of parameters a stage."""
    parameters = tuple(map(precast.with_kernel_chosen, chain.stages, parameters))
    _check_gathers_share_a_scale(chain, x, parameters)
    if not isinstance(x, QuantizedTensor) and (folded := _with_tokens_folded(chain, x.shape)) is not None:
        y: Any = run_on_shards(folded, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), parameters)
        return y.reshape(*x.shape[:-1], *y.shape[1:])
    last, late_bias = chain.stages[-1], None
    sum_axes: Axes = ()
    if isinstance(last, DenseStage) and last.collectives.reduces:
        # Left to JAX, the sum's gradient follows the convention of the caller's `check_vma`.
        sum_axes, late_bias = last.collectives.sum, parameters[-1].get("bias")
        chain = dataclasses.replace(chain, stages=(*chain.stages[:-1], dataclasses.replace(last, has_bias=False)))
        parameters = (*parameters[:-1], {name: value for name, value in parameters[-1].items() if name != "bias"})

    values = lax.stop_gradient(jax.tree.map(_without_carrier, (x, parameters), is_leaf=_is_quantized))
    # A stage's output varies over the axes of all that went into it. Typing its carriers so is what
    # sums the gradients of replicated operands.
    varying = tuple(mesh_axes.varying((values[0], values[1][: index + 1])) for index in range(len(chain.stages)))
    carriers = _typed(_carriers(chain, x, parameters), varying)
    if any("inbox" in named for named in parameters):
        carriers = delayed.watched(carriers)
    amax_axes = tuple(axis for axis in mesh_axes.may_differ(values) if axis not in chain.local_axes)
    types = tuple(jax.ShapeDtypeStruct((), leaf.dtype) for leaf in jax.tree.leaves(carriers))
    y = _differentiable(_Call(chain, amax_axes, varying, jax.tree.structure(carriers), types), values, carriers)
    if isinstance(y, QuantizedTensor):
        return _scales_viewed(y, jnp.uint8, E8M0)
    if sum_axes and isinstance(last, DenseStage):
        y = checkpoint_name(collectives.total(y, sum_axes), last.checkpoint_name)
    if late_bias is not None and isinstance(last, DenseStage):
        carrier = mesh_axes.vary(late_bias.astype(last.kernel_gradient_dtype), mesh_axes.varying(y))
        late_bias = straight_through(mesh_axes.vary(lax.stop_gradient(late_bias), mesh_axes.varying(y)), carrier)
    return add_bias(y, late_bias, y.dtype)


def _with_tokens_folded(chain: Chain, shape: tuple[int, ...]) -> Chain | None:
    """A sequence-parallel MLP over one token dimension instead of several, where that is the same thing.

    It scatters the tokens that it gathered, so their order in between does not matter, and XLA
    can gather or scatter along the first dimension without transposing.
    """
    products = [stage for stage in chain.stages if isinstance(stage, DenseStage)]
    if len(products) < 2 or (m := products[0].groups.m) < 2 or auto.is_active():
        return None
    tokens = products[0].collectives.gather_lhs[:m]
    if not any(tokens) or tokens != products[-1].collectives.scatter[:m]:
        return None
    if any(stage.recipe.is_stochastic for stage in products):
        return None  # The order of the tokens decides their noise.
    held = products[0].operands[0].held[:m]
    if not is_aligned(shape[:m], held) and any(quantizer.has_blocks for quantizer in products[0].recipe.quantizers):
        return None  # The order of the tokens decides which share a block.

    def merged(spec: Spec) -> Spec:
        return mesh_axes.flatten(spec[:m]), *spec[m:]

    def fold(stage: DenseStage) -> DenseStage:
        moves = stage.collectives
        moves = dataclasses.replace(moves, gather_lhs=merged(moves.gather_lhs), scatter=merged(moves.scatter))
        return dataclasses.replace(
            stage, groups=stage.groups._replace(m=1), collectives=moves, split=merged(stage.split)
        )

    return dataclasses.replace(chain, stages=tuple(fold(s) if isinstance(s, DenseStage) else s for s in chain.stages))


def _check_gathers_share_a_scale(chain: Chain, x: Tensor, parameters: tuple[Parameters, ...]) -> None:
    """Gathered codes are read with one device's scale, so all their shards must have that scale."""
    for stage, named in zip(chain.stages, parameters, strict=True):
        if not isinstance(stage, DenseStage):
            continue
        moves = stage.collectives
        scales = _one_scale(x, named.get("lhs_bound")), _one_scale(named["kernel"], named.get("rhs_bound")), None
        for scale, spec in zip(scales, (moves.gather_lhs, moves.gather_rhs, moves.scatter), strict=True):
            own = mesh_axes.varying(scale)
            if apart := tuple(axis for axis in mesh_axes.flatten(spec) if axis in chain.local_axes + own):
                raise ValueError(
                    f"A tensor is gathered over mesh axes {apart}, so its shards need one scale. "
                    "Add them to amax_axes, here and wherever an operand was quantized."
                )


def _one_scale(x: Tensor, bound: jax.Array | None) -> jax.Array | None:
    """What sets the scale of a whole operand, if that was settled before the product."""
    if isinstance(x, QuantizedTensor):
        return x.scale_inv if x.tiling is None else None
    return None if bound is None or bound.ndim else bound


def _is_quantized(x: Any) -> bool:
    return isinstance(x, QuantizedTensor)


def _scales_viewed(x: QuantizedTensor, old: Any, new: Any) -> QuantizedTensor:
    """MX scales leave the custom gradient as bytes. E8M0 has no zero, so JAX would give them a NaN for a cotangent."""
    scales = {"scale_inv": x.scale_inv, "transposed_scale_inv": x.transposed_scale_inv}
    viewed: Any = jax.tree.map(lambda s: lax.bitcast_convert_type(s, new) if s.dtype == old else s, scales)
    return dataclasses.replace(x, **viewed)


def _without_carrier(x: Tensor) -> Tensor:
    return dataclasses.replace(x, carrier=None) if isinstance(x, QuantizedTensor) else x


def _carriers(chain: Chain, x: Tensor, parameters: tuple[Parameters, ...]) -> Any:
    """Arrays that receive the operands' gradients and are never read.

    Keeping them apart lets a weight be cast from float32 while its gradient crosses the wire in bf16.
    """

    def carrier(tensor: Tensor, dtype: Any = None) -> jax.Array | None:
        array = tensor.carrier if isinstance(tensor, QuantizedTensor) else tensor
        return array if array is None or dtype is None else array.astype(dtype)

    def of_stage(stage: Stage, named: Parameters) -> Parameters:
        if not isinstance(stage, DenseStage):
            return {} if isinstance(stage, CastStage) else named
        dtypes = {"kernel": stage.kernel_gradient_dtype, "bias": stage.kernel_gradient_dtype, "inbox": None}
        return {name: carrier(named[name], dtype) for name, dtype in dtypes.items() if name in named}

    return carrier(x), tuple(map(of_stage, chain.stages, parameters))


def _typed(operands: Any, varying: tuple[Axes, ...]) -> Any:
    x, parameters = operands
    return mesh_axes.vary(x, varying[0]), tuple(map(mesh_axes.vary, parameters, varying))


@dataclasses.dataclass(frozen=True)
class _Call:
    chain: Chain
    amax_axes: Axes
    varying: tuple[Axes, ...]
    carrier_structure: Any
    carrier_types: tuple[jax.ShapeDtypeStruct, ...]


@default_modes()
def _forward(call: _Call, values: Any, *, saves: bool) -> tuple[Tensor, list[Any]]:
    stages, (x, parameters) = call.chain.stages, values
    run = Pass(call.chain.targets[0], call.amax_axes, saves=saves)
    started = [stage.start(run, named) for stage, named in zip(stages, parameters, strict=True)]
    source, saved = Source.of(x), []
    for index, stage in enumerate(stages):
        feeds = stages[index + 1].input_quantizer if index + 1 < len(stages) else None
        source, residual = stage.forward(run, source, started[index], feeds)
        saved.append(residual)
    if isinstance(tensor := source.value, QuantizedTensor):
        carrier = mesh_axes.vary(jnp.zeros(tensor.shape, tensor.dtype), call.varying[-1])
        return _scales_viewed(dataclasses.replace(tensor, carrier=carrier), E8M0, jnp.uint8), saved
    return mesh_axes.vary(run.wide(source, stages[-1].dtype), call.varying[-1]), saved


@default_modes()
def _backward(call: _Call, saved: list[Any], dy: jax.Array) -> Any:
    stages, run = call.chain.stages, Pass(call.chain.targets[1], call.amax_axes)
    source, gradients = Source.of(dy), []
    for index, stage in reversed(list(enumerate(stages))):
        source, named = stage.backward(run, saved[index], source)
        gradients.append(named)
        # Where only a stage's parameters are split, each device has a part of its input's gradient.
        if parts := tuple(axis for axis in call.varying[index] if axis not in call.varying[max(index - 1, 0)]):
            source = Source.of(collectives.total(run.wide(source, stage.dtype), parts))
    cotangents = jax.tree.map(
        lambda like, gradient: None if like is None else gradient.astype(like.dtype),
        call.carrier_structure.unflatten(call.carrier_types),
        (run.wide(source, stages[0].dtype), tuple(gradients[::-1])),
        is_leaf=lambda like: like is None,
    )
    return _typed(cotangents, call.varying)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: _Call, values: Any, carriers: Any) -> Tensor:
    return _forward(call, values, saves=False)[0]


def _forward_rule(call: _Call, values: Any, carriers: Any) -> tuple[Tensor, Any]:
    (y, saved), witness = _forward(call, values, saves=True), first_order.witness(carriers)
    if isinstance(y, QuantizedTensor):
        return dataclasses.replace(y, carrier=first_order.guarded(y.carrier, witness)), (saved, witness)
    return first_order.guarded(y, witness), (saved, witness)


def _backward_rule(call: _Call, residuals: Any, cotangent: Any) -> tuple[None, Any]:
    (saved, witness), dy = residuals, getattr(cotangent, "carrier", cotangent)
    return None, first_order.guarded(_backward(call, saved, lax.stop_gradient(dy)), (witness, dy))


_differentiable.defvjp(_forward_rule, _backward_rule)
