"""Mesh axes by name, and which of them a value inside `shard_map` varies over."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh

type Axes = tuple[str, ...]
type AxesLike = str | Sequence[str] | None
# The mesh axes of each dimension of an array: a `PartitionSpec` in one spelling.
type Spec = tuple[Axes, ...]

# Manual axes that only tell the examples of a `vmap` apart. See `vmapped`.
example_axes = jax.make_user_context(())


def as_axes(axes: AxesLike) -> Axes:
    """One name, several or `None`, as a tuple."""
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)  # type: ignore[return-value]


def as_spec(spec: Any, ndim: int) -> Spec:
    """A `PartitionSpec`, with an entry for every dimension."""
    entries = tuple(map(as_axes, spec))
    return entries + ((),) * (ndim - len(entries))


def partition(spec: Spec) -> jax.P:
    """`spec` as JAX spells it."""
    return jax.P(*(axes or None for axes in spec))


def on_dimension(ndim: int, dim: int, axes: Axes) -> Spec:
    """A spec that has `axes` on one dimension."""
    return tuple(axes if index == dim % ndim else () for index in range(ndim))


def flatten(spec: Iterable[Axes]) -> Axes:
    """Every axis that `spec` names, once."""
    return tuple(dict.fromkeys(axis for axes in spec for axis in axes))


def nested(outer: Spec, inner: Spec) -> Spec:
    """Each dimension split by `outer`, and each of its shards by `inner`."""
    return tuple(a + b for a, b in zip(outer, inner, strict=True))


def common_prefix(first: Axes, second: Axes) -> Axes:
    """The leading axes that both have."""
    count = next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
    return first[:count]


def beyond(axes: Axes, prefix: Axes, allowed: Axes) -> Axes:
    """The axes that follow `prefix`, if `axes` starts with it and adds only allowed ones. Otherwise none."""
    extra = axes[len(prefix) :]
    return extra if axes[: len(prefix)] == prefix and set(extra) <= set(allowed) else ()


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh in force or, without one, that of the first array that has one. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def mesh_to_run_on(tree: Any) -> AbstractMesh:
    """`mesh_of`, for an op that will make the Explicit axes manual."""
    mesh = mesh_of(tree)
    if mesh.explicit_axes and mesh.auto_axes and jax.sharding.get_abstract_mesh().empty:
        raise ValueError("On a mesh with both Explicit and Auto axes, call pallas_te under jax.set_mesh.")
    return mesh


def device_count(mesh: Any, axes: Axes) -> int:
    """How many devices `axes` span."""
    return math.prod(mesh.shape[axis] for axis in axes)


def check_divides(name: str, shape: tuple[int, ...], spec: Spec, mesh: Any) -> None:
    """Raises `ValueError` unless `mesh` can split an array of `shape` as `spec` says."""
    if len(spec) > len(shape):
        raise ValueError(f"{name} has shape {shape}, which has fewer dimensions than its sharding {spec}.")
    for dim, (size, axes) in enumerate(zip(shape, spec, strict=False)):
        for axis in axes:
            if axis not in mesh.shape:
                raise ValueError(
                    f"{name} is to be split over mesh axis {axis!r}, but the mesh has {tuple(mesh.shape)}."
                )
        if size % (count := device_count(mesh, axes)):
            raise ValueError(
                f"Dimension {dim} of {name} has size {size}, which mesh axes {axes} cannot split: "
                f"it must be a multiple of {count}."
            )


def manual_axes(name: str, axes: AxesLike) -> Axes:
    """Checks that argument `name` holds distinct axes of the enclosing `shard_map`."""
    axes, manual = as_axes(axes), jax.sharding.get_abstract_mesh().manual_axes
    for axis in axes:
        if axis not in manual:
            where = f"whose axes are {manual}" if manual else "and there is none here"
            raise ValueError(f"{name} names mesh axis {axis!r}. It must name axes of the enclosing shard_map, {where}.")
    if len(set(axes)) != len(axes):
        raise ValueError(f"{name} names an axis twice: {axes}.")
    return axes


def varying(tree: Any) -> Axes:
    """The manual axes over which any array's type says it varies: none under `check_vma=False`."""
    found = set().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(tree)))
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis in found)


def summable[T](collective: Callable[[jax.Array], jax.Array], tree: T) -> T:
    """Applies something that sums across devices, or whose gradient does, to every array.

    XLA's CPU compiler aborts the process on a bf16 sum inside a partly manual `shard_map`, so there
    the sum is made in float32.
    """
    mesh = jax.sharding.get_abstract_mesh()
    on_cpu = mesh.abstract_device is not None and mesh.abstract_device.platform == "cpu"
    if on_cpu and not mesh.are_all_axes_manual:
        return jax.tree.map(
            lambda x: collective(x.astype("float32")).astype(x.dtype) if x.dtype == "bfloat16" else collective(x), tree
        )
    return jax.tree.map(collective, tree)


def vary[T](tree: T, axes: Axes) -> T:
    """Types every array as varying over `axes`. Its gradient is then summed over the added ones."""

    def cast(x: jax.Array) -> jax.Array:
        added = tuple(axis for axis in axes if axis not in jax.typeof(x).mat.varying)
        return summable(lambda x: lax.pcast(x, added, to="varying"), x) if added else x

    return jax.tree.map(cast, tree)


def types_are_tracked() -> bool:
    """Whether this is inside a `shard_map` with `check_vma` on."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(manual) and bool(varying(lax.axis_index(manual[0])))


def may_differ(tree: Any) -> Axes:
    """The manual axes along which devices may hold different values of these arrays, for one example."""
    axes = varying(tree) if types_are_tracked() else jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in axes if axis not in example_axes.value)
