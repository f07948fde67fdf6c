"""The MX kernel's cases: casts in either direction, alone and behind a formula."""

from collections.abc import Iterator

import jax.numpy as jnp

from pallas_te.cli.cases.common import (
    F32,
    NORMS,
    SMALL,
    Case,
    Outputs,
    activated,
    case_name,
    mx_exponents,
    mx_scales,
    normed,
    outputs,
    plain,
    variants,
)
from pallas_te.cli.cases.per_block import BLOCKS_LARGE, BLOCKS_SMALL
from pallas_te.cli.inputs import Random, noise_for
from pallas_te.cli.recipes import both_ways
from pallas_te.cli.tolerances import Tolerance, exact, neighbouring_codes, neighbouring_values
from pallas_te.kernels.cast import mx
from pallas_te.kernels.cast.per_block import Casts, Noises
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.memory import round_up
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import E5M2, WIDE_DTYPES
from pallas_te.numerics.formulas import ACTIVATIONS, Activation
from pallas_te.numerics.tiling import BLOCK_SIZE, MX

# The scales' words stay interleaved only along a multiple of 128.
_WHOLE_SMALL, _WHOLE_LARGE = (128, 256), (16512, 4224)
_BOTH, _GRADIENT = both_ways(MX, power_of_two=True), both_ways(MX, E5M2, True)
_STOCHASTIC = both_ways(MX, power_of_two=True, rounding="stochastic")
# A gather chooses how codes are stored, whichever way their blocks run.
_CROSSED = _GRADIENT[0]._replace(transposed=True), _BOTH[1]._replace(transposed=False)


def cases(on_gpu: bool) -> list[Case]:
    return [*_arrays(on_gpu), *_norms(on_gpu), *_activations(on_gpu)]


def _cast(kind: str, value: Expression, casts: Casts, sums: bool = False) -> Case:
    """An array's codes and words are exact. A formula's noise can move a scale, and with it a block's codes."""
    noise = {index: noise_for(value) for index, how in enumerate(casts) if how.rounding == "stochastic"}
    batch, rows, parts, columns = value.extents

    def call(target: Target, value: Expression, noise: Noises) -> Outputs:
        results = mx.cast(target, value, casts, sums, noise)
        found = outputs(column_sums=results.column_sums)
        for index, (how, codes, words) in enumerate(zip(casts, results.codes, results.scales_inv, strict=True)):
            if value.array is not None:
                found |= {f"codes {index}": codes, f"scales {index}": words}
                continue
            free, k = (parts * columns, rows) if how.contracts_rows else (rows, parts * columns)
            along = (
                codes.reshape(batch, free, k)
                if how.transposed == how.contracts_rows
                else codes.reshape(batch, k, free).mT
            )
            flat = words.reshape(batch, -1, free)
            found[f"codes {index}"] = along.astype(F32) * mx_scales(flat, k)
            found[f"scales {index}"] = (mx_exponents(flat) - 127).astype(jnp.int8)
        return found

    tolerances: dict[str, Tolerance] = {}
    for index, how in enumerate(casts):
        allowed = (neighbouring_values(how.format), neighbouring_codes) if value.array is None else (exact, exact)
        tolerances[f"codes {index}"], tolerances[f"scales {index}"] = allowed
    first = next(iter(value.matrices.values()))
    return Case(case_name(kind, first.dtype, first.shape), (value, noise), call, tolerances)


def _arrays(on_gpu: bool) -> Iterator[Case]:
    kinds = {
        "mx cast": (_BOTH, False),
        "mx cast, column sums": (_GRADIENT, True),
        "mx cast along rows": (_BOTH[:1], False),
        "mx cast over rows": (_BOTH[1:], False),
        "mx cast crossed": (_CROSSED, False),
        "E4M3 stochastic mx cast": (_STOCHASTIC, False),
    }
    for turn, (kind, (casts, sums)) in enumerate(kinds.items()):
        ragged = variants(on_gpu, turn, (2, *SMALL) if turn % 2 else BLOCKS_SMALL, BLOCKS_LARGE)
        whole = variants(on_gpu, turn + 1, _WHOLE_SMALL, _WHOLE_LARGE) if on_gpu or len(casts) == 2 else []
        yield from (_cast(kind, plain(Random(shape, dtype)), casts, sums) for dtype, shape in ragged + whole)


def _norms(on_gpu: bool) -> Iterator[Case]:
    for turn, norm in enumerate(NORMS):
        sizes = (SMALL, BLOCKS_LARGE) if norm.centred else (_WHOLE_SMALL, _WHOLE_LARGE)
        for dtype, shape in variants(on_gpu, turn, *sizes):
            yield _cast(f"{norm.name} mx cast", normed(norm, dtype, shape), _BOTH)
            yield _cast(f"{norm.name} one-way mx cast", normed(norm, dtype, shape), _BOTH[:1])


def _activations(on_gpu: bool) -> Iterator[Case]:
    for turn, name in enumerate(ACTIVATIONS):
        activation, dtype = Activation(name), WIDE_DTYPES[turn % len(WIDE_DTYPES)]
        rows, columns = shape = BLOCKS_LARGE if on_gpu else SMALL
        forward, backward = activated(activation, dtype, shape)
        # A gated gradient is cast as it is computed only if no word runs from one part into the next.
        _, whole = activated(
            activation, dtype, (rows, round_up(columns, BLOCK_SIZE) if activation.parts > 1 else columns)
        )
        yield _cast(f"{name} mx cast", forward, _BOTH)
        yield _cast(f"{name} backward mx cast", whole, _BOTH, sums=True)
        if name == "swiglu":  # These differ from the others only in what does not depend on the formula.
            _, aligned = activated(activation, dtype, _WHOLE_LARGE if on_gpu else (BLOCK_SIZE, BLOCK_SIZE))
            yield _cast(f"{name} one-way mx cast", forward, _BOTH[:1])
            yield _cast(f"{name} mx cast crossed", forward, _CROSSED)
            yield _cast(f"{name} backward mx cast, no sums", aligned, _GRADIENT)
            yield _cast(f"{name} backward mx cast across parts", backward, _BOTH)
            yield _cast(f"{name} backward E4M3 stochastic mx cast", whole, _STOCHASTIC)
