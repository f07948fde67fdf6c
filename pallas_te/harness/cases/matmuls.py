"""The matmul's cases: each configuration with each variant of the catalogue, against a float32 product."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_te.harness.cases import mx_layout
from pallas_te.harness.cases.case import Case, Outputs, case_name
from pallas_te.harness.catalogue import MATMULS
from pallas_te.harness.inputs import Random, matmul_scales
from pallas_te.harness.recipes import products
from pallas_te.harness.sizes import F32, dtype_in_turn
from pallas_te.harness.tolerances import FLOAT32_NOISE, Close, accumulator_noise
from pallas_te.harness.variants import MatmulVariant
from pallas_te.kernels import matmul
from pallas_te.kernels.matmul import tuning
from pallas_te.kernels.matmul.config import TILE_K, MatmulConfig, MnMajor, Problem, candidates
from pallas_te.kernels.target import Chip, Target
from pallas_te.numerics.formats import E4M3, E5M2, FORMATS
from pallas_te.numerics.nvfp4 import TwoLevel
from pallas_te.numerics.recipe import Recipe

type _Run = tuple[Problem, tuning.GemmChoice | None, MatmulVariant]


def _per_code(scales: jax.Array | TwoLevel, k: int) -> jax.Array:
    """Scales of any scheme, in a shape that broadcasts against their operand."""
    if isinstance(scales, TwoLevel):
        return mx_layout.nvfp4_scales(scales.words, k) * scales.tensor
    if scales.dtype != F32:
        return mx_layout.scales(scales, k)
    return jnp.repeat(scales.mT, TILE_K, axis=-1)[..., :k] if scales.ndim == 3 else scales[..., None]


@jax.jit
def _float32_product(lhs: jax.Array, rhs: jax.Array, scales: list[jax.Array], bias: jax.Array | None) -> Outputs:
    product = functools.partial(jnp.einsum, "bmk,bnk->bmn", precision=lax.Precision.HIGHEST)
    first, second = (_per_code(scale, lhs.shape[-1]) for scale in scales)
    if isinstance(scales[0], TwoLevel) or scales[0].ndim == 3:
        y = product(lhs * first, rhs * second)
    else:  # Scaled afterwards, so that a long sum of int8 codes is as exact as the kernel's.
        y = product(lhs, rhs) * first * jnp.atleast_2d(second).mT
    return {"y": y if bias is None else y + bias.astype(F32)}


def reference(mn_major: MnMajor, lhs: jax.Array, rhs: jax.Array, *rest: Any) -> Outputs:
    """The float32 product of the codes, with their scales and any bias."""
    # Widened in a program of their own. If XLA saw the codes it would hand them to cuBLASLt,
    # which has the same accumulator as the kernel.
    wide = (x.astype(F32).mT if first else x.astype(F32) for x, first in zip((lhs, rhs), mn_major, strict=True))
    return _float32_product(*wide, *rest)


def key_in_turn(turn: int, problem: Problem, variant: MatmulVariant) -> tuning.GemmKey:
    """Formats, result dtype and bias follow `turn`, with periods that share no factor."""
    pairs = [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)]
    formats = pairs[turn % len(pairs)] if variant.format == E4M3 else (variant.format,) * 2
    lhs, rhs = (format.dtype.name for format in formats)
    if variant.is_wide:
        lhs = rhs = ("bfloat16", "float16")[turn % 2]
    out = dtype_in_turn(turn).name
    has_bias = turn % 2 == 1
    return tuning.GemmKey(
        *problem, lhs, rhs, out, variant.accumulation, has_bias, variant.scheme.name, *variant.mn_major
    )


def formats_of(key: tuning.GemmKey) -> str:
    """How a case's name gives FP8 formats."""
    lhs, rhs = (FORMATS.get(np.dtype(name), name) for name in (key.lhs, key.rhs))
    return "" if MatmulVariant.of(key).int8 else f" {lhs}.{rhs}"


def tolerance(key: tuning.GemmKey, on_gpu: bool, chip: Chip) -> Close:
    """Against `reference`. On Blackwell the sum leaves the tensor cores only to take float32 block scales."""
    variant = MatmulVariant.of(key)
    summed = "fast" if chip == "blackwell" and not key.scheme.needs_promotion else variant.accumulation
    chip = "blackwell" if variant.is_wide else chip  # On either chip, 16-bit products are summed in float32.
    return Close(FLOAT32_NOISE + (accumulator_noise(key.k, summed, chip) if on_gpu and not variant.int8 else 0))


