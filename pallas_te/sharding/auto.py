"""Runs a kernel on shards where the compiler, not the program, decides the sharding.

Under an Auto mesh XLA would silently all-gather a bare kernel's operands. `call` tells Shardy how the dimensions
relate, as an einsum's subscripts do. Shardy then calls back with the shardings that it has chosen.
"""

import contextvars
import copy
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding

from pallas_te._jax_private import parse_flatten_op_sharding
from pallas_te._modes import default_modes
from pallas_te.kernels.target import Target
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes, Spec

type Arrays = tuple[jax.Array, ...]

_on_shards = contextvars.ContextVar("on_shards", default=False)


class Split(dict[str, Axes]):
    """The mesh axes that each named dimension is split over.

    Attributes:
      scattered: Axes of a product's contraction that also split a dimension of its result.
    """

    scattered: Mapping[str, Axes] = MappingProxyType({})

    def axes(self, names: Iterable[str] | None = None) -> Axes:
        """The mesh axes of the given dimensions, or of all dimensions."""
        return mesh_axes.flatten(self.get(name, ()) for name in (self if names is None else names))


def names(prefix: str, count: int) -> tuple[str, ...]:
    """Names for `count` dimensions."""
    return tuple(f"{prefix}{index}" for index in range(count))


def is_active() -> bool:
    """Whether the compiler may yet split arrays that are traced here."""
    mesh = jax.sharding.get_abstract_mesh()
    # No mesh does not mean one device: `jit(in_shardings=...)` shows none while tracing.
    return not _on_shards.get() and (mesh.empty or mesh_axes.device_count(mesh, mesh.auto_axes) > 1)


def call(
    target: Target,
    local: Callable[..., Any],
    operands: tuple[Any, ...],
    operand_dims: tuple[Any, ...],
    result_dims: Any,
    *,
    whole: tuple[str, ...] = (),
    contracted: tuple[str, ...] = (),
    scatterable: tuple[str, ...] = (),
    max_shards: Mapping[str, int] = MappingProxyType({}),
    like_results: int = 0,
) -> Any:
    """Computes `local(split, *shards)` on every device.

    Args:
      target: What runs.
      local: Works on shards, and makes any collective that the `Split` calls for.
      operands: Pytrees of arrays.
      operand_dims: The same pytrees, with each array's dimension names in one string.
      result_dims: The same for the result.
      whole: Dimensions that must not be split.
      contracted: Dimensions that a product sums over.
      scatterable: Dimensions of the product's result that `local` can reduce-scatter along.
      max_shards: For some dimensions, a number that the count of their shards has to divide.
      like_results: How many of the last arrays of `operands` are split as the results are after such a scatter.
    """
    mesh = jax.sharding.get_abstract_mesh()
    arrays, structure = jax.tree.flatten(operands)
    if not is_active() or target.backend == "interpret" or not all(x.size for x in arrays):
        result = local(Split(), *operands)
    else:
        count = len(arrays)  # `flat` outlives this trace, and so must not hold the arrays.

        @default_modes()
        def flat(split: Split, *shards: jax.Array) -> Arrays:
            token = _on_shards.set(True)
            try:
                return tuple(jax.tree.leaves(local(split, *jax.tree.unflatten(structure, shards[:count]))))
            finally:
                _on_shards.reset(token)

        markers = _markers(mesh)
        marker_dims = tuple((name,) for name in names("marker", len(markers)))
        partitioned_call = _PartitionedCall(
            local=flat,
            operands=_names_by_array(operand_dims) + marker_dims,
            results=_names_by_array(result_dims),
            whole=whole,
            contracted=contracted,
            scatterable=scatterable,
            max_shards=tuple(max_shards.items()),
            like_results=range(count - like_results, count),
            mesh=mesh,
        )
        result = jax.tree.unflatten(jax.tree.structure(result_dims), partitioned_call(*arrays, *markers))
    # Inside `shard_map`, a kernel's outputs come back typed as equal on every device.
    return mesh_axes.vary(result, mesh_axes.varying(arrays))


