"""A Llama-style decoder over bytes, built from pallas_te's `TransformerLayer`.

It is built and called under an Explicit mesh with any of `layout.AXES`. The annotations here are all
that parallelism takes: pallas_te derives the collectives from them, and gathers in FP8.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_te as te
from examples.support.layout import BATCH_AXES, EXPERT_AXIS, FSDP_AXIS, TENSOR_AXIS, partitioned, present, spec
from pallas_te.layers import nnx as layers

VOCABULARY = 256
COMPUTE_DTYPE = jnp.bfloat16
ROTARY_BASE = 10_000.0
TOP_K = 2
BALANCE_WEIGHT = 0.01
_LECUN = nnx.initializers.lecun_normal()


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of a model. With `experts`, the `TOP_K` that a token goes to are together as wide as the MLP."""

    layers: int
    width: int
    heads: int
    mlp_width: int
    experts: int = 0


def _stream() -> jax.P:
    """How the residual stream (batch, length, width) is split."""
    return spec(BATCH_AXES, TENSOR_AXIS, None)


def _block(config: Config, recipe: te.Recipe | None, rngs: nnx.Rngs) -> layers.TransformerLayer:
    """Causal attention, then a SwiGLU MLP or experts. `recipe` quantizes the four matmuls that have weights."""
    return layers.TransformerLayer(
        config.width,
        layers.AttentionConfig(config.heads, causal=True, rotary_base=ROTARY_BASE),
        config.mlp_width // TOP_K if config.experts else config.mlp_width,
        activation="swiglu",
        norm="rms",
        use_bias=False,
        dtype=COMPUTE_DTYPE,
        fsdp_axes=present(FSDP_AXIS),
        tensor_axes=present(TENSOR_AXIS),
        moe=layers.MoEConfig(config.experts, TOP_K) if config.experts else None,
        expert_axes=present(EXPERT_AXIS),
        recipe=recipe,
        rngs=rngs,
    )


class Llama(nnx.Module):
    """Maps bytes (batch, length) to float32 logits for the next ones. The parameters do not depend on `recipe`."""

    def __init__(self, config: Config, recipe: te.Recipe | None, rngs: nnx.Rngs) -> None:
        # Looked up in float32, so that the gradients of a frequent byte are not summed in bf16.
        embedding = partitioned(nnx.initializers.normal(1.0), None, FSDP_AXIS)
        self.embed = nnx.Embed(VOCABULARY, config.width, embedding_init=embedding, rngs=rngs)
        self.blocks = nnx.List([_block(config, recipe, rngs) for _ in range(config.layers)])
        self.norm = layers.RMSNorm(config.width, dtype=COMPUTE_DTYPE, rngs=rngs)
        # Unquantized, as is usual: its rounding would reach the loss with no later layer to average it out.
        head = partitioned(_LECUN, FSDP_AXIS, None)
        self.head = layers.Dense(
            config.width, VOCABULARY, use_bias=False, dtype=COMPUTE_DTYPE, kernel_init=head, recipe=None, rngs=rngs
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        features, _ = self._features(tokens)
        return self.head(features, out_sharding=_stream()).astype(jnp.float32)

    def loss(self, tokens: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        """The weighted mean of the cross-entropy, with the head fused into it, and any experts' balance losses."""
        kernel = nnx.to_pure_dict(nnx.state(self.head))["kernel"]
        features, balance_losses = self._features(tokens)
        loss = te.linear_cross_entropy(features, kernel, targets, weights=weights)
        return loss + BALANCE_WEIGHT * jnp.stack(balance_losses).mean() if balance_losses else loss

    def _features(self, tokens: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        table = jax.reshard(self.embed.embedding[...], jax.P())
        x, balance_losses = table.at[tokens].get(out_sharding=_stream()).astype(COMPUTE_DTYPE), []
        for block in self.blocks:
            if isinstance(block.mlp, layers.MoE):
                x, routing = block(x, return_routing=True)
                balance_losses.append(routing.balance_loss)
            else:
                x = block(x)
        return self.norm(x), balance_losses
