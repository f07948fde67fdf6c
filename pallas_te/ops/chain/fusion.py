"""Runs a list of stages as few chains. The ops and `Sequential` all come here.

Within a chain, a norm or an activation is computed by the cast that follows it, and an activation's
gradient by the cast of the product before it. Neither is rounded to the compute dtype or written out.
The first pass over a GEMM's result runs in that GEMM's epilogue where it can: see `stages.pending`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels.matmul import add_bias
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments
from pallas_te.ops.attention.rotary import Rotary
from pallas_te.ops.chain import bounded, ends, mesh
from pallas_te.ops.chain.ends import Ends
from pallas_te.ops.product import adapter
from pallas_te.ops.product.stage import DenseStage
from pallas_te.ops.stages.base import Stage
from pallas_te.ops.stages.cast import CastStage, GradientCastStage
from pallas_te.ops.stages.elementwise import ActivationStage, BiasStage, NormStage
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import tensors
from pallas_te.sharding.axes import AxesLike
from pallas_te.sharding.tensors import OutSharding, Tensor


def run(stages: Sequence[Stage], x: Tensor, *, out_sharding: OutSharding = None, amax_axes: AxesLike = None) -> Any:
    """Applies each stage in turn."""
    if any(map(adapter.is_adapted, stages)):
        return _run_with_adapters(stages, x, out_sharding, amax_axes)
    chains = list(_chains(_merged(stages)))
    if not chains:
        return tensors.resharded(x, out_sharding)
    for chain in chains[:-1]:
        x = _run_chain(chain, x, None, amax_axes)
    return _run_chain(chains[-1], x, out_sharding, amax_axes)


def _run_with_adapters(stages: Sequence[Stage], x: Tensor, out_sharding: OutSharding, amax_axes: AxesLike) -> Any:
    """An adapter reads its product's input wide and adds to its result, so nothing fuses across that product."""
    index = next(index for index, stage in enumerate(stages) if adapter.is_adapted(stage))
    before, product, after = stages[:index], stages[index], stages[index + 1 :]
    assert isinstance(product, DenseStage)
    is_mlp = sum(isinstance(stage, DenseStage) for stage in stages) > 1
    if is_mlp and out_sharding is None and mesh_axes.mesh_of(x).explicit_axes:
        out_sharding = mesh_axes.partition(tensors.spec_of(x)[:-1])  # Its output joins the stream that x came from.
    x = run(before, x, amax_axes=amax_axes)
    y = run([adapter.base(product)], x, out_sharding=None if after else out_sharding, amax_axes=amax_axes)
    y += adapter.update(product, x, y)
    return run(after, y, out_sharding=out_sharding, amax_axes=amax_axes) if after else y


def run_and_add(
    chain: Sequence[Stage], x: Tensor, residual: Any, *, out_sharding: OutSharding = None, amax_axes: AxesLike = None
) -> jax.Array:
    """`residual + run(chain, x)` in the residual's dtype, for a chain that ends in a product. `None` adds nothing."""
    if residual is None:
        return run(chain, x, out_sharding=out_sharding, amax_axes=amax_axes)
    stages, result = _for_input(chain, x)
    residual, last = arguments.array("residual", residual, result.shape), stages[-1]
    assert isinstance(last, DenseStage)
    if last.recipe is None or last.bounds.are_given or any(map(adapter.is_adapted, chain)):
        return ends.add(residual, run(chain, x, out_sharding=out_sharding, amax_axes=amax_axes))
    out_spec = tensors.out_spec(out_sharding, result.ndim, (x, stages))
    is_input, is_fused = residual is x and isinstance(stages[0], NormStage), residual.dtype == result.dtype
    value = lax.stop_gradient(residual) if is_fused else None
    y, returned = mesh.run_with_ends(stages, x, amax_axes, out_spec, Ends(value, returns_input=is_input))
    residual = returned if is_input else residual
    return ends.with_gradient_of(residual, y) if is_fused else ends.add(residual, y)


