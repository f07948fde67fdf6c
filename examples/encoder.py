"""A transformer encoder that classifies sentences, for an Explicit (data, tensor) mesh.

The batch is split over the data axis. The heads and the MLP's width are split over the tensor axis, as in
Megatron: a column-parallel matmul, then a row-parallel one. The annotations say so, and pallas_te does the rest.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_te as te
from examples.common import DATA_AXIS
from examples.layout import TENSOR_AXIS
from examples.llama import COMPUTE_DTYPE, rotate
from examples.sentences import PADDING
from pallas_te.layers import nnx as layers

_BY_SENTENCE = jax.P(DATA_AXIS)


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of a model."""

    layers: int
    width: int
    heads: int
    mlp_width: int


def _kernel(*axes: str | None) -> Any:
    return nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)


def _nearness(length: int, heads: int) -> np.ndarray:
    """A bias (heads, length, length) towards close words. Without it a small corpus is learnt by heart."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    # Heads start out looking left and right in turn, each pair further than the last.
    sides, slopes = (-1) ** np.arange(heads), 4.0 * 0.5 ** (np.arange(heads) // 2)
    return (-slopes[:, None, None] * np.abs(offsets - sides[:, None, None])).astype(np.float32)


class Block(nnx.Module):
    """Attention in both directions, then an MLP. `recipe` quantizes the four matmuls that have weights."""

    def __init__(self, config: Config, recipe: te.Recipe | None, rngs: nnx.Rngs) -> None:
        width, heads = config.width, (config.heads, config.width // config.heads)
        options: dict[str, Any] = {"use_bias": False, "dtype": COMPUTE_DTYPE, "recipe": recipe, "rngs": rngs}
        self.qkv = layers.LayerNormDenseGeneral(
            width, (heads[0], 3, heads[1]), kernel_init=_kernel(None, TENSOR_AXIS, None, None), **options
        )
        self.out = layers.DenseGeneral(
            heads, width, axis=(-2, -1), kernel_init=_kernel(TENSOR_AXIS, None, None), **options
        )
        self.mlp = layers.LayerNormMLP(
            width,
            config.mlp_width,
            wi_kernel_init=_kernel(None, None, TENSOR_AXIS),
            wo_kernel_init=_kernel(TENSOR_AXIS, None),
            **options,
        )

    def __call__(self, x: jax.Array, is_word: jax.Array) -> jax.Array:
        q, k, v = jnp.unstack(self.qkv(x), axis=3)
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q), rotate(k), preferred_element_type=jnp.float32)
        bias = jnp.where(is_word[:, None, None], _nearness(*q.shape[1:3]), -jnp.inf)
        weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5 + bias)
        x += self.out(jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v), out_sharding=_BY_SENTENCE)
        return x + self.mlp(x, out_sharding=_BY_SENTENCE)


class Encoder(nnx.Module):
    """Maps tokens (batch, length) to float32 logits (batch, classes). The parameters do not depend on `recipe`."""

    def __init__(self, config: Config, tokens: int, classes: int, recipe: te.Recipe | None, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(0.3 * jax.random.normal(rngs.params(), (tokens, config.width)))
        self.blocks = nnx.List([Block(config, recipe, rngs) for _ in range(config.layers)])
        self.norm = layers.LayerNorm(config.width, dtype=COMPUTE_DTYPE, rngs=rngs)
        self.head = layers.Dense(config.width, classes, dtype=jnp.float32, recipe=None, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        is_word = tokens != PADDING
        # Looked up in float32, so that the gradients of a frequent word are not summed in bf16.
        x = self.embedding[...].at[tokens].get(out_sharding=_BY_SENTENCE).astype(COMPUTE_DTYPE)
        for block in self.blocks:
            x = block(x, is_word)
        return self.head(jnp.mean(self.norm(x).astype(jnp.float32), axis=1, where=is_word[..., None]))
