"""What the NNX and Linen transformer layers have in common: which sublayers each has, and how they connect."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_te.layers import _attention
from pallas_te.layers._attention import AttentionConfig, Extras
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
    _attention.frequencies(config, sizes.dim)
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
) -> jax.Array:
    """Unless it `may_fuse`, each sublayer is called plainly, and the residual is added afterwards."""
    first: Any = sublayers["qkv" if memory is None else "query"]
    rotary = _attention.as_end_of_projection(config, x, extras.positions) if may_fuse and memory is None else None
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
    attended = _attention.attend(config, q, k, v, extras, key)
    # Asking for x's sharding makes the sum over the heads a reduce-scatter under sequence parallelism.
    like_x = partition(spec_of(x)) if mesh_axes.mesh_of(x).explicit_axes else None
    out = functools.partial(sublayers["out"], attended, out_sharding=like_x, amax_axes=amax_axes)
    if residual is None:
        return out()
    return out(residual=residual) if may_fuse else ends.add(arguments.array("residual", residual, x.shape), out())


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


def add_experts(
    x: jax.Array, experts: Any, add: Callable[[jax.Array, Sublayer], jax.Array], return_routing: bool
) -> Any:
    """`add(x, branch)` for a mixture of experts, and beside that any `Routing`."""
    if not return_routing:
        return add(x, experts)
    routings = []

    def branch(x: jax.Array, **residual: jax.Array) -> jax.Array:
        y, routing = experts(x, return_routing=True, **residual)
        routings.append(routing)
        return y

    return add(x, branch), routings[0]
