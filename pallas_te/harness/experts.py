"""The workloads of a mixture of experts: `ragged_dot`, a layer and each grouped kernel, beside their peers."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.harness import grouped, models
from pallas_te.harness.grouped import Split
from pallas_te.harness.inputs import Constant, Random
from pallas_te.harness.models import BF16, OURS
from pallas_te.harness.programs import NOT_FUSED, TWIN, Program, Sizes, Workload, on_target
from pallas_te.harness.recipes import RECIPES, lacks
from pallas_te.harness.variants import MatmulVariant
from pallas_te.kernels.groups import alignment_for
from pallas_te.kernels.matmul import fused
from pallas_te.kernels.matmul.accumulator import Accumulator
from pallas_te.kernels.matmul.tuning import GemmKey
from pallas_te.kernels.target import Target
from pallas_te.layers import linen
from pallas_te.numerics.recipe import Recipe
from pallas_te.ops import context
from pallas_te.ops.grouped.ragged_dot import ragged_dot as quantized_ragged_dot

DENSE, JAXS = "dense, same work", "jax.lax.ragged_dot in bf16"
UNQUANTIZED = f"{OURS}, bf16"
GROUPS, TOP_K = 8, 2
_BF16 = np.dtype(jnp.bfloat16)
_SUM_OVER_GROUPS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


def _recipes(target: Target, int8: bool) -> dict[str, Recipe]:
    """By the name of their implementation."""
    return {name: recipe for name, recipe in models.OUR_RECIPES.items() if not lacks(recipe, target.chip, int8)}


def _with_gradients(function: Any, dy: jax.Array, first: Any, second: Any, *rest: Any) -> Any:
    y, pullback = jax.vjp(lambda first, second: function(first, second, *rest), first, second)
    return y, pullback(dy)


def _ragged_dot(recipe: Recipe, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    return quantized_ragged_dot(x, weights, sizes, recipe=recipe, key=jax.random.key(0))


def ragged_dot(target: Target, sizes: Sizes, int8: bool = True) -> Workload:
    """With its two gradients, under each recipe that needs no state, and by JAX."""
    rows, inputs = sizes.tokens, sizes.models[0].hidden
    outputs, group_sizes = inputs // 2, Constant.of(grouped.uneven_sizes(rows, GROUPS), jnp.int32)
    arrays = (Random(shape, _BF16) for shape in ((rows, outputs), (rows, inputs), (GROUPS, inputs, outputs)))
    arguments = *arrays, group_sizes
    functions: dict[str, Any] = {
        name: functools.partial(_ragged_dot, recipe)
        for name, recipe in _recipes(target, int8).items()
        if not recipe.history
    }
    programs = {
        name: Program(on_target(target, functools.partial(_with_gradients, function)), arguments)
        for name, function in (functions | {BF16: lax.ragged_dot}).items()
    }
    name = f"ragged_dot {rows}x{inputs} by {GROUPS}x{inputs}x{outputs}"
    return Workload(name, "experts", programs, 3 * 2 * rows * inputs * outputs, tokens=rows)


def layer(target: Target, sizes: Sizes, int8: bool = True) -> Workload:
    """Mixtral's: a token goes to two of eight experts. Together those are as wide as the model's MLP."""
    hidden, width, programs = sizes.models[0].hidden, sizes.models[0].intermediate // TOP_K, {}
    for name, recipe in (_recipes(target, int8) | {UNQUANTIZED: None}).items():
        moe = linen.MoE(width, linen.MoEConfig(GROUPS, TOP_K), norm="rms", dtype=_BF16, recipe=recipe)
        with context.backend("xla"):  # Only the shapes are wanted.
            arguments = models.step_inputs(moe, sizes.tokens, hidden)
        programs[name] = Program(on_target(target, models.training_step(moe, False)), arguments)
    flops = 3 * 2 * sizes.tokens * TOP_K * 3 * hidden * width
    name = f"moe layer {sizes.tokens}x{hidden}, {TOP_K} of {GROUPS} x {width}"
    return Workload(name, "experts", programs, flops, tokens=sizes.tokens)


def kernels(target: Target, sizes: Sizes, int8: bool = True) -> Iterator[Workload]:
    """Those that the presets run. The default sizes are those of DeepGEMM's published figures."""
    model, chip = sizes.models[0], target.chip
    rows, inputs, outputs = 4 * sizes.tokens, model.intermediate // 2, model.hidden // 2
    recipes = [recipe for recipe in RECIPES.values() if not lacks(recipe, chip, int8)]
    keys: dict[GemmKey, str] = {}
    for recipe in recipes:
        products = grouped.products_of((rows, GROUPS, inputs, outputs), "bfloat16", recipe, chip)
        keys |= dict(zip(products, ("fprop", "dgrad", "wgrad"), strict=False))
    yield from itertools.starmap(functools.partial(_matmul, target, rows), keys.items())

    split = Split.of(grouped.uneven_sizes(rows, GROUPS), alignment_for(chip, rows, GROUPS))
    configs = [config for config in fused.CONFIGS[chip] if config.tile_m * config.cluster <= split.alignment]
    for variant in grouped.epilogue_variants(chip):
        if variant.recipes and variant.then.name.startswith("swiglu") and configs:
            arguments = grouped.random_epilogue_inputs(variant, split, outputs, inputs)
            choices = {OURS: configs[0], NOT_FUSED: None}
            programs = {
                name: Program(functools.partial(variant.run, target, each), arguments) for name, each in choices.items()
            }
            parts = 1 if "backward" in variant.name else 2
            name = f"grouped {variant.name} {rows}x{outputs}x{inputs}"
            yield Workload(name, "epilogue", programs, 2 * rows * parts * outputs * inputs)
    for line in grouped.casts(chip):
        if line.recipes:
            arguments = line.random_inputs(_BF16, split, model.hidden)
            ours, twin = (
                Program(functools.partial(line.then.run, each), arguments) for each in (target, Target("xla"))
            )
            yield Workload(f"{line.name} {rows}x{model.hidden}", "memory", {OURS: ours, TWIN: twin})
    for gather in grouped.gathers(chip):
        if gather.recipes:
            picked = gather.random_inputs(_BF16, sizes.tokens, rows, model.hidden, rows)
            ours, twin = (Program(functools.partial(gather.run, each), picked) for each in (target, Target("xla")))
            yield Workload(f"grouped {gather.name} {rows}x{model.hidden}", "memory", {OURS: ours, TWIN: twin})


def _matmul(target: Target, rows: int, key: GemmKey, role: str) -> Workload:
    split = Split.of(grouped.uneven_sizes(rows, key.groups), key.alignment)
    dense = grouped.dense_key(key, rows)
    _, m, n, k = dense.problem

    def compute(product: Accumulator) -> jax.Array:
        return product.compute(target)

    shapes = ((m, k), (key.groups, k, n)) if key.ragged == "m" else ((k, m), (k, n))
    wide = *(Random(shape, _BF16) for shape in shapes), Constant.of(split.sizes, jnp.int32)
    sum_over_groups = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=_SUM_OVER_GROUPS)
    programs = {
        OURS: Program(compute, (grouped.random_product(key, split),)),
        DENSE: Program(compute, (grouped.random_dense_product(dense),)),
        JAXS: Program(lax.ragged_dot if key.ragged == "m" else sum_over_groups, wide),
    }
    name = f"grouped {role} {MatmulVariant.of(key)} {m}x{n}x{k} in {key.groups} groups"
    return Workload(name, "grouped", programs, 2 * m * n * k)
