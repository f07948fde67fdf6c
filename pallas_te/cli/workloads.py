"""What is timed and counted: a layer, a training step, an MLP block and each kernel, beside their peers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.cli import models, transformer
from pallas_te.cli.inputs import Random, abstract, matmul_scales, noise_for
from pallas_te.cli.models import BF16, FLAX_FP8, OURS, XLA_FP8
from pallas_te.cli.recipes import INT, MODES, Mode, both_ways
from pallas_te.cli.transformer import Model
from pallas_te.kernels import matmul, stream
from pallas_te.kernels.cast import mx, per_block, per_tensor
from pallas_te.kernels.expression import Dims, Expression, Request
from pallas_te.kernels.matmul.config import MatmulConfig, Problem
from pallas_te.kernels.matmul.tuning import CUBLASLT, Choice
from pallas_te.kernels.norm import Output
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import E4M3, E5M2, Format
from pallas_te.numerics.formulas import Activation, ActivationGradient, Identity, Norm
from pallas_te.numerics.rounding import Rounding
from pallas_te.numerics.tiling import MX, SQUARE, STRIP
from pallas_te.ops import context
from pallas_te.sharding import norms

TWIN, COPY, XLA_INT8 = "XLA twin", "device copy", "XLA int8"
_BF16, _F32 = np.dtype(jnp.bfloat16), np.dtype(jnp.float32)


type Group = Literal["layer", "step", "block", "matmul", "memory"]
# The groups whose implementations are whole models.
MODEL_TITLES: dict[Group, str] = {
    "layer": "Transformer layer, forward and backward",
    "step": "Training step with AdamW",
    "block": "MLP block, forward and backward",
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
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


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


def all_workloads(target: Target, sizes: Sizes, int8: bool = True) -> list[Workload]:
    """All that the target's chip can run, the most important first. Products of int8 codes are among them if `int8`."""
    headline = OURS, BF16, FLAX_FP8
    recipes = [name for name in models.implementations(target.chip, int8) if name.startswith(f"{OURS}, ")]
    return [
        layer(target, sizes, "transformer layer", headline),
        training_step(target, sizes, headline),
        layer(target, sizes, "layer by recipe", recipes),
        block(target, sizes, int8),
        *matmuls(target, sizes, int8),
        *memory_bound(target, sizes),
    ]


def matmul_problems(sizes: Sizes) -> dict[str, Problem]:
    """The forward products of each model's layer."""
    problems: dict[str, Problem] = {}
    for name, hidden, intermediate, qkv, *_ in sizes.models:
        shapes = {"qkv": (qkv, hidden), "up": (2 * intermediate, hidden), "down": (hidden, intermediate)}
        problems |= {f"{name} {role}": Problem(1, sizes.tokens, n, k) for role, (n, k) in shapes.items()}
    return problems


