"""The FP8 matmul: its entry point and its twin."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels import cublaslt
from pallas_te.kernels.launch import launch
from pallas_te.kernels.matmul_config import TILE_K, MatmulConfig, Problem, pick
from pallas_te.kernels.matmul_hopper import MatmulKernel
from pallas_te.kernels.memory import TMA_ROWS, resize, round_up
from pallas_te.kernels.target import Target
from pallas_te.kernels.tuning import CUBLASLT, Case, Choice
from pallas_te.numerics import scaling
from pallas_te.numerics.recipe import Accumulation

_K_MAJOR = (((2,), (2,)), ((0,), (0,)))


def add_bias(y: jax.Array, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """Adds in float32 and rounds once."""
    return (y if bias is None else y.astype(jnp.float32) + bias.astype(jnp.float32)).astype(dtype)


def matmul_twin(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale_inv: jax.Array,
    rhs_scale_inv: jax.Array,
    bias: jax.Array | None,
    dtype: np.dtype,
    accumulation: Accumulation,
) -> jax.Array:
    """`matmul` in plain `jnp`."""
    precision = lax.Precision.DEFAULT if accumulation == "fast" else lax.Precision.HIGHEST
    product = lax.dot_general(lhs, rhs, _K_MAJOR, precision, preferred_element_type=jnp.float32)
    return add_bias(scaling.rescale(product, lhs_scale_inv, rhs_scale_inv), bias, dtype)


def choose(target: Target, case: Case) -> Choice:
    """cuBLASLt if the target says so, or else what was tuned for `case`, or else the estimate's favourite."""
    if target.cublaslt:
        if target.backend != "xla" and not case.suits_cublaslt:
            raise ValueError("cuBLASLt cannot multiply E5M2 by E5M2. Use matmul='pallas', or E4M3 for one operand.")
        return CUBLASLT
    tuned = dict(target.tuned).get(case)
    if tuned is None or (isinstance(tuned, MatmulConfig) and tuned.cluster > target.sms):
        return pick(case.problem, target.sms)
    return tuned


@functools.partial(jax.jit, static_argnums=(0, 6, 7, 8), inline=True)
def matmul(
    target: Target,
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale_inv: jax.Array,
    rhs_scale_inv: jax.Array,
    bias: jax.Array | None,
    dtype: np.dtype,
    accumulation: Accumulation,
    config: Choice | None = None,
) -> jax.Array:
    """Computes `(lhs @ rhs.mT) * lhs_scale_inv * rhs_scale_inv + bias`, all batches in one launch.

    Args:
      target: What runs.
      lhs: FP8 codes, `(batch, m, k)`. Hopper needs K last in both operands.
      rhs: FP8 codes, `(batch, n, k)`, in either format.
      lhs_scale_inv: A float32 scalar.
      rhs_scale_inv: A float32 scalar.
      bias: `(n,)` or `None`.
      dtype: The result's dtype.
      accumulation: See `Matmul`.
      config: Overrides the target's choice of configuration, or of cuBLASLt.

    Returns:
      `(batch, m, n)`.
    """
    problem = batch, m, n, k = Problem(*lhs.shape[:2], *rhs.shape[1:])
    arguments = lhs, rhs, lhs_scale_inv, rhs_scale_inv, bias, dtype, accumulation
    if 0 in problem or (target.backend == "xla" and not target.cublaslt):
        return matmul_twin(*arguments)
    case = Case(*problem, lhs.dtype.name, rhs.dtype.name, np.dtype(dtype).name, accumulation, bias is not None)
    config = config or choose(target, case)
    if isinstance(config, str):
        return cublaslt.matmul(*arguments)
    whole = config.split_k == 1
    fused_bias = {"bias": resize(bias, (round_up(n, config.tile_n),))} if whole and bias is not None else {}
    out_dtype = np.dtype(dtype if whole else jnp.float32)
    y = launch(
        MatmulKernel(problem, config, (lhs.dtype, rhs.dtype, out_dtype), accumulation, bool(fused_bias), target.sms),
        target,
        lhs=resize(lhs, (batch, round_up(m, TMA_ROWS), round_up(k, TILE_K))),
        rhs=resize(rhs, (batch, round_up(n, TMA_ROWS), round_up(k, TILE_K))),
        lhs_scale_inv=lhs_scale_inv.reshape(1),
        rhs_scale_inv=rhs_scale_inv.reshape(1),
        **fused_bias,
    )["out"]
    y = resize(y, (batch * config.split_k, m, n))
    return y if whole else add_bias(y.reshape(batch, config.split_k, m, n).sum(1), bias, dtype)
