"""What is timed and counted: each kernel and the MLP block, beside the other ways to do the same job."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.cli import models
from pallas_te.cli.inputs import Random, abstract
from pallas_te.cli.models import BF16, OURS, XLA_FP8
from pallas_te.kernels import matmul, stream, tiles
from pallas_te.kernels.expression import Dims, Expression, Request
from pallas_te.kernels.matmul_config import MatmulConfig, Problem
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import E4M3, E5M2
from pallas_te.numerics.formulas import Activation, ActivationGradient, Identity, Norm
from pallas_te.numerics.recipe import Accumulation
from pallas_te.ops import context
from pallas_te.sharding import norms

TWIN, COPY = "XLA twin", "device copy"
ACCUMULATIONS: tuple[Accumulation, ...] = ("fast", "precise")
_BF16, _F32 = np.dtype(jnp.bfloat16), np.dtype(jnp.float32)


class Model(NamedTuple):
    """The widths of a transformer layer."""

    name: str
    hidden: int
    intermediate: int
    qkv: int


LLAMA_8B, LLAMA_70B = Model("8B", 4096, 14336, 6144), Model("70B", 8192, 28672, 10240)


class Sizes(NamedTuple):
    """Matmuls are taken from all `models`, and everything else from the first."""

    tokens: int = 8192
    models: tuple[Model, ...] = (LLAMA_8B, LLAMA_70B)
    depth: int = 8


class Program(NamedTuple):
    """A function to compile, and its arguments as pytrees of `Random`."""

    function: Callable[..., Any]
    inputs: tuple[Any, ...]

    def operand_bytes(self) -> int:
        """Each argument and each result once: the least that it could move."""
        arguments = abstract(self.inputs)
        arrays = jax.tree.leaves((arguments, jax.eval_shape(self.function, *arguments)))
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


@dataclasses.dataclass(frozen=True)
class Workload:
    """One job, by implementation with ours first. `flops` is `None` where memory sets the pace."""

    name: str
    group: Literal["matmul", "memory", "block"]
    programs: dict[str, Program]
    flops: int | None = None


def all_workloads(target: Target, sizes: Sizes) -> list[Workload]:
    """Every kernel, then the block."""
    return [*matmuls(target, sizes), *memory_bound(target, sizes), block(target, sizes)]


def matmul_problems(sizes: Sizes) -> dict[str, Problem]:
    """The forward products of each model's layer."""
    problems: dict[str, Problem] = {}
    for name, hidden, intermediate, qkv in sizes.models:
        shapes = {"qkv": (qkv, hidden), "up": (2 * intermediate, hidden), "down": (hidden, intermediate)}
        problems |= {f"{name} {role}": Problem(1, sizes.tokens, n, k) for role, (n, k) in shapes.items()}
    return problems


