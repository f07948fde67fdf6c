"""Adapters in an NNX model: beside each adapted kernel, an `nnx.LoRA` whose factors the layer's own product applies."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from pallas_te.conversion.rules import Path
from pallas_te.layers import _lora
from pallas_te.layers.nnx.basic import LORA, Layer, adapter_of
from pallas_te.ops.weights import merging


def _kernels(model: nnx.Module) -> Iterator[tuple[Path, Any, str]]:
    """The path, the layer and the name of each kernel that can have an adapter."""
    for path, layer in nnx.iter_modules(model, graph=True):
        if isinstance(layer, Layer):
            yield from (((*map(str, path), name), layer, name) for name in layer._names if _lora.can_adapt(layer, name))


def add(model: nnx.Module, ranks: _lora.Ranks, key: jax.Array) -> nnx.Module:
    """See `pallas_te.layers.add_lora`."""
    model = nnx.clone(model, graph=True)
    kernels = list(_kernels(model))
    ranks.check(path for path, _, _ in kernels)
    for (path, layer, name), own_key in zip(kernels, jax.random.split(key, len(kernels)), strict=True):
        if adapter_of(layer, name) is not None:
            raise ValueError(_lora.ALREADY)
        if rank := ranks[path]:
            setattr(layer, name + LORA, _module(layer, name, rank, own_key))
    return model


def _module(layer: Any, name: str, rank: int, key: jax.Array) -> nnx.LoRA:
    shape = getattr(layer, name).get_value().shape
    depth = len(shape) - layer._ranks[layer._names.index(name)]  # Layers that were made under `vmap` are a stack.
    outputs_start = depth + len(getattr(layer, "axis", (-1,)))
    fan_in, fan_out = math.prod(shape[depth:outputs_start]), math.prod(shape[outputs_start:])
    a, b = _lora.initial(key, shape[:depth], fan_in, rank, fan_out)
    return nnx.LoRA(fan_in, rank, fan_out, a_initializer=lambda *_: a, b_initializer=lambda *_: b, rngs=nnx.Rngs(0))


def merge(model: nnx.Module, key: jax.Array) -> tuple[nnx.Module, int]:
    """The merged copy, and how many adapters it had."""
    model, count = nnx.clone(model, graph=True), 0
    for _, layer, name in list(_kernels(model)):
        if (adapter := adapter_of(layer, name)) is not None:
            kernel, count = getattr(layer, name), count + 1
            # In a variable of its own, since the old one may be tied to another layer.
            setattr(layer, name, kernel := kernel.copy())
            kernel.set_raw_value(merging.merged_in_place(kernel.get_value(), adapter, jax.random.fold_in(key, count)))
            delattr(layer, name + LORA)
    return model, count
