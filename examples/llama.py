"""A Llama-style decoder over bytes, built from pallas_te's fused layers.

It is built and called under an Explicit mesh with any of `layout.AXES`. The annotations here are all
that parallelism takes: pallas_te derives the collectives from them, and gathers in FP8.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_te as te
from examples.layout import BATCH_AXES, FSDP_AXIS, TENSOR_AXIS, partitioned, spec
from pallas_te.layers import nnx as layers

VOCABULARY = 256
COMPUTE_DTYPE = jnp.bfloat16
_ROTARY_BASE = 10_000.0
_LECUN = nnx.initializers.lecun_normal()


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of a model. `attention="cudnn"` needs a real GPU, even to compile."""

    layers: int
    width: int
    heads: int
    mlp_width: int
    attention: Literal["xla", "cudnn"] = "xla"


def rotate(x: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to `x`, of shape (batch, length, heads, head_dim)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * _ROTARY_BASE ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def _stream() -> jax.P:
    """How the residual stream (batch, length, width) is split."""
    return spec(BATCH_AXES, TENSOR_AXIS, None)


class Block(nnx.Module):
    """Causal attention, then a SwiGLU MLP. `recipe` quantizes the four matmuls that have weights."""

    def __init__(self, config: Config, recipe: te.Recipe | None, rngs: nnx.Rngs) -> None:
        heads = (config.heads, config.width // config.heads)
        options: dict[str, Any] = {"use_bias": False, "dtype": COMPUTE_DTYPE, "recipe": recipe, "rngs": rngs}
        self.attention = config.attention
        qkv = partitioned(_LECUN, FSDP_AXIS, None, TENSOR_AXIS, None)
        self.qkv = layers.LayerNormDenseGeneral(config.width, (3, *heads), norm="rms", kernel_init=qkv, **options)
        out = partitioned(_LECUN, TENSOR_AXIS, None, FSDP_AXIS)
        self.out = layers.DenseGeneral(heads, config.width, axis=(-2, -1), kernel_init=out, **options)
        self.mlp = layers.LayerNormMLP(
            config.width,
            config.mlp_width,
            norm="rms",
            activation="swiglu",
            wi_kernel_init=partitioned(_LECUN, FSDP_AXIS, None, TENSOR_AXIS),
            wo_kernel_init=partitioned(_LECUN, TENSOR_AXIS, FSDP_AXIS),
            **options,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(x, out_sharding=spec(BATCH_AXES, None, None, TENSOR_AXIS))
        # Each device has whole sequences for its heads, so attention needs no sharding rule of its own.
        attended = jax.shard_map(self._attend, out_specs=spec(BATCH_AXES, None, TENSOR_AXIS))(qkv)
        x += self.out(attended, out_sharding=_stream())
        return x + self.mlp(x)

    def _attend(self, qkv: jax.Array) -> jax.Array:
        q, k, v = jnp.unstack(qkv, axis=2)
        return jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True, implementation=self.attention)


class Llama(nnx.Module):
    """Maps bytes (batch, length) to float32 logits for the next ones. The parameters do not depend on `recipe`."""

    def __init__(self, config: Config, recipe: te.Recipe | None, rngs: nnx.Rngs) -> None:
        # Looked up in float32, so that the gradients of a frequent byte are not summed in bf16.
        embedding = partitioned(nnx.initializers.normal(1.0), None, FSDP_AXIS)
        self.embed = nnx.Embed(VOCABULARY, config.width, embedding_init=embedding, rngs=rngs)
        self.blocks = nnx.List([Block(config, recipe, rngs) for _ in range(config.layers)])
        self.norm = layers.RMSNorm(config.width, dtype=COMPUTE_DTYPE, rngs=rngs)
        # Unquantized, as is usual: its rounding would reach the loss with no later layer to average it out.
        head = partitioned(_LECUN, FSDP_AXIS, None)
        self.head = layers.Dense(
            config.width, VOCABULARY, use_bias=False, dtype=COMPUTE_DTYPE, kernel_init=head, recipe=None, rngs=rngs
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        table = jax.reshard(self.embed.embedding[...], jax.P())
        x = table.at[tokens].get(out_sharding=_stream()).astype(COMPUTE_DTYPE)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x), out_sharding=_stream()).astype(jnp.float32)
