"""Attention written out for XLA. It takes any dtype, mask and dropout rate, on any device."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics.rounding import random_bits
from pallas_te.ops.attention import blocks
from pallas_te.ops.attention.masks import Block, Gradients, Masks, Pattern, finite_bias, sees_a_key, visible

# The float32 scores of 32 heads over 8,192 keys then take 256 MiB.
QUERIES_PER_BLOCK = 256


def whole(pattern: Pattern, block: Block) -> jax.Array:
    """`jax.nn.dot_product_attention`, which stores every score."""
    if pattern.dropout_rate:  # JAX's function gives no access to the attention weights.
        return _attend(pattern, block)
    seen, bias = visible(pattern, block), finite_bias(block.masks.bias)
    y = jax.nn.dot_product_attention(block.q, block.k, block.v, bias, seen, implementation="xla")
    return jnp.where(sees_a_key(seen), y, 0)


def forward(pattern: Pattern, operands: Block) -> tuple[jax.Array, None]:
    """The result, and no statistics: the backward pass computes each block's weights again."""
    attend = functools.partial(_attend, pattern)
    return blocks.forward(attend, pattern, QUERIES_PER_BLOCK, operands, jnp.zeros_like(operands.q)), None


def backward(pattern: Pattern, operands: Block, saved: None, dy: jax.Array) -> Gradients:
    """The gradients of `forward`."""

    def pull_back(block: Block, dy: jax.Array) -> Gradients:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None) -> jax.Array:
            return _attend(pattern, block._replace(q=q, k=k, v=v, masks=block.masks._replace(bias=bias)))

        _, pullback = jax.vjp(attend, block.q, block.k, block.v, block.masks.bias)
        return Gradients(*pullback(dy))

    # XLA would otherwise see that it has computed these scores before, and keep them since the forward pass.
    q, dy = lax.optimization_barrier((operands.q, dy))
    return blocks.backward(pull_back, pattern, QUERIES_PER_BLOCK, operands._replace(q=q), dy)


def _attend(pattern: Pattern, block: Block) -> jax.Array:
    q, k, v, masks, *_ = block
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    grouped = q.reshape(batch, queries, kv_heads, -1, head_dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
    scores = scores.reshape(batch, heads, queries, keys) * head_dim**-0.5
    if masks.key_scales is not None:
        scores *= masks.key_scales
    if (bias := finite_bias(masks.bias)) is not None:
        scores += bias.astype(jnp.float32)
    seen = visible(pattern, block)
    weights = jax.nn.softmax(jnp.where(seen, scores, jnp.finfo(jnp.float32).min))
    if pattern.dropout_rate:
        weights = jnp.where(_is_kept(masks, pattern.dropout_rate), weights / (1 - pattern.dropout_rate), 0)
    if masks.value_scales is not None:
        weights *= masks.value_scales
    weights = weights.astype(v.dtype).reshape(batch, kv_heads, -1, queries, keys)
    y = jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape)
    return jnp.where(sees_a_key(seen), y, 0)


def _is_kept(masks: Masks, rate: float) -> jax.Array:
    """The same weights are dropped in any block and on any mesh, and no table of them is stored."""
    bits = random_bits(*jnp.broadcast_arrays(masks.query_noise, masks.key_noise))
    return bits >= jnp.int32(int(rate * 2**32) - 2**31)
