"""The tile kernel on plain arrays: amax, cast, transpose and column sums."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te import E4M3, E5M2
from pallas_te.harness import inputs
from pallas_te.harness.catalogue import ARRAY
from pallas_te.harness.variants import CastVariant, both_ways, one_way
from pallas_te.kernels.cast import cast, per_tensor, sweep
from pallas_te.kernels.expression import Dims, Expression, SweepRequest
from pallas_te.numerics.scheme import TENSOR
from tests.support import oracle
from tests.support.helpers import WIDE, each_backend, shaped, target_of
from tests.support.kernels.cast_examples import PER_TENSOR, TRANSPOSES, UNLESS_KNOWN
from tests.support.kernels.casts import MATRIX, given_scale, run
from tests.support.kernels.compiled import B200, H100, compile_soundly


@each_backend
@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [oracle.BF16, np.float16])
def test_every_16_bit_value_casts_as_ml_dtypes_does_after_clipping(backend, format, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    value = Expression.of(jnp.asarray(x), MATRIX)
    for scale in (1.0, 0.3721):
        plain, transposed = cast(target_of(backend), value, both_ways(TENSOR, format), scale=jnp.float32(scale)).codes
        expected = oracle.cast(x, format.dtype, scale)
        is_nan = np.isnan(x.astype(np.float32))
        for codes in (np.asarray(plain.data), np.asarray(transposed.data).T):
            assert oracle.same_bytes(codes[~is_nan], expected[~is_nan])
            assert np.isnan(oracle.f64(codes[is_nan])).all()


@PER_TENSOR.parametrize_with_backends()
@pytest.mark.exhaustive(unless="^(?!catalogue)")
def test_a_cast_uses_the_amax_or_the_scale_and_writes_what_was_asked(backend, example):
    variant, (value, exact) = example.variant, example.value()
    out = jax.jit(functools.partial(run, target_of(backend), variant))(value)

    # A GPU divides to within 2 ulp. A formula adds float32's own errors.
    slack, sum_error = (5e-7, 1e-6) if value.array is not None else (1e-5, 1e-5)
    rows = range(value.dims.batch, value.dims.batch + value.dims.rows)
    for spec, codes in zip(variant.specs, out.codes, strict=True):
        assert codes.data.dtype == spec.format.dtype
        if variant.given:
            scale = given_scale(variant)
        else:
            scale = oracle.scale_for(exact, spec.format.dtype)
            np.testing.assert_allclose(codes.scale_inv, 1 / scale, rtol=slack)
        stored = np.moveaxis(exact, rows, range(-len(rows), 0)) if spec.transposed else exact
        oracle.assert_rounds_to(codes.data, stored * scale, slack=slack)
    if variant.find_amax:
        np.testing.assert_allclose(out.amax.max(), np.abs(exact).max(), rtol=slack)
    if variant.column_sums:
        assert oracle.error(out.column_sums, exact.sum(tuple(range(rows.stop)))) < sum_error


@pytest.mark.offline
@PER_TENSOR.parametrize()
@pytest.mark.exhaustive(unless="^(?!catalogue)")
def test_the_same_casts_compile(example):
    compile_soundly(functools.partial(run, H100, example.variant), example.value()[0])


@each_backend
@pytest.mark.parametrize("planted", [-1000.0, np.inf, np.nan])
@pytest.mark.parametrize("index", [(0, 0), (299, 332)])
def test_the_amax_sees_every_element_and_keeps_nan(backend, planted, index):
    x = oracle.normal(1, 300, 333).at[index].set(planted)
    partials = sweep(target_of(backend), Expression.of(x, MATRIX), SweepRequest(amax=True)).amax
    np.testing.assert_equal(np.max(np.asarray(partials)), abs(planted))


@each_backend
@pytest.mark.parametrize("name", UNLESS_KNOWN)
@pytest.mark.exhaustive(unless="^amax")
def test_a_known_amax_stands_in_for_the_pass_and_zero_does_not(backend, name):
    value, exact = UNLESS_KNOWN[name].value()
    amax = functools.partial(sweep, target_of(backend), value, SweepRequest(amax=True))
    np.testing.assert_allclose(amax(jnp.float32(0)).amax.max(), np.abs(exact).max(), rtol=1e-5)
    assert amax(jnp.float32(0.25)).amax.max() == 0.25


def test_with_a_known_amax_the_kernel_computes_nothing(monkeypatch):
    tiles, evaluate = [], per_tensor.TileKernel.evaluate

    def counted(*arguments):
        jax.debug.callback(lambda: tiles.append(1))
        return evaluate(*arguments)

    monkeypatch.setattr(per_tensor.TileKernel, "evaluate", counted)
    value = Expression.of(oracle.normal(0, 136, 128), MATRIX)  # No other test has compiled this shape.
    for known, expected in ((0.25, 0), (0.0, 3)):
        jax.block_until_ready(sweep(target_of("interpret"), value, SweepRequest(amax=True), jnp.float32(known)))
        assert len(tiles) == expected


@pytest.mark.offline
@pytest.mark.parametrize("target", [H100, B200], ids=["hopper", "blackwell"])
@pytest.mark.parametrize("name", UNLESS_KNOWN)
@pytest.mark.exhaustive(unless="^amax.*hopper")
def test_the_pass_that_can_be_skipped_compiles(name, target):
    value = UNLESS_KNOWN[name].variant.random_value(oracle.BF16, (8192, 4096))
    amax = lambda value, known: sweep(target, value, SweepRequest(amax=True), known).amax  # noqa: E731
    compile_soundly(amax, inputs.abstract(value), shaped(dtype=jnp.float32), chip=target.chip)


@each_backend
@pytest.mark.parametrize("slots", [1, 8, 384])
@pytest.mark.parametrize(("amax", "scale_inv"), [(0.0, 1.0), (896.0, 2.0), (np.inf, np.nan), (np.nan, np.nan)])
def test_a_cast_reduces_partial_amaxes_of_any_length(backend, slots, amax, scale_inv):
    partials = jnp.zeros(slots).at[-1].set(amax)
    value = Expression.of(jnp.zeros((8, 128), jnp.bfloat16), MATRIX)
    (codes,) = cast(target_of(backend), value, one_way(TENSOR), amaxes=(partials,)).codes
    np.testing.assert_allclose(codes.scale_inv, scale_inv, rtol=5e-7)


@each_backend
def test_one_pass_casts_with_a_given_scale_and_finds_the_amax(backend):
    x = oracle.normal(2, 70, 130)
    out = cast(target_of(backend), Expression.of(x, MATRIX), one_way(TENSOR), scale=jnp.float32(300), find_amax=True)
    assert oracle.same_bytes(out.codes[0].data, oracle.cast(x, oracle.E4M3, 300))
    assert out.amax.max() == np.abs(x).max()


@each_backend
@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
def test_transposing_keeps_every_finite_code(backend, format):
    codes = np.arange(256, dtype=np.uint8).view(format.dtype)
    codes = np.random.default_rng(0).choice(codes[np.isfinite(oracle.f64(codes))], (2, 100, 256))
    value = Expression.of(jnp.asarray(codes), Dims(1, 1, 1))
    out = run(target_of(backend), TRANSPOSES[format], value)
    assert oracle.same_bytes(out.codes[0].data, codes.swapaxes(1, 2))


@pytest.mark.offline
@pytest.mark.parametrize("dtype", WIDE)
def test_large_casts_compile_and_leave_saturation_to_the_conversion(dtype):
    def every_variant(x):
        value = Expression.of(x, MATRIX)
        amax = sweep(H100, value, SweepRequest(amax=True)).amax
        plain, transposed = both = both_ways(TENSOR, E5M2)
        return [
            cast(H100, value, (plain,), amaxes=(amax,)),
            cast(H100, value, (transposed,), amaxes=(amax,)),
            cast(H100, value, both, amaxes=(amax, amax)),
            cast(H100, value, both, amaxes=(amax, amax), column_sums=True),
            cast(H100, value, one_way(TENSOR), scale=amax[0], find_amax=True),
        ]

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
        return run(H100, TRANSPOSES[format], Expression.of(codes, MATRIX))

    (kernel,) = compile_soundly(transpose, shaped(4096, 14336, dtype=format.dtype))
    assert kernel.name == "te_transpose"


@pytest.mark.offline
@pytest.mark.parametrize(("shape", "dims"), [((2**17, 2**15), MATRIX), ((2**32 + 1024,), Dims(0, 0, 1))])
def test_more_than_2_to_the_31_elements_compile(shape, dims):
    variant = CastVariant("huge", ARRAY, both_ways(TENSOR) if len(shape) == 2 else one_way(TENSOR))
    compile_soundly(functools.partial(run, H100, variant), Expression.of(shaped(*shape), dims))


@pytest.mark.offline
def test_kernels_compile_in_64_bit_mode():
    with jax.enable_x64(True):
        variant = CastVariant("transposed", ARRAY, both_ways(TENSOR)[1:])
        compile_soundly(functools.partial(run, H100, variant), Expression.of(shaped(130, 130), MATRIX))
