"""A `shard_map` over a mesh's Explicit axes that can be differentiated inside another one."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax

from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes


def on_shards(
    function: Callable[..., Any], arguments: tuple[Any, ...], in_specs: tuple[Any, ...], out_specs: Any
) -> Any:
    """Reshards `arguments` as `in_specs` say, and applies `function` to each device's part."""
    mesh = jax.sharding.get_abstract_mesh()
    arguments, axes = jax.reshard(arguments, in_specs), mesh.explicit_axes
    # Types that the enclosing `shard_map` does not track cannot be trusted inside it either.
    check_vma = not mesh.manual_axes or mesh_axes.types_are_tracked()

    # The default, all axes, leaves out one that an enclosing `vmap` has mapped over.
    names = set() if mesh.are_all_axes_explicit else set(axes)

    def checked(*shards: Any) -> Any:
        if mapped_over := jax.sharding.get_abstract_mesh().explicit_axes:
            raise ValueError(
                f"pallas_te cannot be vmapped over a dimension that Explicit mesh axes {mapped_over} split. "
                "Pass the whole batch instead, or put the vmap inside a shard_map."
            )
        return function(*shards)

    def mapped(local: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(local, in_specs=in_specs, out_specs=out_specs, axis_names=names, check_vma=check_vma)

    if not (mesh.manual_axes and check_vma):
        return mapped(checked, in_specs, out_specs)(*arguments)

    # JAX would stack the residuals over the outer axes that they vary on as well as over these, and
    # then reject its own program. So carry them across by hand, filed by the axes that they vary on.
    subsets = (subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count))
    residual_specs = {subset: jax.P(subset or None) for subset in subsets}

    def forward(*arguments: Any) -> tuple[Any, tuple["_Filing", Any]]:
        filings = []

        def local(*shards: Any) -> tuple[Any, dict[Axes, list[jax.Array]]]:
            result, pullback = jax.vjp(checked, *shards)
            leaves, structure = jax.tree.flatten(pullback)
            keys = tuple(tuple(axis for axis in axes if axis in mesh_axes.varying(leaf)) for leaf in leaves)
            filings.append(_Filing(structure, keys))
            filed = list(zip(keys, leaves, strict=True))
            return result, {subset: [leaf[None] for key, leaf in filed if key == subset] for subset in residual_specs}

        result, residuals = mapped(local, in_specs, (out_specs, residual_specs))(*arguments)
        return result, (filings[-1], residuals)

    def backward(saved: tuple["_Filing", Any], cotangent: Any) -> Any:
        filing, residuals = saved

        def local(residuals: dict[Axes, list[jax.Array]], cotangent: Any) -> Any:
            queues = {subset: iter(leaves) for subset, leaves in residuals.items()}
            return jax.tree.unflatten(filing.structure, [next(queues[key])[0] for key in filing.keys])(cotangent)

        return mapped(local, (residual_specs, out_specs), in_specs)(residuals, cotangent)

    differentiable = jax.custom_vjp(lambda *arguments: mapped(checked, in_specs, out_specs)(*arguments))
    differentiable.defvjp(forward, backward)
    return differentiable(*arguments)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Filing:
    structure: Any
    keys: tuple[Axes, ...]