def _names_by_array(dims: Any) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(leaf.split()) for leaf in jax.tree.leaves(dims))


class _Proposal(NamedTuple):
    """The mesh axes that one array's sharding gives one dimension."""

    name: str
    axes: Axes
    size: int


@dataclasses.dataclass(frozen=True)
class _PartitionedCall:
    """`call` on flat tuples of arrays. `operands` and `results` have the names of each array's dimensions."""

    local: Callable[..., Arrays]
    operands: tuple[tuple[str, ...], ...]
    results: tuple[tuple[str, ...], ...]
    whole: tuple[str, ...]
    contracted: tuple[str, ...]
    scatterable: tuple[str, ...]
    max_shards: tuple[tuple[str, int], ...]
    like_results: range
    mesh: AbstractMesh

    def __call__(self, *arrays: jax.Array) -> Arrays:
        partitioned = custom_partitioning(functools.partial(self.local, Split()))
        # Shardy wants each list of special names in order of first appearance.
        used = dict.fromkeys(name for dims in self.operands + self.results for name in dims)
        partitioned.def_partition(
            self._partition,
            sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (self.operands, self.results)),
            reduction_factors=self.contracted,
            need_replication_factors=tuple(name for name in used if name in self.whole),
        )
        batchable = custom_vmap(partitioned.__call__)
        batchable.def_vmap(self._vmap)
        return batchable(*arrays)

    def _vmap(self, size: int, batched: list[bool], *arrays: jax.Array) -> tuple[Arrays, tuple[bool, ...]]:
        name = f"v{max(map(len, self.results))}"  # Unique, since each level of `vmap` lengthens the results.
        in_axes = tuple(0 if is_batched else None for is_batched in batched)

        def local(split: Split, *shards: jax.Array) -> Arrays:
            return jax.vmap(functools.partial(self.local, _without(split, name)), in_axes)(*shards)

        operands = tuple(
            (name, *dims) if is_batched else dims for dims, is_batched in zip(self.operands, batched, strict=True)
        )
        results = tuple((name, *dims) for dims in self.results)
        partitioned_call = dataclasses.replace(self, local=local, operands=operands, results=results)
        return partitioned_call(*arrays), (True,) * len(self.results)

    def _partition(self, mesh: Any, operands: Any, results: Any) -> Any:
        config = jax.config
        is_cached = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
        if is_cached and not config.jax_remove_custom_partitioning_ptr_from_cache_key:
            _warn_of_cache_misses()
        auto_mesh = mesh
        if self.mesh.manual_axes:
            mesh = AbstractMesh(self.mesh.axis_sizes, self.mesh.axis_names)
            auto_mesh = _identify(self.mesh, operands[-len(self.mesh.auto_axes) :])
        elif mesh.empty:
            raise ValueError(
                "pallas_te cannot tell which mesh this program's arrays are on. Call it under jax.set_mesh."
            )
        split = self._choose(auto_mesh, operands, results)

        def sharding(dims: tuple[str, ...], is_scattered: bool) -> NamedSharding:
            extra = split.scattered if is_scattered else {}
            return NamedSharding(auto_mesh, jax.P(*(split.axes([name]) + extra.get(name, ()) or None for name in dims)))

        def local(*shards: jax.Array) -> tuple[jax.Array, ...]:
            # This is traced while compiling, under whichever mesh is in force then. Shards have none.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return self.local(split, *shards)

        inputs = tuple(sharding(dims, index in self.like_results) for index, dims in enumerate(self.operands))
        return mesh, local, tuple(sharding(dims, True) for dims in self.results), inputs

    def _choose(self, mesh: Any, operands: Any, results: Any) -> Split:
        """Gives each mesh axis to one dimension. XLA reshards whichever arrays disagree.

        An elementwise kernel follows its first operand, so that a cast comes before any gather.
        A product keeps a split that its first two operands' contracted dimensions share, then follows its result.
        """

        def proposals_of(dims: tuple[tuple[str, ...], ...], arrays: Any) -> list[_Proposal]:
            proposals = []
            for array_dims, x in zip(dims, arrays, strict=True):
                proposals += [_Proposal(*entry) for entry in zip(array_dims, _spec(mesh, x), x.shape, strict=True)]
            return proposals

        # In order of priority.
        proposals = [p for p in proposals_of(self.operands, operands) if not p.name.startswith(("marker", "unread"))]
        if self.contracted:
            shared = []
            for name in self.contracted:
                lhs, rhs, *_ = (proposal for proposal in proposals if proposal.name == name)
                shared.append(_Proposal(name, mesh_axes.common_prefix(lhs.axes, rhs.axes), lhs.size))
            proposals = shared + proposals_of(self.results, results) + proposals
        split = Split()
        for name, axes, size in proposals:
            free = tuple(axis for axis in axes if axis not in split.axes())
            while dict(self.max_shards).get(name, size) % mesh_axes.device_count(mesh, free):
                free = free[:-1]
            if free and name not in split and name not in self.whole:
                split[name] = free
        scattered = {}
        for name, axes, size in proposals_of(self.results, results):
            if name in self.scatterable and size % mesh_axes.device_count(mesh, axes) == 0:
                extra = mesh_axes.beyond(axes, split.axes([name]), split.axes(self.contracted))
                if extra:
                    scattered[name] = extra
        split.scattered = scattered
        return split