def project_heads(
    chain: Sequence[Stage], x: jax.Array, rotary: Rotary | None, amax_axes: AxesLike
) -> tuple[Any, jax.Array]:
    """For a norm and a product: their result or its heads, and the x that a residual connection should take."""
    if any(map(adapter.is_adapted, chain)):
        return Ends(rotary=rotary).finish(run(chain, x, amax_axes=amax_axes)), x
    stages, result = _for_input(chain, x)
    product = stages[-1]
    assert isinstance(product, DenseStage)
    is_fused = rotary is not None and rotary.has_kernels and result.dtype == jnp.bfloat16 and product.casts_dy_plainly
    inner, outer = Ends(rotary=rotary, returns_input=True).divided(is_inside=is_fused)
    y, returned = mesh.run_with_ends(stages, x, amax_axes, None, inner)
    return outer.finish(y), returned


def _for_input(chain: Sequence[Stage], x: Tensor) -> tuple[list[Stage], Any]:
    """The stages, each checked against its input, and the shape and dtype of the last one's result."""
    stages: list[Stage] = []
    result: Any = x
    for stage in chain:
        stages.append(stage.for_input(result))
        result = stages[-1].result(result)
    return stages, result


def _merged(stages: Sequence[Stage]) -> list[Stage]:
    """Moves biases into the product before them, and leaves a cast to a product that would make the same one."""
    merged: list[Stage] = []
    for stage in stages:
        match merged[-1:], stage:
            case [DenseStage() as dense], BiasStage(bias=bias) if (
                not dense.placement.dims.batch and bias.shape == dense.features
            ):
                total = bias if dense.bias is None else add_bias(dense.bias, bias, jnp.dtype(jnp.float32))
                merged[-1] = dataclasses.replace(dense, bias=total)
            case [CastStage() as cast], DenseStage() if (
                stage.casts_features and stage.input_quantizer == cast.quantizer
            ):
                merged[-1] = stage  # The product's own cast also writes the codes that its gradient needs.
            case _:
                merged.append(stage)
    return merged


def _chains(stages: list[Stage]) -> Iterator[list[Stage]]:
    while stages:
        length = 1 + stages[0].absorbs(stages[1:])
        yield stages[:length]
        stages = stages[length:]


def _run_chain(chain: list[Stage], x: Tensor, out_sharding: OutSharding, amax_axes: AxesLike) -> Tensor:
    if isinstance(x, QuantizedTensor) and isinstance(chain[0], GradientCastStage):
        carrier: Any = None if x.carrier is None else _run_chain(chain, x.carrier, None, amax_axes)
        return tensors.resharded(dataclasses.replace(x, carrier=carrier), out_sharding)
    if isinstance(x, QuantizedTensor) and not isinstance(chain[0], DenseStage):
        x = x.dequantize()
    ends_in_cast = isinstance(chain[-1], CastStage) and any(isinstance(stage, DenseStage) for stage in chain)
    if ends_in_cast and mesh_axes.mesh_of((x, chain)).explicit_axes:  # Only its plan would show if the product sums.
        return _run_chain(chain[-1:], _run_chain(chain[:-1], x, out_sharding, amax_axes), out_sharding, amax_axes)
    x, chain = _with_parts_stacked(x, chain)
    stages, result = _for_input(chain, x)
    last, out_spec = stages[-1], tensors.out_spec(out_sharding, result.ndim, (x, stages))
    if len(stages) == 1 and (y := last.in_plain_jax(x)) is not None:
        return tensors.resharded(y, out_sharding if mesh_axes.mesh_of(y).explicit_axes else None)
    if not isinstance(last, DenseStage):
        return tensors.resharded(mesh.run(stages, x, amax_axes), out_sharding)
    if last.bounds.are_given:  # Only a product that stands alone is given any.
        return bounded.run_product(lambda stage, x: mesh.run([stage], x, amax_axes, out_spec), last, x)
    return mesh.run(stages, x, amax_axes, out_spec)


def _with_parts_stacked(x: Tensor, chain: list[Stage]) -> tuple[Tensor, list[Stage]]:
    """The kernels take an activation's parts along a dimension of their own."""
    chain = list(chain)
    for index, stage in enumerate(chain):
        if not isinstance(stage, ActivationStage) or stage.stacked:
            continue
        chain[index] = dataclasses.replace(stage, stacked=True)
        if index and isinstance(before := chain[index - 1], DenseStage):
            chain[index - 1] = before.with_outputs_split(stage.activation.parts)
        else:
            x = tensors.split_last(x, stage.activation.parts)
    return x, chain
