"""With heads of 128 features, the cast of the projection's gradient also turns q's and k's gradients back."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te.layers import linen
from pallas_te.ops.attention.rotary import Rotary
from tests.support import oracle
from tests.support.helpers import with_gradients
from tests.support.kernels.launches import record_launches

CONFIG = linen.AttentionConfig(4, num_kv_heads=2, head_dim=128, causal=True, rotary_base=500_000.0)
X, DY = oracle.normal(0, 2, 8, 32), oracle.normal(1, 2, 8, 32)
POSITIONS = np.random.default_rng(0).integers(0, 2**17, (2, 8))
# Unfused, the gradient is rounded to bf16 before its cast, which moves a few percent of the E5M2 codes by a step.
FLIPPED_CODES = 0.04


@pytest.mark.parametrize("head_dim", [128, 256])
def test_the_formula_is_the_transpose_of_the_rotation_in_float64(head_dim):
    frequencies = (500_000.0 ** (-np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
    dq, dk, dv = (oracle.normal(seed, 2, 8, heads, head_dim) for seed, heads in enumerate((6, 2, 2)))
    angles = oracle.f64(POSITIONS.astype(np.float32)[:, :, None, None] * frequencies)

    def turned_back(dy):
        first, second = np.split(oracle.f64(dy), 2, axis=-1)
        pairs = (first + 1j * second) * np.exp(-1j * angles)
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    heads = [turned_back(dq).reshape(2, 8, 2, 3, -1), turned_back(dk)[:, :, :, None], oracle.f64(dv)[:, :, :, None]]
    found = Rotary(jnp.asarray(POSITIONS), tuple(frequencies.tolist())).gradient((dq, dk, dv)).evaluate()
    np.testing.assert_allclose(found, np.concatenate(heads, axis=3), atol=2e-5)


def steps(recipe=te.INHERIT, **options):
    """The layer's variables, and its step with integer positions, which fuses, and with float ones, which does not."""
    layer = linen.MultiHeadAttention(CONFIG, dtype=jnp.bfloat16, recipe=recipe, **options)
    with te.backend("xla"):
        variables = layer.init(jax.random.key(0), X)
    applied = (functools.partial(layer.apply, positions=each) for each in (POSITIONS, POSITIONS.astype(np.float32)))
    return variables, *(jax.jit(with_gradients(function)) for function in applied)


def assert_alike(found, expected):
    (y, (gradients, dx)), (expected_y, (expected_gradients, expected_dx)) = found, expected
    np.testing.assert_array_equal(y, expected_y)
    assert oracle.error(dx, expected_dx) < FLIPPED_CODES
    for name in ("kernel", "bias"):
        assert oracle.error(*(each["params"]["qkv"][name] for each in (gradients, expected_gradients))) < FLIPPED_CODES


@pytest.mark.parametrize(
    "recipe", [te.CurrentScaling(), te.DelayedScaling(), te.BlockScaling()], ids=["current", "delayed", "block"]
)
@pytest.mark.parametrize("backend", ["xla", "interpret"])
@pytest.mark.exhaustive(unless="xla-current")
def test_the_layers_gradients_are_those_of_the_separate_passes(backend, recipe):
    variables, fused, separate = steps(recipe)
    with te.backend(backend):
        assert_alike(fused(DY, variables, X), separate(DY, variables, X))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
@pytest.mark.parametrize("x_spec", [jax.P("d"), jax.P("d", "t")], ids=["tensor", "tensor and sequence"])
@pytest.mark.parametrize("recipe", [te.CurrentScaling(), te.BlockScaling()], ids=["current", "block"])
@pytest.mark.exhaustive(unless="current-tensor and")
def test_so_they_are_on_a_mesh(kind, x_spec, recipe):
    variables, fused, separate = steps(recipe)
    mesh = jax.make_mesh((2, 2), ("d", "t"), axis_types=(kind,) * 2)

    def placed(path, array):
        spec = (
            {"qkv": jax.P("d", "t"), "out": jax.P("t", None, "d")}[path[1].key] if path[2].key == "kernel" else jax.P()
        )
        return jax.device_put(array, jax.NamedSharding(mesh, spec))

    variables = jax.tree.map_with_path(placed, variables)
    dy, x = jax.device_put((DY, X), jax.NamedSharding(mesh, x_spec))
    with jax.set_mesh(mesh):
        assert_alike(fused(dy, variables, x), separate(dy, variables, x))


@pytest.mark.parametrize(
    ("changes", "recipe", "positions", "is_fused"),
    [
        ({}, te.CurrentScaling(), None, True),
        ({}, te.CurrentScaling(), POSITIONS.astype(np.float32), False),  # These have a gradient of their own.
        ({"head_dim": 64}, te.CurrentScaling(), None, False),
        ({}, te.RowwiseScaling(), None, False),
    ],
)
def test_it_fuses_only_where_there_is_a_kernel(monkeypatch, changes, recipe, positions, is_fused):
    config = dataclasses.replace(CONFIG, implementation="xla", **changes)
    layer, ran = linen.MultiHeadAttention(config, dtype=jnp.bfloat16, recipe=recipe), record_launches(monkeypatch)
    with te.backend("pallas"), jax.make_user_context()(object()):
        variables = jax.eval_shape(layer.init, jax.random.key(0), X)
        jax.eval_shape(with_gradients(functools.partial(layer.apply, positions=positions)), DY, variables, X)
    assert any("rotary" in kernel.name for kernel in ran) == is_fused
