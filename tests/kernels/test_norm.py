"""The norm kernels, at widths that take each thread layout and the path of several passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.kernels.cast import sweep
from pallas_te.kernels.expression import SweepRequest
from pallas_te.kernels.target import Target
from pallas_te.sharding import norms
from tests.support import oracle
from tests.support.helpers import each_backend, target_of
from tests.support.kernels.compiled import H100, compile_soundly
from tests.support.kernels.norm_cases import (
    CASES,
    LARGE,
    LAYER,
    RMS,
    NormExample,
    abstract,
    each_statistics_case,
    every_kernel,
)


@each_backend
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.exhaustive(unless="xla|37x|9x576|5x2880|40x8192")
def test_norms_their_casts_and_their_gradients_match_the_oracle(backend, case):
    if backend == "interpret" and case.width == 65536:
        case = case._replace(width=17408)  # Too wide for the backward row kernel, at a quarter of the tiles.
    x = oracle.normal(0, case.rows, case.width, dtype=case.dtype, mean=1.5)
    dy = oracle.normal(1, case.rows, case.width, dtype=case.dtype)
    parameters = {name: oracle.normal(len(name), case.width, dtype=np.float32) for name in case.parameters}
    y, (plain, transposed), dx, gradients = jax.jit(functools.partial(every_kernel, target_of(backend), case.norm))(
        x, dy, parameters
    )

    options = {"centred": case.norm.centred, "epsilon": case.norm.epsilon, "zero_centered": case.norm.zero_centered}
    exact, pullback = oracle.norm(x, **parameters, **options)
    exact_dx, *exact_parameters = pullback(dy)
    assert (y.dtype, dx.dtype) == (x.dtype, x.dtype)
    assert oracle.error(y, exact) < oracle.rounding(case.dtype)
    assert oracle.error(dx, exact_dx) < oracle.rounding(case.dtype)
    assert tuple(sorted(gradients)) == tuple(sorted(case.parameters))
    for name, gradient in gradients.items():
        assert oracle.error(gradient, exact_parameters[name == "bias"]) < 2e-6
    scale = oracle.scale_for(exact, oracle.E4M3)
    np.testing.assert_allclose(plain.scale_inv, 1 / scale, rtol=1e-5)
    oracle.assert_rounds_to(plain.data, exact * scale)
    assert oracle.same_bytes(transposed.data, np.asarray(plain.data).T)


@each_backend
@pytest.mark.parametrize("width", [100, 576])
def test_padded_rows_stay_out_of_the_amax(backend, width):
    # The bias cancels the one real row, so a padded row, which is the bias alone, would be far larger.
    x = oracle.normal(0, 1, width, dtype=np.float32)
    bias = jnp.float32(-0.99 * oracle.norm(x, centred=True)[0][0])
    target, expected = target_of(backend), np.abs(oracle.norm(x, bias=bias, centred=True)[0]).max()
    statistics, _, by_rows = norms.forward(target, LAYER, x, {"bias": bias}, "amax", ())
    by_tiles = sweep(target, norms.output(LAYER, x, {"bias": bias}, statistics), SweepRequest(amax=True)).amax
    np.testing.assert_allclose([by_rows.max(), by_tiles.max()], expected, rtol=1e-3)


@each_backend
@each_statistics_case
def test_the_statistics_alone_match_the_oracle(backend, case):
    x = oracle.normal(0, case.rows, case.width, dtype=case.dtype, mean=1.5)
    result = norms.forward(target_of(backend), case.norm, x, {"scale": jnp.ones(case.width)}, "statistics", ())
    mean = case.norm.centred * oracle.f64(x).mean(-1)
    rstd = (np.square(oracle.f64(x) - mean[:, None]).mean(-1) + case.norm.epsilon) ** -0.5
    assert (result.wide, result.amax) == (None, None)
    assert oracle.error(result.statistics["rstd"], rstd) < 2e-6
    assert oracle.error(result.statistics.get("mean", 0 * mean), mean) < 2e-6


@pytest.mark.offline
@each_statistics_case
def test_the_statistics_alone_compile(case):
    x, _, parameters = abstract(case._replace(rows=case.rows + 8192))
    compile_soundly(lambda *args: norms.forward(H100, case.norm, *args, "statistics", ()), x, parameters)


@each_backend
def test_the_variance_is_that_of_centred_values(backend):
    x = oracle.normal(0, 4, 1024, dtype=np.float32, mean=3000)  # E[x^2] - E[x]^2 would keep no digit.
    y = norms.forward(target_of(backend), LAYER, x, {}, x.dtype, ()).wide
    assert oracle.error(y, oracle.norm(x, centred=True)[0]) < 1e-3


@pytest.mark.offline
@pytest.mark.parametrize("case", CASES + LARGE, ids=str)
@pytest.mark.exhaustive(unless="37x|9x576|8192x(4096|8192|16384)")
def test_norms_compile(case):
    compile_soundly(functools.partial(every_kernel, H100, case.norm), *abstract(case))


@pytest.mark.offline
def test_a_margin_shrinks_every_grid():
    case = NormExample(RMS, 8192, 2048, jnp.bfloat16, ("scale",))
    kernels = compile_soundly(functools.partial(every_kernel, Target("pallas", sms=101), RMS), *abstract(case))
    assert all(kernel.blocks in (101, 202, 303, 404) for kernel in kernels)
