"""How delayed scaling's state gets to a product with its weight, and the checks that the state will be kept."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from pallas_te.numerics.delayed import history
from pallas_te.numerics.formats import check_count
from pallas_te.ops.context import INHERIT, RecipeLike, resolve_recipe
from pallas_te.ops.weights.weight import Weight

# The array is under a name of its own, by which `with_scaling_state` finds it wherever the user keeps it.
type State = dict[str, jax.Array]


def init_scaling_state(recipe: RecipeLike = INHERIT, stack: int | Sequence[int] = ()) -> State:
    """An empty amax history for one weight, for `with_history`.

    Keep it anywhere among the parameters, differentiate it with them, and wrap the optimizer in `with_scaling_state`.

    Args:
      recipe: The one that the op will run with. If that keeps no history, the result is an empty pytree.
      stack: Leading dimensions: the layers that a `scan` or a `vmap` slices, and then the groups of a `ragged_dot`.

    Returns:
      A pytree.
    """
    sizes = tuple(stack) if isinstance(stack, Sequence) else (stack,)
    for size in sizes:
        check_count("stack", size, 0)
    recipe = resolve_recipe(recipe)
    return {history.NAME: history.initial(recipe.history, sizes)} if recipe and recipe.history else {}


def with_history(kernel: Any, state: State) -> Any:
    """Pairs a kernel with its state from `init_scaling_state`. Any op takes the result in the kernel's place.

    Call it inside the function that you differentiate. Under a recipe that keeps no history, ops ignore the state.

    >>> import jax.numpy as jnp, pallas_te as te
    >>> recipe = te.DelayedScaling()
    >>> parameters = {"kernel": jnp.ones((4, 2)), "history": init_scaling_state(recipe)}
    >>> kernel = with_history(parameters["kernel"], parameters["history"])
    >>> te.dense(jnp.ones(4), kernel, recipe=recipe).round(3).tolist()
    [4.0, 4.0]
    """
    if isinstance(state, Mapping) and not state:
        return kernel
    array = array_of("state", state)
    return dataclasses.replace(Weight.of("kernel", kernel, stack=array.ndim - 2), state=array, keeps_state=True)


def array_of(name: str, state: Any) -> jax.Array:
    """Checks an argument that comes from `init_scaling_state`."""
    if not isinstance(state, Mapping) or list(state) != [history.NAME]:
        raise TypeError(
            f"{name} must be a whole result of init_scaling_state, {{{history.NAME!r}: array}}, "
            f"got {list(state) if isinstance(state, Mapping) else type(state).__name__}."
        )
    history.length(name, state[history.NAME])
    return state[history.NAME]


def take_state(
    name: str, weight: Weight, steps: int, stack: tuple[int, ...] = ()
) -> tuple[Weight, jax.Array, jax.Array]:
    """For a recipe that remembers `steps` steps: the weight, its amax histories, and the sink for new amaxes."""
    if not weight.keeps_state:
        raise ValueError(
            "Delayed scaling keeps an amax history, and there is nowhere to keep one here. Pass the kernel as "
            "pallas_te.with_history(kernel, state), with a state that init_scaling_state made for this recipe. Or use "
            "a layer that was built with the recipe, or a recipe with no state, such as BlockScaling()."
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
                "pallas_te.layers.nnx.TRAINED, elsewhere a pytree that holds the two) and wrap "
                "the optimizer in pallas_te.with_scaling_state."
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
