"""The three GEMMs of `y = x @ w + bias`, and the forward and the backward pass that run them.

    fprop:  y  = x @ w
    dgrad:  dx = dy @ w.T
    wgrad:  dw = x.T @ dy

How an operand is cast and gathered is in `operand`, and what is kept between the passes is in `residuals`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels.matmul import add_bias
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.tiling import move_to_end, rotate
from pallas_te.ops.product.operand import Gemm, Operand, as_array
from pallas_te.ops.product.residuals import IncomingGradient, Residual, cast_and_save
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import collectives, matmul
from pallas_te.sharding.matmul import Product


class Gemms(NamedTuple):
    """A backward GEMM is `None` if its result is not needed.

    As in `Recipe`, dy is the `lhs` of both backward GEMMs. The kernel may get the two operands the other way round:
    see `_gradient_of`.
    """

    fprop: Gemm
    dgrad: Gemm | None
    wgrad: Gemm | None


class DenseGradients(NamedTuple):
    """The gradients that are needed and, by tensor, the amaxes that delayed casts have found."""

    dx: jax.Array | Product | None
    dw: jax.Array | None
    dbias: jax.Array | None
    amaxes: dict[str, list[jax.Array]]


def forward(
    ctx: TraceContext, gemms: Gemms, x: LazyTensor, w: LazyTensor, bias: jax.Array | None
) -> tuple[jax.Array | Product, Residual, Residual]:
    """Returns y, which may not have run yet, and what is saved of x and of w."""
    fprop, dgrad, wgrad = gemms
    x_codes, x_saved = cast_and_save(ctx, x, fprop, fprop.lhs, read_again_by=wgrad)
    w_codes, w_saved = cast_and_save(ctx, w, fprop, fprop.rhs, read_again_by=dgrad)
    return _multiply(fprop, x_codes, w_codes, bias), x_saved, w_saved


def backward(
    ctx: TraceContext, gemms: Gemms, x_saved: Residual, w_saved: Residual, dy: LazyTensor, bias_dtype: np.dtype | None
) -> DenseGradients:
    """One pass over dy casts it for both GEMMs and, given `bias_dtype`, sums it for the bias."""
    fprop, dgrad, wgrad = gemms
    gradient = IncomingGradient(ctx, dy, [gemm for gemm in (dgrad, wgrad) if gemm], bias_dtype, w_saved)
    dx = dw = None
    if dgrad:
        dy_codes, w_codes = gradient.operands(dgrad, w_saved)
        dx = _gradient_of(ctx, fprop.lhs, dgrad, dy_codes, w_codes)
        dx = _zeroed_where_clipped(ctx, dx, x_saved)
    if wgrad:
        dy_codes, x_codes = gradient.operands(wgrad, x_saved)
        gradient_of_w = _gradient_of(ctx, fprop.rhs, wgrad, dy_codes, x_codes)
        dw = run(ctx, _zeroed_where_clipped(ctx, gradient_of_w, w_saved))
    return DenseGradients(dx, dw, gradient.column_sums, gradient.amaxes)


def run(ctx: TraceContext, y: jax.Array | Product) -> jax.Array:
    """A GEMM's result, with nothing in its epilogue."""
    return matmul.matmul(ctx.target, y) if isinstance(y, Product) else y


def _multiply(gemm: Gemm, lhs: Codes, rhs: Codes, bias: jax.Array | None = None) -> jax.Array | Product:
    """Returns `(*batch, *lhs_free, *rhs_free)`."""
    if gemm.how.multiplies_codes:
        return Product(lhs, rhs, bias, gemm.dtype, gemm.wire_dtype, gemm.how.accumulation)
    lhs_dims, rhs_dims = (codes.stored_tiling.groups(tuple(range(codes.data.ndim))) for codes in (lhs, rhs))
    numbers = (lhs_dims.contracted, rhs_dims.contracted), (lhs_dims.batch, rhs_dims.batch)
    arrays = as_array(lhs, gemm.compute_dtype), as_array(rhs, gemm.compute_dtype)
    return add_bias(lax.dot_general(*arrays, numbers, preferred_element_type=gemm.dtype), bias, gemm.dtype)


def _gradient_of(ctx: TraceContext, operand: Operand, gemm: Gemm, dy: Codes, other: Codes) -> jax.Array | Product:
    """The gradient of one of fprop's operands, laid out and split as that is. `other` is fprop's other operand."""
    layout = operand.layout
    # dy supplies the operand's free dimensions and `other` its contracted ones, so their order sets the layout.
    rows, columns = (other, dy) if operand.contracts_rows else (dy, other)
    if not any(layout.gather):
        return _multiply(gemm, rows, columns)
    if not layout.gathers_transposed:
        return collectives.scatter(run(ctx, _multiply(gemm, rows, columns)), layout.gather)
    # Scatter the transpose, along its major dimensions, so that only the shard has to be transposed back.
    dims, transpose = layout.dims, run(ctx, _multiply(gemm, columns, rows))
    shard = collectives.scatter(transpose, rotate(layout.gather, dims.batch, dims.rows))
    return move_to_end(shard, dims.batch, dims.columns)


def _zeroed_where_clipped(ctx: TraceContext, gradient: jax.Array | Product, saved: Residual) -> jax.Array | Product:
    return gradient if saved.clipped is None else jnp.where(saved.clipped, 0, run(ctx, gradient))
