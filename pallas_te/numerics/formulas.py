"""The elementwise maths of norms and activations, written once for kernels and twins.

A formula is a hashable callable on float32 arrays of one shape: tiles in a kernel, whole
arrays in a twin. A gated activation's two halves come and go as a tuple of *parts*.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

type Parts = tuple[jax.Array, ...]


class Formula(Hashable, Protocol):
    """What `kernels.cast` can fuse with a cast."""

    @property
    def name(self) -> str:
        """Goes into the kernel's name."""

    @property
    def __call__(self) -> Callable[..., jax.Array | Parts]: ...


@dataclasses.dataclass(frozen=True)
class Identity:
    """The input itself."""

    name = ""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


@dataclasses.dataclass(frozen=True)
class Add:
    """A residual connection."""

    name = "add"

    def __call__(self, x: jax.Array, residual: jax.Array) -> jax.Array:
        return x + residual


@dataclasses.dataclass(frozen=True)
class Dequantize:
    """Codes that are to be cast again, with blocks in the other direction."""

    name = "dequantize"

    def __call__(self, codes: jax.Array, scale_inv: jax.Array) -> jax.Array:
        return codes * scale_inv


def _sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def _gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The tanh form, through (1 + tanh(u)) / 2 = sigmoid(2u): the GPU's tanh has only 11 good bits.
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    square = x * x
    s = _sigmoid(x * (linear + cubic * square))
    return x * s, s + x * s * (1 - s) * (linear + 3 * cubic * square)


def _silu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    s = _sigmoid(x)
    return x * s, s + x * s * (1 - s)


def _relu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.maximum(x, 0.0), jnp.where(x > 0, jnp.float32(1), jnp.float32(0))


def _squared_relu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    positive = jnp.maximum(x, 0.0)
    return positive * positive, 2 * positive


# Each gives a value and a slope; the compiler drops whichever is unused.
_PLAIN = {"gelu": _gelu, "silu": _silu, "relu": _relu, "squared_relu": _squared_relu}
_GATED = {"geglu": _gelu, "swiglu": _silu, "reglu": _relu, "squared_reglu": _squared_relu}
ACTIVATIONS = _PLAIN | _GATED


@dataclasses.dataclass(frozen=True)
class Activation:
    """`f(z[0])`, or `f(z[0]) * z[1]` if gated."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, got {self.name!r}.")

    @property
    def parts(self) -> int:
        """How many inputs make one output."""
        return 2 if self.name in _GATED else 1

    def __call__(self, z: Parts) -> jax.Array:
        value, _ = ACTIVATIONS[self.name](z[0])
        return value * z[1] if self.parts == 2 else value


@dataclasses.dataclass(frozen=True)
class ActivationGradient:
    """The gradient of an activation's input, given its output's."""

    activation: Activation

    @property
    def name(self) -> str:
        return f"{self.activation.name}_backward"

    def __call__(self, z: Parts, dy: jax.Array) -> Parts:
        value, slope = ACTIVATIONS[self.activation.name](z[0])
        return (dy * z[1] * slope, dy * value) if self.activation.parts == 2 else (dy * slope,)


@dataclasses.dataclass(frozen=True)
class RotaryGradient:
    """Turns a gradient back by `position * speed`. `partner` is the pair's other feature, whose speed is opposite."""

    name = "rotary_backward"

    def __call__(self, dy: jax.Array, partner: jax.Array, position: jax.Array, speed: jax.Array) -> jax.Array:
        # The GPU's sine and cosine are good only within one turn. 2 pi is taken off in two parts, of which the
        # first has so few bits that its multiples are exact.
        angle, leading = position * speed, 6.28125
        turns = lax.round(angle * (0.5 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN)
        angle = angle - turns * leading - turns * (2 * math.pi - leading)
        return dy * jnp.cos(angle) + partner * jnp.sin(angle)


def centre(x: jax.Array, mean: jax.Array | None) -> jax.Array:
    """RMSNorm has no mean."""
    return x if mean is None else x - mean


@dataclasses.dataclass(frozen=True)
class Norm:
    """LayerNorm (`centred`) or RMSNorm, given each row's statistics."""

    centred: bool
    epsilon: float = 1e-6
    zero_centered: bool = False

    @property
    def name(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def weigh(self, x: jax.Array, scale: jax.Array | None) -> jax.Array:
        """Multiplies by the learned scale."""
        if scale is None:
            return x
        return x * (scale + 1 if self.zero_centered else scale)

    def __call__(
        self,
        x: jax.Array,
        rstd: jax.Array,
        mean: jax.Array | None = None,
        scale: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        y = self.weigh(centre(x, mean) * rstd, scale)
        return y if bias is None else y + bias


@dataclasses.dataclass(frozen=True)
class Moment:
    """The term whose row mean is a norm's mean (`order` 1) or its variance (`order` 2)."""

    order: int

    @property
    def name(self) -> str:
        return f"norm_moment{self.order}"

    def __call__(self, x: jax.Array, mean: jax.Array | None = None) -> jax.Array:
        x = centre(x, mean)
        return x if self.order == 1 else x * x


@dataclasses.dataclass(frozen=True)
class NormProjections:
    """The terms whose row means the gradient of a norm's input needs: `(along, offset)`."""

    norm: Norm

    @property
    def name(self) -> str:
        return f"{self.norm.name}_projections"

    def __call__(
        self,
        x: jax.Array,
        dy: jax.Array,
        rstd: jax.Array,
        mean: jax.Array | None = None,
        scale: jax.Array | None = None,
    ) -> Parts:
        g = self.norm.weigh(dy, scale)
        along = g * (centre(x, mean) * rstd)
        return (along, g) if self.norm.centred else (along,)


@dataclasses.dataclass(frozen=True)
class NormGradient:
    """The gradient of a norm's input, given the row means of `NormProjections`."""

    norm: Norm

    @property
    def name(self) -> str:
        return f"{self.norm.name}_backward"

    def __call__(
        self,
        x: jax.Array,
        dy: jax.Array,
        rstd: jax.Array,
        along: jax.Array,
        mean: jax.Array | None = None,
        offset: jax.Array | None = None,
        scale: jax.Array | None = None,
    ) -> jax.Array:
        return (centre(self.norm.weigh(dy, scale), offset) - centre(x, mean) * rstd * along) * rstd


@dataclasses.dataclass(frozen=True)
class NormParameterTerms:
    """The terms whose column sums are the gradients of a norm's scale and bias."""

    name = "norm_parameters"

    def __call__(self, x: jax.Array, dy: jax.Array, rstd: jax.Array, mean: jax.Array | None = None) -> Parts:
        return dy * (centre(x, mean) * rstd), dy
