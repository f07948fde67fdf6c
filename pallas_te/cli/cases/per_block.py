"""The block kernel's cases: row and block scales, alone and behind a formula."""

import functools
from collections.abc import Callable, Iterator

import jax

from pallas_te.cli.cases.common import (
    F32,
    NORMS,
    SMALL,
    Case,
    Outputs,
    activated,
    case_name,
    normed,
    outputs,
    plain,
    variants,
)
from pallas_te.cli.inputs import Random, noise_for
from pallas_te.cli.recipes import both_ways
from pallas_te.cli.tolerances import Tolerance, codes_at_own_scale, exact, neighbouring_codes
from pallas_te.kernels.cast import per_block
from pallas_te.kernels.cast.per_block import Cast, Casts
from pallas_te.kernels.expression import Expression
from pallas_te.kernels.memory import round_up
from pallas_te.kernels.target import Target
from pallas_te.numerics.formats import E4M3, E5M2, WIDE_DTYPES
from pallas_te.numerics.formulas import ACTIVATIONS, Activation
from pallas_te.numerics.tiling import BLOCK_SIZE, SQUARE, STRIP

# Each ends far into a block. A block of a few values may have only small ones, and magnify a formula's float32 noise.
BLOCKS_SMALL, BLOCKS_LARGE = (198, 228), (16454, 4196)
# A gather chooses how codes are stored, whichever way their blocks run.
_CROSSED = (
    Cast(E5M2, STRIP, contracts_rows=False, transposed=True),
    Cast(E4M3, STRIP, contracts_rows=True, transposed=False),
)


def cases(on_gpu: bool) -> list[Case]:
    return [*_arrays(on_gpu), *_activations(on_gpu), *_norms(on_gpu)]


def _name(kind: str, value: Expression) -> str:
    first = next(iter(value.matrices.values()))
    return case_name(kind, first.dtype, first.shape)


def _numbered(name: str, arrays: tuple[jax.Array, ...]) -> Outputs:
    return {f"{name} {index}": x for index, x in enumerate(arrays)}


def _measure(kind: str, value: Expression, casts: Casts) -> Case:
    def call(target: Target, value: Expression) -> Outputs:
        return _numbered("amax", per_block.measure(target, value, casts))

    tolerances = {f"amax {index}": exact for index in range(len(casts)) if value.array is not None}
    return Case(_name(kind, value), (value,), call, tolerances)


def cast(kind: str, value: Expression, casts: Casts, *, given: bool = False, sums: bool = False) -> Case:
    """Blocks find their own amaxes unless they are `given` some, which lie low enough for a few values to saturate."""
    amaxes = tuple(
        Random(how.tiling(value).scale_shape(value.shape), F32, 3.0, 0.3) if given else None for how in casts
    )
    noise = {index: noise_for(value) for index, how in enumerate(casts) if how.rounding == "stochastic"}

    def call(target: Target, value: Expression, amaxes: per_block.Amaxes, noise: per_block.Noises) -> Outputs:
        codes, scales_inv, column_sums = per_block.cast(target, value, casts, amaxes, sums, noise)
        return _numbered("codes", codes) | _numbered("scale_inv", scales_inv) | outputs(column_sums=column_sums)

    def tolerance(how: Cast) -> Tolerance:
        if value.array is None:
            return neighbouring_codes
        # Neither of these scales comes from a division in the kernel.
        if given or how.power_of_two:
            return exact
        # Noise leaves no ties.
        return neighbouring_codes if how.rounding == "stochastic" else codes_at_own_scale(value.array.dtype, how.format)

    tolerances = {f"codes {index}": tolerance(how) for index, how in enumerate(casts)}
    return Case(_name(kind, value), (value, amaxes, noise), call, tolerances)


def _arrays(on_gpu: bool) -> Iterator[Case]:
    mixed = both_ways(STRIP)[0], both_ways(SQUARE)[1]
    kinds: dict[str, Callable[[str, Expression], Case]] = {
        "block cast": functools.partial(cast, casts=both_ways(STRIP)),
        "block cast, column sums": functools.partial(cast, casts=both_ways(STRIP, E5M2, True), sums=True),
        "block cast one way": functools.partial(cast, casts=both_ways(STRIP)[:1]),
        "block cast crossed": functools.partial(cast, casts=_CROSSED),
        "square cast": functools.partial(cast, casts=both_ways(SQUARE)),
        "square cast one way": functools.partial(cast, casts=both_ways(SQUARE, power_of_two=True)[1:]),
        # These two serve blocks that continue on another device.
        "block amax": functools.partial(_measure, casts=mixed),
        "block cast, given amaxes": functools.partial(cast, casts=mixed, given=True),
        "row amax": functools.partial(_measure, casts=both_ways("row")),
        "row cast": functools.partial(cast, casts=both_ways("row"), given=True),
        "row cast, column sums": functools.partial(cast, casts=both_ways("row", E5M2, True), given=True, sums=True),
    }
    for turn, (kind, make) in enumerate(kinds.items()):
        for dtype, shape in variants(on_gpu, turn, (2, *BLOCKS_SMALL) if turn % 2 else BLOCKS_SMALL, BLOCKS_LARGE):
            yield make(kind, plain(Random(shape, dtype)))


def _rows(kind: str, value: Expression, sums: bool = False) -> list[Case]:
    casts = both_ways("row")
    return [_measure(f"{kind} row amax", value, casts), cast(f"{kind} row cast", value, casts, given=True, sums=sums)]


def _activations(on_gpu: bool) -> Iterator[Case]:
    for turn, name in enumerate(ACTIVATIONS):
        activation, dtype = Activation(name), WIDE_DTYPES[turn % len(WIDE_DTYPES)]
        rows, columns = shape = BLOCKS_LARGE if on_gpu else BLOCKS_SMALL if name == "swiglu" else SMALL
        forward, backward = activated(activation, dtype, shape)
        # A gated gradient is cast as it is computed only if no block runs from one part into the next.
        _, whole = activated(
            activation, dtype, (rows, round_up(columns, BLOCK_SIZE) if activation.parts > 1 else columns)
        )
        # ReLU is exact. With another formula, noise in an amax could double a power-of-two scale.
        strips = both_ways(STRIP, power_of_two=name == "relu")
        yield cast(f"{name} block cast", forward, strips)
        yield cast(f"{name} backward block cast", whole, strips, sums=True)
        yield from _rows(name, forward)
        yield from _rows(f"{name} backward", backward, sums=True)
        if name == "swiglu":  # These differ from the others only in what does not depend on the formula.
            yield cast(f"{name} one-way block cast", forward, strips[:1])
            yield cast(f"{name} backward block cast, no sums", whole, strips)
            yield cast(f"{name} backward row cast, no sums", backward, both_ways("row"), given=True)
            yield cast(f"{name} backward block cast across parts", backward, strips)


def _norms(on_gpu: bool) -> Iterator[Case]:
    for turn, norm in enumerate(NORMS):
        for dtype, shape in variants(on_gpu, turn, BLOCKS_SMALL, BLOCKS_LARGE):
            value = normed(norm, dtype, shape)
            yield cast(f"{norm.name} block cast", value, both_ways(STRIP))
            yield cast(f"{norm.name} one-way block cast", value, both_ways(STRIP)[:1])
            yield from _rows(norm.name, value)
