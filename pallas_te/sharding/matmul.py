"""The matmul kernel on N-D codes that may be split over Auto mesh axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels import matmul as kernels
from pallas_te.kernels.target import Target
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.recipe import Accumulation
from pallas_te.numerics.scheme import ScaleScheme
from pallas_te.numerics.tiling import Tiling, is_aligned
from pallas_te.sharding import auto, cast, collectives
from pallas_te.sharding.axes import flatten

type Names = tuple[str, ...]


def matmul(
    target: Target,
    lhs: Codes,
    rhs: Codes,
    bias: jax.Array | None,
    dtype: np.dtype,
    accumulation: Accumulation,
    wire_dtype: np.dtype,
) -> jax.Array:
    """Returns `(*batch, *lhs_free, *rhs_free)`, plus a `bias` of shape `rhs_free`.

    Codes are transposed first if the kernel cannot read them as they are stored.
    """
    if not (target.reads_mn_major and lhs.scheme.is_global and rhs.scheme.is_global):
        lhs, rhs = (codes if codes.is_k_major else cast.transpose(target, codes) for codes in (lhs, rhs))
    b, k = auto.names("b", lhs.batch), auto.names("k", lhs.tiling.contracted)
    m, n = auto.names("m", lhs.tiling.free), auto.names("n", rhs.tiling.free)
    lhs_groups = (b, m, k) if lhs.is_k_major else (b, k, m)
    rhs_groups = (b, n, k) if rhs.is_k_major else (b, k, n)
    lhs_names, rhs_names = sum(lhs_groups, ()), sum(rhs_groups, ())
    mn_major, lhs_scheme, rhs_scheme = (not lhs.is_k_major, not rhs.is_k_major), lhs.scheme, rhs.scheme

    def on_shards(split: auto.Split, data: Any, scales: Any, bias: jax.Array | None, *hints: jax.Array) -> jax.Array:
        (lhs_data, rhs_data), (lhs_scale_inv, rhs_scale_inv) = data, scales
        sizes = dict(zip(lhs_names + rhs_names, lhs_data.shape + rhs_data.shape, strict=True))

        def shape(names: Names) -> tuple[int, ...]:
            return tuple(sizes[name] for name in names)

        lhs_data = lhs_data.reshape([math.prod(shape(group)) for group in lhs_groups])
        rhs_data = rhs_data.reshape([math.prod(shape(group)) for group in rhs_groups])
        scheme = lhs_scheme.of_gemm(rhs_scheme)
        if not is_aligned(shape(n), [split.axes([name]) for name in n]):
            scheme = scheme.as_1d
        scales = _flat_scales(scheme, lhs_scale_inv, lhs_data), _flat_scales(scheme, rhs_scale_inv, rhs_data)
        summed = split.axes(k)
        fused_bias = None if summed or bias is None else bias.ravel()
        y = kernels.matmul(
            target,
            lhs_data,
            rhs_data,
            *scales,
            fused_bias,
            wire_dtype if summed else dtype,
            accumulation,
            None,
            scheme,
            mn_major,
        )
        y = y.reshape(shape(b + m + n))
        if not summed:
            return y
        scatter = tuple(split.scattered.get(name, ()) for name in b + m + n)
        all_reduced = tuple(axis for axis in summed if axis not in flatten(scatter))
        return kernels.add_bias(collectives.total(collectives.scatter(y, scatter), all_reduced), bias, dtype)

    hints = _precedence(lhs.data, rhs.data, lhs_names, rhs_names, m[0], n) if len(m) > 1 and not b else {}
    operands = (lhs.data, rhs.data), (lhs.scale_inv, rhs.scale_inv), bias, *hints.values()
    data_dims = " ".join(lhs_names), " ".join(rhs_names)
    scale_dims = _scale_names(lhs, lhs_names), _scale_names(rhs, rhs_names)
    return auto.call(
        target,
        on_shards,
        operands,
        (data_dims, scale_dims, None if bias is None else " ".join(n), *hints),
        " ".join(b + m + n),
        whole=("blocks",),
        contracted=k,
        scatterable=m + n if bias is None else m,
        max_shards=_max_shards(lhs, lhs_names) | _max_shards(rhs, rhs_names),
    )


def _scale_names(codes: Codes, names: Names) -> str:
    return " ".join(codes.stored_tiling.scale_dims(codes.data.shape, names, "blocks"))


def _max_shards(codes: Codes, names: Names) -> dict[str, int]:
    """Shards may cut through squares across the contraction, which are then read one row at a time."""
    tiling = codes.stored_tiling._replace(scheme=codes.scheme.as_1d)
    return {names[dim]: count for dim, count in tiling.max_shards(codes.data.shape).items()}


def _flat_scales(scheme: ScaleScheme, scales: jax.Array, codes: jax.Array) -> jax.Array:
    """As the kernel takes them, for 3-D codes. A global scale that meets row scales becomes row scales too."""
    shape = Tiling(scheme, 1, 1, contracts_rows=False).scale_shape(codes.shape)
    return scales.reshape(shape) if scales.ndim else jnp.broadcast_to(scales, shape)


def _precedence(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_dims: tuple[str, ...],
    rhs_dims: tuple[str, ...],
    first: str,
    columns: tuple[str, ...],
) -> dict[str, jax.Array]:
    """Unread operands, by their dimension names, that rank the claims on a mesh axis as `planning.plan` does.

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
