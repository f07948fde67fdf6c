"""Cross-entropy and its gradient, in float32, on one device's part of the logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.sharding import collectives
from pallas_te.sharding.axes import Axes


class CrossEntropy(NamedTuple):
    """A loss over logits `(..., classes)`, whose classes `axes` split.

    Its methods take `is_label`, a mask like the logits that is true at each token's label.
    """

    z_loss: float
    soft_cap: float | None
    axes: Axes = ()

    def losses(self, logits: jax.Array, is_label: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's loss, and the log of its softmax's denominator."""
        scores = self._capped(logits)
        largest = lax.stop_gradient(scores).max(-1)
        if self.axes:
            largest = lax.pmax(largest, self.axes)  # This may drop a NaN, but the sum below does not.
        shifted = scores - largest[..., None]
        # Not `where`: XLA would hoist its zeros out of the loop over chunks, as an array the size of the logits.
        sums = jnp.exp(shifted).sum(-1), (shifted * is_label).sum(-1)
        denominator, of_label = collectives.total(sums, self.axes)
        log_z = largest + jnp.log(denominator)
        losses = jnp.log(denominator) - of_label
        return losses + self.z_loss * jnp.square(log_z) if self.z_loss else losses, log_z

    def gradient(self, logits: jax.Array, is_label: jax.Array, log_z: jax.Array, cotangents: jax.Array) -> jax.Array:
        """The gradient of the logits, in their dtype, given the cotangent of each token's loss."""
        scores = self._capped(logits)
        probabilities = jnp.exp(scores - log_z[..., None])
        if self.z_loss:
            probabilities *= 1 + 2 * self.z_loss * log_z[..., None]
        gradient = (probabilities - is_label) * cotangents[..., None]
        if self.soft_cap is not None:
            gradient *= 1 - jnp.square(scores / self.soft_cap)
        return gradient.astype(logits.dtype)

    def _capped(self, logits: jax.Array) -> jax.Array:
        logits = logits.astype(jnp.float32)
        if self.soft_cap is None:
            return logits
        return self.soft_cap * jnp.tanh(logits / self.soft_cap) + 0 * logits  # The cap must not hide an overflow.
