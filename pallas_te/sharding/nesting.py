"""A `shard_map` that stays right, and can be differentiated, inside another `shard_map`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType
from jax.tree_util import Partial

from pallas_te._reverse_mode import selective_vjp
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import untouched, vmapped
from pallas_te.sharding.axes import Axes

type _Residuals = dict[Axes, list[jax.Array]]


class _Grouping(NamedTuple):
    """How to rebuild a pullback from grouped residuals: its tree, and the axes that each leaf varies on."""

    tree: Any
    keys: tuple[Axes, ...]


def axes_to_map(mesh: AbstractMesh) -> Axes:
    """For an op that leaves nothing to the partitioner: the Explicit axes, and the Auto ones that split anything."""
    is_split = mesh_axes.device_count(mesh, mesh.auto_axes) > 1
    return tuple(
        axis for axis in mesh.axis_names if axis in mesh.explicit_axes or (is_split and axis in mesh.auto_axes)
    )


def all_manual(mesh: AbstractMesh) -> AbstractMesh:
    """The mesh as such an op's shards see it."""
    return mesh.update_axis_types(dict.fromkeys(axes_to_map(mesh), AxisType.Manual)) if axes_to_map(mesh) else mesh


def placed(arguments: Any, specs: Any) -> Any:
    """Reshards arguments for a `shard_map` with these `in_specs`. Auto axes need no such step."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes

    def on_explicit_axes(spec: jax.P) -> jax.P:
        return jax.P(*(tuple(axis for axis in mesh_axes.as_axes(axes) if axis in explicit) or None for axes in spec))

    if not explicit:
        return arguments
    return resharded(arguments, jax.tree.map(on_explicit_axes, specs))


def resharded(arguments: Any, specs: Any) -> Any:
    """`jax.reshard`, which leaves alone the codes that lie as they should. See `untouched`."""

    def reshard(x: jax.Array, spec: jax.P) -> jax.Array:
        sharding = jax.typeof(x).sharding
        held, wanted = (mesh_axes.as_spec(each, jnp.ndim(x)) for each in (sharding.spec, spec))
        is_placed = held == wanted and not sharding.mesh.empty
        return x if is_placed and untouched.are_codes(x) else jax.reshard(x, spec)

    return jax.tree.map(reshard, arguments, jax.tree.broadcast(specs, arguments))


def shard_map(
    function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any, axes: Axes, mesh: Any = None
) -> Callable[..., Any]:
    """`jax.shard_map` over `axes` of `mesh`, or, inside another `shard_map`, of the mesh in force."""
    if set(axes) & set(vmapped.axes()):
        later = functools.partial(shard_map, axes=axes, mesh=mesh)
        return functools.partial(vmapped.call, later, function, in_specs, out_specs)
    outer = jax.sharding.get_abstract_mesh()
    # Types that the enclosing `shard_map` does not track cannot be trusted inside it either.
    check_vma = not outer.manual_axes or mesh_axes.types_are_tracked()
    options: dict[str, Any] = {
        "mesh": None if outer.manual_axes else mesh,
        "axis_names": set(axes),
        "check_vma": check_vma,
    }

    def mapped(local: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(local, in_specs=in_specs, out_specs=out_specs, **options)

    if not (outer.manual_axes and check_vma):
        return mapped(function, in_specs, out_specs)

    # JAX would stack the residuals over the outer mesh axes that they vary on as well as over `axes`, and then reject
    # its own program. So a custom rule passes the residuals out and back in, grouped by the axes that each varies on.
    subsets = (subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count))
    residual_specs = {subset: jax.P(subset or None) for subset in subsets}

    def forward(wanted: Any, *arguments: Any) -> tuple[Any, None, Partial]:
        structure, flat_specs = jax.tree.structure(arguments), jax.tree.leaves(jax.tree.broadcast(in_specs, arguments))
        gradient_specs = {index: flat_specs[index] for index, on in enumerate(jax.tree.leaves(wanted)) if on}
        groupings: list[_Grouping] = []

        def forward_on_shards(*shards: Any) -> tuple[Any, _Residuals]:
            leaves = dict(enumerate(jax.tree.leaves(shards)))

            def of_wanted(chosen: dict[int, jax.Array]) -> Any:
                return function(*jax.tree.unflatten(structure, (leaves | chosen).values()))

            result, pullback = jax.vjp(of_wanted, {index: leaves[index] for index in gradient_specs})
            saved, tree = jax.tree.flatten(pullback)
            keys = tuple(tuple(axis for axis in axes if axis in mesh_axes.varying(x)) for x in saved)
            groupings.append(_Grouping(tree, keys))
            keyed = list(zip(keys, saved, strict=True))
            return result, {subset: [x[None] for key, x in keyed if key == subset] for subset in residual_specs}

        def backward_on_shards(residuals: _Residuals, cotangent: Any) -> dict[int, jax.Array]:
            (tree, keys), queues = groupings[-1], {subset: iter(saved) for subset, saved in residuals.items()}
            (gradients,) = jax.tree.unflatten(tree, [next(queues[key])[0] for key in keys])(cotangent)
            return gradients

        def backward(residuals: _Residuals, cotangent: Any) -> Any:
            gradients = mapped(backward_on_shards, (residual_specs, out_specs), gradient_specs)(residuals, cotangent)
            return jax.tree.unflatten(structure, map(gradients.get, range(len(flat_specs))))

        result, residuals = mapped(forward_on_shards, in_specs, (out_specs, residual_specs))(*arguments)
        return result, None, Partial(backward, residuals)

    def inference(*arguments: Any) -> tuple[Any, None]:
        return mapped(function, in_specs, out_specs)(*arguments), None

    differentiable = selective_vjp(inference, forward)
    return lambda *arguments: differentiable(*arguments)[0]
