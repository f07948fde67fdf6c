"""What is timed and counted: a layer, a training step, an MLP block and each kernel, beside their peers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.harness import catalogue, experts, models, transformer
from pallas_te.harness.epilogues import of_an_mlp
from pallas_te.harness.inputs import Random, first_matrix, matmul_scales
from pallas_te.harness.models import BF16, FLAX_FP8, OURS, XLA_FP8
from pallas_te.harness.programs import COPY, NOT_FUSED, TWIN, XLA_INT8, Program, Sizes, Workload, on_target
from pallas_te.harness.variants import CastVariant, MatmulVariant, NormVariant
from pallas_te.kernels import matmul
from pallas_te.kernels.matmul import fused
from pallas_te.kernels.matmul.config import MatmulConfig, Problem
from pallas_te.kernels.matmul.tuning import CUBLASLT, GemmChoice
from pallas_te.kernels.target import Target
from pallas_te.numerics.formulas import Activation, ActivationGradient, Norm
from pallas_te.numerics.tiling import Shape
from pallas_te.ops import context

_BF16 = np.dtype(jnp.bfloat16)


def all_workloads(target: Target, sizes: Sizes, int8: bool = True) -> list[Workload]:
    """All that the target's chip can run, the most important first. Products of int8 codes are among them if `int8`."""
    headline = OURS, BF16, FLAX_FP8
    recipes = [name for name in models.implementations(target.chip, int8) if name.startswith(f"{OURS}, ")]
    return [
        layer(target, sizes, "transformer layer", headline),
        training_step(target, sizes, headline),
        layer(target, sizes, "layer by recipe", recipes),
        block(target, sizes, models.implementations(target.chip, int8)),
        *matmuls(target, sizes, int8),
        *epilogues(target, sizes),
        *memory_bound(target, sizes),
        experts.ragged_dot(target, sizes, int8),
        experts.layer(target, sizes, int8),
        *experts.kernels(target, sizes, int8),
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
    target: Target, m: int, n: int, k: int, variant: MatmulVariant, config: MatmulConfig | None = None
) -> dict[str, Program]:
    """One product with a bf16 result. All get operands that lie as `variant` says. XLA's has no block scales."""

    def ours(choice: GemmChoice | None, lhs: models.Scaled, rhs: models.Scaled) -> jax.Array:
        (lhs_codes, lhs_scale_inv), (rhs_codes, rhs_scale_inv) = lhs, rhs
        operands = lhs_codes[None], rhs_codes[None], lhs_scale_inv, rhs_scale_inv
        options = _BF16, variant.accumulation, choice, variant.scheme, variant.mn_major
        return matmul.matmul(target, *operands, None, *options)[0]

    shapes = variant.shapes(m, n, k)
    lhs_axis, rhs_axis = (0 if mn_major else 1 for mn_major in variant.mn_major)
    codes = [Random.codes(shape, variant.format) for shape in shapes]
    operands = tuple(zip(codes, matmul_scales(Problem(1, m, n, k), variant.scheme, (0.01, 0.01)), strict=True))
    programs = {OURS: Program(functools.partial(ours, config), operands)}
    if not variant.scheme.has_blocks:
        programs[XLA_INT8 if variant.int8 else XLA_FP8] = Program(functools.partial(ours, CUBLASLT), operands)
    wide = tuple(Random(shape, _BF16) for shape in shapes)
    programs[BF16] = Program(functools.partial(_bf16_matmul, (lhs_axis, rhs_axis)), wide)
    return programs


def matmuls(target: Target, sizes: Sizes, int8: bool = True) -> Iterator[Workload]:
    """Each of `matmul_problems` in each variant."""
    tensor, tiled, integer = catalogue.MATMULS[target.chip]
    others = tiled + integer if int8 else tiled
    for variants, chosen in ((tensor, sizes), (others, sizes._replace(models=sizes.models[:1]))):
        for (name, (_, m, n, k)), variant in itertools.product(matmul_problems(chosen).items(), variants):
            programs = matmul_programs(target, m, n, k, variant)
            yield Workload(f"matmul {variant} {name} {m}x{n}x{k}", "matmul", programs, 2 * m * n * k)


