"""Trains a byte-level transformer made of Equinox's own modules twice, with and without `te.convert_function`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, it has this folder on the path instead of the one that holds it.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import pallas_te as te
from examples.data import text
from examples.support import common, layout, training
from pallas_te.layers import conversion_table

LAYERS, WIDTH, HEADS, MLP_WIDTH, BYTES = 2, 128, 2, 512, 256
BATCH_SIZE, LENGTH, LEARNING_RATE = 16, 64, 3e-3


class Block(eqx.Module):
    """For one sequence, as Equinox's modules are for one token or one sequence. It knows nothing of FP8."""

    attention_norm: eqx.nn.RMSNorm
    attention: eqx.nn.MultiheadAttention
    rotary: eqx.nn.RotaryPositionalEmbedding
    mlp_norm: eqx.nn.RMSNorm
    mlp: eqx.nn.MLP

    def __init__(self, key: jax.Array) -> None:
        attention_key, mlp_key = jax.random.split(key)
        self.attention_norm = eqx.nn.RMSNorm(WIDTH, use_bias=False)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=attention_key)
        self.rotary = eqx.nn.RotaryPositionalEmbedding(WIDTH // HEADS)
        self.mlp_norm = eqx.nn.RMSNorm(WIDTH, use_bias=False)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, MLP_WIDTH, depth=1, activation=jax.nn.gelu, key=mlp_key)

    def __call__(self, x: jax.Array) -> jax.Array:
        def rotate_heads(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            rotate = jax.vmap(self.rotary, 1, 1)
            return rotate(q), rotate(k), v

        normalized, causal = jax.vmap(self.attention_norm)(x), jnp.tri(len(x), dtype=bool)
        x += self.attention(normalized, normalized, normalized, causal, process_heads=rotate_heads)
        return x + jax.vmap(self.mlp)(jax.vmap(self.mlp_norm)(x))


class Transformer(eqx.Module):
    """From one sequence of bytes to the logits of each next byte."""

    embedding: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.RMSNorm
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        embedding_key, head_key, *block_keys = jax.random.split(key, 2 + LAYERS)
        self.embedding = eqx.nn.Embedding(BYTES, WIDTH, key=embedding_key)
        self.blocks = list(map(Block, block_keys))
        self.norm = eqx.nn.RMSNorm(WIDTH, use_bias=False)
        self.head = eqx.nn.Linear(WIDTH, BYTES, use_bias=False, key=head_key)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = jax.vmap(self.embedding)(tokens)
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def total_loss(model: Transformer, batch: training.Batch) -> jax.Array:
    """The weighted sum of the cross-entropy, computed in bf16 from float32 parameters."""
    model = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if eqx.is_inexact_array(x) else x, model)
    logits = jax.vmap(model)(batch.inputs).astype(jnp.float32)
    return jnp.sum(optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets) * batch.weights)


def train(
    name: str, recipe: te.Recipe | None, corpus: text.Corpus, mesh: Mesh, steps: int, seed: int
) -> tuple[list[float], float]:
    """The training loss at each step, and the held-out loss at the end, in nats per byte."""
    loss = te.convert_function(total_loss, recipe, rules={"head": None})
    model, example = Transformer(jax.random.key(seed)), corpus.training_batch(seed, 0)
    if recipe:
        print(conversion_table(loss, model, example))
    trained = model, loss.init_scaling_state(model, example)  # The state is empty, unless the recipe is delayed.
    optimizer = training.make_optimizer(LEARNING_RATE, steps, recipe)
    optimizer_state = optimizer.init(eqx.filter(trained, eqx.is_array))

    @eqx.filter_jit
    def total(trained: Any, batch: training.Batch, key: jax.Array | None = None) -> jax.Array:
        model, scaling_state = trained
        return loss(model, batch, scaling_state=scaling_state, rounding_key=key)

    @eqx.filter_jit
    def step(trained: Any, optimizer_state: Any, batch: training.Batch, key: jax.Array) -> tuple[Any, Any, jax.Array]:
        def mean_loss(trained: Any) -> jax.Array:
            return total(trained, batch, key) / batch.weights.sum()

        mean, gradients = eqx.filter_value_and_grad(mean_loss)(trained)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, eqx.filter(trained, eqx.is_array))
        return eqx.apply_updates(trained, updates), optimizer_state, mean

    losses, by_device = [], jax.NamedSharding(mesh, jax.P(common.DATA_AXIS))
    with jax.set_mesh(mesh), common.progress_bar() as bar:
        trained, optimizer_state = eqx.filter_shard((trained, optimizer_state), jax.NamedSharding(mesh, jax.P()))
        task = bar.add_task(name, total=steps, status="compiling")
        for number in range(steps):
            batch = jax.device_put(corpus.training_batch(seed, number), by_device)
            key = jax.random.fold_in(jax.random.key(seed), number)  # For a recipe that rounds stochastically.
            trained, optimizer_state, mean = step(trained, optimizer_state, batch, key)
            losses.append(float(mean))
            bar.update(task, advance=1, status=f"loss {losses[-1]:.3f}")
        totals = [total(trained, jax.device_put(batch, by_device)) for batch in corpus.held_out_batches()]
    return losses, float(np.sum(totals, dtype=np.float64)) / (len(corpus.held_out) - 1)


def _run(options: argparse.Namespace) -> None:
    explicit = common.make_mesh(options.backend, options.devices)
    mesh = Mesh(explicit.devices, explicit.axis_names)  # Equinox's lookup has no `out_sharding`, so its axes are Auto.
    layout.check_divides(mesh.shape, (common.DATA_AXIS,), "the batch size", BATCH_SIZE)
    if options.backend == "interpret" and options.devices > 1:
        raise common.UsageError("--backend interpret runs this example on one device only")
    corpus, path = text.Corpus.split(text.read(options.text), BATCH_SIZE, LENGTH), common.curves_path(options.plot)
    print(f"Back end: {common.describe_backend(options.backend, mesh)}")
    print(f"Runs: {common.describe_runs(options)}", flush=True)
    curves, held_out = {}, {}
    with te.backend(options.backend):
        for name, recipe in common.runs(options).items():
            curves[name], held_out[name] = train(name, recipe, corpus, mesh, options.steps, options.seed)
    summary = f"Held-out loss: {', '.join(f'{name} {loss:.4f}' for name, loss in held_out.items())} nats per byte"
    if not options.only:
        summary += f", ratio {held_out[common.quantized_run(options)] / held_out['bf16']:.4f}"
    print(summary)
    common.save_curves(path, curves, summary)
    print(f"Saved the loss curves to {path}")


def main(arguments: Sequence[str] | None = None) -> None:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=common.user_path, help="the file to learn (default: as in train_lm)")
    parser.add_argument("--steps", type=common.integer_from(1), default=600, help="default: %(default)s")
    common.add_options(parser, plot="train_equinox.png")
    try:
        _run(parser.parse_args(arguments))
    except common.UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
