"""What `check` runs: every kernel, on shapes that end in the middle of a tile.

The interpreter gets each kernel once, with the dtypes taking turns. A GPU gets more variants,
and also sizes at which every block goes round its ring of buffers many times.
"""

from pallas_te.harness.cases import attention, casts, epilogues, essential, grouped, matmuls, norms
from pallas_te.harness.cases.case import Case, Outputs
from pallas_te.harness.cases.matmuls import matmul_case
from pallas_te.kernels.target import Target

__all__ = ["Case", "Outputs", "all_cases", "essential_cases", "matmul_case"]


def all_cases(target: Target, int8: bool = True) -> list[Case]:
    """The cases that suit `target`, the essential ones first. Products of int8 codes are among them if `int8`."""
    in_order = *essential_cases(target, int8), *_of_every_variant(target, int8)
    return list({case.name: case for case in in_order}.values())


def essential_cases(target: Target, int8: bool = True) -> list[Case]:
    """About 100 that cover every family of kernel and every preset, the default recipe first."""
    return essential.cases(target.backend == "pallas", target.chip, int8, _of_every_variant(target, int8))


def _of_every_variant(target: Target, int8: bool) -> list[Case]:
    on_gpu = target.backend == "pallas"
    found = [*casts.cases(on_gpu, target.chip), *norms.cases(on_gpu)]
    if on_gpu:  # Neither library can be interpreted.
        found += [*attention.cases(), matmuls.on_cublaslt(target.chip)]
    found += [*matmuls.cases(on_gpu, target.chip, int8), *epilogues.cases(on_gpu, target.chip)]
    return [*found, *grouped.cases(on_gpu, target.chip, int8)]
