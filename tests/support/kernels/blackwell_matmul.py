"""The modes of Blackwell's matmul, and its comparison with the float64 product."""

import jax.numpy as jnp
import numpy as np

from pallas_te.kernels.matmul import matmul
from pallas_te.kernels.matmul.config import MatmulConfig
from tests.support import oracle
from tests.support.helpers import target_of
from tests.support.oracle import E4M3, E5M2

PAIR, INT8, BF16, F32 = MatmulConfig(128, 256, 2), (np.int8, np.int8), np.dtype(jnp.bfloat16), np.dtype("f4")
K_LAST = False, False
# Scaling, formats, orientations, output and bias.
MODES = {
    "tensor": ("tensor", (E4M3, E4M3), K_LAST, BF16, True),
    "lhst": ("tensor", (E5M2, E5M2), (True, False), np.dtype("f2"), False),
    "rhst": ("tensor", (E5M2, E4M3), (False, True), BF16, False),
    "botht": ("tensor", (E4M3, E5M2), (True, True), F32, False),
    "row": ("row", (E4M3, E4M3), K_LAST, BF16, True),
    "block": ("block", (E5M2, E4M3), K_LAST, F32, False),
    "blockbias": ("block", (E4M3, E4M3), K_LAST, BF16, True),
    "square": ("square", (E4M3, E4M3), K_LAST, BF16, True),
    "mx": ("mx", (E4M3, E4M3), K_LAST, BF16, True),
    "mxwide": ("mx", (E5M2, E4M3), K_LAST, F32, False),
    "int8": ("tensor", INT8, (True, True), F32, True),
    "int8row": ("row", INT8, K_LAST, F32, False),
    "int8block": ("block", INT8, K_LAST, BF16, False),
    "int8square": ("square", INT8, K_LAST, F32, True),
}


def mx_words(exponents):
    """From bytes `(batch, rows, k / 32)`. Whole tiles follow the recipe in JAX's `async_copy_scales_smem_to_tmem`."""
    batch, rows, count = exponents.shape
    if rows % 128:
        ordered = exponents.reshape(batch, rows, count // 4, 4).transpose(0, 2, 1, 3)
    else:
        tiles = exponents.reshape(batch, rows // 128, 4, 32, count // 4, 4).transpose(0, 1, 4, 3, 2, 5)
        ordered = tiles.swapaxes(1, 2)
    return np.ascontiguousarray(ordered).reshape(batch, count // 4, 4 * rows).view("<u4")


def operand(seed, batch, rows, k, dtype, scaling):
    """Codes, their scales, and the values that they stand for."""
    rng, slices = np.random.default_rng(seed), -(-k // 128)
    codes = (
        rng.integers(-128, 128, (batch, rows, k), np.int8)
        if dtype == np.int8
        else oracle.normal(seed, batch, rows, k, dtype=dtype)
    )
    if scaling == "mx":
        exponents = rng.integers(124, 131, (batch, rows, 4 * slices), np.uint8)
        return codes, mx_words(exponents), oracle.f64(codes) * 2.0 ** (exponents[..., np.arange(k) // 32] - 127.0)
    shape = {"tensor": (), "row": (batch, rows)}.get(scaling, (batch, slices, rows))
    scales = np.asarray(np.exp(rng.standard_normal(shape)), np.float32)
    if scaling == "square":
        scales = scales[..., np.arange(rows) // 128 * 128]
    return (
        codes,
        scales,
        oracle.f64(codes) * (scales[:, np.arange(k) // 128].mT if len(shape) == 3 else scales[..., None]),
    )


def check(backend, problem, mode, config=None):
    (batch, m, n, k), (scaling, formats, k_first, dtype, has_bias) = problem, MODES[mode]
    lhs, lhs_scales, lhs_values = operand(0, batch, m, k, formats[0], scaling.replace("square", "block"))
    rhs, rhs_scales, rhs_values = operand(1, batch, n, k, formats[1], scaling)
    exact = lhs_values @ rhs_values.mT
    bias = np.float32(oracle.f64(oracle.normal(2, n)) * exact.std()) if has_bias else None
    codes = [x.mT if flag else x for x, flag in zip((lhs, rhs), k_first, strict=True)]
    target = target_of(backend, "blackwell")
    y = matmul(target, *codes, lhs_scales, rhs_scales, bias, dtype, "precise", config, scaling, k_first)
    accumulator = 2.0**-23 * k / 32 if backend == "pallas" else 0  # Each MMA truncates its sum to float32.
    assert y.dtype == dtype
    assert oracle.error(y, exact + (bias if has_bias else 0)) < oracle.rounding(dtype) + accumulator
