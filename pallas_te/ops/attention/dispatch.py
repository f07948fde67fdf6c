"""Chooses what computes attention, and gives it a gradient that saves no scores."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Final, Literal

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_te._modes import default_modes
from pallas_te.kernels import devices
from pallas_te.ops import checkpoint, first_order
from pallas_te.ops.attention import cudnn, partitioned, xla
from pallas_te.ops.attention.masks import Block, Gradients, Masks, Pattern
from pallas_te.sharding import axes as mesh_axes

type Implementation = Literal["auto", "cudnn", "blockwise", "xla"]
IMPLEMENTATIONS: Final = ("auto", "cudnn", "blockwise", "xla")
_PASSES: dict[str, tuple[Callable[..., Any], Callable[..., Gradients]]] = {
    "cudnn": (partitioned.forward, partitioned.backward),
    "blockwise": (xla.forward, xla.backward),
}


def attend(
    implementation: Implementation, pattern: Pattern, q: jax.Array, k: jax.Array, v: jax.Array, masks: Masks
) -> jax.Array:
    """Maps q (batch, queries, heads, head_dim), and k and v (batch, keys, kv_heads, head_dim), to q's shape.

    No Explicit mesh axis may split the operands. A query that sees no key gets zeros.
    """
    if pattern.window is not None and pattern.window >= max(q.shape[1], k.shape[1]):
        pattern = dataclasses.replace(pattern, window=None)
    if implementation == "auto":
        implementation = _best(pattern, Block(q, k, v, masks))
    return _attend(implementation, pattern, q, k, v, masks)


def _best(pattern: Pattern, operands: Block) -> Implementation:
    device = devices.device(mesh_axes.mesh_of(operands.q))
    if not device.is_gpu:
        return "blockwise"
    if reason := cudnn.obstacle(device, pattern, operands):
        _warn_of_blocks(reason)
        return "blockwise"
    return "cudnn"


@functools.cache
def _warn_of_blocks(reason: str) -> None:
    warnings.warn(
        f"Attention runs on XLA in blocks of queries, which is slower than cuDNN. cuDNN cannot take it: {reason}. "
        "Choose that with AttentionConfig(implementation='blockwise') to silence this warning.",
        stacklevel=2,
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
@default_modes()
def _attend(implementation: Implementation, pattern: Pattern, *operands: Any) -> jax.Array:
    if implementation == "xla":
        return checkpoint_name(xla.whole(pattern, Block(*operands)), checkpoint.ATTENTION)
    # Mark every operand as varying over the same mesh axes. JAX transposes that cast into a `psum`, which
    # sums the gradient of a bias that the shards of a `shard_map` share.
    return _differentiable(implementation, pattern, *mesh_axes.vary(operands, mesh_axes.varying(operands)))


@default_modes()
def _forward(implementation: Implementation, pattern: Pattern, *operands: Any) -> tuple[jax.Array, Any]:
    forward, _ = _PASSES[implementation]
    witness, operands = first_order.witness(operands), lax.stop_gradient(operands)
    y, statistics = forward(pattern, Block(*operands))
    y, statistics = jax.tree.map(lambda x: checkpoint_name(x, checkpoint.ATTENTION), (y, statistics))
    saved = None if statistics is None else (y, statistics)  # Only cuDNN's backward pass reads the result.
    return first_order.guarded(y, witness), (operands, saved, witness)


@default_modes()
def _backward(implementation: Implementation, pattern: Pattern, residuals: Any, dy: jax.Array) -> tuple[Any, ...]:
    _, backward = _PASSES[implementation]
    operands, saved, witness = residuals
    gradients = backward(pattern, Block(*operands), saved, lax.stop_gradient(dy))
    dq, dk, dv, dbias = first_order.guarded(gradients, (witness, dy))
    return dq, dk, dv, Masks(bias=dbias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(
    implementation: Implementation, pattern: Pattern, q: Any, k: Any, v: Any, masks: Masks
) -> jax.Array:
    return _forward(implementation, pattern, q, k, v, masks)[0]


_differentiable.defvjp(_forward, _backward)
