"""From the sharding of a float weight to the shardings of its codes and scales."""

import dataclasses
from typing import Any

import jax
from jax.sharding import NamedSharding

from pallas_te.numerics import frozen
from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.ops.weights.frozen import partitions
from pallas_te.ops.weights.weight import is_frozen
from pallas_te.sharding.axes import as_spec, device_count, partition


def is_box(node: Any) -> bool:
    """Whether `node` is Linen's annotation of an array, such as `nn.Partitioned`."""
    return hasattr(type(node), "replace_boxed")


def unboxed(tree: Any) -> Any:
    """Drops Linen's annotations from frozen weights. Flax would apply them to the codes and the scales."""
    return jax.tree.map(lambda x: x.value if is_box(x) and is_frozen(x.value) else x, tree, is_leaf=is_box)


def placed(weight: FrozenWeight, where: Any) -> Any:
    """For each array of `weight`, what corresponds to the float weight's `PartitionSpec` or sharding."""
    if isinstance(where, jax.P):
        return partitions(weight, as_spec(where, weight.ndim))
    if not isinstance(where, NamedSharding):
        return jax.tree.map(lambda _: where, weight)
    specs = placed(weight, where.spec)
    # Where shards cut through blocks, each shard gets all the scales along that dimension.
    shape = frozen.scale_dims(weight, frozen.natural_shape(weight), 1)
    split = zip(shape, as_spec(specs.scale_inv, len(shape)), strict=True)
    scales = tuple(() if size % device_count(where.mesh, axes) else axes for size, axes in split)
    specs = dataclasses.replace(specs, scale_inv=partition(scales))
    return jax.tree.map(lambda spec: where.update(spec=spec), specs)


def frozen_specs(parameters: Any, specs: Any) -> Any:
    """Adapts the shardings of float parameters to frozen ones, for `shard_map`, `jit` or `device_put`.

    Args:
      parameters: Frozen or not.
      specs: The `PartitionSpec`s or shardings of the float parameters: the same tree, or a prefix of it.

    Returns:
      A tree like `parameters`, with an entry for each array.
    """

    def spread(where: Any, subtree: Any) -> Any:
        return jax.tree.map(lambda x: placed(x, where) if is_frozen(x) else where, subtree, is_leaf=is_frozen)

    return jax.tree.map(spread, specs, parameters)
