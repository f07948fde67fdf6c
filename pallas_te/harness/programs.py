"""What a workload is: one job, with a program for each implementation of it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

from pallas_te.harness.inputs import abstract
from pallas_te.harness.transformer import Model
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import bytes_of
from pallas_te.ops import context

TWIN, COPY, XLA_INT8, NOT_FUSED = "XLA twin", "device copy", "XLA int8", "not fused"

type Group = Literal["layer", "step", "block", "experts", "matmul", "grouped", "epilogue", "memory"]
# The groups whose implementations are whole models.
MODEL_TITLES: dict[Group, str] = {
    "layer": "Transformer layer, forward and backward",
    "step": "Training step with AdamW",
    "block": "MLP block, forward and backward",
    "experts": "Experts, forward and backward",
}
LLAMA_8B, LLAMA_70B = Model("8B", 4096, 14336, 6144), Model("70B", 8192, 28672, 10240)


class Sizes(NamedTuple):
    """FP8 matmuls with tensor scales are taken from all `models`, and everything else from the first.

    `depth` MLP blocks are stacked to count their memory. A training step has `layers`, which fit an H100.
    """

    tokens: int = 8192
    models: tuple[Model, ...] = (LLAMA_8B, LLAMA_70B)
    depth: int = 8
    layers: int = 4


class Program(NamedTuple):
    """A function to compile, and its arguments as pytrees of `Random`.

    One that `carries_state` consumes its first argument, and returns the next call's as its first result.
    """

    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    carries_state: bool = False

    @property
    def donated(self) -> tuple[int, ...]:
        return (0,) if self.carries_state else ()

    def operand_bytes(self) -> int:
        """Each argument and each result once: the least that it could move."""
        arguments = abstract(self.inputs)
        arrays = jax.tree.leaves((arguments, jax.eval_shape(self.function, *arguments)))
        return sum(bytes_of(math.prod(x.shape), x.dtype) for x in arrays)


@dataclasses.dataclass(frozen=True)
class Workload:
    """One job, by implementation with ours first.

    `flops` is `None` where memory sets the pace, and `tokens` but for a model.
    `report` takes an `extra` job only when asked to.
    """

    name: str
    group: Group
    programs: dict[str, Program]
    flops: int | None = None
    extra: bool = False
    tokens: int | None = None


def on_target(target: Target, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its ops on the target's back end."""

    def wrapped(*arguments: Any) -> Any:
        with context.backend(target.backend):
            return function(*arguments)

    return wrapped
