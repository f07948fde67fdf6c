"""`linear_cross_entropy`: its arguments, and the mesh."""

import functools
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from pallas_te._modes import default_modes
from pallas_te.ops import arguments
from pallas_te.ops.context import RecipeLike, resolve_recipe
from pallas_te.ops.dense import TensorLike, dense
from pallas_te.ops.loss import vjp
from pallas_te.ops.loss.softmax import CrossEntropy
from pallas_te.ops.weights.weight import Weight, unquantized
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import collectives, nesting, planning
from pallas_te.sharding.axes import Axes, AxesLike, Spec, partition
from pallas_te.sharding.tensors import spec_of


@default_modes()
def linear_cross_entropy(
    x: ArrayLike,
    kernel: TensorLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    recipe: RecipeLike = None,
    key: jax.Array | None = None,
    output_axes: AxesLike = None,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ kernel`, of which at most 1 GiB exist at a time.

    The logits are rounded to x's dtype, as `x @ kernel` rounds them, and the loss is computed in float32.

    Args:
      x: `(*tokens, hidden)`: bfloat16, float16 or float32.
      kernel: `(hidden, vocabulary)`, in x's dtype or float32. For a tied embedding, pass `embedding.T`.
      labels: Integers, `tokens`. One that is out of range makes the loss and its gradients NaN, unless its weight is 0.
      weights: What each token's loss is multiplied by, `tokens`. A boolean mask will do.
      z_loss: Adds this times the square of each token's log-sum-exp.
      soft_cap: Replaces the logits by `soft_cap * tanh(logits / soft_cap)`.
      reduction: `"mean"` divides the sum by that of the weights, and gives 0 if they are all 0. `"none"` gives each
        token's weighted loss. Inside `shard_map`, a reduction covers this device's tokens.
      recipe: Quantizes the head as `dense` does, and then holds all the logits. `autocast` applies only with `INHERIT`.
      key: For a recipe that rounds stochastically.
      output_axes: Inside `shard_map`, the axes that split the vocabulary. They must not split the tokens too.

    Returns:
      A float32 scalar, or `tokens` with no reduction.

    >>> x, kernel = jnp.ones((2, 3, 4)), jnp.zeros((4, 8))
    >>> round(float(linear_cross_entropy(x, kernel, jnp.zeros((2, 3), int))), 4)  # log(8)
    2.0794
    """
    x, weight = arguments.array("x", x), Weight.of("kernel", kernel)
    weight.check_dtype("kernel", x.dtype)
    if not x.ndim or weight.ndim != 2 or weight.shape[0] != x.shape[-1] or not weight.shape[1]:
        raise ValueError(
            f"x must have shape (*tokens, hidden) and kernel (hidden, vocabulary), got {x.shape} and {weight.shape}."
        )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}.")
    loss = _checked_loss(z_loss, soft_cap, output_axes)
    labels, weights = _checked_targets(labels, weights, x.shape[:-1])
    if loss.axes:
        weights = _checked_split(loss.axes, weight, labels, weights)
    if (recipe := resolve_recipe(recipe)) is not None:
        logits = dense(x, weight, recipe=recipe, key=key, output_axes=output_axes)
        return _of_logits(loss, reduction, logits, *_split_like_tokens(logits, spec_of(logits)[:-1], labels, weights))
    master = unquantized("The kernel of a head with recipe=None", weight.as_given)
    return _fused(loss, reduction, mesh_axes.mesh_to_run_on((x, master)), x, master, labels, weights)


def _checked_loss(z_loss: Any, soft_cap: Any, output_axes: AxesLike) -> CrossEntropy:
    def is_number(value: Any) -> bool:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf

    if not is_number(z_loss):
        raise ValueError(f"z_loss must be a non-negative Python number, such as 1e-4, got {z_loss!r}.")
    if soft_cap is not None and not (is_number(soft_cap) and soft_cap > 0):
        raise ValueError(f"soft_cap must be a positive Python number, such as 30.0, or None, got {soft_cap!r}.")
    axes = mesh_axes.manual_axes("output_axes", output_axes)
    return CrossEntropy(float(z_loss), None if soft_cap is None else float(soft_cap), axes)


def _checked_targets(labels: Any, weights: Any, tokens: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    if labels is None:
        raise TypeError("labels must be integers, one for each token, got None.")
    if isinstance(labels, np.ndarray | np.integer) and labels.dtype in (np.int64, np.uint64):
        labels = np.clip(labels, -1, 2**31 - 1)  # JAX would wrap a label that is out of range back into it.
    labels = jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, one for each token, got dtype {labels.dtype}.")
    weights = jnp.ones_like(labels, jnp.float32) if weights is None else jnp.asarray(weights)
    if jnp.iscomplexobj(weights):
        raise TypeError(f"weights must be real or boolean, got dtype {weights.dtype}.")
    for name, array in (("labels", labels), ("weights", weights)):
        if array.shape != tokens:
            raise ValueError(
                f"{name} must have the shape of x without its last dimension, {tokens}, got {array.shape}."
            )
    # In a narrow dtype, the size of the vocabulary would wrap around.
    return labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels, weights.astype(jnp.float32)


def _checked_split(axes: Axes, weight: Weight, labels: jax.Array, weights: jax.Array) -> jax.Array:
    """Devices along `axes` share each token's softmax, so they need the same tokens and different classes.

    Under `check_vma=False` types do not tell, so there the returned weights are NaN where the labels disagree.
    """
    if not mesh_axes.types_are_tracked():
        return jnp.where(lax.pmin(labels, axes) == lax.pmax(labels, axes), weights, jnp.nan)
    splitting = {axis for axis in axes if lax.axis_size(axis) > 1}
    if splitting - set(mesh_axes.varying(weight)):
        raise ValueError(
            f"output_axes {axes} must all split the kernel, which varies over {mesh_axes.varying(weight)}."
        )
    if splitting & set(mesh_axes.varying((labels, weights))):
        raise ValueError(
            f"output_axes {axes} split the vocabulary, so they cannot split the tokens too, but the labels or weights "
            "vary over them. Gather x, and take those two whole or gather them with to='invarying'."
        )
    return weights


def _split_like_tokens(operands: Any, tokens: Spec, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Explicit axes insist that arrays which meet are split alike."""
    mesh = mesh_axes.mesh_of(operands)
    return jax.reshard(arrays, jax.NamedSharding(mesh, partition(tokens))) if mesh.explicit_axes else arrays


def _coefficients(loss: CrossEntropy, reduction: str, classes: int, labels: jax.Array, weights: jax.Array) -> jax.Array:
    """What each token's loss is multiplied by. A bad label's NaN then reaches the gradients too."""
    in_range = (labels >= 0) & (labels < classes * lax.axis_size(loss.axes))
    if reduction == "mean":
        weights = weights / jnp.where((weights != 0).any(), weights.sum(), 1)
    return jnp.where(in_range, weights, jnp.where(weights == 0, 0, jnp.nan))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_logits(
    loss: CrossEntropy, reduction: str, logits: jax.Array, labels: jax.Array, weights: jax.Array
) -> jax.Array:
    @jax.checkpoint  # Or the backward pass would save the logits in float32.
    @default_modes()
    def losses(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return loss.losses(logits, labels[..., None] == vjp.own_classes(logits.shape[-1], loss.axes))[0]

    weighted = losses(logits, labels) * _coefficients(loss, reduction, logits.shape[-1], labels, weights)
    return weighted if reduction == "none" else weighted.sum()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _fused(
    loss: CrossEntropy,
    reduction: str,
    mesh: AbstractMesh,
    x: jax.Array,
    master: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    is_summed = reduction != "none"
    # Over Explicit axes, tokens and classes are split as those of `x @ kernel` would be, and `hidden` is gathered.
    dims = planning.GemmDims(0, x.ndim - 1, 1, 1)
    logits_spec = planning.plan(dims, spec_of(x), spec_of(master), None, may_sum=False).result
    tokens, class_axes = logits_spec[:-1], logits_spec[-1]
    labels, weights = _split_like_tokens((x, master), tokens, labels, weights)
    coefficients = _coefficients(loss, reduction, master.shape[1], labels, weights)
    operands = x, lax.stop_gradient(master).astype(x.dtype), master, labels, coefficients
    if not mesh.explicit_axes:
        return vjp.weighted_losses(loss, is_summed, *operands)

    def on_shards(*shards: jax.Array) -> jax.Array:
        losses = vjp.weighted_losses(loss._replace(axes=loss.axes + class_axes), is_summed, *shards)
        return collectives.total(losses, mesh_axes.flatten(tokens)) if is_summed else losses

    token_spec, weight_spec = partition(tokens), partition(((), class_axes))
    specs = token_spec, weight_spec, weight_spec, token_spec, token_spec
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = nesting.shard_map(on_shards, specs, jax.P() if is_summed else token_spec, mesh.explicit_axes)
        return mapped(*jax.reshard(operands, specs))
