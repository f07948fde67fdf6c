"""Adapters in a Linen model: the `"lora"` collection has `{"a": ..., "b": ...}` under each adapted kernel's path."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
from flax import core, traverse_util
from flax import linen as nn

from pallas_te.conversion.rules import Path
from pallas_te.layers import _lora, _shared
from pallas_te.ops.weights import merging
from pallas_te.ops.weights.weight import Adapter

COLLECTION = "lora"


@dataclasses.dataclass(frozen=True, eq=False)
class _Request:
    """While `add` traces the model: the ranks, and the kernels that have been seen."""

    ranks: _lora.Ranks
    kernels: set[Path]


_request = jax.make_user_context(None)  # So that `nn.jit` traces again for each request.


def with_adapters(layer: Any, parameters: _shared.Parameters, values: _shared.Values) -> _shared.Values:
    """Pairs each kernel with its adapter, if it has one."""
    adapted = {}
    for name, parameter in parameters.items():
        if parameter is None or not _lora.can_adapt(layer, name):
            continue
        if (request := _request.value) is not None:
            _declare(layer, name, parameter, request)
        if layer.has_variable(COLLECTION, name):
            adapted[name] = _lora.attached(name, values[name], Adapter(**layer.get_variable(COLLECTION, name)))
        elif _was_given(path := (*layer.path, name)):
            raise _hidden(path)
    return values | adapted


def _was_given(path: Path) -> bool:
    """Whether `apply` got an adapter for this kernel.

    A lifted transformation cuts its scope off from the collections that it does not list, so only the modules that
    are being called around it still know. The innermost scope with no path is this `apply`'s, and not an outer one's.
    """
    scopes = (module.scope for module in reversed(nn.module._context.module_stack) if module is not None)
    root = next((scope.root for scope in scopes if scope is not None and not scope.root.path), None)
    found = None if root is None else root.get_variable(COLLECTION, path[0])
    for name in path[1:]:
        found = found.get(name) if isinstance(found, Mapping) else None
    return found is not None


def _hidden(path: Path) -> ValueError:
    return ValueError(
        f"{'/'.join(path)} is under an nn.scan or nn.vmap that would hide its adapter. "
        f"Add {COLLECTION!r}: 0 to variable_axes there, beside 'params'."
    )


def _declare(layer: Any, name: str, parameter: _shared.Parameter, request: _Request) -> None:
    path = *layer.path, name
    request.kernels.add(path)
    if not (rank := request.ranks[path]):
        return
    if not layer.is_mutable_collection(COLLECTION):
        raise _hidden(path)
    fan_in, fan_out = math.prod(parameter.shape[: parameter.inputs]), math.prod(parameter.shape[parameter.inputs :])
    layer.put_variable(COLLECTION, name, _lora.initial(jax.random.key(0), (), fan_in, rank, fan_out)._asdict())


def add(model: nn.Module, ranks: _lora.Ranks, key: jax.Array, args: Any, kwargs: Any) -> dict[str, Any]:
    """See `pallas_te.layers.add_lora`."""
    if not args or not isinstance(args[0], Mapping) or "params" not in args[0]:
        raise TypeError("A Linen model needs the arguments of apply: add_lora(model, variables, x, rank=..., key=...).")
    if COLLECTION in args[0]:
        raise ValueError(_lora.ALREADY)
    mutable = kwargs.pop("mutable", False)
    mutable = core.scope.union_filters(mutable, COLLECTION)
    with _request(request := _Request(ranks, set())):
        _, created = jax.eval_shape(lambda *args: model.apply(*args, mutable=mutable, **kwargs), *args)
    ranks.check(request.kernels)
    shapes, kernels, adapters = _adapters(created), _kernels(args[0]), {}
    for (path, (a, b)), own_key in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
        *stack, fan_in, rank = a.shape
        kernel = nn.unbox(kernels[path])
        is_stacked_alike = kernel.shape[: len(stack)] == tuple(stack) and b.shape[:-1] == (*stack, rank)
        if not is_stacked_alike or math.prod(kernel.shape[len(stack) :]) != fan_in * b.shape[-1]:
            raise ValueError(f"{'/'.join(path)} and its adapter must be stacked along their leading dimensions.")
        adapters[path] = _lora.initial(own_key, tuple(stack), fan_in, rank, b.shape[-1])._asdict()
    return {**args[0], COLLECTION: traverse_util.unflatten_dict(adapters)}


def _kernels(variables: Mapping[str, Any]) -> dict[Path, Any]:
    return traverse_util.flatten_dict(variables["params"])


def _adapters(variables: Mapping[str, Any]) -> dict[Path, Adapter]:
    factors = traverse_util.flatten_dict(variables.get(COLLECTION, {}))
    return {path[:-1]: Adapter(a, factors[*path[:-1], "b"]) for path, a in factors.items() if path[-1] == "a"}


def merge(variables: Mapping[str, Any], key: jax.Array) -> tuple[dict[str, Any], int]:
    """The merged variables, and how many adapters they had."""
    kernels, adapters = _kernels(variables), _adapters(variables)
    for count, (path, adapter) in enumerate(adapters.items()):
        merged = merging.merged_in_place(nn.unbox(kernels[path]), adapter, jax.random.fold_in(key, count))
        kernels[path] = nn.meta.replace_boxed(kernels[path], merged) if _is_boxed(kernels[path]) else merged
    others = {name: collection for name, collection in variables.items() if name != COLLECTION}
    return others | {"params": traverse_util.unflatten_dict(kernels)}, len(adapters)


def _is_boxed(kernel: Any) -> bool:
    return isinstance(kernel, nn.meta.AxisMetadata)