def matmul_case(key: tuning.GemmKey, choice: tuning.GemmChoice | None, on_gpu: bool, chip: Chip = "hopper") -> Case:
    """One matmul, run as `choice` says or else as picked, against a float32 product."""
    batch, m, n, k = key.problem
    formats, dtype = [FORMATS[np.dtype(name)] for name in (key.lhs, key.rhs)], np.dtype(key.out)
    variant = MatmulVariant.of(key)
    accumulation, scheme, mn_major = variant.accumulation, variant.scheme, variant.mn_major
    operands = [Random.codes((batch, *x), format) for x, format in zip(variant.shapes(m, n, k), formats, strict=True)]
    scales = matmul_scales(key.problem, scheme, [1 / x.deviation for x in operands])
    bias = Random((n,), dtype, deviation=k**0.5) if key.bias else None

    def call(target: Target, lhs: jax.Array, rhs: jax.Array, scales: list[jax.Array], bias: Any) -> Outputs:
        how = dtype, accumulation, choice, scheme, mn_major
        return {"y": matmul.matmul(target, lhs, rhs, scales[0], scales[1], bias, *how)}

    kind = f"matmul {variant} {choice or 'as picked'}{formats_of(key)}{' bias' if bias else ''}"
    name, tolerances = case_name(kind, dtype, key.problem), {"y": tolerance(key, on_gpu, chip)}
    return Case(name, (*operands, scales, bias), call, tolerances, functools.partial(reference, mn_major))


def of_recipe(recipe: Recipe, on_gpu: bool, chip: Chip) -> list[Case]:
    """The products of a bf16 dense layer, as training would run them. Of those that differ only in size, the last."""
    sizes = (8190, 2000, 4100) if on_gpu else (250, 200, 140)
    by_kernel = {key._replace(m=0, n=0, k=0): key for key in products(sizes, "bfloat16", False, recipe, chip)}
    return [matmul_case(key, None, on_gpu, chip) for key in by_kernel.values()]


def on_cublaslt(chip: Chip) -> Case:
    """What a tuning file may choose in place of the kernel."""
    key = tuning.GemmKey(1, 8190, 4100, 2000, E5M2.dtype.name, E4M3.dtype.name, "bfloat16", "precise", True)
    return matmul_case(key, tuning.CUBLASLT, True, chip)


def _runs(on_gpu: bool, chip: Chip, variants: tuple[MatmulVariant, ...]) -> Iterator[_Run]:
    small, large = Problem(1, 250, 140, 200), Problem(1, 8190, 4100, 2000)
    configs = candidates(small._replace(k=TILE_K), sms=2, chip=chip)
    split = functools.partial(dataclasses.replace, configs[-1])
    # The interpreter takes each configuration once with each scheme and orientation, and the accumulations in turn.
    groups = itertools.groupby(variants, lambda variant: (variant.scheme, variant.mn_major))
    by_scheme = [list(group) for _, group in groups]
    for index, config in enumerate(configs):
        if on_gpu:
            yield from ((problem, config, variant) for problem in (small, large) for variant in variants)
        else:
            yield from ((small, config, group[index % len(group)]) for group in by_scheme)
    yield from ((Problem(2, 30, 70, 500), split(split_k=2), group[-1]) for group in by_scheme)
    if on_gpu:
        others = [(Problem(3, 250, 300, 16380), split(split_k=16)), (Problem(24, 1020, 1030, 1000), None)]
        others.append((Problem(1, 1, 4100, 4090), None))
        yield from ((*other, variant) for other, variant in itertools.product(others, variants))


def _whole_runs(on_gpu: bool, variants: tuple[MatmulVariant, ...]) -> Iterator[_Run]:
    """Blackwell's, on multiples of 128: nothing is padded, and words of scales come interleaved."""
    small, large = Problem(1, 256, 384, 256), Problem(1, 8192, 4224, 2048)
    configs = candidates(small._replace(k=TILE_K), sms=2, chip="blackwell")
    for (index, config), (turn, variant) in itertools.product(enumerate(configs), enumerate(variants)):
        if on_gpu:
            yield large, config, variant
        if variant.scheme.is_packed or (not on_gpu and turn % len(configs) == index):
            yield small, config, variant
        if variant.scheme.is_packed and index == 0:  # One operand's words are interleaved, and the other's are not.
            yield small._replace(n=140), config, variant


def _int8_runs(on_gpu: bool, chip: Chip) -> Iterator[_Run]:
    """Only the accumulator differs from FP8's, so the interpreter takes the configurations and schemes in turn."""
    variants = MATMULS[chip].int8
    if on_gpu:
        yield from _runs(on_gpu, chip, variants)
        long = Problem(1, 250, 140, matmul.MAX_INT8_TERMS + 200)  # It leaves the int32 accumulator at every step.
        yield from ((long, MatmulConfig(128, 256), variant) for variant in variants if not variant.scheme.has_blocks)
    else:
        runs = list(_runs(on_gpu, chip, variants[:1]))
        for turn in range(max(len(runs), len(variants))):
            problem, config, _ = runs[turn % len(runs)]
            yield problem, config, variants[turn % len(variants)]


def cases(on_gpu: bool, chip: Chip, int8: bool) -> Iterator[Case]:
    tensor, tiled, _ = MATMULS[chip]
    runs = [*_runs(on_gpu, chip, tensor), *_runs(on_gpu, chip, tiled)]
    if chip == "blackwell":
        runs += _whole_runs(on_gpu, tensor + tiled)
    if int8:
        runs += _int8_runs(on_gpu, chip)
    # Skipping a turn now and then keeps the bias from always coming with one variant.
    for index, (problem, config, variant) in enumerate(runs):
        yield matmul_case(key_in_turn(index + index // 4, problem, variant), config, on_gpu, chip)
