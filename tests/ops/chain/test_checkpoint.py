"""What each policy of `jax.checkpoint` saves."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import pallas_te as te
from pallas_te.layers import linen
from pallas_te.offline import compile_for_gpu, stand_in, traffic
from tests.support import oracle
from tests.support.cudnn_model import pretend_cudnn
from tests.support.helpers import shaped, with_gradients

BATCH, LENGTH, HIDDEN, WIDTH = 2, 600, 64, 96
ATTENTION = linen.AttentionConfig(4, num_kv_heads=2, causal=True, rotary_base=1e4)
X = shaped(BATCH, LENGTH, HIDDEN)
OFFLOAD = te.offload_dot_with_no_batch_dims("device", "pinned_host")
# For each token: q, k and v; the output projection; gate and up. Nothing reads the last product's result.
PRODUCTS, HEADS, STATISTICS = [128, HIDDEN, 2 * WIDTH], [HIDDEN], [4]


def layer_with(implementation="auto", **options):
    attention = dataclasses.replace(ATTENTION, implementation=implementation)
    return linen.TransformerLayer(attention, WIDTH, "swiglu", "rms", dtype=jnp.bfloat16, **options)


def saved(function, policy, *arguments):
    """The types of what is kept for the backward pass, besides the arguments."""
    pullback = lambda *arguments: jax.vjp(jax.checkpoint(function, policy=policy), *arguments)[1]  # noqa: E731
    jaxpr = jax.make_jaxpr(pullback)(*arguments).jaxpr
    return [x.aval for x in dict.fromkeys(jaxpr.outvars) if x not in jaxpr.invars]


def per_token(types):
    return sorted(x.size // (BATCH * LENGTH) for x in types if x.size >= BATCH * LENGTH)


@pytest.mark.parametrize("recipe", [te.CurrentScaling(), None], ids=["fp8", "plain"])
@pytest.mark.parametrize("implementation", ["auto", "xla", "cudnn"])
def test_each_policy_saves_its_products_and_none_saves_scores(implementation, recipe):
    layer = layer_with(implementation, recipe=recipe)
    with pretend_cudnn() if implementation == "cudnn" else contextlib.nullcontext():
        variables = jax.eval_shape(layer.init, jax.random.key(0), X)
        dots, unbatched, offloaded = (
            saved(layer.apply, policy, variables, X)
            for policy in (te.dots_saveable, te.dots_with_no_batch_dims_saveable, OFFLOAD)
        )
    assert per_token(dots) == sorted(PRODUCTS + HEADS + STATISTICS * (implementation == "cudnn"))
    assert per_token(unbatched) == per_token(offloaded) == sorted(PRODUCTS)
    assert {x.memory_space for x in offloaded if x.size >= BATCH * LENGTH} == {jax.memory.Space.Host}


def test_even_jaxs_own_policy_finds_no_scores_in_the_default_attention():
    layer = layer_with(recipe=None)
    variables = jax.eval_shape(layer.init, jax.random.key(0), X)
    assert max(per_token(saved(layer.apply, jax.checkpoint_policies.dots_saveable, variables, X))) == 2 * WIDTH


def test_the_scores_of_flaxs_attention_are_not_saved_either():
    layer = nn.MultiHeadDotProductAttention(4)
    variables = jax.eval_shape(layer.init, jax.random.key(0), X)
    assert per_token(saved(layer.apply, te.dots_saveable, variables, X)) == [HIDDEN] * 4
    assert 4 * LENGTH in per_token(saved(layer.apply, jax.checkpoint_policies.dots_saveable, variables, X))


@pytest.mark.parametrize("einsum", [te.einsum, jnp.einsum], ids=["ours", "jax"])
def test_a_batched_product_is_saved_only_by_dots_saveable(einsum):
    def experts(x, kernel):
        return jnp.sin(einsum("emk,ekn->emn", x, kernel))

    policies = te.dots_saveable, te.dots_with_no_batch_dims_saveable, OFFLOAD
    found = [per_token(saved(experts, policy, X, shaped(BATCH, HIDDEN, 32))) for policy in policies]
    assert found == [[32], [], []]


@pytest.mark.parametrize("policy", [te.dots_saveable, te.dots_with_no_batch_dims_saveable, OFFLOAD], ids="abc")
def test_no_policy_changes_a_gradient(policy):
    layer, x = layer_with().clone(dtype=jnp.float32), oracle.normal(0, 2, 8, HIDDEN, dtype=np.float32)
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    plain, checkpointed = (
        jax.jit(with_gradients(apply))(x, variables, x)
        for apply in (layer.apply, jax.checkpoint(layer.apply, policy=policy))
    )
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, checkpointed, plain))) < oracle.rounding(np.float32)


@pytest.mark.offline
@pytest.mark.parametrize(
    ("policy", "attention_calls"),
    [(te.dots_saveable, 2), (te.dots_with_no_batch_dims_saveable, 3), (OFFLOAD, 3)],
    ids=["dots", "no batch", "offload"],
)
@pytest.mark.exhaustive(unless="dots|offload")
def test_on_a_gpu_no_product_is_repeated_and_attention_only_where_the_policy_says(policy, attention_calls):
    layer, x = layer_with(), shaped(BATCH, 256, HIDDEN)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    with te.backend("xla"):
        compiled = compile_for_gpu(with_gradients(jax.checkpoint(layer.apply, policy=policy)), x, variables, x)
    kinds = [line.kind for lines in traffic.computations(compiled).values() for line in lines]
    assert (kinds.count("__cublas$lt$matmul$f8"), kinds.count(stand_in.TARGET)) == (4 * 3, attention_calls)
    assert (compiled.memory_analysis().host_temp_size_in_bytes > 0) == (policy is OFFLOAD)
