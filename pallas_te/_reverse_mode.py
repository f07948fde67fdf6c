"""`selective_vjp`: a custom gradient whose forward pass knows which operands are differentiated.

`jax.custom_vjp` with `symbolic_zeros` knows that too, but keeps one structure of residuals for a traced call. If a
jitted function is differentiated with respect to different operands, as two layers of one shape are when only one is
trained, one pullback then gets the other's residuals. So this is a `jax.custom_jvp`, whose tangent is a primitive that
can only be transposed.
"""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

type Arrays = list[jax.Array]
type FlatPullback = Callable[[Arrays, Arrays], list[Any]]

WEIGHT = "weight"  # In a dict among the arguments, the key of an array that receives a product's weight gradient.
_TOLERATED_BYTES = 2**23  # Of weight gradients that `vmap` builds only to sum them.


def selective_vjp(
    function: Callable[..., tuple[Any, Any]], forward: Callable[..., tuple[Any, Any, jax.tree_util.Partial]]
) -> Callable[..., tuple[Any, Any]]:
    """Gives `function` a reverse-mode derivative.

    Args:
      function: Takes pytrees of arrays, and returns a result and auxiliary arrays, which have no derivative.
      forward: Takes a tuple like the arguments, with `True` for each array that is differentiated, and then the
        arguments. It returns the same two values and a pullback, which holds the residuals. The pullback maps the
        result's cotangent to a tuple like the arguments, with `None` for each part that is not differentiated.
    """

    def primal(*arguments: Any) -> tuple[Any, Any]:
        result, aux = function(*arguments)
        return jax.tree.map(lambda x: _mapped_with(x, arguments), result), aux

    def forward_for_all(*arguments: Any) -> tuple[Any, Any]:
        result, aux, pullback = forward(jax.tree.map(lambda _: True, arguments), *arguments)
        return (result, aux), pullback

    # Under a second `grad`, jax 0.11 drops the JVP rule of a call inside a `scan`, and differentiates this instead.
    unselective = jax.custom_vjp(primal)
    unselective.defvjp(forward_for_all, lambda pullback, cotangents: pullback(cotangents[0]))

    def jvp(arguments: Any, tangents: Any) -> tuple[Any, Any]:
        wanted = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
        result, aux, pullback = forward(wanted, *arguments)
        no_tangents = jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), aux)
        marker = _mapped_with(jnp.zeros(0), lax.stop_gradient(arguments))
        return (result, aux), (_tangent(result, tangents, pullback, marker), no_tangents)

    selective = jax.custom_jvp(unselective)
    selective.defjvp(jvp, symbolic_zeros=True)
    return selective


def is_selective(equation: JaxprEqn) -> bool:
    """Whether the equation is a call of a `selective_vjp`, as the core of each of this package's ops is."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    calls = [inner for inner in equation.params["call_jaxpr"].eqns if inner.primitive.name == "custom_vjp_call"]
    return any(inner.primitive is _mapped_with_p for call in calls for inner in call.params["call_jaxpr"].eqns)


def _mapped_with(x: jax.Array, arguments: Any) -> jax.Array:
    """`x`, which `vmap` maps if it maps any of `arguments`.

    A result can be the same for all examples while their gradients differ, as when only a key is mapped. JAX would
    then sum the examples' cotangents, and give the sum to each example's pullback.
    """
    return _mapped_with_p.bind(x, *jax.tree.leaves(arguments))


def _batch_mapped_with(axis: Any, operands: Any, dims: Any) -> tuple[jax.Array, int | None]:
    (x, *others), dim = operands, dims[0]
    if dim is None and any(other is not None for other in dims):
        x, dim = jnp.broadcast_to(x, (axis.size, *x.shape)), 0
    return _mapped_with_p.bind(x, *others), dim


def _tangent(result: Any, tangents: Any, pullback: jax.tree_util.Partial, marker: jax.Array) -> Any:
    residuals, residual_tree = jax.tree.flatten((pullback, marker))
    results, result_tree = jax.tree.flatten(result)
    nonzero = {path: x for path, x in jax.tree.leaves_with_path(tuple(tangents)) if not isinstance(x, SymbolicZero)}
    paths = list(nonzero)

    def flat_pullback(residuals: Arrays, cotangents: Arrays) -> list[Any]:
        pullback, _ = jax.tree.unflatten(residual_tree, residuals)
        gradients = pullback(jax.tree.unflatten(result_tree, cotangents))
        return list(map(dict(jax.tree.leaves_with_path(gradients)).get, paths))

    avals = tuple(jax.typeof(x).to_tangent_aval() for x in results)
    weights = tuple(index for index, path in enumerate(paths) if path[-1] == jax.tree_util.DictKey(WEIGHT))
    options = {"saved": len(residuals), "weights": weights, "avals": avals, "pullback": flat_pullback}
    flat = _tangent_p.bind(*residuals, *nonzero.values(), **options)
    return jax.tree.unflatten(result_tree, flat)


def _transpose(cotangents: Any, *operands: Any, saved: int, pullback: FlatPullback, **_: Any) -> list[Any]:
    gradients = pullback(list(operands[:saved]), list(map(ad.instantiate_zeros, cotangents)))
    # JAX may have turned a tangent that it knows to be zero into a constant.
    wanted = map(ad.is_undefined_primal, operands[saved:])
    return [None] * saved + [gradient if on else None for gradient, on in zip(gradients, wanted, strict=True)]


def _batch(
    axis: Any, operands: Any, dims: Any, *, avals: Any, pullback: FlatPullback, **params: Any
) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _tangent_p.bind(*operands, avals=avals, pullback=pullback, **params), [None] * len(avals)
    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    residual_dims, tangent_dims = list(dims[: params["saved"]]), dims[params["saved"] :]

    def batched_pullback(residuals: Arrays, cotangents: Arrays) -> list[Any]:
        gradients = jax.vmap(pullback, (residual_dims, 0), **options)(residuals, cotangents)
        for index in params["weights"]:
            if tangent_dims[index] is None and gradients[index] is not None:
                _warn_of_shared_weight(gradients[index])
        return list(map(_for_operand, gradients, tangent_dims))

    batched = tuple(unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis) for aval in avals)
    return _tangent_p.bind(*operands, avals=batched, pullback=batched_pullback, **params), [0] * len(avals)


def _warn_of_shared_weight(gradients: jax.Array) -> None:
    examples, *shape = gradients.shape
    if examples > 1 and (size := gradients.size * gradients.dtype.itemsize) > _TOLERATED_BYTES:
        warnings.warn(
            f"Under vmap each example has its own scales, so the {examples} examples that share a weight of shape "
            f"{tuple(shape)} get a GEMM each, and {size / 2**20:,.0f} MiB of weight gradients. For one GEMM, give the "
            "op the whole batch: it takes any leading dimensions. Or write the product with jnp, and apply "
            "pallas_te.convert_function to the function that has the vmap inside it.",
            stacklevel=2,
        )


def _for_operand(gradients: jax.Array | None, dim: int | None) -> jax.Array | None:
    """From a gradient for each example. An operand that all examples share gets the sum."""
    if gradients is None:
        return None
    return gradients.sum(0) if dim is None else jnp.moveaxis(gradients, 0, dim)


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

_mapped_with_p = Primitive("te_mapped_with")
_mapped_with_p.def_abstract_eval(lambda x, *_: x)
_mapped_with_p.def_impl(lambda x, *_: x)
mlir.register_lowering(_mapped_with_p, lambda _, x, *__: [x])
batching.fancy_primitive_batchers[_mapped_with_p] = _batch_mapped_with