@functools.cache
def _warn_of_cache_misses() -> None:
    warnings.warn(
        "Over Auto mesh axes pallas_te uses custom_partitioning, which puts a pointer in the key of JAX's persistent "
        "compilation cache, so every new process compiles again. To make the cache hit, call "
        "jax.config.update('jax_remove_custom_partitioning_ptr_from_cache_key', True), and clear the cache when you "
        "upgrade pallas_te. Explicit axes need neither.",
        stacklevel=2,
    )


def _without(split: Split, name: str) -> Split:
    """Under `vmap` each example has its own scale, so nothing is reduced across examples."""
    inner = copy.copy(split)
    inner.pop(name, None)
    return inner


def _spec(mesh: Any, array: Any) -> Spec:
    if isinstance(array.sharding, NamedSharding):
        return mesh_axes.as_spec(array.sharding.spec, array.ndim)
    (spec,) = parse_flatten_op_sharding(array.sharding._to_xla_hlo_sharding(array.ndim), mesh)
    return mesh_axes.as_spec(spec, array.ndim)


def _markers(mesh: AbstractMesh) -> list[jax.Array]:
    """For `_identify`: an array split over each Auto axis, when inside a partly manual `shard_map`."""
    axes = mesh.auto_axes if mesh.manual_axes else ()
    return [lax.with_sharding_constraint(jnp.arange(mesh.shape[axis]), jax.P(axis)) for axis in axes]


def _identify(mesh: AbstractMesh, markers: Any) -> AbstractMesh:
    """The mesh of Auto axes in which XLA describes one call's shardings.

    Inside a partly manual `shard_map` XLA gives no axis names, and numbers the devices afresh for
    each call. The markers, whose shardings we know, show the order of the axes in that numbering.
    """
    for order in itertools.permutations(mesh.auto_axes):
        candidate = AbstractMesh(tuple(mesh.shape[axis] for axis in order), order)
        expected = (NamedSharding(candidate, jax.P(axis))._to_xla_hlo_sharding(1) for axis in mesh.auto_axes)
        if all(
            _holders(x.sharding._to_xla_hlo_sharding(1)) == _holders(y) for x, y in zip(markers, expected, strict=True)
        ):
            return candidate
    raise ValueError(
        f"pallas_te cannot match XLA's shardings to mesh axes {mesh.auto_axes}. Make them manual or Explicit."
    )


def _holders(sharding: Any) -> list[set[int]]:
    """Which devices hold each shard of a vector."""
    if sharding.is_replicated():
        return []
    shards = sharding.tile_assignment_dimensions()[0]
    return [set(devices) for devices in np.reshape(sharding.tile_assignment_devices(), (shards, -1))]
