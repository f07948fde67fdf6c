"""What the NNX and Linen transformer layers have in common: which sublayers each has, and how they connect."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.layers import _attention, _cache
from pallas_te.layers._attention import AttentionConfig, Extras
from pallas_te.layers._cache import KVCache
from pallas_te.layers._shared import Initializer
from pallas_te.ops import arguments
from pallas_te.ops.attention import rotary as rotary_embeddings
from pallas_te.ops.chain import ends
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import AxesLike, partition
from pallas_te.sharding.tensors import spec_of

# Flax's `with_partitioning`, of either API.
type Annotate = Callable[[Initializer, Any], Initializer]
type Sublayer = Callable[..., jax.Array]


def kernel_inits(
    init: Initializer, fsdp_axes: AxesLike, tensor_axes: AxesLike, annotate: Annotate
) -> dict[str, Initializer]:
    """Each kernel's initializer. FSDP splits its hidden dimension, and tensor parallelism its heads or width."""
    fsdp_names, tensor_names = mesh_axes.as_axes(fsdp_axes), mesh_axes.as_axes(tensor_axes)
    if set(fsdp_names) & set(tensor_names):
        raise ValueError(f"fsdp_axes and tensor_axes must differ, got {fsdp_axes!r} and {tensor_axes!r}.")
    fsdp, tensor = spec_entry(fsdp_names), spec_entry(tensor_names)
    splits = {
        "qkv": (fsdp, tensor, None, None),
        "query": (fsdp, tensor, None),
        "key_value": (fsdp, tensor, None, None),
        "out": (tensor, None, fsdp),
        "wi": (fsdp, None, tensor),
        "wo": (tensor, fsdp),
    }
    return {name: annotate(init, split) if fsdp_names or tensor_names else init for name, split in splits.items()}


def spec_entry(axes: mesh_axes.Axes) -> AxesLike:
    """Mesh axes as a user would write them for one dimension: `None`, a name, or a tuple of names."""
    if len(axes) == 1:
        return axes[0]
    return axes or None


def sequences(name: str, x: Any) -> jax.Array:
    x = arguments.array(name, x)
    if x.ndim != 3:
        raise ValueError(f"{name} must have shape (batch, length, features), got {x.shape}.")
    return x


def check_memory(has_cross_attention: bool, memory: Any, **masks: Any) -> None:
    if has_cross_attention and memory is None:
        raise ValueError("This layer has cross-attention, so it needs a memory to attend to.")
    for name, value in {"memory": memory, **masks}.items():
        if value is not None and not has_cross_attention:
            raise ValueError(
                f"Got {name}, but this layer has no cross-attention. "
                "Build it with memory_features in NNX, or initialize it with a memory in Linen."
            )


def apply_attention(
    config: AttentionConfig,
    sublayers: dict[str, Sublayer],
    x: jax.Array,
    memory: jax.Array | None,
    extras: Extras,
    key: jax.Array | None,
    amax_axes: AxesLike,
    residual: Any,
    may_fuse: bool,
    cache: KVCache | None,
) -> Any:
    """The result or, given a cache, that and the new cache.

    Unless it `may_fuse`, each sublayer is called plainly, and the residual is added afterwards.
    """
    if cache is not None and memory is not None:
        raise ValueError("Cross-attention takes no cache: its keys and values are the memory's.")
    first: Any = sublayers["qkv" if memory is None else "query"]
    rotates_at_once = may_fuse and memory is None and cache is None and not config.qk_norm
    rotary = _attention.as_end_of_projection(config, x, extras.positions) if rotates_at_once else None
    if may_fuse and (residual is x or rotary):
        projected, returned = first._project_heads(x, rotary, amax_axes)
        residual = returned if residual is x else residual
    else:
        projected = first(x, amax_axes=amax_axes)
    if rotary:
        q, k, v = projected
        config = dataclasses.replace(config, rotary_base=None, rotary_frequencies=None)
        extras = extras._replace(positions=None)
    elif memory is None:
        q, k, v = rotary_embeddings.split(projected)
    else:
        if memory.shape[0] != x.shape[0]:
            raise ValueError(f"memory must have x's batch size, {x.shape[0]}, got shape {memory.shape}.")
        if (extras.segment_ids is None) != (extras.memory_segment_ids is None):
            raise ValueError(
                "Cross-attention needs both segment_ids and memory_segment_ids, to tell which part of the memory "
                "belongs to each packed sequence."
            )
        q, kv = projected, sublayers["key_value"](memory, amax_axes=amax_axes)
        dtype = jnp.result_type(q, kv)
        q, (k, v) = q.astype(dtype), jnp.unstack(kv.astype(dtype), axis=3)
    if config.qk_norm:
        q, k = sublayers["query_norm"](q).astype(v.dtype), sublayers["key_norm"](k).astype(v.dtype)
    if cache is None:
        attended = _attention.attend(config, q, k, v, extras, key)
    else:
        attended, cache = _cache.attend(config, cache, q, k, v, extras, key)
    # Asking for x's sharding makes the sum over the heads a reduce-scatter under sequence parallelism.
    like_x = partition(spec_of(x)) if mesh_axes.mesh_of(x).explicit_axes else None
    out = functools.partial(sublayers["out"], attended, out_sharding=like_x, amax_axes=amax_axes)
    if residual is None:
        y = out()
    else:
        y = out(residual=residual) if may_fuse else ends.add(arguments.array("residual", residual, x.shape), out())
    return y if cache is None else (y, cache)


def add_branch(
    x: jax.Array, branch: Sublayer, rate: float, draw_key: Callable[[], jax.Array | None], may_fuse: bool
) -> jax.Array:
    """`x + dropout(branch(x))`, in x's dtype. With no dropout, a branch that `may_fuse` does the addition itself."""
    if may_fuse and not rate:
        return branch(x, residual=x)
    y = branch(x)
    return x + _attention.dropout(y, rate, draw_key()).astype(x.dtype)


def check_experts(is_moe: bool, **options: Any) -> None:
    """Raises if a layer with a dense MLP is given `options` that only experts have a use for."""
    for name, value in options.items():
        if value and not is_moe:
            raise ValueError(f"Got {name}, but this layer has no experts. Build it with moe=MoEConfig(...).")


def add_and_keep(
    x: jax.Array, sublayer: Any, add: Callable[[jax.Array, Sublayer], jax.Array], kept: list[Any], **request: Any
) -> jax.Array:
    """`add(x, sublayer)`. If the `request` is set, the sublayer has a second result for it, which joins `kept`."""
    if all(value is None or value is False for value in request.values()):
        return add(x, sublayer)

    def branch(x: jax.Array, **residual: jax.Array) -> jax.Array:
        y, second = sublayer(x, **request, **residual)
        kept.append(second)
        return y

    return add(x, branch)
