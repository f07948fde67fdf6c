"""A tensor on its way between stages, and the context of the pass that is being traced."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_te.kernels.cast.spec import CastSpec, plain_and_rotated
from pallas_te.kernels.expression import Dims, Expression, SweepRequest
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest, EpilogueResults
from pallas_te.kernels.target import Target
from pallas_te.numerics.formulas import Add, Identity
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.stages import noise
from pallas_te.ops.stages.pending import PendingProduct, computed
from pallas_te.sharding import cast
from pallas_te.sharding.amax import AmaxPool
from pallas_te.sharding.axes import Axes, Spec
from pallas_te.sharding.tensors import Tensor


class LazyTensor(NamedTuple):
    """A tensor that may not have been computed yet, with what its cast will need.

    Attributes:
      value: A formula for the next kernel to compute, an array as the trivial formula, or codes. One of a formula's
        matrices may be a `PendingProduct`.
      amax: Gives its global amax, once a pass has looked for it.
      history: Under delayed scaling, its amaxes in earlier steps.
      seeds: For stochastic rounding, those of each stream of noise.
      bound: For the forward GEMM, in place of its amax.
      rotated_amax: As `amax`, after the Hadamard rotation along the tokens.
    """

    value: Expression | QuantizedTensor
    amax: Callable[[], jax.Array] | None = None
    history: jax.Array | None = None
    seeds: jax.Array | None = None
    bound: jax.Array | None = None
    rotated_amax: Callable[[], jax.Array] | None = None

    @classmethod
    def of(cls, x: Tensor | PendingProduct) -> "LazyTensor":
        return cls(x if isinstance(x, QuantizedTensor) else Expression.of(x, Dims(0, 0, len(x.shape))))

    @property
    def quantized(self) -> QuantizedTensor | None:
        """The tensor, if it has been cast already."""
        return self.value if isinstance(self.value, QuantizedTensor) else None

    @property
    def expression(self) -> Expression:
        """The tensor, which has not been cast, as a formula of arrays. So a pending product runs by itself now."""
        assert isinstance(self.value, Expression)
        return computed(self.value)

    @property
    def plain(self) -> jax.Array | PendingProduct | None:
        """The array or the product that the tensor is, unless it is a formula or codes."""
        if isinstance(self.value, Expression) and isinstance(self.value.formula, Identity):
            return self.value.matrices["x"]
        return None

    def without_pending(self) -> "LazyTensor":
        """For a tensor that several passes will read. Each could otherwise run the product again in its epilogue."""
        return self._replace(value=computed(self.value))

    def with_dims(self, dims: Dims) -> "LazyTensor":
        """Says which dimensions of a plain array are its rows."""
        return self if self.plain is None else self._replace(value=Expression.of(self.plain, dims))

    def in_epilogue(self, request: EpilogueRequest, **options: Any) -> tuple[EpilogueResults, Any] | None:
        """`PendingProduct.fuse`, if the tensor has such a product and that may have an epilogue for `request`."""
        value = self.value
        if not isinstance(value, Expression) or value.deferred is None:
            return None
        pending: PendingProduct = value.matrices[value.deferred]
        return pending.fuse(value, request, **options) if pending.may_fuse(value, request) else None

    def amax_for(self, spec: CastSpec) -> jax.Array:
        """A vector whose maximum is the global amax that `spec` scales by. `TraceContext` has to have started on it."""
        amax = self.rotated_amax if spec.rotated else self.amax
        assert amax is not None
        return amax()

    def noise(self, quantizer: Quantizer, stream: int, split: Spec) -> Noise | None:
        """The noise of this shard, which `split` places in the whole tensor, if the quantizer wants any."""
        if not quantizer.is_stochastic:
            return None
        if self.seeds is None:
            raise ValueError(noise.NO_KEY)
        dims = self.expression.dims
        return noise.of_shard(self.seeds[stream], self.expression.shape, dims.batch + dims.rows, split)


class TraceContext:
    """One forward or backward pass of a chain: what runs it, and the amaxes that wait to share a `pmax`."""

    def __init__(self, target: Target, amax_axes: Axes) -> None:
        self.target = target
        self.amax_axes = amax_axes
        self.amaxes = AmaxPool(amax_axes)

    def with_amax(self, x: LazyTensor) -> LazyTensor:
        """Starts finding the amax, unless it is known or no longer needed."""
        if x.amax is not None or x.quantized is not None:
            return x
        if fused := x.in_epilogue(EpilogueRequest(amax=True, keeps_product=True)):
            results, _ = fused
            return x._replace(amax=self.amaxes.add(results.amax))
        return x._replace(amax=self.amaxes.add(cast.sweep(self.target, x.expression, SweepRequest(amax=True)).amax))

    def with_amaxes(self, x: LazyTensor, specs: Sequence[CastSpec]) -> LazyTensor:
        """`with_amax`, for what `specs` scale by. The pass that finds a rotated amax finds the plain one too."""
        rotated = next((spec for spec in specs if spec.rotated), None)
        if rotated is not None and x.rotated_amax is None and x.quantized is None:
            request = EpilogueRequest(amax=True, rotated_amax=True, keeps_product=True)
            if rotated.contracts_rows and (fused := x.in_epilogue(request)):
                results, _ = fused
                amax, rotated_amax = results.amax, results.rotated_amax
            else:
                amax, rotated_amax = cast.measure(self.target, x.expression, plain_and_rotated(rotated.contracts_rows))
            x = x._replace(amax=x.amax or self.amaxes.add(amax), rotated_amax=self.amaxes.add(rotated_amax))
        return x if all(spec.rotated for spec in specs) else self.with_amax(x)

    def materialize(self, x: LazyTensor, dtype: np.dtype) -> jax.Array:
        """The array that `x` already is, or else one of `dtype`."""
        if x.quantized is not None:
            return x.quantized.dequantize(dtype)
        if x.expression.array is not None:
            return x.expression.array
        return cast.sweep(self.target, x.expression, SweepRequest(wide=dtype)).wide

    def add(self, x: LazyTensor, residual: jax.Array) -> jax.Array:
        """`x + residual`, in the epilogue if `x` is a pending product."""
        if isinstance(x.plain, PendingProduct):
            total = Expression({"x": x.plain, "residual": residual}, {}, {}, Add(), x.plain.dims)
            if fused := LazyTensor(total).in_epilogue(EpilogueRequest(wide=True)):
                results, _ = fused
                return results.wide
        return residual + self.materialize(x, residual.dtype)
