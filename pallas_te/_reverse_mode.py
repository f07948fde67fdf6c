"""Lets a `jax.custom_jvp` rule give a tangent that is defined only by its pullback, as `jax.custom_vjp` does.

The point is that such a rule sees which operands are differentiated. So does `custom_vjp` with `symbolic_zeros`, but
it keeps one structure of residuals for a traced call. If a jitted function is differentiated with respect to different
operands, as two layers of one shape are when only one is trained, one pullback then gets the other's residuals.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

type Arrays = list[jax.Array]
type FlatPullback = Callable[[Arrays, Arrays], Arrays]


def is_differentiated(tangent: Any) -> bool:
    """Whether an operand's tangent, as a rule with `symbolic_zeros` gets it, may be anything but zero."""
    return tangent is not None and not isinstance(tangent, SymbolicZero)


def no_tangent(x: jax.Array) -> SymbolicZero:
    """The tangent of a result that has no derivative."""
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


def tangent[Y, T, R](result: Y, tangents: T, residuals: R, pullback: Callable[[R, Y], T]) -> Y:
    """The tangent of `result`, whose transpose maps a cotangent to `pullback(residuals, cotangent)`.

    All are pytrees. `tangents` are the operands', and `pullback` returns a tree like them.
    """
    saved, residual_tree = jax.tree.flatten(residuals)
    results, result_tree = jax.tree.flatten(result)

    def flat_pullback(saved: Arrays, cotangents: Arrays) -> Arrays:
        return jax.tree.leaves(pullback(residual_tree.unflatten(saved), result_tree.unflatten(cotangents)))

    avals = tuple(jax.typeof(x).to_tangent_aval() for x in results)
    flat = _tangent_p.bind(*saved, *jax.tree.leaves(tangents), saved=len(saved), avals=avals, pullback=flat_pullback)
    return result_tree.unflatten(flat)


def _transpose(cotangents: Any, *operands: Any, saved: int, avals: Any, pullback: FlatPullback) -> list[Any]:
    gradients = pullback(list(operands[:saved]), list(map(ad.instantiate_zeros, cotangents)))
    # JAX may have turned a tangent that it knows to be zero into a constant.
    wanted = map(ad.is_undefined_primal, operands[saved:])
    return [None] * saved + [gradient if on else None for gradient, on in zip(gradients, wanted, strict=True)]


def _batch(axis: Any, operands: Any, dims: Any, *, saved: int, avals: Any, pullback: FlatPullback) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _tangent_p.bind(*operands, saved=saved, avals=avals, pullback=pullback), [None] * len(avals)
    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}

    def batched_pullback(residuals: Arrays, cotangents: Arrays) -> Arrays:
        gradients = jax.vmap(pullback, (list(dims[:saved]), 0), **options)(residuals, cotangents)
        # An operand that all examples share gets the sum of their gradients.
        pairs = zip(gradients, dims[saved:], strict=True)
        return [x.sum(0, dtype=x.dtype) if dim is None else jnp.moveaxis(x, 0, dim) for x, dim in pairs]

    batched = tuple(unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis) for aval in avals)
    return _tangent_p.bind(*operands, saved=saved, avals=batched, pullback=batched_pullback), [0] * len(avals)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "pallas_te has no forward-mode derivatives, as for any custom_vjp function. In place of jax.jvp or "
        "jax.jacfwd, use jax.grad, jax.vjp or jax.jacrev."
    )


# Takes the residuals and then the tangents. It is linear in the tangents, and can only be transposed.
_tangent_p = Primitive("te_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(lambda *_, avals, **__: avals)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
ad.primitive_jvps[_tangent_p] = _refuse
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _batch
