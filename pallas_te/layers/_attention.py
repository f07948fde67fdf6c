"""A layer's attention between projected heads: its settings and arguments, rotary embeddings, and the mesh."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_te.numerics.formats import check_flag
from pallas_te.ops.attention import dispatch as attention
from pallas_te.ops.attention.dispatch import IMPLEMENTATIONS, Implementation
from pallas_te.ops.attention.masks import Masks, Pattern
from pallas_te.ops.attention.rotary import Rotary, rotate
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import nesting
from pallas_te.sharding.axes import AxesLike, partition
from pallas_te.sharding.tensors import spec_of


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """The heads of a `MultiHeadAttention` or a `TransformerLayer`, and how they attend.

    Attributes:
      num_heads: The number of query heads.
      num_kv_heads: The number of key and value heads, each shared by consecutive query heads. Default: `num_heads`.
      head_dim: The size of a head. Default: the input's features over `num_heads`.
      causal: Whether a token sees only itself and earlier tokens.
      rotary_base: Turns on rotary embeddings. Features `i` and `i + head_dim / 2` form a pair, as in Hugging Face's
        Llama, which turns by `rotary_base ** (-2 * i / head_dim)` radians a position.
      rotary_frequencies: Instead of a base, those `head_dim / 2` angles themselves.
      dropout_rate: The share of attention weights to drop in training.
      implementation: `"cudnn"`; `"blockwise"`, which is XLA on a block of queries at a time; `"xla"`, which stores
        every score; or `"auto"`: cuDNN on a GPU where it can take the case, and otherwise `"blockwise"`.
      sliding_window: A token sees only tokens fewer than this many places away: if causal, itself and the
        `sliding_window - 1` before it, as in Hugging Face's Mistral.
      qk_norm: Whether each query and key head goes through an RMSNorm before any rotary embedding, as in Qwen3.
      qkv_bias: Whether the projections to q, k and v have a bias, as only they do in Qwen2. Default: the layer's
        `use_bias`.
    """

    num_heads: int
    _: dataclasses.KW_ONLY
    num_kv_heads: int | None = None
    head_dim: int | None = None
    causal: bool = False
    rotary_base: float | None = None
    rotary_frequencies: Sequence[float] | ArrayLike | None = None
    dropout_rate: float = 0.0
    implementation: Implementation = "auto"
    sliding_window: int | None = None
    qk_norm: bool = False
    qkv_bias: bool | None = None

    def __post_init__(self) -> None:
        for name in ("num_heads", "num_kv_heads", "head_dim", "sliding_window"):
            size = getattr(self, name)
            if (size is not None or name == "num_heads") and not (isinstance(size, int | np.integer) and size > 0):
                raise ValueError(f"{name} must be a positive integer, got {size!r}.")
            if size is not None:  # cuDNN's settings are written as JSON, which takes no NumPy integer.
                object.__setattr__(self, name, int(size))
        if self.num_kv_heads and self.num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads, {self.num_heads}, got {self.num_kv_heads}.")
        if (base := self.rotary_base) is not None and not (isinstance(base, Real) and 1 < base < math.inf):
            raise ValueError(f"rotary_base must be a number above 1, such as 10000.0, or None, got {base!r}.")
        if self.rotary_frequencies is not None:
            if base is not None:
                raise ValueError(
                    "Give rotary_base or rotary_frequencies, not both: the base only sets the frequencies."
                )
            frequencies = np.asarray(self.rotary_frequencies, np.float64)
            if frequencies.ndim != 1 or not np.isfinite(frequencies).all():
                raise ValueError(f"rotary_frequencies must be a vector of finite numbers, got {frequencies}.")
            object.__setattr__(self, "rotary_frequencies", tuple(frequencies.tolist()))  # Modules have to be hashable.
        check_flag("qk_norm", self.qk_norm)
        if self.qkv_bias is not None:
            check_flag("qkv_bias", self.qkv_bias)
        check_rate(self.dropout_rate)
        if self.implementation not in IMPLEMENTATIONS:
            raise ValueError(
                f"implementation must be 'auto', 'cudnn', 'blockwise' or 'xla', got {self.implementation!r}."
            )
        if self.implementation == "cudnn" and self.dropout_rate:
            raise ValueError(
                f"implementation 'cudnn' cannot drop attention weights, got dropout_rate={self.dropout_rate}. "
                "Use 'auto', or a rate of 0."
            )


def frequencies(config: AttentionConfig, head_dim: int) -> np.ndarray | None:
    """The radians by which each pair of features turns from one position to the next, if rotary is on."""
    if config.rotary_base is None and config.rotary_frequencies is None:
        return None
    if head_dim % 2:
        raise ValueError(f"Rotary embeddings turn pairs of features, so head_dim must be even, got {head_dim}.")
    if config.rotary_base is not None:
        return (float(config.rotary_base) ** (-np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
    given = np.asarray(config.rotary_frequencies, np.float32)
    if len(given) != head_dim // 2:
        raise ValueError(f"rotary_frequencies must have head_dim / 2 = {head_dim // 2} entries, got {len(given)}.")
    return given


class Heads(NamedTuple):
    """An `AttentionConfig`'s sizes, with the defaults filled in."""

    queries: int
    kv: int
    dim: int


