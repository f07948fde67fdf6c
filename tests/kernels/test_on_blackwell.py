"""The tile, block and row kernels, compiled for a B200. Their bodies are the same on both chips, but not their code."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te import E5M2
from pallas_te.harness.catalogue import ARRAY
from pallas_te.harness.variants import CastVariant, one_way
from pallas_te.kernels.cast import cast
from pallas_te.kernels.expression import Expression
from pallas_te.numerics.scheme import TENSOR
from pallas_te.sharding import norms
from tests.support import oracle
from tests.support.helpers import WIDE, shaped
from tests.support.kernels import activation_casts, norm_cases
from tests.support.kernels.cast_examples import PER_BLOCK, PER_TENSOR, ROUNDED, TRANSPOSES
from tests.support.kernels.casts import MATRIX, run
from tests.support.kernels.compiled import B200, compile_soundly

pytestmark = pytest.mark.offline


def compiles(function, *args):
    """Also requires every float maximum to keep NaN. Blackwell has a warp-wide one, which by default does not."""
    kernels = compile_soundly(function, *args, chip="blackwell")
    for kernel in kernels:
        maxima = set(re.findall(r"\b(?:redux\.sync\.)?max\S*\.(?:f32|b?f16)\S*", kernel.ptx))
        assert all(".NaN" in maximum for maximum in maxima), (kernel.name, maxima)
    return kernels


@PER_BLOCK.parametrize()
@pytest.mark.exhaustive
def test_block_casts_compile(example):
    compiles(functools.partial(run, B200, example.variant), example.grown())


@ROUNDED.parametrize()
@pytest.mark.exhaustive
def test_int8_casts_and_other_roundings_compile(example):
    compiles(functools.partial(run, B200, example.variant), example._replace(shape=(70, 256)).grown())


@pytest.mark.parametrize(("name", "rows", "width", "dtype"), activation_casts.CASES)
@pytest.mark.exhaustive
def test_activations_compile(name, rows, width, dtype):
    def every_pass(z, dy):
        return activation_casts.both_passes(B200, name, z, dy), activation_casts.wide(B200, name, z, dy)

    rows, width = 128 * rows, 16 * width
    z, dy = shaped(rows, oracle.ACTIVATIONS[name], width, dtype=dtype), shaped(rows, width, dtype=dtype)
    assert len(compiles(every_pass, z, dy)) == 6


@pytest.mark.parametrize("case", norm_cases.LARGE[::-1] + norm_cases.CASES, ids=str)
@pytest.mark.exhaustive
def test_norms_compile(case):
    compiles(functools.partial(norm_cases.every_kernel, B200, case.norm), *norm_cases.abstract(case))


@norm_cases.each_statistics_case
@pytest.mark.exhaustive
def test_the_statistics_alone_compile(case):
    x, _, parameters = norm_cases.abstract(case._replace(rows=case.rows + 8192))
    compiles(lambda *args: norms.forward(B200, case.norm, *args, "statistics", ()), x, parameters)


@PER_TENSOR.parametrize()
@pytest.mark.exhaustive
def test_casts_compile(example):
    compiles(functools.partial(run, B200, example.variant), example.value()[0])


@pytest.mark.parametrize("dtype", WIDE, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.exhaustive(unless="bfloat16")
def test_a_large_cast_and_its_amax_compile_to_maxima_that_keep_nan(dtype):
    function = functools.partial(run, B200, CastVariant("plain", ARRAY, one_way(TENSOR)))
    kernels = compiles(function, Expression.of(shaped(8192, 4096, dtype=dtype), MATRIX))
    assert ["max.NaN.f32" in kernel.ptx for kernel in kernels] == [True, True]


@pytest.mark.parametrize("format", TRANSPOSES, ids=str)
@pytest.mark.exhaustive
def test_the_transpose_compiles(format):
    def transpose(codes):
        return run(B200, TRANSPOSES[format], Expression.of(codes, MATRIX))

    compiles(transpose, shaped(4096, 14336, dtype=format.dtype))


@pytest.mark.exhaustive
def test_a_cast_with_a_given_scale_compiles_in_64_bit_mode():
    def delayed(x, scale):
        value = Expression.of(x, MATRIX)
        return cast(B200, value, one_way(TENSOR, E5M2), scale=scale, find_amax=True, column_sums=True)

    with jax.enable_x64(True):
        compiles(delayed, shaped(8192, 4096), shaped(dtype=jnp.float32))
