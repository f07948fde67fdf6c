"""What the tests compare with: NumPy in float64, rounded by `ml_dtypes`. It shares no code with the library."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16


def normal(seed, *shape, dtype=BF16, deviation=1.0, mean=0.0):
    values = mean + deviation * np.random.default_rng(seed).standard_normal(shape)
    return jnp.asarray(np.asarray(values, np.float32).astype(dtype))


def f64(x):
    return np.asarray(x).astype(np.float64)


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
