"""Greedy generation with a pretrained `Llama` and its key-value cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from examples.models import pretrained
from examples.support import layout
from pallas_te.layers.nnx import KVCache


def continue_prompt(model: pretrained.Llama, prompt: np.ndarray, count: int) -> np.ndarray:
    """The `count` likeliest next tokens, one after another, on the mesh in force."""
    copies = np.tile(prompt, (layout.batch_devices(), 1))  # The batch has to split over its axes.
    return np.asarray(_generate(model, jax.device_put(copies, layout.spec(layout.BATCH_AXES)), count))[:, 0]


@functools.partial(jax.jit, static_argnums=2)
def _generate(model: pretrained.Llama, prompts: jax.Array, count: int) -> jax.Array:
    def next_token(tokens: jax.Array, cache: KVCache) -> tuple[jax.Array, KVCache]:
        logits, cache = model.decode(tokens, cache)
        return jnp.argmax(logits, -1), cache

    def step(carry: tuple[jax.Array, KVCache], _: None) -> tuple[tuple[jax.Array, KVCache], jax.Array]:
        token, cache = carry
        return next_token(token[:, None], cache), token

    batch, length = prompts.shape
    _, tokens = jax.lax.scan(step, next_token(prompts, model.empty_cache(batch, length + count)), length=count)
    return tokens
