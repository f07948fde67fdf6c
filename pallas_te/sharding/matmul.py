"""The matmul kernel on N-D codes that may be split over Auto mesh axes."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.kernels.expression import Deferred
from pallas_te.kernels.matmul import add_bias
from pallas_te.kernels.matmul.accumulator import Accumulator
from pallas_te.kernels.target import Target
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.nvfp4 import TwoLevel
from pallas_te.numerics.recipe import Accumulation
from pallas_te.numerics.scheme import ScaleScheme
from pallas_te.numerics.tiling import Grouped, Shape, Tiling, is_aligned
from pallas_te.sharding import auto, cast, collectives
from pallas_te.sharding.axes import flatten

type Names = tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product(Deferred):
    """A matmul of codes that has not run: `(*batch, *lhs_free, *rhs_free)`, plus a `bias` of shape `rhs_free`.

    Where Auto axes split its sum, the partial results cross the wire in `wire_dtype`.
    """

    lhs: Codes
    rhs: Codes
    bias: jax.Array | None
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    wire_dtype: np.dtype = dataclasses.field(metadata={"static": True})
    accumulation: Accumulation = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        lhs, rhs = map(_sizes, (self.lhs, self.rhs))
        return lhs.batch + lhs.free + rhs.free

    @property
    def names(self) -> tuple[Names, Names, Names, Names]:
        """Shardy's, for the batch, M, N and K dimensions."""
        lhs, rhs = self.lhs, self.rhs
        counts = lhs.batch, lhs.tiling.free, rhs.tiling.free, lhs.tiling.contracted
        b, m, n, k = map(auto.names, "bmnk", counts)
        return b, m, n, k

    def readable(self, target: Target) -> "Product":
        """With codes transposed if the kernel cannot read them as they are stored."""
        if target.reads_mn_major and self.lhs.scheme.is_global and self.rhs.scheme.is_global:
            return self
        lhs, rhs = (codes if codes.is_k_major else cast.transpose(target, codes) for codes in (self.lhs, self.rhs))
        return dataclasses.replace(self, lhs=lhs, rhs=rhs)

    def accumulator(self, split: auto.Split) -> Accumulator:
        """For `readable` shards: what the kernel takes. Where K is split, that is a part of the sum, with no bias."""
        _, _, n, k = self.names
        scheme, is_partial = self.lhs.scheme.of_gemm(self.rhs.scheme), bool(split.axes(k))
        if not is_aligned(_sizes(self.rhs).free, [split.axes([name]) for name in n]):
            scheme = scheme.as_1d
        lhs, rhs = _flat(self.lhs), _flat(self.rhs)
        return Accumulator(
            lhs,
            rhs,
            _flat_scales(scheme, self.lhs, lhs.shape),
            _flat_scales(scheme, self.rhs, rhs.shape),
            None if is_partial or self.bias is None else self.bias.ravel(),
            self.shape,
            self.wire_dtype if is_partial else self.dtype,
            self.accumulation,
            scheme,
            (not self.lhs.is_k_major, not self.rhs.is_k_major),
        )

    def on_shards(self, target: Target, split: auto.Split) -> jax.Array:
        """For `readable` shards: this device's part of the result."""
        (b, m, n, k), y = self.names, self.accumulator(split).compute(target)
        if not (summed := split.axes(k)):
            return y
        scatter = tuple(split.scattered.get(name, ()) for name in b + m + n)
        all_reduced = tuple(axis for axis in summed if axis not in flatten(scatter))
        return add_bias(collectives.total(collectives.scatter(y, scatter), all_reduced), self.bias, self.dtype)


def matmul(target: Target, product: Product) -> jax.Array:
    """Runs `product` by itself."""
    b, m, n, _ = product.names

    def on_shards(split: auto.Split, product: Product, _: None) -> jax.Array:
        return product.on_shards(target, split)

    return partitioned(target, product.readable(target), on_shards, " ".join(b + m + n))


