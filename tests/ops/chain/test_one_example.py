"""Code that is written for one example, and mapped over a batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te.offline import compiler, traffic
from tests.support import oracle
from tests.support.helpers import shaped, with_gradients

TOKENS, WEIGHT = shaped(2048, 1024), shaped(1024, 1024)


@pytest.mark.offline
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("on_the_left", [False, True])
def test_a_converted_product_of_one_token_is_the_whole_batchs(on_the_left):
    def product(w, x):
        return w @ x if on_the_left else x @ w

    def whole_batch(w, x):
        return te.einsum("td,fd->tf" if on_the_left else "td,df->tf", x, w)

    mapped, expected = (
        compiler.compile_for_gpu(with_gradients(function), TOKENS, WEIGHT, TOKENS)
        for function in (te.convert_function(jax.vmap(product, (None, 0))), whole_batch)
    )
    assert sum("matmul" in (launch.kernel or "") for launch in traffic.launches(mapped)) == 3
    assert traffic.mib_moved(mapped) == traffic.mib_moved(expected)
    assert mapped.memory_analysis().temp_size_in_bytes < 16 * 2**20


SHARING = {
    "dense": te.dense,
    "norm_dense under jit": jax.jit(te.norm_dense),
    "converted inside the vmap": lambda x, w: te.convert_function(lambda w, x: x @ w)(w, x),
    "the fused loss": lambda x, w: te.linear_cross_entropy(x, w, 0),
    "ragged_dot": lambda x, w: te.ragged_dot(x[None], w[None], jnp.ones(1, int)),
}


@pytest.mark.parametrize("op", SHARING)
def test_a_weight_that_examples_share_is_warned_of(op):
    jax.clear_caches()  # The warning comes from tracing a backward pass.
    with pytest.warns(UserWarning, match=r"2048 examples.*,096 MiB.*whole batch.*convert_function"):
        jax.eval_shape(jax.grad(lambda x, w: jax.vmap(SHARING[op], (0, None))(x, w).sum(), 1), TOKENS, WEIGHT)


@pytest.mark.filterwarnings("error")
def test_gradients_that_each_example_needs_are_not():
    def loss(x, w):
        return te.dense(x, w).sum()

    jax.eval_shape(jax.vmap(jax.grad(loss, 1), (0, None)), TOKENS, WEIGHT)
    jax.eval_shape(jax.grad(lambda x, w: jax.vmap(loss, (0, None))(x, w).sum()), TOKENS, WEIGHT)
    jax.eval_shape(jax.grad(lambda *args: jax.vmap(loss, (None, 0))(*args).sum(), (0, 1)), TOKENS, shaped(8, 1024, 8))


def nested(norm, depth):
    for _ in range(depth):
        norm = jax.vmap(norm, (0, None))
    return norm


@pytest.mark.offline
@pytest.mark.parametrize("norm", [te.rms_norm, te.layer_norm])
def test_a_norm_of_one_token_is_one_launch_each_way(norm):
    x, scale = shaped(4, 32, 1024, 512), shaped(512)  # More tokens than a grid has blocks.
    mapped, whole = (compiler.compile_for_gpu(with_gradients(nested(norm, n)), x, x, scale) for n in (3, 0))
    kernels = [[launch for launch in traffic.launches(compiled) if launch.kernel] for compiled in (mapped, whole)]
    assert len(kernels[0]) == 2
    assert kernels[0][0].bytes == kernels[1][0].bytes
    assert traffic.mib_moved(mapped) < 1.45 * traffic.mib_moved(whole)  # The scale's gradient reads x and dy again.
    assert mapped.memory_analysis().temp_size_in_bytes < 16 * 2**20


def test_a_mapped_norms_kernels_give_the_whole_batchs_values():
    x, dy, scale = oracle.normal(0, 2, 3, 128), oracle.normal(1, 2, 3, 128), oracle.normal(2, 128, dtype=np.float32)
    norm = functools.partial(te.layer_norm, bias=scale)
    expected = with_gradients(norm)(dy, x, scale)
    each_expected = jax.vmap(with_gradients(norm), (0, None, None))(dy, x[0], scale)
    with te.backend("interpret"):
        got = jax.jit(with_gradients(nested(norm, 2)))(dy, x, scale)
        each = jax.jit(jax.vmap(with_gradients(norm), (0, None, None)))(dy, x[0], scale)
    for actual, wanted in zip(*map(jax.tree.leaves, ((got, each), (expected, each_expected))), strict=True):
        assert actual.shape == wanted.shape
        assert oracle.error(actual, wanted) < oracle.rounding(jnp.bfloat16)