def _bf16_matmul(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return lhs @ rhs.T


def matmul_programs(
    target: Target, m: int, n: int, k: int, accumulation: Accumulation, config: MatmulConfig | None = None
) -> dict[str, Program]:
    """One product with K last in both operands and a bf16 result."""

    def ours(lhs: models.Scaled, rhs: models.Scaled) -> jax.Array:
        return matmul.matmul(target, lhs[0][None], rhs[0][None], lhs[1], rhs[1], None, _BF16, accumulation, config)[0]

    def operands(scale_dtype: np.dtype) -> tuple[Any, ...]:
        return tuple((Random.codes((rows, k), E4M3), Random((), scale_dtype, 0.01, 0.0)) for rows in (m, n))

    cublaslt = functools.partial(models.cublaslt_dot, axes=(1, 1), precise=accumulation == "precise")
    return {
        OURS: Program(ours, operands(_F32)),
        XLA_FP8: Program(cublaslt, operands(_BF16)),
        BF16: Program(_bf16_matmul, (Random((m, k), _BF16), Random((n, k), _BF16))),
    }


def matmuls(target: Target, sizes: Sizes) -> Iterator[Workload]:
    """Each of `matmul_problems` in both accumulation modes."""
    for name, (_, m, n, k) in matmul_problems(sizes).items():
        for mode in ACCUMULATIONS:
            programs = matmul_programs(target, m, n, k, mode)
            yield Workload(f"matmul {mode} {name} {m}x{n}x{k}", "matmul", programs, 2 * m * n * k)


def memory_bound(target: Target, sizes: Sizes) -> Iterator[Workload]:
    """The casts, norms and activations of a training step."""
    _, hidden, intermediate, _ = sizes.models[0]
    rows = 4 * sizes.tokens  # At the default size even the FP8 codes are then well beyond L2.
    x, vector, per_row = (
        Random((rows, hidden), _BF16),
        Random((hidden,), _BF16, 1.0, 0.1),
        Random((rows,), _F32, 1, 0.1),
    )
    z, dy = Random((sizes.tokens, 2, intermediate), _BF16), Random((sizes.tokens, intermediate), _BF16)
    partials = Random((stream.amax_slots(2 * target.sms),), _F32, 5.0, 0.1)
    # XLA would make a plain copy with the copy engine, which is not a kernel and which CUPTI's timer misses.
    copy = Program(jnp.negative, (x,))

    def workload(name: str, call: Callable[..., Any], shape: tuple[int, ...], *inputs: Any) -> Workload:
        ours, twin = (Program(functools.partial(call, each), inputs) for each in (target, Target("xla")))
        return Workload(f"{name} {'x'.join(map(str, shape))}", "memory", {OURS: ours, TWIN: twin, COPY: copy})

    def sweep(name: str, request: Request, formula: Any, matrices: Any, *vectors: Any) -> Workload:
        per_row, per_column = vectors or ({}, {})
        value, first = Expression(matrices, per_row, per_column, formula, Dims(0, 1, 1)), next(iter(matrices.values()))
        amax = partials if request.format and first.dtype == _BF16 else None
        return workload(
            name, lambda t, value, amax: tiles.sweep(t, value, request, amax=amax), first.shape, value, amax
        )

    def norm_workloads(norm: Norm, parameters: Any, statistics: Any) -> Iterator[Workload]:
        name, shape = norm.name, x.shape
        yield workload(f"{name} forward", lambda t, x, p: norms.forward(t, norm, x, p, _BF16, ()), shape, x, parameters)
        yield workload(f"{name} amax", lambda t, x, p: norms.forward(t, norm, x, p, "amax", ()), shape, x, parameters)
        yield sweep(f"{name} cast", both, norm, {"x": x}, statistics, parameters)
        backward = lambda t, x, dy, p, stats: norms.backward(t, norm, x, dy, p, stats, ())  # noqa: E731
        yield workload(f"{name} backward", backward, shape, x, x, parameters, statistics)

    amax, both = Request(amax=True), Request(format=E4M3, plain=True, transposed=True)
    yield sweep("amax", amax, Identity(), {"x": x})
    yield sweep("cast plain", Request(format=E4M3, plain=True), Identity(), {"x": x})
    yield sweep("cast both", both, Identity(), {"x": x})
    yield sweep("transpose", Request(format=E4M3, transposed=True), Identity(), {"x": Random.codes(x.shape, E4M3)})
    yield from norm_workloads(Norm(centred=False), {"scale": vector}, {"rstd": per_row})
    yield from norm_workloads(Norm(centred=True), {"scale": vector, "bias": vector}, {"mean": per_row, "rstd": per_row})
    swiglu = Activation("swiglu")
    yield sweep("swiglu amax", amax, swiglu, {"z": z})
    yield sweep("swiglu cast", both, swiglu, {"z": z})
    gradient = ActivationGradient(swiglu), {"z": z, "dy": dy}
    yield sweep("swiglu backward amax", amax, *gradient)
    yield sweep("swiglu backward cast", dataclasses.replace(both, format=E5M2), *gradient)


def _step(target: Target, model: Any, sizes: Sizes, tied: bool) -> Program:
    def step(*arguments: Any) -> Any:
        with context.backend(target.backend):
            return models.training_step(model, tied)(*arguments)

    with context.backend("xla"):  # Only the shapes are wanted.
        return Program(step, models.step_inputs(model, sizes.tokens, sizes.models[0].hidden))


def block(target: Target, sizes: Sizes) -> Workload:
    """The MLP block, forward and backward: three products for each weight."""
    _, hidden, intermediate, _ = sizes.models[0]
    programs = {name: _step(target, models.Block(name, intermediate), sizes, False) for name in models.IMPLEMENTATIONS}
    flops = 3 * 2 * sizes.tokens * (3 * hidden * intermediate)
    return Workload(f"block {sizes.tokens}x{hidden}x{intermediate}", "block", programs, flops)


def stack(target: Target, sizes: Sizes, implementation: str) -> Program:
    """A training step of `sizes.depth` residual blocks, for its memory."""
    return _step(target, models.Stack(implementation, sizes.models[0].intermediate, sizes.depth), sizes, True)
