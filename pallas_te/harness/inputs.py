"""Random operands, described first and drawn only when something runs."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_te.kernels.expression import MATRIX, Dims, Expression
from pallas_te.kernels.heads import HEAD_MULTIPLE, Heads
from pallas_te.kernels.matmul.config import Problem
from pallas_te.numerics import microscaling
from pallas_te.numerics.delayed import history
from pallas_te.numerics.formats import Format
from pallas_te.numerics.formulas import Activation, ActivationGradient, Add, Formula, Identity, Norm, RotaryGradient
from pallas_te.numerics.nvfp4 import TwoLevel
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.scheme import BLOCK_SIZE, ScaleScheme
from pallas_te.numerics.tiling import Shape

# Below this, drawing on the host is quicker than compiling a generator for the shape.
_HOST_ELEMENTS = 2**20


@dataclasses.dataclass(frozen=True)
class Random:
    """An array of normally distributed values, clipped to what `dtype` holds."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def codes(cls, shape: tuple[int, ...], format: Format) -> "Random":
        """Codes spread as current scaling spreads a normal tensor's."""
        return cls(shape, format.dtype, deviation=format.max / 5)

    def _from_normal(self, normal: Any) -> Any:
        values, is_integer = normal * self.deviation + self.mean, jnp.issubdtype(self.dtype, jnp.integer)
        limit = float(jnp.iinfo(self.dtype).max if is_integer else jnp.finfo(self.dtype).max)
        return (values.round() if is_integer else values).clip(-limit, limit).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Constant(Random):
    """Values that are not random at all, but that a program is to get at run time."""

    values: Any = None

    @classmethod
    def of(cls, values: Any, dtype: DTypeLike) -> "Constant":
        return cls(np.shape(values), dtype, values=values)

    def _from_normal(self, normal: Any) -> Any:
        return np.array(self.values, self.dtype)


class Ties(Random):
    """Multiples of 1/64. At `SCALE` half of them are ties, the only values on which two roundings differ."""

    SCALE = 32

    def _from_normal(self, normal: Any) -> Any:
        return (((normal * self.deviation + self.mean) * 64).round() / 64).astype(self.dtype)


class SmallIntegers(Random):
    """Codes so small that even Hopper's short accumulator holds a long sum of their products exactly."""

    @classmethod
    def codes(cls, shape: tuple[int, ...], format: Format) -> "Random":
        return cls(shape, format.dtype, deviation=2.0)

    def _from_normal(self, normal: Any) -> Any:
        return (normal * self.deviation).round().clip(-4, 4).astype(self.dtype)


class PowersOfTwo(Random):
    """Any of the three powers of two nearest to the mean."""

    def _from_normal(self, normal: Any) -> Any:
        step = 1.0 + (normal > 0.5) - 0.5 * (normal < -0.5)
        return (step * 2.0 ** round(math.log2(self.mean))).astype(self.dtype)


class _Words(Random):
    """The bits of random floats, which a kernel hashes before it uses them."""

    def _from_normal(self, normal: Any) -> Any:
        return normal.view(self.dtype)