def partitioned(
    target: Target,
    product: Product,
    local: Callable[[auto.Split, Product, Any], Any],
    result_dims: Any,
    others: Any = None,
    other_dims: Any = None,
    *,
    whole: Names = (),
    max_shards: Mapping[str, int] | None = None,
    may_scatter: bool = True,
) -> Any:
    """`auto.call` of `local(split, product, others)`, for a `readable` product. `others` are split like results."""
    (b, m, n, k), lhs, rhs, bias = product.names, product.lhs, product.rhs, product.bias
    lhs_names = b + m + k if lhs.is_k_major else b + k + m
    rhs_names = b + n + k if rhs.is_k_major else b + k + n
    abstract = jax.eval_shape(lambda: product)  # Shardy keeps its callback, which must hold no arrays.

    def on_shards(split: auto.Split, data: Any, scales: Any, bias: Any, hints: Any, others: Any) -> Any:
        lhs, rhs = (
            Codes(own_data, scale_inv, like.tiling, like.transposed, tensor_scale_inv=tensor_scale_inv)
            for own_data, (scale_inv, tensor_scale_inv), like in zip(
                data, scales, (abstract.lhs, abstract.rhs), strict=True
            )
        )
        return local(split, dataclasses.replace(abstract, lhs=lhs, rhs=rhs, bias=bias), others)

    hints = _precedence(lhs.data, rhs.data, lhs_names, rhs_names, m[0], n) if len(m) > 1 and not b else {}
    scales = tuple((codes.scale_inv, codes.tensor_scale_inv) for codes in (lhs, rhs))
    operands = (lhs.data, rhs.data), scales, bias, tuple(hints.values()), others
    data_dims = " ".join(lhs_names), " ".join(rhs_names)
    scale_dims = _scale_names(lhs, lhs_names), _scale_names(rhs, rhs_names)
    limits = _max_shards(lhs, lhs_names) | _max_shards(rhs, rhs_names)
    for name, count in (max_shards or {}).items():
        limits[name] = math.gcd(count, limits.get(name, count))
    scatterable = m + n if bias is None else m
    return auto.call(
        target,
        on_shards,
        operands,
        (data_dims, scale_dims, None if bias is None else " ".join(n), tuple(hints), other_dims),
        result_dims,
        whole=("blocks", *whole),
        contracted=k,
        scatterable=scatterable if may_scatter else (),
        max_shards=limits,
        like_results=len(jax.tree.leaves(others)),
    )


def _sizes(codes: Codes) -> Grouped[int]:
    return codes.stored_tiling.groups(codes.data.shape)


def _flat(codes: Codes) -> jax.Array:
    batch, contracted, free = map(math.prod, _sizes(codes))
    return codes.data.reshape((batch, free, contracted) if codes.is_k_major else (batch, contracted, free))


def _scale_names(codes: Codes, names: Names) -> tuple[str, str | None]:
    """Those of `scale_inv`, and of any `tensor_scale_inv`."""
    own = " ".join(codes.stored_tiling.scale_dims(codes.data.shape, names, "blocks"))
    return own, "" if codes.scheme.is_two_level else None


def _max_shards(codes: Codes, names: Names) -> dict[str, int]:
    """Shards may cut through squares across the contraction, which are then read one row at a time."""
    tiling = codes.stored_tiling._replace(scheme=codes.scheme.as_1d)
    return {names[dim]: count for dim, count in tiling.max_shards(codes.data.shape).items()}


def _flat_scales(scheme: ScaleScheme, codes: Codes, flat: Shape) -> Any:
    """As the kernel takes them, for 3-D codes. A global scale that meets row scales becomes row scales too."""
    scales, shape = codes.scale_inv, Tiling(scheme, 1, 1, contracts_rows=False).scale_shape(flat)
    scales = scales.reshape(shape) if scales.ndim else jnp.broadcast_to(scales, shape)
    return TwoLevel(scales, codes.tensor_scale_inv) if scheme.is_two_level else scales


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
