"""The cases of the cast with an activation, or its gradient, fused in."""

import jax.numpy as jnp

from pallas_te.harness import catalogue
from pallas_te.kernels.cast import sweep
from pallas_te.kernels.expression import Dims, Expression, SweepRequest
from pallas_te.numerics.formulas import Activation, ActivationGradient
from tests.support.kernels.casts import run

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
    """The catalogue's casts of the activation and of its gradient, each after its amax."""
    variants = {variant.name: variant for variant in catalogue.CASTS}
    forward, backward = expressions(name, z, dy)
    return run(target, variants[f"{name} cast"], forward), run(target, variants[f"{name} backward cast"], backward)


def wide(target, name, z, dy):
    return [sweep(target, value, SweepRequest(wide=z.dtype)).wide for value in expressions(name, z, dy)]
