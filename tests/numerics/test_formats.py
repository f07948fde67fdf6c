"""The invariants of the integer and emulated formats, and what they refuse."""

import fractions
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_te as te
from pallas_te import Int, Matmul, MiniFloat, Quantizer, Recipe
from tests.support import oracle

KINDS = [{}, {"bound_at": "edge"}, {"half_shift": True}, {"signed": False}]
integers = st.builds(lambda bits, kind: Int(bits, **kind), st.integers(1, 22), st.sampled_from(KINDS))
minifloats = st.builds(MiniFloat, st.integers(-12, 0), st.integers(0, 12), st.integers(0, 23), scaled=st.booleans())
samples = st.integers(0, 2**16).map(lambda seed: oracle.uneven(seed, 6, 16, dtype=jnp.float32))


def integer_codes(format, x, bound):
    """The table of formats, from its own formulas."""
    p, top = format.bits, 2 ** (format.bits - 1) - 1
    if not format.signed:
        return np.clip(np.floor(x * (np.float32(2**p) / bound)), 0, 2**p - 1)
    if format.half_shift:
        return np.clip(np.floor(x * (np.float32(2 ** (p - 1)) / bound)) + 0.5, -top - 0.5, top + 0.5)
    return np.rint(np.clip(x * (np.float32(top + 0.5 * (format.bound_at == "edge")) / bound), -top, top))


@given(integers, samples)
def test_integer_codes_follow_their_formulas_and_eight_bits_take_a_byte(format, x):
    q = te.quantize(x, format, bound=1.5)
    assert np.array_equal(oracle.f64(q.data), integer_codes(format, np.asarray(x), np.float32(1.5)))
    assert np.array_equal(q.dequantize(), te.fake_quantize(x, format, bound=1.5))
    if not format.half_shift and format.bits <= 7 + format.signed:
        assert q.data.dtype == jnp.int8


@given(minifloats, samples)
def test_an_emulated_float_rounds_then_saturates_then_flushes(format, x):
    def rounded(value):
        step = fractions.Fraction(2) ** (math.frexp(value)[1] - 1 - format.sig_bits)
        size = min(round(abs(fractions.Fraction(value)) / step) * step, (2 - 2**-format.sig_bits) * 2**format.exp_max)
        return math.copysign(size if size >= 2**format.exp_min else 0, value)

    x = x**3
    scale = 2.0 ** -math.floor(math.log2(np.abs(x).max())) if format.scaled else 1
    expected = np.vectorize(rounded)(oracle.f64(x) * scale) / scale
    assert np.array_equal(te.fake_quantize(x, format), expected)


@given(
    integers | minifloats.filter(lambda format: format.scaled),
    samples,
    st.lists(st.integers(-40, 40), min_size=16, max_size=16),
)
def test_a_power_of_two_on_a_channel_and_its_bound_comes_out_exactly(format, x, exponents):
    bound, factor = np.linspace(0.3, 3, 16, dtype=np.float32), np.float32(2.0) ** np.float32(exponents)
    assert np.array_equal(
        te.fake_quantize(x * factor, format, bound=bound * factor), te.fake_quantize(x, format, bound=bound) * factor
    )
    by_channel = functools.partial(te.fake_quantize, format=Quantizer(format, "row"), axis=0)
    assert np.array_equal(by_channel(x * factor), by_channel(x) * factor)


def test_with_no_fraction_bits_every_tie_goes_up():
    assert te.fake_quantize(jnp.array([0.75, 1.5, -3, 6]), MiniFloat(-8, 8, 0)).tolist() == [1, 2, -4, 8]


@given(st.integers(2, 22), st.sampled_from(["nearest", "half_up"]))
def test_integers_round_trip_when_the_bound_is_the_largest(bits, rounding):
    top = 2 ** (bits - 1) - 1
    x = np.rint(np.linspace(-top, top, 96)).astype(np.float32).reshape(6, 16)
    assert np.array_equal(te.fake_quantize(x, Quantizer(Int(bits), rounding=rounding), bound=top), x)


def test_a_zero_bound_is_one_and_a_negative_one_is_off_channel_by_channel():
    x = jnp.full((2, 3), 0.3)
    fake = jax.jit(lambda bound: te.fake_quantize(x, Int(3), bound=bound))
    np.testing.assert_allclose(fake(jnp.array([0.0, 1.0, -1.0]))[0], [1 / 3, 1 / 3, 0.3], rtol=1e-6)


def test_a_power_of_two_scale_is_the_one_below():
    q = te.quantize(jnp.array([3.0, -1.1]), Quantizer(Int(8), power_of_two=True))
    assert (q.data.tolist(), float(q.scale_inv)) == ([96, -35], 1 / 32)


@pytest.mark.parametrize("format", [Int(4), Int(4, signed=False), MiniFloat(-3, 0, 2, scaled=True), te.E4M3], ids=repr)
@pytest.mark.parametrize("clip_gradient", [False, True])
def test_gradients_pass_straight_through_unless_told_to_stop_where_clipped(format, clip_gradient):
    x, quantizer = jnp.array([-3.0, -1, 0.3, 1, 3]), Quantizer(format, clip_gradient=clip_gradient)
    expected = [0, format != Int(4, signed=False), 1, 1, 0] if clip_gradient else [1] * 5
    for apply in (te.fake_quantize, lambda *args, bound: te.quantize(*args, bound=bound).dequantize()):
        dx, dbound = jax.grad(lambda x, bound, apply=apply: apply(x, quantizer, bound=bound).sum(), (0, 1))(x, 1.0)
        assert (dx.tolist(), dbound) == (expected, 0)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("granularity", ["tensor", "row"])
