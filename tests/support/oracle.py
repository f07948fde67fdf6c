"""What the tests compare with: NumPy in float64, rounded by `ml_dtypes`. It shares no code with the library."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from tests.support import nvfp4
from tests.support.nvfp4 import f64

E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16


def normal(seed, *shape, dtype=BF16, deviation=1.0, mean=0.0):
    values = mean + deviation * np.random.default_rng(seed).standard_normal(shape)
    return jnp.asarray(np.asarray(values, np.float32).astype(dtype))


def error(actual, expected):
    """Relative L2 error. Infinite if `actual` has another shape or is not finite."""
    actual, expected = f64(actual), f64(expected)
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    difference = np.linalg.norm(actual - expected)
    return difference / np.linalg.norm(expected) if difference else 0.0


def rounding(dtype):
    """The relative L2 error that storing a float32 result in `dtype` may leave.

    One element is off by at most half of `eps`. float32 also has its own sums and exponentials.
    """
    return max(float(ml_dtypes.finfo(dtype).eps) / 2, 2e-6)


def cast(x, dtype, scale):
    top = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.clip(f64(x).astype(np.float32) * np.float32(scale), -top, top).astype(dtype)


def scale_for(x, dtype):
    amax = np.float32(np.abs(f64(x)).max(initial=0))
    return np.float32(ml_dtypes.finfo(dtype).max) / amax if amax else np.float32(1)


def fake_quantize(x, dtype):
    scale = scale_for(x, dtype)
    return f64(cast(x, dtype, scale)) / float(scale)


def block_amax(x, granularity):
    """For each element of x (..., free, contracted), the amax of all that share its scale."""
    x = np.abs(f64(x))
    height, width = {"tensor": x.shape[-2:], "row": (1, x.shape[-1])}.get(granularity, granularity)
    amax = np.zeros_like(x)
    for top in range(0, x.shape[-2], max(height, 1)):
        for left in range(0, x.shape[-1], max(width, 1)):
            block = ..., slice(top, top + height), slice(left, left + width)
            amax[block] = x[block].max(None if granularity == "tensor" else (-2, -1), keepdims=True)
    return amax


def scales_for(amax, dtype, power_of_two=False):
    top = float(ml_dtypes.finfo(dtype).max)
    amax = np.where(amax > 0, amax, top).astype(np.float32)
    return 2.0 ** np.floor(np.log2(top / f64(amax))) if power_of_two else f64(np.float32(top) / amax)


def rounded(x, quantizer):
    """x (..., free, contracted) as a product sees it."""
    if quantizer is None:
        return f64(x)
    if quantizer.granularity in ((1, 16), (16, 16)):
        return nvfp4.cast(x, square=quantizer.granularity == (16, 16), four_over_six=quantizer.four_over_six).values
    if quantizer.format.dtype == np.int8:
        amax = block_amax(x, quantizer.granularity).astype(np.float32)
        scales = np.float32(127) / np.where(amax > 0, amax, np.float32(1))
        return f64(np.rint(f64(x).astype(np.float32) * scales)) / f64(scales)
    scales = scales_for(block_amax(x, quantizer.granularity), quantizer.format.dtype, quantizer.power_of_two)
    return f64(cast(x, quantizer.format.dtype, scales)) / scales


def dense(recipe, x, w):
    """`x @ w` for matrices, or stacks of them: returns the output, and a function from its gradient to theirs."""

    def product(how, lhs, rhs):
        if how and how.hadamard:
            lhs, rhs = nvfp4.rotate(lhs), nvfp4.rotate(rhs)
        return rounded(lhs, how and how.lhs) @ rounded(rhs, how and how.rhs).mT

    x, w = f64(x), f64(w)
    return product(recipe.forward, x, w.mT), lambda dy: (
        product(recipe.dlhs, f64(dy), w),
        product(recipe.drhs, f64(dy).mT, x.mT).mT,
    )


def uneven(seed, *shape, dtype=BF16):
    """Normal samples whose size changes along every dimension, so that no two scales are alike."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape)
    for dim, size in enumerate(shape):
        x *= np.exp(rng.standard_normal(size) / 2).reshape(size, *[1] * (len(shape) - dim - 1))
    return jnp.asarray(x.astype(np.float32).astype(dtype))


def same_bytes(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return actual.dtype == expected.dtype and actual.shape == expected.shape and actual.tobytes() == expected.tobytes()


def assert_rounds_to(codes, exact, slack=1e-5):
    """Each code is the rounding of a value within `slack` of `exact`: float32 arithmetic may tip a tie."""
    codes, exact = np.asarray(codes), f64(exact)
    margin = slack * (np.abs(exact) + np.abs(exact).mean())
    low, high = (f64(cast(exact + sign * margin, codes.dtype, 1)) for sign in (-1, 1))
    assert codes.shape == exact.shape
    assert np.all((low <= f64(codes)) & (f64(codes) <= high))


def norm(x, scale=None, bias=None, *, centred, epsilon=1e-6, zero_centered=False):
    """Returns the output, and a function from its gradient to those of x, scale and bias."""
    x = f64(x)
    weight = (1.0 if scale is None else f64(scale)) + zero_centered
    deviation = x - centred * x.mean(-1, keepdims=True)
    rstd = (np.square(deviation).mean(-1, keepdims=True) + epsilon) ** -0.5
    unit, rows = deviation * rstd, tuple(range(x.ndim - 1))

    def pullback(dy):
        dy = f64(dy)
        g = dy * weight
        dx = rstd * (g - centred * g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True))
        return dx, (dy * unit).sum(rows), dy.sum(rows)

    return unit * weight + (0.0 if bias is None else f64(bias)), pullback


_FUNCTIONS = {
    ("gelu", "geglu"): lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    ("silu", "swiglu"): lambda x: x / (1 + np.exp(-x)),
    ("relu", "reglu"): lambda x: x * (x.real > 0),
    ("squared_relu", "squared_reglu"): lambda x: x * x * (x.real > 0),
}
ACTIVATIONS = {name: 1 + gated for names in _FUNCTIONS for gated, name in enumerate(names)}


def activation(name, z):
    """For z of shape (..., parts, features), returns the output and its pullback."""
    function = next(f for names, f in _FUNCTIONS.items() if name in names)
    z, step = f64(z), 1e-30
    probed = function(z[..., 0, :] + 1j * step)  # The complex step gives the slope to full precision.
    value, slope = probed.real, probed.imag / step
    if ACTIVATIONS[name] == 1:
        return value, lambda dy: (f64(dy) * slope)[..., None, :]
    return value * z[..., 1, :], lambda dy: np.stack([f64(dy) * z[..., 1, :] * slope, f64(dy) * value], -2)


def product(subscripts, lhs, rhs):
    """An einsum under current scaling: returns the output, and a function from its gradient to the operands'."""
    inputs, out = subscripts.split("->")
    left, right = inputs.split(",")
    lhs, rhs = fake_quantize(lhs, E4M3), fake_quantize(rhs, E4M3)

    def pullback(dy):
        dy = fake_quantize(dy, E5M2)
        return np.einsum(f"{out},{right}->{left}", dy, rhs, optimize=True), np.einsum(
            f"{out},{left}->{right}", dy, lhs, optimize=True
        )

    return np.einsum(subscripts, lhs, rhs, optimize=True), pullback
