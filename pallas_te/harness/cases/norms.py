"""The norms' cases: whole rows at each width, and rows that take several passes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pallas_te.harness import catalogue
from pallas_te.harness.cases.case import Case, Outputs, case_name, outputs
from pallas_te.harness.sizes import BF16, LARGE_ELEMENTS, Shapes, all_dtypes, dtype_in_turn
from pallas_te.harness.variants import NormVariant
from pallas_te.kernels.target import Target
from pallas_te.numerics.formulas import Norm
from pallas_te.numerics.tiling import Shape

_ROW_WIDTHS = (100, 1000, 4100)  # 16 rows a step, 4 and 1.
_TOO_WIDE = 60001  # For a block's shared memory, in any dtype.


def cases(on_gpu: bool) -> Iterator[Case]:
    for index, norm in enumerate(catalogue.NORMS):
        for turn, width in enumerate(_ROW_WIDTHS, index):
            few_rows = 37 if width == min(_ROW_WIDTHS) else 5  # Each row of a wide norm is a step of its own.
            shapes = Shapes((few_rows, width), (LARGE_ELEMENTS // width | 1, width))
            for count, (dtype, shape) in enumerate(all_dtypes(dtype_in_turn(turn), shapes).taken(on_gpu), turn):
                yield from _at_one_size(norm.name, norm, dtype, shape, with_amax=count % 2 == 1)
        kind = f"{norm.name} in passes"
        if on_gpu:
            yield from _at_one_size(kind, norm, dtype_in_turn(index), (1100, _TOO_WIDE), with_amax=not norm.centred)
        elif norm.centred:  # Rows too wide for a block would take the interpreter minutes.
            yield from _at_one_size(kind, norm, BF16, (5, 100), with_amax=False, is_split=True)


def _at_one_size(
    kind: str, norm: Norm, dtype: np.dtype, shape: Shape, with_amax: bool, is_split: bool = False
) -> Iterator[Case]:
    """The forward pass gives either its output or its amax. Split rows take passes at any width, even on one device."""
    left_out = "forward" if with_amax else "amax"
    for variant in catalogue.NORMS[norm]:
        if variant.job != left_out:
            name = case_name(f"{kind} {variant.job}", dtype, shape)
            yield Case(name, variant.random_inputs(dtype, shape), functools.partial(_call, variant, is_split))


def _call(variant: NormVariant, is_split: bool, target: Target, *arrays: Any) -> Outputs:
    if is_split:
        axes = ("features",)
        mesh = jax.sharding.Mesh(np.array(jax.local_devices(backend="cpu")[:1]), axes)
        run = functools.partial(variant.run, target, feature_axes=axes)
        result = jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(*arrays)
    else:
        result = variant.run(target, *arrays)
    if variant.job.startswith("backward"):
        dx, gradients = result
        return {"dx": dx} | {f"d{name}": gradient for name, gradient in gradients.items()}
    return outputs(**result.statistics, y=result.wide, amax=result.amax)
