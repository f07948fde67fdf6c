"""What is particular to NVFP4 in the ops. The tests that go through every preset cover the rest."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te import E2M1, Matmul, Quantizer, Recipe
from tests.support import nvfp4, oracle
from tests.support.helpers import with_gradients
from tests.support.products import check_dense

KEY, SIGMAS = jax.random.key(0), 4.5
Nearest = functools.partial(te.NVFP4, stochastic=False)
STRIP, SQUARE = Quantizer(E2M1, (1, 16)), Quantizer(E2M1, (16, 16))
VARIANTS = {
    "published": Nearest(),
    "strips in weights": Nearest(square_weights=False),
    "no rotation": Nearest(hadamard=False),
    "four over six": Nearest(four_over_six=True),
    "recast": Nearest(recast=True),
    "weights alone": Recipe(Matmul(None, SQUARE), Matmul(None, SQUARE), None),
    "fake": Recipe(Matmul(STRIP, SQUARE, fake=True), None, Matmul(STRIP, STRIP, fake=True, hadamard=True)),
    "MXFP8 backward": dataclasses.replace(te.MXFP8(), forward=Nearest().forward),
    "MXFP8 forward": dataclasses.replace(Nearest(), forward=te.MXFP8().forward),
}


def step(recipe, dy, x, w, key=KEY):
    y, gradients = jax.jit(with_gradients(functools.partial(te.dense, recipe=recipe, key=key)))(dy, x, w)
    return y, *gradients


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.exhaustive(unless="published")
def test_every_variant_matches_the_oracle(name):
    check_dense(VARIANTS[name], 70, 90, 37)


@pytest.mark.parametrize("four_over_six", [False, True])
@pytest.mark.parametrize(("granularity", "axis"), [((1, 16), -1), ((1, 16), 0), ((16, 16), -1)], ids=str)
@pytest.mark.exhaustive(unless=r"\(1, 16\)-0-False")
def test_quantize_gives_the_oracles_bytes(granularity, axis, four_over_six):
    x = oracle.uneven(0, 150, 200)
    q = te.quantize(x, Quantizer(E2M1, granularity, four_over_six=four_over_six), axis=axis)
    turned = np.asarray if axis else np.transpose
    wanted = nvfp4.cast(turned(x), square=granularity == (16, 16), four_over_six=four_over_six)
    assert oracle.same_bytes(turned(q.data), wanted.codes)
    assert oracle.same_bytes(turned(q.scale_inv), wanted.scales[:: granularity[0]])
    assert oracle.same_bytes(q.tensor_scale_inv, wanted.tensor_scale_inv)
    assert oracle.error(turned(q.dequantize(jnp.float32)), wanted.values) < 1e-7


def test_a_worked_example():
    """The amax is 2688, so the tensor's scale is 1. The ties go to the even codes."""
    x = jnp.zeros((2, 16)).at[0, 0].set(2688).at[1, :8].set([12, 10, 7, 5, 3.5, 2.5, -1.5, 0.5])
    q = te.quantize(x, STRIP)
    assert (q.tensor_scale_inv, q.scale_inv.tolist()) == (1, [[448], [2]])
    assert q.data[1, :8].tolist() == [6, 4, 4, 2, 2, 1, -1, 0]


@pytest.mark.exhaustive
def test_four_over_six_lowers_the_error():
    x = oracle.normal(0, 64, 256, dtype=np.float32)
    six, either = (te.fake_quantize(x, Quantizer(E2M1, (1, 16), four_over_six=flag)) for flag in (False, True))
    assert oracle.error(either, x) < 0.93 * oracle.error(six, x) < 0.1


@pytest.mark.parametrize("backend", ["xla", "interpret", pytest.param("pallas", marks=pytest.mark.gpu("blackwell"))])
@pytest.mark.exhaustive(unless="xla")
def test_stochastic_rounding_is_unbiased_in_every_gap_of_the_grid(backend):
    """Each block has a 6, so that its scale takes every value to itself."""
    grid = np.concatenate([-nvfp4.GRID[:0:-1], nvfp4.GRID])
    low, high = (np.append(ends, [6, 6]) for ends in (grid[:-1], grid[1:]))
    chances = np.array([0, 1 / 64, 0.25, 0.5, 0.75, 63 / 64])[:, None]
    x = np.tile((low + chances * (high - low)).ravel(), (2048, 1))
    with te.backend(backend, chip="blackwell" if backend == "interpret" else None):
        q = te.quantize(jnp.float32(x), Quantizer(E2M1, (1, 16), rounding="stochastic"), key=KEY)
    draws = oracle.f64(q.data).reshape(len(x), -1, 16)
    assert np.all((draws == low) | (draws == high))
    deviations = np.sqrt(chances * (1 - chances) / len(x)) * (high - low)
    errors = draws.mean(0) - x[0].reshape(-1, 16)
    assert np.all(np.abs(errors) <= SIGMAS * deviations)
    assert abs((errors * np.sign(low + high)).sum()) < SIGMAS * np.linalg.norm(deviations)


