"""cuDNN's attention under `vmap`, and over Auto mesh axes.

JAX's own rules fall short. Its batching rule fails on a bias that the heads share. Its sharding rule refuses a
split sequence, and does not split lengths or a bias along with the batch.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from pallas_te.kernels.target import Target
from pallas_te.ops.attention import cudnn
from pallas_te.ops.attention.masks import Block, Gradients, Masks, Pattern
from pallas_te.sharding import auto, collectives

# Query heads are reshaped to (key heads, group), so that query and key heads are split alike.
_QUERIES, _KEYS, _STATISTICS = "batch queries heads group dim", "batch keys heads dim", "batch queries heads group"
_WHOLE = "queries", "keys", "group", "dim", "one0", "one1", "one2", "one3", "one4"


def forward(pattern: Pattern, operands: Block) -> cudnn.Saved:
    """`cudnn.forward`."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks) -> cudnn.Saved:
        return cudnn.forward(pattern, Block(q, k, v, masks))

    def local(split: auto.Split, *grouped: Any) -> Any:
        q, k, v, masks = _ungrouped(*grouped)
        return tuple(_by_group(x, 2, k) for x in _examples_in_the_batch(attend)(q, k, v, masks))

    grouped, names = _grouped(operands)
    y, logsumexp = auto.call(Target("xla"), local, grouped, names, (_QUERIES, _STATISTICS), whole=_WHOLE)
    return _merged(2)(y), _merged(2)(logsumexp)


def backward(pattern: Pattern, operands: Block, saved: cudnn.Saved, dy: jax.Array) -> Gradients:
    """`cudnn.backward`."""
    grouped, names = _grouped(operands)
    *_, mask_names = names
    bias_names = mask_names.bias

    def pull_back(q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks, *per_query: jax.Array) -> Gradients:
        y, logsumexp, dy = per_query
        return cudnn.backward(pattern, Block(q, k, v, masks), (y, logsumexp), dy)

    def local(split: auto.Split, grouped: Any, per_query: Any) -> Gradients:
        q, k, v, masks = _ungrouped(*grouped)
        dq, dk, dv, dbias = _examples_in_the_batch(pull_back)(q, k, v, masks, *map(_merged(2), per_query))
        if dbias is not None:  # Devices that share a bias each have a part of its gradient.
            sharing = split.axes(name for name in ("batch", "heads") if name not in bias_names.split())
            dbias = collectives.total(_by_group(dbias, 1, k), sharing)
        return Gradients(_by_group(dq, 2, k), dk, dv, dbias)

    per_query = tuple(_by_group(x, 2, operands.k) for x in (*saved, dy))
    operand_names = names, (_QUERIES, _STATISTICS, _QUERIES)
    result_names = Gradients(_QUERIES, _KEYS, _KEYS, bias_names)  # type: ignore[arg-type]
    dq, dk, dv, dbias = auto.call(Target("xla"), local, (grouped, per_query), operand_names, result_names, whole=_WHOLE)
    return Gradients(_merged(2)(dq), dk, dv, jax.tree.map(_merged(1), dbias))


def _by_group(x: jax.Array, axis: int, k: jax.Array) -> jax.Array:
    """Splits an axis of query heads, or of size 1, into key heads and the group of each."""
    kv_heads = min(k.shape[2], x.shape[axis])
    return x.reshape(*x.shape[:axis], kv_heads, -1, *x.shape[axis + 1 :])


def _merged(axis: int) -> Callable[[jax.Array], jax.Array]:
    return functools.partial(lax.collapse, start_dimension=axis, stop_dimension=axis + 2)


def _grouped(operands: Block) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The operands with their heads by group, and the names of their dimensions."""
    q, k, v, masks, *_ = operands
    masks = jax.tree.map(lambda mask: _by_group(mask, 1, k), masks)

    def names(mask: jax.Array) -> str:
        dims = zip(("batch", "heads", "group", "queries", "keys"), mask.shape, strict=True)
        return " ".join(name if size > 1 else f"one{index}" for index, (name, size) in enumerate(dims))

    return (_by_group(q, 2, k), k, v, masks), (_QUERIES, _KEYS, _KEYS, jax.tree.map(names, masks))


def _ungrouped(q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks) -> tuple[jax.Array, jax.Array, jax.Array, Masks]:
    return _merged(2)(q), k, v, jax.tree.map(_merged(1), masks)


def _examples_in_the_batch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` of a function of `(q, k, v, masks, ...)` one call with a longer batch."""
    folding = custom_vmap(function)

    @folding.def_vmap
    def _(size: int, in_batched: Any, *operands: Any) -> Any:
        def mapped(x: jax.Array, is_batched: bool) -> jax.Array:
            return x if is_batched else x[None]

        operands = jax.tree.map(mapped, operands, tuple(in_batched))
        q, _, _, masks, *_ = operands
        batch = q.shape[1]
        folded = jax.tree.map(lambda x: _merged(0)(jnp.broadcast_to(x, (size, batch, *x.shape[2:]))), operands)
        results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), folding(*folded))
        if isinstance(results, Gradients) and masks.bias is not None and masks.bias.shape[1] < batch:
            results = results._replace(bias=results.bias.sum(1, keepdims=True))
        return results, jax.tree.map(lambda _: True, results)

    return folding
