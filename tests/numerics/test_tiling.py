"""The layouts of row and block scales, and scales that are powers of two."""

import math

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from pallas_te import E4M3, E5M2
from pallas_te.numerics import scaling, tiling
from pallas_te.numerics.scheme import BLOCK, MX, ROW, SQUARE
from tests.support import oracle

groups = (
    st.lists(st.sampled_from([1, 2, 3, 6, 64, 128, 192]), max_size=2).map(tuple).filter(lambda g: math.prod(g) < 800)
)


def block_amax(matrices, scheme, contracts_rows):
    if contracts_rows:
        return oracle.block_amax(matrices.mT, scheme.granularity).mT
    return oracle.block_amax(matrices, scheme.granularity)


@hypothesis.given(groups, groups, st.sampled_from([ROW, BLOCK, SQUARE]), st.booleans())
def test_each_element_gets_its_own_blocks_amax_by_way_of_either_layout(rows, columns, scheme, contracts_rows):
    how, x = tiling.Tiling(scheme, len(rows), len(columns), contracts_rows), oracle.normal(0, 2, *rows, *columns)

    @jax.jit
    def layouts(x):
        natural = how.to_natural(amax := how.amax(x), x.shape)
        return amax, natural, how.spread(how.from_natural(natural, x.shape), x.shape)

    amax, natural, spread = layouts(x)
    assert (amax.shape, natural.shape) == (how.scale_shape(x.shape), how.natural_shape(x.shape))
    flat = np.reshape(x, (2, math.prod(rows), math.prod(columns)))
    expected = block_amax(flat, scheme, contracts_rows)
    np.testing.assert_array_equal(np.broadcast_to(spread, x.shape), expected.reshape(x.shape))


@hypothesis.settings(max_examples=12)
@hypothesis.given(groups, groups, st.booleans())
def test_each_element_gets_its_own_mx_scale_by_way_of_either_layout(rows, columns, contracts_rows):
    how, shape = tiling.Tiling(MX, len(rows), len(columns), contracts_rows), (2, *rows, *columns)
    x = np.float32(2.0 ** np.random.default_rng(0).integers(-100, 100, shape))  # So that an amax can serve as a scale.

    @jax.jit
    def layouts(x):
        natural = how.to_natural(words := how.packed(how.amax(x)), shape)
        return words, natural, how.spread(how.from_natural(natural, shape), shape)

    words, natural, spread = layouts(x)
    assert (words.shape, natural.shape) == (how.scale_shape(shape), how.natural_shape(shape))
    flat = x.reshape(2, math.prod(rows), math.prod(columns))
    expected = block_amax(flat, MX, contracts_rows)
    np.testing.assert_array_equal(spread, expected.reshape(shape))


@pytest.mark.parametrize(
    ("group", "shards"), [((512,), (4,)), ((200,), (1,)), ((6, 256), (6, 2)), ((8, 64), (4, 1)), ((4, 192), (2, 1))]
)
def test_a_group_splits_into_as_many_shards_as_keep_its_blocks_whole(group, shards):
    assert tiling.max_shards(group) == shards


@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
def test_a_power_of_two_scale_is_the_largest_that_does_not_saturate(format):
    edges = np.float32(format.max * 2.0 ** np.arange(-140, 110))
    amax = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, 0), np.float32([3e38])])
    amax = amax[amax >= 2.0**-126]
    expected = np.minimum(2.0 ** np.floor(np.log2(format.max / oracle.f64(amax))), 2.0**126)
    np.testing.assert_array_equal(scaling.scale_from_amax(amax, format, power_of_two=True), expected)
    assert scaling.scale_from_amax(np.float32([0, np.inf, np.nan]), format, power_of_two=True).tolist() == [1] * 3
