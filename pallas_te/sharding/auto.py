"""Runs a kernel on shards where the compiler, not the program, decides the sharding.

Under an Auto mesh XLA would all-gather a bare kernel's operands without a word. `call` tells
Shardy how the dimensions relate, as an einsum does, and is called back with the result.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding

from pallas_te._jax_private import parse_flatten_op_sharding
from pallas_te.kernels.target import Target
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes, Spec

_on_shards = contextvars.ContextVar("on_shards", default=False)


class Split(dict[str, Axes]):
    """The mesh axes that each named dimension is split over."""

    def axes(self, names: Iterable[str] | None = None) -> Axes:
        """Those of the given dimensions, or of all."""
        return mesh_axes.flatten(self.get(name, ()) for name in (self if names is None else names))


def names(prefix: str, count: int) -> tuple[str, ...]:
    """Names for `count` dimensions."""
    return tuple(f"{prefix}{index}" for index in range(count))


def call(
    target: Target,
    local: Callable[..., Any],
    operands: tuple[Any, ...],
    operand_dims: tuple[Any, ...],
    result_dims: Any,
    *,
    whole: tuple[str, ...] = (),
    contracted: tuple[str, ...] = (),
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
    """
    mesh = jax.sharding.get_abstract_mesh()
    arrays, structure = jax.tree.flatten(operands)
    # No mesh does not mean one device: `jit(in_shardings=...)` shows none while tracing.
    may_be_split = mesh.empty or mesh_axes.device_count(mesh, mesh.auto_axes) > 1
    if not may_be_split or target.backend == "interpret" or _on_shards.get() or not all(x.size for x in arrays):
        result = local(Split(), *operands)
    else:

        def flat(split: Split, *shards: jax.Array) -> list[jax.Array]:
            token = _on_shards.set(True)
            try:
                return jax.tree.leaves(local(split, *structure.unflatten(shards)))
            finally:
                _on_shards.reset(token)

        dims = [tuple(tuple(leaf.split()) for leaf in jax.tree.leaves(tree)) for tree in (operand_dims, result_dims)]
        step = _Step(flat, dims[0], dims[1], whole, contracted, mesh)
        result = jax.tree.structure(result_dims).unflatten(step(*arrays))
    # Inside `shard_map`, a kernel's outputs come back typed as equal on every device.
    return mesh_axes.vary(result, mesh_axes.varying(arrays))


@dataclasses.dataclass(frozen=True)
class _Step:
    local: Callable[..., list[jax.Array]]
    operands: tuple[tuple[str, ...], ...]
    results: tuple[tuple[str, ...], ...]
    whole: tuple[str, ...]
    contracted: tuple[str, ...]
    mesh: AbstractMesh

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        partitioned = custom_partitioning(lambda *arrays: tuple(self.local(Split(), *arrays)))
        # Shardy wants each list of special names in order of first appearance.
        used = dict.fromkeys(name for dims in self.operands + self.results for name in dims)
        partitioned.def_partition(
            self._partition,
            sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (self.operands, self.results)),
            reduction_factors=self.contracted,
            need_replication_factors=tuple(name for name in used if name in self.whole),
        )
        batchable = custom_vmap(lambda *arrays: list(partitioned(*arrays)))
        batchable.def_vmap(self._vmap)
        return batchable(*arrays)

    def _vmap(self, size: int, batched: list[bool], *arrays: jax.Array) -> tuple[list[jax.Array], list[bool]]:
        name = (f"v{max(map(len, self.results))}",)  # Each level of `vmap` lengthens the results.
        in_axes = tuple(0 if is_batched else None for is_batched in batched)
        step = dataclasses.replace(
            self,
            local=lambda split, *shards: jax.vmap(functools.partial(self.local, _without(split, name[0])), in_axes)(
                *shards
            ),
            operands=tuple(name * is_batched + dims for dims, is_batched in zip(self.operands, batched, strict=True)),
            results=tuple(name + dims for dims in self.results),
        )
        return step(*arrays), [True] * len(self.results)

    def _partition(self, mesh: Any, operands: Any, results: Any) -> Any:
        if mesh.empty:  # Inside a partly manual `shard_map`, JAX passes neither mesh nor axis names.
            mesh = self._stand_in_mesh()
        split = self._choose(mesh, operands, results)

        def shardings(arrays: tuple[tuple[str, ...], ...]) -> tuple[NamedSharding, ...]:
            return tuple(
                NamedSharding(self._auto_part(mesh), jax.P(*(split.get(name) or None for name in dims)))
                for dims in arrays
            )

        return (
            mesh,
            lambda *shards: tuple(self.local(split, *shards)),
            shardings(self.results),
            shardings(self.operands),
        )

    def _stand_in_mesh(self) -> Any:
        if self.mesh.empty:
            raise ValueError(
                "pallas_te cannot tell which mesh this program's arrays are on. Call it under jax.set_mesh."
            )
        return AbstractMesh(self.mesh.axis_sizes, self.mesh.axis_names)

    def _auto_part(self, mesh: Any) -> Any:
        if not self.mesh.manual_axes:
            return mesh
        return AbstractMesh(tuple(mesh.shape[axis] for axis in self.mesh.auto_axes), self.mesh.auto_axes)

    def _spec(self, mesh: Any, array: Any) -> Spec:
        if isinstance(array.sharding, NamedSharding):
            return mesh_axes.as_spec(array.sharding.spec, array.ndim)
        (spec,) = parse_flatten_op_sharding(array.sharding._to_xla_hlo_sharding(array.ndim), self._auto_part(mesh))
        return mesh_axes.as_spec(spec, array.ndim)

    def _choose(self, mesh: Any, operands: Any, results: Any) -> Split:
        """Gives each mesh axis to one dimension. XLA reshards whichever arrays disagree.

        An elementwise kernel follows its first operand, so that a cast comes before any gather.
        A product keeps a split that both operands' contracted dimensions share, then follows its result.
        """

        def offers(dims: tuple[tuple[str, ...], ...], arrays: Any) -> list[tuple[str, Axes, int]]:
            return [
                offer
                for d, x in zip(dims, arrays, strict=True)
                for offer in zip(d, self._spec(mesh, x), x.shape, strict=True)
            ]

        wishes = offers(self.operands, operands)
        if self.contracted:
            shared = []
            for name in self.contracted:
                (_, lhs, size), (_, rhs, _) = (wish for wish in wishes if wish[0] == name)
                shared.append((name, mesh_axes.common_prefix(lhs, rhs), size))
            wishes = shared + offers(self.results, results) + wishes
        split = Split()
        for name, axes, size in wishes:
            free = tuple(axis for axis in axes if axis not in split.axes())
            if free and name not in split and name not in self.whole and size % mesh_axes.device_count(mesh, free) == 0:
                split[name] = free
        return split


def _without(split: Split, name: str) -> Split:
    """Under `vmap` each example has its own scale, so nothing is reduced across examples."""
    return Split({other: axes for other, axes in split.items() if other != name})
