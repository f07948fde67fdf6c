"""`ragged_dot`: its arguments, the mesh, and its two passes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike, DTypeLike

from pallas_te._modes import default_modes
from pallas_te.kernels.expression import MATRIX, Expression
from pallas_te.kernels.groups import Groups, Unpadded, alignment_for, starts_of
from pallas_te.kernels.memory import resize, round_up
from pallas_te.kernels.target import Target
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops import arguments, checkpoint, context
from pallas_te.ops.context import INHERIT, RecipeLike, resolve_recipe
from pallas_te.ops.dense import TensorLike
from pallas_te.ops.dot import check_quantizable, is_default_precision, result_dtype
from pallas_te.ops.grouped import vjp
from pallas_te.ops.grouped.product import GroupedProduct, check_recipe
from pallas_te.ops.grouped.rows import GroupedContext, LazyRows
from pallas_te.ops.grouped.weights import GroupWeights
from pallas_te.ops.product import checks, observe
from pallas_te.ops.product.stage import UNQUANTIZED
from pallas_te.ops.weights.weight import Weight, unquantized
from pallas_te.sharding import axes as mesh_axes
from pallas_te.sharding import nesting, tensors
from pallas_te.sharding.axes import Axes, AxesLike, Spec, partition
from pallas_te.sharding.tensors import OutSharding


@default_modes()
def ragged_dot(
    lhs: ArrayLike,
    rhs: TensorLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    recipe: RecipeLike = INHERIT,
    key: jax.Array | None = None,
    amax_axes: AxesLike = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`, with each group's product and its two gradients quantized as `dense`'s are.

    No scale spans two groups. The sizes stay on the device, and new ones need no new program.

    Args:
      lhs: `(rows, inputs)`: the first group's rows, then the second's, and so on. Rows past the last group give zeros.
      rhs: `(groups, inputs, outputs)`, in lhs's dtype or float32.
      group_sizes: Integers, `(groups,)`. If one is negative, or they sum to more than the rows, results are NaN.
      precision: With a recipe it must be the default.
      preferred_element_type: The result's dtype. The default is the operands' common one, as in JAX.
      group_offset: Must be `None`, as in JAX, which does not implement it.
      out_sharding: Over Explicit mesh axes, the result's sharding. By default its rows are split as lhs's are.
      recipe: As in `dense`. With `None` this is JAX's own function, except over Explicit mesh axes.
      key: As in `dense`.
      amax_axes: Inside `shard_map`, the axes along which devices have parts of the same groups, and so share their
        amaxes. The default is those that `rhs` does not vary over, and under `check_vma=False` none.

    Returns:
      `(rows, outputs)`.

    >>> weights = jnp.array([1.0, 2.0]).reshape(2, 1, 1)
    >>> ragged_dot(jnp.ones((4, 1)), weights, jnp.array([1, 2])).ravel().round(3).tolist()
    [1.0, 2.0, 2.0, 0.0]
    """
    x, weight, recipe = arguments.array("lhs", lhs), Weight.of("rhs", rhs, stack=1), resolve_recipe(recipe)
    weight.check_dtype("rhs", x.dtype)
    sizes = _checked_sizes(x, weight, group_sizes)
    if group_offset is not None:
        raise ValueError("group_offset must be None, as for jax.lax.ragged_dot. Slice group_sizes and lhs instead.")
    common = jnp.result_type(x.dtype, weight.dtype)
    dtype = result_dtype(preferred_element_type, common)
    mesh = mesh_axes.mesh_to_run_on((x, weight, sizes))
    if recipe is None and not (mesh.explicit_axes and is_default_precision(precision)):
        master = unquantized("rhs", weight.as_given)
        with context.left_wide():
            y = lax.ragged_dot(x.astype(common), master.astype(common), sizes, precision, dtype, None, out_sharding)
        return y * (1 + Groups.of(sizes, len(x), 1).fill).astype(dtype)
    if recipe is None:  # JAX's own cannot be differentiated over Explicit axes.
        x, recipe = x.astype(common), UNQUANTIZED
    check_quantizable(precision, None)
    check_recipe(recipe)
    weights = GroupWeights.of("rhs", weight, x, recipe, key)
    if amax_axes is not None:
        shared = mesh_axes.manual_axes("amax_axes", amax_axes)
    else:
        shared = tuple(axis for axis in mesh.manual_axes if axis not in mesh_axes.may_differ(weight))
    targets = context.targets(nesting.all_manual(mesh), functools.partial(checks.without_kernel, recipe))
    settings = _Settings(recipe, dtype, *targets, shared, observe.listener.value)
    return _over_mesh(settings, mesh, tensors.out_spec(out_sharding, 2, (x, weights)), x, weights, sizes)


