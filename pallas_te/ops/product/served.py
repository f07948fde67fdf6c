"""dgrad through a frozen weight, whose only copy is the codes of fprop.

| The weight's scales | dgrad |
|---|---|
| Tensor, or square blocks | Reads the same codes, which serve a sum in either direction |
| Rows | Reads the same codes. Their scales run along its sum, so they are multiplied into dy before that is cast |
| Any other, or a recipe whose dgrad wants other codes | Dequantizes and casts again, once dy exists |
"""

import jax.numpy as jnp
import numpy as np

from pallas_te.kernels.expression import Expression
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.formulas import Norm
from pallas_te.numerics.scheme import TENSOR
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.product.operand import Gemm, Operand
from pallas_te.ops.product.reuse import nonzero_rows
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import collectives

_FLOAT32 = np.dtype(jnp.float32)


def can_share_codes(weight: QuantizedTensor, operand: Operand) -> bool:
    """Whether dgrad's `operand` is the weight's own codes with their own scales."""
    wanted, scheme = operand.quantizer, weight.scheme
    is_alike = wanted is not None and (wanted.format, wanted.scheme) == (weight.format, scheme)
    return is_alike and (scheme.is_global or scheme.is_2d)


def folds_scales(weight: QuantizedTensor, dgrad: Gemm) -> bool:
    """Whether the weight's scales go into dy."""
    wanted = dgrad.rhs.quantizer
    if not (weight.scheme.is_per_row and dgrad.how.multiplies_codes and wanted):
        return False
    return wanted.format == weight.format and not wanted.has_blocks


def scaled_gradient(ctx: TraceContext, dgrad: Gemm, dy: LazyTensor, weight: QuantizedTensor) -> LazyTensor:
    """dy times the scale of each output. Its cast computes that as it would a norm with no statistics."""
    dims, layout = dgrad.lhs.layout.dims, dgrad.rhs.layout
    kept = layout.dims.batch + layout.dims.rows
    is_live = nonzero_rows(weight.data, layout.held, range(kept, weight.ndim))
    scales = collectives.gather(jnp.where(is_live, weight.scale_inv.reshape(is_live.shape), 0), layout.gather[:kept])
    gradient, tokens = ctx.materialize(dy, dgrad.compute_dtype), range(dims.batch, dims.batch + dims.rows)
    if dims.batch:  # A formula's vectors are the same in every batch.
        value = Expression.of(gradient * jnp.expand_dims(scales, tokens), dims)
    else:
        ones = jnp.ones(gradient.shape[: dims.rows], jnp.float32)
        value = Expression({"x": gradient}, {"rstd": ones}, {"scale": scales}, Norm(centred=False), dims)
    return LazyTensor(value, history=dy.history, seeds=dy.seeds)


def codes_for(ctx: TraceContext, dgrad: Gemm, weight: LazyTensor) -> Codes:
    """This device's shard of the weight, as dgrad reads it."""
    tensor, operand = weight.quantized, dgrad.rhs
    assert tensor is not None
    if folds_scales(tensor, dgrad):
        return Codes(tensor.data, jnp.float32(1), operand.tiling._replace(scheme=TENSOR))
    if can_share_codes(tensor, operand):
        return operand.as_stored(tensor)
    values = Expression.of(tensor.dequantize(wide_dtype(dgrad.compute_dtype)), operand.layout.dims)
    return operand.cast(ctx, weight._replace(value=values), dgrad.compute_dtype)


def wide_dtype(compute_dtype: np.dtype) -> np.dtype:
    """What to dequantize to. bf16 has float32's range, and rounds far less than the cast that follows."""
    return compute_dtype if compute_dtype == jnp.bfloat16 else _FLOAT32
