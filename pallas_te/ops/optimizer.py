"""The Optax wrapper that moves delayed scaling's histories."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from pallas_te.numerics.delayed import history, reports
from pallas_te.ops.weights.precast import Path, names_of


class WithScalingState(NamedTuple):
    """The state of `with_scaling_state`.

    Attributes:
      inner_state: The wrapped optimizer's.
      pending: By the path of each scaling state, the largest amaxes of the microbatches since the last step.
    """

    inner_state: Any
    pending: dict[str, jax.Array]


def _is_state(path: jax.tree_util.KeyPath) -> bool:
    return "".join(names_of(path)[-1:]).endswith(history.NAME)


def _states(tree: Any) -> dict[Path, jax.Array]:
    states = {names_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if _is_state(path)}
    for path, state in states.items():
        history.length("/".join(path), state)
    return states


def _reported(gradients: Any) -> dict[str, jax.Array]:
    """The amaxes in each state's gradient, by its path."""
    found = {}
    for path, gradient in jax.tree.leaves_with_path(gradients):
        if _is_state(path):
            name = "/".join(names_of(path))
            if gradient.dtype == jnp.float16:
                raise TypeError(
                    f"The gradient of {name} is float16, which flushes its report of the amaxes to zero. Leave it out "
                    "when you convert the gradients, or use bfloat16."
                )
            found[name] = reports.decode(history.amax_sink(gradient))
    return found


def _lost(gradients: Any, reported: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Whether each layer ran and yet reported nothing, as when its gradients have passed through float16."""
    leaves = {"/".join(names_of(path)): leaf for path, leaf in jax.tree.leaves_with_path(gradients)}
    lost = {}
    for name, amaxes in reported.items():
        kernel = name.removesuffix(history.NAME) + "kernel"
        # Linen keeps the state in a collection of its own.
        gradient = leaves.get(kernel, leaves.get(re.sub(r"(^|/)scaling/", r"\1params/", kernel, count=1)))
        stack = amaxes.shape[:-1]
        if gradient is None or gradient.shape[: len(stack)] != stack:
            lost[name] = jnp.zeros(stack, bool)
        else:
            lost[name] = (gradient != 0).any(range(len(stack), gradient.ndim)) & (amaxes == 0).all(-1)
    return lost


def scaling_state_mask(tree: Any) -> Any:
    """A pytree like `tree`, with `True` for each array that is delayed scaling's state and `False` for other leaves.

    Use it to leave the state out of a cast to bf16, an average of checkpoints or a sharding rule, or as a filter
    for `equinox.partition`.

    >>> import pallas_te as te
    >>> scaling_state_mask({"kernel": jnp.ones((2, 2)), "seen": te.init_scaling_state(te.DelayedScaling())})
    {'kernel': False, 'seen': {'scaling_state': True}}
    """
    return jax.tree.map_with_path(lambda path, _: _is_state(path), tree)


def amax_histories(variables: Any) -> dict[Path, jax.Array]:
    """What the layers under delayed scaling have recorded.

    Args:
      variables: Linen variables, an NNX module or state, or any pytree with results of `init_scaling_state`.

    Returns:
      By the path of each scaling state, an array `(3, steps)`: the amaxes of the product's input,
      kernel and output gradient, newest first. Stacked layers add their leading dimension.
    """
    return {path: history.read(state) for path, state in _states(variables).items()}


def with_scaling_state(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Moves every amax history once an optimizer step, and hides the scaling state from `optimizer`.

    The state is not clipped, decayed or counted in a norm, and gets no moments. A step records the
    largest amax of all its microbatches, whether their gradients are summed, averaged or go through
    `optax.MultiSteps`. A step with a non-finite amax, or that `optax.apply_if_finite` skips, records nothing,
    and nor does a layer that did not run.

    Args:
      optimizer: The whole optimizer. A transformation chained after the wrapper would alter the state,
        and layers then ignore their histories.

    Returns:
      An optimizer for the parameters and the scaling state together. Its `update` needs `params`.
      For a model with no scaling state it makes the updates of `optimizer`.
    """
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    inner = optax.masked(optimizer, lambda tree: jax.tree.map_with_path(lambda path, _: not _is_state(path), tree))

    def init(params: Any) -> WithScalingState:
        pending = {"/".join(path): jnp.zeros_like(state[..., 0]) for path, state in _states(params).items()}
        return WithScalingState(inner.init(params).inner_state, pending)

    def update(updates: Any, state: WithScalingState, params: Any = None, **extra: Any) -> tuple[Any, WithScalingState]:
        reported = _reported(updates)
        stored = {"/".join(path): leaf for path, leaf in _states(params).items()}
        if not reported.keys() == stored.keys() == state.pending.keys():
            raise ValueError(
                f"with_scaling_state needs the same scaling state in init ({len(state.pending)} arrays), in the "
                f"gradients ({len(reported)}) and in update's params ({len(stored)}). Give all three the whole tree."
            )
        lost = _lost(updates, reported)
        updates, masked = inner.update(updates, optax.MaskedState(state.inner_state), params, **extra)
        counts, steps, is_skipped = _progress(state.inner_state, masked.inner_state)
        seen = {name: jnp.maximum(state.pending[name], amaxes) for name, amaxes in reported.items()}
        moves = steps & ~is_skipped & jnp.all(jnp.array([jnp.isfinite(amaxes).all() for amaxes in seen.values()]))

        def move(path: jax.tree_util.KeyPath, update: Any) -> Any:
            if not _is_state(path):
                return update
            name = "/".join(names_of(path))
            # An empty history means current scaling, which is right. One that stood still would not be.
            moved = jnp.where(lost[name][..., None, None], 0.0, history.pushed(stored[name], seen[name]))
            return jnp.where(moves, moved - stored[name], 0.0)

        pending = {name: jnp.where(steps, 0.0, jnp.where(counts, seen[name], state.pending[name])) for name in seen}
        return jax.tree.map_with_path(move, updates), WithScalingState(masked.inner_state, pending)

    return optax.GradientTransformationExtraArgs(init, update)


def _progress(before: Any, after: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """From the inner state: whether this microbatch counted, whether it ended a step, and whether that was skipped."""

    def changed(field: str, default: bool) -> jax.Array:
        old, new = (
            [leaf for path, leaf in jax.tree.leaves_with_path(state) if names_of(path)[-1:] == (field,)]
            for state in (before, after)
        )
        return jnp.any(jnp.array([a != b for a, b in zip(old, new, strict=True)] or default))

    return changed("mini_step", True), changed("gradient_step", True), changed("total_notfinite", False)