def heads(config: AttentionConfig, hidden: int, *, cross: bool, tensor_axes: AxesLike) -> Heads:
    """Checks `config` against the rest of a layer."""
    check_config(config)
    if config.head_dim is None and (hidden % config.num_heads or not hidden):
        raise ValueError(f"num_heads must divide the {hidden} features, got {config.num_heads}. Or give head_dim.")
    sizes = Heads(
        config.num_heads, config.num_kv_heads or config.num_heads, config.head_dim or hidden // config.num_heads
    )
    frequencies(config, sizes.dim)
    if cross and config != for_memory(config):
        raise ValueError(
            "A memory's tokens have no order relative to the queries, so cross-attention cannot be causal or "
            f"rotary, or have a sliding window, got {config}."
        )
    mesh = jax.sharding.get_abstract_mesh()
    split = tuple(axis for axis in mesh_axes.as_axes(tensor_axes) if axis in mesh.axis_names)
    if sizes.kv % (devices := mesh_axes.device_count(mesh, split)):
        raise ValueError(
            f"tensor_axes {tensor_axes!r} span {devices} devices, which must divide the {sizes.kv} key and value heads."
        )
    return sizes


def check_config(config: AttentionConfig) -> None:
    if not isinstance(config, AttentionConfig):
        raise TypeError(f"attention must be an AttentionConfig, such as AttentionConfig(num_heads=8), got {config!r}.")


def for_memory(config: AttentionConfig) -> AttentionConfig:
    """The same heads, for a decoder layer's cross-attention."""
    return dataclasses.replace(config, causal=False, rotary_base=None, rotary_frequencies=None, sliding_window=None)


def check_rate(rate: float) -> None:
    if not (isinstance(rate, Real) and 0 <= rate < 1):
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate!r}.")


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Zeroes a share `rate` of x and scales up the rest. With no key it is the identity."""
    if key is None:
        return x
    kept = jax.random.bernoulli(_own_key(key, x), np.float32(1 - rate), x.shape, out_sharding=_sharding(spec_of(x), x))
    return jnp.where(kept, x / (1 - rate), 0)


def _own_key(key: jax.Array, like: jax.Array) -> jax.Array:
    """A key usually enters `shard_map` replicated, and would drop the same places in every shard."""
    axes = mesh_axes.varying(like)
    return jax.random.fold_in(key, lax.axis_index(axes)) if axes else key


def _sharding(spec: mesh_axes.Spec, like: jax.Array) -> jax.NamedSharding | None:
    return jax.NamedSharding(mesh_axes.mesh_of(like), partition(spec)) if any(spec) else None


class Extras(NamedTuple):
    """What a layer's call takes besides its inputs, as the caller gave it."""

    padding_mask: Any = None
    mask: Any = None
    bias: Any = None
    positions: Any = None
    segment_ids: Any = None
    memory_segment_ids: Any = None


def attend(
    config: AttentionConfig,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    key: jax.Array | None,
    **scales: jax.Array,
) -> jax.Array:
    """Maps q (batch, queries, heads, head_dim), and k and v (batch, keys, kv_heads, head_dim), to q's shape.

    Attention weights are dropped if there is a `key`. `scales` are those of `Masks`.
    """
    batch_size, queries, num_heads, _ = q.shape
    keys = k.shape[1]
    shape = batch_size, num_heads, queries, keys
    masks = checked_masks(extras, shape)._replace(**scales)
    positions = checked_positions(config, extras.positions, q.shape)
    batch, heads = spec_of(q)[0], spec_of(k)[2]
    heads = tuple(axis for axis in heads if axis not in batch)
    if key is not None:  # Drawn whole, so that the same weights are dropped on any mesh.
        for_queries, for_keys = jax.random.split(_own_key(key, q))
        sharding = _sharding((batch, heads, (), ()), q)
        per_query = batch_size, num_heads, queries, 1
        query_noise = jax.random.bits(for_queries, per_query, jnp.uint32, out_sharding=sharding).view(jnp.int32)
        key_noise = jax.random.bits(for_keys, (1, 1, 1, keys), jnp.uint32).view(jnp.int32)
        masks = masks._replace(query_noise=query_noise, key_noise=key_noise)
    pattern = Pattern(config.causal, config.sliding_window, 0.0 if key is None else config.dropout_rate)
    local, operands = functools.partial(_attend_locally, config, pattern), (q, k, v, masks, positions)
    mesh = mesh_axes.mesh_of(operands)
    if not mesh.explicit_axes:
        return local(*operands)

    def like_scores(x: jax.Array) -> jax.P:
        batch_axes = batch if x.shape[0] > 1 else ()
        head_axes = heads if x.shape[1] > 1 else ()
        return partition((batch_axes, head_axes))

    # Each device gets whole sequences for its heads, so attention needs no sharding rule of its own.
    by_head = partition((batch, (), heads))
    specs = by_head, by_head, by_head, *jax.tree.map(like_scores, (masks, positions))
    with jax.sharding.use_abstract_mesh(mesh):
        return nesting.shard_map(local, specs, by_head, mesh.explicit_axes)(*jax.reshard(operands, specs))


