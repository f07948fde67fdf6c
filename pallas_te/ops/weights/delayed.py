"""How a product takes delayed scaling's state from its weight, and the checks that the state will be kept."""

import functools
import warnings
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from pallas_te.numerics.delayed import history
from pallas_te.ops.weights.weight import Weight


def take_state(
    name: str, weight: Weight, steps: int, stack: tuple[int, ...] = ()
) -> tuple[Weight, jax.Array, jax.Array]:
    """For a recipe that remembers `steps` steps: the weight, its amax histories, and the sink for new amaxes."""
    if not weight.keeps_state:
        raise ValueError(
            "Delayed scaling keeps an amax history, and there is nowhere to keep one here. Use a layer from "
            "pallas_te.layers that was built with the recipe, or a recipe with no state, such as BlockScaling()."
        )
    state = history.initial(steps, stack) if weight.state is None else weight.state
    if (stored_steps := history.length(f"The scaling state of {name}", state)) != steps or state.shape[:-2] != stack:
        raise ValueError(
            f"The scaling state of {name} has shape {state.shape}, for a history of {stored_steps} steps, but the "
            f"recipe needs one history of {steps}{' for each expert' if stack else ''}. "
            "Use the recipe that it was made with, or drop the state."
        )
    if weight.gradient_sink is not None:
        weight = weight.with_gradient_sink(_trained_with(weight.state is not None, weight.gradient_sink, state))
    return weight, history.read(jax.lax.stop_gradient(state)), history.amax_sink(state)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _trained_with(is_stored: bool, weight: jax.Array, state: jax.Array) -> jax.Array:
    """The weight itself. Differentiating the weight and not the state would leave the history standing still."""
    del is_stored, state
    return weight


@functools.partial(_trained_with.defjvp, symbolic_zeros=True)
def _trained_with_jvp(is_stored: bool, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    (weight, _), (weight_tangent, state_tangent) = primals, tangents
    if not isinstance(weight_tangent, SymbolicZero) and isinstance(state_tangent, SymbolicZero):
        if is_stored:
            raise ValueError(
                "A kernel under delayed scaling is differentiated, but its scaling state is not, so the history "
                "would never move. Differentiate both (in Linen the 'params' and 'scaling' collections, in NNX "
                "pallas_te.layers.nnx.TRAINED) and wrap the optimizer in pallas_te.with_scaling_state."
            )
        warnings.warn(
            "A layer under delayed scaling has no 'scaling' collection, so every step takes the amax passes of "
            "current scaling. Create it with apply(..., mutable='scaling'), and differentiate it with the rest.",
            stacklevel=2,
        )
    return weight, weight_tangent


def warn_of_standing_history() -> None:
    """For a gradient that only passes through a layer."""
    warnings.warn(
        "A gradient passes through a layer under delayed scaling whose scaling state is not differentiated. Its "
        "history will not move, so values that outgrow it saturate. To train around a fixed layer, as with an "
        "adapter, differentiate the state too (the 'scaling' collection, or pallas_te.layers.nnx.ScalingState) and "
        "wrap the optimizer in pallas_te.with_scaling_state. Or give the layer a recipe with no state.",
        stacklevel=2,
    )
