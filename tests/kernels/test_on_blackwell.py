"""The tile, block and row kernels, compiled for a B200. Their bodies are the same on both chips, but not their code."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te import E4M3, E5M2, Int
from pallas_te.kernels.cast.per_tensor import sweep
from pallas_te.kernels.expression import Expression, Request
from pallas_te.sharding import norms
from tests.support import oracle
from tests.support.helpers import WIDE, shaped
from tests.support.kernels import activation_casts, block_casts, int8_casts, norm_cases, tensor_casts
from tests.support.kernels.compiled import B200, compile_soundly

pytestmark = pytest.mark.offline


def compiles(function, *args):
    """Also requires every float maximum to keep NaN. Blackwell has a warp-wide one, which by default does not."""
    kernels = compile_soundly(function, *args, chip="blackwell")
    for kernel in kernels:
        maxima = set(re.findall(r"\b(?:redux\.sync\.)?max\S*\.(?:f32|b?f16)\S*", kernel.ptx))
        assert all(".NaN" in maximum for maximum in maxima), (kernel.name, maxima)
    return kernels


@pytest.mark.parametrize("case", block_casts.CASES)
@pytest.mark.exhaustive
def test_block_casts_compile(case):
    make, shape, wanted, options = block_casts.CASES[case]
    compiles(functools.partial(block_casts.run, B200, wanted, **options), block_casts.grown(make(shape)[0]))


@pytest.mark.parametrize("case", int8_casts.CASTS)
@pytest.mark.exhaustive
def test_int8_casts_and_other_roundings_compile(case):
    make, *how = int8_casts.CASTS[case]
    compiles(functools.partial(int8_casts.cast_both_ways, B200, *how), block_casts.grown(make((70, 256))[0]))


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


@tensor_casts.each_cast
@pytest.mark.exhaustive
def test_casts_compile(shape, dims, dtype, wanted):
    compiles(functools.partial(tensor_casts.amax_then_cast, B200, wanted, dims), shaped(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", WIDE, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.exhaustive(unless="bfloat16")
def test_a_large_cast_and_its_amax_compile_to_maxima_that_keep_nan(dtype):
    request = Request(format=E4M3, plain=True)
    function = functools.partial(tensor_casts.amax_then_cast, B200, request, tensor_casts.MATRIX)
    kernels = compiles(function, shaped(8192, 4096, dtype=dtype))
    assert ["max.NaN.f32" in kernel.ptx for kernel in kernels] == [True, True]


@pytest.mark.parametrize("format", [E4M3, E5M2, Int(8)], ids=str)
@pytest.mark.exhaustive
def test_the_transpose_compiles(format):
    def transpose(codes):
        return sweep(B200, Expression.of(codes, tensor_casts.MATRIX), Request(format=format, transposed=True))

    compiles(transpose, shaped(4096, 14336, dtype=format.dtype))


@pytest.mark.exhaustive
def test_a_cast_with_a_given_scale_compiles_in_64_bit_mode():
    def delayed(x, scale):
        request = Request(format=E5M2, plain=True, amax=True, column_sums=True)
        return sweep(B200, Expression.of(x, tensor_casts.MATRIX), request, scale=scale)

    with jax.enable_x64(True):
        compiles(delayed, shaped(8192, 4096), shaped(dtype=jnp.float32))
