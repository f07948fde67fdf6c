"""The Linen attention and transformer layers."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from pallas_te.layers import _attention, _transformer
from pallas_te.layers._attention import AttentionConfig, Extras
from pallas_te.layers._cache import KVCache
from pallas_te.layers._shared import KERNEL_INIT, Initializer
from pallas_te.layers.linen.basic import DenseGeneral, LayerNormDenseGeneral, LayerNormMLP, RMSNorm
from pallas_te.layers.linen.moe import MoE
from pallas_te.ops.arguments import NormName
from pallas_te.ops.context import INHERIT, DTypeArgument, RecipeLike
from pallas_te.ops.moe.routing import MoEConfig
from pallas_te.sharding.axes import AxesLike


def _dropout_key(layer: Any, rate: float, deterministic: bool | None) -> jax.Array | None:
    if not rate or nn.merge_param("deterministic", layer.deterministic, deterministic):
        return None
    return layer.make_rng("dropout")


def _fields(layer: nn.Module, *names: str) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in names}


def _is_watched(module: nn.Module) -> bool:
    """Whether the sublayers' own results are captured or intercepted, so that they must not include a residual."""
    return module.is_mutable_collection("intermediates") or bool(nn.module._global_interceptor_stack)


class MultiHeadAttention(nn.Module):
    """A norm fused with the QKV projection, attention, and the output projection. A call may give it a residual to add.

    `recipe` quantizes the projections. With G query heads for each key and value head, the parameters are:

      qkv: `scale`, `ln_bias`, `kernel` (hidden, kv_heads, G + 2, head_dim) and `bias` (kv_heads, G + 2, head_dim).
        `[:, h, g]` is query head `h * G + g`, `[:, h, -2]` is their key head, and `[:, h, -1]` their value head.
      out: `kernel` (heads, head_dim, hidden) and `bias`.

    Initialized with a memory, it is cross-attention, which has these in place of `qkv`:

      query: `scale`, `ln_bias`, `kernel` (hidden, heads, head_dim) and `bias`.
      key_value: `kernel` (memory_features, kv_heads, 2, head_dim), keys first, and `bias`.

    The fields and arguments are those of the NNX layer. With a dropout rate, give `deterministic` either here or in
    the call, and unless it is true a `"dropout"` key.
    """

    attention: AttentionConfig
    norm: NormName = "layer"
    epsilon: float = 1e-6
    use_bias: bool = True
    deterministic: bool | None = None
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = KERNEL_INIT
    fsdp_axes: AxesLike = None
    tensor_axes: AxesLike = None
    recipe: RecipeLike = INHERIT

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        memory: jax.Array | None = None,
        *,
        padding_mask: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        memory_segment_ids: ArrayLike | None = None,
        deterministic: bool | None = None,
        amax_axes: AxesLike = None,
        residual: ArrayLike | None = None,
        cache: KVCache | None = None,
    ) -> Any:
        is_built = self.has_variable("params", "out")
        is_cross = self.has_variable("params", "key_value") if is_built else memory is not None
        _transformer.check_memory(is_cross, memory, memory_segment_ids=memory_segment_ids)
        x = _transformer.sequences("x", x)
        if memory is not None:
            memory = _transformer.sequences("memory", memory)
        heads = _attention.heads(self.attention, x.shape[-1], cross=is_cross, tensor_axes=self.tensor_axes)
        inits = _transformer.kernel_inits(self.kernel_init, self.fsdp_axes, self.tensor_axes, nn.with_partitioning)
        options, norm = _fields(self, "use_bias", "dtype", "param_dtype", "recipe"), _fields(self, "norm", "epsilon")
        sublayers: dict[str, _transformer.Sublayer] = {}

        def add(name: str, layer: Any, features: tuple[int, ...], **more: Any) -> None:
            sublayers[name] = layer(features, kernel_init=inits[name], name=name, **(options | more))

        inward = {} if self.attention.qkv_bias is None else {"use_bias": self.attention.qkv_bias}
        if is_cross:
            add("query", LayerNormDenseGeneral, (heads.queries, heads.dim), **norm, **inward)
            add("key_value", DenseGeneral, (heads.kv, 2, heads.dim), **inward)
        else:
            add("qkv", LayerNormDenseGeneral, (heads.kv, heads.queries // heads.kv + 2, heads.dim), **norm, **inward)
        add("out", DenseGeneral, x.shape[-1:], axis=(-2, -1))
        for name in ("query_norm", "key_norm") if self.attention.qk_norm else ():
            sublayers[name] = RMSNorm(**_fields(self, "epsilon", "dtype", "param_dtype"), name=name)
        extras = Extras(padding_mask, mask, bias, positions, segment_ids, memory_segment_ids)
        key = _dropout_key(self, self.attention.dropout_rate, deterministic)
        return _transformer.apply_attention(
            self.attention, sublayers, x, memory, extras, key, amax_axes, residual, not _is_watched(self), cache
        )


class TransformerLayer(nn.Module):
    """A pre-norm block: self-attention, optionally cross-attention, and an MLP, each added to the residual stream.

    Its parameters are those of `self_attention` and `cross_attention`, which are `MultiHeadAttention`s, and of `mlp`,
    a `LayerNormMLP` or an `MoE`. It has cross-attention if it is initialized with a memory.

    The fields and arguments are those of the NNX layer. With a dropout rate, give `deterministic` either here or in
    the call, and unless it is true a `"dropout"` key.

    >>> layer = TransformerLayer(AttentionConfig(4, num_kv_heads=2), 64, norm="rms", use_bias=False)
    >>> variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 5, 32)))
    >>> jax.tree.map(jnp.shape, variables["params"]["self_attention"])
    {'out': {'kernel': (4, 8, 32)}, 'qkv': {'kernel': (32, 2, 4, 8), 'scale': (32,)}}
    """

    attention: AttentionConfig
    intermediate_dim: int
    activation: str = "gelu"
    norm: NormName = "layer"
    epsilon: float = 1e-6
    use_bias: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    dtype: DTypeArgument = INHERIT
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = KERNEL_INIT
    fsdp_axes: AxesLike = None
    tensor_axes: AxesLike = None
    recipe: RecipeLike = INHERIT
    moe: MoEConfig | None = dataclasses.field(default=None, kw_only=True)
    expert_axes: AxesLike = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        memory: jax.Array | None = None,
        *,
        padding_mask: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        memory_padding_mask: ArrayLike | None = None,
        memory_mask: ArrayLike | None = None,
        memory_segment_ids: ArrayLike | None = None,
        deterministic: bool | None = None,
        amax_axes: AxesLike = None,
        return_routing: bool = False,
        cache: KVCache | None = None,
    ) -> Any:
        _attention.check_rate(self.dropout_rate)
        is_built = self.has_variable("params", "mlp")
        is_decoder = self.has_variable("params", "cross_attention") if is_built else memory is not None
        _transformer.check_memory(
            is_decoder,
            memory,
            memory_padding_mask=memory_padding_mask,
            memory_mask=memory_mask,
            memory_segment_ids=memory_segment_ids,
        )
        options = _fields(self, "norm", "epsilon", "use_bias", "dtype", "param_dtype", "recipe")
        attending = options | _fields(self, "deterministic", "kernel_init", "fsdp_axes", "tensor_axes")

        def add(x: jax.Array, branch: _transformer.Sublayer) -> jax.Array:
            draw_key = functools.partial(_dropout_key, self, self.dropout_rate, deterministic)
            return _transformer.add_branch(x, branch, self.dropout_rate, draw_key, not _is_watched(self))

        x = _transformer.sequences("x", x)
        both: dict[str, Any] = {"deterministic": deterministic, "amax_axes": amax_axes, "segment_ids": segment_ids}
        attend: Any = MultiHeadAttention(self.attention, name="self_attention", **attending)
        attend = functools.partial(attend, padding_mask=padding_mask, mask=mask, bias=bias, positions=positions, **both)
        kept: list[Any] = []
        x = _transformer.add_and_keep(x, attend, add, kept, cache=cache)
        if is_decoder:
            attend = MultiHeadAttention(_attention.for_memory(self.attention), name="cross_attention", **attending)
            masks: dict[str, Any] = {
                "padding_mask": memory_padding_mask,
                "mask": memory_mask,
                "memory_segment_ids": memory_segment_ids,
            }
            x = add(x, lambda x, **residual: attend(x, memory, **masks, **both, **residual))
        _transformer.check_experts(self.moe is not None, expert_axes=self.expert_axes, return_routing=return_routing)
        if self.moe is not None:
            del options["use_bias"]
            options |= _fields(self, "kernel_init", "expert_axes", "fsdp_axes")
            moe = MoE(self.intermediate_dim, self.moe, self.activation, name="mlp", **options)
            mlp = functools.partial(moe, padding_mask=padding_mask, amax_axes=amax_axes)
        else:
            inits = _transformer.kernel_inits(self.kernel_init, self.fsdp_axes, self.tensor_axes, nn.with_partitioning)
            options |= {"wi_kernel_init": inits["wi"], "wo_kernel_init": inits["wo"]}
            dense = LayerNormMLP(self.intermediate_dim, self.activation, name="mlp", **options)
            mlp = functools.partial(dense, amax_axes=amax_axes)
        x = _transformer.add_and_keep(x, mlp, add, kept, return_routing=bool(return_routing))
        return (x, *kept) if kept else x
