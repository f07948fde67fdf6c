"""Traces a call of any function: only the first argument's float arrays become inputs, and all else stays as it is.

So flags, strings and Equinox's non-array leaves keep working, in the arguments and in the result. The function gets a
copy of each NNX variable. What it writes there, such as a dropout stream's count, is an output, and is written back.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from pallas_te.conversion.rules import Path

_OUTPUT = object()  # Stands for one of the program's outputs.


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A call as a program.

    Attributes:
      program: What the function did.
      inputs: The program's arguments.
      paths: For each of those, its path in the first argument, or `None` for a shape among the other arguments.
      finish: Makes the function's result from the program's outputs, and updates NNX variables.
    """

    program: Jaxpr
    inputs: list[Any]
    paths: list[Path | None]
    finish: Callable[[Sequence[Any]], Any]


def _is_variable(x: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Without it no variable exists, and importing it is slow.
    return nnx is not None and isinstance(x, nnx.Variable)


def _is_box(x: Any) -> bool:
    """Whether `x` is Flax's wrapper around one parameter, and so adds nothing to its path."""
    return _is_variable(x) or hasattr(type(x), "unbox")


def _is_input(leaf: Any, is_parameter: bool) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return True
    return is_parameter and isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _are_same(first: Any, second: Any) -> bool:
    return list(map(id, jax.tree.leaves(first))) == list(map(id, jax.tree.leaves(second)))


def trace(function: Callable[..., Any], parameters: Any, args: Any, kwargs: Any) -> TracedCall:
    """Traces `function(parameters, *args, **kwargs)`. Any array may be a `ShapeDtypeStruct`."""
    keyed, structure = jax.tree.flatten_with_path((parameters, args, kwargs), is_leaf=_is_box)
    # A variable that the arguments hold twice stays one variable, under its first path.
    names = [id(node) if _is_variable(node) else ("leaf", index) for index, (_, node) in enumerate(keyed)]
    nodes: dict[Any, Any] = {}
    inputs, paths, is_traced = [], [], []
    for name, ((argument, *keys), node) in zip(names, keyed, strict=True):
        if name in nodes:
            continue
        nodes[name], is_parameter = node, argument.idx == 0
        for leaf in jax.tree.leaves(node):
            is_traced.append(_is_input(leaf, is_parameter))
            if is_traced[-1]:
                inputs.append(leaf)
                paths.append(tuple(jax.tree_util.keystr((key,), simple=True) for key in keys) if is_parameter else None)
    leaves, nodes_structure = jax.tree.flatten(list(nodes.values()))
    template: list[Any] = []

    def call(*tracers: jax.Array) -> list[jax.Array]:
        remaining = iter(tracers)
        given = [next(remaining) if traced else leaf for leaf, traced in zip(leaves, is_traced, strict=True)]
        copies, before = (dict(zip(nodes, jax.tree.unflatten(nodes_structure, given), strict=True)) for _ in range(2))
        given_nodes = [copies[name] for name in names]
        arguments = _in_order_of((parameters, args, kwargs), jax.tree.unflatten(structure, given_nodes))
        result = function(arguments[0], *arguments[1], **arguments[2])
        _check_unchanged(jax.tree.unflatten(structure, given_nodes), arguments)
        changed = [name for name in nodes if _is_variable(nodes[name]) and not _are_same(copies[name], before[name])]
        outputs, output_structure = jax.tree.flatten((result, {name: copies[name].get_raw_value() for name in changed}))
        template[:] = output_structure, [_OUTPUT if isinstance(x, jax.Array) else x for x in outputs]
        return [x for x in outputs if isinstance(x, jax.Array)]

    def finish(outputs: Sequence[Any]) -> Any:
        (output_structure, slots), remaining = template, iter(outputs)
        result, written = jax.tree.unflatten(output_structure, [next(remaining) if x is _OUTPUT else x for x in slots])
        for name, value in written.items():
            nodes[name].set_raw_value(value)
        return result

    try:
        return TracedCall(jax.make_jaxpr(call)(*inputs), inputs, paths, finish)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            error.add_note("A converted function can change only the NNX objects that are among its arguments.")
        raise


def _in_order_of(original: Any, copy: Any) -> Any:
    """JAX sorts a dict's keys, and the function may iterate over them."""

    def ordered(original: Any, copy: Any) -> Any:
        return {key: _in_order_of(original[key], copy[key]) for key in original} if type(original) is dict else copy

    return jax.tree.map(ordered, original, copy, is_leaf=lambda node: type(node) is dict or _is_box(node))


def _check_unchanged(given: Any, arguments: Any) -> None:
    """The function has worked on a copy of its arguments, so anything that it put there would be lost."""
    before, after = (dict(jax.tree.leaves_with_path(tree, is_leaf=_is_box)) for tree in (given, arguments))
    structures = {jax.tree.structure(tree, is_leaf=_is_box) for tree in (given, arguments)}
    paths = [path for path in after | before if before.get(path) is not after.get(path)]
    if paths or len(structures) > 1:
        place = f"at {jax.tree_util.keystr(paths[0][1:], simple=True, separator='/')}" if paths else "in an attribute"
        raise ValueError(
            f"The function changes its arguments {place}, and under convert_function that would be lost. Make the "
            "change before the call, return the new value, or keep it in an NNX variable that exists already."
        )
