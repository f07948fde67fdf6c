"""`Expression`: a tensor that is described rather than written out, and what a pass over it can produce."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.kernels.groups import Groups, Unpadded
from pallas_te.numerics.formulas import Formula, Identity


class Dims(NamedTuple):
    """How many of an array's dimensions are batch, row and column dimensions, in that order."""

    batch: int
    rows: int
    columns: int

    def split[T](self, dims: tuple[T, ...]) -> tuple[tuple[T, ...], tuple[T, ...], tuple[T, ...], tuple[T, ...]]:
        """Cuts one entry per dimension into batch, rows, the parts axis (if any) and columns."""
        body, tail = self.batch + self.rows, len(dims) - self.columns
        return dims[: self.batch], dims[self.batch : body], dims[body:tail], dims[tail:]


MATRIX = Dims(batch=0, rows=1, columns=1)


class Extents(NamedTuple):
    """A value's size, with each group of dimensions flattened. `parts` is 1 if it has no parts axis."""

    batch: int
    rows: int
    parts: int
    columns: int


class Deferred:
    """A matmul that has not run. It has a `shape` and a `dtype`, and can stand for one matrix of an `Expression`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Expression:
    """An elementwise formula of matrices and vectors. A kernel that reads it computes it in float32.

    This is how a norm or an activation reaches a cast without being rounded or stored.

    Attributes:
      matrices: Arrays of shape `(*batch, *rows, *columns)`, or `(*batch, *rows, parts, *columns)`
        for a matrix that the formula takes as a tuple. A formula that returns a tuple gives the
        expression a parts axis too. A matrix may be `Heads` or `Unpadded`. One may be `Deferred`,
        and only `matmul.fused` takes such an expression.
      per_row: Arrays of shape `(*batch, *rows)`.
      per_column: Arrays of shape `columns`.
      formula: Takes all of the above by name.
      dims: How the dimensions are grouped.
      groups: If the rows, of which there is one dimension, are in their padded layout. A kernel then skips the unused
        bands. What is otherwise global, a scale or an amax, has an entry for each group.
      per_block: For a matrix `(rows, columns)`, arrays `(blocks, rows)`.
      block_length: The columns in such a block.
    """

    matrices: dict[str, Any]
    per_row: dict[str, jax.Array]
    per_column: dict[str, jax.Array]
    formula: Formula = dataclasses.field(metadata={"static": True})
    dims: Dims = dataclasses.field(metadata={"static": True})
    groups: Groups | None = None
    per_block: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    block_length: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, x: jax.Array | Deferred | Unpadded, dims: Dims, groups: Groups | None = None) -> "Expression":
        """The expression whose value is `x`."""
        return cls({"x": x}, {}, {}, Identity(), dims, groups)

    @property
    def array(self) -> jax.Array | None:
        """The array that holds the value, if there is one."""
        x = self.matrices["x"] if isinstance(self.formula, Identity) else None
        return None if isinstance(x, Deferred | Unpadded) else x

    @property
    def deferred(self) -> str | None:
        """The name of the matrix that is a matmul yet to run, if one is."""
        return next((name for name, x in self.matrices.items() if isinstance(x, Deferred)), None)

    def with_computed(self, x: jax.Array | Deferred) -> "Expression":
        """With `x` in place of the deferred matrix."""
        assert self.deferred is not None
        return dataclasses.replace(self, matrices=self.matrices | {self.deferred: x})

    def parts_of(self, name: str) -> int | None:
        """The length of a matrix's parts axis, if it has one."""
        _, _, parts, _ = self.dims.split(self.matrices[name].shape)
        return parts[0] if parts else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        batch, rows, _, columns = self.dims.split(next(iter(self.matrices.values())).shape)
        names = (*self.per_row, *self.per_column, *self.per_block)
        inputs = tuple((name, self.parts_of(name)) for name in self.matrices) + tuple((name, None) for name in names)
        return batch + rows + _output_parts(self.formula, inputs) + columns

    @property
    def extents(self) -> Extents:
        return Extents(*map(math.prod, self.dims.split(self.shape)))

    def evaluate(self) -> jax.Array:
        """The whole float32 value, computed by XLA."""
        axis = self.dims.batch + self.dims.rows
        values: dict[str, Any] = {name: x.astype(jnp.float32) for name, x in self.per_column.items()}
        for name, x in self.per_row.items():
            values[name] = x.reshape(x.shape + (1,) * self.dims.columns)
        for name, x in self.per_block.items():
            values[name] = jnp.repeat(x.T, self.block_length, 1)[:, : self.extents.columns].astype(jnp.float32)
        for name, x in self.matrices.items():
            if isinstance(x, Unpadded):
                assert self.groups is not None
                x = self.groups.pad(x.x)
            x = x.astype(jnp.float32)
            values[name] = x if self.parts_of(name) is None else tuple(jnp.unstack(x, axis=axis))
        value = self.formula(**values)
        return jnp.stack(value, axis) if isinstance(value, tuple) else value


@functools.cache
def _output_parts(formula: Any, inputs: tuple[tuple[str, int | None], ...]) -> tuple[int, ...]:
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    value = jax.eval_shape(formula, **{name: scalar if parts is None else (scalar,) * parts for name, parts in inputs})
    return (len(value),) if isinstance(value, tuple) else ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepRequest:
    """What a pass over an expression produces, besides codes. See `SweepResults` for the shapes.

    Attributes:
      wide: Write the value in this dtype.
      amax: Find its amax.
      column_sums: Sum it over batch and rows, as a bias gradient does.
      row_sums: Sum it over columns.
    """

    wide: np.dtype | None = None
    amax: bool = False
    column_sums: bool = False
    row_sums: bool = False


class SweepResults(NamedTuple):
    """What a `SweepRequest` asked for; the rest is `None`. `parts` is there only if the value has it.

    Attributes:
      wide: `(*batch, *rows, parts, *columns)`.
      amax: A float32 vector whose maximum is the amax, or which has each group's.
      column_sums: Float32, `(parts, *columns)`.
      row_sums: Float32, `(*batch, *rows, parts)`.
    """

    wide: Any = None
    amax: Any = None
    column_sums: Any = None
    row_sums: Any = None
