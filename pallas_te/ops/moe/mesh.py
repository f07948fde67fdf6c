"""Routes tokens through experts wherever the caller is: on one device, inside `shard_map`, or over a mesh.

Every axis that is not manual yet goes into one `shard_map`. There each device routes its own tokens.
"""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from pallas_te._modes import default_modes
from pallas_te.kernels.memory import resize
from pallas_te.kernels.target import Target
from pallas_te.numerics.formulas import Activation
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops import context
from pallas_te.ops.grouped import vjp
from pallas_te.ops.grouped.product import GroupedProduct, check_recipe
from pallas_te.ops.grouped.weights import GroupWeights
from pallas_te.ops.moe.dispatch import Dispatch
from pallas_te.ops.moe.experts import Experts, Inputs
from pallas_te.ops.moe.routing import MoEConfig, Routing, route
from pallas_te.ops.product import checks, observe
from pallas_te.ops.product.stage import UNQUANTIZED
from pallas_te.ops.weights.weight import Weight
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import nesting, tensors
from pallas_te.sharding.axes import Axes, Spec, partition


class Parameters(NamedTuple):
    """`router` is `(hidden, experts)`, `wi` `(experts, hidden, parts, intermediate)` and `wo` the way back."""

    router: Any
    selection_bias: Any
    wi: Any
    wo: Any


class Parallelism(NamedTuple):
    """Mesh axes by what they split.

    Attributes:
      experts: The experts, and the tokens.
      fsdp: The hidden dimension of each expert's weights, and the tokens.
      tokens: The manual axes that split the tokens of one call, whatever else they split.
    """

    experts: Axes
    fsdp: Axes
    tokens: Axes


class _Settings(NamedTuple):
    """What the layer and the contexts said. The backward pass is traced after those have closed."""

    config: MoEConfig
    activation: Activation
    recipe: Recipe | None
    dtype: np.dtype
    targets: tuple[Target, Target]
    listener: observe.Listener | None


@default_modes()
def routed_experts(
    x: jax.Array,
    is_real: jax.Array,
    parameters: Parameters,
    config: MoEConfig,
    activation: Activation,
    recipe: Recipe | None,
    dtype: np.dtype,
    named: Parallelism,
) -> tuple[jax.Array, Routing]:
    """Each token's gated sum of its experts' results. `is_real` has x's shape without the features."""
    check_recipe(recipe)
    mesh = mesh_axes.mesh_to_run_on((x, parameters))
    axes = _resolved(named, mesh, parameters.wi)
    _check_shapes(x, parameters, config, axes, mesh)
    wi, wo = (GroupWeights.of(f"expert_{name}_kernel", getattr(parameters, name), x, recipe) for name in ("wi", "wo"))
    uncovered = functools.partial(checks.without_kernel, recipe or UNQUANTIZED)
    targets = context.targets(nesting.all_manual(mesh), uncovered)
    settings = _Settings(config, activation, recipe, dtype, targets, observe.listener.value)
    return _over_mesh(settings, mesh, axes, x, is_real, parameters._replace(wi=wi, wo=wo))


def _resolved(named: Parallelism, mesh: AbstractMesh, wi: Weight) -> Parallelism:
    """Explicit axes that the layer does not name are read from the weights' type. Frozen weights are gathered whole."""
    if mesh.empty:
        if named.experts:
            warnings.warn(
                f"expert_axes names {named.experts}, but no mesh is in force, so each device runs every expert. "
                "Call the layer under jax.set_mesh.",
                stacklevel=2,
            )
        return Parallelism((), (), ())
    if unknown := [axis for axis in named.experts + named.fsdp if axis not in mesh.axis_names]:
        raise ValueError(f"The layer is to be split over mesh axis {unknown[0]!r}, but the mesh has {mesh.axis_names}.")
    stored_experts, stored_hidden, *_ = wi.sharding
    experts = named.experts or stored_experts
    fsdp = tuple(axis for axis in named.fsdp or stored_hidden if axis not in experts)
    for name, axes in (("expert_axes", experts), ("fsdp_axes", fsdp)):
        if len({axis in mesh.manual_axes for axis in axes}) > 1:
            raise ValueError(f"{name} {axes} must all be axes of the enclosing shard_map, or none of them.")
    if wi.frozen is not None:
        fsdp = tuple(axis for axis in fsdp if axis in mesh.manual_axes)
    return Parallelism(experts, fsdp, named.tokens)


