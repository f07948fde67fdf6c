"""Runs a chain wherever its caller is: on one device, inside `shard_map`, or over a mesh.

Manual axes are the caller's business, and Auto ones are left to `sharding.auto`, kernel by kernel.
Explicit axes show in the operands' types, so here the whole chain goes into a `shard_map`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from pallas_te.kernels.devices import Capability
from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.numerics.tensor import CastWeight, QuantizedTensor
from pallas_te.ops import context, observe, precast, splits
from pallas_te.ops.bounds import Bounds
from pallas_te.ops.chain import Chain, Tensor, run_on_shards
from pallas_te.ops.precast import partition, partitions
from pallas_te.ops.product import DenseStage
from pallas_te.ops.stages import ActivationStage, CastStage, GradientCastStage, NormStage, Parameters, Stage
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import nesting, planning
from pallas_te.sharding.axes import AxesLike, Spec

type OutSharding = jax.P | NamedSharding | None


def run(
    steps: Sequence[tuple[Stage, Parameters]], x: Tensor, *, amax_axes: AxesLike = None, out_spec: Spec | None = None
) -> Any:
    """Applies each stage, with its parameters, in turn. Parameters that are `None` are left out."""
    steps = _observed(steps, x)
    stages = tuple(stage for stage, _ in steps)
    parameters = tuple({name: value for name, value in named.items() if value is not None} for _, named in steps)
    mesh = mesh_axes.mesh_of((x, parameters))
    if mesh.explicit_axes and mesh.auto_axes and jax.sharding.get_abstract_mesh().empty:
        raise ValueError("On a mesh with both Explicit and Auto axes, call pallas_te under jax.set_mesh.")
    shared = mesh.manual_axes if amax_axes is None else mesh_axes.manual_axes("amax_axes", amax_axes)
    stages = splits.with_manual_splits(stages, x, parameters, shared)
    targets = context.targets(mesh, functools.partial(_without_kernel, stages))
    stages = tuple(stage.for_target(targets[0]) for stage in stages)
    chain = Chain(stages, targets, tuple(axis for axis in mesh.manual_axes if axis not in shared))
    y = _run(chain, mesh, out_spec, x, parameters)
    if isinstance(y, QuantizedTensor) and not isinstance(y.carrier, jax.core.Tracer):
        return dataclasses.replace(y, carrier=None)  # Nothing can differentiate it any more.
    return y


def _without_kernel(stages: Sequence[Stage], capability: Capability) -> str | None:
    return next(filter(None, (stage.without_kernel(capability) for stage in stages)), None)


def run_product(stage: Stage, parameters: Parameters, x: Tensor, bounds: Bounds, **options: Any) -> jax.Array:
    """`run` for one product, which may be given bounds."""
    assert isinstance(stage, DenseStage)
    return bounds.product(lambda stage, parameters, x: run([(stage, parameters)], x, **options), stage, parameters, x)


def _observed(steps: Sequence[tuple[Stage, Parameters]], x: Tensor) -> list[tuple[Stage, Parameters]]:
    """While a numerics report is made, has each quantized product tell it."""
    listener = observe.listener.value
    return [
        (dataclasses.replace(stage, listener=listener), named | {"site": observe.site_of(x, named["kernel"])})
        if listener is not None and isinstance(stage, DenseStage) and stage.recipe.quantizers
        else (stage, named)
        for stage, named in steps
    ]


def out_spec(out_sharding: OutSharding, ndim: int, operands: Any) -> Spec | None:
    """Checks an `out_sharding` argument for a result of rank `ndim`."""
    if out_sharding is None:
        return None
    given = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    if not isinstance(given, jax.P):
        raise ValueError(f"out_sharding must be a PartitionSpec or a NamedSharding, got {out_sharding!r}.")
    if given.unreduced or given.reduced or len(given) > ndim:
        raise ValueError(f"out_sharding must have at most {ndim} entries and no unreduced axes, got {given}.")
    spec, available = mesh_axes.as_spec(given, ndim), mesh_axes.mesh_of(operands).explicit_axes
    for axis in mesh_axes.flatten(spec):
        if axis not in available:
            raise ValueError(f"out_sharding names mesh axis {axis!r}, but the mesh's Explicit axes are {available}.")
    return spec


def spec_of(x: Tensor | CastWeight | FrozenWeight) -> Spec:
    """How Explicit mesh axes split `x`."""
    if isinstance(x, FrozenWeight):
        return x.layout.original(spec_of(x.codes))
    spec = jax.typeof(jax.tree.leaves(x)[0]).sharding.spec
    if spec.reduced or spec.unreduced:
        raise ValueError(
            f"The operand of shape {x.shape} is sharded as {spec}. Reshard it without reduced or unreduced axes."
        )
    return mesh_axes.as_spec(spec, x.ndim)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    chain: Chain, mesh: AbstractMesh, wanted: Spec | None, x: Tensor, parameters: tuple[Parameters, ...]
) -> Tensor:
    if not mesh.explicit_axes:
        return run_on_shards(chain, x, parameters)
    stages, x_spec, parameter_specs, y_spec = _plan(chain.stages, x, parameters, wanted, mesh)
    x = precast.splittable(x, x_spec, mesh)
    parameters = tuple(
        {name: precast.splittable(value, specs.get(name, ()), mesh) for name, value in named.items()}
        for named, specs in zip(parameters, parameter_specs, strict=True)
    )
    in_specs = (
        partitions(x, x_spec),
        tuple(
            {name: partitions(value, specs.get(name, ())) for name, value in named.items()}
            for named, specs in zip(parameters, parameter_specs, strict=True)
        ),
    )
    last, shape = stages[-1], _result_shape(stages, x, parameters)
    mesh_axes.check_divides("the result", shape, y_spec if wanted is None else wanted, mesh)
    out_specs: Any = partition(y_spec)
    if isinstance(last, CastStage) and not isinstance(last, GradientCastStage):
        optional = ("transposed",) * last.transposed + ("transposed_scale_inv",) * (
            last.transposed and bool(last.tiling)
        )
        array = jax.ShapeDtypeStruct(shape, last.dtype)
        out_specs = partitions(last.tensor(**dict.fromkeys(("data", "scale_inv", "carrier", *optional), array)), y_spec)
    with jax.sharding.use_abstract_mesh(mesh):
        local = functools.partial(_run_on_explicit_shards, dataclasses.replace(chain, stages=stages))
        y = nesting.shard_map(local, in_specs, out_specs, mesh.explicit_axes)(*jax.reshard((x, parameters), in_specs))
        return y if wanted is None else jax.reshard(y, partition(wanted))


def _run_on_explicit_shards(chain: Chain, x: Tensor, parameters: tuple[Parameters, ...]) -> Tensor:
    if mapped_over := jax.sharding.get_abstract_mesh().explicit_axes:
        raise ValueError(
            f"pallas_te cannot be vmapped over a dimension that Explicit mesh axes {mapped_over} split. "
            "Pass the whole batch instead, or put the vmap inside a shard_map."
        )
    return run_on_shards(chain, x, parameters)


def _result_shape(stages: tuple[Stage, ...], x: Tensor, parameters: tuple[Parameters, ...]) -> tuple[int, ...]:
    shape = x.shape
    for stage, named in zip(stages, parameters, strict=True):
        if isinstance(stage, DenseStage):
            lhs, rhs, result = stage.groups.names()
            sizes = dict(zip(lhs + rhs, shape + named["kernel"].shape, strict=True))
            shape = tuple(sizes[name] for name in result)
        elif isinstance(stage, ActivationStage):
            shape = shape[:-2] + shape[-1:]
    return shape


def _plan(
    stages: tuple[Stage, ...], x: Tensor, parameters: tuple[Parameters, ...], wanted: Spec | None, mesh: AbstractMesh
) -> tuple[tuple[Stage, ...], Spec, list[dict[str, Spec]], Spec]:
    """Returns the stages with their collectives, and the shardings of x, the parameters and the result."""
    planned = list(stages)
    specs: list[dict[str, Spec]] = [dict.fromkeys(named, ()) for named in parameters]
    x_spec = spec = spec_of(x)
    products = [index for index, stage in enumerate(stages) if isinstance(stage, DenseStage)]
    shape = _result_shape(stages, x, parameters)
    if len(products) > 1 and wanted is None:  # An MLP's output joins the stream that its input came from.
        wanted = x_spec if shape == x.shape else x_spec[:-1] + ((),) * (len(shape) - x.ndim + 1)
    for index, stage in enumerate(stages):
        if isinstance(stage, ActivationStage):
            spec = spec[:-2] + spec[-1:]
            x_spec = x_spec if index else spec
        elif isinstance(stage, DenseStage):
            is_first, is_last = index == products[0], index == products[-1]
            kernel = spec_of(parameters[index]["kernel"])
            if not is_last:  # A gated activation needs both its parts on one device.
                names = stage.groups.names()[1]
                kernel = tuple(() if name == "n0" else axes for name, axes in zip(names, kernel, strict=True))
            chosen = planning.plan(
                stage.groups, spec, kernel, wanted if is_last else None, may_sum=is_last, keep_lhs=not is_first
            )
            _check_disjoint(stage.collectives, chosen)
            split = mesh_axes.nested(stage.split, chosen.split)
            planned[index] = dataclasses.replace(stage, collectives=stage.collectives | chosen.collectives, split=split)
            x_spec, spec = chosen.lhs if is_first else x_spec, chosen.result
            specs[index] = {"kernel": chosen.rhs, "bias": spec[len(spec) - stage.groups.n :]}
            specs[index] |= _bound_specs(parameters[index], lhs_bound=chosen.lhs, rhs_bound=chosen.rhs)
        elif isinstance(stage, CastStage):
            if stage.tiling is not None:
                x_spec = spec = precast.along_blocks(shape, spec, precast.tilings(stage.tiling, stage.transposed), mesh)
            planned[index] = dataclasses.replace(stage, split=mesh_axes.nested(stage.split, spec))
            specs[index] |= _bound_specs(parameters[index], bound=spec)
    if isinstance(norm := stages[0], NormStage):
        planned[0] = dataclasses.replace(norm, feature_axes=norm.feature_axes + x_spec[-1])
        specs[0] = dict.fromkeys(parameters[0], x_spec[-1:])
    elif isinstance(stages[0], ActivationStage):
        x_spec = (*x_spec[:-1], (), x_spec[-1])
    return tuple(planned), x_spec, specs, spec


def _bound_specs(parameters: Parameters, **operands: Spec) -> dict[str, Spec]:
    """A bound is split as its operand is, wherever it does not broadcast."""
    return {
        name: tuple(axes if size > 1 else () for axes, size in zip(spec, parameters[name].shape, strict=False))
        for name, spec in operands.items()
        if name in parameters
    }


def _check_disjoint(manual: planning.Collectives, chosen: planning.Layout) -> None:
    """Gathering the outer split of a dimension while the inner one stays would interleave its pieces."""
    for gathered, held in zip((manual.gather_lhs, manual.gather_rhs, manual.scatter), chosen[:3], strict=True):
        for outer, inner in zip(gathered, held, strict=True):
            if outer and inner:
                raise ValueError(
                    f"A dimension that is gathered or scattered over manual axes {outer} is also split over "
                    f"Explicit axes {inner}. Make those manual too, or put them on another dimension."
                )
