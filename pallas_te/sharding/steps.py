"""The tile, block and matmul kernels on N-D arrays that may be split over Auto mesh axes."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_te.kernels import matmul as matmul_kernel
from pallas_te.kernels.cast import mx, per_block, per_tensor
from pallas_te.kernels.expression import Dims, Expression, Request, Results, result_dims
from pallas_te.kernels.matmul.config import Scaling
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import FORMATS
from pallas_te.numerics.recipe import Accumulation
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.tensor import rotate
from pallas_te.numerics.tiling import MX, SQUARE, STRIP, Granularity, Tiling, is_aligned
from pallas_te.sharding import amax as amaxes
from pallas_te.sharding import auto, collectives
from pallas_te.sharding.axes import flatten

_NEVER_SPLIT = "parts", "outputs", "blocks"


def _names(value: Expression) -> tuple[Any, tuple[str, ...]]:
    """The dimension names of an expression's arrays, and of its value."""
    batch, rows, columns = (auto.names(prefix, count) for prefix, count in zip("brc", value.dims, strict=True))

    def matrix(parts: bool, name: str) -> tuple[str, ...]:
        return batch + rows + (name,) * parts + columns

    arrays = Expression(
        {name: " ".join(matrix(value.parts_of(name) is not None, "parts")) for name in value.matrices},  # type: ignore[misc]
        dict.fromkeys(value.per_row, " ".join(batch + rows)),  # type: ignore[arg-type]
        dict.fromkeys(value.per_column, " ".join(columns)),  # type: ignore[arg-type]
        value.formula,
        value.dims,
    )
    return arrays, matrix(len(value.shape) > sum(value.dims), "outputs")


def _noise_names[K](value: Expression, noise: dict[K, Noise] | None) -> Any:
    names, rows = _names(value)[1], value.dims.batch + value.dims.rows
    return noise and dict.fromkeys(noise, Noise(" ".join(names[:rows]), " ".join(names[rows:])))  # type: ignore[arg-type]


def sweep(
    target: Target,
    value: Expression,
    request: Request,
    *,
    amax: jax.Array | None = None,
    scale: jax.Array | None = None,
    noise: per_tensor.Noises | None = None,
    sums_dtype: DTypeLike | None = None,
) -> Results:
    """`kernels.tiles.sweep`, with the amax and the sums taken over the whole tensor.

    Column sums cross the wire, and come back, in `sums_dtype` (default: float32).
    """
    value_dims, names = _names(value)
    batch, rows, _, columns = value.dims.split(names)
    shapes = jax.eval_shape(
        functools.partial(per_tensor.sweep, target, request=request), value, amax=amax, scale=scale, noise=noise
    )

    def local(split: auto.Split, value: Expression, amax: Any, scale: Any, noise: Any) -> Results:
        results = per_tensor.sweep(target, value, request, amax=amax, scale=scale, noise=noise)
        sums = None if results.column_sums is None else results.column_sums.astype(sums_dtype or jnp.float32)
        return results._replace(
            amax=amaxes.of_whole_tensor(results.amax, split.axes(), shapes.amax),
            column_sums=collectives.total(sums, split.axes(batch + rows)),
            row_sums=collectives.total(results.row_sums, split.axes(columns)),
        )

    dims = result_dims(value.dims, names) | {"amax": ("found",)}
    return auto.call(
        target,
        local,
        (value, amax, scale, noise),
        (value_dims, None if amax is None else "given", None if scale is None else "", _noise_names(value, noise)),
        Results(**{name: " ".join(dims[name]) for name, shape in shapes._asdict().items() if shape is not None}),
        whole=(*_NEVER_SPLIT, "given", "found"),
    )


def _scale_names(value: Expression, casts: per_block.Casts) -> tuple[tuple[str, ...], dict[str, int]]:
    """The dimension names of each cast's scales, and how far the value can be split without cutting a block."""
    names = _names(value)[1]
    pieces = {names[dim]: count for how in casts for dim, count in how.tiling(value).most_pieces(value.shape).items()}
    return tuple(" ".join(how.tiling(value).scale_dims(value.shape, names, "blocks")) for how in casts), pieces


def measure(target: Target, value: Expression, casts: per_block.Casts) -> tuple[jax.Array, ...]:
    """`kernels.blocks.measure`, with each row's amax taken over the whole row."""
    (value_dims, names), (scale_dims, pieces) = _names(value), _scale_names(value, casts)

    def local(split: auto.Split, value: Expression) -> tuple[jax.Array, ...]:
        return tuple(
            amaxes.each_across(amax, split.axes(how.tiling(value).groups(names)[1] if how.granularity == "row" else ()))
            for how, amax in zip(casts, per_block.measure(target, value, casts), strict=True)
        )

    return auto.call(target, local, (value,), (value_dims,), scale_dims, whole=_NEVER_SPLIT, pieces=pieces)


