"""Makes a `DenseStage` from an op's arguments."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_te.numerics.frozen import Layout
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops import arguments
from pallas_te.ops.product.bounds import Bounds
from pallas_te.ops.product.placement import Placement
from pallas_te.ops.product.stage import ArgumentNames, DenseStage
from pallas_te.ops.stages import noise
from pallas_te.ops.weights import delayed
from pallas_te.ops.weights.weight import Weight
from pallas_te.sharding.planning import GemmDims


def dense_stage(
    x: Any,
    weight: Weight,
    bias: Any,
    recipe: Recipe | None,
    dtype: np.dtype,
    *,
    batch: int = 0,
    contracted: int = 1,
    key: Any = None,
    bounds: Bounds | None = None,
    names: ArgumentNames | None = None,
    **axes: Any,
) -> DenseStage:
    """Contracts the last dimensions of an input like `x` with the weight's first, after `batch` shared ones.

    `axes` are the keyword arguments of `Placement.of`.
    """
    shared = batch + contracted
    if min(x.ndim, weight.ndim) < shared:
        raise ValueError(
            f"x and the kernel need at least {contracted} dimension(s) to contract, got {x.shape} and {weight.shape}."
        )
    bounds = bounds or Bounds()
    placement = Placement.of(GemmDims(batch, x.ndim - shared, contracted, weight.ndim - shared), **axes)
    weight = marked_for_freezing(weight, recipe, placement.frozen_layout, bounds, tuple(range(-contracted, 0)))
    stage = general_stage(weight, placement, recipe, dtype, dtype, key, bounds, names or ArgumentNames())
    shape = stage.result(x).shape
    if bias is None:
        return stage
    bias = arguments.array(stage.names.bias, bias, shape[len(shape) - placement.dims.n :])
    return dataclasses.replace(stage, bias=bias)


def general_stage(
    weight: Weight,
    placement: Placement,
    recipe: Recipe | None,
    compute_dtype: np.dtype,
    result_dtype: np.dtype,
    key: Any,
    bounds: Bounds,
    names: ArgumentNames,
) -> DenseStage:
    """A product with no bias. A key that a layer has put on the weight takes the place of `key`."""
    seeds = noise.seeds_for(recipe, key if weight.key is None else weight.key)
    history = amax_sink = None
    if recipe is not None and recipe.history:
        weight, history, amax_sink = delayed.take_state(names.weight, weight, recipe.history)
    return DenseStage(
        result_dtype,
        weight=dataclasses.replace(weight, state=None, key=None, keeps_state=False),
        bias=None,
        bounds=bounds,
        history=history,
        amax_sink=amax_sink,
        seeds=seeds,
        recipe=recipe,
        placement=placement,
        compute_dtype=compute_dtype,
        weight_gradient_dtype=_weight_gradient_dtype(weight, recipe, compute_dtype),
        names=names,
    )


def _weight_gradient_dtype(weight: Weight, recipe: Recipe | None, compute_dtype: np.dtype) -> np.dtype:
    """The weight's own. Without a recipe the product is Flax's, which under bf16 compute rounds it to bf16."""
    is_like_flax = recipe is None and compute_dtype == jnp.bfloat16
    return compute_dtype if is_like_flax else np.dtype(weight.dtype)


def marked_for_freezing(
    weight: Weight, recipe: Recipe | None, layout: Layout, bounds: Bounds, x_contracted: tuple[int, ...]
) -> Weight:
    """Shows `freeze` the weight, before anything reshapes it, if its codes depend only on itself and its history."""
    forward = recipe and recipe.forward
    if not forward or forward.rhs is None or bounds.rhs is not None:
        return weight
    lhs_bound = bounds.lhs
    changes_along_sum = lhs_bound is not None and lhs_bound.ndim and any(lhs_bound.shape[d] > 1 for d in x_contracted)
    if changes_along_sum and forward.multiplies_codes:  # Then x's scales are folded into the weight.
        return weight
    return weight.marked(forward.rhs, layout)
