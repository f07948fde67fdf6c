"""The matmul of FP8, FP4 or int8 codes: its entry point and its twin."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels import devices
from pallas_te.kernels.groups import Groups
from pallas_te.kernels.launch import launch
from pallas_te.kernels.matmul import cublaslt, packed_scales
from pallas_te.kernels.matmul.blackwell import BlackwellMatmul
from pallas_te.kernels.matmul.config import TILE_K, Dtypes, MatmulConfig, MnMajor, Problem, terms_per_k_step
from pallas_te.kernels.matmul.cublaslt import K_MAJOR
from pallas_te.kernels.matmul.epilogue.fused import FusedEpilogue
from pallas_te.kernels.matmul.hopper import HopperMatmul
from pallas_te.kernels.matmul.schedule import SCHEDULES
from pallas_te.kernels.matmul.tuning import CUBLASLT, GemmChoice, GemmKey
from pallas_te.kernels.memory import TMA_ROWS, resize, round_up
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import E2M1, INT8, are_float8
from pallas_te.numerics.recipe import Accumulation
from pallas_te.numerics.scaling import can_combine, rescale
from pallas_te.numerics.scheme import TENSOR, ScaleScheme
from pallas_te.numerics.tiling import Tiling

MatmulKernel = HopperMatmul | BlackwellMatmul

MAX_INT8_TERMS = 2**17 - TILE_K  # An int32 holds any sum of this many products of int8 codes.


def add_bias(y: jax.Array, bias: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """Adds in float32 and rounds once."""
    return (y if bias is None else y.astype(jnp.float32) + bias.astype(jnp.float32)).astype(dtype)


def matmul_twin(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale_inv: Any,
    rhs_scale_inv: Any,
    bias: jax.Array | None,
    dtype: np.dtype,
    accumulation: Accumulation,
    scheme: ScaleScheme = TENSOR,
    mn_major: MnMajor = (False, False),
) -> jax.Array:
    """`matmul` in plain `jnp`. It sums in float32 under either accumulation."""
    lhs, rhs = map(_k_major, (lhs, rhs), mn_major)
    if scheme.is_two_level:
        product = _product_of_blocks(lhs, rhs, lhs_scale_inv.words, rhs_scale_inv.words, scheme)
        return add_bias(rescale(product, lhs_scale_inv.tensor, rhs_scale_inv.tensor), bias, dtype)
    if scheme.has_blocks:
        return add_bias(_product_of_blocks(lhs, rhs, lhs_scale_inv, rhs_scale_inv, scheme), bias, dtype)
    scales = _against_result(lhs_scale_inv, rhs_scale_inv, scheme)
    return add_bias(rescale(_product_of_codes(lhs, rhs), *scales), bias, dtype)


def _product_of_blocks(
    lhs: jax.Array, rhs: jax.Array, lhs_scale_inv: jax.Array, rhs_scale_inv: jax.Array, scheme: ScaleScheme
) -> jax.Array:
    spread = Tiling(scheme, 1, 1, contracts_rows=False).spread
    operands = (lhs, lhs_scale_inv), (rhs, rhs_scale_inv)
    lhs, rhs = (codes.astype(jnp.float32) * spread(scales, codes.shape) for codes, scales in operands)
    # bf16 holds any code times its packed scale, and a GPU multiplies it far faster.
    if scheme.is_packed and _can_multiply_bf16():
        lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
    return lax.dot_general(lhs, rhs, K_MAJOR, lax.Precision.HIGHEST, jnp.float32)


def _against_result(
    lhs_scale_inv: jax.Array, rhs_scale_inv: jax.Array, scheme: ScaleScheme
) -> tuple[jax.Array, jax.Array]:
    """Tensor or row scales, in shapes that broadcast against the result."""
    if scheme.is_per_row:
        return lhs_scale_inv[:, :, None], rhs_scale_inv[:, None, :]
    return lhs_scale_inv, rhs_scale_inv


def _k_major(codes: jax.Array, mn_major: bool) -> jax.Array:
    return codes.mT if mn_major else codes


def _can_multiply_bf16() -> bool:
    """On a CPU, jax 0.11 cannot run bf16 x bf16 = float32 once XLA has folded a transpose into the dot."""
    return jax.__version_info__ >= (0, 12) or devices.device().is_gpu


def _product_of_codes(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    if lhs.dtype == rhs.dtype == INT8:
        spans = (slice(start, start + MAX_INT8_TERMS) for start in range(0, max(lhs.shape[2], 1), MAX_INT8_TERMS))
        sums = (lax.dot_general(lhs[..., k], rhs[..., k], K_MAJOR, preferred_element_type=jnp.int32) for k in spans)
        return functools.reduce(jnp.add, (total.astype(jnp.float32) for total in sums))
    if not (are_float8(lhs.dtype, rhs.dtype) and _can_multiply_bf16()):
        return lax.dot_general(lhs.astype(jnp.float32), rhs.astype(jnp.float32), K_MAJOR, lax.Precision.HIGHEST)
    # bf16 holds every code. Left as FP8, the codes could get a GPU's short accumulator whatever was asked for.
    return lax.dot_general(lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16), K_MAJOR, None, jnp.float32)


@functools.cache
def _warn_of_wide_e5m2() -> None:
    warnings.warn(
        "cuBLASLt cannot multiply E5M2 by E5M2, so XLA widens those codes and multiplies them in bf16, with no gain "
        "in speed. Use E4M3 for one operand.",
        stacklevel=2,
    )


def choose(target: Target, key: GemmKey) -> GemmChoice:
    """cuBLASLt if the target says so, or else what was tuned for `key`, or else the estimate's favourite."""
    if target.cublaslt and not key.ragged:
        if not key.suits_cublaslt:
            if key.scheme.has_blocks:
                raise ValueError("XLA cannot give cuBLASLt block scales. Use matmul='pallas', or another recipe.")
            raise ValueError("cuBLASLt cannot multiply E5M2 by E5M2. Use matmul='pallas', or E4M3 for one operand.")
        return CUBLASLT
    tuned = dict(target.tuned).get(key)
    if isinstance(tuned, MatmulConfig) and not key.allows(tuned, target.chip):
        warnings.warn(f"Ignoring the tuned {tuned} for {key}: {target.chip} has no such kernel.", stacklevel=2)
        tuned = None
    if tuned is None or (isinstance(tuned, MatmulConfig) and tuned.cluster > target.sms):
        return key.default(target.sms, target.chip)
    return tuned


