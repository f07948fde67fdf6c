"""What `check` runs: every kernel, on shapes that end in the middle of a tile.

The interpreter gets each kernel once, with the dtypes taking turns. A GPU gets more variants,
and also sizes at which every block goes round its ring of buffers many times.
"""

from pallas_te.cli.cases import attention, essential, microscaled, per_block, per_tensor, products, roundings, row_norms
from pallas_te.cli.cases.common import Case, Outputs
from pallas_te.cli.cases.products import matmul_case
from pallas_te.kernels.target import Target

__all__ = ["Case", "Outputs", "all_cases", "essential_cases", "matmul_case"]


def all_cases(target: Target, int8: bool = True) -> list[Case]:
    """The cases that suit `target`, the essential ones first. Products of int8 codes are among them if `int8`."""
    return list({case.name: case for case in (*essential_cases(target, int8), *_variants(target, int8))}.values())


def essential_cases(target: Target, int8: bool = True) -> list[Case]:
    """About 50 that cover every family of kernel and every preset, the default recipe first."""
    return essential.cases(target.backend == "pallas", target.chip, int8, _variants(target, int8))


def _variants(target: Target, int8: bool) -> list[Case]:
    on_gpu = target.backend == "pallas"
    found = [case for family in (per_tensor, row_norms, per_block, roundings) for case in family.cases(on_gpu)]
    if target.chip == "blackwell":
        found += [*per_tensor.one_way_training(on_gpu), *microscaled.cases(on_gpu)]
    if on_gpu:  # Neither library can be interpreted.
        found += [*attention.cases(), products.on_cublaslt(target.chip)]
    return [*found, *products.cases(on_gpu, target.chip, int8)]
