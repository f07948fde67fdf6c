"""The NNX attention and transformer layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from pallas_te.layers import _attention, _transformer
from pallas_te.layers._attention import AttentionConfig, Extras
from pallas_te.layers._cache import KVCache
from pallas_te.layers._shared import KERNEL_INIT, Initializer
from pallas_te.layers.nnx.basic import DenseGeneral, LayerNormDenseGeneral, LayerNormMLP, RMSNorm
from pallas_te.layers.nnx.moe import MoE
from pallas_te.ops.arguments import NormName
from pallas_te.ops.context import INHERIT, DTypeArgument, RecipeLike
from pallas_te.ops.moe.routing import MoEConfig
from pallas_te.sharding.axes import AxesLike


class _WithDropout(nnx.Module):
    """Keeps a mode and a stream of keys as `nnx.Dropout` does, but with a rate of 0 has no state."""

    def __init__(self, rate: float, rngs: nnx.Rngs) -> None:
        _attention.check_rate(rate)
        self.dropout_rate, self.deterministic = rate, False
        self.rngs: Any = rngs["dropout"].fork() if rate else nnx.data(None)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: Whether to turn dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _dropout_key(self, deterministic: bool | None, rngs: nnx.Rngs | None) -> jax.Array | None:
        if not self.dropout_rate or (self.deterministic if deterministic is None else deterministic):
            return None
        if rngs is not None and not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(dropout=key), got {type(rngs).__name__}.")
        return (self.rngs if rngs is None else rngs["dropout"])()


class MultiHeadAttention(_WithDropout):
    """A norm fused with the QKV projection, attention, and the output projection. A call may give it a residual to add.

    `recipe` quantizes the projections. With G query heads for each key and value head, the parameters are:

      qkv: `scale`, `ln_bias`, `kernel` (hidden, kv_heads, G + 2, head_dim) and `bias` (kv_heads, G + 2, head_dim).
        `[:, h, g]` is query head `h * G + g`, `[:, h, -2]` is their key head, and `[:, h, -1]` their value head.
      out: `kernel` (heads, head_dim, hidden) and `bias`.

    With `qk_norm` it also has `query_norm` and `key_norm`, each with a `scale` (head_dim,).
    Cross-attention has these in place of `qkv`, and does not normalize the memory:

      query: `scale`, `ln_bias`, `kernel` (hidden, heads, head_dim) and `bias`.
      key_value: `kernel` (memory_features, kv_heads, 2, head_dim), keys first, and `bias`.

    Args:
      in_features: The hidden size, of the input and of the result.
      attention: The heads, and how they attend.
      memory_features: For cross-attention, the features of the memory.
      norm: `"layer"`, or `"rms"`, which has no `ln_bias`.
      epsilon: The norm's.
      use_bias: Whether the projections have a `bias`.
      dtype: The compute dtype.
      param_dtype: The stored dtype.
      kernel_init: Every kernel's initializer.
      fsdp_axes: Mesh axes to annotate each kernel's hidden dimension with.
      tensor_axes: Mesh axes to annotate each kernel's heads with.
      recipe: As in `pallas_te.dense`.
      rngs: For the parameters and, with a dropout rate, a `dropout` stream to fork.
    """

    def __init__(
        self,
        in_features: int,
        attention: AttentionConfig,
        *,
        memory_features: int | None = None,
        norm: NormName = "layer",
        epsilon: float = 1e-6,
        use_bias: bool = True,
        dtype: DTypeArgument = INHERIT,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = KERNEL_INIT,
        fsdp_axes: AxesLike = None,
        tensor_axes: AxesLike = None,
        recipe: RecipeLike = INHERIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention, self.memory_features = attention, memory_features
        heads = _attention.heads(attention, in_features, cross=memory_features is not None, tensor_axes=tensor_axes)
        inits = _transformer.kernel_inits(kernel_init, fsdp_axes, tensor_axes, nnx.with_partitioning)
        options: dict[str, Any] = {"use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype, "recipe": recipe}
        options["rngs"] = rngs
        inward: dict[str, Any] = options | {"use_bias": use_bias if attention.qkv_bias is None else attention.qkv_bias}
        normed: dict[str, Any] = {"norm": norm, "epsilon": epsilon, **inward}
        if memory_features is None:
            features = heads.kv, heads.queries // heads.kv + 2, heads.dim
            self.qkv = LayerNormDenseGeneral(in_features, features, kernel_init=inits["qkv"], **normed)
        else:
            self.query = LayerNormDenseGeneral(
                in_features, (heads.queries, heads.dim), kernel_init=inits["query"], **normed
            )
            self.key_value = DenseGeneral(
                memory_features, (heads.kv, 2, heads.dim), kernel_init=inits["key_value"], **inward
            )
        self.out = DenseGeneral(
            (heads.queries, heads.dim), in_features, axis=(-2, -1), kernel_init=inits["out"], **options
        )
        if attention.qk_norm:
            self.query_norm, self.key_norm = (
                RMSNorm(heads.dim, epsilon=epsilon, dtype=dtype, param_dtype=param_dtype, rngs=rngs) for _ in range(2)
            )
        super().__init__(attention.dropout_rate, rngs)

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
        rngs: nnx.Rngs | None = None,
        amax_axes: AxesLike = None,
        residual: ArrayLike | None = None,
        cache: KVCache | None = None,
    ) -> Any:
        """Attends from x to itself, or to `memory`. A query that sees no key attends to nothing, and gets zeros.

        Args:
          x: `(batch, queries, hidden)`.
          memory: For cross-attention, `(batch, keys, memory_features)`.
          padding_mask: `(batch, keys)`: true at real tokens, and false at padding.
          mask: `(batch, heads, queries, keys)`, where any may be 1: true where a query sees a key.
          bias: Shaped like `mask`, and added to the scaled scores. `-inf` hides a key.
          positions: For rotary embeddings, `(batch, queries)` or `(queries,)`. Default: 0, 1, 2, ...
          segment_ids: For packed sequences, integers `(batch, queries)`. A query sees only keys with its own id.
          memory_segment_ids: In cross-attention, the keys' ids, `(batch, keys)`. Give both kinds or neither.
          deterministic: Whether to turn dropout off. Default: as `train()` or `eval()` left it.
          rngs: A `dropout` stream to use instead of the layer's own.
          amax_axes: As in `pallas_te.dense`.
          residual: As in `pallas_te.norm_mlp`: `residual=x` is a faster `x + layer(x)`.
          cache: The tokens before x. `padding_mask` then covers x alone, a mask's or a bias's keys are the cache's
            slots, and by default positions count each sequence's real tokens.

        Returns:
          An array of x's shape and sharding or, given a cache, that and the cache with x's tokens in it.
        """
        _transformer.check_memory(self.memory_features is not None, memory, memory_segment_ids=memory_segment_ids)
        x = _transformer.sequences("x", x)
        if memory is not None:
            memory = _transformer.sequences("memory", memory)
        names = "qkv", "query", "key_value", "query_norm", "key_norm", "out"
        sublayers = {name: getattr(self, name) for name in names if hasattr(self, name)}
        extras = Extras(padding_mask, mask, bias, positions, segment_ids, memory_segment_ids)
        key = self._dropout_key(deterministic, rngs)
        may_fuse = all(map(_is_stock, sublayers.values()))
        return _transformer.apply_attention(
            self.attention, sublayers, x, memory, extras, key, amax_axes, residual, may_fuse, cache
        )


class TransformerLayer(_WithDropout):
    """A pre-norm block: self-attention, optionally cross-attention, and an MLP, each added to the residual stream.

    Its parameters are those of `self_attention` and `cross_attention`, which are `MultiHeadAttention`s, and of `mlp`,
    a `LayerNormMLP` or an `MoE`. Arguments that are not listed here are those of `MultiHeadAttention`, and apply to
    all three.

    Args:
      intermediate_dim: The MLP's width, which `tensor_axes` split.
      memory_features: Makes it a decoder layer. Its cross-attention has the same heads, but no causal mask, window or
        rotary embeddings.
      activation: The MLP's, as in `pallas_te.norm_mlp`.
      dropout_rate: The share of each sublayer's result to drop in training.
      moe: Makes the MLP a mixture of experts of `intermediate_dim` each, which has no biases and no `tensor_axes`.
      expert_axes: As in `MoE`.

    >>> attention = AttentionConfig(4, num_kv_heads=2, causal=True, rotary_base=10_000.0)
    >>> layer = nnx.eval_shape(lambda: TransformerLayer(32, attention, 64, activation="swiglu", rngs=nnx.Rngs(0)))
    >>> layer.self_attention.qkv.kernel.shape, layer.mlp.wi_kernel.shape
    ((32, 2, 4, 8), (32, 2, 64))
    """

    def __init__(
        self,
        in_features: int,
        attention: AttentionConfig,
        intermediate_dim: int,
        *,
        memory_features: int | None = None,
        activation: str = "gelu",
        norm: NormName = "layer",
        epsilon: float = 1e-6,
        use_bias: bool = True,
        dropout_rate: float = 0.0,
        dtype: DTypeArgument = INHERIT,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = KERNEL_INIT,
        fsdp_axes: AxesLike = None,
        tensor_axes: AxesLike = None,
        moe: MoEConfig | None = None,
        expert_axes: AxesLike = None,
        recipe: RecipeLike = INHERIT,
        rngs: nnx.Rngs,
    ) -> None:
        options: dict[str, Any] = {"norm": norm, "epsilon": epsilon, "use_bias": use_bias, "recipe": recipe}
        options |= {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        kernels: dict[str, Any] = {"kernel_init": kernel_init, "fsdp_axes": fsdp_axes, "tensor_axes": tensor_axes}
        self.self_attention = MultiHeadAttention(in_features, attention, **kernels, **options)
        self.cross_attention: MultiHeadAttention | None = nnx.data(None)
        if memory_features is not None:
            self.cross_attention = MultiHeadAttention(
                in_features, _attention.for_memory(attention), memory_features=memory_features, **kernels, **options
            )
        _transformer.check_experts(moe is not None, expert_axes=expert_axes)
        self.mlp: LayerNormMLP | MoE
        if moe is None:
            inits = _transformer.kernel_inits(kernel_init, fsdp_axes, tensor_axes, nnx.with_partitioning)
            options |= {"wi_kernel_init": inits["wi"], "wo_kernel_init": inits["wo"]}
            self.mlp = LayerNormMLP(in_features, intermediate_dim, activation=activation, **options)
        else:
            del options["use_bias"]
            options |= {"kernel_init": kernel_init, "expert_axes": expert_axes, "fsdp_axes": fsdp_axes}
            self.mlp = MoE(in_features, intermediate_dim, moe, activation=activation, **options)
        super().__init__(dropout_rate, rngs)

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
        rngs: nnx.Rngs | None = None,
        amax_axes: AxesLike = None,
        return_routing: bool = False,
        cache: KVCache | None = None,
    ) -> Any:
        """Returns an array of x's shape, dtype and sharding.

        The arguments are those of `MultiHeadAttention`. The `memory_` ones go to cross-attention, `segment_ids` to both
        kinds, and the other masks, `bias` and `positions` to self-attention. Experts skip what `padding_mask` hides,
        and `cache` is self-attention's. The new cache, and with `return_routing` a `Routing`, are further results.
        """
        _transformer.check_memory(
            self.cross_attention is not None,
            memory,
            memory_padding_mask=memory_padding_mask,
            memory_mask=memory_mask,
            memory_segment_ids=memory_segment_ids,
        )

        kept: list[Any] = []

        def add(x: jax.Array, sublayer: Any, options: dict[str, Any], *more: Any, **request: Any) -> jax.Array:
            def add_branch(x: jax.Array, branch: _transformer.Sublayer) -> jax.Array:
                draw_key = functools.partial(self._dropout_key, deterministic, rngs)
                return _transformer.add_branch(x, branch, self.dropout_rate, draw_key, may_fuse)

            may_fuse = _is_stock(sublayer)
            return _transformer.add_and_keep(
                x, lambda x, **rest: sublayer(x, *more, **options, **rest), add_branch, kept, **request
            )

        x = _transformer.sequences("x", x)
        both: dict[str, Any] = {
            "deterministic": deterministic,
            "rngs": rngs,
            "amax_axes": amax_axes,
            "segment_ids": segment_ids,
        }
        masks = {"padding_mask": padding_mask, "mask": mask, "bias": bias, "positions": positions}
        x = add(x, self.self_attention, masks | both, cache=cache)
        if self.cross_attention is not None:
            masks = {"padding_mask": memory_padding_mask, "mask": memory_mask, "memory_segment_ids": memory_segment_ids}
            x = add(x, self.cross_attention, masks | both, memory)
        _transformer.check_experts(isinstance(self.mlp, MoE), return_routing=return_routing)
        options: dict[str, Any] = {"amax_axes": amax_axes}
        if isinstance(self.mlp, MoE):
            options["padding_mask"] = padding_mask
        x = add(x, self.mlp, options, return_routing=bool(return_routing))
        return (x, *kept) if kept else x


def _is_stock(sublayer: Any) -> bool:
    """A sublayer that was replaced need not take a residual, and one that `nnx.capture` has wrapped must not add it."""
    kinds = MultiHeadAttention, LayerNormMLP, LayerNormDenseGeneral, DenseGeneral, RMSNorm
    return type(sublayer) in kinds and not hasattr(type(sublayer).__call__, "__wrapped__")
