"""A transformer encoder that classifies sentences, and its training on an Explicit (data, model) mesh.

The batch is split over the data axis. The heads and the MLP's width are split over the model axis, as in
Megatron: a column-parallel matmul, then a row-parallel one. The annotations say so, and pallas_te does the rest.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

import pallas_te as te
from examples.common import DATA_AXIS
from examples.llama import COMPUTE_DTYPE, rotate
from examples.sentences import PADDING
from examples.training import Batch, TrainState
from pallas_te.layers import nnx as layers

MODEL_AXIS = "model"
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
            width, (heads[0], 3, heads[1]), kernel_init=_kernel(None, MODEL_AXIS, None, None), **options
        )
        self.out = layers.DenseGeneral(
            heads, width, axis=(-2, -1), kernel_init=_kernel(MODEL_AXIS, None, None), **options
        )
        self.mlp = layers.LayerNormMLP(
            width,
            config.mlp_width,
            wi_kernel_init=_kernel(None, None, MODEL_AXIS),
            wo_kernel_init=_kernel(MODEL_AXIS, None),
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


class Trainer:
    """Pure functions over a `TrainState`, to be built and called under `jax.set_mesh`.

    Attributes:
      initial_state: `seed -> state`, jitted. The values do not depend on the mesh.
      step: `(state, batch) -> (state, loss)`, jitted. It consumes the state that it is given.
    """

    def __init__(
        self,
        config: Config,
        tokens: int,
        classes: int,
        recipe: te.Recipe | None,
        optimizer: optax.GradientTransformation,
    ) -> None:
        self._make_model = lambda seed: Encoder(config, tokens, classes, recipe, nnx.Rngs(jax.random.key(seed)))
        self._graph, self._optimizer = nnx.graphdef(nnx.eval_shape(lambda: self._make_model(0))), optimizer
        self.initial_state = jax.jit(self._initial_state)
        self.step = jax.jit(self._step, donate_argnums=0)
        self._score = jax.jit(self._correct_and_total)

    def logits(self, params: Any, tokens: jax.Array | np.ndarray) -> jax.Array:
        """The model's output."""
        return nnx.merge(self._graph, params)(tokens)

    def accuracy(self, params: Any, batches: Iterable[Batch]) -> float:
        """The weighted share of the sentences whose class is predicted."""
        correct, total = np.sum([jax.device_get(self._score(params, batch)) for batch in batches], axis=0, dtype=float)
        return float(correct / total)

    def _initial_state(self, seed: jax.Array) -> TrainState:
        params = nnx.to_pure_dict(nnx.state(self._make_model(seed)))
        return TrainState(jnp.zeros((), jnp.int32), params, self._optimizer.init(params))

    def _correct_and_total(self, params: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
        is_correct = self.logits(params, batch.inputs).argmax(-1) == batch.targets
        return jnp.sum(is_correct * batch.weights), jnp.sum(batch.weights)

    def _loss(self, params: Any, batch: Batch) -> jax.Array:
        logits = self.logits(params, batch.inputs)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch.targets, logits.shape[-1])).mean()

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        loss, gradients = jax.value_and_grad(self._loss)(state.params, batch)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        return TrainState(state.step + 1, optax.apply_updates(state.params, updates), optimizer), loss


def shard(batch: Batch, mesh: Mesh) -> Batch:
    """Puts a global batch on the mesh. Every process passes the same one, and keeps its own devices' rows."""
    sharding = NamedSharding(mesh, _BY_SENTENCE)
    return Batch(*(jax.make_array_from_callback(array.shape, sharding, array.__getitem__) for array in batch))