def checked_masks(extras: Extras, shape: tuple[int, int, int, int]) -> Masks:
    padding, mask, bias = (
        None if x is None else jnp.asarray(x) for x in (extras.padding_mask, extras.mask, extras.bias)
    )
    batch, _, queries, keys = shape
    for name, x in (("padding_mask", padding), ("mask", mask)):
        # A float mask is ambiguous: in Flax's masks 0 hides a key, and in additive masks 0 shows it.
        if x is not None and not jnp.isdtype(x.dtype, ("bool", "integral")):
            raise TypeError(
                f"{name} must be boolean or integer, and true where a key is seen, got {x.dtype}. "
                "Pass an additive mask as bias."
            )
    if bias is not None and not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(f"bias must be a float array, got {bias.dtype}. Pass a boolean one as mask.")
    for name, x in (("mask", mask), ("bias", bias)):
        # With fewer dimensions, a dimension meant for the batch could be taken for the heads or the queries.
        if x is not None and (x.ndim != 4 or any(a not in (1, b) for a, b in zip(x.shape, shape, strict=True))):
            raise ValueError(
                f"{name} must have shape (batch, heads, queries, keys) = {shape}, or 1 for any of them, got {x.shape}."
            )
    if padding is not None and padding.shape not in ((batch, keys), (1, keys)):
        raise ValueError(f"padding_mask must have shape (batch, keys) = {(batch, keys)}, got {padding.shape}.")
    masks = Masks(
        padding=None if padding is None else padding.astype(bool)[:, None, None],
        mask=None if mask is None else mask.astype(bool),
        bias=bias,
    )
    if extras.segment_ids is None:
        return masks
    of_keys = extras.segment_ids if extras.memory_segment_ids is None else extras.memory_segment_ids
    return masks._replace(
        query_segments=_checked_segments("segment_ids", extras.segment_ids, batch, queries)[:, None, :, None],
        key_segments=_checked_segments("memory_segment_ids", of_keys, batch, keys)[:, None, None],
    )


def _checked_segments(name: str, given: ArrayLike, batch: int, length: int) -> jax.Array:
    ids = jnp.asarray(given)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, equal within each packed sequence, got {ids.dtype}.")
    if ids.shape not in ((batch, length), (1, length)):
        raise ValueError(f"{name} must have shape (batch, length) = {(batch, length)}, got {ids.shape}.")
    return ids


def checked_positions(config: AttentionConfig, given: ArrayLike | None, q_shape: tuple[int, ...]) -> jax.Array | None:
    """The positions, in a shape that broadcasts against (batch, heads, queries, keys)."""
    if given is None:
        return None
    positions, (batch, queries, _, head_dim) = jnp.asarray(given), q_shape
    if frequencies(config, head_dim) is None:
        raise ValueError("positions only affect rotary embeddings. Set rotary_base, or leave them out.")
    if not (jnp.issubdtype(positions.dtype, jnp.integer) or positions.dtype in (jnp.float32, jnp.float64)):
        raise TypeError(f"positions must be integers or float32, got {positions.dtype}.")
    if positions.shape not in ((batch, queries), (1, queries), (queries,)):
        raise ValueError(f"positions must have shape {(batch, queries)} or {(queries,)}, got {positions.shape}.")
    return jnp.atleast_2d(positions)[:, None, :, None]


def as_end_of_projection(config: AttentionConfig, x: jax.Array, given: ArrayLike | None) -> Rotary | None:
    """The rotary embeddings of self-attention over x, if the cast of the projection's gradient can undo them."""
    batch, length, hidden = x.shape
    head_dim = config.head_dim or hidden // config.num_heads
    speeds, positions = frequencies(config, head_dim), checked_positions(config, given, (batch, length, 1, head_dim))
    positions = jnp.arange(length) if positions is None else positions[:, 0, :, 0]
    if speeds is None or not x.size or not jnp.issubdtype(positions.dtype, jnp.integer):  # Floats have a gradient.
        return None
    rotary = Rotary(jnp.broadcast_to(positions, (batch, length)), tuple(speeds.tolist()))
    return rotary if rotary.has_kernels else None


def _attend_locally(
    config: AttentionConfig,
    pattern: Pattern,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    masks: Masks,
    positions: jax.Array | None,
) -> jax.Array:
    if not (q.size and k.size):
        return jnp.zeros_like(q)
    if (speeds := frequencies(config, q.shape[-1])) is not None:
        positions = jnp.arange(q.shape[1])[None] if positions is None else positions[:, 0, :, 0]
        q, k = rotate(q, positions, speeds), rotate(k, positions, speeds)
    return attention.attend(config.implementation, pattern, q, k, v, masks)
