"""The MX kernel: a scale for every 32 elements, in both directions, alone and behind a norm or an activation."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te import E4M3, E5M2
from pallas_te.harness import catalogue
from pallas_te.harness.catalogue import ARRAY, RMS_NORM
from pallas_te.harness.variants import CastVariant, both_ways, one_way
from pallas_te.kernels.cast import cast
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.target import Target
from pallas_te.numerics.formulas import Activation
from pallas_te.numerics.scheme import MX
from pallas_te.offline import compiler, traffic
from tests.support import oracle
from tests.support.helpers import WIDE, target_of
from tests.support.kernels.cast_examples import LAYER_NORM, MICROSCALED, ROUNDED_MX, crossed
from tests.support.kernels.casts import MATRIX, Example, k_major, run
from tests.support.kernels.compiled import B200, compile_soundly
from tests.support.kernels.races import STORE_FAULTS, assert_races

ON_BLACKWELL = pytest.param("pallas", marks=pytest.mark.gpu("blackwell"))
each_backend = pytest.mark.parametrize("backend", ["xla", "interpret", ON_BLACKWELL])
each_kernel_backend = pytest.mark.parametrize("backend", ["interpret", ON_BLACKWELL])


def as_tensor_cores_read(exponents):
    """From E8M0 bytes (batch, free, blocks) to memory (batch, blocks / 4, bytes).

    NVIDIA's layout for `tcgen05.mma` has tiles of 128 rows by 4 scales, in which a row's scale lies at byte
    row % 32 * 16 + row // 32 * 4 + scale. Mosaic's `async_copy_scales_smem_to_tmem` takes such tiles as (32, 16).
    Rows that do not fill their tiles stay in order, for the matmul to pad.
    """
    batch, free, blocks = exponents.shape
    memory = np.full((batch, -(-blocks // 4), 4 * free), 127, np.uint8)  # A block past the end has scale 1.
    row, block = np.indices((free, blocks))
    start = 4 * row if free % 128 else row // 128 * 512 + row % 32 * 16 + row % 128 // 32 * 4
    memory[:, block // 4, start + block % 4] = exponents
    return memory


def assert_matches_the_oracle(out, value, exact, specs):
    batch, rows, parts, columns = value.extents
    exact = exact.reshape(batch, rows, parts * columns)
    for spec, made in zip(specs, out.codes, strict=True):
        words = made.scale_inv
        assert (made.data.shape, made.data.dtype) == (spec.stored(value, value.shape), spec.format.dtype)
        assert (words.shape, words.dtype) == (spec.tiling(value).scale_shape(value.shape), np.uint32)
        codes, x = k_major(spec, made.data, exact)

        amax = np.maximum.reduceat(np.abs(x), range(0, x.shape[-1], 32), axis=-1)
        with np.errstate(all="ignore"):
            powers = np.clip(np.floor(np.log2(spec.format.max / amax)), -126, 126)
        powers = np.where(np.isfinite(amax) & (amax > 0), powers, 0)
        expected = as_tensor_cores_read(np.where(np.isfinite(amax), 127 - powers, 255))
        np.testing.assert_array_equal(np.frombuffer(np.asarray(words).tobytes(), np.uint8), expected.ravel())

        scales, is_nan = np.repeat(2.0**powers, 32, -1)[..., : x.shape[-1]], np.isnan(x)
        np.testing.assert_array_equal(np.isnan(oracle.f64(codes)), is_nan)
        if value.array is not None:
            assert oracle.same_bytes(codes[~is_nan], oracle.cast(x, codes.dtype, scales)[~is_nan])
        else:
            oracle.assert_rounds_to(codes, x * scales)


@MICROSCALED.parametrize_with_backends("blackwell")
@pytest.mark.exhaustive(unless="^(aligned|ragged|layer norm|swiglu gradient)-")
def test_codes_and_scale_words_match_the_oracle(backend, example):
    variant, (value, exact) = example.variant, example.value()
    out = jax.jit(functools.partial(run, target_of(backend, "blackwell"), variant))(value)
    assert_matches_the_oracle(out, value, exact, variant.specs)
    if variant.column_sums:
        assert oracle.error(out.column_sums, exact.sum(tuple(range(value.dims.batch + value.dims.rows)))) < 1e-5
    else:
        assert out.column_sums is None


@each_backend
@pytest.mark.parametrize("dtype", [oracle.BF16, np.float32])
@pytest.mark.exhaustive(unless="bfloat16-interpret")
def test_zeros_stay_exact_and_a_bad_value_spoils_only_its_own_blocks(backend, dtype):
    x = np.zeros((128, 128), dtype)
    x[3, 5], x[3, 6], x[100, 70], x[101, 127], x[40, 33] = np.inf, 2, np.nan, -np.inf, 1e-37
    x[64, 0], x[65, 32], x[66, 64] = 448, 450, -3e38  # On a power of two's edge, just past it, and near the largest.
    value = Expression.of(jnp.asarray(x), MATRIX)
    out = jax.jit(lambda value: cast(target_of(backend, "blackwell"), value, both_ways(MX)))(value)
    assert_matches_the_oracle(out, value, oracle.f64(x), both_ways(MX))
    assert [np.sum(np.asarray(codes.scale_inv).view(np.uint8) == 255) for codes in out.codes] == [3, 3]


@ROUNDED_MX.parametrize_with_backends("blackwell", twin=False)
@pytest.mark.exhaustive(unless="^stochastic-")
def test_stochastic_rounding_gives_the_twins_codes(backend, example):
    value, _ = example.value()
    targets = target_of(backend, "blackwell"), Target("xla")
    ours, twins = (jax.jit(functools.partial(run, target, example.variant))(value) for target in targets)
    for codes, expected in zip(ours.codes, twins.codes, strict=True):
        assert oracle.same_bytes(codes.scale_inv, expected.scale_inv)
        if value.array is not None:
            assert oracle.same_bytes(codes.data, expected.data)
        else:  # A formula's last bit depends on the compiler. Other noise would move a third of the codes.
            assert np.mean(np.asarray(codes.data) != np.asarray(expected.data)) < 1e-3


def test_stochastic_rounding_without_noise_is_refused():
    with pytest.raises(ValueError, match="given no noise"):
        cast(B200, Expression.of(oracle.uneven(0, 8, 32), MATRIX), both_ways(MX, rounding="stochastic"))


@each_kernel_backend
def test_an_empty_tensor_has_empty_codes(backend):
    value = Expression.of(jnp.zeros((0, 200)), MATRIX)
    out = cast(target_of(backend, "blackwell"), value, both_ways(MX), column_sums=True)
    shapes = [(codes.data.shape, codes.scale_inv.shape) for codes in out.codes]
    assert shapes == [((0, 200), (2, 0)), ((200, 0), (0, 200))]
    assert out.column_sums.shape == (200,)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("fault", STORE_FAULTS)
@pytest.mark.exhaustive(unless="no fence")
def test_missing_synchronization_races(fault):
    value, target = Expression.of(oracle.uneven(0, 128, 128), MATRIX), Target("interpret", sms=1, chip="blackwell")
    with STORE_FAULTS[fault]():
        assert_races(lambda: np.asarray(cast(target, value, one_way(MX)).codes[0].data))


MX_FORMULAS = {variant.formula.name: variant.formula for variant in catalogue.CASTS if variant.scheme == MX}
FORMULAS = {ARRAY.name: ARRAY, LAYER_NORM.name: LAYER_NORM, RMS_NORM.name: RMS_NORM}
FORMULAS |= {name: formula for name, formula in MX_FORMULAS.items() if isinstance(formula, Activation)}
FORMULAS |= {name: formula for name, formula in MX_FORMULAS.items() if name not in FORMULAS}
# Every formula in every dtype and rounding. The rest take turns: format, sums, raggedness and orientation.
VARIANTS = [
    pytest.param(name, dtype, rounding, turn, id=f"{name}-{np.dtype(dtype).name}-{rounding}")
    for offset, name in enumerate(FORMULAS)
    for turn, (dtype, rounding) in enumerate(itertools.product(WIDE, ("nearest", "stochastic")), offset)
]


@pytest.mark.offline
@pytest.mark.parametrize(("name", "dtype", "rounding", "turn"), VARIANTS)
@pytest.mark.exhaustive(unless="^(layer_norm|swiglu_backward)-bfloat16-nearest")
def test_every_variant_compiles_without_spills(name, dtype, rounding, turn):
    is_backward = name.endswith("backward")
    specs = both_ways(MX, (E4M3, E5M2)[turn // 2 % 2], rounding)
    if turn % 5 == 4:
        specs = crossed(specs)
    variant = CastVariant(name, FORMULAS[name], specs, column_sums=is_backward or turn % 3 == 0)
    value = Example(variant, (70, 256 if is_backward or turn % 2 else 200), dtype).grown()
    (kernel,) = compile_soundly(functools.partial(run, B200, variant), value, chip="blackwell")
    assert kernel.name.startswith("te_mx_cast" if FORMULAS[name] == ARRAY else f"te_{name}_mx_cast")
    assert "max.NaN.f32" in kernel.ptx
    assert "max.f32" not in kernel.ptx


@pytest.mark.offline
@MICROSCALED.parametrize()
@pytest.mark.exhaustive
def test_the_interpreted_cases_compile_without_spills(example):
    kernels = compile_soundly(functools.partial(run, B200, example.variant), example.grown(), chip="blackwell")
    assert len(kernels) == (2 if example.variant.name == "blocks across parts" else 1)


@pytest.mark.offline
@pytest.mark.parametrize("case", ["aligned", "batches", "swiglu gradient"])
@pytest.mark.exhaustive(unless="aligned")
def test_whole_tiles_need_nothing_but_the_kernel(case):
    example = MICROSCALED.for_kernels[case]
    function = functools.partial(run, B200, dataclasses.replace(example.variant, column_sums=False))
    lowered = compiler.lower_for_gpu(function, example.grown(), chip="blackwell")
    (launched,) = traffic.launches(compiler.finish(lowered))
    assert launched.kernel.endswith("mx_cast")