def _bf16_matmul(axes: tuple[int, int], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return jnp.tensordot(lhs, rhs, axes)


def matmul_programs(
    target: Target, m: int, n: int, k: int, mode: Mode, config: MatmulConfig | None = None
) -> dict[str, Program]:
    """One product with a bf16 result. All get operands that lie as `mode` says. XLA's FP8 dot has no block scales."""

    def ours(choice: Choice | None, lhs: models.Scaled, rhs: models.Scaled) -> jax.Array:
        operands = lhs[0][None], rhs[0][None], lhs[1], rhs[1]
        return matmul.matmul(target, *operands, None, _BF16, mode.accumulation, choice, mode.scaling, mode.mn_major)[0]

    shapes, axes = mode.shapes(m, n, k), (int(not mode.mn_major[0]), int(not mode.mn_major[1]))
    codes = [Random.codes(shape, INT if mode.int8 else E4M3) for shape in shapes]
    operands = tuple(zip(codes, matmul_scales(Problem(1, m, n, k), mode.scaling, (0.01, 0.01)), strict=True))
    programs = {OURS: Program(functools.partial(ours, config), operands)}
    if mode.scaling in ("tensor", "row"):
        programs[XLA_INT8 if mode.int8 else XLA_FP8] = Program(functools.partial(ours, CUBLASLT), operands)
    return programs | {BF16: Program(functools.partial(_bf16_matmul, axes), tuple(Random(x, _BF16) for x in shapes))}


def matmuls(target: Target, sizes: Sizes, int8: bool = True) -> Iterator[Workload]:
    """Each of `matmul_problems` in each mode."""
    tensor, tiled, integer = MODES[target.chip]
    for modes, chosen in ((tensor, sizes), (tiled + integer * int8, sizes._replace(models=sizes.models[:1]))):
        for (name, (_, m, n, k)), mode in itertools.product(matmul_problems(chosen).items(), modes):
            programs = matmul_programs(target, m, n, k, mode)
            yield Workload(f"matmul {mode} {name} {m}x{n}x{k}", "matmul", programs, 2 * m * n * k)


def memory_bound(target: Target, sizes: Sizes) -> Iterator[Workload]:
    """The casts, norms and activations of a training step under each recipe."""
    _, hidden, intermediate, *_ = sizes.models[0]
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
    # Blackwell's matmul reads codes with one scale either way round, so their casts write one orientation.
    is_blackwell = target.chip == "blackwell"
    ways = "one-way " * is_blackwell

    def workload(name: str, call: Callable[..., Any], shape: tuple[int, ...], *inputs: Any) -> Workload:
        ours, twin = (Program(functools.partial(call, each), inputs) for each in (target, Target("xla")))
        return Workload(f"{name} {'x'.join(map(str, shape))}", "memory", {OURS: ours, TWIN: twin, COPY: copy})

    def over(name: str, call: Callable[..., Any], value: Expression, *inputs: Any) -> Workload:
        return workload(name, call, next(iter(value.matrices.values())).shape, value, *inputs)

    def sweep(name: str, request: Request, value: Expression, **scalars: Random) -> Workload:
        options = {**scalars, "noise": {orientation: noise_for(value) for orientation in request.stochastic}}
        job = over(name, lambda t, value, options: per_tensor.sweep(t, value, request, **options), value, options)
        return dataclasses.replace(job, extra=request.rounding != "nearest")

    def tiled(name: str, casts: per_block.Casts, value: Expression) -> Workload:
        shapes = (how.tiling(value).scale_shape(value.shape) for how in casts)
        amaxes = tuple(Random(shape, _F32, 5.0, 0.1) if casts[0].granularity == "row" else None for shape in shapes)
        noise = {index: noise_for(value) for index, how in enumerate(casts) if how.rounding == "stochastic"}
        job = over(name, lambda t, value, a, n: per_block.cast(t, value, casts, a, noise=n), value, amaxes, noise)
        return dataclasses.replace(job, extra=casts[0].rounding != "nearest")

    def microscaled(name: str, value: Expression, rounding: Rounding = "nearest") -> Workload:
        casts = both_ways(MX, power_of_two=True, rounding=rounding)
        noise = {index: noise_for(value) for index in range(len(casts)) if rounding == "stochastic"}
        job = over(name, lambda t, value, n: mx.cast(t, value, casts, noise=n), value, noise)
        return dataclasses.replace(job, extra=rounding != "nearest")

    def each_recipe(name: str, value: Expression, format: Format = E4M3) -> Iterator[Workload]:
        request = Request(format=format, plain=True, transposed=not is_blackwell)
        if value.array is None:
            yield sweep(f"{name} {ways}cast", request, value, amax=partials)
        else:
            yield sweep("cast both", dataclasses.replace(request, transposed=True), value, amax=partials)
        scale = Random((), _F32, format.max / 5, 0.0)
        yield sweep(f"{name} {ways}delayed cast", dataclasses.replace(request, amax=True), value, scale=scale)
        yield over(f"{name} row amax", lambda t, value: per_block.measure(t, value, both_ways("row")), value)
        yield tiled(f"{name} row cast", both_ways("row"), value)
        yield tiled(f"{name} block cast", both_ways(STRIP), value)
        if is_blackwell:
            yield microscaled(f"{name} mx cast", value)
        # With the weight's gradient left wide, only weights are cast both ways.
        yield tiled(f"{name} int8 one-way row cast", both_ways("row", INT)[:1], value)
        if value.array is not None or format == E5M2:  # It may be a gradient.
            yield tiled(
                f"{name} int8 stochastic one-way row cast", both_ways("row", INT, False, "stochastic")[:1], value
            )

    def other_codes(value: Expression) -> Iterator[Workload]:
        """Each cast kernel with int8 codes and with the other roundings."""
        kinds: dict[str, tuple[Format, Rounding]] = {
            "int8": (INT, "nearest"),
            "int8 half-up": (INT, "half_up"),
            "int8 stochastic": (INT, "stochastic"),
            "E5M2 stochastic": (E5M2, "stochastic"),
        }
        for kind, (format, rounding) in kinds.items():
            request = Request(format=format, rounding=rounding, plain=True, transposed=not is_blackwell)
            yield sweep(f"array {kind} {ways}cast", request, value, amax=partials)
            yield tiled(f"array {kind} row cast", both_ways("row", format, rounding=rounding), value)
            yield tiled(f"array {kind} block cast", both_ways(STRIP, format, rounding=rounding), value)
        if is_blackwell:
            yield microscaled("array E4M3 stochastic mx cast", value, "stochastic")

    def norm_workloads(norm: Norm, parameters: Any, statistics: Any) -> Iterator[Workload]:
        def forward(kind: str, output: Output) -> Workload:
            return workload(kind, lambda t, x, p: norms.forward(t, norm, x, p, output, ()), x.shape, x, parameters)

        yield forward(f"{norm.name} forward", _BF16)
        yield forward(f"{norm.name} amax", "amax")
        yield forward(f"{norm.name} statistics", "statistics")
        yield from each_recipe(norm.name, _value(norm, {"x": x}, statistics, parameters))
        backward = lambda t, x, dy, p, stats: norms.backward(t, norm, x, dy, p, stats, ())  # noqa: E731
        yield workload(f"{norm.name} backward", backward, x.shape, x, x, parameters, statistics)

    amax, array = Request(amax=True), _value(Identity(), {"x": x})
    yield sweep("amax", amax, array)
    yield sweep("cast plain", Request(format=E4M3, plain=True), array, amax=partials)
    yield from each_recipe("array", array)
    yield tiled("array square cast", both_ways(SQUARE), array)
    yield from other_codes(array)
    for name, stored in (("transpose", E4M3), ("transpose int8", INT)):
        codes = _value(Identity(), {"x": Random.codes(x.shape, stored)})
        yield sweep(name, Request(format=stored, transposed=True), codes)
    yield from norm_workloads(Norm(centred=False), {"scale": vector}, {"rstd": per_row})
    yield from norm_workloads(Norm(centred=True), {"scale": vector, "bias": vector}, {"mean": per_row, "rstd": per_row})
    swiglu = Activation("swiglu")
    output, gradient = _value(swiglu, {"z": z}), _value(ActivationGradient(swiglu), {"z": z, "dy": dy})
    for name, value, format in (("swiglu", output, E4M3), ("swiglu backward", gradient, E5M2)):
        yield sweep(f"{name} amax", amax, value)
        yield from each_recipe(name, value, format)


def _value(formula: Any, matrices: Any, per_row: Any = (), per_column: Any = ()) -> Expression:
    return Expression(matrices, dict(per_row), dict(per_column), formula, Dims(0, 1, 1))


def _on(target: Target, function: Callable[..., Any]) -> Callable[..., Any]:
    def on_target(*arguments: Any) -> Any:
        with context.backend(target.backend):
            return function(*arguments)

    return on_target


def _step(target: Target, model: Any, sizes: Sizes, tied: bool, batch: tuple[int, ...] = ()) -> Program:
    with context.backend("xla"):  # Only the shapes are wanted.
        arguments = models.step_inputs(model, *batch, sizes.tokens, sizes.models[0].hidden)
    return Program(_on(target, models.training_step(model, tied)), arguments)


def layer(target: Target, sizes: Sizes, name: str, implementations: Sequence[str]) -> Workload:
    """A transformer layer on one sequence, forward and backward."""
    model = sizes.models[0]
    programs = {each: _step(target, transformer.Layer(each, model), sizes, False, (1,)) for each in implementations}
    flops = model.layer_flops(sizes.tokens)
    return Workload(f"{name} {model.name} {sizes.tokens}", "layer", programs, flops, tokens=sizes.tokens)


def training_step(target: Target, sizes: Sizes, implementations: Sequence[str]) -> Workload:
    """Embedding, layers, head, loss and AdamW, on one sequence."""
    model, programs = sizes.models[0], {}
    for name in implementations:
        network = transformer.LanguageModel(name, model, sizes.layers)
        with context.backend("xla"):
            arguments = transformer.step_inputs(network, sizes.tokens)
        programs[name] = Program(_on(target, transformer.training_step(network)), arguments, carries_state=True)
    flops = sizes.layers * model.layer_flops(sizes.tokens) + 3 * 2 * sizes.tokens * model.hidden * model.vocabulary
    name = f"training step {model.name} {sizes.layers} layers {sizes.tokens}"
    return Workload(name, "step", programs, flops, tokens=sizes.tokens)


def block(target: Target, sizes: Sizes, int8: bool = True) -> Workload:
    """The MLP block under each recipe and by each peer, forward and backward: three products for each weight."""
    _, hidden, intermediate, *_ = sizes.models[0]
    names = models.implementations(target.chip, int8)
    programs = {name: _step(target, models.Block(name, intermediate), sizes, False) for name in names}
    flops = 3 * 2 * sizes.tokens * (3 * hidden * intermediate)
    return Workload(f"mlp block {sizes.tokens}x{hidden}x{intermediate}", "block", programs, flops, tokens=sizes.tokens)


def stack(target: Target, sizes: Sizes, implementation: str) -> Program:
    """A training step of `sizes.depth` residual blocks, for its memory."""
    return _step(target, models.Stack(implementation, sizes.models[0].intermediate, sizes.depth), sizes, True)
