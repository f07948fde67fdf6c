"""The fused loss on this device's shards, with a gradient that the forward pass has already computed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from pallas_te._modes import default_modes
from pallas_te._reverse_mode import WEIGHT, selective_vjp
from pallas_te.ops import first_order
from pallas_te.ops.loss import chunks
from pallas_te.ops.loss.chunks import Head
from pallas_te.ops.loss.softmax import CrossEntropy
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import collectives


def own_classes(count: int, axes: mesh_axes.Axes) -> jax.Array:
    """The numbers of this device's `count` classes, in a vocabulary that the manual `axes` split."""
    return jnp.arange(count) + (lax.axis_index(axes) * count if axes else 0)


@default_modes()
def weighted_losses(
    loss: CrossEntropy,
    is_summed: bool,
    x: jax.Array,
    weight: jax.Array,
    weight_sink: jax.Array,
    labels: jax.Array,
    coefficients: jax.Array,
) -> jax.Array:
    """Each token's loss times its coefficient, or the sum of those over this device's tokens.

    `weight` is in x's dtype, and its gradient goes to `weight_sink`, which is never read.
    """
    head = Head(x, weight, own_classes(weight.shape[1], loss.axes), labels, coefficients)
    sinks = x, {WEIGHT: weight_sink}, coefficients
    # The gradient of an operand is summed over the axes that this adds.
    head, sinks = mesh_axes.vary((lax.stop_gradient(head), sinks), mesh_axes.varying((head, sinks)))
    options = loss, is_summed
    share, _ = selective_vjp(functools.partial(_inference, *options), functools.partial(_training, *options))(
        head, sinks
    )
    # Left to JAX, this sum's gradient follows the convention of the caller's `check_vma`.
    return collectives.total(share, loss.axes)


def _on_first_device(x: jax.Array, axes: mesh_axes.Axes) -> jax.Array:
    """This device's share of a value that all devices along `axes` have."""
    return jnp.where(lax.axis_index(axes) == 0, x, 0) if axes else x


def _share(loss: CrossEntropy, is_summed: bool, head: Head, losses: jax.Array) -> jax.Array:
    weighted = _on_first_device(losses * head.cotangents, loss.axes)
    return weighted.sum() if is_summed else weighted


@default_modes()
def _inference(loss: CrossEntropy, is_summed: bool, head: Head, sinks: Any) -> tuple[jax.Array, None]:
    return _share(loss, is_summed, head, chunks.run(loss, head).losses), None


@default_modes()
def _training(
    loss: CrossEntropy, is_summed: bool, wanted: Any, head: Head, sinks: Any
) -> tuple[jax.Array, None, Partial]:
    """A sum's cotangent is a scalar, which can be applied afterwards. Otherwise the logits are computed again."""
    (_, (wants_dx, wants_dw, _)), (_, weight_sink, _) = wanted, sinks
    dw_dtype = weight_sink[WEIGHT].dtype if wants_dw[WEIGHT] else None
    # In float16, gradients that are computed without the loss scale underflow.
    is_early = is_summed and head.x.dtype != jnp.float16
    results = chunks.run(loss, head, wants_dx, dw_dtype) if is_early else chunks.run(loss, head)
    witness = first_order.witness(sinks)

    @default_modes()
    def pullback(results: chunks.Results, head: Head | None, witness: jax.Array, given: jax.Array) -> Any:
        cotangent = lax.stop_gradient(given)
        if head is None:
            dx, dw = jax.tree.map(lambda x: (x * cotangent).astype(x.dtype), (results.dx, results.dw))
        else:
            _, dx, dw = chunks.run(loss, head._replace(cotangents=head.cotangents * cotangent), wants_dx, dw_dtype)
        dcoefficients = _on_first_device(results.losses * cotangent, loss.axes)
        return None, first_order.guarded((dx, {WEIGHT: dw}, dcoefficients), (witness, given))

    share = first_order.guarded(_share(loss, is_summed, head, results.losses), witness)
    return share, None, Partial(pullback, results, None if is_early else head, witness)
