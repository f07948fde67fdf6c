"""Sum, softmax and LayerNorm in an emulated format, against worked examples and an oracle in Python's own numbers."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_te as te
from pallas_te import MiniFloat, emulated
from tests.support.helpers import shaped, with_gradients
from tests.support.layouts import cpu_mesh

array = functools.partial(jnp.array, dtype=jnp.float32)
FINE, COARSE, FULL = MiniFloat(-8, 7, 3), MiniFloat(-3, 3, 1), MiniFloat(-126, 127, 23)
OPS = {
    "sum": lambda x, format, accumulator, **axis: emulated.sum(x, accumulator, keepdims=True, **axis),
    "softmax": lambda x, format, accumulator, **axis: emulated.softmax(x, format, accumulator=accumulator, **axis),
    "layer_norm": lambda x, format, accumulator, **axis: emulated.layer_norm(
        x, format, accumulator=accumulator, **axis
    ),
}


@pytest.fixture
def quick_compiles():
    """Overrides the fixture that turns XLA's optimizations off: these tests are about what they do to a rounding."""


def rounded(format, value):
    """A float64 result as float32, which for one arithmetic step is float32's own result, and then in the format."""
    value = float(np.float32(value))
    if format is None or not math.isfinite(value):
        return value
    step = 2.0 ** (math.frexp(value)[1] - 1 - format.sig_bits)
    size = min(round(abs(value) / step) * step, 2.0**format.exp_max * (2 - 2.0**-format.sig_bits))
    return math.copysign(size if size >= 2.0**format.exp_min else 0, value)


def sum_of(row, format, accumulator):
    return [functools.reduce(lambda total, term: rounded(accumulator, total + term), row, 0.0)]


def softmax_of(row, format, accumulator):
    d = functools.partial(rounded, format)
    powers = [d(math.exp(d(d(x) - max(map(d, row))))) for x in row]
    return [d(power * d(1 / d(*sum_of(powers, format, accumulator)))) for power in powers]


def layer_norm_of(row, format, accumulator, scale=None, bias=None, epsilon=1e-6):
    d = functools.partial(rounded, format)
    epsilon = d(max(epsilon, 2.0**format.exp_min))
    share = d(1 / d(len(row))) or epsilon
    mean = d(d(*sum_of(map(d, row), format, accumulator)) * share)
    centered = [d(x - mean) for x in row]
    variance = d(d(*sum_of([d(c * c) for c in centered], format, accumulator)) * share)
    factor = d(d(variance + epsilon) ** -0.5)
    if scale is None:
        return [d(c * factor) for c in centered]
    return [d(d(c * d(factor * d(s))) + d(b)) for c, s, b in zip(centered, scale, bias, strict=True)]


def expected(name, x, format, accumulator, axis=-1, **options):
    oracle = {"sum": sum_of, "softmax": softmax_of, "layer_norm": layer_norm_of}[name]
    rows = np.asarray(x, np.float64)
    return np.apply_along_axis(lambda row: oracle(row.tolist(), format, accumulator, **options), axis, rows)


def normal(seed, *shape):
    return 2 * np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_a_sum_rounds_after_each_addition_from_the_left():
    assert emulated.sum(array([0.001, 100]), MiniFloat(-8, 8, 1)) == 96
    rows = array([[8, 1, 1, 1, 1] + [0] * 11, [1, 1, 1, 1, 8] + [0] * 11, [1] * 16])
    assert emulated.sum(rows, MiniFloat(-8, 8, 2)).tolist() == [8, 12, 8]


@pytest.mark.parametrize(
    ("format", "accumulator", "y"),
    [
        (FINE, FINE, [0.03515625, 0.09375, 0.25, 0.6875]),
        (FINE, None, [0.03125, 0.0859375, 0.234375, 0.625]),
        (COARSE, COARSE, [0, 0, 0.25, 0.75]),
    ],
)
def test_worked_softmax(format, accumulator, y):
    assert emulated.softmax(array([0, 1, 2, 3]), format, accumulator=accumulator).tolist() == y


