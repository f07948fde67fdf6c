"""`GroupWeights`: a weight for each group. Each is cast, gathered, frozen and scaled as a dense layer's is."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_te.kernels.expression import MATRIX, Expression
from pallas_te.kernels.target import Target
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.delayed import history
from pallas_te.numerics.frozen import FrozenWeight, Layout, as_tensor
from pallas_te.numerics.recipe import Recipe
from pallas_te.numerics.tiling import Tiling
from pallas_te.ops.product import observe, served
from pallas_te.ops.product.operand import Operand, cast_for
from pallas_te.ops.stages import noise
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.ops.weights import delayed, frozen
from pallas_te.ops.weights.weight import Weight
from pallas_te.sharding import cast
from pallas_te.sharding.axes import Axes

# One launch casts every weight, with a grid of its own for each. Together they fill the chip about this many times,
# so that a last, partly filled wave costs little.
_WAVES = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupWeights:
    """The right operand of a grouped product, with what its casts need. A pytree.

    Attributes:
      master: `(groups, inputs, *outputs)`, unless they are frozen.
      frozen: A stack of frozen weights.
      history: Under delayed scaling, each group's earlier amaxes of x, the weight and dy.
      amax_sink: Under delayed scaling, the array whose "gradient" reports the new ones.
      seeds: For stochastic rounding.
      site: While a numerics report is made, the number of this product in the program.
      name: What errors call them.
    """

    master: jax.Array | None
    frozen: FrozenWeight | None
    history: jax.Array | None
    amax_sink: jax.Array | None
    seeds: jax.Array | None
    site: jax.Array | None
    name: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, name: str, weight: Weight, x: jax.Array, recipe: Recipe | None, key: Any = None) -> "GroupWeights":
        """From a stack that `Weight.of` has checked. A key that a layer has put on it takes the place of `key`."""
        if weight.frozen is None:
            weight = weight.with_master(weight.array(name))
        if recipe and recipe.forward and recipe.forward.rhs:
            weight = weight.marked(recipe.forward.rhs, _frozen_layout(weight.ndim))
        amaxes = amax_sink = None
        if recipe and recipe.history:
            weight, amaxes, amax_sink = delayed.take_state(name, weight, recipe.history, stack=weight.shape[:1])
        is_observed = observe.listener.value is not None and recipe and recipe.quantizers
        return cls(
            master=weight.master,
            frozen=weight.frozen,
            history=amaxes,
            amax_sink=amax_sink,
            seeds=noise.seeds_for(recipe, key if weight.key is None else weight.key),
            site=observe.site_of(x, weight) if is_observed else None,
            name=name,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        stack = self.frozen if self.master is None else self.master
        assert stack is not None
        return stack.shape

    @property
    def matrices(self) -> jax.Array:
        """The master, with one dimension of outputs."""
        assert self.master is not None
        return lax.collapse(self.master, 2)

    def partitions(self, groups: Axes, gather: Sequence[Axes]) -> Any:
        """A `PartitionSpec` for each array. `gather` has the axes that split the inputs, and the outputs."""
        by_group = jax.tree.map(lambda _: jax.P(groups or None), self)
        whole = jax.tree.map(lambda _: jax.P(), self)
        master = None if self.master is None else jax.P(*(axes or None for axes in (groups, *gather)))
        return dataclasses.replace(by_group, master=master, seeds=whole.seeds, site=whole.site)

    def gradient_sinks(self, dtype: np.dtype) -> dict[str, jax.Array | None]:
        """The weights' gradient is to have `dtype`. A frozen weight has a sink only so that a gradient is noticed."""
        if self.frozen is not None:
            return {"weight": self.frozen.scale_inv, "amax_sink": None}
        assert self.master is not None
        return {"weight": self.master.astype(dtype), "amax_sink": self.amax_sink}

    def amaxes(self, tensor: int) -> jax.Array | None:
        """Each group's history of one of `history`'s three tensors."""
        return None if self.history is None else self.history[:, tensor]

    def cast(self, target: Target, amax_axes: Axes, operands: Sequence[Operand], dtype: np.dtype) -> list[Codes]:
        """This device's shard of every weight, for each operand."""
        if self.frozen is not None:
            return [jax.vmap(functools.partial(self._served, operand))(self.frozen) for operand in operands]

        def cast_one(weight: jax.Array, amaxes: jax.Array | None) -> list[Codes]:
            lazy = LazyTensor(Expression.of(weight, MATRIX), history=amaxes, seeds=self.seeds)
            return list(
                cast_for(TraceContext(_share_of(target, self.shape[0]), amax_axes), lazy, operands, dtype).codes
            )

        return jax.vmap(cast_one)(self.matrices, self.amaxes(history.WEIGHT))

    def for_dgrad(self, target: Target, amax_axes: Axes, operand: Operand, dtype: np.dtype) -> Codes:
        """The codes that the forward pass has not saved. dy is cast before it travels, so it takes no row scales."""
        if self.frozen is None:
            return self.cast(target, amax_axes, [operand], dtype)[0]
        if served.can_share_codes(as_tensor(self.frozen), operand):
            return jax.vmap(functools.partial(_transposed_codes, operand))(self.frozen)
        values = jax.vmap(FrozenWeight.dequantize)(self.frozen).astype(served.wide_dtype(dtype))
        return dataclasses.replace(self, master=values, frozen=None).cast(target, amax_axes, [operand], dtype)[0]

    def _served(self, operand: Operand, weight: FrozenWeight) -> Codes:
        if any(operand.layout.gather):
            raise ValueError(
                f"{self.name} is frozen, so it cannot be split over fsdp_axes. Give each device all of it."
            )
        frozen.operand(self.name, weight, operand.quantizer, _frozen_layout(1 + weight.ndim))  # Checks the recipe.
        return _transposed_codes(operand, weight)


def _transposed_codes(operand: Operand, weight: FrozenWeight) -> Codes:
    """One group's frozen codes, with their scales laid out for `operand`'s sum."""
    tensor = as_tensor(weight)
    *outputs, inputs = tensor.shape
    stored = Tiling(tensor.scheme, len(outputs), 1, contracts_rows=not operand.contracts_rows)
    shape = inputs, math.prod(outputs)
    scale_inv = jnp.reshape(stored.from_natural(tensor.scale_inv, tensor.shape), operand.tiling.scale_shape(shape))
    data = tensor.data.reshape(shape[::-1])
    return Codes(data, scale_inv, operand.tiling, transposed=True, tensor_scale_inv=tensor.tensor_scale_inv)


def gathered(target: Target, operand: Operand, shards: Codes) -> Codes:
    """The whole weights, in an orientation that the GEMM reads."""

    def gather_one(shard: Codes) -> Codes:
        codes = operand.gather(shard)
        is_readable = codes.is_k_major or operand.may_be_mn_major or codes.scale_inv is None
        return codes if is_readable else cast.transpose(_share_of(target, len(shards.data)), codes)

    return jax.vmap(gather_one)(shards)


def _share_of(target: Target, groups: int) -> Target:
    return dataclasses.replace(target, sms=min(pl.cdiv(_WAVES * target.sms, groups), target.sms))


def _frozen_layout(ndim: int) -> Layout:
    """For weights `(groups, inputs, *outputs)`. To `freeze`, the groups are a stack of layers."""
    return Layout.of(ndim - 1, (), (0,))
