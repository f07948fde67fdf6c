"""Values computed with AQT itself, in float32. Short decimals are exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te import Int, Matmul, MiniFloat, Quantizer, Recipe
from tests.support.helpers import with_gradients

PLAIN = (((1,), (0,)), ((), ()))
array = functools.partial(jnp.array, dtype=jnp.float32)
half_up = functools.partial(Quantizer, rounding="half_up")
each_mode = pytest.mark.parametrize("fake", [False, True], ids=["integer", "fake"])


def assert_is(actual, expected, rtol=0.0):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("format", "bound", "x", "codes"),
    [
        (Int(4), 3.5, [-5, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, 3.3, 5], [-7, -2, -1, 0, 1, 2, 3, 7, 7]),
        (Int(2, half_shift=True), 2, [-3, -1, -0.2, 0, 0.2, 1, 3], [-1.5, -0.5, -0.5, 0.5, 0.5, 1.5, 1.5]),
        (Int(1, half_shift=True), 1, [-2, -0.1, 0, 2], [-0.5, -0.5, 0.5, 0.5]),
        (Int(1), 1, [-2, -0.1, 0, 2], [0, 0, 0, 0]),
    ],
    ids=repr,
)
def test_signed_codes(format, bound, x, codes):
    q = te.quantize(array(x), half_up(format), bound=bound)
    assert_is(q.data, codes)
    assert_is(te.fake_quantize(array(x), half_up(format), bound=bound), np.array(codes) * float(q.scale_inv))


@pytest.mark.parametrize(
    ("bits", "codes", "values"),
    [(2, [0, 3, 2], [0, 4.5, 3]), (4, [0, 15, 8], [0, 5.625, 3]), (8, [0, 255, 134], [0, 5.9765625, 3.140625])],
)
def test_unsigned_codes(bits, codes, values):
    x, quantizer = array([-0.5, 6.2, 3.141]), half_up(Int(bits, signed=False))
    q = te.quantize(x, quantizer, bound=6)
    assert_is(q.data, codes)
    assert_is(q.dequantize(), values)
    assert_is(te.fake_quantize(x, quantizer, bound=6), values)


@pytest.mark.parametrize(
    ("granularity", "scale", "codes"),
    [("row", [[2, 0.5]], [[2, -4], [-7, 1], [2, 7]]), ("tensor", 0.5, [[1, -4], [-2, 1], [0, 7]])],
)
def test_weights_at_their_amax(granularity, scale, codes):
    w, quantizer = array([[1, -8], [-3.5, 2], [0.75, 14]]), half_up(Int(4), granularity)
    q = te.quantize(w, quantizer, axis=0)
    assert (q.data.dtype, q.format, q.data.tolist(), (1 / q.scale_inv).tolist()) == (jnp.int8, Int(4), codes, scale)
    assert_is(te.fake_quantize(w, quantizer, axis=0), np.divide(codes, scale))


def test_an_emulated_float_unscaled_and_scaled():
    x = array([0.11, 0.12, 1.125, 1.375, -1.625, 13, 15, 1000, np.inf])
    assert_is(te.fake_quantize(x, MiniFloat(-3, 3, 2)), [0, 0.125, 1, 1.5, -1.5, 12, 14, 14, np.inf])
    x, scaled = array([0.3, 0.5, 1.1, 5.5, 7, 100]), MiniFloat(-3, 3, 2, scaled=True)
    assert_is(te.fake_quantize(x, scaled, bound=6), [0, 0.5, 1, 6, 7, 56])
    assert_is(te.quantize(x, scaled, bound=6).dequantize(), [0, 0.5, 1, 6, 7, 56])


X, W = array([[1.2, -0.6], [4, 0.3]]), array([[1, -0.875], [3.5, 7]])


def bounded(x, w, bound, fake, format=Int(4), **options):  # noqa: B008
    recipe = Recipe(Matmul(half_up(format), half_up(format, "row"), fake=fake), None, None)
    return te.dot_general(x, w, PLAIN, recipe=recipe, lhs_bound=bound, **options)


@each_mode
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_product_with_a_bound_for_the_tensor_or_each_channel(fake, dtype):
    x, w = X.astype(dtype), W.astype(dtype)
    assert_is(y := bounded(x, w, 3.5, fake), [[-0.75, -4.5], [5.25, 0]])
    assert_is(bounded(x, w, [[3.5, 1.75]], fake), [[-0.75, -4.5], [4.375, -1.75]])
    assert y.dtype == dtype


def test_the_integer_product_folds_channel_scales_into_the_weights():
    w, bound = array([[7, -3.5], [1, 1.75]]), array([[3.5, 1.75]])
    assert_is(bounded(X, w, bound, False), [[6, -4.5], [25, -11.75]])
    assert_is(bounded(X, w, bound, True), [[6.5, -4.5], [24.75, -11.75]])


@each_mode
def test_a_negative_bound_turns_quantization_off_even_if_traced(fake):
    product = functools.partial(bounded, array([[-5]]), array([[-4.99]]), fake=fake)
    assert_is(product(-1), [[24.949999]], 1e-6)
    assert_is(jax.jit(product)(-1.0), [[24.949999]], 1e-6)
    assert_is(jax.jit(product)(3.5), [[3.5 * 4.99]], 1e-6)


@each_mode
def test_two_activations_with_bounds(fake):
    assert_is(bounded(X, W, 3.5, fake, rhs_bound=7), [[-1, -4.5], [5.5, 0]])


@each_mode
def test_half_shifted_operands(fake):
    y = bounded(X, W, 3.5, fake, Int(4, half_shift=True))
    assert_is(y, [[-0.9570312, -4.785156], [4.30664, 0]], 1e-6)


x, w = array([[1, -2, 7.5], [0.5, 3.75, -1.25]]), array([[1, -15], [2.5, 4], [-7.5, 7]])
g = array([[1, -3.75], [7.5, 2]])


def edge(bits, **options):
    return Quantizer(Int(bits, bound_at="edge", **options), "row")


def forward(lhs, rhs, operands=(x, w)):
    return te.dot_general(*operands, PLAIN, recipe=Recipe(Matmul(lhs, rhs), None, None))


def test_products_with_a_scale_for_each_slice():
    assert_is(forward(edge(8), edge(8)), [[-59.750866, 29.792387], [18.956747, -1.249135]], 1e-6)
    assert_is(forward(edge(4), edge(4)), [[-52, 34], [14.5, -1]])
    assert_is(forward(None, edge(4)), [[-55.5, 38], [16.75, -2]])
    binary = edge(1, half_shift=True)
    assert_is(forward(binary, binary), [[-14.0625, -28.125], [21.09375, -14.0625]], 1e-6)
    assert_is(forward(edge(8), edge(8), (0 * x, w)), np.zeros((2, 2)))


@pytest.mark.parametrize(
    ("quantizer", "reuse_codes", "dx", "dw"),
    [
        (None, True, [[53.5, -13, -37], [-20.5, 23, -36.5]], [[4.75, -2.75], [24.25, 14.5], [-0.5, -28.25]]),
        (
            None,
            False,
            [[57.25, -12.5, -33.75], [-22.5, 26.75, -42.25]],
            [[4.75, -2.75], [26.125, 15], [-1.875, -30.625]],
        ),
        (
            edge(4),
            True,
            [[46.666668, -11.2, -32.666668], [-19.6, 20.533335, -30.8]],
            [[4.2, -2.3333335], [21, 13.066667], [0, -24.733334]],
        ),
        (edge(4), False, [[49, -10.4, -31.5], [-28, 26.133335, -35]], [[4.666667, -2.2], [22.5, 14], [0, -26.5]]),
    ],
)
def test_backward_products_from_the_codes_or_the_original(quantizer, reuse_codes, dx, dw):
    backward = Matmul(quantizer, quantizer, reuse_codes=reuse_codes)
    product = te.make_dot_general(Recipe(Matmul(edge(4), edge(4)), backward, backward))
    _, gradients = with_gradients(lambda x, w: product(x, w, PLAIN))(g, x, w)
    for actual, expected in zip(gradients, (dx, dw), strict=True):
        assert_is(actual, expected, 1e-6 if quantizer else 0)


def test_an_operand_quantized_once_serves_in_place_of_the_array():
    qx, qw = te.quantize(x, edge(4)), te.quantize(w, edge(4), axis=0)
    assert (qx.data.tolist(), qx.scale_inv.ravel().tolist()) == ([[1, -2, 7], [1, 7, -2]], [1, 0.5])
    assert (qw.data.tolist(), qw.scale_inv.ravel().tolist()) == ([[1, -7], [2, 2], [-7, 4]], [1, 2])
    assert [leaf.dtype for leaf in jax.tree.leaves(qw)] == [jnp.int8, jnp.float32]
    assert_is(forward(edge(4), edge(4), (x, qw)), [[-52, 34], [14.5, -1]])


def test_stochastic_rounding_of_a_quarter():
    quantizer = Quantizer(Int(8), rounding="stochastic")
    codes = np.asarray(te.quantize(jnp.full(100_000, 2.25), quantizer, scale=1, key=jax.random.key(0)).data)
    assert set(codes.tolist()) == {2, 3}
    assert codes.mean() == pytest.approx(2.25, abs=4 * np.sqrt(0.25 * 0.75 / codes.size))