@functools.partial(jax.jit, static_argnums=(0, 6, 7, 8, 9, 10), inline=True)
def matmul(
    target: Target,
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale_inv: Any,
    rhs_scale_inv: Any,
    bias: jax.Array | None,
    dtype: np.dtype,
    accumulation: Accumulation,
    config: GemmChoice | None = None,
    scheme: ScaleScheme = TENSOR,
    mn_major: MnMajor = (False, False),
) -> jax.Array:
    """Computes `(lhs @ rhs.mT) * lhs_scale_inv * rhs_scale_inv + bias`, all batches in one launch.

    Args:
      target: What runs.
      lhs: FP8, E2M1 or int8 codes, `(batch, m, k)`.
      rhs: Codes, `(batch, n, k)`, in the format of `lhs` or, for FP8, the other one.
      lhs_scale_inv: In `Tiling`'s kernel layout for `scheme`: a scalar, `(batch, m)` or `(batch, k / span, m)`.
        NVFP4's come as a `TwoLevel`.
      rhs_scale_inv: The same, with `n` for `m`.
      bias: `(n,)` or `None`.
      dtype: The result's dtype.
      accumulation: See `Matmul`. int8 ignores it, and so does Blackwell's kernel, whose accumulator is float32.
      config: Overrides the target's choice of configuration, or of cuBLASLt.
      scheme: The right operand's. If that has square blocks, the left operand has 1 x 128 blocks.
        Blocks need precise accumulation.
      mn_major: Whether each operand is `(batch, k, m or n)` instead. Unless the target `reads_mn_major`,
        XLA transposes such an operand.

    Returns:
      `(batch, m, n)`.
    """
    if not target.reads_mn_major:
        lhs, rhs = map(_k_major, (lhs, rhs), mn_major)
        mn_major = False, False
    # These views are dead code unless the twin or cuBLASLt runs.
    lhs_view, rhs_view = map(_k_major, (lhs, rhs), mn_major)
    (batch, m, _), (_, n, k) = lhs_view.shape, rhs_view.shape
    problem = Problem(batch, m, n, k)
    arguments = lhs_view, rhs_view, lhs_scale_inv, rhs_scale_inv, bias, dtype, accumulation
    wants_cublaslt = target.cublaslt and are_float8(lhs.dtype, rhs.dtype)
    if 0 in problem or (target.backend == "xla" and not wants_cublaslt):
        return matmul_twin(*arguments, scheme)
    _check_codes(lhs, rhs, scheme)
    key = GemmKey.of(lhs, rhs, bias is not None, dtype, accumulation, scheme, mn_major)
    if target.backend == "xla" and not key.suits_cublaslt:
        if not scheme.has_blocks:
            _warn_of_wide_e5m2()
        return matmul_twin(*arguments, scheme)
    config = config or choose(target, key)
    if isinstance(config, str):
        if lhs.dtype == INT8:
            return matmul_twin(*arguments, scheme)
        scales = _against_result(lhs_scale_inv, rhs_scale_inv, scheme)
        return cublaslt.matmul(lhs_view, rhs_view, *scales, bias, dtype, accumulation)
    y = launch_kernel(target, key, config, (lhs, rhs, lhs_scale_inv, rhs_scale_inv), bias)["out"]
    y = resize(y, (batch * config.split_k, m, n))
    return y if config.split_k == 1 else add_bias(y.reshape(batch, config.split_k, m, n).sum(1), bias, dtype)


