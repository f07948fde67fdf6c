"""Gradients pass through a frozen weight to its input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import pallas_te as te
from pallas_te.layers import linen
from pallas_te.offline import compiler
from tests.support import oracle
from tests.support.helpers import RECIPES, shaped

X, DY = oracle.normal(0, 2, 8, 200, dtype=np.float32), oracle.normal(1, 2, 8, 136, dtype=np.float32)
# Columns of very different sizes, so that a scale which is applied along the wrong dimension shows.
W = oracle.normal(2, 200, 136, dtype=np.float32) * 2.0 ** (np.arange(136) % 5)
E4M3, ROWS = te.Quantizer(te.E4M3), te.Quantizer(te.E4M3, "row")
BLOCKS, INT4 = te.Quantizer(te.E4M3, (1, 128)), te.Quantizer(te.Int(4), "row")
OTHERS = {
    "int8": te.Int8(),
    "1 x 128": te.Recipe(*[te.Matmul(BLOCKS, BLOCKS)] * 3),
    "weight only": te.Recipe(te.Matmul(None, INT4), None, None),
    "another format": te.Recipe(te.Matmul(E4M3, E4M3), te.Int8().dlhs, None),
    "reused": te.Recipe(te.Matmul(ROWS, ROWS), te.Matmul(ROWS, ROWS, reuse_codes=True), None),
    "recast": te.BlockScaling(recast=True),
}


def rounding_of(name):
    """One operand in E5M2 is off by 5.3%, two in E4M3 by 3.8%, and one in NVFP4 by 9.5%."""
    return 0.1 if name == "nvfp4" else 0.06


def input_gradient(apply, parameters, x, dy):
    return jax.jit(lambda parameters, x, dy: jax.vjp(functools.partial(apply, parameters), x)[1](dy)[0])(
        parameters, x, dy
    )


@pytest.mark.parametrize("name", [*RECIPES, *OTHERS])
def test_the_gradient_is_that_of_the_values_that_the_codes_stand_for(name):
    def apply(w, x):
        return te.dense(x, w, recipe=(RECIPES | OTHERS)[name])

    frozen = te.freeze(apply, W, X)
    dx = input_gradient(apply, frozen, X, DY)
    assert oracle.error(dx, oracle.f64(DY) @ oracle.f64(frozen.dequantize()).T) < (
        1e-6 if name == "weight only" else rounding_of(name)
    )
    if name in ("current", "block", "nvfp4", "recast", "reused"):
        assert oracle.error(dx, input_gradient(apply, W, X, DY)) < 1e-6


@pytest.mark.parametrize("backend", ["xla", "interpret"])
def test_row_scales_are_folded_into_the_gradient_before_it_is_cast(backend):
    def apply(w, x):
        return te.dense(x, w, recipe=te.RowwiseScaling())

    frozen = te.freeze(apply, W, X)
    with te.backend(backend):
        dx = input_gradient(apply, frozen, X[0], DY[0])
    rounded = oracle.rounded(np.asarray(DY[0] * frozen.scale_inv.ravel()), ROWS)
    assert oracle.error(dx, rounded @ oracle.f64(frozen.codes)) < 1e-5


@pytest.mark.exhaustive(unless="rowwise")
@pytest.mark.parametrize("name", RECIPES)
def test_a_fused_mlp_gives_its_other_parameters_their_gradients(name):
    layer, x = linen.LayerNormMLP(128, "swiglu", recipe=RECIPES[name]), X[..., :128]
    parameters = jax.jit(layer.init)(jax.random.key(0), x)["params"]
    vectors = {key: value for key, value in parameters.items() if not key.endswith("kernel")}

    @jax.jit
    def gradients(parameters):
        return jax.grad(lambda v, x: jnp.vdot(layer.apply({"params": parameters | v}, x), DY[..., :128]), (0, 1))(
            vectors, x
        )

    frozen = te.freeze(layer.apply, {"params": parameters}, x)["params"]
    errors = jax.tree.map(oracle.error, gradients(frozen), gradients(parameters))
    assert max(jax.tree.leaves(errors)) < (1e-6 if name in ("current", "block") else 0.1)


@pytest.mark.parametrize("name", ["rowwise", "int8", "reused"])
def test_outputs_whose_weights_are_all_zero_do_not_flush_the_others_gradients(name):
    def apply(w, x):
        return te.dense(x, w, recipe=(RECIPES | OTHERS)[name])

    frozen = te.freeze(apply, (W * 1e-5).at[:, 100:].set(0), X)
    assert oracle.error(input_gradient(apply, frozen, X, DY), oracle.f64(DY) @ oracle.f64(frozen.dequantize()).T) < 0.04


def test_batched_weights_with_row_scales():
    def apply(w, x):
        return te.einsum("btd,bdf->btf", x, w, recipe=te.RowwiseScaling())

    frozen = te.freeze(apply, jnp.stack([W, 9 * W]), X)
    assert (
        oracle.error(input_gradient(apply, frozen, X, DY), oracle.f64(DY) @ oracle.f64(frozen.dequantize()).mT) < 0.04
    )


@pytest.mark.exhaustive(unless="rowwise|block")
@pytest.mark.parametrize("name", [*RECIPES, "weight only"])
def test_each_expert_passes_on_its_own_gradient(name):
    def apply(w, x):
        return te.ragged_dot(x, w, np.array([5, 0, 11]), recipe=(RECIPES | OTHERS)[name])

    stack, x, dy = jnp.stack([W, 9 * W, -W / 7]), X.reshape(16, -1), DY.reshape(16, -1)
    frozen = te.freeze(apply, stack, x)
    dx, values = input_gradient(apply, frozen, x, dy), oracle.f64(frozen.dequantize())
    for rows, group in ((slice(5), 0), (slice(5, None), 2)):
        assert oracle.error(dx[rows], oracle.f64(dy[rows]) @ values[group].T) < rounding_of(name)
    if name in ("current", "block", "nvfp4"):
        assert oracle.error(dx, input_gradient(apply, stack, x, dy)) < 1e-6


def test_a_frozen_mixture_of_experts_gives_the_unfrozen_ones_gradient():
    layer, x = linen.MoE(128, linen.MoEConfig(4, 2), recipe=te.BlockScaling()), X[..., :128]
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    dx, expected = (input_gradient(layer.apply, v, x, x) for v in (te.freeze(layer.apply, variables, x), variables))
    assert oracle.error(dx, expected) < 1e-6


@pytest.mark.exhaustive(unless="Explicit-rowwise|Auto-block")
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda kind: kind.name)
def test_a_mesh_gives_one_devices_gradient(kind, name):
    def apply(w, x):
        return te.dense(x, w, recipe=RECIPES[name])

    x, dy, w = (
        np.asarray(oracle.uneven(seed, *shape, dtype=np.float32))
        for seed, shape in enumerate([(2, 128, 256)] * 2 + [(256, 256)])
    )
    frozen = te.freeze(apply, w, x)
    expected = input_gradient(apply, frozen, x, dy)
    with jax.set_mesh(jax.make_mesh((2, 2), ("fsdp", "tensor"), (kind, kind))):
        for w_spec, dy_spec in ((P("fsdp", "tensor"), P("fsdp", None, "tensor")), (P("tensor", "fsdp"), P("fsdp"))):
            placed = jax.device_put((frozen, x, dy), (te.frozen_specs(frozen, w_spec), P("fsdp"), dy_spec))
            assert oracle.error(input_gradient(apply, *placed), expected) < 1e-5


@pytest.mark.offline
@pytest.mark.exhaustive(unless="block-scan")
@pytest.mark.parametrize("way", ["scan", "unrolled"])
@pytest.mark.parametrize("name", ["current", "rowwise", "block", "1 x 128"])
def test_the_backward_pass_keeps_no_copy_of_the_weights(name, way):
    def apply(stack, x):
        def layer(x, w):
            return te.dense(x, w, recipe=(RECIPES | OTHERS)[name]), None

        if way == "scan":
            return lax.scan(layer, x, stack)[0]
        return functools.reduce(lambda x, w: layer(x, w)[0], stack, x)

    x, weights = shaped(128, 2048), shaped(32, 2048, 2048) if way == "scan" else [shaped(2048, 2048)] * 32
    frozen = jax.eval_shape(lambda weights: te.freeze(apply, weights, x), weights)
    compiled = compiler.compile_for_gpu(jax.grad(lambda *args: jnp.square(apply(*args)).sum(), 1), frozen, x)
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2048 * 2048  # A quarter of the codes.


def test_the_numerics_report_sees_the_casts_around_a_frozen_weight():
    recipe = te.RowwiseScaling()
    frozen = te.freeze(lambda w, x: te.dense(x, w, recipe=recipe), W, X)
    report = te.numerics_report(lambda p, x: te.dense(x * p["gain"], frozen, recipe=recipe).sum(), {"gain": 1.0}, X)
    assert [row.tensor for row in report.rows] == ["activation", "gradient"]
