"""`add_lora` and `merge_lora`, for models of either Flax API."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

from pallas_te.layers._lora import Ranks
from pallas_te.layers.linen import lora as linen_lora
from pallas_te.layers.nnx import lora as nnx_lora
from pallas_te.ops.stages import noise


def add_lora(
    model: nnx.Module | nn.Module,
    /,
    *args: Any,
    rank: int | None,
    key: jax.Array,
    rules: Mapping[str, int | None] | None = None,
    **kwargs: Any,
) -> Any:
    """Gives the dense kernels of pallas_te's layers low-rank adapters: `x @ kernel + (x @ a) @ b`.

    The kernels may be frozen. `b` starts at zero, and the adapters are float32 and are never quantized.

    Args:
      model: An NNX or a Linen module. It is left as it is.
      *args: For Linen, the arguments of `apply`: the variables and an example, of which only the shapes are used.
      rank: That of each adapter, or `None` for none but those that `rules` give.
      key: For the initial values.
      rules: Other ranks, or `None`, by a pattern of the kernel's path, as in `convert`: `{"*/out": None}`.
      **kwargs: For Linen, those of `apply`.

    Returns:
      In NNX a copy of the model, whose adapters are `nnx.LoRAParam`s. In Linen the variables, with a `"lora"`
      collection. Differentiate only those.

    >>> from pallas_te import layers
    >>> model = add_lora(layers.nnx.Dense(16, 4, rngs=nnx.Rngs(0)), rank=2, key=jax.random.key(0))
    >>> [factor.shape for factor in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))]
    [(16, 2), (2, 4)]
    """
    ranks, key = Ranks.of(rank, rules), noise.checked(key)
    if isinstance(model, nn.Module):
        return linen_lora.add(model, ranks, key, args, kwargs)
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an instance of nnx.Module or of linen.Module, got a {type(model).__name__}.")
    if args or kwargs:
        raise TypeError("An NNX model needs no example. Give add_lora only rank=, key= and rules=.")
    return nnx_lora.add(model, ranks, key)


def merge_lora[Model](model: Model, key: jax.Array | None = None) -> Model:
    """Adds the adapters from `add_lora` into their kernels, and removes them. A frozen kernel is quantized again.

    Args:
      model: An NNX module, or Linen variables. It is left as it is.
      key: For frozen kernels, which are rounded stochastically: rounding to nearest would undo every update of less
        than half a step of the format. The default is a fixed key.

    Returns:
      A copy with the parameter tree that the model had before `add_lora`, except that a merged kernel is no longer
      tied to any other variable.
    """
    key = jax.random.key(0) if key is None else noise.checked(key)
    merged: Any
    if isinstance(model, nnx.Module):
        merged, count = nnx_lora.merge(model, key)
    elif isinstance(model, Mapping) and "params" in model:
        merged, count = linen_lora.merge(model, key)
    else:
        raise TypeError(f"model must be an nnx.Module or Linen variables, got a {type(model).__name__}.")
    if not count:
        raise ValueError("The model has no adapters from add_lora to merge.")
    return merged
