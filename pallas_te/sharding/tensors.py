"""How an array or a `QuantizedTensor` is split over mesh axes, scales included."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding

from pallas_te.numerics import microscaling
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.numerics.tiling import Grouped, Shape, Tiling, block_counts, is_aligned, rotate
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import collectives
from pallas_te.sharding.axes import Axes, Spec, partition

type Tensor = jax.Array | QuantizedTensor
type OutSharding = jax.P | NamedSharding | None


def spec_of(x: Tensor) -> Spec:
    """How Explicit mesh axes split `x`."""
    spec = jax.typeof(x.data if isinstance(x, QuantizedTensor) else x).sharding.spec
    if spec.reduced or spec.unreduced:
        raise ValueError(
            f"The operand of shape {x.shape} is sharded as {spec}. Reshard it without reduced or unreduced axes."
        )
    return mesh_axes.as_spec(spec, x.ndim)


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


def partitions(x: Any, spec: Spec) -> Any:
    """A `PartitionSpec` for each array in `x`."""
    if not isinstance(x, QuantizedTensor):
        return partition(spec)
    specs = {"data": spec, "carrier": spec, "transposed": rotate(spec, 0, 1), "scale_inv": (), "tensor_scale_inv": ()}
    if x.tiling is not None:
        specs["scale_inv"] = x.tiling.natural_dims(x.shape, spec, ())
        specs["transposed_scale_inv"] = x.tiling._replace(contracts_rows=True).scale_dims(x.shape, spec, ())
    fields: dict[str, Any] = {name: partition(own) for name, own in specs.items() if getattr(x, name) is not None}
    return dataclasses.replace(x, **fields)


def resharded(x: Tensor, out_sharding: OutSharding) -> Tensor:
    """`x`, split as an `out_sharding` argument says."""
    spec = out_spec(out_sharding, x.ndim, x)
    return x if spec is None else jax.reshard(x, partitions(x, spec))


def along_blocks(shape: tuple[int, ...], spec: Spec, tiling: Tiling, has_transposed: bool, mesh: Any) -> Spec:
    """`spec` without the inner axes that would cut through a block of a tensor's codes, or of its transposed ones."""
    tilings: Sequence[Tiling] = [tiling, tiling._replace(contracts_rows=True)] if has_transposed else [tiling]
    kept = list(spec)
    for each in tilings:
        for dim, max_shards in each.max_natural_shards(shape).items():
            while max_shards % mesh_axes.device_count(mesh, kept[dim]):
                kept[dim] = kept[dim][:-1]
    return tuple(kept)


def is_splittable(x: QuantizedTensor, spec: Spec, mesh: Any) -> bool:
    """Whether `spec` leaves x's blocks whole, so that their scales can be split too. If not, it warns."""
    if x.tiling is None or along_blocks(x.shape, spec, x.tiling, x.transposed is not None, mesh) == spec:
        return True
    warn_cast_again(x.shape, f"shards split over {spec} cut through its blocks")
    return False


def gather_scales(scale_inv: jax.Array, tiling: Tiling, shape: Shape, spec: Spec) -> jax.Array:
    """The kernel-layout scales of codes of `shape` that are gathered over the manual axes in `spec`."""
    gather = functools.partial(collectives.gather, spec=tiling.scale_dims(shape, spec, ()))
    sizes, axes = tiling.groups(shape), tiling.groups(spec)
    if not tiling.scheme.is_packed:
        return gather(scale_inv)
    if not is_aligned(sizes.contracted, axes.contracted):
        return _gather_by_block(scale_inv, tiling, sizes, axes)
    if is_aligned(sizes.free, axes.free):
        return gather(scale_inv)
    # The shards cut through rows whose words are interleaved.
    in_row_order = microscaling.interleaved(scale_inv, tiling.free, undo=True)
    return microscaling.interleaved(gather(in_row_order), tiling.free)


def _gather_by_block(words: jax.Array, tiling: Tiling, sizes: Grouped[int], axes: Grouped[Axes]) -> jax.Array:
    """For shards that have whole blocks, but may cut through words."""
    last, length = max(dim for dim, split in enumerate(axes.contracted) if split), tiling.scheme.block_length
    counts = *sizes.contracted[:last], math.prod(sizes.contracted[last:]) // length
    blocks = tiling.by_block(words, sizes.contracted).reshape(sizes.batch + counts + sizes.free)
    blocks = collectives.gather(blocks, axes.batch + axes.contracted[: last + 1] + axes.free)
    batch, contracted, free = (
        tuple(size * lax.axis_size(split) for size, split in zip(*group, strict=True))
        for group in zip(sizes, axes, strict=True)
    )
    return tiling.from_blocks(blocks.reshape(batch + block_counts(contracted, length) + free))


def broadcasting_spec(x: jax.Array | None, spec: Spec) -> Spec:
    """Splits `x` as the array that it broadcasts against is split, wherever it has that array's size."""
    shape = () if x is None else x.shape
    return tuple(axes if size > 1 else () for axes, size in zip(spec, shape, strict=False))


def warn_cast_again(shape: tuple[int, ...], reason: str) -> None:
    """Says that codes which were made ahead cannot be used."""
    warnings.warn(f"An operand of shape {shape} that was cast ahead is being cast again: {reason}.", stacklevel=2)


def reshape(x: jax.Array, shape: tuple[int, ...], spec: Spec) -> jax.Array:
    """`x` in `shape`, split as `spec` says if Explicit axes split it at all."""
    sharding = jax.typeof(x).sharding
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=partition(spec)) if any(sharding.spec) else None)


def with_parts_axis(shape: tuple[int, ...], spec: Spec, parts: int) -> tuple[tuple[int, ...], Spec]:
    """`(..., parts * n)` as `(..., parts, n)`. Axes that split the last dimension go on to split `n`."""
    return (*shape[:-1], parts, shape[-1] // parts), (*spec[:-1], (), spec[-1])


def split_last(x: Any, parts: int) -> Any:
    """Gives a gated activation's parts, which lie side by side in x's last dimension, a dimension of their own."""
    shape, spec = with_parts_axis(x.shape, spec_of(x), parts)
    if not isinstance(x, QuantizedTensor):
        return reshape(x, shape, spec)
    layouts = {"data": (shape, spec), "carrier": (shape, spec), "transposed": (rotate(shape, 0, 1), rotate(spec, 0, 1))}
    tiling = x.tiling and x.tiling._replace(columns=x.tiling.columns + 1)
    if tiling:  # Blocks run along the flattened columns, so the scales keep their order.
        layouts["scale_inv"] = tiling.natural_shape(shape), ()
        layouts["transposed_scale_inv"] = tiling._replace(contracts_rows=True).scale_shape(shape), ()
    arrays: dict[str, Any] = {
        name: reshape(array, *layout) for name, layout in layouts.items() if (array := getattr(x, name)) is not None
    }
    return dataclasses.replace(x, tiling=tiling, **arrays)
