"""The custom gradient of a function that is made of grouped products, on this device's shards."""

import functools
from typing import Any, Protocol

import jax
from jax import lax
from jax.tree_util import Partial

from pallas_te._modes import default_modes
from pallas_te._reverse_mode import selective_vjp
from pallas_te.ops import first_order
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import untouched
from pallas_te.sharding.axes import Axes


class Passes(Protocol):
    """A function's two passes. `wanted` has a flag for each gradient sink, and is `None` with no gradient at all."""

    def forward(self, operands: Any, wanted: Any) -> tuple[jax.Array, Any]:
        """The result, and the residuals."""

    def backward(self, saved: Any, dy: jax.Array, wanted: Any) -> Any:
        """A gradient for each sink that is wanted."""


@default_modes()
def run(passes: Passes, operands: Any, sinks: Any, varying: Axes) -> jax.Array:
    """The result, whose gradients go to `sinks`. A sink's gradient is summed over the axes that `varying` adds."""
    operands = untouched.but_codes(lambda x: mesh_axes.vary(lax.stop_gradient(x), varying), operands)
    sinks = mesh_axes.vary(sinks, varying)
    y, _ = selective_vjp(functools.partial(_inference, passes), functools.partial(_training, passes))(operands, sinks)
    return y


@default_modes()
def _inference(passes: Passes, operands: Any, sinks: Any) -> tuple[jax.Array, None]:
    y, _ = passes.forward(operands, None)
    return y, None


@default_modes()
def _training(passes: Passes, flags: Any, operands: Any, sinks: Any) -> tuple[jax.Array, None, Partial]:
    _, wanted = flags
    y, saved = passes.forward(operands, wanted)
    witness = first_order.witness(sinks)  # Ties the result to the operands, so that a second derivative raises.

    @default_modes()
    def pullback(saved: Any, witness: jax.Array, dy: jax.Array) -> tuple[None, Any]:
        return None, first_order.guarded(passes.backward(saved, lax.stop_gradient(dy), wanted), (witness, dy))

    return first_order.guarded(y, witness), None, Partial(pullback, saved, witness)
