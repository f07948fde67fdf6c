"""A product whose weight has a low-rank adapter: `x @ weight + (x @ a) @ b`, with the second term wide."""

import dataclasses

import jax
from jax import lax

from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.context import left_wide
from pallas_te.ops.product.stage import DenseStage
from pallas_te.ops.stages.base import Stage
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Spec, partition
from pallas_te.sharding.tensors import Tensor, spec_of


def is_adapted(stage: Stage) -> bool:
    """Whether `stage` is a product with an adapter."""
    return isinstance(stage, DenseStage) and stage.weight.adapter is not None


def base(stage: DenseStage) -> DenseStage:
    """The product without its adapter."""
    if stage.placement.has_axes:
        raise ValueError(
            f"{stage.names.weight} has an adapter, which is not split, so the call cannot take shard_map's axis "
            "arguments other than amax_axes. Use an Explicit or an Auto mesh."
        )
    return dataclasses.replace(stage, weight=dataclasses.replace(stage.weight, adapter=None))


def update(stage: DenseStage, x: Tensor, y: jax.Array) -> jax.Array:
    """What the adapter adds to `y`, the product of `x`."""
    assert stage.weight.adapter is not None
    a, b = (factor.astype(stage.compute_dtype) for factor in stage.weight.adapter)
    x = x.dequantize(a.dtype) if isinstance(x, QuantizedTensor) else x.astype(a.dtype)
    tokens, inputs = stage.placement.dims.m, stage.placement.dims.k
    rank, mesh = b.shape[0], mesh_axes.mesh_of(y)

    def sharding(spec: Spec) -> jax.NamedSharding | None:
        return jax.NamedSharding(mesh, partition(spec)) if mesh.explicit_axes else None

    with left_wide():
        over_inputs = (range(tokens, x.ndim), range(inputs)), ((), ())
        low = lax.dot_general(
            x, a.reshape(*x.shape[tokens:], rank), over_inputs, out_sharding=sharding(spec_of(x)[:tokens])
        )
        over_rank = ((tokens,), (0,)), ((), ())
        delta = lax.dot_general(low, b.reshape(rank, *y.shape[tokens:]), over_rank, out_sharding=sharding(spec_of(y)))
    return delta.astype(y.dtype)