@pytest.mark.parametrize(("format", "y"), [(FINE, [-1.125, -0.5625, 0, 1.75]), (COARSE, [-1, -0.5, 0, 1.5])])
def test_worked_layer_norm(format, y):
    x = array([[1, 2, 3, 6], [2, 2, 2, 2]])
    assert emulated.layer_norm(x, format, jnp.ones(4), jnp.zeros(4), accumulator=format).tolist() == [y, [0] * 4]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("name", OPS)
@pytest.mark.exhaustive(unless="-1$")
def test_every_rounding_survives_compilation(name, seed):
    rng = np.random.default_rng(seed)
    format, accumulator = (
        MiniFloat(-int(rng.integers(2, 12)), int(rng.integers(2, 9)), int(rng.integers(0, 11))) for _ in range(2)
    )
    accumulator, axis = accumulator if seed % 3 else None, int(rng.integers(-3, 3))
    x = normal(seed, *rng.integers(2, 20, 3)) * np.float32(2.0) ** int(rng.integers(-1, 3))
    if name == "layer_norm" and seed % 2:
        scale, bias = normal(seed + 1, 2, x.shape[axis])
        y = emulated.layer_norm(x, format, scale, bias, accumulator=accumulator, epsilon=0.3, axis=axis)
        options = {"scale": scale.tolist(), "bias": bias.tolist(), "epsilon": 0.3}
    else:
        y, options = jax.jit(lambda x: OPS[name](x, format, accumulator, axis=axis))(x), {}
    np.testing.assert_array_equal(y, expected(name, x, format, accumulator, axis, **options))


def test_a_product_and_a_sum_are_not_contracted_even_with_all_of_float32s_bits():
    x, (scale, bias) = normal(0, 8, 64), normal(1, 2, 64)
    norm = functools.partial(emulated.layer_norm, format=FULL, scale=scale)
    np.testing.assert_array_equal(norm(x, bias=bias), np.asarray(norm(x)) + bias)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.exhaustive(unless="bfloat16")
def test_a_narrow_input_made_in_the_same_program_stays_rounded(dtype):
    x, format = normal(0, 64, 16), MiniFloat(-8, 7, 6)
    y = jax.jit(lambda x: emulated.layer_norm(x.astype(dtype), format))(x)
    assert y.dtype == dtype
    np.testing.assert_array_equal(np.float64(y), expected("layer_norm", x.astype(dtype), format, None))


def test_a_reciprocal_length_that_flushes_is_replaced_by_epsilon():
    x = normal(0, 3, 40) / 4
    assert rounded(COARSE, 1 / rounded(COARSE, 40)) == 0
    np.testing.assert_array_equal(emulated.layer_norm(x, COARSE), expected("layer_norm", x, COARSE, None))


def test_several_axes_are_summed_in_row_major_order():
    x = normal(0, 3, 4, 5)
    rows = x.transpose(1, 0, 2).reshape(4, 15)
    np.testing.assert_array_equal(emulated.sum(x, FINE, axis=(2, 0)), expected("sum", rows, None, FINE)[:, 0])
    assert emulated.sum(x, FINE, axis=None) == expected("sum", x.ravel(), None, FINE)[0]


def test_the_format_saturates_where_float32_overflows_and_infinities_pass():
    wide, x = MiniFloat(-126, 127, 7), array([[3e38, 3e38], [np.inf, 1], [np.nan, 1]])
    np.testing.assert_array_equal(emulated.sum(x, wide), [wide.max, np.inf, np.nan])


def test_a_masked_logit_has_no_weight_and_no_gradient():
    step = jax.jit(with_gradients(lambda x: emulated.softmax(x, FINE)))
    y, (dx,) = step(array([1, 2, 3]), array([0, -np.inf, 0]))
    assert (y.tolist(), dx.tolist()) == ([0.5, 0, 0.5], [-0.5, 0, 0.5])


