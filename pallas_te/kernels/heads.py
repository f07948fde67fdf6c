"""`Heads`: q, k and v as one matrix of an `Expression`, which a kernel reads from the three arrays where they lie."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

SOURCES = "q", "k", "v"
HEAD_MULTIPLE = 128  # Each half of a head has to be made of whole tiles.


class HeadLayout(NamedTuple):
    """What a kernel needs to know of `Heads`: the query heads in a group, a head's size, and `is_swapped`."""

    group: int
    size: int
    is_swapped: bool

    def locate(self, column: jax.Array, use: Callable[[str, jax.Array], None]) -> None:
        """In a kernel, calls `use` with the name of the array that holds `column`, and with the column there."""
        head, within = lax.div(column, self.size), lax.rem(column, self.size)
        if self.is_swapped:
            within = lax.rem(within + self.size // 2, self.size)
        group, member = lax.div(head, self.group + 2), lax.rem(head, self.group + 2)
        pl.when(member < self.group)(lambda: use("q", (group * self.group + member) * self.size + within))
        pl.when(member == self.group)(lambda: use("k", group * self.size + within))
        pl.when(member > self.group)(lambda: use("v", group * self.size + within))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """Stands for `(*rows, kv_heads, group + 2, size)`: each group's query heads, then its key head and its value head.

    Attributes:
      q: `(*rows, kv_heads, group, size)`.
      k: `(*rows, kv_heads, size)`.
      v: Like `k`.
      is_swapped: Whether the two halves of each head change places.
    """

    q: Any
    k: Any
    v: Any
    is_swapped: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        *rest, group, size = self.q.shape
        return *rest, group + 2, size

    @property
    def dtype(self) -> np.dtype:
        return self.q.dtype

    @property
    def layout(self) -> HeadLayout:
        *_, group, size = self.q.shape
        return HeadLayout(group, size, self.is_swapped)

    def astype(self, dtype: Any) -> jax.Array:
        """The matrix itself, made by XLA."""
        joined = jnp.concatenate([self.q, self.k[..., None, :], self.v[..., None, :]], axis=-2).astype(dtype)
        return jnp.roll(joined, self.layout.size // 2, axis=-1) if self.is_swapped else joined
