"""NNX's `Sequential`, and the small layers that it fuses with norms and dense layers."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_te.layers import _sequential, _shared
from pallas_te.layers._shared import ROUNDING, ZEROS, Initializer, Sizes
from pallas_te.layers.nnx.basic import Dense, DenseGeneral, Layer, LayerNorm, RMSNorm, rounding_key
from pallas_te.numerics import formulas
from pallas_te.ops.context import INHERIT, RecipeLike
from pallas_te.ops.stages.base import Stage
from pallas_te.sharding.axes import AxesLike
from pallas_te.sharding.tensors import OutSharding


class Activation(nnx.Module):
    """One of `pallas_te.norm_mlp`'s activations, computed in float32.

    Args:
      activation: Its name. If gated, it activates the first half of the last dimension, and multiplies by the second.
      stacked: Take `(..., parts, features)` instead, so that a mesh can split `features` without parting the halves.
    """

    def __init__(self, activation: str, *, stacked: bool = False) -> None:
        self.activation, self.stacked = activation, stacked
        formulas.Activation(activation)  # Checks the name.

    def __call__(self, x: Any) -> Any:
        return _sequential.apply_run([self], x)

    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.activation_stages(self, x)


class Bias(Layer):
    """Adds the parameter `bias` to the last dimensions, which have the sizes `features`. The dtype stays x's."""

    def __init__(
        self, features: Sizes, *, param_dtype: DTypeLike = jnp.float32, bias_init: Initializer = ZEROS, rngs: nnx.Rngs
    ) -> None:
        self._declare({"bias": _shared.Parameter(_shared.as_tuple(features), bias_init)}, param_dtype, rngs)

    def __call__(self, x: Any) -> Any:
        return _sequential.apply_run([self], x)

    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.bias_stages(x, self._values())


class Quantize(nnx.Module):
    """Casts as the recipe casts a dense layer's input, its output's gradient, or both. With no recipe it does nothing.

    It keeps no state: under delayed scaling it takes the tensor's own amax, unless it is fused into a `Dense`.

    Args:
      forward: Return a `QuantizedTensor`.
      backward: Round the gradient to the recipe's format.
      recipe: A `Recipe`, `None`, or `INHERIT` for `autocast`'s.
      rngs: For a recipe that rounds stochastically.
    """

    def __init__(
        self,
        forward: bool = True,
        backward: bool = False,
        *,
        recipe: RecipeLike = INHERIT,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.forward, self.backward, self.recipe = forward, backward, recipe
        _sequential.check_quantize(self)
        if rngs is not None and _shared.rounds_stochastically(self):
            setattr(self, ROUNDING, nnx.RngStream(rngs[ROUNDING](), tag=ROUNDING))

    def __call__(self, x: Any, *, amax_axes: AxesLike = None) -> Any:
        return _sequential.apply_run([self], x, amax_axes=amax_axes)

    def _stages(self, x: Any) -> list[Stage]:
        return _sequential.quantize_stages(self, x, lambda: rounding_key(self))


class Sequential(nnx.Sequential):
    """Flax's `Sequential`, which fuses neighbouring norms, dense layers, biases, activations and `Quantize`s.

    Any other module or function ends a fused run, and is called as Flax would call it.

    >>> rngs = nnx.Rngs(0)
    >>> mlp = Sequential(RMSNorm(8, rngs=rngs), Dense(8, 32, rngs=rngs), Activation("swiglu"), Dense(16, 8, rngs=rngs))
    >>> mlp(jnp.ones((2, 8))).shape
    (2, 8)
    """

    def __call__(self, *args: Any, out_sharding: OutSharding = None, amax_axes: AxesLike = None, **kwargs: Any) -> Any:
        """Applies the layers in order. `out_sharding` is the result's, and `amax_axes` reaches every fused layer."""
        functions = _FUSER.functions(list(self.layers), kwargs, out_sharding, amax_axes)
        return nnx.Sequential(*functions)(*args, **kwargs)


_FUSER = _sequential.Fuser((LayerNorm, RMSNorm, DenseGeneral, Bias, Activation, Quantize), (Dense, Sequential))
