"""Casting weights once an optimizer step, for all its microbatches."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.numerics.formats import check_count
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops import arguments
from pallas_te.ops.chain import mesh
from pallas_te.ops.context import INHERIT, RecipeLike, resolve_recipe
from pallas_te.ops.stages.cast import CastStage
from pallas_te.ops.weights.weight import CastWeight
from pallas_te.sharding.axes import AxesLike

type Path = tuple[str, ...]

_LEAST_RANKS = {"kernel": 2, "wi_kernel": 3, "wo_kernel": 2}  # Those of a single layer's kernels.


def names_of(path: jax.tree_util.KeyPath) -> Path:
    """A leaf's path as names."""
    # Flax keeps an array in the `value` of a variable or of a partitioning annotation.
    keys = [key for key in path if key != jax.tree_util.GetAttrKey("value")]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _is_kernel(path: Path) -> bool:
    return bool(path) and path[-1] in _LEAST_RANKS


def cast_weights(
    parameters: Any,
    *,
    recipe: RecipeLike = INHERIT,
    where: Callable[[Path], bool] = _is_kernel,
    stacked: int | Callable[[Path], int] | None = None,
    amax_axes: AxesLike = None,
) -> dict[Path, QuantizedTensor]:
    """Casts a model's kernels, in the orientations of both passes, for `with_cast_weights`.

    Args:
      parameters: Any pytree of parameters: Linen variables, an NNX state or module, or plain
        arrays.
      recipe: The recipe that the layers use. With `None`, nothing is cast.
      where: Says from a leaf's path, a tuple of names, whether to cast it. The default takes
        those named `kernel`, `wi_kernel` and `wo_kernel`. Flax's own layers ignore the codes.
      stacked: How many leading dimensions of a kernel count layers, as under `scan`, or a function of its path
        that says so. By default those are the ones that it shares with all the arrays beside it.
      amax_axes: Inside `shard_map`, the axes that the kernels are split over. The default is all.

    Returns:
      A pytree that has no gradient. Cast again whenever the parameters change.
    """
    leaves = {names_of(path): leaf for path, leaf in jax.tree.leaves_with_path(parameters)}
    chosen = {path: leaf for path, leaf in leaves.items() if where(path)}
    if not chosen:
        raise ValueError("parameters has no leaf to cast. Name the kernels 'kernel', or choose them with where=.")
    recipe = resolve_recipe(recipe)
    if recipe is None or recipe.forward is None or recipe.forward.rhs is None:
        return {}
    # With the whole step to spare, a weight under delayed scaling may as well take its own amax.
    quantizer, cast = recipe.forward.rhs.without_history(), {}
    if quantizer.is_stochastic:
        raise ValueError(
            "This recipe rounds the weights stochastically, anew for each use, so they cannot be cast ahead."
        )

    def cast_one(weight: jax.Array) -> QuantizedTensor:
        stage = CastStage.of(weight, quantizer, transposed=weight.ndim > 1)
        return dataclasses.replace(mesh.run([stage], weight, amax_axes), carrier=None)

    for path, leaf in chosen.items():
        weight = arguments.array("/".join(path), leaf)
        if stacked is None and _is_stacked_on_axis_1(path, leaves):
            warnings.warn(
                f"{'/'.join(path)} of shape {weight.shape} seems to have its layers along axis 1, so it is left to be "
                "cast at each use. Stack them along axis 0 or, if it is a single layer, pass stacked=0.",
                stacklevel=2,
            )
            continue
        depth = _stack_depth(path, leaves) if stacked is None else stacked(path) if callable(stacked) else stacked
        check_count(f"stacked, for {'/'.join(path)} of shape {weight.shape},", depth, 0, max(weight.ndim - 1, 0))
        cast_stack: Callable[[jax.Array], QuantizedTensor] = cast_one
        for _ in range(depth):
            cast_stack = jax.vmap(cast_stack)
        cast[path] = cast_stack(weight)
    return cast


def _beside(path: Path, leaves: dict[Path, Any]) -> dict[Path, Any]:
    """The float arrays of the nearest module that has another besides the kernel at `path`."""
    floats = {name: x for name, x in leaves.items() if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)}
    ancestors = (path[:end] for end in reversed(range(len(path))))
    modules = ({name: x for name, x in floats.items() if name[: len(above)] == above} for above in ancestors)
    return next((module for module in modules if len(module) > 1), {path: leaves[path]})


def _could_count_layers(dim: int, stacked: int, path: Path, beside: dict[Path, Any]) -> bool:
    """Whether all these arrays share `dim`, and have enough others for a layer after it and `stacked` more."""
    if len(beside) == 1 and set(path[:-1]) <= {"params"}:
        return False  # A kernel all by itself.
    least_ranks = {name: _LEAST_RANKS.get(name[-1] if name else "kernel", 1) for name in beside}
    least_ranks[path] = max(least_ranks[path], 2)
    has_room = all(x.ndim - stacked > least_ranks[name] for name, x in beside.items())
    return has_room and len({x.shape[dim] for x in beside.values()}) == 1


def _stack_depth(path: Path, leaves: dict[Path, Any]) -> int:
    beside, shape = _beside(path, leaves), leaves[path].shape
    bias = beside.get((*path[:-1], "bias"))
    if len(beside) == 2 and len(shape) > 3 and bias is not None and bias.shape == shape[-bias.ndim :]:
        return 0  # One `DenseGeneral`, whose inputs and outputs begin with the same size.
    return next(dim for dim in itertools.count() if not _could_count_layers(dim, dim, path, beside))


def _is_stacked_on_axis_1(path: Path, leaves: dict[Path, Any]) -> bool:
    beside, shape = _beside(path, leaves), leaves[path].shape
    if not _could_count_layers(1, 0, path, beside):
        return False
    depth, bias = _stack_depth(path, leaves), beside.get((*path[:-1], "bias"))
    if bias is None:
        return not depth
    outputs = shape[len(shape) - bias.ndim + depth :]
    return sorted(bias.shape[depth:]) != sorted(outputs)  # An einsum's bias may have them in any order.


def with_cast_weights(parameters: Any, cast: dict[Path, QuantizedTensor]) -> Any:
    """Pairs each kernel with its codes. Call it inside the function that you differentiate.

    Args:
      parameters: The parameters that `cast` was made from.
      cast: The result of `cast_weights`.

    Returns:
      Parameters for the layers or the dense ops, which then skip the cast. Results and gradients
      are those of `parameters`.

    >>> import jax.numpy as jnp, pallas_te as te
    >>> parameters = {"kernel": jnp.ones((4, 2))}
    >>> cast = cast_weights(parameters)
    >>> def loss(parameters, x):
    ...     return te.dense(x, with_cast_weights(parameters, cast)["kernel"]).sum()
    >>> round(float(jax.grad(loss)(parameters, jnp.ones((3, 4)))["kernel"][0, 0]), 3)
    3.0
    """
    if missing := cast.keys() - {names_of(path) for path, _ in jax.tree.leaves_with_path(parameters)}:
        raise ValueError(f"cast was made from other parameters: these have no {'/'.join(min(missing))}.")

    def pair(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        codes = cast.get(names_of(path))
        if codes is not None and codes.shape != leaf.shape:
            raise ValueError(
                f"{'/'.join(names_of(path))} has shape {leaf.shape}, but was cast with shape {codes.shape}."
            )
        if codes is None:
            return leaf
        stack = codes.stack_shape
        return CastWeight(leaf, codes, jnp.zeros(stack + (0,) * (leaf.ndim - len(stack)), bool))

    return jax.tree.map_with_path(pair, parameters)
