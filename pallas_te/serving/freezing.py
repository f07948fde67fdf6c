"""`freeze`: from a model's float weights to the codes and scales that its products would make of them."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.ops.weights.freezing import frozen_from
from pallas_te.ops.weights.frozen import is_marking
from pallas_te.ops.weights.precast import Path, names_of
from pallas_te.serving import placement, uses


def freeze(
    apply: Callable[..., Any], parameters: Any, *example: Any, where: Callable[[Path], bool] | None = None
) -> Any:
    """Replaces each weight that only quantized products read by its codes and scales.

    Args:
      apply: Is traced as `apply(parameters, *example)`, and not run. Its recipes say how each weight is quantized.
      parameters: Any pytree: Linen variables, an NNX state or module, or plain arrays.
      *example: The other arguments, as pytrees of arrays or `ShapeDtypeStruct`s.
      where: Says from a leaf's path, a tuple of names, whether it may be frozen. By default any may.

    Returns:
      `parameters`, with a `FrozenWeight` for each such weight. `apply` gives the same result from either.

    >>> import jax.numpy as jnp
    >>> import pallas_te as te
    >>> def apply(parameters, x):
    ...     return te.dense(x, parameters["kernel"], recipe=te.Int8())
    >>> served = freeze(apply, {"kernel": jnp.array([[127.0], [-3.2]])}, jnp.ones((1, 2)))
    >>> served["kernel"].codes.tolist()
    [[127, -3]]
    """
    if not callable(apply):
        raise TypeError(f"apply must be a function of the parameters and the example, got {type(apply).__name__}.")
    with is_marking(True):
        program = jax.make_jaxpr(lambda *arguments: apply(*arguments))(parameters, *example)
    found, inputs = uses.weights(program), [*jax.tree.leaves((parameters, example)), *program.consts]
    paths = [names_of(path) for path, _ in jax.tree.leaves_with_path(parameters)]
    chosen = [index for index, path in enumerate(paths) if index in found and (where is None or where(path))]
    if not chosen:
        raise ValueError(
            "parameters has no weight to freeze: none is read only by quantized products, as their right operand "
            "and with no astype or reshape before. Check that apply runs under a recipe, and any where=."
        )
    leaves = inputs[: len(paths)]
    for index in chosen:
        leaves[index] = _frozen("/".join(paths[index]), inputs[index], found[index], inputs)
    served = placement.unboxed(jax.tree.unflatten(jax.tree.structure(parameters), leaves))
    try:
        jax.eval_shape(lambda *arguments: apply(*arguments), served, *example)
    except Exception as error:  # A trace does not show what is a no-op on an array, such as `jnp.asarray`.
        error.add_note(
            "apply runs with the float parameters, but not with the frozen ones. Pass each weight to its product "
            "untouched, use pallas_te.layers.convert on Flax's layers and pallas_te.frozen_specs for a shard_map, "
            "or leave the weight out with where=."
        )
        raise
    return served


def _frozen(name: str, weight: Any, use: uses.WeightUse, inputs: list[Any]) -> FrozenWeight:
    if use.quantizer.is_stochastic:
        raise ValueError(
            f"The recipe rounds {name} stochastically, anew for each use, so no codes can stand for it. "
            "Freeze under a recipe whose forward product rounds it to nearest."
        )
    state_index = use.state[0] if use.state else None
    state = None if state_index is None else inputs[state_index]
    if isinstance(weight, jax.ShapeDtypeStruct) or isinstance(state, jax.ShapeDtypeStruct):
        raise TypeError(f"Freezing needs the values of {name} and its state. For shapes, use jax.eval_shape on freeze.")
    stack = weight.shape[: weight.ndim - len(use.layout.order)]
    if use.state and (state is None or state.shape[:-2] not in (stack, ())):
        raise ValueError(
            f"{name} takes its scale from a scaling state that apply computes, or that is stacked otherwise than "
            "it is. Put the state in parameters, beside the weight, or leave the weight out with where=."
        )
    made = frozen_from(use.quantizer, use.layout, weight, state)
    sharding = None if isinstance(made.codes, jax.core.Tracer) else getattr(weight, "sharding", None)
    return jax.device_put(made, placement.placed(made, sharding)) if isinstance(sharding, NamedSharding) else made
