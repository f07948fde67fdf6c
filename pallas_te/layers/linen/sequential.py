"""Linen's `Sequential`, and the small layers that it fuses with norms and dense layers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from pallas_te.layers import _sequential, _shared
from pallas_te.layers._shared import ZEROS, Initializer, Sizes
from pallas_te.layers.linen.basic import Dense, DenseGeneral, LayerNorm, RMSNorm, declare, features_of, rounding_key
from pallas_te.ops.context import INHERIT, RecipeLike
from pallas_te.ops.stages.base import Stage
from pallas_te.sharding.axes import AxesLike
from pallas_te.sharding.tensors import OutSharding


class Activation(nn.Module):
    """One of `pallas_te.norm_mlp`'s activations, computed in float32.

    Attributes:
      activation: Its name. If gated, it activates the first half of the last dimension, and multiplies by the second.
      stacked: Take `(..., parts, features)` instead, so that a mesh can split `features` without parting the halves.
    """

    activation: str
    stacked: bool = dataclasses.field(default=False, kw_only=True)

    def __call__(self, x: Any) -> Any:
        return _sequential.apply_run([self], x)

    @nn.nowrap
    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.activation_stages(self, x)


class Bias(nn.Module):
    """Adds the parameter `bias`, of shape `features` (default: x's last size). The dtype stays x's."""

    features: Sizes | None = None
    param_dtype: DTypeLike = jnp.float32
    bias_init: Initializer = ZEROS

    def __call__(self, x: Any) -> Any:
        return _sequential.apply_run([self], x)

    @nn.compact
    def _stages(self, x: Any) -> list[Stage]:
        shape = _shared.as_tuple(features_of(x) if self.features is None else self.features)
        return _sequential.bias_stages(x, declare(self, {"bias": _shared.Parameter(shape, self.bias_init)}))


class Quantize(nn.Module):
    """Casts as the recipe casts a dense layer's input, its output's gradient, or both. With no recipe it does nothing.

    It keeps no state: under delayed scaling it takes the tensor's own amax, unless it is fused into a `Dense`.

    Attributes:
      forward: Return a `QuantizedTensor`.
      backward: Round the gradient to the recipe's format.
      recipe: A `Recipe`, `None`, or `INHERIT` for `autocast`'s.
    """

    forward: bool = True
    backward: bool = False
    recipe: RecipeLike = INHERIT

    def __call__(self, x: Any, *, amax_axes: AxesLike = None) -> Any:
        return _sequential.apply_run([self], x, amax_axes=amax_axes)

    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.quantize_stages(self, x, lambda: rounding_key(self))


class Sequential(nn.Sequential):
    """Flax's `Sequential`, which fuses neighbouring norms, dense layers, biases, activations and `Quantize`s.

    Any other module or function ends a fused run, and is called as Flax would call it.

    >>> import jax
    >>> mlp = Sequential([RMSNorm(), Dense(32, use_bias=False), Activation("swiglu"), Dense(8, use_bias=False)])
    >>> jax.tree.map(jnp.shape, jax.eval_shape(mlp.init, jax.random.key(0), jnp.ones((2, 8)))["params"])
    {'layers_0': {'scale': (8,)}, 'layers_1': {'kernel': (8, 32)}, 'layers_3': {'kernel': (16, 8)}}
    """

    @nn.compact
    def __call__(self, *args: Any, out_sharding: OutSharding = None, amax_axes: AxesLike = None, **kwargs: Any) -> Any:
        """Applies the layers in order. `out_sharding` is the result's, and `amax_axes` reaches every fused layer."""
        if not self.layers:
            raise ValueError("Sequential needs at least one layer, got none.")
        first, *others = _FUSER.functions(self.layers, kwargs, out_sharding, amax_axes)
        y = first(*args, **kwargs)
        for function in others:
            if isinstance(y, tuple):
                y = function(*y)
            elif isinstance(y, dict):
                y = function(**y)
            else:
                y = function(y)
        return y


_FUSER = _sequential.Fuser((LayerNorm, RMSNorm, Dense, DenseGeneral, Bias, Activation, Quantize), (Dense, Sequential))
