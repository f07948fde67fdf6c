"""`PendingProduct`: a GEMM that waits for the first pass over its result, which may then run in its epilogue."""

import dataclasses
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from pallas_te.kernels.expression import Deferred, Dims, Expression
from pallas_te.kernels.matmul.epilogue.request import EpilogueRequest, EpilogueResults
from pallas_te.kernels.target import Target
from pallas_te.sharding import fused, matmul
from pallas_te.sharding.matmul import Product


class PendingProduct(Deferred):
    """It lives while one pass of a chain is traced, and remembers its result once that has been written.

    Attributes:
      is_saved: Whether the result is a residual, which an epilogue then has to write too.
    """

    def __init__(self, target: Target, product: Product, name: str | None = None) -> None:
        """`name` is what a policy of `jax.checkpoint` knows the result by."""
        self.shape, self.dtype, self.is_saved = product.shape, product.dtype, False
        self._target, self._product, self._name = target, product.readable(target), name
        self._array: jax.Array | None = None

    @property
    def dims(self) -> Dims:
        """The result's batch dimensions, then the left operand's and the right one's."""
        batch, m, n, _ = self._product.names
        return Dims(len(batch), len(m), len(n))

    def array(self) -> jax.Array:
        """The result. Unless an epilogue has written it, the GEMM runs by itself."""
        if self._array is None:
            self._array = self._named(matmul.matmul(self._target, self._product))
        return self._array

    def may_fuse(self, value: Expression, request: EpilogueRequest) -> bool:
        """Whether to give `fuse` a formula that reads this product."""
        return self._array is None and fused.may_fuse(self._target, value.with_computed(self._product), request)

    def fuse(self, value: Expression, request: EpilogueRequest, **options: Any) -> tuple[EpilogueResults, Any]:
        """`sharding.fused.run`. A policy that saves the product saves all that this makes, or it would run again."""
        request = dataclasses.replace(request, keeps_product=request.keeps_product or self.is_saved)
        results, scale = self._named(fused.run(self._target, value.with_computed(self._product), request, **options))
        self._array = results.product
        return results, scale

    def _named[T](self, tree: T) -> T:
        name = self._name
        return tree if name is None else jax.tree.map(lambda x: checkpoint_name(x, name), tree)


def saved[T](tree: T) -> T:
    """`tree`, with each `PendingProduct` in it marked as a residual."""
    for x in jax.tree.leaves(tree):
        if isinstance(x, PendingProduct):
            x.is_saved = True
    return tree


def computed[T](tree: T) -> T:
    """With an array in place of each `PendingProduct`."""
    return jax.tree.map(lambda x: x.array() if isinstance(x, PendingProduct) else x, tree)
