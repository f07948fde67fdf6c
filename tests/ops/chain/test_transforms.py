"""JAX's transformations must not change outputs or gradients."""

import functools
import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_te as te
from pallas_te.layers import linen
from pallas_te.offline import compiler, traffic
from tests.support import oracle
from tests.support.helpers import RECIPES, each_backend, shaped, with_gradients
from tests.support.layouts import cpu_mesh

LAYERS = 2
ARGUMENTS = [
    oracle.normal(seed, *shape, dtype=np.float32, deviation=0.3)
    for seed, shape in enumerate([(16, 32), (16, 32), (LAYERS, 32, 2, 24), (LAYERS, 24, 32), (LAYERS, 32)])
]


def block(x, wi, wo, scale):
    return x + te.norm_mlp(x, wi, wo, scale=scale, activation="swiglu")


def looped(layer):
    def model(x, *weights):
        for index in range(LAYERS):
            x = layer(x, *(weight[index] for weight in weights))
        return x

    return model


def scanned(layer):
    return lambda x, *weights: jax.lax.scan(lambda x, weights: (layer(x, *weights), None), x, weights)[0]


def with_a_louder_neighbour(x, *weights):
    return jax.vmap(lambda x: looped(block)(x, *weights))(jnp.stack([x, 1000 * x]))[0]


MODELS = {
    "scan": scanned(block),
    "checkpoint": looped(jax.checkpoint(block)),
    "scan of checkpoint": scanned(jax.checkpoint(block)),
    "vmap": with_a_louder_neighbour,
}


def assert_same(actual, expected):
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, actual, expected))) < 1e-5


@functools.cache
def untransformed(recipe):
    with te.backend("xla"), te.autocast(RECIPES[recipe]):
        step = with_gradients(looped(block))
        return (step if recipe == "current" else jax.jit(step))(*ARGUMENTS)


each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@each_recipe
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.exhaustive(unless="checkpoint-(current|block)|vmap-(current|rowwise|mxfp8)")
def test_transformations_change_nothing(recipe, name):
    with te.autocast(RECIPES[recipe]):
        assert_same(jax.jit(with_gradients(MODELS[name]))(*ARGUMENTS), untransformed(recipe))


@pytest.mark.parametrize("name", ["scan of checkpoint", "vmap"])
@pytest.mark.exhaustive(unless="vmap")
def test_transformations_change_nothing_in_the_interpreter(name):
    with te.backend("interpret"):
        assert_same(jax.jit(with_gradients(MODELS[name]))(*ARGUMENTS), untransformed("current"))


@pytest.mark.offline
@pytest.mark.parametrize("name", ["scan of checkpoint", "vmap"])
@pytest.mark.exhaustive
def test_transformed_kernels_compile(name):
    assert "te_swiglu_backward_cast" in compiler.compile_for_gpu(with_gradients(MODELS[name]), *ARGUMENTS).as_text()


@pytest.mark.offline
def test_the_block_kernels_compile_under_vmap():
    step = with_gradients(jax.vmap(functools.partial(te.dense, recipe=te.BlockScaling())))
    text = compiler.compile_for_gpu(step, *[shaped(3, 256, 256)] * 3).as_text()
    assert all(name in text for name in ("te_block_cast", "te_matmul_square", "te_matmul_block"))


@each_recipe
@pytest.mark.exhaustive(unless="current|block")
def test_an_exported_step_gives_the_same_results(recipe):
    with te.autocast(RECIPES[recipe]):
        exported = jax.export.export(jax.jit(with_gradients(looped(block))))(*ARGUMENTS)
    assert_same(exported.call(*ARGUMENTS), untransformed(recipe))


@pytest.mark.parametrize("recipe", [*RECIPES.values(), te.DelayedScaling()], ids=[*RECIPES, "delayed"])
@pytest.mark.parametrize("split", [False, True], ids=["one device", "tensor parallel"])
def test_with_our_checkpoint_policy_no_matmul_is_computed_twice(recipe, split):
    layer, x = linen.LayerNormMLP(256, "swiglu", recipe=recipe, use_bias=False), jnp.ones((128, 128))
    variables = jax.tree.map(lambda v: np.zeros(v.shape, v.dtype), jax.eval_shape(layer.init, jax.random.key(0), x))

    def matmuls(policy):
        model = jax.checkpoint(lambda variables, x: jnp.sin(layer.apply(variables, x)), policy=policy)
        with te.backend("interpret"), jax.set_mesh(cpu_mesh("explicit") if split else None):
            if split:
                specs = {"wi_kernel": P(None, None, "t"), "wo_kernel": P("t")}
                variables["params"] |= {name: jax.device_put(variables["params"][name], specs[name]) for name in specs}
            return kernels_in(jax.make_jaxpr(with_gradients(model))(np.asarray(x), variables, np.asarray(x)), "matmul")

    assert (matmuls(te.dots_saveable), matmuls(jax.checkpoint_policies.dots_saveable)) == (6, 8)


def kernels_in(jaxpr, word):
    """How many interpreted kernels with `word` in their name a program runs."""
    return sum(
        word in eqn.params["callback"].callback_func.args[0]
        if eqn.primitive.name == "pure_callback"
        else sum(kernels_in(inner, word) for inner in jax.extend.core.jaxprs_in_params(eqn.params))
        for eqn in jaxpr.eqns
    )


