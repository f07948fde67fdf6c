"""The norms' cases: whole rows at each width, and rows that take several passes."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pallas_te.cli.cases.common import (
    BF16,
    LARGE_ELEMENTS,
    NORMS,
    Case,
    Outputs,
    Shape,
    case_name,
    norm_inputs,
    outputs,
    variants,
)
from pallas_te.cli.inputs import Random
from pallas_te.kernels.norm import Output
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import WIDE_DTYPES
from pallas_te.numerics.formulas import Norm
from pallas_te.sharding import norms

_ROW_WIDTHS = (100, 1000, 4100)  # 16 rows a step, 4 and 1.
_TOO_WIDE = 60001  # For a block's shared memory, in any dtype.


def _norm_cases(kind: str, norm: Norm, dtype: np.dtype, shape: Shape, amax: bool, split: bool = False) -> list[Case]:
    """Statistics, forward and backward. Rows that are `split`, if only over one device, take passes at any width."""
    x, parameters, statistics = norm_inputs(norm, dtype, shape)
    axes = ("features",) if split else ()

    def manual(function: Callable[..., Any]) -> Callable[..., Any]:
        if not split:
            return function
        mesh = jax.sharding.Mesh(np.array(jax.local_devices(backend="cpu")[:1]), axes)
        return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)

    def forward(kind: str, output: Output) -> Case:
        def call(target: Target, x: jax.Array, parameters: Outputs) -> Outputs:
            y = manual(lambda x, p: norms.forward(target, norm, x, p, output, axes))(x, parameters)
            return outputs(**y.statistics, y=y.wide, amax=y.amax)

        return Case(case_name(kind, dtype, shape), (x, parameters), call)

    def backward(target: Target, *arrays: Any) -> Outputs:
        dx, gradients = manual(lambda x, dy, p, stats: norms.backward(target, norm, x, dy, p, stats, axes))(*arrays)
        return {"dx": dx} | {f"d{name}": gradient for name, gradient in gradients.items()}

    return [
        forward(f"{kind} statistics", "statistics"),
        forward(f"{kind} amax", "amax") if amax else forward(f"{kind} forward", dtype),
        Case(case_name(f"{kind} backward", dtype, shape), (x, Random(shape, dtype), parameters, statistics), backward),
    ]


def cases(on_gpu: bool) -> Iterator[Case]:
    for index, norm in enumerate(NORMS):
        for turn, width in enumerate(_ROW_WIDTHS, index):
            # Fewer rows of a wide norm, since each is a step of its own.
            small, large = (37 if width == min(_ROW_WIDTHS) else 5, width), (LARGE_ELEMENTS // width | 1, width)
            for step, (dtype, shape) in enumerate(variants(on_gpu, turn, small, large)):
                yield from _norm_cases(norm.name, norm, dtype, shape, amax=(turn + step) % 2 == 1)
        kind = f"{norm.name} in passes"
        if on_gpu:
            yield from _norm_cases(kind, norm, WIDE_DTYPES[index], (1100, _TOO_WIDE), amax=not norm.centred)
        elif norm.centred:  # Rows too wide for a block would take the interpreter minutes.
            yield from _norm_cases(kind, norm, BF16, (5, 100), amax=False, split=True)
