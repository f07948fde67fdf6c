"""Training of an NNX model that maps inputs to logits, on an Explicit mesh."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, traverse_util
from jax.sharding import Mesh, NamedSharding

import pallas_te as te
from examples.support import layout


class Batch(NamedTuple):
    """Examples along the first axis. `weights` has the shape of `targets`, and is 0 for padding."""

    inputs: jax.Array | np.ndarray
    targets: jax.Array | np.ndarray
    weights: jax.Array | np.ndarray


@runtime_checkable
class HasOwnLoss(Protocol):
    """A model with too many classes to hold all its logits in training."""

    def loss(self, inputs: Any, targets: Any, weights: Any) -> jax.Array:
        """The weighted mean of the cross-entropy."""


class TrainState(NamedTuple):
    """All that changes during training, as a plain pytree of arrays.

    Under delayed scaling, `params` also holds the layers' scaling state, which moves by way of its gradient.
    """

    step: jax.Array
    params: Any
    optimizer: Any

    def skipped_steps(self) -> int:
        """How many steps had gradients that were not finite."""
        return int(optax.tree.get(self.optimizer, "total_notfinite"))


class Scores(NamedTuple):
    """The cross-entropy in nats, and the share of targets that have the largest logit."""

    loss: float
    accuracy: float


def make_optimizer(
    learning_rate: float, steps: int, recipe: te.Recipe | None, weight_decay: float = 0.1
) -> optax.GradientTransformation:
    """AdamW with clipping, which warms up over a tenth of `steps` and then decays along a cosine."""
    warmup = steps // 10
    schedule = optax.warmup_cosine_decay_schedule(learning_rate / (warmup + 1), learning_rate, warmup, steps)
    adamw = optax.adamw(
        schedule, b2=0.95, weight_decay=weight_decay, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    )
    # FP8 casts saturate, but pallas_te keeps an overflow visible in the gradients, so such a step can be skipped.
    optimizer = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), adamw), max_consecutive_errors=10)
    # The wrapper moves the amax histories, and keeps them from being clipped, decayed or given moments.
    return te.with_scaling_state(optimizer) if recipe and recipe.history else optimizer


def rounding_streams(like: Any, step: int | jax.Array) -> Any:
    """Keys for stochastic rounding, in place of a model's `nnx.RngState`. They follow from `step`, so none is saved."""
    leaves, structure = jax.tree.flatten(like)

    def fresh(index: int, leaf: Any) -> jax.Array:
        if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jnp.zeros(leaf.shape, leaf.dtype)  # How many keys a stream has given.
        return jax.random.split(jax.random.fold_in(jax.random.key(index), step), leaf.shape)

    return jax.tree.unflatten(structure, [fresh(index, leaf) for index, leaf in enumerate(leaves)])


class Trainer:
    """Pure functions over a `TrainState`.

    Batches are split over `layout.BATCH_AXES`. Each parameter, and its optimizer state, is split as its
    initializer is annotated, and every device has all the scaling state. On any mesh pallas_te takes a
    tensor's amax over all devices, so its scale is that of a single one.

    Attributes:
      step: `(state, batch) -> (state, loss)`, jitted. It consumes the state that it is given.
      abstract_state: The shapes, dtypes and shardings of a `TrainState`.
    """

    def __init__(
        self, make_model: Callable[[nnx.Rngs], nnx.Module], optimizer: optax.GradientTransformation, mesh: Mesh
    ) -> None:
        self._make_model, self._optimizer, self._mesh = make_model, optimizer, mesh
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            (self._graph, self._streams), state = jax.eval_shape(self._initialize, 0)
            self.batch_sharding = NamedSharding(mesh, layout.spec(layout.BATCH_AXES))
        self._shardings = jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), state)
        self.abstract_state = jax.tree.map(lambda x, s: x.update(sharding=s), state, self._shardings)
        self.step = jax.jit(self._on_mesh(self._step), donate_argnums=0, out_shardings=(self._shardings, None))
        self._evaluate = jax.jit(self._on_mesh(self._totals))

    def initial_state(self, seed: int | jax.Array, params: Any = None) -> TrainState:
        """The state before the first step, on the mesh. Its values do not depend on the mesh.

        `params`, nested dictionaries of arrays, replace those of the model's parameters that they name.
        """
        if params is not None:  # Otherwise each device would first get all of them.
            shardings = traverse_util.flatten_dict(self._shardings.params)
            given = traverse_util.flatten_dict(params)
            params = traverse_util.unflatten_dict(
                {path: jax.device_put(x, shardings[path]) for path, x in given.items()}
            )
        initialize = self._on_mesh(lambda seed, params: self._initialize(seed, params)[1])
        return jax.jit(initialize, out_shardings=self._shardings)(seed, params)

    def shard(self, batch: Batch) -> Batch:
        """Puts a batch on the devices."""
        return jax.device_put(batch, self.batch_sharding)

    def evaluate(self, params: Any, batches: Iterable[Batch]) -> Scores:
        """The averages over all the targets of all the batches."""
        totals = [jax.device_get(self._evaluate(params, self.shard(batch))) for batch in batches]
        loss, correct, weight = np.sum(totals, axis=0, dtype=np.float64)
        return Scores(float(loss / weight), float(correct / weight))

    def model(self, params: Any, step: int | jax.Array = 0) -> Any:
        """The module that has these parameters, and that step's keys."""
        return nnx.merge(self._graph, params, nnx.to_pure_dict(rounding_streams(self._streams, step)))

    def _on_mesh(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
                return function(*arguments)

        return on_mesh

    def _initialize(self, seed: jax.Array, given: Any = None) -> tuple[Any, TrainState]:
        model = self._make_model(nnx.Rngs(jax.random.key(seed)))
        graph, (streams, variables) = nnx.graphdef(model), nnx.state(model, nnx.RngState, ...)
        if given is not None:
            nnx.replace_by_pure_dict(variables, given)
        params = nnx.to_pure_dict(variables)
        return (graph, streams), TrainState(jnp.zeros((), jnp.int32), params, self._optimizer.init(params))

    def _totals(self, params: Any, batch: Batch, step: int | jax.Array = 0) -> tuple[jax.Array, jax.Array, jax.Array]:
        logits = self.model(params, step)(batch.inputs)
        # The model may split more than the batch, such as the sequence.
        targets, weights = jax.reshard((batch.targets, batch.weights), jax.P(*jax.typeof(logits).sharding.spec[:-1]))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return jnp.sum(losses * weights), jnp.sum((logits.argmax(-1) == targets) * weights), jnp.sum(weights)

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        def mean_loss(params: Any) -> jax.Array:
            if isinstance(model := self.model(params, state.step), HasOwnLoss):
                return model.loss(*batch)
            loss, _, weight = self._totals(params, batch, state.step)
            return loss / weight

        loss, gradients = jax.value_and_grad(mean_loss)(state.params)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        return TrainState(state.step + 1, optax.apply_updates(state.params, updates), optimizer), loss
