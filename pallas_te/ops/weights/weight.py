"""`Weight`: whatever was passed as a kernel, checked once at the API's edge. No other file tests a weight's type."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.numerics.formats import check_wide
from pallas_te.numerics.frozen import FrozenWeight, Layout, refuse, transposed
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.weights import frozen as frozen_weights
from pallas_te.sharding import tensors
from pallas_te.sharding.axes import Spec
from pallas_te.sharding.tensors import Tensor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CastWeight:
    """What `with_cast_weights` puts in a weight's place. It stands for `master`; the codes only save a cast.

    `stack` is an array with no elements, whose only dimensions that are not 0 are those of a stack of layers. JAX then
    refuses to map over any other, which would cut the codes of the two orientations differently.
    """

    master: jax.Array
    codes: QuantizedTensor
    stack: jax.Array | None = None

    def __jax_array__(self) -> jax.Array:
        """For Flax's own layers, such as a convolution."""
        return self.master

    @property
    def shape(self) -> tuple[int, ...]:
        return self.master.shape

    @property
    def ndim(self) -> int:
        return self.master.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.master.dtype


class Adapter(NamedTuple):
    """The factors of a low-rank update, `(inputs, rank)` and `(rank, outputs)`, with the weight taken as a matrix."""

    a: jax.Array
    b: jax.Array


def is_frozen(x: Any) -> bool:
    """Whether `x` is a weight from `freeze`."""
    return isinstance(x, FrozenWeight)


def is_only_codes(x: Any) -> bool:
    """Whether an operand has no wide array, and so cannot be promoted to another dtype."""
    return isinstance(x, QuantizedTensor | FrozenWeight)


def check_is_no_weight(name: str, x: Any) -> None:
    """Raises `TypeError` if argument `name`, which has to be an array, is in a form that only a weight may have."""
    if isinstance(x, FrozenWeight):
        refuse(name)
    if isinstance(x, Weight):
        raise TypeError(f"{name} must be an array, got a weight from with_history, which must be the right operand.")
    if x is None or isinstance(x, CastWeight):
        raise TypeError(f"{name} must be an array, got {'None' if x is None else 'a weight from with_cast_weights'}.")


def without_state(x: Any) -> Any:
    """An operand as it was before any `with_history`."""
    return x.as_given if isinstance(x, Weight) else x


