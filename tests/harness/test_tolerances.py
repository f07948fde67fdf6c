import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te import E4M3, E5M2
from pallas_te.harness import cases, inputs
from pallas_te.harness.tolerances import (
    Close,
    accumulator_noise,
    codes_at_own_scale,
    neighbouring_codes,
    neighbouring_values,
)
from pallas_te.kernels.matmul.tuning import GemmKey


@pytest.mark.parametrize("format", [E4M3, E5M2])
@pytest.mark.parametrize(("count", "by", "passes"), [(9, 1, True), (11, 1, False), (1, 2, False), (1, 128, False)])
def test_codes_may_move_by_one_and_seldom(format, count, by, passes):
    want = np.full(1000, 64.0).astype(format.dtype)
    got = want.copy()
    got.view(np.uint8)[:count] += by
    assert (neighbouring_codes(jnp.asarray(got), jnp.asarray(want)) <= 1) == passes


@pytest.mark.parametrize(
    ("count", "code", "moved", "passes"),
    [(9, 0, -1, True), (11, 0, -1, False), (1, 5, 7, False), (1, 127, -128, False), (1, 127, -1, False)],
)
def test_int8_codes_may_move_by_one_and_seldom(count, code, moved, passes):
    want = np.full(1000, code, np.int8)
    got = np.where(np.arange(1000) < count, np.int8(moved), want)
    assert (neighbouring_codes(jnp.asarray(got), jnp.asarray(want)) <= 1) == passes


@pytest.mark.parametrize(("codes", "passes"), [("float8_e4m3fn", True), ("int8", False)])
def test_on_a_gpu_only_fp8_gets_an_allowance_for_its_accumulator(codes, passes):
    case = cases.matmul_case(GemmKey(1, 8, 8, 4096, codes, codes, "float32", "precise", False), None, on_gpu=True)
    assert (case.tolerances["y"](jnp.full(8, 1 + 2.0**-15), jnp.ones(8)) <= 1) == passes


@pytest.mark.parametrize("accumulation", ["fast", "precise"])
def test_blackwell_is_allowed_float32s_truncation_and_not_hoppers(accumulation):
    case = GemmKey(1, 8, 8, 4096, "float8_e4m3fn", "float8_e4m3fn", "float32", accumulation, False)
    close = cases.matmul_case(case, None, on_gpu=True, chip="blackwell").tolerances["y"]
    truncated = 1 - 4096 // 32 * 2.0**-23  # Every addition loses a whole ulp.
    assert close(jnp.full(8, truncated), jnp.ones(8)) <= 1 < close(jnp.full(8, 1 - 2.0**-14), jnp.ones(8))


@pytest.mark.parametrize(
    ("count", "moved", "passes"), [(9, 72, True), (11, 72, False), (1, 80, False), (1, np.nan, False)]
)
def test_scaled_codes_may_move_by_one_and_seldom(count, moved, passes):
    want = np.full(1000, 64, np.float32)
    got = np.where(np.arange(1000) < count, np.float32(moved), want)
    assert (neighbouring_values(E4M3)(jnp.asarray(got), jnp.asarray(want)) <= 1) == passes


def test_an_ulp_of_a_blocks_own_scale_may_move_its_ties_but_truncation_fails():
    x = np.random.default_rng(0).uniform(-3.5, 3.5, 1000).astype(jnp.bfloat16).astype(np.float32) * 128  # 448 / 3.5
    truncated = (x.view(np.uint32) >> 20 << 20).view(np.float32)
    want, nudged, wrong = (jnp.asarray(y.astype(E4M3.dtype)) for y in (x, x * np.float32(1 + 2**-23), truncated))
    tolerance = codes_at_own_scale(jnp.bfloat16, E4M3)
    assert tolerance(nudged, want) <= 1 < min(neighbouring_codes(nudged, want), tolerance(wrong, want))


@pytest.mark.parametrize(("value", "passes"), [(1 + 2**-7, True), (1 + 2**-6, False), (np.nan, False), (np.inf, False)])
def test_a_wide_value_may_move_by_one_ulp(value, passes):
    want = jnp.ones(8, jnp.bfloat16)
    assert (Close()(want.at[3].set(value), want) <= 1) == passes


@pytest.mark.parametrize("accumulation", ["fast", "precise"])
def test_the_gpu_allowance_admits_a_14_bit_accumulator_but_not_a_lost_step(accumulation):
    k, rng = 2048, np.random.default_rng(0)
    lhs, rhs = (np.asarray(inputs.draw(inputs.Random.codes((48, k), E4M3), rng), np.float64) for _ in range(2))
    products = lhs[:, None] * rhs

    def truncated_sum(terms):
        total = np.zeros(terms.shape[:2])
        for group in np.split(terms, terms.shape[-1] // 32, axis=-1):
            addends = np.dstack([total, group])
            ulp = 2.0 ** (np.floor(np.log2(np.abs(addends).max(-1, keepdims=True))) - 13)
            total = (np.trunc(addends / ulp) * ulp).sum(-1)
        return total

    got = sum(map(truncated_sum, np.split(products, 1 if accumulation == "fast" else k // 128, axis=-1)))
    close, want = Close(accumulator_noise(k, accumulation)), jnp.float32(products.sum(-1))
    assert 0.02 < close(jnp.float32(got), want) < 0.5
    assert close(jnp.float32(products[..., 32:].sum(-1)), want) > 1


def test_large_inputs_are_drawn_like_small_ones_and_afresh():
    rng = np.random.default_rng(0)
    for rows in (64, 1025):
        spec = inputs.Random((rows, 1024), jnp.float32, mean=3.0, deviation=0.5)
        first, second = map(np.asarray, inputs.draw((spec, spec), rng))
        np.testing.assert_allclose([first.mean(), first.std()], [3.0, 0.5], atol=0.01)
        assert not np.array_equal(first, second)
