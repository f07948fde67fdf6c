"""Delayed scaling's state for one product: how it is stored, read, reported to and moved on.

A layer reports the amaxes that it saw as the *gradient* of its state. Callers add and average
gradients, across uses, microbatches and devices, so an amax is reported in a code from which any
positive weighted sum still gives the maximum. Optimizers apply updates by addition, so the
history moves between two banks, which makes `old + (new - old)` exact.

Stored format: float32 `(3, 2 * (1 + steps) + 3072)`, a row each for x, the kernel and y's gradient.
A row is two banks and an inbox. A bank is a flag and then the amaxes, newest first. The live bank
has flag 1, the other bank is zeros, and so is the inbox: only its gradient is ever used. Anything
else, such as all zeros or what an optimizer or an average of checkpoints leaves, is an empty history.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.scaling import magnitude_bits

NAME = "scaling_state"  # How the name of every such array ends.
TENSORS = 3

# An amax's top 10 bits choose a bin. The bin gets a weight, and the weight times each of two digits that
# hold the other 21 bits: short enough to come back exactly from a rounded sum.
_BINS, _HIGH, _LOW = 1024, 1024, 2048
INBOX = 3 * _BINS
# Weights double with the amax's next 6 bits, so that in a shared bin the largest amax dominates. They
# are small enough to vanish from a gradient norm, and large enough to survive loss scaling.
_WEIGHTS, _LEAST_WEIGHT_EXPONENT = 64, -100


def initial(steps: int) -> jax.Array:
    """An empty history with room for `steps` steps."""
    return jnp.zeros((TENSORS, 2 * (1 + steps) + INBOX), jnp.float32)


def length(name: str, state: jax.Array) -> int:
    """How many steps a state, or a stack of them, has room for. Raises if array `name` is not one."""
    if state.dtype != jnp.float32:
        raise TypeError(f"{name} must stay float32, got {state.dtype}. Leave it out when you convert the parameters.")
    room = state.shape[-1] - INBOX if state.shape[-2:-1] == (TENSORS,) else 0
    if room < 4 or room % 2:
        raise ValueError(f"{name} has shape {state.shape}, so it is not the state of delayed scaling.")
    return room // 2 - 1


def inbox(state: jax.Array) -> jax.Array:
    """The part whose gradient carries the amaxes."""
    return state[..., -INBOX:]


def _banks(state: jax.Array) -> list[jax.Array]:
    return jnp.split(state[..., :-INBOX], 2, axis=-1)


def read(state: jax.Array) -> jax.Array:
    """The amaxes, `(..., 3, steps)`, newest first. Steps not yet taken are zeros."""
    first, second = _banks(state)
    flags = first[..., :1], second[..., :1]
    is_intact = (jnp.maximum(*flags) == 1) & (jnp.minimum(*flags) == 0) & (inbox(state) == 0).all(-1, keepdims=True)
    return jnp.where(is_intact, (first + second)[..., 1:], 0.0)


def expected_amax(amaxes: jax.Array, quantizer: Quantizer) -> jax.Array:
    """What to scale for, given one tensor's history. Zero means that it has nothing to go by."""
    amax = amaxes.max() if quantizer.algorithm == "max" else amaxes[0]
    return jnp.minimum(amax * 2.0**quantizer.margin, jnp.finfo(jnp.float32).max)


def encode(amaxes: jax.Array) -> jax.Array:
    """The gradient of the inbox that reports these amaxes, `(3,)`."""
    bits = magnitude_bits(amaxes).astype(jnp.int32)[:, None]
    high, low = bits // _LOW % _HIGH, bits % _LOW
    exponent = high // (_HIGH // _WEIGHTS) + _LEAST_WEIGHT_EXPONENT
    weight = lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
    weight = jnp.where(jnp.arange(_BINS) == bits // (_HIGH * _LOW), weight, 0.0)
    return jnp.concatenate([weight, weight * high, weight * low], -1)


def decode(gradient: jax.Array) -> jax.Array:
    """The largest amax in a weighted sum of reports, `(..., 3)`: zero for none, and not finite if any was not.

    It is exact unless another lies within 25% of it. A few dozen within 5% make it up to about 1% low.
    """
    weights, *digits = jnp.split(inbox(gradient), 3, axis=-1)
    bins = jnp.arange(_BINS, dtype=jnp.int32)
    top = jnp.where(weights != 0, bins, 0).max(-1)

    def at_top(x: jax.Array) -> jax.Array:
        return jnp.where(bins == top[..., None], x, 0.0).sum(-1)

    weight = at_top(weights)
    high, low = (jnp.round(at_top(digit) / weight).astype(jnp.int32) for digit in digits)
    bits = (top * _HIGH + high.clip(0, _HIGH - 1)) * _LOW + low.clip(0, _LOW - 1)
    amax = lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.where(jnp.isfinite(inbox(gradient)).all(-1), jnp.where(weight != 0, amax, 0.0), jnp.nan)


def pushed(state: jax.Array, amaxes: jax.Array) -> jax.Array:
    """The state one step later."""
    bank = jnp.concatenate([jnp.ones_like(amaxes)[..., None], amaxes[..., None], read(state)[..., :-1]], -1)
    to_first = state[..., :1] == 0
    return jnp.concatenate([jnp.where(to_first, bank, 0.0), jnp.where(to_first, 0.0, bank), 0 * inbox(state)], -1)