def unquantized(name: str, x: Any) -> Any:
    """What JAX's or Flax's own code can use in place of an operand that may come with codes."""
    x = without_state(x)
    if isinstance(x, FrozenWeight):
        refuse(name)
    if isinstance(x, QuantizedTensor):
        return x.dequantize()
    return x.master if isinstance(x, CastWeight) else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A product's right operand. It has a `master`, `codes` or both, or else it is `frozen`. A pytree.

    | Passed as | Fields | What the GEMMs get |
    |---|---|---|
    | an array | `master` | casts of the master |
    | a `QuantizedTensor` | `codes` | those *given* codes, which the recipe has to suit |
    | a `CastWeight` | both | those *spare* codes if they suit (`with_codes_chosen`), or else casts of the master |
    | a `FrozenWeight` | `frozen` | its codes, once `served` has checked them and moved them to `codes` |

    Attributes:
      master: The wide array.
      codes: Codes that were made ahead of the product.
      frozen: A weight from `freeze`, whose codes are transposed.
      state: Delayed scaling's state, from a layer or from `with_history`.
      key: A layer's key for stochastic rounding.
      adapter: A layer's low-rank update. `chain.fusion` applies it, and takes it off before the product runs.
      keeps_state: Whether a layer has a place for `state`, which a checkpoint may yet have left empty.
      is_served: Whether `codes` came from a frozen weight. Its scales are those of the whole weight, however
        that is split, and it cannot be trained.
    """

    master: jax.Array | None = None
    codes: QuantizedTensor | None = None
    frozen: FrozenWeight | None = None
    state: jax.Array | None = None
    key: Any = None
    adapter: Adapter | None = None
    keeps_state: bool = dataclasses.field(default=False, metadata={"static": True})
    is_served: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, name: str, x: Any, stack: int = 0) -> "Weight":
        """Checks argument `name`, whose first `stack` dimensions count experts. It may be a `Weight` already."""
        if isinstance(x, Weight):
            return x
        if isinstance(x, FrozenWeight):
            return cls(frozen=frozen_weights.checked(name, x, stack))
        if isinstance(x, QuantizedTensor):
            return cls(codes=x.checked(name))
        if isinstance(x, CastWeight) and stack:
            tensors.warn_cast_again(x.shape, "grouped products take no codes that were cast ahead")
            x = x.master
        if isinstance(x, CastWeight):
            if not x.codes.stack_shape:
                return cls(x.master, x.codes.checked(name))
            tensors.warn_cast_again(x.shape, "it was taken for a stack of layers. Tell cast_weights with stacked=")
            x = x.master
        check_is_no_weight(name, x)
        master = jnp.asarray(x)
        check_wide(name, master.dtype)
        return cls(master)

    @property
    def _form(self) -> Any:
        """The first of its forms, each of which has the weight's shape."""
        return next(form for form in (self.master, self.codes, self.frozen) if form is not None)

    @property
    def as_given(self) -> Any:
        """The inverse of `of`, without any state or key."""
        return self._form if self.master is None or self.codes is None else CastWeight(self.master, self.codes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form.shape

    @property
    def ndim(self) -> int:
        return self._form.ndim

    @property
    def dtype(self) -> np.dtype:
        return self._form.dtype

    @property
    def tensor(self) -> Tensor:
        """What a product starts from: the codes if there are any, and otherwise the master."""
        assert self.frozen is None
        return self._form if self.codes is None else self.codes

    @property
    def given_codes(self) -> QuantizedTensor | None:
        """The caller's own `QuantizedTensor`, which the recipe has to suit, since there is nothing else to cast."""
        return self.codes if self.master is None and not self.is_served else None

    @property
    def gradient_sink(self) -> jax.Array | None:
        """The array that receives the weight's gradient, if it can have one."""
        return self.codes.carrier if self.master is None and self.codes is not None else self.master

    def with_gradient_sink(self, sink: jax.Array) -> "Weight":
        if self.master is None and self.codes is not None:
            return dataclasses.replace(self, codes=dataclasses.replace(self.codes, carrier=sink))
        return dataclasses.replace(self, master=sink)

    def check_dtype(self, name: str, dtype: np.dtype) -> None:
        """Raises `TypeError` unless the weight can meet an input of `dtype`."""
        if self.given_codes is None and self.dtype not in (dtype, jnp.float32):
            raise TypeError(f"{name} must have x's dtype, {dtype}, or be float32, got {self.dtype}.")

    def array(self, name: str) -> jax.Array:
        """The master, for something that codes cannot follow."""
        if self.frozen is not None:
            refuse(name)
        if self.master is None:
            raise TypeError(f"{name} must be an array, got a QuantizedTensor. Call its dequantize() first.")
        return self.master

    def with_master(self, master: jax.Array) -> "Weight":
        """Another array, with the same state and key."""
        return dataclasses.replace(self, master=master, codes=None)

    def without_spare_codes(self) -> "Weight":
        """Drops codes that only stood beside the master, for a product that cannot use them."""
        return self if self.master is None else self.with_master(self.master)

    def with_codes_chosen(self) -> "Weight":
        """Has codes stand in for the master, which only receives the gradient."""
        if self.master is None or self.codes is None:
            return self
        return dataclasses.replace(self, master=None, codes=dataclasses.replace(self.codes, carrier=self.master))

    def marked(self, quantizer: Quantizer, layout: Layout) -> "Weight":
        """While `freeze` traces, shows it how the forward product reads the master."""
        if self.master is None or self.codes is not None:
            return self
        return self.with_master(frozen_weights.marked(self.master, self.state, quantizer, layout))

    def served(self, name: str, quantizer: Quantizer | None, layout: Layout) -> "Weight":
        """A frozen weight as the codes of its transpose, if it was frozen for a product like this."""
        assert self.frozen is not None
        return Weight(codes=frozen_weights.operand(name, self.frozen, quantizer, layout), is_served=True)

    def transposed(self, name: str, order: Sequence[int]) -> "Weight":
        """With its dimensions in `order`. A frozen weight's codes do not move."""
        if self.frozen is not None:
            return dataclasses.replace(self, frozen=transposed(self.frozen, order))
        return self.with_master(self.array(name).transpose(order))

    def split_last(self, parts: int) -> "Weight":
        """`tensors.split_last` for each of its forms."""
        master, codes = (None if x is None else tensors.split_last(x, parts) for x in (self.master, self.codes))
        frozen = None if self.frozen is None else frozen_weights.split_last(self.frozen, parts)
        return dataclasses.replace(self, master=master, codes=codes, frozen=frozen)

    @property
    def sharding(self) -> Spec:
        """How Explicit mesh axes split it."""
        return tensors.spec_of(self._form) if self.frozen is None else frozen_weights.spec_of(self.frozen)

    def partitions(self, spec: Spec) -> "Weight":
        """A `PartitionSpec` for each array of a weight that has no key. A state is replicated."""
        master, codes = (None if x is None else tensors.partitions(x, spec) for x in (self.master, self.codes))
        frozen = None if self.frozen is None else frozen_weights.partitions(self.frozen, spec)
        state: Any = None if self.state is None else jax.P()
        return dataclasses.replace(self, master=master, codes=codes, frozen=frozen, state=state)

    def splittable(self, spec: Spec, mesh: Any) -> "Weight":
        """Itself or, if `spec` cuts through the blocks of its codes, the array that they stand for."""
        if self.frozen is not None:
            if frozen_weights.is_splittable(self.frozen, spec, mesh):
                return self
            return dataclasses.replace(self, master=self.frozen.dequantize(), frozen=None)
        if self.codes is None or tensors.is_splittable(self.codes, spec, mesh):
            return self
        return self.with_master(self.codes.dequantize() if self.master is None else self.master)