def epilogues(target: Target, sizes: Sizes) -> Iterator[Workload]:
    """The matmuls of the first model's MLP that have fused epilogues, beside the same work in two launches."""
    model, config = sizes.models[0], fused.CONFIGS[target.chip][0]
    for variant in of_an_mlp(target.chip):
        rows, columns, k = variant.sizes_in(sizes.tokens, model.hidden, model.intermediate)
        value, operands = variant.random_inputs(rows, columns, k)
        choices = {OURS: config, NOT_FUSED: None}
        programs = {
            name: Program(functools.partial(variant.run, target, each), (value, operands))
            for name, each in choices.items()
        }
        flops = 2 * k * math.prod(value.matrices[value.deferred or ""].shape)
        yield Workload(f"{variant.name} {rows}x{columns}x{k}", "epilogue", programs, flops)


def memory_bound(target: Target, sizes: Sizes) -> Iterator[Workload]:
    """The catalogue's casts and norms, by formula."""
    model = sizes.models[0]
    # At the default size even the FP8 codes of this many rows are well beyond L2.
    hidden_shape, mlp_shape = (4 * sizes.tokens, model.hidden), (sizes.tokens, model.intermediate)
    # XLA would make a plain copy with the copy engine, which is not a kernel and which CUPTI's timer misses.
    copy = Program(jnp.negative, (Random(hidden_shape, _BF16),))

    def workload(name: str, shape: Shape, run: Callable[..., Any], inputs: Any, extra: bool = False) -> Workload:
        ours, twin = (Program(functools.partial(run, each), inputs) for each in (target, Target("xla")))
        programs = {OURS: ours, TWIN: twin, COPY: copy}
        return Workload(f"{name} {'x'.join(map(str, shape))}", "memory", programs, extra=extra)

    def of_norm(variant: NormVariant) -> Workload:
        variant = variant._replace(norm=_as_in_a_default_layer(variant.norm))
        return workload(variant.name, hidden_shape, variant.run, variant.random_inputs(_BF16, hidden_shape))

    def of_cast(variant: CastVariant) -> Workload:
        variant = dataclasses.replace(variant, formula=_as_in_a_default_layer(variant.formula))
        is_in_mlp = isinstance(variant.formula, Activation | ActivationGradient)
        value = variant.random_value(_BF16, mlp_shape if is_in_mlp else hidden_shape)
        inputs = value, variant.random_operands(value, amax_blocks=2 * target.sms)
        name = variant.bench_name or variant.name
        return workload(name, first_matrix(value).shape, variant.run, inputs, variant.is_extra)

    casts = [variant for variant in catalogue.CASTS if variant.runs_on(target.chip) and target.chip in variant.bench]
    for formula in dict.fromkeys(variant.formula for variant in casts):
        if isinstance(formula, Norm):
            yield from map(of_norm, catalogue.NORMS.get(formula, ()))
        yield from (of_cast(variant) for variant in casts if variant.formula == formula)


def _as_in_a_default_layer(formula: Any) -> Any:
    """The catalogue's LayerNorm has a zero-centered scale so that the option is checked. It need not be timed."""
    return dataclasses.replace(formula, zero_centered=False) if isinstance(formula, Norm) else formula


def _step(target: Target, model: Any, sizes: Sizes, tied: bool, batch: tuple[int, ...] = ()) -> Program:
    with context.backend("xla"):  # Only the shapes are wanted.
        arguments = models.step_inputs(model, *batch, sizes.tokens, sizes.models[0].hidden)
    return Program(on_target(target, models.training_step(model, tied)), arguments)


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
        programs[name] = Program(on_target(target, transformer.training_step(network)), arguments, carries_state=True)
    flops = sizes.layers * model.layer_flops(sizes.tokens) + 3 * 2 * sizes.tokens * model.hidden * model.vocabulary
    name = f"training step {model.name} {sizes.layers} layers {sizes.tokens}"
    return Workload(name, "step", programs, flops, tokens=sizes.tokens)


def block(target: Target, sizes: Sizes, implementations: Sequence[str]) -> Workload:
    """The MLP block, forward and backward: three products for each weight."""
    hidden, intermediate = sizes.models[0].hidden, sizes.models[0].intermediate
    programs = {name: _step(target, models.Block(name, intermediate), sizes, False) for name in implementations}
    flops = 3 * 2 * sizes.tokens * (3 * hidden * intermediate)
    return Workload(f"mlp block {sizes.tokens}x{hidden}x{intermediate}", "block", programs, flops, tokens=sizes.tokens)


def stack(target: Target, sizes: Sizes, implementation: str) -> Program:
    """A training step of `sizes.depth` residual blocks, for its memory."""
    return _step(target, models.Stack(implementation, sizes.models[0].intermediate, sizes.depth), sizes, True)
