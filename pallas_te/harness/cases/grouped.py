"""The grouped kernels' cases. Matmuls meet a float32 product for each group, and the rest their twins.

Every case has an empty group, a group of one row, and bands past the last group, which are left out of the comparison.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.harness import grouped
from pallas_te.harness.cases import casts, matmuls
from pallas_te.harness.cases.case import Case, Outputs, case_name, outputs
from pallas_te.harness.epilogues import EpilogueVariant
from pallas_te.harness.grouped import Gather, GroupedCast, Split
from pallas_te.harness.sizes import BF16, dtype_in_turn
from pallas_te.harness.tolerances import exact
from pallas_te.harness.variants import CastOperands, MatmulVariant
from pallas_te.kernels.cast.spec import CastSpec
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.groups import BAND
from pallas_te.kernels.matmul import fused
from pallas_te.kernels.matmul.config import GROUPED_CONFIGS, MatmulConfig, Problem, terms_per_k_step
from pallas_te.kernels.matmul.grouped import GroupedAccumulator
from pallas_te.kernels.matmul.tuning import GemmKey
from pallas_te.kernels.memory import round_up
from pallas_te.kernels.target import Chip, Target
from pallas_te.numerics.codes import Codes
from pallas_te.numerics.nvfp4 import TwoLevel
from pallas_te.numerics.recipe import Recipe

_SMALL, _LARGE = (131, 0, 1), (3001, 0, 1, 5120, 127, 0, 8000, 129)
_WIDTHS = 100, 2880, 7168, 8192, 8300  # Of gathered rows: eight to a tile, two, one, the widest, and two segments.


def _split(on_gpu: bool, cluster: int) -> Split:
    split = Split.of(_LARGE if on_gpu else _SMALL, cluster * BAND)
    return split._replace(rows=max(split.rows, split.starts[-1] + split.alignment))


def cases(on_gpu: bool, chip: Chip, int8: bool) -> Iterator[Case]:
    """On a GPU each matmul takes every configuration, and each activation its epilogues. Otherwise they take turns."""
    for turn, (ragged, variant) in enumerate(grouped.matmul_variants(chip, int8)):
        for index, config in enumerate(GROUPED_CONFIGS):
            if on_gpu or index == turn % len(GROUPED_CONFIGS):
                yield _matmul(on_gpu, chip, turn + index, ragged, variant, config)
    for turn, line in enumerate(grouped.casts(chip)):
        yield cast_case(line, BF16 if line.recipes else dtype_in_turn(turn), on_gpu)
    for turn, gather in enumerate(grouped.gathers(chip)):
        for index, hidden in enumerate(_WIDTHS):
            if on_gpu or index in (0, 1 + turn % (len(_WIDTHS) - 1)):
                yield gather_case(gather, BF16 if hidden == 7168 else dtype_in_turn(turn + index), hidden, on_gpu)
    configs = fused.CONFIGS[chip]
    for turn, epilogue in enumerate(grouped.epilogue_variants(chip)):
        for config in configs if on_gpu else [configs[(turn + turn // 8) % len(configs)]]:
            yield epilogue_case(epilogue, config, on_gpu)


def essential(recipe: Recipe, name: str, on_gpu: bool, chip: Chip) -> list[Case]:
    """A preset's own grouped kernels."""
    sizes = (32768, 8, 1000, 2000) if on_gpu else (200, 3, 200, 140)
    keys = list(grouped.products_of(sizes, "bfloat16", recipe, chip))[:3]
    chosen = [matmul_case(key, None, Split.typical(key), on_gpu, chip) for key in keys]
    chosen += (cast_case(line, BF16, on_gpu) for line in grouped.casts(chip) if name in line.recipes)
    chosen += (gather_case(line, BF16, 7168, on_gpu) for line in grouped.gathers(chip) if name in line.recipes)
    lines = (line for line in grouped.epilogue_variants(chip) if name in line.recipes and "swiglu" in line.name)
    return chosen + [epilogue_case(line, fused.CONFIGS[chip][0], on_gpu) for line in lines]


def _matmul(on_gpu: bool, chip: Chip, turn: int, ragged: str, variant: MatmulVariant, config: MatmulConfig) -> Case:
    bands = config.cluster if ragged == "m" else 1 + turn % 2
    split = _split(on_gpu, 2 if variant.scheme.is_two_level else bands)
    dense = matmuls.key_in_turn(turn, Problem(1, 2040, 4100, 2000) if on_gpu else Problem(1, 250, 140, 200), variant)
    key = grouped.grouped_key(dense, ragged, split.rows, len(split.sizes), split.alignment)
    return matmul_case(key, config, split, on_gpu, chip)


def matmul_case(key: GemmKey, config: MatmulConfig | None, split: Split, on_gpu: bool, chip: Chip) -> Case:
    """One grouped matmul, in `config` or else as picked."""

    def call(target: Target, product: GroupedAccumulator) -> Outputs:
        y = product.compute(target, config)
        return {"y": y[: split.starts[-1]] if key.ragged == "m" else y}

    how = f"{MatmulVariant.of(key)} {config or 'as picked'}{matmuls.formats_of(key)}"
    summed = key._replace(k=max(split.sizes)) if key.ragged == "k" else key
    return Case(
        case_name(f"grouped matmul ragged {key.ragged} {how}", key.out, key.problem),
        (grouped.random_product(key, split),),
        call,
        {"y": matmuls.tolerance(summed, on_gpu, chip)},
        functools.partial(_group_by_group, split),
    )


