"""Runs attention on one block of queries at a time, so that memory grows linearly with the length."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.ops.attention.masks import Block, Gradients, Pattern

# A loop's blocks all have one shape, so causal attention takes several loops, each with more keys than the last.
# Four loops do 62% of the full work, where the least possible is 50%. Each loop is compiled by itself.
_CAUSAL_LOOPS = 4


class _Loop(NamedTuple):
    """`blocks` blocks of `queries` queries, from `start` on. Each takes `keys` keys, all before `key_limit`."""

    start: int
    blocks: int
    queries: int
    keys: int
    key_limit: int


def forward[T](attend: Callable[[Block], T], pattern: Pattern, size: int, whole: Block, empty: T) -> T:
    """Fills the arrays of `empty`, each `(batch, queries, ...)`, with the results of blocks of `size` queries."""

    def store_block(results: T, block: Block) -> T:
        def store(result: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(result, part, block.first_query, 1)

        return jax.tree.map(store, results, attend(block))

    if whole.q.shape[1] <= size:
        return attend(whole)
    return _each_block(store_block, empty, pattern, size, whole)


def backward(
    pull_back: Callable[..., Gradients], pattern: Pattern, size: int, whole: Block, *per_query: jax.Array
) -> Gradients:
    """Sums `pull_back(block, *per_query)` over the blocks, each with its own queries' part of `per_query`."""
    if whole.q.shape[1] <= size:
        return pull_back(whole, *per_query)

    def add_block(totals: Gradients, block: Block) -> Gradients:
        parts = pull_back(block, *(_rows(x, block.first_query, block.q.shape[1]) for x in per_query))
        at_query, at_key = (0, block.first_query, 0, 0), (0, block.first_key, 0, 0)
        dbias = totals.bias
        if dbias is not None:
            dbias = _added(dbias, parts.bias, _corner(dbias, block.first_query, block.first_key))
        dq = lax.dynamic_update_slice(totals.q, parts.q, _indices(at_query))
        return Gradients(dq, _added(totals.k, parts.k, at_key), _added(totals.v, parts.v, at_key), dbias)

    # Many blocks add to one key's gradient, so those sums are kept in float32.
    operands = Gradients(whole.q, whole.k, whole.v, whole.masks.bias)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32)), operands)
    totals = _each_block(add_block, zeros._replace(q=jnp.zeros_like(whole.q)), pattern, size, whole)
    return jax.tree.map(lambda total, x: total.astype(x.dtype), totals, operands)


def _loops(pattern: Pattern, size: int, queries: int, keys: int) -> list[_Loop]:
    before, after = pattern.reach(max(queries, keys))

    def loop(start: int, blocks: int, size: int) -> _Loop:
        key_limit = min(keys, start + blocks * size + after)
        return _Loop(start, blocks, size, min(key_limit, before + size + after), key_limit)

    full, rest = divmod(queries, size)
    count = min(full, _CAUSAL_LOOPS) if pattern.causal else 1
    bounds = [full * index // count for index in range(count + 1)]
    loops = [loop(first * size, last - first, size) for first, last in itertools.pairwise(bounds)]
    return [*loops, loop(full * size, 1, rest)] if rest else loops


def _each_block[T](visit: Callable[[T, Block], T], carry: T, pattern: Pattern, size: int, whole: Block) -> T:
    queries, keys = whole.q.shape[1], whole.k.shape[1]
    before, _ = pattern.reach(max(queries, keys))
    for loop in _loops(pattern, size, queries, keys):

        def body(index: Any, carry: T, loop: _Loop = loop) -> T:
            first_query, last_start = loop.start + index * loop.queries, loop.key_limit - loop.keys
            first_key = jnp.clip(first_query - before, 0, last_start) if last_start else 0
            return visit(carry, _part(whole, loop, first_query, first_key))

        carry = body(0, carry) if loop.blocks == 1 else lax.fori_loop(0, loop.blocks, body, carry)
    return carry


def _part(whole: Block, loop: _Loop, first_query: Any, first_key: Any) -> Block:
    def cut(mask: jax.Array) -> jax.Array:
        batch, heads, queries, keys = mask.shape
        shape = batch, heads, min(queries, loop.queries), min(keys, loop.keys)
        return lax.dynamic_slice(mask, _indices(_corner(mask, first_query, first_key)), shape)

    k, v = (_rows(x, first_key, loop.keys) for x in (whole.k, whole.v))
    return Block(
        _rows(whole.q, first_query, loop.queries), k, v, jax.tree.map(cut, whole.masks), first_query, first_key
    )


def _rows(x: jax.Array, first: Any, count: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, first, count, 1)


def _corner(mask: jax.Array, first_query: Any, first_key: Any) -> tuple[Any, ...]:
    """Where a block starts in an array that broadcasts against the scores."""
    _, _, queries, keys = mask.shape
    row = first_query if queries > 1 else 0
    column = first_key if keys > 1 else 0
    return 0, 0, row, column


def _indices(corner: tuple[Any, ...]) -> list[jax.Array]:
    return [jnp.asarray(index, jnp.int32) for index in corner]


def _added(total: jax.Array, part: jax.Array, corner: tuple[Any, ...]) -> jax.Array:
    indices = _indices(corner)
    so_far = lax.dynamic_slice(total, indices, part.shape)
    return lax.dynamic_update_slice(total, so_far + part.astype(total.dtype), indices)