def test_a_sums_gradient_is_a_plain_sums_even_where_it_saturates():
    _, (dx,) = jax.jit(with_gradients(lambda x: emulated.sum(x, COARSE, axis=0)))(
        array([0.3, 7]), jnp.full((3, 2), 9.0)
    )
    np.testing.assert_array_equal(dx, array([[0.3, 7]] * 3))


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
@pytest.mark.exhaustive(unless="layer_norm")
def test_gradients_pass_straight_through_each_rounding(name):
    format, (x, dy), (scale, bias) = MiniFloat(-30, 30, 12), normal(0, 2, 4, 8), normal(1, 2, 8)
    ours, plain, operands = {
        "softmax": (lambda x: emulated.softmax(x, format, accumulator=format), jax.nn.softmax, (x,)),
        "layer_norm": (
            lambda x, *affine: emulated.layer_norm(x, format, *affine, accumulator=format),
            lambda x, scale, bias: jax.nn.standardize(x, epsilon=1e-6) * scale + bias,
            (x, scale, bias),
        ),
    }[name]
    actual, wanted = (jax.jit(with_gradients(function))(dy, *operands)[1] for function in (ours, plain))
    for a, b in zip(actual, wanted, strict=True):  # At most 16 roundings lie on any path.
        assert np.linalg.norm(a - b) < 16 * 2.0**-13 * np.linalg.norm(b)


@pytest.mark.parametrize("way", ["vmap", "explicit", "auto", "manual", "manual over explicit"])
@pytest.mark.parametrize("name", OPS)
@pytest.mark.exhaustive(unless="^(softmax-explicit|sum-manual)$")
def test_neither_a_mesh_nor_vmap_changes_a_bit(name, way):
    x = normal(0, 4, 12)
    op = functools.partial(OPS[name], format=FINE, accumulator=FINE)
    with jax.set_mesh(cpu_mesh(way)):
        if "manual" in way:
            names = {"d"} if "over" in way else set()
            op = jax.shard_map(op, in_specs=P("d"), out_specs=P("d"), axis_names=names)
        op = jax.vmap(op) if way == "vmap" else op
        placed = jax.device_put(x, P("d") if way == "manual" else P("d", "t"))
        y, dx = jax.jit(lambda x: (op(x), jax.grad(lambda x: op(x).sum())(x)))(placed)
    np.testing.assert_array_equal(y, expected(name, x, FINE, FINE))
    assert np.isfinite(dx).all()
    if way == "explicit" and name != "sum":
        assert y.sharding == placed.sharding


@pytest.mark.parametrize("name", OPS)
@pytest.mark.exhaustive(unless="sum")
def test_the_program_does_not_grow_with_the_axis(name):
    op = jax.jit(functools.partial(OPS[name], format=FINE, accumulator=FINE))
    assert len({op.lower(shaped(2, size)).as_text().count("\n") for size in (8, 100_000)}) == 1


@pytest.mark.parametrize("name", OPS)
def test_an_empty_axis(name):
    y = OPS[name](np.zeros((2, 0), np.float32), FINE, FINE)
    assert y.tolist() == ([[0], [0]] if name == "sum" else [[], []])


ONES = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: emulated.sum(ONES, te.Int(8)), TypeError, r"accumulator must be a MiniFloat.*got Int\(8\)"),
        (lambda: emulated.softmax(ONES, te.E4M3), TypeError, "format must be a MiniFloat.*got E4M3"),
        (lambda: emulated.softmax(ONES, MiniFloat(-3, 3, 2, scaled=True)), ValueError, "format must be unscaled"),
        (lambda: emulated.layer_norm(ONES, FINE, accumulator=8), TypeError, "accumulator must be a MiniFloat"),
        (lambda: emulated.softmax(ONES.astype(jnp.bfloat16), MiniFloat(-8, 7, 8)), TypeError, "bfloat16, which cannot"),
        (lambda: emulated.sum(ONES.astype(jnp.float16), MiniFloat(-8, 16, 3)), TypeError, "float16, which cannot"),
        (lambda: emulated.sum(ONES.astype(jnp.float16), MiniFloat(-22, 8, 3)), TypeError, "float16, which cannot"),
        (lambda: emulated.sum(ONES.astype(jnp.int32), FINE), TypeError, "x must be bfloat16, float16 or float32"),
        (lambda: emulated.sum(ONES, FINE, axis=2), ValueError, "axis must name distinct dimensions"),
        (lambda: emulated.softmax(ONES, FINE, axis=(1, -1)), ValueError, "axis must name distinct dimensions"),
        (lambda: emulated.layer_norm(ONES, FINE, ONES[0], axis=0), ValueError, r"scale must have shape \(2,\)"),
        (lambda: emulated.layer_norm(ONES, FINE, epsilon=-1), ValueError, "epsilon must be a non-negative"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
