"""The narrow formats that tensors are cast to, and the wide dtypes they are cast from.

The kernels trace `Int.in_low_bits`, so that uses only operations that Mosaic GPU lowers.
"""

import abc
import dataclasses
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

WIDE_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
INT8 = np.dtype(jnp.int8)

# Adding this to a float32 below 2**22 leaves its nearest even integer in the low bits, at full rate on a GPU.
_ROUNDER = np.float32(1.5 * 2**23)
_MAX_INT_BITS = 22


def check_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    """Raises `ValueError` unless argument `name` is an integer in this range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {bounds}, got {value!r}.")


def check_flag(name: str, value: object) -> None:
    """Raises `ValueError` unless argument `name` is a `bool`."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}.")


def brief_repr(value: Any, positional: int = 0) -> str:
    """A dataclass without the fields that have their defaults."""
    fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value)]
    named = (f"{field.name}={held!r}" for field, held in fields[positional:] if held != field.default)
    return f"{type(value).__name__}({', '.join([*(repr(held) for _, held in fields[:positional]), *named])})"


def floor(x: jax.Array) -> jax.Array:
    """`jnp.floor`, which Mosaic GPU lacks."""
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


class Format(abc.ABC):
    """A set of codes."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The dtype that stores them."""

    @property
    @abc.abstractmethod
    def max(self) -> float:
        """The largest finite one."""

    @property
    def top(self) -> float:
        """What a scale takes the bound to."""
        return self.max

    @property
    def limits(self) -> tuple[float, float]:
        """A scaled value outside these counts as clipped."""
        return -self.top, self.top

    @property
    def has_kernels(self) -> bool:
        """Whether tensor cores multiply its dtype."""
        return self.dtype in FORMATS

    @abc.abstractmethod
    def encode(self, scaled: jax.Array) -> jax.Array:
        """The codes of float32 values, which saturate."""


@dataclasses.dataclass(frozen=True, repr=False)
class Float(Format):
    """A float that the hardware has. It rounds to nearest even."""

    name: str
    scalar_type: Any

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.scalar_type)

    @property
    def max(self) -> float:
        return float(jnp.finfo(self.scalar_type).max)

    def encode(self, scaled: jax.Array) -> jax.Array:
        # Without the barrier, the GPU compiler of jax 0.11 deletes a conversion to FP8 that is followed by one back.
        return lax.optimization_barrier(jnp.clip(scaled, -self.max, self.max).astype(self.dtype))

    def __repr__(self) -> str:
        return self.name


class Float8(Float):
    """An 8-bit float. NaN stays NaN."""


class Float4(Float):
    """A 4-bit float, which devices store two to a byte. It has no NaN, so a scale has to carry that."""


@dataclasses.dataclass(frozen=True, repr=False)
class Int(Format):
    """Evenly spaced codes. With B for the bound and M for `2**(bits - 1) - 1`, they are -M to M at scale M / B.

    Attributes:
      bits: From 1 to 22.
      signed: If not, the codes are `floor(x * s)` from 0 to `2**bits - 1`, with s = `2**bits / B`.
      half_shift: The codes are `floor(x * s) + 0.5`, with s = `2**(bits - 1) / B`: all `2**bits` levels, and no zero.
      bound_at: `"center"` takes the bound to the last code, and `"edge"` half a step beyond it.
        Unsigned and half-shifted formats always have it at the edge.

    >>> Int(4).encode(jnp.array([-9.0, -0.5, 1.5, 6.7])).tolist()
    [-7, 0, 2, 7]
    """

    bits: int
    _: dataclasses.KW_ONLY
    signed: bool = True
    half_shift: bool = False
    bound_at: Literal["center", "edge"] = "center"

    def __post_init__(self) -> None:
        check_count("Int's bits", self.bits, 1, _MAX_INT_BITS)
        check_flag("Int's signed", self.signed)
        check_flag("Int's half_shift", self.half_shift)
        if self.bound_at not in ("center", "edge"):
            raise ValueError(f"Int's bound_at must be 'center' or 'edge', got {self.bound_at!r}.")
        if self.half_shift and not self.signed:
            raise ValueError("half_shift centres the codes on zero, so an Int with signed=False cannot have it.")

    @property
    def floors(self) -> bool:
        """Whether a code stands for the step that a value falls in, rather than for the nearest one."""
        return self.half_shift or not self.signed

    @property
    def max(self) -> float:
        return 2.0 ** (self.bits - self.signed) - (0.5 if self.half_shift else 1)

    @property
    def top(self) -> float:
        if self.floors:
            return 2.0 ** (self.bits - self.signed)
        return self.max + 0.5 if self.bound_at == "edge" or not self.max else self.max  # A scale cannot be zero.

    @property
    def limits(self) -> tuple[float, float]:
        return -self.top * self.signed, self.top

    @property
    def dtype(self) -> np.dtype:
        if self.half_shift:
            return np.dtype(jnp.bfloat16 if self.bits <= 8 else jnp.float32)
        kinds = (np.int8, np.int16, np.int32) if self.signed else (np.int8, np.uint8, np.int16, np.int32)
        return np.dtype(next(kind for kind in kinds if self.max <= np.iinfo(kind).max))

    def encode(self, scaled: jax.Array) -> jax.Array:
        if self.half_shift:
            return self._clipped(jnp.floor(scaled) + 0.5).astype(self.dtype)
        bits = self.in_low_bits(scaled)
        return (bits if self.dtype.itemsize < 4 else bits - _ROUNDER.view(np.int32)).astype(self.dtype)

    def in_low_bits(self, scaled: jax.Array) -> jax.Array:
        """Int32 words whose low 22 bits are those of the codes. Not for `half_shift`."""
        return lax.bitcast_convert_type(self._clipped(scaled if self.signed else floor(scaled)) + _ROUNDER, jnp.int32)

    def _clipped(self, x: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.maximum(x, -self.max * self.signed), self.max)

    def __repr__(self) -> str:
        return brief_repr(self, 1)


