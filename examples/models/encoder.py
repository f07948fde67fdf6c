"""A transformer encoder that classifies sentences, for an Explicit (data, tensor) mesh.

The batch is split over the data axis. The heads and the MLP's width are split over the tensor axis, as in
Megatron: a column-parallel matmul, then a row-parallel one. The annotations say so, and pallas_te does the rest.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_te as te
from examples.data.sentences import PADDING
from examples.models.llama import COMPUTE_DTYPE, ROTARY_BASE
from examples.support.common import DATA_AXIS
from examples.support.layout import TENSOR_AXIS
from pallas_te.layers import nnx as layers

_BY_SENTENCE = jax.P(DATA_AXIS)


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of a model."""

    layers: int
    width: int
    heads: int
    mlp_width: int


def _nearness(length: int, heads: int) -> np.ndarray:
    """A bias (heads, length, length) towards close words. Without it a small corpus is learnt by heart."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    # Heads start out looking left and right in turn, each pair further than the last.
    sides, slopes = (-1) ** np.arange(heads), 4.0 * 0.5 ** (np.arange(heads) // 2)
    return (-slopes[:, None, None] * np.abs(offsets - sides[:, None, None])).astype(np.float32)


def _block(config: Config, recipe: te.Recipe | None, rngs: nnx.Rngs) -> layers.TransformerLayer:
    """Attention in both directions, then an MLP. `recipe` quantizes the four matmuls that have weights."""
    return layers.TransformerLayer(
        config.width,
        layers.AttentionConfig(config.heads, rotary_base=ROTARY_BASE),
        config.mlp_width,
        use_bias=False,
        dtype=COMPUTE_DTYPE,
        tensor_axes=TENSOR_AXIS,
        recipe=recipe,
        rngs=rngs,
    )


class Encoder(nnx.Module):
    """Maps tokens (batch, length) to float32 logits (batch, classes). The parameters do not depend on `recipe`."""

    def __init__(self, config: Config, tokens: int, classes: int, recipe: te.Recipe | None, rngs: nnx.Rngs) -> None:
        self.heads = config.heads
        self.embedding = nnx.Param(0.3 * jax.random.normal(rngs.params(), (tokens, config.width)))
        self.blocks = nnx.List([_block(config, recipe, rngs) for _ in range(config.layers)])
        self.norm = layers.LayerNorm(config.width, dtype=COMPUTE_DTYPE, rngs=rngs)
        self.head = layers.Dense(config.width, classes, dtype=jnp.float32, recipe=None, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        is_word = tokens != PADDING
        # Looked up in float32, so that the gradients of a frequent word are not summed in bf16.
        x = self.embedding[...].at[tokens].get(out_sharding=_BY_SENTENCE).astype(COMPUTE_DTYPE)
        bias = _nearness(tokens.shape[1], self.heads)[None]
        for block in self.blocks:
            x = block(x, padding_mask=is_word, bias=bias)
        return self.head(jnp.mean(self.norm(x).astype(jnp.float32), axis=1, where=is_word[..., None]))
