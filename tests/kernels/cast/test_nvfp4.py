"""The NVFP4 kernels: both amaxes, and the casts in both directions, alone and behind a norm or an activation."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.cli import check
from pallas_te.harness import inputs
from pallas_te.harness import nvfp4 as lines
from pallas_te.harness.cases import casts
from pallas_te.harness.catalogue import ARRAY, RMS_NORM, SWIGLU, SWIGLU_BACKWARD
from pallas_te.harness.nvfp4 import GRADIENT, INPUT, WEIGHT, with_four_over_six
from pallas_te.harness.variants import CastVariant, crossed
from pallas_te.kernels import registers
from pallas_te.kernels.cast import cast, positions
from pallas_te.kernels.cast import nvfp4 as kernels
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.target import INTERPRETERS, Target
from pallas_te.numerics.formulas import ActivationGradient
from pallas_te.offline import compiler, traffic
from tests.support import nvfp4, oracle
from tests.support.helpers import WIDE, shaped, target_of
from tests.support.kernels.blackwell_matmul import mx_words
from tests.support.kernels.cast_examples import BATCHES, LAYER_NORM, gradient_of
from tests.support.kernels.casts import MATRIX, Example, k_major, run
from tests.support.kernels.compiled import B200, compile_soundly
from tests.support.kernels.races import STORE_FAULTS, assert_races

each_backend = pytest.mark.parametrize(
    "backend", ["xla", "interpret", pytest.param("pallas", marks=pytest.mark.gpu("blackwell"))]
)
NEAREST_GRADIENT = tuple(spec._replace(rounding="nearest") for spec in GRADIENT)


def example(formula, specs, shape, dtype=jnp.bfloat16, dims=MATRIX, **options):
    return Example(CastVariant("", formula, specs, **options), shape, dtype, dims)


EXAMPLES = {
    "aligned": example(ARRAY, INPUT, (256, 384), column_sums=True),  # Each block goes round its ring.
    "ragged": example(ARRAY, INPUT, (150, 70), jnp.float16),
    "one element": example(ARRAY, INPUT, (1, 1)),
    "squares": example(ARRAY, WEIGHT, (130, 200), jnp.float32),
    "four over six": example(ARRAY, with_four_over_six(INPUT), (70, 130)),
    "four over six squares": example(ARRAY, with_four_over_six(WEIGHT), (70, 130), jnp.float32),
    "crossed": example(ARRAY, crossed(INPUT), (128, 161)),
    "crossed squares": example(ARRAY, crossed(WEIGHT), (67, 128)),
    "rotated along rows": example(ARRAY, (INPUT[0]._replace(rotated=True),), (67, 100)),
    "batches": example(ARRAY, INPUT, (2, 2, 64, 2, 128), dims=BATCHES, column_sums=True),
    "ragged batches": example(ARRAY, WEIGHT, (2, 3, 11, 2, 50), dims=BATCHES),
    "layer norm": example(LAYER_NORM, INPUT, (70, 100)),
    "rms norm": example(RMS_NORM, INPUT, (128, 200), jnp.float32, column_sums=True),
    "swiglu": example(SWIGLU, INPUT, (130, 200)),
    "swiglu gradient": example(SWIGLU_BACKWARD, NEAREST_GRADIENT, (70, 128), column_sums=True),
    "blocks across parts": example(gradient_of("reglu"), NEAREST_GRADIENT, (67, 100)),
    "parts that fill a tile together": example(SWIGLU_BACKWARD, NEAREST_GRADIENT[1:], (67, 64)),
}


def expected(spec, x):
    """For x `(batch, free, contracted)`."""
    return nvfp4.cast(
        nvfp4.rotate(x) if spec.rotated else x, square=spec.scheme.is_2d, four_over_six=spec.four_over_six
    )


def as_words(scales):
    """A block past the end has scale 0."""
    return mx_words(np.pad(scales.view(np.uint8), [(0, 0), (0, 0), (0, -scales.shape[2] % 4)]))


@each_backend
@pytest.mark.parametrize("case", EXAMPLES)
@pytest.mark.exhaustive(unless="^(ragged|squares|swiglu gradient)-interpret|^four over six-xla")
def test_codes_and_scales_are_the_oracles(backend, case):
    variant, (value, exact) = EXAMPLES[case].variant, EXAMPLES[case].value()
    out = jax.jit(functools.partial(run, target_of(backend, "blackwell"), variant))(value)
    batch, rows, parts, columns = value.extents
    for spec, made in zip(variant.specs, out.codes, strict=True):
        assert made.scale_inv.shape == spec.tiling(value).scale_shape(value.shape)
        codes, x = k_major(spec, made.data, exact.reshape(batch, rows, parts * columns))
        wanted = expected(spec, x)
        words, wanted_words = np.asarray(made.scale_inv).ravel(), as_words(wanted.scales).ravel()
        if value.array is not None:
            assert oracle.same_bytes(codes, wanted.codes)
            assert oracle.same_bytes(words, wanted_words)
            assert oracle.same_bytes(made.tensor_scale_inv, wanted.tensor_scale_inv)
        else:  # The last bit of a float32 formula can tip a rounding.
            assert np.mean(codes != wanted.codes) < 1e-3
            assert np.mean(words != wanted_words) < 1e-2
            np.testing.assert_allclose(made.tensor_scale_inv, wanted.tensor_scale_inv, rtol=1e-5)
    if variant.column_sums:
        assert oracle.error(out.column_sums, exact.sum(tuple(range(value.dims.batch + value.dims.rows)))) < 1e-5


@each_backend
@pytest.mark.parametrize("specs", [GRADIENT, crossed(GRADIENT)], ids=["plain", "crossed"])
@pytest.mark.exhaustive(unless="plain-xla")
def test_stochastic_rounding_takes_the_oracles_scales_and_a_neighbour_on_the_grid(backend, specs):
    value, exact = example(ARRAY, specs, (70, 130)).value()
    out = jax.jit(functools.partial(run, target_of(backend, "blackwell"), CastVariant("", ARRAY, specs)))(value)
    for spec, made in zip(specs, out.codes, strict=True):
        codes, x = k_major(spec, made.data, exact[None])
        wanted = expected(spec, x)
        size = np.minimum(np.abs(wanted.scaled), 6)
        below, above = (
            nvfp4.GRID[np.searchsorted(nvfp4.GRID, size, side) - (side == "right")] for side in ("right", "left")
        )
        signed = oracle.f64(codes) * np.sign(wanted.scaled)
        assert oracle.same_bytes(np.asarray(made.scale_inv).ravel(), as_words(wanted.scales).ravel())
        assert np.all((signed == below) | (signed == above))
        assert 0.15 < np.mean(codes != wanted.codes) < 0.35  # A quarter go to the farther neighbour.


@each_backend
@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.exhaustive
def test_a_value_that_is_not_finite_makes_both_tensor_scales_nan(backend, bad):
    value = Expression.of(oracle.uneven(0, 70, 130).at[33, 129].set(bad), MATRIX)
    out = jax.jit(functools.partial(run, target_of(backend, "blackwell"), CastVariant("", ARRAY, GRADIENT)))(value)
    assert [bool(np.isnan(codes.tensor_scale_inv)) for codes in out.codes] == [True, True]


def each_line(on_gpu):
    names = {variant.name for variant in lines.CASTS}
    found = [case for case in casts.cases(on_gpu, "blackwell") if case.kind in names]
    return pytest.mark.parametrize("case", found, ids=[case.name for case in found])


@each_line(on_gpu=False)
@pytest.mark.exhaustive(unless="^nvfp4 (stochastic cast|transpose)")
def test_every_line_of_the_catalogue_matches_its_twin_in_the_interpreter(case):
    assert check.run_case(case, INTERPRETERS["blackwell"], np.random.default_rng(0), 1, twice=False).problem is None


@each_line(on_gpu=True)
@pytest.mark.offline
@pytest.mark.exhaustive(unless="^swiglu backward nvfp4 cast b")
def test_every_line_of_the_catalogue_compiles_without_spills(case):
    for kernel in compile_soundly(functools.partial(case.call, B200), *inputs.abstract(case.inputs), chip="blackwell"):
        assert "max.f32" not in kernel.ptx  # That would drop a NaN.


FORMULAS = {line.formula.name or "array": line.formula for line in lines.CASTS}
OPTIONS = {"stochastic": GRADIENT, "four-over-six": with_four_over_six(INPUT), "squares": with_four_over_six(WEIGHT)}


@pytest.mark.offline
@pytest.mark.parametrize(
    ("name", "option", "turn"),
    [(name, option, turn) for turn, (option, name) in enumerate(itertools.product(OPTIONS, FORMULAS))],
)
@pytest.mark.exhaustive
def test_every_formula_compiles_with_the_costliest_options(name, option, turn):
    formula, specs = FORMULAS[name], OPTIONS[option]
    variant = CastVariant(name, formula, crossed(specs) if turn % 2 else specs, column_sums=True)
    columns = 256 if isinstance(formula, ActivationGradient) else 200
    value = Example(variant, (70, columns), WIDE[turn % 3]).grown()
    compile_soundly(functools.partial(run, B200, variant), value, chip="blackwell")


@pytest.mark.offline
@pytest.mark.exhaustive
def test_whole_tiles_need_nothing_but_the_kernel():
    def function(x, amax):
        return cast(B200, Expression.of(x, MATRIX), INPUT, amaxes=(amax, amax))

    compiled = compiler.compile_for_gpu(function, shaped(4096, 1024), shaped(128, dtype="f4"), chip="blackwell")
    (launched,) = traffic.launches(compiled)
    assert launched.bytes == pytest.approx(4096 * 1024 * (2 + 2 * (1 / 2 + 1 / 16)), rel=1e-3)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("fault", STORE_FAULTS)
@pytest.mark.exhaustive
def test_missing_synchronization_races(fault):
    value, target = Expression.of(oracle.uneven(0, 128, 128), MATRIX), Target("interpret", sms=1, chip="blackwell")
    with STORE_FAULTS[fault]():
        assert_races(lambda: np.asarray(cast(target, value, INPUT[:1], amaxes=(jnp.ones(1),)).codes[0].data))


def test_a_renaming_of_registers_is_refused_if_an_element_would_change_threads():
    def transpose(tiles):
        return [tiles[0].T]

    layout = positions.tile_layout(True, jnp.float32)
    with pytest.raises(ValueError, match="transpose would move elements between threads"):
        registers.rearranged(transpose, [jnp.zeros((64, 64))], layout, layout)


def test_the_elements_of_each_thread_are_those_that_the_ptx_manual_gives_wgmmas_accumulator():
    """The interpreter cannot check a renaming, so the reading of Mosaic's layouts that it rests on is checked here."""
    (rows, columns), thread = np.indices((64, 16)), np.arange(128)[:, None]
    register = np.arange(8)[None]
    wanted_rows = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
    wanted_columns = thread % 4 * 2 + register % 2 + register // 4 * 8
    np.testing.assert_array_equal(registers.by_thread([rows], kernels.LAYOUT), wanted_rows)
    np.testing.assert_array_equal(registers.by_thread([columns], kernels.LAYOUT), wanted_columns)
