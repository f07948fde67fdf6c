"""Makes the derivative of a custom gradient an error, where it would otherwise be zero.

A custom gradient here works from saved codes, which do not depend on anything as far as JAX can tell. So its results
get a tangent that cannot be computed. The error comes only if that tangent is needed: a gradient that goes through
`stop_gradient` or `sign`, as in first-order MAML or adversarial training, is as right as any other.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_MESSAGE = (
    "pallas_te has no second-order derivatives, and this differentiates a gradient of one of its ops, or a value that "
    "was computed along with one. For a gradient penalty, a Hessian or MAML, compute that part with JAX's or Flax's "
    "own operations: for a converted model, under pallas_te.autocast(None). If the inner gradient is meant as a "
    "constant, put jax.lax.stop_gradient on it."
)


def witness(inputs: Any) -> jax.Array:
    """A scalar for a forward pass to save, which has a tangent if any of `inputs` has."""
    return guarded(jnp.zeros((), jnp.float32), inputs)


@jax.custom_jvp
def guarded[T](results: T, inputs: Any) -> T:
    """`results`, which depend on `inputs` in a way that JAX cannot see."""
    return _never_transposed(results, inputs)


@jax.custom_vjp
def _never_transposed[T](results: T, inputs: Any) -> T:
    """Inside a `scan`, jax 0.11 drops the rule of `guarded` at the first `grad`, so the second one meets this."""
    del inputs
    return results


_never_transposed.defvjp(lambda results, _: (results, None), lambda *_: _refuse())


@functools.partial(guarded.defjvp, symbolic_zeros=True)
def _guarded_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    moving = [tangent for tangent in jax.tree.leaves(tangents) if not isinstance(tangent, SymbolicZero)]
    results = guarded(*primals)
    return results, jax.tree.map(lambda result: _unknown_p.bind(result, *moving), results)


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(_MESSAGE)


def _transpose(cotangent: Any, *operands: Any) -> list[None]:
    return [None] * len(operands) if isinstance(cotangent, ad.Zero) else _refuse()


# A tangent with the type of the first operand, linear in the others.
_unknown_p = Primitive("te_second_order")
_unknown_p.def_abstract_eval(lambda like, *_: like)
_unknown_p.def_impl(_refuse)
mlir.register_lowering(_unknown_p, _refuse)
ad.primitive_jvps[_unknown_p] = _refuse
ad.primitive_transposes[_unknown_p] = _transpose
batching.primitive_batchers[_unknown_p] = lambda operands, dims: (_unknown_p.bind(*operands), dims[0])