def cast(
    target: Target,
    value: Expression,
    casts: per_block.Casts,
    given: per_block.Amaxes,
    sums_dtype: DTypeLike | None,
    noise: per_block.Noises | None = None,
) -> per_block.Results:
    """`kernels.blocks.cast` or `mx.cast`, with the column sums of the whole tensor if a dtype is given for them."""
    (value_dims, names), (scale_dims, pieces) = _names(value), _scale_names(value, casts)
    summed = value.dims.batch + value.dims.rows

    def local(split: auto.Split, value: Expression, given: per_block.Amaxes, noise: Any) -> per_block.Results:
        if casts[0].granularity == MX:
            results = mx.cast(target, value, casts, sums_dtype is not None, noise)
        else:
            results = per_block.cast(target, value, casts, given, sums_dtype is not None, noise)
        sums = None if sums_dtype is None else results.column_sums.astype(sums_dtype)
        return results._replace(column_sums=collectives.total(sums, split.axes(names[:summed])))

    given_dims = tuple(None if amax is None else dims for amax, dims in zip(given, scale_dims, strict=True))
    codes_dims = tuple(" ".join(how.stored(value, names)) for how in casts)
    dims = per_block.Results(codes_dims, scale_dims, None if sums_dtype is None else " ".join(names[summed:]))
    operand_dims = value_dims, given_dims, _noise_names(value, noise)
    return auto.call(target, local, (value, given, noise), operand_dims, dims, whole=_NEVER_SPLIT, pieces=pieces)


def transpose(target: Target, codes: jax.Array, dims: Dims) -> jax.Array:
    """Swaps the rows and columns of codes. Widening and narrowing them again is exact."""
    if codes.dtype not in FORMATS:  # An emulated format, which only the twins run.
        return codes.transpose(rotate(tuple(range(codes.ndim)), dims.batch, dims.rows))
    request = Request(format=FORMATS[codes.dtype], transposed=True)
    return sweep(target, Expression.of(codes, dims), request).transposed


class Codes(NamedTuple):
    """A matmul's operand, `(*batch, *free, *contracted)` or, if `k_first`, with those two groups swapped.

    Row and block scales are laid out as `Tiling` says.
    """

    data: jax.Array
    scale_inv: jax.Array
    granularity: Granularity = "tensor"
    k_first: bool = False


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

    granularities, k_first = (lhs.granularity, rhs.granularity), (lhs.k_first, rhs.k_first)
    layouts = [(b, k, free) if first else (b, free, k) for free, first in zip((m, n), k_first, strict=True)]
    lhs_names, rhs_names = (sum(layout, ()) for layout in layouts)

    def local(split: auto.Split, data: Any, scales: Any, bias: jax.Array | None, *hints: jax.Array) -> jax.Array:
        sizes = dict(zip(lhs_names + rhs_names, data[0].shape + data[1].shape, strict=True))

        def shape(names: tuple[str, ...]) -> tuple[int, ...]:
            return tuple(sizes[name] for name in names)

        flat = [
            x.reshape([math.prod(shape(group)) for group in layout]) for x, layout in zip(data, layouts, strict=True)
        ]
        has_squares = granularities[1] == SQUARE and is_aligned(shape(n), [split.axes([name]) for name in n])
        scaling = _scaling(granularities, has_squares)
        scales = [_flat_scales(scaling, scale, x.shape) for scale, x in zip(scales, flat, strict=True)]
        summed = split.axes(k)
        fused_bias = None if summed or bias is None else bias.ravel()
        y = matmul_kernel.matmul(target, *flat, *scales, fused_bias, dtype, accumulation, None, scaling, k_first)
        y = y.reshape(shape(b + m + n))
        if not summed:
            return y
        scatter = tuple(split.scattered.get(name, ()) for name in b + m + n)
        y = collectives.total(collectives.scatter(y, scatter), tuple(a for a in summed if a not in flatten(scatter)))
        return matmul_kernel.add_bias(y, bias, dtype)

    scale_dims: list[str] = []
    pieces: dict[str, int] = {}
    for free, x in ((m, lhs), (n, rhs)):
        tiling, names = Tiling(x.granularity, len(free), contracted, over_rows=False), b + free + k
        scale_dims.append(
            "" if x.granularity == "tensor" else " ".join(tiling.scale_dims(x.data.shape, names, "blocks"))
        )
        if isinstance(x.granularity, tuple):  # Squares that shards cut are read as strips.
            limits = tiling.most_pieces(x.data.shape).items()
            pieces |= {names[dim]: count for dim, count in limits if names[dim] in k or x.granularity == MX}
    dims = (" ".join(lhs_names), " ".join(rhs_names)), tuple(scale_dims), None if bias is None else " ".join(n)
    hints = _precedence(lhs.data, rhs.data, lhs_names, rhs_names, m[0], n) if len(m) > 1 and not batch else {}
    return auto.call(
        target,
        local,
        ((lhs.data, rhs.data), (lhs.scale_inv, rhs.scale_inv), bias, *hints.values()),
        (*dims, *hints),
        " ".join(b + m + n),
        whole=_NEVER_SPLIT,
        contracted=k,
        scatterable=m + n * (bias is None),
        pieces=pieces,
    )


def _scaling(granularities: tuple[Granularity, Granularity], has_squares: bool) -> Scaling:
    if granularities[0] == MX:
        return "mx"
    if granularities[0] in (STRIP, SQUARE):
        return "square" if has_squares else "block"
    return "row" if "row" in granularities else "tensor"


def _flat_scales(scaling: Scaling, scales: jax.Array, codes: tuple[int, ...]) -> jax.Array:
    """As the kernel takes them, for codes of shape `(batch, free, contracted)`."""
    if scaling == "tensor":
        return scales
    shape = Tiling("row" if scaling == "row" else STRIP, 1, 1, over_rows=False).scale_shape(codes)
    return scales.reshape(shape) if scales.ndim else jnp.broadcast_to(scales, shape)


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