@pytest.mark.exhaustive
def test_the_mean_of_the_presets_gradients_has_only_the_other_operands_error():
    dy, x, w = (oracle.normal(seed, 64, 64, dtype=np.float32) for seed in range(3))
    recipe = te.NVFP4()
    _, dx, dw = jax.vmap(functools.partial(step, recipe, dy, x, w))(jax.random.split(KEY, 256))
    exact_dx = oracle.f64(dy) @ oracle.rounded(w, SQUARE).T
    exact_dw = oracle.rounded(nvfp4.rotate(x.T), STRIP) @ nvfp4.rotate(dy.T).T
    for draws, exact in ((dx, exact_dx), (dw, exact_dw)):
        # What is left of 256 draws is a sixteenth of one's error, and a block's amax clipped by its rounded scale.
        assert oracle.error(draws.mean(0), exact) < 0.02 < 0.1 < oracle.error(draws[0], exact)


def test_zeros_stay_exact_and_a_value_that_is_not_finite_shows():
    run = jax.jit(with_gradients(functools.partial(te.dense, recipe=te.NVFP4(), key=KEY)))
    clean = [oracle.uneven(seed, 40, 40) for seed in range(3)]

    def results(index, operand):
        return jax.tree.leaves(run(*clean[:index], operand, *clean[index + 1 :]))

    for index, operand in enumerate(clean):  # Of y, dx and dw, only the one in the same place does not read it.
        is_own = [place == index for place in range(3)]
        assert [bool(np.any(result != 0)) for result in results(index, 0 * operand)] == is_own
        for bad in (np.inf, np.nan):
            assert [bool(np.isfinite(x).any()) for x in results(index, operand.at[39, 5].set(bad))] == is_own
    y, (dx, dw) = run(clean[0].at[3].set(0).at[:, 7].set(0), clean[1].at[5].set(0), clean[2])
    assert not (np.any(y[5]) or np.any(dx[3]) or np.any(dw[:, 7]))


@pytest.mark.parametrize("exponents", [(-100, 0, 0), (100, -100, 0), (-30, -30, -30), (0, 110, -100)], ids=str)
@pytest.mark.exhaustive
def test_the_size_of_an_operand_changes_only_the_size_of_the_results(exponents):
    operands = [oracle.normal(seed, 40, 40, dtype=np.float32) for seed in range(3)]
    dy, x, w = (2.0**exponent for exponent in exponents)
    scaled = step(te.NVFP4(), *(operand * factor for operand, factor in zip(operands, (dy, x, w), strict=True)))
    for got, plain, factor in zip(scaled, step(te.NVFP4(), *operands), (x * w, dy * w, dy * x), strict=True):
        assert oracle.error(got, oracle.f64(plain) * factor) < 1e-6


def test_only_the_backward_pass_needs_a_key():
    x = oracle.normal(0, 16, 16)
    dense = functools.partial(te.dense, recipe=te.NVFP4())
    assert jax.eval_shape(dense, x, x).shape == (16, 16)
    with pytest.raises(ValueError, match="Stochastic rounding needs random numbers"):
        jax.eval_shape(with_gradients(dense), x, x, x)


@pytest.mark.exhaustive
def test_codes_with_one_scale_are_emulated():
    quantizer, (x, w) = Quantizer(E2M1), (oracle.normal(seed, 24, 24, dtype=np.float32) for seed in range(2))
    y = te.dense(x, w, recipe=Recipe(Matmul(quantizer, quantizer), None, None))
    assert oracle.error(y, oracle.fake_quantize(x, nvfp4.E2M1) @ oracle.fake_quantize(w, nvfp4.E2M1)) < 1e-6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantizer(te.E4M3, (1, 16)), "E2M1"),
        (lambda: Quantizer(E2M1, (1, 16), power_of_two=True), "cannot have power_of_two"),
        (lambda: Quantizer(E2M1, four_over_six=True), "four_over_six needs granularity"),
        (lambda: Quantizer(E2M1, (1, 16), rounding="stochastic", four_over_six=True), "cannot be stochastic"),
        (lambda: Matmul(STRIP, None, hadamard=True), "both operands"),
        (lambda: Recipe(Matmul(STRIP, STRIP, hadamard=True), None, None), "drhs"),
        (lambda: te.NVFP4(hadamard=16), "True or False"),
        (lambda: te.quantize(jnp.ones((4, 16)), STRIP, scale=2.0), "scale"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
