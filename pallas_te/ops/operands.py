"""Getting a tensor ready for the products that use it: amax, cast, gather, transpose."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_te.kernels.expression import Dims, Expression, Request
from pallas_te.kernels.target import Target
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor, rotate
from pallas_te.sharding import collectives, steps
from pallas_te.sharding.amax import AmaxPool
from pallas_te.sharding.axes import Axes, Spec


class Source(NamedTuple):
    """A tensor on its way from one stage to the next.

    Attributes:
      value: The tensor, perhaps not yet computed, perhaps already cast.
      amax: Gives its global amax, once a pass has looked for it.
    """

    value: Expression | QuantizedTensor
    amax: Callable[[], jax.Array] | None = None

    @classmethod
    def of(cls, x: jax.Array | QuantizedTensor) -> "Source":
        return cls(x if isinstance(x, QuantizedTensor) else Expression.of(x, Dims(0, 0, x.ndim)))

    def grouped(self, dims: Dims) -> "Source":
        """Says which dimensions are rows, if nothing has yet."""
        if isinstance(self.value, Expression) and self.value.array is not None:
            return self._replace(value=Expression.of(self.value.array, dims))
        return self


class Pass:
    """One forward or backward pass of a chain, while it is traced."""

    def __init__(self, target: Target, amax_axes: Axes, *, saves: bool = False) -> None:
        self.target = target
        self.amaxes = AmaxPool(amax_axes)
        self.saves = saves

    def measured(self, source: Source) -> Source:
        """Starts finding the amax, unless it is known or no longer needed."""
        if source.amax is not None or isinstance(source.value, QuantizedTensor):
            return source
        return source._replace(amax=self.amaxes.add(steps.sweep(self.target, source.value, Request(amax=True)).amax))

    def wide(self, source: Source, dtype: np.dtype) -> jax.Array:
        """The tensor as an array: the one it already is, or else one of `dtype`."""
        value = source.value
        if isinstance(value, QuantizedTensor):
            return value.dequantize(dtype)
        return value.array if value.array is not None else steps.sweep(self.target, value, Request(wide=dtype)).wide


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copy:
    """One stored form of a tensor: codes, or a wide array if it has no `scale_inv`."""

    data: jax.Array
    scale_inv: jax.Array | None = None
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})


class Recast(NamedTuple):
    """What the backward pass needs to make a `Copy` by itself."""

    value: Expression
    amax: jax.Array


class Use(NamedTuple):
    """What one product needs of a tensor: its quantizer, and whether it sums over rows or columns."""

    quantizer: Quantizer | None
    over_rows: bool


class Operand(NamedTuple):
    """A tensor's role in a dense stage: its dimensions, and the axes each is gathered over."""

    dims: Dims
    gather: Spec

    @property
    def gathers_transposed(self) -> bool:
        """Whether only columns are gathered. XLA gathers along major dimensions, or else adds a transpose."""
        _, rows, _, columns = self.dims.split(self.gather)
        return any(columns) and not any(rows)

    def stored_transposed(self, use: Use) -> bool:
        """Which orientation to cast to: the product's own, unless a gather decides."""
        return use.quantizer is not None and (self.gathers_transposed if any(self.gather) else use.over_rows)

    def copies(
        self, run: Pass, source: Source, uses: Sequence[Use], dtype: np.dtype, *, column_sums: np.dtype | None = None
    ) -> tuple[list[Copy], jax.Array | None]:
        """A copy for each use, from one pass a quantizer. Equal uses share one.

        Returns:
          The copies and, if a dtype is given for them, the tensor's column sums.
        """
        source = source.grouped(self.dims)
        if isinstance(source.value, QuantizedTensor):
            return [self._reuse(run, source.value, use, dtype) for use in uses], None
        value, sums = source.value, None
        made: dict[tuple[Quantizer | None, bool], Copy] = {}
        for quantizer in dict.fromkeys(use.quantizer for use in uses):
            if quantizer is None:
                made[None, False] = Copy(run.wide(source, dtype).astype(dtype))
                continue
            source = run.measured(source)
            assert source.amax is not None
            wanted = {self.stored_transposed(use) for use in uses if use.quantizer == quantizer}
            request = Request(
                format=quantizer.format,
                plain=False in wanted,
                transposed=True in wanted,
                column_sums=column_sums is not None and sums is None,
            )
            cast = steps.sweep(run.target, value, request, amax=source.amax(), sums_dtype=column_sums or dtype)
            sums = cast.column_sums if request.column_sums else sums
            made |= {(quantizer, t): Copy(cast.transposed if t else cast.plain, cast.scale_inv, t) for t in wanted}
        if column_sums is not None and sums is None:
            sums = steps.sweep(run.target, value, Request(column_sums=True), sums_dtype=column_sums).column_sums
        return [made[use.quantizer, self.stored_transposed(use)] for use in uses], sums

    def _reuse(self, run: Pass, tensor: QuantizedTensor, use: Use, dtype: np.dtype) -> Copy:
        if use.quantizer is None:
            return Copy(tensor.dequantize(dtype))
        if self.stored_transposed(use) and tensor.transposed is not None and self.dims[:2] == (0, 1):
            return Copy(tensor.transposed, tensor.scale_inv, True)
        return Copy(tensor.data, tensor.scale_inv)

    def gathered(self, copy: Copy) -> Copy:
        """The whole of a copy that was cast shard by shard."""
        spec = rotate(self.gather, self.dims.batch, self.dims.rows) if copy.transposed else self.gather
        return dataclasses.replace(copy, data=collectives.gather(copy.data, spec))

    def side(self, copy: Copy, use: Use) -> "Side":
        """A gathered copy as one side of a product."""
        batch, rows, columns = self.dims
        stored = Dims(batch, columns, rows) if copy.transposed else self.dims
        return Side(copy, stored, use.over_rows != copy.transposed)


class Side(NamedTuple):
    """One side of a product: a copy, its dimensions as stored, and whether its rows are summed over."""

    copy: Copy
    dims: Dims
    over_rows: bool

    @property
    def contracted(self) -> tuple[int, ...]:
        _, rows, _, columns = self.dims.split(tuple(range(sum(self.dims))))
        return rows if self.over_rows else columns

    def codes(self, target: Target) -> steps.Codes:
        """With the contracted dimensions last, as Hopper's FP8 tensor cores need them."""
        data, scale_inv = self.copy.data, self.copy.scale_inv
        assert scale_inv is not None
        return steps.Codes(steps.transpose(target, data, self.dims) if self.over_rows else data, scale_inv)

    def wide(self, dtype: np.dtype) -> jax.Array:
        data, scale_inv = self.copy.data, self.copy.scale_inv
        return data if scale_inv is None else QuantizedTensor(data=data, scale_inv=scale_inv, dtype=dtype).dequantize()
