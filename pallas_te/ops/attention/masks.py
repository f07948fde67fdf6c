"""Which keys each query sees."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Pattern:
    """What is known of attention while tracing.

    Attributes:
      causal: Whether a query sees no later key.
      window: If given, a query sees only keys that are fewer than this many places from it.
      dropout_rate: The share of weights to drop.
    """

    causal: bool = False
    window: int | None = None
    dropout_rate: float = 0.0

    def reach(self, length: int) -> tuple[int, int]:
        """How many places a query sees before and after its own, where `length` stands for no limit."""
        before = length if self.window is None else self.window - 1
        return before, 0 if self.causal else before


class Masks(NamedTuple):
    """What is known at run time. Each is `None`, or has four dimensions: (batch, heads, queries, keys) or 1.

    Attributes:
      padding: True at real keys.
      mask: True where a query sees a key.
      query_segments: A query sees the keys whose `key_segments` equal this.
      key_segments: See above.
      bias: Added to the scaled scores. Its dtype's lowest number, or `-inf`, hides a key.
      query_noise: Random words. Whether a weight is dropped is a hash of its query's word and its key's.
      key_noise: See above.
      key_scales: If k holds codes, what each key is to be multiplied by. Only the blockwise forward pass takes them.
      value_scales: The same for v.
    """

    padding: Any = None
    mask: Any = None
    query_segments: Any = None
    key_segments: Any = None
    bias: Any = None
    query_noise: Any = None
    key_noise: Any = None
    key_scales: Any = None
    value_scales: Any = None


class Block(NamedTuple):
    """Consecutive queries, and consecutive keys that include every key they see. It may be the whole sequence.

    Attributes:
      q: `(batch, queries, heads, head_dim)`.
      k: `(batch, keys, kv_heads, head_dim)`.
      v: Like `k`.
      masks: For these queries and keys.
      first_query: The place of the first query in its sequence.
      first_key: The place of the first key.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    masks: Masks
    first_query: int | jax.Array = 0
    first_key: int | jax.Array = 0


class Gradients(NamedTuple):
    """The gradients of a block's operands. `bias` is `None` if the block has no bias."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: Any


def visible(pattern: Pattern, block: Block) -> jax.Array:
    """True where a query sees a key. It broadcasts against the block's scores."""
    masks = block.masks
    queries = block.first_query + jnp.arange(block.q.shape[1]).reshape(1, 1, -1, 1)
    keys = block.first_key + jnp.arange(block.k.shape[1]).reshape(1, 1, 1, -1)
    conditions = [mask for mask in (masks.padding, masks.mask) if mask is not None]
    if pattern.causal:
        conditions.append(keys <= queries)
    if pattern.window is not None:
        conditions.append(jnp.abs(queries - keys) < pattern.window)
    if masks.query_segments is not None:
        conditions.append(masks.query_segments == masks.key_segments)
    if masks.bias is not None:
        conditions.append(~_hides(masks.bias))
    return functools.reduce(jnp.logical_and, conditions, jnp.ones((1, 1, 1, 1), bool))


def finite_bias(bias: jax.Array | None) -> jax.Array | None:
    """Zeroes the entries that hide a key, and leaves the hiding to `visible`.

    Then `-inf` cannot make a NaN, and a key with the lowest number cannot score below a masked key.
    """
    return None if bias is None else jnp.where(_hides(bias), 0, bias)


def _hides(bias: jax.Array) -> jax.Array:
    return bias <= jnp.finfo(bias.dtype).min


def sees_a_key(seen: jax.Array) -> jax.Array:
    """Whether each query sees any key, from `visible`'s result, in a shape that broadcasts against q.

    A query that sees none must get zeros. A softmax would give it the mean of all values, later tokens' included.
    """
    return seen.any(-1, keepdims=True).swapaxes(1, 2)