@each_backend
@pytest.mark.parametrize("in_axes", [(None, 0), (0, 0)])
def test_vmap_over_weights_equals_a_loop(backend, in_axes):
    x, w = oracle.normal(0, 3, 8, 16), oracle.normal(1, 3, 16, 8) * jnp.array([1, 50, 0.1], jnp.bfloat16)[:, None, None]
    with te.backend(backend):
        y = jax.vmap(te.dense, in_axes)(x if in_axes[0] == 0 else x[0], w)
    for index in range(3):
        exact, _ = oracle.product("mk,kn->mn", x[index if in_axes[0] == 0 else 0], w[index])
        assert oracle.error(y[index], exact) < oracle.rounding(oracle.BF16)


@pytest.mark.offline
@pytest.mark.parametrize("examples", [(70000,), (300, 300)], ids=str)
def test_a_long_vmap_is_launched_in_pieces_that_a_grid_can_hold(examples):
    function = te.rms_norm  # With one scale for all examples, they would be the rows of one launch.
    for _ in examples:
        function = jax.vmap(function)
    compiled = compiler.compile_for_gpu(function, shaped(*examples, 2048), shaped(*examples, 2048))
    kernels = [line for lines in traffic.computations(compiled).values() for line in lines if line.kernel]
    sizes = [math.prod(kernel.inputs[0].shape) // 2048 for kernel in kernels]
    assert max(sizes) <= 65535
    assert sum(sizes) == math.prod(examples)


@pytest.mark.parametrize("granularity", ["row", (1, 128), (1, 32)])
def test_a_quantized_tensor_maps_over_its_rows(granularity):
    x, w = (jnp.asarray(oracle.normal(0, *shape, dtype=np.float32)) for shape in [(3, 4, 128), (128, 8)])
    quantizer = te.Quantizer(te.E4M3, granularity)
    codes, recipe = te.quantize(x, quantizer), te.Recipe(te.Matmul(quantizer, None), None, None)
    np.testing.assert_array_equal(jax.vmap(te.QuantizedTensor.dequantize)(codes), codes.dequantize())
    mapped = jax.vmap(lambda rows: te.dense(rows, w, recipe=recipe))(codes)
    assert oracle.error(mapped, codes.dequantize() @ w) < 1e-6


def test_a_quantized_tensor_maps_over_whole_square_blocks_and_not_through_them():
    x, squares = oracle.normal(0, 2, 128, 128, dtype=np.float32), te.Quantizer(te.E4M3, (128, 128))
    dequantize_each, codes = jax.vmap(te.QuantizedTensor.dequantize), te.quantize(x, squares)
    np.testing.assert_array_equal(dequantize_each(codes), codes.dequantize())
    with pytest.raises(ValueError, match=r"scales .* run across\. Quantize inside"):
        dequantize_each(te.quantize(x[0, :1], squares))


def test_examples_that_differ_only_in_their_key_each_count_once():
    def loss(x, w):
        keys = jax.random.split(jax.random.key(0), 3)
        return jax.vmap(lambda key: te.dense(x, w, recipe=te.Int8(stochastic=True), key=key))(keys).sum()

    dx, dw = jax.jit(jax.grad(loss, (0, 1)))(jnp.ones((4, 8)), jnp.ones((8, 6)))
    np.testing.assert_allclose(dx, 3 * 6, rtol=1e-6)
    np.testing.assert_allclose(dw, 3 * 4, rtol=1e-6)


@pytest.mark.parametrize(
    "cast",
    [lambda x: te.quantize(x, te.E4M3), lambda x: te.rms_norm(x, None, quantizer=te.Quantizer(te.E4M3, "row"))],
    ids=["quantize", "norm"],
)
def test_the_gradient_of_a_mapped_cast_is_each_examples_own(cast):
    x, dy = (oracle.normal(seed, 3, 4, 8, dtype=np.float32) for seed in range(2))

    def loss(x, dy):
        return (cast(x).dequantize() * dy).sum()

    mapped = jax.grad(lambda x: jax.vmap(loss)(x, dy).sum())(x)
    np.testing.assert_allclose(mapped, list(map(jax.grad(loss), x, dy)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("argnums", [(0, 1), (0,)], ids=["with the weight", "alone"])
@pytest.mark.parametrize(("dtype", "expected"), [(jnp.float32, 32.6953125), (jnp.bfloat16, 32.75)])
def test_a_shared_bias_gets_a_float32_sum_over_the_examples(argnums, dtype, expected):
    """31 times this cotangent is 32.695, and a running sum in bf16 ends at 31.875."""
    x, cotangent = jnp.ones((31, 1, 8), jnp.bfloat16), jnp.bfloat16(1.0546875)

    def loss(bias, w):
        return (jax.vmap(lambda x: te.dense(x, w, bias))(x) * cotangent).astype(jnp.float32).sum()

    gradients = jax.jit(jax.grad(loss, argnums))(jnp.zeros(4, dtype), jnp.ones((8, 4), dtype))
    assert gradients[0].tolist() == [expected] * 4


def test_each_example_casts_its_own_cotangent_even_if_only_the_bias_is_mapped():
    x, dy = jnp.ones((1, 8)), jnp.array([[[1, 0.3, 0.3, 0.3]], [[-1, 0, 0, 0]]])

    def loss(w, biases):
        return (jax.vmap(lambda bias: te.dense(x, w, bias))(biases) * dy).sum()

    operands = jnp.ones((8, 4)), jnp.zeros((2, 4))
    np.testing.assert_array_equal(jax.grad(loss)(*operands), jax.grad(loss, (0, 1))(*operands)[0])
