"""The MX kernel: a scale for every 32 elements, in both directions, alone and behind a norm or an activation."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te import E4M3, E5M2
from pallas_te.kernels.cast import mx
from pallas_te.kernels.cast.per_block import Cast
from pallas_te.kernels.expression import Dims, Expression
from pallas_te.kernels.target import Target
from pallas_te.numerics.tiling import MX
from pallas_te.offline import compiler, traffic
from pallas_te.ops.stages import noise
from tests.support import oracle
from tests.support.helpers import WIDE, target_of
from tests.support.kernels.block_casts import MATRIX, activated, gradient, grown, normed, plain
from tests.support.kernels.compiled import B200, compile_soundly
from tests.support.kernels.races import assert_races, dropped, retraced

ON_BLACKWELL = pytest.param("pallas", marks=pytest.mark.gpu("blackwell"))
each_backend = pytest.mark.parametrize("backend", ["xla", "interpret", ON_BLACKWELL])
each_kernel_backend = pytest.mark.parametrize("backend", ["interpret", ON_BLACKWELL])


def both_ways(format=E4M3, rounding="nearest", crossed=False):
    return tuple(Cast(format, MX, way, way != crossed, True, rounding) for way in (False, True))


def run(target, casts, value, sums=False):
    seeds, whole = noise.seeds_from(jax.random.key(0)), ((),) * len(value.shape)
    noises = {
        index: noise.of_shard(seeds[index], value.shape, value.dims.batch + value.dims.rows, whole)
        for index, how in enumerate(casts)
        if how.rounding == "stochastic"
    }
    return mx.cast(target, value, casts, sums, noises)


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


def assert_matches_the_oracle(out, value, exact, casts):
    batch, rows, parts, columns = value.extents
    exact = exact.reshape(batch, rows, parts * columns)
    for how, codes, words in zip(casts, out.codes, out.scales_inv, strict=True):
        assert (codes.shape, codes.dtype) == (how.stored(value, value.shape), how.format.dtype)
        assert (words.shape, words.dtype) == (how.tiling(value).scale_shape(value.shape), np.uint32)
        x = exact.mT if how.over_rows else exact
        codes = np.asarray(codes).reshape((exact.mT if how.transposed else exact).shape)
        codes = codes if how.transposed == how.over_rows else codes.mT

        amax = np.maximum.reduceat(np.abs(x), range(0, x.shape[-1], 32), axis=-1)
        with np.errstate(all="ignore"):
            powers = np.clip(np.floor(np.log2(how.format.max / amax)), -126, 126)
        powers = np.where(np.isfinite(amax) & (amax > 0), powers, 0)
        expected = as_tensor_cores_read(np.where(np.isfinite(amax), 127 - powers, 255))
        np.testing.assert_array_equal(np.frombuffer(np.asarray(words).tobytes(), np.uint8), expected.ravel())

        scales, is_nan = np.repeat(2.0**powers, 32, -1)[..., : x.shape[-1]], np.isnan(x)
        np.testing.assert_array_equal(np.isnan(oracle.f64(codes)), is_nan)
        if value.array is not None:
            assert oracle.same_bytes(codes[~is_nan], oracle.cast(x, codes.dtype, scales)[~is_nan])
        else:
            oracle.assert_rounds_to(codes, x * scales)


def typed(make, dtype, **options):
    return functools.partial(make, dtype=dtype, **options)


CASES = {
    # name: value, shape, casts, column sums
    "aligned": (plain, (256, 384), both_ways(), True),  # Each block goes round its ring.
    "ragged": (typed(plain, jnp.float32), (130, 70), both_ways(E5M2), True),
    "crossed": (typed(plain, jnp.float16), (128, 161), both_ways(crossed=True), False),
    "one element": (plain, (1, 1), both_ways()[1:], False),
    "along columns": (plain, (67, 256), both_ways()[:1], True),
    "one direction twice": (plain, (128, 128), (both_ways()[1], both_ways(E5M2, crossed=True)[1]), False),
    "batches": (functools.partial(plain, dims=Dims(1, 2, 2)), (2, 2, 64, 2, 128), both_ways(), True),
    "ragged batches": (functools.partial(plain, dims=Dims(1, 2, 2)), (2, 3, 11, 2, 50), both_ways(), True),
    "layer norm": (normed, (70, 100), both_ways(), False),
    "rms norm": (typed(normed, jnp.float32, centred=False), (128, 200), both_ways(), True),
    "swiglu": (activated, (130, 200), both_ways(), False),
    "gelu": (typed(activated, jnp.float16, name="gelu"), (256, 128), both_ways(crossed=True), False),
    "swiglu gradient": (gradient, (128, 256), both_ways(E5M2), True),
    "silu gradient": (typed(gradient, jnp.float32, name="silu"), (67, 200), both_ways(), True),
    "blocks across parts": (functools.partial(gradient, name="reglu"), (67, 100), both_ways(), True),
    "parts that fill a tile together": (gradient, (67, 64), both_ways()[1:], True),
}


@each_backend
@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive(unless="^(aligned|ragged|layer norm|swiglu gradient)-")
def test_codes_and_scale_words_match_the_oracle(backend, case):
    make, shape, casts, sums = CASES[case]
    value, exact = make(shape)
    out = jax.jit(functools.partial(run, target_of(backend, "blackwell"), casts, sums=sums))(value)
    assert_matches_the_oracle(out, value, exact, casts)
    if sums:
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
    out = jax.jit(functools.partial(run, target_of(backend, "blackwell"), both_ways()))(value)
    assert_matches_the_oracle(out, value, oracle.f64(x), both_ways())
    assert [np.sum(np.asarray(words).view(np.uint8) == 255) for words in out.scales_inv] == [3, 3]


ROUNDED = {
    "stochastic": (plain, (70, 130), both_ways(E4M3, "stochastic")),
    "stochastic crossed": (typed(plain, jnp.float32), (128, 70), both_ways(E5M2, "stochastic", crossed=True)),
    "stochastic gradient": (gradient, (70, 128), both_ways(E5M2, "stochastic")),
}


@each_kernel_backend
@pytest.mark.parametrize("case", ROUNDED)
@pytest.mark.exhaustive(unless="^stochastic-")
def test_stochastic_rounding_gives_the_twins_codes(backend, case):
    make, shape, casts = ROUNDED[case]
    value, _ = make(shape)
    targets = target_of(backend, "blackwell"), Target("xla")
    ours, twins = (jax.jit(functools.partial(run, target, casts))(value) for target in targets)
    assert all(map(oracle.same_bytes, ours.scales_inv, twins.scales_inv))
    for codes, expected in zip(ours.codes, twins.codes, strict=True):
        if value.array is not None:
            assert oracle.same_bytes(codes, expected)
        else:  # A formula's last bit depends on the compiler. Other noise would move a third of the codes.
            assert np.mean(np.asarray(codes) != np.asarray(expected)) < 1e-3


def test_stochastic_rounding_without_noise_is_refused():
    with pytest.raises(ValueError, match="given no noise"):
        mx.cast(B200, plain((8, 32))[0], both_ways(rounding="stochastic"))


@each_kernel_backend
def test_an_empty_tensor_has_empty_codes(backend):
    out = mx.cast(target_of(backend, "blackwell"), Expression.of(jnp.zeros((0, 200)), MATRIX), both_ways(), True)
    assert jax.tree.map(jnp.shape, out) == (((0, 200), (200, 0)), ((2, 0), (0, 200)), (200,))


def waiting_for_one_store_too_few():
    wait = mx.plgpu.wait_smem_to_gmem
    return retraced(wait_smem_to_gmem=lambda pending, **options: wait(pending + bool(options), **options))


FAULTS = {
    "no fence": functools.partial(dropped, "commit_smem"),
    "no store wait": functools.partial(dropped, "wait_smem_to_gmem"),
    "a short store wait": waiting_for_one_store_too_few,
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.exhaustive(unless="no fence")
def test_missing_synchronization_races(fault):
    value, target = plain((128, 128))[0], Target("interpret", sms=1, chip="blackwell")
    with FAULTS[fault]():
        assert_races(lambda: np.asarray(mx.cast(target, value, both_ways()[:1]).codes[0]))


FORMULAS = {
    "plain": plain,
    "layer_norm": normed,
    "rms_norm": functools.partial(normed, centred=False),
    **{name: functools.partial(activated, name=name) for name in oracle.ACTIVATIONS},
    **{f"{name}_backward": functools.partial(gradient, name=name) for name in oracle.ACTIVATIONS},
}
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
    value = grown(FORMULAS[name]((70, 256 if is_backward or turn % 2 else 200), dtype=dtype)[0])
    casts = both_ways((E4M3, E5M2)[turn // 2 % 2], rounding, crossed=turn % 5 == 4)
    function = functools.partial(run, B200, casts, sums=is_backward or turn % 3 == 0)
    (kernel,) = compile_soundly(function, value, chip="blackwell")
    assert kernel.name.startswith("te_mx_cast" if name == "plain" else f"te_{name}_mx_cast")
    assert "max.NaN.f32" in kernel.ptx
    assert "max.f32" not in kernel.ptx


@pytest.mark.offline
@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive
def test_the_interpreted_cases_compile_without_spills(case):
    make, shape, casts, sums = CASES[case]
    kernels = compile_soundly(functools.partial(run, B200, casts, sums=sums), grown(make(shape)[0]), chip="blackwell")
    assert len(kernels) == 1 + (case == "blocks across parts")


@pytest.mark.offline
@pytest.mark.parametrize("case", ["aligned", "batches", "swiglu gradient"])
@pytest.mark.exhaustive(unless="aligned")
def test_whole_tiles_need_nothing_but_the_kernel(case):
    make, shape, casts, _ = CASES[case]
    lowered = compiler.lower_for_gpu(functools.partial(run, B200, casts), grown(make(shape)[0]), chip="blackwell")
    (launched,) = traffic.launches(compiler.finish(lowered))
    assert launched.kernel.endswith("mx_cast")
