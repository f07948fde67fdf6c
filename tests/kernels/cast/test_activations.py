"""The tile kernel with an activation, or its gradient, fused into the cast."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_te.numerics.formulas import ACTIVATIONS
from tests.support import oracle
from tests.support.helpers import each_backend, shaped, target_of
from tests.support.kernels.activation_casts import CASES, both_passes, wide
from tests.support.kernels.compiled import H100, compile_soundly


def test_the_cases_cover_every_activation():
    assert {case[0] for case in CASES} == set(ACTIVATIONS) == set(oracle.ACTIVATIONS)


@each_backend
@pytest.mark.parametrize(("name", "rows", "width", "dtype"), CASES)
@pytest.mark.exhaustive(unless="xla|^(gelu|geglu|swiglu|squared_relu)")
def test_activations_and_their_gradients_go_from_float32_to_fp8(backend, name, rows, width, dtype):
    z = oracle.normal(0, rows, oracle.ACTIVATIONS[name], width, dtype=dtype, deviation=2)
    dy = oracle.normal(1, rows, width, dtype=dtype)
    results = jax.jit(functools.partial(both_passes, target_of(backend), name))(z, dy)

    value, pullback = oracle.activation(name, z)
    for out, exact in zip(results, (value, pullback(dy)), strict=True):
        plain, transposed = out.codes
        scale = oracle.scale_for(exact, plain.data.dtype)
        np.testing.assert_allclose(plain.scale_inv, 1 / scale, rtol=1e-5)
        oracle.assert_rounds_to(plain.data, exact * scale)
        assert oracle.same_bytes(transposed.data, np.moveaxis(np.asarray(plain.data), 0, -1))
    assert oracle.error(results[1].column_sums, pullback(dy).sum(0)) < 1e-5


@each_backend
@pytest.mark.parametrize("name", ["geglu", "silu"])
def test_wide_outputs_are_right_far_into_both_tails(backend, name):
    z = jnp.linspace(-120, 120, 64 * oracle.ACTIVATIONS[name] * 65).reshape(65, -1, 64).swapaxes(0, 2)
    dy = oracle.normal(2, 64, 65, dtype=np.float32)
    y, dz = jax.jit(functools.partial(wide, target_of(backend), name))(z, dy)
    value, pullback = oracle.activation(name, z)
    np.testing.assert_allclose(y, value, rtol=2e-5, atol=1e-5)
    np.testing.assert_allclose(dz, pullback(dy), rtol=2e-5, atol=1e-3)


@pytest.mark.offline
@pytest.mark.parametrize(("name", "rows", "width", "dtype"), CASES)
@pytest.mark.exhaustive(unless="^(gelu|geglu|swiglu|squared_relu)")
def test_activations_compile(name, rows, width, dtype):
    rows, width = 128 * rows, 16 * width
    z, dy = shaped(rows, oracle.ACTIVATIONS[name], width, dtype=dtype), shaped(rows, width, dtype=dtype)
    kernels = compile_soundly(lambda z, dy: (both_passes(H100, name, z, dy), wide(H100, name, z, dy)), z, dy)
    assert len(kernels) == 6
    assert all(kernel.name.startswith(f"te_{name}") for kernel in kernels)
