"""Under `vmap`, the examples of a norm that share its parameters are just more rows.

Left to Pallas, each example would get a grid of its own, which for one token is nearly all padding.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap

from pallas_te.kernels.norm import Arrays, Normalized, backward_twin
from pallas_te.numerics.formulas import Norm

type Forward = Callable[[jax.Array, Arrays], Normalized]
# Takes x, dy, the parameters, the statistics and the gradient that has skipped the norm.
type Backward = Callable[[jax.Array, jax.Array, Arrays, Arrays, jax.Array | None], tuple[jax.Array, Arrays]]

# From here on, an example's own grid and partial sums cost less than a second pass for the parameters' gradients.
_ROWS_THAT_FILL_A_CHIP = 1024


def _mapped(function: Callable[..., Any], batched: Any) -> Callable[..., Any]:
    return jax.vmap(function, tuple(jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)))


def _all_batched[T](result: T) -> tuple[T, Any]:
    return result, jax.tree.map(lambda _: True, result)


def forward(function: Forward) -> Forward:
    """For a forward pass that finds no amax, since each example would need its own."""
    folding = custom_vmap(function)

    @folding.def_vmap
    def _(size: int, batched: Any, x: jax.Array, parameters: Arrays) -> tuple[Normalized, Any]:
        _, own_parameters = batched
        return _all_batched((_mapped(function, batched) if any(own_parameters.values()) else folding)(x, parameters))

    return folding


def backward(function: Backward, norm: Norm, shape: tuple[int, ...]) -> Backward:
    """For the backward pass of an x of this shape.

    Each example needs its own gradients of the parameters. Those are left to XLA, which fuses their sum with them.
    """
    if math.prod(shape[:-1]) >= _ROWS_THAT_FILL_A_CHIP:
        return function
    folding = custom_vmap(function)

    @folding.def_vmap
    def _(size: int, batched: Any, x: Any, dy: Any, parameters: Arrays, statistics: Any, skipped: Any) -> Any:
        own_x, own_dy, own_parameters, own_statistics, own_skipped = batched
        if any(own_parameters.values()):
            return _all_batched(_mapped(function, batched)(x, dy, parameters, statistics, skipped))
        x, dy, statistics, skipped = jax.tree.map(
            lambda array, is_stack: array if is_stack else lax.broadcast(array, (size,)),
            (x, dy, statistics, skipped),
            (own_x, own_dy, own_statistics, own_skipped),
        )
        dx, _ = folding(x, dy, parameters, statistics, skipped)
        _, gradients = jax.vmap(backward_twin, (None, 0, 0, None, 0))(norm, x, dy, parameters, statistics)
        return _all_batched((dx, gradients))

    return folding
