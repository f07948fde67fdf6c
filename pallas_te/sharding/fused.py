"""`kernels.matmul.fused` on N-D arrays that may be split over Auto mesh axes. Each shard fuses if it can."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_te.kernels.cast.spec import plain_and_rotated
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.matmul import fused as kernels
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest, EpilogueResults
from pallas_te.kernels.target import Target
from pallas_te.numerics import scaling
from pallas_te.sharding import amax as global_amaxes
from pallas_te.sharding import auto, collectives, matmul
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding.axes import Axes
from pallas_te.sharding.cast import ShardyNames
from pallas_te.sharding.matmul import Product


def may_fuse(target: Target, value: Expression, request: EpilogueRequest) -> bool:
    """Whether a kernel takes `value`, which holds a `readable` `Product`. If none does, none takes its shards."""
    product = _product(value)
    if target.backend == "xla":
        return False
    batch, m, _, _ = product.names
    if batch or (value.dims.batch, value.dims.rows) != (0, len(m)):
        return False
    accumulator = jax.eval_shape(lambda product: product.accumulator(auto.Split()), product)
    return kernels.has_kernel(target, value.with_computed(accumulator), request)


def _product(value: Expression) -> Product:
    assert value.deferred is not None
    return value.matrices[value.deferred]


def _pass(target: Target, split: auto.Split, value: Expression, request: EpilogueRequest) -> Callable[..., Any]:
    """What runs a request on shards. This is the one place that falls back from an epilogue to a pass of its own."""
    product = _product(value)
    *_, k = product.names
    flat = value.with_computed(product.accumulator(split))
    config = None if split.axes(k) else kernels.choose(target, flat, request)
    if config is None:
        return functools.partial(kernels.in_own_pass, target, flat, product.on_shards(target, split))
    return functools.partial(kernels.in_epilogue, target, flat, config=config)


def run(
    target: Target,
    value: Expression,
    request: EpilogueRequest,
    *,
    expected_amax: jax.Array | None = None,
    amax_axes: Axes = (),
    sums_dtype: Any = None,
) -> tuple[EpilogueResults, jax.Array | None]:
    """Runs the product in `value` and a pass over `value`, for which `may_fuse` is true.

    Args:
      target: What runs.
      value: The formula.
      request: What to make of it. Amaxes and sums are the whole tensor's, as far as Auto axes go.
      expected_amax: What a global scale comes from. If it is not positive, the value's own amax is found first.
      amax_axes: The manual axes over which that one is reduced. There must be none if Auto axes are active too.
      sums_dtype: That in which column sums cross the wire.

    Returns:
      The results, and the global scale.
    """
    leaf, product = value.deferred, _product(value)
    assert leaf is not None
    _, m, n, _ = product.names
    leaf_parts, columns = n[: len(n) - value.dims.columns], n[len(n) - value.dims.columns :]
    names, formula, dims = ShardyNames(value, m, columns), value.formula, value.dims
    matrices = {name: x for name, x in value.matrices.items() if name != leaf}

    def on_one_device(split: auto.Split, product: Product, others: Any) -> tuple[EpilogueResults, Any]:
        matrices, expected_amax = others
        one_pass = _pass(target, split, Expression(matrices | {leaf: product}, {}, {}, formula, dims), request)
        if expected_amax is None:
            return one_pass(request), None
        partial = one_pass(EpilogueRequest(amax=True), known_amax=expected_amax).amax
        partial = mesh_axes.vary(partial, mesh_axes.varying((product, others)))
        # Devices may have different histories, as stages of a pipeline do, and the reduction has the largest of them.
        (found,) = global_amaxes.across([partial], split.axes() + amax_axes)
        scale = request.specs[0].scale(jnp.where(expected_amax > 0, expected_amax, scaling.amax_of(found)))
        return one_pass(request, scale=scale), scale

    others = matrices, expected_amax
    whole, _ = jax.eval_shape(functools.partial(on_one_device, auto.Split()), product, others)

    def on_shards(split: auto.Split, product: Product, others: Any) -> tuple[EpilogueResults, Any]:
        results, scale = on_one_device(split, product, others)
        amax, sums = global_amaxes.of_whole_tensor(results.amax, split.axes(), whole.amax), results.column_sums
        sums = None if sums is None else collectives.total(sums.astype(sums_dtype), split.axes(m))
        rotated_amax = global_amaxes.of_whole_tensor(results.rotated_amax, split.axes(), whole.rotated_amax)
        return results._replace(amax=amax, column_sums=sums, rotated_amax=rotated_amax), scale

    result_dims = EpilogueResults(
        codes=tuple(names.codes(spec, spec.scheme.has_blocks) for spec in request.specs),
        wide=" ".join(names.all) if request.wide else None,
        amax="found" if request.amax else None,
        column_sums=names.column_sums if request.column_sums else None,
        product=" ".join(m + n) if request.keeps_product else None,
        rotated_amax="found_rotated" if request.rotated_amax else None,
    )
    scalar = None if expected_amax is None else ""
    matrix_dims = {name: names.inputs.matrices[name] for name in matrices}
    return matmul.partitioned(
        target,
        product,
        on_shards,
        (result_dims, scalar),
        others,
        (matrix_dims, scalar),
        whole=(*names.whole, *leaf_parts),
        max_shards=names.max_shards(plain_and_rotated() if request.rotated_amax else request.specs),
        may_scatter=request == EpilogueRequest(wide=True),
    )
