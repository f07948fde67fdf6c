"""The head's three GEMMs and its loss in one go, on a chunk of tokens at a time, so that few logits exist at once."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_te.kernels.memory import round_up
from pallas_te.kernels.target import Target
from pallas_te.ops.loss.softmax import CrossEntropy
from pallas_te.sharding import auto, collectives
from pallas_te.sharding import axes as mesh_axes

# A chunk's logits take at most this much, and so does their gradient. Each further chunk reads the weight twice, and
# reads and writes its gradient. With Llama 3's vocabulary that is a tenth of the time of 4,096 tokens' GEMMs.
LOGITS_BYTES = 2**30
_ROW_TILE = 128


class Head(NamedTuple):
    """The arrays of one call.

    Attributes:
      x: `(*tokens, hidden)`.
      weight: `(hidden, classes)`, in x's dtype.
      classes: The number of each of the weight's columns in the whole vocabulary.
      labels: `tokens`.
      cotangents: `tokens`: what each token's loss is multiplied by, for the gradients.
    """

    x: Any
    weight: Any
    classes: Any
    labels: Any
    cotangents: Any


class Results(NamedTuple):
    """Each token's loss, and the gradients that were asked for."""

    losses: Any
    dx: Any = None
    dw: Any = None


def run(loss: CrossEntropy, head: Head, wants_dx: bool = False, dw_dtype: DTypeLike | None = None) -> Results:
    """Over Auto axes each device chunks its own tokens, and the gradients are summed once, at the end.

    Over the manual `loss.axes`, dx is left as a partial sum.
    """
    if loss.axes:  # `auto.call` could not reach those, so any Auto axes are left to XLA.
        return _on_one_device(loss, head, wants_dx, dw_dtype)
    token_names = auto.names("t", head.labels.ndim)
    tokens = " ".join(token_names)

    def on_shards(split: auto.Split, head: Head) -> Results:
        class_axes = split.axes(["v"])
        losses, dx, dw = _on_one_device(loss._replace(axes=class_axes), head, wants_dx, dw_dtype)
        return Results(losses, collectives.total(dx, class_axes), collectives.total(dw, split.axes(token_names)))

    operand_dims = Head(f"{tokens} h", "h v", "v", tokens, tokens)
    result_dims = Results(tokens, f"{tokens} h" if wants_dx else None, None if dw_dtype is None else "h v")
    return auto.call(Target("xla"), on_shards, (head,), (operand_dims,), result_dims, whole=("h",))


def _on_one_device(loss: CrossEntropy, head: Head, wants_dx: bool, dw_dtype: DTypeLike | None) -> Results:
    (hidden, classes), count = head.weight.shape, head.labels.size
    flat = head._replace(
        x=head.x.reshape(count, hidden), labels=head.labels.ravel(), cotangents=head.cotangents.ravel()
    )
    chunks = math.ceil(count / max(LOGITS_BYTES // (classes * head.x.dtype.itemsize), 1))
    if chunks <= 1:
        losses, dx, dw = _chunk(loss, flat, wants_dx, dw_dtype)
    else:
        losses, dx, dw = _in_chunks(loss, flat, chunks, wants_dx, dw_dtype is not None)
    return Results(
        losses.reshape(head.labels.shape),
        None if dx is None else dx.reshape(head.x.shape),
        None if dw is None else dw.astype(dw_dtype),
    )


def _chunk(loss: CrossEntropy, head: Head, wants_dx: bool, dw_dtype: DTypeLike | None) -> Results:
    logits, is_label = head.x @ head.weight, head.labels[:, None] == head.classes
    losses, log_z = loss.losses(logits, is_label)
    # Without the barrier, XLA computes this inside both GEMMs, which then cannot use cuBLAS.
    dlogits = lax.optimization_barrier(loss.gradient(logits, is_label, log_z, head.cotangents))
    dx = jnp.einsum("tv,hv->th", dlogits, head.weight) if wants_dx else None
    dw = None if dw_dtype is None else jnp.einsum("th,tv->hv", head.x, dlogits, preferred_element_type=dw_dtype)
    return Results(losses, dx, dw)


def _in_chunks(loss: CrossEntropy, head: Head, chunks: int, wants_dx: bool, wants_dw: bool) -> Results:
    """Padding would copy x, so the last chunk overlaps the one before it, and gives the shared tokens no weight."""
    count = len(head.labels)
    size = math.ceil(count / chunks)
    if size > _ROW_TILE:
        size = min(round_up(size, _ROW_TILE), count)
    chunks = math.ceil(count / size)

    def add_chunk(index: jax.Array, totals: Results) -> Results:
        first_own = (chunks - 1 - index) * size  # Backwards, so that the shared tokens' results are overwritten.
        start = jnp.minimum(first_own, count - size)
        x, labels, cotangents = (
            lax.dynamic_slice_in_dim(y, start, size) for y in (head.x, head.labels, head.cotangents)
        )
        cotangents = jnp.where(start + jnp.arange(size) >= first_own, cotangents, 0)
        chunk = head._replace(x=x, labels=labels, cotangents=cotangents)
        losses, dx, dw = _chunk(loss, chunk, wants_dx, jnp.float32 if wants_dw else None)
        return Results(
            lax.dynamic_update_slice_in_dim(totals.losses, mesh_axes.vary(losses, varying), start, 0),
            lax.dynamic_update_slice_in_dim(totals.dx, dx, start, 0) if wants_dx else None,
            totals.dw + dw if wants_dw else None,
        )

    varying = mesh_axes.varying(head)
    zeros = Results(
        jnp.zeros(count, jnp.float32),
        jnp.zeros(head.x.shape, head.x.dtype) if wants_dx else None,
        jnp.zeros(head.weight.shape, jnp.float32) if wants_dw else None,
    )
    return lax.fori_loop(0, chunks, add_chunk, mesh_axes.vary(zeros, varying))
