"""Lets a `jax.custom_jvp` rule give a tangent that is defined only by its pullback, as `jax.custom_vjp` does.

The point is that such a rule sees which operands are differentiated. So does `custom_vjp` with `symbolic_zeros`, but
it keeps one structure of residuals for a traced call. If a jitted function is differentiated with respect to different
operands, as two layers of one shape are when only one is trained, one pullback then gets the other's residuals.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

type FlatPullback = Callable[[Sequence[jax.Array], jax.Array], list[jax.Array]]


def no_tangent(x: jax.Array) -> SymbolicZero:
    """The tangent of a result that has no derivative."""
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


def tangent[R, T](result: jax.Array, tangents: T, residuals: R, pullback: Callable[[R, jax.Array], T]) -> jax.Array:
    """The tangent of `result`, whose transpose maps a cotangent to `pullback(residuals, cotangent)`.

    `tangents` is a pytree of the operands' tangents, and `pullback` returns one like it.
    """
    saved, structure = jax.tree.flatten(residuals)

    def flat_pullback(saved: Sequence[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(pullback(jax.tree.unflatten(structure, saved), cotangent))

    aval = jax.typeof(result).to_tangent_aval()
    return _tangent_p.bind(*saved, *jax.tree.leaves(tangents), saved=len(saved), aval=aval, pullback=flat_pullback)


def _transpose(cotangent: Any, *operands: Any, saved: int, aval: Any, pullback: FlatPullback) -> list[Any]:
    gradients = pullback(operands[:saved], ad.instantiate_zeros(cotangent))
    # JAX may have turned a tangent that it knows to be zero into a constant.
    wanted = map(ad.is_undefined_primal, operands[saved:])
    return [None] * saved + [gradient if on else None for gradient, on in zip(gradients, wanted, strict=True)]


def _batch(axis: Any, operands: Any, dims: Any, *, saved: int, aval: Any, pullback: FlatPullback) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _tangent_p.bind(*operands, saved=saved, aval=aval, pullback=pullback), None
    size, name, spmd_name = axis.size, axis.name, axis.spmd_name

    def batched_pullback(residuals: Sequence[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
        mapped = jax.vmap(pullback, (list(dims[:saved]), 0), axis_name=name, axis_size=size, spmd_axis_name=spmd_name)
        gradients = zip(mapped(list(residuals), cotangent), dims[saved:], strict=True)
        return [x.sum(0, dtype=x.dtype) if dim is None else jnp.moveaxis(x, 0, dim) for x, dim in gradients]

    batched_aval = unmapped_aval(size, 0, aval, axis.explicit_mesh_axis)
    return _tangent_p.bind(*operands, saved=saved, aval=batched_aval, pullback=batched_pullback), 0


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "pallas_te has no forward-mode derivatives, as for any custom_vjp function. In place of jax.jvp or "
        "jax.jacfwd, use jax.grad, jax.vjp or jax.jacrev."
    )


# Takes the residuals and then the tangents. It is linear in the tangents, and can only be transposed.
_tangent_p = Primitive("te_tangent")
_tangent_p.def_abstract_eval(lambda *_, aval, **__: aval)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
ad.primitive_jvps[_tangent_p] = _refuse
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _batch
