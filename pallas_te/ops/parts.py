"""The parts that ops and layers are described in. `fusion` turns a list of them into chains."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pallas_te.numerics.formulas import Activation, Norm
from pallas_te.numerics.recipe import Quantizer, Recipe
from pallas_te.ops.bounds import Bounds
from pallas_te.sharding.axes import Axes
from pallas_te.sharding.planning import Groups


def like(x: Any, shape: tuple[int, ...] | None = None, dtype: np.dtype | None = None) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an array or a `QuantizedTensor`, or others in their place."""
    return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype if dtype is None else dtype)


@dataclasses.dataclass(frozen=True)
class Part:
    """One operation, with its parameters."""

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        """What it makes of an input like `x`, leaving any gather or scatter aside."""
        return like(x)


@dataclasses.dataclass(frozen=True)
class NormPart(Part):
    """Normalizes the last dimension, which the manual `feature_axes` split."""

    norm: Norm
    scale: Any
    bias: Any
    dtype: np.dtype
    feature_axes: Axes = ()
    bias_name: str = "bias"

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        return like(x, dtype=self.dtype)


@dataclasses.dataclass(frozen=True)
class ProductPart(Part):
    """Contracts the input's last `contracted` dimensions, with `batch` leading ones shared with the kernel.

    Attributes:
      axes: The keyword arguments of `arguments.manual_collectives`.
      names: What errors call the input, the kernel and the bias.
      key: For stochastic rounding.
      bounds: For a product that is a chain by itself.
    """

    kernel: Any
    bias: Any
    dtype: np.dtype
    recipe: Recipe | None
    batch: int = 0
    contracted: int = 1
    axes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    names: tuple[str, str, str] = ("x", "kernel", "bias")
    key: Any = None
    bounds: Bounds = dataclasses.field(default_factory=Bounds)

    @property
    def features(self) -> tuple[int, ...]:
        """The shape of the outputs."""
        return self.kernel.shape[self.batch + self.contracted :]

    @property
    def is_over_features(self) -> bool:
        """Whether it contracts just the dimension that a norm, an activation or a cast works along."""
        return (self.batch, self.contracted) == (0, 1)

    def groups(self, x: Any) -> Groups:
        if min(x.ndim, self.kernel.ndim) < (shared := self.batch + self.contracted):
            raise ValueError(
                f"x and the kernel need at least {self.contracted} dimension(s) to contract, "
                f"got {x.shape} and {self.kernel.shape}."
            )
        return Groups(self.batch, x.ndim - shared, self.contracted, self.kernel.ndim - shared)

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        return like(x, x.shape[: self.batch + self.groups(x).m] + self.features, self.dtype)


@dataclasses.dataclass(frozen=True)
class ActivationPart(Part):
    """Takes its parts from the last dimension but one if they are `stacked`, or else as halves of the last."""

    activation: Activation
    stacked: bool

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        name, parts = self.activation.name, self.activation.parts
        if self.stacked and x.shape[-2:-1] != (parts,):
            raise ValueError(f"With stacked=True, {name!r} takes shape (..., {parts}, features), got {x.shape}.")
        if not self.stacked and (not x.shape or x.shape[-1] % parts):
            features = "features" if parts == 1 else f"{parts} * features"
            raise ValueError(f"{name!r} takes shape (..., {features}), got {x.shape}.")
        return like(x, x.shape[:-2] + x.shape[-1:] if self.stacked else (*x.shape[:-1], x.shape[-1] // parts))


@dataclasses.dataclass(frozen=True)
class BiasPart(Part):
    """Adds to the last dimensions, in float32, and keeps the input's dtype."""

    bias: jax.Array

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        if x.shape[max(x.ndim - self.bias.ndim, 0) :] != self.bias.shape:
            raise ValueError(f"A bias of shape {self.bias.shape} needs an input that ends in it, got {x.shape}.")
        return like(x)


@dataclasses.dataclass(frozen=True)
class CastPart(Part):
    """Casts for a sum over the last dimension, which the manual `feature_axes` split."""

    quantizer: Quantizer
    feature_axes: Axes = ()
    key: Any = None


@dataclasses.dataclass(frozen=True)
class GradientCastPart(Part):
    """Passes its input on, and rounds the gradient."""

    quantizer: Quantizer
    key: Any = None
