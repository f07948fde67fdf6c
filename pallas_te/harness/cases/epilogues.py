"""A case for each fused epilogue, against the twins' matmul and pass. Products are exact, so both cast the same."""

from collections.abc import Iterator

from pallas_te.harness.cases import casts
from pallas_te.harness.cases.case import Case, Outputs, case_name, outputs
from pallas_te.harness.epilogues import EPILOGUES, EpilogueVariant, of_an_mlp
from pallas_te.harness.sizes import BF16
from pallas_te.harness.tolerances import exact
from pallas_te.harness.variants import CastOperands
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.matmul import fused
from pallas_te.kernels.matmul.config import MatmulConfig
from pallas_te.kernels.target import Chip, Target

# Rows, columns and K. The interpreter's two blocks take two tiles each.
_SMALL, _LARGE = (256, 512, 256), (8448, 4352, 1024)


def cases(on_gpu: bool, chip: Chip) -> Iterator[Case]:
    """On a GPU each line takes every configuration. Otherwise those take turns, but for a Llama's lines."""
    configs, llamas = fused.CONFIGS[chip], of_an_mlp(chip)
    for turn, variant in enumerate(EPILOGUES[chip]):
        for config in configs if on_gpu or variant in llamas else [configs[(turn + turn // 8) % len(configs)]]:
            yield epilogue_case(variant, config, _LARGE if on_gpu else _SMALL)


def of_recipe(recipe: str, on_gpu: bool, chip: Chip) -> list[Case]:
    """Those that a Llama's layer runs under a preset."""
    chosen = (variant for variant in of_an_mlp(chip) if recipe in variant.recipes)
    return [epilogue_case(variant, fused.CONFIGS[chip][0], _LARGE if on_gpu else _SMALL) for variant in chosen]


def epilogue_case(variant: EpilogueVariant, config: MatmulConfig | None, sizes: tuple[int, int, int]) -> Case:
    """`sizes` are the value's rows and columns, and K. Without a `config`, the matmul and the pass are not fused."""
    rows, columns, k = sizes
    plain = variant.then.random_value(BF16, (rows, columns))

    def call(target: Target, value: Expression, operands: CastOperands) -> Outputs:
        result = variant.run(target, config, value, operands)
        others = outputs(wide=result.wide, product=result.product, rotated_amax=result.rotated_amax)
        return casts.cast_outputs(variant.then, plain, result) | others

    inputs = variant.random_inputs(rows, columns, k, is_exact=True)
    tolerances = casts.tolerances(variant.then, plain) | {"product": exact, "wide": exact}
    return Case(case_name(f"{variant.name} {config or 'not fused'}", BF16, sizes), inputs, call, tolerances)
