"""NVFP4 as it is published, in NumPy. It shares no code with the library, and finds codes by searching the grid."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SIGNS = np.array([1 if sign == "+" else -1 for sign in "+++-+------+-+--"])
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
F32 = np.float32


def f64(x):
    return np.asarray(x).astype(np.float64)


def rotate(x):
    """Along the last dimension. A partial run at the end is left alone."""
    x, whole = f64(x).copy(), x.shape[-1] // 16 * 16
    runs = x[..., :whole].reshape(*x.shape[:-1], whole // 16, 16)
    x[..., :whole] = (runs * SIGNS @ HADAMARD / 4).reshape(*x.shape[:-1], whole)
    return x


def nearest(x):
    """A tie goes to the code whose place in the grid is even."""
    distances = np.abs(np.minimum(np.abs(f64(x)), 6)[..., None] - GRID)
    is_nearest = distances == distances.min(-1, keepdims=True)
    return np.copysign(GRID[(is_nearest * (2 - np.arange(8) % 2)).argmax(-1)], x)


class Cast(NamedTuple):
    """`scales` has an entry for each row's block, and `scaled` is what was rounded to the codes."""

    codes: np.ndarray
    scales: np.ndarray
    tensor_scale_inv: np.float32
    scaled: np.ndarray

    @property
    def values(self):
        scales = f64(self.scales).repeat(16, -1)[..., : self.codes.shape[-1]]
        return f64(self.codes) * scales * float(self.tensor_scale_inv)


def cast(x, *, square=False, four_over_six=False, amax=None):
    """Of x (..., free, contracted), rounded to nearest."""
    x = f64(x).astype(F32)
    *batch, free, k = x.shape
    height = 16 if square else 1
    padded = np.pad(x, [(0, 0)] * len(batch) + [(0, -free % height), (0, -k % 16)])
    blocks = padded.reshape(*batch, padded.shape[-2] // height, height, padded.shape[-1] // 16, 16)
    amax = F32(np.abs(x).max(initial=0) if amax is None else amax)
    scale = F32(6 * (256 if four_over_six else 448)) / amax if amax else F32(1)
    ideal = np.abs(blocks).max((-3, -1), keepdims=True) * (scale * F32(1 / 6))

    def candidate(wanted):
        block_scale = np.minimum(wanted, F32(448)).astype(E4M3).astype(F32)
        with np.errstate(divide="ignore", over="ignore"):
            scaled = blocks * np.minimum(F32(1) / (block_scale * (F32(1) / scale)), np.finfo(F32).max)
        errors = nearest(scaled) * f64(block_scale) / float(scale) - blocks
        return block_scale, scaled, np.square(errors).sum((-3, -1), keepdims=True)

    scales, scaled, error = candidate(ideal)
    if four_over_six:
        other_scales, other_scaled, other_error = candidate(ideal * F32(1.5))
        binade = np.ldexp(0.5, np.frexp(scales)[1]) / float(scale)
        is_better = (error - other_error > (binade / 64) ** 2) & (scales > 0)  # A smaller gain counts as a tie.
        scales, scaled = np.where(is_better, other_scales, scales), np.where(is_better, other_scaled, scaled)
    scaled, scales = (
        scaled.reshape(padded.shape)[..., :free, :k],
        scales[..., 0, :, 0].repeat(height, -2)[..., :free, :],
    )
    return Cast(nearest(scaled).astype(E2M1), scales.astype(E4M3), F32(1) / scale, scaled)
