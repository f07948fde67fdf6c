"""The modes of Blackwell's matmul, and its comparison with the float64 product."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_te.harness import catalogue
from pallas_te.kernels.matmul import matmul
from pallas_te.kernels.matmul.config import MatmulConfig
from pallas_te.numerics.nvfp4 import TwoLevel
from pallas_te.numerics.scheme import BLOCK, MX, NV_BLOCK, ROW, SQUARE, TENSOR, ScaleScheme
from tests.support import oracle
from tests.support.helpers import target_of
from tests.support.kernels.hopper_matmul import scale_shapes
from tests.support.nvfp4 import E2M1
from tests.support.oracle import E4M3, E5M2

PAIR, INT8, BF16, F32 = MatmulConfig(128, 256, 2), (np.int8, np.int8), np.dtype(jnp.bfloat16), np.dtype("f4")
K_MAJOR = False, False


class Mode(NamedTuple):
    scheme: ScaleScheme
    formats: tuple
    mn_major: tuple[bool, bool]
    dtype: np.dtype
    has_bias: bool


MODES = {
    "tensor": Mode(TENSOR, (E4M3, E4M3), K_MAJOR, BF16, True),
    "lhst": Mode(TENSOR, (E5M2, E5M2), (True, False), np.dtype("f2"), False),
    "rhst": Mode(TENSOR, (E5M2, E4M3), (False, True), BF16, False),
    "botht": Mode(TENSOR, (E4M3, E5M2), (True, True), F32, False),
    "row": Mode(ROW, (E4M3, E4M3), K_MAJOR, BF16, True),
    "block": Mode(BLOCK, (E5M2, E4M3), K_MAJOR, F32, False),
    "blockbias": Mode(BLOCK, (E4M3, E4M3), K_MAJOR, BF16, True),
    "square": Mode(SQUARE, (E4M3, E4M3), K_MAJOR, BF16, True),
    "mx": Mode(MX, (E4M3, E4M3), K_MAJOR, BF16, True),
    "mxwide": Mode(MX, (E5M2, E4M3), K_MAJOR, F32, False),
    "nvfp4": Mode(NV_BLOCK, (E2M1, E2M1), K_MAJOR, BF16, True),
    "nvfp4wide": Mode(NV_BLOCK, (E2M1, E2M1), K_MAJOR, F32, False),
    "int8": Mode(TENSOR, INT8, (True, True), F32, True),
    "int8row": Mode(ROW, INT8, K_MAJOR, F32, False),
    "int8block": Mode(BLOCK, INT8, K_MAJOR, BF16, False),
    "int8square": Mode(SQUARE, INT8, K_MAJOR, F32, True),
}


def _add_the_catalogue():
    """A variant gets a mode unless the modes already have its orientations, and its scheme with its kind of codes."""
    for variant in itertools.chain(*catalogue.MATMULS["blackwell"]):
        schemes = {(mode.scheme, mode.formats == INT8) for mode in MODES.values()}
        orientations = {mode.mn_major for mode in MODES.values()}
        if (variant.scheme, variant.int8) not in schemes or variant.mn_major not in orientations:
            formats = INT8 if variant.int8 else (E4M3, E4M3)
            MODES[str(variant)] = Mode(variant.scheme, formats, variant.mn_major, BF16, True)


_add_the_catalogue()


def mx_words(exponents):
    """From bytes `(batch, rows, blocks)`. Whole tiles follow the recipe in JAX's `async_copy_scales_smem_to_tmem`."""
    batch, rows, count = exponents.shape
    if rows % 128:
        ordered = exponents.reshape(batch, rows, count // 4, 4).transpose(0, 2, 1, 3)
    else:
        tiles = exponents.reshape(batch, rows // 128, 4, 32, count // 4, 4).transpose(0, 1, 4, 3, 2, 5)
        ordered = tiles.swapaxes(1, 2)
    return np.ascontiguousarray(ordered).reshape(batch, count // 4, 4 * rows).view("<u4")


def operand(seed, batch, rows, k, dtype, scheme):
    """Codes, their scales, and the values that they stand for."""
    rng, slices = np.random.default_rng(seed), -(-k // 128)
    codes = (
        rng.integers(-128, 128, (batch, rows, k), np.int8)
        if dtype == np.int8
        else oracle.normal(seed, batch, rows, k, dtype=dtype)
    )
    if scheme.is_two_level:
        blocks, tensor = np.exp(rng.uniform(-7, 6, (batch, rows, 4 * -(-k // 64)))).astype(E4M3), np.float32(0.3 + seed)
        values = oracle.f64(codes) * oracle.f64(blocks)[..., np.arange(k) // 16] * float(tensor)
        return codes, TwoLevel(mx_words(blocks.view(np.uint8)), tensor), values
    if scheme.is_packed:
        exponents = rng.integers(124, 131, (batch, rows, 4 * slices), np.uint8)
        return codes, mx_words(exponents), oracle.f64(codes) * 2.0 ** (exponents[..., np.arange(k) // 32] - 127.0)
    shape = scale_shapes((batch, rows, rows, k), scheme)[0]
    scales = np.asarray(np.exp(rng.standard_normal(shape)), np.float32)
    if scheme.is_2d:
        scales = scales[..., np.arange(rows) // 128 * 128]
    return (
        codes,
        scales,
        oracle.f64(codes) * (scales[:, np.arange(k) // 128].mT if len(shape) == 3 else scales[..., None]),
    )


def check(backend, problem, mode, config=None):
    (batch, m, n, k), (scheme, formats, mn_major, dtype, has_bias) = problem, MODES[mode]
    lhs, lhs_scales, lhs_values = operand(0, batch, m, k, formats[0], scheme.as_1d)
    rhs, rhs_scales, rhs_values = operand(1, batch, n, k, formats[1], scheme)
    exact = lhs_values @ rhs_values.mT
    bias = np.float32(oracle.f64(oracle.normal(2, n)) * exact.std()) if has_bias else None
    codes = [x.mT if flag else x for x, flag in zip((lhs, rhs), mn_major, strict=True)]
    target = target_of(backend, "blackwell")
    y = matmul(target, *codes, lhs_scales, rhs_scales, bias, dtype, "precise", config, scheme, mn_major)
    accumulator = 2.0**-23 * k / 32 if backend == "pallas" else 0  # Each MMA truncates its sum to float32.
    assert y.dtype == dtype
    assert oracle.error(y, exact + (bias if has_bias else 0)) < oracle.rounding(dtype) + accumulator
