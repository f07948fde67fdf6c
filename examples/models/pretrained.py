"""A Llama-family or Granite MoE model on `TransformerLayer`, and its parameters from and to Hugging Face's tensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import pallas_te as te
from examples.models.pretrained_config import Config
from examples.models.pretrained_files import (
    EMBEDDING,
    EXPERTS_IN,
    EXPERTS_OUT,
    HEAD,
    NORM,
    ROUTER,
    Weights,
    layer_tensor,
)
from examples.support.layout import BATCH_AXES, spec
from pallas_te.layers import nnx as layers


class Llama(nnx.Module):
    """Maps tokens (batch, length) to float32 logits for the next ones. `recipe` quantizes the layers' projections."""

    def __init__(
        self,
        config: Config,
        recipe: te.Recipe | None,
        rngs: nnx.Rngs,
        *,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> None:
        heads = layers.AttentionConfig(
            config.heads,
            num_kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            causal=True,
            rotary_frequencies=config.frequencies,
        )

        def make_layer(key: jax.Array) -> layers.TransformerLayer:
            return layers.TransformerLayer(
                config.width,
                heads,
                config.mlp_width,
                activation="swiglu",
                norm="rms",
                epsilon=config.epsilon,
                use_bias=False,
                dtype=dtype,
                moe=layers.MoEConfig(config.experts, config.top_k) if config.experts else None,
                recipe=recipe,
                rngs=nnx.Rngs(key),
            )

        def make_table() -> nnx.Param:
            return nnx.Param(0.02 * jax.random.normal(rngs.params(), (config.vocabulary, config.width)))

        self.dtype, self.multipliers = dtype, config.multipliers
        self.embedding = make_table()
        # One layer whose parameters have a leading axis: under `scan`, it is compiled once for the whole depth.
        self.layers = jax.vmap(make_layer)(jax.random.split(rngs.params(), config.layers))
        self.norm = layers.RMSNorm(config.width, epsilon=config.epsilon, dtype=dtype, rngs=rngs)
        self.head = nnx.data(None) if config.tied else make_table()

    def __call__(self, tokens: jax.Array) -> jax.Array:
        head = self._head.astype(self.dtype)
        return jnp.einsum("btw,vw->btv", self._features(tokens), head, preferred_element_type=jnp.float32)

    def loss(self, tokens: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        """The weighted mean of the cross-entropy, with the head fused into it."""
        return te.linear_cross_entropy(self._features(tokens), self._head.T, targets, weights=weights)

    @property
    def _head(self) -> jax.Array:
        """It is not quantized, as is usual: its rounding would reach the loss with no later layer to average it out."""
        return (self.embedding if self.head is None else self.head)[...]

    def _features(self, tokens: jax.Array) -> jax.Array:
        # Looked up in float32, so that the gradients of a frequent token are not summed in bf16.
        x = self.embedding[...].at[tokens].get(out_sharding=_by_batch()) * self.multipliers.embedding
        step = jax.checkpoint(
            lambda x, layer: (self._apply(layer, x), None), prevent_cse=False, policy=te.dots_saveable
        )
        x, _ = jax.lax.scan(step, x.astype(self.dtype), self.layers)
        return self.norm(x) * self.multipliers.logits

    def _apply(self, layer: layers.TransformerLayer, x: jax.Array) -> jax.Array:
        if self.multipliers.residual == 1:
            return layer(x)
        for branch in (layer.self_attention, layer.mlp):
            x += (branch(x).astype(jnp.float32) * self.multipliers.residual).astype(x.dtype)
        return x


def _by_batch() -> jax.P | None:
    return None if jax.sharding.get_abstract_mesh().empty else spec(BATCH_AXES, None, None)


def from_weights(config: Config, weights: Weights) -> dict[str, Any]:
    """The parameters of a `Llama`, as nested dictionaries of float32 arrays."""

    def stacked(part: str, *shape: int) -> np.ndarray:
        tensors = [_flipped(weights[layer_tensor(index, part)]) for index in range(config.layers)]
        return np.stack(tensors, dtype=np.float32).reshape(config.layers, *shape)

    width = config.width
    # Each key and value head lies beside the query heads that share it.
    qkv = [stacked(f"self_attn.{name}_proj", width, config.kv_heads, -1, config.head_dim) for name in "qkv"]
    qkv[0] *= config.multipliers.query  # Attention has no such setting, so the weights take it.
    if config.experts:
        mlp = {
            "router": stacked(ROUTER, width, config.experts),
            "expert_wi_kernel": stacked(EXPERTS_IN, config.experts, width, 2, -1),
            "expert_wo_kernel": stacked(EXPERTS_OUT, config.experts, -1, width),
        }
    else:
        gate_and_up = [stacked(f"mlp.{name}_proj", width, 1, -1) for name in ("gate", "up")]
        mlp = {"wi_kernel": np.concatenate(gate_and_up, axis=2), "wo_kernel": stacked("mlp.down_proj", -1, width)}
    layer = {
        "self_attention": {
            "qkv": {"scale": stacked("input_layernorm", width), "kernel": np.concatenate(qkv, axis=3)},
            "out": {"kernel": stacked("self_attn.o_proj", config.heads, config.head_dim, width)},
        },
        "mlp": {"scale": stacked("post_attention_layernorm", width), **mlp},
    }
    tables = {name: weights[stored].astype(np.float32) for name, stored in _tables(config).items()}
    return tables | {"layers": layer, "norm": {"scale": weights[NORM].astype(np.float32)}}


def to_weights(config: Config, params: dict[str, Any]) -> Weights:
    """The inverse of `from_weights`. It leaves out any scaling state."""
    attention, mlp = params["layers"]["self_attention"], params["layers"]["mlp"]
    qkv, by_input = attention["qkv"]["kernel"], (config.layers, config.width, -1)
    parts = {
        "input_layernorm": attention["qkv"]["scale"],
        "self_attn.q_proj": qkv[..., :-2, :].reshape(by_input) / config.multipliers.query,
        "self_attn.k_proj": qkv[..., -2, :].reshape(by_input),
        "self_attn.v_proj": qkv[..., -1, :].reshape(by_input),
        "self_attn.o_proj": attention["out"]["kernel"].reshape(config.layers, -1, config.width),
        "post_attention_layernorm": mlp["scale"],
    }
    if config.experts:
        parts[ROUTER], parts[EXPERTS_OUT] = mlp["router"], mlp["expert_wo_kernel"]
        parts[EXPERTS_IN] = mlp["expert_wi_kernel"].reshape(config.layers, config.experts, config.width, -1)
    else:
        parts["mlp.gate_proj"], parts["mlp.up_proj"] = mlp["wi_kernel"][:, :, 0], mlp["wi_kernel"][:, :, 1]
        parts["mlp.down_proj"] = mlp["wo_kernel"]
    weights = {layer_tensor(index, part): _flipped(x) for part, stack in parts.items() for index, x in enumerate(stack)}
    return (
        weights | {stored: params[name] for name, stored in _tables(config).items()} | {NORM: params["norm"]["scale"]}
    )


def _flipped(x: np.ndarray) -> np.ndarray:
    """Between (outputs, inputs) and (inputs, outputs), for each expert too."""
    return x.mT if x.ndim > 1 else x


def _tables(config: Config) -> dict[str, str]:
    return {"embedding": EMBEDDING} if config.tied else {"embedding": EMBEDDING, "head": HEAD}
