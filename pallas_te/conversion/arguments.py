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
        arguments = jax.tree.unflatten(structure, [copies[name] for name in names])
        result = function(arguments[0], *arguments[1], **arguments[2])
        _check_unchanged(keyed, [copies[name] for name in names], arguments)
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

    return TracedCall(jax.make_jaxpr(call)(*inputs), inputs, paths, finish)


def _check_unchanged(keyed: Sequence[Any], given: Sequence[Any], arguments: Any) -> None:
    """The function has worked on a copy of its arguments, so anything that it put there would be lost."""
    before = {path: node for (path, _), node in zip(keyed, given, strict=True)}
    after = dict(jax.tree.leaves_with_path(arguments, is_leaf=_is_box))
    for path in after | before:
        if before.get(path) is not after.get(path):
            raise ValueError(
                f"The function changes its arguments at {jax.tree_util.keystr(path[1:], simple=True, separator='/')}, "
                "and under convert_function that would be lost. Return the new value, or keep it in an NNX variable "
                "that exists before the call."
            )
