"""A Llama-family, Qwen or Granite model on `TransformerLayer`, and its parameters as Hugging Face's tensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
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
from examples.support.layout import BATCH_AXES, EXPERT_AXIS, FSDP_AXIS, TENSOR_AXIS, Split, present, spec
from pallas_te.layers import nnx as layers

_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


class Llama(nnx.Module):
    """Maps tokens (batch, length) to float32 logits for the next ones. `recipe` quantizes the layers' projections.

    Unless it `saves_products`, the backward pass computes each layer again from its input.
    """

    def __init__(
        self,
        config: Config,
        recipe: te.Recipe | None,
        rngs: nnx.Rngs,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        saves_products: bool = True,
    ) -> None:
        heads = layers.AttentionConfig(
            config.heads,
            num_kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            causal=True,
            rotary_frequencies=config.frequencies,
            qk_norm=config.qk_norm,
            qkv_bias=config.qkv_bias,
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
                fsdp_axes=present(FSDP_AXIS),
                tensor_axes=present(TENSOR_AXIS),
                expert_axes=present(EXPERT_AXIS),
                recipe=recipe,
                rngs=nnx.Rngs(key),
            )

        def make_table() -> nnx.Param:
            shape, split = (config.vocabulary, config.width), _split(TENSOR_AXIS, FSDP_AXIS)
            return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, out_sharding=split))

        self.dtype, self.multipliers, self.saves_products = dtype, config.multipliers, saves_products
        self.heads, self.depth, self.width = heads, config.layers, config.width
        self.embedding = make_table()
        # One layer whose parameters have a leading axis: under `scan`, it is compiled once for the whole depth.
        self.layers = jax.vmap(make_layer)(jax.random.split(rngs.params(), config.layers))
        self.norm = layers.RMSNorm(config.width, epsilon=config.epsilon, dtype=dtype, rngs=rngs)
        self.head = nnx.data(None) if config.tied else make_table()

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self._logits(self._features(tokens)[0])

    def decode(self, tokens: jax.Array, cache: layers.KVCache) -> tuple[jax.Array, layers.KVCache]:
        """The logits of what follows the tokens in the cache and then these, and the cache with these in it."""
        features, cache = self._features(tokens, cache)
        return self._logits(features[:, -1:])[:, 0], cache

    def empty_cache(self, batch: int, capacity: int) -> layers.KVCache:
        """For all the layers."""
        axes = {"batch_axes": present(BATCH_AXES), "head_axes": present(TENSOR_AXIS)}
        return layers.KVCache.empty(self.heads, self.width, batch, capacity, self.dtype, layers=self.depth, **axes)

    def loss(self, tokens: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        """The weighted mean of the cross-entropy, with the head fused into it."""
        return te.linear_cross_entropy(self._features(tokens)[0], self._head.T, targets, weights=weights)

    @property
    def _head(self) -> jax.Array:
        """It is not quantized, as is usual: its rounding would reach the loss with no later layer to average it out."""
        return (self.embedding if self.head is None else self.head)[...]

    def _logits(self, features: jax.Array) -> jax.Array:
        head, split = self._head.astype(self.dtype), _split(BATCH_AXES, None, None)
        return jnp.einsum("btw,vw->btv", features, head, preferred_element_type=jnp.float32, out_sharding=split)

    def _features(self, tokens: jax.Array, caches: Any = None) -> tuple[jax.Array, Any]:
        # Looked up in the stored dtype: in float32, the gradients of a frequent token are not summed in bf16.
        x = self.embedding[...].at[tokens].get(out_sharding=_split(BATCH_AXES, None, None)) * self.multipliers.embedding
        policy = te.dots_saveable if self.saves_products else None
        step = jax.checkpoint(lambda x, own: self._apply(x, *own), prevent_cse=False, policy=policy)
        x, caches = jax.lax.scan(step, x.astype(self.dtype), (self.layers, caches))
        return self.norm(x) * self.multipliers.logits, caches

    def _apply(self, x: jax.Array, layer: layers.TransformerLayer, cache: Any) -> tuple[jax.Array, Any]:
        def add(x: jax.Array, y: jax.Array) -> jax.Array:
            return x + (y.astype(jnp.float32) * self.multipliers.residual).astype(x.dtype)

        if self.multipliers.residual == 1:
            return (layer(x), None) if cache is None else layer(x, cache=cache)
        y, cache = (layer.self_attention(x), None) if cache is None else layer.self_attention(x, cache=cache)
        x = add(x, y)
        return add(x, layer.mlp(x)), cache


def _split(*dimensions: Split) -> jax.P | None:
    return None if jax.sharding.get_abstract_mesh().empty else spec(*dimensions)


def is_frozen(x: Any) -> bool:
    """Whether `x` is an FP8 weight."""
    return isinstance(x, te.FrozenWeight)


def wide(x: Any) -> np.ndarray:
    """A tensor's values in float32."""
    with jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(x.dequantize() if is_frozen(x) else x, np.float32)


