"""While a numerics report is made, every quantized product tells it what its casts did."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_te.numerics import fake, scaling
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.tiling import move_to_end
from pallas_te.ops.product.gemms import Gemms
from pallas_te.ops.product.operand import Operand, as_array
from pallas_te.ops.stages import across_shards
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import collectives

_FLOAT32 = np.dtype(jnp.float32)


class Measures(NamedTuple):
    """One cast of one shard. The sums of squares are in units of `amax`, which keeps them in range."""

    amax: Any
    nonzero: Any
    flushed: Any
    saturated: Any
    squares: Any
    squared_errors: Any


# Is given the product's site, the shard's place on each manual axis, the recipe, and for x, the
# kernel and y's gradient the measures of each cast.
type Listener = Callable[[int, tuple[int, ...], Recipe, Sequence[Sequence[Measures]]], None]

listener = jax.make_user_context(None)

# Says which product of a program this is. Every one is traced as site 0: the report numbers them in the
# jaxpr, where the operands show which parameter each multiplies by.
site_p = Primitive("te_site")
site_p.def_abstract_eval(lambda x, kernel, *, site: jax.core.ShapedArray((), jnp.int32))
site_p.def_impl(lambda x, kernel, *, site: jnp.int32(site))
mlir.register_lowering(site_p, mlir.lower_fun(lambda x, kernel, *, site: jnp.int32(site), multiple_results=False))
batching.fancy_primitive_batchers[site_p] = lambda _, operands, __, *, site: (site_p.bind(*operands, site=site), None)


def site_of(x: Any, kernel: Any) -> jax.Array:
    """The number of the product of these operands, in whichever form they come."""
    return site_p.bind(*(lax.stop_gradient(jax.tree.leaves(operand)[0]) for operand in (x, kernel)), site=0)


class Report(NamedTuple):
    """What the forward pass has measured: the casts of x and those of the weight."""

    site: Any
    x: list[Measures]
    w: list[Measures]


def start_report(ctx: TraceContext, gemms: Gemms, x: LazyTensor, w: LazyTensor, site: jax.Array | None) -> Report:
    """The forward pass's half."""
    fprop, dgrad, wgrad = gemms
    assert dgrad and wgrad
    x_operands = [fprop.lhs] if wgrad.how.reuse_codes else [fprop.lhs, wgrad.rhs]
    w_operands = [fprop.rhs] if dgrad.how.reuse_codes else [fprop.rhs, dgrad.rhs]
    dtype = fprop.compute_dtype
    return Report(site, _measure(ctx, x, x_operands, dtype), _measure(ctx, w, w_operands, dtype))


def finish_report(
    ctx: TraceContext, to: Listener, recipe: Recipe, gemms: Gemms, report: Report, dy: LazyTensor
) -> None:
    """Adds the casts of dy, and sends one product's measures to the host."""
    fprop, dgrad, wgrad = gemms
    assert dgrad and wgrad
    send(to, recipe, report, _measure(ctx, dy, [dgrad.lhs, wgrad.lhs], fprop.compute_dtype))


def send(to: Listener, recipe: Recipe, report: Report, dy: list[Measures]) -> None:
    """Sends one product's measures to the host."""
    place = [lax.axis_index(axis) for axis in jax.sharding.get_abstract_mesh().manual_axes]
    jax.debug.callback(functools.partial(_deliver, to, recipe), report.site, place, [report.x, report.w, dy])


def compare(x: jax.Array, rounded: jax.Array, clipped: jax.Array) -> Measures:
    """Of a cast that took the float32 `x` to the values `rounded`."""
    amax = scaling.amax_of(x)
    unit = jnp.where(amax > 0, amax, 1.0)
    counts = (jnp.sum(mask, dtype=jnp.float32) for mask in (x != 0, (x != 0) & (rounded == 0), clipped))
    squares = (jnp.sum(jnp.square(values / unit)) for values in (x, x - rounded))
    return Measures(amax, *counts, *squares)


def _measure(ctx: TraceContext, tensor: LazyTensor, operands: Sequence[Operand], dtype: np.dtype) -> list[Measures]:
    """Makes each cast again, the first at any bound, and compares it with the float32 value.

    A tensor that came cast has no value to compare with. Rotated codes are compared with the rotated value.
    """
    if tensor.quantized is not None:
        return []
    gather = functools.partial(collectives.gather, spec=operands[0].layout.gather)
    shard, found = tensor.expression.evaluate(), []
    plain = gather(shard)
    for index, operand in enumerate(operands):
        if operand.quantizer is None:
            continue
        format = operand.quantizer.format
        x = across_shards.rotated(plain, operand.tiling, operand.layout.split) if operand.rotated else plain
        if tensor.bound is not None and index == 0:
            codes = operand.emulate(tensor, tensor.bound)
            clipped = fake.is_clipped(shard, format, codes.scale_inv) & (tensor.bound >= 0)
            rounded, clipped = gather(codes.dequantize()), gather(clipped * 1.0)
        else:
            codes = operand.gather(operand.cast(ctx, tensor, dtype))
            scale_inv = _values(dataclasses.replace(codes, data=jnp.ones_like(codes.data)))
            rounded, clipped = _values(codes), fake.is_clipped(x, format, scale_inv)
        found.append(compare(x, rounded, clipped))
    return found


def _values(codes: Codes) -> jax.Array:
    """In float32, and in the tensor's own order."""
    x = as_array(codes, _FLOAT32)
    return move_to_end(x, codes.batch, codes.tiling.columns) if codes.transposed else x


def _deliver(to: Listener, recipe: Recipe, site: Any, place: Any, measures: Any) -> None:
    to(int(site), tuple(map(int, place)), recipe, jax.tree.map(float, measures))
