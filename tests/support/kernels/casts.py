"""Runs a cast variant as training would, on a value that the oracle also computes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.harness.variants import CastOperands, CastVariant
from pallas_te.kernels.cast import measure, sweep
from pallas_te.kernels.expression import Dims, Expression, SweepRequest
from pallas_te.kernels.heads import Heads
from pallas_te.numerics.formulas import Activation, ActivationGradient, Identity, Norm, RotaryGradient
from pallas_te.ops.stages import noise
from tests.support import oracle

MATRIX = Dims(0, 1, 1)


class Example(NamedTuple):
    """A variant at one shape."""

    variant: CastVariant
    shape: tuple[int, ...] = (70, 128)
    dtype: type = jnp.bfloat16
    dims: Dims = MATRIX

    def value(self):
        """The expression, and its value in float64."""
        match formula := self.variant.formula:
            case Identity():
                x = oracle.uneven(0, *self.shape, dtype=self.dtype)
                return Expression.of(x, self.dims), oracle.f64(x)
            case Norm():
                return _normed(formula, self.shape, self.dtype)
            case Activation():
                return _activated(formula, self.shape, self.dtype)[0]
            case ActivationGradient():
                return _activated(formula.activation, self.shape, self.dtype)[1]
            case RotaryGradient():
                return _turned_back(self.shape[0], self.dtype)
        raise TypeError(f"The oracle does not know {formula}.")

    def grown(self):
        """An abstract value with the same dtypes and raggedness, and enough rows to fill the GPU."""
        value, _ = self.value()

        def grow(x):
            shape = list(x.shape)
            shape[value.dims.batch] += 128 * 300
            return jax.ShapeDtypeStruct(shape, x.dtype)

        matrices, per_row = jax.tree.map(grow, (value.matrices, value.per_row))
        return Expression(matrices, per_row, value.per_column, value.formula, value.dims)


def _turned_back(rows, dtype):
    """Two groups of two query heads, a key head and a value head."""
    q, (k, v) = oracle.normal(0, rows, 2, 2, 128, dtype=dtype), oracle.normal(1, 2, rows, 2, 128, dtype=dtype)
    position, frequency = np.arange(rows, dtype=np.float32) * 37, 2 ** -(np.arange(64, dtype=np.float32) % 6)
    turning = np.float32([1, 1, 1, 0])[:, None] * np.ones((2, 1, 1), np.float32)
    first, second = np.split(
        np.concatenate([oracle.f64(q), oracle.f64(k)[:, :, None], oracle.f64(v)[:, :, None]], axis=2), 2, axis=-1
    )
    pairs = (first + 1j * second) * np.exp(-1j * oracle.f64(position)[:, None, None, None] * turning * frequency)
    matrices = {"dy": Heads(q, k, v), "partner": Heads(q, k, v, is_swapped=True)}
    per_column = {"speed": jnp.asarray(turning * np.concatenate([frequency, -frequency]))}
    value = Expression(matrices, {"position": jnp.asarray(position)}, per_column, RotaryGradient(), Dims(0, 1, 3))
    return value, np.concatenate([pairs.real, pairs.imag], axis=-1)


def _normed(norm, shape, dtype):
    x, (scale, bias) = oracle.uneven(0, *shape, dtype=dtype), oracle.normal(1, 2, shape[1], dtype=np.float32)
    mean = oracle.f64(x).mean(-1) if norm.centred else np.zeros(shape[0])
    per_row = {"rstd": (np.square(oracle.f64(x) - mean[:, None]).mean(-1) + 1e-6) ** -0.5}
    per_column = {"scale": scale}
    if norm.centred:
        per_row["mean"] = mean
        # A padded row would come out as the bias, and with this bias, be the largest of its block.
        per_column = {"scale": jnp.abs(scale) + 1, "bias": bias + 50}
    exact, _ = oracle.norm(x, **per_column, centred=norm.centred, zero_centered=norm.zero_centered)
    return Expression({"x": x}, jax.tree.map(jnp.float32, per_row), per_column, norm, MATRIX), exact


def _activated(activation, shape, dtype):
    rows, columns = shape
    z = oracle.uneven(0, rows, oracle.ACTIVATIONS[activation.name], columns, dtype=dtype)
    dy = oracle.uneven(1, rows, columns, dtype=dtype)
    y, pullback = oracle.activation(activation.name, z)
    forward = Expression({"z": z}, {}, {}, activation, MATRIX)
    backward = Expression({"z": z, "dy": dy}, {}, {}, ActivationGradient(activation), MATRIX)
    return (forward, y), (backward, pullback(dy))


def given_scale(variant):
    """What `run` gives a variant that takes a global scale. Only the largest values saturate."""
    return variant.specs[0].format.top // 7 + 1


def run(target, variant, value):
    """First finds whatever amaxes `variant` takes, with the same target."""
    if variant.job != "cast":
        return variant.run(target, value, CastOperands())
    operands = CastOperands(noise=_noise(variant, value))
    if variant.scheme.is_global and variant.given:
        operands = operands._replace(scale=jnp.float32(given_scale(variant)))
    elif variant.scheme.is_global:
        operands = operands._replace(amax=sweep(target, value, SweepRequest(amax=True)).amax)
    elif variant.scheme.is_two_level:
        plain = sweep(target, value, SweepRequest(amax=True)).amax
        amaxes = (measure(target, value, (spec,))[0] if spec.rotated else plain for spec in variant.specs)
        operands = operands._replace(amaxes=tuple(amaxes))
    elif variant.given or variant.scheme.is_per_row:
        operands = operands._replace(amaxes=measure(target, value, variant.specs))
    return variant.run(target, value, operands)


def _noise(variant, value):
    if variant.rounding != "stochastic":
        return None
    seeds, whole = noise.seeds_from(jax.random.key(0)), ((),) * len(value.shape)
    rows = value.dims.batch + value.dims.rows
    return tuple(noise.of_shard(seeds[index], value.shape, rows, whole) for index in range(len(variant.specs)))


def k_major(spec, data, exact):
    """Codes, and the exact `(batch, rows, columns)` that they stand for, both as `(batch, free, contracted)`."""
    data = np.asarray(data).reshape((exact.mT if spec.transposed else exact).shape)
    return data if spec.transposed == spec.contracts_rows else data.mT, exact.mT if spec.contracts_rows else exact
