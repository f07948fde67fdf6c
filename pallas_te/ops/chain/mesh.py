"""Runs a chain wherever its caller is: on one device, inside `shard_map`, or over a mesh.

Manual axes are the caller's business, and Auto ones are left to `sharding.auto`, kernel by kernel.
Explicit axes show in the operands' types, so here the whole chain goes into a `shard_map`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh

from pallas_te.kernels.devices import Capability
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import context
from pallas_te.ops.chain import vjp
from pallas_te.ops.chain.ends import Ends
from pallas_te.ops.chain.vjp import Settings, Stages
from pallas_te.ops.product.stage import DenseStage
from pallas_te.ops.stages.base import PlanRequest, Stage, StagePlan
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import nesting, tensors
from pallas_te.sharding.axes import AxesLike, Spec, partition
from pallas_te.sharding.tensors import Tensor


def run(chain: Sequence[Stage], x: Tensor, amax_axes: AxesLike = None, out_spec: Spec | None = None) -> Any:
    """Applies stages that form one chain. `out_spec` is for one that ends in a product."""
    y, _ = run_with_ends(chain, x, amax_axes, out_spec, Ends())
    return y


def run_with_ends(
    chain: Sequence[Stage], x: Tensor, amax_axes: AxesLike, out_spec: Spec | None, ends: Ends
) -> tuple[Any, Any]:
    """`run` with `ends`. The second result is x, if they ask for that."""
    stages = tuple(stage.observed(x) for stage in chain)
    mesh = mesh_axes.mesh_to_run_on((x, stages, ends))
    shared = mesh.manual_axes if amax_axes is None else mesh_axes.manual_axes("amax_axes", amax_axes)
    stages = tuple(stage.with_manual_axes((x, stages[:index]), shared) for index, stage in enumerate(stages))
    forward_target, backward_target = context.targets(mesh, functools.partial(_without_kernel, stages))
    stages = tuple(stage.for_target(forward_target) for stage in stages)
    local_axes = tuple(axis for axis in mesh.manual_axes if axis not in shared)
    settings = Settings(forward_target, backward_target, local_axes)
    y, returned = _run(settings, mesh, out_spec, x, stages, ends)
    if isinstance(y, QuantizedTensor) and not isinstance(y.carrier, jax.core.Tracer):
        y = dataclasses.replace(y, carrier=None)  # Nothing can differentiate it any more.
    return y, returned


def _without_kernel(stages: Stages, capability: Capability) -> str | None:
    return next(filter(None, (stage.without_kernel(capability) for stage in stages)), None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    settings: Settings, mesh: AbstractMesh, wanted: Spec | None, x: Tensor, stages: Stages, ends: Ends
) -> tuple[Any, Any]:
    if not mesh.explicit_axes:
        return vjp.run_on_shards(settings, x, stages, ends)
    shape = functools.reduce(lambda result, stage: stage.result(result), stages, x).shape  # type: ignore[arg-type, return-value]
    plans = _plan(stages, x, shape, wanted, mesh)
    x_spec, y_spec = plans[0].input, plans[-1].output
    if isinstance(x, QuantizedTensor) and not tensors.is_splittable(x, x_spec, mesh):
        x = x.dequantize()
    stages = tuple(plan.stage.splittable(plan.arrays, mesh) for plan in plans)
    stage_specs = tuple(stage.partitions(plan.arrays) for stage, plan in zip(stages, plans, strict=True))
    mesh_axes.check_divides("the result", shape, y_spec if wanted is None else wanted, mesh)
    inner, outer = ends.divided(is_inside=ends.suits(y_spec) and wanted in (None, y_spec))
    inner = dataclasses.replace(inner, returns_input=ends.returns_input and tensors.spec_of(x) == x_spec)
    end_specs, y_specs = inner.partitions(y_spec)
    if not isinstance(stages[-1], DenseStage):
        y_specs = stages[-1].result_partitions(shape, y_spec)
    in_specs = tensors.partitions(x, x_spec), stage_specs, end_specs
    out_specs = y_specs, partition(x_spec) if inner.returns_input else None
    with jax.sharding.use_abstract_mesh(mesh):
        local = functools.partial(vjp.run_on_shards, settings)
        mapped = nesting.shard_map(local, in_specs, out_specs, mesh.explicit_axes)
        y, returned = mapped(*nesting.resharded((x, stages, inner), in_specs))
        y = outer.finish(y if wanted is None else jax.reshard(y, partition(wanted)))
        return y, x if ends.returns_input and not inner.returns_input else returned


def _plan(
    stages: Stages, x: Tensor, shape: tuple[int, ...], wanted: Spec | None, mesh: AbstractMesh
) -> list[StagePlan]:
    """Asks each stage in turn. `shape` is the result's."""
    spec = tensors.spec_of(x)
    is_product = [isinstance(stage, DenseStage) for stage in stages]
    if sum(is_product) > 1 and wanted is None:  # An MLP's output joins the stream that its input came from.
        wanted = spec if shape == x.shape else spec[:-1] + ((),) * (len(shape) - x.ndim + 1)

    def plan(index: int, spec: Spec) -> StagePlan:
        can_reshard_input, is_last = not any(is_product[:index]), index == len(stages) - 1
        return stages[index].plan(PlanRequest(mesh, shape, spec, wanted, can_reshard_input, is_last))

    plans = []
    for index in range(len(stages)):
        plans.append(plan(index, spec))
        spec = plans[-1].output
    if len(stages) > 1 and not is_product[0]:  # A leading norm or activation goes along with the cast that computes it.
        plans[0] = plan(0, stages[0].input_spec(plans[1].input))
    return plans
