"""The cases of the cast with one scale a tensor."""

import jax.numpy as jnp
import pytest

from pallas_te import E4M3, E5M2
from pallas_te.kernels.cast.per_tensor import sweep
from pallas_te.kernels.expression import Dims, Expression, Request

MATRIX = Dims(0, 1, 1)


def amax_then_cast(target, request, dims, x):
    value = Expression.of(x, dims)
    return sweep(target, value, request, amax=sweep(target, value, Request(amax=True)).amax)


CASTS = [
    # shape, dims, dtype, format, plain, transposed, column_sums
    ((1, 1), MATRIX, jnp.bfloat16, E4M3, True, True, True),
    ((2000, 128), MATRIX, jnp.bfloat16, E5M2, True, True, True),  # Each block goes round its ring.
    ((67, 200), MATRIX, jnp.float16, E4M3, False, True, False),
    ((130, 321), MATRIX, jnp.float32, E5M2, True, True, False),
    ((5, 3, 1001), Dims(0, 2, 1), jnp.float32, E4M3, True, False, False),
    ((3, 9, 8, 2, 50), Dims(1, 2, 2), jnp.bfloat16, E4M3, True, True, True),
    ((72, 192), MATRIX, jnp.float16, E5M2, True, False, True),
]
each_cast = pytest.mark.parametrize(
    ("shape", "dims", "dtype", "wanted"),
    [(*case[:3], Request(format=case[3], plain=case[4], transposed=case[5], column_sums=case[6])) for case in CASTS],
    ids=[str(case[0]) for case in CASTS],
)
