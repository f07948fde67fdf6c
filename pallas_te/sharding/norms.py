"""Norms whose rows may be split across devices, or too wide for one block.

Whole rows take the row kernels. Otherwise each statistic is a `sweep`, summed
across devices, so the result equals what one device would compute.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_te.kernels import norm as row_kernels
from pallas_te.kernels.expression import Dims, Expression, SweepRequest
from pallas_te.kernels.norm import Arrays, Normalized, Output
from pallas_te.kernels.target import Target
from pallas_te.numerics.formulas import Moment, Norm, NormGradient, NormParameterTerms, NormProjections
from pallas_te.sharding import amax as amaxes
from pallas_te.sharding import auto, cast, collectives, norm_examples
from pallas_te.sharding.axes import Axes


def output(norm: Norm, x: jax.Array, parameters: Arrays, statistics: Arrays) -> Expression:
    """The norm's output, for a kernel to compute when it needs it."""
    return Expression({"x": x}, statistics, parameters, norm, Dims(0, x.ndim - 1, 1))


def forward(
    target: Target, norm: Norm, x: jax.Array, parameters: Arrays, wanted: Output, feature_axes: Axes
) -> Normalized:
    """`kernels.norm.forward`, where the manual `feature_axes` split the last dimension."""

    def on_shards(axes: Axes, x: jax.Array, parameters: Arrays) -> Normalized:
        run = functools.partial(_forward_on_shards, target, norm, wanted, axes)
        can_fold = target.backend != "xla" and not (isinstance(wanted, str) and wanted == "amax")
        return (norm_examples.forward(run) if can_fold else run)(x, parameters)

    if feature_axes:
        return on_shards(feature_axes, x, parameters)
    shapes = jax.eval_shape(functools.partial(_forward_on_shards, target, norm, wanted, ()), x, parameters)

    def local(split: auto.Split, x: jax.Array, parameters: Arrays) -> Normalized:
        result = on_shards(split.axes("f"), x, parameters)
        return result._replace(amax=amaxes.of_whole_tensor(result.amax, split.axes(), shapes.amax))

    rows = " ".join(auto.names("r", x.ndim - 1))
    result_dims = Normalized(
        statistics=dict.fromkeys(shapes.statistics, rows),  # type: ignore[arg-type]
        wide=None if shapes.wide is None else f"{rows} f",
        amax=None if shapes.amax is None else "found",
    )
    operand_dims = f"{rows} f", dict.fromkeys(parameters, "f")
    return auto.call(target, local, (x, parameters), operand_dims, result_dims, whole=("found",))


def backward(
    target: Target,
    norm: Norm,
    x: jax.Array,
    dy: jax.Array,
    parameters: Arrays,
    statistics: Arrays,
    feature_axes: Axes,
    skipped: jax.Array | None = None,
) -> tuple[jax.Array, Arrays]:
    """`kernels.norm.backward`, where the manual `feature_axes` split the last dimension."""

    def on_shards(axes: Axes, x: jax.Array, *others: Any) -> Any:
        run = functools.partial(_backward_on_shards, target, norm, axes)
        return (run if target.backend == "xla" else norm_examples.backward(run, norm, x.shape))(x, *others)

    operands = x, dy, parameters, statistics, skipped
    if feature_axes:
        return on_shards(feature_axes, *operands)
    names, dtypes = auto.names("r", x.ndim - 1), {name: array.dtype for name, array in parameters.items()}

    def local(split: auto.Split, *shards: Any) -> tuple[jax.Array, Arrays]:
        dx, gradients = on_shards(split.axes("f"), *shards)
        gradients = {name: gradient.astype(dtypes[name]) for name, gradient in gradients.items()}
        return dx, collectives.total(gradients, split.axes(names))

    rows, vectors = " ".join(names), dict.fromkeys(parameters, "f")
    matrix = f"{rows} f"
    dims = matrix, matrix, vectors, dict.fromkeys(statistics, rows), None if skipped is None else matrix
    return auto.call(target, local, operands, dims, (matrix, vectors))


def _forward_on_shards(
    target: Target, norm: Norm, wanted: Output, feature_axes: Axes, x: jax.Array, parameters: Arrays
) -> Normalized:
    if feature_axes or not row_kernels.forward_fits(target, norm, x, parameters, wanted):
        return _forward_in_passes(target, norm, x, parameters, wanted, feature_axes)
    return row_kernels.forward(target, norm, x, parameters, wanted)


def _backward_on_shards(
    target: Target,
    norm: Norm,
    feature_axes: Axes,
    x: jax.Array,
    dy: jax.Array,
    parameters: Arrays,
    statistics: Arrays,
    skipped: jax.Array | None,
) -> tuple[jax.Array, Arrays]:
    if not feature_axes and row_kernels.backward_fits(target, norm, x, dy, parameters, skipped):
        return row_kernels.backward(target, norm, x, dy, parameters, statistics, skipped)
    if not feature_axes and row_kernels.backward_fits(target, norm, x, dy, parameters):
        dx, gradients = row_kernels.backward(target, norm, x, dy, parameters, statistics)
    else:
        dx, gradients = _backward_in_passes(target, norm, x, dy, parameters, statistics, feature_axes)
    return dx if skipped is None else dx + skipped, gradients


def _row_means(target: Target, terms: Expression, feature_axes: Axes) -> jax.Array:
    sums = cast.sweep(target, terms, SweepRequest(row_sums=True)).row_sums
    return collectives.total(sums, feature_axes) / max(terms.shape[-1] * lax.axis_size(feature_axes), 1)


def _forward_in_passes(
    target: Target, norm: Norm, x: jax.Array, parameters: Arrays, wanted: Output, feature_axes: Axes
) -> Normalized:
    dims = Dims(0, x.ndim - 1, 1)
    stats = {}
    if norm.centred:
        stats["mean"] = _row_means(target, Expression({"x": x}, {}, {}, Moment(1), dims), feature_axes)
    variance = _row_means(target, Expression({"x": x}, stats, {}, Moment(2), dims), feature_axes)
    stats = stats | {"rstd": lax.rsqrt(variance + norm.epsilon)}
    if isinstance(wanted, str) and wanted == "statistics":
        return Normalized(stats)
    request = SweepRequest(wide=wanted) if isinstance(wanted, np.dtype) else SweepRequest(amax=True)
    results = cast.sweep(target, output(norm, x, parameters, stats), request)
    return Normalized(stats, results.wide, results.amax)


def _backward_in_passes(
    target: Target, norm: Norm, x: jax.Array, dy: jax.Array, parameters: Arrays, statistics: Arrays, feature_axes: Axes
) -> tuple[jax.Array, Arrays]:
    matrices, dims = {"x": x, "dy": dy}, Dims(0, x.ndim - 1, 1)
    scale = row_kernels.scale_only(parameters)
    means = _row_means(target, Expression(matrices, statistics, scale, NormProjections(norm), dims), feature_axes)
    projections = {"along": means[..., 0]}
    if norm.centred:
        projections["offset"] = means[..., 1]
    gradient = Expression(matrices, statistics | projections, scale, NormGradient(norm), dims)
    dx = cast.sweep(target, gradient, SweepRequest(wide=x.dtype)).wide
    if not parameters:
        return dx, {}
    terms = Expression(matrices, statistics, {}, NormParameterTerms(), dims)
    sums = cast.sweep(target, terms, SweepRequest(column_sums=True)).column_sums
    return dx, {name: sums[index] for index, name in enumerate(("scale", "bias")) if name in parameters}
