"""`FrozenWeight`: a weight that is only its codes and scales, laid out as the forward product reads them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from pallas_te.numerics.formats import Format
from pallas_te.numerics.scheme import Granularity, ScaleScheme
from pallas_te.numerics.tensor import QuantizedTensor, register_by_scheme
from pallas_te.numerics.tiling import Shape, Tiling


class Layout(NamedTuple):
    """Codes are `(*batch, *free, *contracted)`.

    Attributes:
      order: For each dimension of the codes, the weight's.
      batch: How many are batch ones.
      contracted: How many the product sums over.
    """

    order: tuple[int, ...]
    batch: int
    contracted: int

    @classmethod
    def of(cls, ndim: int, batch: Sequence[int], contracted: Sequence[int]) -> "Layout":
        """For a product that treats these dimensions of the weight so."""
        free = (dim for dim in range(ndim) if dim not in (*batch, *contracted))
        return cls((*batch, *free, *contracted), len(batch), len(contracted))

    def stored[T](self, dims: tuple[T, ...]) -> tuple[T, ...]:
        """From an entry for each dimension of the weight, or of a stack of weights, to those of the codes."""
        depth = len(dims) - len(self.order)
        return dims[:depth] + tuple(dims[depth + dim] for dim in self.order)

    def original[T](self, dims: tuple[T, ...]) -> tuple[T, ...]:
        """The inverse of `stored`."""
        return self._replace(order=tuple(map(self.order.index, range(len(self.order))))).stored(dims)

    def tiling(self, scheme: ScaleScheme) -> Tiling | None:
        """What the row or block scales of the codes cover."""
        free = len(self.order) - self.batch - self.contracted
        return None if scheme.is_global else Tiling(scheme, free, self.contracted, contracts_rows=False)


MATRIX = Layout.of(2, (), (0,))  # For `x @ weight`.


@register_by_scheme
@dataclasses.dataclass(frozen=True, kw_only=True)
class FrozenWeight:
    """What `freeze` puts in a weight's place. A pytree, whose arrays all lead with any stack of layers.

    Attributes:
      codes: With the dimensions that the product sums over last.
      scale_inv: As in `QuantizedTensor`, with an entry for the tensor, or for each row or block of the codes.
      tensor_scale_inv: As in `QuantizedTensor`.
      format: That of the codes.
      granularity: What shares a scale, as in `Quantizer`.
      dtype: The weight's.
      layout: Internal. How the dimensions of the codes relate to the weight's.
    """

    codes: jax.Array
    scale_inv: jax.Array
    tensor_scale_inv: jax.Array | None = None
    format: Format = dataclasses.field(metadata={"static": True})
    granularity: Granularity = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        """The weight's shape."""
        return self.layout.original(self.codes.shape)

    @property
    def ndim(self) -> int:
        """The weight's rank."""
        return self.codes.ndim

    @property
    def stack_shape(self) -> Shape:
        """Internal. The leading dimensions, which count layers or experts."""
        return self.codes.shape[: self.ndim - len(self.layout.order)]

    @property
    def scheme(self) -> ScaleScheme:
        """Internal. What follows from `granularity`."""
        return ScaleScheme.of(self.granularity)

    @property
    def tiling(self) -> Tiling | None:
        """Internal. What the row or block scales of the codes cover."""
        return self.layout.tiling(self.scheme)

    def dequantize(self) -> jax.Array:
        """Returns the codes times their inverse scales, as float32 in the weight's shape."""
        return as_tensor(self).dequantize().transpose(self.layout.original(tuple(range(self.ndim))))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("An operand")


def refuse(name: str) -> NoReturn:
    """Raises the error for a frozen weight anywhere but in a quantized product."""
    raise TypeError(
        f"{name} is a frozen weight, which only a quantized product of pallas_te can read. "
        "Serve it with the layers and the recipe that it was frozen with."
    )


def scale_dims[T](weight: FrozenWeight, natural: tuple[T, ...], blank: T) -> tuple[T, ...]:
    """From an entry for each dimension of the scales in `Tiling`'s natural layout, to those of `scale_inv`.

    Block scales have a dimension of size 1 in front. Otherwise a float weight's `PartitionSpec` could fit both
    arrays, and a `shard_map` would split their transposed dimensions the wrong way without a word.
    """
    depth = weight.ndim - len(weight.layout.order)
    return (*natural[:depth], blank, *natural[depth:]) if weight.scheme.has_blocks else natural


def natural_shape(weight: FrozenWeight) -> Shape:
    """The shape of the scales that the codes need, in `Tiling`'s natural layout."""
    return weight.stack_shape if weight.tiling is None else weight.tiling.natural_shape(weight.codes.shape)


def with_scales(weight: FrozenWeight, natural: jax.Array) -> FrozenWeight:
    """`weight` with scales that come in `Tiling`'s natural layout."""
    return dataclasses.replace(weight, scale_inv=natural.reshape(scale_dims(weight, natural.shape, 1)))


def as_tensor(weight: FrozenWeight) -> QuantizedTensor:
    """The transposed weight."""
    return QuantizedTensor(
        data=weight.codes,
        scale_inv=weight.scale_inv.reshape(natural_shape(weight)),
        tensor_scale_inv=weight.tensor_scale_inv,
        dtype=np.dtype(np.float32),
        code_format=weight.format,
        tiling=weight.tiling,
    )


def transposed(weight: FrozenWeight, order: Sequence[int]) -> FrozenWeight:
    """Stands for the weight with its dimensions in `order`. The codes do not move."""
    return dataclasses.replace(
        weight, layout=weight.layout._replace(order=tuple(map(order.index, weight.layout.order)))
    )
