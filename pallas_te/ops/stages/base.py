"""`Stage`: one operation with its parameters. A new op is one subclass, and most hooks have a default that will do."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import AbstractMesh

from pallas_te.kernels.devices import Capability
from pallas_te.kernels.target import Target
from pallas_te.numerics.recipe import Quantizer
from pallas_te.ops.stages.lazy import LazyTensor, TraceContext
from pallas_te.sharding.axes import Axes, Spec, partition
from pallas_te.sharding.tensors import Tensor

type Gradients = dict[str, Any]
type Forward = Callable[[LazyTensor], tuple[LazyTensor, Any]]


def pytree[T: type](*arrays: str) -> Callable[[T], T]:
    """Registers a stage's dataclass with JAX. The fields that are not named here are static."""

    def register(cls: T) -> T:
        static = [field.name for field in dataclasses.fields(cls) if field.name not in arrays]
        return jax.tree_util.register_dataclass(cls, list(arrays), static)

    return register


def shaped_like(x: Any, shape: tuple[int, ...] | None = None, dtype: np.dtype | None = None) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an array or a `QuantizedTensor`, or others in their place."""
    return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype if dtype is None else dtype)


class Needs(NamedTuple):
    """What the rest of the program needs from a stage.

    Attributes:
      input_gradient: Whether its input is differentiated.
      gradients: The names of those of its `gradient_sinks` that are.
      output_quantizer: What the next stage casts its output with. If there is one, the output need not be written.
    """

    input_gradient: bool = False
    gradients: frozenset[str] = frozenset()
    output_quantizer: Quantizer | None = None

    @property
    def backward(self) -> bool:
        """Whether there will be a backward pass, for which the forward one has to save residuals."""
        return self.input_gradient or bool(self.gradients)


class PlanRequest(NamedTuple):
    """Asks a stage how to run over Explicit mesh axes.

    Attributes:
      mesh: The mesh.
      shape: The shape of the chain's result.
      input: How the stage's input is split.
      wanted: How the chain's result should be, if that was said.
      can_reshard_input: Whether the input can still be split otherwise, before the chain starts.
      is_last: Whether the stage ends the chain.
    """

    mesh: AbstractMesh
    shape: tuple[int, ...]
    input: Spec
    wanted: Spec | None
    can_reshard_input: bool
    is_last: bool


class StagePlan(NamedTuple):
    """A stage with its collectives, and how it wants its input, its output and its arrays (by field) split."""

    stage: "Stage"
    input: Spec
    output: Spec
    arrays: Mapping[str, Spec]


@dataclasses.dataclass(frozen=True)
class Stage:
    """A pytree whose leaves are its parameters. `dtype` is that of its output and its output's gradient.

    The hooks are listed in the order in which `chain.fusion`, `chain.mesh` and `chain.vjp` call them.
    """

    dtype: np.dtype

    def result(self, x: Any) -> jax.ShapeDtypeStruct:
        """What it makes of an input of x's shape. Raises if it cannot take that."""
        return shaped_like(x, dtype=self.dtype)

    @property
    def casts_features(self) -> bool:
        """Whether it starts with a pass along its input's last dimension, which can also compute that input."""
        return False

    def absorbs(self, following: Sequence["Stage"]) -> int:
        """How many of the stages that follow it join its chain."""
        return 0

    def for_input(self, x: Any) -> Self:
        """The stage, checked against the input that it really gets, which may be codes."""
        return self

    def in_plain_jax(self, x: Tensor) -> jax.Array | None:
        """Its result, if alone it needs neither a kernel nor a custom gradient."""
        return None

    def observed(self, x: Tensor) -> Self:
        """The stage as it runs while a numerics report is made. `x` is the chain's input."""
        return self

    def with_manual_axes(self, inputs: Any, axes: Axes) -> Self:
        """Places `axes` of the caller's `shard_map` on dimensions. `inputs` are x and the earlier stages."""
        return self

    def without_kernel(self, capability: Capability) -> str | None:
        """What it does that no kernel covers on such a GPU, if anything."""
        return None

    def for_target(self, target: Target) -> Self:
        """The stage that suits this target's matmul."""
        return self

    def plan(self, request: PlanRequest) -> StagePlan:
        """How it runs over Explicit mesh axes."""
        return StagePlan(self, request.input, request.input, {})

    def input_spec(self, output: Spec) -> Spec:
        """For a stage that the next one computes: how to split its input, so that its output is split as that wants."""
        return output

    def splittable(self, specs: Mapping[str, Spec], mesh: AbstractMesh) -> Self:
        """With each array in a form that can be split as its plan says."""
        return self

    def partitions(self, specs: Mapping[str, Spec]) -> Self:
        """A `PartitionSpec` in place of each array. Those that `specs` leaves out are replicated."""
        return jax.tree.map_with_path(lambda path, _: partition(specs.get(path[-1].name, ())), self)

    def result_partitions(self, shape: tuple[int, ...], spec: Spec) -> Any:
        """A `PartitionSpec` for each array of its result."""
        return partition(spec)

    def on_shards(self, x: Tensor, local_axes: Axes) -> Self:
        """The stage, checked against this device's shards. Along `local_axes`, each device has its own amaxes."""
        return self

    def without_reduction(self) -> tuple[Self, Callable[[Any], Any] | None]:
        """For a chain's last stage: itself without a final sum across devices, and any function that makes that sum."""
        return self, None

    def gradient_sinks(self) -> dict[str, jax.Array | None]:
        """For each parameter that can be differentiated, an array that receives its gradient and is never read."""
        return {}

    @property
    def input_quantizer(self) -> Quantizer | None:
        """What it casts its input with."""
        return None

    def start(self, ctx: TraceContext, needs: Needs) -> Forward:
        """Does what needs no input, before any stage runs, and returns the rest of the forward pass."""
        return functools.partial(self.forward, ctx, needs)

    def forward(self, ctx: TraceContext, needs: Needs, x: LazyTensor) -> tuple[LazyTensor, Any]:
        """Returns its output and the residuals for `backward`."""
        raise NotImplementedError

    def backward(
        self, ctx: TraceContext, needs: Needs, residuals: Any, dy: LazyTensor
    ) -> tuple[LazyTensor | None, Gradients]:
        """Returns at least the gradients that `needs` names. Here the stage's own arrays are only shapes."""
        raise NotImplementedError
