"""An op's `shard_map` under a `vmap` whose examples Explicit mesh axes split, as experts often are.

JAX would leave those axes Explicit inside the `shard_map`, and a kernel cannot take a split operand. So the call waits,
as a primitive, until the `vmap` reaches it. It then becomes a `shard_map` over those axes too, with a plain `vmap` over
each device's own examples inside.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_te._jax_private import get_axis_env, remove_explicit_mesh_axis_names
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes

type Arrays = Sequence[jax.Array]
type ShardMap = Callable[[Callable[..., Any], Any, Any], Callable[..., Any]]


def axes() -> Axes:
    """The Explicit mesh axes that split the examples of an enclosing `vmap`."""
    return tuple(get_axis_env().explicit_mesh_axis_names)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """`shard_map(function, in_specs, out_specs)`, of flat lists of arrays."""

    shard_map: ShardMap
    function: Callable[..., Arrays]
    in_specs: tuple[jax.P, ...]
    out_specs: list[jax.P]

    def run(self, *operands: jax.Array) -> Arrays:
        return self.shard_map(self.function, self.in_specs, self.out_specs)(*operands)

    def mapped(self, split: Axes, in_axes: Sequence[int | None]) -> "_Call":
        """The same for a stack of examples that `split` splits."""

        def function(*shards: jax.Array) -> Arrays:
            with mesh_axes.example_axes(mesh_axes.example_axes.value + split):
                return jax.vmap(self.function, tuple(in_axes))(*shards)

        def stacked(spec: jax.P, dim: int | None = 0) -> jax.P:
            return spec if dim is None else jax.P(split or None, *spec)

        in_specs = tuple(map(stacked, self.in_specs, in_axes))
        return _Call(self.shard_map, function, in_specs, list(map(stacked, self.out_specs)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Pullback:
    """Takes the operands of `forward` and then its cotangents, and gives the gradients of the `moving` operands."""

    forward: _Call
    moving: list[int]

    def run(self, *arrays: jax.Array) -> Arrays:
        count = len(self.forward.in_specs)
        operands, cotangents = arrays[:count], list(arrays[count:])

        def of_moving(chosen: Arrays) -> Arrays:
            return _floats(self.forward.run(*self.joined(chosen, operands)))

        _, pullback = jax.vjp(of_moving, [operands[index] for index in self.moving])
        return pullback(cotangents)[0]

    def joined(self, chosen: Arrays, operands: Arrays) -> Arrays:
        """`operands`, with `chosen` in the place of those that move."""
        return list((dict(enumerate(operands)) | dict(zip(self.moving, chosen, strict=True))).values())

    def mapped(self, split: Axes, in_axes: Sequence[int | None]) -> "_Pullback":
        return _Pullback(self.forward.mapped(split, in_axes[: len(self.forward.in_specs)]), self.moving)


def _floats(arrays: Arrays) -> Arrays:
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]


def _defer(pending: _Call | _Pullback, *operands: jax.Array) -> Arrays:
    if not axes():
        return pending.run(*operands)
    with remove_explicit_mesh_axis_names(axes()):
        avals = tuple(jax.make_jaxpr(pending.run)(*operands).out_avals)
    return _deferred_p.bind(*operands, pending=pending, avals=avals)


def call(shard_map: ShardMap, function: Callable[..., Any], in_specs: Any, out_specs: Any, *arguments: Any) -> Any:
    """`shard_map(function, in_specs, out_specs)(*arguments)`."""
    operands, structure = jax.tree.flatten(arguments)
    flat_in_specs = tuple(jax.tree.leaves(jax.tree.broadcast(in_specs, arguments)))
    for spec in (*flat_in_specs, *jax.tree.leaves(out_specs)):
        if taken := [axis for axis in mesh_axes.flatten(map(mesh_axes.as_axes, spec)) if axis in axes()]:
            raise ValueError(
                f"Mesh axes {tuple(taken)} split the examples of a vmap, so they cannot split an operand or the "
                "result of one example too. Reshard the operand, or pass the whole batch instead of using vmap."
            )
    with remove_explicit_mesh_axis_names(axes()):
        results = jax.eval_shape(shard_map(function, in_specs, out_specs), *arguments)

    def flat_function(*shards: jax.Array) -> Arrays:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, shards)))

    flat = _Call(shard_map, flat_function, flat_in_specs, jax.tree.leaves(jax.tree.broadcast(out_specs, results)))
    return jax.tree.unflatten(jax.tree.structure(results), _defer(flat, *operands))


def _batch(axis: Any, operands: Arrays, dims: Any, *, pending: Any, avals: Any) -> tuple[Arrays, list[int | None]]:
    if all(dim is None for dim in dims):
        return _defer(pending, *operands), [None] * len(avals)
    split = axis.explicit_mesh_axis or ()
    # Each example has its own gradient, also of an operand that they share.
    in_axes = [None if dim is None and isinstance(pending, _Call) else 0 for dim in dims]
    stacks = [
        x if to is None else batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim, to in zip(operands, dims, in_axes, strict=True)
    ]
    return _defer(pending.mapped(split, in_axes), *stacks), [0] * len(avals)


def _jvp(operands: Arrays, tangents: Any, *, pending: _Call | _Pullback, avals: Any) -> tuple[Arrays, Arrays]:
    """For a `grad` inside the `vmap`. The backward pass has to wait too, so it saves the operands and casts again."""
    if isinstance(pending, _Pullback):
        raise NotImplementedError("pallas_te has no second-order derivatives.")
    pullback = _Pullback(pending, [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)])

    def forward(chosen: Arrays, operands: Arrays) -> tuple[Arrays, Arrays]:
        operands = pullback.joined(chosen, operands)
        return _defer(pending, *operands), operands

    def backward(operands: Arrays, cotangents: Arrays) -> tuple[Arrays, None]:
        return _defer(pullback, *operands, *_floats(cotangents)), None

    differentiable = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    differentiable.defvjp(forward, backward)
    moving = [[arrays[index] for index in pullback.moving] for arrays in (operands, tangents)]
    return jax.jvp(lambda chosen: differentiable(chosen, list(operands)), moving[:1], moving[1:])


_deferred_p = Primitive("te_deferred_shard_map")
_deferred_p.multiple_results = True
_deferred_p.def_abstract_eval(lambda *_, pending, avals: avals)
# Code that `vmap` passes by, since nothing in it is mapped, runs as it is.
mlir.register_lowering(_deferred_p, mlir.lower_fun(lambda *operands, pending, avals: pending.run(*operands)))
batching.fancy_primitive_batchers[_deferred_p] = _batch
ad.primitive_jvps[_deferred_p] = _jvp
