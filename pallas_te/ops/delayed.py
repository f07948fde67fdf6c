"""How a layer hands delayed scaling's state to an op, and the checks that it will be kept."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from pallas_te.numerics import history
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.tensor import CastWeight, QuantizedTensor


@dataclasses.dataclass(frozen=True)
class Tracked:
    """A layer's kernel with what else its product needs.

    Attributes:
      weight: The kernel.
      state: Delayed scaling's, or `None` if a checkpoint had none.
      keeps_state: Whether the layer has a place for that.
      key: For stochastic rounding.
    """

    weight: Any
    state: jax.Array | None
    keeps_state: bool = True
    key: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def ndim(self) -> int:
        return self.weight.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.weight.dtype


def unpack(name: str, kernel: Any, recipe: Recipe) -> tuple[Any, dict[str, jax.Array]]:
    """The kernel, and the `history` and `inbox` that its product takes if `recipe` is delayed."""
    if not recipe.history:
        return kernel.weight if isinstance(kernel, Tracked) else kernel, {}
    if not isinstance(kernel, Tracked) or not kernel.keeps_state:
        raise ValueError(
            "Delayed scaling keeps an amax history, and there is nowhere to keep one here. Use a layer from "
            "pallas_te.layers that was built with the recipe, or a recipe with no state, such as BlockScaling()."
        )
    state = history.initial(recipe.history) if kernel.state is None else kernel.state
    if (steps := history.length(f"The scaling state of {name}", state)) != recipe.history or state.ndim != 2:
        raise ValueError(
            f"The scaling state of {name} has shape {state.shape}, for a history of {steps} steps, but the recipe "
            f"needs one history of {recipe.history}. Use the recipe that it was made with, or drop the state."
        )
    weight, check = kernel.weight, functools.partial(_trained_with, kernel.state is not None)
    if isinstance(weight, CastWeight):
        weight = dataclasses.replace(weight, master=check(weight.master, state))
    elif not isinstance(weight, QuantizedTensor):
        weight = check(weight, state)
    elif weight.carrier is not None:
        weight = dataclasses.replace(weight, carrier=check(weight.carrier, state))
    return weight, {"history": history.read(jax.lax.stop_gradient(state)), "inbox": history.inbox(state)}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _trained_with(is_stored: bool, kernel: jax.Array, state: jax.Array) -> jax.Array:
    """The kernel itself. Differentiating it and not the state would leave the history standing still."""
    del is_stored, state
    return kernel


@functools.partial(_trained_with.defjvp, symbolic_zeros=True)
def _trained_with_jvp(is_stored: bool, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    if not isinstance(tangents[0], SymbolicZero) and isinstance(tangents[1], SymbolicZero):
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
    return primals[0], tangents[0]


@jax.custom_jvp
def watched[T](carriers: T) -> T:
    """A chain's carriers themselves. A gradient that only passes through a layer leaves its history standing too."""
    return carriers


@functools.partial(watched.defjvp, symbolic_zeros=True)
def _watched_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    ((_, stages),) = tangents

    def is_still(tangent: Any) -> bool:
        return tangent is None or isinstance(tangent, SymbolicZero)

    if any("inbox" in named and is_still(named["inbox"]) and is_still(named["kernel"]) for named in stages):
        warnings.warn(
            "A gradient passes through a layer under delayed scaling whose scaling state is not differentiated. Its "
            "history will not move, so values that outgrow it saturate. To train around a fixed layer, as with an "
            "adapter, differentiate the state too (the 'scaling' collection, or pallas_te.layers.nnx.ScalingState) and "
            "wrap the optimizer in pallas_te.with_scaling_state. Or give the layer a recipe with no state.",
            stacklevel=2,
        )
    return primals[0], tangents[0]
