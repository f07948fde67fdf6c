"""A backward GEMM that reads an operand's forward codes in place of the operand.

The codes' scales run along that GEMM's sum, so they are multiplied into the incoming gradient first.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.numerics.codes import Codes
from pallas_te.ops.product.operand import Gemm, Operand
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding import collectives
from pallas_te.sharding.axes import Spec, flatten


def operands(ctx: TraceContext, gemm: Gemm, dy: LazyTensor, saved: Codes) -> tuple[Codes, Codes]:
    """The scaled gradient and the saved codes, each gathered and then cast as `gemm` says."""
    layout, dy_layout = gemm.rhs.layout, gemm.lhs.layout
    data, scale_inv = saved.data, saved.spread_scales()
    scale_sizes = dict(zip(layout.names, scale_inv.shape, strict=False))
    if any(size > 1 and name not in dy_layout.names for name, size in scale_sizes.items()):
        data, scale_inv = saved.dequantize(), jnp.float32(1)  # Only fake quantization has scales that dy cannot take.
    if scale_inv.ndim:
        shared = [name in dy_layout.names for name in layout.names]
        shape = [size if is_shared else 1 for size, is_shared in zip(data.shape, shared, strict=True)]
        spec = tuple(axes if is_shared else () for axes, is_shared in zip(layout.gather, shared, strict=True))
        along_row = [dim for dim, is_shared in enumerate(shared) if not is_shared]
        is_live = nonzero_rows(data, layout.held, along_row).reshape(shape)
        scale_inv = collectives.gather(jnp.where(is_live, jnp.broadcast_to(scale_inv, shape), 0), spec)
        sizes = dict(zip(layout.names, scale_inv.shape, strict=True))
        scale_inv = scale_inv.reshape([sizes.get(name, 1) for name in dy_layout.names])
    values = collectives.gather(data, layout.gather).astype(jnp.bfloat16 if data.dtype.itemsize == 1 else jnp.float32)
    gradient = collectives.gather(ctx.materialize(dy, np.dtype(jnp.float32)), dy_layout.gather) * scale_inv

    def cast(operand: Operand, array: jax.Array) -> Codes:
        x = LazyTensor.of(array).with_dims(operand.layout.dims)._replace(seeds=dy.seeds)
        return operand.after_gather().cast(ctx, x, gemm.compute_dtype)

    return cast(gemm.lhs, gradient), cast(gemm.rhs, values)


def nonzero_rows(data: jax.Array, held: Spec, along_row: Sequence[int]) -> jax.Array:
    """Which rows have a code other than zero, on any device.

    A row of zeros has an arbitrary scale, which must not set the amax of a gradient that it is multiplied into.
    """
    nonzero = jnp.any(data != 0, along_row).astype(jnp.int32)
    return collectives.total(nonzero, flatten(held[dim] for dim in along_row)) > 0