def _group_by_group(split: Split, product: GroupedAccumulator) -> Outputs:
    """The padding holds random codes here, so a sum runs to the end of its group's last k-step."""
    scheme, results = product.scheme, []
    lhs, rhs = (x.mT if mn_major else x for x, mn_major in zip(product.operands, product.mn_major, strict=False))

    def own_scales(scales: Any, group: int, window: slice, is_weight: bool) -> Any:
        """`window` has the group's rows."""
        if isinstance(scales, TwoLevel):
            return TwoLevel(own_scales(scales.words, group, window, is_weight), scales.tensor[group])
        if scheme.is_global:
            return scales[group]
        if product.ragged == "k" and scheme.has_blocks:
            return scales[:, window.start // scheme.span : window.stop // scheme.span]
        return scales[group][None] if is_weight or product.ragged == "k" else scales[..., window]

    for group, size in enumerate(split.sizes):
        start = split.starts[group]
        if product.ragged == "m":
            rows = slice(start, split.starts[group + 1])
            codes = lhs[:, rows], rhs[group][None]
        else:
            rows = slice(start, start + round_up(size, terms_per_k_step(lhs.dtype)))
            codes = lhs[..., rows], rhs[..., rows]
        scales = [
            own_scales(product.lhs_scale_inv, group, rows, is_weight=False),
            own_scales(product.rhs_scale_inv, group, rows, is_weight=True),
        ]
        if size:
            results.append(matmuls.reference((False, False), *codes, scales, None)["y"])
        elif product.ragged == "k":
            results.append(jnp.zeros((1, *product.shape[1:])))
    return {"y": jnp.concatenate(results, axis=1)[0] if product.ragged == "m" else jnp.concatenate(results)}


def cast_case(line: GroupedCast, dtype: np.dtype, on_gpu: bool) -> Case:
    """Gated gradients have whole blocks, as in the dense catalogue."""
    split, variant = _split(on_gpu, 1), line.then
    columns = (6198 if on_gpu else 180) if "backward" not in line.name else 4224 if on_gpu else 128
    used = split.starts[-1]
    plain = line.random_value(dtype, used, columns)

    def call(target: Target, value: Expression, operands: CastOperands) -> Outputs:
        result = variant.run(target, value, operands)
        if variant.job == "wide":
            return {"wide": result.wide[:used]}
        if variant.job != "amax":
            return _cast_outputs(variant, plain, result, used)
        if not variant.specs:
            return {"amax": result.amax}
        if variant.scheme.is_two_level:
            return {f"amax {index}": by_group for index, by_group in enumerate(result)}
        return {f"amax {i}": _used_scales(x, variant.specs[i], used) for i, x in enumerate(result)}

    name = case_name(line.name, dtype, (split.rows, columns))
    return Case(name, line.random_inputs(dtype, split, columns), call, casts.tolerances(variant, plain))


def gather_case(line: Gather, dtype: np.dtype, hidden: int, on_gpu: bool) -> Case:
    """The scales are given, so the bytes are the twin's."""
    tokens, rows = (500, 140_001 if hidden < 1000 else 30_001) if on_gpu else (4, 45 if hidden < 1000 else 21)
    count = rows - 10

    def call(target: Target, *arguments: Any) -> Outputs:
        return {"codes": line.run(target, *arguments)[:count]}

    inputs = line.random_inputs(dtype, tokens, rows, hidden, count)
    return Case(case_name(f"grouped {line.name}", dtype, (rows, hidden)), inputs, call, {"codes": exact})


def epilogue_case(variant: EpilogueVariant, config: MatmulConfig, on_gpu: bool) -> Case:
    """Products are exact, so the kernel and the twins cast the same."""
    split, (columns, k) = _split(on_gpu, config.cluster), (2304, 1024) if on_gpu else (256, 128)
    used = split.starts[-1]
    plain = variant.then.random_value(BF16, (used, columns))

    def call(target: Target, value: Expression, operands: CastOperands) -> Outputs:
        result = variant.run(target, config, value, operands)
        product = None if result.product is None else result.product[:used]
        rotated_amax = {} if result.rotated_amax is None else {"rotated_amax": result.rotated_amax}
        return _cast_outputs(variant.then, plain, result, used) | outputs(product=product) | rotated_amax

    inputs = grouped.random_epilogue_inputs(variant, split, columns, k, is_exact=True)
    tolerances = casts.tolerances(variant.then, plain) | {"product": exact}
    return Case(case_name(f"grouped {variant.name} {config}", BF16, (split.rows, columns, k)), inputs, call, tolerances)


def _cast_outputs(variant: Any, plain: Expression, result: Any, used: int) -> Outputs:
    def used_part(codes: Codes, spec: CastSpec) -> Codes:
        data = codes.data[..., :used] if codes.transposed else codes.data[:used]
        scale_inv = None if codes.scale_inv is None else _used_scales(codes.scale_inv, spec, used)
        return dataclasses.replace(codes, data=data, scale_inv=scale_inv)

    in_use = result._replace(codes=tuple(map(used_part, result.codes, variant.specs)), amax=None)
    return casts.cast_outputs(variant, plain, in_use) | ({} if result.amax is None else {"amax": result.amax})


def _used_scales(scales: jax.Array, spec: CastSpec, used: int) -> jax.Array:
    return scales[: used // spec.scheme.span] if spec.contracts_rows else scales[..., :used]