class SquareScales(Random):
    """Equal over each block of the last dimension, as the scales of square blocks are stored."""

    def _from_normal(self, normal: Any) -> Any:
        return super()._from_normal(normal[..., np.arange(self.shape[-1]) // BLOCK_SIZE * BLOCK_SIZE])


class _SquarePowersOfTwo(SquareScales, PowersOfTwo):
    """Both at once."""


class MXScales(Random):
    """Words of four E8M0 bytes. Each is any of four powers of two about the mean, so a misplaced one shows."""

    def _from_normal(self, normal: Any) -> Any:
        bits, lowest = normal.view(self.dtype), 127 + round(math.log2(self.mean)) - 2
        return sum((lowest + ((bits >> 2 * byte) & 3)) << 8 * byte for byte in range(microscaling.PER_WORD))


class E4M3Scales(Random):
    """Words of four E4M3 bytes, from 0.5 to 7.5. With no `deviation`, each is one of four powers of two."""

    def _from_normal(self, normal: Any) -> Any:
        bits, mask = normal.view(self.dtype), 0b11111 if self.deviation else 0b11000
        return sum((0x30 + ((bits >> 5 * byte) & mask)) << 8 * byte for byte in range(microscaling.PER_WORD))


class Tokens(Random):
    """Indices below `deviation`, spread about evenly."""

    def _from_normal(self, normal: Any) -> Any:
        return (abs(normal) * 8 * self.deviation).astype(self.dtype) % int(self.deviation)


class History(Random):
    """Delayed scaling's state after one step. An empty one would take current scaling's amax passes."""

    def _from_normal(self, normal: Any) -> Any:
        return _after_one_step(jnp.zeros(self.shape, self.dtype), super()._from_normal(normal[..., 0]))


_after_one_step = jax.jit(history.pushed)


def matmul_scales(
    problem: Problem, scheme: ScaleScheme, means: Sequence[float], powers_of_two: bool = False
) -> list[Any]:
    """Both operands' inverse scales, which spread about these means: by a tenth, unless they are powers of two."""
    batch, m, n, k = problem
    leading = (batch,) if scheme.is_per_row else (batch, -(-k // scheme.span))
    if scheme.is_two_level:
        words = (E4M3Scales((*leading, rows), microscaling.WORD, deviation=not powers_of_two) for rows in (m, n))
        tensors = ((PowersOfTwo if powers_of_two else Random)((), jnp.float32, mean / 3, mean / 30) for mean in means)
        return list(map(TwoLevel, words, tensors))
    if scheme.is_packed:
        return [MXScales((*leading, rows), microscaling.WORD, mean) for rows, mean in zip((m, n), means, strict=True)]
    plain, square = (PowersOfTwo, _SquarePowersOfTwo) if powers_of_two else (Random, SquareScales)
    kinds = plain, square if scheme.is_2d else plain
    return [
        kind(() if scheme.is_global else (*leading, rows), jnp.float32, mean, mean / 10)
        for kind, rows, mean in zip(kinds, (m, n), means, strict=True)
    ]


def norm_inputs(norm: Norm, dtype: np.dtype, shape: Shape) -> tuple[Random, dict[str, Random], dict[str, Random]]:
    """The input, the parameters, and statistics like the input's."""
    rows, columns = shape[:1], shape[1:]
    parameters = {"scale": Random(columns, dtype, 0.0 if norm.zero_centered else 1.0, 0.2)}
    statistics = {"rstd": Random(rows, jnp.float32, 1.0, 0.1)}
    if norm.centred:
        parameters["bias"] = Random(columns, dtype)
        statistics["mean"] = Random(rows, jnp.float32, 0.5, 0.1)
    return Random(shape, dtype, mean=0.5), parameters, statistics


def array_value(x: Any) -> Expression:
    """An array, whose last two dimensions are its rows and columns."""
    return Expression.of(x, Dims(len(x.shape) - 2, 1, 1))


def value_of(formula: Formula, dtype: np.dtype, shape: Shape, with_ties: bool = False) -> Expression:
    """`formula` of `Random` arrays. For an activation's gradient, `shape` is that of the activation's output."""
    matrices: dict[str, Any]
    per_row: dict[str, Any] = {}
    per_column: dict[str, Any] = {}
    match formula:
        case Identity():
            return array_value(Ties(shape, dtype, deviation=1.5) if with_ties else Random(shape, dtype))
        case Add():
            matrices = {"x": Random(shape, dtype), "residual": Random(shape, dtype)}
        case RotaryGradient():
            return _rotary_gradient(dtype, *shape)
        case Norm():
            x, per_column, per_row = norm_inputs(formula, dtype, shape)
            matrices = {"x": x}
        case Activation():
            matrices = {"z": Random((shape[0], formula.parts, shape[1]), dtype)}
        case ActivationGradient():
            matrices = value_of(formula.activation, dtype, shape).matrices | {"dy": Random(shape, dtype)}
        case _:
            raise TypeError(f"No random inputs are described for {formula}. Add them to value_of.")
    return Expression(matrices, per_row, per_column, formula, MATRIX)


def _rotary_gradient(dtype: np.dtype, rows: int, columns: int) -> Expression:
    """With four query heads to a group, as in Llama 3, and as many whole groups as `columns` need."""
    group, size = 4, HEAD_MULTIPLE
    kv_heads = -(-columns // ((group + 2) * size))
    kv = Random((rows, kv_heads, size), dtype)
    heads = Heads(Random((rows, kv_heads, group, size), dtype), kv, kv)
    matrices = {"dy": heads, "partner": dataclasses.replace(heads, is_swapped=True)}
    # Power-of-two speeds make each angle exact, however a compiler fuses its arithmetic.
    per_row: dict[str, Any] = {"position": Random((rows,), jnp.float32, 4096, 1024)}
    per_column: dict[str, Any] = {"speed": PowersOfTwo(heads.shape[1:], jnp.float32, 0.5)}
    return Expression(matrices, per_row, per_column, RotaryGradient(), Dims(0, 1, 3))


def first_matrix(value: Expression) -> jax.Array:
    """The input whose dtype and shape name a case or a workload."""
    return next(iter(value.matrices.values()))


def noise_for(value: Expression) -> Noise:
    """The words that round one set of `value`'s codes stochastically."""
    rows = value.dims.batch + value.dims.rows
    halves: Any = (_Words(shape, jnp.int32) for shape in (value.shape[:rows], value.shape[rows:]))
    return Noise(*halves)


@functools.partial(jax.jit, static_argnums=0)
def _draw_on_device(spec: Random, seed: int) -> jax.Array:
    return spec._from_normal(jax.random.normal(jax.random.key(seed), spec.shape, jnp.float32))


def draw(specs: Any, rng: np.random.Generator) -> Any:
    """Replaces each `Random` in a pytree by an array on the default device."""

    def one(spec: Random) -> jax.Array:
        if math.prod(spec.shape) > _HOST_ELEMENTS:
            return _draw_on_device(spec, int(rng.integers(2**31)))
        return jnp.asarray(spec._from_normal(rng.standard_normal(spec.shape, np.float32)))

    return jax.tree.map(one, specs)


def abstract(specs: Any) -> Any:
    """Replaces each `Random` in a pytree by its shape and dtype."""
    return jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), specs)