def test_clipping_to_a_bound_does_not_hide_what_is_not_finite(bad, granularity):
    x, quantizer = jnp.array([[1.0, bad]]), Quantizer(Int(8), granularity)
    assert not np.isfinite(te.fake_quantize(x, quantizer, bound=2.0)[0, 1])
    assert np.isnan(te.quantize(x, quantizer, bound=2.0).dequantize()).all()
    assert np.isnan(te.quantize(jnp.ones((1, 2)), quantizer, bound=bad).dequantize()).all()
    assert np.isnan(te.fake_quantize(jnp.ones(2), quantizer, bound=bad)).all()


ROW, X = Quantizer(Int(8), "row"), jnp.ones((4, 6))


def dense(matmul, **options):
    return te.dense(X, jnp.ones((6, 2)), recipe=Recipe(matmul, None, None), **options)


def on(backend, call):
    with te.backend(backend):
        return call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Int(0), ValueError, "bits must be an integer from 1 to 22, got 0"),
        (lambda: Int(23), ValueError, "from 1 to 22, got 23"),
        (lambda: Int(4.0), ValueError, "bits must be an integer"),
        (lambda: Int(4, signed=False, half_shift=True), ValueError, "signed=False cannot have it"),
        (lambda: Int(4, bound_at="max"), ValueError, "'center' or 'edge'"),
        (lambda: MiniFloat(3, -3, 2), ValueError, "exp_max must be an integer from 3 to 127, got -3"),
        (lambda: MiniFloat(-200, 3, 2), ValueError, "exp_min must be an integer from -126"),
        (lambda: MiniFloat(-3, 3, 24), ValueError, "sig_bits must be an integer from 0 to 23"),
        (lambda: Quantizer(Int), TypeError, "an Int or a MiniFloat, got <class"),
        (lambda: Quantizer(Int(8), rounding="up"), ValueError, "rounding must be"),
        (lambda: Quantizer(te.E4M3, rounding="half_up"), ValueError, "is for an Int"),
        (lambda: Quantizer(MiniFloat(-3, 3, 2), rounding="stochastic"), ValueError, "is for FP8 or an Int"),
        (lambda: Recipe(Matmul(ROW, ROW, reuse_codes=True), None, None), ValueError, "is for a Recipe's dlhs and drhs"),
        (lambda: Recipe(Matmul(ROW, None), Matmul(None, None, reuse_codes=True), None), ValueError, "product's rhs"),
        (lambda: te.fake_quantize(X, Int(8), bound=jnp.ones(4)), ValueError, r"shape, \(4, 6\), got shape \(4,\)"),
        (lambda: te.fake_quantize(X, Int(8), bound=1j), TypeError, "bound must be real"),
        (lambda: te.fake_quantize(X, ROW, axis=2), ValueError, "axis must name distinct dimensions"),
        (lambda: te.quantize(X, Int(8), bound=jnp.ones(6)), ValueError, "broadcast to the shape of the scales"),
        (lambda: te.quantize(X, ROW, bound=jnp.ones(6)), ValueError, r"scales, \(4, 1\), got shape \(6,\)"),
        (lambda: te.quantize(X, Int(8), bound=-1), ValueError, "cannot turn quantization off"),
        (lambda: te.quantize(X, Int(8), bound=1, scale=1), ValueError, "contradicts bound"),
        (lambda: dense(Matmul(ROW, ROW), lhs_bound=jnp.ones((2, 4, 6))), ValueError, "lhs_bound must be a scalar or"),
        (lambda: dense(Matmul(ROW, ROW), lhs_bound=X), ValueError, "along the contraction and along the rows"),
        (lambda: dense(Matmul(ROW, ROW), rhs_bound=jnp.ones((6, 1))), ValueError, "rhs_bound has shape"),
        (lambda: dense(Matmul(ROW, ROW), lhs_bound=jnp.ones(6), rhs_bound=1), ValueError, "with no rhs_bound"),
        (lambda: dense(te.BlockScaling().forward, lhs_bound=1), ValueError, "amax of a tensor or a row"),
        (lambda: te.dense(te.quantize(X, ROW), X.T, recipe=te.Int8(), lhs_bound=1), ValueError, "quantized already"),
        (lambda: te.dense(te.quantize(X, Quantizer(Int(4), "row")), X.T, recipe=te.Int8()), ValueError, r"to Int\(4\)"),
        (lambda: te.dense(X.astype(jnp.int8), X.T, recipe=te.Int8()), TypeError, "x must be bfloat16"),
        (lambda: on("interpret", lambda: te.quantize(X, Int(12))), ValueError, r"no kernel for a cast to Int\(12\)"),
        (lambda: on("pallas", lambda: dense(Matmul(ROW, Quantizer(te.E4M3)))), ValueError, "no kernel for a product"),
    ],
)
def test_what_cannot_be_is_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_on_hopper_a_format_with_no_kernel_takes_the_twins_with_one_warning():
    device = jax.sharding.AbstractDevice("NVIDIA H100", 132, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("d",), abstract_device=device)):
        with pytest.warns(UserWarning, match=r"no kernel for a cast to Int\(13\)") as caught:
            programs = [
                str(jax.make_jaxpr(lambda x: te.quantize(x, Int(13)).data)(x)) for x in (X, np.ones(3, np.float32))
            ]
        assert "te_cast" in str(jax.make_jaxpr(lambda x: te.quantize(x, te.E4M3).data)(X))
    assert len(caught) == 1
    assert not any("te_cast" in program for program in programs)
