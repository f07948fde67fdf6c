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
from pallas_te.numerics.formats import FORMATS, Float8, check_count, check_wide
from pallas_te.ops.attention.rotary import rotate
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import AxesLike, Spec, partition
from pallas_te.sharding.tensors import spec_of

_EMPTY = -1  # The place of a slot that holds padding, or nothing yet.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class KVCache:
    """A pytree that a call of causal self-attention takes and returns. Get one from `empty`.

    Attributes:
      keys: `(batch, capacity, kv_heads, head_dim)`, after any rotary embedding.
      values: Likewise.
      key_scales: In FP8, the inverse scale of each token's head, `(batch, capacity, kv_heads, 1)`.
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
        spec = mesh_axes.as_axes(batch_axes), (), mesh_axes.as_axes(head_axes), ()

        def full(shape: tuple[int, ...], value: int, dtype: DTypeLike) -> jax.Array:
            split = partition(((),) * len(stack) + spec[: len(shape)]) if any(spec) else None
            return jnp.full(stack + shape, value, dtype, out_sharding=split)

        is_fp8, by_head = isinstance(dtype, Float8), (batch, capacity, heads.kv)
        stored = dtype.dtype if isinstance(dtype, Float8) else check_wide("dtype", dtype)
        keys, values = (full((*by_head, heads.dim), 0, stored) for _ in range(2))
        key_scales, value_scales = (full((*by_head, 1), 1, jnp.float32) if is_fp8 else None for _ in range(2))
        places, length = full((batch, capacity), _EMPTY, jnp.int32), full((), 0, jnp.int32)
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
    cache = _written(cache, k, v, places)

    own, others = places[:, None, :, None], _split_as(cache.places, by_sequence)[:, None, None, :]
    seen = (others != _EMPTY) & (others <= own)
    if config.sliding_window is not None:
        seen &= own - others < config.sliding_window
    if (
        given := _attention.checked_masks(Extras(mask=extras.mask), (batch, q.shape[2], count, capacity)).mask
    ) is not None:
        seen &= given
    # One query is a pass over the cache, in which XLA widens the codes as it reads them.
    implementation = "blockwise" if count == 1 and config.implementation == "auto" else config.implementation
    plain = dataclasses.replace(_attention.for_memory(config), implementation=implementation)
    keys, values = _read(cache.keys, cache.key_scales, q.dtype), _read(cache.values, cache.value_scales, q.dtype)
    y = _attention.attend(plain, q, keys, values, Extras(mask=seen, bias=extras.bias), key)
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
    batch, count, *heads = k.shape
    if cache.keys.ndim != 4 or (cache.keys.shape[0], *cache.keys.shape[2:]) != (batch, *heads):
        raise ValueError(
            f"The cache's keys have shape {cache.keys.shape}, but this call needs ({batch}, capacity, {heads[0]}, "
            f"{heads[1]}). Give each layer its own cache, made for its batch and its heads."
        )
    if count > cache.keys.shape[1]:
        raise ValueError(f"The cache has a capacity of {cache.keys.shape[1]} tokens, and this call alone has {count}.")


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
        return lax.dynamic_update_slice_in_dim(old, _split_as(update.astype(old.dtype), spec_of(old)), cache.length, 1)

    arrays = {name: write(getattr(cache, name), update) for name, update in new.items()}
    return dataclasses.replace(cache, length=cache.length + places.shape[1], **arrays)


def _encoded(format: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    amax = scaling.amax_of(x, axis=-1)[..., None]
    scale = scaling.scale_from_amax(amax, format)
    return format.encode(x.astype(jnp.float32) * scale), scaling.invert(scale, amax)


def _read(stored: jax.Array, scale_inv: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    return (stored if scale_inv is None else stored.astype(jnp.float32) * scale_inv).astype(dtype)


@jax.custom_jvp
def _without_gradient(x: jax.Array) -> jax.Array:
    return x


@_without_gradient.defjvp
def _(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError("An FP8 cache has no gradient, which its codes would flush to zero. Use a cache in a float dtype.")