def _checked_sizes(x: jax.Array, weight: Weight, sizes: Any) -> jax.Array:
    if x.ndim != 2 or weight.ndim != 3 or x.shape[1] != weight.shape[1] or not weight.shape[0]:
        raise ValueError(
            "lhs must have shape (rows, inputs) and rhs (groups, inputs, outputs), with at least one group, "
            f"got {x.shape} and {weight.shape}."
        )
    if isinstance(sizes, np.ndarray) and sizes.dtype in (np.int64, np.uint64):
        sizes = np.clip(sizes, -1, 2**31 - 1)  # JAX would wrap a size that is out of range back into it.
    sizes = jnp.asarray(sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, got dtype {sizes.dtype}.")
    if sizes.shape != weight.shape[:1]:
        raise ValueError(
            f"group_sizes must have an entry for each of rhs's {weight.shape[0]} groups, got {sizes.shape}."
        )
    return sizes


class _Settings(NamedTuple):
    """What the arguments and the contexts said. The backward pass is traced after those have closed."""

    recipe: Recipe
    dtype: np.dtype
    forward_target: Target
    backward_target: Target
    amax_axes: Axes
    listener: observe.Listener | None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _over_mesh(
    settings: _Settings, mesh: AbstractMesh, wanted: Spec | None, x: jax.Array, weights: GroupWeights, sizes: jax.Array
) -> jax.Array:
    """Each device takes some of the rows, and gathers the weights as codes. Auto axes all split the rows."""
    rows, axes = len(x), nesting.axes_to_map(mesh)
    if mesh.explicit_axes:
        sizes = jax.reshard(sizes, jax.NamedSharding(mesh, jax.P()))
    groups = Groups.of(sizes, rows, 1)
    if not axes:
        return _on_shards(settings, (), ((), ()), x, weights, groups)
    row_axes = tensors.spec_of(x)[0] if wanted is None else wanted[0]
    stored = ((), (), ()) if weights.master is None else tensors.spec_of(weights.master)
    # The gather's transpose sums over its axes, so the devices along them need different rows.
    gather = tuple(split if set(split) <= set(row_axes) else () for split in stored[1:])
    auto_axes = tuple(axis for axis in axes if axis in mesh.auto_axes)
    mesh_axes.check_divides("the result", (rows,), (row_axes,), mesh)
    by_row, row_axes = partition((row_axes, ())), row_axes + auto_axes
    specs = partition((row_axes, ())), weights.partitions((), gather), jax.P()
    with jax.sharding.use_abstract_mesh(mesh):
        x = resize(x, (round_up(rows, mesh_axes.device_count(mesh, row_axes)), x.shape[1]))
        mapped = nesting.shard_map(functools.partial(_on_shards, settings, row_axes, gather), specs, specs[0], axes)
        y = mapped(*nesting.placed((x, weights, groups), specs))[:rows]
        return jax.reshard(y, by_row if wanted is None else partition(wanted)) if mesh.explicit_axes else y


def _on_shards(
    settings: _Settings, row_axes: Axes, gather: Spec, x: jax.Array, weights: GroupWeights, whole: Groups
) -> jax.Array:
    """`whole` has the sizes over all the devices along `row_axes`."""
    rows, sizes = len(x), whole.sizes
    if row_axes:
        starts = starts_of(sizes) - lax.axis_index(row_axes) * rows
        sizes = jnp.clip(starts + sizes, 0, rows) - jnp.clip(starts, 0, rows)
    alignment = alignment_for(settings.forward_target.chip, rows, whole.count, settings.recipe.has_two_level_scales)
    groups = Groups.of(sizes, rows, alignment)
    groups = dataclasses.replace(groups, is_valid=whole.is_valid)
    varying = mesh_axes.varying((x, weights, groups))
    shared = tuple(axis for axis in settings.amax_axes if axis in mesh_axes.may_differ((x, weights, groups)))
    weight_axes = tuple(axis for axis in shared if axis in mesh_axes.may_differ(weights)) + mesh_axes.flatten(gather)
    product = GroupedProduct.of(settings.recipe, weights, x.dtype, varying, gather, weight_axes, settings.listener)
    passes = _Passes(settings, product, rows, x.dtype, shared + row_axes, varying)
    return vjp.run(passes, (x, weights, groups), (x, weights.gradient_sinks(product.gradient_dtype)), varying)


@dataclasses.dataclass(frozen=True)
class _Passes:
    """The casts put the rows in the padded layout as they read them, and XLA takes the results out of it."""

    settings: _Settings
    product: GroupedProduct
    rows: int
    compute_dtype: np.dtype
    amax_axes: Axes
    varying: Axes

    def _start(self, target: Target, groups: Groups, x: jax.Array) -> tuple[GroupedContext, LazyRows]:
        ctx = GroupedContext(target, groups, self.compute_dtype, self.amax_axes, self.varying)
        x = resize(x, (max(self.rows, 1), x.shape[1]))  # A gather needs a row to clip its indices to.
        return ctx, LazyRows(ctx, Expression.of(Unpadded(x, groups.rows), MATRIX))

    def forward(self, operands: Any, wanted: Any) -> tuple[jax.Array, Any]:
        x, weights, groups = operands
        ctx, rows = self._start(self.settings.forward_target, groups, x)
        y, saved = self.product.forward(ctx, weights, rows, None if wanted is None else wanted[1])
        padded = ctx.typed(dataclasses.replace(y, dtype=self.settings.dtype).compute(ctx.target))
        return checkpoint_name(groups.unpad(padded, self.rows), checkpoint.PRODUCT), (saved, groups)

    def backward(self, residuals: Any, dy: jax.Array, wanted: Any) -> Any:
        (saved, groups), (_, wanted_sinks) = residuals, wanted
        ctx, rows = self._start(self.settings.backward_target, groups, dy)
        dx, gradients = self.product.backward(ctx, saved, rows, wanted_sinks)
        return groups.unpad(ctx.typed(dx.compute(ctx.target)), self.rows), gradients
