"""Rotary embeddings, and the split of a fused projection into q, k and v."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels.expression import Dims, Expression
from pallas_te.kernels.heads import HEAD_MULTIPLE, Heads
from pallas_te.numerics.formulas import RotaryGradient
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import partition
from pallas_te.sharding.tensors import spec_of

type Qkv = tuple[jax.Array, jax.Array, jax.Array]


def split(projected: jax.Array) -> Qkv:
    """From `(batch, length, kv_heads, group + 2, head_dim)` to three arrays `(batch, length, heads, head_dim)`."""
    group = projected.shape[3] - 2
    q, k, v = jnp.split(projected, [group, group + 1], axis=3)
    return lax.collapse(q, 2, 4), k.squeeze(3), v.squeeze(3)


def rotate(x: jax.Array, positions: jax.Array, frequencies: np.ndarray) -> jax.Array:
    """Turns features `i` and `i + head_dim / 2` of each head. `positions` are `(batch or 1, length)`."""
    angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies.reshape(1, 1, 1, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotary:
    """`split` and `rotate` as the end of a chain.

    Attributes:
      positions: Integers, `(batch, length)`.
      frequencies: The radians by which each pair of features turns from one position to the next.
    """

    positions: Any
    frequencies: tuple[float, ...] = dataclasses.field(metadata={"static": True})

    @property
    def has_kernels(self) -> bool:
        """Whether a cast can compute `gradient`."""
        return 2 * len(self.frequencies) % HEAD_MULTIPLE == 0

    def heads(self, projected: jax.Array) -> Qkv:
        """The rotated q and k, and v."""
        (q, k, v), positions, frequencies = split(projected), self.positions, np.array(self.frequencies, np.float32)
        if (mesh := mesh_axes.mesh_of(projected)).explicit_axes:
            positions = jax.reshard(positions, jax.NamedSharding(mesh, partition(spec_of(projected)[:2])))
        return rotate(q, positions, frequencies), rotate(k, positions, frequencies), v

    def gradient(self, cotangents: Qkv) -> Expression:
        """That of `projected`, for its cast to compute."""
        q, k, v = cotangents
        heads = Heads(q.reshape(*k.shape[:3], -1, k.shape[3]), k, v)
        frequencies = np.array(self.frequencies, np.float32)
        speeds = np.zeros(heads.shape[2:], np.float32)
        speeds[:, :-1] = np.concatenate([frequencies, -frequencies])  # The value heads do not turn.
        matrices = {"dy": heads, "partner": dataclasses.replace(heads, is_swapped=True)}
        per_row, per_column = {"position": self.positions.astype(jnp.float32)}, {"speed": jnp.asarray(speeds)}
        return Expression(matrices, per_row, per_column, RotaryGradient(), Dims(0, 2, 3))
