"""A case for each fused epilogue, against the twins' matmul and pass. Products are exact, so both cast the same."""

from collections.abc import Iterator

import numpy as np

from pallas_te.harness.cases import casts
from pallas_te.harness.cases.case import Case, Outputs, case_name, outputs
from pallas_te.harness.epilogues import EPILOGUES, EpilogueVariant
from pallas_te.harness.sizes import BF16, F16
from pallas_te.harness.tolerances import exact
from pallas_te.harness.variants import CastOperands
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.matmul import fused
from pallas_te.kernels.matmul.config import MatmulConfig
from pallas_te.kernels.target import Chip, Target

# Rows, columns and K. The interpreter's two blocks take two tiles each.
_SMALL, _LARGE = (256, 512, 256), (8448, 4352, 1024)


def cases(on_gpu: bool, chip: Chip) -> Iterator[Case]:
    """On a GPU each line takes every configuration. Otherwise those, and the dtypes, take turns."""
    for turn, variant in enumerate(EPILOGUES[chip]):
        dtype = F16 if turn % 3 == 2 and not variant.is_preset else BF16
        configs = fused.CONFIGS[chip]
        for config in configs if on_gpu or variant.is_preset else [configs[turn % len(configs)]]:
            yield epilogue_case(variant, config, dtype, _LARGE if on_gpu else _SMALL)


def epilogue_case(
    variant: EpilogueVariant, config: MatmulConfig | None, dtype: np.dtype, sizes: tuple[int, ...]
) -> Case:
    """`sizes` are the value's rows and columns, and K."""
    rows, columns, k = sizes
    plain = variant.then.random_value(dtype, (rows, columns))

    def call(target: Target, value: Expression, operands: CastOperands) -> Outputs:
        result = variant.run(target, config, value, operands)
        return casts.cast_outputs(variant.then, plain, result) | outputs(wide=result.wide, product=result.product)

    inputs = variant.random_inputs(dtype, rows, columns, k, is_exact=True)
    tolerances = casts.tolerances(variant.then, plain) | {"product": exact, "wide": exact}
    return Case(case_name(f"{variant.name} {config or 'not fused'}", dtype, sizes), inputs, call, tolerances)
