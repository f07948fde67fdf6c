"""The tile and matmul kernels on N-D arrays that may be split over Auto mesh axes."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_te.kernels import matmul as matmul_kernel
from pallas_te.kernels import tiles
from pallas_te.kernels.expression import Dims, Expression, Request, Results, result_dims
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import FORMATS
from pallas_te.numerics.recipe import Accumulation
from pallas_te.sharding import amax as amaxes
from pallas_te.sharding import auto, collectives
from pallas_te.sharding.axes import flatten


def sweep(
    target: Target,
    value: Expression,
    request: Request,
    *,
    amax: jax.Array | None = None,
    scale: jax.Array | None = None,
    sums_dtype: DTypeLike = jnp.float32,
) -> Results:
    """`kernels.tiles.sweep`, with the amax and the sums taken over the whole tensor.

    Column sums cross the wire, and come back, in `sums_dtype`.
    """
    batch, rows, columns = (auto.names(prefix, count) for prefix, count in zip("brc", value.dims, strict=True))
    shapes = jax.eval_shape(functools.partial(tiles.sweep, target, request=request), value, amax=amax, scale=scale)

    def local(split: auto.Split, value: Expression, amax: jax.Array | None, scale: jax.Array | None) -> Results:
        results = tiles.sweep(target, value, request, amax=amax, scale=scale)
        sums = None if results.column_sums is None else results.column_sums.astype(sums_dtype)
        return results._replace(
            amax=amaxes.of_whole_tensor(results.amax, split.axes(), shapes.amax),
            column_sums=collectives.total(sums, split.axes(batch + rows)),
            row_sums=collectives.total(results.row_sums, split.axes(columns)),
        )

    def matrix(parts: bool, name: str) -> tuple[str, ...]:
        return batch + rows + (name,) * parts + columns

    value_dims = Expression(
        {name: " ".join(matrix(value.parts_of(name) is not None, "parts")) for name in value.matrices},  # type: ignore[misc]
        dict.fromkeys(value.per_row, " ".join(batch + rows)),  # type: ignore[arg-type]
        dict.fromkeys(value.per_column, " ".join(columns)),  # type: ignore[arg-type]
        value.formula,
        value.dims,
    )
    dims = result_dims(value.dims, matrix(len(value.shape) > sum(value.dims), "outputs")) | {"amax": ("found",)}
    return auto.call(
        target,
        local,
        (value, amax, scale),
        (value_dims, None if amax is None else "given", None if scale is None else ""),
        Results(**{name: " ".join(dims[name]) for name, shape in shapes._asdict().items() if shape is not None}),
        whole=("parts", "outputs", "given", "found"),
    )


def transpose(target: Target, codes: jax.Array, dims: Dims) -> jax.Array:
    """Swaps the rows and columns of FP8 codes. Widening and narrowing them again is exact."""
    request = Request(format=FORMATS[codes.dtype], transposed=True)
    return sweep(target, Expression.of(codes, dims), request).transposed


class Codes(NamedTuple):
    """A matmul's operand, `(*batch, *free, *contracted)`."""

    data: jax.Array
    scale_inv: jax.Array


def matmul(
    target: Target,
    lhs: Codes,
    rhs: Codes,
    bias: jax.Array | None,
    *,
    batch: int,
    contracted: int,
    dtype: np.dtype,
    accumulation: Accumulation,
) -> jax.Array:
    """Returns `(*batch, *lhs_free, *rhs_free)`, plus a `bias` of shape `rhs_free`."""
    b, k = auto.names("b", batch), auto.names("k", contracted)
    m, n = (auto.names(prefix, x.data.ndim - batch - contracted) for prefix, x in (("m", lhs), ("n", rhs)))

    def local(split: auto.Split, lhs: Codes, rhs: Codes, bias: jax.Array | None, *hints: jax.Array) -> jax.Array:
        groups = [Dims(batch, len(free), contracted).split(x.data.shape) for free, x in ((m, lhs), (n, rhs))]
        flat = [
            x.data.reshape([math.prod(shape[i]) for i in (0, 1, 3)])
            for x, shape in zip((lhs, rhs), groups, strict=True)
        ]
        summed = split.axes(k)
        fused_bias = None if summed or bias is None else bias.ravel()
        y = matmul_kernel.matmul(target, *flat, lhs.scale_inv, rhs.scale_inv, fused_bias, dtype, accumulation)
        y = y.reshape(groups[0][0] + groups[0][1] + groups[1][1])
        if not summed:
            return y
        scatter = tuple(split.scattered.get(name, ()) for name in b + m + n)
        y = collectives.total(collectives.scatter(y, scatter), tuple(a for a in summed if a not in flatten(scatter)))
        return matmul_kernel.add_bias(y, bias, dtype)

    lhs_dims, rhs_dims = ((" ".join(b + free + k), "") for free in (m, n))
    dims = lhs_dims, rhs_dims, None if bias is None else " ".join(n)
    hints = _precedence(lhs.data, rhs.data, b + m + k, b + n + k, m[0], n) if len(m) > 1 and not batch else {}
    operands, all_dims = (lhs, rhs, bias, *hints.values()), (*dims, *hints)
    return auto.call(
        target, local, operands, all_dims, " ".join(b + m + n), contracted=k, scatterable=m + n * (bias is None)
    )


def _precedence(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_dims: tuple[str, ...],
    rhs_dims: tuple[str, ...],
    first: str,
    columns: tuple[str, ...],
) -> dict[str, jax.Array]:
    """Unread operands, by their dimension names, that rank the claims on a mesh axis as `layout.plan` does.

    Where two dimensions want one axis, Shardy favours the larger array. The two passes of a
    sequence-parallel layer could then disagree, and exchange whole activations to make up for it.
    These padded copies outsize the operands, so lhs's first dimension wins, then rhs's columns.
    """
    if not auto.is_active() or not lhs.size * rhs.size:
        return {}
    copies = lhs.size // rhs.size + 2
    ranked = (rhs, rhs_dims, columns, copies), (lhs, lhs_dims, (first,), copies * rhs.size // lhs.size + 2)
    hints = {}
    for rank, (x, dims, kept, count) in enumerate(ranked):
        names = " ".join(name if name in kept else f"unread{rank}{name}" for name in ("copies", *dims))
        # Not a broadcast, which Shardy sees through only after it has settled everything else.
        hints[names] = lax.pad(
            x.reshape(1, *x.shape), jnp.zeros((), x.dtype), [(0, count - 1, 0)] + [(0, 0, 0)] * x.ndim
        )
    return hints