def _check_shapes(x: jax.Array, parameters: Parameters, config: MoEConfig, axes: Parallelism, mesh: Any) -> None:
    hidden, router = x.shape[-1], parameters.router
    if router.shape != (hidden, config.num_experts):
        raise ValueError(
            f"With {hidden} features in x and {config.num_experts} experts, the router must have shape "
            f"{hidden, config.num_experts}, got {router.shape}."
        )
    whole = config.num_experts, hidden
    mesh_axes.check_divides("the experts' kernels", whole, (axes.experts, axes.fsdp), mesh)
    manual = [tuple(axis for axis in split if axis in mesh.manual_axes) for split in (axes.experts, axes.fsdp)]
    experts, inputs = (size // mesh_axes.device_count(mesh, split) for size, split in zip(whole, manual, strict=True))
    wi, wo = parameters.wi.shape, parameters.wo.shape
    if len(wi) != 4 or wi[:2] != (experts, inputs) or wo != (experts, wi[3], inputs):
        raise ValueError(
            f"Here the experts' kernels must have shapes ({experts}, {inputs}, parts, intermediate) and ({experts}, "
            f"intermediate, {inputs}), got {wi} and {wo}. Inside shard_map, expert_axes must split their first "
            "dimension, and the call's fsdp_axes their hidden one."
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _over_mesh(
    settings: _Settings, mesh: AbstractMesh, axes: Parallelism, x: jax.Array, is_real: jax.Array, parameters: Parameters
) -> tuple[jax.Array, Routing]:
    if not (mapped_axes := nesting.axes_to_map(mesh)):
        return _on_shards(settings, axes, x, is_real, parameters)
    tokens = _token_spec(x, mesh, mapped_axes)
    experts, fsdp = (tuple(axis for axis in split if axis in mapped_axes) for split in (axes.experts, axes.fsdp))
    wi, wo = parameters.wi.partitions(experts, (fsdp, ())), parameters.wo.partitions(experts, ((), fsdp))
    specs = partition((*tokens, ())), partition(tokens), Parameters(jax.P(), jax.P(), wi, wo)
    local = functools.partial(_on_shards, settings, axes._replace(tokens=axes.tokens + mesh_axes.flatten(tokens)))
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = nesting.shard_map(local, specs, (specs[0], jax.P()), mapped_axes)
        y, routing = mapped(*nesting.placed((x, is_real, parameters), specs))
        return jax.reshard(y, partition(tensors.spec_of(x))) if mesh.explicit_axes else y, routing


def _token_spec(x: jax.Array, mesh: AbstractMesh, mapped_axes: Axes) -> Spec:
    """Explicit axes stay where x has them. Each Auto axis goes on the first dimension that it divides."""
    spec = list(tensors.spec_of(x)[:-1])
    for axis in (axis for axis in mapped_axes if axis in mesh.auto_axes):
        fitting = (
            dim for dim, axes in enumerate(spec) if x.shape[dim] % mesh_axes.device_count(mesh, (*axes, axis)) == 0
        )
        if (dim := next(fitting, None)) is not None:
            spec[dim] += (axis,)
    return tuple(spec)


def _on_shards(
    settings: _Settings, axes: Parallelism, x: jax.Array, is_real: jax.Array, parameters: Parameters
) -> tuple[jax.Array, Routing]:
    """If devices that share experts or gather weights are known to have the same tokens, each takes a part."""
    shape, count = x.shape, math.prod(x.shape[:-1])
    x, is_real = x.reshape(count, shape[-1]), is_real.ravel()
    spare = tuple(axis for axis in axes.experts + axes.fsdp if axis not in mesh_axes.may_differ(x))
    share = max(-(-count // lax.axis_size(spare)), 1)

    def own_part(array: jax.Array) -> jax.Array:
        array = resize(array, (share * lax.axis_size(spare), *array.shape[1:]))
        return lax.dynamic_slice_in_dim(array, lax.axis_index(spare) * share, share) if spare else array

    y, routing = _run(settings, axes._replace(tokens=axes.tokens + spare), own_part(x), own_part(is_real), parameters)
    if spare:
        y = lax.all_gather(y, spare, tiled=True, to="invarying")
    return y[:count].reshape(shape), routing


def _run(
    settings: _Settings, axes: Parallelism, x: jax.Array, is_real: jax.Array, parameters: Parameters
) -> tuple[jax.Array, Routing]:
    config, (forward_target, backward_target) = settings.config, settings.targets
    router, bias, wi, wo = parameters
    choices, routing = route(config, x, router, bias, is_real, axes.tokens)
    has_four_bits = (settings.recipe or UNQUANTIZED).has_two_level_scales
    dispatch = Dispatch.plan(config, choices.experts, axes.experts, forward_target.chip, has_four_bits)
    varying = mesh_axes.varying((x, choices, dispatch, wi, wo))
    up, down = (
        GroupedProduct.of(settings.recipe, weights, settings.dtype, varying, gather, axes.fsdp, settings.listener)
        for weights, gather in ((wi, (axes.fsdp, ())), (wo, ((), axes.fsdp)))
    )
    amax_axes = tuple(axis for axis in axes.tokens if axis not in axes.experts)
    experts = Experts(
        up, settings.activation, down, forward_target, backward_target, settings.dtype, x.dtype, amax_axes, varying
    )
    sinks = Inputs(x, choices.gates, wi.gradient_sinks(up.gradient_dtype), wo.gradient_sinks(down.gradient_dtype))
    return vjp.run(experts, (Inputs(x, choices.gates, wi, wo), dispatch), sinks, varying), routing