def flat(params: dict[str, Any]) -> dict[str, Any]:
    """By paths such as `layers/mlp/scale`."""
    return traverse_util.flatten_dict(params, sep="/")


def from_weights(config: Config, weights: Weights, with_kernels: bool = True) -> dict[str, Any]:
    """The parameters of a `Llama`, as nested dictionaries of float32 arrays."""

    def read(name: str) -> np.ndarray:
        """As a wide tensor is stored."""
        return wide(weights[name]).T if is_frozen(weights[name]) else wide(weights[name])

    def stacked(part: str, *shape: int) -> np.ndarray:
        tensors = [_flipped(read(layer_tensor(index, part))) for index in range(config.layers)]
        return np.stack(tensors).reshape(config.layers, *shape)

    def fused_qkv(suffix: str, *inputs: int) -> np.ndarray:
        """Each key and value head lies beside the query heads that share it."""
        q, k, v = (stacked(f"self_attn.{x}_proj{suffix}", *inputs, config.kv_heads, -1, config.head_dim) for x in "qkv")
        return np.concatenate([q * config.multipliers.query, k, v], axis=-2)  # Attention has no such setting.

    width = config.width
    layer = {
        "self_attention/qkv/scale": stacked("input_layernorm", width),
        "mlp/scale": stacked("post_attention_layernorm", width),
    }
    if config.qkv_bias:
        layer["self_attention/qkv/bias"] = fused_qkv(".bias")
    if config.qk_norm:
        layer |= {f"self_attention/{name}/scale": stacked(part, -1) for name, part in _HEAD_NORMS.items()}
    if with_kernels:
        layer["self_attention/qkv/kernel"] = fused_qkv("", width)
        layer["self_attention/out/kernel"] = stacked("self_attn.o_proj", config.heads, config.head_dim, width)
    if config.experts:
        layer["mlp/router"] = stacked(ROUTER, width, config.experts)
        layer["mlp/expert_wi_kernel"] = stacked(EXPERTS_IN, config.experts, width, 2, -1)
        layer["mlp/expert_wo_kernel"] = stacked(EXPERTS_OUT, config.experts, -1, width)
    elif with_kernels:
        gate_and_up = [stacked(f"mlp.{name}_proj", width, 1, -1) for name in ("gate", "up")]
        layer["mlp/wi_kernel"] = np.concatenate(gate_and_up, axis=2)
        layer["mlp/wo_kernel"] = stacked("mlp.down_proj", -1, width)
    tables = {name: read(stored) for name, stored in _tables(config).items()}
    return tables | {"layers": traverse_util.unflatten_dict(layer, sep="/"), "norm": {"scale": read(NORM)}}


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
    if config.qkv_bias:
        bias = attention["qkv"]["bias"]
        for name, heads in zip("qkv", (slice(-2), -2, -1), strict=True):
            parts[f"self_attn.{name}_proj.bias"] = bias[:, :, heads].reshape(config.layers, -1)
    if config.qk_norm:
        parts |= {part: attention[name]["scale"] for name, part in _HEAD_NORMS.items()}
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
