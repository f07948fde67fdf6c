"""The cases of the cast with an activation, or its gradient, fused in."""

import jax.numpy as jnp

from pallas_te import E4M3, E5M2
from pallas_te.kernels.cast.per_tensor import sweep
from pallas_te.kernels.expression import Dims, Expression, Request
from pallas_te.numerics.formulas import Activation, ActivationGradient

CASES = [
    ("gelu", 70, 100, jnp.float32),
    ("silu", 1, 1, jnp.bfloat16),
    ("relu", 64, 256, jnp.float16),
    ("squared_relu", 129, 64, jnp.bfloat16),
    ("geglu", 33, 130, jnp.float16),
    ("swiglu", 520, 128, jnp.bfloat16),
    ("reglu", 8, 70, jnp.float32),
    ("squared_reglu", 100, 192, jnp.bfloat16),
]


def expressions(name, z, dy):
    activation, dims = Activation(name), Dims(0, 1, 1)
    forward = Expression({"z": z}, {}, {}, activation, dims)
    return forward, Expression({"z": z, "dy": dy}, {}, {}, ActivationGradient(activation), dims)


def both_passes(target, name, z, dy):
    results = []
    for value, format in zip(expressions(name, z, dy), (E4M3, E5M2), strict=True):
        amax = sweep(target, value, Request(amax=True)).amax
        request = Request(format=format, plain=True, transposed=True, column_sums=format is E5M2)
        results.append(sweep(target, value, request, amax=amax))
    return results


def wide(target, name, z, dy):
    return [sweep(target, value, Request(wide=z.dtype)).wide for value in expressions(name, z, dy)]
