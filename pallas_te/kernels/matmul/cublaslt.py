"""FP8 matmuls in the one form that reaches cuBLASLt under XLA's default flags.

XLA offers every dot to Triton first. There a product of dequantized operands is multiplied in bf16, and a plain
product of codes gets the short accumulator whatever precision it asks for. But Triton has neither FP8 dot
algorithm, so a dot that names either goes to cuBLASLt, or fails to compile.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from pallas_te.kernels import xla_flags
from pallas_te.kernels.memory import resize, round_up
from pallas_te.numerics.recipe import Accumulation
from pallas_te.numerics.scaling import rescale

K_MAJOR = (((2,), (2,)), ((0,), (0,)))
_ALIGNMENT = 16  # Of every dimension. XLA would pad too, but its slice keeps the scale out of the call.
# XLA splits K for results of up to 2**21 elements, and then applies the scale by itself, rounded to bf16.
_FEWEST_ELEMENTS_FOR_ONE_CALL = 2**23
_ALGORITHMS = {
    "fast": lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM,
    "precise": lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32,
}


def matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale_inv: jax.Array,
    rhs_scale_inv: jax.Array,
    bias: jax.Array | None,
    dtype: np.dtype,
    accumulation: Accumulation,
) -> jax.Array:
    """`kernels.matmul.matmul` for inverse scales that broadcast against the result.

    A large bf16 result with scalar scales takes one call. Any other result is written in float32, and finished by XLA.
    """
    (batch, m, _), n = lhs.shape, rhs.shape[1]

    def in_two_passes(algorithm: Any, lhs: jax.Array, rhs: jax.Array, scales: Any, bias: Any) -> jax.Array:
        product = lax.dot_general(_aligned(lhs), _aligned(rhs), K_MAJOR, algorithm, jnp.float32)
        y = rescale(resize(product, (batch, m, n)), *scales)
        return (y if bias is None else y + bias.astype(jnp.float32)[None, None]).astype(dtype)

    @custom_vmap
    def in_one_call(lhs: jax.Array, rhs: jax.Array, scales: Any, bias: Any) -> jax.Array:
        product = lax.dot_general(_aligned(lhs), _aligned(rhs), K_MAJOR, _ALGORITHMS[accumulation], dtype)
        # XLA moves a scalar factor into the call, which takes it in float32, and so drops this conversion.
        y = product * (scales[0] * scales[1]).astype(dtype)
        if bias is not None:
            y += resize(bias.astype(dtype), y.shape[2:])[None, None]
        return resize(lax.optimization_barrier(y), (batch, m, n))

    on_gpu = functools.partial(in_two_passes, _ALGORITHMS[accumulation])

    @in_one_call.def_vmap
    def mapped(size: int, in_batched: Any, *operands: Any) -> tuple[jax.Array, bool]:
        # Each example has its own scales, and a call takes one pair.
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(in_batched))
        return jax.vmap(on_gpu, in_axes)(*operands), True

    is_one_call = (
        dtype == jnp.bfloat16
        and lhs_scale_inv.ndim == rhs_scale_inv.ndim == 0
        and batch * m * n >= _FEWEST_ELEMENTS_FOR_ONE_CALL
        and xla_flags.given("xla_allow_excess_precision") is not False  # Or the scale would be rounded to bf16.
    )
    return lax.platform_dependent(
        lhs,
        rhs,
        (lhs_scale_inv, rhs_scale_inv),
        bias,
        cuda=in_one_call if is_one_call else on_gpu,
        default=functools.partial(in_two_passes, None),
    )


def _aligned(codes: jax.Array) -> jax.Array:
    batch, rows, k = codes.shape
    return resize(codes, (batch, round_up(rows, _ALIGNMENT), round_up(k, _ALIGNMENT)))
