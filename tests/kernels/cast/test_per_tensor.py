"""The tile kernel on plain arrays: amax, cast, transpose and column sums."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te import E4M3, E5M2
from pallas_te.kernels.cast.per_tensor import sweep
from pallas_te.kernels.expression import Dims, Expression, Request
from tests.support import oracle
from tests.support.helpers import WIDE, each_backend, shaped, target_of
from tests.support.kernels.compiled import H100, compile_soundly
from tests.support.kernels.tensor_casts import MATRIX, amax_then_cast, each_cast


@each_backend
@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [oracle.BF16, np.float16])
def test_every_16_bit_value_casts_as_ml_dtypes_does_after_clipping(backend, format, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    request = Request(format=format, plain=True, transposed=True)
    for scale in (1.0, 0.3721):
        out = sweep(target_of(backend), Expression.of(jnp.asarray(x), MATRIX), request, scale=jnp.float32(scale))
        expected = oracle.cast(x, format.dtype, scale)
        is_nan = np.isnan(x.astype(np.float32))
        for codes in (np.asarray(out.plain), np.asarray(out.transposed).T):
            assert oracle.same_bytes(codes[~is_nan], expected[~is_nan])
            assert np.isnan(oracle.f64(codes[is_nan])).all()


@each_backend
@each_cast
def test_a_cast_uses_the_amax_and_writes_what_was_asked(backend, shape, dims, dtype, wanted):
    x = oracle.normal(0, *shape, dtype=dtype, deviation=3)
    out = jax.jit(functools.partial(amax_then_cast, target_of(backend), wanted, dims))(x)

    scale = oracle.scale_for(x, wanted.format.dtype)
    np.testing.assert_allclose(out.scale_inv, 1 / scale, rtol=5e-7)  # A GPU divides to within 2 ulp.
    rows = range(dims.batch, dims.batch + dims.rows)
    assert (out.plain is not None, out.transposed is not None) == (wanted.plain, wanted.transposed)
    if wanted.plain:
        oracle.assert_rounds_to(out.plain, oracle.f64(x) * scale, slack=5e-7)
    if wanted.transposed:
        oracle.assert_rounds_to(
            out.transposed, np.moveaxis(oracle.f64(x) * scale, rows, range(-len(rows), 0)), slack=5e-7
        )
    if wanted.column_sums:
        assert oracle.error(out.column_sums, oracle.f64(x).sum(tuple(range(rows.stop)))) < 1e-6


@pytest.mark.offline
@each_cast
def test_the_same_casts_compile(shape, dims, dtype, wanted):
    compile_soundly(functools.partial(amax_then_cast, H100, wanted, dims), shaped(*shape, dtype=dtype))


@each_backend
@pytest.mark.parametrize("planted", [-1000.0, np.inf, np.nan])
@pytest.mark.parametrize("index", [(0, 0), (299, 332)])
def test_the_amax_sees_every_element_and_keeps_nan(backend, planted, index):
    x = oracle.normal(1, 300, 333).at[index].set(planted)
    partials = sweep(target_of(backend), Expression.of(x, MATRIX), Request(amax=True)).amax
    np.testing.assert_equal(np.max(np.asarray(partials)), abs(planted))


@each_backend
@pytest.mark.parametrize("slots", [1, 8, 384])
@pytest.mark.parametrize(("amax", "scale_inv"), [(0.0, 1.0), (896.0, 2.0), (np.inf, np.nan), (np.nan, np.nan)])
def test_a_cast_reduces_partial_amaxes_of_any_length(backend, slots, amax, scale_inv):
    partials = jnp.zeros(slots).at[-1].set(amax)
    value = Expression.of(jnp.zeros((8, 128), jnp.bfloat16), MATRIX)
    out = sweep(target_of(backend), value, Request(format=E4M3, plain=True), amax=partials)
    np.testing.assert_allclose(out.scale_inv, scale_inv, rtol=5e-7)


@each_backend
def test_one_pass_casts_with_a_given_scale_and_finds_the_amax(backend):
    x = oracle.normal(2, 70, 130)
    request = Request(format=E4M3, plain=True, amax=True)
    out = sweep(target_of(backend), Expression.of(x, MATRIX), request, scale=jnp.float32(300))
    assert oracle.same_bytes(out.plain, oracle.cast(x, oracle.E4M3, 300))
    assert out.amax.max() == np.abs(x).max()


@each_backend
@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
def test_transposing_keeps_every_finite_code(backend, format):
    codes = np.arange(256, dtype=np.uint8).view(format.dtype)
    codes = np.random.default_rng(0).choice(codes[np.isfinite(oracle.f64(codes))], (2, 100, 256))
    value = Expression.of(jnp.asarray(codes), Dims(1, 1, 1))
    out = sweep(target_of(backend), value, Request(format=format, transposed=True))
    assert oracle.same_bytes(out.transposed, codes.swapaxes(1, 2))


@pytest.mark.offline
@pytest.mark.parametrize("dtype", WIDE)
def test_large_casts_compile_and_leave_saturation_to_the_conversion(dtype):
    def every_variant(x):
        value = Expression.of(x, MATRIX)
        amax = sweep(H100, value, Request(amax=True)).amax
        variants = [(True, False, False), (False, True, False), (True, True, False), (True, True, True)]
        requests = [Request(format=E5M2, plain=p, transposed=t, column_sums=s) for p, t, s in variants]
        explicit = sweep(H100, value, Request(format=E4M3, plain=True, amax=True), scale=amax[0])
        return [sweep(H100, value, request, amax=amax) for request in requests], explicit

    kernels = compile_soundly(every_variant, shaped(8192, 4096, dtype=dtype))
    casts = [kernel for kernel in kernels if "cast" in kernel.name]
    assert len(casts) == 5
    for kernel in casts:
        assert "cvt.rn.satfinite" in kernel.ptx
        assert kernel.ptx.count("min.NaN.f32") <= 1  # The cap on the scale; a clip would need one an element.


@pytest.mark.offline
@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
def test_the_transpose_compiles(format):
    def transpose(codes):
        return sweep(H100, Expression.of(codes, MATRIX), Request(format=format, transposed=True))

    (kernel,) = compile_soundly(transpose, shaped(4096, 14336, dtype=format.dtype))
    assert kernel.name == "te_transpose"


@pytest.mark.offline
@pytest.mark.parametrize(("shape", "dims"), [((2**17, 2**15), MATRIX), ((2**32 + 1024,), Dims(0, 0, 1))])
def test_more_than_2_to_the_31_elements_compile(shape, dims):
    request = Request(format=E4M3, plain=True, transposed=len(shape) == 2)
    compile_soundly(functools.partial(amax_then_cast, H100, request, dims), shaped(*shape))


@pytest.mark.offline
def test_kernels_compile_in_64_bit_mode():
    with jax.enable_x64(True):
        request = Request(format=E4M3, transposed=True)
        compile_soundly(functools.partial(amax_then_cast, H100, request, MATRIX), shaped(130, 130))
