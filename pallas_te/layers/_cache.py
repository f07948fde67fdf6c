"""`KVCache`: the keys and values of the tokens so far, for generation."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_te.layers import _attention
from pallas_te.layers._attention import AttentionConfig, Extras
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import FORMATS, Float8, are_float8, check_count, check_wide
from pallas_te.ops.attention.rotary import rotate
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import AxesLike, Spec, partition
from pallas_te.sharding.tensors import reshape, spec_of

_EMPTY = -1  # The place of a slot that holds padding, or nothing yet.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class KVCache:
    """A pytree that a call of causal self-attention takes and returns. Get one from `empty`.

    Attributes:
      keys: `(batch, kv_heads, capacity, head_dim)`, after any rotary embedding. A GEMM reads that order with no copy.
      values: Likewise.
      key_scales: In FP8, the inverse scale of each token's head, `(batch, kv_heads, capacity, 1)`.
      value_scales: Likewise.
      places: `(batch, capacity)`: how many real tokens came before each one, or -1 for padding and unused slots.
      length: How many slots have been written, padding included. If that passes the capacity, results are NaN.
    """

    keys: jax.Array
    values: jax.Array
    key_scales: jax.Array | None
    value_scales: jax.Array | None
    places: jax.Array
    length: jax.Array

    @classmethod
    def empty(
        cls,
        attention: AttentionConfig,
        features: int,
        batch: int,
        capacity: int,
        dtype: DTypeLike | Float8 = jnp.bfloat16,
        *,
        layers: int | None = None,
        batch_axes: AxesLike = None,
        head_axes: AxesLike = None,
    ) -> "KVCache":
        """A cache with no tokens.

        Args:
          attention: The layer's.
          features: The layer's hidden size.
          batch: How many sequences.
          capacity: The most tokens in each: the padded prompt and all that follow.
          dtype: A float dtype, or `pallas_te.E4M3` for FP8 with a scale for each token's head.
          layers: Gives every array a leading dimension of this size, for a `scan` over layers.
          batch_axes: The Explicit mesh axes that split the sequences.
          head_axes: Those that split the heads.
        """
        heads = _attention.heads(attention, features, cross=False, tensor_axes=head_axes)
        check_count("batch", batch, 0)
        check_count("capacity", capacity, 1)
        if layers is not None:
            check_count("layers", layers, 1)
        stack = () if layers is None else (layers,)
        by_sequence = (mesh_axes.as_axes(batch_axes),)
        by_head = (*by_sequence, mesh_axes.as_axes(head_axes))

        def full(shape: tuple[int, ...], spec: Spec, value: int, dtype: DTypeLike) -> jax.Array:
            split = partition(((),) * len(stack) + spec) if any(spec) else None
            return jnp.full(stack + shape, value, dtype, out_sharding=split)

        stored = dtype.dtype if isinstance(dtype, Float8) else jnp.dtype(dtype)
        is_fp8, slots = are_float8(stored), (batch, heads.kv, capacity)
        if not is_fp8:
            check_wide("dtype", stored)
        keys, values = (full((*slots, heads.dim), by_head, 0, stored) for _ in range(2))
        key_scales, value_scales = (full((*slots, 1), by_head, 1, jnp.float32) if is_fp8 else None for _ in range(2))
        places, length = full((batch, capacity), by_sequence, _EMPTY, jnp.int32), full((), (), 0, jnp.int32)
        return cls(
            keys=keys, values=values, key_scales=key_scales, value_scales=value_scales, places=places, length=length
        )


def attend(
    config: AttentionConfig, cache: KVCache, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, key: Any
) -> tuple[jax.Array, KVCache]:
    """Writes the new tokens into the cache, and attends to all that is in it."""
    _check(config, cache, k, extras)
    batch, count, _, head_dim = k.shape
    capacity, by_sequence = cache.places.shape[1], spec_of(q)[:1]
    is_real = _real_tokens(extras.padding_mask, batch, count, by_sequence, q)
    earlier = _split_as(cache.places.max(1, keepdims=True), by_sequence)
    places = jnp.where(is_real, earlier + jnp.cumsum(is_real, 1, dtype=jnp.int32), _EMPTY)

    positions = _attention.checked_positions(config, extras.positions, q.shape)
    if (speeds := _attention.frequencies(config, head_dim)) is not None:
        positions = places if positions is None else positions[:, 0, :, 0]
        q, k = rotate(q, positions, speeds), rotate(k, positions, speeds)
    # Whatever padding holds, it must not reach a sum with weight zero.
    k, v = (jnp.where(is_real[:, :, None, None], x, 0) for x in (k, v))
    cache = _written(cache, k.swapaxes(1, 2), v.swapaxes(1, 2), places)

    own, others = places[:, None, :, None], _split_as(cache.places, by_sequence)[:, None, None, :]
    seen = (others != _EMPTY) & (others <= own)
    if config.sliding_window is not None:
        seen &= own - others < config.sliding_window
    if (
        given := _attention.checked_masks(Extras(mask=extras.mask), (batch, q.shape[2], count, capacity)).mask
    ) is not None:
        seen &= given
    y = _attend_to(cache, _attention.for_memory(config), q, Extras(mask=seen, bias=extras.bias), key)
    return jnp.where(cache.length <= capacity, y, jnp.nan), cache


def _check(config: AttentionConfig, cache: Any, k: jax.Array, extras: Extras) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, from KVCache.empty, got {type(cache).__name__}.")
    if not config.causal:
        raise ValueError(
            "A cache needs causal self-attention: otherwise earlier tokens would change with each new one."
        )
    if extras.segment_ids is not None:
        raise ValueError("A cache holds one sequence in each row of the batch, so it takes no segment_ids.")
    batch, count, kv_heads, head_dim = k.shape
    if cache.keys.shape != (batch, kv_heads, capacity := cache.places.shape[-1], head_dim):
        raise ValueError(
            f"The cache's keys have shape {cache.keys.shape}, but this call needs ({batch}, {kv_heads}, capacity, "
            f"{head_dim}). Give each layer its own cache, made for its batch and its heads."
        )
    if count > capacity:
        raise ValueError(f"The cache has a capacity of {capacity} tokens, and this call alone has {count}.")


def _real_tokens(padding_mask: Any, batch: int, count: int, spec: Spec, like: jax.Array) -> jax.Array:
    padding = _attention.checked_masks(Extras(padding_mask), (batch, 1, count, count)).padding
    is_real = jnp.broadcast_to(True if padding is None else padding[:, 0, 0], (batch, count))
    return _split_as(is_real, spec, mesh_axes.mesh_of(like))


def _split_as(x: jax.Array, spec: Spec, mesh: Any = None) -> jax.Array:
    mesh = mesh or mesh_axes.mesh_of(x)
    return jax.reshard(x, jax.NamedSharding(mesh, partition(spec))) if mesh.explicit_axes else x


def _written(cache: KVCache, k: jax.Array, v: jax.Array, places: jax.Array) -> KVCache:
    new: dict[str, jax.Array] = {"keys": k, "values": v, "places": places}
    if cache.key_scales is not None:
        format = FORMATS[cache.keys.dtype]
        new["keys"], new["key_scales"] = _encoded(format, _without_gradient(k))
        new["values"], new["value_scales"] = _encoded(format, _without_gradient(v))

    def write(old: jax.Array, update: jax.Array) -> jax.Array:
        update, slots_dim = _split_as(update.astype(old.dtype), spec_of(old)), 1 if old.ndim == 2 else 2
        return lax.dynamic_update_slice_in_dim(old, update, cache.length, slots_dim)

    arrays = {name: write(getattr(cache, name), update) for name, update in new.items()}
    return dataclasses.replace(cache, length=cache.length + places.shape[1], **arrays)


def _encoded(format: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    amax = scaling.amax_of(x, axis=-1)[..., None]
    scale = scaling.scale_from_amax(amax, format)
    return format.encode(x.astype(jnp.float32) * scale), scaling.invert(scale, amax)


def _attend_to(cache: KVCache, config: AttentionConfig, q: jax.Array, extras: Extras, key: Any) -> jax.Array:
    """Decoding is one pass over the cache, so its scales go onto the scores, and XLA widens codes as it reads them."""
    _, count, heads, _ = q.shape
    if count == 1 and config.implementation == "auto":
        config = dataclasses.replace(config, implementation="blockwise")
    keys, values, scales = cache.keys, cache.values, {}
    if cache.key_scales is not None and cache.value_scales is not None:
        if config.implementation == "blockwise" and q.dtype != jnp.float16:  # That would flush a scaled weight.
            scales = {
                "key_scales": _like_scores(cache.key_scales, heads),
                "value_scales": _like_scores(cache.value_scales, heads),
            }
        else:
            keys, values = keys.astype(jnp.float32) * cache.key_scales, values.astype(jnp.float32) * cache.value_scales
    keys, values = (x.astype(q.dtype).swapaxes(1, 2) for x in (keys, values))
    return _attention.attend(config, q, keys, values, extras, key, **scales)


def _like_scores(scales: jax.Array, heads: int) -> jax.Array:
    """From the cache's layout to `(batch, heads, 1, keys)`."""
    by_kv_head = scales.mT
    batch, kv_heads, _, keys = by_kv_head.shape
    by_group = jnp.broadcast_to(by_kv_head, (batch, kv_heads, heads // kv_heads, keys))
    return reshape(by_group, (batch, heads, 1, keys), spec_of(by_kv_head))


@jax.custom_jvp
def _without_gradient(x: jax.Array) -> jax.Array:
    return x


@_without_gradient.defjvp
def _(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError("An FP8 cache has no gradient, which its codes would flush to zero. Use a cache in a float dtype.")
