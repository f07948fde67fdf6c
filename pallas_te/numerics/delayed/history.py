"""Delayed scaling's state for one product: how it is stored, read, reported to and moved on.

A layer reports the amaxes that it saw as the gradient of its state's *amax sink*, in the code of `reports`. Optimizers
apply updates by addition, so the history moves between two banks, which makes `old + (new - old)` exact.

Stored format: float32 `(3, 2 * (1 + steps) + 3072)`, a row each for x, the kernel and y's gradient.
A row is two banks and the sink. A bank is a flag and then the amaxes, newest first. The live bank
has flag 1, the other bank is zeros, and so is the sink: only its gradient is ever used. Anything
else, such as all zeros or what an optimizer or an average of checkpoints leaves, is an empty history.
"""

import jax
import jax.numpy as jnp

from pallas_te.numerics.delayed import reports
from pallas_te.numerics.recipe import Quantizer

NAME = "scaling_state"  # How the name of every such array ends.
TENSORS = 3
INPUT, WEIGHT, GRADIENT = range(TENSORS)  # The rows of a state.
SINK_SIZE = reports.SIZE


def shape(steps: int, stack: tuple[int, ...] = ()) -> tuple[int, ...]:
    """That of a history with room for `steps` steps, or of a `stack` of those."""
    return *stack, TENSORS, 2 * (1 + steps) + SINK_SIZE


def initial(steps: int, stack: tuple[int, ...] = ()) -> jax.Array:
    """Empty histories."""
    return jnp.zeros(shape(steps, stack), jnp.float32)


def length(name: str, state: jax.Array) -> int:
    """How many steps a state, or a stack of them, has room for. Raises if array `name` is not one."""
    if state.dtype != jnp.float32:
        raise TypeError(f"{name} must stay float32, got {state.dtype}. Leave it out when you convert the parameters.")
    room = state.shape[-1] - SINK_SIZE if state.shape[-2:-1] == (TENSORS,) else 0
    if room < 4 or room % 2:
        raise ValueError(f"{name} has shape {state.shape}, so it is not the state of delayed scaling.")
    return room // 2 - 1


def amax_sink(state: jax.Array) -> jax.Array:
    """The part whose gradient carries the amaxes."""
    return state[..., -SINK_SIZE:]


def _banks(state: jax.Array) -> list[jax.Array]:
    return jnp.split(state[..., :-SINK_SIZE], 2, axis=-1)


def read(state: jax.Array) -> jax.Array:
    """The amaxes, `(..., 3, steps)`, newest first. Steps not yet taken are zeros."""
    first, second = _banks(state)
    flags = first[..., :1], second[..., :1]
    is_intact = (jnp.maximum(*flags) == 1) & (jnp.minimum(*flags) == 0) & (amax_sink(state) == 0).all(-1, keepdims=True)
    return jnp.where(is_intact, (first + second)[..., 1:], 0.0)


def expected_amax(amaxes: jax.Array, quantizer: Quantizer) -> jax.Array:
    """What to scale for, given one tensor's history. Zero means that it has nothing to go by."""
    amax = amaxes.max() if quantizer.algorithm == "max" else amaxes[0]
    return jnp.minimum(amax * 2.0**quantizer.margin, jnp.finfo(jnp.float32).max)


def pushed(state: jax.Array, amaxes: jax.Array) -> jax.Array:
    """The state one step later. A tensor whose amax is zero, as when its layer did not run, keeps its history."""
    bank = jnp.concatenate([jnp.ones_like(amaxes)[..., None], amaxes[..., None], read(state)[..., :-1]], -1)
    to_first = state[..., :1] == 0
    moved = jnp.concatenate([jnp.where(to_first, bank, 0.0), jnp.where(to_first, 0.0, bank), 0 * amax_sink(state)], -1)
    return jnp.where(amaxes[..., None] == 0, state, moved)
