"""The forms that a tensor takes inside a chain: on its way between stages, and stored for a product."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from pallas_te.kernels.expression import Dims, Expression, Request
from pallas_te.kernels.target import Target
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.numerics.tiling import Granularity
from pallas_te.ops import noise
from pallas_te.sharding import steps
from pallas_te.sharding.amax import AmaxPool
from pallas_te.sharding.axes import Axes, Spec
from pallas_te.sharding.unaligned import Shard


class Source(NamedTuple):
    """A tensor on its way from one stage to the next.

    Attributes:
      value: The tensor, perhaps not yet computed, perhaps already cast.
      amax: Gives its global amax, once a pass has looked for it.
      history: Under delayed scaling, its amaxes in earlier steps.
      seeds: For stochastic rounding, those of each stream.
    """

    value: Expression | QuantizedTensor
    amax: Callable[[], jax.Array] | None = None
    history: jax.Array | None = None
    seeds: jax.Array | None = None

    @classmethod
    def of(cls, x: jax.Array | QuantizedTensor) -> "Source":
        return cls(x if isinstance(x, QuantizedTensor) else Expression.of(x, Dims(0, 0, x.ndim)))

    def grouped(self, dims: Dims) -> "Source":
        """Says which dimensions are rows, if nothing has yet."""
        if isinstance(self.value, Expression) and self.value.array is not None:
            return self._replace(value=Expression.of(self.value.array, dims))
        return self

    def noise(self, quantizer: Quantizer | None, stream: int, split: Spec) -> Noise | None:
        """The noise of this shard, which `split` places in the whole tensor, if the quantizer wants any."""
        if quantizer is None or not quantizer.is_stochastic:
            return None
        if self.seeds is None:
            raise ValueError(noise.NO_KEY)
        assert isinstance(self.value, Expression)
        return noise.of_shard(self.seeds[stream], self.value.shape, sum(self.value.dims[:2]), split)


class Pass:
    """One forward or backward pass of a chain, while it is traced."""

    def __init__(self, target: Target, amax_axes: Axes, *, saves: bool = False) -> None:
        self.target = target
        self.amax_axes = amax_axes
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


class Use(NamedTuple):
    """What one product needs of a tensor: its quantizer, and whether it sums over rows or columns.

    Uses that round stochastically each have a `stream` of noise, so they never share codes.
    A product that reads codes `either_way` does not mind their orientation.
    """

    quantizer: Quantizer | None
    over_rows: bool
    stream: int = 0
    either_way: bool = False


def needs_amax(quantizer: Quantizer | None) -> bool:
    """Whether a cast has to wait for the whole tensor's amax."""
    return quantizer is not None and quantizer.granularity == "tensor" and not quantizer.history


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copy:
    """One stored form of a tensor: codes, or a wide array if it has no `scale_inv`.

    Attributes:
      data: The codes or the array.
      scale_inv: A scalar, or laid out as `Tiling` says, whichever way the codes are stored.
      transposed: Whether the columns come before the rows.
      granularity: That of the scales.
      amax: Under delayed scaling, the global amax that the cast found.
      is_gathered: Whether the tensor had to be gathered before it was cast.
      frames: If the contracted dimensions are laid out in frames, the shard that they came from.
    """

    data: jax.Array
    scale_inv: jax.Array | None = None
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    granularity: Granularity = dataclasses.field(default="tensor", metadata={"static": True})
    amax: jax.Array | None = None
    is_gathered: bool = dataclasses.field(default=False, metadata={"static": True})
    frames: Shard | None = dataclasses.field(default=None, metadata={"static": True})
