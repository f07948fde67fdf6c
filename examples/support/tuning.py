"""One fine-tuning run of a pretrained `Llama`: of every parameter, or of adapters."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

import pallas_te as te
from examples.data.tokens import Tokens
from examples.models import pretrained, pretrained_fp8
from examples.models.pretrained_config import Config
from examples.models.pretrained_files import Checkpoint, Weights
from examples.support import adapters, common, training
from pallas_te import layers


def make_trainer(
    config: Config, recipe: te.Recipe | None, optimizer: optax.GradientTransformation, mesh: Mesh
) -> training.Trainer:
    """The model and `optimizer` on `mesh`."""
    return training.Trainer(functools.partial(pretrained.Llama, config, recipe), optimizer, mesh)


def held_out_loss(config: Config, params: Any, recipe: te.Recipe | None, tokens: Tokens, mesh: Mesh) -> float:
    """The loss of `params`, in nats per token."""
    trainer = make_trainer(config, recipe, optax.identity(), mesh)
    return trainer.evaluate(trainer.initial_state(0, params).params, tokens.held_out_batches()).loss


@dataclasses.dataclass(frozen=True)
class Job:
    """What every run shares."""

    options: argparse.Namespace
    checkpoint: Checkpoint
    weights: Weights
    tokens: Tokens
    mesh: Mesh


class Tuned(NamedTuple):
    """The end of a run. `weights` gives the checkpoint's tensors, in float32."""

    model: pretrained.Llama
    losses: list[float]
    held_out: float
    weights: Callable[[], Weights]


def _steps(name: str, job: Job, step: Callable[..., tuple[Any, Any]], state: Any) -> tuple[Any, list[float]]:
    """The state after all steps, and the loss at each."""
    losses = []
    with common.progress_bar() as bar:
        task = bar.add_task(name, total=job.options.steps, status="compiling")
        for number in range(job.options.steps):
            state, loss = step(state, adapters.shard(job.tokens.training_batch(job.options.seed, number)))
            losses.append(float(loss))
            bar.update(task, advance=1, status=f"loss {losses[-1]:.3f}")
    if skipped := int(optax.tree.get(state, "total_notfinite")):
        print(f"{name}: {skipped} of {job.options.steps} steps had gradients that were not finite")
    return state, losses


def _optimizer(options: argparse.Namespace, recipe: te.Recipe | None) -> optax.GradientTransformation:
    """Decay would pull the weights towards zero, and not towards what they have learnt."""
    learning_rate = options.learning_rate or (1e-3 if options.lora else 1e-4)
    return training.make_optimizer(learning_rate, options.steps, recipe, weight_decay=0.0)


def train_whole(name: str, job: Job, recipe: te.Recipe | None) -> Tuned:
    """Every parameter, from float32 master weights."""
    config = job.checkpoint.config
    trainer = make_trainer(config, recipe, _optimizer(job.options, recipe), job.mesh)
    state = trainer.initial_state(job.options.seed, pretrained.from_weights(config, job.weights))
    state, losses = _steps(name, job, trainer.step, state)
    params = state.params
    held_out = trainer.evaluate(params, job.tokens.held_out_batches()).loss
    return Tuned(trainer.model(params), losses, held_out, lambda: pretrained.to_weights(config, jax.device_get(params)))


def load(job: Job, weights: Weights, recipe: te.Recipe | None) -> pretrained.Llama:
    """A quantized checkpoint brings its own recipe."""
    config = job.checkpoint.config
    if recipe and pretrained_fp8.is_quantized(weights):
        recipe = pretrained_fp8.recipe_for(config, weights)
    return adapters.load(config, weights, recipe)


def _mebibytes(tree: Any) -> float:
    """On a GPU, which holds two four-bit codes in a byte. `nbytes` counts a byte for each."""
    return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(tree)) / 8 / 2**20


def train_adapters(name: str, job: Job, recipe: te.Recipe | None) -> Tuned:
    """Only adapters, over weights that are frozen under a recipe, and otherwise bf16."""
    options, optimizer = job.options, _optimizer(job.options, None)
    model = layers.add_lora(load(job, job.weights, recipe), rank=options.lora, key=jax.random.key(options.seed))
    graph, (trained, streams, base) = nnx.graphdef(model), nnx.state(model, nnx.LoRAParam, nnx.RngState, ...)
    print(f"{name}: {_mebibytes(base):,.1f} MiB of fixed weights, and {_mebibytes(trained):,.1f} MiB of adapters")
    print(f"{name}: held-out loss as loaded {adapters.held_out_loss(model, job.tokens.held_out_batches()):.4f}")
    jitted = jax.jit(functools.partial(adapters.step, optimizer, graph))

    def step(state: Any, batch: training.Batch) -> tuple[Any, jax.Array]:
        number, trained, optimizer_state = state
        fixed = nnx.merge_state(base, training.rounding_streams(streams, number))
        trained, optimizer_state, loss = jitted(fixed, trained, optimizer_state, batch)
        return (number + 1, trained, optimizer_state), loss

    (_, trained, _), losses = _steps(name, job, step, (0, trained, optimizer.init(trained)))
    model = nnx.merge(graph, trained, streams, base)
    keep_codes = bool(recipe) and pretrained_fp8.is_quantized(job.weights) and options.format in pretrained_fp8.FORMATS
    merge = functools.partial(
        adapters.merged_weights, job.checkpoint.config, job.weights, model, options.lora, keep_codes
    )
    return Tuned(model, losses, adapters.held_out_loss(model, job.tokens.held_out_batches()), merge)