def _check_codes(lhs: jax.Array, rhs: jax.Array, scheme: ScaleScheme) -> None:
    if scheme.is_two_level:
        if not lhs.dtype == rhs.dtype == E2M1.dtype:
            raise TypeError(f"NVFP4's scales are for E2M1 codes, got codes in {lhs.dtype} and {rhs.dtype}.")
    elif not (lhs.dtype == rhs.dtype == INT8 or are_float8(lhs.dtype, rhs.dtype)):
        raise TypeError(
            f"Tensor cores multiply FP8 by FP8 or int8 by int8, got codes in {lhs.dtype} and {rhs.dtype}. "
            "Give both operands one kind of format, or use backend 'xla'."
        )


def launch_kernel(
    target: Target,
    key: GemmKey,
    config: MatmulConfig,
    scaled_codes: tuple[jax.Array, jax.Array, Any, Any],
    bias: jax.Array | None,
    fused: FusedEpilogue | None = None,
    groups: Groups | None = None,
    **operands: jax.Array,
) -> dict[str, jax.Array]:
    """The padded outputs of the target's kernel. `operands` are the fused epilogue's. A split K takes no bias."""
    lhs, rhs, lhs_scale_inv, rhs_scale_inv = scaled_codes
    problem, scheme, is_unsplit = key.problem, key.scheme, config.split_k == 1
    if not (key.ragged and lhs.dtype.itemsize == 2):
        _check_codes(lhs, rhs, scheme)
    if scheme.is_packed and (target.chip != "blackwell" or lhs.dtype == INT8):
        raise ValueError(
            f"Tensor cores apply MX scales only to FP8 on Blackwell, and NVFP4's to E2M1, got {lhs.dtype} on "
            f"{target.chip}."
        )
    if scheme.is_two_level:
        (lhs_scale_inv, operands["lhs_tensor_scale_inv"]), (rhs_scale_inv, operands["rhs_tensor_scale_inv"]) = (
            (scales.words, scales.tensor.ravel()) for scales in (lhs_scale_inv, rhs_scale_inv)
        )
    if (key.ragged or target.chip == "blackwell") and not key.allows(config, target.chip):
        raise ValueError(f"{target.chip.title()}'s kernel cannot run {config} on {key if key.ragged else problem}.")
    if is_unsplit and bias is not None:
        operands["bias"] = resize(bias, (round_up(problem.n, config.tile_n),))
    has_bias, stored = "bias" in operands, Dtypes(lhs.dtype, rhs.dtype, np.dtype(key.out if is_unsplit else "float32"))
    if groups is not None:
        operands |= SCHEDULES[key.ragged].tables(groups, stored.tile_k)
    problem = key.in_bytes
    promotes = _must_promote(problem, config, scheme, lhs.dtype)
    kernel: MatmulKernel
    if target.chip == "blackwell":
        kernel = BlackwellMatmul(
            problem, config, stored, promotes, has_bias, target.sms, scheme, key.mn_major, fused, key.ragged
        )
    else:
        is_precise = promotes if lhs.dtype == INT8 else key.accumulation == "precise"
        accumulation: Accumulation = "precise" if is_precise else "fast"
        kernel = HopperMatmul(
            problem, config, stored, accumulation, has_bias, target.sms, scheme, fused, key.ragged, key.mn_major
        )
        if scheme.is_2d:
            squares = rhs_scale_inv[..., :: scheme.block_rows]  # Each is stored once for every row.
            in_use = (
                True if groups is None else lax.broadcasted_iota(jnp.int32, (1, 1, problem.m), 2) < groups.used_rows
            )
            operands["can_combine_scales"] = (
                can_combine(jnp.where(in_use, lhs_scale_inv, 1), squares).astype(jnp.int32).reshape(1)
            )
    return launch(
        kernel,
        target,
        lhs=_padded_codes(lhs),
        rhs=_padded_codes(rhs),
        lhs_scale_inv=_padded_scales(lhs_scale_inv, scheme, config.tile_m * config.cluster),
        rhs_scale_inv=_padded_scales(rhs_scale_inv, scheme, config.tile_n),
        **operands,
    )


def _must_promote(problem: Problem, config: MatmulConfig, scheme: ScaleScheme, codes: np.dtype) -> bool:
    """Whether each k-step has to move to a float32 total: to take block scales, or before an int32 overflows."""
    return scheme.needs_promotion or (codes == INT8 and config.k_steps(problem) * TILE_K > MAX_INT8_TERMS)


def _padded_codes(codes: jax.Array) -> jax.Array:
    """Pads to whole swizzled groups of rows, whichever dimension is last. TMA fills the rest of a tile with zeros."""
    batch, rows, columns = codes.shape
    return resize(codes, (batch, round_up(rows, TMA_ROWS), round_up(columns, terms_per_k_step(codes.dtype))))


def _padded_scales(scales: jax.Array, scheme: ScaleScheme, tile: int) -> jax.Array:
    if scheme.is_global:
        return scales.ravel()
    if scheme.is_packed:
        return packed_scales.as_operand(scales, scheme)
    *lead, rows = scales.shape
    return resize(scales, (*lead, round_up(rows, tile)))
