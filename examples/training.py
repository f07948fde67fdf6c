"""Data-parallel training of an NNX model that maps inputs to logits."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from examples.common import DATA_AXIS


class Batch(NamedTuple):
    """Examples along the first axis. `weights` has the shape of `targets`, and is 0 for padding."""

    inputs: jax.Array | np.ndarray
    targets: jax.Array | np.ndarray
    weights: jax.Array | np.ndarray


class TrainState(NamedTuple):
    """All that changes during training, as a plain pytree of arrays."""

    step: jax.Array
    params: Any
    optimizer: Any


def make_optimizer(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """AdamW with clipping, which warms up over a tenth of `steps` and then decays along a cosine."""
    warmup = steps // 10
    schedule = optax.warmup_cosine_decay_schedule(learning_rate / (warmup + 1), learning_rate, warmup, steps)
    adamw = optax.adamw(
        schedule, b2=0.95, weight_decay=0.1, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    )
    # FP8 casts saturate, but pallas_te keeps an overflow visible in the gradients, so such a step can be skipped.
    return optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), adamw), max_consecutive_errors=10)


class Trainer:
    """Pure functions over a `TrainState`. Parameters are replicated, and batches split over the mesh.

    Attributes:
      step: `(state, batch) -> (state, loss)`, jitted. It consumes the state that it is given.
    """

    def __init__(
        self, make_model: Callable[[nnx.Rngs], nnx.Module], optimizer: optax.GradientTransformation, mesh: Mesh
    ) -> None:
        self._make_model, self._optimizer, self._mesh = make_model, optimizer, mesh
        self._graph = nnx.graphdef(nnx.eval_shape(lambda: make_model(nnx.Rngs(0))))
        self.step = jax.jit(self._on_each_device(self._step), donate_argnums=0)
        self._evaluate = jax.jit(self._on_each_device(self._totals))

    def initial_state(self, seed: int | jax.Array) -> TrainState:
        """The state before the first step, on the mesh."""

        def initialize(seed: jax.Array) -> TrainState:
            params = nnx.to_pure_dict(nnx.state(self._make_model(nnx.Rngs(jax.random.key(seed)))))
            return TrainState(jnp.zeros((), jnp.int32), params, self._optimizer.init(params))

        return jax.jit(initialize, out_shardings=NamedSharding(self._mesh, jax.P()))(seed)

    def shard(self, batch: Batch) -> Batch:
        """Puts a batch on the devices."""
        return jax.device_put(batch, NamedSharding(self._mesh, jax.P(DATA_AXIS)))

    def mean_loss(self, params: Any, batches: Iterable[Batch]) -> float:
        """The cross-entropy in nats, averaged over all the targets of all the batches."""
        totals = [jax.device_get(self._evaluate(params, self.shard(batch))) for batch in batches]
        loss, weight = np.sum(totals, axis=0, dtype=np.float64)
        return float(loss / weight)

    def _on_each_device(self, function: Callable[[Any, Batch], Any]) -> Callable[[Any, Batch], Any]:
        # In here pallas_te takes each amax over all devices, so the scales are those of a single one.
        return jax.shard_map(function, mesh=self._mesh, in_specs=(jax.P(), jax.P(DATA_AXIS)), out_specs=jax.P())

    def _totals(self, params: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
        logits = nnx.merge(self._graph, params)(batch.inputs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return jax.lax.psum((jnp.sum(losses * batch.weights), jnp.sum(batch.weights)), DATA_AXIS)

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        # The gradient of a replicated parameter comes out already summed over the devices.
        loss, gradients = jax.value_and_grad(lambda params: jnp.divide(*self._totals(params, batch)))(state.params)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        return TrainState(state.step + 1, optax.apply_updates(state.params, updates), optimizer), loss
