"""A `shard_map` that stays right, and can be differentiated, inside another `shard_map`."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax

from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes


def shard_map(
    function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any, axes: Axes, mesh: Any = None
) -> Callable[..., Any]:
    """`jax.shard_map` over `axes` of `mesh`, or, inside another `shard_map`, of the mesh in force."""
    outer = jax.sharding.get_abstract_mesh()
    # Types that the enclosing `shard_map` does not track cannot be trusted inside it either.
    check_vma = not outer.manual_axes or mesh_axes.types_are_tracked()
    # The default, all axes, leaves out an axis that an enclosing `vmap` has mapped over.
    names = set() if set(axes) == set(outer.axis_names) else set(axes)
    options: dict[str, Any] = {"mesh": None if outer.manual_axes else mesh, "axis_names": names, "check_vma": check_vma}

    def mapped(local: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(local, in_specs=in_specs, out_specs=out_specs, **options)

    if not (outer.manual_axes and check_vma):
        return mapped(function, in_specs, out_specs)

    # JAX would stack the residuals over the outer mesh axes that they vary on as well as over `axes`, and then reject
    # its own program. So a custom VJP passes the residuals out and back in, grouped by the axes that each varies on.
    subsets = (subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count))
    residual_specs = {subset: jax.P(subset or None) for subset in subsets}

    def forward(*arguments: Any) -> tuple[Any, tuple["_Grouping", Any]]:
        groupings = []

        def local(*shards: Any) -> tuple[Any, dict[Axes, list[jax.Array]]]:
            result, pullback = jax.vjp(function, *shards)
            leaves, structure = jax.tree.flatten(pullback)
            keys = tuple(tuple(axis for axis in axes if axis in mesh_axes.varying(leaf)) for leaf in leaves)
            groupings.append(_Grouping(structure, keys))
            keyed = list(zip(keys, leaves, strict=True))
            return result, {subset: [leaf[None] for key, leaf in keyed if key == subset] for subset in residual_specs}

        result, residuals = mapped(local, in_specs, (out_specs, residual_specs))(*arguments)
        return result, (groupings[-1], residuals)

    def backward(saved: tuple["_Grouping", Any], cotangent: Any) -> Any:
        grouping, residuals = saved

        def local(residuals: dict[Axes, list[jax.Array]], cotangent: Any) -> Any:
            queues = {subset: iter(leaves) for subset, leaves in residuals.items()}
            return jax.tree.unflatten(grouping.structure, [next(queues[key])[0] for key in grouping.keys])(cotangent)

        return mapped(local, (residual_specs, out_specs), in_specs)(residuals, cotangent)

    differentiable = jax.custom_vjp(lambda *arguments: mapped(function, in_specs, out_specs)(*arguments))
    differentiable.defvjp(forward, backward)
    return differentiable


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Grouping:
    """How to rebuild a pullback from grouped residuals: its tree, and the axes that each leaf varies on."""

    structure: Any
    keys: tuple[Axes, ...]