@dataclasses.dataclass(frozen=True, repr=False)
class MiniFloat(Format):
    """An emulated float with no subnormals. It rounds to nearest even, saturates, and then flushes to zero.

    Infinities and NaN pass through.

    Attributes:
      exp_min: The smallest magnitude is `2**exp_min`.
      exp_max: The largest is `2**exp_max * (2 - 2**-sig_bits)`.
      sig_bits: The bits of the fraction, from 0 to 23.
      scaled: Scale by the power of two that takes the bound into [1, 2). Otherwise the scale is 1.

    >>> MiniFloat(-3, 3, 2).round(jnp.array([0.11, 1.375, 1000.0])).tolist()
    [0.0, 1.5, 14.0]
    """

    exp_min: int
    exp_max: int
    sig_bits: int
    _: dataclasses.KW_ONLY
    scaled: bool = False

    def __post_init__(self) -> None:
        check_count("MiniFloat's exp_min", self.exp_min, -126, 127)
        check_count("MiniFloat's exp_max", self.exp_max, self.exp_min, 127)
        check_count("MiniFloat's sig_bits", self.sig_bits, 0, 23)
        check_flag("MiniFloat's scaled", self.scaled)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.bfloat16 if self.sig_bits <= 7 else jnp.float32)

    @property
    def max(self) -> float:
        return 2.0**self.exp_max * (2 - 2.0**-self.sig_bits)

    @property
    def top(self) -> float:
        return 2 - 2.0**-23

    @property
    def limits(self) -> tuple[float, float]:
        return -self.max, self.max

    def round(self, x: jax.Array) -> jax.Array:
        """Float32 values in this format, as float32."""
        if self.sig_bits:
            size = jnp.abs(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=self.sig_bits))
        else:  # A tie goes up, to the significand 2. `reduce_precision` would go by the exponent's parity.
            size = lax.bitcast_convert_type(
                (lax.bitcast_convert_type(x, jnp.int32) + (1 << 22)) & (0xFF << 23), x.dtype
            )
        size = jnp.minimum(size, self.max)
        return jnp.where(jnp.isfinite(x), jnp.copysign(jnp.where(size < 2.0**self.exp_min, 0.0, size), x), x)

    def encode(self, scaled: jax.Array) -> jax.Array:
        return self.round(scaled).astype(self.dtype)

    def __repr__(self) -> str:
        return brief_repr(self, 3)


E4M3 = Float8("E4M3", jnp.float8_e4m3fn)
E5M2 = Float8("E5M2", jnp.float8_e5m2)
E2M1 = Float4("E2M1", jnp.float4_e2m1fn)
# For each dtype that tensor cores multiply, a format that holds all the codes ever stored in it.
FORMATS: dict[np.dtype, Format] = {format.dtype: format for format in (E4M3, E5M2, E2M1, Int(8))}


def are_float8(*dtypes: np.dtype) -> bool:
    """Whether each dtype is E4M3's or E5M2's."""
    return all(isinstance(FORMATS.get(dtype), Float8) for dtype in dtypes)


def bytes_of(elements: int, dtype: DTypeLike) -> int:
    """What they take on a device. NumPy's `itemsize` is 1 for four bits too."""
    return -(-elements * jax.dtypes.itemsize_bits(dtype) // 8)


def check_format(name: str, value: object) -> None:
    """Raises `TypeError` unless argument `name` is a `Format`."""
    if not isinstance(value, Format):
        raise TypeError(f"{name} must be pallas_te.E4M3 or pallas_te.E5M2, E2M1, an Int or a MiniFloat, got {value!r}.")


def check_wide(name: str, dtype: DTypeLike) -> np.dtype:
    """Returns `dtype`, or raises `TypeError` if the kernels cannot read or write it."""
    if np.dtype(dtype) not in WIDE_DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {np.dtype(dtype).name}.")
    return np.dtype(dtype)
